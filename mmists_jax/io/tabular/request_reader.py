"""A forecast request to a trained model: origins, and a table or a grid of queries."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.data.durations import SECONDS
from mmists_jax.data.event_intervals import IntervalGrid
from mmists_jax.data.origins import compute_horizon_ends, compute_offset
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Observations, Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.data.times import format_time, to_time_column
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.files import Source, read_raw_table
from mmists_jax.io.tabular.keys import find_key_columns, read_names, read_times, select_query_keys
from mmists_jax.io.tabular.origin_reader import (
    Origins,
    build_default_origins,
    find_last_times,
    read_keys,
    read_origin_column,
    read_origins,
)
from mmists_jax.io.tabular.outputs import get_output_name
from mmists_jax.io.tabular.query_grids import build_grid_times, build_interval_times
from mmists_jax.io.tabular.raw_table import RawTable, is_same_name
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask, compute_offsets, expand_ranges

Pairs = Int[np.ndarray, " pairs"]


@dataclasses.dataclass(frozen=True)
class Request:
    """`keys`, `window`, `time` and `variable` have an entry for each row of the result."""

    table: Table
    origins: Origins
    is_default_origin: bool
    keys: pd.DataFrame  # id, time and variable, as the user writes them
    window: RowIndices  # into `origins`
    time: RowFloats
    variable: RowIndices

    def cut_samples(
        self, table: Table, task: Task, selected: RowMask
    ) -> tuple[WindowSet, Int[np.ndarray, " queries"]]:
        """Returns the windows of the selected rows, and the row of each of their queries."""
        rows = np.flatnonzero(selected)
        rows = rows[np.lexsort((self.time[rows], self.window[rows]))]
        windows, sample, counts = np.unique(
            self.window[rows], return_inverse=True, return_counts=True
        )
        origins = self.origins.select_rows(windows)
        unknown = np.full(len(rows), np.nan)
        target_rows = Observations(sample, self.time[rows], self.variable[rows], unknown)
        calendar = origins.build_calendar(table)
        history = calendar.measure_duration(origins.time, task.durations[0], -1)
        samples = WindowSet.cut_windows(
            table,
            target_rows,
            origins.record,
            origins.time,
            origins.just_after,
            history,
            task.horizon,
        )
        offsets = compute_offsets(counts)
        samples.windows["queries"] = np.stack([offsets[:-1], offsets[1:]], axis=1)
        # Notes of an id that the table lacks are dropped, so later rows must not bring them back.
        first_row = table.observations.locate_rows(origins.record, -np.inf)
        has_no_past = samples.windows["history"][:, 1] == first_row
        samples.windows["notes"][has_no_past, 0] = samples.windows["notes"][has_no_past, 1]
        limits.check_samples(samples)
        return samples, rows


def read_request(
    table: Table,
    task: Task,
    config: DataConfig,
    at: Source | None,
    every: object,
    origin: Any,
    new_targets: tuple[str, ...] = (),
    variables: str | Sequence[str] | None = None,
) -> Request:
    """Resolves the arguments `at`, `every`, `origin` and `variables` of `predict`.

    `new_targets` are variables of `table` to forecast besides the task's targets.
    """
    if (at is None) == (every is None):
        raise InputError("say when to forecast, with either --at or --every")
    targets = (*task.targets, *new_targets)
    selected = _select_variables(variables, targets)
    if at is None:
        return _build_grid_request(table, task, config, every, origin, selected)
    raw_table = _select_queries(
        read_raw_table(at, config, "the queries"), config, targets, selected
    )
    return _read_query_table(table, task, config, raw_table, origin, selected)


def build_key_columns(
    table: Table, config: DataConfig, record: RowIndices, time: RowFloats, variable: RowIndices
) -> pd.DataFrame:
    """The id, time and variable of each row, with the names and types of the user's table."""
    keys = {}
    if table.labels is not None or table.ids != ("",):
        labels = np.array(table.ids, object) if table.labels is None else table.labels
        keys[config.get_column("id")] = pd.Series(labels[record])
    keys[config.get_column("time")] = to_time_column(time, record, table.clock, table.zones)
    keys[config.get_column("variable")] = pd.Series(np.array(table.variables, object)[variable])
    return pd.DataFrame(keys)


def build_step_column(samples: WindowSet, config: DataConfig) -> pd.Series:
    """Numbers each variable's targets within their window, from 1 in order of time."""
    queries = samples.gather_queries()
    series = pd.Series(queries.time).groupby([queries.sample, queries.variable])
    return (series.cumcount() + 1).rename(get_output_name("step", config))


def _select_variables(variables: Any, targets: tuple[str, ...]) -> tuple[str, ...]:
    if variables is None:
        return targets
    names = variables if pd.api.types.is_list_like(variables) else [variables]
    selected = tuple(dict.fromkeys(map(str, names)))
    unknown = [name for name in selected if name not in targets]
    if unknown or not selected:
        raise InputError(
            f"--variables names {format_names(unknown) or 'nothing'}, but the targets are "
            f"{format_names(targets)}"
        )
    return selected


