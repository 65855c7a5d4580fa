"""The CSV writer gives the text of pandas."""

import gzip

import numpy as np
import pandas as pd
import pytest

from mmists_jax.io.tabular import csv_writer

TIMES = pd.to_datetime(["2025-03-01", None, "2025-07-01 08:30", "2025-03-01"], format="ISO8601")
TABLE = pd.DataFrame(
    {
        'name, "full"': ["a,b", 'say "hi"', None, "two\nlines é"],
        "mixed": pd.Series([1, True, "x", np.nan], dtype=object),
        "category": pd.Categorical(["u", None, "v", "u"]),
        "missing": pd.Series([None] * 4, dtype=object),
        "date": TIMES.normalize(),
        "time": TIMES,
        "zoned": TIMES.tz_localize("Europe/Berlin"),
        "count": [-3, 0, 2**60, 0],
        "nullable": pd.array([1, None, 3, 1], "Int64"),
        "flag": [True, False, True, True],
        "value": [-2.0, np.nan, 0.1 + 0.2, -np.inf],
        "single": np.array([0.1, 3, 1e30, np.nan], np.float32),
    }
)


@pytest.mark.parametrize("table", [TABLE, TABLE[:0]], ids=["rows", "empty"])
def test_text_matches_pandas(table, tmp_path, monkeypatch):
    monkeypatch.setattr(csv_writer, "BATCH_ROW_COUNT", 3)
    csv_writer.write_csv(iter([table]), tmp_path / "out.csv")
    expected = table.to_csv(index=False, lineterminator="\n")
    assert (tmp_path / "out.csv").read_bytes().decode() == expected


def test_chunks_share_one_header_and_suffix_compresses(tmp_path):
    table = pd.DataFrame({"id": ["=1+1", "-5"], "value": [1.5, 2.0]})
    csv_writer.write_csv(iter([table[:1], table[1:]]), tmp_path / "out.csv.gz")
    expected = b"id,value\n'=1+1,1.5\n-5,2.0\n"
    assert gzip.decompress((tmp_path / "out.csv.gz").read_bytes()) == expected
