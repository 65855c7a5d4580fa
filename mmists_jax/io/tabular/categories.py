"""Categorical columns and variables, as one variable of 0 and 1 for each category."""

import collections
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.config import DataConfig
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.raw_table import BLANKS, TEXT, RawTable, fold_name, get_name_key
from mmists_jax.io.tabular.roles import Roles
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowMask
from mmists_jax.runtime.spill import allocate_array

log = logging.getLogger("mmists")

CATEGORY_BLANKS = frozenset(BLANKS) - {"none", "na"}  # those two may be real categories
# Each indicator is a variable, and in `known_future` adds to every series' regression.
MAX_INDICATOR_COUNT = 16
# Beyond that count, a category also needs this many rows, so that a run stores no free text.
MIN_ROW_COUNT = 5
_BOOLEAN_CODES = {"true": "1", "yes": "1", "false": "0", "no": "0"}


class Cells(NamedTuple):
    """The cells of a raw table that become observations."""

    rows: Int[np.ndarray, " cells"] | slice  # of the raw table
    variables: pd.Categorical
    value: Float[np.ndarray, " cells"]


class CategoryColumn(NamedTuple):
    """The filled cells of one categorical input."""

    name: str
    rows: Int[np.ndarray, " cells"]  # of the raw table
    values: pd.Categorical
    categories: tuple[str, ...]  # those that get an indicator


def read_category_columns(
    raw_table: RawTable, roles: Roles, config: DataConfig, task: Task | None
) -> tuple[list[CategoryColumn], RowMask]:
    """Returns the categorical inputs that vary in time, and the rows whose value is a number.

    Each is a column, or a variable of a long table. A table for a trained `task` may lack some.
    """
    columns = []
    is_numeric = allocate_array((len(raw_table),), bool)
    is_numeric[:] = True
    for name in dict.fromkeys(config.categorical):
        trained = find_categories(name, task.variables) if task else None
        if name in roles.categorical:
            columns.append(_read_column(raw_table, roles.categorical[name], name, trained))
            continue
        if raw_table.find_column(name) in roles.statics.values():
            continue
        if roles.variable is not None:
            variables = raw_table.read_categories(roles.variable, [name])
            if name in variables.categories:
                is_own = chunks.take_rows(np.asarray(variables.categories == name), variables.codes)
                column = _read_column(raw_table.select_rows(is_own), roles.values[0], name, trained)
                rows = chunks.take_rows(chunks.find_rows(is_own), column.rows)
                columns.append(column._replace(rows=rows))
                is_numeric[is_own] = False
                continue
        if task is None:
            raise InputError(
                f"--categorical names {name!r}, which is no variable or static column of "
                f"{raw_table.name}; its columns are {format_names(raw_table.columns)}"
            )
    return columns, is_numeric


def _read_column(
    raw_table: RawTable, column: str, name: str, trained: tuple[str, ...] | None
) -> CategoryColumn:
    names = read_category_names(raw_table, column, trained or ())
    is_filled = ~names.categories.astype(TEXT).str.lower().isin(CATEGORY_BLANKS)
    rows = chunks.find_rows(chunks.take_rows(is_filled, names.codes))
    values = _build_categorical(chunks.take_rows(names.codes, rows), names.categories)
    counts = pd.Series(chunks.count_codes(names.codes, len(is_filled)), names.categories)[is_filled]
    if trained is None:
        return CategoryColumn(name, rows, values, _choose_categories(name, counts))
    if len(new := counts.index.difference(list(trained))):
        log.warning(
            f"Training saw few or no rows with a {name} of {format_names(new, 5)}, so it counts "
            f"as none of {format_names(trained, 5)}."
        )
    return CategoryColumn(name, rows, values, trained)


