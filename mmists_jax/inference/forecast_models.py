"""The two kinds of `ForecastModel`: the prior alone, and a trained network."""

import dataclasses

import numpy as np

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import MEDIAN_KNOT, compute_mean
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.readers import TokenReader
from mmists_jax.models.mmists.network import Ensemble, Network

# With few rows the tails reflect ignorance and not skew, so the mean stays near the median. It is
# halfway to the knots' mean at this many rows.
HALF_SKEW_ROW_COUNT = 10


@dataclasses.dataclass(frozen=True)
class PriorModel:
    """Returns the prior's forecasts. With `allows_empty`, they are NaN where it saw no value."""

    allows_empty: bool

    def prepare_program(self) -> None:
        """The prior's own program is all that it needs."""

    def forecast(self, samples: WindowSet) -> Forecasts:
        prior = samples.gather_prior_forecasts()
        is_empty = (prior.row_count == 0) & self.allows_empty
        knots = np.where(is_empty[:, None], np.nan, prior.knots)
        bounded = knots.clip(min=np.where(prior.is_bounded_at_zero, 0, -np.inf)[:, None])
        median = bounded[:, MEDIAN_KNOT]
        skew_weight = prior.row_count / (prior.row_count + HALF_SKEW_ROW_COUNT)
        point = median + skew_weight * (compute_mean(bounded) - median)
        return Forecasts(samples.gather_queries(), point, knots)


@dataclasses.dataclass(frozen=True)
class NetworkModel:
    """Runs a trained ensemble. With `tokens`, the MLLM's states join it through the fusion."""

    network: Network
    weights: Ensemble
    tokens: TokenReader | None = None

    def prepare_program(self) -> None:
        if self.tokens is None:  # the fusion's program depends on a store, which may not exist yet
            self.network.prepare_forward(self.weights, None)

    def forecast(self, samples: WindowSet) -> Forecasts:
        if self.tokens is None:
            return self.network.compute_forecasts(self.weights, samples, None)
        with self.tokens.open_tokens(samples) as (indexed, store):
            return self.network.compute_forecasts(self.weights, indexed, store)
