"""`impute`, `detect_anomalies` and `compute_embeddings`, from Python and as commands.

The quick tests have at most 32 rows in a series, so that they compile one shape.
"""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.reporting.anomaly_figure import draw_anomalies
from tests.support.commands import call_main
from tests.support.tables import HOURS, build_dosed_table, build_frame, build_ids

TESTS = Path(__file__).parent
TIMES = HOURS[:30]
KEYS = ["id", "time", "variable"]
QUANTILES = ["q0.1", "q0.5", "q0.9"]


@pytest.fixture(scope="module")
def model():
    return Forecaster.load_pretrained(horizon="6h")


def build_walks(id_count, seed=0):
    steps = np.random.default_rng(seed).normal(size=(id_count, len(TIMES)))
    return build_frame(build_ids(id_count), TIMES, 100 + steps.cumsum(axis=1))


def test_imputation_uses_both_sides_and_keeps_query_order():
    table = build_walks(20)
    is_hidden = table["time"].isin(TIMES[[5, 13, 14, 22]])
    hidden = table[is_hidden].sample(frac=1, random_state=0).reset_index(drop=True)
    result = Forecaster.load_pretrained().impute(table[~is_hidden], at=hidden[KEYS])
    pd.testing.assert_frame_equal(result[KEYS], hidden[KEYS], check_dtype=False)
    # The previous value alone has a mean error of about 0.9.
    assert (result["q0.5"] - hidden["value"]).abs().mean() < 0.72
    assert 0.68 < hidden["value"].between(result["q0.1"], result["q0.9"]).mean() < 0.92
    assert (result["history_count"] == 26).all()


def test_imputation_uses_other_variables(model):
    load = build_frame(build_ids(10), TIMES)
    heat = load.assign(variable="heat", value=3 * load["value"] + 7)
    is_hidden = load["time"] == TIMES[11]
    result = model.impute(pd.concat([load[~is_hidden], heat]), at=load[is_hidden][KEYS])
    assert abs(result["q0.5"] - load["value"][is_hidden].to_numpy()).mean() < 1.5  # of 4


def test_grid_covers_each_id_and_returns_observed_values(model):
    table = build_walks(2).drop([0, 1, 7, 40, 59])
    result = model.impute(table, every="1h", thresholds={"load": 100}, quantiles=[0.05, 0.95])
    assert result["time"].tolist() == [*TIMES[2:], *TIMES[:-1]]
    observed = result[result["is_observed"]]
    for name in ("forecast", "q0.05", "q0.95"):
        assert observed[name].tolist() == table["value"].tolist()
    assert observed["p_above"].tolist() == (table["value"] > 100).tolist()
    missing = result[~result["is_observed"]]
    assert (missing["q0.05"] < missing["q0.95"]).tolist() == [True, True]
    alone = model.impute(table, at=missing[KEYS].tail(1))
    assert alone["forecast"].item() == pytest.approx(missing["forecast"].iloc[-1])


@pytest.mark.parametrize(
    ("times", "every"),
    [
        (pd.date_range("2025-03-24", periods=12, tz="Europe/Berlin"), "1d"),
        (pd.date_range("2025-03-24", periods=12, tz="Europe/Berlin").astype(str), "1d"),
        (pd.date_range("2024-11-30", periods=12, freq="ME"), "1mo"),
        (pd.bdate_range("2025-03-05", periods=12), "B"),
        (np.round(0.3 + np.arange(12) / 10, 1), 0.1),
    ],
    ids=["zone", "offsets", "month ends", "business days", "decimals"],
)
def test_grid_matches_regular_rows(times, every):
    table = pd.DataFrame({"time": times, "load": np.arange(12.0)}).drop(9)
    result = Forecaster.load_pretrained().impute(table, every=every)
    assert result["is_observed"].tolist() == [index != 9 for index in range(12)]
    assert result["forecast"][9] == pytest.approx(9, abs=0.5)


