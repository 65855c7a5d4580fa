"""The copula's sampler, the aggregates and their calibration, on distributions built by hand."""

import dataclasses

import numpy as np
import pytest
from scipy.special import ndtr, ndtri

from mmists_jax.data.aggregation import STATISTICS
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import DEFAULT_LEVELS, KNOT_LEVELS
from mmists_jax.inference import joint as joint_module
from mmists_jax.inference.aggregates import Aggregator
from mmists_jax.inference.dependence_calibration import find_best_shift
from mmists_jax.inference.joint import JointForecasts
from mmists_jax.models.priors.long_context.copula import KERNEL_COUNT, compute_correlation
from mmists_jax.models.priors.long_context.copula_sampling import Copula, draw_normal_scores

CONSTANT = np.eye(KERNEL_COUNT)[3]
WHITE = np.eye(KERNEL_COUNT)[-1]
MIXED = np.sqrt(0.5 * CONSTANT + 0.5 * WHITE)


def build_joint(time_counts, loadings, value=None, **fields):
    """Standard normal marginals, with one series for each of `time_counts`."""
    sample = np.arange(len(time_counts)).repeat(time_counts)
    time = np.concatenate([np.arange(1.0, count + 1) for count in time_counts])
    queries = Queries(sample, 0 * sample, time, np.nan * time if value is None else value)
    knots = np.tile(ndtri(KNOT_LEVELS), (len(time), 1))
    fields = {name: np.tile(np.array(row, float), (len(time), 1)) for name, row in fields.items()}
    copula = Copula(np.tile(loadings, (len(time), 1)).astype("f"), np.log(time).astype("f"))
    return JointForecasts(Forecasts(queries, 0 * time, knots, **fields), copula)


def summarise(joint, statistic, threshold=np.nan):
    aggregator = Aggregator(STATISTICS[statistic], DEFAULT_LEVELS, np.array([threshold], float))
    return aggregator.summarise_series(joint)


def test_sampler_has_correlation_of_pretraining():
    random = np.random.default_rng(0)
    loadings = np.sqrt(random.dirichlet(np.full(KERNEL_COUNT, 0.5), (2, 12))).astype("f")
    log_lead = np.sort(random.uniform(-6, 1, (2, 12))).astype("f")
    log_lead[1] /= 10
    # With the identity as noise, the scores are a factor of their covariance.
    factors = draw_normal_scores(Copula(loadings, log_lead), lambda n: np.eye(n, dtype="f")[None])
    for factor, *arguments in zip(factors, loadings, log_lead, strict=True):
        np.testing.assert_allclose(factor @ factor.T, compute_correlation(*arguments), atol=1e-3)


def test_levels_by_query_match_shared_levels():
    fields = {"tails": [0, 0.01, 0.01, 9, 9], "grid": [0, 0.5], "bounds": [-1, np.inf]}
    marginals = build_joint([3], WHITE, **fields).marginals
    levels = np.array([[0.001, 0.6], [0.4, 0.999], [0.93, 0.2]])
    expected = [marginals.compute_quantiles(row)[0] for row in levels]
    np.testing.assert_array_equal(marginals.compute_quantiles(levels), expected)


@pytest.mark.parametrize(("loadings", "variance"), [(WHITE, 16), (MIXED, 136), (CONSTANT, 256)])
def test_sum_has_variance_of_its_copula(loadings, variance):
    joint = build_joint([16], loadings)
    expected = ndtri(DEFAULT_LEVELS)
    np.testing.assert_allclose(summarise(joint, "sum")[1][0] / variance**0.5, expected, atol=0.12)
    np.testing.assert_allclose(16 * summarise(joint, "mean")[1], summarise(joint, "sum")[1])


def test_extremes_of_independent_times_match_closed_form():
    joint = build_joint([10], WHITE)
    peak = summarise(joint, "max", 1.5)
    expected = ndtri(np.power(DEFAULT_LEVELS, 0.1))
    np.testing.assert_allclose(peak.quantiles[0], expected, atol=0.06)
    np.testing.assert_allclose(-summarise(joint, "min").quantiles[0, ::-1], expected, atol=0.06)
    assert peak.point[0] == pytest.approx(1.539, abs=0.05)
    assert peak.probability[0] == pytest.approx(1 - ndtr(1.5) ** 10, abs=0.03)


def test_any_time_risk_accumulates_events_rarer_than_one_path():
    joint = build_joint([1500], WHITE)
    threshold = joint.marginals.compute_quantiles([1 - 2e-4])[0, 0]
    expected = 1 - (1 - 2e-4) ** 1500
    assert summarise(joint, "max", threshold).probability[0] == pytest.approx(expected, abs=0.04)


def test_any_time_risk_is_at_least_that_of_one_time():
    joint = build_joint([3], CONSTANT)
    single = joint.marginals.compute_exceedance(np.full(3, 7.0))[0]
    assert 0 < single <= summarise(joint, "max", 7).probability[0] < 1e-3


@pytest.mark.parametrize("statistic", STATISTICS)
def test_statistic_of_one_time_is_its_marginal(statistic):
    joint = build_joint([1], MIXED)
    summary = summarise(joint, statistic, 0.7)
    np.testing.assert_allclose(summary.quantiles, joint.marginals.compute_quantiles(), atol=1e-12)
    assert summary.point[0] == pytest.approx(0, abs=1e-12)
    assert summary.probability[0] == pytest.approx(1 - ndtr(0.7), abs=3e-3)


def test_rounding_error_does_not_exceed_threshold():
    joint = build_joint([3], WHITE, bounds=[0.1, 0.1])
    assert summarise(joint, "sum", 0.3).probability[0] == 0
    assert summarise(joint, "sum", 0.299).probability[0] == 1


def test_aggregates_do_not_depend_on_blocks(monkeypatch):
    joint = build_joint([3, 5, 3, 1, 5], np.full(KERNEL_COUNT, KERNEL_COUNT**-0.5))
    sample = joint.marginals.queries.sample
    marginals = dataclasses.replace(joint.marginals, knots=joint.marginals.knots + sample[:, None])
    joint = JointForecasts(marginals, joint.copula)
    expected = summarise(joint, "sum").quantiles
    np.testing.assert_allclose(expected[:, 1], [0, 5, 6, 3, 20], atol=0.3)
    monkeypatch.setattr(joint_module, "BLOCK_VALUE_COUNT", 1)
    np.testing.assert_allclose(summarise(joint, "sum").quantiles, expected, atol=0.01)


@pytest.mark.parametrize(("correlation", "sign"), [(0.02, -1), (0.5, 0), (0.95, 1)])
def test_calibration_follows_dependence_of_targets(correlation, sign):
    random = np.random.default_rng(0)
    shared = correlation**0.5 * random.normal(size=(600, 1))
    value = shared + (1 - correlation) ** 0.5 * random.normal(size=(600, 12))
    assert np.sign(find_best_shift(build_joint([12] * 600, MIXED, value.ravel()))) == sign
