"""The long-context prior's input and output. This module imports no Flax."""

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int, Real

from mmists_jax.models.priors.series import Series
from mmists_jax.runtime.devices import Tensor

# The value of "architecture" in the metadata of this prior's weights.
ARCHITECTURE = "long_context"
# The padded lengths of contexts, in pretraining and in inference.
CONTEXT_LENGTHS = (32, 128, 512)
MAX_CONTEXT_LENGTH = CONTEXT_LENGTHS[-1]
# A covariate's channels: its value, and its exponential means over this many sampling intervals.
COVARIATE_TIME_CONSTANTS = (2.0, 10.0)
# The `preceding_gap` of a context that begins with its series' first observation.
UNBOUNDED_GAP = 1e6


class Context(NamedTuple):
    """One series and its covariates. Any number of covariates works; padding is all 0.

    The unit of time is the span of the observations plus the table's mean gap. A query with a
    negative time lies inside the history.
    """

    series: Series
    # The time before the oldest observation that is known to have none. It shows a series' age.
    preceding_gap: Float[Tensor, "*batch"]
    covariates: Float[Tensor, "*batch length covariates 3"]
    query_covariates: Float[Tensor, "*batch queries covariates 3"]


class ContextOutput(NamedTuple):
    """A quantile in the series' units is `center + scale * sinh(knot)`."""

    knots: Float[Tensor, "*batch queries knots"]
    hidden: Float[Tensor, "*batch queries width"]
    center: Float[Tensor, "*batch"]
    scale: Float[Tensor, "*batch"]
    # The arguments of `copula.compute_correlation`.
    loadings: Float[Tensor, "*batch queries kernels"]
    log_lead: Float[Tensor, "*batch queries"]


def select_ranks(count: Real[Tensor, "*batch"], length: int) -> Int[Tensor, "*batch length"]:
    """Returns which of `count` observations fill `length` slots, as ranks from the newest.

    If they do not all fit, the older half of the slots is a subsample, whose jitter keeps the
    stride from matching a cycle's period. Works in NumPy and JAX.
    """
    xp: Any = count.__array_namespace__()
    half = length // 2
    shape = (*[1] * count.ndim, length)
    rank = np.arange(length).reshape(shape)
    stride = xp.maximum(1, (count - half) / half)[..., None]
    jitter = np.random.default_rng(0).random(shape) * (1 - 1 / stride)
    return xp.where(rank < half, rank, half + xp.floor((rank - half + jitter) * stride)).astype(int)
