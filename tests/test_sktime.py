"""The sktime forecaster gives `Forecaster`'s numbers, and passes sktime's own checks."""

import numpy as np
import pandas as pd
import pytest
from sktime.utils import check_estimator

from mmists_jax import Forecaster, InputError
from mmists_jax.sktime import MmistsForecaster
from tests.support.commands import SMALL
from tests.support.tables import DAYS, build_frame, build_ids


def test_panel_with_exogenous_data_matches_forecaster():
    random = np.random.default_rng(0)
    ids = ["north", "east"]
    price = random.integers(1, 4, (2, 23)) * 1.0
    prices = build_frame(ids, DAYS[:23], price, "price")
    sales = build_frame(
        ids, DAYS[:20], 90 - 20 * price[:, :20] + random.normal(0, 1, (2, 20)), "sales"
    )
    direct = Forecaster.load_pretrained(horizon="3d", known_future=["price"])
    expected = direct.predict(pd.concat([sales, prices]), every="1d", quantiles=[0.2, 0.9])
    expected = expected.set_index(["id", "time"])

    y, X = (
        table.pivot(index=["id", "time"], columns="variable", values="value")
        for table in (sales, prices)
    )
    future = X.drop(y.index)
    model = MmistsForecaster().fit(y, X.loc[y.index], fh=[1, 2, 3])
    forecasts = model.predict(X=future)
    np.testing.assert_allclose(
        forecasts["sales"], expected.loc[forecasts.index, "forecast"], rtol=1e-5
    )
    quantiles = model.predict_quantiles([1, 2, 3], future, alpha=[0.9, 0.2])
    np.testing.assert_allclose(
        quantiles["sales", 0.2], expected.loc[quantiles.index, "q0.2"], rtol=1e-5
    )
    assert (model.predict([1, 2, 3], future + 1) < forecasts).all(axis=None)


def test_update_moves_history_and_cutoff():
    months = pd.period_range("2020-01", periods=24, freq="M")
    y = pd.Series(np.random.default_rng(0).normal(10, 1, 24) + 6 * (months.year > 2020), months)
    updated = MmistsForecaster().fit(y[:12]).update(y[12:])
    pd.testing.assert_series_equal(
        updated.predict([1, 2]), MmistsForecaster().fit(y).predict([1, 2])
    )


def test_training_needs_horizon():
    with pytest.raises(InputError, match="needs horizon="):
        MmistsForecaster(train=True).fit(pd.Series(np.arange(50.0)))


@pytest.mark.slow
def test_trained_model_reaches_longer_months_after_update():
    months = pd.period_range("2015-01", "2021-03", freq="M")
    y = build_frame(build_ids(4), months).pivot(
        index=["id", "time"], columns="variable", values="value"
    )
    is_known = y.index.get_level_values("time") <= "2021-02"
    settings = SMALL | {"train.epochs": 1, "model.prior": False}
    model = MmistsForecaster(train=True, settings=settings).fit(y[is_known], fh=[1])
    forecasts = model.update(y[~is_known], update_params=False).predict()
    assert list(forecasts.index) == [(name, months[-1] + 1) for name in build_ids(4)]
    assert forecasts["load"].between(40, 60).all()
    assert "trained for 1 epoch" in repr(model.forecaster_)
    assert model.get_params()["settings"] == SMALL | {"train.epochs": 1, "model.prior": False}


@pytest.mark.slow
def test_passes_sktime_checks():
    # These repeat other checks for many index types and horizons, which takes minutes.
    excluded = ["test_predict_time_index", "test_predict_interval"]
    excluded += ["test_update_predict_predicted_index", "test_multiprocessing_idempotent"]
    results = check_estimator(MmistsForecaster(), tests_to_exclude=excluded, verbose=False)
    assert len(results) > 100
    assert {name: result for name, result in results.items() if result != "PASSED"} == {}
