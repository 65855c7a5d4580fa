"""Answering a request for sample paths or for aggregates, as a table."""

import dataclasses
import hashlib
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.data.aggregation import get_statistic
from mmists_jax.data.forecast_chunks import split_by_queries
from mmists_jax.data.forecasts import format_quantile_column, spread_thresholds
from mmists_jax.data.origins import compute_period_ends
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError
from mmists_jax.inference import prediction
from mmists_jax.inference.aggregates import Aggregator, check_time_count
from mmists_jax.inference.joint import JointForecasts, compute_joint_forecasts
from mmists_jax.inference.prediction import PredictionInput, RequestPart
from mmists_jax.io.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.io.tabular.request_reader import Request
from mmists_jax.models.priors.long_context.copula_sampling import draw_normal_scores
from mmists_jax.runtime.ragged import RowIndices, RowMask, find_run_starts

MAX_PATH_COUNT = 100_000
MAX_PATH_ROW_COUNT = 20_000_000


def sample_path_table(
    inputs: PredictionInput, path_count: int, seed: int, **query_options: Any
) -> pd.DataFrame:
    """Returns the result of `sample_paths`. `query_options` are those of `predict_table`."""
    path_count = _parse_integer(path_count, "--path-count", 1, MAX_PATH_COUNT)
    seed = _parse_integer(seed, "--seed", 0, 2**64 - 1)
    outputs = OutputColumns.parse_options(None, None)
    request = _drop_repeats(prediction.prepare_request(inputs, outputs, **query_options))
    query_count = len(request.time)
    if query_count * path_count > MAX_PATH_ROW_COUNT:
        raise InputError(
            f"{path_count:,} paths of {query_count:,} forecasts are {query_count * path_count:,} "
            f"rows, and the limit is {MAX_PATH_ROW_COUNT:,}, as the result is held in memory; give "
            "a lower --path-count or fewer ids, or forecast an aggregate"
        )
    values = np.empty((query_count, path_count))
    origins = []
    for (pipeline, samples, rows), joint in _iterate_joint_forecasts(inputs, request):
        values[rows] = _draw_paths(joint, samples, path_count, seed)
        origin = prediction.build_origin_column(samples, pipeline.task)
        origins.append(origin.take(joint.marginals.queries.sample).set_axis(rows))
    origin_name, path_name, value_name = (
        get_output_name(name, inputs.config) for name in ("origin", "path", "value")
    )
    table = request.keys.assign(**{origin_name: pd.concat(origins)})
    table = table.take(np.arange(query_count).repeat(path_count)).reset_index(drop=True)
    table[path_name] = np.tile(np.arange(path_count), query_count)
    table[value_name] = values.ravel()
    return table


def predict_aggregate_table(
    inputs: PredictionInput, outputs: OutputColumns, statistic_name: str, **query_options: Any
) -> pd.DataFrame:
    """Returns the result of `predict_aggregate`. `query_options` are those of `predict_table`."""
    statistic = get_statistic(statistic_name, "--statistic")
    request = _drop_repeats(prediction.prepare_request(inputs, outputs, **query_options))
    if query_options.get("every") is not None:
        request = _drop_period_ends(request, inputs.pipeline.task)
    series_keys = request.window * len(request.table.variables) + request.variable
    check_time_count(int(np.unique_counts(series_keys).counts.max()))
    thresholds = spread_thresholds(outputs.thresholds, request.table.variables)
    aggregator = Aggregator(statistic, outputs.levels, thresholds)
    tables = []
    for part, joint in _iterate_joint_forecasts(inputs, request):
        summary = aggregator.summarise_series(joint)
        columns: dict[str, Any] = {"forecast": summary.point}
        names = map(format_quantile_column, outputs.levels)
        columns |= dict(zip(names, summary.quantiles.T, strict=True))
        columns |= {"p_above": summary.probability} if outputs.thresholds else {}
        tables.append(_build_aggregate_rows(inputs, request, part, joint, columns))
    return pd.concat(tables).sort_index().reset_index(drop=True)


