"""Training: epochs, validation, early stopping, and checkpoints to resume from."""

import dataclasses
import functools
import logging
import math
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import chex
import jax
import numpy as np
from tqdm import tqdm

from mmists_jax.config import Config
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import Samples
from mmists_jax.datasets.registry import is_scored_in_ranges
from mmists_jax.devices import Devices, broadcast_flag, run_on_primary_host
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.errors import InputError, format_count
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.baselines import score_baselines
from mmists_jax.evaluation.diagnostics import list_score_warnings
from mmists_jax.inference.network import Ensemble, Network, Prepared
from mmists_jax.inference.postprocessing import (
    apply_postprocessing,
    compute_bounds,
    fit_postprocessing,
)
from mmists_jax.progress import create_progress_bar
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory, RunMetadata
from mmists_jax.training.device_dispatch import choose_dispatcher
from mmists_jax.training.dispatch import Stack, TargetSampling
from mmists_jax.training.epochs import EpochPlanner
from mmists_jax.training.loss import LossWeights, compute_importance
from mmists_jax.training.optimiser import compute_learning_rate
from mmists_jax.training.origin_shifts import MAX_COPY_COUNT, OriginShifts
from mmists_jax.training.step import make_steps

log = logging.getLogger("mmists")

# Checkpoints may take this fraction of the time. Very short epochs are therefore not all saved.
MAX_SAVING_FRACTION = 0.1
# Stacks of batches that may wait on the devices.
PREFETCH_COUNT = 3
MAX_KEPT_BYTES = 250_000_000  # of validation batches
# A model that starts from the prior needs fewer epochs, and fewer targets in a step.
PRIOR_EPOCH_FRACTION, MAX_TARGETS_PER_SAMPLE = 0.4, 64
# A warm start takes these fractions of the epochs and of the learning rate.
WARM_EPOCH_FRACTION, WARM_RATE_FRACTION = 0.2, 0.4
_BAR = "epoch {n:.1f}/{total} {bar} {elapsed}<{remaining}{postfix}"


class DivergenceError(InputError):
    """These settings cannot be trained, however often one tries."""


@dataclasses.dataclass
class Progress:
    best_weights: Ensemble
    epoch: int = 0
    best_epoch: int = 0
    best_mse: float = math.inf
    best_capped: float = math.inf  # the loss that selects the checkpoint; the name is a stored key


def compute_default_epochs(batch_count: int, has_prior: bool = False) -> int:
    """200 for a single batch, falling to 5 for a quarter of a million windows."""
    return max(2, round(200 * batch_count**-0.42 * (PRIOR_EPOCH_FRACTION if has_prior else 1)))


