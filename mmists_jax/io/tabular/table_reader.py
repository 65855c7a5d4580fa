"""A user's long or wide table as a `Table`."""

import dataclasses
import datetime
import functools
import itertools
import logging

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int, Shaped

from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.data.table import Table, UtcOffsets, build_table
from mmists_jax.data.task import Task
from mmists_jax.data.times import check_clock
from mmists_jax.data.window_lengths import parse_window_lengths
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.categories import (
    CategoryColumn,
    Cells,
    append_indicators,
    list_indicators,
    read_category_columns,
)
from mmists_jax.io.tabular.duplicates import DuplicateMerger
from mmists_jax.io.tabular.events import add_count_column, convert_events
from mmists_jax.io.tabular.files import Source, Sources, is_on_disk
from mmists_jax.io.tabular.keys import (
    drop_rows_without_keys,
    find_empty_rows,
    read_ids,
    read_labels,
    read_names,
)
from mmists_jax.io.tabular.notes import attach_notes
from mmists_jax.io.tabular.numbers import detect_decimal_mark, parse_numbers, parse_values
from mmists_jax.io.tabular.parts import check_parts_are_one_series, read_parts
from mmists_jax.io.tabular.raw_table import RawTable, fold_name, is_float_spelling
from mmists_jax.io.tabular.record_columns import read_groups, read_split_starts, read_static_values
from mmists_jax.io.tabular.roles import Roles
from mmists_jax.io.tabular.series_keys import check_unnamed_columns, check_wide_column
from mmists_jax.io.tabular.static_table import join_static_table
from mmists_jax.io.tabular.time_parser import Times, parse_times, reject_dates_as_counts
from mmists_jax.io.tabular.units import check_units, read_units
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowMask
from mmists_jax.runtime.spill import ArrayBuilder, allocate_array

log = logging.getLogger("mmists")

# In one id's short history, a single conflict would exceed any limit on their fraction.
MAX_PREDICTION_CONFLICT_COUNT = 3


def read_table(
    source: Sources,
    notes: Source | None,
    config: DataConfig,
    is_training: bool = True,
    static_table: Source | None = None,
) -> Table:
    """A table that no trained model describes: one to train on, or to forecast zero-shot."""
    raw_table = read_parts(source, config, [notes, static_table], is_training)
    if static_table is not None:
        raw_table, config = join_static_table(raw_table, static_table, config, None, is_training)
    return _convert_raw_table(raw_table, notes, config, None, is_training=is_training)


def read_for_task(
    source: Sources,
    notes: Source | None,
    config: DataConfig,
    task: Task,
    keep_repeats: bool = False,
    static_table: Source | None = None,
) -> Table:
    """A table for a trained model. Its variables are the task's, followed by any new ones."""
    raw_table = read_parts(source, config, [notes, static_table], is_training=False)
    config = dataclasses.replace(config, static=tuple(static.name for static in task.statics))
    if static_table is not None:
        raw_table, config = join_static_table(
            raw_table, static_table, config, task, is_training=False
        )
    for name in config.static:
        raw_table.require_column(name, "--static or --static-table")
    # Ignored columns may be gone, and a table that is not split ignores its group column.
    if config.group_column in config.ignore and not raw_table.find_column(config.group_column):
        config = dataclasses.replace(config, group_column=None)
    config = dataclasses.replace(config, ignore=tuple(filter(raw_table.find_column, config.ignore)))
    if task.has_ids:
        option = "--id-column or --id-from-file-name" if is_on_disk(source) else "--id-column"
        raw_table.require_column(config.get_column("id"), option)
    table = _convert_raw_table(raw_table, notes, config, task, keep_repeats)
    check_clock(table.clock, task.clock, raw_table.name)
    check_units(table.units, task.units, raw_table.name)
    for static in task.statics:
        values = set(pd.Series(table.statics[static.name]).dropna())
        if static.categories and (new := sorted(values - set(static.categories))):
            log.warning(
                f"Training saw few or no ids with a {static.name} of {format_names(new)}, so it "
                "counts as unknown."
            )
    new = sorted(set(table.variables) - set(task.variables))
    limits.check_variable_count(len(task.variables) + len(new))
    return table.reindex_variables((*task.variables, *new))


