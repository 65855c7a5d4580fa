"""The training loss: a smooth stand-in for the score, and the quantiles' pinball loss."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from mmists_jax.config import TrainConfig
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.models.mmists.batching.batcher import Targets
from mmists_jax.models.mmists.inputs import Output
from mmists_jax.models.quantiles import compute_knot_loss
from mmists_jax.runtime.devices import Tensor


class LossWeights(NamedTuple):
    """Per variable, scaled so that a typical batch's weights sum to one."""

    squared: Float[Tensor, " variables"]
    absolute: Float[Tensor, " variables"]
    pinball: Float[Tensor, " variables"]

    @staticmethod
    def fit(
        samples: WindowSet, variable_weights: Float[np.ndarray, " variables"], batch_size: int
    ) -> "LossWeights":
        """`variable_weights` are from `compute_variable_weights`."""
        counts = sum(
            np.bincount(chunk.gather_queries().variable, minlength=len(variable_weights))
            for chunk in samples.iterate_chunks()
        )
        # The score weighs variables equally, but in the loss rare ones' noise would then dominate.
        rarity = np.maximum(counts, 1) ** -0.5
        weights = (rarity * variable_weights**power for power in (2, 1, 0))
        batches = len(samples) / batch_size
        return LossWeights(
            *((w * batches / max(w @ counts, 1e-30)).astype(np.float32) for w in weights)
        )


def compute_variable_weights(task: Task, in_ranges: bool) -> Float[np.ndarray, " variables"]:
    """What a standard unit of each variable counts for in the loss."""
    scaling = task.scaling
    if in_ranges:  # scored in ranges of the variables, for which the train split's stand in
        return scaling.spread / np.where(scaling.extent > 0, scaling.extent, 1)
    # Slow variables count for more than in the score, or they would be neglected.
    return (scaling.spread > 0) / task.resolution_factor


def compute_loss(
    output: Output,
    targets: Targets,
    weights: LossWeights,
    config: TrainConfig,
    pinball_weight: float,
) -> Float[Array, ""]:
    """Returns the weighted sum of the squared, absolute and pinball terms of a batch."""
    error = (output.point - targets.value) * targets.loss_scale
    squared = error**2 if config.huber is None else 2 * optax.huber_loss(error, delta=config.huber)
    terms = (
        squared,
        config.absolute_error * abs(error),
        pinball_weight * targets.loss_scale * compute_knot_loss(output.knots, targets.value),
    )
    weighted = (
        jnp.asarray(w)[targets.variable] * term for w, term in zip(weights, terms, strict=True)
    )
    return jnp.sum(targets.weight * sum(weighted))
