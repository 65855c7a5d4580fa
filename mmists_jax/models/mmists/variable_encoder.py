"""A Transformer across one sample's variables. Its output is H_ists."""

from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import LayerFactory, TransformerLayer


class VariableEncoder(nnx.Module):
    """`layers` Transformer layers, in which each variable is one token."""

    def __init__(self, factory: LayerFactory, layers: int) -> None:
        self.layers = nnx.data([TransformerLayer(factory) for _ in range(layers)])

    def __call__(
        self, h: Float[Array, "*samples variables width"]
    ) -> Float[Array, "*samples variables width"]:
        """Returns H_ists, in which each variable has attended to the others of its sample."""
        for layer in self.layers:
            h = layer(h)
        return h
