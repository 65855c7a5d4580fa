"""A table of timestamped texts."""

import logging

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mmists_jax.config import DataConfig
from mmists_jax.data import chunks
from mmists_jax.data.durations import Duration
from mmists_jax.data.local_time import DAY, from_local, shift_times
from mmists_jax.data.table import Notes, Table
from mmists_jax.data.times import check_clock
from mmists_jax.errors import format_names
from mmists_jax.tabular.files import Source, read_raw_table
from mmists_jax.tabular.keys import drop_rows_without_keys, find_key_columns, read_ids, read_times
from mmists_jax.tabular.raw_table import RawTable
from mmists_jax.tabular.times import Times

log = logging.getLogger("mmists")

# Databases write a date with the time 00:00. This many notes, all at 00:00, count as dates.
MIN_MIDNIGHT_NOTE_COUNT = 3
MIN_SERIAL_DATE = 18_000  # about 1950, in a spreadsheet's days


def read_notes(source: Source, config: DataConfig, table: Table, table_times: Times) -> Notes:
    raw_table = read_raw_table(source, config, "the notes")
    id_column, time = find_key_columns(raw_table, config, table)
    others = [column for column in raw_table.frame.columns if column not in (time, id_column)]
    only = others[0] if len(others) == 1 else "text"
    text = raw_table.require_column(config.text_column or only, "--text-column")
    raw_table = raw_table.select_rows(~raw_table.find_blank_cells(text))
    raw_table = drop_rows_without_keys(raw_table, time, [id_column], [text], config)
    if raw_table.frame.empty:
        return table.notes
    ids = read_ids(raw_table, id_column, table.ids)
    record = pd.Index(table.ids).get_indexer(ids.categories)[ids.codes]
    times = _read_note_times(raw_table, time, config, table, table_times, record)
    if unknown_count := (record < 0).sum():
        names = format_names(ids[record < 0].unique(), 3)
        log.warning(
            f"{unknown_count:,} of {len(record):,} notes are for ids that the table lacks: {names}."
        )
    texts = raw_table.get_text(text).to_numpy(object)
    keys = pd.DataFrame({"record": record, "time": times, "text": texts})[record >= 0]
    if config.duplicates not in ("mean", "sum"):  # those count exact repeats, as of observations
        keys = keys.drop_duplicates()
    rows = keys.sort_values(["record", "time", "text"]).index.to_numpy()
    return Notes(record, times, texts).select_rows(rows)


def _read_note_times(
    raw_table: RawTable,
    column: str,
    config: DataConfig,
    table: Table,
    table_times: Times,
    record: Int[np.ndarray, " notes"],
) -> Float[np.ndarray, " notes"]:
    """A note with only a date may have been written at any time of that day."""
    times = read_times(raw_table, column, config)
    if times.clock == "number":
        check_clock(times.clock, table.clock, raw_table.name)
        is_serial = config.time_unit == "d" and times.values.min() > MIN_SERIAL_DATE
        needs_shift = is_serial and config.note_dates != "start"
        if needs_shift and chunks.is_any_row(lambda time: time % 1, table_times.values):
            return times.values + _select_date_only(times.values % 1)
        return times.values
    is_date, values = _is_date_only(raw_table, column, times), times.values
    if is_date.all() and (times.clock, table.clock) == ("naive", "zoned"):
        values = from_local(values, record, table.zones)
    else:
        check_clock(times.clock, table.clock, raw_table.name)
    needs_shift = config.note_dates != "start" and is_date.any()
    if not (needs_shift and table_times.compute_times_of_day().any()):
        return values
    log.info(
        f"{is_date.sum():,} notes have no time of day, so each counts from the end of its day. "
        "If they are known when it begins, pass --note-dates start."
    )
    next_day = shift_times(table, record, values, Duration(DAY, day_count=1))
    return np.where(is_date, next_day, values)


def _is_date_only(raw_table: RawTable, column: str, times: Times) -> Bool[np.ndarray, " notes"]:
    time_of_day = times.compute_times_of_day()
    is_midnight = time_of_day == 0
    if raw_table.frame[column].dtype.kind == "M":  # a datetime has lost its original format
        return _select_date_only(time_of_day)
    if is_midnight.all() and len(is_midnight) >= MIN_MIDNIGHT_NOTE_COUNT:
        return is_midnight
    has_time = raw_table.get_text(column).str.contains(r"(?i):|\dT\d|\d ?[ap]m|^\d{10,}$")
    return is_midnight & ~has_time.to_numpy(bool)


def _select_date_only(time_of_day: Float[np.ndarray, " notes"]) -> Bool[np.ndarray, " notes"]:
    """Midnight is a real time where it is rare, or where a schedule has others as frequent."""
    is_midnight = time_of_day == 0
    if is_midnight.sum() < min(MIN_MIDNIGHT_NOTE_COUNT, 0.05 * len(is_midnight)):
        return np.zeros_like(is_midnight)
    _, counts = np.unique(time_of_day[~is_midnight].round(6), return_counts=True)
    max_count = max(MIN_MIDNIGHT_NOTE_COUNT, is_midnight.sum() / 2)
    return is_midnight & (counts.max(initial=0) < max_count)
