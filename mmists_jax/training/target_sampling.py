"""Subsampling each batch's targets, as those of a dense variable are highly correlated."""

import jax
import numpy as np
from jaxtyping import Float

from mmists_jax.models.mmists.batching.batcher import Targets
from mmists_jax.models.mmists.batching.layout import round_up_to_multiple
from mmists_jax.models.mmists.inputs import Batch
from mmists_jax.runtime.arrays import AnyArray, argsort_indices, get_namespace, take_entries


def draw_targets(
    batch: Batch,
    targets: Targets,
    sampling_weight: Float[np.ndarray, " variables"],
    size: int,
    phase: Float[AnyArray, ""],
    slices: int = 1,
) -> tuple[Batch, Targets]:
    """Samples `size` rows by `sampling_weight`, and reweights them to keep the loss unbiased.

    `phase` is a uniform random number between 0 and 1.
    """
    xp = get_namespace(targets.weight)
    row_weight = take_entries(sampling_weight.astype(np.float64), targets.variable)
    probability = _compute_inclusion_probabilities(row_weight * (targets.weight > 0), size)
    # Systematic sampling covers the samples and times more evenly than independent draws.
    drawn = xp.diff(xp.floor(xp.cumsum(probability) + phase), prepend=0) > 0
    rows = argsort_indices(1 - drawn, 1)[: round_up_to_multiple(slices, size)]
    weight = (drawn * targets.weight / xp.where(drawn, probability, 1)).astype(np.float32)
    reweighted = targets._replace(weight=weight)
    queries, kept = jax.tree.map(lambda x: x[rows], (batch.queries, reweighted))
    return batch._replace(queries=queries), kept


def _compute_inclusion_probabilities(
    sampling_weight: Float[AnyArray, " rows"], size: int
) -> Float[AnyArray, " rows"]:
    """Probabilities proportional to `sampling_weight`, capped at 1, that sum to `size`."""
    xp = get_namespace(sampling_weight)
    remaining_weight = xp.cumsum(xp.sort(sampling_weight))[::-1][:size]
    # scales[k] assumes probability 1 for the k heaviest rows. It rises until no other exceeds 1.
    scales = (size - xp.arange(size)) / remaining_weight.clip(min=1e-100)
    is_complete = xp.count_nonzero(sampling_weight) <= size
    return xp.where(is_complete, sampling_weight > 0, xp.minimum(1, sampling_weight * scales.max()))
