"""The protocol's scores, of a model and of the naive baselines."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int, Shaped

from mmists_jax.data.forecast_chunks import map_forecasts
from mmists_jax.data.forecasts import Forecasts, format_quantile_column
from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import (
    DEFAULT_LEVELS,
    KNOT_LEVELS,
    compute_pinball_loss,
    get_midpoint_levels,
)
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.evaluation.bootstrap import MIN_RECORD_COUNT, estimate_paired_difference
from mmists_jax.runtime import chunks

# In the mean skill, a variable's ratio is clipped to this factor either way.
MAX_SKILL_FACTOR = 100
# The CRPS is twice the pinball loss, integrated over these levels.
CRPS_LEVELS = get_midpoint_levels(100)


class ErrorSums(NamedTuple):
    """In score units, for the records that the samples are of, or else their groups, in order."""

    squared: Float[np.ndarray, "records variables"]
    absolute: Float[np.ndarray, "records variables"]
    counts: Int[np.ndarray, "records variables"]


def to_score_units(
    error: Float[np.ndarray, " queries"], queries: Queries, task: Task
) -> Float[np.ndarray, " queries"]:
    """Divides each `error` by its query's score unit if it has one, or else by its variable's."""
    if queries.score_unit is not None:
        return chunks.map_chunks(np.divide, error, queries.score_unit)
    return chunks.map_chunks(
        lambda x, variable: x / task.score_unit[variable], error, queries.variable
    )


def count_targets(queries: Queries) -> Int[np.ndarray, " variables"]:
    """Returns each variable's query count, up to the last variable that has a query."""
    return chunks.count_codes(queries.variable, queries.variable.max(initial=-1) + 1)


def select_scored_variables(variables: Iterable[int], task: Task) -> list[int]:
    """Returns the `variables` in an overall score: those with a scale, or all if none has one."""
    present = list(variables)
    unscored = set(task.unscored_variables)
    return [index for index in present if task.variables[index] not in unscored] or present


def find_scored_queries(queries: Queries, task: Task) -> Bool[np.ndarray, " queries"]:
    """Returns whether each query's variable counts in the overall scores."""
    counts = count_targets(queries)
    scored = select_scored_variables(np.flatnonzero(counts).tolist(), task)
    return chunks.take_rows(np.isin(np.arange(len(counts)), scored), queries.variable)


def compute_error_metrics(
    point: Float[np.ndarray, " queries"], queries: Queries, task: Task
) -> dict[str, Any]:
    """MSE and MAE: each variable's mean over the whole split, then the mean of those."""
    error = chunks.map_chunks(np.subtract, point, queries.value)
    scored = to_score_units(error, queries, task)
    mse, mae, native_mse, native_mae = (
        _average_by_variable(chunks.map_chunks(measure, errors), queries)
        for errors in (scored, error)
        for measure in (np.square, np.abs)
    )
    per_variable = {
        task.variables[n]: {
            "mse": mse[n],
            "mae": mae[n],
            "rmse_in_units": native_mse[n] ** 0.5,
            "mae_in_units": native_mae[n],
        }
        for n in mse
    }
    overall = {"mse": _average_variables(mse, task), "mae": _average_variables(mae, task)}
    return overall | {"per_variable": per_variable}


def get_group_keys(samples: WindowSet) -> Shaped[np.ndarray, " samples"]:
    """Each window's record, or its group, as a patient's stays are not independent."""
    record = samples.windows["record"]
    groups = samples.table.groups
    return record if groups is None else np.asarray(groups)[record]


def assign_clusters(samples: WindowSet, task: Task) -> Int[np.ndarray, " samples"]:
    """The units that an interval resamples: ids, or where those are few, periods of time."""
    group_keys, cluster = np.unique(get_group_keys(samples), return_inverse=True)
    if len(group_keys) >= MIN_RECORD_COUNT or not len(group_keys):
        return cluster
    period = samples.windows["origin"] // (2 * task.horizon)
    keys = [period] if task.cutoffs is not None else [period, cluster]
    return np.unique(np.column_stack(keys), axis=0, return_inverse=True)[1].ravel()