class Trainer:
    """Trains on the train split. `initial` are the weights of a warm start, and their network."""

    def __init__(
        self,
        config: Config,
        metadata: RunMetadata,
        dataset: Dataset,
        store: TokenStore | None,
        run: RunDirectory,
        initial: tuple[Network, Ensemble] | None = None,
    ) -> None:
        self.config, self.task, self.store, self.run = config.train, metadata.task, store, run
        self.samples = self._select_samples(dataset)
        self._prior, self._prior_statistics = run.load_prior(config), metadata.prior_statistics
        self.model_config, self._baselines = config.model, metadata.baselines
        self.devices = Devices(jax.devices())
        self.network = Network(
            metadata.build_batcher(config, self._prior), config.train.seed, self.devices
        )
        weights = self.network.inherit_weights(*initial) if initial else self.network.initial
        self.state, self.steps = make_steps(self.network, config.train, weights)
        self.progress = Progress(weights)
        batch_count = math.ceil(len(self.samples) / metadata.layout.samples)
        self.epochs = config.train.epochs or compute_default_epochs(batch_count, config.model.prior)
        self.learning_rate, self.max_copy_count = config.train.learning_rate, MAX_COPY_COUNT
        if metadata.initial_weights_digest:
            self.epochs = max(1, round(WARM_EPOCH_FRACTION * self.epochs))
            self.learning_rate, self.max_copy_count = WARM_RATE_FRACTION * self.learning_rate, 0
        self.patience = config.train.patience or max(10, self.epochs // 3)
        self._saved_best, self._saved_mse = 0, math.inf  # the MSE is after postprocessing
        self._validation_samples = dataset.select_validation_samples()
        self._validation_bounds = compute_bounds(self._validation_samples, self.task, config.model)

        # On a table, one outlying validation target must not choose the checkpoint.
        self.error_cap = math.inf if config.data.benchmark else config.train.huber or math.inf
        importance = compute_importance(metadata.task, is_scored_in_ranges(config.data.benchmark))
        self.loss_weights = loss_weights = LossWeights.fit(
            self.samples, importance, metadata.layout.samples
        )
        sampling_weight = np.asarray(loss_weights.absolute)
        drawn_count = metadata.layout.queries
        if config.train.target_share < 1:  # of the targets of a large batch, without the padding
            sizes, size = self.samples.count_rows("queries"), metadata.layout.samples
            unpadded = min(drawn_count, math.ceil(size * sizes.mean() + size**0.5 * sizes.std()))
            drawn_count = math.ceil(config.train.target_share * unpadded)
        if config.model.prior:
            # A slow variable's errors are as much smaller as its weight is larger.
            sampling_weight = np.asarray(loss_weights.pinball) * (importance > 0)
            self.loss_weights = loss_weights._replace(pinball=loss_weights.absolute)
            drawn_count = min(drawn_count, MAX_TARGETS_PER_SAMPLE * metadata.layout.samples)
        sampling = None
        if config.train.target_share < 1 or drawn_count < metadata.layout.queries:
            sampling = TargetSampling(sampling_weight, drawn_count)
        self.dispatcher = choose_dispatcher(self.devices)(
            self.network.batcher, store, self.devices, config.train.token_share, sampling
        )

    def _select_samples(self, dataset: Dataset) -> Samples:
        return dataset["train"]

    # These are lazy, so that a finished run costs no forward pass of the prior.
    @functools.cached_property
    def planner(self) -> EpochPlanner:
        attach_prior = None if self._prior is None else self._attach_prior
        shifts = OriginShifts(
            self.samples, self.task, self.config, attach_prior, self.max_copy_count
        )
        return EpochPlanner(shifts, self.network.batcher, self.store, self.config)

    @functools.cached_property
    def validation(self) -> Samples:
        return self._attach_prior(self._validation_samples)

    @functools.cached_property
    def _validation_batches(self) -> list[Prepared] | None:
        """Every epoch validates on the same batches, so they are kept unless they are too large."""
        batches, size = [], 0
        for batch in self.network.iterate_batches(self.validation, self.store):
            batches.append(batch)
            if (size := size + sum(x.nbytes for x in jax.tree.leaves(batch))) > MAX_KEPT_BYTES:
                return None
        return batches

    def _forecast_validation(self, weights: Ensemble, store: TokenStore | None) -> Forecasts:
        batches = self._validation_batches if store is self.store else None
        return self.network.compute_forecasts(weights, self.validation, store, batches)

    def _attach_prior(self, samples: Samples) -> Samples:
        if self._prior is None:
            return samples
        return self._prior.attach_forecasts(samples, self.task, self._prior_statistics)

    def run_training(self) -> None:
        self._restore_latest()
        if self._is_finished:
            if (
                checkpoints.restore_checkpoint(self.run.best / str(self.progress.best_epoch))
                is None
            ):
                self._save_best()
            log.info(f"The run {self.run.path} is finished.")
            return
        progress, next_save = self.progress, 0.0
        run_on_primary_host(self.run.unfinished.touch)
        run_on_primary_host(lambda: self.run.rewind_metrics(progress.epoch))
        log.info(
            f"Resuming after epoch {progress.epoch} of {self.epochs}."
            if progress.epoch
            else self._describe_start()
        )
        self.prepare_training()
        with create_progress_bar(
            jax.process_index() > 0, total=self.epochs, initial=progress.epoch, bar_format=_BAR
        ) as bar:
            while not self._is_finished:
                self._run_epoch(bar)
                if self._is_finished or broadcast_flag(time.monotonic() >= next_save):
                    started = time.monotonic()
                    self._save_latest()
                    next_save = started + (time.monotonic() - started) / MAX_SAVING_FRACTION
        self.dispatcher.release_samples()
        self._log_training_summary()

    def prepare_training(self) -> None:
        """Compiles on empty batches in other threads, while the prior forecasts in this one."""
        self.state = self.devices.put_arrays(self.state, self.devices.replicated)
        if self.devices.count > 1:  # they must run their programs in one order
            self.dispatcher.prepare_samples(self.planner.samples)
            return
        with ThreadPoolExecutor(1 if self._prior else 2) as pool:
            jobs = [pool.submit(job) for job in (self._compile_steps, self._compile_validation)]
            self.dispatcher.prepare_samples(self.planner.samples)
            next(self.dispatcher.iterate_stacks(self.planner.plan_epoch(0)))
            self._prepare_validation()
        for job in jobs:
            job.result()

    def _compile_steps(self) -> None:
        example = Stack(self.dispatcher.build_example_stack(), [])
        jax.block_until_ready(self.steps(*self.build_step_arguments(example)))

    def _prepare_validation(self) -> None:
        _ = self._validation_batches

    def _compile_validation(self) -> None:
        self.network.prepare_forward(self.network.initial, self.store)
        checkpoints.create_checkpointer()  # it imports orbax

    def _describe_start(self) -> str:
        return (
            f"Training {self.network.initial.size:,} weights on {self.devices} "
            f"for up to {format_count(self.epochs, 'epoch')}."
        )

    @property
    def _is_finished(self) -> bool:
        progress = self.progress
        return (
            progress.epoch >= self.epochs or progress.epoch - progress.best_epoch >= self.patience
        )

    def build_step_arguments(self, stack: Stack) -> tuple[Any, ...]:
        epoch, rates = self.progress.epoch, np.zeros(len(stack.inputs.targets.value), np.float32)
        for index, done in enumerate(stack.done):
            rates[index] = compute_learning_rate(self.learning_rate, (epoch + done) / self.epochs)
        return self.state, stack.inputs, rates, np.int32(len(stack.done)), self.loss_weights

    def run_steps(self, stacks: Iterator[Stack], bar: tqdm) -> float:
        """The mean loss, which is the only value that is read from the devices, at the end."""
        losses, step_count = [], 0
        for stack in stacks:
            self.state, loss = self.steps(*self.build_step_arguments(stack))
            losses.append(loss)
            step_count += len(stack.done)
            bar.update(self.progress.epoch + stack.done[-1] - bar.n)
            jax.block_until_ready(losses[-1 - PREFETCH_COUNT : -PREFETCH_COUNT])
        return float(np.sum(jax.device_get(losses))) / step_count

    def _run_epoch(self, bar: tqdm) -> None:
        progress, plans = self.progress, self.planner.plan_epoch(self.progress.epoch)
        started = time.perf_counter()
        train_loss = self.run_steps(self.dispatcher.iterate_stacks(plans), bar)
        line = {"train_seconds": time.perf_counter() - started, "train_loss": train_loss}
        progress.epoch += 1
        line = {"epoch": progress.epoch} | line | self._select_weights(train_loss, bar)
        run_on_primary_host(lambda: self.run.add_metrics(line))

    def _select_weights(self, train_loss: float, bar: tqdm) -> dict[str, float]:
        """Keeps the epoch's weights if they are the best so far, and returns their metrics."""
        progress, weights = self.progress, np.array(self.state.average)
        forecasts = self._forecast_validation(weights, self.store)
        forecasts = forecasts.clip_to_bounds(self._validation_bounds)
        errors = metrics.compute_error_metrics(forecasts.point, forecasts.queries, self.task)
        self._check_finite(train_loss + errors["mse"])
        selection_loss = (
            metrics.compute_validation_pinball(forecasts, self.task)
            if self.model_config.prior
            else metrics.compute_capped_mse(forecasts, self.task, self.error_cap)
        )
        if selection_loss < progress.best_capped:
            progress.best_weights, progress.best_epoch = weights, progress.epoch
            progress.best_mse, progress.best_capped = errors["mse"], selection_loss
        bar.set_postfix_str(f"val MSE {errors['mse']:.4g}, best {progress.best_mse:.4g}")
        return {"val_mse": errors["mse"], "val_mae": errors["mae"]}

    def _check_finite(self, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergenceError(
                f"the loss turned NaN or infinite in epoch {self.progress.epoch}, and nothing of "
                "that epoch was saved; try a new run with a lower train.learning_rate"
            )

    def _save_latest(self) -> None:
        leaves = jax.tree.leaves(jax.device_get(self.state))
        arrays = {f"state.{i}": leaf for i, leaf in enumerate(leaves)} | vars(self.progress)
        checkpoints.save_checkpoint(
            self.run.latest,
            self.progress.epoch,
            {k: np.asarray(v) for k, v in arrays.items()},
            keep=2,
        )
        if self._saved_best != self.progress.best_epoch:  # second, as the first can remake it
            self._save_best()

    def _save_best(self) -> None:
        weights = self.progress.best_weights
        arrays = self.network.to_arrays(weights)
        modes = {"series": None} | ({} if self.store is None else {"mllm": self.store})
        context = self.validation, self.task, self.model_config
        for name, store in modes.items():
            forecasts = self._forecast_validation(weights, store)
            arrays |= fit_postprocessing(forecasts, *context, name)
        final = apply_postprocessing(forecasts, *context, name, arrays)
        self._saved_mse = metrics.compute_error_metrics(final.point, final.queries, self.task)[
            "mse"
        ]
        checkpoints.save_checkpoint(self.run.best, self.progress.best_epoch, arrays, keep=1)
        self._saved_best = self.progress.best_epoch

    def _restore_latest(self) -> None:
        if (arrays := checkpoints.load_newest_checkpoint(self.run.latest)) is not None:
            leaves, structure = jax.tree.flatten(self.state)
            stored = [arrays.pop(f"state.{i}") for i in range(len(leaves))]
            # Sizes, as the earliest runs stored no axis of ensemble members.
            chex.assert_trees_all_equal_sizes(stored, leaves)
            restored = [array.reshape(x.shape) for array, x in zip(stored, leaves, strict=True)]
            self.state = jax.tree.unflatten(structure, restored)
            self.progress = Progress(
                arrays.pop("best_weights").reshape(self.network.initial.shape),
                **{k: v.item() for k, v in arrays.items()},
            )
        elif checkpoints.list_checkpoints(self.run.latest) or checkpoints.list_checkpoints(
            self.run.best
        ):
            raise InputError(
                f"{self.run.path} has no resumable checkpoint; if its disk is "
                f"in order, delete {self.run.latest.parent} and rerun to train from scratch"
            )

    def _log_training_summary(self) -> None:
        progress = self.progress
        naive = score_baselines(self.validation, self.task, self._baselines)
        log.info(
            f"Best validation MSE {self._saved_mse:.4g}, at epoch {progress.best_epoch} of "
            f"{progress.epoch} "
            f"(last value {naive['last_value']['mse']:.4g}, history mean "
            f"{naive['history_mean']['mse']:.4g}). Saved in {self.run.path}."
        )
        result = {"mse": self._saved_mse, "baselines": naive}
        for warning in list_score_warnings(result, "validation"):
            log.warning(warning)
        if progress.best_epoch == 1 < progress.epoch and not self.model_config.prior:
            log.warning(
                "No epoch did better than the first, so the model has learned little; more data, "
                "a shorter --stride or fewer --targets may help."
            )
