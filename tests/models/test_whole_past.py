"""Forecasts with no `history`, for which the prior reads each series' whole past."""

import copy

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.config import DataConfig
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.commands import SMALL
from tests.support.tables import DAYS, build_frame, build_ids

WEEK = np.array([50, 52, 54, 53, 70, 20, 15.0])


def build_weekly_table(id_count, day_count=126):
    noise = np.random.default_rng(0).normal(0, 1, (id_count, len(DAYS)))
    table = build_frame(build_ids(id_count), DAYS, np.resize(WEEK, len(DAYS)) + noise)
    return table[table["time"] < DAYS[day_count]]


def measure_error(forecasts):
    return abs(forecasts["q0.5"] - WEEK[forecasts["time"].dt.day_of_week]).mean()


def test_zero_shot_needs_no_history():
    forecasts = Forecaster.load_pretrained(horizon="7d").predict(build_weekly_table(1), every="1d")
    assert measure_error(forecasts) < 4
    assert (forecasts["history_count"] == 126).all()


@pytest.mark.parametrize("context", ["history", "all"])
def test_given_history_is_limit_unless_context_is_all(context):
    table = build_weekly_table(1)
    model = Forecaster.load_pretrained(history="2d", horizon="7d", context=context)
    forecasts = model.predict(table, every="1d")
    assert (measure_error(forecasts) < 4) == (context == "all")


def test_whole_past_ignores_later_rows():
    table = build_weekly_table(2)
    model = Forecaster.load_pretrained(horizon="7d")
    expected = model.predict(table[table["time"] < DAYS[100]], every="1d", origin=DAYS[100])
    pd.testing.assert_frame_equal(model.predict(table, every="1d", origin=DAYS[100]), expected)


@pytest.mark.parametrize(("horizon", "expected_days"), [("1d", 8), ("4d", 16), ("10d", 30)])
def test_window_is_chosen_from_sampling_rate(horizon, expected_days):
    task = load_dataset(DataConfig(horizon=horizon), build_weekly_table(2)).task
    assert task.history == expected_days * 86400 and task.reads_whole_past


@pytest.mark.slow
def test_fit_and_warm_start_need_no_history(tmp_path):
    model = Forecaster(horizon="7d", mllm=False, settings=SMALL).fit(build_weekly_table(3))
    assert "history='21d'" in repr(model) and model.evaluate()["skill"] < 0.05
    copy.copy(model).fit(build_weekly_table(3, 133), warm_start=True).save(tmp_path / "run")
    loaded = Forecaster.load(tmp_path / "run")
    assert measure_error(loaded.predict(build_weekly_table(3, 133), every="1d")) < 3
