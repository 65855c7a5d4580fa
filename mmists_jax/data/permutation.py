"""Windows in which one input is another window's, which keeps its distribution and not its use."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from mmists_jax.data.local_time import Calendar
from mmists_jax.data.origins import build_window_calendar, compute_horizon_ends
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Notes, Observations, Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.runtime.ragged import expand_ranges

SourceIndices = Int[np.ndarray, " samples"]


class Feature(NamedTuple):
    name: str
    kind: Literal["variable", "known future", "static", "notes"]


def permute_feature(
    samples: WindowSet, task: Task, feature: Feature | None, source_index: SourceIndices
) -> WindowSet:
    """Makes each window a record of its own, in which `feature` comes from its `source_index`."""
    table = samples.table
    windows = samples.windows
    own = np.arange(len(samples))
    record = windows["record"]
    origin = windows["origin"]
    name, kind = feature or ("", "")
    history = Calendar(table, record).measure_duration(origin, task.durations[0], -1)
    variable = table.variables.index(name) if kind in ("variable", "known future") else -1
    kept, taken = (
        _gather_rows(samples, task, source, origin - history) for source in (own, source_index)
    )
    parts = (
        kept.select_rows(kept.variable != variable),
        taken.select_rows(taken.variable == variable),
    )
    rows = Observations.concatenate(parts)

    source = source_index if kind == "notes" else own
    note_rows, owner = expand_ranges(*windows["notes"][source].T)
    note_time = table.notes.time[note_rows] - origin[source][owner] + origin[owner]
    permuted = Table(
        ids=tuple(table.ids[index] for index in record),
        variables=table.variables,
        observations=rows.select_rows(np.lexsort((rows.variable, rows.time, rows.record))),
        clock=table.clock,
        notes=Notes(owner, note_time, table.notes.text[note_rows]),
        known_future=table.known_future,
        statics={
            static: values[record[source_index if Feature(static, "static") == feature else own]]
            for static, values in table.statics.items()
        },
        score_units=None if table.score_units is None else table.score_units[record],
    )
    just_after = windows["just_after"]
    cut = WindowSet.cut_windows(
        permuted, samples.target_rows, own, origin, just_after, history, 0.0
    )
    cut.windows[["queries", "index"]] = windows[["queries", "index"]]
    return cut


def _gather_rows(
    samples: WindowSet, task: Task, source: SourceIndices, history_start: np.ndarray
) -> Observations:
    """The histories and plans of the `source` windows, moved to the origins of `samples`."""
    table = samples.table
    windows = samples.windows[source]
    index, owner = expand_ranges(*windows["history"].T)
    rows = dataclasses.replace(table.observations.select_rows(index), record=owner)
    planned = get_variable_indices(task.known_future, task.variables)
    parts = [rows.select_rows(~np.isin(rows.variable, planned))]
    plans = table.known_future_rows
    end = compute_horizon_ends(build_window_calendar(samples[source]), task)
    for position in range(len(planned)):
        series = table.get_known_future_series(windows["record"], position)
        # The last row before the history sets the level at its start.
        start = plans.locate_rows(series, history_start[source]) - 1
        start = np.maximum(start, plans.locate_rows(series, -np.inf))
        stop = plans.locate_rows(series, end, True)
        index, owner = expand_ranges(start, stop)
        parts.append(dataclasses.replace(plans.select_rows(index), record=owner))
    rows = Observations.concatenate(parts)
    time = rows.time - windows["origin"][rows.record] + samples.windows["origin"][rows.record]
    return dataclasses.replace(rows, time=time)
