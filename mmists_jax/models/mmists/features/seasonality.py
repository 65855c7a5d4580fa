"""Calendar features (phase in the day, week and year), and each history's seasonal cycles."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mmists_jax.data.histories import Histories, Queries
from mmists_jax.data.task import Task
from mmists_jax.runtime.arrays import AnyArray, get_namespace

# A cycle is fitted only if the history spans at least this many periods.
MIN_CYCLE_COUNT = 3
# A cycle that explains a smaller fraction of the variance can occur by chance in a random walk.
MIN_VARIANCE_FRACTION = 0.1


def remove_seasons(
    history: Histories, queries: Queries, task: Task
) -> tuple[Histories, Float[AnyArray, " queries"]]:
    """The standardised histories minus their cycles, and the cycles' values at the queries.

    On little data, a network overfits the levels long before it has learned a cycle.
    """
    xp = get_namespace(history.value)
    periods = tuple(period for period in task.periods if MIN_CYCLE_COUNT * period <= task.history)
    if not periods:
        return history, xp.zeros(len(queries.time), np.float32)
    counts = history.counts.ravel()

    def sum_by_cell(
        columns: Float[AnyArray, "rows columns"],
    ) -> Float[AnyArray, "cells columns"]:
        return history.reduce_cells(np.add, columns).reshape(len(counts), -1)

    waves = encode_calendar(history.time * task.history, periods)
    mean_waves = sum_by_cell(waves) / counts.clip(min=1)[:, None].astype(np.float32)
    waves -= mean_waves[history.cell]
    mean_value = history.compute_means(history.value).ravel()[history.cell]
    deviation = (history.value - mean_value)[:, None]

    terms = waves.shape[1]
    gram = xp.stack([sum_by_cell(waves * waves[:, k, None]) for k in range(terms)], axis=1)
    projection = sum_by_cell(waves * deviation)
    fit = xp.linalg.solve(gram + np.eye(terms)[None], projection[..., None])[..., 0]
    fraction = (fit * projection).sum(axis=1) / (sum_by_cell(deviation**2)[:, 0] + 1e-30)
    # Shrink the fit, to zero if noise alone would explain `fraction`.
    noise_fraction = xp.maximum(MIN_VARIANCE_FRACTION, 2 * terms / counts.clip(min=1))
    fit *= (1 - noise_fraction / xp.maximum(fraction, noise_fraction))[:, None]

    cell = queries.sample * len(task.variables) + queries.variable
    query_waves = encode_calendar(queries.time, periods) - mean_waves[cell]
    query_season = (query_waves * fit[cell]).sum(axis=1)
    value = history.value - (waves * fit[history.cell]).sum(axis=1).astype(np.float32)
    return dataclasses.replace(history, value=value), query_season.astype(np.float32)


def encode_calendar(
    time: Float[AnyArray, " rows"], periods: tuple[float, ...]
) -> Float[AnyArray, "rows features"]:
    """The sine and cosine of the phase of `time` in each period, with two harmonics."""
    xp = get_namespace(time)
    lengths = np.array([[period / k for period in periods for k in (1, 2)]])
    angle = (2 * np.pi * (time[:, None] / lengths % 1)).astype(np.float32)
    return xp.concatenate([xp.sin(angle), xp.cos(angle)], axis=1)
