"""The one call from the core into `embed`, which is an optional backend."""

import pkgutil
from pathlib import Path
from typing import Protocol, runtime_checkable

from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.spec import Spec
from mmists_jax.embeddings.store import Texts, TokenStore


@runtime_checkable
class Extractor(Protocol):
    """Runs the MLLM for one spec. `embed.extraction.TokenExtractor` implements it."""

    def extract_tokens(self, inputs: WindowSet | Texts, directory: Path) -> TokenStore:
        """Completes the store in `directory`. A complete one needs no torch."""

    def decode_notes(self, notes: list[str]) -> str:
        """The part of the notes that fits the prompt."""


def load_extractor(spec: Spec, backbone_directory: str | None = None) -> Extractor:
    """Returns the extractor for `spec`. It loads the backbone only when it first needs it.

    `backbone_directory` is a local copy to use in place of the backbone that `spec` names.
    """
    return pkgutil.resolve_name("embed.extraction:TokenExtractor")(spec, backbone_directory)
