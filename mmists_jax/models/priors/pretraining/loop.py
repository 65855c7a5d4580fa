"""The pretraining loop. Its batches depend only on the seed and the step, so it resumes."""

import dataclasses
import json
import logging
import math
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from mmists_jax.errors import InputError
from mmists_jax.models.layers import compute_asinh
from mmists_jax.models.priors.pretraining.generator import (
    SERIES_PER_TABLE,
    Examples,
    generate_tables,
)
from mmists_jax.models.priors.series import MAX_HISTORY_LENGTH
from mmists_jax.models.priors.weights import Parameters, read_arrays, write_arrays
from mmists_jax.models.priors.window_network import Prior, build_pure_prior
from mmists_jax.models.pure import PureModule
from mmists_jax.models.quantiles import compute_knot_loss
from mmists_jax.runtime.devices import get_compiler_options, has_native_bfloat16

log = logging.getLogger("mmists")

# One call generates whole tables, and gives each of its steps one series of every table.
STEPS_PER_CALL = SERIES_PER_TABLE
BATCH_FRACTIONS = {16: 0.375, 64: 0.375, MAX_HISTORY_LENGTH: 0.25}  # by history length
LEARNING_RATE, WEIGHT_DECAY, WARM_UP_STEP_COUNT, DECAY_FRACTION = 2e-3, 0.03, 200, 0.7
CHECKPOINT_INTERVAL_SECONDS = 60

State = tuple[Parameters, optax.OptState]


@dataclasses.dataclass(frozen=True)
class PretrainingConfig:
    seed: int
    step_count: int
    batch_size: int
    width: int
    layer_count: int
    init_from: Path | None = None


def pretrain_prior(config: PretrainingConfig, path: Path, provenance: dict[str, str]) -> None:
    """Writes float16 weights to `path`. An interrupted run resumes from a checkpoint beside it."""
    dtype = jnp.bfloat16 if has_native_bfloat16() else jnp.float32
    function = build_pure_prior(config.width, config.layer_count, dtype, config.seed)
    optimiser = _build_optimiser(function.initial)
    settings = {name: str(value) for name, value in dataclasses.asdict(config).items()}
    checkpoint = path.with_name(f"{path.name}.checkpoint")
    parameters = function.initial
    if config.init_from is not None:
        parameters, origin = _read_initial_parameters(config.init_from, parameters)
        settings["init_from"] = json.dumps(origin, sort_keys=True)
    state = parameters, jax.jit(optimiser.init)(parameters)
    state, step = _restore_state(checkpoint, state, settings)
    options = get_compiler_options()
    generate_batches = jax.jit(_generate_batches, static_argnums=1, compiler_options=options)
    run_steps = jax.jit(
        _build_steps(function, optimiser), donate_argnums=0, compiler_options=options
    )

    losses, next_save = [], time.monotonic()
    while step < config.step_count:
        steps = step + np.arange(STEPS_PER_CALL, dtype=np.float32)
        decay = (1 - steps / config.step_count) / DECAY_FRACTION
        rates = LEARNING_RATE * np.minimum((steps + 1) / WARM_UP_STEP_COUNT, decay).clip(0, 1)
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        state, loss = run_steps(state, generate_batches(key, config.batch_size), rates)
        losses.append(float(loss))
        step += STEPS_PER_CALL
        if time.monotonic() >= next_save or step >= config.step_count:
            log.info(f"Step {step:,} of {config.step_count:,}: loss {np.mean(losses):.4f}")
            leaves = {str(index): np.asarray(x) for index, x in enumerate(jax.tree.leaves(state))}
            write_arrays(checkpoint, leaves | {"step": np.array(step)}, settings)
            losses, next_save = [], time.monotonic() + CHECKPOINT_INTERVAL_SECONDS
    weights = {name: np.asarray(array, np.float16) for name, array in state[0].items()}
    write_arrays(path, weights, settings | provenance | {"hardware": jax.devices()[0].device_kind})
    checkpoint.unlink()