def _convert_raw_table(
    raw_table: RawTable,
    notes: Source | None,
    config: DataConfig,
    task: Task | None,
    keep_repeats: bool = False,
    is_training: bool = False,
) -> Table:
    raw_table = add_count_column(raw_table, config)
    roles = Roles.from_raw_table(raw_table, config, task.variables if task else ())
    if roles.unused:
        unused = format_names(roles.unused)
        log.info(f"Not using the columns {unused}; pass --static for any that is constant per id.")
    if roles.id is None and task is None and not config.as_variable:
        check_unnamed_columns(raw_table, roles.time, roles.variable)
    if not roles.values:
        raise InputError(f"{raw_table.name} has no column of values")
    name_columns = [roles.id, roles.variable]
    value_columns = [*roles.values, *roles.categorical.values()]
    raw_table = drop_rows_without_keys(raw_table, roles.time, name_columns, value_columns, config)
    if not len(raw_table):
        raise InputError(f"{raw_table.name} has no rows")
    category_columns, is_numeric = read_category_columns(raw_table, roles, config, task)
    numeric_table = raw_table.select_rows(is_numeric)
    static_columns = [
        column for name, column in roles.statics.items() if name not in config.categorical
    ]
    mark = detect_decimal_mark(numeric_table, [roles.time, *roles.values, *static_columns], config)
    ids = read_ids(raw_table, roles.id)
    times = parse_times(raw_table, roles.time, mark, config)
    if task is None and times.clock == "number":
        reject_dates_as_counts(raw_table, roles.time, times.values, config)
    if is_training and not config.events and len(raw_table) > limits.MAX_WINDOWS:
        _check_window_limit(raw_table, roles, ids, times, config)

    units = {}
    known = task.variables if task else (*config.targets, *config.known_future, *config.events)
    if roles.variable is not None:
        variables = read_names(raw_table, roles.variable, known)
        value = _parse_long_values(numeric_table, roles, mark, config)
        value = _scatter_values(value, is_numeric)
        observed = chunks.map_chunks(np.isfinite, value)
        units = read_units(raw_table, roles.unit, variables, observed) if roles.unit else {}
        cells = Cells(slice(None), variables, value)
    else:
        cells = _melt_columns(raw_table, roles.values, mark, config, known)
        if task is None:
            _check_wide_columns(raw_table, roles, cells, ids, times, config)
    if is_training and roles.id is not None:
        _check_category_columns(raw_table, category_columns, ids, times, config)
    rows, variables, value = functools.reduce(append_indicators, category_columns, cells)
    indicators = list_indicators(config, task.variables if task else variables.categories.tolist())
    cell_ids = pd.Categorical.from_codes(
        chunks.take_rows(ids.codes, rows), dtype=ids.dtype, validate=False
    )
    cell_times = chunks.take_rows(times.values, rows)
    if roles.id is None and raw_table.has_parts:
        check_parts_are_one_series(raw_table, rows, variables.codes, cell_times)
    # A variable whose every value is blank is dropped with its rows.
    observed_codes = chunks.map_chunks(lambda code, x: code[np.isfinite(x)], variables.codes, value)
    counts = chunks.count_codes(observed_codes, len(variables.categories))
    if not counts.all():
        variables = _remove_categories(variables, counts == 0)
    if task is None:
        limits.check_variable_count(len(variables.categories))
        _warn_of_spelling_variants(variables.categories, "variables")
    _warn_of_spelling_variants(ids.categories, "ids")
    tolerated_count = 0 if is_training else MAX_PREDICTION_CONFLICT_COUNT
    indicator_names = tuple(itertools.chain(*indicators.values()))
    merge = DuplicateMerger(
        raw_table, roles, config, rows, variables, indicator_names, tolerated_count
    )
    table = build_table(cell_ids, cell_times, variables, value, keep_repeats, merge)
    merge.report_duplicates()
    if task is None and not len(table.observations):
        raise InputError(f"{raw_table.name} has no values")

    latest = _find_latest_rows(ids, times.values)
    learned = {static.name: static for static in task.statics} if task else {}
    statics = {
        name: read_static_values(raw_table, column, ids, mark, learned.get(name), config)
        for name, column in roles.statics.items()
    }
    groups = read_groups(raw_table, roles.group, ids) if roles.group else None
    starts = read_split_starts(raw_table, roles.split, ids, times.values) if roles.split else None
    labels = None if roles.id is None else _read_record_labels(raw_table, roles.id, ids, latest)
    zones = _find_record_zones(raw_table, times, latest)
    table = dataclasses.replace(table, clock=times.clock, zones=zones, units=units, labels=labels)
    table = dataclasses.replace(table, statics=statics, groups=groups, split_starts=starts)
    known_future = (item for name in config.known_future for item in indicators.get(name, [name]))
    table = dataclasses.replace(table, known_future=tuple(known_future), indicators=indicators)
    if times.offsets is not None:
        offsets = UtcOffsets.from_rows(ids.codes, times.values, times.offsets)
        table = dataclasses.replace(table, utc_offsets=offsets)
    if config.events:
        table = convert_events(table, config, is_trained=task is not None)
        # A note with only a date precedes that day's sum, so it counts from the end of the day.
        times = Times(table.observations.time, times.clock)
    if notes is None:
        return table
    return attach_notes(notes, config, table, times, task.note_convention if task else None)


