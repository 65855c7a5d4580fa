"""The baseline of an aggregate: the last value, with its errors and a logistic fit."""

import dataclasses
from typing import NamedTuple

import numpy as np
import scipy.special
from jaxtyping import Bool, Float

from mmists_jax.data.aggregation import mark_exceedances
from mmists_jax.data.levels import compute_logits

# Keeps the slopes finite where the last value separates the classes.
RIDGE_PENALTY = 0.1
MAX_NEWTON_STEP_COUNT = 50
MAX_NEWTON_STEP = 2.0


class BaselineSeries(NamedTuple):
    """What the baseline knows of some series of one variable."""

    last_value: Float[np.ndarray, " series"]  # NaN for an empty history
    weight: Float[np.ndarray, " series"]  # the statistic of a series of ones
    value: Float[np.ndarray, " series"]  # the true statistic

    def select_series(self, rows: np.ndarray) -> "BaselineSeries":
        """Returns the entries of a mask or of indices."""
        return BaselineSeries(*(field[rows] for field in self))

    def repeat_last_value(self, default: float) -> Float[np.ndarray, " series"]:
        """Returns the statistic of the last value at every time, or without one, of `default`."""
        return np.asarray(self.weight * np.nan_to_num(self.last_value, nan=default))


@dataclasses.dataclass(frozen=True)
class LastValueBaseline:
    """Forecasts one variable's statistic from the last value alone.

    Attributes:
        default: Replaces a missing last value.
        errors: The quantiles of the errors, which for a sum are errors per time.
        center: Of the regression's input, as is `scale`.
        coefficients: Of the logistic regression of the threshold's exceedance.
    """

    default: float
    errors: Float[np.ndarray, " levels"]
    center: float
    scale: float
    coefficients: Float[np.ndarray, " 3"]

    @staticmethod
    def fit(
        series: BaselineSeries, levels: Float[np.ndarray, " levels"], threshold: float
    ) -> "LastValueBaseline":
        """Returns the baseline of `series`; with none, it has no spread and even odds."""
        if not len(series.value):
            return LastValueBaseline(0.0, np.zeros(len(levels)), 0.0, 1.0, np.zeros(3))
        default = float(np.median(series.value / series.weight))
        point = series.repeat_last_value(default)
        errors = np.quantile((series.value - point) / series.weight, levels)
        center = float(np.median(point))
        scale = float(np.mean(abs(point - center))) or 1.0
        features = _build_features((point - center) / scale, series)
        coefficients = fit_logistic_regression(features, mark_exceedances(series.value, threshold))
        return LastValueBaseline(default, errors, center, scale, coefficients)

    def forecast(self, series: BaselineSeries) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each series' point forecast, quantiles and exceedance probability."""
        point = series.repeat_last_value(self.default)
        features = _build_features((point - self.center) / self.scale, series)
        quantiles = point[:, None] + np.outer(series.weight, self.errors)
        return point, quantiles, scipy.special.expit(features @ self.coefficients)


def _build_features(
    level: Float[np.ndarray, " series"], series: BaselineSeries
) -> Float[np.ndarray, "series 3"]:
    """The asinh keeps a few extreme values from flattening the fit."""
    return np.column_stack([np.ones(len(level)), np.arcsinh(level), np.isnan(series.last_value)])


def fit_logistic_regression(
    features: Float[np.ndarray, "rows features"], label: Bool[np.ndarray, " rows"]
) -> Float[np.ndarray, " features"]:
    """Returns ridge-penalised coefficients, by Newton's method. The first feature is constant."""
    initial = np.zeros(features.shape[1])
    initial[0] = compute_logits([(label.sum() + 0.5) / (len(label) + 1)])[0]
    coefficients = initial.copy()
    for _ in range(MAX_NEWTON_STEP_COUNT):
        probability = scipy.special.expit(features @ coefficients)
        gradient = features.T @ (probability - label) + RIDGE_PENALTY * (coefficients - initial)
        hessian = (features.T * probability * (1 - probability)) @ features
        step = np.linalg.solve(hessian + RIDGE_PENALTY * np.eye(len(initial)), gradient)
        size = abs(step).max()
        coefficients -= step / max(1, size / MAX_NEWTON_STEP)
        if size < 1e-8:
            break
    return coefficients
