"""The origins of a forecast request: the default, one time for all ids, or a table of them."""

import dataclasses
import os

import numpy as np
import pandas as pd
from jaxtyping import Float

from mmists_jax.config import DataConfig
from mmists_jax.data.origins import decode_origins
from mmists_jax.data.ragged import RowFloats, RowIndices, RowMask, find_run_starts
from mmists_jax.data.table import Events, Table
from mmists_jax.data.task import Task
from mmists_jax.data.times import check_clock
from mmists_jax.errors import InputError
from mmists_jax.paths import TABLE_SUFFIX
from mmists_jax.tabular.files import ArrowStream, Source, read_raw_table
from mmists_jax.tabular.keys import find_key_columns, read_ids, read_labels, read_times
from mmists_jax.tabular.outputs import get_output_name
from mmists_jax.tabular.raw_table import RawTable
from mmists_jax.tabular.times import parse_instant


@dataclasses.dataclass(frozen=True)
class Origins(Events):
    just_after: RowMask


def is_origin_table(origin: object) -> bool:
    if isinstance(origin, str):
        return bool(TABLE_SUFFIX.search(origin)) or os.path.isfile(origin)
    return isinstance(origin, os.PathLike | pd.DataFrame | ArrowStream)


def read_origin_table(
    source: Source, table: Table, task: Task, config: DataConfig
) -> tuple[Table, Origins]:
    """Returns `table` with any ids that only the origins have, and the distinct origins."""
    name = get_output_name("origin", config)
    raw_table = read_raw_table(source, dataclasses.replace(config, time_column=name), "the origins")
    if raw_table.find_column(name) is None and raw_table.find_column(config.get_column("time")):
        name = config.get_column("time")
    if not raw_table.find_column(config.get_column("id")) and raw_table.find_column("id"):
        config = dataclasses.replace(config, id_column="id")  # as an export names it
    column = raw_table.require_column(name, "--origin")
    table, record, written = read_keys(
        raw_table, table, dataclasses.replace(config, time_column=column)
    )
    time, just_after = decode_origins(table, task, record, written)
    origins = Origins(record, time, just_after).select_rows(np.lexsort((just_after, time, record)))
    return table, origins.select_rows(
        find_run_starts(origins.record, origins.time, origins.just_after)
    )


def read_keys(
    raw_table: RawTable, table: Table, config: DataConfig
) -> tuple[Table, RowIndices, RowFloats]:
    """Returns `table` with any new ids of `raw_table`, and each row's record and time."""
    id_column, time_column = find_key_columns(raw_table, config, table)
    if raw_table.frame.empty:
        raise InputError(f"{raw_table.name} has no rows")
    times, clock, *_ = read_times(raw_table, time_column, config)
    check_clock(clock, table.clock, raw_table.name)
    ids = read_ids(raw_table, id_column, table.ids)
    labels = None
    if id_column is not None:
        labels = read_labels(raw_table, id_column, np.unique(ids.codes, return_index=True)[1])
    table = table.add_ids(ids.categories.tolist(), labels)
    return table, pd.Index(table.ids).get_indexer(ids.categories)[ids.codes], times


def build_origins(table: Table, task: Task, config: DataConfig, origin: object) -> Origins:
    """One origin for each id: `origin`, or by default just after the id's last measurement."""
    record = np.arange(len(table.ids))
    if origin is not None:
        written = np.full(len(record), parse_instant(origin, "--origin", task.clock, config))
        return Origins(record, *decode_origins(table, task, record, written))
    last = find_last_times(table, task)
    if np.isnan(last).all():
        raise InputError("the table has no values, so the forecasts need an --origin")
    return Origins(record, np.nan_to_num(last, nan=np.nanmax(last)), np.ones(len(record), bool))


def find_last_times(table: Table, task: Task) -> Float[np.ndarray, " records"]:
    """A variable that training lacked places the origin only of an id that has no other."""
    known = table.drop_new_variables(len(task.variables))
    last, last_of_any = (part.get_time_range(part.measurements)[1] for part in (known, table))
    return np.where(np.isnan(last), last_of_any, last)