def _parse_long_values(
    raw_table: RawTable, roles: Roles, mark: str, config: DataConfig
) -> RowFloats:
    """`parse_values`, whose error for a variable with only text names `--categorical`."""
    assert roles.variable is not None
    column = roles.values[0]
    try:
        return parse_values(raw_table, column, mark, config)
    except InputError:
        value, is_text = parse_numbers(raw_table, column, mark, limits=True)
        variables = raw_table.read_categories(roles.variable)
        code = variables.codes[is_text.argmax()]
        has_number = chunks.is_any_row(
            lambda c, x: (c == code) & np.isfinite(x), variables.codes, value
        )
        if has_number or not is_text.any():
            raise
    name = variables.categories[code]
    raw_table.raise_cell_error(
        column,
        is_text,
        f"is not a number, nor is any value of {name!r}; make it an input with --categorical "
        f"{name!r}, or pass --bad-values drop to leave such values out",
    )


def _scatter_values(values: Float[np.ndarray, " values"], mask: RowMask) -> RowFloats:
    """Returns a column with `values` in the rows of `mask`, and NaN in the others."""
    if len(values) == len(mask):
        return values
    column = allocate_array(mask.shape, float)
    column[:] = np.nan
    column[mask] = values
    return column


def _check_wide_columns(
    raw_table: RawTable,
    roles: Roles,
    cells: Cells,
    ids: pd.Categorical,
    times: Times,
    config: DataConfig,
) -> None:
    assert not isinstance(cells.rows, slice)
    record = ids.codes if roles.id else None
    edges = np.cumsum(chunks.count_codes(cells.variables.codes, len(roles.values))[:-1])
    parts = zip(
        roles.values, np.split(cells.rows, edges), np.split(cells.value, edges), strict=True
    )
    for column, filled, value in parts:
        check_wide_column(raw_table, column, record, times.values, filled, value, config)


def _check_category_columns(
    raw_table: RawTable,
    columns: list[CategoryColumn],
    ids: pd.Categorical,
    times: Times,
    config: DataConfig,
) -> None:
    """A category that is constant within each id may be an outcome, as a number may."""
    for name, rows, values, _ in columns:
        codes = chunks.map_chunks(lambda code: code.astype(float), values.codes)
        check_wide_column(raw_table, name, ids.codes, times.values, rows, codes, config)


def _check_window_limit(
    raw_table: RawTable, roles: Roles, ids: pd.Categorical, times: Times, config: DataConfig
) -> None:
    """Runs before the values are parsed and the rows sorted, both of which are far slower."""
    columns = roles.values
    if config.targets and roles.variable is None:
        columns = [column for name in config.targets if (column := raw_table.find_column(name))]
    is_target = chunks.map_chunks(np.logical_not, find_empty_rows(raw_table, columns))
    if config.targets and roles.variable is not None:
        variables = raw_table.read_categories(roles.variable, config.targets)
        is_named = chunks.take_rows(variables.categories.isin(config.targets), variables.codes)
        is_target = chunks.map_chunks(np.logical_and, is_target, is_named)
    if np.count_nonzero(is_target) > limits.MAX_WINDOWS:
        rows = slice(None) if is_target.all() else is_target
        stride = parse_window_lengths(config, times.clock)[0].stride.length
        record, time = (chunks.take_rows(column, rows) for column in (ids.codes, times.values))
        limits.check_unsorted_targets(record, time, stride)


