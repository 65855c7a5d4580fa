"""From a benchmark or a user's files to a `Table`."""

import dataclasses
import logging
import os
from typing import Any

import numpy as np

from mmists_jax.config import DataConfig
from mmists_jax.data.table import Observations, Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.datasets.registry import BENCHMARKS, read_benchmark
from mmists_jax.io.tabular.events import check_event_options
from mmists_jax.io.tabular.files import Source, Sources, is_path
from mmists_jax.io.tabular.notes import attach_notes_causally
from mmists_jax.io.tabular.table_reader import read_for_task, read_table
from mmists_jax.runtime.paths import parse_path

log = logging.getLogger("mmists")


@dataclasses.dataclass(frozen=True)
class InputTables:
    """The tables of one call. Each that is None defaults to the config's path."""

    table: Sources | None = None
    notes: Source | None = None
    static_table: Source | None = None
    uses_notes: bool = True  # an unused file of notes is still no part of a directory's table

    def fill_defaults(self, config: DataConfig) -> "InputTables":
        """Replaces each table that is None with its path in `config`."""
        pairs = zip(self.sources, config.list_paths(), strict=True)
        table, notes, statics = (path if source is None else source for source, path in pairs)
        return InputTables(table, notes, statics, self.uses_notes)

    @property
    def sources(self) -> tuple[Any, Any, Any]:
        """The observations, the notes and the static table."""
        return self.table, self.notes, self.static_table

    def resolve_notes(self, config: DataConfig) -> tuple[Source | None, DataConfig]:
        """Returns the notes to read, and a config that names their file."""
        if is_path(self.notes):
            config = dataclasses.replace(config, notes=os.fspath(self.notes))
        return self.notes if self.uses_notes else None, config

    @property
    def is_empty(self) -> bool:
        """Whether no table was given."""
        return all(source is None for source in self.sources)


def read_source(config: DataConfig, tables: InputTables, task: Task | None = None) -> Table:
    """Reads the benchmark or the `tables` that `config` describes, with their notes.

    With a `task`, the table must agree with that run, whose variables come first.
    """
    tables = tables.fill_defaults(config)
    source = tables.table
    static_table = tables.static_table
    notes, config = tables.resolve_notes(config)
    if task is None:
        check_source_options(config, source)
    if config.benchmark:
        if not (source is None or is_path(source)) or notes is not None or static_table is not None:
            raise InputError(f"{config.benchmark} is read from its published files alone")
        rows = read_benchmark(config.benchmark, parse_path(source) if is_path(source) else None)
        rows = dataclasses.replace(rows, known_future=config.known_future)
        if task is not None:
            rows = rows.reindex_variables(task.variables)
        return rows.limit_records(config.limit)
    if source is None:
        raise InputError(
            "this model was fitted to a DataFrame, so it needs a table to score (--data)"
        )
    rows = (
        read_table(source, notes, config, static_table=static_table)
        if task is None
        else read_for_task(source, notes, config, task, static_table=static_table)
    )
    return rows.select_records(~np.isnan(rows.get_time_range()[0])).limit_records(config.limit)


def read_histories(config: DataConfig, tables: InputTables, task: Task | None) -> Table:
    """A user's table to forecast from, with repeated rows treated as the run's source did."""
    source = tables.table
    static_table = tables.fill_defaults(config).static_table
    if source is None:
        raise InputError("forecasts need a table of histories")
    notes, config = tables.resolve_notes(config)
    if task is None:
        check_source_options(config, source)
        return read_table(source, None, config, False, static_table).limit_records(config.limit)
    keep_repeats = config.benchmark is not None and BENCHMARKS[config.benchmark].keeps_repeats
    table = read_for_task(source, None, config, task, keep_repeats, static_table)
    if notes is None:
        return table
    return attach_notes_causally(notes, config, table, task.note_convention)


def drop_new_variables(table: Table, task: Task) -> Table:
    """Removes the variables that `task` lacks, and ids left with no row, with a warning."""
    if not (new := table.variables[len(task.variables) :]):
        return table
    log.warning(f"Left out {format_names(new)}, which the model was not trained with.")
    table = table.drop_new_variables(len(task.variables))
    return table.select_records(~np.isnan(table.get_time_range()[0]))


def check_source_options(config: DataConfig, table: Sources | None) -> None:
    """Raises unless there is a source, and a horizon for it."""
    if config.benchmark is None and table is None:
        raise InputError("name a benchmark with --config, or a table with --data")
    if config.horizon is None:
        raise InputError("a table needs --horizon, such as 6h")
    if config.benchmark and (config.events or config.categorical):
        raise InputError("--events and --categorical apply to a table, and not to a benchmark")
    check_event_options(config)


def choose_targets(config: DataConfig, table: Table) -> tuple[str, ...]:
    """The configured targets, or else the events, or else every numeric, measured variable."""
    get_variable_indices(table.known_future, table.variables)
    if both := sorted({*config.targets} & {*config.categorical, *table.indicator_variables}):
        raise InputError(
            f"{format_names(both)} is in both --targets and --categorical; categories are inputs, "
            "so to forecast one's probability, add a column of 0 and 1 for it"
        )
    if both := sorted({*config.targets} & {*config.known_future}):
        raise InputError(
            f"{format_names(both)} is in both --targets and --known-future; what is known in "
            "advance is an input, and is not forecast"
        )
    inputs = set(table.input_only_variables)
    targets = config.targets or table.events or tuple(n for n in table.variables if n not in inputs)
    if not targets:
        options = "--known-future or --categorical" if table.indicators else "--known-future"
        raise InputError(f"{options} names every variable, which leaves none to forecast")
    return targets


def select_target_rows(table: Table, targets: tuple[str, ...]) -> Observations:
    """The observations of `targets`. It is an `InputError` if there are none."""
    rows = table.observations
    if targets != table.variables:
        rows = rows.select_variables(table.mark_variables(targets))
    if not len(rows):
        raise InputError(f"the table has no value of {format_names(targets)}")
    return rows
