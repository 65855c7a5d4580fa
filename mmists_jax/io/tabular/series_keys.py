"""Columns that describe a whole series, and must not be read as its variables."""

import re

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.files import UNNAMED_LEVEL
from mmists_jax.io.tabular.raw_table import RawTable, is_same_name
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, find_run_starts

_ID_NAME = (
    r"[a-z](Id|ID)$|(?i:[_ .-]id$|^id[_ .-]"
    r"|^(mrn|sku|uid|patient|subject|participant|stay|station|device|sensor|store|shop|customer)$"
    r"|^(patient|subject|stay|encounter|record|case|station|site|store|device|meter|serial)"
    r"[_ .-]?(id|no|nr|num|number|code|key)$)"
)
_CALENDAR_NAME = r"(?i)minute|hour|day|dow|week|month|quarter|season|year"
MIN_UNIQUE_COUNT = 100_000  # so many distinct values in a row are a row index
# How the rows of a longer column interleave is judged by about this many of its earliest ones.
MAX_INTERLEAVED_ROW_COUNT = 4_000_000


def check_wide_column(
    raw_table: RawTable,
    column: str,
    record: RowIndices | None,
    time: RowFloats,
    filled: Int[np.ndarray, " cells"],
    value: Float[np.ndarray, " cells"],
    config: DataConfig,
) -> None:
    """`filled` are the rows that have a value. `record` is None without an id column."""
    declared_variables = config.list_declared_variables()
    if not len(value) or any(is_same_name(column, name) for name in declared_variables):
        return
    if record is None and _is_series_key(column, chunks.take_rows(time, filled), value):
        raise InputError(
            f"{raw_table.name} has no column 'id', so it would be read as one series, but "
            f"{column!r} seems to tell several apart; name it with --id-column, leave it out with "
            f"--ignore {column!r}, or keep it with --as-variable {column!r}"
        )
    if record is not None and _is_constant_per_record(record, filled, value):
        raise InputError(
            f"{raw_table.name}, column {column!r} is constant within each id, so it may be an "
            f"outcome that leaks the future; pass --ignore {column!r}, or --static {column!r} if "
            "it is known from the start, or --id-column if it names the series, or else "
            f"--as-variable {column!r}"
        )


def is_id_name(column: str) -> bool:
    """Whether `column` is named as ids usually are, such as `stay_id` or `sensor`."""
    return bool(re.search(_ID_NAME, column))


def check_unnamed_columns(
    raw_table: RawTable, time_column: str, variable_column: str | None
) -> None:
    """For a table with no id column, whose ids may be in an unnamed column or index level."""
    for name, readers in raw_table.unnamed:
        # A row index, or the blanks after a trailing delimiter, show in the first batch.
        if _has_blanks(cells := readers[0]()) or (
            len(cells) > MIN_UNIQUE_COUNT and cells.is_unique
        ):
            continue
        cells = pd.concat([read() for read in readers])
        if _has_blanks(cells) or not 1 < cells.nunique() < len(cells):
            continue
        # A level that duplicates the time or the variable does not identify a series.
        codes, distinct = pd.factorize(cells)
        columns = filter(None, (time_column, variable_column))
        if any(_is_same_partition(codes, raw_table.factorize_cells(c)[0]) for c in columns):
            continue
        # Row indices repeat in concatenated tables, but few times each, and not consecutively.
        is_row_number = (
            pd.to_numeric(pd.Series(distinct), errors="coerce").notna().all()
            and len(distinct) ** 2 > len(cells)
            and 2 * len(find_run_starts(codes)) >= len(cells)
        )
        if name == UNNAMED_LEVEL or not is_row_number:
            raise InputError(
                f"{raw_table.name} has no column 'id', and an unnamed index level or column seems "
                f"to tell its series apart, with values such as {str(cells.iloc[0])!r}; name that "
                "level 'id', as with DataFrame.rename_axis, or drop it"
            )


def _has_blanks(cells: pd.Series) -> bool:
    return bool(cells.isna().any() or (cells == "").any())


def _is_same_partition(codes: RowIndices, other_codes: RowIndices) -> bool:
    """Both are numbered in order of first appearance."""
    return not chunks.is_any_row(np.not_equal, codes, other_codes)


def _is_constant_per_record(
    record: RowIndices, filled: Int[np.ndarray, " cells"], value: Float[np.ndarray, " cells"]
) -> bool:
    """A value that most records have only once, such as a single dose, does not count."""
    record_value = np.zeros(int(record.max()) + 1)
    cell_record = chunks.take_rows(record, filled)
    for records, values in chunks.iterate_chunks(cell_record, value):
        record_value[records] = values
    if chunks.is_any_row(
        lambda records, values: values != record_value[records], cell_record, value
    ):
        return False
    row_counts, counts = (
        chunks.count_codes(codes, len(record_value)) for codes in (record, cell_record)
    )
    # A single distinct value leaks only as a flag: on all rows of some records, and none of others.
    is_flag = not counts.all() and (counts == row_counts)[counts > 0].all()
    return bool(np.mean(counts[counts > 0] > 1) >= 0.5 and (is_flag or np.ptp(value) > 0))


def _is_series_key(column: str, time: RowFloats, value: RowFloats) -> bool:
    """Integers named like an id, or whose rows interleave in time as separate series do."""
    if np.ptp(value) == 0 or chunks.is_any_row(lambda values: values % 1, value):
        return False
    if is_id_name(column):
        return True
    if len(time) > MAX_INTERLEAVED_ROW_COUNT:
        end = np.quantile(time[:: len(time) // 10_000 + 1], MAX_INTERLEAVED_ROW_COUNT / len(time))
        is_early = chunks.map_chunks(lambda times: times <= end, time)
        time, value = (chunks.take_rows(column, is_early) for column in (time, value))
    order = np.argsort(time, kind="stable")
    distinct_count = len(pd.unique(value))
    if re.search(_CALENDAR_NAME, column) or len(find_run_starts(value[order])) < 3 * distinct_count:
        return False
    if len(find_run_starts(value)) == distinct_count:  # each value's rows lie together in the file
        return True
    # Each value keeps a steady sampling interval, while the merged table does not.
    times = pd.Series(time[order])
    grouped, merged = (
        1 - np.isclose(gaps, gaps.median()).mean()
        for gaps in (times.groupby(value[order]).diff().dropna(), times.diff().dropna())
    )
    return bool(grouped < 0.1 and merged > 2 * grouped + 0.005)
