"""The scores of aggregates, and their last-value baseline."""

import numpy as np
import pytest
from scipy.special import expit, ndtri

from mmists_jax.evaluation.aggregate_baseline import (
    BaselineSeries,
    LastValueBaseline,
    fit_logistic_regression,
)
from mmists_jax.evaluation.aggregate_scores import SCORED_LEVELS, reduce_quantiles
from mmists_jax.evaluation.probabilities import score_probabilities

LEVELS = np.array([0.1, 0.9])


def test_auroc_counts_ties_as_half():
    scores = score_probabilities(np.array([0.1, 0.4, 0.4, 0.8]), np.array([0, 0, 1, 1], bool))
    assert scores == pytest.approx({"auroc": 3.5 / 4, "brier": (0.01 + 0.16 + 0.36 + 0.04) / 4})
    assert score_probabilities(np.array([0.1, 0.4]), np.zeros(2, bool))["auroc"] is None


def test_crps_matches_normal_closed_form():
    _, crps = reduce_quantiles(ndtri(SCORED_LEVELS)[None], np.zeros(1))
    assert crps[0] == pytest.approx((2**0.5 - 1) / np.pi**0.5, abs=1e-3)


def test_logistic_regression_recovers_coefficients():
    random = np.random.default_rng(0)
    features = np.column_stack([np.ones(20_000), random.normal(size=20_000)])
    label = random.random(20_000) < expit(features @ [-2, 3])
    np.testing.assert_allclose(fit_logistic_regression(features, label), [-2, 3], atol=0.1)


@pytest.mark.parametrize(("threshold", "expected"), [(50, [0, 1]), (1e6, [0, 0]), (-1, [1, 1])])
def test_baseline_fits_separable_and_single_classes(threshold, expected):
    last = np.arange(100.0)
    series = BaselineSeries(last, np.ones(100), last)
    probability = LastValueBaseline.fit(series, LEVELS, threshold).forecast(series)[2]
    np.testing.assert_allclose(probability[[0, -1]], expected, atol=0.03)


def test_baseline_scales_sum_by_time_count_and_fills_missing_last_value():
    reference = BaselineSeries(np.full(3, 10.0), np.full(3, 2.0), np.array([18, 22, 26.0]))
    scored = BaselineSeries(np.array([20, np.nan]), np.array([5, 1.0]), np.zeros(2))
    point, quantiles, _ = LastValueBaseline.fit(reference, LEVELS, np.nan).forecast(scored)
    np.testing.assert_allclose(point, [100, 11])
    np.testing.assert_allclose(quantiles, [[97, 113], [10.4, 13.6]])
