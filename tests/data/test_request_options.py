import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.io.tabular.table_reader import read_table
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from tests.support.tables import HOURS

WIDE = pd.DataFrame({"time": HOURS, "a": 1.0, "b": 2.0, "c": 3.0})
AT = pd.DataFrame({"time": HOURS[-1] + pd.Timedelta("1h"), "variable": list("cab")})


def build_request(source, at=None, every=None, origin=None, variables=None, horizon="2h"):
    config = DataConfig(horizon=horizon)
    table = read_table(source, None, config)
    task = build_zero_shot_task(config, table)
    return read_request(table, task, config, at, every, origin, variables=variables)


@pytest.mark.parametrize("queries", [{"every": "1h"}, {"at": AT}, {"at": AT[["time"]]}])
@pytest.mark.parametrize("variables", ["b", ["a", "c", "a"]])
def test_variables_select_rows(queries, variables):
    keys = build_request(WIDE, **queries).keys
    request = build_request(WIDE, **queries, variables=variables)
    assert request.keys.equals(keys[keys["variable"].isin([*variables])].reset_index(drop=True))
    assert ["abc"[index] for index in request.variable] == request.keys["variable"].tolist()


@pytest.mark.parametrize(
    ("variables", "message"),
    [("d", "names 'd', but the targets"), ([], "names nothing"), ("b", "has no row of 'b'")],
)
def test_invalid_variables_are_rejected(variables, message):
    with pytest.raises(InputError, match=message):
        build_request(WIDE, at=AT[:2], variables=variables)


@pytest.mark.parametrize("zone", [None, "Asia/Tokyo"])
def test_now_is_the_time_of_the_call(zone, caplog):
    before = pd.Timestamp.now(zone)
    table = WIDE.assign(time=pd.date_range(end=before, periods=len(WIDE), freq="h"))
    first_time = build_request(table, every="1h", origin="now").keys["time"][0]
    assert before <= first_time <= pd.Timestamp.now(zone).ceil("s")
    assert not caplog.records
    build_request(table.assign(time=table["time"] + pd.Timedelta("9h")), every="1h", origin="Now")
    assert "are not used" in caplog.text


def test_now_needs_dates():
    with pytest.raises(InputError, match="times are numbers"):
        build_request(WIDE.assign(time=range(72)), every="1", origin="now", horizon="2")
