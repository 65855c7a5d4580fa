"""A table in several parts: a list, a glob or a directory of files, read as if concatenated."""

import collections
import dataclasses
import datetime
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import pandas as pd

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError, format_count, format_names
from mmists_jax.io.tabular.batches import BatchStore, group_into_batches, join_frames
from mmists_jax.io.tabular.files import Source, Sources, is_path, is_row_dicts, read_batched_table
from mmists_jax.io.tabular.numbers import convert_decimals
from mmists_jax.io.tabular.partitions import add_partition_columns, parse_partition_keys
from mmists_jax.io.tabular.raw_table import TEXT, RawTable, build_raw_table, fold_name
from mmists_jax.runtime import chunks
from mmists_jax.runtime.paths import TABLE_SUFFIX, expand_path, list_input_files, parse_path
from mmists_jax.runtime.ragged import RowFloats, RowIndices

log = logging.getLogger("mmists")

# Consecutive exports of one series may share this fraction of a part's period.
MAX_OVERLAP = 0.2


def read_parts(
    sources: Sources, config: DataConfig, auxiliary_sources: list[Source | None], is_training: bool
) -> RawTable:
    """Reads one or several tables as one.

    `auxiliary_sources`, such as the notes, are skipped where they lie among the table's files.
    """
    excluded = list_input_files(*auxiliary_sources, config.notes, config.static_table)
    parts = []
    files: dict[object, Path] = {}
    store = BatchStore()
    is_list_of_tables = isinstance(sources, list | tuple) and not is_row_dicts(sources)
    tables = cast(Sequence[Source], sources if is_list_of_tables else [sources])
    for index, source in enumerate(tables):
        if not is_path(source):
            name = "the table" if source is sources else f"table {index + 1}"
            parts.append(read_batched_table(source, config, store, name))
            continue
        path = parse_path(source)
        for file in _list_table_files(path, excluded):
            keys = parse_partition_keys(file, path, config)
            # A file that several links lead to is read once, unless they give it other keys.
            file_id = _get_file_id(file) if config.id_from_file_name else None
            identity = os.path.realpath(file), file_id, *keys.items()
            if identity not in files:
                files[identity] = file
                part = add_partition_columns(read_batched_table(file, config, store), keys)
                parts.append(_add_file_id(part, file, config, is_training))
    if not parts:
        raise InputError("the list of tables is empty")
    if config.id_from_file_name:
        _check_distinct_names(list(files.values()))
    parts = [part for part in parts if len(part)] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    name = str(sources) if is_path(sources) else f"the table of {format_count(len(parts), 'part')}"
    return _concatenate_parts(parts, name, config)


def check_parts_are_one_series(
    raw_table: RawTable, rows: RowIndices | slice, variable: RowIndices, time: RowFloats
) -> None:
    """Without ids, parts that cover the same period of a variable are different series."""
    part_codes = raw_table.map_batches(lambda batch: batch.frame.index.codes[0])
    columns = chunks.iterate_chunks(time, variable, chunks.take_rows(part_codes, rows))
    spans = pd.concat(pd.Series(t).groupby(keys).agg(["min", "max"]) for t, *keys in columns)
    spans = spans.groupby(level=[0, 1]).agg({"min": "min", "max": "max"}).sort_values("min")
    earlier_end = spans.groupby(level=0)["max"].cummax().groupby(level=0).shift()
    is_overlapping = earlier_end > spans["min"] + MAX_OVERLAP * (spans["max"] - spans["min"])
    if is_overlapping.any():
        part = next(raw_table.iterate_batches()).frame.index.levels[0][is_overlapping.idxmax()[1]]
        remedy = "pass --id-from-file-name, or add an id column"
        if raw_table.partition_columns:
            keys = format_names(sorted(raw_table.partition_columns))
            remedy = f"name one of the partition keys {keys} with --id-column, {remedy}"
        raise InputError(
            f"{raw_table.name} has no column 'id', so it would be read as one series, but {part} "
            f"covers the same period as another part; {remedy}"
        )


