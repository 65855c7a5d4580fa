"""The long-context prior's Transformer: seasons, covariates, inside queries and a copula."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.data.levels import HIGH_KNOT, KNOT_LOGITS, LOW_KNOT, MEDIAN_KNOT
from mmists_jax.models.layers import MLP, LayerFactory, compute_asinh, normalise_rms
from mmists_jax.models.priors import shared_layers as layers
from mmists_jax.models.priors.long_context import context_features as inputs
from mmists_jax.models.priors.long_context.context import Context, ContextOutput
from mmists_jax.models.priors.long_context.copula import KERNEL_COUNT
from mmists_jax.models.priors.long_context.regression import REGRESSION_ANCHOR_COUNT
from mmists_jax.models.priors.long_context.seasons import Pattern
from mmists_jax.models.priors.shared_layers import (
    HEAD_WIDTH,
    OBSERVATION_HEAD_COUNT,
    OBSERVATION_WIDTH,
    Memory,
    PatchLayer,
)
from mmists_jax.models.pure import PureModule
from mmists_jax.models.quantiles import GAP_COUNT

# This many of the newest observations are in short patches, and all older ones in long patches.
RECENT_LENGTH = 64
PATCH_LENGTHS = (4, 16)
# Rotary frequencies, in cycles per recent sampling interval, and per span of the observations.
INTERVAL_FREQUENCIES = np.array([0, 1 / 40, 1 / 6], np.float32)
SPAN_FREQUENCIES = np.array([0.1, 0.4, 1.5, 6], np.float32)
# The last columns of an observation's state are not learned: the two fits, and the value.
RAW_COLUMN_COUNT = 3
# The level's distance from the scored anchors is at most this, times a power of their least error.
MAX_DEPARTURE = 5
DEPARTURE_EXPONENT = 3
# Before training, a pattern gets half the weight at this distance from the compared knots.
PATTERN_DEVIATION_COUNT = 4
COMPARED_KNOTS = np.array([LOW_KNOT, MEDIAN_KNOT, HIGH_KNOT])


class DecayingAttention(nnx.Module):
    """Attention to single observations, with a learned decay over their distance in time."""

    def __init__(self, factory: LayerFactory) -> None:
        self.query = factory.create_linear(factory.width, OBSERVATION_HEAD_COUNT * (HEAD_WIDTH + 1))
        self.output = factory.create_linear(OBSERVATION_HEAD_COUNT * OBSERVATION_WIDTH, gain=0.3)
        self.dtype = factory.dtype

    def __call__(
        self,
        x: Float[Array, "queries width"],
        waves: Float[Array, "2 queries angles"],
        memory: Memory,
        log_distance: Float[Array, "queries length"],
    ) -> tuple[Float[Array, "queries width"], Float[Array, "queries heads 3"]]:
        """Returns the updated states, and each head's weighted means of the raw columns."""
        slope, queries = jnp.split(self.query(normalise_rms(x)), [OBSERVATION_HEAD_COUNT], axis=1)
        queries = layers.rotate_heads(queries, waves)
        decay = -jax.nn.softplus(slope + 0.5)[..., None] * log_distance[:, None]
        mixed = layers.attend_to_observations(queries, memory, self.dtype, decay)
        return x + self.output(mixed.reshape(len(x), -1)), mixed[..., -RAW_COLUMN_COUNT:]


