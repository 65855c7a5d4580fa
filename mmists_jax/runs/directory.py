"""The run directory, as docs/reference.md describes it."""

import contextlib
import json
from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from mmists_jax.config import PATH_SETTINGS, Config, load_config
from mmists_jax.data.overlap import Digests
from mmists_jax.errors import InputError
from mmists_jax.models.priors.architectures import get_weights_path, load_prior
from mmists_jax.models.priors.base import Prior
from mmists_jax.runs.event_log import append_events
from mmists_jax.runs.metadata import FORMAT_VERSION, RunMetadata, parse_metadata
from mmists_jax.runtime.filesystem import write_atomically, write_text

CONFIG = "config.yaml"
METADATA = "run.json"
PRIOR_WEIGHTS = "prior.safetensors"
METRICS = "metrics.jsonl"
EVENTS = "events.out.tfevents.metrics"
TRAINING_DIGESTS = "training_digests.npy"
FIRST_STAGE_MASK = "first_stage_mask.npy"
INHERITED_DIGESTS = "inherited_digests.npy"
HELD_OUT_SCORES = "held_out_scores.json"
UNFINISHED = "unfinished"
CHECKPOINTS = "checkpoints"
REFIT = "refit"
ENTRY_NAMES = (
    *(CONFIG, METADATA, PRIOR_WEIGHTS, METRICS, EVENTS, HELD_OUT_SCORES),
    *(TRAINING_DIGESTS, FIRST_STAGE_MASK, INHERITED_DIGESTS, UNFINISHED, CHECKPOINTS, REFIT),
)


def parse_metrics(content: bytes) -> list[dict[str, Any]]:
    """Returns the lines of a metrics.jsonl, one for each epoch."""
    lines = []
    for line in content.splitlines():
        with contextlib.suppress(ValueError):  # a line that a kill or a full disk truncated
            lines.append(json.loads(line))
    return lines


