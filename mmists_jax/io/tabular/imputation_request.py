"""The times that `impute` is asked for: a table of queries, or a grid over each id's rows."""

from typing import NamedTuple

import numpy as np
import pandas as pd

from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.data.durations import Duration
from mmists_jax.data.event_sums import delay_times
from mmists_jax.data.local_time import (
    Calendar,
    from_local,
    from_local_causally,
    to_local,
)
from mmists_jax.data.origins import compute_offset
from mmists_jax.data.table import Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.files import Source, read_raw_table
from mmists_jax.io.tabular.keys import find_key_columns, read_names, select_query_keys
from mmists_jax.io.tabular.origin_reader import read_keys
from mmists_jax.io.tabular.query_grids import build_offset_grids, parse_step
from mmists_jax.io.tabular.request_reader import build_key_columns
from mmists_jax.runtime.ragged import RowFloats, RowIndices, expand_ranges


class ImputationRequest(NamedTuple):
    """Each field has an entry for each row of the result."""

    keys: pd.DataFrame  # id, time and variable, as the user writes them
    record: RowIndices
    time: RowFloats
    variable: RowIndices


def read_imputation_request(
    table: Table, task: Task, config: DataConfig, at: Source | None, every: object
) -> ImputationRequest:
    """Resolves the arguments `at` and `every` of `impute`, for the targets of `task`."""
    variables = task.targets
    if (at is None) == (every is None):
        raise InputError("say when to impute, with either --at or --every")
    if at is not None:
        return _read_query_table(table, config, at, variables)
    record, time = _build_grid(table, task, every, len(variables))
    point, variable = _pair_with_variables(len(time), table, variables)
    columns = record[point], time[point], variable
    return ImputationRequest(build_key_columns(table, config, *columns), *columns)


def _pair_with_variables(
    point_count: int, table: Table, variables: tuple[str, ...]
) -> tuple[RowIndices, RowIndices]:
    """Returns the point and the variable of every pair."""
    limits.check_forecasts(point_count * len(variables))
    variable = np.tile(get_variable_indices(variables, table.variables), point_count)
    return np.arange(point_count).repeat(len(variables)), variable


def _read_query_table(
    table: Table, config: DataConfig, at: Source, variables: tuple[str, ...]
) -> ImputationRequest:
    raw_table = read_raw_table(at, config, "the queries")
    table, record, time = read_keys(raw_table, table, config)
    if (column := raw_table.find_column(config.get_column("variable"))) is None:
        rows, variable = _pair_with_variables(len(time), table, variables)
    else:
        names = read_names(raw_table, column, variables)
        problem = f"is not one of the variables to impute, {format_names(variables)}"
        raw_table.reject_cells(column, ~names.isin(variables), problem)
        rows = np.arange(len(time))
        variable = get_variable_indices(names.categories.tolist(), table.variables)[names.codes]
    keys = select_query_keys(raw_table, *find_key_columns(raw_table, config, table), rows, config)
    keys[config.get_column("variable")] = np.array(table.variables, object)[variable]
    record = record[rows]
    time = time[rows]
    if (is_delayed := table.mark_variables(table.delayed_variables)[variable]).any():
        time = np.where(is_delayed, delay_times(table, record, time), time)
    return ImputationRequest(keys, record, time, variable)


def _build_grid(
    table: Table, task: Task, every: object, variable_count: int
) -> tuple[RowIndices, RowFloats]:
    """Returns the record and time of each step from an id's first measurement to its last."""
    step = parse_step(every, task)
    first, last = table.get_time_range(table.measurements)
    records = np.flatnonzero(~np.isnan(first))
    first = first[records]
    last = last[records]
    if isinstance(step, Duration):
        step_counts = (last - first) // step.length + 1
        limits.check_forecasts(int(step_counts.sum()) * variable_count)
        # A calendar step can be shorter than its mean length, so one more may fit.
        step_index, owner = expand_ranges(np.zeros_like(records), step_counts.astype(int) + 1)
        time = Calendar(table, records[owner]).shift_times(first[owner], step, step_index)
    else:
        spans = np.column_stack([to_local(end, records, table.zones) for end in (first, last)])
        grids = build_offset_grids(spans, step, variable_count)
        owner = np.arange(len(records)).repeat([len(grid) for grid in grids])
        time = from_local(np.concatenate(grids), records[owner], table.zones)
    record = records[owner]
    is_calendar_step = not isinstance(step, Duration) or step.day_count or step.month_count
    if is_calendar_step and (offsets := table.utc_offsets) is not None:
        # Times that were text have no zone's rules, so the grid follows the rows' own offsets.
        local = time + offsets.seconds[offsets.locate_rows(record, -np.inf)]
        time = from_local_causally(local, record, table)
    is_within = time <= last[owner] + compute_offset(time, task)
    if not is_within.any():
        raise InputError(f"--every is {every}, which has no time within any id's observations")
    return record[is_within], time[is_within]
