"""Fitting the strength of the dependence between a series' times to the validation split.

One number, the persistence shift, moves the copula's variance towards its long or its short
kernels. It changes no marginal distribution.
"""

import functools

import numpy as np
from jaxtyping import Float

from mmists_jax.data.aggregation import STATISTICS, SeriesIndex
from mmists_jax.data.forecast_chunks import select_forecasts
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS, compute_pinball_loss
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.inference.aggregates import draw_stratified_paths, select_quantiles
from mmists_jax.inference.joint import JointForecasts, SeriesBlock
from mmists_jax.inference.postprocessing.shrinkage import WindowCounter
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.long_context.copula_estimation import estimate_copula
from mmists_jax.models.priors.long_context.copula_sampling import Copula

CANDIDATE_SHIFTS = (0.0, -1.0, 1.0, -2.0, 2.0, -4.0)
CALIBRATED_STATISTICS = (STATISTICS["sum"], STATISTICS["max"])
# These keep a fit at well under a second.
MAX_QUERY_COUNT = 10_000
MAX_SERIES_COUNT = 800
PATH_COUNT = 105
# The fitted shift has half of its effect with this many windows.
HALF_EFFECT_WINDOW_COUNT = 10


class DependenceCalibrator:
    """Fits the shift to a random part of validation `samples`, whose copula it computes once."""

    def __init__(self, prior: FittedPrior, samples: WindowSet, task: Task) -> None:
        self._prior = prior
        self._task = task
        is_selected = _choose_samples(samples)
        self._samples = samples[is_selected]
        self._rows = np.flatnonzero(is_selected.repeat(samples.count_rows("queries")))

    @functools.cached_property
    def _copula(self) -> Copula:
        return estimate_copula(self._prior, self._samples, self._task)[1]

    def fit_shift(self, forecasts: Forecasts) -> float:
        """Returns the shift for the final `forecasts` of all the samples; 0 without evidence."""
        if not len(self._samples):
            return 0.0
        joint = JointForecasts(select_forecasts(forecasts, self._rows), self._copula)
        counter = WindowCounter(self._samples, self._task)
        window_count = counter.count_windows(np.arange(len(self._samples)))
        return find_best_shift(joint) * window_count / (window_count + HALF_EFFECT_WINDOW_COUNT)


def find_best_shift(joint: JointForecasts) -> float:
    """Returns the candidate with the least pinball loss of the sums and maxima of the targets."""
    variable = joint.marginals.queries.variable[joint.series.first_queries]
    counts = np.bincount(variable)
    losses = np.array(
        [
            np.bincount(variable, loss)
            for shift in CANDIDATE_SHIFTS
            for loss in joint.shift_persistence(shift).map_blocks(_compute_losses, PATH_COUNT)
        ]
    ).reshape(len(CANDIDATE_SHIFTS), len(CALIBRATED_STATISTICS), -1)
    # Logarithms weigh every variable's relative loss equally, whatever its units.
    logs = np.log(losses + 1e-3 * losses.max(axis=0, keepdims=True) + 1e-300)
    return CANDIDATE_SHIFTS[(logs.sum(axis=1) @ counts).argmin()]


def _compute_losses(block: SeriesBlock) -> list[Float[np.ndarray, " series"]]:
    paths = draw_stratified_paths(block, PATH_COUNT)
    value = block.marginals.queries.value.reshape(block.query.shape)
    losses = []
    for statistic in CALIBRATED_STATISTICS:
        quantiles = select_quantiles(np.sort(statistic.reduce_times(paths)), DEFAULT_LEVELS)
        error = statistic.reduce_times(value)[:, None] - quantiles
        losses.append(compute_pinball_loss(error, DEFAULT_LEVELS))
    return losses


def _choose_samples(samples: WindowSet) -> np.ndarray:
    """A mask of random samples within the limits, in each of which some series has two targets."""
    queries = samples.gather_queries()
    query_counts = samples.count_rows("queries")
    series_sample = queries.sample[SeriesIndex(queries).first_queries]
    series_counts = np.bincount(series_sample, minlength=len(samples))
    cost = np.maximum(query_counts / MAX_QUERY_COUNT, series_counts / MAX_SERIES_COUNT)
    usable = np.flatnonzero((query_counts > series_counts) & (cost <= 1))
    order = np.random.default_rng(0).permutation(usable)
    return np.isin(np.arange(len(samples)), order[np.cumsum(cost[order]) <= 1])
