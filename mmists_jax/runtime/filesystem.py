"""The cache directory, private permissions, atomic writes and locks."""

import errno
import functools
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

import filelock
import platformdirs

from mmists_jax.errors import InputError
from mmists_jax.runtime.paths import parse_path

log = logging.getLogger("mmists")

PARTIAL = ".partial-"
FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
URL_ROOTS = ("/gs", "/s3", "/az", "/hf")
PROCESS_ROOT = Path("/proc/self/root")


def get_cache_directory(name: str) -> Path:
    """The cache's subdirectory `name`. If that cannot be created, one that lasts until exit."""
    try:
        return create_cache_directory(name)
    except OSError as error:
        log.debug(f"Running without a cache: {error}")
        return make_private_directory(_get_temporary_cache().path / name)


def create_cache_directory(name: str) -> Path:
    """The cache's subdirectory `name`, for files that must outlast the process."""
    root = parse_path(os.environ.get("MMISTS_CACHE") or platformdirs.user_cache_dir("mmists"))
    return make_private_directory(root / name)


def check_cache_directory(name: str, remedy: str) -> None:
    """Raises `InputError` if `get_cache_directory` would return a temporary directory."""
    try:
        create_cache_directory(name)
    except OSError as error:
        raise InputError(
            f"the cache directory cannot be created ({error}); set MMISTS_CACHE, or {remedy}"
        ) from None


@functools.cache
def _get_temporary_cache() -> "ScratchDirectory":
    return ScratchDirectory()


def delete_oldest_files(directory: Path, max_file_count: int) -> None:
    """Keeps the `max_file_count` files in `directory` that were modified last."""
    files = filter(Path.is_file, directory.iterdir())
    for path in sorted(files, key=os.path.getmtime)[:-max_file_count]:
        path.unlink(missing_ok=True)


def escape_local_path(path: Path) -> str:
    """The absolute `path`, in a form that orbax and JAX cannot take for a URL.

    Their path library maps /gs/a to gs://a. On Linux, /proc/self/root/gs/a is the same local file.
    """
    path = path.resolve()
    if not any(path.is_relative_to(root) for root in URL_ROOTS):
        return str(path)
    if not PROCESS_ROOT.is_dir():
        raise InputError(
            f"orbax and JAX read a path under {Path(*path.parts[:2])} as a URL, so they cannot "
            f"write to {path}; choose another directory"
        )
    return f"{PROCESS_ROOT}{path}"


def make_private_directory(path: Path) -> Path:
    """Creates `path` if needed, restricts it to its owner, and returns it.

    Missing parents are created private too. Existing ones are unchanged.
    """
    for directory in reversed([path, *path.parents]):
        if not directory.is_dir():
            directory.mkdir(mode=0o700, exist_ok=True)
    restrict_to_owner(path)
    return path


def restrict_to_owner(path: Path) -> None:
    """Removes the permissions of the group and of others, where the file system allows it."""
    if (mode := path.stat().st_mode) & 0o077:
        # Another account's path, or a file system without modes, cannot be changed.
        with suppress(OSError):
            path.chmod(mode & 0o700)


class ScratchDirectory:
    """A private temporary directory. Only the process that made it deletes it, not its forks."""

    def __init__(self) -> None:
        self.path = Path(tempfile.mkdtemp(prefix="mmists-"))
        weakref.finalize(self, _delete_if_creator, self.path, os.getpid())


def _delete_if_creator(path: Path, creator_pid: int) -> None:
    if os.getpid() == creator_pid:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yields a scratch path that becomes `path` only if the block finishes."""
    if path.exists() and not (path.is_file() or path.is_dir()):
        raise InputError(f"{path} is a device or a pipe; write to a file")
    path = path.resolve()  # replace a symlink's target, not the symlink
    path.parent.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(dir=path.parent, prefix=PARTIAL) as scratch,
        add_path_to_errors(path),
    ):
        yield Path(scratch) / path.name
        os.replace(Path(scratch) / path.name, path)


def write_text(path: Path, text: str) -> None:
    """Writes UTF-8, atomically and durably."""
    with write_atomically(path) as scratch, scratch.open("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())  # it has no checksum, and must survive a power failure


def read_files(directory: Path) -> dict[str, bytes]:
    """Every file under `directory`, by its relative path."""
    paths = (path for path in directory.rglob("*") if path.is_file())
    return {path.relative_to(directory).as_posix(): path.read_bytes() for path in paths}


def write_files(directory: Path, files: dict[str, bytes]) -> None:
    """Writes `files` by their paths relative to `directory`, with modes from the umask."""
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(content)


@contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Sets `path` as the filename of an `OSError` that has none, such as that of a full disk."""
    try:
        yield
    except OSError as error:
        if error.filename is None and error.errno:
            error.filename = str(path)
        raise


def acquire_lock(lock: Path) -> AbstractContextManager[object]:
    """Locks the file `lock`, or raises `InputError` if another process holds it.

    The operating system releases the lock when the process exits, even after a kill.
    """
    try:
        return filelock.FileLock(lock).acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(
            f"another process is writing to {lock.parent}; wait for it to end, or if there is "
            f"none, delete {lock}"
        ) from None


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Creates `directory`, and excludes other writers from it for the block."""
    directory.mkdir(parents=True, exist_ok=True)
    with acquire_lock(directory / ".lock"), add_path_to_errors(directory):
        remove_partial_writes(directory)
        yield


def remove_partial_writes(directory: Path) -> None:
    """Deletes the scratch files of interrupted writes. The caller must lock `directory`."""
    for scratch in directory.glob(f"{PARTIAL}*"):
        shutil.rmtree(scratch)
