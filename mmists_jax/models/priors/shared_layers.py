"""The layers that both priors use."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import MLP, LayerFactory, compute_einsum, normalise_rms
from mmists_jax.models.priors.cycles import compute_waves
from mmists_jax.models.quantiles import LOGISTIC_GAPS, accumulate_gaps

HEAD_WIDTH = 32
OBSERVATION_HEAD_COUNT = 4
OBSERVATION_WIDTH = 16
# Rotary frequencies: these multiples of the day, the week, the year and the detected cycle.
HARMONICS = np.array([1, 2, 3, 1, 2, 1, 2, 1, 2], np.float32)
HARMONIC_CYCLES = np.array([0, 0, 0, 1, 1, 2, 2, 3, 3])
SWAP_HALVES = np.roll(np.eye(HEAD_WIDTH, dtype=np.float32), HEAD_WIDTH // 2, axis=0)


class Memory(NamedTuple):
    """What a layer attends to. `waves` are the cosines and sines of the rotary angles."""

    states: Float[Array, "keys width"]
    waves: Float[Array, "2 keys angles"]
    mask: Bool[Array, " keys"]


def rotate_heads(
    x: Float[Array, "length width"], waves: Float[Array, "2 length angles"]
) -> Float[Array, "length heads head_width"]:
    """Splits `x` into heads, and applies the rotary position encoding to each."""
    heads = x.reshape(len(x), -1, HEAD_WIDTH)
    cosine, sine = waves[:, :, None]
    # XLA vectorises this product on a CPU, but not a concatenation or reversal of the halves.
    swapped = jnp.matmul(heads, SWAP_HALVES, precision="highest")
    return heads * cosine + swapped * sine


class PatchLayer(nnx.Module):
    """Attention to the patches, with rotary angles from continuous time, and a feed-forward."""

    def __init__(self, factory: LayerFactory) -> None:
        self.query = factory.create_linear(factory.width)
        self.key_and_value = factory.create_linear(factory.width, 2 * factory.width)
        self.output = factory.create_linear(factory.width, gain=0.3)
        self.feed_forward = MLP(factory, factory.width, 2 * factory.width, factory.width, 0.3)
        self.dtype = factory.dtype

    def __call__(
        self,
        x: Float[Array, "length width"],
        waves: Float[Array, "2 length angles"],
        memory: Memory,
    ) -> Float[Array, "length width"]:
        queries = rotate_heads(self.query(normalise_rms(x)), waves)
        keys, values = jnp.split(self.key_and_value(memory.states), 2, axis=1)
        keys = rotate_heads(keys, memory.waves)
        scores = compute_einsum("qhd,khd->hqk", queries, keys, self.dtype) * HEAD_WIDTH**-0.5
        weights = jax.nn.softmax(jnp.where(memory.mask[None, None], scores, -1e9))
        mixed = compute_einsum("hqk,khd->qhd", weights, values.reshape(keys.shape), self.dtype)
        x += self.output(mixed.reshape(x.shape))
        return x + self.feed_forward(normalise_rms(x))


def create_factory(width: int, dtype: Any, seed: int) -> LayerFactory:
    """Returns the factory of a prior's layers. `width` is a multiple of `HEAD_WIDTH`."""
    return LayerFactory(width, width // HEAD_WIDTH, dtype, np.random.default_rng(seed))


def compute_rotary_waves(
    lead: Float[Array, " points"],
    time_frequency: Float[Array, " 7"],
    cycle_frequency: Float[Array, " 4"],
) -> Float[Array, "2 points angles"]:
    """Returns the rotary cosines and sines, at each `lead` after the newest observation.

    The first half of the angles is the negated second half, as the two rows of a rotation need.
    """
    frequency = jnp.append(time_frequency, HARMONICS * cycle_frequency[HARMONIC_CYCLES])
    return compute_waves(lead[:, None] * jnp.append(-frequency, frequency)[None])


def select_cycle_phases(waves: Float[Array, "2 points angles"]) -> Float[Array, "points 8"]:
    """Returns the cosine, then the sine, of each cycle's first harmonic."""
    fundamentals = np.flatnonzero(HARMONICS == 1) + waves.shape[2] - len(HARMONICS)
    return jnp.concatenate([*waves[:, :, fundamentals]], axis=1)


def encode_patches(
    x: Float[Array, "patches width"],
    waves: Float[Array, "2 patches angles"],
    mask: Bool[Array, " patches"],
    feed_forward: MLP,
    layers: Iterable[PatchLayer],
) -> Memory:
    """Runs the encoder over the embedded patches `x`."""
    x += feed_forward(normalise_rms(x))
    patches = Memory(normalise_rms(x), waves, mask)
    for layer in layers:
        x = layer(x, waves, patches)
        patches = patches._replace(states=normalise_rms(x))
    return patches


def attend_to_observations(
    queries: Float[Array, "queries heads head_width"],
    memory: Memory,
    dtype: Any,
    score_bias: Float[Array, "queries heads keys"] | float = 0.0,
) -> Float[Array, "queries heads values"]:
    """Learned kernel regression: "the same hour yesterday" is one head.

    The heads share their keys, which are the first `HEAD_WIDTH` columns of `memory.states`, and
    their values, which are the remaining columns.
    """
    keys = rotate_heads(memory.states[:, :HEAD_WIDTH], memory.waves)[:, 0]
    scores = compute_einsum("qhd,kd->qhk", queries, keys, dtype) * HEAD_WIDTH**-0.5
    weights = jax.nn.softmax(jnp.where(memory.mask[None, None], scores + score_bias, -1e9))
    return compute_einsum("qhk,kd->qhd", weights, memory.states[:, HEAD_WIDTH:], dtype)


def mix_anchors(
    logits: Float[Array, "queries anchors"], anchors: Float[Array, "queries anchors"]
) -> Float[Array, "queries 1"]:
    """Returns the softmax-weighted mean of each query's simple forecasts."""
    return (jax.nn.softmax(2 * logits) * anchors).sum(axis=1, keepdims=True)


def compute_knots(
    level: Float[Array, "queries 1"],
    step: Float[Array, ""],
    shift: Float[Array, "queries 1"],
    log_spread: Float[Array, "queries 1"],
    log_gaps: Float[Array, "queries gaps"],
) -> Float[Array, "queries knots"]:
    """Returns increasing knots around `level`. With all outputs 0, they are logistic."""
    spread = 0.5 * jnp.sqrt(step) * jnp.exp(log_spread.clip(-9, 4))
    gaps = jnp.exp(log_gaps.clip(-12, 6)) * LOGISTIC_GAPS
    return level + spread * (shift + accumulate_gaps(gaps))
