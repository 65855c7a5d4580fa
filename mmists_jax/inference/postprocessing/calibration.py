"""Widening or narrowing a distribution, to its coverage on the validation split.

A scale factor is the product of terms for the table, the lead time, the variable and the side.
Each term shrinks towards 1 as the independent windows that it is estimated from become few.
"""

import dataclasses

import numpy as np
from jaxtyping import Bool, Float

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import KNOT_LEVELS, KNOT_LOGITS, MEDIAN_KNOT, compute_logits
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.inference.postprocessing.shrinkage import WindowCounter

CALIBRATED_LEVELS = (0.025, 0.1, 0.9, 0.975)
# Lead times, as fractions of the horizon. Factors are interpolated between them.
LEAD_FRACTIONS = np.array([0.1, 0.45, 0.85])
# A term has half of its effect with this many windows: the table's, a lead time's, a variable's
# and a side's.
HALF_EFFECT_WINDOW_COUNTS = (20, 100, 60, 300)
# Narrowing takes this many times the windows, as one calm period says little about the next.
NARROWING_WINDOW_FACTOR = 5
MAX_TERM = 2.5


@dataclasses.dataclass(frozen=True)
class Calibration:
    """A `Postprocessor`. `terms` are the logarithms of the scale factors at CALIBRATED_LEVELS."""

    terms: Float[np.ndarray, "variables leads 4"]
    horizon: float

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        queries = forecasts.queries
        lead_weights = _compute_interpolation_weights(queries.time / self.horizon, LEAD_FRACTIONS)
        by_level = np.einsum("ql,qlc->qc", lead_weights, self.terms[queries.variable])
        # The knots between the median and a side's innermost calibrated level take its factor.
        nodes = compute_logits(CALIBRATED_LEVELS)
        logits = np.copysign(np.maximum(abs(KNOT_LOGITS), nodes[2]), np.subtract(KNOT_LEVELS, 0.5))
        factors = np.exp(by_level @ _compute_interpolation_weights(logits, nodes).T)
        median = forecasts.knots[:, [MEDIAN_KNOT]]
        knots = median + (forecasts.knots - median) * factors
        return dataclasses.replace(forecasts, knots=np.sort(knots, axis=1))


def fit_calibration(forecasts: Forecasts, task: Task, counter: WindowCounter) -> Calibration:
    """Returns the calibration that gives validation `forecasts` their nominal coverage."""
    queries = forecasts.queries
    median = forecasts.compute_quantiles([0.5])
    widths = forecasts.compute_quantiles(CALIBRATED_LEVELS) - median
    ratios = (queries.value[:, None] - median) / np.where(widths != 0, widths, np.nan)
    lead = abs(queries.time[:, None] / task.horizon - LEAD_FRACTIONS).argmin(axis=1)
    terms = np.zeros((len(task.variables), len(LEAD_FRACTIONS), len(CALIBRATED_LEVELS)))

    def estimate_term(
        columns: list[int], rows: Bool[np.ndarray, " queries"], half_count: float
    ) -> float:
        """The term that leaves the expected fraction of `rows` beyond each of `columns`."""
        current = terms[queries.variable[rows], lead[rows]][:, columns]
        residuals = ratios[rows][:, columns] / np.exp(current)
        if np.isnan(residuals).all():
            return 0.0
        tail = 0.5 - abs(CALIBRATED_LEVELS[columns[0]] - 0.5)
        factor = np.clip(np.nanquantile(residuals, 1 - tail), 1 / MAX_TERM, MAX_TERM)
        # A farther tail takes more windows to estimate.
        count = counter.count_windows(queries.sample[rows]) * tail / 0.1
        half_count *= NARROWING_WINDOW_FACTOR if factor < 1 else 1
        return float(np.log(factor) * count / (count + half_count))

    table_count, lead_count, variable_count, side_count = HALF_EFFECT_WINDOW_COUNTS
    every_row = np.ones(len(lead), bool)
    inner = [1, 2]
    outer = [0, 3]
    for pair in (inner, outer):
        terms[..., pair] = terms[..., inner]  # the tails start from the inner factors
        terms[..., pair] += estimate_term(pair, every_row, table_count)
        for index in np.unique(lead):
            terms[:, index, pair] += estimate_term(pair, lead == index, lead_count)
        for index in np.unique(queries.variable):
            terms[index][:, pair] += estimate_term(pair, queries.variable == index, variable_count)
        for column in pair:
            terms[..., column] += estimate_term([column], every_row, side_count)
    return Calibration(terms, task.horizon)


def _compute_interpolation_weights(
    x: Float[np.ndarray, " points"], nodes: Float[np.ndarray, " nodes"]
) -> Float[np.ndarray, "points nodes"]:
    return np.stack([np.interp(x, nodes, unit) for unit in np.eye(len(nodes))], axis=1)
