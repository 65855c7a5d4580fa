"""The series features attend to the multimodal ones."""

from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import Attention, LayerFactory, normalise_rms


class Alignment(nnx.Module):
    """Cross-attention from each variable's H_ists to the H_mm of all variables."""

    def __init__(self, factory: LayerFactory) -> None:
        # Initialised near zero: early noise would drive the gate to 0 before the QBE is trained.
        self.attention = Attention(factory, gain=0.05)

    def __call__(
        self, h_ists: Float[Array, "variables width"], h_mm: Float[Array, "variables width"]
    ) -> tuple[Float[Array, "variables width"], Float[Array, "variables variables"]]:
        """Returns one sample's aligned features A, and the weights averaged over the heads."""
        aligned, weights = self.attention(normalise_rms(h_ists), normalise_rms(h_mm))
        return aligned, weights.mean(axis=0)
