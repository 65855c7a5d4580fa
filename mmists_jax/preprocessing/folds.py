"""A backtest's folds. They share one set of windows, so that they can share its tokens."""

import dataclasses
import functools
import numbers
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float

from mmists_jax.config import DataConfig
from mmists_jax.data import limits, splits
from mmists_jax.data.dataset import UNUSED, Dataset
from mmists_jax.data.steps import BacktestGrid
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.times import format_time
from mmists_jax.data.window_lengths import WindowLengths, choose_history_factor
from mmists_jax.data.windows import build_table_windows, confine_queries
from mmists_jax.errors import InputError
from mmists_jax.io.reading import InputTables, choose_targets, read_source, select_target_rows
from mmists_jax.preprocessing.dataset_builder import SplitWindows, search_stride
from mmists_jax.preprocessing.splitting import choose_cutoffs
from mmists_jax.preprocessing.summary import log_dataset_summary
from mmists_jax.preprocessing.tasks import fit_task
from mmists_jax.runtime import chunks

MAX_FOLD_COUNT = 50
# In a split by time, each fold tests this fraction of the targets, up to a total.
TESTED_FRACTION = 0.2
MAX_TESTED_FRACTION = 0.4
VALIDATION_DIVISOR = 4  # a fold validates on one part in this many of what it may see


class Fold(NamedTuple):
    """What one model of a backtest learns from, and the windows that it is tested on."""

    dataset: Dataset  # the tested windows, and any later ones, are UNUSED in it
    is_tested: Bool[np.ndarray, " samples"]
    description: str


def build_folds(config: DataConfig, tables: InputTables, fold_count: int) -> list[Fold]:
    """Reads the table and splits it into consecutive periods, or into groups of ids."""
    if not isinstance(fold_count, numbers.Integral) or not 1 <= fold_count <= MAX_FOLD_COUNT:
        raise InputError(f"--fold-count must be from 1 to {MAX_FOLD_COUNT}, not {fold_count!r}")
    if config.benchmark or config.split_column:
        raise InputError(
            "a backtest makes its own splits, so it takes neither a benchmark nor --split-column"
        )
    table = read_source(config, tables)
    target_rows = select_target_rows(table, choose_targets(config, table))
    cutoffs = choose_cutoffs(config, table, target_rows)
    if cutoffs is None:
        test_starts = np.empty(0)
        starts, descriptions = zip(*_split_by_id(table, fold_count), strict=True)
    else:
        periods = _choose_periods(config, target_rows, cutoffs, fold_count)
        test_starts = np.unique(periods[:, 1])
        starts = tuple(np.tile(period, (len(table.ids), 1)) for period in periods)
        descriptions = tuple(f"from {format_time(time, table.clock)}" for time in periods[:, 1])
    cut_windows = functools.partial(_cut_shared_windows, table, target_rows, test_starts)
    history_factor = choose_history_factor(config, table, target_rows)
    lengths, (samples, _, _) = search_stride(config, table.clock, history_factor, cut_windows)

    folds = []
    first_target = samples.get_first_target_times()
    for index, fold_starts in enumerate(starts):
        split = splits.get_row_splits(fold_starts, samples.windows["record"], first_target)
        for part, name in enumerate(("training", "validation", "testing")):
            if not (split == part).any():
                raise InputError(
                    f"fold {index + 1} of {fold_count} has no window for {name}; provide more "
                    "rows, or a lower --fold-count"
                )
        fold_cutoffs = None if cutoffs is None else (fold_starts[0, 0], fold_starts[0, 1])
        # A fold's validation starts within an earlier fold's test, whose windows stay whole.
        confined = dataclasses.replace(samples, windows=chunks.copy_column(samples.windows))
        confine_queries(confined, fold_starts, split)
        task = fit_task(config, confined[split == 0], fold_starts, lengths, fold_cutoffs)
        dataset = Dataset(task, confined, np.where(split < 2, split, UNUSED), fold_starts)
        folds.append(Fold(dataset, split == 2, descriptions[index]))
    log_dataset_summary(config, task, samples, None)
    return folds


def _choose_periods(
    config: DataConfig, target_rows: Observations, cutoffs: tuple[float, float], fold_count: int
) -> Float[np.ndarray, "folds 3"]:
    """Returns when each fold's validation starts, and when its test starts and ends."""
    start = 1 - min(TESTED_FRACTION * fold_count, MAX_TESTED_FRACTION)
    if config.cutoffs is not None:
        start = float(chunks.map_chunks(lambda time: time < cutoffs[1], target_rows.time).mean())
    levels = np.linspace(start, 1, fold_count + 1)[:-1, None] * [[1 - 1 / VALIDATION_DIVISOR, 1]]
    periods = splits.compute_time_quantiles(target_rows.time, levels)
    if config.cutoffs is not None:
        periods[0] = cutoffs
    return np.column_stack([periods, np.append(periods[1:, 1], np.inf)])


def _split_by_id(table: Table, fold_count: int) -> Iterator[tuple[splits.SplitStarts, str]]:
    """Ids, or their groups, are assigned round-robin in the order of their hashes."""
    if fold_count < 2:
        raise InputError("folds of ids need a --fold-count of at least 2")
    rank, _ = pd.factorize(splits.hash_names(table.groups or table.ids), sort=True)
    for index in range(fold_count):
        is_tested = rank % fold_count == index
        position, _ = pd.factorize(rank[~is_tested], sort=True)
        split = np.full(len(rank), 2)
        split[~is_tested] = position % VALIDATION_DIVISOR == 1
        yield splits.assign_record_splits(split), f"{is_tested.sum():,} ids"


def _cut_shared_windows(
    table: Table,
    target_rows: Observations,
    test_starts: Float[np.ndarray, " periods"],
    lengths: WindowLengths,
) -> SplitWindows:
    """A window has its whole horizon, unless a test period starts within it."""
    starts = np.tile(test_starts, (len(table.ids), 1))
    samples, period = build_table_windows(table, target_rows, starts, lengths, BacktestGrid)
    limits.check_samples(samples)
    return samples, period, starts
