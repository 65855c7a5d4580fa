"""The long table that every source becomes."""

import dataclasses
import datetime
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
import pydantic
from jaxtyping import Bool, Float, Int, Shaped

from mmists_jax.data.durations import Duration
from mmists_jax.data.shared_statistics import SharedStatistics
from mmists_jax.errors import InputError, format_names
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask, find_run_starts
from mmists_jax.runtime.sorting import build_search_keys, iterate_partitions, sort_rows

Clock = Literal["number", "naive", "zoned"]
"""The type of a time: a plain number, or seconds since 1970 of dates without or with a zone."""


@dataclasses.dataclass(frozen=True)
class Events:
    """Timestamped rows, sorted by record and then time."""

    record: RowIndices
    time: RowFloats

    def __len__(self) -> int:
        return len(self.record)

    def select_rows(self, rows: np.ndarray | slice) -> Self:
        """The rows that a mask, indices or a slice select."""
        fields = dataclasses.fields(self)
        return type(self)(
            **{field.name: chunks.take_rows(getattr(self, field.name), rows) for field in fields}
        )

    def iterate_chunks(self) -> Iterator[Self]:
        """Consecutive parts that each fit in memory."""
        return map(self.select_rows, chunks.iterate_slices(len(self)))

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        """Joins the rows of `parts`. The result is not sorted."""
        names = [field.name for field in dataclasses.fields(cls)]
        return cls(*(np.concatenate([getattr(part, name) for part in parts]) for name in names))

    def locate_rows(
        self, record: RowIndices, time: RowFloats | float, inclusive: RowMask | bool = False
    ) -> RowIndices:
        """The index after a record's last event before `time`, or at `time` if `inclusive`."""
        bound = np.where(inclusive, np.nextafter(time, np.inf), time)
        keys = build_search_keys(record, bound)
        if chunks.is_one_chunk(len(self)):
            return np.searchsorted(self._keys, keys)
        # In ascending order, the searches read each page of a file-backed column once.
        order = np.argsort(keys, kind="stable")
        rows = np.empty(len(keys), np.intp)
        rows[order] = np.searchsorted(self._keys, keys[order])
        return rows

    def find_previous_times(self, record: RowIndices, time: RowFloats) -> RowFloats:
        """The time of each record's last event before `time`; -inf if there is none."""
        previous = self.locate_rows(record, time) - 1
        if not len(self):
            return np.full(len(record), -np.inf)
        is_found = (previous >= 0) & (self.record[previous] == record)
        return np.where(is_found, self.time[previous], -np.inf)

    @functools.cached_property
    def _keys(self) -> np.ndarray:
        return chunks.map_chunks(build_search_keys, self.record, self.time)


@dataclasses.dataclass(frozen=True)
class Observations(Events):
    """Values of variables. `variable` is an index into the table's `variables`."""

    variable: RowIndices
    value: RowFloats

    def select_variables(self, is_kept: Bool[np.ndarray, " variables"]) -> "Observations":
        """The rows of the variables that are marked in `is_kept`."""
        return self.select_rows(chunks.take_rows(is_kept, self.variable))


@dataclasses.dataclass(frozen=True)
class Notes(Events):
    """Texts, each at the time from which it is known."""

    text: Shaped[np.ndarray, " rows"]


NO_NOTES = Notes(np.empty(0, np.int32), np.empty(0), np.empty(0, object))


class NoteConvention(pydantic.BaseModel, frozen=True):
    """How a table's date-only notes were read. A run stores it, to read later notes alike."""

    has_times_of_day: bool  # the observations have, so a date counts from the end of its day
    is_midnight_date: bool | None  # a timestamp at 00:00 is a date; None if no note was at 00:00


@dataclasses.dataclass(frozen=True)
class UtcOffsets(Events):
    """For times that were text: each record's first UTC offset, and every change of it."""

    seconds: RowFloats

    @staticmethod
    def from_rows(record: RowIndices, time: RowFloats, seconds: RowFloats) -> "UtcOffsets":
        """Builds the changes from the offset of each row, in any order."""
        rows = UtcOffsets(*sort_rows(record, time, seconds))
        return rows.select_rows(chunks.find_runs(rows.record, rows.seconds))


