"""Warnings about requested forecasts whose inputs are missing or stale, or that are in-sample."""

import logging

import numpy as np
from jaxtyping import Bool, Float

from mmists_jax.data.origins import build_window_calendar, compute_horizon_ends
from mmists_jax.data.overlap import Digests, find_last_known_times
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.errors import format_names

log = logging.getLogger("mmists")

# An id is stale if it has had no observation for more than this many horizons.
MAX_GAP_IN_HORIZONS = 3

WindowMask = Bool[np.ndarray, " samples"]


def warn_of_missing_inputs(samples: WindowSet, task: Task, is_default_origin: bool) -> None:
    """Counts the windows that lack a history, recent observations, known-future rows or notes."""
    has_history = _mark_measured_histories(samples)
    if task.reads_whole_past:
        has_history = np.isfinite(_find_last_measurements(samples))
    _warn(samples, ~has_history, "have no history before the origin, and get typical values")
    gap = f"more than {MAX_GAP_IN_HORIZONS} horizons"
    if is_default_origin:
        _warn(
            samples,
            has_history & _mark_ended_records(samples, task),
            f"have their last observation, and so their origin, {gap} before the table's last; "
            "pass --origin to forecast all ids from one time",
        )
        _warn_of_later_notes(samples)
    else:
        is_stale = has_history & _mark_stale_histories(samples, task)
        _warn(samples, is_stale, f"have had no observation for {gap} before the origin")
    # A categorical column's indicators share their rows, so one stands for all.
    columns = {item: name for name, items in samples.table.indicators.items() for item in items}
    positions = {columns.get(name, name): index for index, name in enumerate(task.known_future)}
    for name, position in positions.items():
        _warn(
            samples,
            _mark_missing_known_future(samples, task, position),
            f"have no row of {name!r} within the horizon, so no change or event is assumed",
        )


def warn_of_trained_targets(
    samples: WindowSet, task: Task, digests: Digests | None, refit_end_time: float | None
) -> None:
    """Counts the windows that ask for targets which the model was trained on.

    Args:
        samples: The requested windows.
        task: The model's task.
        digests: The run's digests of its training rows, if it has any.
        refit_end_time: The last target's time, if the model was refitted on a split by time.
    """
    first_target = samples.get_first_target_times()
    end_time = np.inf
    if task.cutoffs is not None:
        before_validation = np.nextafter(task.cutoffs[0], -np.inf)
        end_time = before_validation if refit_end_time is None else refit_end_time
    is_trained = first_target <= end_time
    if digests is None or not is_trained.any():
        return
    last_known = find_last_known_times(samples.table, digests)[samples.windows["record"]]
    # In a split by time, training read a known id up to `end_time`, even if this table stops early.
    is_trained &= first_target <= last_known if task.cutoffs is None else np.isfinite(last_known)
    _warn(
        samples,
        is_trained,
        "ask for times that the model was trained on, so their errors understate those of new "
        "data; a backtest gives held-out forecasts of past times",
    )


def _warn(samples: WindowSet, is_selected: WindowMask, problem: str) -> None:
    if not is_selected.any():
        return
    record = samples.windows["record"]
    selected_records = np.unique(record[is_selected])
    id_count = len(np.unique(record))
    subject = f"{len(selected_records):,} of {id_count:,} ids"
    if id_count < len(record):
        subject = f"{is_selected.sum():,} of {len(record):,} origins, in {subject},"
    names = format_names((samples.table.ids[index] for index in selected_records), 5)
    suffix = "" if samples.table.ids == ("",) else f": {names}"
    log.warning(f"{subject} {problem}{suffix}.")


def _mark_measured_histories(samples: WindowSet) -> WindowMask:
    """The windows whose history has a row that is not of a known-future variable."""
    table = samples.table
    start, stop = samples.windows["history"].T
    has_rows = start < stop
    first_time = table.observations.time[start[has_rows]]
    has_rows[has_rows] = _find_last_measurements(samples)[has_rows] >= first_time
    return has_rows


def _find_last_measurements(samples: WindowSet) -> Float[np.ndarray, " samples"]:
    windows = samples.windows
    origin = windows["origin"]
    end = np.where(windows["just_after"], np.nextafter(origin, np.inf), origin)
    return samples.table.measurements.find_previous_times(windows["record"], end)


def _mark_stale_histories(samples: WindowSet, task: Task) -> WindowMask:
    gap = samples.windows["origin"] - _find_last_measurements(samples)
    return gap > MAX_GAP_IN_HORIZONS * task.horizon


def _mark_ended_records(samples: WindowSet, task: Task) -> WindowMask:
    """The windows whose id's last measurement is long before the table's last."""
    table = samples.table
    _, last = table.get_time_range(table.measurements)
    table_end = last[~np.isnan(last)].max(initial=-np.inf)
    has_ended = table_end - last > MAX_GAP_IN_HORIZONS * task.horizon
    # Numbers may count from each id's own start, and then most ids end before the longest.
    if task.clock == "number" and has_ended.mean() > 0.5:
        return np.zeros(len(samples), bool)
    return has_ended[samples.windows["record"]]


def _mark_missing_known_future(samples: WindowSet, task: Task, position: int) -> WindowMask:
    """The windows whose rows of that known-future variable end before the origin.

    A gap between its rows is valid, unless no window at all has a row within its horizon.
    """
    known_future_rows = samples.table.known_future_rows
    windows = samples.windows
    series = samples.table.get_known_future_series(windows["record"], position)
    start = known_future_rows.locate_rows(series, windows["origin"], windows["just_after"])
    ends = compute_horizon_ends(build_window_calendar(samples), task)
    is_empty = start == known_future_rows.locate_rows(series, ends)
    return is_empty if is_empty.all() else start == known_future_rows.locate_rows(series, np.inf)


def _warn_of_later_notes(samples: WindowSet) -> None:
    windows = samples.windows
    stop = samples.table.notes.locate_rows(windows["record"], np.inf)
    if note_count := (stop - windows["notes"][:, 1]).sum():
        log.warning(
            f"{note_count:,} notes are later than their id's last observation, and so are not "
            "used; give an --origin after them to use them."
        )
