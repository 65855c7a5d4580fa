import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mmists_jax import InputError
from mmists_jax.data.forecasts import Forecasts, format_quantile_column, spread_thresholds
from mmists_jax.data.levels import KNOT_LEVELS, KNOT_LOGITS, compute_logits, compute_mean
from tests.support.forecasts import build_queries

LEVELS = np.array([1e-6, 0.003, 0.01, 0.07, 0.5, 0.61, 0.99, 0.9999])
GAPS = st.lists(st.sampled_from([0, 0, 1e-3, 0.5, 40.0]), min_size=15, max_size=15)


def build_forecasts(knots, count=1, bounds=(-np.inf, np.inf)):
    knots = np.tile(knots, (count, 1)).astype(float)
    return Forecasts(
        build_queries(np.zeros(count)), knots[:, 1], knots, bounds=np.tile(bounds, (count, 1))
    )


def test_quantiles_of_logistic_distribution_are_exact_in_tails():
    forecasts = build_forecasts(3 + 2 * KNOT_LOGITS)
    np.testing.assert_allclose(
        forecasts.compute_quantiles(LEVELS)[0], 3 + 2 * compute_logits(LEVELS)
    )


def test_mean_of_exponential_distribution_is_its_scale():
    knots = -4 * np.log1p(-np.array([KNOT_LEVELS]))
    assert compute_mean(knots)[0] == pytest.approx(4, rel=0.01)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(GAPS, st.sampled_from([(-np.inf, np.inf), (0.0, 45.0)]))
def test_exceedance_is_consistent_with_quantiles(gaps, bounds):
    forecasts = build_forecasts(np.cumsum(gaps) - 1, len(LEVELS), bounds)
    quantiles = forecasts.compute_quantiles(LEVELS)[0]
    assert (np.diff(quantiles) >= 0).all()
    assert (forecasts.compute_exceedance(quantiles + 1e-9) <= 1 - LEVELS + 1e-6).all()
    assert (forecasts.compute_exceedance(quantiles - 1e-9) >= 1 - LEVELS - 1e-6).all()


def test_exceedance_excludes_mass_at_threshold():
    forecasts = build_forecasts(KNOT_LOGITS, 3, bounds=(0.0, np.inf))
    probability = forecasts.compute_exceedance(np.array([-0.1, 0, np.nan]))
    np.testing.assert_allclose(probability, [1, 0.5, np.nan])


def test_three_quantiles_reject_other_levels():
    forecasts = build_forecasts([1, 2, 3])
    assert forecasts.compute_quantiles([0.9, 0.1]).tolist() == [[3, 1]]
    with pytest.raises(InputError, match="retrain"):
        forecasts.compute_quantiles([0.1, 0.95])
    with pytest.raises(InputError, match="retrain"):
        forecasts.compute_exceedance(np.zeros(1))


def test_quantile_column_has_no_exponent():
    assert [format_quantile_column(level) for level in (0.025, 1e-5)] == ["q0.025", "q0.00001"]


def test_threshold_ignores_float32_rounding():
    thresholds = spread_thresholds({"a": 1.2, "b": 1_700_000_001}, ["a", "b", "c"])
    np.testing.assert_array_equal(thresholds, [np.float32(1.2), 1_700_000_001, np.nan])