def _select_queries(
    raw_table: RawTable, config: DataConfig, targets: tuple[str, ...], selected: tuple[str, ...]
) -> RawTable:
    """Returns the queries of the `selected` variables. Each query must be of one of `targets`."""
    column = raw_table.find_column(config.get_column("variable"))
    if column is None or raw_table.frame.empty:
        return raw_table
    names = read_names(raw_table, column, targets)
    problem = f"is not one of the model's targets, {format_names(targets)}"
    raw_table.reject_cells(column, ~names.isin(targets), problem)
    if not (is_selected := names.isin(selected)).any():
        raise InputError(f"{raw_table.name} has no row of {format_names(selected)} (--variables)")
    return raw_table.select_rows(is_selected)


def _build_grid_request(
    table: Table,
    task: Task,
    config: DataConfig,
    every: object,
    origin: Any,
    targets: tuple[str, ...],
) -> Request:
    if origin is None:
        origins = build_default_origins(table, task)
    else:
        table, origins = read_origins(origin, table, task, config)
    table = _set_output_zones(table, origins)
    build_times = build_interval_times if {*targets} & {*table.events} else build_grid_times
    window, time = build_times(table, task, origins, every, len(targets))
    variable = np.tile(get_variable_indices(targets, table.variables), len(time))
    window = window.repeat(len(targets))
    time = time.repeat(len(targets))
    keys = build_key_columns(table, config, origins.record[window], time, variable)
    return Request(table, origins, origin is None, keys, window, time, variable)


def _read_query_table(
    table: Table,
    task: Task,
    config: DataConfig,
    raw_table: RawTable,
    origin: Any,
    targets: tuple[str, ...],
) -> Request:
    table, record, time = read_keys(raw_table, table, config)
    variable_column = raw_table.find_column(config.get_column("variable"))
    names = None if variable_column is None else read_names(raw_table, variable_column, targets)
    queries = _QueryRows(raw_table, *find_key_columns(raw_table, config, table), record, time)
    if {*targets} & {*table.interval_variables}:
        is_event = _mark_event_queries(table, names, targets)
        time = np.where(is_event, queries.find_sum_times(table, config), time)
        queries = dataclasses.replace(queries, time=time)
    origin_column = _find_origin_column(raw_table, table, config)
    if origin is not None:
        table, origins = read_origins(origin, table, task, config)
    if origin_column is not None:
        row_origins = read_origin_column(raw_table, origin_column, table, task, config)
        origins = row_origins.select_distinct() if origin is None else origins
        rows = np.arange(len(record))
        window = queries.locate_row_origins(origin_column, row_origins, origins, task)
        rows, window = queries.select_valid_pairs(table, task, origins, rows, window, window)
    else:
        if origin is None:
            last = find_last_times(table, task)
            origins = queries.start_at_first_query(build_default_origins(table, task), last)
        rows, window = queries.match_origins(table, task, origins)

    limits.check_forecasts(len(rows) * (len(targets) if names is None else 1))
    if names is None:
        variable = np.tile(get_variable_indices(targets, table.variables), len(rows))
        rows = rows.repeat(len(targets))
        window = window.repeat(len(targets))
    else:
        variable = get_variable_indices(names.categories.tolist(), table.variables)
        variable = variable[names.codes[rows]]
    keys = select_query_keys(raw_table, queries.id_column, queries.time_column, rows, config)
    keys[config.get_column("variable")] = np.array(table.variables, object)[variable]
    is_default_origin = origin is None and origin_column is None
    table = _set_output_zones(table, origins)
    return Request(table, origins, is_default_origin, keys, window, time[rows], variable)


def _mark_event_queries(
    table: Table, names: pd.Categorical | None, targets: tuple[str, ...]
) -> RowMask | bool:
    if names is not None:
        return names.isin(table.interval_variables)
    if others := [name for name in targets if name not in table.interval_variables]:
        raise InputError(
            f"a query's time is an interval for {format_names(table.interval_variables)}, and an "
            f"instant for {format_names(others)}; give the queries a variable column, or pass "
            "--variables"
        )
    return True


def _find_origin_column(raw_table: RawTable, table: Table, config: DataConfig) -> str | None:
    """None also where the table has a column of that name, such as a static country of origin."""
    name = get_output_name("origin", config)
    column = raw_table.find_column(name)
    if column is None or raw_table.frame[column].dtype.kind == "M":
        return column
    data_columns = (*table.variables, *table.statics, *config.ignore)
    return None if any(is_same_name(name, other) for other in data_columns) else column


