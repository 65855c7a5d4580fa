"""Forecasts of raw events whose rate follows a planned category."""

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from tests.support.commands import SMALL, call_main

pytestmark = pytest.mark.slow

DAYS = pd.date_range("2025-01-06", periods=130)
OPTIONS = {
    "horizon": "10d",
    "events": ["minutes"],
    "event_interval": "1d",
    "categorical": ["weather"],
    "known_future": ["weather"],
}
RATES = {"storm": 5, "cloud": 30, "sun": 60}
TRIP_MINUTES = 10


def build_table(day_count):
    """The events of the first `day_count` days, and the weather of ten more."""
    random = np.random.default_rng(0)
    parts = []
    for station in ("north", "south", "east"):
        weather = pd.Series(random.choice(list(RATES), len(DAYS)))
        time = DAYS.repeat(random.poisson(weather.map(RATES)))
        time += pd.to_timedelta(random.integers(86400, size=len(time)), "s")
        trips = pd.DataFrame({"id": station, "time": time, "minutes": TRIP_MINUTES})
        plan = pd.DataFrame({"id": station, "time": DAYS, "weather": weather})
        parts += [trips[time < DAYS[day_count]], plan[: day_count + 10]]
    return pd.concat(parts, ignore_index=True)


def assert_follows_weather(forecasts, table):
    days = forecasts.assign(time=pd.to_datetime(forecasts["time"]).dt.floor("D"))
    rows = days.merge(table.dropna(subset="weather"), on=["id", "time"])
    expected = TRIP_MINUTES * rows["weather"].map(RATES)
    assert len(rows) == len(forecasts) > 0
    assert rows["forecast"].sum() == pytest.approx(expected.sum(), rel=0.2)
    assert abs(rows["forecast"] - expected).mean() < 0.5 * abs(expected - expected.mean()).mean()


def test_zero_shot_command_forecasts_daily_sums(tmp_path):
    table = build_table(120)
    table.to_csv(tmp_path / "trips.csv", index=False)
    call_main(
        "mmists_jax.predict",
        *("--pretrained", "--data", tmp_path / "trips.csv", "--out", tmp_path / "out.csv"),
        *(f"--{name.replace('_', '-')}={np.ravel(value)[0]}" for name, value in OPTIONS.items()),
        *("--events-until", DAYS[120], "--every", "1d", "--variables", "minutes"),
        *("--plot", tmp_path / "plot.png", "--plot-id", "south", "--threshold", "minutes=400"),
    )
    forecasts = pd.read_csv(tmp_path / "out.csv")
    assert len(forecasts) == 30
    assert_follows_weather(forecasts, table)
    assert (tmp_path / "plot.png").stat().st_size


def test_options_survive_saving_and_a_warm_start(tmp_path):
    table = build_table(90)
    table.to_parquet(tmp_path / "trips.parquet")
    trained = Forecaster(**OPTIONS, settings=SMALL, mllm=False).fit(tmp_path / "trips.parquet")
    trained.save(tmp_path / "run")
    loaded = Forecaster.load(tmp_path / "run")
    assert loaded.evaluate() == trained.evaluate()
    assert loaded.predict(table, every="1d").equals(trained.predict(table, every="1d"))
    later = build_table(120)
    loaded.fit(later, warm_start=True)
    respelled = later.assign(weather=later["weather"].str.upper())
    assert_follows_weather(loaded.predict(respelled, every="1d"), later)


def test_backtest_scores_daily_sums(tmp_path):
    table = build_table(120)
    forecasts = Forecaster.load_pretrained(**OPTIONS).run_backtest(
        table, fold_count=1, run=tmp_path
    )
    assert_follows_weather(forecasts, table)
    sums = table.groupby(["id", table["time"].dt.floor("D")])["minutes"].sum()
    keys = list(zip(forecasts["id"], forecasts["time"].dt.floor("D"), strict=True))
    assert forecasts["value"].tolist() == sums[keys].tolist()
