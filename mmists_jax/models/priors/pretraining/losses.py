"""The pretraining losses of one generated series."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mmists_jax.data.levels import KNOT_LOGITS
from mmists_jax.models.layers import compute_asinh
from mmists_jax.models.priors.long_context.context import ContextOutput
from mmists_jax.models.priors.long_context.copula import compute_correlation
from mmists_jax.models.priors.pretraining.generator import Examples
from mmists_jax.models.quantiles import compute_knot_loss
from mmists_jax.runtime.devices import Tensor


def compute_losses(output: ContextOutput, example: Examples) -> Float[Array, " 2"]:
    """Returns the pinball loss, weighted so that predictable series count too, and the copula's."""
    knots = jnp.asarray(output.knots)
    target = compute_asinh((example.target - output.center) / output.scale)
    # The weight depends on the inputs alone, which keeps the loss a proper scoring rule.
    width = jax.lax.stop_gradient(knots[:, -2] - knots[:, 1]).mean()
    pinball = (width / 3 + 0.025) ** -0.7 * compute_knot_loss(knots, target).mean()
    copula = compute_copula_loss(output, target, example.context.series.query_time)
    return jnp.stack([pinball, copula]) * example.is_scored


def compute_copula_loss(
    output: ContextOutput, target: Float[Array, " queries"], query_time: Float[Tensor, " queries"]
) -> Float[Array, ""]:
    """Has the gradient of the negative log density of the distinct future targets' normal scores.

    Its value has no meaning: holding the inverse constant avoids differentiating a factorisation.
    """
    knots = jax.lax.stop_gradient(output.knots) + 1e-5 * np.arange(len(KNOT_LOGITS))[None]
    segments = (target[:, None] - knots[:, :-1]) / jnp.diff(knots, axis=1).clip(min=1e-6)
    logit = KNOT_LOGITS[0] + (segments.clip(0, 1) * np.diff(KNOT_LOGITS)[None]).sum(axis=1)
    is_repeat = jnp.tril(jnp.abs(query_time[:, None] - query_time[None]) < 1e-6, -1).any(axis=1)
    is_used = (query_time >= 0) & ~is_repeat
    score = jax.scipy.special.ndtri(jax.nn.sigmoid(logit)) * is_used
    identity = jnp.eye(len(target))
    correlation = 0.99 * compute_correlation(output.loadings, output.log_lead) + 0.01 * identity
    correlation = jnp.where(is_used[:, None] & is_used[None], correlation, identity)
    inverse = jnp.linalg.inv(jax.lax.stop_gradient(correlation))
    solved = (inverse * score[None]).sum(axis=1)
    return 0.5 * ((inverse - jnp.outer(solved, solved)) * correlation).sum() / len(target)
