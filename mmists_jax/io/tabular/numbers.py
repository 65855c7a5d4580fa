"""Columns of numbers, with either decimal mark."""

import collections
import contextlib
import logging
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute

from mmists_jax.config import DataConfig
from mmists_jax.errors import format_count
from mmists_jax.io.tabular.raw_table import BLANKS, RawTable, narrow_full_width
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowMask

log = logging.getLogger("mmists")

# Well within the range of float32, which the model computes in.
MAX_MAGNITUDE = 1e30
# A mark in no more of a column's cells than this may be a typing error.
_MAX_STRAY_FRACTION = 0.1
_MAX_STRAY_COUNT = 2
_BOOLEANS = {"true": "1", "false": "0"}
_LIMIT = "^(?:[<>]=?|≤|≥) *"
_ACCOUNTING = r"\([\d.,' ]+\)|[\d.,' ]+-"

_GROUPING = {".": "[, ']", ",": "[. ']"}  # the thousands separators of each decimal mark


def _build_number_pattern(mark: str) -> str:
    integer_part = rf"(?:\d+|[1-9]\d{{0,2}}(?:{_GROUPING[mark]}\d{{3}})+)"
    return rf"[+-]?(?:{integer_part}(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?"


def _match_marks(batch: RawTable, column: str) -> dict[str, RowMask]:
    text = _normalise_number_text(batch.get_text(column)).str.replace(_LIMIT, "", regex=True)
    point, comma = (text.str.fullmatch(_build_number_pattern(m)).to_numpy(bool) for m in ".,")
    point_count, comma_count = (
        np.asarray(pyarrow.compute.count_substring(pa.array(text), mark)) for mark in ".,"
    )
    return {
        "needs point": point & ~comma,
        "needs comma": comma & ~point,
        "has two marks": (point != comma) & (point_count + comma_count > 1),
        # Numbers by either mark, by the marks that they hold.
        ".": point & comma & (point_count > 0),
        ",": point & comma & (comma_count > 0),
        ".,": point & comma & (point_count + comma_count > 0),
        "is filled": ~batch.find_missing_cells(column),
    }


def _count_marks(raw_table: RawTable, column: str) -> collections.Counter[str]:
    counts = collections.Counter[str]()
    for batch in raw_table.iterate_batches(column):
        counts.update({kind: int(mask.sum()) for kind, mask in _match_marks(batch, column).items()})
    return counts


def _reject_ambiguous_marks(raw_table: RawTable, column: str, marks: str) -> NoReturn:
    is_ambiguous = raw_table.map_batches(lambda batch: _match_marks(batch, column)[marks], column)
    problem = "could hold a decimal or a thousands mark"
    remedy = "correct it, or pass --decimal . or --decimal ,"
    raw_table.raise_cell_error(column, is_ambiguous, f"{problem}; {remedy}")


def _contains_pattern(raw_table: RawTable, column: str, pattern: str) -> bool:
    batches = raw_table.iterate_batches(column)
    return any(batch.get_text(column).str.contains(pattern).any() for batch in batches)


def detect_decimal_mark(raw_table: RawTable, columns: list[str], config: DataConfig) -> str:
    """`config.decimal`, or else the decimal mark inferred jointly from `columns`."""
    if config.decimal is not None:
        return config.decimal
    text_columns = [column for column in columns if raw_table.get_dtype(column).kind == "O"]
    marks = "[.,]" if raw_table.delimiter == ";" else ","
    if not any(_contains_pattern(raw_table, column, marks) for column in text_columns):
        return "."
    votes = 0
    is_consistent = False
    column_counts = []
    for column in dict.fromkeys(text_columns):
        counts = _count_marks(raw_table, column)
        votes += counts["needs point"] - counts["needs comma"]
        unambiguous_count = counts["needs point"] + counts["needs comma"]
        max_stray_count = max(_MAX_STRAY_COUNT, _MAX_STRAY_FRACTION * counts["is filled"])
        is_consistent |= unambiguous_count > max_stray_count
        column_counts.append((column, counts, unambiguous_count, max_stray_count))
    ambiguous_marks = ".," if not votes else "," if votes > 0 else "."
    is_conventional = votes and is_consistent and raw_table.delimiter == ("," if votes > 0 else ";")
    for column, counts, unambiguous_count, max_stray_count in column_counts:
        if not counts[ambiguous_marks] or counts["has two marks"]:
            continue
        # A few cells may be typing errors, and another column's marks need not be this one's.
        has_evidence = max_stray_count < counts[ambiguous_marks] <= unambiguous_count
        if not (has_evidence if unambiguous_count else is_conventional):
            _reject_ambiguous_marks(raw_table, column, ambiguous_marks)
    return "," if votes < 0 else "."


