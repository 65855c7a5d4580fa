"""The rows of known-future variables in effect at given times, and their smoothed states."""

import numpy as np
from jaxtyping import Float

from mmists_jax.data.table import Observations, Table
from mmists_jax.runtime.ragged import RowFloats, RowIndices

MIN_DECAY = 1e-12  # an earlier row with less weight than this is left out of a state

# The smoothed level, and the decayed sum of impulses.
SmoothingStates = Float[np.ndarray, "2 rows scales"]


def locate_known_future_rows(
    rows: Observations, series: RowIndices, time: RowFloats, horizon: float
) -> RowIndices:
    """Returns the last of `rows` up to each `time` in its `series`, or -1. `rows` is not empty."""
    tolerance = 1e-9 * horizon + 4 * np.spacing(abs(time))
    row = rows.locate_rows(series, time + tolerance) - 1
    return np.where(rows.record[row] == series, row, -1)


def get_known_future_states(
    table: Table,
    scales: Float[np.ndarray, "1 scales"],
    default_value: Float[np.ndarray, " variables"],
) -> SmoothingStates:
    """The states just after each row, computed once for a table."""
    cache = table.cache
    key = ("known-future states", scales.tobytes(), default_value.tobytes())
    if key not in cache:
        rows = table.known_future_rows
        is_first = np.diff(rows.record, prepend=-1) != 0
        decay = np.exp(-np.where(is_first, np.inf, np.diff(rows.time, prepend=0))[:, None] / scales)
        previous = np.where(is_first, default_value[rows.variable], np.roll(rows.value, 1))[:, None]
        states = np.stack(np.broadcast_arrays((1 - decay) * previous, rows.value[:, None]))
        # A parallel scan of states[i] += decay[i] * states[i - 1].
        shift = 1
        while (is_active := decay[shift:] > MIN_DECAY).any():
            # Each row stops on its own, so that no other row decides how many terms it sums.
            states[:, shift:] += (is_active * decay[shift:])[None] * states[:, :-shift]
            decay[shift:] *= decay[:-shift].copy()
            shift *= 2
        cache[key] = states
    return cache[key]
