"""Writing a table as CSV or Parquet."""

import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from mmists_jax.errors import InputError, format_count
from mmists_jax.io.tabular.files import ARROW, PARQUET, SPREADSHEETS
from mmists_jax.runtime.filesystem import write_atomically

log = logging.getLogger("mmists")

# Matches cells that a spreadsheet would evaluate. A signed number, such as the id -5, is harmless.
_FORMULA = r"^(?=[=@\t\r+-])(?![+-]\d*[.,]?\d+(?:[eE][+-]?\d+)?\Z)"


def write_table(table: pd.DataFrame, path: Path, row_name: str = "forecast") -> None:
    """Writes a result atomically, as Parquet or CSV according to the suffix of `path`."""
    write_chunks(iter([table]), path)
    log.info(f"Wrote {format_count(len(table), row_name)} to {path}.")


def check_output_type(path: Path) -> None:
    """Raises if the suffix of `path` is that of a format that cannot be written."""
    if path.suffix.lower() in (*SPREADSHEETS, *ARROW, ".zip"):
        raise InputError(f"{path} must be a .csv or .parquet file")


def write_chunks(chunks: Iterator[pd.DataFrame], path: Path) -> None:
    """One table from its consecutive parts, of which there is at least one."""
    check_output_type(path)
    write_file = _write_parquet if path.suffix.lower() in PARQUET else _write_csv
    with write_atomically(path) as scratch:
        write_file(chunks, scratch)


def _write_parquet(chunks: Iterator[pd.DataFrame], path: Path) -> None:
    parts = (pa.Table.from_pandas(chunk, preserve_index=False) for chunk in chunks)
    first = next(parts)
    with pyarrow.parquet.ParquetWriter(path, first.schema) as writer:
        for part in itertools.chain([first], parts):
            writer.write_table(part)


def _write_csv(chunks: Iterator[pd.DataFrame], path: Path) -> None:
    for index, chunk in enumerate(chunks):
        escaped = chunk.apply(
            lambda column: column if column.dtype.kind != "O" else _escape_formulas(column)
        )
        header = list(_escape_formulas(chunk.columns.to_series()))
        escaped.to_csv(path, mode="a", index=False, header=False if index else header)


def _escape_formulas(cells: pd.Series) -> pd.Series:
    codes, distinct = pd.factorize(cells.astype(str), use_na_sentinel=False)
    safe = pd.Series(distinct, dtype=object).str.replace(_FORMULA, "'", regex=True)
    return pd.Series(safe.to_numpy()[codes], cells.index).where(cells.notna())
