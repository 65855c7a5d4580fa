"""Stable sorts of columns that need not fit in memory."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Int

from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, compute_offsets
from mmists_jax.runtime.spill import allocate_array

# The boundaries between partitions are quantiles of this many sampled rows for each partition.
SAMPLES_PER_PARTITION = 200

Columns = tuple[np.ndarray, ...]


def build_search_keys(record: np.ndarray, time: np.ndarray) -> np.ndarray:
    """One key for each row, which sorts by `record` and then by `time`."""
    # NumPy orders complex numbers by real and then imaginary part: one search serves all records.
    keys = record.astype(np.complex128)
    keys.imag = time
    return keys


def group_rows(
    group: RowIndices, group_count: int, columns: Sequence[np.ndarray]
) -> tuple[Columns, Int[np.ndarray, " offsets"]]:
    """A counting sort by `group`. Returns the columns, and the offset of each group in them."""
    offsets = compute_offsets(chunks.count_codes(group, group_count))
    grouped = tuple(allocate_array(column.shape, column.dtype) for column in columns)
    cursor = offsets[:-1].copy()
    for codes, *parts in chunks.iterate_chunks(group, *columns):
        # Small integer keys let NumPy sort by radix.
        order = np.argsort(codes.astype(np.min_scalar_type(group_count)), kind="stable")
        counts = np.bincount(codes, minlength=group_count)
        destination = np.arange(len(order)) + (cursor - compute_offsets(counts)[:-1]).repeat(counts)
        for whole, part in zip(grouped, parts, strict=True):
            whole[destination] = part[order]
        cursor += counts
    return grouped, offsets


def iterate_partitions(
    record: RowIndices, time: RowFloats, *others: np.ndarray
) -> Iterator[Columns]:
    """The columns, in ascending ranges of record and time that are each about a chunk long.

    A long record spans several partitions, but rows with the same record and time share one.
    Within a partition, rows keep their order.
    """
    if chunks.is_one_chunk(len(record)):
        yield record, time, *others
        return
    sample_count = SAMPLES_PER_PARTITION * (len(record) // chunks.CHUNK_ROW_COUNT + 1)
    sample = np.sort(np.random.default_rng(0).integers(len(record), size=sample_count))
    keys = np.sort(build_search_keys(record[sample], time[sample]))
    boundaries = np.unique(keys[SAMPLES_PER_PARTITION::SAMPLES_PER_PARTITION])

    def assign_partitions(record: np.ndarray, time: np.ndarray) -> np.ndarray:
        partition = np.searchsorted(boundaries, build_search_keys(record, time))
        return partition.astype(np.min_scalar_type(-len(boundaries) - 1))

    partition = chunks.map_chunks(assign_partitions, record, time)
    columns, offsets = group_rows(partition, len(boundaries) + 1, (record, time, *others))
    for start, stop in itertools.pairwise(np.unique(offsets)):
        yield tuple(np.array(column[start:stop]) for column in columns)


def sort_rows(record: RowIndices, time: RowFloats, *others: np.ndarray) -> Columns:
    """The columns, sorted by record and then time."""

    def sort_partition(columns: Columns) -> Columns:
        # Each record's times are often in order already, and then the second sort is linear.
        order = np.argsort(columns[0], kind="stable")
        keys = build_search_keys(columns[0][order], columns[1][order])
        order = order[np.argsort(keys, kind="stable")]
        return tuple(column[order] for column in columns)

    return chunks.concatenate_chunks(map(sort_partition, iterate_partitions(record, time, *others)))
