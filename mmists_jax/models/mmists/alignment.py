"""The series features attend to the multimodal ones."""

from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import Attention, LayerFactory, normalise_rms


class Alignment(nnx.Module):
    """Returns A = attention(H_ists, H_mm), and the attention weights averaged over the heads."""

    def __init__(self, factory: LayerFactory) -> None:
        # Initialised near zero: early noise would drive the gate to 0 before the QBE is trained.
        self.attention = Attention(factory, gain=0.05)

    def __call__(
        self, h_ists: Float[Array, "variables width"], h_mm: Float[Array, "variables width"]
    ) -> tuple[Float[Array, "variables width"], Float[Array, "variables variables"]]:
        aligned, weights = self.attention(normalise_rms(h_ists), normalise_rms(h_mm))
        return aligned, weights.mean(axis=0)
