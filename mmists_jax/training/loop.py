"""One stage of training: its epochs, early stopping, and checkpoints to resume from."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import chex
import jax
import numpy as np
from tqdm import tqdm

from mmists_jax.embeddings.store import TokenStore
from mmists_jax.errors import InputError, format_count
from mmists_jax.inference.assembly import PipelineBuilder
from mmists_jax.models.mmists.network import Ensemble
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runtime.devices import broadcast_flag, run_on_primary_host
from mmists_jax.runtime.progress import create_progress_bar
from mmists_jax.training.device_dispatch import choose_dispatcher
from mmists_jax.training.dispatch import Stack
from mmists_jax.training.epochs import EpochPlanner
from mmists_jax.training.objective import build_objective
from mmists_jax.training.optimiser import compute_learning_rate
from mmists_jax.training.origin_shifts import OriginShifts
from mmists_jax.training.schedules import TrainingSchedule
from mmists_jax.training.selection import Selection
from mmists_jax.training.step import make_steps

log = logging.getLogger("mmists")

# Checkpoints may take this fraction of the time. Very short epochs are therefore not all saved.
MAX_SAVING_FRACTION = 0.1
# Stacks of batches that may wait on the devices.
PREFETCH_COUNT = 3
_BAR = "epoch {n:.1f}/{total} {bar} {elapsed}<{remaining}{postfix}"
# The checkpoint key of each field of `Progress` whose name differs from it.
_STORED_KEYS = {"best_selection_loss": "best_capped"}


class DivergenceError(InputError):
    """These settings cannot be trained, however often one tries."""


@dataclasses.dataclass
class Progress:
    """What a resumed stage needs besides the optimiser's state."""

    best_weights: Ensemble
    epoch: int = 0
    best_epoch: int = 0
    best_mse: float = math.inf
    best_selection_loss: float = math.inf


