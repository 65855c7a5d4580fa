"""A run in memory. It is immutable, and builds the `Pipeline` that forecasts with it."""

import abc
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from mmists_jax.config import Config
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.embeddings.extractor import Extractor
from mmists_jax.embeddings.lookup import open_stores
from mmists_jax.embeddings.readers import ExtractedNotes, ExtractedTokens, MllmReaders, MllmStores
from mmists_jax.embeddings.spec import Spec
from mmists_jax.embeddings.store import UnusableStoreError
from mmists_jax.errors import InputError, format_count, format_names
from mmists_jax.inference.assembly import PipelineBuilder, build_zero_shot_pipeline
from mmists_jax.inference.notes.correction import NoteCorrection
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.inference.prediction import PredictionInput, TrainingRows
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.models.mmists.network import Ensemble
from mmists_jax.models.priors.base import Prior
from mmists_jax.runs.directory import CONFIG
from mmists_jax.runs.metadata import RunMetadata
from mmists_jax.runs.snapshot import RunSnapshot
from mmists_jax.runs.table_settings import check_note_use, resolve_data_config

log = logging.getLogger("mmists")


@dataclasses.dataclass(frozen=True)
class Run(abc.ABC):
    """A model that was fitted to one table or benchmark.

    Attributes:
        snapshot: Its files, which `Forecaster.save` writes.
        backbone_directory: A local copy of the MLLM, if the user named one.
    """

    config: Config
    metadata: RunMetadata
    prior: Prior | None
    snapshot: RunSnapshot
    backbone_directory: str | None = dataclasses.field(default=None, kw_only=True)
    is_pretrained: ClassVar[bool] = False

    @property
    def task(self) -> Task:
        return self.metadata.task

    @property
    def is_refit(self) -> bool:
        """Whether it forecasts with weights that were trained on every split."""
        return False

    @property
    def has_refit_stage(self) -> bool:
        """Whether it has or will have such weights, even if it does not forecast with them."""
        return False

    @abc.abstractmethod
    def build_pipeline(self, readers: MllmReaders) -> Pipeline:
        """Returns the pipeline that forecasts with `readers`, which may be empty."""

    @abc.abstractmethod
    def describe_training(self) -> str:
        """Returns a phrase for `describe`."""

    def get_trained_run(self) -> "TrainedRun | None":
        """Returns itself if it has weights that a warm start can continue."""
        return None

    def drop_refit(self) -> Self:
        """Returns the run as it was before any refit, for which the other splits are held out."""
        return self

    def get_training_rows(self) -> TrainingRows | None:
        """Returns what identifies the rows that its weights were trained on, if there are any."""
        return None

    def open_stores(self, samples: WindowSet, root: Path | None, extract: bool) -> MllmStores:
        """Returns the MLLM's states of a whole data set. Only `extract` may load the backbone."""
        return MllmStores()

    def build_extracting_readers(self) -> MllmReaders:
        """Returns readers that run the MLLM, for windows that no store holds."""
        return MllmReaders()

    def prepare_prediction(
        self, tables: InputTables, options: Mapping[str, Any], mllm: bool
    ) -> PredictionInput:
        """Reads a table of histories as the run's own was read, and chooses the pipeline."""
        mllm = mllm and self.config.model.mllm
        if not check_note_use(self.metadata.notes, tables.notes is not None, mllm):
            tables = dataclasses.replace(tables, uses_notes=False)
        config = resolve_data_config(self.config, tables.table, options).drop_split_columns()
        pipeline = self.build_pipeline(self.build_extracting_readers() if mllm else MllmReaders())
        table = read_histories(config, tables, self.task)
        return PredictionInput(table, config, pipeline, self.get_training_rows())

    def describe(self) -> str:
        """Returns one line on the task, the variables' roles and the training."""
        task = self.task
        history, horizon, _ = task.format_durations()
        others = [name for name in task.variables if name not in task.targets + task.known_future]
        roles: dict[str, Sequence[str]] = {
            "targets": task.targets,
            "inputs": others,
            "known_future": task.known_future,
            "static": [static.name for static in task.statics],
        }
        parts = [f"history={history!r}", f"horizon={horizon!r}"]
        parts += ["context='all'"] * task.reads_whole_past
        parts += [f"{role}=[{format_names(names, 6)}]" for role, names in roles.items() if names]
        return f"{', '.join(parts)}, mllm={self.config.model.mllm}; {self.describe_training()}"


