"""What any model, trained or not, contributes to imputation and anomaly detection."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmists_jax.config import to_data_settings
from mmists_jax.data.bounds import Bounds
from mmists_jax.data.table import Table
from mmists_jax.inference.interpolation import compute_median_gaps
from mmists_jax.inference.postprocessing.clipping import Clipping
from mmists_jax.inference.series_estimator import SeriesEstimator
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.models.priors.architectures import load_long_context_prior
from mmists_jax.models.priors.base import Prior
from mmists_jax.models.priors.long_context.context_prior import LongContextPrior
from mmists_jax.models.priors.statistics_sources import (
    PastStatistics,
    StatisticsSource,
    TrainStatistics,
)
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from mmists_jax.runs.pretrained import PretrainedModel
from mmists_jax.runs.run import Run
from mmists_jax.runs.table_settings import resolve_data_config

# The horizon that a table implies, in its median gaps. A history is several times as long.
HORIZON_GAP_COUNT = 4


def build_estimator(
    model: Run | PretrainedModel,
    tables: InputTables,
    options: Mapping[str, Any],
    is_causal: bool = False,
) -> SeriesEstimator:
    """Reads a table as `model` does, and returns the estimator of its series.

    Args:
        is_causal: Whether no setting may be inferred from the table's later rows.
    """
    if isinstance(model, Run):
        return _build_fitted_estimator(model, tables, options)
    config = model.config.apply_settings(to_data_settings(options)).data
    if is_causal:
        table = read_histories(config, tables, None)
    else:
        # Reading requires a horizon, and checks only that it holds an interval of events.
        provisional = dataclasses.replace(config, horizon=config.event_interval or "1")
        table = read_histories(provisional, tables, None)
        config = dataclasses.replace(
            config, horizon=_infer_horizon(table), history=None, stride=None
        )
    task = build_zero_shot_task(config, table)
    return SeriesEstimator(table, config, task, _choose_prior(model.prior), PastStatistics())


def _choose_prior(prior: Prior | None) -> LongContextPrior:
    """Returns `prior` if it answers inside queries, or else the shipped one that does."""
    return prior if isinstance(prior, LongContextPrior) else load_long_context_prior()


def _build_fitted_estimator(
    run: Run, tables: InputTables, options: Mapping[str, Any]
) -> SeriesEstimator:
    """Variables that training lacked get the table's statistics, and a bound only at 0."""
    config = resolve_data_config(run.config, tables.table, options).drop_split_columns()
    table = read_histories(config, tables, run.task)
    new = table.variables[len(run.task.variables) :]
    targets = run.task.targets + (() if config.targets else new)
    task = run.task.model_copy(update={"variables": table.variables, "targets": targets})
    statistics: StatisticsSource = PastStatistics()
    if (rows := run.metadata.prior_statistics) is not None:
        statistics = TrainStatistics(np.pad(rows, [(0, len(new)), (0, 0)]))
    estimator = SeriesEstimator(table, config, task, _choose_prior(run.prior), statistics)
    if not (task.bounds and run.config.model.bounds):
        return estimator
    bounds = Bounds(
        lower=task.bounds.lower + (0.0,) * len(new),
        upper=task.bounds.upper + (None,) * len(new),
        keeps_sign=task.bounds.keeps_sign + (False,) * len(new),
    )
    return dataclasses.replace(estimator, postprocessors=(Clipping(bounds),))


def _infer_horizon(table: Table) -> str:
    gaps = compute_median_gaps(table.series_rows, len(table.variables))
    horizon = HORIZON_GAP_COUNT * float(np.median(gaps[gaps > 0])) if (gaps > 0).any() else 1.0
    return str(horizon) if table.clock == "number" else f"{horizon:f}s"
