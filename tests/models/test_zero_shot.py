import pickle

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.models.priors.architectures import SHIPPED_WEIGHTS
from mmists_jax.models.priors.weights import read_arrays, write_arrays
from tests.support.commands import SMALL, assert_fails, run_command
from tests.support.tables import build_frame, build_ids

HOURS = pd.date_range("2025-05-05", periods=24 * 12, freq="h")
ORIGIN = HOURS[24 * 9]
COLUMNS = ["forecast", "q0.1", "q0.5", "q0.9"]
TASK = {"history": "3d", "horizon": "1d"}


def compute_cycle(times):
    return 50 + 10 * np.sin(2 * np.pi * pd.DatetimeIndex(times).hour.to_numpy() / 24)


@pytest.fixture(scope="module")
def table():
    noise = np.random.default_rng(0).normal(0, 1, (4, len(HOURS)))
    return build_frame(build_ids(4), HOURS, compute_cycle(HOURS) + noise).sample(
        frac=0.7, random_state=0
    )


def predict_zero_shot(table, **options):
    return Forecaster.load_pretrained(**TASK).predict(table, every="1h", **options)


def test_zero_shot_continues_daily_cycle(table):
    forecasts = predict_zero_shot(table, origin=ORIGIN)
    assert np.sqrt(np.mean((forecasts["forecast"] - compute_cycle(forecasts["time"])) ** 2)) < 2
    assert 1.5 < (forecasts["q0.9"] - forecasts["q0.1"]).mean() < 10  # without the cycle, 19


def test_zero_shot_ignores_rows_from_origin_on(table):
    altered = table.assign(value=table["value"].mask(table["time"] >= ORIGIN, -1e6))
    expected = predict_zero_shot(table[table["time"] < ORIGIN], origin=ORIGIN)
    pd.testing.assert_frame_equal(
        predict_zero_shot(altered, origin=ORIGIN), expected, check_exact=True
    )


def test_zero_shot_ignores_later_rows_of_other_ids(table):
    rows = table[(table["id"] != "unit-00") | (table["time"] < ORIGIN)]
    altered = rows.assign(value=rows["value"].mask(rows["time"] >= ORIGIN, -1e6))
    first, second = (predict_zero_shot(one).query("id == 'unit-00'") for one in (rows, altered))
    pd.testing.assert_frame_equal(first, second, check_exact=True)


@pytest.mark.parametrize("factor", [1e-9, 1e11])
def test_zero_shot_scales_with_units(table, factor):
    scaled = predict_zero_shot(table.assign(value=table["value"] * factor))
    np.testing.assert_allclose(
        scaled[COLUMNS] / factor, predict_zero_shot(table)[COLUMNS], rtol=1e-4
    )


def test_zero_shot_subsamples_long_history():
    minutes = pd.date_range("2025-05-05", periods=3 * 1440, freq="min")
    noise = np.random.default_rng(0).normal(0, 1, len(minutes))
    forecasts = predict_zero_shot(build_frame(["a"], minutes, compute_cycle(minutes) + noise))
    assert np.corrcoef(forecasts["forecast"], compute_cycle(forecasts["time"]))[0, 1] > 0.8


def test_zero_shot_leaves_variable_without_past_empty(table, caplog):
    later = table[table["time"] >= ORIGIN].assign(variable="new")
    forecasts = predict_zero_shot(pd.concat([table, later]), origin=ORIGIN, thresholds={"new": 1})
    assert (forecasts["forecast"].isna() == (forecasts["variable"] == "new")).all()
    assert forecasts["p_above"].isna().all() and "'new' are empty" in caplog.text


def test_zero_shot_is_uncertain_after_first_rows():
    forecasts = predict_zero_shot(build_frame(build_ids(80), HOURS[:1]))  # noise of deviation 5
    assert (forecasts["q0.9"] - forecasts["q0.1"]).median() > 5


def test_zero_shot_median_resists_outlier():
    forecasts = predict_zero_shot(build_frame(["a"], HOURS[:25], [78, 82, 80, 85] * 6 + [-999]))
    assert forecasts["q0.5"].between(70, 90).all()


def test_zero_shot_mean_stays_near_single_row():
    assert predict_zero_shot(build_frame(["a"], HOURS[:1], 37))["forecast"].between(35, 39).all()


