"""Assigning rows to the train, validation and test splits.

Every kind of split is two times for each record: where its validation targets begin, and where
its test targets begin. A record that lies entirely in one split has infinite times.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Events, Table
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask, compute_offsets

SPLITS = ("train", "val", "test")
CUMULATIVE_FRACTIONS = (0.6, 0.8)
MIN_YEAR = 1800

SplitStarts = Float[np.ndarray, "records starts"]  # a backtest has more than two


def assign_record_splits(split: Int[np.ndarray, " records"]) -> SplitStarts:
    """Returns the starts that put all of each record in its `split`, an index in `SPLITS`."""
    return np.where(split[:, None] > np.arange(2), -np.inf, np.inf)


def split_by_protocol(samples: WindowSet) -> SplitStarts:
    """The benchmarks' 6:2:2 split of records, which scikit-learn gives with seed 42."""
    records = len(samples.table.ids)
    seen = int(0.8 * records)
    train = int(0.75 * seen)
    split = np.empty(records, int)
    order = np.random.RandomState(42).permutation(records)
    split[order] = np.repeat([2, 0, 1], [records - seen, train, seen - train])
    return assign_record_splits(split)


def split_by_window_order(samples: WindowSet) -> SplitStarts:
    """Each record's windows, 6:2:2 in order of time."""
    counts = np.bincount(samples.windows["record"], minlength=len(samples.table.ids))
    position = (counts[:, None] * np.array(CUMULATIVE_FRACTIONS)).astype(int)
    first = compute_offsets(counts)[:-1, None] + position
    starts = np.full((len(counts), 2), np.inf)
    starts[counts > 0] = samples.windows["origin"][first[counts > 0]]
    return starts


def split_by_hash(names: Sequence[str]) -> SplitStarts:
    """Each record's split depends only on the hash of its name."""
    return assign_record_splits(np.searchsorted(CUMULATIVE_FRACTIONS, hash_names(names)))


def hash_names(names: Sequence[str]) -> Float[np.ndarray, " names"]:
    """Returns a number between 0 and 1 for each name."""
    digests = (hashlib.sha256(name.encode()).digest() for name in names)
    return np.array([int.from_bytes(digest[:4]) / 2**32 for digest in digests])


def compute_time_quantiles(
    times: RowFloats, levels: Float[np.ndarray, "*levels"]
) -> Float[np.ndarray, "*levels"]:
    """Returns the quantiles of `times` at `levels`. Each is one of `times`."""
    return np.quantile(chunks.copy_column(times), levels, method="higher", overwrite_input=True)


def compute_default_cutoffs(times: RowFloats) -> tuple[float, float]:
    """Returns the starts of validation and test that divide `times` 6:2:2."""
    val, test = compute_time_quantiles(times, np.array(CUMULATIVE_FRACTIONS))
    return float(val), float(test)


def get_split_bounds(starts: SplitStarts) -> Float[np.ndarray, "records bounds"]:
    """Returns `starts` between -inf and inf, so that split i spans columns i and i + 1."""
    return np.pad(starts, [(0, 0), (1, 1)], constant_values=(-np.inf, np.inf))


def get_row_splits(starts: SplitStarts, record: RowIndices, time: RowFloats) -> RowIndices:
    """Returns each row's split: the number of its record's starts at or before its time."""

    def count_starts(record: np.ndarray, time: np.ndarray) -> np.ndarray:
        return sum((time >= start[record] for start in starts.T), np.zeros(len(time), np.int8))

    return chunks.map_chunks(count_starts, record, time)


def mark_rows_before(starts: SplitStarts, rows: Events, split: int) -> RowMask:
    """The rows that lie in an earlier split than `split`."""
    return chunks.map_chunks(
        lambda record, time: get_row_splits(starts, record, time) < split, rows.record, rows.time
    )


def compute_split_starts(table: Table, cutoffs: tuple[float, float] | None) -> SplitStarts:
    """Returns the starts from the table's split column, or else `cutoffs`, or else ids' hashes."""
    if table.split_starts is not None:
        starts = table.split_starts
    elif cutoffs is not None:
        starts = np.tile(cutoffs, (len(table.ids), 1))
    else:
        starts = split_by_hash(table.groups or table.ids)
    if table.trained_until is None:
        return starts
    # What the initial weights were trained on can be neither validation nor test data.
    is_trained = table.trained_until[:, None] >= starts.clip(min=-np.finfo(float).max)
    return np.where(is_trained, np.nextafter(table.trained_until, np.inf)[:, None], starts)
