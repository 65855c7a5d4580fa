"""A user's unparsed table, whose errors name the column and row."""

import dataclasses
import datetime
import decimal
import re
import unicodedata
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import pandas as pd

from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.batches import BatchedFrame, ColumnReader
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowIndices, RowMask

TEXT = pd.StringDtype("pyarrow")
# How R, pandas, spreadsheets and databases write "no value".
BLANKS = ["", "na", "n/a", "#n/a", "nan", "nat", "null", "none", r"\n"]
_ZERO_WIDTH = "\0\u200b\u2060\ufeff"
_PADDING = _ZERO_WIDTH + "".join(filter(str.isspace, map(chr, range(0x3001))))
_INVISIBLE = re.compile(f"[{_ZERO_WIDTH}]|\x1b\\[[0-9;]*m")  # with a terminal's colour codes
# East Asian keyboards type these forms of the ASCII characters.
_FULL_WIDTH = {code + 0xFEE0: code for code in range(0x21, 0x7F)}
# An integer that was written as a float: 7.0 or 7,0, and R's 1e+05. 7.000 may be 7000.
_FLOAT_SPELLING = re.compile(
    r"-?(?:0|[1-9]\d*)[.,](?!000$)0+|-?[1-9](?:\.\d+)?[eE]\+\d\d", re.ASCII
)


