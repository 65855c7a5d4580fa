"""Logging a summary of a data set's table, windows and splits."""

import logging

import numpy as np
from jaxtyping import Int

from mmists_jax.config import DataConfig
from mmists_jax.data import splits
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.data.times import format_time
from mmists_jax.errors import format_count, format_names
from mmists_jax.preprocessing.splitting import describe_split

log = logging.getLogger("mmists")


def log_dataset_summary(
    config: DataConfig, task: Task, samples: WindowSet, split: Int[np.ndarray, " samples"] | None
) -> None:
    """Logs the size of the table and its windows, and with `split`, the size of each split."""
    table = samples.table
    time = table.observations.time
    first, last = (format_time(end, table.clock) for end in (time.min(), time.max()))
    notes = f" and {format_count(len(table.notes), 'note')}" if len(table.notes) else ""
    history, horizon, stride = task.format_durations()
    parts = ""
    if split is not None:
        counts = (f"{np.sum(split == n):,} {name}" for n, name in enumerate(splits.SPLITS))
        parts = f": {' / '.join(counts)}, split {describe_split(config, table, task.cutoffs)}"
    log.info(
        f"Read {format_count(len(table.ids), 'id')}, "
        f"{format_count(len(table.variables), 'variable')} ({format_names(table.variables, 6)}), "
        f"{format_count(len(time), 'observation')}{notes}, from {first} to "
        f"{last}.\n{format_count(len(samples), 'window')} (history {history}, horizon {horizon}, "
        f"stride {stride}){parts}."
    )
    if config.history is None:
        log.info("That history was chosen from the data. It does not limit what the prior reads.")
    if len(table.notes):
        window_count = np.count_nonzero(samples.count_rows("notes"))
        log_message = log.info if window_count else log.warning
        log_message(
            f"{window_count:,} of the windows have a note in their history, where the MLLM can "
            "read it."
        )
