"""A data set as plain tables, which docs/reference.md describes."""

import datetime
import filecmp
import logging
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Int

from mmists_jax.data.dataset import Dataset
from mmists_jax.data.origins import (
    build_window_calendar,
    compute_horizon_ends,
    compute_window_offsets,
    encode_origins,
)
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.splits import SPLITS
from mmists_jax.data.table import get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.data.times import to_time_column
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.raw_table import TEXT
from mmists_jax.io.tabular.writer import write_chunks
from mmists_jax.runtime.filesystem import PARTIAL, write_atomically
from mmists_jax.runtime.ragged import RowFloats, expand_ranges

log = logging.getLogger("mmists")


def export_dataset(dataset: Dataset, directory: Path, suffix: str) -> None:
    """Fills a new directory. One that already holds an identical export is left unchanged."""
    if directory.is_file():
        raise InputError(f"{directory} is a file; --out takes a directory")
    if not (directory.exists() and any(directory.iterdir())):
        with write_atomically(directory) as scratch:
            _write_tables(dataset, scratch, suffix)
        log.info(f"Wrote {directory}.")
        return
    with tempfile.TemporaryDirectory(dir=directory, prefix=PARTIAL) as scratch_name:
        files = _write_tables(dataset, Path(scratch_name), suffix)
        same, _, _ = filecmp.cmpfiles(scratch_name, directory, files, shallow=False)
    if same != files:
        raise InputError(
            f"{directory} is not empty, and does not hold this export; choose a new --out"
        )
    log.info(f"{directory} already holds this export.")


def _write_tables(dataset: Dataset, directory: Path, suffix: str) -> list[str]:
    directory.mkdir(mode=0o700, exist_ok=True)  # the tables hold personal data
    files = []
    for split in SPLITS:
        for name, chunks in _build_tables(dataset, dataset[split]).items():
            files.append(f"{split}/{name}.{suffix}")
            write_chunks(chunks, directory / files[-1])
    return files


def _build_tables(dataset: Dataset, samples: WindowSet) -> dict[str, Iterator[pd.DataFrame]]:
    task = dataset.task
    tables = {
        "samples": iter([_build_sample_table(samples, task)]),
        "histories": (_build_history_table(chunk, task) for chunk in samples.iterate_chunks()),
        "queries": (build_query_table(dataset, chunk) for chunk in samples.iterate_chunks()),
        "targets": (
            build_query_table(dataset, chunk).assign(value=chunk.gather_queries().value)
            for chunk in samples.iterate_chunks()
        ),
    }
    if len(samples.table.notes):
        tables["notes"] = (_build_note_table(chunk, task) for chunk in samples.iterate_chunks())
    if task.known_future:
        tables["plans"] = (
            _build_known_future_table(chunk, task) for chunk in samples.iterate_chunks()
        )
    if samples.table.statics:
        tables["statics"] = iter([_build_static_table(samples)])
    return tables


def _build_sample_table(samples: WindowSet, task: Task) -> pd.DataFrame:
    table = samples.table
    windows = samples.windows
    zones = [datetime.UTC] * len(table.ids) if table.clock == "zoned" else None
    origin = to_time_column(encode_origins(samples, task), windows["record"], table.clock, zones)
    return _build_key_columns(samples, np.arange(len(samples))).assign(origin=origin)


def _build_history_table(samples: WindowSet, task: Task) -> pd.DataFrame:
    history = samples.gather_histories()
    table = _build_timed_rows(samples, task, history.cell // len(task.variables), history.time)
    variable = _look_up_names(task.variables, history.variable)
    return table.assign(variable=variable, value=history.value)


def _build_known_future_table(samples: WindowSet, task: Task) -> pd.DataFrame:
    windows = samples.windows
    observations = samples.table.observations
    end = compute_horizon_ends(build_window_calendar(samples), task)
    stop = observations.locate_rows(windows["record"], end, True)
    rows, sample = expand_ranges(windows["history"][:, 1], stop)
    known_future_indices = get_variable_indices(task.known_future, task.variables)
    is_known_future = np.isin(observations.variable[rows], known_future_indices)
    known_future_rows = observations.select_rows(rows[is_known_future])
    sample = sample[is_known_future]
    table = _build_timed_rows(
        samples, task, sample, known_future_rows.time - windows["origin"][sample]
    )
    return table.assign(
        variable=_look_up_names(task.variables, known_future_rows.variable),
        value=known_future_rows.value,
    )


def build_query_table(dataset: Dataset, samples: WindowSet) -> pd.DataFrame:
    """The keys of each query, with its `time` counted from its origin."""
    queries = samples.gather_queries()
    table = _build_timed_rows(samples, dataset.task, queries.sample, queries.time)
    table.insert(0, "query", dataset.get_query_indices(samples))
    variable = _look_up_names(samples.table.variables, queries.variable)
    return table.assign(variable=variable)


def build_time_columns(samples: WindowSet, task: Task) -> dict[str, pd.Series]:
    """Each query's `origin` and `target_time`, as the source writes its times."""
    table = samples.table
    rows, sample = expand_ranges(*samples.windows["queries"].T)
    record = samples.windows["record"][sample]
    times = {
        "origin": encode_origins(samples, task)[sample],
        "target_time": samples.target_rows.time[rows],
    }
    return {
        name: to_time_column(time, record, table.clock, table.zones) for name, time in times.items()
    }


def _build_note_table(samples: WindowSet, task: Task) -> pd.DataFrame:
    rows, sample = expand_ranges(*samples.windows["notes"].T)
    notes = samples.table.notes.select_rows(rows)
    time = notes.time - samples.windows["origin"][sample]
    text = pd.Series(notes.text, dtype=TEXT)
    return _build_timed_rows(samples, task, sample, time).assign(text=text)


def _build_static_table(samples: WindowSet) -> pd.DataFrame:
    table = samples.table
    records = np.unique(samples.windows["record"])
    statics = pd.DataFrame({name: values[records] for name, values in table.statics.items()})
    statics.insert(0, "id", _look_up_names(table.ids, records), allow_duplicates=True)
    return statics


def _build_timed_rows(
    samples: WindowSet, task: Task, sample: Int[np.ndarray, " rows"], time: RowFloats
) -> pd.DataFrame:
    """The keys, and the time from the origin as that is written."""
    time = time - compute_window_offsets(samples, task)[sample]
    return _build_key_columns(samples, sample).assign(time=time)


def _build_key_columns(samples: WindowSet, sample: Int[np.ndarray, " rows"]) -> pd.DataFrame:
    ids = _look_up_names(samples.table.ids, samples.windows["record"][sample])
    return pd.DataFrame({"sample": samples.windows["index"][sample], "id": ids})


def _look_up_names(names: Sequence[str], indices: Int[np.ndarray, " rows"]) -> pd.Series:
    return pd.Series(pd.array(list(names), dtype=TEXT)[indices])
