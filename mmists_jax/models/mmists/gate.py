"""The weight of the MLLM's features for each variable, from its history's statistics."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import MLP, LayerFactory
from mmists_jax.runtime.devices import Tensor


class Gate(nnx.Module):
    """An MLP on a history's mean, spread, missing rate and count."""

    def __init__(self, factory: LayerFactory) -> None:
        self.mlp = MLP(factory, 4, 16, 1, gain=0.1)

    def __call__(self, statistics: Float[Tensor, "*cells 4"]) -> Float[Array, "*cells"]:
        """The multimodal weight. The series' weight is one minus this."""
        return jax.nn.sigmoid(self.mlp(statistics)[..., 0])