class QuantileHead(nnx.Module):
    """Mixes the anchors and the covariates' effects into a level, and spreads knots around it."""

    def __init__(self, factory: LayerFactory, kernel_mean_count: int) -> None:
        anchor_count = inputs.ANCHOR_COUNT + kernel_mean_count + inputs.SCORED_ANCHOR_COUNT
        effect_count = 2 * (2 + OBSERVATION_HEAD_COUNT)
        self.sizes = (1, 1, GAP_COUNT, anchor_count, anchor_count, effect_count, 5)
        self.linear = factory.create_linear(factory.width, sum(self.sizes), 0.05)

    def __call__(
        self,
        hidden: Float[Array, "queries width"],
        features: inputs.ContextFeatures,
        kernel_means: Float[Array, "queries means 3"],
    ) -> Float[Array, "queries knots"]:
        outputs = jnp.split(self.linear(hidden), np.cumsum(self.sizes[:-1]), axis=1)
        shift, log_spread, log_gaps, logits, gains, effect_gains, controls = outputs
        log_trust, error_gain, compression, *pattern_controls = jnp.split(controls, 5, axis=1)
        scored = features.scored_anchors
        attended = kernel_means[..., -1] + features.base.observations[0, 0]
        anchors = jnp.hstack([features.base.anchors, attended, scored.values])

        # An anchor that has been accurate starts with a large weight, and narrows the spread.
        trust = jnp.exp(log_trust.clip(-3, 1.5))
        log_error = scored.log_errors.min().clip(max=0)
        penalty = 1.5 + 1.5 * trust * scored.log_errors[None]
        logits -= jnp.pad(penalty, [(0, 0), (anchors.shape[1] - penalty.shape[1], 0)])
        log_spread += (0.3 + error_gain) * log_error
        level = layers.mix_anchors(logits, anchors)
        # Signed gains express sums such as "the last value, plus yesterday's change since then".
        level += 0.1 * (gains * (anchors - level).clip(-3, 3)).sum(axis=1, keepdims=True)
        fit = features.regression.query_fit
        contrast = fit[:, None] - kernel_means[:, -OBSERVATION_HEAD_COUNT:, :-1]
        effects = jnp.hstack([features.fit_change, fit, contrast.reshape(len(fit), -1)])
        # The regression's anchors include the effects already.
        effect_weight = 0.2 * jax.nn.softmax(2 * logits)[:, :-REGRESSION_ANCHOR_COUNT].sum(axis=1)
        level += (effect_weight[:, None] * effect_gains * effects).sum(axis=1, keepdims=True)
        # If a scored anchor has been nearly exact, even small weights on the others spoil it. Its
        # error says nothing about older observations, so inside queries are exempt.
        reference = layers.mix_anchors(logits[:, -inputs.SCORED_ANCHOR_COUNT :], scored.values)
        is_future = features.base.query_time[:, None] >= 0
        limit = MAX_DEPARTURE * jnp.exp((DEPARTURE_EXPONENT * trust * log_error).clip(min=-8))
        level = jnp.where(is_future, reference + (level - reference).clip(-limit, limit), level)
        # Far from the center, asinh compresses noise of a constant size.
        distance = jax.lax.stop_gradient(level).clip(-8, 8)
        log_spread -= compression * jnp.log(jnp.cosh(distance))
        knots = layers.compute_knots(level, features.base.step, shift, log_spread, log_gaps)
        return _apply_pattern(knots, features.pattern, *pattern_controls)


def _apply_pattern(
    knots: Float[Array, "queries knots"],
    pattern: Pattern,
    log_sensitivity: Float[Array, "queries 1"],
    log_spread: Float[Array, "queries 1"],
) -> Float[Array, "queries knots"]:
    """Moves the knots to the pattern's where they lie many of its deviations from its mean.

    A spike or a day off affects few observations, so it hardly shows in an anchor's mean error.
    """
    mean, deviation, log_variance = (field[:, None] for field in pattern)
    compared = jax.lax.stop_gradient(knots[:, COMPARED_KNOTS]).clip(-15, 15)
    mean_square = ((jnp.sinh(compared) - jnp.sinh(mean)) ** 2).mean(axis=1, keepdims=True)
    log_ratio = jnp.log(mean_square / PATTERN_DEVIATION_COUNT**2 + 1e-12) - log_variance
    weight = jax.nn.sigmoid(3 * (log_ratio + log_sensitivity))
    spread = 0.6 * deviation * jnp.exp(log_spread.clip(-4, 4))
    pattern_knots = compute_asinh(jnp.sinh(mean) + spread * KNOT_LOGITS[None].astype(np.float32))
    return (1 - weight) * knots + weight * pattern_knots


