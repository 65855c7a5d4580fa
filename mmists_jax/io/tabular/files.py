"""Opening a CSV, Parquet or Arrow file, or an in-memory table, as a raw table."""

import contextlib
import csv
import dataclasses
import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol, TypeAlias, TypeGuard, runtime_checkable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.ipc
import pyarrow.parquet
from jaxtyping import Bool

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.batches import (
    BatchStore,
    ColumnReader,
    get_batch_row_count,
    group_into_batches,
    join_frames,
    split_rows,
)
from mmists_jax.io.tabular.compression import (
    DECOMPRESSION_ERRORS,
    SIGNATURE_BYTE_COUNT,
    open_decompressed,
    open_random_access,
)
from mmists_jax.io.tabular.csv_file import read_csv
from mmists_jax.io.tabular.raw_table import RawTable, build_raw_table, is_same_name, normalise_name
from mmists_jax.runtime.paths import COMPRESSION_SUFFIX, StrPath, parse_path

PARQUET = (".parquet", ".parq", ".pq", ".pqt")
ARROW = (".feather", ".arrow", ".arrows", ".ipc")
SPREADSHEETS = (".xls", ".xlsx", ".xlsm", ".xlsb", ".ods")
UNSUPPORTED = (
    *SPREADSHEETS, ".json", ".jsonl", ".ndjson", ".xml", ".orc", ".avro", ".h5", ".hdf5", ".nc",
    ".pkl", ".pickle", ".npy", ".npz", ".mat", ".dta", ".sav", ".sas7bdat", ".rds", ".rdata", ".db",
    ".sqlite", ".duckdb", ".tar", ".tgz", ".7z", ".rar",
)  # fmt: skip
_PARQUET_SIGNATURE = b"PAR1\x15"  # with the first byte of the Thrift header that follows
_ARROW_FILE_SIGNATURE = b"ARROW1\0\0"
_ARROW_STREAM_SIGNATURE = b"\xff\xff\xff\xff"
UNNAMED_LEVEL = "Unnamed: level"  # of a MultiIndex


@runtime_checkable
class ArrowStream(Protocol):
    """A table of any library that exports Arrow, such as polars, pyarrow or DuckDB."""

    def __arrow_c_stream__(self, requested_schema: Any = None) -> Any: ...


RowDicts: TypeAlias = Sequence[Mapping[Any, Any]]
Source: TypeAlias = StrPath | pd.DataFrame | ArrowStream | RowDicts
Sources: TypeAlias = Source | Sequence[Source]  # the observations may be in several parts


def is_path(source: object) -> TypeGuard[StrPath]:
    """Whether `source` is a path, and not a table in memory."""
    return isinstance(source, str | os.PathLike)


def is_on_disk(source: object) -> TypeGuard[StrPath | Sequence[StrPath]]:
    """Whether `source` is a path or a list of paths."""
    return is_path(source) or (isinstance(source, list | tuple) and all(map(is_path, source)))


def is_row_dicts(source: object) -> TypeGuard[RowDicts]:
    """Whether `source` is a list with a dict for each row, and not a list of tables or times."""
    return isinstance(source, list | tuple) and bool(source) and isinstance(source[0], Mapping)


def read_raw_table(source: Source, config: DataConfig, table_name: str = "the table") -> RawTable:
    """Reads a table into one frame, without its blank rows and unnamed columns."""
    batches = [batch for batch, _ in _iterate_data_batches(source, config, table_name)]
    if len(batches) == 1:
        return batches[0]
    frame = pd.concat([batch.frame for batch in batches])
    return dataclasses.replace(batches[0], cells=frame)


