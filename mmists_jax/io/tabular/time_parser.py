"""Columns of times: plain numbers, or dates as seconds since 1970."""

import contextlib
import datetime
import re
import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool, Float

from mmists_jax.config import DataConfig
from mmists_jax.data.durations import SECONDS
from mmists_jax.data.local_time import to_local, to_seconds
from mmists_jax.data.table import Clock
from mmists_jax.data.times import CLOCKS, check_clock, format_time
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.numbers import parse_numbers
from mmists_jax.io.tabular.raw_table import RawTable, narrow_full_width
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices
from mmists_jax.runtime.sorting import sort_rows
from mmists_jax.runtime.spill import ArrayBuilder, allocate_array

_TIME_OF_DAY = r"\d:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?[ap]m)?|T\d{4,6}"
_ZONED = rf"(?i)^(.*(?:{_TIME_OF_DAY})) ?(z|utc|gmt|(?:utc|gmt)? ?[+-]\d\d?(?::?\d\d)?)$"
# A zone that cannot be parsed. CST, for example, names several zones.
_OTHER_ZONE = r"\d:\d\d.*(?:\b(?:[A-Z]{3,5}|[A-Z]T|[B-OQ-Z])\b|[+-]\d\d:?\d\d|\dZ)"
_NUMERIC_DATE = r"^(\d\d?)([./-]) ?(\d\d?)[./-] ?(\d{4}|\d\d)\b,?(.*)$"
_WEEKDAY = r"(?i)^(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? *"
_AMBIGUOUS_ORDER = r"[^\d./:-]\d\d?[./-] ?\d\d?[./-] ?\d\d"
_COMPACT = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M", 14: "%Y%m%d%H%M%S"}
_MONTH_NAME = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_MIN_MATCH_FRACTION = 0.9
# As in 202453, 20244, 2024366 and 2024.12: a factor, the year's divisor, and the last index.
_YEAR_CODES = [
    (1, 100, 53, "week"),
    (1, 10, 4, "quarter"),
    (1, 1000, 366, "day"),
    (100, 100, 12, "month"),
]
# Ranges of numbers that encode dates from about 1950 to 2100, and their unit.
_EPOCH_RANGES = [(18e3, 73e3, "an Excel serial date", "d")] + [
    (1e8 / SECONDS[unit], 4e9 / SECONDS[unit], "Unix time", unit)
    for unit in ("s", "ms", "us", "ns")
]
# dateutil fills missing fields from today's date, so a year and a month are required.
_HAS_DATE = (
    r"(?i)^\d{4}[-/.]\d|^\d{8}[T ]"
    r"|[a-z]{3}.*\b\d{4}\b|\b\d{4}\b.*[a-z]{3}|^\d\d?[ -][a-z]{3,}[ -]\d\d\b"
)
# Text in the form of a date. If it does not parse, one of its fields is out of range.
_DATE_FORM = (
    r"(?i)(?:\d{4}[./-]\d\d?[./-]\d\d?|\d\d?[./-]\d\d?[./-](?:\d{4}|\d\d)|\d{8}(?:\d\d){0,3}"
    rf"|\d\d?[ -]{_MONTH_NAME}[ -]\d{{4}}|{_MONTH_NAME} \d\d?,? \d{{4}})"
    r"(?:[T ]\d\d?:\d\d(?::\d\d(?:\.\d+)?)?(?: ?[ap]m)?(?:Z|[+-]\d\d:?\d\d)?)?"
)


class Times(NamedTuple):
    """A parsed time column."""

    values: RowFloats
    clock: Clock
    zone: datetime.tzinfo | None = None  # of a whole column
    offsets: RowFloats | None = None  # seconds ahead of UTC, where text gave them

    def get_zones(self, rows: np.ndarray) -> list[datetime.tzinfo] | None:
        """Returns the zone of each of the `rows`, or None for times without a zone."""
        if self.offsets is None:
            return None if self.zone is None else [self.zone] * len(rows)
        return [datetime.timezone(datetime.timedelta(seconds=s)) for s in self.offsets[rows]]

    def compute_times_of_day(self) -> RowFloats:
        """Seconds since midnight, in each time's original zone."""
        zones = None if self.zone is None else [self.zone]

        def compute_chunk(time: np.ndarray, offset: np.ndarray | int = 0) -> np.ndarray:
            return to_local(time + offset, np.zeros(len(time), int), zones) % SECONDS["d"]

        offsets = () if self.offsets is None else (self.offsets,)
        return chunks.map_chunks(compute_chunk, self.values, *offsets)


