"""The predictive distribution of each query, in the data's units."""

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

# A value this near a grid point, in steps, is that point. It allows for data stored as float32.
GRID_TOLERANCE = 1e-3


def format_quantile_column(level: float) -> str:
    """Returns a column name such as `q0.025`."""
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
    """One distribution for each query, of which quantiles and probabilities are two views.

    Its quantile function interpolates `knots`, reaches at least as far as `tails`, is rounded to
    `grid`, and is clipped to `bounds`, in that order. `compute_exceedance` inverts the same steps.

    Attributes:
        point: The mean. `limit_mean` keeps it consistent with the quantiles.
        knots: The quantiles at KNOT_LEVELS, or for a model with no distribution at DEFAULT_LEVELS.
        tails: For a series that rarely leaves one value: that value, the probabilities of a lower
            and of a higher one, and their mean distances, which are exponentially distributed.
        grid: One value of a discrete series and its step, which is 0 for a continuous series.
        bounds: The lowest and highest possible values. What lies beyond one is a mass at it.
    """

    queries: Queries
    point: Float[np.ndarray, " queries"]
    knots: Float[np.ndarray, "queries knots"]
    tails: Float[np.ndarray, "queries 5"] | None = None
    grid: Float[np.ndarray, "queries 2"] | None = None
    bounds: Float[np.ndarray, "queries 2"] | None = None

    @property
    def has_distribution(self) -> bool:
        """Whether any quantile can be computed, and not only the default three."""
        return self.knots.shape[1] == len(KNOT_LEVELS)

    def compute_quantiles(
        self, levels: Sequence[float] | np.ndarray = DEFAULT_LEVELS
    ) -> Float[np.ndarray, "queries levels"]:
        """Returns the quantiles at `levels`, each strictly between 0 and 1.

        `levels` are shared by all queries, or have a row for each.
        """
        if self.has_distribution or not set(levels) <= set(DEFAULT_LEVELS):
            self._require_distribution("other quantiles")
            quantiles = interpolate_knots(self.knots, levels)
        else:
            quantiles = self.knots[:, [DEFAULT_LEVELS.index(level) for level in levels]]
        if self.tails is not None:
            rows = self.tails[:, 1:3].any(axis=1)
            row_levels = np.broadcast_to(levels, quantiles.shape)[rows]
            quantiles[rows] = _extend_quantiles(quantiles[rows], row_levels, self.tails[rows])
        if self.grid is not None:
            rows = self.grid[:, 1] > 0
            quantiles[rows] = _round_to_grid(quantiles[rows], self.grid[rows])
        return quantiles if self.bounds is None else quantiles.clip(*self.bounds.T[:, :, None])

    def compute_exceedance(
        self, threshold: Float[np.ndarray, " queries"]
    ) -> Float[np.ndarray, " queries"]:
        """Returns the probability of a value above `threshold`, and NaN where that is NaN."""
        self._require_distribution("probabilities")
        unrounded = threshold
        if self.grid is not None:  # a count is above 1 if it was above 1.5 before rounding
            value, step = self.grid.T
            index = np.floor((threshold - value) / np.where(step > 0, step, 1) + GRID_TOLERANCE)
            unrounded = np.where(step > 0, value + (index + 0.5) * step, threshold)
        probability = compute_exceedance(self.knots, unrounded)
        if self.tails is not None:
            probability = _extend_exceedance(probability, unrounded, self.tails)
        if self.bounds is not None:
            probability[threshold < self.bounds[:, 0]] = 1
            probability[threshold >= self.bounds[:, 1]] = 0
        return np.where(np.isnan(threshold + self.point), np.nan, probability)

    def clip_to_bounds(self, bounds: Float[np.ndarray, "queries 2"] | None) -> "Forecasts":
        """Returns the forecasts with these lowest and highest values, if any are given."""
        if bounds is None:
            return self
        return dataclasses.replace(self, point=self.point.clip(*bounds.T), bounds=bounds)

    def limit_mean(self) -> "Forecasts":
        """Returns the forecasts with each mean between its 0.01 and 0.99 quantiles."""
        if not self.has_distribution:
            return self
        low, high = self.compute_quantiles([KNOT_LEVELS[0], KNOT_LEVELS[-1]]).T
        return dataclasses.replace(self, point=self.point.clip(low, high))

    def to_columns(
        self, levels: Sequence[float] = DEFAULT_LEVELS
    ) -> dict[str, Float[np.ndarray, " queries"]]:
        """Returns the mean and the quantiles, by their column names."""
        names = map(format_quantile_column, levels)
        quantiles = self.compute_quantiles(levels).T
        return {"forecast": self.point} | dict(zip(names, quantiles, strict=True))

    def _require_distribution(self, purpose: str) -> None:
        if not self.has_distribution:
            raise InputError(
                f"this run predicts only the quantiles 0.1, 0.5 and 0.9; for {purpose}, retrain "
                "it in a new directory, with model.distribution=true, which is the default"
            )


def _extend_quantiles(
    quantiles: Float[np.ndarray, "queries levels"],
    below: Float[np.ndarray, "queries levels"],
    tails: Float[np.ndarray, "queries 5"],
) -> Float[np.ndarray, "queries levels"]:
    value, low_rate, high_rate, low_size, high_size = tails.T[:, :, None]
    above = 1 - below
    low = value - low_size * np.log(np.maximum(low_rate / below, 1))
    high = value + high_size * np.log(np.maximum(high_rate / above, 1))
    quantiles = np.where(below < low_rate, np.minimum(quantiles, low), quantiles)
    return np.where(above < high_rate, np.maximum(quantiles, high), quantiles)


def _extend_exceedance(
    probability: Float[np.ndarray, " queries"],
    threshold: Float[np.ndarray, " queries"],
    tails: Float[np.ndarray, "queries 5"],
) -> Float[np.ndarray, " queries"]:
    value, low_rate, high_rate, low_size, high_size = tails.T
    is_above = threshold >= value
    size = is_above * high_size + ~is_above * low_size
    decay = np.exp(-abs(threshold - value) / np.where(size > 0, size, 1))
    least = np.where(is_above, high_rate * decay, 0)
    most = np.where(is_above, 1, 1 - low_rate * decay)
    return probability.clip(least, most)


def _round_to_grid(
    quantiles: Float[np.ndarray, "queries levels"], grid: Float[np.ndarray, "queries 2"]
) -> Float[np.ndarray, "queries levels"]:
    value, step = grid.T[:, :, None]
    index = np.ceil((quantiles - value) / step - 0.5)
    # Decimal rounding turns 36.699999999999996 into the 36.7 that the table has.
    precision = 10 ** (8 - np.floor(np.log10(step)))
    rounded = np.round((value + index * step) * precision) / precision
    return np.where(index == 0, value, rounded)
