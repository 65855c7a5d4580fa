"""The first prior, which reads up to 192 observations of each series' history window."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import numpy as np

from mmists_jax.data.durations import SECONDS
from mmists_jax.data.levels import KNOT_LEVELS
from mmists_jax.data.task import CALENDAR_PERIOD_DAYS
from mmists_jax.models.priors.base import PriorEstimates, SeriesSet
from mmists_jax.models.priors.packing import pack_series
from mmists_jax.models.priors.series import PriorOutput, Series
from mmists_jax.models.priors.weights import Parameters
from mmists_jax.runtime.devices import iterate_with_lookahead
from mmists_jax.runtime.programs import StoredProgram

# Bounds sinh, so that a knot stays finite.
MAX_KNOT = 15


class WindowPrior:
    """A `Prior` that reads one series at a time, and no known-future variable."""

    reads_known_future = False

    def __init__(self, arrays: dict[str, np.ndarray], metadata: dict[str, str]) -> None:
        self.hidden_width = int(metadata["width"])
        self._parameters = jax.device_put({k: v.astype(np.float32) for k, v in arrays.items()})
        self._forward = _get_forward(self.hidden_width, int(metadata["layer_count"]))

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        task = series.task
        history_days = task.history * (task.seconds_per_unit or 0) / SECONDS["d"]
        batches = pack_series(
            dataclasses.replace(series.history, time=series.history.time / task.history),
            series.cell,
            series.query_series,
            series.queries.time / task.history,
            series.statistics,
            series.zero,
            history_days / np.array(CALENDAR_PERIOD_DAYS),
        )
        knots = np.empty((len(series.query_series), len(KNOT_LEVELS)))
        hidden = np.empty((len(series.query_series), self.hidden_width), np.float16)
        # The next batch is packed and dispatched before this one's result is read.
        dispatched = ((batch, self._forward(self._parameters, batch.series)) for batch in batches)
        for batch, arrays in iterate_with_lookahead(dispatched, 1):
            output = PriorOutput(*jax.device_get(arrays))
            row, slot = np.nonzero(batch.query >= 0)
            center = batch.offset + batch.unit * output.center
            scale = batch.unit * output.scale
            spread = np.sinh(output.knots[row, slot].clip(-MAX_KNOT, MAX_KNOT))
            knots[batch.query[row, slot]] = center[row, None] + scale[row, None] * spread
            hidden[batch.query[row, slot]] = output.hidden[row, slot]
        return PriorEstimates(knots, hidden)


@functools.cache
def _get_forward(width: int, layer_count: int) -> StoredProgram:
    def build_forward() -> Callable[[Parameters, Series], PriorOutput]:
        from mmists_jax.models.priors.window_network import (
            build_pure_prior,  # a stored program needs no Flax
        )

        prior = build_pure_prior(width, layer_count)
        return lambda parameters, series: jax.vmap(prior.build_model(parameters))(series)

    return StoredProgram(("prior", width, layer_count), build_forward, is_reused=True)