class RunDirectory:
    """The paths of a run, and the files that training writes there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.best = path / CHECKPOINTS / "best"
        self.latest = path / CHECKPOINTS / "latest"
        self.note_correction = path / CHECKPOINTS / "notes"
        self.unfinished = path / UNFINISHED

    @property
    def refit(self) -> "RunDirectory":
        """Holds the checkpoints and metrics of the training on all the data."""
        return RunDirectory(self.path / REFIT)

    @property
    def is_in_training(self) -> bool:
        """Whether a stage has begun and not ended."""
        return self.unfinished.exists() or self.refit.unfinished.exists()

    def read_metadata(self) -> tuple[Config, RunMetadata | None]:
        """The metadata are None for a saved pretrained model, which has seen no table."""
        if not (self.path / METADATA).is_file():
            raise InputError(f"{self.path} is not a run directory: it has no {METADATA}")
        try:
            fields = json.loads((self.path / METADATA).read_bytes())
            if (version := fields["format_version"]) <= FORMAT_VERSION:
                config = load_config([self.path / CONFIG])
                return config, None if fields.get("pretrained") else parse_metadata(fields, config)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"the run {self.path} is corrupt: {_describe_error(error)}") from None
        raise InputError(
            f"{self.path} has run format {version}, and this mmists reads up to {FORMAT_VERSION}; "
            "upgrade mmists"
        )

    def initialise_or_verify_run(
        self, config: Config, metadata: RunMetadata, prior_weights: bytes | None = None
    ) -> None:
        """Starts a run here, or checks that the one begun earlier is the same.

        Args:
            prior_weights: The prior's file, if not that of `config`.
        """
        if not (self.path / METADATA).exists():
            self._initialise_run(config, metadata, prior_weights)
            return
        old_config, old = self.read_metadata()
        if old is None:
            raise InputError(f"{self.path} holds a pretrained model; choose a new directory")
        if changes := self._list_changes(old_config, old, config, metadata):
            is_update = changes == ["the data differ"]
            raise InputError(
                f"{self.path} holds another run ({'; '.join(changes)}); choose a new directory"
                + ", and update this run into it with --init-from" * is_update
            )
        update = {"store_root": metadata.store_root, "end_time": metadata.end_time}
        self._write_metadata(config, old.model_copy(update=update))

    def load_prior(self, config: Config) -> Prior | None:
        """The run keeps a copy of the weights, so that a later release's prior cannot change it."""
        return load_prior(self.path / PRIOR_WEIGHTS) if config.model.prior else None

    def write_digests(
        self, first_stage: Digests, every_stage: Digests, inherited: Digests | None
    ) -> None:
        """Writes the digests of the rows that the run trains on before its refit, and in all.

        Args:
            inherited: Those of the run that a warm start continues.
        """
        digests = np.union1d(first_stage, every_stage)
        arrays = {
            TRAINING_DIGESTS: digests,
            FIRST_STAGE_MASK: np.isin(digests, first_stage, assume_unique=True),
            INHERITED_DIGESTS: inherited,
        }
        for name, array in arrays.items():
            if array is not None:
                with write_atomically(self.path / name) as scratch:
                    np.save(scratch, array)

    def read_metrics(self) -> list[dict[str, Any]]:
        """Returns a line for each finished epoch."""
        path = self.path / METRICS
        return parse_metrics(path.read_bytes() if path.exists() else b"")

    def add_metrics(self, line: dict[str, Any]) -> None:
        """Appends one epoch's line."""
        with (self.path / METRICS).open("a", encoding="utf-8") as file:
            file.write(json.dumps(line) + "\n")
        append_events(self.path / EVENTS, [line])

    def rewind_metrics(self, epoch: int) -> None:
        """Deletes the lines after `epoch`, whose epochs are about to run again."""
        kept = [line for line in self.read_metrics() if line["epoch"] <= epoch]
        write_text(self.path / METRICS, "".join(json.dumps(line) + "\n" for line in kept))
        (self.path / EVENTS).unlink(missing_ok=True)
        append_events(self.path / EVENTS, kept)

    def _list_changes(
        self, old_config: Config, old: RunMetadata, config: Config, metadata: RunMetadata
    ) -> list[str]:
        before = old_config.to_settings()
        now = config.to_settings()
        before["train.refit"] = before["train.refit"] or now["train.refit"]  # it may follow a run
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
        if changes:
            return changes
        # A run outlives a release of the shipped prior, but a named file must be the run's.
        named = config.model.prior and config.model.prior_weights
        if named and Path(named).is_file():
            is_same = Path(named).read_bytes() == (self.path / PRIOR_WEIGHTS).read_bytes()
            changes += [] if is_same else ["the prior's weights differ"]
        if (old.release and old.release.digest) != (metadata.release and metadata.release.digest):
            changes.append("the backbone differs")
        return changes

    def _initialise_run(
        self, config: Config, metadata: RunMetadata, prior_weights: bytes | None
    ) -> None:
        settings = self.path / CONFIG
        # A start that was killed leaves this same config and nothing else.
        is_same_config = settings.is_file() and settings.read_text("utf-8") == config.to_yaml()
        for name in (METRICS, CHECKPOINTS, REFIT, *([] if is_same_config else [CONFIG])):
            if (self.path / name).exists():
                raise InputError(
                    f"{self.path} is not a run directory, yet holds {name}; choose a new directory"
                )
        if config.model.prior:
            if prior_weights is None:
                load_prior(get_weights_path(config))  # a bad file is rejected by its own name
                prior_weights = get_weights_path(config).read_bytes()
            with write_atomically(self.path / PRIOR_WEIGHTS) as scratch:
                scratch.write_bytes(prior_weights)
        self._write_metadata(config, metadata)

    def _write_metadata(self, config: Config, metadata: RunMetadata) -> None:
        write_text(self.path / CONFIG, config.to_yaml())
        write_text(self.path / METADATA, metadata.model_dump_json(indent=1))


def _describe_error(error: Exception) -> str:
    if isinstance(error, InputError):
        return error.command_message
    if isinstance(error, pydantic.ValidationError):
        field = ".".join(map(str, error.errors()[0]["loc"]))
        return f"{METADATA} failed validation at the field {field!r}"
    return f"{METADATA} failed validation ({type(error).__name__}: {error})"