def read_batched_table(
    source: Source, config: DataConfig, store: BatchStore, table_name: str = "the table"
) -> RawTable:
    """`read_raw_table`, for a table that may not fit in memory. It keeps the unnamed columns."""
    if isinstance(source, pd.DataFrame) or is_row_dicts(source):
        store = BatchStore(can_spill=False)
    batches = _iterate_data_batches(source, config, table_name)
    first, unnamed = next(batches)
    readers: list[tuple[str, list[ColumnReader]]] = [(name, []) for name, _ in unnamed]

    def iterate_frames() -> Iterator[pd.DataFrame]:
        for batch, columns in itertools.chain([(first, unnamed)], batches):
            for (_, column_readers), (_, cells) in zip(readers, columns, strict=False):
                column_readers.append(store.store_cells(cells))
            yield batch.frame

    cells = join_frames(iterate_frames(), store)
    return build_raw_table(
        first.name,
        cells,
        delimiter=first.delimiter,
        unnamed=tuple(readers),
        categorical_columns=first.categorical_columns,
    )


def _iterate_data_batches(
    source: Source, config: DataConfig, table_name: str
) -> Iterator[tuple[RawTable, list[tuple[str, pd.Series]]]]:
    """Each batch without its blank rows, and the unnamed columns that were taken out of it."""
    time_column = config.get_column("time")
    names = None
    with _report_read_errors(source if is_path(source) else table_name):
        for batch in _read_source(source, time_column, config.encoding, table_name):
            if names is None:
                names, named = _clean_column_names(batch, time_column)
            whole = batch.frame.set_axis(names, axis=1)
            is_categorical = [isinstance(dtype, pd.CategoricalDtype) for dtype in whole.dtypes]
            batch = dataclasses.replace(
                batch,
                cells=whole if named.all() else whole.loc[:, named],
                categorical_columns=batch.categorical_columns.union(names[is_categorical]),
            )
            unnamed = [(names[i], whole.iloc[:, i]) for i in np.flatnonzero(~named)]
            if (time := batch.find_column(time_column)) is not None:
                is_data = ~_find_non_data_rows(batch, time)
                batch = batch.select_rows(is_data)
                unnamed = [(name, cells[is_data]) for name, cells in unnamed]
            yield batch, unnamed


@contextlib.contextmanager
def _report_read_errors(source_name: object) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, csv.Error, *DECOMPRESSION_ERRORS) as error:
        raise InputError(f"{source_name} cannot be read: {error}") from None


def _clean_column_names(
    raw_table: RawTable, time_column: str
) -> tuple[pd.Index, Bool[np.ndarray, " columns"]]:
    """Returns the names, and which of them are not placeholders."""
    names = pd.Index([str(name).strip() for name in raw_table.columns])
    # An unnamed column is a row index that pandas or R wrote, or a trailing delimiter.
    placeholder = rf"|Unnamed: \d+|{UNNAMED_LEVEL}"
    named = np.array([not re.fullmatch(placeholder, name) for name in names], bool)
    if (repeated := names[named].map(normalise_name).duplicated()).any():
        duplicate_names = format_names(names[named][repeated].unique())
        raise InputError(f"{raw_table.name} has more than one column called {duplicate_names}")
    if len(names) > 1 and not any(is_same_name(name, time_column) for name in names):
        # pandas writes an unnamed index of times like this.
        for index in np.flatnonzero(~named):
            if re.match(r"\d{4}-\d\d-\d\d", "".join(map(str, raw_table.frame.iloc[:1, index]))):
                names = names.delete(index).insert(index, time_column)
                named[index] = True
                break
    return names, named


def _find_non_data_rows(raw_table: RawTable, time_column: str) -> Bool[np.ndarray, " rows"]:
    """Blank rows, and headers that repeat in concatenated files."""
    is_non_data = raw_table.find_blank_cells(time_column)
    cells = raw_table.frame[time_column]
    is_text = cells.dtype.kind not in "biufmM"
    is_header = is_text and (cells == time_column).to_numpy(bool, na_value=False)
    is_non_data = is_non_data | is_header
    if is_non_data.any():
        candidates = raw_table.select_rows(is_non_data)
        is_blank_or_name = [
            candidates.get_text(name).isin(["", name])
            if candidates.has_scalar_cells(name)
            else candidates.frame[name].isna()
            for name in raw_table.columns
        ]
        is_non_data[is_non_data.copy()] = np.all(is_blank_or_name, axis=0)
    return is_non_data


