"""A forecast request to a trained model: origins, and a table or a grid of queries."""

import dataclasses
import datetime
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.config import DataConfig, serialise_value
from mmists_jax.data import limits
from mmists_jax.data.durations import parse_duration
from mmists_jax.data.local_time import measure_duration, shift_times
from mmists_jax.data.origins import compute_horizon_ends, compute_offset, decode_origins
from mmists_jax.data.ragged import RowFloats, RowIndices, RowMask, compute_offsets, expand_ranges
from mmists_jax.data.samples import Samples
from mmists_jax.data.table import Observations, Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.data.times import format_time, to_time_column
from mmists_jax.errors import InputError, format_names
from mmists_jax.tabular.files import Source, read_raw_table
from mmists_jax.tabular.keys import find_key_columns, read_names
from mmists_jax.tabular.origins import (
    Origins,
    build_origins,
    find_last_times,
    is_origin_table,
    read_keys,
    read_origin_table,
)
from mmists_jax.tabular.outputs import get_output_name
from mmists_jax.tabular.raw_table import RawTable


@dataclasses.dataclass(frozen=True)
class Request:
    """`keys`, `window`, `time` and `variable` have an entry for each row of the answer."""

    table: Table
    origins: Origins
    keys: pd.DataFrame  # id, time and variable, as the user writes them
    window: RowIndices  # into `origins`
    time: RowFloats
    variable: RowIndices

    def cut_samples(
        self, table: Table, task: Task, selected: RowMask
    ) -> tuple[Samples, Int[np.ndarray, " queries"]]:
        """Returns the windows of the selected rows, and the row of each of their queries."""
        rows = np.flatnonzero(selected)
        rows = rows[np.lexsort((self.time[rows], self.window[rows]))]
        windows, sample, counts = np.unique(
            self.window[rows], return_inverse=True, return_counts=True
        )
        origins = self.origins.select_rows(windows)
        unknown = np.full(len(rows), np.nan)
        future = Observations(sample, self.time[rows], self.variable[rows], unknown)
        history = measure_duration(table, origins.record, origins.time, task.durations[0], -1)
        samples = Samples.cut_windows(
            table, future, origins.record, origins.time, origins.just_after, history, task.horizon
        )
        offsets = compute_offsets(counts)
        samples.windows["queries"] = np.stack([offsets[:-1], offsets[1:]], axis=1)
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
) -> Request:
    """`new_targets` are variables of `table` to forecast besides the task's targets."""
    if (at is None) == (every is None):
        raise InputError("say when to forecast, with either --at or --every")
    targets, origins = (*task.targets, *new_targets), None
    if is_origin_table(origin):
        table, origins = read_origin_table(origin, table, task, config)
    if at is None:
        origins = build_origins(table, task, config, origin) if origins is None else origins
        return _build_query_grid(table, task, config, every, origins, targets)

    raw_table = read_raw_table(at, config, "the queries")
    id_column, time_column = find_key_columns(raw_table, config, table)
    table, record, time = read_keys(raw_table, table, config)
    if origins is None:
        origins = build_origins(table, task, config, origin)
        if origin is None:
            origins = _start_at_first_query(origins, find_last_times(table, task), record, time)
    rows, window = _match_origins(raw_table, table, task, config, origins, record, time)
    if (variable_column := raw_table.find_column(config.get_column("variable"))) is None:
        variable = np.tile(get_variable_indices(targets, table.variables), len(rows))
        rows, window = rows.repeat(len(targets)), window.repeat(len(targets))
    else:
        names = read_names(raw_table, variable_column, targets)
        problem = f"is not one of the model's targets, {format_names(targets)}"
        raw_table.reject_cells(variable_column, ~names.isin(targets), problem)
        variable = get_variable_indices(names.categories.tolist(), table.variables)
        variable = variable[names.codes[rows]]
    keys = {} if id_column is None else {config.get_column("id"): raw_table.frame[id_column]}
    keys[config.get_column("time")] = raw_table.frame[time_column]
    frame = pd.DataFrame({k: cells.iloc[rows].reset_index(drop=True) for k, cells in keys.items()})
    frame[config.get_column("variable")] = np.array(table.variables, object)[variable]
    return Request(table, origins, frame, window, time[rows], variable)


def build_key_columns(
    table: Table, config: DataConfig, record: RowIndices, time: RowFloats, variable: RowIndices
) -> pd.DataFrame:
    keys = {}
    if table.labels is not None or table.ids != ("",):
        labels = np.array(table.ids, object) if table.labels is None else table.labels
        keys[config.get_column("id")] = pd.Series(labels[record])
    keys[config.get_column("time")] = to_time_column(time, record, table.clock, table.zones)
    keys[config.get_column("variable")] = pd.Series(np.array(table.variables, object)[variable])
    return pd.DataFrame(keys)


