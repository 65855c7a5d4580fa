"""Columns whose dtype is categorical, nested or binary."""

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.io.tabular import batches
from mmists_jax.io.tabular.table_reader import read_for_task, read_table
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.io.contents import read_contents
from tests.support.tables import HOURS, build_frame

LONG = build_frame(range(12), HOURS[:24])
WIDE = LONG.drop(columns="variable").rename(columns={"value": "load"})
CODES = 3 + 4 * (WIDE["id"] % 2)
CATEGORICAL = WIDE.assign(clinic=CODES.astype("category"))
CONFIG = DataConfig(history="4h", horizon="2h", static=("clinic",))


def write_file(table, path):
    (table.to_feather if path.suffix == ".feather" else table.to_parquet)(path)
    return path


SOURCES = {
    "pandas": lambda table, _: table,
    "Arrow": lambda table, _: pa.Table.from_pandas(table).replace_schema_metadata(),
    "polars": lambda table, _: pl.from_pandas(table.astype({"clinic": str})).with_columns(
        pl.col("clinic").cast(pl.Categorical)
    ),
    "Parquet": lambda table, directory: write_file(table, directory / "a.parquet"),
    "Feather": lambda table, directory: write_file(table, directory / "a.feather"),
    "parts": lambda table, _: [
        part.assign(clinic=part["clinic"].cat.remove_unused_categories())
        for _, part in table.groupby("id")
    ],
}


@pytest.mark.parametrize("name", SOURCES)
@pytest.mark.parametrize("is_batched", [False, True])
def test_categorical_codes_are_categories(tmp_path, monkeypatch, name, is_batched):
    if is_batched:
        monkeypatch.setattr(batches, "MAX_BATCH_CELL_COUNT", 400)
    table = read_table(SOURCES[name](CATEGORICAL, tmp_path), None, CONFIG)
    assert table.statics["clinic"].tolist() == ["3", "7"] * 6


@pytest.mark.parametrize("name", ["pandas", "Arrow", "polars", "Parquet"])
def test_categorical_codes_in_static_table_are_categories(tmp_path, name):
    statics = SOURCES[name](CATEGORICAL[["id", "clinic"]], tmp_path)
    table = read_table(WIDE, None, CONFIG, static_table=statics)
    assert table.statics["clinic"].tolist() == ["3", "7"] * 6


@pytest.mark.parametrize("codes", [CODES, CODES * 1.0, (CODES * 1.0).astype(str)])
def test_prediction_follows_trained_kind_of_static(codes):
    task = load_dataset(CONFIG, CATEGORICAL).task
    assert task.statics[0].categories == ("3", "7")
    table = read_for_task(WIDE.assign(clinic=codes), None, CONFIG, task)
    assert table.statics["clinic"].tolist() == ["3", "7"] * 6

    task = load_dataset(CONFIG, WIDE.assign(clinic=codes)).task
    assert read_for_task(CATEGORICAL, None, CONFIG, task).statics["clinic"].tolist() == [3, 7] * 6


def test_decimal_codes_in_static_file_match_trained_categories(tmp_path):
    table = WIDE.assign(clinic=CODES.map({3: "2.1", 7: "2.10"}).astype("category"))
    task = load_dataset(CONFIG, table).task
    table[["id", "clinic"]].to_csv(tmp_path / "statics.csv", index=False)
    actual = read_for_task(WIDE, None, CONFIG, task, static_table=tmp_path / "statics.csv")
    assert actual.statics["clinic"].tolist() == ["2.1", "2.10"] * 6


NON_SCALARS = {
    "list": pa.array([[1, 2]] * len(WIDE)),
    "list of one": pa.array([*[None] * 24, *[["a"]] * (len(WIDE) - 24)]),
    "struct": pa.array([{"a": 1}] * len(WIDE)),
    "map": pa.array([[("a", 1)]] * len(WIDE), pa.map_(pa.string(), pa.int8())),
    "binary": pa.array([b"\x89\xfe"] * len(WIDE)),
}


@pytest.fixture(params=["Parquet", "Arrow-backed frame"])
def add_column(request, tmp_path):
    def add_column(frame, name, cells):
        table = pa.Table.from_pandas(frame).append_column(name, cells).replace_schema_metadata()
        pq.write_table(table, tmp_path / "a.parquet")
        is_file = request.param == "Parquet"
        return tmp_path / "a.parquet" if is_file else table.to_pandas(types_mapper=pd.ArrowDtype)

    return add_column


@pytest.mark.parametrize("kind", NON_SCALARS)
def test_non_scalar_column_is_rejected_in_every_role(add_column, kind):
    source = add_column(WIDE, "extra", NON_SCALARS[kind])
    roles = [{f"{role}_column": "extra"} for role in ("id", "time", "value", "group", "split")]
    for options in ({}, {"static": ("extra",)}, *roles):
        with pytest.raises(InputError, match="column 'extra' holds"):
            read_contents(source, **options)
    with pytest.raises(InputError, match="column 'extra' holds"):
        read_contents(LONG, add_column(WIDE[["id"]], "extra", NON_SCALARS[kind]), static=("extra",))


@pytest.mark.parametrize("kind", NON_SCALARS)
def test_unused_non_scalar_column_is_skipped(add_column, tmp_path, kind):
    cells = NON_SCALARS[kind]
    expected = read_contents(LONG)
    assert read_contents(add_column(WIDE, "extra", cells), ignore=("extra",)) == expected
    LONG[:1].assign(extra="none").to_csv(tmp_path / "b.csv", index=False)
    assert read_contents([add_column(LONG, "extra", cells), tmp_path / "b.csv"]) == expected
    statics = add_column(WIDE[["id"]], "extra", cells)
    assert read_contents(LONG, statics, ignore=("extra",)) == expected

    series = build_frame(["a"], np.arange(len(LONG))).drop(columns="id")
    series.loc[5, ["time", "value"]] = np.nan
    assert read_contents(add_column(series, "extra", cells)) == read_contents(series)


def test_text_stored_as_bytes_is_read():
    assert read_contents(LONG.assign(variable=b"load")) == read_contents(LONG)
