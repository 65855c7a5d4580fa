"""Calendar arithmetic, in each record's time zone."""

import datetime
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Int

from mmists_jax.data.durations import SECONDS, Duration
from mmists_jax.data.ragged import RowFloats, RowIndices, RowMask
from mmists_jax.data.table import Table

Zones = Sequence[datetime.tzinfo] | None
DAY = SECONDS["d"]


def to_timestamps(seconds: RowFloats) -> pd.DatetimeIndex:
    return pd.DatetimeIndex(np.round(seconds * 1e6).astype("datetime64[us]"))


def to_seconds(timestamps: pd.DatetimeIndex) -> RowFloats:
    naive = timestamps if timestamps.tz is None else timestamps.tz_convert(None)
    since_epoch = naive.to_numpy("datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(since_epoch / np.timedelta64(1, "s"))


def iterate_zone_rows(
    zones: Sequence[datetime.tzinfo], record: RowIndices
) -> Iterator[tuple[datetime.tzinfo, RowMask]]:
    """Each distinct zone of the records, and the rows that are in it."""
    indices = {zone: index for index, zone in enumerate(dict.fromkeys(zones))}
    zone_index = np.array([indices[zone] for zone in zones])[record]
    return ((zone, zone_index == index) for zone, index in indices.items())


def to_local(time: RowFloats, record: RowIndices, zones: Zones) -> RowFloats:
    """The wall-clock time of each instant, in its record's zone."""
    return _convert_by_zone(
        time, record, zones, lambda t, zone: t.tz_localize("UTC").tz_convert(zone).tz_localize(None)
    )


def from_local(local: RowFloats, record: RowIndices, zones: Zones) -> RowFloats:
    """A repeated wall-clock time is its first occurrence, and a skipped one the next valid time."""
    return _convert_by_zone(
        local, record, zones, lambda t, zone: t.tz_localize(zone, True, "shift_forward")
    )


def shift_times(
    table: Table,
    record: RowIndices,
    time: RowFloats,
    duration: Duration,
    count: RowIndices | int = 1,
) -> RowFloats:
    """Adds `count` durations. Calendar days keep the time of day; months also keep the day."""
    if not (duration.month_count or duration.day_count):
        return time + count * duration.length
    day, time_of_day = np.divmod(to_local(time, record, table.zones), DAY)
    date = day.astype("datetime64[D]")
    if duration.month_count:
        month = date.astype("datetime64[M]")
        new_month = month + np.asarray(count * duration.month_count).astype("timedelta64[M]")
        # Monthly data on the 31st go from 30 April to 31 May, where daily data go to 30 May.
        monthly_day = _find_monthly_days(table)[record]
        is_monthly = (monthly_day >= 0) & (date == _build_date(month, monthly_day))
        date = _build_date(new_month, np.where(is_monthly, monthly_day, (date - month).astype(int)))
    day = date.astype(np.int64) + count * duration.day_count
    return np.where(count == 0, time, from_local(day * DAY + time_of_day, record, table.zones))


def measure_duration(
    table: Table, record: RowIndices, time: RowFloats, duration: Duration, direction: int
) -> RowFloats | float:
    """The length of a history (direction -1) or a horizon (1) from each time. Only months vary."""
    if not duration.month_count:
        return duration.length
    return abs(shift_times(table, record, time, duration, direction) - time)


def _build_date(month: np.ndarray, day_index: RowIndices) -> np.ndarray:
    """The date at `day_index` in each month, clipped to the month's last day."""
    last_date = (month + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
    return np.minimum(month + day_index.astype("timedelta64[D]"), last_date)


def _find_monthly_days(table: Table) -> Int[np.ndarray, " records"]:
    """The index of the day of the month on which all of a record's rows fall; -1 if none does."""
    if "monthly_days" in table.cache:
        return table.cache["monthly_days"]

    def iterate_dates() -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
        for rows in table.observations.iterate_chunks():
            date = (to_local(rows.time, rows.record, table.zones) // DAY).astype("datetime64[D]")
            yield rows.record, date, date.astype("datetime64[M]")

    latest = np.full(len(table.ids), -1)
    for record, date, month in iterate_dates():
        np.maximum.at(latest, record, (date - month).astype(int))
    day_index = latest.copy()
    for record, date, month in iterate_dates():
        day_index[record[date != _build_date(month, latest[record])]] = -1
    return table.cache.setdefault("monthly_days", day_index)


def _convert_by_zone(
    time: RowFloats,
    record: RowIndices,
    zones: Zones,
    convert: Callable[[pd.DatetimeIndex, datetime.tzinfo], pd.DatetimeIndex],
) -> RowFloats:
    if zones is None:
        return time
    converted = np.empty(len(time))
    for zone, rows in iterate_zone_rows(zones, record):
        converted[rows] = to_seconds(convert(to_timestamps(time[rows]), zone))
    return converted
