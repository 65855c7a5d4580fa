import contextlib

import pytest

from mmists_jax.io.tabular import batches, encoding
from mmists_jax.runtime import chunks, spill


@pytest.fixture
def tiny_chunks(monkeypatch):
    """Within the context, a table of a few hundred rows is handled as a huge one is."""

    @contextlib.contextmanager
    def set_chunk_size(row_count):
        with monkeypatch.context() as patch:
            patch.setattr(chunks, "CHUNK_ROW_COUNT", row_count)
            patch.setattr(spill, "MAX_IN_MEMORY_BYTES", 4 * row_count)
            patch.setattr(spill, "MAX_RESIDENT_BYTES", 0)
            patch.setattr(batches, "MAX_IN_MEMORY_CELL_COUNT", 5 * row_count)
            patch.setattr(encoding, "BLOCK_BYTE_COUNT", 501)
            yield

    return set_chunk_size
