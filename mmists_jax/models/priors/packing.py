"""Ragged series and queries as a prior's fixed-shape batches, and its outputs as estimates."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.durations import SECONDS
from mmists_jax.data.levels import KNOT_LEVELS
from mmists_jax.data.task import CALENDAR_PERIOD_DAYS, Task
from mmists_jax.models.priors.base import PriorEstimates
from mmists_jax.models.priors.series import PriorOutput, Series
from mmists_jax.runtime.devices import iterate_with_lookahead
from mmists_jax.runtime.progress import create_progress_bar
from mmists_jax.runtime.ragged import compute_offsets, expand_ranges

# Series are padded to a longer shape that is in use, unless that adds more history slots than
# this, which take as long to compute as another shape takes to compile.
COMPILATION_SLOT_COUNT = 600_000
# A CPU is fastest with batches that fit its cache. An accelerator takes this many times the rows.
ACCELERATOR_ROW_FACTOR = 32
# Bounds sinh, so that a knot stays finite.
MAX_KNOT = 15


class BatchShape(NamedTuple):
    """It does not depend on the table, so compiled programs are shared between tables."""

    row_count: int  # on a CPU
    length: int
    query_count: int


class BatchLayout(NamedTuple):
    """Which series and queries a batch holds. A series with many queries takes several rows."""

    length: int
    series: Int[np.ndarray, " rows"]
    query: Int[np.ndarray, "rows queries"]
    is_used: Bool[np.ndarray, "rows queries"]  # the other slots repeat a query, as padding


class PackedBatch(NamedTuple):
    """A value in the data's units is `offset + unit * (its value in inputs)`."""

    inputs: Any  # the network's argument
    layout: BatchLayout
    offset: Float[np.ndarray, " rows"]
    unit: Float[np.ndarray, " rows"]


def iterate_layouts(
    shapes: Sequence[BatchShape],
    counts: Int[np.ndarray, " series"],
    query_series: Int[np.ndarray, " queries"],
    max_padding: int = COMPILATION_SLOT_COUNT,
) -> Iterator[BatchLayout]:
    """Groups series of `counts` observations into batches. `shapes` have increasing lengths.

    A shape's series join a longer shape if that adds fewer than `max_padding` history slots.
    """
    order = np.argsort(query_series, kind="stable")
    offsets = compute_offsets(np.bincount(query_series))
    shape_index = np.searchsorted([shape.length for shape in shapes[:-1]], counts)
    for index, shape in enumerate(shapes[:-1]):
        is_shape = shape_index == index
        longer = shape_index[shape_index > index]
        target = longer.min() if len(longer) else index
        if is_shape.sum() * (shapes[target].length - shape.length) < max_padding:
            shape_index[is_shape] = target
    row_factor = 1 if jax.default_backend() == "cpu" else ACCELERATOR_ROW_FACTOR
    for index, (cpu_row_count, length, query_count) in enumerate(shapes):
        row_count = row_factor * cpu_row_count
        part_counts = -(-np.diff(offsets) // query_count) * (shape_index == index)
        part, series = expand_ranges(np.zeros_like(part_counts), part_counts)
        for start in range(0, len(series), row_count):
            rows = np.arange(start, start + row_count)
            is_real = rows < len(series)
            rows = rows.clip(max=len(series) - 1)
            owner = series[rows]
            slots = (offsets[owner] + part[rows] * query_count)[:, None] + np.arange(query_count)
            stop = offsets[owner + 1, None]
            query = order[np.minimum(slots, stop - 1)]
            yield BatchLayout(length, owner, query, is_real[:, None] & (slots < stop))


def compute_calendar_frequency(
    task: Task, time_unit: Float[np.ndarray, " rows"]
) -> Float[np.ndarray, "rows 3"]:
    """Returns the days, weeks and years in each `time_unit`, or 0 without a calendar."""
    days = time_unit * (task.seconds_per_unit or 0) / SECONDS["d"]
    return days[:, None] / np.array([CALENDAR_PERIOD_DAYS])


def pack_series(series: Series, layout: BatchLayout) -> PackedBatch:
    """Shifts and scales values in float64, so that float32 resolves any data's changes."""
    table = series.table
    offset = np.where(series.mask[:, 0], series.value[:, 0], table.quantiles[:, 2])
    shifted = (series.value - offset[:, None]) * series.mask
    unit = np.maximum(abs(shifted).max(axis=1), table.deviation)
    unit = np.where(unit > 0, unit, np.where(offset != 0, abs(offset), 1))
    scaled = series._replace(
        value=shifted / unit[:, None],
        zero=(series.zero - offset) / unit,
        table=table._replace(
            quantiles=(table.quantiles - offset[:, None]) / unit[:, None],
            deviation=table.deviation / unit,
            step=table.step / unit,
        ),
    )
    return PackedBatch(jax.tree.map(convert_to_float32, scaled), layout, offset, unit)


def convert_to_float32(array: np.ndarray) -> np.ndarray:
    """Limits the values, so that their squares are finite. A mask stays boolean."""
    return array if array.dtype == bool else array.clip(-1e12, 1e12).astype(np.float32)


def run_batches(
    run_network: Callable[[PackedBatch], Sequence[Any]],
    batches: Iterable[PackedBatch],
    query_count: int,
    hidden_width: int,
) -> PriorEstimates:
    """Collects all queries' estimates. `run_network` returns the fields of `PriorOutput`."""
    knots = np.empty((query_count, len(KNOT_LEVELS)))
    hidden = np.empty((query_count, hidden_width), np.float16)
    # The next batch is packed and dispatched before this one's result is read.
    dispatched = ((batch, run_network(batch)) for batch in batches)
    progress = create_progress_bar(total=query_count, unit="forecast", leave=False, delay=5)
    for batch, arrays in iterate_with_lookahead(dispatched, 1):
        output = PriorOutput(*jax.device_get(arrays))
        row, slot = np.nonzero(batch.layout.is_used)
        query = batch.layout.query[row, slot]
        center = batch.offset + batch.unit * output.center
        scale = batch.unit * output.scale
        spread = np.sinh(output.knots[row, slot].clip(-MAX_KNOT, MAX_KNOT))
        knots[query] = center[row, None] + scale[row, None] * spread
        hidden[query] = output.hidden[row, slot]
        progress.update(len(query))
    progress.close()
    return PriorEstimates(knots, hidden)
