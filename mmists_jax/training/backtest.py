"""Training and scoring a model for each fold of a backtest."""

import hashlib
import importlib.metadata
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from mmists_jax.config import DATA_PATH_SETTINGS, Config
from mmists_jax.embeddings.lookup import prepare_tokens
from mmists_jax.filesystem import get_cache_directory
from mmists_jax.prior.inference import SHIPPED_WEIGHTS
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runs.prediction import build_forecast_columns
from mmists_jax.runs.trained_model import TrainedModel
from mmists_jax.sources.folds import Fold
from mmists_jax.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.tabular.queries import build_key_columns, build_step_column
from mmists_jax.training.stages import fit_layout, train_run

log = logging.getLogger("mmists")


def run_folds(
    config: Config,
    folds: list[Fold],
    outputs: OutputColumns,
    directory: Path | None,
    store_root: Path | None,
) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Returns the forecasts of all folds, and each fold's scores."""
    samples, directory = (
        folds[0].dataset.samples,
        directory or _get_default_directory(config, folds),
    )
    # One store and one set of batch shapes, so that nothing is extracted or compiled twice.
    store = prepare_tokens(config, folds[0].dataset, store_root)
    layout, tables, scores = fit_layout(config, samples, store), [], []
    for number, (dataset, is_tested, description) in enumerate(folds, 1):
        log.info(f"Fold {number} of {len(folds)}, {description}:")
        run = RunDirectory(directory / f"fold-{number}")
        train_run(config, dataset, store, run, store_root, layout=layout)
        model = TrainedModel(run.path)
        tested = model.attach_prior(samples[is_tested])
        forecasts = model.compute_forecasts(tested, store)
        result = model.compute_scores(tested, store, "test", forecasts, None, outputs.thresholds)
        scores.append({"fold": number, "tested": description} | result)

        queries = forecasts.queries
        windows = tested.windows[queries.sample]
        time = tested.future.time[tested.locate_queries()]
        keys = build_key_columns(
            tested.table, config.data, windows["record"], time, queries.variable
        )
        columns = build_forecast_columns(tested, forecasts, model.task, config.data, outputs)
        keys.insert(0, get_output_name("fold", config.data), number)
        origin = columns.pop(get_output_name("origin", config.data))
        value = pd.Series(queries.value, name=get_output_name("value", config.data))
        step = build_step_column(tested, config.data)
        tables.append(pd.concat([keys, origin, value, columns, step], axis=1))
    return pd.concat(tables, ignore_index=True), scores


def _get_default_directory(config: Config, folds: list[Fold]) -> Path:
    """Named by all that decides the folds' weights, so that the same call resumes."""
    settings = config.to_settings()
    settings = {key: settings[key] for key in settings if key not in DATA_PATH_SETTINGS}
    data = [(fold.dataset.digest, fold.dataset.task.model_dump_json()) for fold in folds]
    digest = hashlib.sha256(repr((importlib.metadata.version("mmists"), settings, data)).encode())
    weights = Path(config.model.prior_weights or SHIPPED_WEIGHTS)
    digest.update(weights.read_bytes() if weights.is_file() else b"")
    return get_cache_directory("backtests") / digest.hexdigest()[:20]
