"""The prior's Transformer. Queries attend to patches of the history and to single observations."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import MLP, LayerFactory, compute_einsum, normalise_rms
from mmists_jax.models.priors import features as inputs
from mmists_jax.models.priors.cycles import compute_waves
from mmists_jax.models.priors.series import PriorOutput, Series
from mmists_jax.models.pure import PureModule
from mmists_jax.models.quantiles import GAP_COUNT, LOGISTIC_GAPS, accumulate_gaps

PATCH_LENGTH, HEAD_WIDTH, OBSERVATION_HEAD_COUNT, OBSERVATION_WIDTH = 4, 32, 4, 16
# Rotary frequencies: of time itself, then multiples of the day, week, year and detected cycle.
TIME_FREQUENCIES = np.array([0, 0, 0, 0.1, 0.4, 1.5, 6], np.float32)
HARMONICS = np.array([1, 2, 3, 1, 2, 1, 2, 1, 2], np.float32)
HARMONIC_CYCLES = np.array([0, 0, 0, 1, 1, 2, 2, 3, 3])


class Memory(NamedTuple):
    states: Float[Array, "keys width"]
    waves: Float[Array, "2 keys angles"]
    mask: Bool[Array, " keys"]


def rotate_heads(
    x: Float[Array, "length width"], waves: Float[Array, "2 length angles"]
) -> Float[Array, "length heads head_width"]:
    first, second = jnp.split(x.reshape(len(x), -1, HEAD_WIDTH), 2, axis=2)
    cosine, sine = waves[:, :, None]
    return jnp.concatenate([first * cosine - second * sine, first * sine + second * cosine], axis=2)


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


class ObservationAttention(nnx.Module):
    """Learned kernel regression: "the same hour yesterday" is one head. Heads share their keys."""

    def __init__(self, factory: LayerFactory) -> None:
        self.query = factory.create_linear(factory.width, OBSERVATION_HEAD_COUNT * HEAD_WIDTH)
        self.output = factory.create_linear(OBSERVATION_HEAD_COUNT * OBSERVATION_WIDTH, gain=0.3)
        self.dtype = factory.dtype

    def __call__(
        self,
        x: Float[Array, "queries width"],
        waves: Float[Array, "2 queries angles"],
        memory: Memory,
    ) -> tuple[Float[Array, "queries width"], Float[Array, "queries heads"]]:
        """Returns the updated states, and each head's weighted mean of the values."""
        queries = rotate_heads(self.query(normalise_rms(x)), waves)
        keys = rotate_heads(memory.states[:, :HEAD_WIDTH], memory.waves)[:, 0]
        scores = compute_einsum("qhd,kd->qhk", queries, keys, self.dtype) * HEAD_WIDTH**-0.5
        weights = jax.nn.softmax(jnp.where(memory.mask[None, None], scores, -1e9))
        mixed = compute_einsum("qhk,kd->qhd", weights, memory.states[:, HEAD_WIDTH:], self.dtype)
        return x + self.output(mixed.reshape(len(x), -1)), mixed[..., -1]


class Prior(nnx.Module):
    def __init__(self, factory: LayerFactory, layer_count: int) -> None:
        width, memory_width = factory.width, HEAD_WIDTH + OBSERVATION_WIDTH - 1
        self.series_embedding = MLP(factory, inputs.SERIES_FEATURE_COUNT, 2 * width, width, 1.0)
        self.patch_embedding = factory.create_linear(
            PATCH_LENGTH * inputs.OBSERVATION_FEATURE_COUNT
        )
        self.patch_feed_forward = MLP(factory, width, width, width)
        self.encoder = nnx.data([PatchLayer(factory) for _ in range(layer_count)])
        self.observation_embedding = factory.create_linear(
            inputs.OBSERVATION_FEATURE_COUNT, memory_width, 0.5
        )
        self.observation_context = factory.create_linear(width, PATCH_LENGTH * memory_width, 0.3)
        # The detected and the calendar's cycles add a sine and a cosine each.
        self.query_embedding = factory.create_linear(inputs.QUERY_FEATURE_COUNT + 8)
        self.query_context = factory.create_linear(width, gain=0.5)
        self.observation_layers = nnx.data(
            [ObservationAttention(factory) for _ in range(layer_count - 1)]
        )
        self.decoder = nnx.data([PatchLayer(factory) for _ in range(layer_count - 1)])
        outputs = 2 + GAP_COUNT + inputs.ANCHOR_COUNT + OBSERVATION_HEAD_COUNT
        self.head = factory.create_linear(width, outputs, 0.1)

    def __call__(self, series: Series) -> PriorOutput:
        features = inputs.compute_features(series)
        frequency = jnp.append(TIME_FREQUENCIES, HARMONICS * features.frequency[HARMONIC_CYCLES])
        waves, query_waves = (
            compute_waves((time - features.time[0])[:, None] * frequency[None])
            for time in (features.time, features.query_time)
        )
        summary = self.series_embedding(features.series)[None]
        # The newest slot stays visible, so that an empty history has a key.
        mask = jnp.asarray(series.mask).at[0].set(True)
        patches, observations = self._encode_history(features, summary, waves, mask)

        fundamentals = len(TIME_FREQUENCIES) + np.flatnonzero(HARMONICS == 1)
        x = self.query_embedding(
            jnp.concatenate([features.queries, *query_waves[:, :, fundamentals]], axis=1)
        )
        x += summary + self.query_context(patches.states[:1])
        for attention, layer in zip(self.observation_layers, self.decoder, strict=True):
            x, kernel_means = attention(x, query_waves, observations)
            x = layer(x, query_waves, patches)

        hidden = normalise_rms(x)
        shift, log_spread, log_gaps, logits = jnp.split(self.head(hidden), [1, 2, 2 + GAP_COUNT], 1)
        anchors = jnp.concatenate([features.anchors, kernel_means], axis=1)
        level = (jax.nn.softmax(2 * logits) * anchors).sum(axis=1, keepdims=True)
        spread = 0.5 * jnp.sqrt(features.step) * jnp.exp(log_spread.clip(-9, 4))
        gaps = jnp.exp(log_gaps.clip(-12, 6)) * LOGISTIC_GAPS
        knots = level + spread * (shift + accumulate_gaps(gaps))
        return PriorOutput(knots, hidden, features.center, features.scale)

    def _encode_history(
        self,
        features: inputs.Features,
        summary: Float[Array, "1 width"],
        waves: Float[Array, "2 length angles"],
        mask: Bool[Array, " length"],
    ) -> tuple[Memory, Memory]:
        """Returns the memory of patches, and that of single observations."""
        observed = features.observations
        x = summary + self.patch_embedding(observed.reshape(len(observed) // PATCH_LENGTH, -1))
        x += self.patch_feed_forward(normalise_rms(x))
        patches = Memory(normalise_rms(x), waves[:, ::PATCH_LENGTH], mask[::PATCH_LENGTH])
        for layer in self.encoder:
            x = layer(x, patches.waves, patches)
            patches = patches._replace(states=normalise_rms(x))
        states = self.observation_embedding(observed)
        states += self.observation_context(patches.states).reshape(states.shape)
        return patches, Memory(jnp.concatenate([states, observed[:, :1]], axis=1), waves, mask)


def build_pure_prior(
    width: int, layer_count: int, dtype: Any = jnp.float32, seed: int = 0
) -> PureModule[Prior]:
    factory = LayerFactory(width, width // HEAD_WIDTH, dtype, np.random.default_rng(seed))
    return PureModule(Prior(factory, layer_count))
