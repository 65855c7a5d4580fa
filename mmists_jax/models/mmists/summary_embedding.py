"""Not in the paper: embeds each history's statistics with shared and per-variable weights."""

from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import LayerFactory, compute_einsum
from mmists_jax.runtime.devices import Tensor


class SummaryEmbedding(nnx.Module):
    """The sum of a linear map that all variables share and one for each variable."""

    def __init__(self, factory: LayerFactory, variables: int, features: int) -> None:
        self.shared = factory.create_linear(features)
        self.own_kernel = factory.create_parameter(
            variables, features, factory.width, scale=0.3 * features**-0.5
        )
        self.dtype = factory.dtype

    def __call__(
        self, summary: Float[Tensor, "samples variables features"]
    ) -> Float[Array, "samples variables width"]:
        """Returns the term that `summary` adds to each variable's features."""
        shared = self.shared(summary)
        return shared + compute_einsum("bnf,nfd->bnd", summary, self.own_kernel[...], self.dtype)
