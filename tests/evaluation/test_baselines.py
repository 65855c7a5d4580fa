from statistics import NormalDist

import numpy as np
import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.evaluation.baselines import BaselineParameters, score_baselines
from mmists_jax.evaluation.metrics import CRPS_LEVELS
from mmists_jax.evaluation.residual_quantiles import ResidualQuantiles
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


def test_losses_approach_those_of_the_true_distribution():
    """The history mean of long, independent normal series is nearly the ideal forecast."""
    sigma = np.tile([[1], [30]], (3, 1))
    values = sigma * np.random.default_rng(0).normal(size=(6, 4000))
    table = build_frame(list("abcdef"), np.arange(4000), values)
    dataset = load_dataset(DataConfig(history="400", horizon="20"), table)
    scores = score_baselines(dataset["test"], dataset.task)
    unit = sigma.mean() / dataset.task.score_unit[0]
    normal = NormalDist()
    pinball = np.mean([normal.pdf(normal.inv_cdf(level)) for level in (0.1, 0.5, 0.9)])
    assert scores["history_mean"]["crps"] == pytest.approx(unit / np.pi**0.5, rel=0.04)
    assert scores["history_mean"]["pinball"] == pytest.approx(unit * pinball, rel=0.04)
    assert scores["last_value"]["crps"] == pytest.approx(unit * (2 / np.pi) ** 0.5, rel=0.1)


def test_each_half_takes_its_quantiles_from_the_other():
    value = np.array([1.0, 1, 1, 5, 5, -3, 7])
    residuals = ResidualQuantiles(value, np.ones(7), group=np.array([0, 0, 0, 1, 1, 1, 2]))
    crps = residuals.compute_losses(np.zeros(7))["crps"]
    # A forecast with no spread has its absolute error as its CRPS.
    assert crps[3:] == pytest.approx([4, 4, 4, 7])
    error = 1 - np.quantile([5, 5, -3], CRPS_LEVELS)
    assert crps[0] == pytest.approx(2 * np.mean((CRPS_LEVELS - (error < 0)) * error))
