"""A Transformer over one variable's history, prefixed with that variable's prompt token.

It processes most of a batch's tokens, so its operations are ordered to minimise the cost per token.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import (
    Attention,
    LayerFactory,
    TransformerLayer,
    apply_affine,
    compute_einsum,
    normalise_rms,
)
from mmists_jax.runtime.devices import Tensor


class TemporalEncoder(nnx.Module):
    """Encodes each history as one vector, h[n]."""

    def __init__(self, factory: LayerFactory, inputs: int, layers: int) -> None:
        self.value_embedding = factory.create_linear(inputs)
        self.layers = nnx.data([TransformerLayer(factory) for _ in range(layers)])

    def __call__(
        self,
        prompt: Float[Array, "sequences width"],
        phi: Float[Array, "sequences length width"],
        values: Float[Tensor, "sequences length inputs"],
        mask: Bool[Tensor, "sequences length"],
    ) -> Float[Array, "sequences width"]:
        """Returns the mean of the outputs at the prompt token and the valid positions.

        Args:
            prompt: The embedding of each sequence's variable.
            phi: The time embedding of each token.
            values: The features of each token's observations.
            mask: False for padding.
        """
        z = mask[..., None] * phi + self.value_embedding(values)
        z = jnp.concatenate([prompt[:, None], z], axis=1)
        valid = jnp.concatenate([jnp.ones((len(mask), 1), bool), mask], axis=1)
        for layer in self.layers:
            z += _attend_with_one_head(layer.attention, normalise_rms(z), valid)
            hidden = jax.nn.relu(layer.feed_forward.hidden(normalise_rms(z)))
            if layer is self.layers[-1]:  # all that follows is linear, so the mean can come first
                fraction = (valid / valid.sum(axis=1, keepdims=True))[..., None]
                z = (z * fraction).sum(axis=1)
                hidden = (hidden * fraction).sum(axis=1)
            z += layer.feed_forward.output(hidden)
        return z


def _attend_with_one_head(
    attention: Attention,
    x: Float[Array, "sequences length width"],
    valid: Bool[Array, "sequences length"],
) -> Float[Array, "sequences length width"]:
    """With one head, the key matrix folds into the query's, and the value's into the output's."""
    query = attention.query
    value = attention.value
    output = attention.output
    dtype = attention.dtype
    keys = attention.key_kernel[...].T * x.shape[2] ** -0.5
    projected_queries = apply_affine(
        x, _fold_matrices(query.kernel[...], keys), _fold_matrices(query.bias[...], keys), dtype
    )
    scores = compute_einsum("sqd,skd->sqk", projected_queries, x, dtype)
    scores = jnp.where(valid[:, None], scores, -1e9)
    mixed = compute_einsum("sqk,skd->sqd", jax.nn.softmax(scores), x, dtype)
    kernel = _fold_matrices(value.kernel[...], output.kernel[...])
    return apply_affine(mixed, kernel, output(value.bias[...]), dtype)


def _fold_matrices(
    first: Float[Array, "*rows width"], second: Float[Array, "width width"]
) -> Float[Array, "*rows width"]:
    return jnp.matmul(first, second, precision="highest")
