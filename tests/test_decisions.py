"""Plans, origins, probabilities, importance, refits and warm starts, on one generated table."""

import copy

import matplotlib.dates
import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.io.window_export import export_dataset
from mmists_jax.reporting.tables import format_result
from tests.support.commands import SMALL, call_main
from tests.support.tables import build_dosed_table, build_frame

FULL_TABLE, STATICS = build_dosed_table(hour_count=200)
END = pd.Timestamp("2025-05-11 16:00")
TABLE = FULL_TABLE[FULL_TABLE["time"] < END]
ONE = TABLE[TABLE["id"] == "unit-00"]
NOON = pd.Timestamp("2025-05-09 12:00")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return tmp_path_factory.mktemp("dosed") / "run"


@pytest.fixture(scope="module")
def model(run):
    options = {"history": "12h", "horizon": "6h", "known_future": "dose", "targets": "level"}
    settings = SMALL | {"train.epochs": 10}
    options |= {"static_table": STATICS, "static": "height"}
    forecaster = Forecaster(mllm=False, settings=settings, **options)
    forecaster.fit(TABLE, run=run).save(run.with_name("before-refit"))
    return forecaster.fit(TABLE, run=run, refit=True)


@pytest.fixture(scope="module")
def unrefitted(model, run):
    return Forecaster.load(run.with_name("before-refit"))


def test_plans_halve_the_error(model):
    result = model.evaluate()
    assert list(result["per_variable"]) == ["level"]
    # Without the plans, the best forecast of this process has 0.8 of its variance as error.
    assert result["mse"] < 0.3


def test_plan_changes_later_forecasts_only(model):
    history = ONE[ONE["time"] <= NOON]
    dose = build_frame(["unit-00"], [NOON + pd.Timedelta("3h")], 3.0, "dose")
    without, dosed = (model.predict(t, every="1h") for t in (history, pd.concat([history, dose])))
    pd.testing.assert_frame_equal(without[:2], dosed[:2])
    assert dosed["forecast"][2] - without["forecast"][2] > 1.5
    assert (dosed["origin"] == NOON + pd.Timedelta("1us")).all()
    assert (dosed["history_count"] == 12).all()


def test_exported_origins_give_window_forecasts(model, unrefitted, tmp_path):
    export_dataset(model.load_evaluation_data(split="test").dataset, tmp_path / "export", "csv")
    model.evaluate(save_forecasts=tmp_path / "scored.csv")
    origins = pd.read_csv(tmp_path / "export/test/samples.csv", parse_dates=["origin"])
    scored = pd.read_csv(tmp_path / "scored.csv", parse_dates=["origin", "target_time"])
    scored = scored.merge(origins).assign(time=lambda rows: rows["target_time"])
    assert scored["origin"].dt.microsecond.nunique() == 2
    at = scored[["id", "time", "variable", "origin"]]
    forecasts = unrefitted.predict(
        TABLE, at=at, origin=origins[["id", "origin"]], static_table=STATICS
    )
    np.testing.assert_allclose(forecasts["forecast"], scored["forecast"], rtol=1e-4)
    assert (forecasts["origin"] == scored["origin"]).all()


def test_predict_warns_of_trained_targets_only_for_a_given_origin(model, caplog):
    model.predict(ONE[ONE["time"] < NOON], every="3h")
    model.predict(ONE, every="3h", origin=TABLE["time"].max() + pd.Timedelta("1h"))
    assert "trained on" not in caplog.text
    model.predict(ONE, every="3h", origin=NOON)
    assert "1 of 1 ids ask for times that the model was trained on" in caplog.text


def test_origin_table_matches_separate_calls(model):
    times = [NOON, NOON + pd.Timedelta("2h")]
    origins = pd.DataFrame({"id": ["unit-00", "unit-00", "new"], "origin": [*times, NOON]})
    forecasts = model.predict(TABLE, every="3h", origin=origins).set_index("id")
    expected = pd.concat([model.predict(ONE, every="3h", origin=time) for time in times])
    pd.testing.assert_frame_equal(forecasts.loc[["unit-00"]], expected.set_index("id"), rtol=1e-4)
    assert forecasts.loc["new", "history_count"].tolist() == [0, 0, 0]
    at = pd.DataFrame({"id": ["unit-00"], "time": [NOON + pd.Timedelta("4h")]})
    assert model.predict(TABLE, at=at, origin=origins)["origin"].tolist() == times
    with pytest.raises(InputError, match="has no row in origin="):
        model.predict(TABLE, at=at.assign(id="unit-01"), origin=origins)


def test_new_variable_is_left_out_or_forecast(model, fitted, vitals, caplog):
    extended = pd.concat(
        [ONE, ONE.assign(variable="extra", time=ONE["time"] + pd.Timedelta("24h"))]
    )
    extended = extended.drop_duplicates(["time", "variable"])
    expected = model.predict(ONE, every="6h")
    pd.testing.assert_frame_equal(model.predict(extended, every="6h"), expected)
    assert "Left out: 'extra'" in caplog.text
    renamed = vitals[:200].replace("heart_rate", "pulse")
    forecasts = fitted.predict(renamed, every="6h", mllm=False).query("variable == 'pulse'")
    assert len(forecasts) and forecasts["forecast"].between(50, 120).all()
    assert "pretrained prior alone: 'pulse'" in caplog.text


