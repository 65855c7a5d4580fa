"""Fitting a `Task` to the train split of a table."""

from typing import Any

import numpy as np
from jaxtyping import Float

from mmists_jax.config import DataConfig
from mmists_jax.data import splits
from mmists_jax.data.bounds import Bounds
from mmists_jax.data.durations import SECONDS, parse_duration
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import (
    Scaling,
    compute_protocol_unit,
    compute_resolution_factors,
    compute_standard_unit,
)
from mmists_jax.data.series_scaling import SeriesScaling
from mmists_jax.data.statics import Static
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.task import CALENDAR_PERIOD_DAYS, Task
from mmists_jax.data.window_lengths import WindowLengths, get_seconds_per_unit, parse_window_lengths
from mmists_jax.io.datasets.registry import BENCHMARKS
from mmists_jax.io.reading import choose_targets, select_target_rows
from mmists_jax.runtime import chunks

MIN_RESTATED_FRACTION = 0.9


def fit_task(
    config: DataConfig,
    train: WindowSet,
    starts: splits.SplitStarts,
    lengths: WindowLengths,
    cutoffs: tuple[float, float] | None,
    parent: Task | None = None,
) -> Task:
    """With `parent`, the model's inputs keep the meaning that they had for its weights."""
    table = train.table
    observations = train.table.observations
    rows = observations.select_rows(splits.mark_rows_before(starts, observations, 1))
    own_scaling = Scaling.fit(rows, len(table.variables))
    scaling = own_scaling if parent is None else own_scaling.inherit_from(parent.scaling)
    return Task(
        **_get_table_fields(config, table, lengths),
        statics=_fit_statics(table, rows) if parent is None else parent.statics,
        piecewise_constant_variables=_find_piecewise_constant_variables(train)
        if parent is None
        else parent.piecewise_constant_variables,
        scaling=scaling,
        score_unit=_compute_score_unit(config, observations, starts, own_scaling),
        resolution_factor=compute_resolution_factors(train, scaling),
        series_scaling=SeriesScaling.fit(train, scaling),
        bounds=Bounds.fit(rows, train),
        unscored_variables=() if config.benchmark else own_scaling.list_unscaled(table.variables),
        cutoffs=cutoffs,
        periods=_choose_periods(config, table, rows) if parent is None else parent.periods,
    )


def build_zero_shot_task(config: DataConfig, table: Table) -> Task:
    """Returns a task that is fitted to none of the table's values."""
    select_target_rows(table, choose_targets(config, table))
    ones = np.ones(len(table.variables))
    return Task(
        **_get_table_fields(config, table, parse_window_lengths(config, table.clock)[0]),
        statics=(),
        scaling=Scaling(mean=0 * ones, center=0 * ones, spread=ones, extent=ones, gap=ones),
        score_unit=ones,
        resolution_factor=ones,
        cutoffs=None,
        periods=(),
    )


def _get_table_fields(config: DataConfig, table: Table, lengths: WindowLengths) -> dict[str, Any]:
    """The fields of `Task` that need no training rows."""
    durations = lengths.history, lengths.horizon, lengths.stride
    return {
        "variables": table.variables,
        "targets": choose_targets(config, table),
        "known_future": table.known_future,
        "units": table.units,
        "has_ids": table.ids != ("",),
        "note_convention": table.note_convention,
        "clock": table.clock,
        "seconds_per_unit": get_seconds_per_unit(config, table.clock),
        "history": lengths.history.length,
        "reads_whole_past": config.reads_whole_past,
        "horizon": lengths.horizon.length,
        "stride": lengths.stride.length,
        "month_counts": tuple(duration.month_count for duration in durations),
    }


def _fit_statics(table: Table, train: Observations) -> tuple[Static, ...]:
    records = np.flatnonzero(~np.isnan(table.get_time_range(train)[0]))
    owners = np.array(table.groups or table.ids)[records]
    return tuple(
        Static.fit(name, values[records], owners) for name, values in table.statics.items()
    )


def _find_piecewise_constant_variables(train: WindowSet) -> tuple[str, ...]:
    """A plan that is restated at every target would otherwise be learnt as an event at each."""
    if not train.table.known_future:
        return ()
    table = train.table
    held = []

    def match_plans(samples: WindowSet, position: int) -> tuple[np.ndarray, np.ndarray]:
        """Whether each target has a plan's row at its time, and whether those rows are nonzero."""
        plans = table.known_future_rows
        targets = samples.target_rows.select_rows(samples.locate_queries())
        series = table.get_known_future_series(targets.record, position)
        row, stop = (plans.locate_rows(series, targets.time, side) for side in (False, True))
        return row < stop, plans.value[row[row < stop]] != 0

    for position, name in enumerate(table.known_future):
        matches = (match_plans(chunk, position) for chunk in train.iterate_chunks())
        is_restated, is_on = chunks.concatenate_chunks(matches)
        # Doses that are listed with zeros between them are events all the same.
        stays_on = chunks.map_chunks(np.logical_and, is_on[:-1], is_on[1:]).sum() >= is_on.sum() / 2
        if is_restated.mean() >= MIN_RESTATED_FRACTION and stays_on:
            held.append(name)
    return tuple(held)


def _compute_score_unit(
    config: DataConfig, rows: Observations, starts: splits.SplitStarts, scaling: Scaling
) -> Float[np.ndarray, " variables"]:
    seen = splits.mark_rows_before(starts, rows, 2)
    if config.benchmark is None:
        return compute_standard_unit(rows, seen, scaling)  # it also selects the checkpoint
    match BENCHMARKS[config.benchmark].scored_in:
        case "ranges":
            return compute_protocol_unit(rows.select_rows(seen), len(scaling.spread))
        case "own units":
            return np.ones(len(scaling.spread))
        case "record units":  # these stay in the table; the train split's choose the checkpoint
            return compute_standard_unit(rows, splits.mark_rows_before(starts, rows, 1), scaling)


def _choose_periods(config: DataConfig, table: Table, train: Observations) -> tuple[float, ...]:
    unit = get_seconds_per_unit(config, table.clock)
    if config.periods is not None:
        has_dates = table.clock != "number"
        return tuple(
            parse_duration(text, "data.periods", unit, has_dates).length for text in config.periods
        )
    if config.benchmark or unit is None:
        return ()
    periods = (days * SECONDS["d"] / unit for days in CALENDAR_PERIOD_DAYS)
    return tuple(period for period in periods if period <= np.ptp(train.time))