def test_imputation_keeps_counts_and_constants_and_ignores_gross_errors(model):
    counts = np.random.default_rng(2).poisson(1, (3, len(TIMES)))
    faulty = build_walks(3)
    faulty.loc[19, "value"] = -9999
    parts = [build_frame(build_ids(3), TIMES, x, name) for name, x in [("n", counts), ("set", 4.5)]]
    table = pd.concat([*parts, faulty]).drop(20)
    result = model.impute(table, every="1h").query("not is_observed").set_index("variable")
    assert (result.loc["set", QUANTILES] == 4.5).all()
    assert set(result.loc["n", QUANTILES]) <= {0, 1, 2, 3, 4}
    assert result.loc["load", "q0.5"] == pytest.approx(faulty["value"][21], abs=5)


def test_imputation_answers_outside_series_and_for_new_ids(model):
    table = build_walks(4)
    hour = pd.Timedelta("1h")
    times = [TIMES[0] - hour, TIMES[-1] + hour, TIMES[3]]
    result = model.impute(table, at=pd.DataFrame({"id": ["unit-00"] * 2 + ["new"], "time": times}))
    expected = [table["value"][0], table["value"][29], table["value"].median()]
    np.testing.assert_allclose(result["q0.5"], expected, atol=3)
    assert result["history_count"].tolist() == [30, 30, 0]


@pytest.mark.parametrize("causal", [False, True])
def test_errors_are_flagged_and_their_neighbours_are_not(model, causal):
    table = build_walks(8)
    clean = table["value"].copy()
    errors = [15, 50, 80, 110]
    table.loc[errors, "value"] += [15, -15, 1e5, -1100]
    result = model.detect_anomalies(table, causal=causal, significance=0.002)
    pd.testing.assert_frame_equal(result[[*KEYS, "value"]], table, check_dtype=False)
    nearby = np.add.outer(errors, range(-2, 3)).ravel()
    assert nearby[result["is_anomaly"][nearby]].tolist() == errors
    assert (result["expected"] - clean)[nearby].abs().max() < 4


def test_burst_of_errors_is_flagged_whole(model):
    table = build_walks(3)
    table.loc[40:42, "value"] = 0
    result = model.detect_anomalies(table, significance=0.001)
    assert result.index[result["is_anomaly"]].tolist() == [40, 41, 42]


def test_reading_is_judged_without_itself(model):
    table = build_walks(2)
    results = []
    for change in (10, -25):
        changed = table.assign(value=table["value"] + change * (table.index == 12))
        results.append(model.detect_anomalies(changed).loc[12])
    assert results[0]["expected"] == pytest.approx(results[1]["expected"])
    assert results[0]["p_value"] > results[1]["p_value"]


@pytest.mark.parametrize("causal", [False, True])
def test_p_values_of_clean_data_are_about_uniform(model, causal):
    p_value = model.detect_anomalies(build_walks(30, seed=3), causal=causal)["p_value"].dropna()
    assert 0.42 < (p_value < 0.5).mean() < 0.58
    assert 0.06 < (p_value < 0.1).mean() < 0.14
    assert (p_value < 0.01).mean() < 0.025


@pytest.mark.parametrize("causal", [False, True])
def test_discrete_series_are_flagged_only_at_real_errors(model, causal):
    random = np.random.default_rng(5)
    shape = 3, len(TIMES)
    series = {
        "constant": np.full(shape, 7.0),
        "count": random.poisson(0.6, shape) * 1.0,
        "rounded": random.normal(36.6, 0.05, shape).round(1),
        "zero": np.zeros(shape),
    }
    for values in series.values():
        values[1, 25] = 90
    table = pd.concat([build_frame(build_ids(3), TIMES, x, name) for name, x in series.items()])
    result = model.detect_anomalies(table, causal=causal, significance=0.001)
    assert result["value"][result["is_anomaly"]].tolist() == [90] * 4


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("values", [[5], [5, 9], [5, 5, 8], [0, 0, 3, 1], [100, 100.1, 103]])
def test_very_short_series_has_no_anomaly(model, values, causal):
    table = pd.DataFrame({"time": TIMES[: len(values)], "load": values})
    result = model.detect_anomalies(table, causal=causal)
    assert result["value"].tolist() == values
    assert not result["is_anomaly"].any()
    assert result["p_value"].notna().any() == (len(values) > 3)