@dataclasses.dataclass(frozen=True)
class Table:
    """Observations, and what is known of each record. A record is the rows of one id."""

    ids: tuple[str, ...]
    variables: tuple[str, ...]
    observations: Observations
    clock: Clock = "number"
    notes: Notes = NO_NOTES
    note_convention: NoteConvention | None = None
    utc_offsets: UtcOffsets | None = None
    units: dict[str, str] = dataclasses.field(default_factory=dict)
    known_future: tuple[str, ...] = ()  # variables whose rows are known before their time
    # For each categorical column, the variables that are 1 for one category and 0 for the others.
    indicators: dict[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    events: tuple[str, ...] = ()  # variables whose rows are sums over `event_interval`
    event_interval: Duration | None = None
    delayed_variables: tuple[str, ...] = ()  # measurements whose dates moved to their sums' times
    shared_statistics: SharedStatistics | None = None  # if this is a part of a larger table
    # The rest have one entry for each record.
    statics: dict[str, Shaped[np.ndarray, " records"]] = dataclasses.field(default_factory=dict)
    groups: Sequence[str] | None = None
    split_starts: Float[np.ndarray, "records 2"] | None = None
    trained_until: Float[np.ndarray, " records"] | None = None  # by the run that this one continues
    zones: Sequence[datetime.tzinfo] | None = None
    labels: Shaped[np.ndarray, " records"] | None = None  # None without an id column
    ends: Float[np.ndarray, " records"] | None = None  # default: the last observation's time
    # A protocol's units of error. They depend on the test period, so only scores may use them.
    score_units: Float[np.ndarray, "records variables"] | None = None

    def reindex_variables(self, variables: tuple[str, ...]) -> "Table":
        """The same rows, with indices into `variables`, such as those of a trained model."""
        if variables == self.variables:
            return self
        indices = get_variable_indices(self.variables, variables)
        rows = dataclasses.replace(
            self.observations, variable=chunks.take_rows(indices, self.observations.variable)
        )
        units = None
        if self.score_units is not None:
            units = np.ones((len(self.ids), len(variables)))
            units[:, indices] = self.score_units
        return dataclasses.replace(self, variables=variables, observations=rows, score_units=units)

    def drop_new_variables(self, variable_count: int) -> "Table":
        """Returns the table with only its first `variable_count` variables."""
        if variable_count == len(self.variables):
            return self
        rows = self.observations.select_variables(np.arange(len(self.variables)) < variable_count)
        variables = self.variables[:variable_count]
        return dataclasses.replace(self, variables=variables, observations=rows)

    @functools.cached_property
    def measurements(self) -> Observations:
        """The observations that are not known in advance. Only these place an origin."""
        if not self.known_future:
            return self.observations
        return self.observations.select_variables(~self.mark_variables(self.known_future))

    @property
    def interval_variables(self) -> tuple[str, ...]:
        """The variables for which a query's time names an interval of events."""
        return *self.events, *self.delayed_variables

    @property
    def input_only_variables(self) -> tuple[str, ...]:
        """The known-future variables and the indicators, which are never forecast or cleaned."""
        return *self.known_future, *self.indicator_variables

    @property
    def indicator_variables(self) -> tuple[str, ...]:
        """The variables of all categorical columns."""
        return tuple(itertools.chain(*self.indicators.values()))

    @functools.cached_property
    def cache(self) -> dict[Hashable, Any]:
        """For what other modules derive from all the rows."""
        return {}

    def mark_variables(self, names: Sequence[str]) -> Bool[np.ndarray, " variables"]:
        """Whether each of the table's variables is in `names`."""
        return np.isin(np.arange(len(self.variables)), get_variable_indices(names, self.variables))

    @functools.cached_property
    def series_rows(self) -> Observations:
        """The observations by series and time. A row's `record` is from `get_series_keys`."""
        rows = self.observations
        key = chunks.map_chunks(self.get_series_keys, rows.record, rows.variable)
        return Observations(*sort_rows(key, rows.time, rows.variable, rows.value))

    def get_series_keys(self, record: RowIndices, variable: RowIndices) -> RowIndices:
        """The key in `series_rows` of each record's variable."""
        return record.astype(np.int64) * len(self.variables) + variable

    @functools.cached_property
    def known_future_rows(self) -> Observations:
        """Rows of known-future variables. A row's `record` is from `get_known_future_series`."""
        position = np.full(len(self.variables), -1)
        known_future_indices = get_variable_indices(self.known_future, self.variables)
        position[known_future_indices] = np.arange(len(known_future_indices))
        rows = self.observations.select_variables(position >= 0)
        series = chunks.map_chunks(
            lambda record, variable: self.get_known_future_series(record, position[variable]),
            rows.record,
            rows.variable,
        )
        return Observations(*sort_rows(series, rows.time, rows.variable, rows.value))

    def get_known_future_series(self, record: RowIndices, position: RowIndices | int) -> RowIndices:
        """The key in `known_future_rows` of each record's known-future variable at `position`."""
        return record.astype(np.int64) * len(self.known_future) + position

    def select_records(self, kept: Bool[np.ndarray, " records"]) -> "Table":
        """The table with only the `kept` records, renumbered."""
        if kept.all():
            return self
        index = (np.cumsum(kept) - 1).astype(np.int32)
        changes: dict[str, Any] = {}
        for name in ("observations", "notes", "utc_offsets"):
            if (events := getattr(self, name)) is None:
                continue
            events = events.select_rows(chunks.take_rows(kept, events.record))
            changes[name] = dataclasses.replace(
                events, record=chunks.take_rows(index, events.record)
            )
        for name in ("ids", "groups", "zones"):
            if getattr(self, name) is not None:
                changes[name] = tuple(itertools.compress(getattr(self, name), kept))
        for name in ("labels", "split_starts", "trained_until", "ends", "score_units"):
            if getattr(self, name) is not None:
                changes[name] = getattr(self, name)[kept]
        statics = {name: values[kept] for name, values in self.statics.items()}
        return dataclasses.replace(self, statics=statics, **changes)

    def add_ids(
        self, ids: Sequence[str], labels: Shaped[np.ndarray, " ids"] | None = None
    ) -> "Table":
        """The table with an empty record for each of these distinct ids that it lacks."""
        is_new = ~pd.Index(ids).isin(self.ids)
        if not is_new.any():
            return self
        new = tuple(itertools.compress(ids, is_new))
        blanks = np.full(len(new), np.nan)
        statics = {name: np.append(values, blanks) for name, values in self.statics.items()}
        zones = self.zones and [*self.zones, *[self.zones[0]] * len(new)]
        joined = None if self.labels is None else np.array(self.ids + new, object)
        # The ids keep their type, unless that differs, as a CSV file's does from integers.
        if self.labels is not None and labels is not None and labels.dtype == self.labels.dtype:
            joined = np.append(self.labels, labels[is_new])
        return dataclasses.replace(
            self, ids=self.ids + new, statics=statics, zones=zones, labels=joined
        )

    def limit_records(self, records: int | None) -> "Table":
        """The table with only its first `records` records, or all if that is None."""
        return self.select_records(np.arange(len(self.ids)) < (records or len(self.ids)))

    def get_record_ends(self) -> Float[np.ndarray, " records"]:
        """When each record ends: `ends` if given, or else at its last observation."""
        return self.get_time_range()[1] if self.ends is None else self.ends

    def get_time_range(
        self, rows: Events | None = None
    ) -> tuple[Float[np.ndarray, " records"], Float[np.ndarray, " records"]]:
        """Each record's first and last time in `rows`, or in all rows; NaN where it has none."""
        rows = self.observations if rows is None else rows
        first, last = np.full((2, len(self.ids)), np.nan)
        # The same dtype, or NumPy would convert the whole column.
        offsets = np.searchsorted(rows.record, np.arange(len(first) + 1, dtype=rows.record.dtype))
        filled = np.flatnonzero(np.diff(offsets))
        first[filled] = rows.time[offsets[filled]]
        last[filled] = rows.time[offsets[filled + 1] - 1]
        return first, last


def get_variable_indices(names: Sequence[str], known: Sequence[str]) -> Int[np.ndarray, " names"]:
    """The index in `known` of each of `names`. An unknown name is an `InputError`."""
    indices = {name: index for index, name in enumerate(known)}
    if unknown := sorted(set(names) - indices.keys()):
        raise InputError(
            f"unknown variable {format_names(unknown)}; the variables are {format_names(known)}"
        )
    return np.array([indices[name] for name in names], np.int32)


class Repeats(NamedTuple):
    """Some of a table's rows in sorted order, in groups that share a record, time and variable."""

    source_row: RowIndices
    value: RowFloats
    starts: Int[np.ndarray, " groups"]

    @property
    def sizes(self) -> Int[np.ndarray, " groups"]:
        """The number of rows in each group."""
        return np.diff(self.starts, append=len(self.value))

    def compute_sums(self) -> Float[np.ndarray, " groups"]:
        """The sum of each group's values."""
        return np.add.reduceat(self.value, self.starts)

    def compute_means(self) -> Float[np.ndarray, " groups"]:
        """The mean value of each group."""
        return self.compute_sums() / self.sizes


def build_table(
    ids: pd.Categorical,
    time: RowFloats,
    variables: pd.Categorical,
    value: RowFloats,
    keep_repeats: bool = False,
    merge: Callable[[Repeats], Float[np.ndarray, " groups"]] = Repeats.compute_means,
) -> Table:
    """Drops blank values, sorts, and by default averages a variable's observations at one time.

    Records and variables keep the order of their categories. `merge` gets each partition in turn.
    """

    def sort_partition(columns: tuple[np.ndarray, ...]) -> tuple[np.ndarray, ...]:
        known = ~np.isnan(columns[3])
        record, time, variable, value, source_row = (column[known] for column in columns)
        time_rank, instants = pd.factorize(time, sort=True)
        key = (record.astype(np.int64) * len(instants) + time_rank) * len(variables.categories)
        key += variable
        order = np.argsort(key, kind="stable")
        starts = np.arange(len(order)) if keep_repeats else find_run_starts(key[order])
        merged = merge(Repeats(source_row[order], value[order], starts))
        rows = order[starts]
        return record[rows].astype(np.int32), time[rows], variable[rows].astype(np.int32), merged

    row = chunks.build_row_indices(len(time))
    partitions = iterate_partitions(ids.codes, time, variables.codes, value, row)
    observations = Observations(*chunks.concatenate_chunks(map(sort_partition, partitions)))
    return Table(tuple(ids.categories), tuple(variables.categories), observations)
