"""The first prior's Transformer. It is kept to load the stored runs that were trained on it."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import MLP, LayerFactory, normalise_rms
from mmists_jax.models.priors import features as inputs
from mmists_jax.models.priors import shared_layers as layers
from mmists_jax.models.priors.series import PriorOutput, Series
from mmists_jax.models.priors.shared_layers import (
    HEAD_WIDTH,
    OBSERVATION_HEAD_COUNT,
    OBSERVATION_WIDTH,
    Memory,
    PatchLayer,
)
from mmists_jax.models.pure import PureModule
from mmists_jax.models.quantiles import GAP_COUNT

PATCH_LENGTH = 4
# Both are in cycles per span of the observations.
TIME_FREQUENCIES = np.array([0, 0, 0, 0.1, 0.4, 1.5, 6], np.float32)
MAX_SEARCHED_FREQUENCY = 33.0


class ObservationAttention(nnx.Module):
    """Attention from the queries to single observations."""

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
        queries = layers.rotate_heads(self.query(normalise_rms(x)), waves)
        mixed = layers.attend_to_observations(queries, memory, self.dtype)
        return x + self.output(mixed.reshape(len(x), -1)), mixed[..., -1]


class Prior(nnx.Module):
    """Queries attend to patches of the history, and to single observations."""

    def __init__(self, factory: LayerFactory, layer_count: int) -> None:
        width = factory.width
        memory_width = HEAD_WIDTH + OBSERVATION_WIDTH - 1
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
        features = inputs.compute_features(series, MAX_SEARCHED_FREQUENCY)
        waves, query_waves = (
            layers.compute_rotary_waves(
                time - features.time[0], jnp.asarray(TIME_FREQUENCIES), features.frequency
            )
            for time in (features.time, features.query_time)
        )
        summary = self.series_embedding(features.series)[None]
        # The newest slot stays visible, so that an empty history has a key.
        mask = jnp.asarray(series.mask).at[0].set(True)
        patches, observations = self._encode_history(features, summary, waves, mask)

        phases = layers.select_cycle_phases(query_waves)
        x = self.query_embedding(jnp.concatenate([features.queries, phases], axis=1))
        x += summary + self.query_context(patches.states[:1])
        for attention, layer in zip(self.observation_layers, self.decoder, strict=True):
            x, kernel_means = attention(x, query_waves, observations)
            x = layer(x, query_waves, patches)

        hidden = normalise_rms(x)
        shift, log_spread, log_gaps, logits = jnp.split(self.head(hidden), [1, 2, 2 + GAP_COUNT], 1)
        anchors = jnp.concatenate([features.anchors, kernel_means], axis=1)
        level = layers.mix_anchors(logits, anchors)
        knots = layers.compute_knots(level, features.step, shift, log_spread, log_gaps)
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
        starts = slice(None, None, PATCH_LENGTH)
        patches = layers.encode_patches(
            x, waves[:, starts], mask[starts], self.patch_feed_forward, self.encoder
        )
        states = self.observation_embedding(observed)
        states += self.observation_context(patches.states).reshape(states.shape)
        return patches, Memory(jnp.concatenate([states, observed[:, :1]], axis=1), waves, mask)


def build_pure_prior(
    width: int, layer_count: int, dtype: Any = jnp.float32, seed: int = 0
) -> PureModule[Prior]:
    """Returns the first prior as a function of its parameters."""
    return PureModule(Prior(layers.create_factory(width, dtype, seed), layer_count))
