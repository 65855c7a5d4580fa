import datetime
import json

import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.io.tabular.table_reader import read_table
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from tests.io.contents import read_contents
from tests.support.tables import HOURS, build_frame

FRAME = build_frame([7, 8], HOURS[:5])


@pytest.mark.parametrize(
    "rows",
    [FRAME.to_dict("records"), json.loads(FRAME.to_json(orient="records", date_format="iso"))],
    ids=["objects", "json"],
)
def test_dicts_read_as_their_frame(rows):
    assert read_contents(rows) == read_contents(FRAME)
    assert read_contents([rows[:3], FRAME[3:6], rows[6:]]) == read_contents(FRAME)
    assert read_table(rows, None, DataConfig()).labels.dtype == "int64"


def test_missing_keys_are_blanks_and_large_ids_stay_distinct():
    first = 2**60 + 1
    rows = [
        {"id": first, "time": 1, "a": 1.5},
        {"time": 2, "b": "3", "id": first + 1},
        {"id": first, "time": 2.5, "a": True, "b": 4},
        {},
    ]
    ids, variables, columns, _ = read_contents(rows)
    assert ids == (str(first), str(first + 1))
    assert variables == ("a", "b")
    assert columns[3] == [1.5, 1, 4, 3]


def test_notes_statics_queries_and_origins_may_be_dicts():
    config = DataConfig(horizon="2h", static=("age",))
    notes = [{"id": 7, "time": datetime.datetime(2025, 5, 5, 1, 30), "text": "stable"}]
    statics = [{"id": 7, "age": 61}, {"id": 8, "age": 35}]
    table = read_table(FRAME, notes, config, static_table=statics)
    assert table.notes.text.tolist() == ["stable"]
    assert table.statics["age"].tolist() == [61, 35]
    at = [{"id": 8, "time": "2025-05-05 04:00"}]
    origin = [{"id": 8, "origin": "2025-05-05 03:00"}]
    request = read_request(table, build_zero_shot_task(config, table), config, at, None, origin)
    assert request.origins.time.tolist() == [pd.Timestamp("2025-05-05 03:00Z").timestamp()]
    assert request.keys["id"].tolist() == [8]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"time": 1, "a": 2}, [2, 3]], r"row 1: \[2, 3\] is not a dict"),
        ([{"time": 1, "a": [2, 3]}, {"time": 2, "a": [4, 5]}], "column 'a' holds lists"),
        ([{"time": 1, "a": {"b": 3}}], "column 'a' holds lists, structs"),
        ([{}], "no column 'time'"),
    ],
)
def test_invalid_rows_are_rejected(rows, message):
    with pytest.raises(InputError, match=message):
        read_contents(rows)