def parse_times(raw_table: RawTable, column: str, mark: str, config: DataConfig) -> Times:
    """Parses numbers or dates, and raises on any other cell. `mark` is the decimal mark."""
    if raw_table.get_dtype(column).kind == "m":
        raise InputError(f"column {column!r} holds durations; turn them into numbers or dates")
    if (timestamps := _read_timestamps(raw_table, column)) is not None:
        times = timestamps
    elif _is_mostly_numeric(raw_table, column, mark):
        numbers = parse_numbers(raw_table, column, mark)[0]
        seconds = _parse_compact_dates(numbers) if config.date_order == "ymd" else None
        times = Times(numbers, "number") if seconds is None else Times(seconds, "naive")
    else:
        times = _parse_dates(raw_table, column, config)
    is_invalid = chunks.map_chunks(np.isnan, times.values)
    if is_invalid.any():
        text = raw_table.take_rows(np.array([is_invalid.argmax()]), column).get_text(column).iloc[0]
        raw_table.raise_cell_error(column, is_invalid, _describe_invalid_time(text, times, config))
    return times


def _describe_invalid_time(text: str, times: Times, config: DataConfig) -> str:
    order = f", in the order {config.date_order}" if config.date_order else ""
    # Digits alone are a date only in a column of such dates.
    may_be_date = times.clock != "number" and (config.date_order == "ymd" or not text.isdigit())
    if may_be_date and re.fullmatch(_DATE_FORM, text):
        if not order and re.match(_NUMERIC_DATE, text):
            order = ", in the order of the column's other dates"
        return f"is an impossible date: a field is out of range{order}; correct it"
    problem = f"is not a time like the column's others ({CLOCKS[times.clock]}{order})"
    return f"{problem}; correct it, or pass --bad-values drop if it is blank"


def _read_timestamps(raw_table: RawTable, column: str) -> Times | None:
    """Timestamps, periods and plain ISO dates, the typical cases, are quick. None for any other."""
    seconds = ArrayBuilder()
    zones = set()
    for batch in raw_table.iterate_batches(column):
        cells = batch.frame[column]
        if isinstance(cells.dtype, pd.PeriodDtype):
            cells = cells.dt.start_time
        elif len(cells) and isinstance(cells.iloc[0], pd.Period):  # as objects or categories
            cells = pd.to_datetime(pd.Series([getattr(cell, "start_time", None) for cell in cells]))
        elif len(cells) and cells.dtype.kind == "O" and getattr(cells.iloc[0], "tzinfo", None):
            cells = cells.astype(object).infer_objects()  # as text, they would lose their zone
        if cells.dtype.kind == "O":
            with contextlib.suppress(pa.ArrowInvalid):
                cells = pa.array(batch.get_text(column)).cast(pa.timestamp("us")).to_pandas()
        if cells.dtype.kind != "M":
            return None
        timestamps = pd.DatetimeIndex(cells)
        seconds.append(to_seconds(timestamps))
        zones.add(timestamps.tz)
    if len(zones) > 1:
        return None
    zone = zones.pop()
    return Times(seconds.build_array(), "naive" if zone is None else "zoned", zone)


