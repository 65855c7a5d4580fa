"""The mean, quantiles and probabilities of one forecast agree, and claim no false certainty."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster

DAYS = pd.date_range("2025-01-06", periods=60)
LEVELS = [0.01, 0.05, 0.1, 0.3, 0.5, 0.7, 0.9, 0.95, 0.99]
STORED_RUN = Path(__file__).parents[1] / "format_2" / "refitted" / "run"
HISTORIES = {
    "walk": lambda random, n: 50 + random.normal(size=n).cumsum(),
    "skewed": lambda random, n: random.lognormal(0, 1.5, n),
    "counts": lambda random, n: random.poisson(random.uniform(0.2, 4), n),
    "rain": lambda random, n: random.exponential(3, n) * (random.random(n) < 0.3),
    "rare": lambda random, n: 40.0 * (random.random(n) < 0.03),
    "constant": lambda random, n: np.full(n, random.choice([0, 7.5, -2])),
    "setting": lambda random, n: random.choice([0.4, 0.5, 0.7], 4).repeat(n)[::4],
    "rounded": lambda random, n: (36.8 + random.normal(0, 0.2, n)).round(1),
    "decay": lambda random, n: 90 * np.exp(-np.arange(n) / 6),
    "code": lambda random, n: np.where(random.random(n) < 0.1, -999, random.normal(80, 3, n)),
}


@functools.cache
def load_model(kind):
    if kind == "trained":
        return Forecaster.load(STORED_RUN)
    return Forecaster.load_pretrained(history="14d", horizon="3d")


@pytest.fixture(params=["zero-shot", "trained"])
def model(request):
    return load_model(request.param)


def build_table(series):
    """Each id's values of `sales`, which end on the same day."""
    frames = [
        pd.DataFrame({"id": name, "time": DAYS[-len(values) :], "value": 1.0 * values})
        for name, values in series.items()
    ]
    return pd.concat(frames).assign(variable="sales")


def predict_sales(model, series, **options):
    forecasts = model.predict(build_table(series), every="3d", mllm=False, **options)
    return forecasts.query("variable == 'sales'").set_index("id")


def draw_histories(seed):
    random = np.random.default_rng(seed)
    return {name: draw(random, random.integers(2, 60)) for name, draw in HISTORIES.items()}


@pytest.mark.parametrize("seed", range(4))
def test_mean_lies_within_ordered_quantiles(model, seed):
    histories = draw_histories(seed)
    for series in (histories, *({name: values} for name, values in histories.items())):
        forecasts = predict_sales(model, series, quantiles=LEVELS)
        assert (np.diff(forecasts.filter(regex=r"^q0"), axis=1) >= 0).all()
        assert forecasts["forecast"].between(forecasts["q0.01"], forecasts["q0.99"]).all()


@pytest.mark.parametrize("name", HISTORIES)
def test_probability_agrees_with_quantiles(model, name):
    series = {name: draw_histories(5)[name]}
    quantiles = predict_sales(model, series, quantiles=LEVELS).iloc[0]
    margin = 1e-3 * (quantiles["q0.99"] - quantiles["q0.01"]) + 1e-6

    def compute_probability(threshold):
        return predict_sales(model, series, thresholds={"sales": threshold})["p_above"].item()

    for level in (0.01, 0.3, 0.9):
        value = quantiles[f"q{level}"]
        assert compute_probability(value + margin) <= 1 - level + 1e-6
        assert compute_probability(value - margin) >= 1 - level - 1e-6


@pytest.mark.parametrize("other_level", [40, 3e3, 1e8])
def test_small_series_among_large_is_forecast_as_alone(other_level):
    random = np.random.default_rng(1)
    small = {"small": random.poisson(0.6, 60)}
    large = {index: other_level * random.lognormal(0, 0.2, 60) for index in "abcdefghijklmnop"}
    options = {"thresholds": {"sales": 0}}
    alone = predict_sales(load_model("zero-shot"), small, **options).loc["small"]
    together = predict_sales(load_model("zero-shot"), small | large, **options).loc["small"]
    assert together["p_above"] == pytest.approx(alone["p_above"], abs=0.1)
    assert together["p_above"] == pytest.approx(1 - np.exp(-0.6), abs=0.2)
    assert together["forecast"] == pytest.approx(0.6, abs=0.35)