def _list_table_files(source: Path, excluded: set[Path]) -> list[Path]:
    """Raises if a file under `source` may hold rows that would be left out."""
    listing = expand_path(source)
    if listing.tables == [source]:
        return listing.tables
    tables, unrecognised, hidden_tables = (
        [file for file in files if Path(os.path.realpath(file)) not in excluded]
        for files in listing
    )
    if unrecognised:
        raise InputError(
            f"{source} holds {format_names(unrecognised, 3)}, whose suffix is not that of a CSV, "
            "Parquet or Arrow file; convert or move such files, or select the tables with a glob "
            "that ends in their suffix, such as '*.csv'"
        )
    if hidden_tables:
        log.warning(f"Skipped {format_names(hidden_tables, 3)}, as the name starts with '_'.")
    if not tables:
        raise InputError(f"{source} matches no CSV, Parquet or Arrow file")
    return tables


def _get_file_id(file: Path) -> str:
    return TABLE_SUFFIX.sub("", file.name) if TABLE_SUFFIX.search(file.name) else file.stem


def _check_distinct_names(files: list[Path]) -> None:
    first_files: dict[str, Path] = {}
    for file in files:
        if (first := first_files.setdefault(_get_file_id(file), file)) != file:
            raise InputError(
                f"{first} and {file} would get the same id from --id-from-file-name; rename one, "
                "or join them"
            )


def _add_file_id(part: RawTable, file: Path, config: DataConfig, is_training: bool) -> RawTable:
    name = config.get_column("id")
    if not config.id_from_file_name:
        return part
    if part.find_column(name) is None:
        return part.add_constant_column(name, _get_file_id(file))
    if is_training:
        raise InputError(f"{file} has its own column {name!r}; leave out --id-from-file-name")
    return part


def _convert_numbers(part: RawTable, config: DataConfig) -> RawTable:
    names = config.get_column("id"), config.get_column("variable"), config.group_column
    kept = {
        part.find_column(name) for name in (*names, *config.ignore, *config.categorical) if name
    }
    if config.categorical:  # a long table's values may be categories
        kept.add(part.find_column(config.get_column("value")))
    kept |= part.categorical_columns
    numbers = {c: convert_decimals(part, c, config) for c in part.columns if c not in kept}
    return part.assign_columns({c: x.__getitem__ for c, x in numbers.items() if x is not None})


def _concatenate_parts(parts: list[RawTable], name: str, config: DataConfig) -> RawTable:
    for role in ("id", "time", "variable", "value"):
        column = config.get_column(role)
        by_presence = {bool(part.find_column(column)): part.name for part in reversed(parts)}
        if len(by_presence) > 1:
            raise InputError(
                f"{by_presence[True]} has a column {column!r}, and {by_presence[False]} has none, "
                "so they are not parts of one table"
            )
    if len({part.delimiter for part in parts}) > 1:  # other programs wrote them
        parts = [_convert_numbers(part, config) for part in parts]
    spellings: dict[str, str] = {}
    dtypes = collections.defaultdict(set)
    renames = []
    for part in parts:
        renames.append({c: spellings.setdefault(fold_name(c), c) for c in part.columns})
        for column, dtype in part.cells.dtypes.items():
            dtypes[renames[-1][str(column)]].add(dtype)
    mixed_dtypes: dict[str, Any] = {
        # Where the parts' types differ, text loses nothing: a float would round a large id.
        column: TEXT
        for column, found in dtypes.items()
        if len(found) > 1
    }
    time_column = spellings.get(fold_name(config.get_column("time")))
    part_zones = {}
    if time_column in mixed_dtypes:
        mixed_dtypes[time_column] = _find_timestamp_dtype(dtypes[time_column]) or TEXT
        part_zones = _find_part_zones(parts, time_column)
    pieces = _iterate_aligned_frames(parts, renames, mixed_dtypes)
    part_names = pd.Index([part.name for part in parts])
    frames = (_join_pieces(group, part_names) for group in group_into_batches(pieces, len(dtypes)))
    delimiter = collections.Counter(part.delimiter for part in parts).most_common(1)[0][0]
    partition_columns = (column for part in parts for column in part.partition_columns)
    categorical_columns = (column for part in parts for column in part.categorical_columns)
    return build_raw_table(
        name,
        join_frames(frames, BatchStore()),
        delimiter=delimiter,
        has_parts=True,
        partition_columns=_select_columns(spellings, partition_columns),
        categorical_columns=_select_columns(spellings, categorical_columns),
        part_zones=part_zones,
    )


