"""Random variates for the generator, by name."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

Scalar = float | Array
Shape = tuple[int, ...]
SCALAR_POOL_SIZE = 320


class Random:
    """Scalars come from one pooled draw, since each separate draw lengthens compilation."""

    def __init__(self, key: PRNGKeyArray) -> None:
        self._key, pool_key = jax.random.split(key)
        self._scalars = iter(jax.random.uniform(pool_key, (SCALAR_POOL_SIZE,)))
        self._draw_count = 0

    def draw_uniform(self, low: Scalar = 0.0, high: Scalar = 1.0, shape: Shape = ()) -> Array:
        if not shape:
            return low + (high - low) * next(self._scalars)
        self._draw_count += 1
        key = jax.random.fold_in(self._key, self._draw_count)
        return low + (high - low) * jax.random.uniform(key, shape)

    def draw_log_uniform(self, low: Scalar, high: Scalar, shape: Shape = ()) -> Array:
        return jnp.exp(self.draw_uniform(jnp.log(low), jnp.log(high), shape))

    def draw_normal(self, shape: Shape = ()) -> Array:
        return 2**0.5 * jax.lax.erf_inv(self.draw_uniform(-0.999999, 0.999999, shape))

    def draw_bernoulli(self, probability: Scalar, shape: Shape = ()) -> Array:
        return self.draw_uniform(shape=shape) < probability

    def draw_index(self, *weights: float) -> Array:
        return (self.draw_uniform(0, sum(weights)) >= jnp.cumsum(jnp.array(weights[:-1]))).sum()


def solve_recurrence(
    decay: Float[Array, "*batch points"], forcing: Float[Array, "*batch points"]
) -> Float[Array, "*batch points"]:
    """Returns x, where x[i] = decay[i] * x[i - 1] + forcing[i] and x[-1] = 0."""

    def advance_state(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        state = inputs[0] * state + inputs[1]
        return state, state

    return jax.lax.scan(advance_state, jnp.zeros(decay.shape[:-1]), (decay.T, forcing.T))[1].T
