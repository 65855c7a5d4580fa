"""Which observations the long-context prior reads: a history window, or a series' whole past."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.models.priors.base import SeriesSet
from mmists_jax.models.priors.long_context.context import MAX_CONTEXT_LENGTH
from mmists_jax.models.priors.packing import compute_calendar_frequency

# A subsample blurs seasonal means, so a context is longer than `MAX_CONTEXT_LENGTH` only to cover
# this many horizons, or this many periods of a calendar cycle.
CONTEXT_HORIZON_COUNT = 8
CONTEXT_PERIOD_COUNT = 3
# About the largest count of pretraining.
MAX_ROW_COUNT = 6 * MAX_CONTEXT_LENGTH


class ContextRows(NamedTuple):
    """Each series' observations are the rows from `start` to `stop`, oldest first."""

    time: Float[np.ndarray, " rows"]
    value: Float[np.ndarray, " rows"]
    start: Int[np.ndarray, " series"]
    stop: Int[np.ndarray, " series"]
    origin: Float[np.ndarray, " series"]  # on the scale of `time`
    # For this long before the origin, the series has no other row. It may be infinite.
    complete_duration: Float[np.ndarray, " series"]


def select_context_rows(series: SeriesSet) -> ContextRows:
    """Returns the newest of the rows that the task allows, as far back as they help."""
    task = series.task
    rows = _select_past_rows(series) if task.reads_whole_past else select_window_rows(series)
    long = np.flatnonzero(rows.stop - rows.start > MAX_CONTEXT_LENGTH)
    stop = rows.stop[long]
    interval = (rows.time[stop - 1] - rows.time[stop - 1 - MAX_CONTEXT_LENGTH]) / MAX_CONTEXT_LENGTH
    frequency = compute_calendar_frequency(task, interval)
    cycle_counts = CONTEXT_PERIOD_COUNT / np.where(frequency > 0, frequency, np.inf)
    cycle_count = (cycle_counts * (cycle_counts <= MAX_ROW_COUNT)).max(axis=1)
    count = np.maximum(CONTEXT_HORIZON_COUNT * task.horizon / interval, cycle_count)
    start = rows.start.copy()
    count = count.round().clip(MAX_CONTEXT_LENGTH, MAX_ROW_COUNT).astype(int)
    start[long] = np.maximum(start[long], stop - count)
    complete_duration = np.where(start > rows.start, 0, rows.complete_duration)
    return rows._replace(start=start, complete_duration=complete_duration)


def select_window_rows(series: SeriesSet) -> ContextRows:
    """Returns the rows of the history window. No earlier row has any effect on them."""
    history = series.history
    return ContextRows(
        time=history.time,
        value=history.value,
        start=history.offsets[series.cell],
        stop=history.offsets[series.cell + 1],
        origin=np.zeros(len(series.cell)),
        complete_duration=np.full(len(series.cell), series.task.history),
    )


def _select_past_rows(series: SeriesSet) -> ContextRows:
    """Returns the rows before each origin, however far before the history window they lie."""
    table = series.samples.table
    rows = table.series_rows
    sample, variable = np.divmod(series.cell, len(table.variables))
    windows = series.samples.windows[sample]
    key = table.get_series_keys(windows["record"], variable)
    origin = windows["origin"]
    first = rows.locate_rows(key, -np.inf)
    stop = rows.locate_rows(key, origin, windows["just_after"])
    # After a gap that outlasts the series itself, a trend would be extrapolated without limit, so
    # only the newest value is kept.
    is_stale = stop > first + 1
    newest_time = rows.time[stop[is_stale] - 1]
    max_gap = np.maximum(series.task.history, newest_time - rows.time[first[is_stale]])
    is_stale[is_stale] = origin[is_stale] - newest_time > max_gap
    start = np.where(is_stale, stop - 1, first)
    return ContextRows(rows.time, rows.value, start, stop, origin, np.where(is_stale, 0, np.inf))
