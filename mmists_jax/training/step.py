"""The jit-compiled steps: the gradient, the update, and a running average of the weights."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from mmists_jax.config import TrainConfig
from mmists_jax.models.mmists.network import Ensemble, Network, map_members
from mmists_jax.runtime.devices import Tensor
from mmists_jax.training.dispatch import StepInput
from mmists_jax.training.loss import LossWeights, compute_loss
from mmists_jax.training.optimiser import build_optimiser

# The averaged weights span about this fraction of the steps so far.
AVERAGED_FRACTION = 0.1


class TrainState(NamedTuple):
    """What a step updates. Each array's first axis is the members, which share only batches."""

    weights: Ensemble
    average: Ensemble  # what is scored and kept
    optimiser: optax.OptState
    step_count: Float[Tensor, " members"]


Steps = Callable[..., tuple[TrainState, Array]]
"""Runs the first `step_count` steps of a stack. Returns the new state and the summed loss."""


def make_steps(
    network: Network, config: TrainConfig, pinball_weight: float, initial: Ensemble
) -> tuple[TrainState, Steps]:
    """Returns the state before the first step, and the compiled function that advances it."""
    init_moments = jax.vmap(build_optimiser(network, config.weight_decay).init)
    moments = network.share_program(
        "moments", lambda: jax.device_get(jax.jit(init_moments)(network.initial))
    )
    loss_settings = config.huber, config.absolute_error, pinball_weight
    name = "steps", config.weight_decay, loss_settings, optax.__version__
    replicated = network.devices.replicated
    split = StepInput.get_sharding(network.devices)
    shardings = replicated, split, replicated, replicated, replicated
    steps = network.compile_program(name, build_steps(network, config, pinball_weight), *shardings)
    return TrainState(initial, initial, moments, np.zeros(len(initial), np.float32)), steps


def build_steps(network: Network, config: TrainConfig, pinball_weight: float) -> Steps:
    """Returns the uncompiled function of `make_steps`."""
    optimiser = build_optimiser(network, config.weight_decay)

    def run_step(
        state: TrainState, step_input: StepInput, learning_rate: Array, loss_weights: LossWeights
    ) -> tuple[TrainState, Array]:
        loss, gradient = jax.value_and_grad(
            lambda weights: compute_loss(
                network.apply_model(weights, step_input.batch),
                step_input.targets,
                loss_weights,
                config,
                pinball_weight,
            )
        )(state.weights)
        direction, moments = optimiser.update(gradient, state.optimiser, state.weights)
        weights = state.weights - learning_rate * direction
        fraction = 1 / (1 + AVERAGED_FRACTION * state.step_count)
        average = optax.incremental_update(weights, state.average, fraction)
        return TrainState(weights, average, moments, state.step_count + 1), loss

    def run_steps(
        state: TrainState,
        step_inputs: StepInput,
        learning_rates: Array,
        step_count: Array,
        loss_weights: LossWeights,
    ) -> tuple[TrainState, Array]:
        def advance_state(
            index: Array, carried: tuple[TrainState, Array]
        ) -> tuple[TrainState, Array]:
            step_input, learning_rate = jax.tree.map(
                lambda stack: stack[index], (step_inputs, learning_rates)
            )
            state, losses = map_members(
                lambda member: run_step(member, step_input, learning_rate, loss_weights),
                carried[0],
            )
            return state, carried[1] + losses.mean()

        return jax.lax.fori_loop(0, step_count, advance_state, (state, jnp.zeros(())))

    return run_steps
