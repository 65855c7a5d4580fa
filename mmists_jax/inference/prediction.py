"""Answering a request for forecasts, as a table."""

import logging
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Int

from mmists_jax.config import DataConfig
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.histories import Queries
from mmists_jax.data.input_warnings import warn_of_missing_inputs, warn_of_trained_targets
from mmists_jax.data.origins import encode_origins
from mmists_jax.data.overlap import Digests
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.data.times import to_time_column
from mmists_jax.errors import format_count, format_names
from mmists_jax.inference.assembly import build_zero_shot_pipeline
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.io.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.io.tabular.request_reader import Request, read_request
from mmists_jax.runtime import chunks

log = logging.getLogger("mmists")


class TrainingRows(NamedTuple):
    """What identifies the rows that a model was trained on."""

    digests: Digests | None
    refit_end_time: float | None  # of the last target, after a refit on a split by time


class PredictionInput(NamedTuple):
    """A table of histories, the settings that it was read with, and the model that forecasts it."""

    table: Table  # variables that the pipeline's task lacks come last
    config: DataConfig
    pipeline: Pipeline
    training_rows: TrainingRows | None = None


class RequestPart(NamedTuple):
    """The samples of a request that one pipeline forecasts, and the row of each query."""

    pipeline: Pipeline
    samples: WindowSet
    rows: Int[np.ndarray, " queries"]


def predict_table(
    inputs: PredictionInput, outputs: OutputColumns, **query_options: Any
) -> pd.DataFrame:
    """Returns the result of `predict`. `query_options` are its `at`, `every` and `origin`."""
    request = prepare_request(inputs, outputs, **query_options)
    parts = [
        _forecast_rows(pipeline, samples, inputs.config, outputs, rows)
        for pipeline, samples, rows in iterate_request_parts(inputs, request)
    ]
    return pd.concat([request.keys, pd.concat(parts).sort_index()], axis=1)


def prepare_request(
    inputs: PredictionInput, outputs: OutputColumns, **query_options: Any
) -> Request:
    """Chooses the targets, checks `outputs` against them, and resolves the queries."""
    table, config, pipeline, _ = inputs
    task = pipeline.task
    new_targets = _choose_new_targets(table, task, bool(pipeline.prior and not config.targets))
    outputs.check_variables((*task.targets, *new_targets))
    return read_request(table, task, config, new_targets=new_targets, **query_options)


def iterate_request_parts(inputs: PredictionInput, request: Request) -> Iterator[RequestPart]:
    """Yields the queries of the model's variables, and then those that the prior takes alone."""
    table, _, pipeline, training_rows = inputs
    task = pipeline.task
    is_known = request.variable < len(task.variables)
    if is_known.any():
        known = request.table.drop_new_variables(len(task.variables))
        samples, rows = request.cut_samples(known, task, is_known)
        warn_of_missing_inputs(samples, task, request.is_default_origin)
        if training_rows and not request.is_default_origin:
            warn_of_trained_targets(samples, task, *training_rows)
        _warn_of_outliers(samples, pipeline)
        yield RequestPart(pipeline, samples, rows)
    if pipeline.prior and not is_known.all():
        task = task.model_copy(update={"variables": table.variables})
        samples, rows = request.cut_samples(request.table, task, ~is_known)
        zero_shot = build_zero_shot_pipeline(pipeline.prior.pretrained, task)
        _warn_of_outliers(samples, zero_shot)
        yield RequestPart(zero_shot, samples, rows)


def build_forecast_columns(
    samples: WindowSet, forecasts: Forecasts, task: Task, config: DataConfig, outputs: OutputColumns
) -> pd.DataFrame:
    """Returns each query's mean, quantiles and probability, with its origin and history count."""
    queries = forecasts.queries
    origin = build_origin_column(samples, task)
    columns: dict[str, Any] = outputs.compute_columns(forecasts, task.variables)
    columns[get_output_name("origin", config)] = origin.array.take(queries.sample)
    columns["history_count"] = count_history_rows(samples, queries, task)
    return pd.DataFrame(columns)


def build_origin_column(samples: WindowSet, task: Task) -> pd.Series:
    """Returns each sample's origin, in the type of the table's times."""
    table = samples.table
    return to_time_column(
        encode_origins(samples, task), samples.windows["record"], table.clock, table.zones
    )


def count_history_rows(
    samples: WindowSet, queries: Queries, task: Task
) -> Int[np.ndarray, " queries"]:
    """The observations of each query's series that the model may read."""
    if not task.reads_whole_past:
        parts = (chunk.count_observations() for chunk in samples.iterate_chunks())
        return chunks.concatenate_chunks(parts)[queries.sample, queries.variable]
    rows = samples.table.series_rows
    windows = samples.windows[["record", "origin", "just_after"]][queries.sample]
    key = samples.table.get_series_keys(windows["record"], queries.variable)
    stop = rows.locate_rows(key, windows["origin"], windows["just_after"])
    return stop - rows.locate_rows(key, -np.inf)


def _forecast_rows(
    pipeline: Pipeline,
    samples: WindowSet,
    config: DataConfig,
    outputs: OutputColumns,
    rows: Int[np.ndarray, " queries"],
) -> pd.DataFrame:
    """The columns of the samples' queries, indexed by their `rows` of the result."""
    forecasts = pipeline.compute_forecasts(samples)
    warn_of_empty_forecasts(forecasts, pipeline.task)
    return build_forecast_columns(samples, forecasts, pipeline.task, config, outputs).set_axis(rows)


def warn_of_empty_forecasts(forecasts: Forecasts, task: Task) -> None:
    """Logs which variables have NaN forecasts, if any do."""
    if (is_empty := np.isnan(forecasts.point)).any():
        names = np.take(task.variables, np.unique(forecasts.queries.variable[is_empty]))
        log.warning(
            f"{is_empty.sum():,} forecasts of {format_names(names)} are empty, as no id has a "
            "value of the variable before their origin."
        )


def _warn_of_outliers(samples: WindowSet, pipeline: Pipeline) -> None:
    table = samples.table
    rows = pipeline.outlier_filter.find_replaced_rows(samples)
    if not len(rows):
        return
    last = table.observations.select_rows(rows[-1:])
    owner = f" of the id {table.ids[last.record[0]]!r}" if table.ids != ("",) else ""
    log.warning(
        f"Ignored {format_count(len(rows), 'outlier')} in the histories, such as the value "
        f"{last.value[0]:g} of {table.variables[last.variable[0]]!r}{owner}. A lone value far "
        "outside its series and any training data counts only once a second one confirms it."
    )


def _choose_new_targets(table: Table, task: Task, is_allowed: bool) -> tuple[str, ...]:
    if new := table.variables[len(task.variables) :]:
        outcome = "Forecast by the pretrained prior alone" if is_allowed else "Left out"
        log.warning(
            f"{outcome}: {format_names(new)}. The model was trained only with "
            f"{format_names(task.variables)}."
        )
    return new if is_allowed else ()
