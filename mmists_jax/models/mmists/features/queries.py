"""The model's input features for a window's context and its queries."""

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.histories import Histories, Queries
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.models.mmists.features.seasonality import encode_calendar
from mmists_jax.runtime.arrays import AnyArray, get_namespace, take_entries


def encode_context(samples: WindowSet, task: Task) -> Float[np.ndarray, "samples context"]:
    """The encoded static columns and the calendar features of the origin."""
    record = samples.windows["record"]
    columns = samples.table.statics
    statics = [
        static.encode_values(columns[static.name][record])
        if len(record)
        else np.zeros((0, static.width))
        for static in task.statics
    ]
    calendar = encode_calendar(samples.windows["origin"], task.periods)
    return np.concatenate([*statics, calendar], axis=1, dtype=np.float32)


def encode_queries(
    queries: Queries,
    origin: Float[AnyArray, " samples"],
    cell: Int[AnyArray, " queries"],
    history: Histories,
    task: Task,
    resolution_factor: Float[np.ndarray, " variables"],
    extra_features: bool,
) -> tuple[Float[AnyArray, "queries features"], Float[AnyArray, " queries"]]:
    """Each query's features, and the scale of the corrections to its forecast."""
    xp = get_namespace(cell)
    columns = [encode_calendar(origin[queries.sample] + queries.time, task.periods)]
    correction_scale = take_entries(task.scaling.spread > 0, queries.variable) * 1.0
    if extra_features:
        gap = queries.time - history.get_last_values(history.time).ravel()[cell] * task.history
        log_gap = xp.log(gap.clip(min=0) / task.horizon + 0.02) + 1
        columns.append(xp.stack([2 * queries.time / task.horizon - 1, log_gap], axis=1))
        has_history = history.counts.ravel()[cell] > 0
        correction_scale *= xp.where(
            has_history, take_entries(resolution_factor, queries.variable), 1
        )
    return xp.concatenate(columns, axis=1, dtype=np.float32), correction_scale.astype(np.float32)
