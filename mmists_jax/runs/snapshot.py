"""A run's files in memory, so that a loaded model outlives any change to its directory."""

import contextlib
import dataclasses
import io
from pathlib import Path
from typing import Any

import numpy as np

from mmists_jax.data.overlap import Digests
from mmists_jax.errors import InputError
from mmists_jax.runs import checkpoints, directory
from mmists_jax.runtime.filesystem import write_atomically, write_files


@dataclasses.dataclass(frozen=True)
class RunSnapshot:
    """The content of each file, by its path within the run directory."""

    files: dict[str, bytes]

    @staticmethod
    def read(path: Path) -> "RunSnapshot":
        """Reads the run's own files, and none that a user put beside them."""
        files = {}
        for name in directory.ENTRY_NAMES:
            for file in filter(Path.is_file, [path / name, *(path / name).rglob("*")]):
                with contextlib.suppress(FileNotFoundError):  # training deletes old checkpoints
                    files[file.relative_to(path).as_posix()] = file.read_bytes()
        return RunSnapshot(files)

    @property
    def prior_weights(self) -> bytes | None:
        return self.files.get(directory.PRIOR_WEIGHTS)

    def parse_metrics(self) -> list[dict[str, Any]]:
        """Returns a line for each epoch before any refit."""
        return directory.parse_metrics(self.files.get(directory.METRICS, b""))

    def parse_training_digests(self, is_refit: bool) -> Digests | None:
        """Those of the rows that the refitted weights saw, or else the weights before the refit.

        The result is None for run format 1, or where the user removed the file.
        """
        digests = self._parse_array(directory.TRAINING_DIGESTS)
        mask = self._parse_array(directory.FIRST_STAGE_MASK)
        return digests if is_refit or digests is None or mask is None else digests[mask]

    def parse_inherited_digests(self) -> Digests | None:
        """Those of the run that a warm start continued, unless the cutoffs exclude its rows."""
        return self._parse_array(directory.INHERITED_DIGESTS)

    def write_copy(self, target: Path) -> None:
        """Writes the run to a new or empty directory, unless that already holds it."""
        if self._has_copy_at(target):
            return
        if target.is_file() or (target.exists() and any(target.iterdir())):
            raise InputError(
                f"{target} already exists and is not an empty directory; choose another"
            )
        with write_atomically(target) as scratch:
            write_files(scratch, self.files)

    def _has_copy_at(self, path: Path) -> bool:
        """The same settings, data and prior, with the same losses at every epoch."""
        if RunSnapshot.read(path)._describe_model() != self._describe_model():
            return False
        copy = directory.RunDirectory(path)
        return all(
            checkpoints.load_newest_checkpoint(checkpoint) is not None
            for checkpoint in (copy.best, copy.note_correction, copy.refit.best)
            if any(Path(name).is_relative_to(checkpoint.relative_to(path)) for name in self.files)
        )

    def _describe_model(self) -> object:
        names = directory.CONFIG, directory.METADATA, directory.PRIOR_WEIGHTS
        losses = [(line["train_loss"], line.get("val_mse")) for line in self.parse_metrics()]
        return [self.files.get(name) for name in names], losses

    def _parse_array(self, name: str) -> np.ndarray | None:
        try:
            return np.asarray(np.load(io.BytesIO(self.files[name])))
        except KeyError:
            return None
        except (ValueError, EOFError):
            raise InputError(
                f"the run's {name} is corrupt; run the train command again to rewrite it"
            ) from None
