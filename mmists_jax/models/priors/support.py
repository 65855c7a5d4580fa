"""What the data show about the values that a series can take: a bound at 0, and rare changes."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.histories import Histories
from mmists_jax.data.task import Task
from mmists_jax.models.priors import statistics as columns

# Changes shrink towards 0 if those from values above the median exceed the rest by this fraction,
# or if the upper half of the values spreads this many times as far as the lower half.
MIN_STEP_GROWTH = 0.1
MIN_SKEW_RATIO = 1.5
# Each must also exceed chance, which is this number over the square root of the row count.
STEP_GROWTH_MARGIN = 2
SKEW_RATIO_MARGIN = 5
# Values avoid crossing 0 if this many lie within one typical step of it.
MIN_APPROACH_COUNT = 20
MIN_ZERO_COUNT = 2
# A series is near 0 if its history's newer half comes within at least this fraction of its range.
MIN_REACH_FRACTION = 0.25
# Where 0 is no bound, the prior is told that it lies this many ranges lower.
ZERO_SHIFT_RANGE_COUNT = 30
# Changes from the median are rare if at most this fraction of the rows have one.
MAX_RARE_FRACTION = 0.05
# The knots express any larger probability, and know when it applies.
MAX_TAIL_PROBABILITY = 0.015
# The first change of a constant series is expected at this fraction of its value, or else at 1.
UNSEEN_CHANGE_FRACTION = 0.1
MAX_UNSEEN_PROBABILITY = 0.1


class Support(NamedTuple):
    """The extremes of each series and of its table statistics, and the role of 0."""

    minimum: Float[np.ndarray, " _series"]
    maximum: Float[np.ndarray, " _series"]
    is_bounded_at_zero: Bool[np.ndarray, " _series"]
    zero: Float[np.ndarray, " _series"]  # as in `SeriesSet`


def describe_support(
    history: Histories,
    cell: Int[np.ndarray, " series"],
    statistics: Float[np.ndarray, "series columns"],
    task: Task,
) -> Support:
    """0 is a bound only for counts, a mass at 0, or values that slow down or stop near it."""

    def reduce_series(operation: np.ufunc, values: np.ndarray) -> np.ndarray:
        return history.reduce_cells(operation, 1.0 * values).ravel()[cell]

    has_history = history.counts.ravel()[cell] > 0
    table_extremes = statistics[:, [columns.MINIMUM_COLUMN, columns.MAXIMUM_COLUMN]]
    own_minimum = reduce_series(np.minimum, history.value)
    own_maximum = reduce_series(np.maximum, history.value)
    minimum = np.minimum(table_extremes[:, 0], np.where(has_history, own_minimum, np.inf))
    maximum = np.maximum(table_extremes[:, 1], np.where(has_history, own_maximum, -np.inf))

    is_count = reduce_series(np.add, history.value % 1 != 0) == 0
    is_count &= (table_extremes % 1 == 0).all(axis=1)
    has_zeros = reduce_series(np.add, history.value == 0) >= MIN_ZERO_COUNT
    is_bounded = (minimum >= 0) & (is_count | has_zeros | _mark_table_bounds(statistics))

    own_range = own_maximum - own_minimum
    reach = own_range * max(MIN_REACH_FRACTION, 2 * task.horizon / task.history)
    is_recent = 2 * (history.position + 1) > history.counts.ravel()[history.cell]
    recent_minimum = reduce_series(np.minimum, np.where(is_recent, history.value, np.inf))
    is_crossing = (minimum >= 0) & ~is_bounded & (recent_minimum < reach)
    zero = np.where(is_crossing, -ZERO_SHIFT_RANGE_COUNT * own_range, 0)
    return Support(minimum, maximum, is_bounded, zero)


def _mark_table_bounds(
    statistics: Float[np.ndarray, "series columns"],
) -> Bool[np.ndarray, " series"]:
    """Whether the statistics of a variable with no negative value show a bound at 0."""
    table = columns.unpack_statistics(statistics)
    low, lower_quartile, median, _, high = np.asarray(table.quantiles).T
    approach_fraction = np.where(lower_quartile < table.step, 0.25, 0.05 * (low < table.step / 2))
    chance = np.maximum(table.row_count, 1) ** -0.5
    return np.asarray(
        (low == 0)
        | (table.dynamics[:, 2] > MIN_STEP_GROWTH + STEP_GROWTH_MARGIN * chance)
        | (high - median > (MIN_SKEW_RATIO + SKEW_RATIO_MARGIN * chance) * (median - low))
        | (approach_fraction * table.row_count >= MIN_APPROACH_COUNT)
        | (statistics[:, columns.RELATIVE_STEP_COLUMN] > 0)
    )


def estimate_tails(
    statistics: Float[np.ndarray, "queries columns"], is_constant: Bool[np.ndarray, " queries"]
) -> Float[np.ndarray, "queries 5"]:
    """Returns the `tails` of `Forecasts`, for the series that rarely or never leave their median.

    After n equal values, the next differs with probability 1 / (n + 1).
    """
    median = statistics[:, [columns.MEDIAN_COLUMN]]
    row_count = statistics[:, [columns.ROW_COUNT_COLUMN]]
    rates = statistics[:, columns.CHANGE_RATE_COLUMNS]
    is_rare = rates.sum(axis=1, keepdims=True) <= MAX_RARE_FRACTION
    rates = np.minimum(rates, MAX_TAIL_PROBABILITY) * is_rare
    sizes = statistics[:, columns.CHANGE_SIZE_COLUMNS] * is_rare

    unseen_rate = np.minimum(1 / (row_count + 1), MAX_UNSEEN_PROBABILITY)
    unseen_rates = unseen_rate * np.where(median == 0, [[0, 1]], 0.5)
    unseen_size = np.where(median == 0, 1, UNSEEN_CHANGE_FRACTION * abs(median))
    rates = np.where(is_constant[:, None], unseen_rates, rates)
    sizes = np.where(is_constant[:, None], unseen_size, sizes)
    return np.hstack([median, rates, sizes])
