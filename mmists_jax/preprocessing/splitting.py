"""Choosing how a source is split, and describing that choice."""

import logging

import numpy as np
from jaxtyping import Int

from mmists_jax.config import DataConfig
from mmists_jax.data.splits import MIN_YEAR, compute_default_cutoffs
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.times import format_time
from mmists_jax.data.window_lengths import get_seconds_per_unit
from mmists_jax.errors import InputError, format_count
from mmists_jax.io.tabular.time_parser import parse_instant
from mmists_jax.runtime.ragged import RowFloats

log = logging.getLogger("mmists")

# With fewer ids than this, a hash too often leaves a split nearly empty.
MIN_HASHED_ID_COUNT = 30
# Ids share a calendar if, on average, this many other ids are active at each observation.
MIN_CONCURRENT_ID_COUNT = 4
# Numeric times that start this many seconds from 0 count from an epoch, not from each id's start.
MIN_EPOCH_SECONDS = 1e8


def choose_cutoffs(
    config: DataConfig, table: Table, target_rows: Observations
) -> tuple[float, float] | None:
    by_id = config.split_by == "id" or config.group_column is not None
    by_time = config.split_by == "time" or config.cutoffs is not None
    if by_id + by_time + bool(config.split_column or config.benchmark) > 1:
        raise InputError(
            "choose one way to split: by id or --group-column, by time or --cutoffs, "
            "by --split-column, or by a benchmark's protocol"
        )
    if config.cutoffs is not None:
        val, test = (
            parse_instant(text, "--cutoffs", table.clock, config) for text in config.cutoffs
        )
        if val > test:
            raise InputError(
                "--cutoffs takes the start of validation, then the later start of test"
            )
        return val, test
    if config.split_column or config.benchmark:
        return None
    is_small = len(table.ids) < MIN_HASHED_ID_COUNT
    if not by_id and (by_time or is_small or has_shared_calendar(config, table)):
        return compute_default_cutoffs(target_rows.time)
    if by_id and has_shared_calendar(config, table):
        log.warning(
            "The ids overlap in time, so this split scores new ids on dates that training saw. "
            "To score later dates, use --split-by time."
        )
    return None


def choose_update_cutoffs(
    config: DataConfig, table: Table, new_times: RowFloats, parent_cutoffs: tuple[float, float]
) -> tuple[float, float]:
    """For a warm start: cutoffs that split the targets which its initial weights have not seen.

    Given cutoffs apply unless they are the parent's, or would hold out targets that it has seen.
    """
    if config.cutoffs is not None:
        cutoffs = choose_cutoffs(config, table, table.observations)
        if cutoffs and cutoffs != parent_cutoffs and cutoffs[0] >= new_times.min():
            return cutoffs
        log.info("The given cutoffs predate the new rows, so those rows choose new ones.")
    return compute_default_cutoffs(new_times)


def has_shared_calendar(config: DataConfig, table: Table) -> bool:
    """Whether ids overlap in absolute time, so that a split by id could leak the future."""
    time = table.observations.time
    first, last = table.get_time_range()
    seconds_per_unit = get_seconds_per_unit(config, table.clock) or 1.0
    is_year_or_serial = time.min() > max(MIN_YEAR, np.ptp(time))
    is_epoch = time.min() * seconds_per_unit >= MIN_EPOCH_SECONDS
    if table.clock == "number" and not (is_epoch or is_year_or_serial):
        return False
    time = time[:: max(1, len(time) // 100_000)]
    running = np.searchsorted(np.sort(first), time, "right") - np.searchsorted(np.sort(last), time)
    return bool(running.mean() - 1 >= MIN_CONCURRENT_ID_COUNT)


def check_nonempty_splits(
    config: DataConfig,
    table: Table,
    split: Int[np.ndarray, " samples"],
    cutoffs: tuple[float, float] | None,
    needs_validation: bool = True,
) -> None:
    """Raises `InputError` unless there are windows to train on, and if needed to validate on."""
    remedy = "choose the split with --split-by, --cutoffs or --split-column"
    if config.benchmark:
        remedy = "raise any --limit"
    for index, name in enumerate(("training", "validation")[: 1 + needs_validation]):
        if not (split == index).any():
            raise InputError(
                f"no window is left for {name} after splitting "
                f"{format_count(len(table.ids), 'id')} {describe_split(config, table, cutoffs)}; "
                f"bring more data, or {remedy}"
            )


def describe_split(config: DataConfig, table: Table, cutoffs: tuple[float, float] | None) -> str:
    if config.benchmark:
        return "by the benchmark's protocol"
    if config.split_column:
        return f"by column {config.split_column!r}"
    if cutoffs is not None:
        val, test = (format_time(time, table.clock) for time in cutoffs)
        return f"by time (validation from {val}, test from {test})"
    return f"by a hash of {config.group_column!r}" if config.group_column else "by a hash of the id"
