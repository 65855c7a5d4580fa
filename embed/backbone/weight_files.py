"""Locating a backbone's files, and verifying them against a recorded release."""

import sys
from pathlib import Path

from mmists_jax.embeddings.release import PATTERNS, Release, compute_directory_digest
from mmists_jax.errors import InputError


def locate_backbone(
    name: str, requested_revision: str | None, expected: Release | None
) -> tuple[Path, Release]:
    """The backbone's directory, downloaded if necessary, at the `expected` release if any."""
    directory = Path(name)
    revision = None
    if not directory.is_dir():
        directory = _download_backbone(name, expected.revision if expected else requested_revision)
        revision = directory.name
    release = Release(revision=revision, digest=compute_directory_digest(directory))
    if expected and release.digest != expected.digest:
        raise InputError(
            f"the weights or tokenizer of {name} differ from those that the tokens were "
            "extracted with; restore those files, or extract and train again"
        )
    return directory, release


def _download_backbone(name: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=PATTERNS))
    except Exception as error:  # the hub's client also raises its HTTP library's errors
        raise InputError(
            f"backbone {name!r} is not a directory, and could not be downloaded from the model hub "
            f"({type(error).__name__}); check its name and the connection, give a local copy with "
            "--backbone DIR, or forecast without it with --no-mllm"
        ) from None
