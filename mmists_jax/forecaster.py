"""The Python interface. The commands are thin callers of it."""

import copy
import dataclasses
import logging
import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import pandas as pd

from mmists_jax.config import Config, read_settings, to_data_settings
from mmists_jax.data.dataset import Dataset
from mmists_jax.errors import InputError
from mmists_jax.io.reading import InputTables
from mmists_jax.io.tabular.files import Source, Sources, is_path
from mmists_jax.io.tabular.outputs import OutputColumns
from mmists_jax.keywords import use_keywords
from mmists_jax.preprocessing.folds import build_folds
from mmists_jax.runs.table_settings import inherit_config
from mmists_jax.runtime.filesystem import ScratchDirectory, write_atomically, write_files
from mmists_jax.runtime.paths import StrPath, check_not_input, parse_path
from mmists_jax.spark import is_spark_frame
from mmists_jax.training import fitting

# What imports JAX is imported late, so that a bad table is rejected seconds sooner.
if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from mmists_jax.runs.held_out import ScoredData
    from mmists_jax.runs.pretrained import PretrainedModel
    from mmists_jax.runs.run import Run

log = logging.getLogger("mmists")


@dataclasses.dataclass(frozen=True)
class _ModelState:
    """What `fit` or loading gives a forecaster. Copies of the forecaster may share it."""

    model: "Run | PretrainedModel"
    training_dataset: Dataset | None = None
    scratch: ScratchDirectory | None = None  # holds a run that was given no directory


