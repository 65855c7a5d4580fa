"""The NumPy parts of imputation and anomaly detection."""

import numpy as np
import pytest
from scipy import stats

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import KNOT_LEVELS
from mmists_jax.data.table import Observations
from mmists_jax.inference import anomalies
from mmists_jax.inference.gap_filling import GAP_CLASSES
from mmists_jax.inference.interpolation import CrossRegression, Gaps
from mmists_jax.inference.postprocessing.gap_correction import GapCorrection, Trials
from mmists_jax.models.priors.long_context.inside_prior import MAX_INSIDE_RANK

NORMAL_KNOTS = stats.norm.ppf(KNOT_LEVELS)


def build_rows(*series):
    """One id, with a variable for each array of values, at the times 0, 1, 2 and so on."""
    variable = np.repeat(range(len(series)), [len(values) for values in series])
    time = np.concatenate([np.arange(len(values), dtype=float) for values in series])
    return Observations(variable, time, variable, np.concatenate(series).astype(float))


def compute_p_values(values, knots, **fields):
    values = np.array(values, float)
    index = np.zeros(len(values), int)
    fields = {name: np.tile(np.array(row, float), (len(values), 1)) for name, row in fields.items()}
    knots = np.tile(np.array(knots, float), (len(values), 1))
    forecasts = Forecasts(Queries(index, index, 0 * values, values), 0 * values, knots, **fields)
    return anomalies.compute_p_values(forecasts)


@pytest.mark.parametrize(
    "contexts",
    [
        *(gap_class.contexts for gap_class in GAP_CLASSES),
        anomalies.TwoSidedScoring.short_contexts,
        anomalies.TwoSidedScoring.long_contexts,
    ],
)
@pytest.mark.parametrize("row_count", [5, 130, 3000])
def test_queries_lie_where_pretraining_hides_observations(contexts, row_count):
    position = np.arange(1, row_count) + 40
    first, end = (np.full(len(position), row) for row in (40, 40 + row_count))
    later_count = contexts.find_stops(first, position, end) - position
    assert (later_count >= np.minimum(contexts.later_count, end - position)).all()
    assert later_count.max() <= min(MAX_INSIDE_RANK, contexts.length - 1)


def test_spline_is_exact_for_parabola_and_absent_for_line():
    time = np.arange(6.0)
    rows = build_rows(time**2, 3 * time)
    query_time = np.array([2.25, 2.25, 0.5])
    gaps = Gaps.locate(rows, np.array([0, 1, 1]), query_time)
    spline = gaps.interpolate(rows, query_time) + gaps.compute_bends(rows, query_time)
    np.testing.assert_allclose(spline, [2.25**2, 6.75, 1.5])


def test_gaps_do_not_span_two_series():
    rows = build_rows([1, 2], [5, 6])
    gaps = Gaps.locate(rows, np.array([0, 0, 1, 1, 2]), np.array([0.5, 1.5, -1, 0.5, 0.5]))
    assert gaps.is_inside.tolist() == [True, False, False, True, False]


def test_cross_regression_finds_related_variable_and_limits_its_errors():
    source, unrelated = np.random.default_rng(0).normal(size=(2, 600))
    faulty = np.where(np.arange(600) == 300, 1e6, source)
    rows = build_rows(7 - 2 * source, faulty, unrelated)
    is_hidden = np.isin(np.arange(len(rows)), range(10, 590, 10))
    visible = rows.select_rows(~is_hidden)
    hidden = rows.select_rows(is_hidden)
    gaps = Gaps.locate(visible, hidden.record, hidden.time)
    departure = CrossRegression.fit(visible, 3, 1).predict(visible, hidden, gaps)
    error = abs(gaps.interpolate(visible, hidden.time) + departure - hidden.value)
    assert np.median(error) < 0.1
    assert error.max() < 15


def test_correction_learns_each_variables_weights_and_spread():
    random = np.random.default_rng(1)
    variable = np.arange(4000) % 2
    terms = random.normal(size=(4000, 3))
    noise = np.where(variable, 2, 0.5) * random.normal(size=4000)
    value = terms[np.arange(4000), variable] + noise
    trials = Trials(variable, value, np.tile(NORMAL_KNOTS, (4000, 1)), terms)
    regression = CrossRegression(np.arange(2), np.zeros((2, 2)), np.zeros((2, 2)))
    correction = GapCorrection.fit(regression, [trials])
    np.testing.assert_allclose(correction.weights, [[1, 0, 0], [0, 1, 0]], atol=0.15)
    np.testing.assert_allclose(correction.spread_factor, [0.5, 2], rtol=0.1)


def test_p_values_are_two_sided_and_keep_falling_in_the_tails():
    values = [0, NORMAL_KNOTS[3], NORMAL_KNOTS[-1], -3, 5, -50, 1e6]
    p_value = compute_p_values(values, NORMAL_KNOTS)
    np.testing.assert_allclose(p_value[:3], [1, 0.2, 0.02], rtol=1e-3)
    assert (np.diff(p_value) < 0).all()
    assert p_value[-1] > 0
    shifted = compute_p_values(np.add(values, 1e9), NORMAL_KNOTS + 1e9)
    np.testing.assert_allclose(shifted, p_value, rtol=1e-3)


def test_p_values_count_whole_masses_and_grid_steps():
    assert compute_p_values([0, 4], [4] * 15).round(6).tolist() == [0, 1]
    assert compute_p_values([0], [0] * 15).tolist() == [1]
    usual, adjacent, distant = compute_p_values([36.6, 36.7, 39], [36.6] * 15, grid=[36.6, 0.1])
    assert usual == 1
    assert adjacent > 0.01 > 1e-5 > distant


def test_bursts_are_short_runs_that_return():
    calm = [1, 2, 1, 2]
    rows = build_rows([*calm, 50, 51, 50, *calm, 70, *calm, 90, 91], [*calm, *[60] * 6, *calm])
    assert np.flatnonzero(anomalies.mark_burst_continuations(rows)).tolist() == [5, 6]


def test_folds_separate_neighbours_and_weekly_repeats():
    rows = build_rows(np.arange(200))
    folds = anomalies.TwoSidedScoring().iterate_folds(rows, np.ones(200, bool))
    masks = np.array([is_hidden for _, is_hidden in folds])
    assert (masks.sum(axis=0) == 1).all()
    for lag in (1, 2, 7):
        assert not (masks[:, lag:] & masks[:, :-lag]).any()
