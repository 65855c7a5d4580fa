"""Orbax checkpoints of named arrays, each with a checksum. Every host must make the same calls."""

import logging
import os
import re
import shutil
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import tensorstore

from mmists_jax.devices import broadcast_flag, run_on_primary_host

log = logging.getLogger("mmists")

Arrays = dict[str, np.ndarray]
_ARRAY_KEY = "/.zarray"  # ends the key of each array's metadata


def save_checkpoint(directory: Path, epoch: int, arrays: Arrays, keep: int) -> None:
    """Writes `directory/epoch` atomically, then deletes all but `keep` - 1 earlier ones."""
    path, checksum = directory.resolve() / str(epoch), _compute_checksum(arrays)
    # A resumed run can save an epoch that already has an identical checkpoint.
    earlier = restore_checkpoint(path) if broadcast_flag(path.exists()) else None
    if broadcast_flag(earlier is None or _compute_checksum(earlier) != checksum):
        _remove_checkpoints([*directory.glob("*-tmp*"), *directory.glob(path.name)])
        try:
            create_checkpointer().save(path, arrays | {"checksum": np.array(checksum)})
        except ValueError as error:  # how TensorStore reports a full disk
            if code := re.search(r"(?:OS error |os_error_code=')(\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1])), str(path)) from error
            raise OSError(f"could not write {path}: {str(error).split(' [')[0]}") from error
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
    import orbax.checkpoint as ocp  # imported lazily, so as not to delay the first step

    logging.getLogger("absl").addFilter(_filter_orbax_log)
    # It saves synchronously and deletes nothing; a CheckpointManager's policy may skip a save.
    return ocp.Checkpointer(ocp.StandardCheckpointHandler(use_ocdbt=True))


def _filter_orbax_log(record: logging.LogRecord) -> bool:
    """Orbax's threads log the traceback of an error that is then raised to the caller."""
    return not (record.exc_info and "orbax" in record.pathname)


def _remove_checkpoints(paths: list[Path]) -> None:
    def remove_paths() -> None:
        for path in paths:
            # Renamed first, so that an interrupted deletion leaves no partial checkpoint.
            shutil.rmtree(path if "-tmp" in path.name else path.rename(f"{path}.removed-tmp"))

    run_on_primary_host(remove_paths)


def _compute_checksum(arrays: Arrays) -> int:
    return zlib.crc32(b"".join(np.asarray(arrays[name]).tobytes() for name in sorted(arrays)))
