"""Blending the trained model with the prior and the naive forecasts, where validation favours it.

A variable's weights shrink towards the table's, and those towards the defaults, as the validation
windows become few.
"""

import dataclasses
import itertools

import numpy as np
from jaxtyping import Float

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import (
    DEFAULT_LEVELS,
    HIGH_KNOT,
    LOW_KNOT,
    MEDIAN_KNOT,
    compute_mean,
    compute_pinball_loss,
)
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.inference.postprocessing.shrinkage import WindowCounter
from mmists_jax.models.priors.base import Prior

# The mean mixes the model, the prior, the last value and the history's mean. The knots mix the
# first two.
MEAN_CANDIDATES = np.array([w for w in itertools.product(range(11), repeat=4) if sum(w) == 10]) / 10
PRIOR_SHARES = np.linspace(0, 1, 6)[:, None]
DEFAULT_PRIOR_SHARE = 0.2
# Fitted weights count half with this many windows: the table's, and a variable's.
HALF_EFFECT_WINDOW_COUNTS = (20, 150)
# In the fit of the mean, an error counts as at most this many mean absolute errors.
MAX_ERROR_FACTOR = 15


@dataclasses.dataclass(frozen=True)
class Blend:
    """A `Postprocessor`. Each variable has four weights for the mean, and one for the knots."""

    weights: Float[np.ndarray, "variables 5"]

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        weights = self.weights[forecasts.queries.variable]
        prior = samples.gather_prior_forecasts().knots
        differences = _stack_means(forecasts, prior, samples) - forecasts.point[:, None]
        point = forecasts.point + (weights[:, :4] * differences).sum(axis=1)
        knots = forecasts.knots + weights[:, 4:] * (prior - forecasts.knots)
        return dataclasses.replace(forecasts, point=point, knots=knots)


def fit_blend(
    forecasts: Forecasts, samples: WindowSet, counter: WindowCounter, prior: Prior
) -> Blend:
    """Returns the blend with the least error on validation `samples`, which `prior` forecast."""
    queries = forecasts.queries
    prior_knots = samples.gather_prior_forecasts().knots
    errors = _stack_means(forecasts, prior_knots, samples) - queries.value[:, None]
    columns = [LOW_KNOT, MEDIAN_KNOT, HIGH_KNOT]
    residuals = [queries.value[:, None] - x[:, columns] for x in (forecasts.knots, prior_knots)]
    variable_count = len(samples.table.variables)
    squared = np.zeros((variable_count, len(MEAN_CANDIDATES)))
    pinball = np.zeros((variable_count, len(PRIOR_SHARES)))
    counts = np.zeros(variable_count)
    for index in np.unique(queries.variable):
        rows = queries.variable == index
        counts[index] = counter.count_windows(queries.sample[rows])
        limit = MAX_ERROR_FACTOR * abs(errors[rows]).mean(axis=0).max()
        # Rows are scaled, not clipped, which keeps the order of their candidates' errors.
        size = np.maximum(abs(errors[rows]).min(axis=1, keepdims=True), limit) + 1e-300
        gram = (scaled := errors[rows] / size).T @ scaled
        squared[index] = np.einsum("ci,ij,cj->c", MEAN_CANDIDATES, gram, MEAN_CANDIDATES)
        for column, (share,) in enumerate(PRIOR_SHARES):
            error = (1 - share) * residuals[0][rows] + share * residuals[1][rows]
            pinball[index, column] = compute_pinball_loss(error, DEFAULT_LEVELS).sum()
    # A prior that cannot read known-future variables would only weaken their effect.
    is_informed = prior.reads_known_future or not samples.table.known_future
    share = DEFAULT_PRIOR_SHARE * is_informed
    default = np.array([1 - share, share, 0, 0])
    mean_weights = _choose_weights(squared, MEAN_CANDIDATES, default, counts)
    knot_weights = _choose_weights(pinball, PRIOR_SHARES, np.array([share]), counts)
    return Blend(np.hstack([mean_weights, knot_weights]))


def _stack_means(
    forecasts: Forecasts, prior_knots: Float[np.ndarray, "queries knots"], samples: WindowSet
) -> Float[np.ndarray, "queries 4"]:
    naive = compute_naive_forecasts(samples)
    naive = np.where(np.isnan(naive), forecasts.point[:, None], naive)
    return np.column_stack([forecasts.point, compute_mean(prior_knots), naive])


def _choose_weights(
    losses: Float[np.ndarray, "variables candidates"],
    candidates: Float[np.ndarray, "candidates weights"],
    default: Float[np.ndarray, " weights"],
    counts: Float[np.ndarray, " variables"],
) -> Float[np.ndarray, "variables weights"]:
    table_half, variable_half = HALF_EFFECT_WINDOW_COUNTS
    # Logarithms weigh every variable's relative error equally.
    logs = np.log(losses + 1e-3 * losses.max(axis=1, keepdims=True) + 1e-300)
    pooled = candidates[((counts / (counts + table_half)) @ logs).argmin()]
    window_count = counts.max()
    pooled = default + (pooled - default) * window_count / (window_count + table_half)
    effect = (counts / (counts + variable_half))[:, None]
    return np.asarray(pooled + effect * (candidates[losses.argmin(axis=1)] - pooled))
