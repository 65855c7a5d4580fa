"""Calendar arithmetic, in each record's time zone."""

import dataclasses
import datetime
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import pandas as pd
from jaxtyping import Float

from mmists_jax.data.durations import SECONDS, Duration
from mmists_jax.data.table import Events, Table
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

Zones = Sequence[datetime.tzinfo] | None
DAY = SECONDS["d"]
# Zero-based days of the month. All but the first can end a month; it stands for any earlier day.
LATE_DAYS = np.arange(26, 31)


def to_timestamps(seconds: RowFloats) -> pd.DatetimeIndex:
    """Converts seconds since 1970 to zoneless timestamps, rounded to microseconds."""
    return pd.DatetimeIndex(np.round(seconds * 1e6).astype("datetime64[us]"))


def to_seconds(timestamps: pd.DatetimeIndex) -> RowFloats:
    """Converts timestamps to seconds since 1970, in UTC if they have a zone."""
    naive = timestamps if timestamps.tz is None else timestamps.tz_convert(None)
    since_epoch = naive.to_numpy("datetime64[us]") - np.datetime64(0, "us")
    return np.asarray(since_epoch / np.timedelta64(1, "s"))


def iterate_zone_rows(
    zones: Sequence[datetime.tzinfo], record: RowIndices
) -> Iterator[tuple[datetime.tzinfo, RowMask]]:
    """Each distinct zone of the records, and the rows that are in it."""
    indices = {zone: index for index, zone in enumerate(dict.fromkeys(zones))}
    zone_index = np.array([indices[zone] for zone in zones], int)[record]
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


def from_local_causally(local: RowFloats, record: RowIndices, table: Table) -> RowFloats:
    """The first instant at which each record's clock reads `local`. No later row affects it."""
    if (offsets := table.utc_offsets) is None:
        return from_local(local, record, table.zones)
    is_first = np.diff(offsets.record, prepend=-1) != 0
    start = np.where(is_first, -np.inf, offsets.time)
    stop = np.where(np.roll(is_first, -1), np.inf, np.roll(offsets.time, -1))
    local_stop = pd.Series(stop + offsets.seconds).groupby(offsets.record).cummax().to_numpy()
    row = Events(offsets.record, local_stop).locate_rows(record, local)
    return np.maximum(local - offsets.seconds[row], start[row])


