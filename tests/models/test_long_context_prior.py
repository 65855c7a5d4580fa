import jax
import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.models.priors import cycles
from mmists_jax.models.priors.architectures import SHIPPED_WEIGHTS
from mmists_jax.models.priors.long_context.context import select_ranks
from mmists_jax.models.priors.long_context.context_prior import LongContextPrior
from mmists_jax.models.priors.long_context.copula import KERNEL_COUNT, compute_correlation
from mmists_jax.models.priors.long_context.regression import invert_matrix
from mmists_jax.models.priors.weights import read_arrays

# All tables have more than 128 rows in a context, so that the tests compile one length.
HOURS = pd.date_range("2025-03-03", periods=24 * 22, freq="h")
ORIGIN = HOURS[-24]
NOISE = np.random.default_rng(4).normal(size=len(HOURS))
QUANTILES = ["q0.1", "q0.5", "q0.9"]


def predict(table, history="21d", **options):
    model = Forecaster.load_pretrained(history=history, horizon="1d", **options)
    return model.predict(table, origin=ORIGIN, every="1h").head(24)


def build_table(values, **columns):
    return pd.DataFrame({"time": HOURS, "load": values, **columns})


@pytest.fixture
def contexts(monkeypatch):
    """Records the batches that reach the network."""
    batches = []
    run_network = LongContextPrior.run_network

    def record_batch(prior, batch):
        batches.append(batch)
        return run_network(prior, batch)

    monkeypatch.setattr(LongContextPrior, "run_network", record_batch)
    return batches


def test_weights_are_small_and_record_their_origin():
    arrays, metadata = read_arrays(SHIPPED_WEIGHTS)
    assert SHIPPED_WEIGHTS.stat().st_size < 5e6
    assert {array.dtype for array in arrays.values()} == {np.dtype(np.float16)}
    assert metadata["architecture"] == "long_context"
    assert int(metadata["series_count"]) > 0
    assert "mmists_jax.pretrain" in metadata["command"]
    assert metadata["hardware"]
    assert " /" not in str(metadata)


@pytest.mark.parametrize(
    "pattern",
    [np.where(HOURS.hour == 17, 400, 40), np.where(HOURS.day_of_week == 0, 15, 70)],
    ids=["daily spike", "weekly day off"],
)
def test_median_follows_sparse_calendar_pattern(pattern):
    forecasts = predict(build_table(pattern + NOISE))
    assert abs(forecasts["q0.5"] - pattern[-24:]).max() < 0.1 * np.ptp(pattern)


def test_clean_season_with_trend_beats_seasonal_naive():
    values = 40 + np.arange(len(HOURS)) / 100 + 7 * np.sin(HOURS.hour.to_numpy() * np.pi / 12)
    errors = predict(build_table(values + NOISE / 50))["q0.5"] - values[-24:]
    assert abs(errors).mean() < abs(values[-24:] - values[-48:-24]).mean()


@pytest.mark.parametrize(
    ("step", "horizon", "expected_count"),
    [("h", "1d", 512), ("h", "5d", 960), ("D", "7d", 1096), ("20min", "1h", 1512)],
    ids=["all slots", "eight horizons", "three years", "three weeks"],
)
def test_context_covers_horizons_and_calendar_periods(step, horizon, expected_count, contexts):
    table = pd.DataFrame({"time": pd.date_range("2001-01-01", periods=4000, freq=step)})
    table["load"] = np.arange(4000.0)
    Forecaster.load_pretrained(horizon=horizon).predict(table, every=horizon)
    values = contexts[0].series.value[0]
    assert values[-1] / values[1] == pytest.approx(expected_count, abs=6)


@pytest.mark.parametrize("error", [9000, 3e6])
def test_median_ignores_gross_error_in_newest_value(error):
    values = 30 + NOISE
    values[-25] = error
    assert abs(predict(build_table(values))["q0.5"] - 30).max() < 2


def test_forecast_scales_with_units():
    values = 20 + NOISE.cumsum() / 10 + np.sin(HOURS.hour.to_numpy() * np.pi / 12)
    expected = predict(build_table(values))[QUANTILES]
    np.testing.assert_allclose(predict(build_table(1e9 * values))[QUANTILES], 1e9 * expected, 1e-4)


def test_context_ends_at_history_window(contexts):
    predict(build_table(30 + NOISE), history="7d")
    assert contexts[0].series.mask[0].sum() == 7 * 24
    assert contexts[0].preceding_gap[0] == 0


