"""Correcting the prior within gaps, by its errors on rows of the same table that were hidden."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import HIGH_KNOT, KNOT_LEVELS, LOW_KNOT, MEDIAN_KNOT
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Observations
from mmists_jax.inference.interpolation import CrossRegression, Gaps, fit_median_regression

# Of the line's difference from the prior's median, the spline's bend, and the cross regression.
DEFAULT_WEIGHTS = np.array([0.4, 0.0, 0.5])
WEIGHT_PENALTY = 3
# A term beyond this many ranges of the prior's knots comes from a gross error, such as -999.
MAX_TERM_RANGE_COUNT = 5
# All the other variables' trials count as this many of a variable's own.
POOLED_TRIAL_COUNT = 60
# A spread factor of 1 counts as this many trials.
UNSCALED_TRIAL_COUNT = 10
COVERAGE = KNOT_LEVELS[HIGH_KNOT] - KNOT_LEVELS[LOW_KNOT]
SPREAD_FACTOR_RANGE = (0.25, 4)


class Trials(NamedTuple):
    """Hidden rows, with the prior's knots and the result of `compute_terms` for each."""

    variable: Int[np.ndarray, " trials"]
    value: Float[np.ndarray, " trials"]
    knots: Float[np.ndarray, "trials knots"]
    terms: Float[np.ndarray, "trials 3"]


@dataclasses.dataclass(frozen=True)
class GapCorrection:
    """A `Postprocessor` that shifts each distribution towards simple estimates, and scales it.

    It leaves a query before its series' first row, or after its last, as it is.
    """

    regression: CrossRegression
    weights: Float[np.ndarray, "variables 3"]
    spread_factor: Float[np.ndarray, " variables"]

    @staticmethod
    def fit(regression: CrossRegression, parts: Sequence[Trials]) -> "GapCorrection":
        """Minimises the trials' absolute errors, and then calibrates their 80 % intervals."""
        variable_count = len(regression.coefficients)
        weights = np.tile(DEFAULT_WEIGHTS, (variable_count, 1))
        spread_factor = np.ones(variable_count)
        if not parts:
            return GapCorrection(regression, weights, spread_factor)
        variable, value, knots, terms = map(np.concatenate, zip(*parts, strict=True))
        error = value - knots[:, MEDIAN_KNOT]
        target = error - terms @ DEFAULT_WEIGHTS
        scale = np.bincount(variable, abs(target))[variable] / np.bincount(variable)[variable]
        scale[scale == 0] = np.inf
        problem = terms / scale[:, None], target / scale

        def weigh_trials(index: int) -> Float[np.ndarray, " trials"]:
            return np.where(variable == index, 1.0, min(1, POOLED_TRIAL_COUNT / len(variable)))

        for index in range(variable_count):
            weights[index] += fit_median_regression(*problem, weigh_trials(index), WEIGHT_PENALTY)
        residual = error - _compute_shifts(terms, weights[variable], knots)
        bound = np.where(residual > 0, knots[:, HIGH_KNOT], knots[:, LOW_KNOT])
        half_width = abs(bound - knots[:, MEDIAN_KNOT])
        ratio = np.divide(abs(residual), half_width, out=1e9 * (error != 0), where=half_width > 0)
        for index in range(variable_count):
            weight = weigh_trials(index)
            factor = np.quantile(ratio, COVERAGE, method="inverted_cdf", weights=weight)
            trust = weight.sum() / (weight.sum() + UNSCALED_TRIAL_COUNT)
            spread_factor[index] = np.clip(factor, *SPREAD_FACTOR_RANGE) ** trust
        return GapCorrection(regression, weights, spread_factor)

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        rows = samples.table.observations
        queries = samples.target_rows.select_rows(samples.locate_queries())
        terms = compute_terms(self.regression, rows, queries, forecasts.knots)
        median = forecasts.knots[:, MEDIAN_KNOT]
        center = median + _compute_shifts(terms, self.weights[queries.variable], forecasts.knots)
        is_inside = Gaps.locate(rows, queries.record, queries.time).is_inside
        factor = np.where(is_inside, self.spread_factor[queries.variable], 1)
        return dataclasses.replace(
            forecasts,
            point=center + factor * (forecasts.point - median),
            knots=center[:, None] + factor[:, None] * (forecasts.knots - median[:, None]),
        )


def compute_terms(
    regression: CrossRegression,
    rows: Observations,
    queries: Observations,
    knots: Float[np.ndarray, "queries knots"],
) -> Float[np.ndarray, "queries 3"]:
    """Returns what the weights multiply, for queries with the prior's `knots`; 0 outside a gap."""
    gaps = Gaps.locate(rows, queries.record, queries.time)
    terms = [
        gaps.interpolate(rows, queries.time) - knots[:, MEDIAN_KNOT],
        gaps.compute_bends(rows, queries.time),
        regression.predict(rows, queries, gaps),
    ]
    stacked = np.column_stack(terms)
    is_plausible = abs(stacked).max(axis=1) <= MAX_TERM_RANGE_COUNT * np.ptp(knots, axis=1)
    return np.where((gaps.is_inside & is_plausible)[:, None], stacked, 0)


def _compute_shifts(
    terms: Float[np.ndarray, "queries 3"],
    weights: Float[np.ndarray, "queries 3"],
    knots: Float[np.ndarray, "queries knots"],
) -> Float[np.ndarray, " queries"]:
    """A shift is limited to the knots' range, as the simple estimates resist no outlier."""
    limit = np.ptp(knots, axis=1)
    return np.asarray((terms * weights).sum(axis=1).clip(-limit, limit))