def compute_loss(model: Prior, examples: Examples) -> Float[Array, ""]:
    """The pinball loss of one series, weighted so that predictable series count too."""
    series = examples.series
    output = model(series)
    target = compute_asinh((examples.target - output.center) / output.scale)
    # The weight depends on the inputs alone, which keeps the loss a proper scoring rule.
    width = jax.lax.stop_gradient(output.knots[:, -2] - output.knots[:, 1]).mean()
    weight = jnp.where(series.table.row_count > 0, (width / 3 + 0.03) ** -0.6, 0)
    return weight * compute_knot_loss(output.knots, target).mean()


def _generate_batches(key: PRNGKeyArray, batch_size: int) -> list[Examples]:
    """Returns one array of shape (STEPS_PER_CALL, series, ...) for each history length."""
    tables = [
        generate_tables(jax.random.fold_in(key, length), math.ceil(fraction * batch_size), length)
        for length, fraction in BATCH_FRACTIONS.items()
    ]
    return jax.tree.map(lambda x: x.swapaxes(0, 1), tables)


def _build_optimiser(parameters: Parameters) -> optax.GradientTransformation:
    """Muon for the hidden matrices, and Adam for the rest. The learning rate is applied later."""
    labels = {
        name: "muon" if array.ndim == 2 and min(array.shape) >= 48 else "adam"
        for name, array in parameters.items()
    }
    muon = optax.contrib.muon(1.0, weight_decay=WEIGHT_DECAY, consistent_rms=0.25)
    optimiser = optax.partition({"muon": muon, "adam": optax.adam(1.0, b2=0.98)}, labels)
    return optax.chain(optax.clip_by_global_norm(1.0), optimiser)


def _build_steps(
    function: PureModule[Prior], optimiser: optax.GradientTransformation
) -> Callable[..., Any]:
    def compute_batch_loss(parameters: Parameters, batch: list[Examples]) -> Float[Array, ""]:
        model = function.build_model(parameters)
        losses = [jax.vmap(lambda one: compute_loss(model, one))(part) for part in batch]
        return jnp.concatenate(losses).mean()

    def run_step(state: State, inputs: tuple[list[Examples], Array]) -> tuple[State, Array]:
        (parameters, moments), (batch, rate) = state, inputs
        loss, gradient = jax.value_and_grad(compute_batch_loss)(parameters, batch)
        # One generated series that overflows float32 must not end the run.
        gradient = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), gradient)
        updates, moments = optimiser.update(gradient, moments, parameters)
        return (jax.tree.map(lambda x, dx: x + rate * dx, parameters, updates), moments), loss

    def run_steps(state: State, batches: list[Examples], rates: Array) -> tuple[State, Array]:
        state, losses = jax.lax.scan(run_step, state, (batches, rates))
        return state, jnp.nanmean(losses)

    return run_steps


def _read_initial_parameters(path: Path, like: Parameters) -> tuple[Parameters, dict[str, str]]:
    """Returns the parameters of earlier weights, and the metadata of how those were made."""
    arrays, metadata = read_arrays(path)
    if jax.tree.map(np.shape, arrays) != jax.tree.map(np.shape, like):
        raise InputError(f"{path} holds no weights of this --width and --layer-count")
    return {name: arrays[name].astype(np.float32) for name in like}, metadata


def _restore_state(checkpoint: Path, state: State, settings: dict[str, str]) -> tuple[State, int]:
    if not checkpoint.exists():
        return state, 0
    arrays, stored_settings = read_arrays(checkpoint)
    if stored_settings != settings:
        raise InputError(f"{checkpoint} has the settings {stored_settings}; choose another --out")
    step = int(arrays.pop("step"))
    leaves = [arrays[str(index)] for index in range(len(arrays))]
    return jax.tree.unflatten(jax.tree.structure(state), leaves), step
