"""The Python interface. The commands are thin callers of it."""

import copy
import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

import pandas as pd

from mmists_jax.config import DATA_PATH_SETTINGS, Config, read_settings, to_data_settings
from mmists_jax.data.dataset import Dataset
from mmists_jax.embeddings.lookup import prepare_tokens
from mmists_jax.errors import InputError
from mmists_jax.filesystem import ScratchDirectory, read_files, write_atomically, write_files
from mmists_jax.keywords import use_keywords
from mmists_jax.migration import migrate_settings
from mmists_jax.paths import StrPath, check_not_input, parse_path
from mmists_jax.runs import inputs
from mmists_jax.sources.folds import build_folds
from mmists_jax.sources.loading import build_dataset
from mmists_jax.sources.reading import GivenTables, read_source
from mmists_jax.tabular.files import Source, Sources, is_on_disk, is_path
from mmists_jax.tabular.outputs import OutputColumns

# What imports JAX is imported late, so that a bad table is rejected seconds sooner.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mmists_jax.runs.trained_model import TrainedModel
    from mmists_jax.runs.zero_shot import ZeroShotModel

log = logging.getLogger("mmists")


class Forecaster:
    """Forecasts irregular time series, from a table to a table.

    A table is the path of a CSV or Parquet file, a DataFrame, or anything that exports Arrow. The
    observations may also be a directory, a glob or a list of tables. Bad input raises `InputError`.

    Args:
        config: Shipped config names or YAML files. Later ones override earlier ones.
        settings: Any setting by its dotted name, as in `{"train.epochs": 5}`.
        mllm: "auto" uses the MLLM for a table with notes, and for a benchmark. True also shows it
            the windows of a table without notes. False never uses it, and needs no torch.
        store: The root directory of token stores. Defaults to the user's cache.
        backbone: The MLLM's directory, or its name on the model hub.
        static_table: A table with a row for each id. It is the default for every method.
        **options: The table options of docs/tables.md. A table needs `history` and `horizon`, such
            as "24h" and "6h". Columns: `id_column`, `time_column`, `variable_column`,
            `value_column`, `unit_column`, `text_column`, `ignore`, `as_variable`,
            `id_from_file_name`. Task: `targets`, `known_future`, `static`, `description`, `stride`,
            `time_unit`, `limit`. Splits: `split_by`, `cutoffs`, `group_column`, `split_column`.
            Parsing: `date_order`, `decimal`, `encoding`, `bad_values`, `duplicates`, `note_dates`.
    """

    @use_keywords()
    def __init__(
        self,
        *,
        config: StrPath | Sequence[StrPath] = (),
        settings: Mapping[str, Any] | None = None,
        mllm: bool | Literal["auto"] = "auto",
        store: StrPath | None = None,
        backbone: StrPath | None = None,
        static_table: Source | None = None,
        **options: Any,
    ) -> None:
        if mllm not in ("auto", True, False):
            raise InputError(f"mllm is {mllm!r}, and must be 'auto', True or False")
        files = [config] if isinstance(config, str | os.PathLike) else config
        chosen = read_settings(map(str, files)) | dict(settings or {}) | to_data_settings(options)
        chosen |= {} if mllm else {"model.mllm": False}
        chosen |= {} if backbone is None else {"embed.backbone": backbone}
        self.config = Config().apply_settings(chosen)
        self._is_mllm_auto = mllm == "auto" and "model.mllm" not in chosen
        self.store = None if store is None else parse_path(store).absolute()
        self._static_table = static_table
        self._is_loaded = False  # `config` is then the run's, with the settings of its files
        self._model: TrainedModel | None = None
        self._pretrained: ZeroShotModel | None = None  # from `load_pretrained`, until `fit`
        self._dataset: Dataset | None = None
        self._scratch: ScratchDirectory | None = None  # holds a run with no directory

    @use_keywords()
    def fit(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        static_table: Source | None = None,
        refit: bool | None = None,
        warm_start: bool = False,
        run: StrPath | None = None,
        extract: bool = True,
    ) -> Self:
        """Extracts tokens, trains, and returns this forecaster.

        Args:
            table: The observations. Defaults to the config's table or benchmark.
            notes: A table of id, time and text.
            static_table: A table with a row for each id.
            refit: True goes on to train on all the data, once the held-out scores are settled.
                Defaults to `train.refit`, or in a warm start to what the earlier fit did.
            warm_start: True continues briefly from this forecaster's weights, if it has any.
            run: The directory to train in, where a stopped fit resumes. Temporary by default.
            extract: False requires an existing token store, and never imports torch.
        """
        given, scratch = self._add_static_table(GivenTables(table, notes, static_table)), None
        if run is None:
            scratch = ScratchDirectory()
            run = scratch.path / "run"
        path, parent = parse_path(run).absolute(), self._model if warm_start else None
        if parent is None or parent.is_zero_shot:
            config, parent = _resolve_config(self.config, given, refit), None
            config = config.apply_settings(migrate_settings(config.get_changed_settings(), path))
            dataset = build_dataset(config.data, read_source(config.data, given))
            config = self._resolve_mllm(config, dataset, path)
        else:
            from mmists_jax.runs import warm_start as warm

            if path.resolve() == parent.run.path.resolve():
                raise InputError(f"a warm start leaves {run} as it is, so give it another --run")
            config = inputs.inherit_config(self.config, table) if self._is_loaded else self.config
            refit = (config.train.refit or parent.is_refit) if refit is None else refit
            if self._is_mllm_auto:
                config = config.apply_settings({"model.mllm": parent.config.model.mllm})
            config = warm.resolve_config(_resolve_config(config, given, refit), parent)
            dataset = warm.build_newer_dataset(config, given, parent)
        release, backbone = (
            (parent.spec.release, parent.backbone_directory) if parent else (None, None)
        )
        store = prepare_tokens(config, dataset, self.store, extract, release, backbone)

        from mmists_jax.runs.directory import RunDirectory
        from mmists_jax.training.stages import train_run

        train_run(config, dataset, store, RunDirectory(path), self.store, parent)
        self._model = _load_model(path, backbone)
        self._pretrained, self._dataset, self._scratch = None, dataset, scratch
        if self._is_loaded:
            self.config = self._model.config
        elif parent is not None:
            self.config = self.config.apply_settings({"data.cutoffs": config.data.cutoffs})
        return self

    @use_keywords()
    def predict(
        self,
        table: Sources,
        *,
        at: Source | None = None,
        every: Any = None,
        origin: Any = None,
        quantiles: Sequence[float] | None = None,
        thresholds: Mapping[str, float] | None = None,
        notes: Source | None = None,
        static_table: Source | None = None,
        mllm: bool = True,
        plot: StrPath | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns a row for each id, time and variable, with the mean `forecast` and quantiles.

        The columns `origin` and `history_count` say what each forecast rests on.

        Args:
            table: The histories, and the plans of any known-future variables.
            at: A table of id, time and optionally variable to forecast. Give this or `every`.
            every: A step from the origin to the horizon, such as "1h", "B" or a pandas offset.
            origin: The time before which histories end, a list of such times, or a table of id and
                origin. Defaults to the column `origin` of `at`, or else to just after each id's
                last observation.
            quantiles: Levels between 0 and 1. Defaults to the columns `q0.1`, `q0.5` and `q0.9`.
            thresholds: A value for some variables. Adds `p_above`, the probability of exceeding it.
            notes: A table of id, time and text.
            static_table: A table with a row for each id.
            mllm: False uses the series branch alone.
            plot: An image file for a figure of the first id.
            **options: Column and parsing options, where they differ from the fitted table's.
        """
        from mmists_jax.runs.prediction import predict_table

        model, outputs = (
            self._pretrained or self.model,
            OutputColumns.parse_options(quantiles, thresholds),
        )
        given = self._add_static_table(GivenTables(table, notes, static_table))
        histories = model.read_histories(given, options, mllm)
        forecasts = predict_table(
            model, histories, outputs, mllm, at=at, every=every, origin=origin
        )
        if plot is not None:
            from mmists_jax.reporting import forecast_figure, style

            with write_atomically(parse_path(plot)) as scratch:
                style.save_figure(forecast_figure.draw_table(forecasts, *histories), scratch)
            log.info(f"Drew the first id's forecasts into {plot}.")
        return forecasts

    @use_keywords()
    def plot(
        self,
        forecasts: Source,
        table: Sources,
        *,
        id: object = None,
        variables: str | Sequence[str] | None = None,
        **options: Any,
    ) -> "Figure":
        """Returns a matplotlib figure of one id's forecasts, over its observations.

        Args:
            forecasts: The result of `predict` or `run_backtest`.
            table: The observations.
            id: The id to draw. Defaults to the first in `forecasts`.
            variables: What to draw. Defaults to the six that the id has the most rows of.
            **options: `static_table`, and column and parsing options, as in `predict`.
        """
        from mmists_jax.reporting.forecast_figure import draw_table

        given = self._add_static_table(GivenTables(table, None, options.pop("static_table", None)))
        model = self._pretrained or self._model or _load_pretrained_model(self.config)
        histories = model.read_histories(given, options, mllm=False)
        return draw_table(forecasts, *histories, id, variables)

    @use_keywords()
    def evaluate(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        split: str = "test",
        mllm: bool = True,
        thresholds: Mapping[str, float] | None = None,
        importance: bool = False,
        forecasts: Source | None = None,
        save_forecasts: StrPath | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns the scores of one split beside the baselines', as docs/usage.md lists them.

        Args:
            table: Another table to score. Defaults to the fitted data.
            notes: The notes of `table`.
            split: "train", "val", "test" or "all". Only "train" includes trained-on windows.
            mllm: False scores the series branch alone.
            thresholds: A value for some variables. Scores the probabilities of exceeding it.
            importance: True adds the rows of `compute_feature_importance`.
            forecasts: Another method's forecasts of the queries that `mmists_jax.export` wrote.
            save_forecasts: A CSV or Parquet file for the run's forecasts and their true values.
            **options: `static_table`, and column and parsing options, as in `predict`.
        """
        from mmists_jax.runs.scoring import score_data

        outputs = OutputColumns.parse_options(None, thresholds)
        outputs.check_variables(self.model.task.targets)
        paths = options.get("static_table"), *self.model.config.data.list_paths()
        check_not_input(save_forecasts, table, notes, forecasts, *paths)
        parsing = {name: options[name] for name in options if name in ("decimal", "encoding")}
        if forecasts is not None and table is None:  # the run stores its files' parsing options
            options = {name: options[name] for name in options.keys() - parsing.keys()}
        scored = self.load_evaluation_data(table, notes, split=split, mllm=mllm, **options)
        return score_data(scored, split, outputs, importance, forecasts, parsing, save_forecasts)

    @use_keywords()
    def compute_feature_importance(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        split: str = "val",
        mllm: bool = True,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns the rise in pinball loss without each variable, static column and the notes.

        The columns are `feature`, `kind`, `importance`, its 95 % interval `low` to `high`, and
        `relative`, which is the rise as a fraction of the loss.

        Args:
            table, notes, split, mllm, **options: What to score, as in `evaluate`.
        """
        from mmists_jax.runs.importance import compute_permutation_importance

        scored = self.load_evaluation_data(table, notes, split=split, mllm=mllm, **options)
        return compute_permutation_importance(scored.model, scored.samples, scored.store)

    @use_keywords()
    def run_backtest(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        fold_count: int = 3,
        quantiles: Sequence[float] | None = None,
        thresholds: Mapping[str, float] | None = None,
        static_table: Source | None = None,
        refit: bool | None = None,
        run: StrPath | None = None,
    ) -> pd.DataFrame:
        """Trains a model for each fold, prints their scores, and returns their forecasts.

        The columns are those of `predict`, with `fold`, `step` and the true `value`.
        `attrs["scores"]` has each fold's result of `evaluate`. This forecaster is left as it is.

        Args:
            table, notes, static_table: The data, as in `fit`.
            fold_count: The number of consecutive periods, or in a split by id, of groups of ids.
            quantiles, thresholds: The columns to return, as in `predict`.
            refit: True also trains each fold on its validation rows.
            run: A directory for the folds, where a stopped call resumes. Defaults to the cache.
        """
        outputs = OutputColumns.parse_options(quantiles, thresholds)
        given = self._add_static_table(GivenTables(table, notes, static_table))
        config = _resolve_config(self.config, given, refit)
        if self._pretrained is not None:
            config = config.apply_settings({"train.epochs": 0})
        folds = build_folds(config.data, given, fold_count)
        outputs.check_variables(folds[0].dataset.task.targets)
        config = self._resolve_mllm(config, folds[0].dataset, None)

        from mmists_jax.reporting.tables import format_fold_scores
        from mmists_jax.training.backtest import run_folds

        directory = None if run is None else parse_path(run).absolute()
        forecasts, scores = run_folds(config, folds, outputs, directory, self.store)
        print(format_fold_scores(scores))
        forecasts.attrs["scores"] = scores
        return forecasts

    @use_keywords()
    def report(
        self,
        path: StrPath,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        split: str = "test",
        mllm: bool = True,
        **options: Any,
    ) -> None:
        """Writes one self-contained HTML page on the run and one split.

        Args:
            path: The page to write.
            table, notes, split, mllm, **options: What to score, as in `evaluate`.
        """
        from mmists_jax.reporting.page import render_page

        path = parse_path(path)
        # The other methods take a table first, which this one would overwrite.
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path} exists and is not an .html page; write to another file")
        scored = self.load_evaluation_data(table, notes, split=split, mllm=mllm, **options)
        with write_atomically(path) as scratch:
            scratch.write_text(render_page(scored, split), encoding="utf-8")
        log.info(f"Wrote {path}.")

    @use_keywords()
    def save(self, path: StrPath) -> None:
        """Copies the run, for `load` and the commands' `--run`.

        Args:
            path: A new or empty directory.
        """
        target = parse_path(path)
        if self.model.run.has_copy_at(target):
            return
        if target.is_file() or (target.exists() and any(target.iterdir())):
            raise InputError(
                f"{target} already exists and is not an empty directory; choose another"
            )
        with write_atomically(target) as scratch:
            write_files(scratch, read_files(self.model.run.path))

    @classmethod
    @use_keywords()
    def load(
        cls, path: StrPath, *, store: StrPath | None = None, backbone: StrPath | None = None
    ) -> Self:
        """Returns the forecaster of a saved run.

        Args:
            path: The run directory.
            store: The root directory of token stores. Defaults to the one that the run used.
            backbone: A directory with a copy of the run's MLLM, if that has moved.
        """
        forecaster = cls(store=store)
        forecaster._model = _load_model(
            parse_path(path).absolute(), None if backbone is None else _resolve_backbone(backbone)
        )
        forecaster.config, forecaster._is_loaded = forecaster._model.config, True
        forecaster._is_mllm_auto = False
        return forecaster

    @classmethod
    @use_keywords()
    def load_pretrained(
        cls,
        *,
        history: Any,
        horizon: Any,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Returns a forecaster whose `predict` needs no training. `fit` adapts it to a table.

        Args:
            history: How far the model looks back, such as "7d".
            horizon: How far it forecasts, such as "1d".
            settings: Any setting by its dotted name.
            **options: The table options of the constructor.
        """
        forecaster = cls(settings=settings, history=history, horizon=horizon, **options)
        forecaster._pretrained = _load_pretrained_model(forecaster.config)
        return forecaster

    def load_evaluation_data(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        static_table: Source | None = None,
        **options: Any,
    ) -> inputs.ScoredData:
        """The windows that `evaluate` scores with the same arguments, and their tokens."""
        given = GivenTables(table, notes, static_table)
        given = given if given.is_empty else self._add_static_table(given)
        return inputs.load_evaluation_data(self.model, self.store, self._dataset, given, **options)

    def _resolve_mllm(self, config: Config, dataset: Dataset, run: Path | None) -> Config:
        """Decides `mllm="auto"`. A run that was begun earlier goes on as it began."""
        if not (self._is_mllm_auto and config.model.mllm):
            return config
        if run is not None and (run / "run.json").is_file() and (run / "config.yaml").is_file():
            is_used = read_settings([run / "config.yaml"]).get("model.mllm", True)
            return config.apply_settings({"model.mllm": is_used})
        if config.data.benchmark or len(dataset.samples.table.notes):
            return config
        log.warning("The MLLM is off, as there are no notes; mllm=True or False makes the choice.")
        return config.apply_settings({"model.mllm": False})

    def _add_static_table(self, given: GivenTables) -> GivenTables:
        if given.static_table is not None:
            return given
        return GivenTables(given.table, given.notes, self._static_table)

    def __repr__(self) -> str:
        data, model = self.config.data, self._pretrained or self._model
        unfitted = f"history={data.history!r}, horizon={data.horizon!r}; not fitted"
        return f"<Forecaster {model.describe() if model else unfitted}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the run's files, as `save` writes them, and none of the fitted table."""
        model = self._model
        return {
            "config": self.config,
            "store": self.store,
            "run": model and (read_files(model.run.path), model.backbone_directory),
            "static_table": self._static_table if is_path(self._static_table) else None,
            "is_loaded": self._is_loaded,
            "is_mllm_auto": self._is_mllm_auto,
            "is_pretrained": self._pretrained is not None,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.config, self.store = state["config"], state["store"]
        self._static_table, self._is_loaded = state["static_table"], state["is_loaded"]
        self._is_mllm_auto = state["is_mllm_auto"]
        self._pretrained = _load_pretrained_model(self.config) if state["is_pretrained"] else None
        self._model, self._dataset, self._scratch = None, None, None
        if state["run"] is not None:
            files, backbone = state["run"]
            self._scratch = ScratchDirectory()
            write_files(self._scratch.path / "run", files)
            self._model = _load_model(self._scratch.path / "run", backbone)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The model and the data are immutable, and `fit` replaces them, so copies can share them.
        return copy.copy(self)

    @property
    def model(self) -> "TrainedModel":
        if self._pretrained is not None:
            raise InputError(
                "a pretrained Forecaster has no run to score or save; for one without training, "
                "use Forecaster(..., settings={'train.epochs': 0}).fit(table)"
            )
        if self._model is None:
            raise InputError("this Forecaster is not trained; call fit, or use Forecaster.load")
        return self._model


def _load_model(path: Path, backbone: str | None = None) -> "TrainedModel":
    from mmists_jax.runs.trained_model import TrainedModel

    return TrainedModel(path, backbone)


def _resolve_backbone(backbone: StrPath) -> str:
    path = parse_path(backbone)
    return str(path.absolute()) if path.is_dir() else os.fspath(backbone)


def _load_pretrained_model(config: Config) -> "ZeroShotModel":
    from mmists_jax.runs.zero_shot import ZeroShotModel

    return ZeroShotModel(config)


def _resolve_config(config: Config, given: GivenTables, refit: bool | None) -> Config:
    """Records the paths of the given tables. A table in memory has none."""
    settings: dict[str, Any] = {} if refit is None else {"train.refit": refit}
    for key, source in zip(DATA_PATH_SETTINGS, given.sources, strict=True):
        if source is not None:
            settings[key] = source if is_on_disk(source) else None
    return config.apply_settings(settings).resolve_paths()