def _read_source(
    source: Source, time_column: str, encoding: str | None, name: str
) -> Iterator[RawTable]:
    """There is at least one batch."""
    if is_path(source):
        return _read_file(parse_path(source), time_column, encoding)
    if is_row_dicts(source):
        source = _convert_row_dicts(source, name)
    if isinstance(source, pd.DataFrame):
        frame = _move_index_to_columns(source, time_column)
        return (RawTable(name, part) for part in split_rows(frame, frame.shape[1]))
    if isinstance(source, ArrowStream) and not isinstance(source, pd.Series):
        reader = pa.RecordBatchReader.from_stream(source)
        if reader.schema.pandas_metadata:  # its index can be restored only for all the rows
            return _read_source(_convert_arrow_table(reader.read_all()), time_column, None, name)
        return (RawTable(name, frame) for frame in _convert_arrow_batches(reader, reader.schema))
    if isinstance(source, list | tuple) and not source:
        raise InputError(f"{name} is an empty list")
    raise InputError(
        f"{name} must be a DataFrame or a path, a list of dicts, or a table that exports Arrow, "
        f"not a {type(source).__name__}" + "; call its collect()" * hasattr(source, "collect")
    )


def _convert_row_dicts(rows: RowDicts, name: str) -> pd.DataFrame:
    """A missing key is a blank. Integers with blanks stay integers, as in an Arrow table."""
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            raise InputError(f"{name}, row {index}: {repr(row)[:80]} is not a dict, as row 0 is")
    columns = {}
    for key in dict.fromkeys(itertools.chain.from_iterable(rows)):
        cells = np.fromiter((row.get(key) for row in rows), object, len(rows))
        columns[key] = pd.array(cells)
    return pd.DataFrame(columns)


def _read_file(path: Path, time_column: str, encoding: str | None) -> Iterator[RawTable]:
    if not path.is_file():
        raise InputError(f"{path} {'is not a file' if path.exists() else 'does not exist'}")
    suffix = Path(re.sub(f"(?i){COMPRESSION_SUFFIX}$", "", path.name) or path).suffix.lower()
    if suffix in UNSUPPORTED:
        raise InputError(
            f"{path} is a {suffix} file, which is not CSV, Parquet or Arrow; save its table in "
            "one of those formats"
        )
    with open_decompressed(path) as stream:
        signature = stream.read(SIGNATURE_BYTE_COUNT)
    if suffix in PARQUET or signature.startswith(_PARQUET_SIGNATURE):
        return _read_parquet(path, time_column)
    if signature.startswith(_ARROW_STREAM_SIGNATURE):
        return _read_arrow_stream(path, time_column)
    if suffix in ARROW or signature == _ARROW_FILE_SIGNATURE:
        return _read_arrow_file(path, time_column)
    return read_csv(path, time_column, encoding)


def _read_parquet(path: Path, time_column: str) -> Iterator[RawTable]:
    _register_pandas_types()
    with open_random_access(path) as source:
        # With Arrow's default buffering, memory grows with the size of a row group, or of the file.
        file = pyarrow.parquet.ParquetFile(source, buffer_size=2**16, pre_buffer=False)
        schema = file.schema_arrow
        batches = file.iter_batches(get_batch_row_count(len(schema)))
        yield from _convert_file_batches(path, batches, schema, file.metadata.num_rows, time_column)


def _read_arrow_file(path: Path, time_column: str) -> Iterator[RawTable]:
    _register_pandas_types()
    with open_random_access(path) as source:
        file = pyarrow.ipc.open_file(source)
        indices = range(file.num_record_batches)
        row_count = sum(len(file.get_batch(index)) for index in indices)
        batches = map(file.get_batch, indices)
        yield from _convert_file_batches(path, batches, file.schema, row_count, time_column)


def _read_arrow_stream(path: Path, time_column: str) -> Iterator[RawTable]:
    _register_pandas_types()
    with open_random_access(path) as source:
        row_count = sum(map(len, pyarrow.ipc.open_stream(source)))
        source.seek(0)
        reader = pyarrow.ipc.open_stream(source)
        yield from _convert_file_batches(path, reader, reader.schema, row_count, time_column)