def test_intermittent_series_among_busier_ones_is_forecast_as_alone():
    random = np.random.default_rng(6)
    rare = {"rare": 12 * random.lognormal(0, 0.5, 60) * (random.random(60) < 0.1)}
    busy = {index: 12.0 * random.poisson(2 * (ord(index) % 4), 60) for index in "abcefgijk"}
    alone = predict_sales(load_model("zero-shot"), rare).loc["rare", "forecast"]
    together = predict_sales(load_model("zero-shot"), rare | busy).loc["rare", "forecast"]
    assert together == pytest.approx(alone, rel=0.1)
    assert together < 2.5 * rare["rare"].mean()


def test_id_with_only_zeros_is_not_certain_to_exceed_zero(model):
    series = {"closed": np.zeros(9), **{name: np.arange(90.0, 150) % 17 + 90 for name in "abcdef"}}
    forecast = predict_sales(model, series, thresholds={"sales": 0}).loc["closed"]
    assert forecast["q0.5"] == 0 and 0.02 < forecast["p_above"] < 0.35


def test_large_series_among_small_keeps_its_spread():
    random = np.random.default_rng(2)
    small = {str(index): random.normal(0, 1, 60) for index in range(200)}
    forecasts = predict_sales(load_model("zero-shot"), small | {"large": random.normal(0, 1e5, 9)})
    assert forecasts.loc["large", "q0.9"] - forecasts.loc["large", "q0.1"] > 1e5


@pytest.mark.parametrize("outlier", [9999, -999, 1e9])
@pytest.mark.parametrize("position", [-1, -3])
def test_lone_outlier_leaves_level_inside_interval(model, outlier, position, caplog):
    values = 110 + 3 * np.random.default_rng(3).normal(size=30)
    values[position] = outlier
    forecast = predict_sales(model, {"a": values}).loc["a"]
    assert 80 < forecast["q0.1"] < 110 < forecast["q0.9"] < 140
    assert forecast["forecast"] == pytest.approx(110, abs=10)
    assert "Ignored 1 outlier" in caplog.text


def test_recurring_negative_code_is_ignored(model, caplog):
    values = 110 + 3 * np.random.default_rng(3).normal(size=50)
    values[[-10, -6, -1]] = -999
    assert predict_sales(model, {"a": values}).loc["a", "q0.1"] > 80
    assert "Ignored 3 outliers" in caplog.text


def test_confirmed_jump_is_believed(caplog):
    values = np.random.default_rng(4).normal(5, 0.2, 40)
    values[-6:] += 300
    assert predict_sales(load_model("zero-shot"), {"a": values}).loc["a", "q0.9"] > 250
    assert "outlier" not in caplog.text


def test_outlier_is_judged_separately_for_each_origin_and_id(model):
    values = 110 + 3 * np.random.default_rng(7).normal(size=(2, 60))
    values[0, [40, 47]] = 2000
    table = build_table({"spiking": values[0], "steady": values[1]})
    origins = DAYS[[35, 42, 50]]
    together = model.predict(table, every="3d", origin=origins, mllm=False)
    for origin in origins:
        alone = model.predict(table[table["time"] < origin], every="3d", origin=origin, mllm=False)
        selected = together[together["origin"] == origin].reset_index(drop=True)
        pd.testing.assert_frame_equal(selected, alone, rtol=1e-4)


def test_falling_series_crosses_zero_in_any_unit():
    values = np.linspace(20, 0.4, 60) + np.random.default_rng(5).normal(0, 0.1, 60)
    probabilities = [
        predict_sales(load_model("zero-shot"), {"a": values + shift}, thresholds={"sales": shift})
        for shift in (0, 273.15)
    ]
    celsius, kelvin = (forecasts["p_above"].item() for forecasts in probabilities)
    assert celsius < 0.6 and celsius == pytest.approx(kelvin, abs=0.15)


@pytest.mark.parametrize("name", ["skewed", "counts", "rain", "decay"])
def test_series_with_evidence_of_bound_stays_nonnegative(name):
    values = HISTORIES[name](np.random.default_rng(6), 60)
    forecasts = predict_sales(load_model("zero-shot"), {name: values}, quantiles=[0.001])
    assert forecasts["q0.001"].item() >= 0


@pytest.mark.parametrize("row_count", [12, 25, 60])
@pytest.mark.parametrize("value", [0, 4.2])
def test_constant_series_may_change(row_count, value):
    series = {"a": np.full(row_count, value)}
    forecast = predict_sales(load_model("zero-shot"), series, thresholds={"sales": value}).loc["a"]
    assert forecast["q0.5"] == value
    assert 0.4 / row_count < forecast["p_above"] < 1.2 / row_count
