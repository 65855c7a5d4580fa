"""Which observations the long-context prior reads: a history window, or a series' whole past."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.table import Events, Table
from mmists_jax.models.priors.base import SeriesSet
from mmists_jax.models.priors.long_context.context import MAX_CONTEXT_LENGTH
from mmists_jax.runtime import chunks
from mmists_jax.runtime.sorting import sort_rows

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
    events, value = _get_series_rows(table)
    sample, variable = np.divmod(series.cell, len(table.variables))
    windows = series.samples.windows[sample]
    key = _get_series_keys(table, windows["record"], variable)
    origin = windows["origin"]
    first = events.locate_rows(key, -np.inf)
    stop = events.locate_rows(key, origin, windows["just_after"])
    start = events.locate_rows(key, origin - CONTEXT_HORIZON_COUNT * series.task.horizon)
    start = np.maximum(start.clip(stop - MAX_ROW_COUNT, stop - MAX_CONTEXT_LENGTH), first)
    return ContextRows(events.time, value, start, stop, origin, np.where(start == first, np.inf, 0))


def _get_series_keys(
    table: Table, record: Int[np.ndarray, " rows"], variable: Int[np.ndarray, " rows"]
) -> Int[np.ndarray, " rows"]:
    return record.astype(np.int64) * len(table.variables) + variable


def _get_series_rows(table: Table) -> tuple[Events, Float[np.ndarray, " rows"]]:
    """The observations by record, variable and time, which are sorted once for a table."""
    if "series rows" not in table.cache:
        rows = table.observations
        key = chunks.map_chunks(
            lambda record, variable: _get_series_keys(table, record, variable),
            rows.record,
            rows.variable,
        )
        key, time, value = sort_rows(key, rows.time, rows.value)
        table.cache["series rows"] = Events(key, time), value
    return table.cache["series rows"]
