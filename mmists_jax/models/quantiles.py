"""Monotone quantile knots from unconstrained outputs, and their pinball loss."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mmists_jax.data.levels import DEFAULT_LEVELS, KNOT_LEVELS, KNOT_LOGITS, compute_pinball_loss
from mmists_jax.runtime.devices import Tensor

GAP_COUNT = len(KNOT_LEVELS) - 1
LOGISTIC_GAPS = np.diff(KNOT_LOGITS).astype(np.float32)[None]
# Row g is +1 for the knots above gap g in the upper half, and -1 for those below in the lower.
_GAP_SUMS = np.triu(np.ones((GAP_COUNT, GAP_COUNT + 1), np.float32), 1)
_GAP_SUMS[: GAP_COUNT // 2] -= 1


def accumulate_gaps(gaps: Float[Array, "queries gaps"]) -> Float[Array, "queries knots"]:
    """Returns the knots, relative to the median, that are `gaps` apart."""
    return jnp.matmul(gaps, _GAP_SUMS, precision=jax.lax.Precision.HIGHEST)


def compute_knot_loss(
    knots: Float[Array, "queries knots"], value: Float[Tensor, " queries"]
) -> Float[Array, " queries"]:
    """Returns the pinball loss, averaged over the knots, or over the three default levels."""
    levels = KNOT_LEVELS if knots.shape[1] == len(KNOT_LEVELS) else DEFAULT_LEVELS
    return compute_pinball_loss(value[:, None] - knots, levels)