def _select_columns(spellings: dict[str, str], names: Iterable[str]) -> frozenset[str]:
    return frozenset(spellings.get(fold_name(name), name) for name in set(names))


def _get_zone(dtype: Any) -> datetime.tzinfo | None:
    return pd.DatetimeIndex(pd.Series(dtype=dtype)).tz if dtype.kind == "M" else None


def _find_timestamp_dtype(dtypes: set[Any]) -> pd.DatetimeTZDtype | None:
    """Returns a dtype for timestamps that share a zone, and differ in their unit or backend."""
    zones = list(map(_get_zone, dtypes))
    if None in zones or len(set(map(str, zones))) > 1:
        return None
    has_nanoseconds = any(pd.Series(dtype=dtype).dt.unit == "ns" for dtype in dtypes)
    return pd.DatetimeTZDtype("ns" if has_nanoseconds else "us", zones[0])


def _find_part_zones(parts: list[RawTable], time_column: str) -> dict[str, datetime.tzinfo]:
    zones = {
        part.name: _get_zone(part.get_dtype(part.require_column(time_column, "--time-column")))
        for part in parts
    }
    return {name: zone for name, zone in zones.items() if zone is not None}


def _convert_cells(batch: RawTable, column: str, dtype: Any) -> pd.Series:
    if dtype == TEXT:
        return batch.get_text(column) if batch.has_scalar_cells(column) else batch.frame[column]
    try:
        return batch.frame[column].astype(dtype)
    except pd.errors.OutOfBoundsDatetime as error:
        raise InputError(f"{batch.name}, column {column!r}: {error}") from None


@dataclasses.dataclass(frozen=True)
class _Piece:
    """Consecutive rows of one part."""

    part_index: int
    rows: np.ndarray  # as errors name them
    frame: pd.DataFrame

    def __len__(self) -> int:
        return len(self.rows)


def _iterate_aligned_frames(
    parts: list[RawTable], renames: list[dict[str, str]], dtypes: dict[str, Any]
) -> Iterator[_Piece]:
    for part_index, (part, rename) in enumerate(zip(parts, renames, strict=True)):
        start = 0
        for batch in part.iterate_batches():
            converted = {
                name: _convert_cells(batch, name, dtypes[joined_name])
                for name, joined_name in rename.items()
                if joined_name in dtypes
            }
            frame = batch.frame
            positions = np.arange(start, start + len(batch))
            start += len(batch)
            rows = frame.index.to_numpy() if frame.index.dtype.kind in "iu" else positions
            yield _Piece(part_index, rows, frame.assign(**converted).rename(columns=rename))


def _join_pieces(pieces: list[_Piece], part_names: pd.Index) -> pd.DataFrame:
    part_index = np.repeat([piece.part_index for piece in pieces], [len(piece) for piece in pieces])
    rows = np.concatenate([piece.rows for piece in pieces])
    index = pd.MultiIndex.from_arrays([pd.Categorical.from_codes(part_index, part_names), rows])
    return pd.concat([piece.frame for piece in pieces], ignore_index=True).set_axis(index)
