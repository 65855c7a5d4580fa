"""Features of known-future variables. A query's depend on their rows up to its own time.

A row may set a level that holds, as a price does, or be an impulse, as a dose is. Both readings
are smoothed over several time scales, and training finds which of them matters.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mmists_jax.data.histories import Histories, Queries, compute_asinh
from mmists_jax.data.known_future_states import get_known_future_states, locate_known_future_rows
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.series_scaling import SeriesScales
from mmists_jax.data.table import Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.runtime.arrays import AnyArray, get_namespace
from mmists_jax.runtime.ragged import RowFloats, RowIndices

TIME_SCALES = np.array([0.05, 0.2, 0.8])  # as fractions of the horizon
# Before its first row a variable counts as 0 if that is this near its mean, in standard deviations.
MAX_ZERO_DISTANCE = 3
LEVEL_COLUMNS = slice(1, 2 + len(TIME_SCALES))  # of the signals
MAX_EFFECT = 20


class KnownFutureInputs(NamedTuple):
    """What the model reads of the known-future variables, for each query."""

    features: Float[AnyArray, "rows features"]
    effects: Float[AnyArray, "rows effects"]  # in the series' units; the model learns their gains


def compute_query_signals(
    samples: WindowSet, task: Task
) -> Float[np.ndarray, "rows known_future 2 signals"]:
    """Each known-future variable's signals at each query, and at its series' last observation."""
    history = samples.gather_histories()
    queries = samples.gather_queries()
    record, origin = (samples.windows[name][queries.sample] for name in ("record", "origin"))
    last_time = history.get_last_values(history.time)[queries.sample, queries.variable]
    signals = [
        [
            compute_signals(samples.table, task, position, record, origin + time)
            for time in (queries.time, last_time)
        ]
        for position in range(len(task.known_future))
    ]
    return np.array(signals).transpose(2, 0, 1, 3)


def build_known_future_inputs(
    signals: Float[AnyArray, "rows known_future 2 signals"],
    queries: Queries,
    history: Histories,
    scales: SeriesScales,
    task: Task,
) -> KnownFutureInputs:
    """Returns the features and effects of each query, from its `signals`.

    An effect is a known-future variable's change since the series' last observation, either
    absolute or proportional.
    """
    xp = get_namespace(signals)
    cell = (queries.sample, queries.variable)
    scale = scales.scale[cell][:, None]
    level = (history.get_last_values(history.value) / task.scaling.scale[None])[cell][:, None]
    features = []
    effects = []
    for position, variable in enumerate(get_variable_indices(task.known_future, task.variables)):
        now = signals[:, position, 0]
        before = signals[:, position, 1]
        change = now - before
        zero = -task.scaling.center[variable] / task.scaling.scale[variable]
        size = (abs(now - zero) + abs(before - zero))[:, LEVEL_COLUMNS] / 2
        relative_change = change[:, LEVEL_COLUMNS] / (size + 0.025)
        features += [now, change[:, 1:], relative_change]
        effects += [change[:, 1:] / scale, relative_change * level / scale]
    compressed = 2 * compute_asinh(xp.hstack(features + effects).clip(-1e6, 1e6) / 2)
    bounded = xp.hstack(effects).clip(-MAX_EFFECT, MAX_EFFECT)
    return KnownFutureInputs(compressed.astype(np.float32), bounded.astype(np.float32))


def compute_signals(
    table: Table, task: Task, position: int, record: RowIndices, time: RowFloats
) -> Float[np.ndarray, "rows signals"]:
    """The recency of the last known-future row, its value, the smoothed levels and the impulses."""
    scaling = task.scaling
    scales = task.horizon * TIME_SCALES[None]
    variable = get_variable_indices(task.known_future, task.variables)[position]
    center = scaling.center[variable]
    scale = scaling.scale[variable]
    gap = scaling.gap[variable]
    default_value = np.where(
        abs(scaling.center) < MAX_ZERO_DISTANCE * scaling.scale, 0, scaling.center
    )
    value = np.full(len(record), default_value[variable])
    age = np.full(len(record), np.inf)
    states = np.zeros((2, len(record), len(TIME_SCALES)))
    if len(record) and len(rows := table.known_future_rows):
        series = table.get_known_future_series(record, position)
        row = locate_known_future_rows(rows, series, time, task.horizon)
        found = np.flatnonzero(row >= 0)
        row = row[found]
        value[found] = rows.value[row]
        age[found] = (time[found] - rows.time[row]).clip(min=0)
        states[:, found] = get_known_future_states(table, scales, default_value)[:, row]
    decay = np.exp(-age[:, None] / scales)
    level = decay * states[0] + (1 - decay) * value[:, None]
    impulse = decay * states[1] / (np.hypot(center, scale) * np.maximum(1, scales / gap))
    levels = (np.column_stack([value, level]) - center) / scale
    has_events = task.known_future[position] not in task.piecewise_constant_variables
    return np.column_stack([has_events * np.exp(-age / gap), levels, has_events * impulse])