class Forecaster:
    """Forecasts irregular time series, from a table to a table.

    A table is the path of a CSV or Parquet file, a DataFrame, a list of dicts, or anything that
    exports Arrow. The observations may also be a directory, a glob or a list of tables. Bad input
    raises `InputError`.

    Args:
        config: Shipped config names or YAML files. Later ones override earlier ones.
        settings: Any setting by its dotted name, as in `{"train.epochs": 5}`.
        mllm: "auto" uses the MLLM for a table with notes, and for a benchmark. True also shows it
            the windows of a table without notes. False never uses it, and needs no torch.
        store: The root directory of token stores. Defaults to the user's cache.
        backbone: The MLLM's directory, or its name on the model hub.
        static_table: A table with a row for each id. It is the default for every method.
        **options: The table options of docs/tables.md. A table needs `horizon`, such as "6h".
            `history` limits how far the model looks back, unless `context` is "all".
            Columns: `id_column`, `time_column`, `variable_column`,
            `value_column`, `unit_column`, `text_column`, `ignore`, `as_variable`,
            `id_from_file_name`. Task: `targets`, `known_future`, `static`, `categorical`, `events`,
            `event_interval`, `events_until`, `description`, `stride`, `time_unit`, `limit`.
            Splits: `split_by`, `cutoffs`, `group_column`, `split_column`.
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
        self._state: _ModelState | None = None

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
            refit: True also trains on the validation and test rows, once they have been used to
                choose and calibrate the model. Scores stay those from before that. Defaults to
                `train.refit`, or else to true for a table.
            warm_start: True continues briefly from this forecaster's weights, if it has any.
            run: The directory to train in, where a stopped fit resumes. Temporary by default.
            extract: False requires an existing token store, and never imports torch.
        """
        scratch = None
        if run is None:
            scratch = ScratchDirectory()
            run = scratch.path / "run"
        parent = self._state.model.get_trained_run() if warm_start and self._state else None
        config = inherit_config(self.config, table) if parent and self._is_loaded else self.config
        request = fitting.FitRequest(
            config=_set_refit(config, refit),
            tables=self._collect_tables(table, notes, static_table),
            is_mllm_auto=self._is_mllm_auto,
            path=parse_path(run).absolute(),
            store_root=self.store,
            extract=extract,
            prior_weights=parent.snapshot.prior_weights if parent else self._pretrained_weights,
        )
        model, dataset = fitting.fit_run(request, parent)
        self._state = _ModelState(model, dataset, scratch)
        if self._is_loaded:
            self.config = _clear_refit(model.config)
        return self

    @use_keywords()
    def predict(
        self,
        table: Sources,
        *,
        at: Source | None = None,
        every: Any = None,
        origin: Any = None,
        variables: str | Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        thresholds: Mapping[str, float] | None = None,
        notes: Source | None = None,
        static_table: Source | None = None,
        mllm: bool = True,
        plot: StrPath | None = None,
        plot_id: object = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns a row for each id, time and variable, with the mean `forecast` and quantiles.

        The columns `origin` and `history_count` say what each forecast rests on. A Spark
        DataFrame gives a Spark DataFrame.

        Args:
            table: The histories, and the plans of any known-future variables.
            at: A table of id, time and optionally variable to forecast. Give this or `every`.
            every: A step from the origin to the horizon, such as "1h", "B" or a pandas offset.
            origin: The time before which histories end, "now", a list of times, or a table of id
                and origin. Defaults to the column `origin` of `at`, or else to just after each id's
                last observation.
            variables: The targets to forecast. Defaults to all.
            quantiles: Levels between 0 and 1. Defaults to the columns `q0.1`, `q0.5` and `q0.9`.
            thresholds: A value for some variables. Adds `p_above`, the probability of exceeding it.
            notes: A table of id, time and text.
            static_table: A table with a row for each id.
            mllm: False uses the series branch alone.
            plot: An image file for a figure of one id, with any thresholds.
            plot_id: The id to draw. Defaults to the first.
            **options: Column and parsing options, where they differ from the fitted table's.
        """
        from mmists_jax.inference.prediction import predict_table

        outputs = OutputColumns.parse_options(quantiles, thresholds)
        tables = self._collect_tables(table, notes, static_table)
        model = self._get_state().model
        queries = {"at": at, "every": every, "origin": origin, "variables": variables}
        if is_spark_frame(table):
            from mmists_jax.spark.prediction import predict_frame

            if plot is not None:
                raise InputError("plot needs a local table; collect one id's rows, and call plot")
            return predict_frame(model, tables, options, mllm, outputs, **queries)
        inputs = model.prepare_prediction(tables, options, mllm)
        forecasts = predict_table(inputs, outputs, **queries)
        if plot is not None:
            from mmists_jax.reporting.forecast_figure import write_forecast_figure

            write_forecast_figure(forecasts, inputs, parse_path(plot), plot_id, thresholds)
        return forecasts

    @use_keywords()
    def sample_paths(
        self,
        table: Sources,
        *,
        at: Source | None = None,
        every: Any = None,
        origin: Any = None,
        variables: str | Sequence[str] | None = None,
        path_count: int = 500,
        seed: int = 0,
        notes: Source | None = None,
        static_table: Source | None = None,
        mllm: bool = True,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns joint futures, as rows of id, time, variable, `origin`, `path` and `value`.

        Each time's values are draws from the distribution of `predict`, and the times of a series
        are dependent. Variables, ids and origins are drawn independently of each other.

        Args:
            table: The histories, and the plans of any known-future variables.
            at: The times to draw, as in `predict`. Give this or `every`.
            every: A step from the origin to the horizon, as in `predict`.
            origin: The time before which histories end, as in `predict`.
            variables: The targets to draw. Defaults to all.
            path_count: The number of paths of each series.
            seed: Fixes the random numbers, together with each series' id, variable and origin.
            notes: A table of id, time and text.
            static_table: A table with a row for each id.
            mllm: False uses the series branch alone.
            **options: Column and parsing options, as in `predict`.
        """
        from mmists_jax.inference.joint_prediction import sample_path_table

        tables = self._collect_tables(table, notes, static_table)
        inputs = self._get_state().model.prepare_prediction(tables, options, mllm)
        return sample_path_table(
            inputs, path_count, seed, at=at, every=every, origin=origin, variables=variables
        )

    @use_keywords()
    def predict_aggregate(
        self,
        table: Sources,
        *,
        statistic: str = "sum",
        at: Source | None = None,
        every: Any = None,
        origin: Any = None,
        variables: str | Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        thresholds: Mapping[str, float] | None = None,
        notes: Source | None = None,
        static_table: Source | None = None,
        mllm: bool = True,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns a row for each id, origin and variable, with a statistic over the horizon.

        It has the mean `forecast` and the quantiles. The columns `first_time`, `last_time` and
        `time_count` say which times the statistic covers.

        Args:
            table: The histories, and the plans of any known-future variables.
            statistic: "sum", "mean", "max" or "min".
            at: The times to cover, as in `predict`. Give this or `every`.
            every: The step between the times. The horizon includes only one of its two ends, so
                "1d" gives a horizon of "30d" exactly 30 times.
            origin: The time before which histories end, as in `predict`.
            variables: The targets to forecast. Defaults to all.
            quantiles: The levels to return, as in `predict`.
            thresholds: A value for some variables. Adds `p_above`, the probability that the
                statistic exceeds it, which for "max" is that of exceeding it at any of the times.
            notes: A table of id, time and text.
            static_table: A table with a row for each id.
            mllm: False uses the series branch alone.
            **options: Column and parsing options, as in `predict`.
        """
        from mmists_jax.inference.joint_prediction import predict_aggregate_table

        outputs = OutputColumns.parse_options(quantiles, thresholds)
        tables = self._collect_tables(table, notes, static_table)
        inputs = self._get_state().model.prepare_prediction(tables, options, mllm)
        return predict_aggregate_table(
            inputs, outputs, statistic, at=at, every=every, origin=origin, variables=variables
        )

    @use_keywords()
    def impute(
        self,
        table: Sources,
        *,
        at: Source | None = None,
        every: Any = None,
        variables: str | Sequence[str] | None = None,
        quantiles: Sequence[float] | None = None,
        thresholds: Mapping[str, float] | None = None,
        static_table: Source | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns `predict`'s estimates at times within the series, from the rows on both sides.

        Where the table has a value, `is_observed` is true, and the estimates equal that value.

        Args:
            table: The observations.
            at: A table of id, time and optionally variable to estimate. Give this or `every`.
            every: A step from each id's first observation to its last, such as "1h" or "B".
            variables: What to estimate. Defaults to the targets.
            quantiles: The levels to return, as in `predict`.
            thresholds: The values for `p_above`, as in `predict`.
            static_table: A table with a row for each id.
            **options: Column and parsing options, as in `predict`.
        """
        from mmists_jax.inference.imputation import impute_table
        from mmists_jax.runs.series_models import build_estimator

        outputs = OutputColumns.parse_options(quantiles, thresholds)
        tables = self._collect_tables(table, None, static_table)
        estimator = build_estimator(self._get_state().model, tables, options)
        return impute_table(estimator.select_targets(variables), outputs, at, every)

    @use_keywords()
    def detect_anomalies(
        self,
        table: Sources,
        *,
        causal: bool = False,
        significance: float = 0.01,
        variables: str | Sequence[str] | None = None,
        static_table: Source | None = None,
        plot: StrPath | None = None,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns each reading's id, time, variable, value, `expected`, `p_value` and `is_anomaly`.

        `expected` is the median of a distribution that is estimated without the reading.

        Args:
            table: The observations.
            causal: True judges each reading by earlier rows alone, as an alert must.
            significance: `is_anomaly` is true where `p_value` is below this.
            variables: What to examine. Defaults to the targets.
            static_table: A table with a row for each id.
            plot: An image file for a figure of the series with the most anomalies.
            **options: Column and parsing options, as in `predict`.
        """
        from mmists_jax.inference.anomalies import detect_table_anomalies
        from mmists_jax.runs.series_models import build_estimator

        tables = self._collect_tables(table, None, static_table)
        estimator = build_estimator(self._get_state().model, tables, options, causal)
        readings = detect_table_anomalies(estimator.select_targets(variables), causal, significance)
        if plot is not None:
            from mmists_jax.reporting.anomaly_figure import write_anomaly_figure

            write_anomaly_figure(readings, estimator.config, parse_path(plot))
        return readings

    @use_keywords()
    def compute_embeddings(
        self,
        table: Sources,
        *,
        origin: Any = None,
        notes: Source | None = None,
        static_table: Source | None = None,
        mllm: bool = True,
        **options: Any,
    ) -> pd.DataFrame:
        """Returns a row of features for each id and `origin`, from the rows before that origin.

        A fitted model gives the same columns for every table, with no missing value.

        Args:
            table: The histories.
            origin: A time, a list of times, or a table of id and origin, as in `predict`.
            notes: A table of id, time and text.
            static_table: A table with a row for each id.
            mllm: False uses the series branch alone.
            **options: Column and parsing options, as in `predict`.
        """
        from mmists_jax.inference.history_embeddings import embed_table

        tables = self._collect_tables(table, notes, static_table)
        return embed_table(
            self._get_state().model.prepare_prediction(tables, options, mllm), origin
        )

    @use_keywords()
    def plot(
        self,
        forecasts: Source,
        table: Sources,
        *,
        id: object = None,
        variables: str | Sequence[str] | None = None,
        thresholds: Mapping[str, float] | None = None,
        **options: Any,
    ) -> "Figure":
        """Returns a matplotlib figure of one id's forecasts, over its observations.

        Args:
            forecasts: The result of `predict`, `sample_paths` or `run_backtest`.
            table: The observations.
            id: The id to draw. Defaults to the first in `forecasts`.
            variables: What to draw. Defaults to the six that the id has the most rows of.
            thresholds: A value for some variables, which is drawn as a line.
            **options: `static_table`, and column and parsing options, as in `predict`.
        """
        from mmists_jax.reporting.forecast_figure import draw_table

        tables = self._collect_tables(table, None, options.pop("static_table", None))
        model = self._state.model if self._state else _load_pretrained_model(self.config)
        inputs = model.prepare_prediction(tables, options, mllm=False)
        task = inputs.pipeline.task
        return draw_table(forecasts, inputs.table, task, inputs.config, id, variables, thresholds)

    @use_keywords()
    def evaluate(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        split: str | None = None,
        by: str | Sequence[str] | None = None,
        period: Any = None,
        mllm: bool = True,
        thresholds: Mapping[str, float] | None = None,
        aggregate: str | None = None,
        importance: bool = False,
        forecasts: Source | None = None,
        save_forecasts: StrPath | None = None,
        **options: Any,
    ) -> dict[str, Any]:
        """Returns the scores of one split beside the baselines', as docs/reference.md lists them.

        Args:
            table: Another table to score. Defaults to the fitted data.
            notes: The notes of `table`.
            split: "train", "val", "test" or "all". Only "train" includes trained-on windows.
                Defaults to "test", or with `table` and `by` to "all".
            by: Some of "id", "period" and the static columns. Adds "groups", with a row of scores
                for each group and variable, and a flag if they are worse than the held-out ones.
            period: The length of a period, such as "1w".
            mllm: False scores the series branch alone.
            thresholds: A value for some variables. Scores the probabilities of exceeding it.
            aggregate: "sum", "mean", "max" or "min" also scores that statistic of each window's
                targets. `thresholds` then apply to it.
            importance: True adds the rows of `compute_feature_importance`.
            forecasts: Another method's forecasts of the queries that `mmists_jax.export` wrote.
            save_forecasts: A CSV or Parquet file for the run's forecasts and their true values.
            **options: `static_table`, and column and parsing options, as in `predict`.
        """
        from mmists_jax.evaluation.monitoring.groups import parse_grouping
        from mmists_jax.runs.monitoring import choose_default_split
        from mmists_jax.runs.scoring import evaluate_run

        outputs = OutputColumns.parse_options(None, thresholds)
        paths = options.get("static_table"), *self._get_state().model.config.data.list_paths()
        check_not_input(save_forecasts, table, notes, forecasts, *paths)
        parsing = {name: options[name] for name in options if name in ("decimal", "encoding")}
        if forecasts is not None and table is None:  # the run stores its files' parsing options
            options = {name: options[name] for name in options.keys() - parsing.keys()}
        split = split or choose_default_split(table, by)
        scored = self.load_evaluation_data(table, notes, split=split, mllm=mllm, **options)
        grouping = parse_grouping(by, period, scored.run.task)
        return evaluate_run(
            scored, outputs, importance, forecasts, parsing, save_forecasts, aggregate, grouping
        )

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
            table: Another table to score. Defaults to the fitted data.
            notes: The notes of `table`.
            split: The split to score, as in `evaluate`.
            mllm: False uses the series branch alone.
            **options: As in `evaluate`.
        """
        from mmists_jax.runs.scoring import compute_importance

        scored = self.load_evaluation_data(table, notes, split=split, mllm=mllm, **options)
        return compute_importance(scored, scored.samples)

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
        """Trains a model for each fold, and returns their forecasts.

        The columns are those of `predict`, with `fold`, `step` and the true `value`.
        `attrs["scores"]` has each fold's result of `evaluate`. This forecaster is left as it is.

        Args:
            table: The observations, as in `fit`.
            notes: A table of id, time and text.
            fold_count: The number of consecutive periods, or in a split by id, of groups of ids.
            quantiles: The levels to return, as in `predict`.
            thresholds: The values for `p_above`, as in `predict`.
            static_table: A table with a row for each id.
            refit: True also trains each fold on its validation rows. Defaults as in `fit`.
            run: A directory for the folds, where a stopped call resumes. Defaults to the cache.
        """
        outputs = OutputColumns.parse_options(quantiles, thresholds)
        tables = self._collect_tables(table, notes, static_table)
        config = _set_refit(self.config, refit)
        if self._pretrained_weights:
            config = config.apply_settings({"train.epochs": 0})
        config = fitting.resolve_config(config, tables)
        folds = build_folds(config.data, tables, fold_count)
        outputs.check_variables(folds[0].dataset.task.targets)
        if self._is_mllm_auto:
            config = fitting.resolve_auto_mllm(config, folds[0].dataset)

        from mmists_jax.training.fold_training import run_folds

        directory = None if run is None else parse_path(run).absolute()
        forecasts, scores = run_folds(
            config, folds, outputs, directory, self.store, self._pretrained_weights
        )
        forecasts.attrs["scores"] = scores
        return forecasts

    @use_keywords()
    def report(
        self,
        path: StrPath,
        table: Sources | None = None,
        notes: Source | None = None,
        *,
        split: str | None = None,
        by: str | Sequence[str] | None = None,
        period: Any = None,
        mllm: bool = True,
        **options: Any,
    ) -> None:
        """Writes one self-contained HTML page on the run and one split.

        Args:
            path: The page to write.
            table: Another table to score. Defaults to the fitted data.
            notes: The notes of `table`.
            split: The split to score, as in `evaluate`.
            by: The groups to compare with the held-out scores, as in `evaluate`.
            period: The length of a period, as in `evaluate`.
            mllm: False uses the series branch alone.
            **options: As in `evaluate`.
        """
        from mmists_jax.evaluation.monitoring.groups import parse_grouping
        from mmists_jax.reporting.page import render_page
        from mmists_jax.runs.monitoring import choose_default_split

        path = parse_path(path)
        # The other methods take a table first, which this one would overwrite.
        if path.is_file() and path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"{path} exists and is not an .html page; write to another file")
        split = split or choose_default_split(table, by)
        scored = self.load_evaluation_data(table, notes, split=split, mllm=mllm, **options)
        grouping = parse_grouping(by, period, scored.run.task)
        with write_atomically(path) as scratch:
            scratch.write_text(render_page(scored, grouping), encoding="utf-8")
        log.info(f"Wrote {path}.")

    @use_keywords()
    def save(self, path: StrPath) -> None:
        """Writes this model, for `load` and the commands' `--run`. It overwrites nothing.

        Args:
            path: A new or empty directory.
        """
        self._get_state().model.snapshot.write_copy(parse_path(path))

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
        from mmists_jax.runs.loading import load_model

        backbone_directory = None if backbone is None else _resolve_backbone(backbone)
        model = load_model(parse_path(path).absolute(), backbone_directory)
        forecaster = cls(store=store)
        forecaster._state = _ModelState(model)
        forecaster.config = _clear_refit(model.config)
        forecaster._is_loaded = True
        forecaster._is_mllm_auto = model.is_pretrained
        return forecaster

    @classmethod
    @use_keywords()
    def load_pretrained(
        cls,
        *,
        horizon: Any = None,
        history: Any = None,
        settings: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Self:
        """Returns a forecaster that needs no training. `fit` adapts it to a table.

        Args:
            horizon: How far it forecasts, such as "1d". `impute` needs none, nor does
                `detect_anomalies` unless it is causal.
            history: The furthest that it looks back, such as "7d". Defaults to no limit.
            settings: Any setting by its dotted name.
            **options: The table options of the constructor.
        """
        forecaster = cls(settings=settings, history=history, horizon=horizon, **options)
        forecaster._state = _ModelState(_load_pretrained_model(forecaster.config))
        return forecaster

    def load_evaluation_data(
        self,
        table: Sources | None = None,
        notes: Source | None = None,
        static_table: Source | None = None,
        *,
        split: str,
        mllm: bool = True,
        **options: Any,
    ) -> "ScoredData":
        """Returns the windows that `evaluate` scores with the same arguments, and their tokens."""
        from mmists_jax.runs.held_out import load_scored_data
        from mmists_jax.runs.pretrained import PretrainedModel

        state = self._get_state()
        tables = InputTables(table, notes, static_table)
        if not tables.is_empty:
            tables = self._collect_tables(table, notes, static_table)
        if isinstance(state.model, PretrainedModel):
            return state.model.load_scored_data(tables, split, options)
        dataset = state.training_dataset
        return load_scored_data(self.model, self.store, dataset, tables, split, mllm, options)

    @property
    def model(self) -> "Run":
        """The fitted run, with its task, weights and metadata."""
        from mmists_jax.runs.run import Run

        model = self._get_state().model
        if not isinstance(model, Run):
            raise InputError("a pretrained Forecaster has no run until it is fitted to a table")
        return model

    @property
    def _pretrained_weights(self) -> bytes | None:
        """The prior's file, if this is a pretrained forecaster that has not been fitted."""
        model = self._state and self._state.model
        return model.snapshot.prior_weights if model and model.is_pretrained else None

    def _get_state(self) -> _ModelState:
        if self._state is None:
            raise InputError("this Forecaster is not trained; call fit, or use Forecaster.load")
        return self._state

    def _collect_tables(
        self, table: Sources | None, notes: Source | None, static_table: Source | None
    ) -> InputTables:
        return InputTables(
            table, notes, self._static_table if static_table is None else static_table
        )

    def __repr__(self) -> str:
        data = self.config.data
        unfitted = f"history={data.history!r}, horizon={data.horizon!r}; not fitted"
        return f"<Forecaster {self._state.model.describe() if self._state else unfitted}>"

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the model's files, as `save` writes them, and none of the fitted table."""
        model = self._state and self._state.model
        return {
            "config": self.config,
            "store": self.store,
            "run": model and (model.snapshot.files, model.backbone_directory),
            "static_table": self._static_table if is_path(self._static_table) else None,
            "is_loaded": self._is_loaded,
            "is_mllm_auto": self._is_mllm_auto,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.config = state["config"]
        self.store = state["store"]
        self._static_table = state["static_table"]
        self._is_loaded = state["is_loaded"]
        self._is_mllm_auto = state["is_mllm_auto"]
        self._state = None
        # Pickles of run format 2 have this key. They hold no prior, and the old default of `refit`.
        if "is_pretrained" in state:
            self.config = _clear_refit(self.config)
        if state.get("is_pretrained"):
            self._state = _ModelState(_load_pretrained_model(self.config))
        elif state["run"] is not None:
            from mmists_jax.runs.loading import load_model

            files, backbone_directory = state["run"]
            scratch = ScratchDirectory()
            write_files(scratch.path / "run", files)
            model = load_model(scratch.path / "run", backbone_directory)
            self._state = _ModelState(model, scratch=scratch)

    def __copy__(self) -> Self:
        duplicate = object.__new__(type(self))
        vars(duplicate).update(vars(self))
        return duplicate

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        # The model and the data are immutable, and `fit` replaces them, so copies can share them.
        return copy.copy(self)


def _resolve_backbone(backbone: StrPath) -> str:
    path = parse_path(backbone)
    return str(path.absolute()) if path.is_dir() else os.fspath(backbone)


def _load_pretrained_model(config: Config) -> "PretrainedModel":
    from mmists_jax.models.priors.architectures import get_weights_path
    from mmists_jax.runs.pretrained import PretrainedModel

    return PretrainedModel.load(config, get_weights_path(config))


def _set_refit(config: Config, refit: bool | None) -> Config:
    return config if refit is None else config.apply_settings({"train.refit": refit})


def _clear_refit(config: Config) -> Config:
    """A run records whether it was refitted, which is no choice for the next fit."""
    return config.apply_settings({"train.refit": None})
