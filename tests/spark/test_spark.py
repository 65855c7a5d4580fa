"""`predict` on a local Spark session returns the rows of one process."""

import sys
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.spark import buckets
from tests.support.tables import DAYS, HOURS, build_frame, build_ids

KEYS = ["id", "origin", "time", "variable"]
ZONE = "Europe/Berlin"


@pytest.fixture(scope="module")
def session():
    from pyspark.sql import SparkSession

    builder = SparkSession.builder.master("local[1]")
    settings = {"spark.sql.session.timeZone": ZONE, "spark.sql.shuffle.partitions": 2}
    settings |= {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    settings |= {"spark.driver.extraJavaOptions": "-XX:TieredStopAtLevel=1"}  # starts sooner
    environment = {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    with (
        mock.patch.dict("os.environ", environment),
        mock.patch.object(buckets, "choose_bucket_count", lambda row_count: 3),
        builder.config(map=settings).getOrCreate() as spark,
    ):
        yield spark


def build_uneven_table(times):
    """Ids differ in level and in length. One has an outlier, one no value, one another variable."""
    random = np.random.default_rng(1)
    values = random.normal(50, 2, (12, len(times))) + 10 * np.arange(12)[:, None]
    values[3, 40:] = -9999
    values[5] = np.nan
    table = build_frame(build_ids(12), times, values.round(2))
    lengths = np.array([3, 9, 60, 41, 25, 4, 70, 12, 55, 2, 30, 65]).repeat(len(times))
    table = table[np.tile(np.arange(len(times)), 12) < lengths]
    rare = build_frame(["unit-02"], times[:20], variable="pressure")
    return pd.concat([table, rare], ignore_index=True)


def assert_same_rows(frame, expected):
    actual = frame.toArrow().to_pandas()
    assert list(actual) == list(expected)
    for name in ("time", "origin"):
        if isinstance(actual[name].dtype, pd.DatetimeTZDtype):
            local = actual[name].dt.tz_convert(ZONE)
            actual[name] = local if expected[name].dt.tz else local.dt.tz_localize(None)
    actual, expected = (table.sort_values(KEYS, ignore_index=True) for table in (actual, expected))
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, rtol=1e-4, atol=1e-4)


def test_assign_buckets_joins_spellings_and_spreads_ids():
    for spellings in (["7", "7.0", " 7", 7], ["caf\u00e9", "cafe\u0301"]):
        assert len(set(buckets.assign_buckets(pd.Series(spellings), 1000))) == 1
    counts = np.bincount(buckets.assign_buckets(pd.Series(np.arange(0, 8000, 8)), 8))
    assert counts.min() > 90


@pytest.mark.slow
def test_zero_shot_rows_do_not_depend_on_partitions(session):
    hours = pd.date_range("2025-03-27 20:00", periods=72, freq="h", tz=ZONE)  # the clocks change
    table = build_uneven_table(hours)
    forecaster = Forecaster.load_pretrained(horizon="1d")
    options = {"every": "1d", "quantiles": [0.025, 0.5], "thresholds": {"load": 90}}
    expected = forecaster.predict(table, **options)
    alone = forecaster.predict(table[table["id"] == "unit-01"], **options)
    assert abs(alone["q0.025"].iloc[0] - expected["q0.025"].iloc[2]) > 0.05

    frame = session.createDataFrame(table)
    assert_same_rows(forecaster.predict(frame.repartition(5), **options), expected)
    expected = forecaster.predict(table, every="1d", origin=hours[48])
    origin = str(hours[48].tz_localize(None))
    assert_same_rows(forecaster.predict(frame.coalesce(1), every="1d", origin=origin), expected)


@pytest.mark.slow
def test_text_formats_come_from_whole_table(session):
    table = build_frame(build_ids(6), DAYS[:20]).drop(columns="variable")
    table = table[(table["time"].dt.day <= 12) | (table["id"] == "unit-00")]
    written = table.assign(
        time=table["time"].dt.strftime("%d/%m/%Y"),
        value=table["value"].map("{:.2f}".format).str.replace(".", ","),
    )
    forecaster = Forecaster.load_pretrained(horizon="2d")
    expected = forecaster.predict(table, every="1d")
    assert_same_rows(forecaster.predict(session.createDataFrame(written), every="1d"), expected)


@pytest.mark.slow
def test_trained_run_answers_queries_and_new_variable(session, fitted, vitals):
    origins = (
        vitals.groupby("id", as_index=False)["time"].median().rename(columns={"time": "origin"})
    )
    origins["origin"] = origins["origin"].dt.floor("h")
    new = vitals[vitals["variable"] == vitals["variable"].iloc[0]].assign(variable="other")
    table = pd.concat([vitals, new], ignore_index=True)
    at = origins.assign(time=origins["origin"] + pd.Timedelta("2h"))[["id", "time"]].iloc[:9]
    expected = fitted.predict(table, at=at, origin=origins, mllm=False)
    assert "other" in set(expected["variable"])

    frame, queries = map(session.createDataFrame, (table, at))
    assert_same_rows(fitted.predict(frame, at=queries, origin=origins, mllm=False), expected)


@pytest.mark.slow
def test_bad_arguments_fail_before_any_forecast(session):
    frame = session.createDataFrame(build_frame(build_ids(2), HOURS))
    forecaster = Forecaster.load_pretrained(horizon="6h")
    for arguments, message in [
        ({"every": "1h", "id_column": "sensor"}, "no column 'sensor'"),
        ({"every": "1h", "origin": "soon"}, "origin= is 'soon'"),
        ({"every": "1h", "thresholds": {"flow": 1}}, "'flow'"),
        ({"every": "1h", "events": "load", "event_interval": "1h"}, "events= does not apply"),
        ({}, "either at= or every="),
    ]:
        with pytest.raises(InputError, match=message):
            forecaster.predict(frame, **arguments)
