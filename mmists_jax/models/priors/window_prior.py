"""The prior of format-2 runs, which reads up to 192 observations of each history window."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Int

from mmists_jax.models.priors import packing
from mmists_jax.models.priors.base import PriorEstimates, SeriesSet
from mmists_jax.models.priors.packing import BatchShape, PackedBatch
from mmists_jax.models.priors.series import MAX_HISTORY_LENGTH, PriorOutput, Series
from mmists_jax.models.priors.statistics import unpack_statistics
from mmists_jax.models.priors.weights import Parameters
from mmists_jax.runtime.programs import StoredProgram

SHAPES = (
    BatchShape(32, 16, 4),
    BatchShape(16, 48, 12),
    BatchShape(8, 96, 24),
    BatchShape(8, MAX_HISTORY_LENGTH, 24),
)


class WindowPrior:
    """A `Prior` that reads one series at a time, and no known-future variable."""

    reads_known_future = False

    def __init__(self, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
        self.hidden_width = int(metadata["width"])
        parameters = jax.device_put({k: v.astype(np.float32) for k, v in arrays.items()})
        forward = _get_forward(self.hidden_width, int(metadata["layer_count"]))
        self._run_network = lambda batch: forward(parameters, batch.inputs)

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        """Returns the estimates of `series.queries`, in their order."""
        return packing.run_batches(
            self._run_network, _pack_windows(series), len(series.query_series), self.hidden_width
        )


def _pack_windows(series: SeriesSet) -> Iterator[PackedBatch]:
    """Yields batches whose times are in history lengths."""
    task = series.task
    history = series.history
    counts = history.counts.ravel()[series.cell]
    time = np.append(history.time / task.history, 0)
    value = np.append(history.value, 0)
    for layout in packing.iterate_layouts(SHAPES, counts, series.query_series):
        owner = layout.series
        rank = _select_ranks(counts[owner], layout.length)
        mask = rank < counts[owner, None]
        row = np.where(mask, history.offsets[series.cell[owner] + 1, None] - 1 - rank, -1)
        unscaled = Series(
            time=time[row],
            value=value[row],
            mask=mask,
            query_time=series.queries.time[layout.query] / task.history,
            frequency=packing.compute_calendar_frequency(task, np.full(len(owner), task.history)),
            zero=series.zero[owner],
            table=unpack_statistics(series.statistics[owner]),
        )
        yield packing.pack_series(unscaled, layout)


def _select_ranks(counts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
    """Ranks count from the newest observation. The older half of the slots subsamples evenly."""
    rank = np.arange(length)[None]
    half = length // 2
    stride = np.maximum(1, (counts[:, None] - half) / half)
    return np.where(rank < half, rank, half + ((rank - half) * stride).astype(int))


@functools.cache
def _get_forward(width: int, layer_count: int) -> StoredProgram:
    def build_forward() -> Callable[[Parameters, Series], PriorOutput]:
        # Imported here, as a stored program needs no Flax.
        from mmists_jax.models.priors.window_network import build_pure_prior

        prior = build_pure_prior(width, layer_count)
        return lambda parameters, series: jax.vmap(prior.build_model(parameters))(series)

    return StoredProgram(("prior", width, layer_count), build_forward, is_reused=True)
