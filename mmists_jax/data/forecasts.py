"""The mean and the predictive distribution of each query, in the data's units."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Float

from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import (
    DEFAULT_LEVELS,
    KNOT_LEVELS,
    compute_exceedance,
    interpolate_knots,
)
from mmists_jax.errors import InputError


def format_quantile_column(level: float) -> str:
    return f"q{np.format_float_positional(level)}"


def spread_thresholds(
    thresholds: Mapping[str, float], variables: Sequence[str]
) -> Float[np.ndarray, " variables"]:
    """NaN where there is none. A file's float32 1.2 is 1.20000005, which is not above 1.2."""
    exact = np.array([thresholds.get(name, np.nan) for name in variables], float)
    single = exact.clip(-1e38, 1e38).astype(np.float32)
    return np.where(single.astype(str).astype(float) == exact, np.maximum(exact, single), exact)


@dataclasses.dataclass(frozen=True)
class Forecasts:
    queries: Queries
    point: Float[np.ndarray, " queries"]
    knots: Float[np.ndarray, "queries knots"]  # at KNOT_LEVELS, or at DEFAULT_LEVELS alone
    bounds: Float[np.ndarray, "queries 2"] | None = None  # what lies beyond one is a mass at it
    grid: Float[np.ndarray, "queries 2"] | None = None  # (value, step) of a discrete series

    @property
    def has_distribution(self) -> bool:
        return self.knots.shape[1] == len(KNOT_LEVELS)

    def compute_quantiles(
        self, levels: Sequence[float] | np.ndarray = DEFAULT_LEVELS
    ) -> Float[np.ndarray, "queries levels"]:
        if self.has_distribution or not set(levels) <= set(DEFAULT_LEVELS):
            self._require_distribution("other quantiles")
            quantiles = interpolate_knots(self.knots, levels)
        else:
            quantiles = self.knots[:, [DEFAULT_LEVELS.index(level) for level in levels]]
        return quantiles if self.bounds is None else quantiles.clip(*self.bounds.T[:, :, None])

    def compute_exceedance(
        self, threshold: Float[np.ndarray, " queries"]
    ) -> Float[np.ndarray, " queries"]:
        """Returns the probability of a value above `threshold`, and NaN where that is NaN."""
        self._require_distribution("probabilities")
        effective = threshold
        if self.grid is not None:  # continuity correction: a count above 1 is one above 1.5
            value, step = self.grid.T
            index = np.floor((threshold - value) / np.where(step > 0, step, 1) + 1e-3)
            effective = np.where(step > 0, value + (index + 0.5) * step, threshold)
        probability = compute_exceedance(self.knots, effective)
        if self.bounds is not None:
            probability[threshold < self.bounds[:, 0]] = 1
            probability[threshold >= self.bounds[:, 1]] = 0
        return np.where(np.isnan(threshold + self.point), np.nan, probability)

    def to_columns(
        self, levels: Sequence[float] = DEFAULT_LEVELS
    ) -> dict[str, Float[np.ndarray, " queries"]]:
        names, quantiles = map(format_quantile_column, levels), self.compute_quantiles(levels)
        return {"forecast": self.point} | dict(zip(names, quantiles.T, strict=True))

    def clip_to_bounds(self, bounds: Float[np.ndarray, "queries 2"] | None) -> "Forecasts":
        if bounds is None:
            return self
        return dataclasses.replace(self, point=self.point.clip(*bounds.T), bounds=bounds)

    def _require_distribution(self, purpose: str) -> None:
        if not self.has_distribution:
            raise InputError(
                f"this run predicts only the quantiles 0.1, 0.5 and 0.9; for {purpose}, retrain "
                "it in a new directory, with model.distribution=true, which is the default"
            )
