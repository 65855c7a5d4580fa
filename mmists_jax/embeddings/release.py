"""The identity of a backbone's files, which a store and a run record."""

import functools
import hashlib
from pathlib import Path

import pydantic

# No pickled weights and no Python files: loading a backbone runs none of its author's code.
PATTERNS = ["*.safetensors", "*.json", "*.jinja", "merges.txt"]


class Release(pydantic.BaseModel, frozen=True):
    """One exact version of a backbone."""

    revision: str | None  # the hub's commit; None for a directory
    digest: str  # of the weights, tokenizer and configs


def compute_directory_digest(directory: Path) -> str:
    """Returns a SHA-256 of the contents of the backbone's files, those that match `PATTERNS`."""
    paths = sorted(path for pattern in PATTERNS for path in directory.resolve().glob(pattern))
    digests = (_compute_file_digest(path, path.stat().st_ctime_ns) for path in paths)
    return hashlib.sha256(b"".join(digests)).hexdigest()


@functools.cache
def _compute_file_digest(path: Path, change_time: int) -> bytes:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
