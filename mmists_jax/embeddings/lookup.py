"""Opening or extracting the token store of a data set."""

import logging
from pathlib import Path

from mmists_jax.config import Config
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.extractor import Extractor, load_extractor
from mmists_jax.embeddings.readers import MllmStores, StoredNotes, StoredTokens
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.spec import Spec, build_spec, locate_store
from mmists_jax.embeddings.store import ShuffledStore, TokenStore
from mmists_jax.errors import format_names

log = logging.getLogger("mmists")

FUSION_SETTINGS = (
    "embed.layer",
    "embed.vision_layers",
    "embed.image",
    "embed.image_size",
    "embed.prompt",
    "embed.statistics",
    "embed.tau",
    "embed.tokens",
    "embed.note_tokens",
    "model.qbe_layers",
    "model.alignment",
)
MODE_DESCRIPTIONS = {
    "fusion": "The MLLM's tokens of each window join the model through the QBE and the gate.",
    "notes": "The MLLM reads each note, and its vectors correct the trained model's forecasts.",
}


def open_stores(
    spec: Spec, samples: WindowSet, config: Config, root: Path | None, extractor: Extractor | None
) -> MllmStores:
    """Opens the store of a complete data set. Without an `extractor`, it must exist already."""
    inputs, directory = locate_store(spec, samples, root)
    if extractor is None:
        store = TokenStore.open_verified_store(directory)
    else:
        store = extractor.extract_tokens(inputs, directory)
    if spec.mode == "notes":
        return MllmStores(notes=StoredNotes(store, inputs))
    if config.train.shuffle_tokens:
        store = ShuffledStore(directory, config.train.seed)
    return MllmStores(tokens=StoredTokens(store))


def prepare_stores(
    config: Config,
    dataset: Dataset,
    root: Path | None,
    extract: bool = True,
    release: Release | None = None,
    backbone_directory: str | None = None,
) -> MllmStores:
    """Returns the stores that a run trains with, and logs how it will use them."""
    has_notes = len(dataset.samples.table.notes) > 0
    mode = config.get_mllm_mode(has_notes)
    if mode == "off":
        if has_notes:
            log.warning("Only the MLLM reads notes, so this run does not use them.")
        return MllmStores()
    log.info(MODE_DESCRIPTIONS[mode])
    unused = [key for key in config.get_changed_settings() if key in FUSION_SETTINGS]
    if mode == "notes" and unused:
        log.warning(
            f"The notes are read separately, so {format_names(unused)} has no effect; "
            "embed.note_input=prompt gives the design that uses it."
        )
    spec = build_spec(config, dataset.task, has_notes, release)
    extractor = load_extractor(spec, backbone_directory) if extract else None
    return open_stores(spec, dataset.samples, config, root, extractor)