@dataclasses.dataclass(frozen=True)
class ZeroShotRun(Run):
    """The prior alone, with the splits and scales that scoring needs."""

    prior: Prior

    def build_pipeline(self, readers: MllmReaders) -> Pipeline:
        return build_zero_shot_pipeline(self.prior, self.task, self.metadata.prior_statistics)

    def describe_training(self) -> str:
        return "zero-shot"


@dataclasses.dataclass(frozen=True)
class TrainedRun(Run):
    """A trained network, with the steps that were fitted to its validation errors.

    Attributes:
        path: The directory that it was loaded from, for messages.
        best: The best checkpoint's arrays: its weights, its blend and its calibration.
        refitted: The arrays of the refit's last checkpoint, if it forecasts with those weights.
    """

    path: Path
    spec: Spec
    extractor: Extractor
    builder: PipelineBuilder
    best: dict[str, np.ndarray]
    refitted: dict[str, np.ndarray] | None
    note_correction: NoteCorrection | None

    @property
    def checkpoint(self) -> dict[str, np.ndarray]:
        """The arrays that it forecasts with."""
        return self.best | (self.refitted or {})

    @property
    def weights(self) -> Ensemble:
        return self.builder.network.from_arrays(self.checkpoint)

    @property
    def is_refit(self) -> bool:
        return self.refitted is not None

    @property
    def has_refit_stage(self) -> bool:
        return bool(self.config.train.refit)

    def build_pipeline(self, readers: MllmReaders) -> Pipeline:
        return self.builder.build_pipeline(self.weights, self.best, readers, self.note_correction)

    def describe_training(self) -> str:
        epochs = self.snapshot.parse_metrics()
        description = f"trained for {format_count(len(epochs), 'epoch')}"
        if errors := [line["val_mse"] for line in epochs if "val_mse" in line]:
            description += f", best validation MSE {min(errors):.4g}"
        return description + ", refitted on all the data" * self.is_refit

    def get_trained_run(self) -> "TrainedRun":
        return self

    def drop_refit(self) -> Self:
        return dataclasses.replace(self, refitted=None)

    @property
    def trained_end_time(self) -> float | None:
        """In a split by time, the latest target that these weights or their ancestors saw."""
        if self.task.cutoffs is None:
            return None
        before_validation = float(np.nextafter(self.task.cutoffs[0], -np.inf))
        own = self.metadata.end_time if self.is_refit else None
        times = before_validation, own, self.metadata.initial_end_time
        return max(time for time in times if time is not None)

    def get_training_rows(self) -> TrainingRows:
        digests = self.snapshot.parse_training_digests(self.is_refit)
        return TrainingRows(digests, self.metadata.end_time if self.is_refit else None)

    def build_extracting_readers(self) -> MllmReaders:
        return {
            "off": MllmReaders(),
            "fusion": MllmReaders(tokens=ExtractedTokens(self.extractor)),
            "notes": MllmReaders(notes=ExtractedNotes(self.extractor)),
        }[self.metadata.mllm_mode]

    def open_stores(self, samples: WindowSet, root: Path | None, extract: bool) -> MllmStores:
        mode = self.metadata.mllm_mode
        if mode == "off" or (mode == "notes" and not len(samples.table.notes)):
            return MllmStores()
        stored_root = self.metadata.store_root and Path(self.metadata.store_root)
        if root is None and stored_root and stored_root.is_dir():
            root = stored_root
        try:
            extractor = self.extractor if extract else None
            stores = open_stores(self.spec, samples, self.config, root, extractor)
        except UnusableStoreError as error:
            source = [
                "--config",
                str(self.path / CONFIG),
                *(["--store", str(root)] if root else []),
            ]
            raise error.add_extract_command(source) from None
        assert stores.release is not None and self.metadata.release is not None
        if stores.release.digest != self.metadata.release.digest:
            raise InputError(
                "the token store of this data was made by another release of the backbone than "
                "the run was trained with; give its data with --data, and a new --store"
            )
        return stores
