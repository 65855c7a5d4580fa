"""A CSV file as a raw table of text."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from mmists_jax.errors import InputError
from mmists_jax.io.tabular.batches import group_into_batches, split_rows
from mmists_jax.io.tabular.encoding import iterate_utf8_blocks
from mmists_jax.io.tabular.raw_table import TEXT, RawTable, fold_name
from mmists_jax.runtime.spill import ArrayBuilder

DELIMITERS = ",;\t|"
TITLE_LINES = 100
SNIFFED_LINE_COUNT = 20
SNIFFED_LINE_LENGTH = 5000  # so that no sampled cell exceeds the `csv` module's field size limit


def read_csv(path: Path, time_column: str, encoding: str | None) -> Iterator[RawTable]:
    """The file's rows, in at least one batch."""
    blocks = iterate_utf8_blocks(path, encoding)
    content = ArrayBuilder()
    first_block = next(blocks)
    title_lines, start, delimiter, header = _find_header(first_block, time_column)
    if not header:
        raise InputError(f"{path} is empty")
    for block in itertools.chain([first_block], blocks):
        content.append(np.frombuffer(block, np.uint8))
    # Arrow lets an unclosed quote run to the end of the file. This blank sentinel row detects that.
    ending = "" if block.endswith((b"\n", b"\r")) else "\n"
    content.append(np.frombuffer(f"{ending}{delimiter * (len(header) - 1)}\n".encode(), np.uint8))

    rows = pa.py_buffer(content.build_array()[start:])
    names = list(map(str, range(len(header))))
    batches = _parse_rows(rows, delimiter, names, path, title_lines + 1)
    frames = (_convert_batches(group, header) for group in group_into_batches(batches, len(header)))
    frame = next(frames)
    row = title_lines + 2
    for following in frames:
        yield RawTable(str(path), frame.set_axis(pd.RangeIndex(row, row + len(frame))), delimiter)
        row += len(frame)
        frame = following
    frame.index = pd.RangeIndex(row, row + len(frame))
    if frame.empty or any(frame.iloc[-1]):
        raise InputError(f"{path}, row {frame.index.stop - 1}: a quote opens and never closes")
    yield RawTable(str(path), frame.iloc[:-1], delimiter)


def _convert_batches(batches: list[pa.RecordBatch], header: list[str]) -> pd.DataFrame:
    if not batches:
        return pd.DataFrame()
    frame = pa.Table.from_batches(batches).to_pandas(types_mapper=lambda _: TEXT)
    frame.columns = header
    return frame


def _parse_rows(
    content: pa.Buffer, delimiter: str, columns: list[str], path: Path, header_line: int
) -> Iterator[pa.RecordBatch]:
    invalid_rows: list[pyarrow.csv.InvalidRow] = []

    def handle_invalid_row(row: pyarrow.csv.InvalidRow) -> str:
        if not row.text.strip(delimiter + " \t`"):  # also the end of a Markdown code block
            return "skip"
        invalid_rows.append(row)
        return "error"

    try:
        reader = pyarrow.csv.open_csv(
            content,
            pyarrow.csv.ReadOptions(
                column_names=columns, skip_rows_after_names=1, use_threads=False, block_size=2**24
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=handle_invalid_row,
            ),
            # Every column is text, which preserves ids such as 007 and NA.
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(columns, pa.large_string())),
        )
        for batch in reader:
            yield from split_rows(batch, len(columns))
    except pa.ArrowInvalid:
        if not invalid_rows:
            raise
        row = invalid_rows[0]
        raise InputError(
            f"{path}, row {header_line - 1 + row.number}: {row.text[:80]!r} has "
            f"{row.actual_columns} cells, and the header has {row.expected_columns}"
        ) from None


def _find_header(content: bytes, time_column: str) -> tuple[int, int, str, list[str]]:
    """The header is the widest line that names the time column. Lines above it are a title."""
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8", "ignore", newline="")
    lines = list(itertools.islice(text, TITLE_LINES))
    delimiter = _detect_delimiter(lines, time_column)
    best_rank = False, 0, 0
    best = 0, 0, delimiter, list[str]()
    start = 0
    time_name = fold_name(time_column)
    for index, line in enumerate(lines):
        cells = _split_line(line, delimiter)
        named = time_name in map(fold_name, cells)
        rank = (
            (True, sum(map(bool, cells)), 0)
            if named
            else (False, len(cells), _count_unpadded_cells(cells))
        )
        if rank > best_rank:
            best_rank = rank
            best = index, start, delimiter, cells
        start += len(line.encode())
    return best


def _count_unpadded_cells(cells: list[str]) -> int:
    """Leaves out a title's padding: trailing blanks that are at least half of the line.

    A line that starts with a blank may be a header with an unnamed index, and counts whole.
    """
    count = max((index + 1 for index, cell in enumerate(cells) if cell), default=0)
    is_padded = not count or (cells[0] and 2 * count <= len(cells))
    return count if is_padded else len(cells)


def _split_line(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter))
    except csv.Error:  # a cell exceeds the field size limit, so this line is not the header
        return []


def _detect_delimiter(lines: list[str], time_column: str) -> str:
    """Sniffs the lines after any title, whose punctuation may differ."""
    # The header's delimiter must isolate the time column's name as a cell.
    name = re.escape(time_column)
    pattern = r'(?i)(?:^|[{0}]) *"?{1}"? *(?:[{0}]|[\r\n]*$)'
    first = 0
    candidates = list(DELIMITERS)
    for index, line in enumerate(lines):
        found = [d for d in DELIMITERS if d in line and re.search(pattern.format(d, name), line)]
        if found:
            first = index
            candidates = found
            break
    if len(candidates) == 1:
        return candidates[0]

    import clevercsv  # imported lazily, as few files need it

    sniffed_lines = lines[first : first + SNIFFED_LINE_COUNT]
    short_lines = [line for line in sniffed_lines[1:] if len(line) <= SNIFFED_LINE_LENGTH]
    sample = "".join([*sniffed_lines[:1], *short_lines]).replace("\0", "")
    try:
        dialect = clevercsv.Sniffer().sniff(sample, candidates) if sample.strip() else None
    except clevercsv.Error as error:
        raise csv.Error(error) from None
    return (dialect and dialect.delimiter) or candidates[0]
