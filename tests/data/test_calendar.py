"""Default splits and origins, and lengths in months and days."""

import datetime

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.durations import parse_duration
from mmists_jax.data.splits import SPLITS
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.tables import DAYS, HOURS, build_frame, build_ids

MONTHS = pd.date_range("2016-01-01", periods=60, freq="MS")


def load_frame(table, history="12h", horizon="3h", **options):
    return load_dataset(DataConfig(history=history, horizon=horizon, **options), table)


def request_times(table, history, horizon, *, every=None, at=None, origin=None):
    config = DataConfig()
    data = load_frame(table, history, horizon)
    return read_request(data.samples.table, data.task, config, at, every, origin).keys["time"]


def stagger_ids(table, delay):
    return table.assign(time=table["time"] + table["id"].str[-2:].astype(int) * pd.Timedelta(delay))


@pytest.mark.parametrize(("delay", "is_by_time"), [("0h", True), ("6h", True), ("48h", False)])
def test_default_split_is_by_time_where_ids_share_dates(delay, is_by_time):
    table = stagger_ids(build_frame(build_ids(40), HOURS), delay)
    assert (load_frame(table).task.cutoffs is not None) == is_by_time


@pytest.mark.parametrize(("start", "is_by_time"), [(0, False), (1.7e9, True)])
def test_default_split_tells_epoch_from_relative_clock(start, is_by_time):
    table = build_frame(build_ids(40), start + 3600 * np.arange(24))
    assert (load_frame(table, time_unit="s").task.cutoffs is not None) == is_by_time


def test_split_by_id_on_shared_dates_warns(caplog):
    assert load_frame(build_frame(build_ids(40), HOURS), split_by="id").task.cutoffs is None
    assert "ids overlap in time" in caplog.text


@pytest.mark.parametrize(
    ("id_count", "day_count", "horizon"),
    [(1, 700, "24h"), (6, 120, "24h"), (3, 120, "6h"), (120, 35, "24h"), (20, 400, "7d")],
)
def test_default_origins_cover_day_and_week_in_every_split(id_count, day_count, horizon):
    hours = pd.date_range("2025-01-01", periods=24 * day_count, freq="h")
    data = load_frame(build_frame(build_ids(id_count), hours), "3d", horizon)
    for split in SPLITS:
        origins = pd.to_datetime(data[split].windows["origin"], unit="s")
        assert (origins == origins.round("h")).all()
        for phase, bin_count in [(origins.hour // 2, 12), (origins.day_of_week, 7)]:
            relative = np.bincount(phase, minlength=bin_count) * bin_count / len(origins)
            assert relative.min() > 0.5 and relative.max() < 1.8, (split, relative)


def test_stated_stride_keeps_origins_aligned():
    hours = pd.date_range("2025-01-01", periods=24 * 30, freq="h")
    cutoffs = "2025-01-19", "2025-01-25"
    windows = load_frame(
        build_frame(["a"], hours), "3d", "24h", stride="24h", cutoffs=cutoffs
    ).samples.windows
    assert set(windows["origin"][~windows["just_after"]] % 86400) == {0}


@pytest.mark.parametrize(
    ("text", "month_count"), [("3mo", 3), ("2 years", 24), ("1y 6mo", 18), ("0.5mo", 0)]
)
def test_parse_duration_counts_months(text, month_count):
    assert parse_duration(text, "--history", 1.0, True).month_count == month_count


@pytest.mark.parametrize("text", ["6MS", "6Ms", "6M", "6m"])
def test_parse_duration_rejects_ambiguous_month(text):
    with pytest.raises(InputError, match="mo"):
        parse_duration(text, "--history", 1.0, True)


@pytest.mark.parametrize("stride", [None, "1mo"])
@pytest.mark.parametrize(
    "months", [MONTHS, MONTHS + pd.offsets.MonthEnd(), MONTHS.tz_localize("Europe/Paris")]
)
def test_month_windows_hold_whole_months(months, stride):
    samples = load_frame(build_frame(["a", "b"], months), "1y", "3mo", stride=stride)["train"]
    origin = samples.windows["origin"]
    inner = samples[(origin > months[13].timestamp()) & (origin < months[30].timestamp())]
    assert set(inner.count_rows("history")) == {12}
    assert set(inner.count_rows("queries")) == {3}


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        (MONTHS[:55], ["2020-08-01", "2020-09-01", "2020-10-01"]),
        (MONTHS[:52] + pd.offsets.MonthEnd(), ["2020-05-31", "2020-06-30", "2020-07-31"]),
        (
            [month + pd.DateOffset(day=30) for month in MONTHS[:50]],
            ["2020-03-30", "2020-04-30", "2020-05-30"],
        ),
        (pd.date_range(end="2025-01-30", periods=200), ["2025-02-28", "2025-03-30", "2025-04-30"]),
    ],
)
def test_every_month_keeps_day_of_month(times, expected):
    actual = request_times(build_frame(["a"], times), "6mo", "3mo", every="1mo")
    assert actual.tolist() == pd.to_datetime(expected).tolist()


@pytest.mark.parametrize("every", ["1d", datetime.timedelta(days=1)])
@pytest.mark.parametrize("last_day", ["2025-03-07", "2025-10-31"])
def test_every_day_keeps_local_time_across_clock_change(last_day, every):
    days = pd.date_range(end=f"{last_day} 07:00", periods=44, tz="America/Chicago")
    expected = pd.date_range(days[-1], periods=5)[1:].tolist()
    table = build_frame(["a"], days)
    assert request_times(table, "14d", "4d", every=every).tolist() == expected
    at = pd.DataFrame({"id": ["a", "new"], "time": expected[-1]})
    assert len(request_times(table, "14d", "4d", at=at)) == 2
    assert set(request_times(table, "14d", "4d", every="12h").diff()[1:]) == {pd.Timedelta("12h")}


def test_every_beyond_horizon_is_rejected():
    with pytest.raises(InputError, match="beyond the model's horizon of 30d"):
        request_times(build_frame(["a"], DAYS), "60d", "30d", every="1mo", origin="2025-05-01")
