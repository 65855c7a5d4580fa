"""Opening or extracting the token store of a data set."""

import logging
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from jaxtyping import Float

from mmists_jax.config import Config
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.samples import Samples
from mmists_jax.embeddings.extractor import Extractor, load_extractor
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.spec import NoteSpec, Spec, build_spec
from mmists_jax.embeddings.store import NoteStore, ShuffledStore, Texts, TokenStore
from mmists_jax.errors import format_names

log = logging.getLogger("mmists")

WINDOW_TOKEN_SETTINGS = (
    "embed.layer",
    "embed.vision_layers",
    "embed.image_size",
    "embed.note_tokens",
    "model.qbe_layers",
    "model.alignment",
)


def open_tokens(
    spec: Spec, samples: Samples, config: Config, root: Path | None, extractor: Extractor | None
) -> TokenStore:
    """The store of a complete data set. Without an `extractor`, it must exist already."""
    inputs: Any = spec.select_inputs(samples)
    directory = spec.get_store_directory(inputs, root)
    if extractor is None:
        store = TokenStore.open_verified_store(directory)
    else:
        store = extractor.extract_tokens(inputs, directory)
    if isinstance(spec, NoteSpec):
        return NoteStore(directory, inputs)
    return ShuffledStore(directory, config.train.seed) if config.train.shuffle_tokens else store


def prepare_tokens(
    config: Config,
    dataset: Dataset,
    root: Path | None,
    extract: bool = True,
    release: Release | None = None,
    backbone_directory: str | None = None,
) -> TokenStore | None:
    """The store that a run trains with; None without the MLLM."""
    has_notes = len(dataset.samples.table.notes) > 0
    if not config.model.mllm:
        if has_notes:
            log.warning("Only the MLLM reads notes, so this run does not use them.")
        return None
    spec = build_spec(config, dataset.task, has_notes, release)
    unused = [key for key in config.get_changed_settings() if key in WINDOW_TOKEN_SETTINGS]
    if isinstance(spec, NoteSpec) and unused:
        log.warning(
            f"The notes are read separately, so {format_names(unused)} has no effect; "
            "embed.note_input=prompt gives the design that uses it."
        )
    extractor = load_extractor(spec, backbone_directory) if extract else None
    return open_tokens(spec, dataset.samples, config, root, extractor)


@contextmanager
def extract_temporary_tokens(extractor: Extractor, inputs: Samples | Texts) -> Iterator[TokenStore]:
    """Tokens for new histories or notes, which are deleted after the block."""
    with (
        tempfile.TemporaryDirectory(prefix="mmists-") as directory,
        closing(extractor.extract_tokens(inputs, Path(directory))) as store,
    ):
        yield store


def extract_note_vectors(extractor: Extractor, texts: Texts) -> Float[np.ndarray, "notes width"]:
    distinct = np.unique(texts)
    with (
        extract_temporary_tokens(extractor, distinct) as store,
        closing(NoteStore(store.directory, distinct)) as notes,
    ):
        return notes.read_vectors(texts)
