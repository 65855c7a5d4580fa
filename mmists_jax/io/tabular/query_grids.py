"""The times that `--every` asks for: multiples of a duration, or the dates of a pandas offset."""

import datetime
import logging
import math
import re
import warnings

import numpy as np
import pandas as pd
from jaxtyping import Float
from pandas.tseries.frequencies import to_offset

from mmists_jax.config import serialise_value
from mmists_jax.data import limits
from mmists_jax.data.durations import Duration, format_duration, has_duration_syntax, parse_duration
from mmists_jax.data.event_intervals import IntervalGrid
from mmists_jax.data.local_time import from_local, to_local, to_seconds, to_timestamps
from mmists_jax.data.origins import compute_horizon_ends
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.origin_reader import Origins
from mmists_jax.runtime.ragged import RowFloats, RowIndices, compute_offsets, expand_ranges

log = logging.getLogger("mmists")


def build_grid_times(
    table: Table, task: Task, origins: Origins, every: object, target_count: int
) -> tuple[RowIndices, RowFloats]:
    """Returns each grid point's index into `origins`, and its time."""
    step = parse_step(every, task)
    if isinstance(step, Duration):
        window, time = _step_by_duration(table, task, origins, step, target_count)
        # An origin's own time is on the grid whatever the step, so it does not count.
        is_valid = len(np.unique(window[time > origins.time[window]])) == len(origins)
    else:
        window, time = _step_by_offset(table, task, origins, step, target_count)
        is_valid = len(time) > 0
    horizon = task.format_durations()[1]
    if not is_valid:
        raise InputError(f"--every is {every}, beyond the model's horizon of {horizon}")
    if empty_count := len(origins) - len(np.unique(window)):
        log.warning(
            f"{empty_count:,} of {len(origins):,} origins have no forecast, as their horizon of "
            f"{horizon} holds no time of {every}."
        )
    return window, time


def parse_step(every: object, task: Task) -> Duration | pd.offsets.BaseOffset:
    """Returns the argument `every` as a duration, or as a pandas offset such as business days."""
    if isinstance(every, str) and re.search("[A-Za-z]", every) and not has_duration_syntax(every):
        every = _parse_offset_alias(every) or every
    if isinstance(every, pd.offsets.BaseOffset) and every.n < 1:
        raise InputError(f"--every must be a positive step, not {every.freqstr}")
    if isinstance(every, pd.offsets.Day):
        every = datetime.timedelta(days=every.n)
    elif isinstance(every, pd.offsets.Tick):
        every = pd.Timedelta(every)
    elif isinstance(every, pd.offsets.BaseOffset):
        if task.clock == "number":
            raise InputError(f"--every is {every}, which needs dates, but the times are numbers")
        return every
    if isinstance(every, datetime.timedelta) and not every % datetime.timedelta(days=1):
        every = f"{every.days}d"
    text = str(serialise_value(every))
    return parse_duration(text, "--every", task.seconds_per_unit, task.clock != "number")


def build_interval_times(
    table: Table, task: Task, origins: Origins, every: object, target_count: int
) -> tuple[RowIndices, RowFloats]:
    """`build_grid_times` for sums of events: the intervals that end within each horizon."""
    step = parse_step(every, task)
    grid = IntervalGrid.build(table, origins.record, origins.time, origins.just_after)
    if not (isinstance(step, Duration) and math.isclose(step.length, grid.duration.length)):
        month_count = grid.duration.month_count
        length = format_duration(grid.duration.length, task.seconds_per_unit, 9)
        interval = f"{month_count}mo" if month_count else length
        raise InputError(
            f"--every is {every}, but each forecast of {format_names(table.events)} is a sum over "
            f"{interval}; give that step, and forecast an aggregate for longer totals"
        )
    ends = compute_horizon_ends(grid.calendar, task)
    first = grid.locate_times(origins.time)
    last = grid.locate_times(ends)
    limits.check_forecasts(int((last - first).sum()) * target_count)
    index, window = expand_ranges(first, last + 1)
    origins = origins.select_rows(window)
    grid = IntervalGrid.build(table, origins.record, origins.time, origins.just_after)
    time = grid.compute_times(index)
    is_after = np.where(origins.just_after, time > origins.time, time >= origins.time)
    is_within = is_after & (time <= ends[window])
    if not is_within.any():
        raise InputError("no --event-interval ends within the horizon; lengthen the --horizon")
    return window[is_within], time[is_within]


def _parse_offset_alias(text: str) -> pd.offsets.BaseOffset | None:
    """None for unknown aliases, and for deprecated ones, as `m` may mean minutes or months."""
    try:
        with warnings.catch_warnings(action="error"):
            return to_offset(text)
    except (ValueError, Warning):
        return None


def _step_by_duration(
    table: Table, task: Task, origins: Origins, step: Duration, target_count: int
) -> tuple[RowIndices, RowFloats]:
    ends = compute_horizon_ends(origins.build_calendar(table), task)
    step_count = int((ends - origins.time).max() / step.length)
    # From an origin just after an observation, the grid starts a step later.
    first_step = origins.just_after.astype(int)
    limits.check_forecasts((len(ends) * (step_count + 1) - int(first_step.sum())) * target_count)
    # A calendar step can be shorter than its mean length, so one more may fit.
    step_index, window = expand_ranges(first_step, np.full(len(ends), step_count + 2))
    calendar = origins.select_rows(window).build_calendar(table)
    time = calendar.shift_times(calendar.origin, step, step_index)
    is_within = time <= ends[window]
    return window[is_within], time[is_within]


def build_offset_grids(
    spans: Float[np.ndarray, "spans 2"], offset: pd.offsets.BaseOffset, target_count: int
) -> list[RowFloats]:
    """Returns the offset's dates in each span of local time. It stops at the limit on forecasts."""
    grids = []
    forecast_count = 0
    for span in spans:
        try:
            grids.append(to_seconds(pd.date_range(*to_timestamps(span), freq=offset)))
        except ValueError as error:
            raise InputError(f"--every is {offset}, which is not a valid step: {error}") from None
        forecast_count += target_count * len(grids[-1])
        limits.check_forecasts(forecast_count)
    return grids


def _step_by_offset(
    table: Table, task: Task, origins: Origins, offset: pd.offsets.BaseOffset, target_count: int
) -> tuple[RowIndices, RowFloats]:
    """The offset's dates within each horizon, on the local clock."""
    calendar = origins.build_calendar(table)
    ends = compute_horizon_ends(calendar, task)
    zone_index, zones = calendar.find_zones()
    local_origin = to_local(origins.time, zone_index, zones)
    local_spans = np.column_stack([local_origin, to_local(ends, zone_index, zones)])
    spans, span_index = np.unique(local_spans, axis=0, return_inverse=True)
    grids = build_offset_grids(spans, offset, target_count)
    edges = compute_offsets(np.array([len(grid) for grid in grids]))
    limits.check_forecasts(int(np.diff(edges)[span_index].sum()) * target_count)
    rows, window = expand_ranges(edges[span_index], edges[span_index + 1])
    local = np.concatenate(grids)[rows]
    origin = origins.time[window]
    is_origin = local == to_seconds(to_timestamps(local_origin))[window]
    time = np.where(is_origin, origin, from_local(local, zone_index[window], zones))
    is_after = np.where(is_origin, ~origins.just_after[window], time > origin)
    is_within = is_after & (time <= ends[window])
    return window[is_within], time[is_within]
