"""Per-record columns: static values, groups and splits."""

from collections.abc import Set

import numpy as np
import pandas as pd
from jaxtyping import Float, Shaped

from mmists_jax.config import DataConfig
from mmists_jax.data.splits import SplitStarts, get_row_splits
from mmists_jax.data.statics import Static
from mmists_jax.io.tabular.categories import CATEGORY_BLANKS, read_category_names
from mmists_jax.io.tabular.numbers import parse_numbers, parse_values
from mmists_jax.io.tabular.raw_table import TEXT, RawTable
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowMask

SPLIT_WORDS = {
    "train": 0, "training": 0, "val": 1, "valid": 1, "validation": 1, "dev": 1, "test": 2,
}  # fmt: skip


def read_static_values(
    raw_table: RawTable,
    column: str,
    ids: pd.Categorical,
    mark: str,
    learned: Static | None,
    config: DataConfig,
) -> Shaped[np.ndarray, " records"]:
    """Floats for a column of numbers, unless it is declared categorical, and otherwise text."""
    known = (learned and learned.categories) or ()
    if column in map(raw_table.find_column, config.categorical):
        names = read_category_names(raw_table, column, known)
        return _collapse_names(raw_table, column, ids, names, CATEGORY_BLANKS)
    if learned:
        numeric = learned.categories is None
    elif column in raw_table.categorical_columns:
        numeric = False
    else:
        # A few words among many distinct numbers are invalid values, as is a limit such as >89.
        _, distinct = raw_table.factorize_cells(column)
        _, is_word = parse_numbers(distinct, column, mark, limits=True)
        words = distinct.get_text(column)[is_word].nunique()
        numbers, _ = parse_numbers(distinct, column, mark)
        numeric = not words or len(np.unique(numbers)) > 10 + words
    if not numeric:
        names = raw_table.read_categories(column, known)
        return _collapse_names(raw_table, column, ids, names, CATEGORY_BLANKS)
    return _collapse_to_records(
        raw_table, column, ids, parse_values(raw_table, column, mark, config)
    )


def read_groups(raw_table: RawTable, column: str, ids: pd.Categorical) -> list[str]:
    """Returns each record's group. Raises unless it has exactly one."""
    group = _collapse_names(raw_table, column, ids, raw_table.read_categories(column), {""})
    is_ungrouped = chunks.take_rows(pd.isna(group), ids.codes)
    raw_table.reject_cells(column, is_ungrouped, "leaves its id without a group")
    return list(group)


def read_split_starts(
    raw_table: RawTable, column: str, ids: pd.Categorical, time: RowFloats
) -> SplitStarts:
    """An id lies in one split, or passes through them in order."""
    words = raw_table.read_categories(column)
    splits = np.array([SPLIT_WORDS.get(word.lower(), -1) for word in words.categories], np.int8)
    raw_table.reject_cells(
        column, chunks.take_rows(splits < 0, words.codes), "is not train, val or test"
    )
    split = chunks.take_rows(splits, words.codes)
    starts = np.full((len(ids.categories), 2), np.inf)
    for record, row_time, row_split in chunks.iterate_chunks(ids.codes, time, split):
        for later in (1, 2):
            is_later = row_split >= later
            np.minimum.at(starts[:, later - 1], record[is_later], row_time[is_later])
    is_early = chunks.map_chunks(np.not_equal, get_row_splits(starts, ids.codes, time), split)
    problem = "comes no earlier than a later split of its id, which would leak"
    raw_table.reject_cells(column, is_early, problem)
    return starts


def _collapse_names(
    raw_table: RawTable, column: str, ids: pd.Categorical, names: pd.Categorical, blanks: Set[str]
) -> Shaped[np.ndarray, " records"]:
    """None for a record whose names are all in `blanks`."""
    is_blank = names.categories.astype(TEXT).str.lower().isin(blanks)
    codes = chunks.take_rows(np.where(is_blank, np.nan, np.arange(len(is_blank))), names.codes)
    kept = np.nan_to_num(_collapse_to_records(raw_table, column, ids, codes), nan=-1).astype(int)
    return np.append(names.categories.to_numpy(object), np.array([None]))[kept]


def _collapse_to_records(
    raw_table: RawTable, column: str, ids: pd.Categorical, values: RowFloats
) -> Float[np.ndarray, " records"]:
    """Each record's only value; NaN if it has none."""
    is_filled = chunks.map_chunks(np.isfinite, values)
    first = chunks.find_first_rows(ids.codes, len(ids.categories), is_filled)
    kept = np.where(first < len(values), values.take(first, mode="clip"), np.nan)
    if chunks.is_any_row(lambda record, value: abs(value - kept[record]) > 0, ids.codes, values):
        differs = _find_superseded_values(ids, values, is_filled)
        problem = f"is not the only value for id {ids[int(differs.argmax())]!r}, and must be"
        raw_table.raise_cell_error(column, differs, problem)
    return kept


def _find_superseded_values(ids: pd.Categorical, values: RowFloats, is_filled: RowMask) -> RowMask:
    """The values of each record, but for the one that appears last in the column."""
    series = (pd.Series(chunk) for (chunk,) in chunks.iterate_chunks(values))
    codes, _ = chunks.factorize_chunks(series, len(values))
    codes = chunks.map_chunks(lambda code, filled: np.where(filled, code, -1), codes, is_filled)
    last = chunks.reduce_by_code(np.maximum, np.full(len(ids.categories), -1), ids.codes, codes)
    return chunks.map_chunks(
        lambda code, record: (code >= 0) & (code != last[record]), codes, ids.codes
    )
