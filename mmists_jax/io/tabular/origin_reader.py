"""The origins of a forecast request: the default, times for all ids, or a table of them."""

import dataclasses
import logging
import os
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.data.local_time import CausalCalendar
from mmists_jax.data.origins import decode_origins
from mmists_jax.data.table import Events, Table
from mmists_jax.data.task import Task
from mmists_jax.data.times import check_clock, format_time
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.files import ArrowStream, Source, is_row_dicts, read_raw_table
from mmists_jax.io.tabular.keys import find_key_columns, read_ids, read_labels, read_times
from mmists_jax.io.tabular.outputs import get_output_name
from mmists_jax.io.tabular.raw_table import RawTable, is_same_name
from mmists_jax.io.tabular.time_parser import is_now, parse_instant
from mmists_jax.runtime.paths import TABLE_SUFFIX
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask, find_run_starts

log = logging.getLogger("mmists")


@dataclasses.dataclass(frozen=True)
class Origins(Events):
    """The times that forecasts are made from."""

    just_after: RowMask  # an observation at the origin's time is history, not a target

    def build_calendar(self, table: Table) -> CausalCalendar:
        """The calendar of each origin, from the rows of `table` before it."""
        return CausalCalendar(table, self.record, self.time, self.just_after)

    def select_distinct(self) -> "Origins":
        """Returns the origins sorted, and without repeats."""
        ordered = self.select_rows(np.lexsort((self.just_after, self.time, self.record)))
        return ordered.select_rows(
            find_run_starts(ordered.record, ordered.time, ordered.just_after)
        )


def is_origin_table(origin: object) -> bool:
    """Whether `origin` is a table or its path, and not one or more times."""
    if isinstance(origin, str):
        return bool(TABLE_SUFFIX.search(origin)) or os.path.isfile(origin)
    if is_row_dicts(origin):
        return True
    is_column = len(getattr(origin, "shape", ())) == 1  # a Series exports an Arrow stream too
    return isinstance(origin, os.PathLike | pd.DataFrame | ArrowStream) and not is_column


def read_origins(
    origin: Any, table: Table, task: Task, config: DataConfig
) -> tuple[Table, Origins]:
    """Returns `table` with any ids that only `origin` has, and the distinct origins."""
    id_column = config.get_column("id")
    if isinstance(origin, pd.Series) and is_same_name(str(origin.index.name), id_column):
        origin = origin.to_frame(get_output_name("origin", config))
    if is_origin_table(origin):
        table, record, written = _read_origin_table(origin, table, config)
    else:
        times = _parse_origin_times(origin, table, task, config)
        limits.check_forecasts(len(table.ids) * len(times))
        record = np.arange(len(table.ids)).repeat(len(times))
        written = np.tile(times, len(table.ids))
    return table, Origins(record, *decode_origins(table, task, record, written)).select_distinct()


def read_origin_column(
    raw_table: RawTable, column: str, table: Table, task: Task, config: DataConfig
) -> Origins:
    """The origin of each row of `raw_table`, in its order. `table` must have all of its ids."""
    _, record, written = read_keys(
        raw_table, table, dataclasses.replace(config, time_column=column)
    )
    return Origins(record, *decode_origins(table, task, record, written))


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


def build_default_origins(table: Table, task: Task) -> Origins:
    """One origin for each id: just after its last measurement, or the table's if it has none."""
    record = np.arange(len(table.ids))
    last = find_last_times(table, task)
    if np.isnan(last).all():
        raise InputError("the table has no values, so the forecasts need an --origin")
    return Origins(record, np.nan_to_num(last, nan=np.nanmax(last)), np.ones(len(record), bool))


def find_last_times(table: Table, task: Task) -> Float[np.ndarray, " records"]:
    """A variable that training lacked places the origin only of an id that has no other."""
    known = table.drop_new_variables(len(task.variables))
    last, last_of_any = (part.get_time_range(part.measurements)[1] for part in (known, table))
    return np.where(np.isnan(last), last_of_any, last)


def _warn_of_future_rows(table: Table, now: float) -> None:
    """Times without a zone may be in another zone than this machine's."""
    last = table.measurements.time.max(initial=-np.inf)
    if last >= now:
        log.warning(
            f"It is now {format_time(now, table.clock)}, so the observations from then until "
            f"{format_time(last, table.clock)} are not used. If the table's clock differs from "
            "this machine's, give its times a zone, or give the --origin as a time."
        )


def _read_origin_table(
    source: Source, table: Table, config: DataConfig
) -> tuple[Table, RowIndices, RowFloats]:
    name = get_output_name("origin", config)
    raw_table = read_raw_table(source, dataclasses.replace(config, time_column=name), "the origins")
    if raw_table.find_column(name) is None and raw_table.find_column(config.get_column("time")):
        name = config.get_column("time")
    if not raw_table.find_column(config.get_column("id")) and raw_table.find_column("id"):
        config = dataclasses.replace(config, id_column="id")  # as an export names it
    column = raw_table.require_column(name, "--origin")
    return read_keys(raw_table, table, dataclasses.replace(config, time_column=column))


def _parse_origin_times(
    origin: Any, table: Table, task: Task, config: DataConfig
) -> Float[np.ndarray, " times"]:
    times = list(origin) if pd.api.types.is_list_like(origin) else [origin]
    if not times or isinstance(origin, Mapping) or any(map(pd.api.types.is_list_like, times)):
        raise InputError(
            "--origin takes a time, a flat and non-empty list of times, or a table of id and origin"
        )
    parsed = np.array([parse_instant(time, "--origin", task.clock, config) for time in times])
    if any(is_current := list(map(is_now, times))):
        _warn_of_future_rows(table, parsed[is_current][0])
    return parsed
