"""phi(t): one linear and width - 1 sinusoidal functions of time, all learned."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import LayerFactory
from mmists_jax.runtime.devices import Tensor


def _fit_sine() -> list[float]:
    turns = 0.5 * np.cos(np.linspace(0, np.pi, 200))
    powers = turns[:, None] ** np.arange(1, 13, 2)[None]
    return list(map(float, np.linalg.lstsq(powers, np.sin(2 * np.pi * turns))[0]))


_SINE = _fit_sine()


@jax.custom_jvp
def compute_sine(x: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """sin(x) to float32's accuracy, as a polynomial: XLA's own is not vectorised on a CPU."""
    turns = x / (2 * np.pi)
    turns = turns - jnp.round(turns)
    total = jnp.zeros_like(x)
    for coefficient in reversed(_SINE):
        total = total * turns**2 + coefficient
    return total * turns


# Differentiating the polynomial would store every term of it.
compute_sine.defjvps(lambda tangent, _, x: tangent * compute_sine(x + np.pi / 2))


class TimeEmbedding(nnx.Module):
    """Embeds times that are measured from the origin, in units of the window's length."""

    def __init__(self, factory: LayerFactory) -> None:
        # A window has length 1, so the frequencies range from near-linear to five cycles in it.
        frequency = np.geomspace(1, 30, factory.width, dtype=np.float32)
        self.frequency = nnx.Param(jax.device_put(frequency))
        self.phase = factory.create_parameter(factory.width, scale=np.pi / 2)

    def __call__(self, time: Float[Tensor, "*times"]) -> Float[Array, "*times width"]:
        """Returns phi(t) for each entry of `time`. Its first component is the linear one."""
        angle = time.reshape(-1, 1) * self.frequency[...][None] + self.phase[...][None]
        phi = jnp.where(jnp.arange(angle.shape[1])[None] == 0, angle, compute_sine(angle))
        return phi.reshape(*time.shape, angle.shape[1])