def test_exceedance_of_counts_matches_frequency():
    counts = np.random.default_rng(0).poisson(1, (6, 72))
    forecasts = predict_zero_shot(
        build_frame(build_ids(6), HOURS[:72], counts), thresholds={"load": 1}
    )
    assert forecasts["p_above"].mean() == pytest.approx((counts > 1).mean(), abs=0.08)


def test_zero_shot_keeps_mass_at_zero():
    random = np.random.default_rng(0)
    rain = random.exponential(3, (3, len(HOURS))) * (random.random((3, len(HOURS))) < 0.25)
    forecasts = predict_zero_shot(build_frame(build_ids(3), HOURS, rain), thresholds={"load": 0})
    assert (forecasts[["q0.1", "q0.5"]] == 0).all(axis=None)
    assert 0.15 < forecasts["p_above"].mean() < 0.45


def test_run_without_epochs_equals_pretrained(table, tmp_path):
    Forecaster(settings={"train.epochs": 0}, **TASK).fit(table).save(tmp_path / "run")
    model = Forecaster.load(tmp_path / "run")
    pd.testing.assert_frame_equal(model.predict(table, every="1h"), predict_zero_shot(table))
    assert model.evaluate(table)["skill"] < 0.2
    model.report(tmp_path / "report.html", table)
    assert "with no training" in (tmp_path / "report.html").read_text()


def test_pretrained_forecaster_pickles_and_fits(table):
    model = pickle.loads(pickle.dumps(Forecaster.load_pretrained(settings=SMALL, **TASK)))
    pd.testing.assert_frame_equal(model.predict(table, every="1h"), predict_zero_shot(table))
    with pytest.raises(InputError, match="give it a table"):
        model.evaluate()
    assert model.fit(table).evaluate()["skill"] < 0.2


def test_run_keeps_copy_of_prior(table, tmp_path):
    arrays, metadata = read_arrays(SHIPPED_WEIGHTS)
    weights = tmp_path / "custom.safetensors"
    bias = arrays["head.linear.bias"].copy()
    bias[0] += 1  # the shift of all knots
    write_arrays(weights, arrays | {"head.linear.bias": bias}, metadata)
    settings = {"train.epochs": 0, "model.prior_weights": weights}
    Forecaster(settings=settings, **TASK).fit(table, run=tmp_path / "run")
    write_arrays(weights, arrays, metadata)
    with pytest.raises(InputError, match="the prior's weights differ"):
        Forecaster(settings=settings, **TASK).fit(table, run=tmp_path / "run")
    weights.unlink()
    forecasts = Forecaster.load(tmp_path / "run").predict(table, every="1h")
    assert (forecasts["q0.9"] > predict_zero_shot(table)["q0.9"]).all()
    (tmp_path / "run/prior.safetensors").write_text("truncated")
    with pytest.raises(InputError, match="cannot be read as the prior's weights"):
        Forecaster.load(tmp_path / "run")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"quantiles": [0.5, 1]}, "strictly between 0 and 1"),
        ({"quantiles": [float("nan")]}, "strictly between 0 and 1"),
        ({"thresholds": {"lod": 2}}, "the targets are 'load'"),
        ({"thresholds": {"load": "high"}}, "a finite number"),
    ],
)
def test_predict_rejects_bad_output_options(table, options, message):
    with pytest.raises(InputError, match=message):
        predict_zero_shot(table, **options)


def test_predict_command_forecasts_zero_shot(table, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    command = ["mmists_jax.predict", "--pretrained", "--data", "table.csv", "--every", "1h"]
    command += ["--out", "out.csv", "--quantiles", "0.975", "0.025", "--threshold", "load=55"]
    assert_fails(run_command(*command, cwd=tmp_path), "needs --horizon")
    result = run_command(*command, "--history", "3d", "--horizon", "1d", cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    written = pd.read_csv(tmp_path / "out.csv").iloc[:, 3:7]
    assert list(written) == ["forecast", "q0.025", "q0.975", "p_above"]
    expected = predict_zero_shot(table, quantiles=[0.025, 0.975], thresholds={"load": 55})
    np.testing.assert_allclose(written, expected.iloc[:, 3:7], rtol=1e-4, atol=1e-6)
