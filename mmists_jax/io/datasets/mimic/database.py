"""MIMIC-III's tables, read a chunk at a time."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

TABLES = (
    "ADMISSIONS", "PATIENTS", "D_ITEMS", "D_LABITEMS", "INPUTEVENTS_MV", "LABEVENTS",
    "OUTPUTEVENTS", "PRESCRIPTIONS",
)  # fmt: skip
CHUNK_ROW_COUNT = 500_000
_DATES = {"admittime", "dischtime", "dob", "starttime", "endtime", "charttime", "startdate"}
_NUMBERS = {"subject_id", "hadm_id", "itemid", "has_chartevents_data", "amount", "rate", "valuenum"}


def get_table_name(file: Path) -> str | None:
    """Returns the upper-case table name of a `.csv` or `.csv.gz` file, and otherwise None."""
    name, _, kind = file.name.upper().partition(".")
    return name if kind in ("CSV", "CSV.GZ") else None


class Database:
    """The CSV files of the database, by table name."""

    def __init__(self, files: list[Path]) -> None:
        self._files = {get_table_name(file): file for file in files}

    def read_table(self, table: str, columns: list[str]) -> pd.DataFrame:
        """Reads the `columns` of a table that fits in memory."""
        return pd.concat(self.iterate_chunks(table, columns))

    def iterate_chunks(
        self, table: str, columns: list[str], admissions: pd.Series | None = None
    ) -> Iterator[pd.DataFrame]:
        """Lower-case columns, with dates as seconds and text trimmed."""
        file = self._files[table]
        header_names = {name.lower(): name for name in pd.read_csv(file, nrows=0).columns}
        if missing := [name.upper() for name in columns if name not in header_names]:
            raise ValueError(f"{file.name} has no column {', '.join(missing)}")
        types = {header_names[name]: np.float64 if name in _NUMBERS else object for name in columns}
        with pd.read_csv(
            file, usecols=list(types), dtype=types, chunksize=CHUNK_ROW_COUNT
        ) as chunks:
            for chunk in chunks:
                rows = chunk.rename(columns=str.lower)
                if admissions is not None:
                    rows = rows[rows["hadm_id"].isin(admissions)]
                converted = {name: _convert_column(file, name, rows[name]) for name in columns}
                yield pd.DataFrame(converted)


def _convert_column(file: Path, name: str, cells: pd.Series) -> pd.Series:
    if name in _NUMBERS:
        return cells
    if name not in _DATES:
        return cells.str.strip()
    dates = pd.to_datetime(cells, format="ISO8601", errors="coerce")
    if (dates.isna() & cells.notna()).any():
        raise ValueError(f"{file.name} has a {name.upper()} that is not like 2150-01-31 23:59:00")
    # In seconds, because 300 years in nanoseconds would overflow int64.
    seconds = (dates.to_numpy("datetime64[s]") - np.datetime64(0, "s")) / np.timedelta64(1, "s")
    return pd.Series(seconds, cells.index)
