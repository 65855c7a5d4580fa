"""The steps of the stride through each record and split, at whose starts origins lie."""

import dataclasses
import functools
from typing import Self

import numpy as np
from jaxtyping import Float

from mmists_jax.data.local_time import Calendar
from mmists_jax.data.splits import SplitStarts, get_split_bounds
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.window_lengths import WindowLengths
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

# The fractional parts of its multiples are evenly distributed for any count.
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclasses.dataclass(frozen=True)
class StepGrid:
    """Numbers the strides of each record and split, and gives the origin of each."""

    table: Table
    lengths: WindowLengths
    first: Float[np.ndarray, " records"]  # each record's first time
    bounds: Float[np.ndarray, "records splits"]  # where each split starts
    anchors: Float[np.ndarray, "records splits"]  # where step 0 starts
    tolerance: float

    @classmethod
    def fit(
        cls, table: Table, target_rows: Observations, starts: SplitStarts, lengths: WindowLengths
    ) -> Self:
        """Anchors the steps of every record and split."""
        first, _ = table.get_time_range()
        bounds = get_split_bounds(starts)
        # A stated stride counts from the start of each split, which fixes the origins' phase.
        if lengths.is_staggered:
            phase = np.arange(len(first)) * GOLDEN_RATIO % 1
            anchors = np.broadcast_to(
                (first - phase * lengths.stride.length)[:, None], bounds.shape
            )
        else:
            anchors = np.maximum(bounds, first[:, None])
        # Times such as 0.3 are not exact, and rounding must not move them across a step boundary.
        magnitude = max(abs(target_rows.time.min()), abs(target_rows.time.max()))
        tolerance = 1e-9 * lengths.stride.length + 4 * np.spacing(magnitude)
        return cls(table, lengths, first, bounds, anchors, tolerance)

    def count_steps(self, record: RowIndices, split: RowIndices, time: RowFloats) -> RowIndices:
        """The number of whole strides from each row's anchor to its time."""
        anchor = self.anchors[record, split]
        stride = self.lengths.stride
        elapsed = time - anchor + self.tolerance
        if not stride.month_count:
            return (elapsed // stride.length).astype(np.int64)
        nearest = np.round(elapsed / stride.length).astype(np.int64)
        start = Calendar(self.table, record).shift_times(anchor, stride, nearest)
        return nearest - (start > time + self.tolerance)

    def compute_origins(self, record: RowIndices, split: RowIndices, step: RowIndices) -> RowFloats:
        """The time at which each step starts."""
        stride = self.lengths.stride._replace(day_count=0)
        time = Calendar(self.table, record).shift_times(self.anchors[record, split], stride, step)
        if not self.lengths.is_staggered:
            return time
        # Rounded up to the table's time resolution, so that hourly data get origins on the hour.
        first = self.first[record]
        ticks = (time - first) * self._ticks_per_unit
        index = np.ceil(ticks / self._resolution - 1e-9).clip(min=0)
        return first + index * self._resolution / self._ticks_per_unit

    def mark_movable_steps(self, record: RowIndices, step: RowIndices) -> RowMask:
        """The steps whose origin may move back to just after the latest observation."""
        return (step + record) % 2 == 0

    @property
    def _ticks_per_unit(self) -> float:
        return 10 ** np.ceil(5 - np.log10(self.lengths.stride.length))

    @functools.cached_property
    def _resolution(self) -> int:
        """The greatest common divisor of the times since each record's first, in ticks."""
        divisor = 0
        for rows in self.table.observations.iterate_chunks():
            ticks = np.round((rows.time - self.first[rows.record]) * self._ticks_per_unit)
            divisor = int(np.gcd.reduce(ticks.clip(max=2**62).astype(np.int64), initial=divisor))
        return max(1, divisor)


class BacktestGrid(StepGrid):
    """Puts origins where `predict` does, so that regular data have one lead time for each step."""

    def compute_origins(self, record: RowIndices, split: RowIndices, step: RowIndices) -> RowFloats:
        """A fold's model has seen the rows before its test period, so a history holds them too."""
        return np.maximum(super().compute_origins(record, split, step), self.bounds[record, split])

    def mark_movable_steps(self, record: RowIndices, step: RowIndices) -> RowMask:
        """Every step is movable."""
        return np.ones(len(step), bool)