def _register_pandas_types() -> None:
    """Registers pandas' period type with Arrow."""
    pd.io.parquet.get_engine("pyarrow")


def _convert_file_batches(
    path: Path,
    batches: Iterable[pa.RecordBatch],
    schema: pa.Schema,
    row_count: int,
    time_column: str,
) -> Iterator[RawTable]:
    """Restores the stored pandas index as columns, and numbers the rows from 1."""
    index = _find_range_index(schema, row_count)
    # Parquet restores only categories that are text. pandas' metadata names the others.
    categorical_columns = frozenset(
        str(column["name"]).strip()
        for column in (schema.pandas_metadata or {}).get("columns", [])
        if column.get("pandas_type") == "categorical"
    )
    start = 0
    for frame in _convert_arrow_batches(batches, schema):
        stop = start + len(frame)
        if index is not None:
            frame.index = index[start:stop]
        frame = _move_index_to_columns(frame, time_column, is_whole=False)
        frame.index = pd.RangeIndex(start + 1, stop + 1)
        yield RawTable(str(path), frame, categorical_columns=categorical_columns)
        start = stop


def _find_range_index(schema: pa.Schema, row_count: int) -> pd.RangeIndex | None:
    """pandas stores a named range as metadata, which Arrow applies only to a whole table."""
    match (schema.pandas_metadata or {}).get("index_columns"):
        case [{"start": start, "stop": stop, "step": step, "name": str(name)}]:
            index = pd.RangeIndex(start, stop, step, name=name)
            return index if len(index) == row_count else None
    return None


def _convert_arrow_batches(
    batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pd.DataFrame]:
    """Frames of about one batch's length. Unless it is stored, the index counts all the rows."""
    pieces = (part for batch in batches for part in split_rows(batch, len(schema)))
    start = 0
    for group in group_into_batches(pieces, len(schema)):
        frame = _convert_arrow_table(pa.Table.from_batches(group, schema))
        if start and frame.index.name is None and isinstance(frame.index, pd.RangeIndex):
            frame.index = pd.RangeIndex(start, start + len(frame))
        start += len(frame)
        yield frame


def _convert_arrow_table(table: pa.Table) -> pd.DataFrame:
    """Integers with blanks stay integers: as floats, those above 2**53 would merge."""
    nullable = {column.type for column in table.columns if column.null_count}
    types = {kind: pd.ArrowDtype(kind) for kind in nullable if pa.types.is_integer(kind)}
    # pandas has no counterpart of polars' dictionaries of string views.
    for index, field in enumerate(table.schema):
        if pa.types.is_dictionary(field.type) and pa.types.is_string_view(field.type.value_type):
            plain = table.column(index).cast(pa.dictionary(pa.int64(), pa.large_string()))
            table = table.set_column(index, field.name, plain)
    return table.to_pandas(types_mapper=types.get, split_blocks=True)


def _move_index_to_columns(
    frame: pd.DataFrame, time_column: str, is_whole: bool = True
) -> pd.DataFrame:
    """An unnamed level of dates is the time. Other unnamed levels become unnamed columns."""
    has_time = any(is_same_name(str(name), time_column) for name in [*frame, *frame.index.names])
    levels = []
    names = []
    placeholder = UNNAMED_LEVEL if frame.index.nlevels > 1 else ""
    # One batch cannot show that an index is unique.
    is_row_index = isinstance(frame.index, pd.RangeIndex) or (
        is_whole and frame.index.dtype.kind in "iu" and frame.index.is_unique
    )
    for position, name in enumerate(frame.index.names):
        level = frame.index.get_level_values(position)
        if name is None and not has_time and isinstance(level, pd.DatetimeIndex | pd.PeriodIndex):
            name = time_column
            has_time = True
        if (name is not None and name not in frame) or (name is None and not is_row_index):
            levels.append(level.to_series(index=frame.index))
            names.append(placeholder if name is None else name)
    if not levels:
        return frame
    rows = pd.RangeIndex(len(frame))
    parts = [part.set_axis(rows) for part in (*levels, frame)]
    return pd.concat(parts, axis=1).set_axis([*names, *frame.columns], axis=1)
