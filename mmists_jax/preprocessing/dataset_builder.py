"""From a source's table to a `Dataset`: its splits, windows and task."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from mmists_jax.config import DataConfig
from mmists_jax.data import limits, splits
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.overlap import Digests, RowMatcher, find_last_known_times
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Clock, Observations, Table
from mmists_jax.data.task import Task
from mmists_jax.data.window_lengths import (
    WindowLengths,
    choose_history_factor,
    parse_window_lengths,
)
from mmists_jax.data.windows import build_table_windows, confine_queries
from mmists_jax.errors import InputError
from mmists_jax.io.datasets.registry import BENCHMARKS
from mmists_jax.io.reading import (
    InputTables,
    choose_targets,
    drop_new_variables,
    read_source,
    select_target_rows,
)
from mmists_jax.io.tabular.files import Source, Sources
from mmists_jax.preprocessing.splitting import (
    check_nonempty_splits,
    choose_cutoffs,
    choose_update_cutoffs,
)
from mmists_jax.preprocessing.summary import log_dataset_summary
from mmists_jax.preprocessing.tasks import fit_task
from mmists_jax.runtime import chunks

# The default stride is shortened until there are this many windows.
MIN_WINDOW_COUNT = 300

# The windows, the split of each, and where each record's splits start.
SplitWindows = tuple[WindowSet, Int[np.ndarray, " samples"], splits.SplitStarts]


class WarmStartConstraints(NamedTuple):
    """What the weights that a warm start continues have seen. None of it may be held out."""

    task: Task
    end_time: float | None  # of their last target, in a split by time
    digests: Digests | None


def load_dataset(
    config: DataConfig, table: Sources | None = None, notes: Source | None = None
) -> Dataset:
    """Reads a source for training. `table` and `notes` stand in for the config's paths."""
    return build_dataset(config, read_source(config, InputTables(table, notes)))


def build_dataset(config: DataConfig, rows: Table) -> Dataset:
    """Splits the table, cuts its windows, and fits the task to its train split."""
    target_rows = select_target_rows(rows, choose_targets(config, rows))
    return _fit_dataset(config, rows, target_rows, choose_cutoffs(config, rows, target_rows), None)


def build_updated_dataset(
    config: DataConfig, rows: Table, constraints: WarmStartConstraints
) -> Dataset:
    """As `build_dataset`, for a warm start. Its validation and test splits may be empty.

    In a split by time, the cutoffs divide the later rows, or if there are none, the new ids' rows.
    """
    parent, end_time, digests = constraints
    target_rows = select_target_rows(rows, choose_targets(config, rows))
    if end_time is not None and (digests is None or target_rows.time.max() > end_time):
        last_times = np.full(len(rows.ids), end_time)
    else:
        rows = _mark_trained_rows(rows, digests)
        untrained = np.full(len(rows.ids), -np.inf)
        last_times = untrained if rows.trained_until is None else rows.trained_until
    new_times = chunks.map_chunks(
        lambda record, time: time[time > last_times[record]], target_rows.record, target_rows.time
    )
    if not len(new_times):
        raise InputError(
            "the initial weights were trained on every row of this table; give later rows or "
            "new ids, or fit from scratch"
        )
    cutoffs = parent.cutoffs and choose_update_cutoffs(config, rows, new_times, parent.cutoffs)
    return _fit_dataset(config, rows, target_rows, cutoffs, parent)


def search_stride(
    config: DataConfig,
    clock: Clock,
    history_factor: int,
    cut_windows: Callable[[WindowLengths], SplitWindows],
) -> tuple[WindowLengths, SplitWindows]:
    """Returns the first candidate lengths that give `MIN_WINDOW_COUNT` windows, and those windows.

    If no candidate gives that many, it returns the last, which has the shortest stride.
    """
    for lengths in parse_window_lengths(config, clock, history_factor):
        samples, split, starts = cut_windows(lengths)
        if len(samples) >= MIN_WINDOW_COUNT:
            break
    return lengths, (samples, split, starts)


def _fit_dataset(
    config: DataConfig,
    rows: Table,
    target_rows: Observations,
    cutoffs: tuple[float, float] | None,
    parent: Task | None,
) -> Dataset:
    cut_windows = functools.partial(_cut_windows, config, rows, target_rows, cutoffs)
    if parent is None:
        history_factor = choose_history_factor(config, rows, target_rows)
    else:
        history_factor = round(parent.history / parent.horizon)
    lengths, (samples, split, starts) = search_stride(
        config, rows.clock, history_factor, cut_windows
    )
    check_nonempty_splits(config, rows, split, cutoffs, needs_validation=parent is None)
    task = fit_task(config, samples[split == 0], starts, lengths, cutoffs, parent)
    log_dataset_summary(config, task, samples, split)
    return Dataset(task, samples, split, starts)


def load_for_task(
    config: DataConfig,
    task: Task,
    tables: InputTables,
    is_split: bool = True,
    match_rows: RowMatcher | None = None,
    inherited_digests: Digests | None = None,
) -> Dataset:
    """Cuts a source as a trained run's was cut. Without `is_split`, split columns may be gone."""
    if not is_split:
        # A group column that is still there says which ids an interval draws together.
        config = dataclasses.replace(config.drop_split_columns(), group_column=config.group_column)
    rows = drop_new_variables(read_source(config, tables, task), task)
    if is_split:
        rows = _mark_trained_rows(rows, inherited_digests)
    else:
        starts = splits.assign_record_splits(np.full(len(rows.ids), 2))
        if task.cutoffs is not None and match_rows is not None:
            # The run's own records keep their cutoffs, so that no window straddles one.
            starts[np.isfinite(match_rows(rows))] = task.cutoffs
        rows = dataclasses.replace(rows, split_starts=starts)
    target_rows = select_target_rows(rows, task.targets)
    history, horizon, stride = task.durations
    lengths = WindowLengths(history, horizon, stride, is_staggered=config.stride is None)
    samples, window_split, starts = _cut_windows(config, rows, target_rows, task.cutoffs, lengths)
    log_dataset_summary(config, task, samples, window_split if is_split else None)
    return Dataset(task, samples, window_split, starts)


def _mark_trained_rows(rows: Table, digests: Digests | None) -> Table:
    if digests is None:
        return rows
    return dataclasses.replace(rows, trained_until=find_last_known_times(rows, digests))


def _cut_windows(
    config: DataConfig,
    table: Table,
    target_rows: Observations,
    cutoffs: tuple[float, float] | None,
    lengths: WindowLengths,
) -> SplitWindows:
    if config.benchmark:
        history = lengths.history.length
        horizon = lengths.horizon.length
        stride = lengths.stride.length
        benchmark = BENCHMARKS[config.benchmark]
        samples = benchmark.windows(
            table, target_rows, history, horizon, stride if config.stride else None
        )
        starts = benchmark.split(samples)
        split = splits.get_row_splits(starts, samples.windows["record"], samples.windows["origin"])
        confine_queries(samples, starts, split)  # a stride below the horizon would leak
    else:
        starts = splits.compute_split_starts(table, cutoffs)
        samples, split = build_table_windows(table, target_rows, starts, lengths)
    limits.check_samples(samples)
    return samples, split, starts
