"""A table in several files, or with a static table, reads as the joined file does."""

import json
import logging

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig, load_config
from mmists_jax.io.tabular.files import read_raw_table
from mmists_jax.io.tabular.origin_reader import read_keys
from mmists_jax.io.tabular.table_reader import read_table
from mmists_jax.runtime.paths import check_not_input
from tests.io.contents import read_contents
from tests.support.tables import HOURS, build_frame, build_ids

IDS = build_ids(4)
TABLE = build_frame(IDS, HOURS[:9])
WIDE = TABLE.drop(columns="variable").rename(columns={"value": "load"})
STATICS = pd.DataFrame({"id": IDS, "weight": [70.5, 81.25, np.nan, 64], "ward": list("abab")})
STATIC_NAMES = ("weight", "ward")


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
    expected = read_contents(TABLE, STATICS, static=STATIC_NAMES)
    assert read_contents(tmp_path, tmp_path / "statics.csv", static=STATIC_NAMES) == expected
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
    with pytest.raises(InputError, match="matches no CSV, Parquet or Arrow file"):
        read_contents(directory / "*.parquet")


@pytest.mark.parametrize("dialect", [{}, {"sep": ";", "decimal": ","}])
def test_static_table_matches_joined_file(tmp_path, dialect):
    pd.concat([STATICS[::-1], STATICS[:1]]).to_csv(tmp_path / "statics.csv", **dialect)
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    sources = (tmp_path / "table.csv", tmp_path / "statics.csv")
    joined = TABLE.merge(STATICS)
    for names in (STATIC_NAMES, ("ward",)):
        assert read_contents(*sources, static=names) == read_contents(joined, static=names)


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


@pytest.mark.parametrize("outcome", [[0, 1, 1, 0], ["home", "died", "home", "home"]])
def test_static_table_column_needs_role(outcome):
    statics = STATICS.assign(discharge=outcome)
    with pytest.raises(InputError, match=r"'discharge' is constant within each id.*--static"):
        read_contents(TABLE, statics, ignore=STATIC_NAMES)
    expected = read_contents(TABLE, STATICS, static=STATIC_NAMES)
    assert read_contents(TABLE, statics, static=STATIC_NAMES) == expected
    zero_shot = read_table(TABLE, None, DataConfig(), is_training=False, static_table=statics)
    assert not zero_shot.statics


def test_stored_run_keeps_static_columns_that_it_did_not_name(tmp_path):
    (tmp_path / "config.yaml").write_text("data: {static_table: statics.csv, static: []}")
    task = {"statics": [{"name": name} for name in STATIC_NAMES]}
    (tmp_path / "run.json").write_text(
        json.dumps({"format_version": 2, "task": task, "settings": {}})
    )
    assert load_config([tmp_path / "config.yaml"]).data.static == STATIC_NAMES


@pytest.mark.parametrize("pattern", ["", "*", "**", "**/*", "**/*.csv"])
def test_directory_follows_symlinks_once_and_skips_non_data(tmp_path, pattern):
    root = tmp_path / "_data"
    for name in ("_data/_temporary/0", "_data/early", "_data/run", "archive"):
        (tmp_path / name).mkdir(parents=True)
    TABLE[:10].to_csv(root / "early" / "a.csv", index=False)
    TABLE[10:].to_csv(tmp_path / "archive" / "b.csv", index=False)
    for name in ("sibling.csv", "_data/_temporary/0/a.csv", "_data/run/forecasts.csv"):
        TABLE.to_csv(tmp_path / name, index=False)
    for name in ("_SUCCESS", "README.txt", "LICENSE", "plot.png", "a.csv~", "run/run.json"):
        (root / name).write_text("not a table")
    links = {"late": "../archive", "alias": "early", "self": ".", "up": "..", "early/up": ".."}
    for name, target in (links | {"latest.csv": "early/a.csv"}).items():
        (root / name).symlink_to(target)
    assert read_contents(root / pattern, duplicates="sum") == read_contents(TABLE)


@pytest.mark.parametrize("name", ["b.xlsx", "b.jsonl", "b.csv.bak", "b.dat", "b.csv.7z"])
@pytest.mark.parametrize("pattern", ["", "*"])
def test_directory_names_file_of_unknown_type(tmp_path, name, pattern):
    TABLE.to_csv(tmp_path / "a.csv", index=False)
    (tmp_path / name).write_text("id,time,variable,value\n")
    with pytest.raises(InputError, match=f"{name}.*glob"):
        read_contents(tmp_path / pattern)
    assert read_contents(tmp_path / "*.csv") == read_contents(TABLE)


def test_directory_names_hidden_table_and_broken_symlink(tmp_path, caplog):
    for name in ("a.csv", "_b.csv"):
        TABLE.to_csv(tmp_path / name, index=False)
    assert read_contents(tmp_path, duplicates="sum") == read_contents(TABLE)
    assert "_b.csv" in caplog.text
    for target in ("missing.csv", "c.csv"):
        (tmp_path / "c.csv").symlink_to(target)
        with pytest.raises(InputError, match=r"c\.csv does not exist"):
            read_contents(tmp_path)
        (tmp_path / "c.csv").unlink()


