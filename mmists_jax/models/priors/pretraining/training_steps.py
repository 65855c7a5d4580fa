"""The compiled programs of pretraining, which generate batches and update the weights."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from mmists_jax.models.priors.long_context.context import CONTEXT_LENGTHS
from mmists_jax.models.priors.long_context.context_network import build_pure_network
from mmists_jax.models.priors.pretraining.generator import (
    SERIES_PER_TABLE,
    Examples,
    generate_tables,
)
from mmists_jax.models.priors.pretraining.losses import compute_losses
from mmists_jax.models.priors.weights import Parameters
from mmists_jax.runtime.devices import get_compiler_options, has_native_bfloat16

# One call generates whole tables, and gives each of its steps one series of every table.
STEPS_PER_CALL = SERIES_PER_TABLE
BATCH_FRACTIONS = dict(zip(CONTEXT_LENGTHS, (0.375, 0.3125, 0.3125), strict=True))
WEIGHT_DECAY = 0.03
COPULA_WEIGHT = 0.02

State = tuple[Parameters, optax.OptState]


class TrainingSteps:
    """Trains a network of one size on generated batches of `batch_size` series."""

    def __init__(self, width: int, layer_count: int, batch_size: int) -> None:
        dtype = jnp.bfloat16 if has_native_bfloat16() else jnp.float32
        self._network = build_pure_network(width, layer_count, dtype)
        self._optimiser = _build_optimiser(self._network.initial)
        self.table_counts = {
            length: math.ceil(fraction * batch_size) for length, fraction in BATCH_FRACTIONS.items()
        }

    def create_state(self, parameters: Parameters) -> State:
        """Returns `parameters` with a new optimiser state."""
        return parameters, jax.jit(self._optimiser.init)(parameters)

    def run_steps(
        self, state: State, key: PRNGKeyArray, rates: Float[np.ndarray, " steps"]
    ) -> tuple[State, Float[Array, "steps lengths"]]:
        """Takes `STEPS_PER_CALL` steps, and consumes `state`. Also returns the pinball losses."""
        return self._programs[-1](state, self.generate_batches(key), rates)

    def generate_batches(self, key: PRNGKeyArray) -> list[Examples]:
        """Returns arrays with the leading axes (steps, series), for each context length."""
        generators = self._programs[:-1]
        keys = jax.random.split(key, len(generators))
        return [generate(key) for generate, key in zip(generators, keys, strict=True)]

    @functools.cached_property
    def _programs(self) -> list[jax.stages.Compiled]:
        """A generator for each context length, then the steps. They compile concurrently."""
        jit = functools.partial(jax.jit, compiler_options=get_compiler_options())
        generate = jit(generate_tables, static_argnums=(1, 2))
        state = jax.eval_shape(self.create_state, self._network.initial)
        rates = np.zeros(STEPS_PER_CALL, np.float32)
        batches = []
        futures = []
        with ThreadPoolExecutor() as pool:
            for length, table_count in self.table_counts.items():
                lowered = generate.lower(jax.random.key(0), table_count, length)
                batches.append(lowered.out_info)
                futures.append(pool.submit(lowered.compile))
            lowered = jit(self._update_state, donate_argnums=0).lower(state, batches, rates)
            futures.append(pool.submit(lowered.compile))
        return [future.result() for future in futures]

    def _update_state(
        self, state: State, batches: list[Examples], rates: Float[Array, " steps"]
    ) -> tuple[State, Float[Array, "steps lengths"]]:
        def run_step(state: State, inputs: tuple[list[Examples], Array]) -> tuple[State, Array]:
            parameters, moments = state
            batch, rate = inputs
            gradient, losses = jax.grad(self._compute_loss, has_aux=True)(parameters, batch)
            # One generated series that overflows float32 must not end the run.
            gradient = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), gradient)
            updates, moments = self._optimiser.update(gradient, moments, parameters)
            return (optax.tree.add_scale(parameters, rate, updates), moments), losses

        return jax.lax.scan(run_step, state, (batches, rates))

    def _compute_loss(
        self, parameters: Parameters, batch: list[Examples]
    ) -> tuple[Float[Array, ""], Float[Array, " lengths"]]:
        """Returns the total loss, and the mean pinball loss of each context length."""
        network = self._network.build_model(parameters)
        compute_part = jax.vmap(lambda example: compute_losses(network(example.context), example))
        parts = [compute_part(part) for part in batch]
        pinball, copula = jnp.concatenate(parts).mean(axis=0)
        return pinball + COPULA_WEIGHT * copula, jnp.stack([part[:, 0].mean() for part in parts])


def _build_optimiser(parameters: Parameters) -> optax.GradientTransformation:
    """Muon for the hidden matrices, and Adam for the rest. The learning rate is applied later."""
    labels = {
        name: "muon" if array.ndim == 2 and min(array.shape) >= 48 else "adam"
        for name, array in parameters.items()
    }
    muon = optax.contrib.muon(1.0, weight_decay=WEIGHT_DECAY, consistent_rms=0.25)
    optimiser = optax.partition({"muon": muon, "adam": optax.adam(1.0, b2=0.98)}, labels)
    return optax.chain(optax.clip_by_global_norm(1.0), optimiser)
