"""Parsing and checking user-supplied paths."""

import glob
import os
import re
from pathlib import Path

from mmists_jax.errors import InputError

StrPath = str | os.PathLike[str]
TABLE_SUFFIX = re.compile(r"(?i)\.(?:parquet|pq|(?:csv|tsv|psv)(?:\.gz)?)$")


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


def expand_path(source: StrPath) -> list[Path]:
    """Returns a directory's tables at any depth, a glob's matches, or else the path itself."""
    path = parse_path(source)
    if path.is_dir():
        # Spark and editors leave files such as _SUCCESS and .ipynb_checkpoints/a.csv.
        return sorted(
            file
            for file in path.rglob("*")
            if TABLE_SUFFIX.search(file.name)
            and file.is_file()
            and not any(part[0] in "._" for part in file.relative_to(path).parts)
        )
    if path.exists() or not glob.has_magic(str(path)):
        return [path]
    matches = sorted(glob.glob(str(path), recursive=True))
    return list(dict.fromkeys(file for match in matches for file in expand_path(match)))


def list_input_files(*inputs: object) -> set[Path]:
    """The resolved files of paths and lists of paths. Other inputs are skipped."""
    sources = [x for item in inputs for x in (item if isinstance(item, list | tuple) else [item])]
    paths = (source for source in sources if isinstance(source, str | os.PathLike))
    return {file.resolve() for path in paths for file in expand_path(path)}


def check_not_input(output: StrPath | None, *inputs: object) -> None:
    if output is not None and parse_path(output).resolve() in list_input_files(*inputs):
        raise InputError(f"{output} is also an input; write to another file")
