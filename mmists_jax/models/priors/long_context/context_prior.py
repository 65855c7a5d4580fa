"""The long-context prior, which reads a series' whole past and its id's known-future variables."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from mmists_jax.models.priors import packing
from mmists_jax.models.priors.base import PriorEstimates, SeriesSet
from mmists_jax.models.priors.long_context.context import (
    ARCHITECTURE,
    MAX_CONTEXT_LENGTH,
    UNBOUNDED_GAP,
    Context,
    ContextOutput,
    select_ranks,
)
from mmists_jax.models.priors.long_context.context_rows import ContextRows, select_context_rows
from mmists_jax.models.priors.long_context.covariates import compute_covariates
from mmists_jax.models.priors.packing import BatchLayout, BatchShape, PackedBatch
from mmists_jax.models.priors.series import PriorOutput, Series
from mmists_jax.models.priors.statistics import UNKNOWN_GAP, unpack_statistics
from mmists_jax.models.priors.weights import Parameters
from mmists_jax.runtime.programs import StoredProgram

# One row of the longest shape holds a day of hourly queries, with both of its ends.
SHAPES = (BatchShape(32, 32, 6), BatchShape(8, 128, 16), BatchShape(4, MAX_CONTEXT_LENGTH, 25))


class LongContextPrior:
    """A `Prior` that reads the history window, or with `task.reads_whole_past` all earlier rows."""

    reads_known_future = True

    def __init__(self, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
        self.hidden_width = int(metadata["width"])
        self._parameters = jax.device_put({k: v.astype(np.float32) for k, v in arrays.items()})
        self._forward = _get_forward(self.hidden_width, int(metadata["layer_count"]))

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        """Returns the estimates of `series.queries`, in their order."""
        return self.forecast_batches(series, iterate_batches(series, select_context_rows(series)))

    def forecast_batches(self, series: SeriesSet, batches: Iterable[PackedBatch]) -> PriorEstimates:
        """Returns the estimates of `series.queries`, from the contexts that `batches` hold."""
        return packing.run_batches(
            self._compute_marginals, batches, len(series.query_series), self.hidden_width
        )

    def run_network(self, contexts: Context) -> ContextOutput:
        """Returns all of the network's outputs, the copula's included, for a packed batch."""
        return ContextOutput(*self._forward(self._parameters, contexts))

    def _compute_marginals(self, batch: PackedBatch) -> Sequence[Any]:
        return self.run_network(batch.inputs)[: len(PriorOutput._fields)]


def iterate_batches(
    series: SeriesSet, rows: ContextRows, max_padding: int = packing.COMPILATION_SLOT_COUNT
) -> Iterator[PackedBatch]:
    """Yields the contexts of `rows`. `max_padding` is that of `packing.iterate_layouts`."""
    counts = rows.stop - rows.start
    for layout in packing.iterate_layouts(SHAPES, counts, series.query_series, max_padding):
        yield _pack_contexts(series, rows, layout)


def _pack_contexts(series: SeriesSet, rows: ContextRows, layout: BatchLayout) -> PackedBatch:
    """Returns a batch of `Context`, whose unit of time is its span plus the table's mean gap."""
    task = series.task
    owner = layout.series
    count = rows.stop[owner] - rows.start[owner]
    rank = select_ranks(count, layout.length)
    mask = rank < count[:, None]
    row = (rows.stop[owner, None] - 1 - rank)[mask]
    time, value = np.zeros((2, *mask.shape))
    time[mask] = rows.time[row] - rows.origin[owner].repeat(mask.sum(axis=1))
    value[mask] = rows.value[row]
    query_time = series.queries.time[layout.query]

    table = unpack_statistics(series.statistics[owner])
    span = -time.min(axis=1)
    unit = span + task.history * np.where(table.gap > 0, table.gap, UNKNOWN_GAP)
    unscaled = Series(
        time=time / unit[:, None],
        value=value,
        mask=mask,
        query_time=query_time / unit[:, None],
        frequency=packing.compute_calendar_frequency(task, unit),
        zero=series.zero[owner],
        table=table._replace(gap=table.gap * task.history / unit),
    )
    batch = packing.pack_series(unscaled, layout)
    preceding_gap = ((rows.complete_duration[owner] - span) / unit).clip(0, UNBOUNDED_GAP)

    windows = series.samples.windows[series.cell[owner] // len(task.variables)]
    interval = (time[:, 0] + span) / (count - 1).clip(min=1)
    covariates = compute_covariates(
        series.samples.table,
        record=windows["record"],
        time=windows["origin"][:, None] + np.hstack([time, query_time]),
        is_observed=np.pad(mask, [(0, 0), (0, query_time.shape[1])]),
        interval=np.where(interval > 0, interval, task.horizon),
        horizon=task.horizon,
    )
    others = preceding_gap, *np.split(covariates, [layout.length], axis=1)
    return batch._replace(inputs=Context(batch.inputs, *map(packing.convert_to_float32, others)))


@functools.cache
def _get_forward(width: int, layer_count: int) -> StoredProgram:
    def build_forward() -> Callable[[Parameters, Context], ContextOutput]:
        # Imported here, as a stored program needs no Flax.
        from mmists_jax.models.priors.long_context.context_network import build_pure_network

        network = build_pure_network(width, layer_count)
        return lambda parameters, contexts: jax.vmap(network.build_model(parameters))(contexts)

    return StoredProgram((ARCHITECTURE, width, layer_count), build_forward, is_reused=True)
