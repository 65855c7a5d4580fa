"""The statistics that reduce a series' values at several times to one number, and its queries.

A series is one variable of one sample.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.histories import Queries
from mmists_jax.errors import InputError, format_names
from mmists_jax.runtime.ragged import find_run_starts

# A sum exceeds a threshold only by more than this fraction of it, as 0.1 + 0.2 > 0.3 in floats.
ROUNDING_TOLERANCE = 1e-12


class SeriesIndex:
    """Groups queries into series, which are in order of sample and variable.

    Attributes:
        time_counts: The number of each series' queries.
        first_queries: The index of each series' earliest query.
        last_queries: The index of its latest.
    """

    def __init__(self, queries: Queries) -> None:
        order = np.lexsort((queries.time, queries.variable, queries.sample))
        self._order = order
        self._starts = find_run_starts(queries.sample[order], queries.variable[order])
        self.time_counts = np.diff(self._starts, append=len(order))
        self.first_queries = order[self._starts]
        self.last_queries = order[self._starts + self.time_counts - 1]

    def __len__(self) -> int:
        return len(self._starts)

    def iterate_groups(
        self,
    ) -> Iterator[tuple[Int[np.ndarray, " _series"], Int[np.ndarray, "_series _times"]]]:
        """Yields the series that have each time count, and their queries in order of time."""
        for time_count in np.unique(self.time_counts):
            series = np.flatnonzero(self.time_counts == time_count)
            yield series, self._order[self._starts[series, None] + np.arange(time_count)]


@runtime_checkable
class Statistic(Protocol):
    """A function of a series' values that never falls when one of them rises."""

    def reduce_times(
        self, values: Float[np.ndarray, "series times ..."]
    ) -> Float[np.ndarray, "series ..."]:
        """Returns the statistic over the axis of times."""

    def bound_probability(
        self, probability: Float[np.ndarray, " series"], by_time: Float[np.ndarray, "series times"]
    ) -> Float[np.ndarray, " series"]:
        """Limits a simulated exceedance `probability` by the exact ones of the single times."""


@dataclasses.dataclass(frozen=True)
class LinearStatistic:
    """A `Statistic` whose `reduction` is `np.sum` or `np.mean`."""

    reduction: Any

    def reduce_times(
        self, values: Float[np.ndarray, "series times ..."]
    ) -> Float[np.ndarray, "series ..."]:
        return np.asarray(self.reduction(values, axis=1))

    def bound_probability(
        self, probability: Float[np.ndarray, " series"], by_time: Float[np.ndarray, "series times"]
    ) -> Float[np.ndarray, " series"]:
        return probability


@dataclasses.dataclass(frozen=True)
class ExtremeStatistic:
    """A `Statistic` whose `operation` is `np.maximum` or `np.minimum`."""

    operation: np.ufunc

    def reduce_times(
        self, values: Float[np.ndarray, "series times ..."]
    ) -> Float[np.ndarray, "series ..."]:
        return np.asarray(self.operation.reduce(values, axis=1))

    def bound_probability(
        self, probability: Float[np.ndarray, " series"], by_time: Float[np.ndarray, "series times"]
    ) -> Float[np.ndarray, " series"]:
        return np.asarray(self.operation(probability, self.reduce_times(by_time)))


STATISTICS: dict[str, Statistic] = {
    "sum": LinearStatistic(np.sum),
    "mean": LinearStatistic(np.mean),
    "max": ExtremeStatistic(np.maximum),
    "min": ExtremeStatistic(np.minimum),
}


def get_statistic(name: object, option: str) -> Statistic:
    """Returns the statistic that the argument `option` names."""
    if not isinstance(name, str) or name not in STATISTICS:
        raise InputError(f"{option} is {name!r}, not one of {format_names(STATISTICS)}")
    return STATISTICS[name]


def mark_exceedances(
    value: Float[np.ndarray, "*shape"], threshold: Float[np.ndarray, "*#shape"] | float
) -> Bool[np.ndarray, "*shape"]:
    """Returns whether each statistic is above `threshold` by more than its rounding error."""
    return np.asarray(value > threshold + ROUNDING_TOLERANCE * np.abs(threshold))
