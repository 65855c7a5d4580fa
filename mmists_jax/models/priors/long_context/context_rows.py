"""Which observations the long-context prior reads: a history window, or a series' whole past."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.models.priors.base import SeriesSet
from mmists_jax.models.priors.long_context.context import MAX_CONTEXT_LENGTH

# A whole past has the newest `MAX_CONTEXT_LENGTH` observations, or if they are more, those within
# this many horizons, up to about the largest count of pretraining.
CONTEXT_HORIZON_COUNT = 64
MAX_ROW_COUNT = 6 * MAX_CONTEXT_LENGTH


class ContextRows(NamedTuple):
    """Each series' observations are the rows from `start` to `stop`, oldest first."""

    time: Float[np.ndarray, " rows"]
    value: Float[np.ndarray, " rows"]
    start: Int[np.ndarray, " series"]
    stop: Int[np.ndarray, " series"]
    origin: Float[np.ndarray, " series"]  # on the scale of `time`
    # For this long before the origin, the series has no other row. It may be infinite.
    complete_duration: Float[np.ndarray, " series"]


def select_window_rows(series: SeriesSet) -> ContextRows:
    """Returns the rows of the history window. No earlier row has any effect on them."""
    history = series.history
    return ContextRows(
        time=history.time,
        value=history.value,
        start=history.offsets[series.cell],
        stop=history.offsets[series.cell + 1],
        origin=np.zeros(len(series.cell)),
        complete_duration=np.full(len(series.cell), series.task.history),
    )


def select_past_rows(series: SeriesSet) -> ContextRows:
    """Returns the rows before each origin, however far before the history window they lie."""
    table = series.samples.table
    rows = table.series_rows
    sample, variable = np.divmod(series.cell, len(table.variables))
    windows = series.samples.windows[sample]
    key = table.get_series_keys(windows["record"], variable)
    origin = windows["origin"]
    first = rows.locate_rows(key, -np.inf)
    stop = rows.locate_rows(key, origin, windows["just_after"])
    start = rows.locate_rows(key, origin - CONTEXT_HORIZON_COUNT * series.task.horizon)
    start = np.maximum(start.clip(stop - MAX_ROW_COUNT, stop - MAX_CONTEXT_LENGTH), first)
    return ContextRows(
        rows.time, rows.value, start, stop, origin, np.where(start == first, np.inf, 0)
    )
