"""A frame that is too long to parse at once, as batches of rows in memory or on disk."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowIndices, RowMask, compute_offsets
from mmists_jax.runtime.spill import ObjectFile

MAX_BATCH_CELL_COUNT = 2**23
MAX_IN_MEMORY_CELL_COUNT = 2**24  # of all the batches of a table

ColumnReader = Callable[[], pd.Series]


def get_batch_row_count(column_count: int) -> int:
    """Returns how many rows of `column_count` cells fit in one batch."""
    return max(1, min(chunks.CHUNK_ROW_COUNT, MAX_BATCH_CELL_COUNT // max(1, column_count)))


def split_rows(table: Any, column_count: int) -> Iterator[Any]:
    """A frame or an Arrow batch, in pieces that each fit in one batch."""
    if len(table) <= (step := get_batch_row_count(column_count)):
        return iter([table])
    cells = table.iloc if isinstance(table, pd.DataFrame) else table
    return (cells[rows] for rows in chunks.iterate_slices(len(table), step))


def group_into_batches(pieces: Iterable[Any], column_count: int) -> Iterator[list[Any]]:
    """Lists of consecutive frames or Arrow batches, each as long as fits in one batch."""
    group = list[Any]()
    row_count = 0
    for piece in pieces:
        if group and row_count + len(piece) > get_batch_row_count(column_count):
            yield group
            group = []
            row_count = 0
        group.append(piece)
        row_count += len(piece)
    yield group


class BatchStore:
    """Keeps the first cells of a table in memory, and writes the rest to a file."""

    def __init__(self, can_spill: bool = True) -> None:
        self._free_cell_count = MAX_IN_MEMORY_CELL_COUNT if can_spill else np.inf
        self._file = ObjectFile()

    def reserve_memory(self, cell_count: int) -> bool:
        """Counts `cell_count` against the memory limit, and returns whether they fit."""
        self._free_cell_count -= cell_count
        return self._free_cell_count >= 0

    def store_cells(self, cells: pd.Series | pd.Index) -> Callable[[], Any]:
        """Returns a function that reads them."""
        return (
            (lambda: cells) if self.reserve_memory(len(cells)) else self._file.write_object(cells)
        )


class RowBatch(NamedTuple):
    """Consecutive rows of a `BatchedFrame`, with a function that reads each column."""

    row_count: int
    read_index: Callable[[], pd.Index]
    readers: Mapping[str, ColumnReader]  # each series has the default index


@dataclasses.dataclass(frozen=True)
class BatchedFrame:
    """It has a DataFrame's `len`, `columns` and `dtypes`. Cells are read a batch at a time."""

    batches: Sequence[RowBatch]
    dtypes: pd.Series

    def __len__(self) -> int:
        return int(self._offsets[-1])

    @property
    def columns(self) -> pd.Index:
        """The column names."""
        return self.dtypes.index

    def iterate_frames(self, columns: Sequence[str] | None = None) -> Iterator[pd.DataFrame]:
        """Reads each batch, with only the `columns`, or by default with all and the index."""
        return (self._read_batch(batch, columns) for batch in self.batches)

    def take_rows(self, rows: RowIndices, columns: Sequence[str] | None = None) -> pd.DataFrame:
        """Reads the `rows` in their given order, with the `columns` or else all columns."""
        order = np.argsort(rows, kind="stable")
        groups = np.split(rows[order], np.searchsorted(rows[order], self._offsets[1:-1]))
        frames = [
            self._read_batch(batch, columns).take(group - start)
            for batch, start, group in zip(self.batches, self._offsets, groups, strict=False)
            if len(group)
        ]
        return pd.concat(frames).take(np.argsort(order))

    def select_rows(self, mask: RowMask) -> "BatchedFrame":
        """Returns the rows in `mask`, without reading any cell."""

        def select_batch(batch: RowBatch, kept: np.ndarray) -> RowBatch:
            def read_kept(read: ColumnReader) -> pd.Series:
                return read()[kept].reset_index(drop=True)

            readers = {name: functools.partial(read_kept, x) for name, x in batch.readers.items()}
            return RowBatch(int(kept.sum()), lambda: batch.read_index()[kept], readers)

        batches = list(map(select_batch, self.batches, np.split(mask, self._offsets[1:-1])))
        return BatchedFrame([batch for batch in batches if batch.row_count] or batches, self.dtypes)

    def assign_columns(self, builders: Mapping[str, Callable[[slice], Any]]) -> "BatchedFrame":
        """Each builder gives the cells of a range of rows, whenever they are read."""

        def build_series(name: str, rows: slice) -> pd.Series:
            cells = builders[name](rows)
            return pd.Series(cells, dtype=cells.dtype)

        batches = []
        dtypes = self.dtypes.to_dict()
        for batch, bounds in zip(self.batches, itertools.pairwise(self._offsets), strict=True):
            new = {name: functools.partial(build_series, name, slice(*bounds)) for name in builders}
            batches.append(batch._replace(readers={**batch.readers, **new}))
        dtypes |= {name: build(slice(0, 0)).dtype for name, build in builders.items()}
        return BatchedFrame(batches, pd.Series(dtypes, dtype=object))

    def _read_batch(self, batch: RowBatch, columns: Sequence[str] | None) -> pd.DataFrame:
        cells = {}
        rows = pd.RangeIndex(batch.row_count)
        for name in self.columns if columns is None else columns:
            dtype = self.dtypes[name]
            read = batch.readers.get(name)
            series = read() if read else pd.Series(index=rows, dtype=dtype)
            is_converted = _get_dtype(series) != dtype
            cells[name] = series.astype(dtype) if is_converted else series
        frame = pd.DataFrame(cells, rows, copy=False)
        return frame.set_axis(batch.read_index()) if columns is None else frame

    @functools.cached_property
    def _offsets(self) -> np.ndarray:
        return compute_offsets(np.array([batch.row_count for batch in self.batches]))


def join_frames(frames: Iterable[pd.DataFrame], store: BatchStore) -> pd.DataFrame | BatchedFrame:
    """Like `pd.concat`. A single frame is returned as it is, if `store` has memory for it."""
    frames = iter(frames)
    first_frames = list(itertools.islice(frames, 2))
    if len(first_frames) == 1 and store.reserve_memory(first_frames[0].size):
        return first_frames[0]
    batches = []
    dtypes = dict[str, list[Any]]()
    for frame in filter(len, itertools.chain(first_frames, frames)):
        readers = {}
        for name, cells in frame.reset_index(drop=True).items():
            readers[name] = store.store_cells(cells)
            dtypes.setdefault(name, []).append(_get_dtype(cells))
        batches.append(RowBatch(len(frame), store.store_cells(frame.index), readers))
    if not batches:
        return first_frames[0]
    common = {name: _find_common_dtype(found, len(batches)) for name, found in dtypes.items()}
    return BatchedFrame(batches, pd.Series(common, dtype=object))


def _get_dtype(cells: pd.Series) -> Any:
    """Each batch of a categorical column has its own categories."""
    return np.dtype(object) if isinstance(cells.dtype, pd.CategoricalDtype) else cells.dtype


def _find_common_dtype(dtypes: list[Any], batch_count: int) -> Any:
    """The dtype that `pd.concat` gives a column, which is blank in the batches that lack it."""
    # A file's integers are Arrow's in only those batches that have a blank.
    nullable = {x for x in dtypes if isinstance(x, pd.ArrowDtype) and x.kind in "iu"}
    joined = pd.concat([pd.Series(dtype=dtype) for dtype in nullable or set(dtypes)])
    return (joined if len(dtypes) == batch_count else joined.reindex([0])).dtype
