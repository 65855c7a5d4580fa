"""The key columns of a row: its id, time and variable."""

import logging
from collections.abc import Sequence

import numpy as np
import pandas as pd
from jaxtyping import Shaped

from mmists_jax.config import DataConfig
from mmists_jax.data.table import Table
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.numbers import detect_decimal_mark
from mmists_jax.io.tabular.raw_table import RawTable
from mmists_jax.io.tabular.time_parser import Times, parse_times
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowIndices, RowMask
from mmists_jax.runtime.spill import allocate_array

log = logging.getLogger("mmists")


def select_query_keys(
    raw_table: RawTable,
    id_column: str | None,
    time_column: str,
    rows: RowIndices,
    config: DataConfig,
) -> pd.DataFrame:
    """Returns the ids and times of `rows` as they were given, under the names in `config`."""
    names = {id_column: config.get_column("id")} if id_column else {}
    names[time_column] = config.get_column("time")
    return raw_table.frame[list(names)].iloc[rows].rename(columns=names).reset_index(drop=True)


def find_key_columns(
    raw_table: RawTable, config: DataConfig, table: Table
) -> tuple[str | None, str]:
    """The id and time columns of notes or queries that go with `table`."""
    time = raw_table.require_column(config.get_column("time"), "--time-column")
    if table.labels is not None:
        return raw_table.require_column(config.get_column("id"), "--id-column"), time
    column = raw_table.find_column(config.get_column("id"))
    if column and len(raw_table.read_categories(column).categories) > 1:
        raise InputError(
            f"{raw_table.name} has several ids, but the table is a single series with no "
            f"{column!r}; keep that series' rows alone, or remove the column if they all are its "
            "own"
        )
    return None, time


def read_times(raw_table: RawTable, column: str, config: DataConfig) -> Times:
    """Parses a time column, with the decimal mark inferred from that column alone."""
    return parse_times(raw_table, column, detect_decimal_mark(raw_table, [column], config), config)


def read_ids(raw_table: RawTable, column: str | None, known: Sequence[str] = ()) -> pd.Categorical:
    """Returns each row's id. If `column` is None, all rows have one blank id."""
    if column is None:
        return pd.Categorical.from_codes(
            allocate_array((len(raw_table),), np.int8), pd.Index([""]), validate=False
        )
    return read_names(raw_table, column, known)


def read_labels(raw_table: RawTable, column: str, rows: RowIndices) -> Shaped[np.ndarray, " rows"]:
    """Each id with its original type: a DataFrame's integers stay integers."""
    taken = raw_table.take_rows(rows, column)
    return np.asarray(taken.frame[column] if taken.delimiter is None else taken.get_text(column))


def read_names(raw_table: RawTable, column: str, known: Sequence[str]) -> pd.Categorical:
    """Returns each row's name, spelled as in `known`. Raises on a blank."""
    names = raw_table.read_categories(column, known)
    if "" in names.categories:
        problem = (
            "is not a valid id or variable name; pass --bad-values drop to leave such rows out"
        )
        is_blank = chunks.take_rows(np.asarray(names.categories == ""), names.codes)
        raw_table.raise_cell_error(column, is_blank, problem)
    return names


def find_empty_rows(raw_table: RawTable, columns: list[str]) -> RowMask:
    """The rows with no value in any of the `columns`."""
    return raw_table.map_batches(
        lambda batch: np.all([batch.find_missing_cells(column) for column in columns], axis=0),
        *columns,
    )


def drop_rows_without_keys(
    raw_table: RawTable, time: str, names: list[str | None], values: list[str], config: DataConfig
) -> RawTable:
    """Drops rows with a blank id, time or variable, if they are empty or `bad_values` is set."""
    blanks = {time: raw_table.find_missing_cells(time)}
    blanks |= {column: raw_table.find_blank_names(column) for column in names if column}
    if not any(is_blank.any() for is_blank in blanks.values()):
        return raw_table
    has_keys = chunks.map_chunks(lambda *masks: ~np.any(masks, axis=0), *blanks.values())
    empty = find_empty_rows(raw_table, values)
    if config.bad_values is None:
        for column, is_blank in blanks.items():
            if (faulty := chunks.map_chunks(lambda a, b: a & ~b, is_blank, empty)).any():
                row = raw_table.take_rows(np.array([faulty.argmax()])).frame.iloc[0]
                cells = format_names(row.dropna(), 6)
                problem = (
                    f"leaves the row {cells} without its {column}; fill it in, or if it is a "
                    "row of totals, units or remarks, delete it or pass --bad-values drop"
                )
                raw_table.raise_cell_error(column, faulty, problem)
    else:
        dropped = chunks.map_chunks(lambda a, b: ~(a | b), has_keys, empty)
        rows = f"{dropped.sum():,} rows of {raw_table.name}"
        log.warning(f"Dropped {rows} with a blank id, time or variable.")
    return raw_table.select_rows(has_keys)
