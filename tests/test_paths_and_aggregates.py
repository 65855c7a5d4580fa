"""`sample_paths`, `predict_aggregate` and `evaluate(aggregate=...)`, as users call them."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.inference import joint_prediction
from mmists_jax.inference.assembly import PERSISTENCE_SHIFT
from mmists_jax.runs.aggregate_scoring import select_reference_samples
from mmists_jax.runtime import chunks
from mmists_jax.training.warm_start import inherit_postprocessing
from tests.support.commands import call_main
from tests.support.tables import DAYS, build_frame, build_ids

QUANTILES = ["q0.1", "q0.5", "q0.9"]
SERIES = ["id", "origin", "variable"]


@pytest.fixture(scope="module")
def model():
    return Forecaster.load_pretrained(horizon="6d")


@pytest.fixture(scope="module")
def table():
    """A random walk, white noise, and counts that are mostly 0."""
    random = np.random.default_rng(1)
    shape = 6, 30
    values = {
        "walk": random.normal(size=shape).cumsum(axis=1),
        "noise": random.normal(size=shape),
        "count": random.poisson(0.4, shape) * 1.0,
    }
    frames = [build_frame(build_ids(6), DAYS[:30], x, name) for name, x in values.items()]
    return pd.concat(frames, ignore_index=True)


def assert_paths_have_quantiles(paths, forecasts):
    values = paths["value"].to_numpy().reshape(len(forecasts), -1)
    keys = paths.loc[paths["path"] == 0, ["time", *SERIES]].reset_index(drop=True)
    pd.testing.assert_frame_equal(keys, forecasts[["time", *SERIES]])
    for name, level in zip(QUANTILES, (0.1, 0.5, 0.9), strict=True):
        quantile = forecasts[[name]].to_numpy()
        assert (values < quantile).mean(axis=1).max() < level + 0.05
        assert (values <= quantile).mean(axis=1).min() > level - 0.05


def test_paths_have_marginals_of_predict(model, table):
    paths = model.sample_paths(table, every="1d", path_count=2000)
    forecasts = model.predict(table, every="1d", thresholds={"count": 0})
    assert_paths_have_quantiles(paths, forecasts)
    counts = paths.loc[paths["variable"] == "count", "value"].to_numpy().reshape(-1, 2000)
    assert counts.min() == 0
    np.testing.assert_allclose((counts > 0).mean(axis=1), forecasts["p_above"].dropna(), atol=0.05)


def test_times_are_dependent_and_series_are_not(model, table):
    paths = model.sample_paths(table, every="1d", path_count=1000)
    paths = paths[paths["time"] >= DAYS[34]]
    wide = paths.pivot(index="path", columns=["variable", "id", "time"], values="value")
    walk, noise = (np.diag(wide[x].corr("spearman"), 1)[::2].mean() for x in ("walk", "noise"))
    assert walk > 0.6 and noise < walk - 0.25
    across = wide.xs(DAYS[35], axis=1, level="time").corr("spearman").to_numpy()
    assert abs(np.triu(across, 1)).max() < 0.15


def test_paths_depend_on_seed_and_not_on_row_order(model, table):
    def sample_paths(rows, seed):
        paths = model.sample_paths(rows, every="2d", path_count=3, seed=seed)
        return paths.set_index(["id", "time", "variable", "path"])["value"].sort_index()

    expected = sample_paths(table, 7)
    np.testing.assert_allclose(sample_paths(table[::-1], 7), expected, atol=1e-3)
    assert (sample_paths(table, 8) != expected).mean() > 0.6


def test_aggregates_agree_with_predict_and_paths(model, table):
    forecasts = model.predict(table, every="1d").groupby(SERIES)["forecast"]
    sums = model.predict_aggregate(table, every="1d").set_index(SERIES).sort_index()
    np.testing.assert_allclose(sums["forecast"], forecasts.sum(), atol=1e-9)

    peaks = model.predict_aggregate(table, statistic="max", every="1d", thresholds={"count": 1})
    peaks = peaks.set_index(SERIES).sort_index()
    assert (peaks["forecast"] > forecasts.max()).all()
    paths = model.sample_paths(table, every="1d", path_count=2000)
    risk = (paths.groupby([*SERIES, "path"])["value"].max() > 1).groupby(SERIES).mean()
    is_count = peaks.index.get_level_values("variable") == "count"
    np.testing.assert_allclose(peaks["p_above"][is_count], risk[is_count], atol=0.06)
    assert peaks["p_above"][~is_count].isna().all()


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("start", ["2025-02-20", "2025-09-20"])
@pytest.mark.parametrize("has_origin", [False, True])
def test_thirty_day_total_has_thirty_terms(zone, start, has_origin):
    days = pd.date_range(start, periods=50, freq="D", tz=zone)
    total = Forecaster.load_pretrained(horizon="30d").predict_aggregate(
        build_frame(["shop"], days[:20]), every="1d", origin=days[20] if has_origin else None
    )
    assert total.loc[0, ["first_time", "last_time", "time_count"]].tolist() == [*days[[20, 49]], 30]
    assert total.loc[0, "forecast"] == pytest.approx(1500, rel=0.1)


@pytest.mark.parametrize("origin", [None, "2025-03-01 00:00+01:00", "2025-03-01 14:20+01:00"])
@pytest.mark.parametrize(
    ("horizon", "interval", "expected"), [("30d", "1d", 30), ("6mo", "1mo", 6)]
)
def test_total_of_events_covers_whole_intervals(origin, horizon, interval, expected):
    start = {"1d": "2025-02-05", "1mo": "2024-01-01"}[interval]
    times = pd.date_range(start, "2025-02-28 23:00", freq="6h", tz="Europe/Berlin")
    model = Forecaster.load_pretrained(horizon=horizon, events=["minutes"], event_interval=interval)
    trips = pd.DataFrame({"time": times, "minutes": 5.0})
    end = "2025-03-01 00:00+01:00"
    total = model.predict_aggregate(trips, every=interval, origin=origin, events_until=end)
    assert total.loc[0, "time_count"] == expected
    assert total.loc[0, "first_time"].month == 3


def test_plot_draws_first_paths_of_chosen_series(model, table):
    paths = model.sample_paths(table, every="1d", variables="walk", path_count=40)
    (axes,) = model.plot(paths, table, id="unit-03").axes
    lines = [line.get_ydata() for line in axes.lines if len(line.get_ydata()) == 6]
    expected = paths.query("id == 'unit-03'").pivot(index="path", columns="time", values="value")
    np.testing.assert_allclose(lines, expected[:30])


def test_arbitrary_times_count_once_in_any_order(model, table):
    times = DAYS[29] + pd.to_timedelta(["100h", "5h", "37min", "5h"])
    at = pd.DataFrame({"id": "unit-02", "time": times, "variable": "walk"})
    total = model.predict_aggregate(table, at=at)
    assert total.loc[0, ["first_time", "last_time", "time_count"]].tolist() == [*times[[2, 0]], 3]
    pd.testing.assert_frame_equal(model.predict_aggregate(table, at=at[2::-1]), total)
    assert len(model.sample_paths(table, at=at, path_count=5)) == 15


def test_chunks_and_outliers_keep_rows_aligned(model, table, monkeypatch):
    table = table.copy()
    table.loc[2 * 30 + 29, "value"] = 1e6
    options = {"every": "2d", "origin": [DAYS[25], DAYS[30]]}
    paths = model.sample_paths(table, path_count=2000, **options)
    assert_paths_have_quantiles(paths, model.predict(table, **options))
    expected = model.predict_aggregate(table, **options)
    assert len(expected) == 36 and expected["forecast"].max() < 1e3
    monkeypatch.setattr(chunks, "CHUNK_ROW_COUNT", 40)
    pd.testing.assert_frame_equal(model.predict_aggregate(table, **options), expected, atol=0.05)


def test_variable_with_no_earlier_value_is_empty(model, table):
    table = table[(table["variable"] != "noise") | (table["time"] > DAYS[25])]
    options = {"every": "1d", "origin": DAYS[20], "thresholds": {"noise": 0, "walk": 0}}
    rows = model.predict_aggregate(table, statistic="max", **options).set_index("variable")
    assert rows.loc["noise", ["forecast", *QUANTILES, "p_above"]].isna().all(axis=None)
    assert rows.loc["walk"].notna().all(axis=None)


@pytest.mark.parametrize(
    ("method", "options", "message"),
    [
        ("sample_paths", {"path_count": 0}, "path_count= must be an integer from 1 to 100,000"),
        ("sample_paths", {"path_count": 2.5}, "not 2.5"),
        ("sample_paths", {"seed": None}, "seed= must be an integer"),
        ("sample_paths", {"path_count": 100_000, "every": "12h"}, "the limit is 20,000,000"),
        ("predict_aggregate", {"statistic": "median"}, "statistic= is 'median', not one of"),
        ("predict_aggregate", {"thresholds": {"other": 1}}, "a threshold names 'other'"),
        ("predict_aggregate", {"every": "20s"}, "25,920 times, and the limit is 20,000"),
    ],
)
def test_bad_request_is_refused_before_forecasting(
    model, table, monkeypatch, method, options, message
):
    monkeypatch.delattr(joint_prediction, "compute_joint_forecasts")
    with pytest.raises(InputError, match=message):
        getattr(model, method)(table, **{"every": "1d"} | options)


def test_commands_match_python(model, table, tmp_path):
    table.to_parquet(tmp_path / "table.parquet")
    out = tmp_path / "out.parquet"
    common = ["--pretrained", "--horizon=6d", "--every=2d", "--out", out]
    common += ["--data", tmp_path / "table.parquet"]
    call_main("mmists_jax.paths", *common, "--path-count=4", "--seed=3")
    expected = model.sample_paths(table, every="2d", path_count=4, seed=3)
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected)
    options = ["--statistic=min", "--quantiles=0.25", "--threshold=walk=0", "--variables=walk"]
    call_main("mmists_jax.aggregate", *common, *options)
    expected = model.predict_aggregate(
        table,
        statistic="min",
        every="2d",
        quantiles=[0.25],
        thresholds={"walk": 0},
        variables="walk",
    )
    pd.testing.assert_frame_equal(pd.read_parquet(out), expected)


def test_evaluate_scores_statistic_of_each_window(model, table, tmp_path):
    path = tmp_path / "scored.parquet"
    options = {"aggregate": "sum", "thresholds": {"walk": 2}, "split": "all"}
    result = model.evaluate(table, save_forecasts=path, **options)
    scores = json.loads(json.dumps(result["aggregate"], allow_nan=False))
    rows = pd.read_parquet(path).query("variable == 'walk'")
    sums = rows.groupby(["id", "origin"])[["value", "forecast"]].sum()
    walk = scores["per_variable"]["walk"]
    assert walk["targets"] == len(sums)
    assert walk["mae_in_units"] == pytest.approx(abs(sums["value"] - sums["forecast"]).mean())
    assert 0.6 < scores["coverage"] < 0.95
    events = scores["thresholds"]["walk"]
    assert events["base_rate"] == pytest.approx((sums["value"] > 2).mean())
    assert min(events["auroc"], events["logistic"]["auroc"]) > 0.8
    assert "thresholds" not in result


@pytest.mark.parametrize(("split", "expected"), [("test", {0, 1}), ("val", {0}), ("all", set())])
def test_baseline_is_fitted_to_earlier_splits(fitted, split, expected):
    scored = fitted.load_evaluation_data(split="test", mllm=False)
    reference = select_reference_samples(scored._replace(samples=scored.dataset[split]))
    assert set(scored.dataset.split[reference.windows["index"]]) == expected


def test_run_stores_applies_and_passes_on_its_calibration(fitted, vitals):
    run = fitted.model
    inherited = inherit_postprocessing(run, len(run.task.variables))
    assert inherited[PERSISTENCE_SHIFT] == run.best[PERSISTENCE_SHIFT]

    def measure_width(shift):
        best = run.best | {PERSISTENCE_SHIFT: np.array(shift)}
        forecaster = Forecaster()
        forecaster._state = dataclasses.replace(
            fitted._state, model=dataclasses.replace(run, best=best)
        )
        sums = forecaster.predict_aggregate(vitals[:300], every="1h", mllm=False)
        return sums["q0.9"] - sums["q0.1"]

    assert (measure_width(2.0) > measure_width(-2.0)).all()


def test_trained_paths_do_not_depend_on_other_ids(fitted, vitals):
    options = {"every": "2h", "path_count": 5, "mllm": False}
    alone = vitals[vitals["id"] == vitals["id"].unique()[3]]
    paths = fitted.sample_paths(vitals, **options)
    expected = paths.loc[paths["id"].isin(alone["id"]), "value"]
    np.testing.assert_allclose(fitted.sample_paths(alone, **options)["value"], expected, rtol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("directory", "run", "data"),
    [
        ("format_1", "run", "generated_vitals.csv"),
        ("format_2", "refitted/run", "generated_table.csv"),
        ("format_2", "zero_shot/run", "generated_table.csv"),
    ],
)
def test_stored_runs_draw_paths(directory, run, data, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / directory, tmp_path / "copy"))
    model = Forecaster.load(run, store="stores")
    options = {"every": "3h", "mllm": False}
    paths = model.sample_paths(data, path_count=2000, **options)
    assert_paths_have_quantiles(paths, model.predict(data, **options))
    if directory == "format_1":  # it has no prior, and so no stored statistics
        rows = pd.read_csv(data)
        rows = rows[rows["id"] == rows["id"].iloc[-1]]
        expected = paths.loc[paths["id"].isin(rows["id"]), "value"]
        alone = model.sample_paths(rows, path_count=2000, **options)
        np.testing.assert_allclose(alone["value"], expected, rtol=1e-3, atol=1e-3)

    threshold = f"--threshold={paths['variable'][0]}={paths['value'][0]}"
    call_main("mmists_jax.evaluate", "--run", run, "--no-mllm", "--aggregate=max", threshold)
    assert "logistic fit to the last value" in capsys.readouterr().out
