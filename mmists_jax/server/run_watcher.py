"""Finding the newest finished run in a directory, and replacing the served model with it."""

import contextlib
import logging
import time
from pathlib import Path
from typing import NamedTuple

from mmists_jax.errors import InputError
from mmists_jax.runs.directory import (
    CHECKPOINTS,
    HELD_OUT_SCORES,
    METADATA,
    PRIOR_WEIGHTS,
    REFIT,
    RunDirectory,
)
from mmists_jax.server.served_model import ServedModel

log = logging.getLogger("mmists")

POLL_SECONDS = 2.0


class RunVersion(NamedTuple):
    """One state of a run's files. A later `weights_time` is a newer run."""

    weights_time: int
    path: Path
    files: frozenset[tuple[Path, int, int]]  # with their sizes and modification times


def read_version(path: Path) -> RunVersion | None:
    """Returns None unless `path` holds a run that nothing is training."""
    directory = RunDirectory(path)
    with contextlib.suppress(OSError):  # a file may go while it is listed
        if not (path / METADATA).is_file() or directory.is_in_training:
            return None
        weights = [
            *path.glob(PRIOR_WEIGHTS),
            *(path / CHECKPOINTS).rglob("*"),
            *(path / REFIT).rglob("*"),
        ]
        # The held-out scores are written after training, and no route reads them.
        others = [file for file in path.iterdir() if file.name != HELD_OUT_SCORES]
        statuses = {file: file.stat() for file in (*others, *weights) if file.is_file()}
        files = frozenset((file, s.st_size, s.st_mtime_ns) for file, s in statuses.items())
        times = [modified for file, _, modified in files if file in weights]
        return RunVersion(max(times, default=0), path, files)
    return None


class RunWatcher:
    """Holds the model of the newest run that loads.

    Args:
        root: A run directory, a symlink to one, or a directory of runs.
        backbone: A copy of the runs' MLLM, if that has moved.
    """

    def __init__(self, root: Path, backbone: str | None = None) -> None:
        self._root = root
        self._backbone = backbone
        self._version: RunVersion | None = None
        self._rejected: set[RunVersion] = set()
        if (model := self._load_newer_run()) is None:
            raise InputError(f"{root} is not a finished run that loads, and holds none")
        self.model = model

    def refresh_model(self) -> None:
        """Replaces `model` if there is a newer run. A request keeps the one that it began with."""
        self.model = self._load_newer_run() or self.model

    def poll_forever(self) -> None:
        """Calls `refresh_model` every few seconds."""
        while True:
            time.sleep(POLL_SECONDS)
            self.refresh_model()

    def _list_candidates(self) -> list[RunVersion]:
        """The runs that should replace the served one, newest first."""
        root = self._root.resolve()
        # A hidden directory is one that is still being written.
        paths = [root] if (root / METADATA).exists() else list(root.glob("[!.]*"))
        versions = list(filter(None, map(read_version, paths)))
        if (served := self._version) and served.path in paths:
            versions = [
                version
                for version in versions
                if version != served
                and (version.path == served.path or version.weights_time > served.weights_time)
            ]
        return sorted(versions, key=lambda version: version[:2], reverse=True)

    def _load_newer_run(self) -> ServedModel | None:
        versions = self._list_candidates()
        self._rejected.intersection_update(versions)
        for version in versions:
            if version not in self._rejected and (model := self._load_version(version)):
                self._version = version
                log.info(f"Loaded the run {version.path}.")
                return model
        return None

    def _load_version(self, version: RunVersion) -> ServedModel | None:
        try:
            model = ServedModel.load_run(version.path, self._backbone)
        except Exception as error:  # a corrupt file can raise any type, and must not end polling
            log.warning(f"Skipped the run {version.path} until its files change: {error}")
            self._rejected.add(version)
            return None
        return model if read_version(version.path) == version else None
