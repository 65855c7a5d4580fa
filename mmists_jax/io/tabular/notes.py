"""A table of timestamped texts.

A note with only a date may have been written at any time of that day. Beside observations with
times of day, it therefore counts from the end of the day.
"""

import dataclasses
import logging
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from mmists_jax.config import DataConfig
from mmists_jax.data.durations import Duration
from mmists_jax.data.local_time import (
    DAY,
    Calendar,
    CausalCalendar,
    from_local,
    from_local_causally,
    to_local,
)
from mmists_jax.data.table import NoteConvention, Notes, Table
from mmists_jax.data.times import check_clock
from mmists_jax.errors import format_names
from mmists_jax.io.tabular.files import Source, read_raw_table
from mmists_jax.io.tabular.keys import (
    drop_rows_without_keys,
    find_key_columns,
    read_ids,
    read_times,
)
from mmists_jax.io.tabular.time_parser import Times
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

log = logging.getLogger("mmists")

# Databases write a date with the time 00:00. This many notes, all at 00:00, count as dates.
MIN_MIDNIGHT_NOTE_COUNT = 3
MIN_MIDNIGHT_FRACTION = 0.05  # fewer timestamps at 00:00 than this and that count are real times
MIN_SERIAL_DATE = 18_000  # about 1950, in a spreadsheet's days
_HAS_TIME = r"(?i):|\dT\d|\d ?[ap]m|^\d{10,}$"
_ONE_DAY = Duration(DAY, day_count=1)


class _RawNotes(NamedTuple):
    """A table's notes, with their times as they were written."""

    name: str
    record: RowIndices  # -1 for an id that the observations lack
    times: Times
    text: Shaped[np.ndarray, " rows"]
    time_of_day: RowFloats  # NaN for numbers that are not dates
    is_plain_date: RowMask  # text with no time of day
    is_text: bool  # the column of times keeps each cell's format

    def mark_dates(self, is_midnight_date: RowMask | bool) -> RowMask:
        return self.is_plain_date | (self.time_of_day == 0) & is_midnight_date

    def check_clock(self, table: Table, is_date: RowMask) -> bool:
        """Returns whether these are zoneless dates, to be read in the zones of `table`."""
        if is_date.all() and (self.times.clock, table.clock) == ("naive", "zoned"):
            return True
        check_clock(self.times.clock, table.clock, self.name)
        return False


def attach_notes(
    source: Source,
    config: DataConfig,
    table: Table,
    table_times: Times,
    stored: NoteConvention | None,
) -> Table:
    """Reads a data set's notes. What `stored` leaves open is inferred from all of its rows."""
    if (notes := _read_raw_notes(source, config, table)) is None:
        return dataclasses.replace(table, note_convention=stored)
    convention = _infer_convention(notes, table_times, stored)
    is_date = notes.mark_dates(bool(convention.is_midnight_date))
    start = notes.times.values
    if notes.check_clock(table, is_date):
        start = from_local(start, notes.record, table.zones)
    end = _add_day(Calendar(table, notes.record), start)
    table = dataclasses.replace(table, note_convention=convention)
    return _add_notes(table, notes, start, end, is_date & convention.has_times_of_day, config)


def attach_notes_causally(
    source: Source, config: DataConfig, table: Table, stored: NoteConvention | None
) -> Table:
    """Reads notes to forecast from. No row or note that is later than a note affects its time."""
    if (notes := _read_raw_notes(source, config, table)) is None:
        return table
    if stored is None or stored.is_midnight_date is None:
        is_date = notes.mark_dates(_infer_midnight_dates_causally(notes))
    else:
        is_date = notes.mark_dates(stored.is_midnight_date)
    written = notes.times.values
    record = notes.record.clip(min=0)
    if notes.check_clock(table, is_date):
        start = from_local_causally(written, record, table)
        end = from_local_causally(written + DAY, record, table)
    else:
        start = written
        end = _add_day(CausalCalendar(table, record, start, True), start)
    is_delayed = is_date & (stored.has_times_of_day if stored else ~_mark_daily_past(table, start))
    return _add_notes(table, notes, start, end, is_delayed, config)


def _read_raw_notes(source: Source, config: DataConfig, table: Table) -> _RawNotes | None:
    """None if no row has a text."""
    raw_table = read_raw_table(source, config, "the notes")
    id_column, time_column = find_key_columns(raw_table, config, table)
    others = [name for name in raw_table.frame.columns if name not in (time_column, id_column)]
    default_column = others[0] if len(others) == 1 else "text"
    text_column = raw_table.require_column(config.text_column or default_column, "--text-column")
    raw_table = raw_table.select_rows(~raw_table.find_blank_cells(text_column))
    raw_table = drop_rows_without_keys(raw_table, time_column, [id_column], [text_column], config)
    if raw_table.frame.empty:
        return None
    ids = read_ids(raw_table, id_column, table.ids)
    record = pd.Index(table.ids).get_indexer(ids.categories)[ids.codes]
    if unknown_count := (record < 0).sum():
        names = format_names(ids[record < 0].unique(), 3)
        log.warning(
            f"{unknown_count:,} of {len(record):,} notes are for ids that the table lacks: {names}."
        )
    times = read_times(raw_table, time_column, config)
    time_of_day = _compute_times_of_day(times)
    is_serial = config.time_unit == "d" and times.values.min() > MIN_SERIAL_DATE
    if times.clock == "number" and not is_serial:
        time_of_day = np.full(len(record), np.nan)
    is_text = times.clock != "number" and raw_table.frame[time_column].dtype.kind != "M"
    is_plain_date = np.zeros(len(record), bool)
    if is_text:
        has_time = raw_table.get_text(time_column).str.contains(_HAS_TIME).to_numpy(bool)
        is_plain_date = (time_of_day == 0) & ~has_time
    text = raw_table.get_text(text_column).to_numpy(object)
    return _RawNotes(raw_table.name, record, times, text, time_of_day, is_plain_date, is_text)