def _set_output_zones(table: Table, origins: Origins) -> Table:
    """Times are written with the UTC offset that each id had at its last origin."""
    if table.utc_offsets is None or table.zones is None:
        return table
    zone_index, origin_zones = origins.build_calendar(table).find_zones()
    assert origin_zones is not None
    last_index = dict(zip(origins.record.tolist(), zone_index.tolist(), strict=True))
    zones = [origin_zones[last_index.get(record, 0)] for record in range(len(table.ids))]
    return dataclasses.replace(table, zones=zones)


@dataclasses.dataclass(frozen=True)
class _QueryRows:
    """The rows of `--at`."""

    raw_table: RawTable
    id_column: str | None
    time_column: str
    record: RowIndices
    time: RowFloats

    def find_sum_times(self, table: Table, config: DataConfig) -> RowFloats:
        """A query at any time within an interval asks for that interval's sum."""
        grid = IntervalGrid.build(table, self.record, self.time)
        time = self.time
        if table.utc_offsets is not None and grid.follows_local_clock:
            # The table's offsets lack later clock changes, which put midnight an hour early.
            times_of_day = read_times(
                self.raw_table, self.time_column, config
            ).compute_times_of_day()
            time = time + SECONDS["h"] * (times_of_day == 0)
        return grid.compute_times(grid.locate_times(time))

    def start_at_first_query(
        self, origins: Origins, last: Float[np.ndarray, " records"]
    ) -> Origins:
        """An id with no measurement has no default origin, so its first query's time is used."""
        first = np.full(len(last), np.inf)
        np.minimum.at(first, self.record, self.time)
        is_unseen = np.isnan(last) & np.isfinite(first)
        return Origins(origins.record, np.where(is_unseen, first, origins.time), ~is_unseen)

    def locate_row_origins(
        self, column: str, row_origins: Origins, origins: Origins, task: Task
    ) -> RowIndices:
        """The index in `origins` of each row's own origin, which is in `column`."""
        tolerance = compute_offset(row_origins.time, task) / 2
        first = origins.locate_rows(self.record, row_origins.time - tolerance, True)
        stop = origins.locate_rows(self.record, row_origins.time + tolerance, True)
        # Origins are sorted, so one just after an observation follows one at its time.
        window = np.where(row_origins.just_after, stop - 1, first).clip(0, len(origins) - 1)
        is_missing = (first == stop) | (origins.just_after[window] != row_origins.just_after)
        problem = "is not an origin in --origin; leave out either that option or this column"
        self.raw_table.reject_cells(column, is_missing, problem)
        return window

    def match_origins(self, table: Table, task: Task, origins: Origins) -> tuple[Pairs, Pairs]:
        """Pairs each row with every origin of its id whose horizon holds its time."""
        first, stop = (origins.locate_rows(self.record, end, True) for end in (-np.inf, np.inf))
        column = self.id_column or self.time_column
        self.raw_table.reject_cells(column, first == stop, "has no row in --origin")
        latest = (origins.locate_rows(self.record, self.time, True) - 1).clip(min=first)
        start = origins.locate_rows(self.record, self.time - 2 * task.horizon).clip(max=latest)
        limits.check_forecasts(int((latest + 1 - start).sum()) // 2)
        window, rows = expand_ranges(start, latest + 1)
        return self.select_valid_pairs(table, task, origins, rows, window, latest)

    def select_valid_pairs(
        self,
        table: Table,
        task: Task,
        origins: Origins,
        rows: Pairs,
        window: Pairs,
        nearest: RowIndices,
    ) -> tuple[Pairs, Pairs]:
        """Keeps the pairs whose time is within the horizon. Every row must keep one.

        The error describes a row by its `nearest` origin.
        """
        ends = compute_horizon_ends(origins.build_calendar(table), task)
        lead = self.time[rows] - origins.time[window]
        is_after = np.where(origins.just_after[window], lead > 0, lead >= 0)
        is_valid = is_after & (self.time[rows] <= ends[window])
        is_unmatched = np.bincount(rows, is_valid, len(self.record)) == 0
        if not is_unmatched.any():
            return rows[is_valid], window[is_valid]
        row = is_unmatched.argmax()
        origin = origins.select_rows(nearest[[row]])
        if self.time[row] > origin.time[0]:
            horizon = task.format_durations()[1]
            problem = f"is more than the model's horizon of {horizon} after the origin"
            remedy = "the model needs a longer --horizon"
        else:
            problem = "is before the origin"
            remedy = "give an earlier --origin"
        of_id = f" of id {table.ids[self.record[row]]!r}" if self.id_column else ""
        prefix = "just after " if origin.just_after[0] else ""
        origin_text = prefix + format_time(origin.time[0], task.clock)
        message = f"{problem}{of_id}, {origin_text}; {remedy}"
        self.raw_table.raise_cell_error(self.time_column, is_unmatched, message)
