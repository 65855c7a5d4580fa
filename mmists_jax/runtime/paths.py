"""Parsing and checking user-supplied paths."""

import fnmatch
import glob
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from mmists_jax.errors import InputError

StrPath = str | os.PathLike[str]
COMPRESSION_SUFFIX = r"(?:\.(?:gz|gzip|bz2|xz|zst|zstd|lz4|zip|snappy|brotli))?"
TABLE_SUFFIX = re.compile(
    rf"(?i)\.(?:parquet|parq|pqt?|feather|arrows?|ipc|csv|tsv|psv|tab|txt){COMPRESSION_SUFFIX}$"
)
# Documentation, code, images, checksums and editors' files, which hold no observations.
_NON_DATA_NAME = re.compile(
    r"(?i)^(?:readme|licen[cs]e|copying|changelog|citation|makefile|(?:md5|sha\d+)sums)"
    r"(?:\.txt)?$|^(?:metadata|manifest|schema|datapackage|dataset_info|config)\.json$"
    r"|^(?:thumbs\.db|requirements\.txt)$|^~\$|~$"
    r"|\.(?:md|rst|pdf|docx?|pptx?|html?|png|jpe?g|gif|svg|py|ipynb|r|sh|sql|ya?ml|toml|ini|cfg"
    r"|crc|md5|sha\d+|lock|dvc)$"
)


class FileListing(NamedTuple):
    """The files that a path, directory or glob expands to."""

    tables: list[Path]
    unrecognised: list[Path]  # in a directory, with a suffix of no known type
    hidden_tables: list[Path]  # skipped for a leading underscore, despite a table's suffix


def parse_path(path: StrPath) -> Path:
    """Expands `~`, and rejects a URL, which `Path` would take for a local directory."""
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a path, not {path!r}")
    text = os.fspath(path)
    # One slash, because Path("gs://bucket") has already lost the other.
    if match := re.match(r"([A-Za-z][A-Za-z0-9+]+):[/\\]", text):
        raise InputError(
            f"{text} is a {match[1]}:// URL, and only local paths are supported; copy the files "
            "here, or mount their storage"
        )
    return Path(os.path.expanduser(text))


def expand_path(source: StrPath) -> FileListing:
    """Lists a directory's files at any depth, a glob's matches, or else the path itself."""
    path = parse_path(source)
    if path.is_dir():
        return _classify_files(_list_files(path, set()))
    if path.exists() or not glob.has_magic(str(path)):
        return FileListing([path], [], [])
    matched_files: list[Path] = []
    entries: list[Path] = []
    visited: set[str] = set()
    for match in sorted(_iterate_matches(path), key=Path.is_symlink):
        if _is_in_hidden_directory(match, path):
            continue
        is_explicit = bool(path.name.strip("*"))  # `directory/*` reads as the directory does
        if not match.is_dir():
            (matched_files if is_explicit else entries).append(match)
        elif is_explicit or _may_hold_tables(match):
            entries += _list_files(match, visited)
    listing = _classify_files(entries)
    return listing._replace(tables=sorted({*matched_files, *listing.tables}, key=str))


def is_hidden_name(name: str) -> bool:
    """Whether it is named like `_SUCCESS` or `.ipynb_checkpoints`. `_key=1` is a partition."""
    return name.startswith(".") or (name.startswith("_") and "=" not in name)


def _is_in_hidden_directory(match: Path, pattern: Path) -> bool:
    """Whether `match` is or lies in a hidden directory that only a wildcard selected."""
    explicit_names = list(filter(is_hidden_name, pattern.parts))
    return any(
        is_hidden_name(name)
        and not any(name == other or fnmatch.fnmatch(name, other) for other in explicit_names)
        for name in (match if match.is_dir() else match.parent).parts
    )


def _iterate_matches(pattern: Path) -> Iterator[Path]:
    """`glob.glob(recursive=True)`, whose `**` would follow a symlink loop without end."""
    if "**" not in pattern.parts:
        yield from map(Path, sorted(glob.glob(str(pattern))))
        return
    index = pattern.parts.index("**")
    for root in filter(Path.is_dir, _iterate_matches(Path(*pattern.parts[:index]))):
        for directory in _walk_directories(root, set()):
            rest = pattern.parts[index + 1 :] or ("*",)
            yield from _iterate_matches(Path(glob.escape(str(directory)), *rest))


def _list_files(root: Path, visited: set[str]) -> list[Path]:
    directories = _walk_directories(root, visited)
    entries = (entry for directory in directories for entry in _list_entries(directory))
    return [entry for entry in entries if not entry.is_dir()]


def _walk_directories(directory: Path, visited: set[str]) -> Iterator[Path]:
    """Yields it and its subdirectories. It follows symlinks, and enters each directory once."""
    real_path = os.path.realpath(directory)
    if real_path in visited:
        return
    visited.add(real_path)
    yield directory
    for entry in sorted(_list_entries(directory), key=Path.is_symlink):
        if entry.is_dir() and not is_hidden_name(entry.name) and _may_hold_tables(entry):
            yield from _walk_directories(entry, visited)


def _list_entries(directory: Path) -> list[Path]:
    try:
        return sorted(directory.iterdir())
    except OSError as error:
        raise InputError(f"{directory} cannot be read: {error.strerror}") from None


def _may_hold_tables(subdirectory: Path) -> bool:
    """False for a run directory, and for a symlink to one of its own ancestors."""
    parent = Path(os.path.realpath(subdirectory.parent))
    is_loop = parent.is_relative_to(os.path.realpath(subdirectory))
    return not (is_loop or os.path.isfile(subdirectory / "run.json"))


def _classify_files(files: Iterable[Path]) -> FileListing:
    listing = FileListing([], [], [])
    for file in sorted(set(files)):
        has_table_suffix = bool(TABLE_SUFFIX.search(file.name))
        if file.name.startswith(".") or _NON_DATA_NAME.search(file.name):
            continue
        if is_hidden_name(file.name):
            if has_table_suffix:
                listing.hidden_tables.append(file)
        # Hive and Athena write files with no suffix, or only that of a compression.
        elif has_table_suffix or re.fullmatch(f"(?i)[^.]+{COMPRESSION_SUFFIX}", file.name):
            listing.tables.append(file)
        else:
            listing.unrecognised.append(file)
    return listing


def list_input_files(*inputs: object) -> set[Path]:
    """The resolved files of paths and lists of paths. Other inputs are skipped."""
    sources = [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
    paths = (source for source in sources if isinstance(source, str | os.PathLike))
    return {Path(os.path.realpath(file)) for path in paths for file in expand_path(path).tables}


def check_not_input(output: StrPath | None, *inputs: object) -> None:
    """Raises `InputError` if writing `output` would overwrite a file of `inputs`."""
    if output is not None and parse_path(output).resolve() in list_input_files(*inputs):
        raise InputError(f"{output} is also an input; write to another file")
