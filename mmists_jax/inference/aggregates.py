"""The distribution of a statistic over each series' times, such as its total or its peak."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Float

from mmists_jax.data.aggregation import Statistic, mark_exceedances
from mmists_jax.data.levels import get_midpoint_levels
from mmists_jax.errors import InputError
from mmists_jax.inference.joint import JointForecasts, SeriesBlock
from mmists_jax.models.priors.long_context.copula_sampling import draw_normal_scores

# With this many, the levels 0.1, 0.5 and 0.9 are midpoints of strata.
PATH_COUNT = 1005
MAX_TIME_COUNT = 20_000


class AggregateSummary(NamedTuple):
    """The mean, the quantiles and the exceedance probability of each series' statistic."""

    point: Float[np.ndarray, " series"]
    quantiles: Float[np.ndarray, "series levels"]
    probability: Float[np.ndarray, " series"]  # NaN where there is no threshold


@dataclasses.dataclass(frozen=True)
class Aggregator:
    """Estimates the distribution of `statistic` by simulation, a block of series at a time.

    Attributes:
        levels: Those of the quantiles to return.
        thresholds: NaN for a variable with none.
    """

    statistic: Statistic
    levels: Sequence[float] | np.ndarray
    thresholds: Float[np.ndarray, " variables"]

    def summarise_series(self, joint: JointForecasts) -> AggregateSummary:
        """Returns an entry for each series of `joint`."""
        return AggregateSummary(*joint.map_blocks(self.summarise_block, PATH_COUNT))

    def summarise_block(self, block: SeriesBlock) -> AggregateSummary:
        """Returns an entry for each series of `block`."""
        statistic = self.statistic
        marginals = block.marginals
        paths = draw_stratified_paths(block, PATH_COUNT)
        draws = np.sort(statistic.reduce_times(paths), axis=1)
        # A model's mean need not be that of its quantiles. The paths add only what the statistic's
        # nonlinearity contributes, so a sum's mean is the sum of the means of `predict`.
        nonlinearity = draws.mean(axis=1) - statistic.reduce_times(paths.mean(axis=2))
        point = statistic.reduce_times(marginals.point.reshape(block.query.shape)) + nonlinearity

        query_threshold = self.thresholds[marginals.queries.variable]
        threshold = query_threshold[:: block.query.shape[1]]
        probability = mark_exceedances(draws, threshold[:, None]).mean(axis=1)
        by_time = marginals.compute_exceedance(query_threshold).reshape(block.query.shape)
        probability = statistic.bound_probability(probability, by_time)
        return AggregateSummary(
            point.clip(draws[:, 0], draws[:, -1]),
            select_quantiles(draws, self.levels),
            np.where(np.isnan(threshold + point), np.nan, probability),
        )


def check_time_count(time_count: int) -> None:
    """Raises `InputError` if the paths of a series with that many times would not fit in memory."""
    if time_count > MAX_TIME_COUNT:
        raise InputError(
            f"an aggregate covers {time_count:,} times, and the limit is {MAX_TIME_COUNT:,}, as "
            "its paths are held in memory; give it fewer times, or a shorter horizon"
        )


def select_quantiles(
    draws: Float[np.ndarray, "series paths"], levels: Sequence[float] | np.ndarray
) -> Float[np.ndarray, "series levels"]:
    """Returns quantiles of sorted `draws`. Each is a draw, so it keeps any grid or point mass."""
    return draws[:, np.multiply(levels, draws.shape[1]).astype(int)]


def draw_stratified_paths(
    block: SeriesBlock, path_count: int
) -> Float[np.ndarray, "series times paths"]:
    """Returns paths in which each time has one value from each of `path_count` equal strata.

    The copula decides which path gets which stratum. All series share their random numbers, which
    suits statistics of single series, and makes those reproducible without a seed.
    """

    def draw_noise(row_count: int) -> Any:
        return np.random.default_rng(0).standard_normal((1, row_count, path_count), np.float32)

    scores = draw_normal_scores(block.copula, draw_noise).reshape(-1, path_count)
    order = scores.argsort(axis=1)
    sorted_values = block.marginals.compute_quantiles(get_midpoint_levels(path_count))
    # The outermost strata decide the peak of many times, so their levels are not midpoints. The
    # probability that an extreme score is exceeded is uniform, and gives the level within them.
    extremes = np.take_along_axis(scores, order[:, [0, -1]], axis=1) * np.array([-1.0, 1.0])
    tail = -np.expm1(path_count * scipy.special.log_ndtr(extremes)) / path_count
    sorted_values[:, [0, -1]] = block.marginals.compute_quantiles(abs(np.array([0, 1]) - tail))
    values = np.empty(scores.shape)
    np.put_along_axis(values, order, sorted_values, axis=1)
    return values.reshape(*block.query.shape, path_count)
