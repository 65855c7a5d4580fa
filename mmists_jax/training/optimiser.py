"""The learning-rate schedule, and the optimiser: Muon for the matrices and Adam for the rest."""

import collections
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax

from mmists_jax.models.mmists.network import Network, Weights

# Matrices with a dimension outside this range do not benefit from orthogonalisation.
MUON_SIDES = range(16, 257)
# The root mean square of a Muon update, set near Adam's so that both share a learning rate.
MUON_SIZE = 0.3
WARM_UP = 0.05


def compute_learning_rate(peak: float, progress: float) -> float:
    """Warm-up, then cosine decay, as `progress` goes from 0 to 1."""
    return peak * min(1, progress / WARM_UP) * (0.51 + 0.49 * math.cos(math.pi * progress))


def build_optimiser(network: Network, weight_decay: float) -> optax.GradientTransformation:
    """Returns gradient clipping, Muon and Adam, and weight decay, on one weight vector.

    Its updates are directions: the caller scales them by the learning rate and subtracts them.
    """
    kernels = [np.full(shape, name.endswith("kernel")) for name, shape in network.shapes.items()]
    decay = weight_decay * np.concatenate(kernels, axis=None, dtype=np.float32)
    return optax.chain(
        optax.stateless(lambda gradient, _: _clip_norm(gradient)),
        _combine_muon_and_adam(network),
        optax.stateless(lambda direction, weights: direction + decay * weights),
    )


def _clip_norm(gradient: Weights) -> Weights:
    """To at most 1. On a CPU, a dot product is many times quicker than a sum of squares."""
    return gradient / jnp.sqrt(jnp.dot(gradient, gradient, precision="highest")).clip(min=1)


def _combine_muon_and_adam(network: Network) -> optax.GradientTransformation:
    # Matrices of one shape are stacked, so that the step compiles a few iterations, not dozens.
    stacks = collections.defaultdict(list)
    for name, shape in network.shapes.items():
        if name.endswith("kernel") and len(shape) == 2 and all(n in MUON_SIDES for n in shape):
            stacks[shape].append(name)
    axes = dict.fromkeys(stacks, optax.contrib.MuonDimensionNumbers(1, 2))
    muon = optax.contrib.scale_by_muon(beta=0.9, weight_dimension_numbers=axes)
    adam = optax.scale_by_adam(b2=0.99)

    def stack_matrices(vector: Weights) -> dict[tuple[int, ...], jax.Array]:
        named = network.unflatten_weights(vector)
        return {
            shape: jnp.stack([named[name] for name in names]) for shape, names in stacks.items()
        }

    def init_state(weights: Weights) -> optax.OptState:
        return muon.init(stack_matrices(weights)), adam.init(weights)

    def compute_update(
        gradient: Weights, state: optax.OptState, weights: Weights | None = None
    ) -> tuple[Weights, optax.OptState]:
        matrices, muon_state = muon.update(stack_matrices(gradient), state[0])
        rest, adam_state = adam.update(gradient, state[1])
        named = network.unflatten_weights(rest)
        for shape, names in stacks.items():
            named.update(zip(names, matrices[shape] * MUON_SIZE * max(shape) ** 0.5, strict=True))
        return jnp.concatenate([part.ravel() for part in named.values()]), (muon_state, adam_state)

    return optax.GradientTransformation(init_state, compute_update)
