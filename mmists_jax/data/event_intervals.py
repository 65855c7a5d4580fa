"""The intervals that events are summed over, numbered from a start that no table affects.

An interval's time is its last second, when its sum becomes known. A history therefore holds no
interval that its origin lies within, and the time's date is still that of the interval's last day.
"""

import dataclasses

import numpy as np

from mmists_jax.data.durations import SECONDS, Duration
from mmists_jax.data.local_time import DAY, CausalCalendar, from_local, to_local
from mmists_jax.data.table import Table
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

FIRST_MONDAY = 4 * DAY  # 5 January 1970
# A shorter interval has a fixed length, as a clock change would double it or leave it empty.
MIN_LOCAL_LENGTH = 2 * SECONDS["h"]
# The instant, 1 January 2020, whose UTC offset aligns such intervals with the local hour.
REFERENCE_TIME = 1_577_836_800.0


@dataclasses.dataclass(frozen=True)
class IntervalGrid:
    """Converts between times and interval indices, on the local clock of each calendar entry."""

    duration: Duration
    calendar: CausalCalendar

    @staticmethod
    def build(
        table: Table, record: RowIndices, time: RowFloats, just_after: RowMask | bool = True
    ) -> "IntervalGrid":
        """Returns the grid of `table`, with the clock that each `record` has at its `time`."""
        assert table.event_interval is not None
        return IntervalGrid(table.event_interval, CausalCalendar(table, record, time, just_after))

    def locate_times(self, time: RowFloats) -> RowIndices:
        """Returns the index of the interval that holds each entry's `time`."""
        length = self.duration.length
        if not self._has_dates:  # 0.3 / 0.1 is just below 3
            return np.floor(time / length + 1e-9).astype(np.int64)
        local = (
            self._to_local(time)
            if self.follows_local_clock
            else time + self._compute_hour_offsets()
        )
        if month_count := self.duration.month_count:
            month = (local // DAY).astype("datetime64[D]").astype("datetime64[M]")
            return month.astype(np.int64) // month_count
        return np.floor((local - FIRST_MONDAY + 4e-7) / length).astype(np.int64)

    def compute_starts(self, index: RowIndices) -> RowFloats:
        """Returns the first instant of each entry's interval."""
        if not self._has_dates:
            return index * self.duration.length
        local = FIRST_MONDAY + index * self.duration.length
        if month_count := self.duration.month_count:
            local = (index * month_count).astype("datetime64[M]").astype("datetime64[s]")
            local = local.astype(float)
        if not self.follows_local_clock:
            return local - self._compute_hour_offsets()
        return from_local(local, *self.calendar.find_zones())

    def compute_phases(self, time: RowFloats) -> RowFloats:
        """Returns the fraction of its interval that precedes each entry's `time`."""
        index = self.locate_times(time)
        start = self.compute_starts(index)
        return (time - start) / (self.compute_starts(index + 1) - start)

    def compute_times(self, index: RowIndices) -> RowFloats:
        """Returns the time of each entry's interval: a second, or under 0.1 %, before its end."""
        length = self.duration.length
        has_seconds = self._has_dates and length >= SECONDS["min"]
        digit_count = 0 if has_seconds else 3 - int(np.floor(np.log10(length)))
        time = self.compute_starts(index + 1) - 10.0**-digit_count
        return np.round(time, 6 if self._has_dates else digit_count + 6)

    @property
    def _has_dates(self) -> bool:
        return self.calendar.table.clock != "number"

    @property
    def follows_local_clock(self) -> bool:
        """Whether a clock change lengthens or shortens an interval."""
        return self.duration.length >= MIN_LOCAL_LENGTH

    def _to_local(self, time: RowFloats) -> RowFloats:
        return to_local(time, *self.calendar.find_zones())

    def _compute_hour_offsets(self) -> RowFloats:
        """The part of each UTC offset that is not whole hours, such as India's 30 minutes."""
        return self._to_local(np.full(len(self.calendar.record), REFERENCE_TIME)) % SECONDS["h"]
