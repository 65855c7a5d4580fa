"""Replacing the rows of event variables by their sum in each interval."""

import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data import limits
from mmists_jax.data.event_intervals import IntervalGrid
from mmists_jax.data.table import Events, Observations, Table, get_variable_indices
from mmists_jax.data.times import to_time_column
from mmists_jax.errors import InputError, format_names
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask, compute_offsets
from mmists_jax.runtime.sorting import sort_rows
from mmists_jax.runtime.spill import allocate_array

log = logging.getLogger("mmists")

# An interval is partial if the table misses a part that usually holds this fraction of the events.
# A month's last day holds less, so a table of dates that ends on that day keeps the month.
MIN_MISSING_FRACTION = 0.04
# At the table's start, that part must also hold this many, as sparse events start anywhere.
MIN_MISSING_COUNT = 3
MAX_SAMPLE_COUNT = 100_000  # of the events that show when in an interval they occur

RecordIndices = Int[np.ndarray, " records"]


def sum_events(table: Table, end_time: float | None = None) -> Table:
    """Returns `table` with a row for each complete interval of each of `table.events`.

    An id's intervals run from its first event to the table's last, or to `end_time` if later.
    """
    is_event = table.mark_variables(table.events)
    events = table.observations.select_variables(is_event)
    if not len(events):
        return table
    index, is_at_start = chunks.map_chunks(
        lambda record, time: _locate_rows(table, record, time), events.record, events.time
    )
    first, stop = _find_complete_intervals(table, events, index, end_time)
    limits.check_event_sum_count(int((stop - first).sum()) * len(table.events))
    others = table.observations.select_variables(~is_event)
    delayed: tuple[str, ...] = ()
    if len(others) and is_at_start.any():
        others, delayed = _delay_measurements(table, others, events, is_at_start, stop)
    parts = (
        tuple(vars(part).values())
        for rows in (_iterate_sums(table, events, index, first, stop), others.iterate_chunks())
        for part in rows
    )
    observations = Observations(*sort_rows(*chunks.concatenate_chunks(parts)))
    return dataclasses.replace(table, observations=observations, delayed_variables=delayed)


def _locate_rows(table: Table, record: RowIndices, time: RowFloats) -> tuple[RowIndices, RowMask]:
    """Returns each row's interval, and whether its time is that interval's start."""
    grid = IntervalGrid.build(table, record, time)
    index = grid.locate_times(time)
    return index, time - grid.compute_starts(index) < 1e-6 * grid.duration.length


def _find_complete_intervals(
    table: Table, events: Observations, index: RowIndices, end_time: float | None
) -> tuple[RecordIndices, RecordIndices]:
    """Returns each record's first interval, and the one after its last.

    The phases of the events in the other intervals show what the table's first and last may lack.
    """
    own_start, own_end = table.get_time_range(events)
    record = np.arange(len(table.ids))
    start = np.full(len(record), np.nanmin(own_start))
    end = np.full(len(record), max(np.nanmax(own_end), -np.inf if end_time is None else end_time))
    first_grid = IntervalGrid.build(table, record, np.fmax(own_start, start))
    last_grid = IntervalGrid.build(table, record, end)
    first = first_grid.locate_times(start)
    last = last_grid.locate_times(end)

    step = len(events) // MAX_SAMPLE_COUNT + 1
    sample = events.select_rows(slice(None, None, step))
    phase = IntervalGrid.build(table, sample.record, sample.time).compute_phases(sample.time)
    later_phases = np.sort(phase[index[::step] > first[sample.record]])
    missing_count = np.searchsorted(later_phases, first_grid.compute_phases(start) - 1e-6)
    starts_late = missing_count > MIN_MISSING_FRACTION * len(later_phases)
    starts_late &= missing_count * step >= MIN_MISSING_COUNT * (last - first)
    earlier_phases = np.sort(phase[index[::step] < last[sample.record]])
    # A time may be a date, so events of the table's last time may be missing too.
    covered_count = np.searchsorted(earlier_phases, last_grid.compute_phases(end) - 1e-6)
    ends_early = covered_count < (1 - MIN_MISSING_FRACTION) * (len(earlier_phases) + 1)

    stop = last + ~ends_early
    own_first = first_grid.locate_times(np.fmax(own_start, start))
    is_first_dropped = starts_late & (own_first == first)
    first = np.where(np.isnan(own_start), stop, np.minimum(own_first + is_first_dropped, stop))
    if is_first_dropped.any():
        log.info("The events start within their first interval, which is left out.")
    is_last_dropped = ends_early & (own_end >= last_grid.compute_starts(last))
    if is_last_dropped.any():
        _report_partial_interval(
            last_grid, int(is_last_dropped.argmax()), bool((first < stop).any())
        )
    return first, stop


