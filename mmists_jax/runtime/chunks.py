"""Operations on whole columns, a chunk of rows at a time, whose large results are file-backed.

A short column is one chunk. NumPy's reductions and in-place sorts allocate no temporaries, so they
apply to file-backed arrays as they are.
"""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Int

from mmists_jax.runtime.ragged import RowIndices, RowMask, find_run_starts
from mmists_jax.runtime.spill import ArrayBuilder, allocate_array

CHUNK_ROW_COUNT = 2**20


def is_one_chunk(row_count: int) -> bool:
    """Whether a column of `row_count` rows is processed whole, in memory."""
    return row_count <= CHUNK_ROW_COUNT


def iterate_slices(row_count: int, chunk_row_count: int | None = None) -> Iterator[slice]:
    """Yields consecutive slices that cover `row_count` rows.

    There is at least one, so that an empty column gives a result of the right dtype.
    """
    step = chunk_row_count or CHUNK_ROW_COUNT
    for start in range(0, max(1, row_count), step):
        yield slice(start, min(start + step, row_count))


def iterate_chunks(*columns: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
    """Aligned views of equally long `columns`, a chunk of rows at a time."""
    for rows in iterate_slices(len(columns[0])):
        yield tuple(column[rows] for column in columns)


def concatenate_chunks(chunks: Iterable[Any]) -> Any:
    """Joins arrays into one, or tuples of arrays into a tuple."""
    builders: list[ArrayBuilder] = []
    for chunk in chunks:
        is_tuple = isinstance(chunk, tuple)
        arrays = chunk if is_tuple else (chunk,)
        builders = builders or [ArrayBuilder() for _ in arrays]
        for builder, array in zip(builders, arrays, strict=True):
            builder.append(array)
    results = tuple(builder.build_array() for builder in builders)
    return results if is_tuple else results[0]


def map_chunks(function: Callable[..., Any], *columns: np.ndarray) -> Any:
    """`function(*columns)`, for a function that maps or filters each row on its own."""
    if is_one_chunk(len(columns[0])):
        return function(*columns)
    return concatenate_chunks(function(*chunk) for chunk in iterate_chunks(*columns))


def is_any_row(predicate: Callable[..., Any], *columns: np.ndarray) -> bool:
    """`predicate(*columns).any()`, which stops at the first chunk with a match."""
    return any(predicate(*chunk).any() for chunk in iterate_chunks(*columns))


def copy_column(column: np.ndarray) -> np.ndarray:
    """`np.copy`."""
    return map_chunks(np.copy, column)


def build_row_indices(row_count: int) -> Int[np.ndarray, " indices"]:
    """`np.arange`, in 32 bits if they are enough."""
    dtype = np.int32 if row_count < 2**31 else np.int64
    slices = iterate_slices(row_count)
    return concatenate_chunks(np.arange(rows.start, rows.stop, dtype=dtype) for rows in slices)


def take_rows(column: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """`column[rows]`, for a mask, indices or a slice."""
    if isinstance(rows, slice) or is_one_chunk(len(rows)):
        return column[rows]
    if rows.dtype == bool:
        return map_chunks(lambda chunk, mask: chunk[mask], column, rows)
    return map_chunks(column.__getitem__, rows)


def find_rows(mask: RowMask) -> Int[np.ndarray, " found"]:
    """`np.flatnonzero`."""
    slices = iterate_slices(len(mask))
    return concatenate_chunks(np.flatnonzero(mask[rows]) + rows.start for rows in slices)


def find_runs(*keys: np.ndarray) -> Int[np.ndarray, " runs"]:
    """`find_run_starts`, for whole columns."""

    def find_starts(rows: slice) -> np.ndarray:
        start = max(0, rows.start - 1)  # a run may continue from the previous chunk
        starts = find_run_starts(*(key[start : rows.stop] for key in keys)) + start
        return starts[1:] if rows.start else starts

    return concatenate_chunks(map(find_starts, iterate_slices(len(keys[0]))))


def count_codes(codes: RowIndices, code_count: int) -> Int[np.ndarray, " codes"]:
    """`np.bincount`."""
    counts = (np.bincount(chunk, minlength=code_count) for (chunk,) in iterate_chunks(codes))
    return functools.reduce(np.add, counts)


def sum_by_code(codes: RowIndices, code_count: int, values: np.ndarray) -> np.ndarray:
    """`np.bincount`, with weights."""
    sums = (np.bincount(a, b, code_count) for a, b in iterate_chunks(codes, values))
    return functools.reduce(np.add, sums)


def reduce_by_code(
    operation: np.ufunc, initial: np.ndarray, codes: RowIndices, values: np.ndarray
) -> np.ndarray:
    """Folds each value into its code's entry of `initial`, which is returned."""
    for chunk in iterate_chunks(codes, values):
        operation.at(initial, *chunk)
    return initial


def find_first_rows(codes: RowIndices, code_count: int, mask: RowMask) -> Int[np.ndarray, " codes"]:
    """Each code's first row in `mask`, or the row count if it has none."""
    rows = find_rows(mask)
    return reduce_by_code(np.minimum, np.full(code_count, len(mask)), take_rows(codes, rows), rows)


def factorize_chunks(chunks: Iterable[pd.Series], row_count: int) -> tuple[RowIndices, pd.Series]:
    """`pd.factorize` of the joined chunks, in which a missing value is a value like any other."""
    codes = allocate_array((row_count,), np.int32)
    start = 0
    distinct: list[pd.Series] = []
    pending: list[np.ndarray] = []  # views of `codes`, which still count from their own chunk
    for chunk in chunks:
        chunk_codes, chunk_distinct = pd.factorize(chunk, use_na_sentinel=False)
        stop = start + len(chunk)
        codes[start:stop] = chunk_codes
        pending.append(codes[start:stop])
        start = stop
        distinct.append(pd.Series(chunk_distinct, dtype=chunk_distinct.dtype))
        # Merging only once the values have doubled keeps the total time linear.
        if len(distinct) > 1 and sum(map(len, distinct)) >= 2 * len(distinct[0]):
            distinct = [_merge_codes(distinct, pending)]
            pending = []
    return codes, _merge_codes(distinct, pending) if len(distinct) > 1 else distinct[0]


def _merge_codes(distinct: list[pd.Series], pending: list[np.ndarray]) -> pd.Series:
    """Rewrites the `pending` codes, which are those of the last entries of `distinct`."""
    merged_codes, merged = pd.factorize(pd.concat(distinct), use_na_sentinel=False)
    lookups = np.split(merged_codes, np.cumsum([len(values) for values in distinct[:-1]]))
    for codes, lookup in zip(pending, lookups[-len(pending) :], strict=True):
        codes[:] = lookup[codes]
    return pd.Series(merged, dtype=merged.dtype)
