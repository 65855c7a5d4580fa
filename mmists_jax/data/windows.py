"""Choosing forecast origins, and cutting windows at them."""

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data import limits
from mmists_jax.data.local_time import Calendar
from mmists_jax.data.samples import NO_TOKENS, WindowSet
from mmists_jax.data.splits import SplitStarts, get_row_splits, get_split_bounds
from mmists_jax.data.steps import StepGrid
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.window_lengths import WindowLengths
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, expand_ranges


def build_protocol_windows(
    table: Table, target_rows: Observations, history: float, horizon: float, stride: float | None
) -> WindowSet:
    """The benchmarks' windows: from time 0 in steps of `stride`, or one for each record."""
    last = table.get_record_ends()
    counts = np.ones(len(last)) if stride is None else np.ceil((last - history) / stride)
    record, origin = _build_strided_origins(counts, history, stride or 0.0)
    # A window that reaches its record's end includes it.
    horizon_length = np.where(origin + horizon >= last[record], np.inf, horizon)
    return WindowSet.cut_windows(table, target_rows, record, origin, False, history, horizon_length)


def build_windows_with_notes(
    table: Table, target_rows: Observations, history: float, horizon: float, stride: float | None
) -> WindowSet:
    """Time-IMM's windows: those entirely within a record, with a history, a note and a target."""
    stride = stride or horizon
    counts = np.floor((table.get_record_ends() - history - horizon) / stride) + 1
    record, origin = _build_strided_origins(counts, history, stride)
    samples = WindowSet.cut_windows(table, target_rows, record, origin, False, history, horizon)
    filled = [samples.count_rows(part) > 0 for part in ("history", "notes", "queries")]
    return _reindex_samples(samples[np.all(filled, axis=0)])


def confine_queries(
    samples: WindowSet, starts: SplitStarts, split: Int[np.ndarray, " samples"]
) -> None:
    """Removes each window's targets that lie outside the window's split."""
    bounds = get_split_bounds(starts)
    record = samples.windows["record"]
    low, high = (
        samples.target_rows.locate_rows(record, bounds[record, split + end]) for end in (0, 1)
    )
    samples.windows["queries"] = samples.windows["queries"].clip(low[:, None], high[:, None])


def build_table_windows(
    table: Table,
    target_rows: Observations,
    starts: SplitStarts,
    lengths: WindowLengths,
    grid_type: type[StepGrid] = StepGrid,
) -> tuple[WindowSet, Int[np.ndarray, " samples"]]:
    """A window, and its split, for each step of the stride that holds a target.

    The grid's movable origins go to just after the latest observation, where `predict` puts them.
    """
    grid = grid_type.fit(table, target_rows, starts, lengths)
    row_split = get_row_splits(starts, target_rows.record, target_rows.time)
    row_step = chunks.map_chunks(grid.count_steps, target_rows.record, row_split, target_rows.time)
    first_rows = chunks.find_runs(target_rows.record, row_split, row_step)
    limits.check_window_count(len(first_rows) - 2 * len(table.ids))

    def cut_steps(rows: np.ndarray, stops: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        split = row_split[rows]
        targets = (target_rows.time[rows], target_rows.time[stops - 1])
        samples = _cut_steps(
            grid, target_rows, target_rows.record[rows], split, row_step[rows], *targets
        )
        confine_queries(samples, starts, split)
        return samples.windows, split

    stops = chunks.concatenate_chunks([first_rows[1:], np.array([len(target_rows)])])
    windows, split = chunks.map_chunks(cut_steps, first_rows, stops)
    samples = WindowSet(table, target_rows, windows)
    kept = np.zeros(len(windows), bool)
    # An opening window and the one after it can come to the same origin. The later is kept.
    runs = chunks.find_runs(windows["record"], split, windows["origin"], windows["just_after"])
    kept[runs - 1] = True
    kept &= samples.count_rows("queries") > 0
    return _reindex_samples(samples[kept]), split[kept]


def _cut_steps(
    grid: StepGrid,
    target_rows: Observations,
    record: RowIndices,
    split: RowIndices,
    step: RowIndices,
    first_target: RowFloats,
    last_target: RowFloats,
) -> WindowSet:
    table = grid.table
    lengths = grid.lengths
    tolerance = grid.tolerance
    first = grid.first[record]
    calendar = Calendar(table, record)
    origin = np.minimum(grid.compute_origins(record, split, step), first_target)
    opening = origin <= first  # no history: the origin moves just after the first time
    previous = table.measurements.find_previous_times(record, origin).clip(min=first)
    latest = np.where(opening, origin, previous)
    # An origin moves only if its horizon still reaches all of the step's targets.
    latest_end = latest + calendar.measure_duration(latest, lengths.horizon, 1)
    keeps_targets = last_target <= latest_end + tolerance
    moved = grid.mark_movable_steps(record, step) & keeps_targets & ~opening
    origin = np.where(moved, latest, origin)
    history = calendar.measure_duration(origin, lengths.history, -1)
    horizon = calendar.measure_duration(origin, lengths.horizon, 1)
    horizon = horizon + np.where(moved, tolerance, -tolerance)
    return WindowSet.cut_windows(
        table, target_rows, record, origin, moved | opening, history, horizon
    )


def shift_origins(
    samples: WindowSet, shift: Float[np.ndarray, " samples"], history: float, horizon: float
) -> WindowSet:
    """Moves origins back by `shift`. Tokens are dropped, as they would leak the new targets."""
    table = samples.table
    windows = samples.windows
    record = windows["record"]
    origin = windows["origin"] - shift
    latest = table.measurements.find_previous_times(record, origin)
    after: Bool[np.ndarray, " samples"] = windows["just_after"] & (origin - latest < horizon)
    origin = np.where(after, latest, origin)
    moved = WindowSet.cut_windows(
        table, samples.target_rows, record, origin, after, history, horizon
    )
    # Never past the old window's end, where another split may begin.
    moved.windows["queries"] = np.minimum(moved.windows["queries"], windows["queries"][:, 1:])
    moved.windows["index"] = NO_TOKENS
    return moved


def _build_strided_origins(
    counts: Float[np.ndarray, " records"], history: float, stride: float
) -> tuple[Int[np.ndarray, " samples"], Float[np.ndarray, " samples"]]:
    """The record and origin of each of a record's `counts` windows, which start at time 0."""
    window_counts = np.nan_to_num(counts).clip(min=0).astype(int)
    step, record = expand_ranges(np.zeros_like(window_counts), window_counts)
    return record, history + step * stride


def _reindex_samples(samples: WindowSet) -> WindowSet:
    samples.windows["index"] = np.arange(len(samples))
    return samples
