"""MM-ISTS: a series branch and an MLLM branch, aligned, gated, and read by a predictor."""

from collections.abc import Callable
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.config import ModelConfig
from mmists_jax.models.layers import LayerFactory
from mmists_jax.models.mmists.adapter import PriorAdapter
from mmists_jax.models.mmists.alignment import Alignment
from mmists_jax.models.mmists.gate import Gate
from mmists_jax.models.mmists.inputs import Batch, Output, Sequences, Tokens
from mmists_jax.models.mmists.predictor import Predictor
from mmists_jax.models.mmists.qbe import QBE
from mmists_jax.models.mmists.summary_embedding import SummaryEmbedding
from mmists_jax.models.mmists.temporal_encoder import TemporalEncoder
from mmists_jax.models.mmists.variable_encoder import VariableEncoder
from mmists_jax.models.time_embedding import TimeEmbedding
from mmists_jax.runtime.devices import Tensor, has_native_bfloat16

# Past this, a batch's attention across variables overflows a CPU's cache. Taking samples in turn,
# and recomputing for the gradient, is then much faster.
MAX_BATCHED_VARIABLE_COUNT = 128


class MMISTS(nnx.Module):
    """Maps a `Batch` to an `Output`.

    Args:
        config: The architecture.
        example_batch: Gives the input widths. Without tokens there is no MLLM branch, and with
            the prior's forecasts the predictor is a `PriorAdapter`.
        random: Draws the initial weights.
    """

    def __init__(
        self, config: ModelConfig, example_batch: Batch, random: np.random.Generator
    ) -> None:
        on_cpu = jax.default_backend() == "cpu"
        default_dtype = "bfloat16" if has_native_bfloat16() else "float32"
        dtype = jnp.dtype(default_dtype if config.precision == "auto" else config.precision)
        factory = LayerFactory(config.width, config.heads, dtype, random)
        _, variables, summary = example_batch.summary.shape
        self.is_sequential = on_cpu and variables > MAX_BATCHED_VARIABLE_COUNT

        self.time_embedding = TimeEmbedding(factory)
        self.variable_embedding = factory.create_parameter(variables, factory.width, scale=0.5)
        self.temporal_encoder = TemporalEncoder(
            factory, example_batch.buckets[0].values.shape[2], config.temporal_layers
        )
        if summary:
            self.summary_embedding = SummaryEmbedding(factory, variables, summary)
        if example_batch.context.shape[1]:
            self.context_embedding = factory.create_linear(example_batch.context.shape[1], gain=0.5)
        self.variable_encoder = VariableEncoder(factory, config.variable_layers)
        feature_count = example_batch.queries.features.shape[1]
        anchor_count = example_batch.anchors.shape[2]
        self.predictor = (
            Predictor(factory, feature_count, anchor_count, config.distribution)
            if example_batch.queries.prior is None
            else PriorAdapter(factory, example_batch.queries, anchor_count)
        )
        if example_batch.tokens is not None:
            self.qbe = QBE(
                factory, variables, example_batch.tokens.states.shape[2], config.qbe_layers
            )
        self.aligns = config.alignment
        if example_batch.tokens is not None and self.aligns:
            self.alignment = Alignment(factory)
            self.gate = Gate(factory)

    def __call__(self, batch: Batch) -> Output:
        """Encodes the series, fuses in any MLLM tokens, and forecasts each query."""
        chex.assert_equal_shape_prefix([batch.slot, batch.summary, batch.anchors], 2)
        chex.assert_equal_shape_prefix(jax.tree.leaves(batch.queries), 1)
        h = self.encode_series(batch)
        gate = None
        alignment = None
        if batch.tokens is not None:
            token_sample_count = len(batch.tokens.mask)
            h_ists = h[:token_sample_count]
            h_mm = self.encode_tokens(batch.tokens)
            has_tokens = jnp.any(batch.tokens.mask, axis=1)
            if self.aligns:
                aligned, alignment = self._map_samples(self.alignment, h_ists, h_mm)
                gate = self.gate(batch.statistics[:token_sample_count]) * has_tokens[:, None]
                fused = (1 - gate[..., None]) * h_ists + gate[..., None] * aligned
            else:
                fused = h_ists + has_tokens[:, None, None] * h_mm
            h = jnp.concatenate([fused, h[token_sample_count:]])
        cells = batch.slot.size
        point, knots = self.predictor(
            h.reshape(cells, -1),
            self.time_embedding(batch.queries.time),
            batch.anchors.reshape(cells, batch.anchors.shape[2]),
            batch.queries,
        )
        return Output(point, knots, gate, alignment)

    def encode_series(self, batch: Batch) -> Float[Array, "samples variables width"]:
        """Returns H_ists: the temporal encoder, then the variable encoder."""
        h = jnp.concatenate([self._encode_bucket(bucket) for bucket in batch.buckets])[batch.slot]
        h += self.variable_embedding[...][None]
        if batch.summary.shape[2]:
            h += self.summary_embedding(batch.summary)
        if batch.context.shape[1]:
            h += self.context_embedding(batch.context)[:, None]
        encoder = self.variable_encoder
        return self._map_samples(encoder, h) if self.is_sequential else encoder(h)

    def encode_tokens(self, tokens: Tokens) -> Float[Array, "token_samples variables width"]:
        """Returns H_mm: the QBE's embedding of the MLLM's tokens, for each variable."""
        # A small MLLM reads little of a note's age from its digits, so its time is added here.
        time_embedding = self.time_embedding(tokens.time) * tokens.is_note[..., None]
        return self._map_samples(self.qbe, tokens.states, time_embedding, tokens.mask)

    def _map_samples(self, part: Callable[..., Any], *arrays: Tensor) -> Any:
        if self.is_sequential:
            return jax.lax.map(jax.checkpoint(lambda sample_arrays: part(*sample_arrays)), arrays)
        return jax.vmap(part)(*arrays)

    def _encode_bucket(self, bucket: Sequences) -> Float[Array, "sequences width"]:
        prompts = self.variable_embedding[...][bucket.variable]
        phi = self.time_embedding(bucket.time)
        return self.temporal_encoder(prompts, phi, bucket.values, bucket.mask)
