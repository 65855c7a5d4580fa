"""The prior's input: one series, and statistics of its variable in the rest of the table."""

from typing import Any, NamedTuple

from jaxtyping import Array, Bool, Float

from mmists_jax.runtime.devices import Tensor

# The first prior keeps the newest half of this many observations, and a subsample of the rest.
MAX_HISTORY_LENGTH = 192


class PriorOutput(NamedTuple):
    """A quantile in the series' units is `center + scale * sinh(knot)`."""

    knots: Float[Array, "*batch queries knots"]
    hidden: Float[Tensor, "*batch queries width"]
    center: Float[Tensor, "*batch"]
    scale: Float[Tensor, "*batch"]


class TableStatistics(NamedTuple):
    quantiles: Float[Tensor, "*batch 5"]  # at 0.05, 0.25, 0.5, 0.75 and 0.95
    deviation: Float[Tensor, "*batch"]  # the mean absolute deviation from the median
    step: Float[Tensor, "*batch"]  # the mean absolute change between consecutive observations
    # Relative to `step`: the drift, the momentum, and how much larger changes are at high values.
    dynamics: Float[Tensor, "*batch 3"]
    gap: Float[Tensor, "*batch"]  # the mean time between observations, in history lengths
    row_count: Float[Tensor, "*batch"]


class Series(NamedTuple):
    """Observations are ordered newest first. Times are in history lengths from the origin."""

    time: Float[Tensor, "*batch length"]
    value: Float[Tensor, "*batch length"]
    mask: Bool[Tensor, "*batch length"]
    query_time: Float[Tensor, "*batch queries"]
    frequency: Float[Tensor, "*batch 3"]  # of the calendar's periods; 0 without a calendar
    zero: Float[Tensor, "*batch"]  # the data's 0, as values may be shifted to fit float32
    table: TableStatistics


def compute_table_statistics(
    value: Float[Tensor, "3 rows"], gap: Float[Tensor, " rows"]
) -> TableStatistics:
    """Works in NumPy and JAX. NaN marks padding, and lags before a series' first observation.

    Args:
        value: Each row's value, and its series' two previous values.
        gap: The time since the previous value, in history lengths.
    """
    xp: Any = value.__array_namespace__()
    levels = xp.asarray([0.01, 0.05, 0.25, 0.5, 0.75, 0.95, 0.99])
    quantiles = xp.nan_to_num(xp.nanquantile(value[0], levels))
    # Winsorising would erase the only variation of a nearly constant variable.
    limit = xp.where(quantiles[-1] > quantiles[0], 0, xp.inf)
    current, previous, earlier = xp.clip(value, quantiles[0] - limit, quantiles[-1] + limit)
    change = current - previous
    median = quantiles[3]
    signed = change, change * xp.sign(previous - earlier), abs(change) * xp.sign(previous - median)
    terms = xp.stack([abs(current - median), abs(change), xp.minimum(gap, 1), *signed])
    counts = (~xp.isnan(terms)).sum(axis=1)
    means = xp.nansum(terms, axis=1) / xp.maximum(counts, 1)
    dynamics = means[3:] / xp.where(means[1] > 0, means[1], 1) * counts[3:] / (counts[3:] + 3)
    return TableStatistics(quantiles[1:-1], means[0], means[1], dynamics, means[2], 1.0 * counts[0])