@pytest.mark.parametrize("key", ["shard", "_batch", "region code"])
@pytest.mark.parametrize("table", [TABLE, WIDE, WIDE[:9].drop(columns="id")])
@pytest.mark.parametrize("stores_key", [False, True])
def test_partition_key_is_not_variable(tmp_path, caplog, table, key, stores_key):
    for value, part in table.groupby(table["time"].dt.hour // 3):
        (tmp_path / f"{key}={value}").mkdir()
        part = part.assign(**{key: value}) if stores_key else part
        part.to_parquet(tmp_path / f"{key}={value}" / "0.parquet", index=False)
    caplog.set_level(logging.INFO, "mmists")
    for source in (tmp_path, tmp_path / "*" / "*.parquet", sorted(tmp_path.iterdir())):
        assert read_contents(source) == read_contents(table)
    assert not caplog.text


def test_partition_key_takes_declared_role(tmp_path):
    table = WIDE.assign(dose=WIDE["time"].dt.hour // 3, floor=WIDE["id"].str[-1])
    table.to_parquet(tmp_path, partition_cols=["floor", "dose"])
    options = {"known_future": ("dose",), "static": ("floor",)}
    assert read_contents(tmp_path, **options) == read_contents(table, **options)


def test_listed_partitions_keep_their_ids(tmp_path):
    root = tmp_path / "load=high" / "data"
    WIDE.to_parquet(root, partition_cols=["id"])
    for source in (sorted(root.iterdir()), sorted(root.glob("*/*"))):
        assert read_contents(source) == read_contents(WIDE)
    assert read_contents(root / f"id={IDS[0]}") == read_contents(WIDE[:9])


@pytest.mark.parametrize(("key", "shift"), [("town", 0), ("sensor", 9)])
def test_partition_key_that_separates_series_is_named(tmp_path, key, shift):
    times = WIDE["time"] + pd.to_timedelta(WIDE.index // 9 * shift, "h")
    WIDE.assign(time=times).rename(columns={"id": key}).to_parquet(tmp_path, partition_cols=[key])
    with pytest.raises(InputError, match=f"'{key}'.*--id-column"):
        read_contents(tmp_path)


@pytest.mark.parametrize("spelling", ["200000.0", "200000.00", "200000,0", "2e+05"])
def test_float_spelling_of_id_matches_integer(tmp_path, spelling):
    table = WIDE[:9].assign(id=200_000)
    table[4:].assign(id=spelling).to_csv(tmp_path / "a.csv", index=False)
    table[:4].to_parquet(tmp_path / "b.parquet")
    assert read_table(tmp_path, None, DataConfig()).labels.tolist() == ["200000"]
    assert read_contents(tmp_path) == read_contents(table)

    for main_id, other_id in ((spelling, 200_000), (200_000, spelling)):
        notes = pd.DataFrame({"id": [other_id], "time": HOURS[1], "text": "awake"})
        statics = pd.DataFrame({"id": [other_id, other_id], "age": 61})
        config = DataConfig(static=("age",))
        actual = read_table(table.assign(id=main_id), notes, config, static_table=statics)
        assert actual.ids == (str(main_id),)
        assert actual.notes.record.tolist() == [0]
        assert actual.statics["age"].tolist() == [61]
        queries = read_raw_table(notes, config)
        assert read_keys(queries, actual, config)[0].ids == actual.ids


def test_other_numeric_spellings_stay_distinct():
    ids = ["1", "01", "01.0", "1.000", "1.1", "1.10", "1e3", "1000", "1.5e+00"]
    assert read_contents(build_frame(ids, HOURS[:2]))[0] == tuple(sorted(ids))


@pytest.mark.parametrize(
    "convert_times",
    [
        lambda times: times.dt.as_unit("ms"),
        lambda times: times.dt.as_unit("ns"),
        lambda times: times.convert_dtypes(dtype_backend="pyarrow"),
        lambda times: times.astype("category"),
        lambda times: times.astype(object),
        lambda times: times.astype(str),
        lambda times: times.dt.tz_convert("UTC"),
    ],
)
def test_parts_with_other_timestamp_dtypes_keep_zone(convert_times):
    table = TABLE.assign(time=TABLE["time"].dt.as_unit("us").dt.tz_localize("America/Denver"))
    early = table[table.index % 9 < 4]
    parts = [early.assign(time=convert_times(early["time"])), table.drop(early.index)]
    assert read_contents(parts) == read_contents(table)
    assert set(map(str, read_table(parts, None, DataConfig()).zones)) == {"America/Denver"}


@pytest.mark.parametrize("dtype", ["category", object])
def test_boxed_timestamps_keep_zone(dtype):
    times = TABLE["time"].dt.tz_localize("America/Denver").astype(dtype)
    zones = read_table(TABLE.assign(time=times), None, DataConfig()).zones
    assert set(map(str, zones)) == {"America/Denver"}


def test_each_id_keeps_zone_of_its_part():
    zones = ["Australia/Sydney", "Europe/Lisbon"]
    parts = [build_frame([zone], HOURS.tz_localize(zone)) for zone in zones]
    assert list(map(str, read_table(parts, None, DataConfig()).zones)) == zones
    with pytest.raises(InputError, match="with and without a zone"):
        read_contents([*parts, TABLE])