def sum_by_cluster(
    values: Float[np.ndarray, " queries"] | None,
    queries: Queries,
    cluster: Int[np.ndarray, " samples"],
    task: Task,
) -> Shaped[np.ndarray, "clusters variables"]:
    """For the scored variables that have a target. Without `values`, it counts the targets."""
    cell = cluster[queries.sample] * len(task.variables) + queries.variable
    count = cluster.max() + 1
    sums = np.bincount(cell, values, count * len(task.variables)).reshape(count, -1)
    return sums[:, select_scored_variables(np.unique(queries.variable).tolist(), task)]


def compute_error_sums(
    point: Float[np.ndarray, " queries"],
    queries: Queries,
    samples: WindowSet,
    task: Task,
    cluster: Int[np.ndarray, " samples"] | None = None,
) -> ErrorSums:
    """Sums the errors of `point` by cluster and variable.

    `cluster` defaults to each window's record or group.
    """
    error = to_score_units(point - queries.value, queries, task)
    if cluster is None:
        cluster = np.unique(get_group_keys(samples), return_inverse=True)[1]
    sizes = error**2, abs(error), None
    return ErrorSums(*(sum_by_cluster(size, queries, cluster, task) for size in sizes))


def estimate_differences(
    first_point: Float[np.ndarray, " queries"],
    second_point: Float[np.ndarray, " queries"],
    queries: Queries,
    samples: WindowSet,
    task: Task,
    cluster: Int[np.ndarray, " samples"] | None = None,
) -> dict[str, dict[str, Any]]:
    """The first's MSE and MAE minus the second's, each with its interval."""
    first, second = (
        compute_error_sums(point, queries, samples, task, cluster)
        for point in (first_point, second_point)
    )
    return {
        "mse": estimate_paired_difference(first.squared, second.squared, first.counts)._asdict(),
        "mae": estimate_paired_difference(first.absolute, second.absolute, first.counts)._asdict(),
    }


def compute_capped_mse(forecasts: Forecasts, task: Task, cap: float) -> float:
    """The MSE with no error counted as more than `cap` units. It chooses the checkpoint."""
    # A table's own units have seen the test period, which must choose nothing.
    queries = dataclasses.replace(forecasts.queries, score_unit=None)
    error = to_score_units(abs(forecasts.point - queries.value), queries, task)
    return float(np.mean(list(_average_by_variable(error.clip(max=cap) ** 2, queries).values())))


def compute_validation_pinball(forecasts: Forecasts, task: Task) -> float:
    """The pinball loss over all knots. It chooses the checkpoint of a model with the prior."""
    queries = dataclasses.replace(forecasts.queries, score_unit=None)
    loss = compute_quantile_loss(forecasts, KNOT_LEVELS)
    by_variable = _average_by_variable(to_score_units(loss, queries, task), queries)
    return _average_variables(by_variable, task)


def score_forecasts(forecasts: Forecasts, task: Task) -> dict[str, Any]:
    """Returns the errors, coverage and quantile losses, overall and under "per_variable"."""
    queries = forecasts.queries
    quantiles = map_forecasts(lambda part: tuple(part.compute_quantiles().T), forecasts)
    columns = dict(zip(map(format_quantile_column, DEFAULT_LEVELS), quantiles, strict=True))
    result = score_columns(columns | {"forecast": forecasts.point}, queries, task)
    if forecasts.has_distribution:
        add_loss(result, "crps", map_forecasts(_compute_crps, forecasts), queries, task)
        low, high = map_forecasts(lambda part: part.compute_quantiles([0.025, 0.975]), forecasts).T
        _add_coverage(result, "coverage_95", low, high, queries, task)
    return result


def _compute_crps(forecasts: Forecasts) -> Float[np.ndarray, " queries"]:
    parts = np.split(CRPS_LEVELS, 10)  # one at a time, to bound memory
    losses = (compute_quantile_loss(forecasts, levels) for levels in parts)
    return 2 * sum(losses, np.zeros(1)) / len(parts)