@dataclasses.dataclass(frozen=True)
class RawTable:
    """A table in one frame. `BatchedTable` has the same methods for a larger one."""

    name: str
    cells: pd.DataFrame  # its index is the row that an error names
    delimiter: str | None = None
    # Columns and index levels, by placeholder, with a reader for each batch.
    unnamed: tuple[tuple[str, Sequence[ColumnReader]], ...] = ()
    has_parts: bool = False  # it joins several files or frames, and is indexed by part and row
    partition_columns: frozenset[str] = frozenset()  # the keys in directory names, as in year=2024
    # Those with a categorical dtype in the source, which batching or joining parts may replace.
    categorical_columns: frozenset[str] = frozenset()
    # The time column's zone in each part that has one, if the parts' dtypes differ.
    part_zones: Mapping[str, datetime.tzinfo] = dataclasses.field(default_factory=dict)
    _texts: dict[str, pd.Series] = dataclasses.field(default_factory=dict, init=False)
    _factors: dict[str, tuple[np.ndarray, pd.Series]] = dataclasses.field(
        default_factory=dict, init=False
    )

    def __len__(self) -> int:
        return len(self.cells)

    @property
    def frame(self) -> pd.DataFrame:
        """The cells of a table that is not batched."""
        assert isinstance(self.cells, pd.DataFrame)
        return self.cells

    @property
    def columns(self) -> pd.Index:
        """The column names."""
        return self.cells.columns

    def get_dtype(self, column: str) -> Any:
        """Returns the NumPy or pandas dtype of `column`."""
        return self.frame[column].dtype

    def iterate_batches(self, *columns: str) -> Iterator["RawTable"]:
        """Tables that are not batched. They may have only the `columns`, if any are given."""
        yield self

    def map_batches(self, function: Callable[["RawTable"], Any], *columns: str) -> Any:
        """Joins the arrays, or the tuples of arrays, that `function` gives for each batch."""
        return chunks.concatenate_chunks(map(function, self.iterate_batches(*columns)))

    def take_rows(self, rows: np.ndarray, column: str | None = None) -> "RawTable":
        """Those rows, not batched, of `column` or else of all the columns."""
        cells = self.frame if column is None else self.frame[[column]]
        return self._build_batch(cells.take(rows))

    def _build_batch(self, frame: pd.DataFrame) -> "RawTable":
        return RawTable(self.name, frame, self.delimiter, has_parts=self.has_parts)

    def assign_columns(self, builders: Mapping[str, Callable[[slice], Any]]) -> "RawTable":
        """Each builder gives an array of the cells in a range of rows."""
        columns = {name: build(slice(0, len(self))) for name, build in builders.items()}
        return dataclasses.replace(self, cells=self.frame.assign(**columns))

    def add_constant_column(self, name: str, text: str) -> "RawTable":
        """Returns the table with a column that holds `text` in every row."""
        cell = pd.array([text], TEXT)
        return self.assign_columns(
            {name: lambda rows: cell.take(np.zeros(rows.stop - rows.start, int))}
        )

    def has_several_values(self, column: str) -> bool:
        """Whether `column` has two distinct texts. A column of lists or binary data has none."""
        texts: set[str] = set()
        for batch in self.iterate_batches(column):
            if batch.has_scalar_cells(column):
                texts.update(batch.get_text(column).unique()[:2])
            if len(texts) > 1:
                return True
        return False

    def has_scalar_cells(self, column: str) -> bool:
        """Whether no cell is a list, a struct, a map, or bytes that are not UTF-8."""
        batches = self.iterate_batches(column)
        return all(_describe_non_scalar(batch.frame[column]) is None for batch in batches)

    def require_scalar_cells(self, column: str) -> pd.Series:
        """Returns the cells of `column`, which must be scalars. Not for a batched table."""
        cells = self.frame[column]
        if content := _describe_non_scalar(cells):
            raise InputError(
                f"{self.name}, column {column!r} holds {content}, and a cell must be one number, "
                f"time or text; convert the column, or leave it out with --ignore {column!r}"
            )
        return cells

    def find_column(self, name: str) -> str | None:
        """The column of that name, in any letter case."""
        if name in self.columns:
            return name
        return next((column for column in self.columns if is_same_name(column, name)), None)

    def require_column(self, name: str, option: str) -> str:
        """`find_column`, which raises an error that names `option` if there is none."""
        column = self.find_column(name)
        if column is None:
            raise InputError(
                f"{self.name} has no column {name!r} ({option}); "
                f"its columns are {format_names(self.columns)}"
            )
        return column

    def find_missing_cells(self, column: str) -> RowMask:
        """Cells that are blank or in `BLANKS`. Not for ids or variables, which may be named NA."""
        if self.get_dtype(column).kind in "biufmM":
            return self.map_batches(lambda batch: batch.find_blank_cells(column), column)
        return self.match_text(column, lambda text: text.str.lower().isin(BLANKS))

    def match_text(self, column: str, predicate: Callable[[pd.Series], pd.Series]) -> RowMask:
        """Returns the rows whose text satisfies `predicate`."""
        return self.map_batches(
            lambda batch: predicate(batch.get_text(column)).to_numpy(bool), column
        )

    def find_role_column(self, name: str | None, role: str) -> str | None:
        """The column that the user named, or else the one named `role`, if any."""
        if name is None:
            return self.find_column(role)
        return self.require_column(name, f"--{role}-column")

    def get_text(self, column: str) -> pd.Series:
        """A column's cells as trimmed text, blanks being empty. Not for a batched table."""
        if column not in self._texts:
            cells = self.require_scalar_cells(column)
            if cells.dtype.kind == "f":
                cells = cells.convert_dtypes()  # an id of 7.0 is the id 7
            self._texts[column] = cells.astype(TEXT).str.strip(_PADDING).fillna("")
        return self._texts[column]

    def find_blank_cells(self, column: str) -> RowMask:
        """Returns the cells of `column` that are null or empty. Not for a batched table."""
        if self.frame[column].dtype.kind in "biufmM":
            return self.frame[column].isna().to_numpy(bool)
        return (self.get_text(column) == "").to_numpy(bool)

    def read_categories(self, column: str, known: Sequence[str] = ()) -> pd.Categorical:
        """A column of names, with sorted categories, spelled as the `known` ones are.

        Spellings of one name, such as 7 and 7.0, become one category.
        """
        cell_codes, cells = self._factorize_column(column)
        codes, distinct = pd.factorize(cells, sort=True)
        names = distinct.tolist()
        known_names = set(known)
        by_preference = sorted(names, key=_rank_spelling)
        spellings = {get_name_key(name): name for name in [*reversed(by_preference), *known]}
        merged = pd.Categorical(
            [name if name in known_names else spellings[get_name_key(name)] for name in names]
        )
        codes = chunks.take_rows(merged.codes[codes], cell_codes)
        return pd.Categorical.from_codes(codes, merged.categories.astype(object), validate=False)

    def find_blank_names(self, column: str) -> RowMask:
        """`find_blank_cells`, for a column of names."""
        codes, cells = self._factorize_column(column)
        return chunks.take_rows((cells == "").to_numpy(bool), codes)

    def factorize_cells(self, column: str) -> tuple[RowIndices, "RawTable"]:
        """Each cell's index in a table of the column's distinct cells."""
        cells = (batch.require_scalar_cells(column) for batch in self.iterate_batches(column))
        codes, distinct = chunks.factorize_chunks(cells, len(self))
        return codes, RawTable(self.name, distinct.to_frame(column))

    def _factorize_column(self, column: str) -> tuple[RowIndices, pd.Series]:
        """Only the distinct cells become text, as that is slow on a long column."""
        if column not in self._factors:
            codes, distinct = self.factorize_cells(column)
            self._check_exact_integers(column, codes, distinct.frame[column])
            self._factors[column] = codes, distinct.get_text(column)
        return self._factors[column]

    def _check_exact_integers(self, column: str, codes: RowIndices, distinct: pd.Series) -> None:
        if distinct.dtype.kind == "f":
            limit = 2.0 ** (np.finfo(f"f{distinct.dtype.itemsize}").nmant + 1)
            inexact = chunks.take_rows(
                (distinct.abs() >= limit).to_numpy(bool, na_value=False), codes
            )
            problem = "is too large for a float to tell from its neighbours"
            self.reject_cells(column, inexact, f"{problem}; load the column as text or as Int64")

    def reject_cells(self, column: str, faulty: RowMask, problem: str) -> None:
        """Raises if any cell is `faulty`."""
        if faulty.any():
            self.raise_cell_error(column, faulty, problem)

    def raise_cell_error(self, column: str, faulty: RowMask, problem: str) -> NoReturn:
        """Raises an error that shows the first `faulty` cell, and counts the others."""
        self._raise_row_error(column, int(faulty.argmax()), int(np.count_nonzero(faulty)), problem)

    def raise_column_error(self, column: str, problem: str) -> NoReturn:
        """`raise_cell_error`, for a `problem` of every cell."""
        self._raise_row_error(column, 0, len(self), problem)

    def _raise_row_error(self, column: str, row: int, count: int, problem: str) -> NoReturn:
        first = self.take_rows(np.array([row]))
        cell = first.require_scalar_cells(column).iloc[0]
        shown = "a blank" if pd.isna(cell) or not str(cell).strip() else repr(str(cell)[:80])
        others = f" (and {count - 1:,} more)" if count > 1 else ""
        raise InputError(
            f"{self.name}, column {column!r}, row {first.format_row(0)}{others}: {shown} {problem}"
        )

    def format_row(self, position: int) -> str:
        """Returns the row's label for an error message, with its part's name if any."""
        label = self.frame.index[position]
        return f"{label[1]} of {label[0]}" if self.has_parts else str(label)

    def select_rows(self, rows: RowMask) -> "RawTable":
        """Returns the table with only the marked `rows`. Unless all are, it drops `unnamed`."""
        if rows.all():
            return self
        return dataclasses.replace(self, cells=self._select_cells(rows), unnamed=())

    def _select_cells(self, rows: RowMask) -> Any:
        return self.frame[rows]


