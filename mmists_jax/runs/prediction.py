"""Answering a request for forecasts, as a table."""

import logging
from typing import Any

import numpy as np
import pandas as pd

from mmists_jax.config import DataConfig
from mmists_jax.data import chunks
from mmists_jax.data.forecast_chunks import compute_in_chunks
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.input_warnings import warn_of_missing_inputs, warn_of_trained_targets
from mmists_jax.data.origins import encode_origins
from mmists_jax.data.samples import Samples
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.data.times import to_time_column
from mmists_jax.errors import format_names
from mmists_jax.runs.trained_model import TrainedModel
from mmists_jax.runs.zero_shot import ZeroShotModel, compute_zero_shot_forecasts
from mmists_jax.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.tabular.queries import read_request

log = logging.getLogger("mmists")


def predict_table(
    model: TrainedModel | ZeroShotModel,
    histories: tuple[Table, Task, DataConfig],
    outputs: OutputColumns,
    mllm: bool,
    **when: Any,
) -> pd.DataFrame:
    """`histories` are from `model.read_histories`, and `when` are `at`, `every` and `origin`."""
    table, task, config = histories
    new_targets = _choose_new_targets(table, task, model.prior is not None and not config.targets)
    outputs.check_variables((*task.targets, *new_targets))
    request = read_request(table, task, config, new_targets=new_targets, **when)
    parts, is_known = [], request.variable < len(task.variables)
    if is_known.any():
        known = request.table.drop_new_variables(len(task.variables))
        samples, rows = request.cut_samples(known, task, is_known)
        warn_of_missing_inputs(samples, task, request.is_default_origin)
        if isinstance(model, TrainedModel) and not (
            model.is_zero_shot or request.is_default_origin
        ):
            end_time = model.metadata.end_time if model.is_refit else None
            warn_of_trained_targets(samples, task, model.run.read_training_digests(), end_time)
        forecasts = compute_in_chunks(
            samples, lambda part: model.forecast_histories(part, task, mllm)
        )
        parts.append(build_forecast_columns(samples, forecasts, task, config, outputs, rows))
    if not is_known.all() and model.prior is not None:
        task = task.model_copy(update={"variables": table.variables})
        samples, rows = request.cut_samples(request.table, task, ~is_known)
        forecasts = compute_zero_shot_forecasts(model.prior, samples, task)
        parts.append(build_forecast_columns(samples, forecasts, task, config, outputs, rows))
    return pd.concat([request.keys, pd.concat(parts).sort_index()], axis=1)


def build_forecast_columns(
    samples: Samples,
    forecasts: Forecasts,
    task: Task,
    config: DataConfig,
    outputs: OutputColumns,
    index: np.ndarray | None = None,
) -> pd.DataFrame:
    """The numbers of each query, and what they rest on."""
    queries, table = forecasts.queries, samples.table
    origin = to_time_column(
        encode_origins(samples, task), samples.windows["record"], table.clock, table.zones
    )
    counts = chunks.concatenate_chunks(
        chunk.count_observations() for chunk in samples.iterate_chunks()
    )
    columns: dict[str, Any] = outputs.compute_columns(forecasts, task.variables)
    columns[get_output_name("origin", config)] = origin.array.take(queries.sample)
    columns["history_count"] = counts[queries.sample, queries.variable]
    return pd.DataFrame(columns, index)


def _choose_new_targets(table: Table, task: Task, is_allowed: bool) -> tuple[str, ...]:
    if new := table.variables[len(task.variables) :]:
        outcome = "Forecast by the pretrained prior alone" if is_allowed else "Left out"
        log.warning(
            f"{outcome}: {format_names(new)}. The model was trained only with "
            f"{format_names(task.variables)}."
        )
    return new if is_allowed else ()
