"""The query-based extractor: a sample's MLLM tokens become H_mm, one embedding per variable."""

import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import MLP, Attention, LayerFactory, normalise_rms
from mmists_jax.runtime.devices import Tensor


class QBELayer(nnx.Module):
    """Self-attention among the queries, cross-attention to the tokens, and a feed-forward block."""

    def __init__(self, factory: LayerFactory) -> None:
        self.self_attention = Attention(factory)
        self.cross_attention = Attention(factory)
        self.feed_forward = MLP(factory, factory.width, 2 * factory.width, factory.width)

    def __call__(
        self,
        queries: Float[Array, "variables width"],
        tokens: Float[Array, "tokens width"],
        mask: Bool[Tensor, " tokens"],
    ) -> Float[Array, "variables width"]:
        """Returns `queries`, updated from the `tokens` that `mask` marks."""
        normal = normalise_rms(queries)
        queries = queries + self.self_attention(normal, normal)[0]
        queries = queries + self.cross_attention(normalise_rms(queries), tokens, mask)[0]
        return queries + self.feed_forward(normalise_rms(queries))


class QBE(nnx.Module):
    """Projects one sample's tokens to the model's width, and reads them with learned queries."""

    def __init__(self, factory: LayerFactory, variables: int, mllm_width: int, layers: int) -> None:
        self.projection = factory.create_linear(mllm_width)
        self.variables = variables
        if layers:
            self.queries = factory.create_parameter(variables, factory.width, scale=0.5)
        self.layers = nnx.data([QBELayer(factory) for _ in range(layers)])

    def __call__(
        self,
        tokens: Float[Tensor, "tokens mllm_width"],
        time_embedding: Float[Array, "tokens width"],
        mask: Bool[Tensor, " tokens"],
    ) -> Float[Array, "variables width"]:
        """Returns one sample's H_mm. `mask` is False for padding, which follows the tokens."""
        projected = normalise_rms(self.projection(tokens)) + time_embedding
        if not self.layers:  # the paper's variant without a QBE: every variable gets the last token
            return jnp.tile(projected[mask.sum() - 1], (self.variables, 1))
        queries = self.queries[...]
        for layer in self.layers:
            queries = layer(queries, projected, mask)
        return queries
