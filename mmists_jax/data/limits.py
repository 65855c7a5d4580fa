"""Size limits that reject input early, before it can exhaust memory."""

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from mmists_jax.data.samples import WindowSet
from mmists_jax.errors import InputError
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices

MAX_VARIABLES = 2_000
MAX_WINDOWS = 20_000_000
MAX_WINDOW_ROWS = 2_000_000
MAX_FORECASTS = 50_000_000
MAX_EVENT_SUMS = 100_000_000


class Limits(NamedTuple):
    """The values of `MAX_FORECASTS` and `MAX_EVENT_SUMS` that apply to one call."""

    forecast_count: int
    event_sum_count: int


_limits: contextvars.ContextVar[Limits] = contextvars.ContextVar("limits")


@contextlib.contextmanager
def apply_limits(limits: Limits) -> Iterator[None]:
    """Uses `limits` within the block, in this thread."""
    token = _limits.set(limits)
    try:
        yield
    finally:
        _limits.reset(token)


def _get_limits() -> Limits:
    return _limits.get(Limits(MAX_FORECASTS, MAX_EVENT_SUMS))


def check_variable_count(variable_count: int) -> None:
    """Raises `InputError` if there are more than `MAX_VARIABLES`."""
    if variable_count > MAX_VARIABLES:
        raise InputError(
            f"the table has {variable_count:,} variables, and the limit is {MAX_VARIABLES:,}, as "
            "attention across them grows with the square of that number; check --variable-column"
        )


def check_window_count(window_count: int) -> None:
    """Raises `InputError` if `window_count`, which may be a lower bound, exceeds `MAX_WINDOWS`."""
    if window_count > MAX_WINDOWS:
        raise InputError(
            f"there are at least {window_count:,} windows, and the limit is {MAX_WINDOWS:,}, as "
            "their index is held in memory; give a longer --stride"
        )


def check_unsorted_targets(record: RowIndices, time: RowFloats, stride: float) -> None:
    """Counts the steps that hold a target, so that a table can be rejected before it is sorted."""
    record_count = int(record.max()) + 1
    first = chunks.reduce_by_code(np.minimum, np.full(record_count, np.inf), record, time)
    last = chunks.reduce_by_code(np.maximum, np.full(record_count, -np.inf), record, time)
    if (last - first).clip(min=0).sum() / stride <= MAX_WINDOWS:  # there cannot be too many
        return
    keys = chunks.map_chunks(
        lambda record, time: np.floor((time - first[record]) / stride) * record_count + record,
        record,
        time,
    )
    keys.sort()
    check_window_count(len(chunks.find_runs(keys)) - 1 - 2 * record_count)


def check_samples(samples: WindowSet) -> None:
    """Raises `InputError` if there are too many variables, windows, or rows in one window."""
    check_variable_count(len(samples.table.variables))
    check_window_count(len(samples))
    rows = samples.count_rows("history") + samples.count_rows("queries")
    if rows.max(initial=0) > MAX_WINDOW_ROWS:
        name = samples.table.ids[samples.windows["record"][rows.argmax()]]
        raise InputError(
            f"a window of id {name!r} has {rows.max():,} observations and queries, and the limit "
            f"is {MAX_WINDOW_ROWS:,}, as it must fit in one batch; shorten it or thin the data"
        )


def check_event_sum_count(sum_count: int) -> None:
    """Raises `InputError` if the events would become more than `MAX_EVENT_SUMS` rows."""
    if sum_count > (limit := _get_limits().event_sum_count):
        raise InputError(
            f"the events give {sum_count:,} sums, and the limit is {limit:,}, as each is "
            "a row; give a longer --event-interval, or check the earliest and the latest time"
        )


def check_forecasts(rows: int) -> None:
    """Raises `InputError` if a result would have more than `MAX_FORECASTS` rows."""
    if rows > (limit := _get_limits().forecast_count):
        raise InputError(
            f"there are {rows:,} forecasts, and the limit is {limit:,}, as the result is "
            "held in memory; give a longer --every, or fewer ids or queries"
        )
