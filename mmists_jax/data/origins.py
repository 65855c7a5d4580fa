"""Origins as single times. A history ends strictly before its origin.

An origin just after an observation is therefore written a little later than that observation.
"""

import numpy as np
from jaxtyping import Bool, Float

from mmists_jax.data.durations import Duration
from mmists_jax.data.local_time import DAY, CausalCalendar
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

MICROSECOND = 1e-6


def build_window_calendar(samples: WindowSet) -> CausalCalendar:
    """The calendar of each window, as of its origin."""
    windows = samples.windows
    return CausalCalendar(
        samples.table, windows["record"], windows["origin"], windows["just_after"]
    )


def compute_horizon_ends(calendar: CausalCalendar, task: Task) -> RowFloats:
    """The last time within each origin's horizon, allowing for rounding and a day of 25 hours."""
    end = calendar.shift_times(calendar.origin, task.durations[1])
    end = np.maximum(end, _shift_by_local_horizon(calendar, task))
    return end + _compute_tolerance(end, task)


def compute_period_ends(calendar: CausalCalendar, task: Task) -> RowFloats:
    """The exclusive end of each horizon as a period, which includes only one of its two ends."""
    end = _shift_by_local_horizon(calendar, task)
    return end + np.where(calendar.just_after, 1, -1) * _compute_tolerance(end, task)


def _shift_by_local_horizon(calendar: CausalCalendar, task: Task) -> RowFloats:
    """A horizon of whole days ends at the origin's local time of day."""
    horizon = task.durations[1]
    if calendar.table.zones is not None and not (task.horizon % DAY or horizon.month_count):
        horizon = Duration(task.horizon, day_count=int(task.horizon // DAY))
    return calendar.shift_times(calendar.origin, horizon)


def _compute_tolerance(end: RowFloats, task: Task) -> RowFloats:
    return np.asarray(1e-9 * task.horizon + 4 * np.spacing(abs(end)))


def compute_offset(time: RowFloats, task: Task) -> RowFloats:
    """How far after an observation its origin is written: the finest step that a file keeps."""
    if task.clock != "number":
        return np.ceil(np.spacing(abs(time)) / MICROSECOND) * MICROSECOND
    # A power of two, so that adding and subtracting it is exact.
    return 2.0 ** np.ceil(np.log2(np.maximum(1e-9 * task.horizon, 8 * np.spacing(abs(time)))))


def compute_window_offsets(samples: WindowSet, task: Task) -> Float[np.ndarray, " samples"]:
    """How much later than its time each origin is written; 0 unless it is `just_after`."""
    return compute_offset(samples.windows["origin"], task) * samples.windows["just_after"]


def encode_origins(samples: WindowSet, task: Task) -> Float[np.ndarray, " samples"]:
    """Each window's origin as a single time. `decode_origins` is the inverse."""
    return samples.windows["origin"] + compute_window_offsets(samples, task)


def decode_origins(
    table: Table, task: Task, record: RowIndices, written: RowFloats
) -> tuple[RowFloats, Bool[np.ndarray, " rows"]]:
    """Returns each origin's time, and whether it lies just after an observation at that time."""
    previous = table.measurements.find_previous_times(record, written)
    distance = (written - previous) / compute_offset(written, task)
    just_after: RowMask = (distance > 0.4) & (distance < 2.1)
    return np.where(just_after, previous, written), just_after
