"""The bounds of a distribution: those that training found, or 0 where the data show it."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mmists_jax.data.bounds import Bounds
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet


@dataclasses.dataclass(frozen=True)
class Clipping:
    """A `Postprocessor` that applies the train split's bounds."""

    bounds: Bounds

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        return forecasts.clip_to_bounds(self.compute_bounds(samples))

    def compute_bounds(self, samples: WindowSet) -> Float[np.ndarray, "queries 2"]:
        """A lack of negative training values is no bound unless the prior's statistics agree."""
        bounds = self.bounds.compute_query_bounds(samples)
        if samples.prior is not None:
            may_cross = samples.gather_prior_forecasts().may_cross_zero
            bounds[may_cross & (bounds[:, 0] == 0), 0] = -np.inf
        return bounds


@dataclasses.dataclass(frozen=True)
class ZeroClipping:
    """A `Postprocessor` for zero-shot forecasts, which know of no bound but 0."""

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        is_bounded = samples.gather_prior_forecasts().is_bounded_at_zero
        bounds = np.where(is_bounded[:, None], [[0, np.inf]], [[-np.inf, np.inf]])
        return forecasts.clip_to_bounds(bounds)
