"""Sources of the MLLM's hidden states: a complete store, or extraction on demand."""

import dataclasses
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from pathlib import Path
from typing import Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float

from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.extractor import Extractor
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.store import Texts, TokenStore


@runtime_checkable
class TokenReader(Protocol):
    """Supplies the tokens of windows, for the fusion."""

    def open_tokens(
        self, samples: WindowSet
    ) -> AbstractContextManager[tuple[WindowSet, TokenStore]]:
        """Yields `samples`, with their indices in a store, and that store."""


@runtime_checkable
class NoteReader(Protocol):
    """Supplies one vector for each note, for the note correction."""

    def read_vectors(self, texts: Texts) -> Float[np.ndarray, "notes width"]:
        """Returns the vectors in the order of `texts`, which may repeat."""


@dataclasses.dataclass(frozen=True)
class StoredTokens:
    """The tokens of a data set's windows, whose indices already refer to `store`."""

    store: TokenStore

    def open_tokens(
        self, samples: WindowSet
    ) -> AbstractContextManager[tuple[WindowSet, TokenStore]]:
        """Yields `samples` unchanged, and the store."""
        return nullcontext((samples, self.store))


@dataclasses.dataclass(frozen=True)
class StoredNotes:
    """The vectors of a table's distinct notes. `texts` are those notes, sorted as `store` is."""

    store: TokenStore
    texts: Texts

    def read_vectors(self, texts: Texts) -> Float[np.ndarray, "notes width"]:
        """Returns the stored vector of each of `texts`, which must all be in the store."""
        return self.store.read_first_tokens(np.searchsorted(self.texts, texts))


@dataclasses.dataclass(frozen=True)
class ExtractedTokens:
    """Runs the MLLM on any windows, and deletes their tokens after use."""

    extractor: Extractor

    @contextmanager
    def open_tokens(self, samples: WindowSet) -> Iterator[tuple[WindowSet, TokenStore]]:
        """Yields `samples`, reindexed, and a temporary store of their tokens."""
        indexed = dataclasses.replace(samples, windows=samples.windows.copy())
        indexed.windows["index"] = np.arange(len(samples))
        with _extract_temporary_store(self.extractor, indexed) as store:
            yield indexed, store


@dataclasses.dataclass(frozen=True)
class ExtractedNotes:
    """Runs the MLLM on any notes, and keeps no vectors."""

    extractor: Extractor

    def read_vectors(self, texts: Texts) -> Float[np.ndarray, "notes width"]:
        """Embeds each distinct text once, and returns the vectors in the order of `texts`."""
        distinct = np.unique(texts)
        with _extract_temporary_store(self.extractor, distinct) as store:
            return StoredNotes(store, distinct).read_vectors(texts)


@dataclasses.dataclass(frozen=True)
class MllmReaders:
    """What a model reads of the MLLM. Its mode sets at most one field, and "off" sets none."""

    tokens: TokenReader | None = None
    notes: NoteReader | None = None

    @property
    def is_used(self) -> bool:
        """Whether the model reads anything from the MLLM."""
        return self.tokens is not None or self.notes is not None


@dataclasses.dataclass(frozen=True)
class MllmStores(MllmReaders):
    """Readers of a complete store, which training needs."""

    tokens: StoredTokens | None = None
    notes: StoredNotes | None = None

    @property
    def token_store(self) -> TokenStore | None:
        """The store of windows' tokens, which only the fusion has."""
        return self.tokens.store if self.tokens else None

    @property
    def release(self) -> Release | None:
        """The backbone that wrote the store."""
        reader = self.tokens or self.notes
        return reader.store.manifest.release if reader else None


@contextmanager
def _extract_temporary_store(
    extractor: Extractor, inputs: WindowSet | Texts
) -> Iterator[TokenStore]:
    with (
        tempfile.TemporaryDirectory(prefix="mmists-") as directory,
        closing(extractor.extract_tokens(inputs, Path(directory))) as store,
    ):
        yield store
