"""Training and scoring a model for each fold of a backtest."""

import hashlib
import importlib.metadata
import logging
from pathlib import Path
from typing import Any

import pandas as pd

from mmists_jax.config import DATA_PATH_SETTINGS, Config
from mmists_jax.embeddings.lookup import prepare_stores
from mmists_jax.inference.prediction import build_forecast_columns
from mmists_jax.io.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.io.tabular.request_reader import build_key_columns, build_step_column
from mmists_jax.models.priors.architectures import get_weights_path
from mmists_jax.preprocessing.folds import Fold
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runs.held_out import ScoredData
from mmists_jax.runs.loading import load_run
from mmists_jax.runs.metadata import fit_layout, fit_metadata
from mmists_jax.runs.scoring import forecast_scored_data, score_forecasts
from mmists_jax.runtime.filesystem import get_cache_directory
from mmists_jax.training.stages import train_run

log = logging.getLogger("mmists")


def run_folds(
    config: Config,
    folds: list[Fold],
    outputs: OutputColumns,
    directory: Path | None,
    store_root: Path | None,
    prior_weights: bytes | None,
) -> tuple[pd.DataFrame, list[dict[str, Any]]]:
    """Returns the forecasts of all folds, and each fold's scores."""
    samples = folds[0].dataset.samples
    directory = directory or _get_default_directory(config, folds, prior_weights)
    # One store and one set of batch shapes, so that nothing is extracted or compiled twice.
    stores = prepare_stores(config, folds[0].dataset, store_root)
    layout = fit_layout(config, samples, stores)
    tables = []
    scores = []
    for number, (dataset, is_tested, description) in enumerate(folds, 1):
        log.info(f"Fold {number} of {len(folds)}, {description}:")
        run_directory = RunDirectory(directory / f"fold-{number}")
        metadata = fit_metadata(config, dataset, stores, store_root, layout)
        metadata = train_run(config, metadata, dataset, stores, run_directory, prior_weights)
        model = load_run(run_directory, config, metadata)
        tested = samples[is_tested]
        scored, forecasts = forecast_scored_data(ScoredData(model, dataset, "test", tested, stores))
        result = score_forecasts(scored, forecasts, outputs.thresholds)
        scores.append({"fold": number, "tested": description} | result)

        queries = forecasts.queries
        windows = tested.windows[queries.sample]
        time = tested.target_rows.time[tested.locate_queries()]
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


def _get_default_directory(config: Config, folds: list[Fold], prior_weights: bytes | None) -> Path:
    """Named by all that decides the folds' weights, so that the same call resumes."""
    settings = config.to_settings()
    settings = {key: settings[key] for key in settings if key not in DATA_PATH_SETTINGS}
    data = [(fold.dataset.digest, fold.dataset.task.model_dump_json()) for fold in folds]
    digest = hashlib.sha256(repr((importlib.metadata.version("mmists"), settings, data)).encode())
    weights = get_weights_path(config)
    digest.update(prior_weights or (weights.read_bytes() if weights.is_file() else b""))
    return get_cache_directory("backtests") / digest.hexdigest()[:20]