def test_whole_past_reaches_beyond_history_window(contexts):
    pattern = np.where(HOURS.day_of_week == 0, 15, 70)
    forecasts = predict(build_table(pattern + NOISE), history="1d", context="all")
    assert contexts[0].series.mask[0].sum() == 21 * 24
    assert contexts[0].preceding_gap[0] > 1e3
    assert abs(forecasts["q0.5"] - 15).max() < 0.1 * np.ptp(pattern)


def test_whole_past_excludes_later_rows_and_other_series(contexts):
    table = build_table(30 + NOISE, id="b")
    predict(table[table["time"] < ORIGIN], history="1d", context="all")
    predict(pd.concat([build_table(5 * NOISE, id="a"), table]), history="1d", context="all")
    alone, among_others = (batch.series for batch in contexts)
    np.testing.assert_array_equal(among_others.mask[1], alone.mask[0])
    # The unit of values also depends on the table's statistics.
    expected = alone.value[0] / alone.value[0, 1]
    np.testing.assert_allclose(among_others.value[1] / among_others.value[1, 1], expected, 1e-5)


def test_growth_is_not_extrapolated_over_gap_longer_than_series():
    table = build_table(np.exp(np.arange(len(HOURS)) / 20)).head(140)
    model = Forecaster.load_pretrained(horizon="1d")
    forecasts = model.predict(table, origin=HOURS[0] + pd.Timedelta(days=60), every="1d")
    assert forecasts["forecast"].max() < 3 * table["load"].max()


IS_PROMOTED = np.random.default_rng(5).random(len(HOURS)) < 0.25
PRICE = 9 + np.random.default_rng(6).integers(4, size=len(HOURS) // 4).repeat(4).astype(float)


@pytest.mark.parametrize(
    ("plan", "effect"),
    [
        (1.0 * IS_PROMOTED, 30 * IS_PROMOTED),
        (np.where(IS_PROMOTED, 1, np.nan), 30 * IS_PROMOTED),
        (np.where(np.diff(PRICE, prepend=0) != 0, PRICE, np.nan), -12 * PRICE),
    ],
    ids=["restated level", "events", "changes of a level"],
)
def test_known_future_variable_explains_target(plan, effect):
    table = build_table(200 + effect + NOISE, plan=plan)
    errors = predict(table, known_future=["plan"])["q0.5"] - (200 + effect[-24:])
    assert abs(errors).mean() < 0.6  # the noise has a standard deviation of 1


def test_forecast_depends_on_plans_up_to_its_own_time():
    table = build_table(200 + 30 * IS_PROMOTED + NOISE, plan=1.0 * IS_PROMOTED)
    changed = table.assign(plan=table["plan"].mask(table["time"] >= HOURS[-12], 1 - table["plan"]))
    before, after = (predict(rows, known_future=["plan"])["q0.5"] for rows in (table, changed))
    np.testing.assert_array_equal(after[:12], before[:12])
    assert abs(after - before)[12:].min() > 20


def test_constant_plan_changes_no_forecast():
    table = build_table(30 + NOISE)
    forecasts = predict(table.assign(plan=7.3), known_future=["plan"])
    np.testing.assert_allclose(forecasts[QUANTILES], predict(table)[QUANTILES], 1e-4)


def test_select_ranks_keeps_newest_half_and_covers_the_rest():
    short, long = select_ranks(np.array([20, 1000]), 32)
    np.testing.assert_array_equal(short, np.arange(32))
    np.testing.assert_array_equal(long[:16], np.arange(16))
    assert (np.diff(long) > 0).all()
    assert 930 < long[-1] < 1000
    assert len(set(np.diff(long[16:]))) > 5


def test_periodogram_matches_fourier_sums():
    time, signal = np.random.default_rng(1).random((2, 40), np.float32)
    frequency = cycles.MIN_SEARCHED_FREQUENCY + cycles.FREQUENCY_STEP * np.arange(50)
    expected = abs(np.exp(2j * np.pi * np.outer(frequency, time)) @ signal) ** 2
    power = cycles.compute_periodogram(jax.device_put(time), jax.device_put(signal), 50)
    np.testing.assert_allclose(power, expected, atol=1e-3)


def test_invert_matrix_matches_numpy():
    factor = np.random.default_rng(0).normal(size=(40, 6))
    matrix = factor.T @ factor + np.eye(6)
    inverse = invert_matrix(jax.numpy.asarray(matrix))
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-7)


def test_correlation_is_positive_definite_with_unit_diagonal():
    random = np.random.default_rng(0)
    loadings = np.sqrt(random.dirichlet(np.ones(KERNEL_COUNT), size=10))
    correlation = compute_correlation(loadings, random.normal(size=10))
    np.testing.assert_allclose(np.diag(correlation), 1)
    assert np.linalg.eigvalsh(correlation).min() > 0