class LongContextNetwork(nnx.Module):
    """Queries attend to patches of the context, and to single observations."""

    def __init__(self, factory: LayerFactory, layer_count: int) -> None:
        width = factory.width
        feature_count = inputs.OBSERVATION_FEATURE_COUNT
        memory_width = HEAD_WIDTH + OBSERVATION_WIDTH - RAW_COLUMN_COUNT
        decoder_range = range(layer_count - 1)
        self.series_embedding = MLP(factory, inputs.SERIES_FEATURE_COUNT, 2 * width, width, 1.0)
        self.error_embedding = factory.create_linear(inputs.SCORED_ANCHOR_COUNT, gain=0.05)
        self.patch_embeddings = nnx.data(
            [factory.create_linear(length * feature_count) for length in PATCH_LENGTHS]
        )
        self.patch_feed_forward = MLP(factory, width, width, width)
        self.encoder = nnx.data([PatchLayer(factory) for _ in range(layer_count)])
        self.observation_embedding = factory.create_linear(feature_count, memory_width, 0.5)
        self.observation_context = factory.create_linear(width, memory_width, 0.3)
        # The detected and the calendar's cycles add a sine and a cosine each.
        self.query_embedding = factory.create_linear(inputs.QUERY_FEATURE_COUNT + 8)
        self.query_context = factory.create_linear(width, gain=0.5)
        self.observation_layers = nnx.data([DecayingAttention(factory) for _ in decoder_range])
        self.decoder = nnx.data([PatchLayer(factory) for _ in decoder_range])
        self.head = QuantileHead(factory, OBSERVATION_HEAD_COUNT * len(decoder_range))
        self.copula_head = MLP(factory, width, width // 2, KERNEL_COUNT, 0.1)

    def __call__(self, context: Context) -> ContextOutput:
        features = inputs.compute_context_features(context)
        base = features.base
        lead = base.query_time - base.time[0]
        frequency = jnp.append(INTERVAL_FREQUENCIES / features.interval, SPAN_FREQUENCIES)
        waves = layers.compute_rotary_waves(base.time - base.time[0], frequency, base.frequency)
        query_waves = layers.compute_rotary_waves(lead, frequency, base.frequency)
        summary = self.series_embedding(base.series)
        summary += self.error_embedding(features.scored_anchors.log_errors.clip(max=1))
        # The newest slot stays visible, so that an empty history has a key.
        mask = jnp.asarray(context.series.mask).at[0].set(True)
        patches, observations = self._encode_history(features, summary[None], waves, mask)

        phases = layers.select_cycle_phases(query_waves)
        x = self.query_embedding(jnp.hstack([base.queries, phases]))
        x += summary[None] + self.query_context(patches.states[:1])
        distance = abs(base.query_time[:, None] - base.time[None])
        log_distance = jnp.log1p(distance / features.interval)
        kernel_means = []
        for attention, layer in zip(self.observation_layers, self.decoder, strict=True):
            x, means = attention(x, query_waves, observations, log_distance)
            kernel_means.append(means)
            x = layer(x, query_waves, patches)

        hidden = normalise_rms(x)
        # The copula's loss cannot affect the marginals.
        kernel_logits = 2 * self.copula_head(jax.lax.stop_gradient(hidden))
        return ContextOutput(
            knots=self.head(hidden, features, jnp.concatenate(kernel_means, axis=1)),
            hidden=hidden,
            center=base.center,
            scale=base.scale,
            loadings=jnp.exp(0.5 * jax.nn.log_softmax(kernel_logits)),
            log_lead=jnp.log(lead.clip(min=0) + 0.05 * features.interval),
        )

    def _encode_history(
        self,
        features: inputs.ContextFeatures,
        summary: Float[Array, "1 width"],
        waves: Float[Array, "2 length angles"],
        mask: Bool[Array, " length"],
    ) -> tuple[Memory, Memory]:
        """Returns the memory of patches, and that of single observations."""
        observed = features.base.observations
        recent_length = min(len(observed), RECENT_LENGTH)
        groups = zip(jnp.split(observed, [recent_length]), PATCH_LENGTHS, strict=True)
        flattened = [part.reshape(-1, length * observed.shape[1]) for part, length in groups]
        embedded = [embed(x) for embed, x in zip(self.patch_embeddings, flattened, strict=True)]
        lengths = np.repeat(PATCH_LENGTHS, [len(x) for x in embedded])
        starts = np.cumsum(lengths) - lengths
        x = summary + jnp.concatenate(embedded)
        patches = layers.encode_patches(
            x, waves[:, starts], mask[starts], self.patch_feed_forward, self.encoder
        )
        parts = jnp.split(self.observation_context(patches.states), [len(embedded[0])])
        repeated = [jnp.repeat(*pair, axis=0) for pair in zip(parts, PATCH_LENGTHS, strict=True)]
        states = self.observation_embedding(observed) + jnp.concatenate(repeated)
        # Relative to the newest observation, so that bfloat16 resolves small changes.
        change = observed[:, :1] - observed[0, 0]
        return patches, Memory(jnp.hstack([states, features.regression.fit, change]), waves, mask)


def build_pure_network(
    width: int, layer_count: int, dtype: Any = jnp.float32, seed: int = 0
) -> PureModule[LongContextNetwork]:
    """Returns the network as a function of its parameters, whose first values `seed` draws."""
    return PureModule(LongContextNetwork(layers.create_factory(width, dtype, seed), layer_count))