def test_brier_score_matches_saved_probabilities(model, tmp_path):
    result = model.evaluate(thresholds={"level": 7}, save_forecasts=tmp_path / "scored.csv")
    scored = pd.read_csv(tmp_path / "scored.csv")
    scores = result["thresholds"]["level"]
    is_above = scored["value"] > 7
    assert scores["brier"] == pytest.approx(((scored["p_above"] - is_above) ** 2).mean())
    assert scores["base_rate_brier"] == pytest.approx(is_above.var(ddof=0))
    assert sum(row["targets"] for row in scores["reliability"]) == len(scored)
    assert "Brier score" in format_result(result)


def test_importance_separates_plan_from_noise(model):
    importance = model.compute_feature_importance().set_index("feature")
    assert (importance.loc[["dose", "level"], "low"] > 0).all()
    assert importance.loc["dose", "relative"] > 1
    assert (importance.loc[["noise", "height"], "relative"].abs() < 0.05).all()


def test_importance_includes_notes(fitted):
    result = fitted.evaluate(importance=True)
    (notes,) = (row for row in result["importance"] if row["kind"] == "notes")
    assert 0 < notes["low"] < notes["importance"] < notes["high"]
    assert "notes" in format_result(result)
    without_notes = fitted.evaluate(importance=True, mllm=False)["importance"]
    assert without_notes and all(row["kind"] != "notes" for row in without_notes)


def test_refit_changes_forecasts_and_keeps_held_out_scores(model, unrefitted, run):
    options = {"static_table": STATICS}
    for forecaster in (model, Forecaster.load(run)):
        result = forecaster.evaluate(TABLE, **options)
        assert result["mse"] == unrefitted.evaluate(TABLE, **options)["mse"]
        assert "before the refit" in format_result(result)
    before, after = (m.predict(ONE, every="1h", **options) for m in (unrefitted, model))
    assert not np.allclose(before["forecast"], after["forecast"])
    assert "refitted" in repr(model) and "known_future=['dose']" in repr(model)


def test_refitted_model_is_scored_on_later_rows_only(model, run):
    for forecaster in (model, Forecaster.load(run)):
        revised = FULL_TABLE.round({"value": 2})
        scored = forecaster.load_evaluation_data(revised, None, STATICS, split="test")
        times = scored.samples.target_rows.time[scored.samples.locate_queries()]
        assert scored.run.is_refit and times.min() >= END.timestamp()


def test_warm_start_holds_out_only_new_rows(model, tmp_path):
    new_id = build_frame(["newcomer"], FULL_TABLE["time"].unique()[:99], 5.0, "level")
    extra = FULL_TABLE.query("variable == 'noise'").assign(variable="extra")
    newer = pd.concat([FULL_TABLE, new_id, extra])
    updated = copy.copy(model).fit(newer, warm_start=True, refit=True)
    assert updated.model.task.variables == ("dose", "level", "noise", "extra")
    assert updated.model.task.cutoffs[0] >= END.timestamp()
    assert len(updated.model.snapshot.parse_metrics()) == 2 and updated.model.is_refit
    updated.save(tmp_path / "updated")
    result = Forecaster.load(tmp_path / "updated").evaluate(newer, static_table=STATICS)
    assert result["mse"] == updated.evaluate()["mse"] < 0.3
    with pytest.raises(InputError, match="trained on every row"):
        copy.copy(model).fit(TABLE, warm_start=True)


def test_train_command_continues_run(unrefitted, tmp_path):
    FULL_TABLE.to_parquet(tmp_path / "table.parquet")
    STATICS.to_csv(tmp_path / "statics.csv", index=False)
    command = (
        "mmists_jax.train",
        "--init-from",
        unrefitted.model.path,
        "--run",
        tmp_path / "new",
    )
    source = "--data", tmp_path / "table.parquet", "--static-table", tmp_path / "statics.csv"
    with pytest.raises(InputError, match=r"keeps data\.horizon"):
        call_main(*command, *source, "--horizon", "3h")
    call_main(*command, *source)
    assert Forecaster.load(tmp_path / "new").evaluate()["mse"] < 0.3


def test_warm_start_by_id_keeps_refitted_ids_out_of_test(vitals, notes, tiny_settings, tmp_path):
    settings = tiny_settings | {"train.epochs": 1}
    options = {"history": "24h", "horizon": "6h", "split_by": "id"}
    is_old = vitals["id"] < "generated-0020"
    model = Forecaster(settings=settings, store=tmp_path / "stores", **options)
    model.fit(vitals[is_old], notes, refit=True).fit(vitals, notes, warm_start=True)
    model.save(tmp_path / "run")
    loaded = Forecaster.load(tmp_path / "run")
    for scored in (
        model.load_evaluation_data(split="test"),
        loaded.load_evaluation_data(vitals, notes, split="val"),
    ):
        assert scored.samples.windows["record"].min() >= 20


def test_plot_has_dates_and_requested_interval(model):
    forecasts = model.predict(TABLE, every="1h", origin=NOON, quantiles=[0.025, 0.975])
    figure = model.plot(forecasts, TABLE, id="unit-03")
    assert [axes.get_title("left") for axes in figure.axes] == ["level", "dose"]
    start, end = matplotlib.dates.num2date(figure.axes[0].get_xlim())
    assert start < NOON.tz_localize("UTC") < end
    assert "95% interval" in [text.get_text() for text in figure.legends[0].get_texts()]
    with pytest.raises(InputError, match="no id 'absent'"):
        model.plot(forecasts, TABLE, id="absent")
