"""Orbax checkpoints of named arrays, each with a checksum. Every host must make the same calls."""

import contextlib
import logging
import os
import re
import shutil
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from mmists_jax.runtime.devices import broadcast_flag, run_on_primary_host
from mmists_jax.runtime.filesystem import escape_local_path

log = logging.getLogger("mmists")

Arrays = dict[str, np.ndarray]
_ARRAY_KEY = "/.zarray"  # ends the key of each array's metadata
_ABSL_LOCK = threading.RLock()


def save_checkpoint(directory: Path, epoch: int, arrays: Arrays, keep: int) -> None:
    """Writes `directory/epoch` atomically, then deletes all but `keep` - 1 earlier ones."""
    path = directory.resolve() / str(epoch)
    checksum = _compute_checksum(arrays)
    # A resumed run can save an epoch that already has an identical checkpoint.
    earlier = restore_checkpoint(path) if broadcast_flag(path.exists()) else None
    if broadcast_flag(earlier is None or _compute_checksum(earlier) != checksum):
        _remove_checkpoints([*directory.glob("*-tmp*"), *directory.glob(path.name)])
        _write_arrays(path, arrays | {"checksum": np.array(checksum)})
    kept = [old for old in list_checkpoints(directory) if int(old.name) <= epoch][:keep]
    obsolete = [old for old in list_checkpoints(directory) if old not in kept]
    _remove_checkpoints([*directory.glob("*-tmp*"), *obsolete])


def load_newest_checkpoint(directory: Path) -> Arrays | None:
    """The newest checkpoint that is not corrupt, if any."""
    for path in list_checkpoints(directory):
        if (arrays := restore_checkpoint(path)) is not None:
            return arrays
        log.warning(f"The checkpoint {path} is corrupt, or cannot be read.")
    return None


def restore_checkpoint(path: Path) -> Arrays | None:
    """Reads orbax's format with TensorStore, which imports far faster than orbax."""
    try:
        base = {"driver": "ocdbt", "base": {"driver": "file", "path": f"{path.resolve()}/"}}
        store = tensorstore.KvStore.open(base).result()
        keys = sorted(key.decode() for key in store.list().result())
        names = [key.removesuffix(_ARRAY_KEY) for key in keys if key.endswith(_ARRAY_KEY)]
        opened = [tensorstore.open({"driver": "zarr"}, kvstore=store / f"{n}/") for n in names]
        reads = [array.result().read() for array in opened]
        arrays = {name: read.result() for name, read in zip(names, reads, strict=True)}
        return arrays if arrays.pop("checksum") == _compute_checksum(arrays) else None
    except (ValueError, KeyError):
        log.debug("restoring failed", exc_info=True)
        return None


def list_checkpoints(directory: Path) -> list[Path]:
    """The complete checkpoints in `directory`, newest first."""
    finished = [path for path in directory.glob("*") if path.name.isdigit()]
    return sorted(finished, key=lambda path: -int(path.name))


def create_checkpointer() -> Any:
    """It saves synchronously and deletes nothing; a CheckpointManager's policy may skip a save."""
    with _redirect_absl_log():
        import orbax.checkpoint as ocp  # imported lazily, so as not to delay the first step

        return ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=True))


def _write_arrays(path: Path, arrays: Arrays) -> None:
    try:
        with _redirect_absl_log():
            create_checkpointer().save(escape_local_path(path), arrays)
    except ValueError as error:  # how TensorStore reports a full disk
        if code := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
            raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
        raise OSError(f"could not write {path}: {str(error).split(' [')[0]}") from error


@contextlib.contextmanager
def _redirect_absl_log() -> Iterator[None]:
    """Within the block, orbax's messages are debug records of the logger `mmists.orbax`.

    Orbax logs through absl, whose `log` calls `logging.basicConfig` for a message of any level.
    """
    from absl import logging as absl_logging

    def log_message(level: int, msg: object, *arguments: object, **options: Any) -> None:
        log.getChild("orbax").debug(msg, *arguments, **options)

    with _ABSL_LOCK:
        original = absl_logging.log
        absl_logging.log = log_message
        try:
            yield
        finally:
            absl_logging.log = original


def _remove_checkpoints(paths: list[Path]) -> None:
    def remove_paths() -> None:
        for path in paths:
            # Renamed first, so that an interrupted deletion leaves no partial checkpoint.
            shutil.rmtree(path if "-tmp" in path.name else path.rename(f"{path}.removed-tmp"))

    run_on_primary_host(remove_paths)


def _compute_checksum(arrays: Arrays) -> int:
    return zlib.crc32(b"".join(np.asarray(arrays[name]).tobytes() for name in sorted(arrays)))