class Trainer:
    """Trains `weights` by a schedule, into a directory. A stopped stage resumes there.

    Args:
        store: The windows' tokens, for the fusion.
        extra_arrays: Stored in the best checkpoint.
    """

    def __init__(
        self,
        builder: PipelineBuilder,
        store: TokenStore | None,
        schedule: TrainingSchedule,
        selection: Selection,
        weights: Ensemble,
        directory: RunDirectory,
        extra_arrays: Mapping[str, np.ndarray] | None = None,
    ) -> None:
        config = builder.config
        self.builder = builder
        self.network = builder.network
        self.store = store
        self.schedule = schedule
        self.selection = selection
        self.directory = directory
        self.progress = Progress(weights)
        batcher = self.network.batcher
        self.objective = build_objective(config, builder.task, batcher.layout, schedule.samples)
        self.state, self.steps = make_steps(
            self.network, config.train, self.objective.pinball_weight, weights
        )
        devices = self.network.devices
        self.dispatcher = choose_dispatcher(devices)(
            batcher, store, devices, config.train.token_share, self.objective.target_sampling
        )
        self._extra_arrays = dict(extra_arrays or {})
        self._saved_best_epoch = 0

    @functools.cached_property
    def planner(self) -> EpochPlanner:
        """It is lazy, so that a finished run costs no forward pass of the prior."""
        config = self.builder.config.train
        shifts = OriginShifts(
            self.schedule.samples,
            self.builder.task,
            config,
            self.builder.prior,
            self.schedule.max_copy_count,
        )
        return EpochPlanner(shifts, self.network.batcher, self.store, config)

    def run_training(self) -> None:
        """Runs the remaining epochs. The directory stays marked as unfinished."""
        self._restore_latest()
        progress = self.progress
        epoch_count = self.schedule.epoch_count
        if self._is_finished:
            best = self.directory.best / str(progress.best_epoch)
            if checkpoints.restore_checkpoint(best) is None:
                self._save_best()
            log.info(f"The run {self.directory.path} is finished.")
            return
        run_on_primary_host(lambda: self.directory.path.mkdir(exist_ok=True))
        run_on_primary_host(self.directory.unfinished.touch)
        run_on_primary_host(lambda: self.directory.rewind_metrics(progress.epoch))
        log.info(
            f"Resuming after epoch {progress.epoch} of {epoch_count}."
            if progress.epoch
            else f"Training {progress.best_weights.size:,} weights on {self.network.devices}, with "
            f"{format_count(len(self.schedule.samples), 'window')}, for up to "
            f"{format_count(epoch_count, 'epoch')}."
        )
        self.prepare_training()
        next_save = 0.0
        with create_progress_bar(
            jax.process_index() > 0, total=epoch_count, initial=progress.epoch, bar_format=_BAR
        ) as bar:
            while not self._is_finished:
                self._run_epoch(bar)
                if self._is_finished or broadcast_flag(time.monotonic() >= next_save):
                    started = time.monotonic()
                    self._save_latest()
                    next_save = started + (time.monotonic() - started) / MAX_SAVING_FRACTION
        self.dispatcher.release_samples()
        self.selection.log_result(progress.best_epoch, progress.epoch)

    def prepare_training(self) -> None:
        """Compiles on empty batches in other threads, while the prior forecasts in this one."""
        devices = self.network.devices
        self.state = devices.put_arrays(self.state, devices.replicated)
        if devices.count > 1:  # they must run their programs in one order
            self.dispatcher.prepare_samples(self.planner.samples)
            return
        with ThreadPoolExecutor(1 if self.builder.prior else 2) as pool:
            jobs = [pool.submit(job) for job in (self._compile_steps, self._prepare_selection)]
            self.dispatcher.prepare_samples(self.planner.samples)
            self.dispatcher.compile_batch_program(self.planner.plan_epoch(0))
            self.selection.prepare_data()
        for job in jobs:
            job.result()

    def build_step_arguments(self, stack: Stack) -> tuple[Any, ...]:
        """Returns the arguments of `steps` for one stack of the current epoch."""
        rates = np.zeros(len(stack.inputs.targets.value), np.float32)
        for index, epoch_fraction in enumerate(stack.epoch_fractions):
            stage_fraction = (self.progress.epoch + epoch_fraction) / self.schedule.epoch_count
            rates[index] = compute_learning_rate(self.schedule.learning_rate, stage_fraction)
        step_count = np.int32(len(stack.epoch_fractions))
        return self.state, stack.inputs, rates, step_count, self.objective.loss_weights

    def run_steps(self, stacks: Iterator[Stack], bar: tqdm) -> float:
        """Returns the mean loss, which is the only value read from the devices, at the end."""
        losses = []
        step_count = 0
        for stack in stacks:
            self.state, loss = self.steps(*self.build_step_arguments(stack))
            losses.append(loss)
            step_count += len(stack.epoch_fractions)
            bar.update(self.progress.epoch + stack.epoch_fractions[-1] - bar.n)
            jax.block_until_ready(losses[-1 - PREFETCH_COUNT : -PREFETCH_COUNT])
        return float(np.sum(jax.device_get(losses))) / step_count

    @property
    def _is_finished(self) -> bool:
        stalled_count = self.progress.epoch - self.progress.best_epoch
        return (
            self.progress.epoch >= self.schedule.epoch_count
            or stalled_count >= self.schedule.max_stalled_epoch_count
        )

    def _compile_steps(self) -> None:
        example = Stack(self.dispatcher.build_example_stack(), [])
        jax.block_until_ready(self.steps(*self.build_step_arguments(example)))

    def _prepare_selection(self) -> None:
        self.selection.prepare_program()
        checkpoints.create_checkpointer()  # it imports orbax

    def _run_epoch(self, bar: tqdm) -> None:
        progress = self.progress
        batch_specs = self.planner.plan_epoch(progress.epoch)
        started = time.perf_counter()
        train_loss = self.run_steps(self.dispatcher.iterate_stacks(batch_specs), bar)
        train_seconds = time.perf_counter() - started
        progress.epoch += 1
        weights = np.array(self.state.average)
        score = self.selection.score_epoch(weights, progress.epoch, self.objective)
        if not math.isfinite(train_loss + weights.sum() + sum(score.metrics.values())):
            raise DivergenceError(
                f"the loss turned NaN or infinite in epoch {progress.epoch}, and nothing of "
                "that epoch was saved; try a new run with a lower train.learning_rate"
            )
        mse = score.metrics.get("val_mse", math.inf)
        if score.selection_loss < progress.best_selection_loss:
            progress.best_weights = weights
            progress.best_epoch = progress.epoch
            progress.best_mse = mse
            progress.best_selection_loss = float(score.selection_loss)
        if score.metrics:
            bar.set_postfix_str(f"val MSE {mse:.4g}, best {progress.best_mse:.4g}")
        line = {"epoch": progress.epoch, "train_seconds": train_seconds, "train_loss": train_loss}
        run_on_primary_host(lambda: self.directory.add_metrics(line | score.metrics))

    def _save_latest(self) -> None:
        leaves = jax.tree.leaves(jax.device_get(self.state))
        arrays = {f"state.{index}": np.asarray(leaf) for index, leaf in enumerate(leaves)}
        for name, value in vars(self.progress).items():
            arrays[_STORED_KEYS.get(name, name)] = np.asarray(value)
        checkpoints.save_checkpoint(self.directory.latest, self.progress.epoch, arrays, keep=2)
        # The best checkpoint comes second, as the latest can remake it.
        if self._saved_best_epoch != self.progress.best_epoch:
            self._save_best()

    def _save_best(self) -> None:
        progress = self.progress
        arrays = self.selection.build_checkpoint(progress.best_weights, self._is_finished)
        if arrays is not None:
            arrays |= self.network.to_arrays(progress.best_weights) | self._extra_arrays
            checkpoints.save_checkpoint(self.directory.best, progress.best_epoch, arrays, keep=1)
            self._saved_best_epoch = progress.best_epoch

    def _restore_latest(self) -> None:
        directory = self.directory
        if (arrays := checkpoints.load_newest_checkpoint(directory.latest)) is not None:
            leaves, structure = jax.tree.flatten(self.state)
            stored = [arrays[f"state.{index}"] for index in range(len(leaves))]
            # Sizes, as the earliest runs stored no axis of ensemble members.
            chex.assert_trees_all_equal_sizes(stored, leaves)
            restored = [array.reshape(x.shape) for array, x in zip(stored, leaves, strict=True)]
            self.state = jax.tree.unflatten(structure, restored)
            scalar_names = vars(self.progress).keys() - {"best_weights"}
            self.progress = Progress(
                arrays["best_weights"].reshape(self.progress.best_weights.shape),
                **{name: arrays[_STORED_KEYS.get(name, name)].item() for name in scalar_names},
            )
        elif any(map(checkpoints.list_checkpoints, (directory.latest, directory.best))):
            raise InputError(
                f"{directory.path} has no resumable checkpoint; if its disk has no fault, "
                f"delete {directory.latest.parent} and rerun to train from scratch"
            )
