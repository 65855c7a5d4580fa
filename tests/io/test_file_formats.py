"""Each supported format and compression gives the same table, and any other names its type."""

import bz2
import gzip
import io
import lzma
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

from mmists_jax import InputError
from mmists_jax.io.tabular import encoding
from tests.io.contents import read_contents
from tests.support.tables import HOURS, build_frame

TABLE = build_frame(["Zoë", "b"], HOURS[:6])
CSV = TABLE.to_csv(index=False).encode()
PARQUET = TABLE.to_parquet(compression="gzip")


def build_zip(members):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def build_arrow(open_writer):
    table = pa.Table.from_pandas(TABLE.set_index("time"))
    buffer = io.BytesIO()
    with open_writer(buffer, table.schema) as writer:
        writer.write_table(table, max_chunksize=5)
    return buffer.getvalue()


FILES = {
    "A.CSV.GZ": gzip.compress(CSV),
    "a.csv.gzip": gzip.compress(CSV),
    "already-decompressed.csv.gz": CSV,
    "a.tsv.Bz2": bz2.compress(CSV.replace(b",", b"\t")),
    "a.csv.xz": lzma.compress(CSV),
    "a.csv.zst": pa.compress(CSV, "zstd", asbytes=True),
    "a.csv.lz4": pa.compress(CSV, "lz4", asbytes=True),
    "a.csv.zip": build_zip({"export/a.csv": CSV, "__MACOSX/export/._a.csv": b"\0"}),
    "a.zip": build_zip({"a.parquet": PARQUET}),
    "a.TXT": CSV,
    "part-00000": CSV,
    "000000_0": PARQUET,
    "a.parq": PARQUET,
    "a.parquet.gzip": PARQUET,
    "a.parquet.snappy": TABLE.to_parquet(),
    "a.PARQUET.gz": gzip.compress(PARQUET),
    "a.feather": build_arrow(pa.ipc.new_file),
    "a.arrow": build_arrow(pa.ipc.new_stream),
}


@pytest.mark.parametrize("name", FILES)
def test_file_reads_alone_and_in_directory(tmp_path, name):
    (tmp_path / name).write_bytes(FILES[name])
    for source in (tmp_path / name, tmp_path, tmp_path / "*"):
        assert read_contents(source) == read_contents(TABLE)


INVALID_FILES = {
    "a.xlsx": (build_zip({"xl/workbook.xml": b""}), r"a \.xlsx file"),
    "a.JSONL.gz": (gzip.compress(b'{"time": 1}'), r"a \.jsonl file"),
    "a.tar.gz": (gzip.compress(b"\0" * 512), r"a \.tar file"),
    "a.zip": (build_zip({"a.csv": CSV, "b.csv": CSV}), "ZIP archive of 2 files"),
    "a.parquet": (CSV, "Parquet magic bytes"),
    "a.feather": (CSV, "Not an Arrow file"),
    **{
        name: (FILES[name][:-20], "cannot be read")
        for name in ("A.CSV.GZ", "a.tsv.Bz2", "a.csv.xz", "a.csv.zst", "a.csv.zip", "a.parq")
    },
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_unsupported_or_truncated_file_names_cause(tmp_path, name):
    content, message = INVALID_FILES[name]
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        read_contents(tmp_path / name)


@pytest.mark.parametrize("cell", ["y" * 200_000, "a, b; c " * 30_000], ids=["plain", "quoted"])
@pytest.mark.parametrize("name", ["remark", "remark;time;source"])
def test_long_ignored_cell_is_read(tmp_path, cell, name):
    table = TABLE.assign(**{name: ["", cell, *[""] * 10]})
    table.to_csv(tmp_path / "a.csv", index=False)
    assert read_contents(tmp_path / "a.csv", ignore=(name,)) == read_contents(TABLE)


@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "cp1252", "utf-16", "utf-32"])
def test_csv_is_decoded_in_one_pass_of_blocks(tmp_path, monkeypatch, codec):
    opened = []

    def open_file(path):
        opened.append(path)
        return path.open("rb")

    monkeypatch.setattr(encoding, "BLOCK_BYTE_COUNT", 45)
    monkeypatch.setattr(encoding, "open_decompressed", open_file)
    text = TABLE[::-1].to_csv(index=False)
    (tmp_path / "a.csv").write_bytes(text.encode(codec))
    blocks = list(encoding.iterate_utf8_blocks(tmp_path / "a.csv", None))
    assert b"".join(blocks).decode() == text
    assert len(blocks) > 4
    assert len(opened) == 1


@pytest.mark.parametrize("codecs", [("utf-8", "cp1252"), ("cp1252", "utf-8")])
def test_encodings_that_differ_between_blocks_are_rejected(tmp_path, monkeypatch, codecs):
    monkeypatch.setattr(encoding, "BLOCK_BYTE_COUNT", 10)
    rows = [f"Zoë,{time},1\n".encode(codec) for time, codec in enumerate(codecs)]
    (tmp_path / "a.csv").write_bytes(b"id,time,x\n" + (b"b,1,1\n" * 9).join(rows))
    line_number = 2 + 10 * codecs.index("cp1252")
    with pytest.raises(InputError, match=f"line {line_number}: byte 0xeb"):
        read_contents(tmp_path / "a.csv")


def test_feather_restores_named_range_index(tmp_path):
    table = pd.DataFrame({"x": [1.5, 2.5, 4.0]}, pd.RangeIndex(10, 16, 2, name="time"))
    table.to_feather(tmp_path / "a.feather")
    assert read_contents(tmp_path / "a.feather") == read_contents(table)


@pytest.mark.parametrize("title", ["Ward report,,,\n,,,\n", "Exported,2025-01-09,,\n"])
def test_padded_title_is_not_the_header_without_a_time_column(title, tmp_path):
    path = tmp_path / "table.csv"
    rows = "2025-01-06,1,2,3\n2025-01-07,4,5,6\n"
    path.write_text(f"{title}day,a,b,c\n{rows}")
    with pytest.raises(InputError, match="its columns are 'day', 'a', 'b', 'c'"):
        read_contents(path)
    for header, variables in [(",a,b,c", ("a", "b", "c")), (",a,,", ("a",))]:
        path.write_text(f"{title}{header}\n{rows}")
        assert read_contents(path)[1] == variables