def score_columns(
    columns: Mapping[str, Float[np.ndarray, " queries"]], queries: Queries, task: Task
) -> dict[str, Any]:
    """Scores forecasts that are given as the columns of `predict`.

    Coverage needs the outer two of the default quantiles, and the pinball loss all three.
    """
    result = compute_error_metrics(columns["forecast"], queries, task)
    counts = count_targets(queries)
    for index in np.flatnonzero(counts):
        result["per_variable"][task.variables[index]]["targets"] = int(counts[index])
    low, median, high = (columns.get(format_quantile_column(level)) for level in DEFAULT_LEVELS)
    if low is not None and high is not None:
        _add_coverage(result, "coverage", low, high, queries, task)
        if median is not None:
            loss = chunks.map_chunks(_compute_default_pinball, queries.value, low, median, high)
            add_loss(result, "pinball", loss, queries, task)
    return result


def _compute_default_pinball(value: np.ndarray, *quantiles: np.ndarray) -> np.ndarray:
    return compute_pinball_loss(value[:, None] - np.column_stack(quantiles), DEFAULT_LEVELS)


def compute_quantile_loss(
    forecasts: Forecasts, levels: Sequence[float] | np.ndarray
) -> Float[np.ndarray, " queries"]:
    """Returns each query's pinball loss in the data's units, averaged over `levels`."""
    error = forecasts.queries.value[:, None] - forecasts.compute_quantiles(levels)
    return compute_pinball_loss(error, levels)


def add_loss(
    result: dict[str, Any],
    name: str,
    loss: Float[np.ndarray, " queries"],
    queries: Queries,
    task: Task,
) -> None:
    """Adds the mean of `loss` in score units to `result`, overall and for each variable."""
    by_variable = _average_by_variable(to_score_units(loss, queries, task), queries)
    result[name] = _average_variables(by_variable, task)
    for index, value in by_variable.items():
        result["per_variable"][task.variables[index]][name] = value


def _add_coverage(
    result: dict[str, Any],
    name: str,
    low: Float[np.ndarray, " queries"],
    high: Float[np.ndarray, " queries"],
    queries: Queries,
    task: Task,
) -> None:
    is_covered = chunks.map_chunks(lambda a, x, b: (a <= x) & (x <= b), low, queries.value, high)
    by_variable = _average_by_variable(is_covered, queries)
    result[name] = float(chunks.take_rows(is_covered, find_scored_queries(queries, task)).mean())
    for index, value in by_variable.items():
        result["per_variable"][task.variables[index]][name] = value


def add_skill(result: dict[str, Any], naive: dict[str, dict[str, Any]], task: Task) -> None:
    """Adds "skill" to `result`: its MSE over the lower of the last value's and the mean's.

    The skill is None where either baseline is exact.
    """
    ratios = {}
    baselines = (naive["last_value"], naive["history_mean"])
    for name, variable_scores in result["per_variable"].items():
        best = min(baseline["per_variable"][name]["mse"] for baseline in baselines)
        variable_scores["skill"] = variable_scores["mse"] / best if best > 0 else None
        if best > 0:
            ratios[task.variables.index(name)] = variable_scores["skill"]
    scored = [ratios[index] for index in select_scored_variables(ratios, task)]
    logs = np.log(np.clip(scored, 1 / MAX_SKILL_FACTOR, MAX_SKILL_FACTOR))
    result["skill"] = float(np.exp(logs.mean())) if scored else None


def _average_variables(means: Mapping[int, float], task: Task) -> float:
    return float(np.mean([means[index] for index in select_scored_variables(means, task)]))


def _average_by_variable(values: np.ndarray, queries: Queries) -> dict[int, float]:
    counts = count_targets(queries)
    sums = chunks.sum_by_code(queries.variable, len(counts), values)
    return {int(n): float(sums[n] / counts[n]) for n in np.flatnonzero(counts)}
