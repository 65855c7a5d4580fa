"""A table in several parts: a list, a glob or a directory of files, read as if concatenated."""

import collections
import dataclasses
import urllib.parse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from mmists_jax.config import DataConfig
from mmists_jax.data import chunks
from mmists_jax.data.ragged import RowFloats, RowIndices
from mmists_jax.errors import InputError, format_count
from mmists_jax.paths import TABLE_SUFFIX, expand_path, list_input_files, parse_path
from mmists_jax.tabular.batches import BatchStore, group_into_batches, join_frames
from mmists_jax.tabular.files import Source, Sources, is_path, read_batched_table
from mmists_jax.tabular.numbers import convert_decimals
from mmists_jax.tabular.raw_table import TEXT, RawTable, fold_name

# Consecutive exports of one series may share this fraction of a part's period.
MAX_OVERLAP = 0.2


def read_parts(
    sources: Sources, config: DataConfig, companions: list[Source | None], is_training: bool
) -> RawTable:
    """`companions`, such as the notes, are skipped where they lie among the table's files."""
    excluded, parts = list_input_files(*companions, config.notes, config.static_table), []
    files, store = dict[Path, None](), BatchStore()
    for index, source in enumerate(sources if isinstance(sources, list | tuple) else [sources]):
        if not is_path(source):
            name = "the table" if source is sources else f"table {index + 1}"
            parts.append(read_batched_table(source, config, store, name))
            continue
        found = expand_path(source)
        is_expanded = found != [parse_path(source)]
        found = [file for file in found if not (is_expanded and file.resolve() in excluded)]
        if not found:
            raise InputError(f"{source} names no CSV or Parquet file")
        for file in (file for file in found if file not in files):
            files[file] = None
            part = read_batched_table(file, config, store)
            part = _add_partition_columns(part, file, parse_path(source)) if is_expanded else part
            parts.append(_add_file_id(part, file, config, is_training))
    if not parts:
        raise InputError("the list of tables is empty")
    if config.id_from_file_name:
        _check_distinct_names(list(files))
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
    if (
        is_overlapping := earlier_end > spans["min"] + MAX_OVERLAP * (spans["max"] - spans["min"])
    ).any():
        part = next(raw_table.iterate_batches()).frame.index.levels[0][is_overlapping.idxmax()[1]]
        raise InputError(
            f"{raw_table.name} has no column 'id', so it would be read as one series, but {part} "
            "covers the same period as another part; pass --id-from-file-name, or add an id column"
        )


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
    if config.id_from_file_name and is_training and part.find_column(name):
        raise InputError(f"{file} has its own column {name!r}; leave out --id-from-file-name")
    return _add_constant(part, name, _get_file_id(file)) if config.id_from_file_name else part


def _add_partition_columns(part: RawTable, file: Path, source: Path) -> RawTable:
    """A partitioned data set keeps some columns in the names of its directories, as in id=7."""
    for directory in file.parents:
        name, separator, value = directory.name.partition("=")
        if separator and not source.is_relative_to(directory):
            text = "" if value == "__HIVE_DEFAULT_PARTITION__" else urllib.parse.unquote(value)
            part = _add_constant(part, name, text)
    return part


def _add_constant(part: RawTable, name: str, text: str) -> RawTable:
    if part.find_column(name):
        return part
    cell = pd.array([text], TEXT)
    return part.assign_columns(
        {name: lambda rows: cell.take(np.zeros(rows.stop - rows.start, int))}
    )


def _convert_numbers(part: RawTable, config: DataConfig) -> RawTable:
    names = config.get_column("id"), config.get_column("variable"), config.group_column
    kept = {part.find_column(name) for name in (*names, *config.ignore) if name}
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
    dtypes, renames = collections.defaultdict(set), []
    for part in parts:
        renames.append({c: spellings.setdefault(fold_name(c), c) for c in part.columns})
        for column, dtype in part.cells.dtypes.items():
            dtypes[renames[-1][str(column)]].add(dtype)
    # Where the parts' types differ, text loses nothing: a float would round a large id.
    mixed = {column for column, found in dtypes.items() if len(found) > 1}
    pieces = _iterate_aligned_frames(parts, renames, mixed)
    part_names = pd.Index([part.name for part in parts])
    frames = (_join_pieces(group, part_names) for group in group_into_batches(pieces, len(dtypes)))
    delimiter = collections.Counter(part.delimiter for part in parts).most_common(1)[0][0]
    return RawTable(name, join_frames(frames, BatchStore()), delimiter, has_parts=True)


@dataclasses.dataclass(frozen=True)
class _Piece:
    """Consecutive rows of one part."""

    part_index: int
    rows: np.ndarray  # as errors name them
    frame: pd.DataFrame

    def __len__(self) -> int:
        return len(self.rows)


def _iterate_aligned_frames(
    parts: list[RawTable], renames: list[dict[str, str]], text_columns: set[str]
) -> Iterator[_Piece]:
    for part_index, (part, rename) in enumerate(zip(parts, renames, strict=True)):
        start = 0
        for batch in part.iterate_batches():
            texts = {name: batch.get_text(name) for name in rename if rename[name] in text_columns}
            frame, positions = batch.frame, np.arange(start, start := start + len(batch))
            rows = frame.index.to_numpy() if frame.index.dtype.kind in "iu" else positions
            yield _Piece(part_index, rows, frame.assign(**texts).rename(columns=rename))


def _join_pieces(pieces: list[_Piece], part_names: pd.Index) -> pd.DataFrame:
    part_index = np.repeat([piece.part_index for piece in pieces], [len(piece) for piece in pieces])
    rows = np.concatenate([piece.rows for piece in pieces])
    index = pd.MultiIndex.from_arrays([pd.Categorical.from_codes(part_index, part_names), rows])
    return pd.concat([piece.frame for piece in pieces], ignore_index=True).set_axis(index)