def reject_dates_as_counts(
    raw_table: RawTable, column: str, numbers: RowFloats, config: DataConfig
) -> None:
    """As counts, dates in digits would leave a gap at each month's end."""
    sample = numbers[:: max(1, len(numbers) // 10_000)]
    if _parse_compact_dates(sample) is not None:
        problem = "looks like a date, not a count; pass --date-order ymd to read it as one"
        raw_table.raise_column_error(column, problem)
    for factor, divisor, last, period in _YEAR_CODES:
        year, index = np.divmod(np.round(sample * factor, 6), divisor)
        is_code = (year >= 1800) & (year < 2200) & np.isin(index, np.arange(1, last + 1))
        if is_code.all() and np.ptp(year) > 0 and len(np.unique(index)) > last // 4 + 1:
            problem = f"looks like a year and a {period}; write the date of each {period}"
            raw_table.raise_column_error(column, problem)
    if config.time_unit is None and re.search(
        r"(?i)[a-z]\s*$", config.history or config.horizon or ""
    ):
        for low, high, kind, unit in _EPOCH_RANGES:
            if low <= sample.min() and sample.max() <= high:
                problem = f"is a plain number, and looks like {kind}"
                remedy = f"pass --time-unit {unit} to give lengths of time with units"
                raw_table.raise_column_error(column, f"{problem}; {remedy}")
    if config.date_order and numbers.min() >= 10_000:  # 010124 is the smallest of such dates
        problem = "is not a date like 20240131 or 31/01/2024; for a count, leave out --date-order"
        raw_table.raise_column_error(column, problem)


def _parse_compact_dates(numbers: RowFloats) -> RowFloats | None:
    """Numbers such as 20240131 as seconds, if nearly all are such dates; NaN for the others."""
    digits = len(f"{np.median(numbers[:1000]):.0f}")
    if digits not in _COMPACT:
        return None

    def parse_chunk(chunk: np.ndarray) -> np.ndarray:
        year = chunk / 10 ** (digits - 4)
        is_candidate = (year >= 1800) & (year < 2200) & (chunk % 1 == 0)
        codes, distinct = pd.factorize(np.where(is_candidate, chunk, 0).astype(np.int64))
        timestamps = pd.to_datetime(distinct.astype(str), format=_COMPACT[digits], errors="coerce")
        return to_seconds(timestamps)[codes]

    seconds = chunks.map_chunks(parse_chunk, numbers)
    return (
        seconds if chunks.map_chunks(np.isfinite, seconds).mean() >= _MIN_MATCH_FRACTION else None
    )


def parse_instant(text: object, option: str, clock: Clock, config: DataConfig) -> float:
    """Parses the value of `option` as one time, which must be of the type `clock`, or "now"."""
    if is_now(text):
        return _get_current_time(option, clock)
    try:
        times = parse_times(RawTable(option, pd.DataFrame({"time": [text]})), "time", ".", config)
    except InputError:
        example = format_time(1.7e9 if clock != "number" else 24, clock)
        raise InputError(f"{option} is {str(text)!r}; write it like {example}") from None
    check_clock(times.clock, clock, option)
    return float(times.values[0])


def is_now(text: object) -> bool:
    """Whether `text` stands for the current time."""
    return isinstance(text, str) and text.strip().lower() == "now"


def _get_current_time(option: str, clock: Clock) -> float:
    """Rounded up to a second. Without a zone, it is what this machine's clock reads."""
    if clock == "number":
        raise InputError(f"{option} is 'now', but the table's times are numbers; give a number")
    now = pd.Timestamp.now("UTC" if clock == "zoned" else None).ceil("s")
    return float(to_seconds(pd.DatetimeIndex([now]))[0])


def _is_mostly_numeric(raw_table: RawTable, column: str, mark: str) -> bool:
    opening = raw_table.take_rows(np.arange(min(1000, len(raw_table))), column)
    values, bad = parse_numbers(opening, column, mark)
    return bool(np.isfinite(values).sum() >= bad.sum())


def _parse_dates(raw_table: RawTable, column: str, config: DataConfig) -> Times:
    texts = (batch.get_text(column) for batch in raw_table.iterate_batches(column))
    codes, distinct = chunks.factorize_chunks(texts, len(raw_table))
    text = distinct.str.replace("[\u00a0\u202f]", " ", regex=True)
    text = narrow_full_width(text).str.replace(_WEEKDAY, "", regex=True)
    zoned = text.str.count(_ZONED).to_numpy(int) > 0
    local = text.str.replace(_ZONED, r"\1", regex=True)
    problem = "is not a time whose zone is clear; write zones as offsets, such as -06:00"
    raw_table.reject_cells(
        column, chunks.take_rows(local.str.contains(_OTHER_ZONE).to_numpy(bool), codes), problem
    )
    if local.str.match(_NUMERIC_DATE).any():
        local = _resolve_date_order(raw_table, column, local, codes, config)
    seconds = _parse_naive_datetimes(local)
    if not zoned.any():
        return Times(chunks.take_rows(seconds, codes), "naive")
    if (naive := ~zoned & ~np.isnan(seconds)).any():
        problem = "mixes times with and without a zone; give them all a zone, or none"
        kinds = (chunks.take_rows(kind, codes) for kind in (naive, zoned))
        raw_table.raise_cell_error(column, min(kinds, key=np.count_nonzero), problem)

    format_key, offset_texts = pd.factorize(text.str.replace(_ZONED, r"\2", regex=True))
    offsets = np.array([_parse_offset(zone) for zone in offset_texts])[format_key]
    id_column = raw_table.find_column(config.get_column("id"))
    record = (
        raw_table.read_categories(id_column).codes
        if id_column
        else allocate_array(codes.shape, np.int8)
    )
    faulty = chunks.take_rows(_find_time_ranges(record, codes, seconds, offsets), codes)
    problem = "is a range of times, or has a UTC offset that no time zone has"
    raw_table.reject_cells(column, faulty, f"{problem}; keep only the time when it ends")
    instants, offsets = (chunks.take_rows(part, codes) for part in (seconds - offsets, offsets))
    return Times(instants, "zoned", offsets=offsets)


def _find_time_ranges(
    record: RowIndices,
    codes: RowIndices,
    local: Float[np.ndarray, " distinct"],
    offsets: Float[np.ndarray, " distinct"],
) -> Bool[np.ndarray, " distinct"]:
    """In 08:00-09:00, the end of the range reads as a negative UTC offset."""
    is_impossible = (offsets < -12 * 3600) | (offsets > 14 * 3600) | (offsets % 900 > 0)
    is_known = ~np.isnan(local + offsets)
    start = local[is_known] % SECONDS["d"]
    end = -offsets[is_known]
    counts = chunks.count_codes(codes, len(local))[is_known]
    if len(end) and (end >= 0).all() and np.average(end > start, weights=counts) >= 0.5:
        instant = local - offsets
        known_rows = chunks.take_rows(is_known, codes)
        record, codes = (chunks.take_rows(column, known_rows) for column in (record, codes))
        record, _, offset = sort_rows(
            record, *(chunks.take_rows(x, codes) for x in (instant, offsets))
        )
        runs = chunks.take_rows(record, chunks.find_runs(record, offset))
        change_count = chunks.count_codes(runs, int(record[-1]) + 1).max() - 1
        # A zone changes its offset a few times a year, and a range's end moves with its start.
        has_one_length = change_count > 0 and np.ptp(end - start) == 0
        if has_one_length or change_count > 2 + 6 * np.ptp(instant[is_known]) / SECONDS["y"]:
            return is_known
    # Before standard time, a zone's offset was its city's solar time.
    return is_impossible & (local > 0)


def _parse_offset(zone: str) -> float:
    digits = zone.upper().strip("UTCGMZ ") or "Z"
    timestamp = pd.to_datetime(f"2000-01-01T00:00{digits}", format="ISO8601", errors="coerce")
    offset = None if pd.isna(timestamp) else timestamp.utcoffset()
    return np.nan if offset is None else offset.total_seconds()


def _parse_naive_datetimes(text: pd.Series) -> RowFloats:
    """Dates without a zone, or NaN. Only non-ISO text reaches the slow general parser."""
    seconds = np.full(len(text), np.nan)
    # For a date that matches `_AMBIGUOUS_ORDER`, dateutil would choose the order row by row.
    usable = (text.str.contains(_HAS_DATE) & ~text.str.contains(_AMBIGUOUS_ORDER)).to_numpy(bool)
    for format_key in ("ISO8601", "mixed"):
        rest = usable & np.isnan(seconds)
        with warnings.catch_warnings(action="ignore"):
            seconds[rest] = _parse_zoneless(text[rest], format_key)
    return seconds


def _parse_zoneless(text: pd.Series, time_format: str) -> RowFloats:
    """NaN also where the parser finds a zone, as it does in the range 0800-0900."""
    with contextlib.suppress(ValueError):  # raised for several zones
        timestamps = pd.DatetimeIndex(pd.to_datetime(text, format=time_format, errors="coerce"))
        if timestamps.tz is None:
            return to_seconds(timestamps)
    if len(text) == 1:
        return np.array([np.nan])
    halves = text.iloc[: len(text) // 2], text.iloc[len(text) // 2 :]
    return np.concatenate([_parse_zoneless(half, time_format) for half in halves])


def _resolve_date_order(
    raw_table: RawTable, column: str, text: pd.Series, codes: np.ndarray, config: DataConfig
) -> pd.Series:
    """Rewrites dates such as 31/01/2024, in the one order of day and month that fits them all."""
    numeric = text.str.match(_NUMERIC_DATE).to_numpy(bool)
    a, separator, b, c, rest = (
        text[numeric].str.replace(_NUMERIC_DATE, f"\\{group}", regex=True) for group in range(1, 6)
    )
    orders = {"dmy": (c, b, a), "mdy": (c, a, b)}
    may_start_with_year = (
        (separator == "-").all() or config.date_order == "ymd" or a.nunique() < c.nunique()
    )
    if may_start_with_year and (c.str.len() == 2).all():
        orders["ymd"] = a, b, c
    readings = {}
    parse_failures = {}
    for order, (year, month, day) in orders.items():
        century = np.where(year.str.len() == 4, "", np.where(year < "69", "20", "19"))
        dates = century + year + "-" + month.str.zfill(2) + "-" + day.str.zfill(2)
        readings[order] = dates
        parse_failures[order] = (
            pd.to_datetime(dates, format="%Y-%m-%d", errors="coerce").isna().sum()
        )
    best_orders = [
        order for order in orders if parse_failures[order] == min(parse_failures.values())
    ]
    chosen = config.date_order if config.date_order in orders else best_orders[0]
    is_ambiguous = np.zeros(len(text), bool)
    is_ambiguous[numeric] = np.any(
        [readings[order] != readings[chosen] for order in best_orders], axis=0
    )
    if chosen != config.date_order:
        options = " or ".join(f"--date-order {order}" for order in best_orders)
        problem = f"can be read in more than one order; pass {options}"
        raw_table.reject_cells(column, chunks.take_rows(is_ambiguous, codes), problem)
    # An impossible date must not reach the general parser, which would swap its day and month.
    possible = pd.to_datetime(readings[chosen], format="%Y-%m-%d", errors="coerce").notna()
    return text.mask(numeric, (readings[chosen] + rest).where(possible, ""))
