"""Recognising the training rows in another table, without keeping any of them.

A run keeps a 64-bit digest for each block of consecutive rows. A digest confirms a block only to
someone who has all of its ids, times, variables and values.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int, UInt64

from mmists_jax.data.table import Events, Observations, Table
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowIndices, RowMask, expand_ranges, find_run_starts
from mmists_jax.runtime.sorting import group_rows
from mmists_jax.runtime.spill import allocate_array

# The first length is the default. The others apply to records with fewer rows.
BLOCK_LENGTHS = (8, 4, 2)
MIN_MATCH_FRACTION = 0.9

Digests = UInt64[np.ndarray, " _blocks"]
RowMatcher = Callable[[Table], Float[np.ndarray, " records"]]


class _Sequences(NamedTuple):
    """An order of the rows, in which each sequence is consecutive."""

    rows: Events
    offsets: Int[np.ndarray, " offsets"]
    sums: UInt64[np.ndarray, " sums"]  # the running digest
    block_lengths: tuple[int, ...]

    def locate_rows(self, rows: RowIndices) -> RowIndices:
        return np.searchsorted(self.offsets, rows, "right") - 1


def compute_block_digests(table: Table, selected: RowMask) -> Digests:
    """Digests of blocks that cover the selected rows, per record and per record and variable."""
    orders = _iterate_orders(table, table.observations.select_rows(selected))
    digests = chunks.concatenate_chunks(part for order in orders for part in _digest_blocks(order))
    digests.sort()
    return chunks.take_rows(digests, chunks.find_runs(digests))


def _digest_blocks(sequences: _Sequences) -> Iterator[np.ndarray]:
    """Each sequence's blocks have the longest length that it can hold."""
    sums = sequences.sums
    lengths = np.array(sequences.block_lengths)
    for part in chunks.iterate_slices(len(sequences.rows)):
        # The sequences that overlap this chunk, and their blocks that nominally start in it.
        low, high = sequences.locate_rows(np.array([part.start, part.stop - 1]))
        start = sequences.offsets[low : high + 1]
        stop = sequences.offsets[low + 1 : high + 2]
        fits = stop - start >= lengths[-1]
        start = start[fits]
        stop = stop[fits]
        length = lengths[np.searchsorted(-lengths, start - stop)]
        ends = (np.clip(end, start, stop) for end in (part.start, part.stop))
        index, sequence = expand_ranges(*(-((start - end) // length) for end in ends))
        start = start[sequence]
        stop = stop[sequence]
        length = length[sequence]
        # The last block overlaps the one before, so that it ends with the sequence.
        # Its digest is one higher, which marks that end.
        first = np.minimum(start + index * length, stop - length)
        yield sums[first + length] - sums[first] + (first + length == stop).astype(np.uint64)


def find_last_known_times(table: Table, digests: Digests) -> Float[np.ndarray, " records"]:
    """For each record, the time of its last recognised row; -inf if it has none."""
    known = pd.Index(digests)
    last_time = np.full(len(table.ids), -np.inf)
    for sequences in _iterate_orders(table, table.observations):
        for length in sequences.block_lengths:
            for stop in _iterate_known_stops(sequences, known, length):
                last = sequences.rows.select_rows(stop - 1)
                np.maximum.at(last_time, last.record, last.time)
    return last_time


def _iterate_known_stops(
    sequences: _Sequences, known: pd.Index, length: int
) -> Iterator[np.ndarray]:
    """The indices after the rows that the known blocks of that length account for."""

    def iterate_matches(increment: int) -> Iterator[np.ndarray]:
        ends = sequences.sums[length:]
        starts = sequences.sums[:-length]
        for part in chunks.iterate_slices(len(ends)):
            blocks = pd.Index(ends[part] - starts[part] + np.uint64(increment))
            yield np.flatnonzero(known.get_indexer(blocks) >= 0) + part.start

    has_final = allocate_array(sequences.offsets.shape, bool)
    for final in iterate_matches(1):
        has_final[sequences.locate_rows(final)] = True
        yield final + length
    for inner in iterate_matches(0):
        sequence = sequences.locate_rows(inner)
        # An inner block is followed by more training rows, of which this table may have a few.
        stop = np.minimum(inner + 2 * length - 1, sequences.offsets[sequence + 1])
        yield stop[~has_final[sequence]]


def match_last_times(
    table: Table, known: Table, selected: RowMask, tolerance: Float[np.ndarray, " variables"]
) -> Float[np.ndarray, " records"]:
    """`find_last_known_times` from the selected rows; robust to subsampling and rounding."""
    known_record = pd.Index(known.ids).get_indexer(pd.Index(table.ids))
    record_count = len(table.ids)
    pair_counts, close_counts = np.zeros((2, record_count))
    last_time = np.full(record_count, -np.inf)
    for rows in table.observations.iterate_chunks():
        instants = rows.select_rows(find_run_starts(rows.record, rows.time))
        keys = known_record[instants.record], instants.time
        start, stop = (known.observations.locate_rows(*keys, side) for side in (False, True))
        index, instant_index = expand_ranges(start, stop)
        instant_index = instant_index[selected[index]]
        index = index[selected[index]]
        known_rows = vars(known.observations.select_rows(index)) | {
            "record": instants.record[instant_index]
        }
        pairs = pd.DataFrame(vars(rows)).merge(
            pd.DataFrame(known_rows), on=["record", "time", "variable"]
        )
        is_close = abs(pairs["value_x"] - pairs["value_y"]) <= tolerance[pairs["variable"]]
        record = pairs["record"].to_numpy()
        np.add.at(pair_counts, record, 1.0)
        np.add.at(close_counts, record, is_close.to_numpy(float))
        np.maximum.at(last_time, record, pairs["time"].to_numpy())
    # Another source may have the same ids and times, and then a few values agree by accident.
    return np.where(
        close_counts / pair_counts.clip(min=1) >= MIN_MATCH_FRACTION, last_time, -np.inf
    )


def _iterate_orders(table: Table, rows: Observations) -> Iterator[_Sequences]:
    id_digests, variable_digests = (
        pd.util.hash_array(np.array(names, object)) for names in (table.ids, table.variables)
    )

    def digest_rows(chunk: Observations) -> np.ndarray:
        digest = id_digests[chunk.record]
        for part in (
            variable_digests[chunk.variable],
            (chunk.time + 0.0).view(np.uint64),
            # As float32, so that the type of a file's column does not matter.
            (chunk.value.astype(np.float32) + np.float32(0)).view(np.uint32).astype(np.uint64),
        ):
            digest = pd.util.hash_array(digest ^ part)
        return digest

    digests = chunks.concatenate_chunks(map(digest_rows, rows.iterate_chunks()))
    yield _build_sequences(rows, digests, BLOCK_LENGTHS, rows.record)
    if len(table.variables) > 1:  # another table may have only some of them
        columns = rows.record, rows.time, rows.variable, digests
        (record, time, variable, digests), _ = group_rows(
            rows.variable, len(table.variables), columns
        )
        yield _build_sequences(Events(record, time), digests, BLOCK_LENGTHS[:1], variable, record)


def _build_sequences(
    rows: Events, digests: np.ndarray, block_lengths: tuple[int, ...], *keys: np.ndarray
) -> _Sequences:
    sums = allocate_array((len(rows) + 1,), np.uint64)
    np.cumsum(digests, out=sums[1:])
    offsets = chunks.concatenate_chunks([chunks.find_runs(*keys), np.array([len(rows)])])
    return _Sequences(rows, offsets, sums, block_lengths)
