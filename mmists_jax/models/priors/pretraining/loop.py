"""The pretraining loop. Its batches depend only on the seed and the step, so it resumes."""

import dataclasses
import functools
import json
import logging
import time
from pathlib import Path

import jax
import numpy as np
from jaxtyping import Float

from mmists_jax.errors import InputError
from mmists_jax.models.priors.long_context.context import ARCHITECTURE
from mmists_jax.models.priors.long_context.context_network import build_pure_network
from mmists_jax.models.priors.pretraining.training_steps import STEPS_PER_CALL, State, TrainingSteps
from mmists_jax.models.priors.weights import Parameters, read_arrays, write_arrays

log = logging.getLogger("mmists")

WARM_UP_STEP_COUNT = 200
# The learning rate falls linearly to 0 over this last fraction of the steps.
DECAY_FRACTION = 0.7
CHECKPOINT_INTERVAL_SECONDS = 60


@dataclasses.dataclass(frozen=True)
class PretrainingConfig:
    """All that determines the weights. `init_from` names weights of the same size to continue."""

    seed: int
    step_count: int
    batch_size: int
    width: int
    layer_count: int
    learning_rate: float
    init_from: Path | None = None


def pretrain_prior(config: PretrainingConfig, path: Path, provenance: dict[str, str]) -> None:
    """Writes float16 weights to `path`. An interrupted run resumes from a checkpoint beside it.

    The metadata has the settings, `provenance`, and as `series_count` the number of generated
    series that the weights have been trained on, those of `config.init_from` included.
    """
    settings = {name: str(value) for name, value in dataclasses.asdict(config).items()}
    settings["architecture"] = ARCHITECTURE
    parameters = build_pure_network(config.width, config.layer_count, seed=config.seed).initial
    origin: dict[str, str] = {}
    if config.init_from is not None:
        parameters, origin = _read_initial_parameters(config.init_from, parameters)
        settings["init_from"] = json.dumps(origin, sort_keys=True)
    steps = get_training_steps(config.width, config.layer_count, config.batch_size)
    checkpoint = path.with_name(f"{path.name}.checkpoint")
    state, step = _restore_state(checkpoint, steps.create_state(parameters), settings)

    losses = []
    next_save = time.monotonic()
    while step < config.step_count:
        key = jax.random.fold_in(jax.random.key(config.seed), step)
        state, loss = steps.run_steps(state, key, compute_learning_rates(config, step))
        losses.append(np.asarray(loss))
        step += STEPS_PER_CALL
        if time.monotonic() >= next_save or step >= config.step_count:
            _log_losses(min(step, config.step_count), config.step_count, np.concatenate(losses))
            leaves = {str(index): np.asarray(x) for index, x in enumerate(jax.tree.leaves(state))}
            write_arrays(checkpoint, leaves | {"step": np.array(step)}, settings)
            losses = []
            next_save = time.monotonic() + CHECKPOINT_INTERVAL_SECONDS

    series_count = config.step_count * sum(steps.table_counts.values())
    series_count += int(origin.get("series_count", 0))
    results = {"series_count": str(series_count), "hardware": jax.devices()[0].device_kind}
    weights = {name: np.asarray(array, np.float16) for name, array in state[0].items()}
    write_arrays(path, weights, settings | provenance | results)
    checkpoint.unlink()


@functools.cache
def get_training_steps(width: int, layer_count: int, batch_size: int) -> TrainingSteps:
    """Runs of one size in one process share their compiled programs."""
    return TrainingSteps(width, layer_count, batch_size)


def compute_learning_rates(
    config: PretrainingConfig, first_step: int
) -> Float[np.ndarray, " steps"]:
    """Returns the rates of one call's steps. Those past `config.step_count` are 0."""
    steps = first_step + np.arange(STEPS_PER_CALL, dtype=np.float32)
    decay = (1 - steps / config.step_count) / DECAY_FRACTION
    return config.learning_rate * np.minimum((steps + 1) / WARM_UP_STEP_COUNT, decay).clip(0, 1)


def _log_losses(step: int, step_count: int, losses: Float[np.ndarray, "steps lengths"]) -> None:
    means = ", ".join(f"{mean:.4f}" for mean in np.nanmean(losses, axis=0))
    log.info(f"Step {step:,} of {step_count:,}: losses {means}, from short to long contexts")
    if skipped_count := (~np.isfinite(losses)).any(axis=1).sum():
        log.warning(f"{skipped_count} of {len(losses)} steps had a loss that is not finite")


def _read_initial_parameters(path: Path, like: Parameters) -> tuple[Parameters, dict[str, str]]:
    """Returns the parameters of earlier weights, and the metadata of how those were made."""
    arrays, metadata = read_arrays(path)
    if metadata.get("architecture") != ARCHITECTURE:
        raise InputError(f"{path} holds no weights of the architecture {ARCHITECTURE!r}")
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
