"""Quantile functions, represented by their values at fixed probability levels: the knots.

Between knots a function is linear in the level's logit. The outermost segments continue beyond
the knots, which gives exponential tails.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Float

# Reported by default, and the only levels of a model without a full distribution.
DEFAULT_LEVELS = (0.1, 0.5, 0.9)
KNOT_LEVELS = (0.01, 0.025, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95, 0.975, 0.99)
LOW_KNOT, MEDIAN_KNOT, HIGH_KNOT = map(KNOT_LEVELS.index, DEFAULT_LEVELS)


def compute_logits(levels: Sequence[float] | np.ndarray) -> Float[np.ndarray, "*levels"]:
    """Returns log(p / (1 - p)) for each level p."""
    return np.asarray(np.log(np.divide(levels, np.subtract(1, levels))))


KNOT_LOGITS = compute_logits(KNOT_LEVELS)


def interpolate_knots(
    knots: Float[np.ndarray, "queries knots"], levels: Sequence[float] | np.ndarray
) -> Float[np.ndarray, "queries levels"]:
    """Returns the quantiles. They are exact at a knot, and between two equal knots.

    `levels` are shared by all queries, or have a row for each.
    """
    logits = compute_logits(levels)
    rows = slice(None) if logits.ndim == 1 else np.arange(len(knots))[:, None]
    start = (np.searchsorted(KNOT_LOGITS, logits, side="right") - 1).clip(min=0)
    segment = start.clip(max=len(KNOT_LOGITS) - 2)
    fraction = (logits - KNOT_LOGITS[start]) / np.diff(KNOT_LOGITS)[segment]
    return np.asarray(knots[rows, start] + fraction * np.diff(knots)[rows, segment])


def compute_exceedance(
    knots: Float[np.ndarray, "queries knots"], threshold: Float[np.ndarray, " queries"]
) -> Float[np.ndarray, " queries"]:
    """Returns the probability of a value strictly above `threshold`."""
    segment = ((knots <= threshold[:, None]).sum(axis=1) - 1).clip(0, len(KNOT_LOGITS) - 2)
    low, high = (knots[np.arange(len(knots)), segment + side] for side in (0, 1))
    beyond = np.where(threshold >= low, np.inf, -np.inf)  # a flat outermost segment has no tail
    fraction = np.divide(threshold - low, high - low, out=beyond, where=high > low)
    logits = KNOT_LOGITS[segment] + fraction * np.diff(KNOT_LOGITS)[segment]
    return np.asarray(0.5 - 0.5 * np.tanh(logits / 2))


def get_midpoint_levels(count: int) -> Float[np.ndarray, " count"]:
    """The levels of the midpoint rule, to integrate over a quantile function."""
    return (np.arange(count) + 0.5) / count


# A quantile function's mean is its knots times these.
MEAN_WEIGHTS = interpolate_knots(np.eye(len(KNOT_LEVELS)), get_midpoint_levels(2000)).mean(axis=1)


def compute_mean(knots: Float[np.ndarray, "queries knots"]) -> Float[np.ndarray, " queries"]:
    """Returns the mean of each quantile function. It is exact where all knots are equal."""
    median = knots[:, MEDIAN_KNOT]
    return np.asarray(median + (knots - median[:, None]) @ MEAN_WEIGHTS)


def compute_pinball_loss(error: Any, levels: Sequence[float] | np.ndarray) -> Any:
    """Returns each query's pinball loss, averaged over `levels`.

    `error` is the truth minus the quantile, a NumPy or JAX array of shape (queries, levels).
    """
    return ((np.array([levels], error.dtype) - (error < 0)) * error).mean(axis=1)
