"""Bringing a run to its end: its first stage, any note correction, and any refit."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping

import jax
import numpy as np

from mmists_jax.config import Config
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.times import format_time
from mmists_jax.embeddings.readers import MllmReaders, MllmStores
from mmists_jax.errors import InputError
from mmists_jax.inference.assembly import PipelineBuilder
from mmists_jax.inference.notes.correction import NoteCorrection
from mmists_jax.inference.notes.correction_fit import fit_note_correction
from mmists_jax.models.mmists.network import Ensemble, Network
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runs.metadata import RunMetadata
from mmists_jax.runs.run import TrainedRun
from mmists_jax.runtime.devices import Devices, broadcast_flag, run_on_primary_host
from mmists_jax.runtime.filesystem import lock_directory
from mmists_jax.training import schedules
from mmists_jax.training.drift import find_change_time
from mmists_jax.training.loop import Trainer
from mmists_jax.training.schedules import TrainingSchedule
from mmists_jax.training.selection import LastEpochSelection, Selection, ValidationSelection
from mmists_jax.training.warm_start import inherit_postprocessing

log = logging.getLogger("mmists")

# A warm start with fewer validation windows keeps its parent's postprocessing.
MIN_VALIDATION_WINDOW_COUNT = 30
# The checkpoint key of the origin before which the data behaved differently, if there is one.
CHANGE_TIME = "change_time"


def train_run(
    config: Config,
    metadata: RunMetadata,
    dataset: Dataset,
    stores: MllmStores,
    directory: RunDirectory,
    prior_weights: bytes | None = None,
    parent: TrainedRun | None = None,
) -> RunMetadata:
    """Continues from wherever the run stopped, and returns the metadata that it has stored.

    Args:
        prior_weights: The prior's file, if not the one that `config` names.
        parent: For a warm start, the run whose weights it starts from.
    """
    with contextlib.ExitStack() as locks:
        run_on_primary_host(lambda: locks.enter_context(lock_directory(directory.path)))
        run_on_primary_host(
            lambda: directory.initialise_or_verify_run(config, metadata, prior_weights)
        )
        run_on_primary_host(lambda: _write_digests(directory, dataset, config, parent))
        metadata = directory.read_metadata()[1] or metadata
        if not config.is_zero_shot:
            Stages.build(config, metadata, dataset, stores, directory).run_stages(parent)
    log.info(f"Saved the run in {directory.path}.")
    return metadata


@dataclasses.dataclass(frozen=True)
class Stages:
    """The stages of one run, which share its network, data and directory."""

    builder: PipelineBuilder
    metadata: RunMetadata
    dataset: Dataset
    stores: MllmStores
    directory: RunDirectory

    @staticmethod
    def build(
        config: Config,
        metadata: RunMetadata,
        dataset: Dataset,
        stores: MllmStores,
        directory: RunDirectory,
    ) -> "Stages":
        """Builds the run's network on all devices."""
        prior = directory.load_prior(config)
        batcher = metadata.build_batcher(config, prior)
        network = Network(batcher, config.train.seed, Devices(jax.devices()))
        builder = PipelineBuilder(config, metadata.task, metadata.fit_prior(prior), network)
        return Stages(builder, metadata, dataset, stores, directory)

    def run_stages(self, parent: TrainedRun | None) -> None:
        """Trains while the validation and test splits are held out, and then on them too."""
        first = self.build_warm_start_trainer(parent) if parent else self.build_first_trainer()
        first.run_training()
        if self.stores.notes:
            self._save_note_correction(first, parent)
        run_on_primary_host(lambda: self.directory.unfinished.unlink(missing_ok=True))
        if self.builder.config.train.refit:
            refit = self.directory.refit
            if not broadcast_flag(checkpoints.load_newest_checkpoint(refit.best) is not None):
                self._build_refit_trainer(first).run_training()
            run_on_primary_host(lambda: refit.unfinished.unlink(missing_ok=True))

    def build_first_trainer(self) -> Trainer:
        """Returns the trainer of new weights on the train split."""
        schedule = self._build_full_schedule(self._select_samples("train"))
        weights = self.builder.network.initial
        store = self.stores.token_store
        return Trainer(self.builder, store, schedule, self.validation, weights, self.directory)

    def build_warm_start_trainer(self, parent: TrainedRun) -> Trainer:
        """Returns the trainer that continues `parent`'s weights on the train split."""
        config = self.builder.config
        inherited = inherit_postprocessing(parent, len(self.builder.task.variables))
        selection: Selection = self.validation
        if not self._can_validate:
            message = "Too few new rows are held out to validate on, so the calibration is kept."
            selection = LastEpochSelection(inherited, message)
        return self._build_continuing_trainer(
            self._select_samples("train"),
            self.builder.network.inherit_weights(parent.builder.network, parent.weights),
            parent.checkpoint | inherited,
            lambda samples: schedules.build_warm_start_schedule(config, samples, self._batch_size),
            selection,
            self.directory,
        )

    def _build_refit_trainer(self, first: Trainer) -> Trainer:
        """Nothing is held out, so the blend and the calibration stay those of the first stage."""
        log.info("Refitting on every split.")
        arguments = first.schedule, first.progress.best_epoch
        message = "The refitted weights forecast; evaluate gives the scores from before the refit."
        return self._build_continuing_trainer(
            self._select_samples("all"),
            first.progress.best_weights,
            self._load_best_checkpoint(),
            lambda samples: schedules.build_refit_schedule(
                self.builder.config, samples, *arguments
            ),
            LastEpochSelection({}, message),
            self.directory.refit,
        )

    def _build_continuing_trainer(
        self,
        samples: WindowSet,
        weights: Ensemble,
        checkpoint: Mapping[str, np.ndarray],
        build_schedule: Callable[[WindowSet], TrainingSchedule],
        selection: Selection,
        directory: RunDirectory,
    ) -> Trainer:
        """Windows from before a change in the data are left out, by this and every later stage."""
        change_time = float(checkpoint.get(CHANGE_TIME, -np.inf))
        samples = _select_later_windows(samples, change_time)
        if (found := self._find_change_time(samples, weights, checkpoint)) is None:
            schedule = build_schedule(samples)
        else:
            change_time = found
            schedule = self._build_full_schedule(_select_later_windows(samples, found))
            log.warning(
                f"The errors rise sharply from {format_time(found, self.builder.task.clock)}, so "
                "the model relearns from the windows since then, and no longer from earlier ones."
            )
        arrays = {CHANGE_TIME: np.array(change_time)} if np.isfinite(change_time) else {}
        store = self.stores.token_store
        return Trainer(self.builder, store, schedule, selection, weights, directory, arrays)

    def _find_change_time(
        self, samples: WindowSet, weights: Ensemble, checkpoint: Mapping[str, np.ndarray]
    ) -> float | None:
        if self.builder.task.cutoffs is None:  # the ids need not share a calendar
            return None
        pipeline = self.builder.build_pipeline(weights, checkpoint, MllmReaders(self.stores.tokens))
        return find_change_time(pipeline, samples)

    def _save_note_correction(self, first: Trainer, parent: TrainedRun | None) -> None:
        path = self.directory.note_correction
        if broadcast_flag(checkpoints.load_newest_checkpoint(path) is not None):
            return
        task = self.builder.task
        if parent and parent.note_correction and not self._can_validate:
            correction = parent.note_correction.extend_variables(task)
        else:
            correction = self._fit_note_correction(first)
        checkpoints.save_checkpoint(path, 0, correction.to_arrays(), keep=1)

    def _fit_note_correction(self, first: Trainer) -> NoteCorrection:
        assert self.stores.notes is not None
        weights = first.progress.best_weights
        pipeline = self.builder.build_uncorrected_pipeline(weights, self._load_best_checkpoint())
        return fit_note_correction(
            first.planner.samples,
            self.validation.samples,
            pipeline.compute_forecasts,
            self.builder.task,
            self.stores.notes.read_vectors,
            self.builder.config.train.shuffle_seed,
        )

    def _load_best_checkpoint(self) -> checkpoints.Arrays:
        if (arrays := checkpoints.load_newest_checkpoint(self.directory.best)) is None:
            raise InputError(f"{self.directory.best} cannot be read; run the train command again")
        return arrays

    @functools.cached_property
    def validation(self) -> ValidationSelection:
        samples = self.dataset.select_validation_samples()
        return ValidationSelection(self.builder, samples, self.stores, self.metadata.baselines)

    def _select_samples(self, split: str) -> WindowSet:
        return self.dataset.select_training_samples(split, self.builder.config.model.prior)

    def _build_full_schedule(self, samples: WindowSet) -> TrainingSchedule:
        return schedules.build_full_schedule(self.builder.config, samples, self._batch_size)

    @property
    def _batch_size(self) -> int:
        return self.metadata.layout.samples

    @property
    def _can_validate(self) -> bool:
        return len(self.dataset["val"]) >= MIN_VALIDATION_WINDOW_COUNT


def _select_later_windows(samples: WindowSet, start_time: float) -> WindowSet:
    """All of `samples` if none is that late, as in a table that lacks the newer rows."""
    is_later = samples.windows["origin"] >= start_time
    return samples[is_later] if is_later.any() and not is_later.all() else samples


def _write_digests(
    directory: RunDirectory, dataset: Dataset, config: Config, parent: TrainedRun | None
) -> None:
    first_stage = dataset.compute_training_digests()
    is_wider = config.train.refit and dataset.task.cutoffs is None  # or they cover all rows already
    every_stage = dataset.compute_training_digests(is_refit=True) if is_wider else first_stage
    inherited = parent.get_training_rows().digests if parent else None
    if inherited is not None:
        first_stage = np.union1d(first_stage, inherited)
    decides_split = dataset.samples.table.trained_until is not None
    directory.write_digests(first_stage, every_stage, inherited if decides_split else None)