def test_causal_readings_are_not_judged_before_any_step_is_known(model):
    start = np.random.default_rng(0).normal(40, 0.3, (10, 1))
    table = build_frame(build_ids(10), TIMES[:2], start + np.array([[0, 9]]))
    assert model.detect_anomalies(table, causal=True)["p_value"].isna().all()
    assert model.detect_anomalies(table)["p_value"].notna().all()


def test_causal_results_ignore_later_rows(model):
    table = pd.concat([build_walks(3), build_walks(3, seed=1).assign(variable="flow")])
    table.loc[[11, 19, 20, 52], "value"] *= 3
    early = model.detect_anomalies(table[table["time"] < TIMES[20]], causal=True)
    whole = model.detect_anomalies(table, causal=True)
    assert early["is_anomaly"].sum() >= 4
    pd.testing.assert_frame_equal(early, whole[whole["time"] < TIMES[20]].reset_index(drop=True))


def test_figure_keeps_scale_despite_gross_error(model):
    table = build_walks(6)
    table.loc[165, "value"] = 1e6
    figure = draw_anomalies(model.detect_anomalies(table, significance=1e-4), model.config.data)
    first = figure.axes[0]
    assert first.get_title("left") == "unit-05, load"
    assert first.get_ylim()[1] < 200
    assert [text.get_text() for text in first.texts] == ["1e+06"]


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("impute", {}, "either at= or every="),
        ("impute", {"every": "1h", "variables": "lode"}, "variables= is 'lode'"),
        ("impute", {"every": "1h", "thresholds": {"lode": 1}}, "a threshold names 'lode'"),
        ("impute", {"every": "1us"}, "give a longer every="),
        ("impute", {"every": "YS"}, "no time within"),
        ("detect_anomalies", {"significance": 5}, "significance= is 5"),
        ("detect_anomalies", {"causal": True}, "needs horizon="),
        ("compute_embeddings", {}, "needs horizon="),
    ],
)
def test_bad_arguments_are_named(method, options, message):
    with pytest.raises(InputError, match=message):
        getattr(Forecaster.load_pretrained(), method)(build_walks(1), **options)


def test_event_sums_are_examined_and_not_imputed():
    counts = np.where(np.arange(28) == 20, 60, np.random.default_rng(0).poisson(4, 28))
    days = pd.date_range("2025-02-01 09:00", periods=28)
    table = pd.DataFrame({"time": days.repeat(counts), "sales": 1.0})
    model = Forecaster.load_pretrained(events=["sales"], event_interval="1d")
    readings = model.detect_anomalies(table, significance=0.001)
    assert readings["value"][readings["is_anomaly"]].tolist() == [60]
    with pytest.raises(InputError, match="have no gaps"):
        model.impute(table, every="1d")


def test_fitted_embeddings_have_fixed_columns_and_ignore_later_rows(fitted, vitals):
    origins = vitals.groupby("id")["time"].median().head(5).rename("origin")
    table = vitals[vitals["id"].isin(origins.index)]
    whole = fitted.compute_embeddings(table, origin=origins, mllm=False)
    past = table[table["time"] < table["id"].map(origins)]
    pd.testing.assert_frame_equal(
        fitted.compute_embeddings(past, origin=origins, mllm=False), whole
    )
    assert whole["id"].tolist() == origins.index.tolist()
    assert whole["heart_rate_level"].std() > 1

    one_variable = past.query("variable == 'heart_rate'")
    with_new = pd.concat([one_variable, one_variable.assign(variable="new")])
    partial = fitted.compute_embeddings(with_new, mllm=False)
    assert partial.columns.tolist() == whole.columns.tolist()
    assert np.isfinite(partial.iloc[:, 2:]).all(axis=None)


