"""A trained model's alignment attention and gate weights."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.runs.run import TrainedRun

INSPECTED_CELLS = 5_000


class Fusion(NamedTuple):
    """The alignment's attention and the gate's weights, with the histories' missing rates."""

    attention: Float[np.ndarray, "samples variables variables"]
    missing_rate: Float[np.ndarray, "samples variables"]
    gate: Float[np.ndarray, "samples variables"]


def inspect_fusion(run: TrainedRun, samples: WindowSet, store: TokenStore) -> Fusion:
    """Runs the model on an evenly spaced subset of `samples`."""
    samples = samples[:: max(1, len(samples) * len(run.task.variables) // INSPECTED_CELLS)]
    batches = []
    network = run.builder.network
    prepared = network.iterate_batches(samples, store)
    for indices, _, output in network.iterate_outputs(run.weights, prepared):
        attention, gate = (np.asarray(x)[: len(indices)] for x in (output.alignment, output.gate))
        batches.append(Fusion(attention, samples[indices].gather_histories().missing_rate, gate))
    return Fusion(*map(np.concatenate, zip(*batches, strict=True)))
