"""The standard pieces that the method's parts are made of."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Bool, Float

from mmists_jax.runtime.devices import Tensor


@dataclasses.dataclass(frozen=True)
class LayerFactory:
    """What every part needs to build its layers."""

    width: int
    heads: int
    dtype: Any  # of matrix products; all else is float32
    # NumPy draws the first weights, since JAX would compile a generator for each shape.
    random: np.random.Generator

    def create_parameter(self, *shape: int, scale: float) -> nnx.Param:
        """Draws from a normal distribution with standard deviation `scale`."""
        return nnx.Param(jax.device_put(self.random.normal(0, scale, shape).astype(np.float32)))

    def create_linear(self, inputs: int, outputs: int | None = None, gain: float = 1.0) -> "Linear":
        """`outputs` defaults to the model's width."""
        return Linear(self, inputs, outputs or self.width, gain)


class Linear(nnx.Module):
    """An affine map of the last axis. The initial kernel scales its input by about `gain`."""

    def __init__(self, factory: LayerFactory, inputs: int, outputs: int, gain: float) -> None:
        self.kernel = factory.create_parameter(inputs, outputs, scale=gain / np.sqrt(inputs))
        self.bias = factory.create_parameter(outputs, scale=0)
        self.dtype = factory.dtype

    def __call__(self, x: Float[Tensor, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """Returns `x @ kernel + bias`, in float32."""
        return apply_affine(x, self.kernel[...], self.bias[...], self.dtype)


def apply_affine(
    x: Float[Tensor, "*batch inputs"],
    kernel: Float[Array, "inputs outputs"],
    bias: Float[Array, " outputs"] | None,
    dtype: Any,
) -> Float[Array, "*batch outputs"]:
    """`x @ kernel + bias`, with the product in `dtype`."""
    # With one axis of rows, XLA computes the kernel's gradient without a transposed copy.
    y = compute_einsum("ni,io->no", x.reshape(-1, len(kernel)), kernel, dtype)
    return (y if bias is None else y + bias[None]).reshape(*x.shape[:-1], kernel.shape[1])


def compute_einsum(spec: str, a: Tensor, b: Tensor, dtype: Any) -> Array:
    """Multiplies in `dtype`, and returns float32."""
    # Unless told otherwise, accelerators round the factors of a float32 product.
    precision = "highest" if dtype == jnp.float32 else None
    product = jnp.einsum(spec, a.astype(dtype), b.astype(dtype), precision=precision)
    return product.astype(jnp.float32)


def normalise_rms(x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
    """RMS normalisation. It has no weights, since a linear layer always follows."""
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + 1e-6)


def compute_asinh(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """Returns asinh(x), from operations that XLA vectorises on a CPU.

    Unlike `data.histories.compute_asinh`, it saturates at |x| = 1e6, so it cannot overflow.
    """
    x = x.clip(-1e6, 1e6)
    return jnp.sign(x) * jnp.log(abs(x) + jnp.sqrt(x * x + 1))


class MLP(nnx.Module):
    """Two linear layers with a ReLU between them. `gain` is the second layer's."""

    def __init__(
        self, factory: LayerFactory, inputs: int, hidden: int, outputs: int, gain: float = 0.5
    ) -> None:
        self.hidden = factory.create_linear(inputs, hidden)
        self.output = factory.create_linear(hidden, outputs, gain)

    def __call__(self, x: Float[Tensor, "*batch inputs"]) -> Float[Array, "*batch outputs"]:
        """Applies both layers to the last axis of `x`."""
        return self.output(jax.nn.relu(self.hidden(x)))


class Attention(nnx.Module):
    """Multi-head attention. `gain` is that of the output layer."""

    def __init__(self, factory: LayerFactory, gain: float = 0.5) -> None:
        self.query = factory.create_linear(factory.width)
        self.value = factory.create_linear(factory.width)
        # A bias on the keys would cancel in the softmax.
        self.key_kernel = factory.create_parameter(
            factory.width, factory.width, scale=factory.width**-0.5
        )
        self.output = factory.create_linear(factory.width, gain=gain)
        self.heads = factory.heads
        self.dtype = factory.dtype

    def __call__(
        self,
        x: Float[Array, "*batch queries width"],
        memory: Float[Array, "*batch keys width"],
        mask: Bool[Tensor, " keys"] | None = None,
    ) -> tuple[Float[Array, "*batch queries width"], Float[Array, "*batch heads queries keys"]]:
        """Attends from `x` to the keys of `memory` that `mask` marks, or by default to all.

        Returns the output and each head's attention weights.
        """
        keys = apply_affine(memory, self.key_kernel[...], None, self.dtype)
        q, k, v = (
            part.reshape(*part.shape[:-1], self.heads, -1)
            for part in (self.query(x), keys, self.value(memory))
        )
        scores = compute_einsum("...qhd,...khd->...hqk", q, k, self.dtype) * q.shape[-1] ** -0.5
        if mask is not None:
            scores = jnp.where(jnp.broadcast_to(mask, scores.shape), scores, -1e9)
        weights = jax.nn.softmax(scores)
        mixed = compute_einsum("...hqk,...khd->...qhd", weights, v, self.dtype)
        return self.output(mixed.reshape(x.shape)), weights


class TransformerLayer(nnx.Module):
    """Self-attention and a feed-forward block, each pre-normalised and residual."""

    def __init__(self, factory: LayerFactory) -> None:
        self.attention = Attention(factory)
        self.feed_forward = MLP(factory, factory.width, 2 * factory.width, factory.width)

    def __call__(self, x: Float[Array, "*batch width"]) -> Float[Array, "*batch width"]:
        """Transforms `x`, whose last two axes are the tokens and the width."""
        normal = normalise_rms(x)
        x = x + self.attention(normal, normal)[0]
        return x + self.feed_forward(normalise_rms(x))
