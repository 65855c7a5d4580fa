"""The part of `evaluate` that scores a statistic over each window's targets."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from mmists_jax.data.aggregation import get_statistic
from mmists_jax.data.forecasts import Forecasts, spread_thresholds
from mmists_jax.data.samples import WindowSet
from mmists_jax.evaluation import aggregate_scores
from mmists_jax.evaluation.aggregate_scores import AggregateEstimates, observe_aggregates
from mmists_jax.inference.aggregates import PATH_COUNT, Aggregator, check_time_count
from mmists_jax.inference.joint import SeriesBlock, compute_joint_forecasts
from mmists_jax.runs.held_out import ScoredData

# The baseline has few parameters, so it is fitted to windows with about this many rows in all.
REFERENCE_ROW_COUNT = 5_000_000


def evaluate_aggregate(
    scored: ScoredData, statistic_name: str, thresholds: Mapping[str, float]
) -> tuple[ScoredData, Forecasts, dict[str, Any]]:
    """Returns the results of `forecast_scored_data`, and the scores of the statistic."""
    statistic = get_statistic(statistic_name, "--aggregate")
    task = scored.run.task
    observed = observe_aggregates(scored.samples, statistic)
    check_time_count(int(observed.time_counts.max()))
    by_variable = spread_thresholds(thresholds, task.variables)
    aggregator = Aggregator(statistic, aggregate_scores.SCORED_LEVELS, by_variable)

    def estimate_block(block: SeriesBlock) -> AggregateEstimates:
        point, all_quantiles, probability = aggregator.summarise_block(block)
        value = observed.queries.value[block.series]
        quantiles, crps = aggregate_scores.reduce_quantiles(all_quantiles, value)
        return AggregateEstimates(point, quantiles, crps, probability)

    samples, joint = compute_joint_forecasts(scored.build_pipeline(), scored.samples)
    estimates = AggregateEstimates(*joint.map_blocks(estimate_block, PATH_COUNT))
    reference = observe_aggregates(select_reference_samples(scored), statistic)
    scores = aggregate_scores.score_aggregates(
        estimates, observed, reference, samples, task, thresholds
    )
    return scored._replace(samples=samples), joint.marginals, {"statistic": statistic_name} | scores


def select_reference_samples(scored: ScoredData) -> WindowSet:
    """Returns windows that are neither scored nor in a later split, for the baseline's fit."""
    dataset = scored.dataset
    is_scored = np.isin(dataset.samples.windows["index"], scored.samples.windows["index"])
    is_reference = ~is_scored & (dataset.split <= dataset.split[is_scored].max())
    return dataset.samples[is_reference].select_subsample(REFERENCE_ROW_COUNT)
