"""Scaling the interval of a model with three quantiles, to its coverage on the validation split."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS
from mmists_jax.data.samples import WindowSet

# A variable with fewer validation targets than this shares the calibration of all variables.
MIN_CALIBRATION_TARGET_COUNT = 30


@dataclasses.dataclass(frozen=True)
class IntervalCalibration:
    """A `Postprocessor` that scales the lower and the upper half of each variable's interval."""

    factors: Float[np.ndarray, "variables 2"]

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        knots = forecasts.knots.copy()
        median = knots[:, 1:2]
        knots[:, ::2] = median + (knots[:, ::2] - median) * self.factors[forecasts.queries.variable]
        return dataclasses.replace(forecasts, knots=knots)


def fit_interval_calibration(forecasts: Forecasts, variable_count: int) -> IntervalCalibration:
    """Returns the factors that leave a tenth of the validation targets past each end."""
    median = forecasts.knots[:, 1:2]
    level = DEFAULT_LEVELS[2]
    half_widths = forecasts.knots[:, ::2] - median
    has_width = (half_widths != 0).all(axis=1)
    ratios = (forecasts.queries.value[:, None] - median)[has_width] / half_widths[has_width]
    variable = forecasts.queries.variable[has_width]
    factors = np.ones((variable_count, 2))
    if len(ratios):
        factors[:] = np.quantile(ratios, level, axis=0, method="higher")
    for index in np.flatnonzero(np.bincount(variable) >= MIN_CALIBRATION_TARGET_COUNT):
        factors[index] = np.quantile(ratios[variable == index], level, axis=0, method="higher")
    return IntervalCalibration(factors.clip(min=0))