def _remove_categories(
    names: pd.Categorical, is_removed: Bool[np.ndarray, " categories"]
) -> pd.Categorical:
    kept = pd.Categorical(names.categories, dtype=names.dtype)
    kept = kept.remove_categories(names.categories[is_removed])
    codes = chunks.take_rows(kept.codes, names.codes)
    return pd.Categorical.from_codes(codes, dtype=kept.dtype, validate=False)


def _find_latest_rows(ids: pd.Categorical, time: RowFloats) -> Int[np.ndarray, " records"]:
    """The first row at each record's last time."""
    record_count = len(ids.categories)
    last = chunks.reduce_by_code(np.maximum, np.full(record_count, -np.inf), ids.codes, time)
    is_last = chunks.map_chunks(lambda record, time: time == last[record], ids.codes, time)
    return chunks.find_first_rows(ids.codes, record_count, is_last)


def _read_record_labels(
    raw_table: RawTable, column: str, ids: pd.Categorical, latest_rows: Int[np.ndarray, " records"]
) -> Shaped[np.ndarray, " records"]:
    """Each id as its latest row has it, except that 7.0 is 7 if other rows have that."""
    labels = read_labels(raw_table, column, latest_rows)
    if labels.dtype != object:
        return labels
    return np.where(list(map(is_float_spelling, labels)), ids.categories, labels)


def _find_record_zones(
    raw_table: RawTable, times: Times, latest_rows: Int[np.ndarray, " records"]
) -> list[datetime.tzinfo] | None:
    """The zone of each record's latest row. A part's zone has clock changes, and an offset none."""
    zones = times.get_zones(latest_rows)
    if zones is None or not raw_table.part_zones:
        return zones
    part_names = raw_table.take_rows(latest_rows).frame.index.get_level_values(0)
    return list(map(raw_table.part_zones.get, part_names, zones))


def _warn_of_spelling_variants(names: pd.Index, kind: str) -> None:
    folded = names.map(lambda name: fold_name(name).rstrip(".,;:"))
    if folded.has_duplicates:
        variants = sorted(names[folded.duplicated(keep=False)], key=str.casefold)
        log.warning(
            f"The {kind} {format_names(variants)} differ only in letter case or final punctuation, "
            "and stay distinct. If they are the same, give them one spelling."
        )


def _melt_columns(
    raw_table: RawTable, columns: list[str], mark: str, config: DataConfig, known: tuple[str, ...]
) -> Cells:
    # As with any header, letter case does not matter.
    found = {raw_table.find_column(name): name for name in known}
    names = pd.Index([name if name in known else found.get(name, name) for name in columns])
    rows = ArrayBuilder()
    codes = ArrayBuilder()
    values = ArrayBuilder()
    for code, column in zip(pd.Categorical(names, names).codes, columns, strict=True):
        value, bad = parse_numbers(raw_table, column, mark)
        if bad.any():
            numbers, _ = parse_numbers(raw_table, column, mark, limits=True)
            if not chunks.is_any_row(np.isfinite, numbers):
                raw_table.raise_cell_error(
                    column,
                    bad,
                    f"is text, in a table read as wide; leave the column out with --ignore "
                    f"{column!r}, make it an input with --categorical {column!r}, or give it a "
                    "role: --static, --id-column or --variable-column",
                )
            value = parse_values(raw_table, column, mark, config)
        for part in chunks.iterate_slices(len(value)):
            filled = np.flatnonzero(~np.isnan(value[part]))
            rows.append(filled + part.start)
            codes.append(np.full(len(filled), code))
            values.append(value[part][filled])
    variables = pd.Categorical.from_codes(codes.build_array(), names, validate=False)
    return Cells(rows.build_array(), variables, values.build_array())
