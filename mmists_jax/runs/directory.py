"""The run directory, as docs/formats.md describes it."""

import contextlib
import filecmp
import json
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from mmists_jax.batching.batcher import Batcher
from mmists_jax.batching.layout import Layout
from mmists_jax.config import PATH_SETTINGS, Config, load_config
from mmists_jax.data.overlap import Digests
from mmists_jax.data.scaling import Vector
from mmists_jax.data.task import Task
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.scaling import TokenScaling
from mmists_jax.errors import InputError
from mmists_jax.evaluation.baselines import BaselineParameters
from mmists_jax.filesystem import write_atomically, write_text
from mmists_jax.prior.inference import PretrainedPrior
from mmists_jax.runs import checkpoints
from mmists_jax.runs.event_log import append_events

FORMAT_VERSION = 2


class RunMetadata(pydantic.BaseModel, frozen=True):
    """The contents of run.json."""

    format_version: int = FORMAT_VERSION
    data_digest: str
    task: Task
    notes: bool  # whether it was trained with any
    layout: Layout
    token_scaling: TokenScaling | None
    release: Release | None
    store_root: str | None  # None for the default
    settings: dict[str, Any] = {}  # to notice an edit of config.yaml
    prior_statistics: Vector | None = None  # of the train split, with a row for each variable
    baselines: BaselineParameters | None = None  # None in run format 1
    end_time: float | None = None  # of the last target, in a split by time
    initial_weights_digest: str | None = None  # of a warm start

    def build_batcher(self, config: Config, prior: PretrainedPrior | None = None) -> Batcher:
        prior_width = 0 if prior is None else prior.width
        return Batcher(self.task, config.model, self.layout, self.token_scaling, prior_width)


def _migrate_metadata(metadata: RunMetadata, config: Config) -> RunMetadata:
    if metadata.format_version > 1 or config.data.benchmark:
        return metadata
    unscored = metadata.task.scaling.list_unscaled(metadata.task.variables)
    task = metadata.task.model_copy(update={"unscored_variables": unscored})
    return metadata.model_copy(update={"task": task})


class RunDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.best, self.latest = path / "checkpoints" / "best", path / "checkpoints" / "latest"
        self.note_correction = path / "checkpoints" / "notes"
        self.unfinished = path / "unfinished"
        self._training_digests = path / "training_digests.npy"
        self._inherited_digests = path / "inherited_digests.npy"
        self.prior_weights = path / "prior.safetensors"
        self._events = path / "events.out.tfevents.metrics"

    @property
    def refit(self) -> "RunDirectory":
        """Holds the checkpoints and metrics of the training on all the data."""
        return RunDirectory(self.path / "refit")

    def read_metadata(self) -> tuple[Config, RunMetadata]:
        if not (self.path / "run.json").is_file():
            raise InputError(f"{self.path} is not a run directory: it has no run.json")
        try:
            fields = json.loads((self.path / "run.json").read_bytes())
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                config = load_config([self.path / "config.yaml"])
                return config, _migrate_metadata(RunMetadata.model_validate(fields), config)
        except (ValueError, KeyError, TypeError) as error:
            reason = error if isinstance(error, InputError) else "run.json is not as it was written"
            raise InputError(f"the run {self.path} is corrupt: {reason}") from None
        raise InputError(
            f"{self.path} has run format {version}, and this mmists reads up to {FORMAT_VERSION}; "
            "upgrade mmists"
        )

    def initialise_or_verify_run(
        self, config: Config, metadata: RunMetadata, prior_weights: Path | None = None
    ) -> None:
        """Starts a run here, or checks that the one begun earlier is the same."""
        if not (self.path / "run.json").exists():
            self._initialise_run(config, metadata, prior_weights)
            return
        old_config, old = self.read_metadata()
        before, now = old_config.to_settings(), config.to_settings()
        before["train.refit"] |= now["train.refit"]  # a refit may follow a finished run
        # Files may move: their contents are compared instead.
        changes = [
            f"{key} was {before[key]!r}"
            for key in now
            if before[key] != now[key] and key not in PATH_SETTINGS
        ]
        if old.data_digest != metadata.data_digest:
            changes.append("the data differ")
        if old.initial_weights_digest != metadata.initial_weights_digest:
            changes.append("it starts from other weights")
        # A run outlives a release of the shipped prior, but a named file must be the run's.
        weights = config.model.prior_weights
        if not changes and weights and config.model.prior and Path(weights).is_file():
            is_same = filecmp.cmp(weights, self.prior_weights, shallow=False)
            changes += [] if is_same else ["the prior's weights differ"]
        if not changes and (old.release and old.release.digest) != (
            metadata.release and metadata.release.digest
        ):
            changes.append("the backbone differs")
        if changes:
            raise InputError(
                f"{self.path} holds another run ({'; '.join(changes)}); choose a new directory"
                + ", and update this run into it with --init-from"
                * (changes == ["the data differ"])
            )
        update = {"store_root": metadata.store_root, "end_time": metadata.end_time}
        self._write_metadata(config, old.model_copy(update=update))

    def load_prior(self, config: Config) -> PretrainedPrior | None:
        """The run keeps a copy of the weights, so that a later release's prior cannot change it."""
        return PretrainedPrior(self.prior_weights) if config.model.prior else None

    def read_training_digests(self) -> Digests | None:
        """None for run format 1, or where the user removed the file."""
        return _read_digests(self._training_digests)

    def read_inherited_digests(self) -> Digests | None:
        """Those of the run that a warm start continued, unless the split is by time."""
        return _read_digests(self._inherited_digests)

    def write_digests(self, training: Digests, inherited: Digests | None = None) -> None:
        files = {self._training_digests: training, self._inherited_digests: inherited}
        for path, digests in files.items():
            if digests is not None:
                with write_atomically(path) as scratch:
                    np.save(scratch, digests)

    def has_copy_at(self, path: Path) -> bool:
        """The same settings, data and prior, with the same validation error at every epoch."""
        other, files = RunDirectory(path), ("config.yaml", "run.json", self.prior_weights.name)
        names = [name for name in files if (self.path / name).exists()]
        same, _, _ = filecmp.cmpfiles(self.path, other.path, names, shallow=False)
        alike = same == names and self._list_validation_errors() == other._list_validation_errors()
        return alike and all(  # a zero-shot run has no checkpoint
            checkpoints.load_newest_checkpoint(path / directory.relative_to(self.path)) is not None
            for directory in (self.best, self.note_correction, self.refit.best)
            if directory.exists()
        )

    def read_metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        lines = []
        for line in path.read_bytes().splitlines() if path.exists() else []:
            with contextlib.suppress(ValueError):  # a line that a kill or a full disk cut short
                lines.append(json.loads(line))
        return lines

    def add_metrics(self, line: dict[str, Any]) -> None:
        with (self.path / "metrics.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        append_events(self._events, [line])

    def rewind_metrics(self, epoch: int) -> None:
        """Forgets the epochs after the checkpoint, which are about to run again."""
        kept = [line for line in self.read_metrics() if line["epoch"] <= epoch]
        write_text(self.path / "metrics.jsonl", "".join(json.dumps(line) + "\n" for line in kept))
        self._events.unlink(missing_ok=True)
        append_events(self._events, kept)

    def _list_validation_errors(self) -> list[float]:
        return [line["val_mse"] for line in self.read_metrics()]

    def _initialise_run(
        self, config: Config, metadata: RunMetadata, prior_weights: Path | None
    ) -> None:
        settings = self.path / "config.yaml"
        # A start that was killed leaves this same config and nothing else.
        is_same_config = (
            settings.is_file() and settings.read_text(encoding="utf-8") == config.to_yaml()
        )
        for name in (
            "metrics.jsonl",
            "checkpoints",
            "refit",
            *([] if is_same_config else ["config.yaml"]),
        ):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} is not a run directory, yet holds {name}; choose a new directory"
                )
        if config.model.prior:
            weights = PretrainedPrior(prior_weights or config.model.prior_weights).path.read_bytes()
            with write_atomically(self.prior_weights) as scratch:
                scratch.write_bytes(weights)
        self._write_metadata(config, metadata)

    def _write_metadata(self, config: Config, metadata: RunMetadata) -> None:
        write_text(self.path / "config.yaml", config.to_yaml())
        write_text(self.path / "run.json", metadata.model_dump_json(indent=1))


def _read_digests(path: Path) -> Digests | None:
    try:
        return np.asarray(np.load(path))
    except FileNotFoundError:
        return None
    except (ValueError, EOFError):
        raise InputError(f"{path} is corrupt; run the train command again to rewrite it") from None
