"""A table in several files, or with a static table, reads as the joined file does."""

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.paths import check_not_input
from mmists_jax.tabular.table_reader import read_table
from tests.support.tables import HOURS, build_frame, build_ids

IDS = build_ids(4)
TABLE = build_frame(IDS, HOURS[:9])
STATICS = pd.DataFrame({"id": IDS, "weight": [70.5, 81.25, np.nan, 64], "ward": list("abab")})


def read_contents(source, static_table=None, **options):
    table = read_table(source, None, DataConfig(**options), static_table=static_table)
    rows = [column.tolist() for column in vars(table.observations).values()]
    return table.ids, table.variables, rows, str(sorted(table.statics.items()))


@pytest.fixture
def directory(tmp_path):
    for name, part in TABLE.groupby("id"):
        part.drop(columns="id").to_csv(tmp_path / f"{name}.csv", index=False)
    return tmp_path


def test_list_glob_and_directory_match_joined_file(tmp_path):
    TABLE[:10].to_csv(tmp_path / "a.csv.gz", index=False)
    TABLE[10:20].iloc[:, ::-1].rename(columns=str.upper).to_csv(
        tmp_path / "b.csv", sep=";", decimal=","
    )
    TABLE[20:].to_parquet(tmp_path / "c.parquet")
    TABLE[:0].to_csv(tmp_path / "d.csv", index=False)
    files = sorted(tmp_path.iterdir())
    for source in (files, tmp_path, f"{tmp_path}/*", [TABLE[:20], files[2]], [*files, files[0]]):
        assert read_contents(source, duplicates="sum") == read_contents(TABLE)


def test_directory_skips_other_files_and_reads_partitions(tmp_path):
    TABLE.to_parquet(tmp_path, partition_cols=["id"])
    for name in ("README.md", "_SUCCESS", ".~lock.a.csv"):
        (tmp_path / name).write_text("not a table")
    STATICS.to_csv(tmp_path / "statics.csv", index=False)
    assert read_contents(tmp_path, tmp_path / "statics.csv") == read_contents(TABLE, STATICS)
    with pytest.raises(InputError, match=r"statics\.csv has none"):
        read_contents(tmp_path)
    with pytest.raises(InputError, match="is also an input"):
        check_not_input(tmp_path / "statics.csv", tmp_path)


def test_id_comes_from_file_name(directory):
    assert read_contents(directory, id_from_file_name=True) == read_contents(TABLE)
    with pytest.raises(InputError, match=r"same period.*--id-from-file-name"):
        read_contents(directory)
    (directory / "again").mkdir()
    TABLE[:2].drop(columns="id").to_csv(directory / "again" / f"{IDS[0]}.csv")
    with pytest.raises(InputError, match="same id"):
        read_contents(directory, id_from_file_name=True)


def test_error_names_file_and_row(directory):
    with (directory / f"{IDS[2]}.csv").open("a") as file:
        file.write("2025-05-06 00:00:00,load,high\n")
    with pytest.raises(InputError, match=f"row 11 of .*{IDS[2]}.csv: 'high'"):
        read_contents(directory, id_from_file_name=True)
    with pytest.raises(InputError, match="names no CSV or Parquet file"):
        read_contents(directory / "*.parquet")


@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}])
def test_static_table_matches_joined_file(tmp_path, dialect):
    pd.concat([STATICS[::-1], STATICS[:1]]).to_csv(tmp_path / "statics.csv", **dialect)
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    sources, joined = (tmp_path / "table.csv", tmp_path / "statics.csv"), TABLE.merge(STATICS)
    assert read_contents(*sources) == read_contents(joined, static=("weight", "ward"))
    assert read_contents(*sources, static=("ward",)) == read_contents(joined, static=("ward",))


@pytest.mark.parametrize(
    ("statics", "message"),
    [
        (STATICS.assign(id=IDS[0]), "repeats an id"),
        (STATICS.assign(id=list("wxyz")), "has none of the ids"),
        (STATICS.assign(value=1), "both have the column 'value'"),
        (STATICS.drop(columns="id"), "no column 'id'"),
    ],
)
def test_static_table_rejects_ambiguity(statics, message):
    with pytest.raises(InputError, match=message):
        read_contents(TABLE, statics)
