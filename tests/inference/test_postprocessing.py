import dataclasses
import types

import numpy as np
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import KNOT_LOGITS
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import PriorForecasts
from mmists_jax.evaluation.metrics import score_forecasts
from mmists_jax.inference.postprocessing.blending import fit_blend
from mmists_jax.inference.postprocessing.calibration import fit_calibration
from mmists_jax.inference.postprocessing.point_masses import PointMasses
from mmists_jax.inference.postprocessing.shrinkage import WindowCounter
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime.ragged import compute_offsets
from tests.support.forecasts import build_queries
from tests.support.tables import build_frame, build_ids

INDEPENDENT = types.SimpleNamespace(count_windows=lambda sample: len(np.unique(sample)))
PRIOR = types.SimpleNamespace(reads_known_future=False)


def build_dataset(values):
    table = build_frame(build_ids(len(values)), np.arange(values.shape[1]), values)
    return load_dataset(DataConfig(history="10", horizon="2", stride="2"), table)


@pytest.fixture(scope="module")
def walks():
    return build_dataset(np.random.default_rng(0).normal(size=(60, 60)).cumsum(axis=1))


def build_logistic_forecasts(queries, center=0.0):
    point = np.zeros(len(queries.time)) + center
    return Forecasts(queries, point, point[:, None] + KNOT_LOGITS)


def draw_overconfident_forecasts(count, seed):
    """The true scale grows from 1 to 2 over a horizon of 2."""
    random = np.random.default_rng(seed)
    time = random.uniform(0, 2, count)
    return build_logistic_forecasts(build_queries(random.logistic(0, 1 + time / 2), time))


def test_calibration_restores_coverage_at_each_lead_time(walks):
    calibration = fit_calibration(draw_overconfident_forecasts(6000, 0), walks.task, INDEPENDENT)
    forecasts = calibration.apply(draw_overconfident_forecasts(20_000, 1), samples=None)
    below = forecasts.queries.value[:, None] < forecasts.compute_quantiles([0.025, 0.1, 0.9, 0.975])
    for rows in (forecasts.queries.time < 0.6, forecasts.queries.time > 1.4):
        np.testing.assert_allclose(below[rows].mean(axis=0), [0.025, 0.1, 0.9, 0.975], atol=0.02)


def test_calibration_shrinks_on_few_windows(walks):
    small_sample_terms, large_sample_terms = (
        fit_calibration(draw_overconfident_forecasts(n, 0), walks.task, INDEPENDENT).terms
        for n in (4, 4000)
    )
    assert abs(small_sample_terms).max() < 0.5 * large_sample_terms.mean()


def test_window_counter_discounts_windows_of_one_id(walks):
    counter = WindowCounter(walks["all"], walks.task)
    record = walks["all"].windows["record"]
    one_for_each_id = np.unique(record, return_index=True)[1]
    assert counter.count_windows(one_for_each_id[:25]) == 25
    assert counter.count_windows(np.flatnonzero(record == 0)[:25]) == 5


def test_crps_of_logistic_distribution_matches_closed_form(walks):
    value = np.linspace(-3, 3, 50)
    scores = score_forecasts(build_logistic_forecasts(build_queries(value)), walks.task)
    expected = np.mean(value + 2 * np.log1p(np.exp(-value)) - 1) / walks.task.score_unit[0]
    assert scores["crps"] == scores["per_variable"]["load"]["crps"] == pytest.approx(expected, 0.01)
    assert scores["coverage_95"] == 1 > scores["coverage"]


def attach_prior(samples, center):
    windows = samples.windows.copy()
    windows["prior_row"] = compute_offsets(samples.count_rows("queries"))[:-1]
    knots = build_logistic_forecasts(samples.gather_queries(), center).knots
    flags = np.ones(len(knots), bool)
    hidden = np.zeros((len(knots), 0))
    prior = PriorForecasts(knots, hidden, flags * 100.0, ~flags, flags, np.zeros((len(knots), 5)))
    return dataclasses.replace(samples, windows=windows, prior=prior)


def test_blend_moves_towards_better_naive_forecast(walks):
    def fit_weights(samples):
        forecasts = build_logistic_forecasts(samples.gather_queries())
        return fit_blend(forecasts, attach_prior(samples, 0.0), INDEPENDENT, PRIOR).weights[0]

    assert fit_weights(walks["all"])[2] > 0.8
    assert fit_weights(walks["all"][20:23])[2] < 0.2


def test_blend_moves_towards_better_prior(walks):
    samples = attach_prior(walks["all"], walks["all"].gather_queries().value)
    forecasts = build_logistic_forecasts(samples.gather_queries())
    blended = fit_blend(forecasts, samples, INDEPENDENT, PRIOR).apply(forecasts, samples)
    value = forecasts.queries.value
    for center in (blended.point, blended.compute_quantiles([0.5])[:, 0]):
        assert abs(center - value).mean() < 0.05 * abs(value).mean()


def test_point_masses_capture_repeated_values_only(walks):
    settings = np.repeat(np.random.default_rng(0).integers(1, 9, (40, 3)), 20, axis=1) / 3
    for dataset, expected in ((build_dataset(settings), True), (walks, False)):
        samples = dataset["all"][dataset["all"].count_rows("history") > 8]
        last = compute_naive_forecasts(samples)[:, 0]
        forecasts = build_logistic_forecasts(samples.gather_queries(), last + 0.01)
        knots = PointMasses().apply(forecasts, samples).knots
        assert ((knots[:, 7] == last) == expected).all() and (np.diff(knots) >= 0).all()