def _choose_categories(name: str, row_counts: pd.Series) -> tuple[str, ...]:
    """Returns all the categories, or if they are too many, the most frequent."""
    if row_counts.empty:
        raise InputError(f"--categorical names {name!r}, which has no value")
    if len(row_counts) <= MAX_INDICATOR_COUNT:
        return tuple(row_counts.index)
    kept = row_counts[row_counts >= MIN_ROW_COUNT].nlargest(MAX_INDICATOR_COUNT).sort_index()
    summary = f"{name!r} has {len(row_counts):,} categories"
    if kept.empty:
        raise InputError(
            f"{summary}, of which none has {MIN_ROW_COUNT} rows; group them, or leave it out"
        )
    log.warning(
        f"{summary}. The {len(kept)} most frequent, in {kept.sum() / row_counts.sum():.0%} of its "
        "rows, are inputs, and the others count as one."
    )
    return tuple(kept.index)


def read_category_names(raw_table: RawTable, column: str, known: Sequence[str]) -> pd.Categorical:
    """`RawTable.read_categories`, in which true and yes are 1, and false and no are 0.

    A name that is not `known` becomes the only known one with its letters or its number, if any.
    """
    names = raw_table.read_categories(column, known)
    matches = collections.defaultdict(list)
    for name in known:
        matches[_get_category_key(name)].append(name)

    def choose_spelling(name: str) -> str:
        name = _BOOLEAN_CODES.get(name.lower()) or get_name_key(name)
        candidates = matches[_get_category_key(name)]
        return candidates[0] if len(candidates) == 1 else name

    merged = pd.Categorical(list(map(choose_spelling, names.categories)))
    codes = chunks.take_rows(merged.codes, names.codes)
    return _build_categorical(codes, merged.categories.astype(object))


def format_indicator_name(name: str, category: str) -> str:
    """Returns the name of a category's variable, such as `shift=night`."""
    return f"{name}={category}"


def find_categories(name: str, variables: Sequence[str]) -> tuple[str, ...]:
    """Returns the categories of `name` that have an indicator among `variables`."""
    prefix = format_indicator_name(name, "")
    return tuple(item.removeprefix(prefix) for item in variables if item.startswith(prefix))


def list_indicators(config: DataConfig, variables: Sequence[str]) -> dict[str, tuple[str, ...]]:
    """Returns the indicators among `variables` of each categorical input that has any."""
    found = {name: find_categories(name, variables) for name in config.categorical}
    return {
        name: tuple(format_indicator_name(name, category) for category in categories)
        for name, categories in found.items()
        if categories
    }


def append_indicators(cells: Cells, column: CategoryColumn) -> Cells:
    """Adds a cell for each category in each row of `column`: 1 for the row's own, or else 0."""
    names = cells.variables.categories
    if clashes := find_categories(column.name, names.tolist()):
        raise InputError(
            f"the variable {format_indicator_name(column.name, clashes[0])!r} is named like a "
            f"category of {column.name!r}; rename it"
        )
    rows = (
        chunks.build_row_indices(len(cells.value)) if isinstance(cells.rows, slice) else cells.rows
    )
    own_codes = column.values.categories.get_indexer(pd.Index(column.categories))

    def iterate_parts() -> Iterator[tuple[np.ndarray, ...]]:
        for row, code, value in chunks.iterate_chunks(rows, cells.variables.codes, cells.value):
            yield row.astype(np.int64), code.astype(np.int32), value
        # A row's cells are adjacent, which makes them quicker to sort.
        variables = np.arange(len(own_codes), dtype=np.int32) + len(names)
        chunk_row_count = chunks.CHUNK_ROW_COUNT // len(variables) + 1
        for part in chunks.iterate_slices(len(column.rows), chunk_row_count):
            row = column.rows[part].astype(np.int64)
            is_own = column.values.codes[part, None] == own_codes[None]
            yield row.repeat(len(variables)), np.tile(variables, len(row)), 1.0 * is_own.ravel()

    all_rows, codes, value = chunks.concatenate_chunks(iterate_parts())
    indicators = [format_indicator_name(column.name, category) for category in column.categories]
    return Cells(all_rows, _build_categorical(codes, pd.Index([*names, *indicators])), value)


def _build_categorical(codes: np.ndarray, names: pd.Index) -> pd.Categorical:
    return pd.Categorical.from_codes(codes, names, validate=False)


def _get_category_key(name: str) -> str | float:
    """Equal for Night and night, and for 01 and 1, which a CSV parser may have converted."""
    try:
        return float(name)
    except ValueError:
        return fold_name(name)
