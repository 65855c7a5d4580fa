"""Windows in which one input comes from another window, for permutation importance."""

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
    """An input whose importance can be measured."""

    name: str
    kind: Literal["variable", "known future", "static", "notes"]


def permute_feature(
    samples: WindowSet, task: Task, feature: Feature | None, source_index: SourceIndices
) -> WindowSet:
    """Returns `samples` with `feature` taken from the windows at `source_index`.

    Each window becomes a record of a new table. If `feature` is None, nothing is exchanged.
    """
    table = samples.table
    windows = samples.windows
    identity = np.arange(len(samples))
    record = windows["record"]
    origin = windows["origin"]
    name, kind = feature or ("", "")
    history = Calendar(table, record).measure_duration(origin, task.durations[0], -1)
    variable = table.variables.index(name) if kind in ("variable", "known future") else -1
    kept, exchanged = (
        _gather_rows(samples, task, source, origin - history) for source in (identity, source_index)
    )
    parts = (
        kept.select_rows(kept.variable != variable),
        exchanged.select_rows(exchanged.variable == variable),
    )
    rows = Observations.concatenate(parts)

    source = source_index if kind == "notes" else identity
    note_rows, sample = expand_ranges(*windows["notes"][source].T)
    note_time = table.notes.time[note_rows] - origin[source][sample] + origin[sample]
    permuted = Table(
        ids=tuple(table.ids[index] for index in record),
        variables=table.variables,
        observations=rows.select_rows(np.lexsort((rows.variable, rows.time, rows.record))),
        clock=table.clock,
        notes=Notes(sample, note_time, table.notes.text[note_rows]),
        known_future=table.known_future,
        statics={
            static: values[
                record[source_index if Feature(static, "static") == feature else identity]
            ]
            for static, values in table.statics.items()
        },
        score_units=None if table.score_units is None else table.score_units[record],
    )
    just_after = windows["just_after"]
    cut = WindowSet.cut_windows(
        permuted, samples.target_rows, identity, origin, just_after, history, 0.0
    )
    cut.windows[["queries", "index"]] = windows[["queries", "index"]]
    return cut


def _gather_rows(
    samples: WindowSet, task: Task, source: SourceIndices, history_start: np.ndarray
) -> Observations:
    """The history and known-future rows of `source`, moved to the origins of `samples`."""
    table = samples.table
    windows = samples.windows[source]
    index, sample = expand_ranges(*windows["history"].T)
    rows = dataclasses.replace(table.observations.select_rows(index), record=sample)
    known_future_indices = get_variable_indices(task.known_future, task.variables)
    parts = [rows.select_rows(~np.isin(rows.variable, known_future_indices))]
    known_future_rows = table.known_future_rows
    end = compute_horizon_ends(build_window_calendar(samples[source]), task)
    for position in range(len(known_future_indices)):
        series = table.get_known_future_series(windows["record"], position)
        # The last row before the history sets the level at its start.
        start = known_future_rows.locate_rows(series, history_start[source]) - 1
        start = np.maximum(start, known_future_rows.locate_rows(series, -np.inf))
        stop = known_future_rows.locate_rows(series, end, True)
        index, sample = expand_ranges(start, stop)
        parts.append(dataclasses.replace(known_future_rows.select_rows(index), record=sample))
    rows = Observations.concatenate(parts)
    time = rows.time - windows["origin"][rows.record] + samples.windows["origin"][rows.record]
    return dataclasses.replace(rows, time=time)
