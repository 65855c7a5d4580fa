"""Fitting the strength of the dependence between a series' times to the validation split.

One number, the persistence shift, moves the copula's variance towards its long or its short
kernels. It changes no marginal distribution.
"""

import functools

import numpy as np
from jaxtyping import Bool, Float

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
NOMINAL_COVERAGE = DEFAULT_LEVELS[-1] - DEFAULT_LEVELS[0]
# The pinball loss hardly changes with the width of an interval. So each point of coverage error
# beyond the tolerance counts as a rise of this many percent in it.
COVERAGE_WEIGHT = 2
COVERAGE_TOLERANCE = 0.02
# These keep a fit at about a second.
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
    """Returns the candidate whose sums and maxima have the best pinball loss and coverage."""
    scores = [
        joint.shift_persistence(x).map_blocks(_score_block, PATH_COUNT) for x in CANDIDATE_SHIFTS
    ]
    loss, is_covered = np.stack(scores, axis=1)  # by candidate, series and statistic
    variable = joint.marginals.queries.variable[joint.series.first_queries]
    totals = np.stack(
        [loss[:, variable == index].sum(axis=1) for index in range(variable.max() + 1)], 2
    )
    # Logarithms weigh every variable's relative loss equally, whatever its units.
    logs = np.log(totals + 1e-3 * totals.max(axis=0, keepdims=True) + 1e-300)
    coverage_error = abs(is_covered.mean(axis=1) - NOMINAL_COVERAGE) - COVERAGE_TOLERANCE
    cost = logs[:, :, variable].mean(axis=2) + COVERAGE_WEIGHT * coverage_error.clip(min=0)
    return CANDIDATE_SHIFTS[cost.sum(axis=1).argmin()]


def _score_block(block: SeriesBlock) -> Float[np.ndarray, "2 series statistics"]:
    """The pinball loss of each statistic, and whether its 80 % interval covers the truth."""
    paths = draw_stratified_paths(block, PATH_COUNT)
    value = block.marginals.queries.value.reshape(block.query.shape)
    scores = []
    for statistic in CALIBRATED_STATISTICS:
        quantiles = select_quantiles(np.sort(statistic.reduce_times(paths)), DEFAULT_LEVELS)
        error = statistic.reduce_times(value)[:, None] - quantiles
        is_covered = (error[:, 0] >= 0) & (error[:, -1] <= 0)
        scores.append([compute_pinball_loss(error, DEFAULT_LEVELS), is_covered])
    return np.stack(scores, axis=2)


def _choose_samples(samples: WindowSet) -> Bool[np.ndarray, " samples"]:
    """A mask of random samples within the limits, in each of which some series has two targets."""
    queries = samples.gather_queries()
    query_counts = samples.count_rows("queries")
    series_sample = queries.sample[SeriesIndex(queries).first_queries]
    series_counts = np.bincount(series_sample, minlength=len(samples))
    cost = np.maximum(query_counts / MAX_QUERY_COUNT, series_counts / MAX_SERIES_COUNT)
    usable = np.flatnonzero((query_counts > series_counts) & (cost <= 1))
    order = np.random.default_rng(0).permutation(usable)
    return np.isin(np.arange(len(samples)), order[np.cumsum(cost[order]) <= 1])