@dataclasses.dataclass(frozen=True)
class BatchedTable(RawTable):
    """A table that is read a batch at a time. Its methods give arrays that may be file-backed."""

    cells: BatchedFrame

    def get_dtype(self, column: str) -> Any:
        """Returns the dtype that `column` has in every batch."""
        return self.cells.dtypes[column]

    def iterate_batches(self, *columns: str) -> Iterator[RawTable]:
        """Reads each batch, with only the `columns` if any are given."""
        return map(self._build_batch, self.cells.iterate_frames(columns or None))

    def take_rows(self, rows: np.ndarray, column: str | None = None) -> RawTable:
        """Reads only the batches that hold `rows`."""
        return self._build_batch(self.cells.take_rows(rows, None if column is None else [column]))

    def assign_columns(self, builders: Mapping[str, Callable[[slice], Any]]) -> RawTable:
        """The builders run whenever a batch is read."""
        return dataclasses.replace(self, cells=self.cells.assign_columns(builders))

    def _select_cells(self, rows: RowMask) -> Any:
        return self.cells.select_rows(rows)


def build_raw_table(name: str, cells: pd.DataFrame | BatchedFrame, **fields: Any) -> RawTable:
    """Returns the type of table that holds `cells`."""
    table_type = BatchedTable if isinstance(cells, BatchedFrame) else RawTable
    return table_type(name, cells, **fields)


def _describe_non_scalar(cells: pd.Series) -> str | None:
    """Describes the first cell that has no text form, if there is one."""
    if cells.dtype.kind not in "OSV" or isinstance(cells.dtype, pd.StringDtype):
        return None
    is_categorical = isinstance(cells.dtype, pd.CategoricalDtype)
    objects = (cells.cat.categories if is_categorical else cells).astype(object)
    if pd.api.types.infer_dtype(objects) not in ("mixed", "mixed-integer", "bytes"):
        return None
    for cell in objects:
        if pd.api.types.is_list_like(cell):
            return f"lists, structs or maps, such as {str(cell)[:40]!r}"
        if isinstance(cell, bytes) and cell.decode(errors="ignore").encode() != cell:
            return f"binary data, such as {cell[:16]!r}"
    return None


def is_float_spelling(cell: object) -> bool:
    """Whether `cell` is text such as 7.0, which is the same name as 7."""
    return isinstance(cell, str) and bool(_FLOAT_SPELLING.fullmatch(cell))


def _rank_spelling(name: str) -> tuple[bool, bool]:
    """Of the spellings of one name, the lowest rank is kept."""
    return bool(_INVISIBLE.search(name)), is_float_spelling(name)


def get_name_key(name: str) -> str:
    """Returns the text that all spellings of `name` share. 007 and 1e3 are not 7 and 1000."""
    name = normalise_name(name)
    if not is_float_spelling(name):
        return name
    number = decimal.Decimal(name.replace(",", "."))
    return str(int(number)) if number == int(number) else name


def is_same_name(cell: str, name: str) -> bool:
    """Whether the names are equal but for letter case, spacing and Unicode form."""
    return fold_name(cell) == fold_name(name)


def fold_name(name: str) -> str:
    """Returns the normalised name in one letter case."""
    return normalise_name(name).casefold()


def normalise_name(name: str) -> str:
    """Names that look the same may differ in their spaces, or in their Unicode form."""
    if not (name.isascii() and name.isprintable()):
        name = unicodedata.normalize("NFC", _INVISIBLE.sub("", name)).translate(_FULL_WIDTH)
    return " ".join(name.split())


def narrow_full_width(text: pd.Series) -> pd.Series:
    """Replaces full-width characters with their ASCII forms."""
    has_full_width = text.str.contains("[\uff01-\uff5e]").any()
    return text.str.translate(_FULL_WIDTH) if has_full_width else text
