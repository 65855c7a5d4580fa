"""Opening a file that may be compressed."""

import contextlib
import functools
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

import pyarrow as pa

from mmists_jax.errors import InputError, format_count, format_names
from mmists_jax.runtime.paths import is_hidden_name

DECOMPRESSION_ERRORS = (EOFError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
SIGNATURE_BYTE_COUNT = 8


@contextlib.contextmanager
def _open_zip_member(path: Path) -> Iterator[IO[bytes]]:
    with zipfile.ZipFile(path) as archive:
        names = [
            member.filename
            for member in archive.infolist()
            if not member.is_dir()
            and not any(map(is_hidden_name, PurePosixPath(member.filename).parent.parts))
            and not PurePosixPath(member.filename).name.startswith(".")
        ]
        if len(names) != 1:
            raise InputError(
                f"{path} is a ZIP archive of {format_count(len(names), 'file')} "
                f"({format_names(names, 3)}), and must hold exactly one table; extract it"
            )
        try:
            stream = archive.open(names[0])
        except RuntimeError as error:  # encryption, or an unsupported compression method
            raise InputError(f"{path} cannot be read: {error}") from None
        with stream:
            yield stream


def _open_with_codec(codec: str, path: Path) -> IO[bytes]:
    return io.BufferedReader(pa.input_stream(path, compression=codec))


# By signature, as a suffix is unreliable: `.parquet.gzip` usually names Parquet's internal codec.
_OPENERS: dict[bytes | tuple[bytes, ...], Callable[[Path], Any]] = {
    b"\x1f\x8b": functools.partial(_open_with_codec, "gzip"),
    tuple(b"BZh%d" % level for level in range(1, 10)): functools.partial(_open_with_codec, "bz2"),
    b"\x28\xb5\x2f\xfd": functools.partial(_open_with_codec, "zstd"),
    b"\x04\x22\x4d\x18": functools.partial(_open_with_codec, "lz4"),
    b"\xfd7zXZ\x00": lzma.open,
    b"PK\x03\x04": _open_zip_member,
}


def open_decompressed(path: Path) -> contextlib.AbstractContextManager[IO[bytes]]:
    """Opens a binary stream of the file's decompressed content."""
    opener = _find_opener(path)
    return path.open("rb") if opener is None else opener(path)


def open_random_access(path: Path) -> pa.NativeFile:
    """Opens the file for a columnar reader. A compressed file is decompressed into memory."""
    if _find_opener(path) is None:
        return pa.OSFile(str(path))
    with open_decompressed(path) as stream:
        return pa.BufferReader(stream.read())


def _find_opener(path: Path) -> Callable[[Path], Any] | None:
    with path.open("rb") as file:
        signature = file.read(SIGNATURE_BYTE_COUNT)
    return next((opener for key, opener in _OPENERS.items() if signature.startswith(key)), None)
