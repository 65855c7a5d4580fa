"""The steps of the stride through each record and split, at whose starts origins lie."""

import dataclasses
import functools

import numpy as np
from jaxtyping import Float

from mmists_jax.data.local_time import shift_times
from mmists_jax.data.ragged import RowFloats, RowIndices
from mmists_jax.data.splits import SplitStarts, get_split_bounds
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.window_lengths import WindowLengths

# The fractional parts of its multiples are evenly distributed for any count.
GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclasses.dataclass(frozen=True)
class StepGrid:
    table: Table
    lengths: WindowLengths
    first: Float[np.ndarray, " records"]  # each record's first time
    anchors: Float[np.ndarray, "records splits"]  # where step 0 starts
    tolerance: float

    @staticmethod
    def fit(
        table: Table, future: Observations, starts: SplitStarts, lengths: WindowLengths
    ) -> "StepGrid":
        (first, _), bounds = table.get_time_range(), get_split_bounds(starts)
        # A stated stride counts from the start of each split, which fixes the origins' phase.
        if lengths.is_staggered:
            phase = np.arange(len(first)) * GOLDEN_RATIO % 1
            anchors = np.broadcast_to(
                (first - phase * lengths.stride.length)[:, None], bounds.shape
            )
        else:
            anchors = np.maximum(bounds, first[:, None])
        # Times such as 0.3 are not exact, and rounding must not move them across a step boundary.
        magnitude = max(abs(future.time.min()), abs(future.time.max()))
        tolerance = 1e-9 * lengths.stride.length + 4 * np.spacing(magnitude)
        return StepGrid(table, lengths, first, anchors, tolerance)

    def count_steps(self, record: RowIndices, split: RowIndices, time: RowFloats) -> RowIndices:
        """The number of whole strides from each row's anchor to its time."""
        anchor, stride = self.anchors[record, split], self.lengths.stride
        elapsed = time - anchor + self.tolerance
        if not stride.month_count:
            return (elapsed // stride.length).astype(np.int64)
        nearest = np.round(elapsed / stride.length).astype(np.int64)
        start = shift_times(self.table, record, anchor, stride, nearest)
        return nearest - (start > time + self.tolerance)

    def compute_origins(self, record: RowIndices, split: RowIndices, step: RowIndices) -> RowFloats:
        stride = self.lengths.stride._replace(day_count=0)
        time = shift_times(self.table, record, self.anchors[record, split], stride, step)
        if not self.lengths.is_staggered:
            return time
        # Rounded up to the table's time resolution, so that hourly data get origins on the hour.
        first, ticks_per_unit, resolution = (
            self.first[record],
            self._ticks_per_unit,
            self._resolution,
        )
        index = np.ceil((time - first) * ticks_per_unit / resolution - 1e-9).clip(min=0)
        return first + index * resolution / ticks_per_unit

    @property
    def _ticks_per_unit(self) -> float:
        return 10 ** np.ceil(5 - np.log10(self.lengths.stride.length))

    @functools.cached_property
    def _resolution(self) -> int:
        """In ticks."""
        divisor = 0
        for rows in self.table.observations.iterate_chunks():
            ticks = np.round((rows.time - self.first[rows.record]) * self._ticks_per_unit)
            divisor = int(np.gcd.reduce(ticks.clip(max=2**62).astype(np.int64), initial=divisor))
        return max(1, divisor)