def _parse_integer(value: object, option: str, minimum: int, maximum: int) -> int:
    if isinstance(value, numbers.Integral) and minimum <= int(value) <= maximum:
        return int(value)
    raise InputError(f"{option} must be an integer from {minimum} to {maximum:,}, not {value!r}")


def _select_rows(request: Request, rows: RowIndices | RowMask) -> Request:
    return dataclasses.replace(
        request,
        keys=request.keys.iloc[rows].reset_index(drop=True),
        window=request.window[rows],
        time=request.time[rows],
        variable=request.variable[rows],
    )


def _drop_repeats(request: Request) -> Request:
    """A series has one value at a time, however often `at` lists that time."""
    keys = request.time, request.variable, request.window
    order = np.lexsort(keys)
    return _select_rows(request, np.sort(order[find_run_starts(*(key[order] for key in keys))]))


def _drop_period_ends(request: Request, task: Task) -> Request:
    """A period includes only one of its ends, so that consecutive periods share no time."""
    ends = compute_period_ends(request.origins.build_calendar(request.table), task)
    is_within = request.time < ends[request.window]
    if not is_within.any():
        raise InputError("--every has no time before the end of the horizon; give a shorter step")
    return _select_rows(request, is_within)


def _iterate_joint_forecasts(
    inputs: PredictionInput, request: Request
) -> Iterator[tuple[RequestPart, JointForecasts]]:
    for pipeline, samples, rows in prediction.iterate_request_parts(inputs, request):
        for chunk in split_by_queries(samples):
            _, joint = compute_joint_forecasts(pipeline, chunk)
            prediction.warn_of_empty_forecasts(joint.marginals, pipeline.task)
            yield RequestPart(pipeline, chunk, rows[chunk.locate_queries()]), joint


def _draw_paths(
    joint: JointForecasts, samples: WindowSet, path_count: int, seed: int
) -> Float[np.ndarray, "queries paths"]:
    queries = joint.marginals.queries
    values = np.empty((len(queries.time), path_count))
    for block in joint.iterate_blocks(path_count):
        first = block.query[:, 0]
        owners = samples[queries.sample[first]]
        noise = _SeriesNoise(owners, queries.variable[first], seed, path_count)
        scores = draw_normal_scores(block.copula, noise.draw_rows)
        values[block.query] = block.compute_values(scores)
    return values


@dataclasses.dataclass(frozen=True)
class _SeriesNoise:
    """Random numbers that depend only on `seed`, and on each series' id, variable and origin."""

    samples: WindowSet
    variable: Int[np.ndarray, " series"]
    seed: int
    path_count: int

    def draw_rows(self, row_count: int) -> Float[np.ndarray, "series rows paths"]:
        table = self.samples.table
        noise = np.empty((len(self.variable), row_count, self.path_count), np.float32)
        for rows, window, variable in zip(noise, self.samples.windows, self.variable, strict=True):
            names = str(table.ids[window["record"]]), str(table.variables[variable])
            key = repr((self.seed, *names, float(window["origin"])))
            entropy = int.from_bytes(hashlib.sha256(key.encode()).digest())
            np.random.default_rng(entropy).standard_normal(dtype=np.float32, out=rows)
        return noise


def _build_aggregate_rows(
    inputs: PredictionInput,
    request: Request,
    part: RequestPart,
    joint: JointForecasts,
    columns: dict[str, Any],
) -> pd.DataFrame:
    """Puts each series' `columns` between its keys and its times, indexed by its first row."""
    config = inputs.config
    task = part.pipeline.task
    queries = joint.marginals.queries
    first = joint.series.first_queries
    keys = request.keys.iloc[part.rows[first]].drop(columns=config.get_column("time"))
    origin = prediction.build_origin_column(part.samples, task).array.take(queries.sample[first])
    keys.insert(keys.shape[1] - 1, get_output_name("origin", config), origin)
    time = request.keys[config.get_column("time")].array
    return keys.assign(
        **columns,
        first_time=time.take(part.rows[first]),
        last_time=time.take(part.rows[joint.series.last_queries]),
        time_count=joint.series.time_counts,
        history_count=prediction.count_history_rows(part.samples, queries, task)[first],
    )
