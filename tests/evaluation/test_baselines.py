import numpy as np
import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.evaluation.baselines import BaselineParameters, score_baselines
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.tables import DAYS, build_frame


def score_table(table, **options):
    dataset = load_dataset(DataConfig(**options), table)
    parameters = BaselineParameters.fit(dataset["val"], dataset.task)
    scores = score_baselines(dataset["test"], dataset.task, parameters)
    return parameters, {name: baseline["mse"] for name, baseline in scores.items()}


def test_seasonal_naive_finds_week_beyond_history():
    table = build_frame(["a", "b"], DAYS, DAYS.day_of_week**2)
    parameters, errors = score_table(table, history="3d", horizon="10d", stride="3d")
    assert parameters.period == (7 * 86400,)
    assert errors["seasonal_naive"] == 0 < errors["last_value"]


def test_seasonal_naive_uses_no_row_after_origin():
    _, errors = score_table(build_frame(list("abcdef"), DAYS), history="14d", horizon="14d")
    assert errors["seasonal_naive"] == pytest.approx(2, rel=0.25)


def test_smoothing_beats_both_extremes_on_noisy_walk():
    random = np.random.default_rng(0)
    time = np.sort(random.uniform(0, 5000, 5000))
    value = random.normal(size=5000).cumsum() + random.normal(0, 3, 5000)
    _, errors = score_table(pd.DataFrame({"time": time, "x": value}), history="200", horizon="2")
    assert "seasonal_naive" not in errors
    assert errors["exponential_smoothing"] < 0.85 * min(
        errors["last_value"], errors["history_mean"]
    )
