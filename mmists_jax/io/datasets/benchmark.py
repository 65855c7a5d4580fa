"""The definition of a public data set: its files, reader and evaluation protocol."""

import dataclasses
import gzip
import tarfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath
from typing import Literal

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.splits import SplitStarts, split_by_protocol
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.windows import build_protocol_windows

WindowBuilder = Callable[[Table, Observations, float, float, float | None], WindowSet]


@dataclasses.dataclass(frozen=True)
class Benchmark:
    """How to download, find, read, window, split and score one public data set."""

    url: str  # where it is published
    files: dict[str, str | None]  # each file under `url`, with its SHA-256 if known
    find: Callable[[Path], list[Path]]  # its files in a directory, archived or extracted
    read: Callable[[list[Path]], Table]
    downloadable: bool = True
    cached: bool = True  # for a slow reader; only the observations are cached
    keeps_repeats: bool = False  # a variable's observations at one time are not merged

    windows: WindowBuilder = build_protocol_windows
    split: Callable[[WindowSet], SplitStarts] = split_by_protocol
    # Scores are in each variable's range, in the file's units, or in the table's `score_units`.
    scored_in: Literal["ranges", "own units", "record units"] = "ranges"

    MALFORMED = (ValueError, EOFError, tarfile.TarError, gzip.BadGzipFile, zlib.error)


def iterate_archive_members(
    file: Path, is_selected: Callable[[PurePath], bool]
) -> Iterator[tuple[PurePath, bytes]]:
    """Yields the path and content of each file in a tar archive that `is_selected` accepts."""
    # Members are read in memory and never extracted, so an archive cannot write files.
    with tarfile.open(file) as archive:
        for member in archive:
            path = PurePath(member.name)
            if is_selected(path) and member.isfile() and (content := archive.extractfile(member)):
                yield path, content.read()