def _add_notes(
    table: Table,
    notes: _RawNotes,
    start: RowFloats,
    end: RowFloats,
    is_delayed: RowMask,
    config: DataConfig,
) -> Table:
    """A note's time is its `start`, or where `is_delayed`, the `end` of its day."""
    time = start
    if is_delayed.any() and config.note_dates != "start":
        time = np.where(is_delayed, end, start)
        log.info(
            f"{is_delayed.sum():,} notes have no time of day, so each counts from the end of its "
            "day. If they are known when it begins, pass --note-dates start."
        )
    keys = pd.DataFrame({"record": notes.record, "time": time, "text": notes.text})
    keys = keys[notes.record >= 0]
    if config.duplicates not in ("mean", "sum"):  # those count exact repeats, as of observations
        keys = keys.drop_duplicates()
    rows = keys.sort_values(["record", "time", "text"]).index.to_numpy()
    return dataclasses.replace(table, notes=Notes(notes.record, time, notes.text).select_rows(rows))


def _add_day(calendar: Calendar, time: RowFloats) -> RowFloats:
    """Numbers that are dates count days."""
    return time + 1 if calendar.table.clock == "number" else calendar.shift_times(time, _ONE_DAY)


def _compute_times_of_day(times: Times) -> RowFloats:
    if times.clock == "number":
        return chunks.map_chunks(lambda time: time % 1, times.values)
    return times.compute_times_of_day()


def _infer_convention(
    notes: _RawNotes, table_times: Times, stored: NoteConvention | None
) -> NoteConvention:
    is_midnight_date = stored.is_midnight_date if stored else None
    return NoteConvention(
        has_times_of_day=(
            stored.has_times_of_day if stored else bool(_compute_times_of_day(table_times).any())
        ),
        is_midnight_date=(
            _infer_midnight_date(notes) if is_midnight_date is None else is_midnight_date
        ),
    )


def _infer_midnight_date(notes: _RawNotes) -> bool | None:
    """Whether a timestamp at 00:00 is a date, judged by all the notes."""
    is_midnight = notes.time_of_day == 0
    if not is_midnight.any():
        return None
    if notes.is_plain_date[is_midnight].all():  # parsing these gives timestamps at 00:00
        return True
    if notes.is_text and len(is_midnight) < MIN_MIDNIGHT_NOTE_COUNT:
        return False
    return bool(_infer_midnight_dates_causally(notes)[notes.times.values.argmax()])


def _infer_midnight_dates_causally(notes: _RawNotes) -> RowMask:
    """For each note: whether a timestamp at 00:00 is a date, judged by the notes up to its time.

    In text, it is one if all notes are at 00:00. In timestamps, it is a real time only where it is
    rare, or where a schedule has another time of day that is as frequent.
    """
    order = np.argsort(notes.times.values, kind="stable")
    time_of_day = pd.Series(notes.time_of_day[order])
    is_midnight = (time_of_day == 0).to_numpy()
    note_count = np.searchsorted(notes.times.values[order], notes.times.values, "right")
    midnight_count = np.cumsum(is_midnight)[note_count - 1]
    if notes.is_text:
        return midnight_count == note_count
    repeats = time_of_day.groupby(time_of_day.round(6).mask(is_midnight)).cumcount() + 1
    other_count = repeats.fillna(0).cummax().to_numpy()[note_count - 1]
    min_count = np.minimum(MIN_MIDNIGHT_NOTE_COUNT, MIN_MIDNIGHT_FRACTION * note_count)
    is_scheduled = other_count >= np.maximum(MIN_MIDNIGHT_NOTE_COUNT, midnight_count / 2)
    return (midnight_count >= min_count) & ~is_scheduled


def _mark_daily_past(table: Table, time: RowFloats) -> RowMask:
    """Whether the table has observations up to each time, and none of them has a time of day."""
    first = np.inf
    first_with_time_of_day = np.inf
    day_length = 1 if table.clock == "number" else DAY
    for rows in table.observations.iterate_chunks():
        zones = CausalCalendar(table, rows.record, rows.time, True).find_zones()
        has_time_of_day = to_local(rows.time, *zones) % day_length != 0
        first = rows.time.min(initial=first)
        first_with_time_of_day = rows.time[has_time_of_day].min(initial=first_with_time_of_day)
    return (first <= time) & (time < first_with_time_of_day)