def test_run_without_prior_uses_shipped_prior():
    model = Forecaster.load(TESTS / "format_1" / "run")
    table = pd.read_csv(TESTS / "format_1" / "generated_vitals.csv")
    table = table.groupby(["id", "variable"]).head(20)
    heart_rate = table[table["variable"] == "heart_rate"]
    row = heart_rate.index[8]
    table = pd.concat([table, heart_rate.assign(variable="new").set_axis(-1 - heart_rate.index)])
    imputed = model.impute(table.drop([row, -1 - row]), at=table.loc[[row, -1 - row], KEYS])
    np.testing.assert_allclose(imputed["q0.5"], table["value"][row], atol=10)
    table.loc[row, "value"] = 400
    readings = model.detect_anomalies(table, variables="heart_rate")
    assert readings["value"][readings["p_value"].idxmin()] == 400


def test_commands_write_what_python_returns(model, tmp_path):
    table = build_walks(2).drop(7)
    table.to_parquet(tmp_path / "table.parquet")
    out = tmp_path / "out.parquet"
    source = ["--pretrained", "--data", tmp_path / "table.parquet", "--out", out]
    call_main("mmists_jax.impute", *source, "--every", "30min", "--quantiles", "0.3")
    expected = model.impute(table, every="30min", quantiles=[0.3])
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected, check_dtype=False)

    figure = tmp_path / "figure.svg"
    options = ["--causal", "--horizon", "6h", "--significance", "0.2", "--plot", figure]
    call_main("mmists_jax.anomalies", *source, *options)
    expected = model.detect_anomalies(table, causal=True, significance=0.2)
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected, check_dtype=False)
    assert "unit-01, load" in figure.read_text()

    with pytest.raises(InputError, match="input"):
        call_main("mmists_jax.anomalies", *source, "--out", tmp_path / "table.parquet")


@pytest.mark.slow
def test_embeddings_command_works_zero_shot_and_without_prior(tmp_path):
    table = TESTS / "format_1" / "generated_vitals.csv"
    out = tmp_path / "out.csv"
    for model in (["--pretrained", "--horizon", "6h"], ["--run", TESTS / "format_1" / "run"]):
        arguments = "embeddings", *model, "--no-mllm", "--data", table, "--out", out
        call_main("mmists_jax.__main__", *arguments)
        result = pd.read_csv(out)
        assert result["id"].tolist() == sorted(set(pd.read_csv(table)["id"]))
        assert (result.filter(like="state_").std() > 0).all()


@pytest.mark.slow
def test_planned_rows_inform_gaps_but_not_earlier_embeddings():
    table, _ = build_dosed_table(id_count=4, hour_count=30)
    model = Forecaster.load_pretrained(horizon="6h", known_future=["dose"])
    dose = table[(table["variable"] == "dose") & (table["time"] > TIMES[15])].iloc[0]
    whole = model.compute_embeddings(table, origin=dose["time"])
    past = model.compute_embeddings(table[table["time"] < dose["time"]], origin=dose["time"])
    pd.testing.assert_frame_equal(whole, past)

    readings = model.detect_anomalies(table, causal=True, variables="level")
    ignoring = Forecaster.load_pretrained(horizon="6h").detect_anomalies(
        table, causal=True, variables="level"
    )
    errors = [(x["expected"] - x["value"]).abs().mean() for x in (readings, ignoring)]
    assert errors[0] < 0.9 * errors[1]


@pytest.mark.slow
def test_long_series_has_gaps_filled_and_errors_found_anywhere(model):
    time = pd.date_range("2025-01-01", periods=24 * 45, freq="h")
    noise = np.random.default_rng(6).normal(0, 0.5, len(time))
    load = 50 + 10 * np.sin(time.hour / 24 * 2 * np.pi) + 30 * (time.hour == 17) + noise
    table = pd.DataFrame({"time": time, "load": load})
    gaps = np.add.outer([60, 500, 1000], range(12)).ravel()
    imputed = model.impute(table.drop(gaps), every="1h")
    assert (imputed["q0.5"] - table["load"])[gaps].abs().median() < 2

    errors = [3, 400, 1075]
    table.loc[errors, "load"] -= 25
    readings = model.detect_anomalies(table, significance=0.001)
    assert readings["is_anomaly"][errors].all()
    assert readings["is_anomaly"].sum() < 8  # and so not the 45 daily spikes
