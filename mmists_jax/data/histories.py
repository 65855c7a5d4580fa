"""The gathered rows of some samples: their histories and their queries, in NumPy or in JAX."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.runtime.arrays import (
    AnyArray,
    argsort_indices,
    count_indices,
    get_namespace,
    reduce_runs,
)
from mmists_jax.runtime.ragged import compute_offsets

CellFloats = Float[AnyArray, "samples variables"]  # one value for each variable of each sample


def compute_asinh(x: Float[AnyArray, "*shape"]) -> Float[AnyArray, "*shape"]:
    """Returns asinh(x), from operations that NumPy vectorises.

    This one builds inputs. The networks use `models.layers.compute_asinh`, which saturates.
    """
    xp = get_namespace(x)
    return xp.asarray(xp.copysign(xp.log(abs(x) + xp.sqrt(x * x + 1)), x))


def count_cells(
    cell: Int[AnyArray, " rows"], shape: tuple[int, int]
) -> Int[AnyArray, "samples variables"]:
    """Returns how often each cell occurs, where `cell` holds flat indices into `shape`."""
    return count_indices(cell, shape[0] * shape[1]).reshape(shape)


@dataclasses.dataclass(frozen=True)
class Histories:
    """Observations by sample, variable and time. A cell is one variable of one sample."""

    counts: Int[AnyArray, "samples variables"]
    cell: Int[AnyArray, " rows"]
    time: Float[AnyArray, " rows"]  # from the origin
    value: Float[AnyArray, " rows"]

    @staticmethod
    def from_rows(
        shape: tuple[int, int],
        sample: Int[AnyArray, " rows"],
        variable: Int[AnyArray, " rows"],
        time: Float[AnyArray, " rows"],
        value: Float[AnyArray, " rows"],
    ) -> "Histories":
        """Groups rows by cell. Each sample's rows must be in order of time."""
        cell = sample * shape[1] + variable
        order = argsort_indices(cell, shape[0] * shape[1])
        return Histories(count_cells(cell, shape), cell[order], time[order], value[order])

    @functools.cached_property
    def offsets(self) -> Int[AnyArray, " offsets"]:
        """The first row of each cell, followed by the row count."""
        return compute_offsets(self.counts.ravel())

    @functools.cached_property
    def variable(self) -> Int[AnyArray, " rows"]:
        """Each row's variable."""
        return self.cell % self.counts.shape[1]

    @functools.cached_property
    def position(self) -> Int[AnyArray, " rows"]:
        """Each row's index within its cell, from 0 for the oldest."""
        return get_namespace(self.cell).arange(len(self.cell)) - self.offsets[self.cell]

    @property
    def missing_rate(self) -> CellFloats:
        """One minus each cell's count over the largest count in its sample."""
        return 1 - self.counts / self.counts.max(axis=1, keepdims=True).clip(min=1)

    def compute_steps(self, values: Float[AnyArray, " rows"]) -> Float[AnyArray, " rows"]:
        """The change since the cell's previous observation; 0 for its first."""
        xp = get_namespace(values)
        return xp.where(self.position > 0, xp.diff(values, prepend=values[:1]), 0)

    def reduce_cells(
        self, operation: np.ufunc, values: Float[AnyArray, " rows *columns"]
    ) -> Float[AnyArray, "samples variables *columns"]:
        """Folds each cell's values; 0 for an empty cell."""
        result = reduce_runs(operation, values, self.cell, self.offsets)
        return result.reshape(*self.counts.shape, *values.shape[1:])

    def compute_means(self, values: Float[AnyArray, " rows"]) -> CellFloats:
        """Returns each cell's mean of `values`; 0 for an empty cell."""
        return self.reduce_cells(np.add, values) / self.counts.clip(min=1).astype(values.dtype)

    def compute_medians(self, values: Float[AnyArray, " rows"]) -> CellFloats:
        """Returns each cell's median of standardised `values`; 0 for an empty cell.

        Of two middle values, it takes the one nearer to 0.
        """
        xp = get_namespace(values)
        # The asinh of a value lies within 50 of 0, so one sort orders the values of every cell.
        ordered = values[xp.argsort(100.0 * self.cell + compute_asinh(values.astype(np.float64)))]
        low, high = (self._select_values(ordered, n // 2) for n in (self.counts - 1, self.counts))
        return xp.where(abs(low) < abs(high), low, high)

    def get_last_values(self, values: Float[AnyArray, " rows"]) -> CellFloats:
        """Returns each cell's newest entry of `values`; 0 for an empty cell."""
        return self._select_values(values, self.counts - 1)

    def _select_values(
        self, values: Float[AnyArray, " rows"], position: Int[AnyArray, "samples variables"]
    ) -> CellFloats:
        """Each cell's value at its `position`; 0 for an empty cell."""
        xp = get_namespace(values)
        if not len(values):
            return xp.zeros(self.counts.shape, values.dtype)
        rows = self.offsets[:-1].reshape(self.counts.shape) + position
        return xp.where(self.counts > 0, values.take(rows, mode="clip"), 0)


@dataclasses.dataclass(frozen=True)
class Queries:
    """The points to forecast, each a variable of a sample at one time, in order of sample."""

    sample: Int[AnyArray, " queries"]
    variable: Int[AnyArray, " queries"]
    time: Float[AnyArray, " queries"]  # from the origin
    value: Float[AnyArray, " queries"]  # NaN where the truth is unknown
    score_unit: Float[AnyArray, " queries"] | None = None  # where the table has its own