def _build_query_grid(
    table: Table,
    task: Task,
    config: DataConfig,
    every: object,
    origins: Origins,
    targets: tuple[str, ...],
) -> Request:
    if isinstance(every, datetime.timedelta) and not every % datetime.timedelta(days=1):
        every = f"{every.days}d"
    every_text = str(serialise_value(every))
    step = parse_duration(every_text, "--every", task.seconds_per_unit, task.clock != "number")
    ends = compute_horizon_ends(table, task, origins.record, origins.time)
    # A calendar step can be shorter than its mean length, so one more may fit.
    step_count = int((ends - origins.time).max() / step.length)
    # From an origin just after an observation, the grid starts a step later.
    first_step = origins.just_after.astype(int)
    limits.check_forecasts((len(ends) * (step_count + 1) - int(first_step.sum())) * len(targets))
    k, window = expand_ranges(first_step, np.full(len(ends), step_count + 2))
    time = shift_times(table, origins.record[window], origins.time[window], step, k)
    is_within = time <= ends[window]
    if not is_within[k == 1].all():
        horizon = task.format_durations()[1]
        raise InputError(f"--every is {every}, beyond the model's horizon of {horizon}")
    window, time = (array[is_within].repeat(len(targets)) for array in (window, time))
    variable = np.tile(get_variable_indices(targets, table.variables), is_within.sum())
    keys = build_key_columns(table, config, origins.record[window], time, variable)
    return Request(table, origins, keys, window, time, variable)


def _start_at_first_query(
    origins: Origins, last: Float[np.ndarray, " records"], record: RowIndices, time: RowFloats
) -> Origins:
    """An id with no measurement has no default origin, so its first query's time is used."""
    first = np.full(len(last), np.inf)
    np.minimum.at(first, record, time)
    is_unseen = np.isnan(last) & np.isfinite(first)
    return Origins(origins.record, np.where(is_unseen, first, origins.time), ~is_unseen)


def _match_origins(
    raw_table: RawTable,
    table: Table,
    task: Task,
    config: DataConfig,
    origins: Origins,
    record: RowIndices,
    time: RowFloats,
) -> tuple[Int[np.ndarray, " pairs"], Int[np.ndarray, " pairs"]]:
    """Pairs each query with every origin of its id whose horizon holds it, or with its own."""
    id_column, time_column = find_key_columns(raw_table, config, table)
    first, stop = (origins.locate_rows(record, end, True) for end in (-np.inf, np.inf))
    raw_table.reject_cells(id_column or time_column, first == stop, "has no row in --origin")
    latest = (origins.locate_rows(record, time, True) - 1).clip(min=first)
    ends = compute_horizon_ends(table, task, origins.record, origins.time)
    start = origins.locate_rows(record, time - 2 * task.horizon).clip(max=latest)
    limits.check_forecasts(int((latest + 1 - start).sum()) // 2)
    window, rows = expand_ranges(start, latest + 1)
    lead = time[rows] - origins.time[window]
    is_valid = ((lead > 0) | (lead == 0) & ~origins.just_after[window]) & (
        time[rows] <= ends[window]
    )

    faulty = np.bincount(rows, is_valid, len(record)) == 0
    if faulty.any():
        row = faulty.argmax()
        origin = origins.select_rows(latest[[row]])
        problem, remedy = "is before the origin", "give an earlier --origin"
        if time[row] > origin.time[0]:
            horizon = task.format_durations()[1]
            problem = f"is more than the model's horizon of {horizon} after the origin"
            remedy = "the model needs a longer --horizon"
        whose = f" of id {table.ids[record[row]]!r}" if id_column else ""
        when = "just after " * int(origin.just_after[0]) + format_time(origin.time[0], task.clock)
        raw_table.raise_cell_error(time_column, faulty, f"{problem}{whose}, {when}; {remedy}")

    column = raw_table.find_column(get_output_name("origin", config))
    if column is not None and (stop - first).max() > 1:
        written = read_keys(raw_table, table, dataclasses.replace(config, time_column=column))[2]
        own, just_after = decode_origins(table, task, record, written)
        is_valid &= abs(own[rows] - origins.time[window]) < compute_offset(own, task)[rows] / 2
        is_valid &= just_after[rows] == origins.just_after[window]
        problem = "is not an origin in --origin whose horizon holds this row's time"
        raw_table.reject_cells(column, np.bincount(rows, is_valid, len(record)) == 0, problem)
    return rows[is_valid], window[is_valid]
