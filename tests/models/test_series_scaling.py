"""Forecasts are on each series' scale, and within each variable's bounds."""

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.config import DataConfig
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.commands import SMALL
from tests.support.tables import DAYS, build_frame, build_ids

NUMBERS = ["forecast", "q0.1", "q0.5", "q0.9"]
IDS = build_ids(10)
LEVELS = np.geomspace(0.2, 2e5, len(IDS))


@pytest.fixture(scope="module")
def table():
    random = np.random.default_rng(0)
    shape = (len(IDS), len(DAYS))
    variables = {
        "sales": LEVELS[:, None] * random.normal(1, 0.08, shape),
        "users": 50 * np.exp(0.025 * np.arange(len(DAYS))) * random.normal(1, 0.04, shape),
        "faults": random.poisson(np.geomspace(0.03, 5, len(IDS))[:, None], shape),
        "humidity": random.normal(99, 4, shape).clip(max=100),
    }
    return pd.concat(build_frame(IDS, DAYS, values, name) for name, values in variables.items())


@pytest.fixture(scope="module")
def model(table):
    settings = SMALL | {"train.epochs": 12}
    return Forecaster(history="21d", horizon="5d", mllm=False, settings=settings).fit(table)


def predict_variable(model, table, variable):
    forecasts = model.predict(table, every="1d")
    return forecasts[forecasts["variable"] == variable].set_index("id")[NUMBERS]


@pytest.mark.parametrize("history_day_count", [1, 21])
def test_forecasts_follow_series_level(model, table, history_day_count):
    recent = table[table["time"] >= DAYS[-history_day_count]]
    forecasts = predict_variable(model, recent, "sales")
    relative = forecasts.div(pd.Series(LEVELS, IDS)[forecasts.index], axis=0)
    assert relative.min(axis=None) > 0.6 and relative.max(axis=None) < 1.4
    assert (relative["q0.9"] - relative["q0.1"]).min() > 0.08


@pytest.mark.parametrize("factor", [1e-4, 1e9])
def test_forecasts_follow_level_outside_training_range(model, table, factor):
    rows = table[table["id"] == IDS[0]]
    rows = rows.assign(
        value=rows["value"].mask(rows["variable"] == "sales", rows["value"] * factor)
    )
    relative = predict_variable(model, rows, "sales") / (factor * LEVELS[0])
    assert relative.min(axis=None) > 0.6 and relative.max(axis=None) < 1.4


def test_interval_covers_growing_series(model):
    # The seeds of this small model range from 0.71 to 0.79.
    assert 0.68 < model.evaluate()["per_variable"]["users"]["coverage"] < 0.88


def test_forecasts_stay_within_bounds(model, table):
    assert predict_variable(model, table, "faults").min(axis=None) == 0
    assert predict_variable(model, table, "humidity").max(axis=None) == 100


def test_bounds_yield_to_exceeding_history(model, table):
    shifted = table.assign(
        value=table["value"] + table["variable"].map({"faults": -20, "humidity": 20})
    )
    assert predict_variable(model, shifted, "faults")["forecast"].max() < 0
    assert predict_variable(model, shifted, "humidity")["forecast"].min() > 100


def test_bounds_ignore_single_plateau_and_signed_variable():
    time = np.arange(200)
    table = pd.DataFrame(
        {"time": time, "total": time.clip(max=60), "wind": np.sin(time), "debt": -time}
    )
    bounds = load_dataset(DataConfig(history="10", horizon="2"), table).task.bounds
    assert (bounds.lower, bounds.upper) == ((None, 0, None), (0, None, None))


def test_bounds_keep_sign_of_series_beside_negative_ones():
    values = np.random.default_rng(0).poisson(1, (3, len(DAYS))) - np.array([[0], [0], [9]])
    data = load_dataset(DataConfig(history="14d", horizon="3d"), build_frame(IDS[:3], DAYS, values))
    lower = data.task.bounds.compute_query_bounds(data["test"])[:, 0]
    record = data["test"].windows["record"][data["test"].gather_queries().sample]
    np.testing.assert_array_equal(lower == 0, record < 2)
