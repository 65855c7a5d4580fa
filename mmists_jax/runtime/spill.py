"""Arrays and objects that move from memory to temporary files once they are large.

The files hold users' data. They are owner-only and have no name, so the operating system frees
them with their last reference, even after a kill.
"""

import contextlib
import errno
import math
import mmap
import os
import pickle
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from mmists_jax.errors import InputError
from mmists_jax.runtime.filesystem import FULL_DISK_ERRNOS, create_cache_directory

MAX_IN_MEMORY_BYTES = 2**25  # of one array
# Mapped pages count as the process's memory. Past this many bytes, they are released periodically.
MAX_RESIDENT_BYTES = 2**29
RELEASE_INTERVAL_SECONDS = 0.02
# Linux caches a file in blocks as large as its writes, and reading one row maps a whole block.
WRITE_BYTE_COUNT = 2**16
# How a file system without `posix_fallocate`, such as ZFS or many FUSE mounts, rejects it.
UNSUPPORTED_ERRNOS = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP)

T = TypeVar("T")


def allocate_array(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like `np.zeros`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.zeros(shape, dtype)
    with _report_disk_errors(), _open_file() as file:
        _reserve_blocks(file, byte_count)
        return _map_file(file, dtype).reshape(shape)


class ArrayBuilder:
    """Like `np.concatenate`, for chunks of one dtype that arrive one at a time."""

    def __init__(self) -> None:
        self._chunks: list[np.ndarray] = []
        self._byte_count = 0
        self._file: IO[bytes] | None = None

    def append(self, chunk: np.ndarray) -> None:
        """Adds rows. `chunk` must not be modified afterwards."""
        assert not self._chunks or chunk.dtype == self._chunks[-1].dtype
        self._byte_count += chunk.nbytes
        if self._chunks and self._byte_count > MAX_IN_MEMORY_BYTES and not chunk.dtype.hasobject:
            self._write_chunks()
        self._chunks.append(chunk)

    def build_array(self) -> np.ndarray:
        """Joins the chunks, of which there must be at least one. Call it once."""
        last = self._chunks[-1]
        if self._file is None:
            return last if len(self._chunks) == 1 else np.concatenate(self._chunks)
        self._write_chunks()
        with _report_disk_errors(), self._file as file:
            return _map_file(file, last.dtype).reshape(-1, *last.shape[1:])

    def _write_chunks(self) -> None:
        with _report_disk_errors():
            self._file = self._file or _open_owned_file(self)
            for chunk in self._chunks:
                content = np.ascontiguousarray(chunk).reshape(-1).view(np.uint8).data
                for start in range(0, len(content), WRITE_BYTE_COUNT):
                    self._file.write(content[start : start + WRITE_BYTE_COUNT])
        self._chunks.clear()


class ObjectFile:
    """Objects that are written once, and read back whenever they are needed."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def write_object(self, value: T) -> Callable[[], T]:
        """Returns a function that reads it."""
        with _report_disk_errors():
            self._file = self._file or _open_owned_file(self)
            offset = self._file.seek(0, os.SEEK_END)
            pickle.dump(value, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()

        def read_object() -> T:
            assert self._file is not None
            self._file.seek(offset)
            return pickle.load(self._file)

        return read_object


def _reserve_blocks(file: IO[bytes], byte_count: int) -> None:
    """Fails now if the disk is full, where a write through a mapping would kill the process."""
    if hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, byte_count)
            return
        except OSError as error:
            if error.errno not in UNSUPPORTED_ERRNOS:
                raise
    for start in range(0, byte_count, WRITE_BYTE_COUNT):
        file.write(bytes(min(WRITE_BYTE_COUNT, byte_count - start)))


def _get_spill_directory() -> Path:
    """The cache directory comes first, as the system's temporary one is often held in memory."""
    with contextlib.suppress(OSError):
        if os.access(directory := create_cache_directory("spill"), os.W_OK):
            return directory
    return Path(tempfile.gettempdir())


def _open_file() -> IO[bytes]:
    return tempfile.TemporaryFile(dir=_get_spill_directory())


def _open_owned_file(owner: object) -> IO[bytes]:
    """The file is closed when `owner` is collected."""

    def close_file() -> None:
        with contextlib.suppress(OSError):  # it may have unwritten bytes, on a full disk
            file.close()

    file = _open_file()
    weakref.finalize(owner, close_file)
    return file


@contextlib.contextmanager
def _report_disk_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "set MMISTS_CACHE to a directory on a local disk"
        if error.errno in FULL_DISK_ERRNOS:
            remedy = "free some space, or set MMISTS_CACHE to a directory on a larger disk"
        raise InputError(
            f"a table this large needs temporary files, and {_get_spill_directory()} cannot hold "
            f"them: {error.strerror}; {remedy}"
        ) from None


def _map_file(file: IO[bytes], dtype: DTypeLike) -> np.ndarray:
    file.flush()
    mapping = mmap.mmap(file.fileno(), 0)
    if hasattr(mmap, "MADV_DONTNEED"):
        _RELEASER.add_mapping(mapping)
    return np.frombuffer(mapping, dtype)


class _PageReleaser:
    """Returns mapped pages to the system's file cache, which keeps their contents.

    A thread does so, so that code which indexes an array need not know that it is file-backed.
    """

    def __init__(self) -> None:
        self._mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._reset_thread()
        if hasattr(os, "register_at_fork"):  # a fork inherits the lock, but not the thread
            os.register_at_fork(after_in_child=self._reset_thread)

    def _reset_thread(self) -> None:
        self._lock = threading.RLock()
        self._is_running = False

    def add_mapping(self, mapping: mmap.mmap) -> None:
        with self._lock:
            self._mappings.add(mapping)
            if not self._is_running:
                self._is_running = True
                threading.Thread(target=self._release_until_unused, daemon=True).start()

    def _release_until_unused(self) -> None:
        while True:
            time.sleep(RELEASE_INTERVAL_SECONDS)
            with self._lock:
                self.release_pages()
                if not self._mappings:
                    self._is_running = False
                    return

    def release_pages(self) -> None:
        with self._lock:
            mappings = list(self._mappings)
            if sum(map(len, mappings)) > MAX_RESIDENT_BYTES:
                for mapping in mappings:
                    mapping.madvise(mmap.MADV_DONTNEED)


_RELEASER = _PageReleaser()