@dataclasses.dataclass(frozen=True)
class Calendar:
    """The zone and the monthly day of each of `record`, inferred from all of that record's rows.

    It lays out a data set's windows. Forecast requests use `CausalCalendar`.
    """

    table: Table
    record: RowIndices

    def find_zones(self) -> tuple[RowIndices, Zones]:
        """Returns an index into a list of zones for each entry, and that list."""
        return self.record, self.table.zones

    def shift_times(
        self, time: RowFloats, duration: Duration, count: RowIndices | int = 1
    ) -> RowFloats:
        """Adds `count` durations. Calendar days keep the time of day; months also keep the day."""
        if not (duration.month_count or duration.day_count):
            return time + count * duration.length
        zones = self.find_zones()
        day, time_of_day = np.divmod(to_local(time, *zones), DAY)
        date = day.astype("datetime64[D]")
        if duration.month_count:
            months = np.asarray(count * duration.month_count).astype("timedelta64[M]")
            monthly_day = self._find_monthly_days(date)
            if self.table.events:  # a sum at a month's last second is followed by whole months
                ends_month = _split_dates(date)[1] & (time_of_day >= DAY - 1)
                monthly_day = np.where(ends_month, LATE_DAYS[-1], monthly_day)
            date = _build_date(date.astype("datetime64[M]") + months, monthly_day)
        day = date.astype(np.int64) + count * duration.day_count
        return np.where(count == 0, time, from_local(day * DAY + time_of_day, *zones))

    def measure_duration(
        self, time: RowFloats, duration: Duration, direction: int
    ) -> RowFloats | float:
        """The length of a history (`direction` -1) or a horizon (1) from each time."""
        if not duration.month_count:
            return duration.length
        return abs(self.shift_times(time, duration, direction) - time)

    def _get_end(self) -> RowFloats | float:
        """The exclusive end of the rows that the calendar is inferred from."""
        return np.inf

    def _build_row_calendar(self, rows: Events) -> "Calendar":
        return Calendar(self.table, rows.record)

    def _find_monthly_days(self, date: np.ndarray) -> RowIndices:
        """Monthly data on the 31st go from 30 April to 31 May, where daily data go to 30 May."""
        day, is_month_end = _split_dates(date)
        first_times = self._find_first_late_days()
        lowest = day
        highest = np.where(is_month_end, LATE_DAYS[-1], day)
        # A row is a lower bound on the monthly day, and also an upper one unless it ends a month.
        for index, late_day in enumerate(LATE_DAYS):
            is_inner, is_last = first_times[:, self.record, index] < self._get_end()
            lowest = np.where(is_inner | is_last, np.maximum(lowest, late_day), lowest)
            highest = np.where(is_inner, np.minimum(highest, late_day), highest)
        return np.where(is_month_end & (lowest <= highest), lowest, day)

    def _find_first_late_days(self) -> Float[np.ndarray, "2 records late_days"]:
        """When each record first has a row on each of `LATE_DAYS`: within a month, or ending it."""
        table = self.table
        key = ("first late days", type(self).__name__)
        if key not in table.cache:
            first_times = np.full((2, len(table.ids), len(LATE_DAYS)), np.inf)
            for rows in table.observations.iterate_chunks():
                local = to_local(rows.time, *self._build_row_calendar(rows).find_zones())
                day, is_month_end = _split_dates((local // DAY).astype("datetime64[D]"))
                cell = (is_month_end.astype(int), rows.record, (day - LATE_DAYS[0]).clip(min=0))
                np.minimum.at(first_times, cell, rows.time)
            table.cache[key] = first_times
        return table.cache[key]


@dataclasses.dataclass(frozen=True)
class CausalCalendar(Calendar):
    """A calendar that is inferred only from the rows before each entry's `origin`."""

    origin: RowFloats
    just_after: RowMask | bool  # a row at the origin itself counts as before it

    def find_zones(self) -> tuple[RowIndices, Zones]:
        """With offsets: the record's latest, or else the latest change of any record, or UTC."""
        if (offsets := self.table.utc_offsets) is None:
            return super().find_zones()
        end = self._get_end()
        order = np.argsort(offsets.time, kind="stable")
        fallback = np.append(0.0, offsets.seconds[order])[np.searchsorted(offsets.time[order], end)]
        row = offsets.locate_rows(self.record, end) - 1
        is_found = (row >= 0) & (offsets.record[row] == self.record)
        index, distinct = pd.factorize(np.where(is_found, offsets.seconds[row], fallback))
        return index, [datetime.timezone(datetime.timedelta(seconds=s)) for s in distinct]

    def _get_end(self) -> RowFloats:
        return np.where(self.just_after, np.nextafter(self.origin, np.inf), self.origin)

    def _build_row_calendar(self, rows: Events) -> Calendar:
        return CausalCalendar(self.table, rows.record, rows.time, True)


def _split_dates(date: np.ndarray) -> tuple[RowIndices, RowMask]:
    """Returns each date's zero-based day of the month, and whether it is the month's last."""
    month = date.astype("datetime64[M]")
    next_date = date + np.timedelta64(1, "D")
    return (date - month).astype(int), next_date.astype("datetime64[M]") != month


def _build_date(month: np.ndarray, day_index: RowIndices) -> np.ndarray:
    """The date at `day_index` in each month, clipped to the month's last day."""
    last_date = (month + np.timedelta64(1, "M")) - np.timedelta64(1, "D")
    return np.minimum(month + day_index.astype("timedelta64[D]"), last_date)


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
