"""Scores of the forecasts of a statistic over each series' targets, beside a baseline's."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.aggregation import SeriesIndex, Statistic, mark_exceedances
from mmists_jax.data.forecasts import format_quantile_column, spread_thresholds
from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import DEFAULT_LEVELS, compute_pinball_loss
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.aggregate_baseline import BaselineSeries, LastValueBaseline
from mmists_jax.evaluation.probabilities import score_events, score_probabilities
from mmists_jax.runtime import chunks

SCORED_LEVELS = np.array([*DEFAULT_LEVELS, *metrics.CRPS_LEVELS])
FOLD_COUNT = 5
BASELINE_CHUNK_SERIES_COUNT = 10_000


class ObservedAggregates(NamedTuple):
    """Each series' statistic as one query, in order of sample and variable."""

    queries: Queries
    baseline_inputs: BaselineSeries
    time_counts: Int[np.ndarray, " series"]


class AggregateEstimates(NamedTuple):
    """What the scores need of one method's distribution of each series' statistic."""

    point: Float[np.ndarray, " series"]
    quantiles: Float[np.ndarray, "series 3"]  # at DEFAULT_LEVELS
    crps: Float[np.ndarray, " series"]
    probability: Float[np.ndarray, " series"]


def observe_aggregates(samples: WindowSet, statistic: Statistic) -> ObservedAggregates:
    """Returns the statistic of each series' targets, and what the baseline forecasts it from."""
    queries = samples.gather_queries()
    index = SeriesIndex(queries)
    first = index.first_queries
    value, weight = np.empty((2, len(first)))
    for series, rows in index.iterate_groups():
        value[series] = statistic.reduce_times(queries.value[rows])
        weight[series] = statistic.reduce_times(np.ones(rows.shape))
    unit = None if queries.score_unit is None else queries.score_unit[first]
    return ObservedAggregates(
        Queries(queries.sample[first], queries.variable[first], queries.time[first], value, unit),
        BaselineSeries(compute_naive_forecasts(samples)[first, 0], weight, value),
        index.time_counts,
    )


def reduce_quantiles(
    quantiles: Float[np.ndarray, "series levels"], value: Float[np.ndarray, " series"]
) -> tuple[Float[np.ndarray, "series 3"], Float[np.ndarray, " series"]]:
    """Returns the default quantiles and the CRPS, from the quantiles at SCORED_LEVELS."""
    default, others = np.split(quantiles, [len(DEFAULT_LEVELS)], axis=1)
    return default, 2 * compute_pinball_loss(value[:, None] - others, metrics.CRPS_LEVELS)


def score_aggregates(
    estimates: AggregateEstimates,
    observed: ObservedAggregates,
    reference: ObservedAggregates,
    samples: WindowSet,
    task: Task,
    thresholds: Mapping[str, float],
) -> dict[str, Any]:
    """Returns the scores of `estimates`, and of the last-value baseline.

    Args:
        reference: Other windows, to fit the baseline to. For a variable that they lack, each fold
            of `samples` gets the baseline of the other folds.
    """
    queries = observed.queries
    by_variable = spread_thresholds(thresholds, task.variables)
    fold = metrics.assign_clusters(samples, task)[queries.sample] % FOLD_COUNT
    baseline = _forecast_baseline(observed, reference, fold, by_variable)
    result = {"targets": len(queries.value), **_score_estimates(estimates, queries, task)}
    result["last_value"] = _score_estimates(baseline, queries, task)
    result["thresholds"] = {}
    record = samples.windows["record"][queries.sample]
    for name, threshold in thresholds.items():
        variable = task.variables.index(name)
        if (rows := queries.variable == variable).any():
            is_above = mark_exceedances(queries.value[rows], by_variable[variable])
            scores = score_events(threshold, estimates.probability[rows], is_above, record[rows])
            scores["logistic"] = score_probabilities(baseline.probability[rows], is_above)
            result["thresholds"][name] = scores
    return result


def _forecast_baseline(
    observed: ObservedAggregates,
    reference: ObservedAggregates,
    fold: Int[np.ndarray, " series"],
    thresholds: Float[np.ndarray, " variables"],
) -> AggregateEstimates:
    variable = observed.queries.variable
    point, crps, probability = np.empty((3, len(variable)))
    quantiles = np.empty((len(variable), len(DEFAULT_LEVELS)))
    for index in np.unique(variable):
        is_variable = variable == index
        fitted = reference.baseline_inputs.select_series(reference.queries.variable == index)
        pairs = [(is_variable, fitted)]
        if not len(fitted.value):
            masks = (is_variable & (fold == x) for x in np.unique(fold[is_variable]))
            pairs = [(x, observed.baseline_inputs.select_series(is_variable & ~x)) for x in masks]
        for is_scored, fitted in pairs:
            baseline = LastValueBaseline.fit(fitted, SCORED_LEVELS, thresholds[index])
            scored_rows = np.flatnonzero(is_scored)
            for part in chunks.iterate_slices(len(scored_rows), BASELINE_CHUNK_SERIES_COUNT):
                rows = scored_rows[part]
                series = observed.baseline_inputs.select_series(rows)
                point[rows], all_quantiles, probability[rows] = baseline.forecast(series)
                quantiles[rows], crps[rows] = reduce_quantiles(all_quantiles, series.value)
    return AggregateEstimates(point, quantiles, crps, probability)


def _score_estimates(estimates: AggregateEstimates, queries: Queries, task: Task) -> dict[str, Any]:
    names = map(format_quantile_column, DEFAULT_LEVELS)
    columns = dict(zip(names, estimates.quantiles.T, strict=True))
    result = metrics.score_columns(columns | {"forecast": estimates.point}, queries, task)
    metrics.add_loss(result, "crps", estimates.crps, queries, task)
    return result
