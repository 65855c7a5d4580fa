"""A center and a scale for each variable of each window, from that series' history."""

from typing import NamedTuple

import numpy as np
import pydantic
from jaxtyping import Float, Int

from mmists_jax.data.histories import CellFloats, Histories
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import MAX_FIT_ROW_COUNT, Scaling, Vector
from mmists_jax.runtime.arrays import AnyArray, get_namespace

# A series' scale is this many mean absolute deviations.
SCALE_FACTOR = 3
# Deviations are clipped to this multiple of the expected one, so that one outlier sets no scale.
MAX_DEVIATION_FACTOR = 30
# The history's weight relative to the expected deviation is half its maximum at this many
# steps. The maximum is below 1 because a flat history does not imply a flat future.
HALF_WEIGHT_STEP_COUNT = 3
MAX_HISTORY_WEIGHT = 0.6
MIN_FIT_SERIES_COUNT = 10


class SeriesScales(NamedTuple):
    """In the table's standard units, a value is `center + scale * (the model's value)`."""

    center: CellFloats
    scale: CellFloats

    @staticmethod
    def build_identity(history: Histories) -> "SeriesScales":
        """Returns center 0 and scale 1 for each cell, so that series' units are standard units."""
        xp = get_namespace(history.counts)
        return SeriesScales(xp.zeros(history.counts.shape), xp.ones(history.counts.shape))

    def to_series_units(
        self, standard_value: Float[AnyArray, "*shape"], cell: Int[AnyArray, "*#shape"]
    ) -> Float[AnyArray, "*shape"]:
        """Converts each value from standard units to the units of its `cell`."""
        value = (standard_value - self.center.ravel()[cell]) / self.scale.ravel()[cell]
        return value.clip(-1e12, 1e12)


class SeriesScaling(pydantic.BaseModel, frozen=True):
    """A series' expected deviation given its magnitude, fitted to the train split.

    It is `coefficient * magnitude ** exponent` for the magnitudes that training saw, and
    proportional to the magnitude outside them. All quantities are in the table's standard units.
    """

    coefficient: Vector
    exponent: Vector
    min_magnitude: Vector
    max_magnitude: Vector
    typical_scale: Vector

    @staticmethod
    def fit(train: WindowSet, scaling: Scaling) -> "SeriesScaling":
        """Fits each variable's power law to a subsample of the `train` windows."""
        samples = train.select_subsample(MAX_FIT_ROW_COUNT)
        history = samples.gather_histories()
        queries = samples.gather_queries()
        median, deviations = _compute_medians_and_deviations(history, scaling)
        cell = queries.sample * history.counts.shape[1] + queries.variable
        target = scaling.standardise_values(queries.value, queries.variable)
        error = abs(target - median.ravel()[cell])
        error_sum = np.bincount(cell, error, median.size).reshape(median.shape)
        target_count = np.bincount(cell, minlength=median.size).reshape(median.shape)
        # A non-target variable has no errors, so its deviations in the history are used instead.
        is_target = target_count.any(axis=0)
        mean_error = error_sum / target_count.clip(min=1)
        deviation = np.where(is_target, mean_error, history.compute_means(deviations))
        usable = np.where(is_target, target_count > 0, history.counts > 1)
        usable &= history.counts > 0
        magnitude = _compute_magnitudes(history, scaling)
        variables = zip(magnitude.T, deviation.T, usable.T, strict=True)
        columns = np.array([_fit_power_law(x[rows], y[rows]) for x, y, rows in variables]).T
        return SeriesScaling(**dict(zip(SeriesScaling.model_fields, columns, strict=True)))

    def compute_scales(self, history: Histories, scaling: Scaling) -> SeriesScales:
        """Returns each history's median, and a blend of its observed and expected deviations.

        An empty history gets the table's center, and its standard deviation as the deviation.
        """
        median, deviations = _compute_medians_and_deviations(history, scaling)
        magnitude = _compute_magnitudes(history, scaling)
        xp = get_namespace(magnitude)
        magnitude = xp.where(magnitude > 0, magnitude, self.min_magnitude[None])
        seen = magnitude.clip(self.min_magnitude[None], self.max_magnitude[None])
        expected = self.coefficient[None] * seen ** self.exponent[None] * (magnitude / seen)

        limit = MAX_DEVIATION_FACTOR * expected.ravel()[history.cell]
        observed = history.compute_means(deviations.clip(max=limit))
        step_count = (history.counts - 1).clip(min=0)
        weight = MAX_HISTORY_WEIGHT * step_count / (step_count + HALF_WEIGHT_STEP_COUNT)
        deviation = (weight * observed + (1 - weight) * expected).clip(1e-12, 1e12)
        return SeriesScales(median, SCALE_FACTOR * xp.where(history.counts > 0, deviation, 1.0))


def _compute_medians_and_deviations(
    history: Histories, scaling: Scaling
) -> tuple[CellFloats, Float[AnyArray, " rows"]]:
    value = scaling.standardise_values(history.value, history.variable)
    median = history.compute_medians(value)
    return median, abs(value - median.ravel()[history.cell])


def _compute_magnitudes(history: Histories, scaling: Scaling) -> CellFloats:
    """The geometric mean of the nonzero |values|, which resists outliers, times their fraction."""
    xp = get_namespace(history.value)
    is_nonzero = history.value != 0
    nonzero_count = history.reduce_cells(np.add, is_nonzero * 1.0)
    log_sum = history.reduce_cells(np.add, xp.log(xp.where(is_nonzero, abs(history.value), 1)))
    mean = xp.exp(log_sum / nonzero_count.clip(min=1))
    return mean * nonzero_count / history.counts.clip(min=1) / scaling.scale[None]


def _fit_power_law(
    magnitude: Float[np.ndarray, " series"], deviation: Float[np.ndarray, " series"]
) -> tuple[float, ...]:
    """One variable's fields of `SeriesScaling`. With too few series, the table's scale applies."""
    is_positive = (magnitude > 0) & (deviation > 0)
    if is_positive.sum() < MIN_FIT_SERIES_COUNT:
        return 1 / SCALE_FACTOR, 0.0, 1e-30, 1e30, 1.0
    x = np.log(magnitude[is_positive])
    y = np.log(deviation[is_positive])
    # The constant keeps the slope near 0 where the magnitudes barely differ.
    exponent = np.clip(np.mean((x - x.mean()) * y) / (x.var() + 0.01), 0, 1)
    low, high = np.quantile(magnitude[magnitude > 0], [0.01, 0.99])
    growth = magnitude.clip(low, high) ** exponent
    ratio = deviation / growth
    coefficient = ratio.clip(max=MAX_DEVIATION_FACTOR * np.median(ratio[is_positive])).mean()
    return coefficient, exponent, low, high, SCALE_FACTOR * coefficient * growth.mean()