def _report_partial_interval(last_grid: IntervalGrid, record: int, has_others: bool) -> None:
    """Warns that `record` loses its last interval, or raises unless the table `has_others`."""
    table = last_grid.calendar.table
    end = last_grid.calendar.origin
    interval_end = last_grid.compute_starts(last_grid.locate_times(end) + 1)
    times = np.array([end[record], interval_end[record]])
    ended, complete = to_time_column(times, np.full(2, record), table.clock, table.zones)
    names = format_names(table.events)
    remedy = f"if the table has all of that interval's events, pass --events-until '{complete}'"
    if not has_others:
        raise InputError(
            f"{names} has no complete --event-interval, as it ends at {ended}; {remedy}"
        )
    log.warning(
        f"The events end at {ended}, so the last interval of {names} may be partial, and is "
        f"left out of the histories; {remedy}."
    )


def _iterate_sums(
    table: Table, events: Observations, index: RowIndices, first: RecordIndices, stop: RecordIndices
) -> Iterator[Observations]:
    variables = np.sort(get_variable_indices(table.events, table.variables))
    offsets = compute_offsets(stop - first)
    sums = allocate_array((int(offsets[-1]), len(variables)), float)
    columns = events.record, index, events.variable, events.value
    for record, interval, variable, value in chunks.iterate_chunks(*columns):
        is_kept = (interval >= first[record]) & (interval < stop[record])
        row = offsets[record] + interval - first[record]
        cell = row * len(variables) + np.searchsorted(variables, variable)
        np.add.at(sums.reshape(-1), cell[is_kept], value[is_kept])
    for rows in chunks.iterate_slices(len(sums), chunks.CHUNK_ROW_COUNT // len(variables) or 1):
        row = np.arange(rows.start, rows.stop)
        record = np.searchsorted(offsets, row, "right") - 1
        time = _compute_sum_times(table, record, first[record] + row - offsets[record])
        yield Observations(
            record.astype(events.record.dtype).repeat(len(variables)),
            time.repeat(len(variables)),
            np.tile(variables, len(row)),
            sums[rows].ravel(),
        )


def _compute_sum_times(table: Table, record: RowIndices, index: RowIndices) -> RowFloats:
    """With UTC offsets, an interval has the offset of its record's last row before it ends."""
    clock_time: Float[np.ndarray, " rows"] = np.zeros(len(record))
    if (offsets := table.utc_offsets) is not None:
        change_index, _ = _locate_rows(table, offsets.record, offsets.time)
        changes = Events(offsets.record, change_index.astype(float))
        clock_time = offsets.time[changes.locate_rows(record, index.astype(float), True) - 1]
    return IntervalGrid.build(table, record, clock_time).compute_times(index)


def delay_times(table: Table, record: RowIndices, time: RowFloats) -> RowFloats:
    """Moves each time that is an interval's start to the time of that interval's sum."""
    index, is_at_start = _locate_rows(table, record, time)
    return np.where(is_at_start, _compute_sum_times(table, record, index), time)


def _delay_measurements(
    table: Table,
    rows: Observations,
    events: Observations,
    is_event_at_start: RowMask,
    stop: RecordIndices,
) -> tuple[Observations, tuple[str, ...]]:
    """While an id's event times only name their interval, its measurements count from its end too.

    Otherwise a day's other columns would precede, and reveal, that day's sum. Those of a partial
    last interval are left out with it. Also returns the variables that have a delayed row.
    """
    is_measured = ~table.mark_variables(table.known_future)
    first_time, _ = table.get_time_range(events)
    is_timed = chunks.map_chunks(np.logical_not, is_event_at_start)
    first_timed, _ = table.get_time_range(events.select_rows(is_timed))
    has_delay = np.zeros(len(table.variables), bool)

    def delay_rows(record: np.ndarray, time: np.ndarray, variable: np.ndarray) -> Any:
        index, is_delayed = _locate_rows(table, record, time)
        is_delayed &= is_measured[variable] & (time >= first_time[record])
        is_delayed &= ~(time >= first_timed[record])
        has_delay[variable[is_delayed]] = True
        delayed_time = np.where(is_delayed, _compute_sum_times(table, record, index), time)
        return delayed_time, ~is_delayed | (index != stop[record])

    time, is_kept = chunks.map_chunks(delay_rows, rows.record, rows.time, rows.variable)
    delayed = tuple(itertools.compress(table.variables, has_delay))
    return dataclasses.replace(rows, time=time).select_rows(is_kept), delayed