def parse_numbers(
    raw_table: RawTable, column: str, mark: str, limits: bool = False
) -> tuple[RowFloats, RowMask]:
    """The numbers, NaN for blank and bad cells, and which are bad. `limits` reads <0.1 as 0.1."""

    def parse_batch(batch: RawTable) -> tuple[np.ndarray, np.ndarray]:
        if batch.get_dtype(column).kind in "biuf":
            values = batch.frame[column].to_numpy(np.float64, na_value=np.nan)
        else:
            text = batch.get_text(column)
            text = text.str.replace(_LIMIT, "", regex=True) if limits else text
            values = _parse_number_text(text, mark)
        bad = (values > MAX_MAGNITUDE) | (values < -MAX_MAGNITUDE)
        return np.where(bad, np.nan, values) if bad.any() else values, bad

    return raw_table.map_batches(parse_batch, column)


def parse_values(raw_table: RawTable, column: str, mark: str, config: DataConfig) -> RowFloats:
    """Observed values. A cell that is not a finite number raises, unless `bad_values` is set."""
    values, bad = parse_numbers(raw_table, column, mark)
    if not bad.any():
        return values
    if config.bad_values is None:
        # Dropping these would drop every negative value.
        accounting = raw_table.match_text(column, lambda text: text.str.fullmatch(_ACCOUNTING))
        problem = "may be a negative number, as accounts write one; give it a leading minus"
        raw_table.reject_cells(column, accounting, problem)
        problem = f"is not a number within ±{MAX_MAGNITUDE:g}"
        remedy = "pass --bad-values drop to leave such values out"
        alternative = "or --bad-values limit to also read <0.1 as 0.1"
        raw_table.raise_cell_error(column, bad, f"{problem}; {remedy}, {alternative}")
    dropped = bad
    suffix = ""
    if config.bad_values == "limit":
        values, dropped = parse_numbers(raw_table, column, mark, limits=True)
        limited = chunks.map_chunks(lambda bad, dropped: bad & ~dropped, bad, dropped)
        suffix = f", and took the limit of {limited.sum():,}"
    dropped_cells = format_count(dropped.sum(), "cell")
    log.warning(f"Column {column!r}: dropped {dropped_cells} with no number{suffix}.")
    return values


def _parse_number_text(text: pd.Series, mark: str) -> RowFloats:
    """Infinite where a cell is not a number."""
    if mark == ".":
        with contextlib.suppress(pa.ArrowInvalid):
            return _cast_to_float(text.mask(text == ""))
    codes, distinct = pd.factorize(text)
    cells = _normalise_number_text(pd.Series(distinct)).str.lower().replace(_BOOLEANS)
    plain = cells.str.replace(_GROUPING[mark], "", regex=True).str.replace(",", ".")
    is_number = cells.str.fullmatch(_build_number_pattern(mark))
    return _cast_to_float(plain.where(is_number, "inf").mask(cells.isin(BLANKS)))[codes]


def _cast_to_float(text: pd.Series) -> RowFloats:
    return np.asarray(pa.array(text).cast(pa.float64()).to_numpy(zero_copy_only=False))


def _normalise_number_text(text: pd.Series) -> pd.Series:
    text = text.str.replace("[\u00a0\u202f\u2009\u2019]", " ", regex=True)
    return narrow_full_width(text).str.replace("\u2212", "-")


def convert_decimals(raw_table: RawTable, column: str, config: DataConfig) -> RowFloats | None:
    """Parses a column of decimals by its own file's mark, before it joins another file's.

    Returns None for any other column.
    """
    is_text = raw_table.get_dtype(column).kind == "O" and raw_table.has_scalar_cells(column)
    if not (is_text and _contains_pattern(raw_table, column, "[.,]")):
        return None
    mark = detect_decimal_mark(raw_table, [column], config)
    if parse_numbers(raw_table, column, mark, limits=True)[1].mean() > 0.5:  # it holds words
        return None
    return parse_values(raw_table, column, mark, config)
