import json
import shutil

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.io.tabular.writer import write_table
from tests.support.commands import IN_PROMPT, SMALL

NUMBERS = ["forecast", "q0.1", "q0.5", "q0.9"]
FIRST = "generated-0000"


def assert_same_forecasts(a, b):
    np.testing.assert_allclose(a[NUMBERS], b[NUMBERS], rtol=1e-3)


@pytest.fixture(scope="module")
def three_id_table(vitals):
    return vitals[vitals["id"] < "generated-0003"]


def test_predict_starts_after_last_observation(fitted, three_id_table, notes):
    forecasts = fitted.predict(three_id_table, notes=notes, every="2h")
    assert list(forecasts) == ["id", "time", "variable", *NUMBERS, "origin", "history_count"]
    lead = forecasts["time"] - forecasts["id"].map(three_id_table.groupby("id")["time"].max())
    assert len(forecasts) == 3 * 3 * 4
    assert set(lead) == {pd.Timedelta(hours=hours) for hours in (2, 4, 6)}
    assert (np.diff(forecasts[NUMBERS[1:]], axis=1) > 0).all()
    assert forecasts.query("variable == 'temperature'")["forecast"].between(34, 40).all()


def test_evaluate_matches_predict(fitted, vitals, notes, tmp_path):
    result = fitted.evaluate(save_forecasts=tmp_path / "scored.parquet")
    scored = pd.read_parquet(tmp_path / "scored.parquet")
    assert len(scored) == result["targets"] and scored["sample"].nunique() > 10
    at = scored[["id", "variable", "origin"]].assign(time=scored["target_time"])
    forecasts = fitted.predict(vitals, notes=notes, at=at)
    np.testing.assert_allclose(forecasts[NUMBERS], scored[NUMBERS], rtol=1e-4)

    task = fitted.model.task
    unit = scored["variable"].map(dict(zip(task.variables, task.score_unit, strict=True)))
    squared_errors = ((forecasts["forecast"] - scored["value"]) / unit) ** 2
    mse = squared_errors.groupby(scored["variable"]).mean().mean()
    assert result["mse"] == pytest.approx(mse, rel=1e-3)


def test_predict_ignores_row_order_and_other_ids(fitted, three_id_table, notes):
    rows = three_id_table[three_id_table["id"] == FIRST]
    alone = fitted.predict(rows, notes=notes, every="3h")
    oversized = pd.DataFrame(
        {
            "id": "a giant",
            "time": pd.date_range("2025-01-01", periods=5000, freq="10s"),
            "variable": "lactate",
            "value": 1e9,
        }
    )
    crowd = pd.concat([three_id_table, oversized]).sample(frac=1, random_state=0)
    together = fitted.predict(crowd, notes=notes, every="3h")
    assert np.isfinite(together[NUMBERS]).all(axis=None)
    assert_same_forecasts(together[together["id"] == FIRST], alone)
    assert_same_forecasts(fitted.predict(crowd, notes=notes, at=alone[::-1]), alone[::-1])


def test_predict_ignores_rows_from_origin(fitted, three_id_table, notes):
    rows = three_id_table[three_id_table["id"] == FIRST]
    origin = rows["time"].iloc[30]

    def predict(start):
        return fitted.predict(
            rows.assign(value=rows["value"].mask(rows["time"] >= start, 0)),
            notes=notes.assign(text=notes["text"].mask(notes["time"] >= start, "changed")),
            origin=origin,
            every="3h",
        )

    pd.testing.assert_frame_equal(
        predict(origin), predict(pd.Timestamp("2100-01-01")), check_exact=True
    )
    assert not predict(origin).equals(predict(origin - pd.Timedelta("3h")))


def test_note_in_prompt_changes_forecasts_of_its_id_only(fitted_with_prompt, three_id_table):
    last_times = three_id_table.groupby("id", as_index=False)["time"].max()
    notes = last_times.assign(time=last_times["time"] - pd.Timedelta("1h"), text="Family visited.")
    edited = notes.assign(text=notes["text"].mask(notes["id"] == FIRST, "Fever expected."))
    before = fitted_with_prompt.predict(three_id_table, every="6h", notes=notes)
    after = fitted_with_prompt.predict(three_id_table, every="6h", notes=edited)
    is_changed = ~np.isclose(before["forecast"], after["forecast"], rtol=1e-6, atol=0)
    assert set(before["id"][is_changed]) == {FIRST}
    pd.testing.assert_frame_equal(
        fitted_with_prompt.predict(three_id_table, every="6h", notes=notes, mllm=False),
        fitted_with_prompt.predict(three_id_table, every="6h", notes=edited, mllm=False),
    )


def test_predict_accepts_missing_variables_and_new_ids(fitted, three_id_table, caplog):
    table = three_id_table[three_id_table["variable"] == "lactate"]
    at = pd.DataFrame({"id": ["newcomer"], "time": ["2025-03-01 12:00"]})
    forecasts = fitted.predict(table, at=at)
    assert len(forecasts) == 4
    assert forecasts.query("variable == 'heart_rate'")["forecast"].between(60, 100).all()
    assert "1 of 1 ids have no history" in caplog.text
    assert not forecasts["history_count"].any()
    with pytest.raises(InputError, match="no column 'id'"):
        fitted.predict(table.drop(columns="id"), every="1h")
    with pytest.raises(InputError, match="a DataFrame or a path"):
        fitted.predict(table, at=[3, 4])


@pytest.mark.parametrize(
    ("lead", "message"),
    [("0s", "before the origin"), ("361min", "more than the model's horizon of 6h")],
)
def test_predict_rejects_query_outside_horizon(fitted, three_id_table, lead, message):
    last = three_id_table.loc[three_id_table["id"] == FIRST, "time"].max()
    with pytest.raises(InputError, match=f"{message}.* of id '{FIRST}'"):
        fitted.predict(
            three_id_table, at=pd.DataFrame({"id": [FIRST], "time": [last + pd.Timedelta(lead)]})
        )


def test_save_writes_self_contained_run_without_ids(
    fitted, three_id_table, notes, tiny_mllm, tmp_path, monkeypatch
):
    fitted.save(tmp_path / "run")
    fitted.save(tmp_path / "run")  # the same run again changes nothing
    monkeypatch.setenv("MMISTS_CACHE", str(tmp_path / "empty"))
    loaded = Forecaster.load(
        tmp_path / "run", backbone=shutil.copytree(tiny_mllm, tmp_path / "moved")
    )
    pd.testing.assert_frame_equal(
        loaded.predict(three_id_table, notes=notes, every="3h"),
        fitted.predict(three_id_table, notes=notes, every="3h"),
    )
    content = b"".join(
        path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()
    )
    assert not any(text.encode() in content for text in [FIRST, *notes["text"].unique()])
    with pytest.raises(InputError, match="already exists"):
        fitted.save(tmp_path / "moved")

    (tmp_path / "moved/tokenizer_config.json").write_text("{}")
    with pytest.raises(InputError, match="differ from those that the tokens were extracted with"):
        moved = Forecaster.load(tmp_path / "run", backbone=tmp_path / "moved")
        moved.predict(three_id_table, notes=notes, every="3h")


def test_save_rejects_copy_without_weights(fitted, tmp_path):
    fitted.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints")
    with pytest.raises(InputError, match="already exists"):
        fitted.save(tmp_path / "run")


@pytest.mark.parametrize(("old", "new"), [("heads: 2", "heads: 4"), ("tau: 0.8", "tau: 0.5")])
def test_load_rejects_edited_settings(fitted, tmp_path, old, new):
    fitted.save(tmp_path / "run")
    settings = tmp_path / "run/config.yaml"
    settings.write_text(settings.read_text().replace(old, new))
    with pytest.raises(InputError, match=f"changed after training; .*{old.replace(':', ' was')}"):
        Forecaster.load(tmp_path / "run")


def test_predict_rejects_changed_task_option(fitted, three_id_table):
    with pytest.raises(InputError, match="training fixed horizon as '6h'"):
        fitted.predict(three_id_table, every="3h", horizon="12h")
    assert len(fitted.predict(three_id_table, every="3h", horizon="6h", mllm=False))


def test_report_overwrites_no_table(fitted, tmp_path):
    (tmp_path / "vitals.csv").write_text("mine")
    with pytest.raises(InputError, match=r"not an \.html page"):
        fitted.report(tmp_path / "vitals.csv")
    assert (tmp_path / "vitals.csv").read_text() == "mine"


def test_evaluate_scores_other_tables_and_calibrates_on_validation(fitted, three_id_table):
    result = json.loads(json.dumps(fitted.evaluate(split="val")))
    assert 0.76 < result["coverage"] < 0.85
    assert 0.92 < result["without_mllm"]["coverage_95"] < 0.98
    unblended = min(line["val_mse"] for line in fitted.model.snapshot.parse_metrics())
    assert result["without_mllm"]["mse"] == pytest.approx(unblended, rel=0.05)
    other = fitted.evaluate(three_id_table.assign(id="other-" + three_id_table["id"]), split="all")
    assert (
        0.9 * len(three_id_table) < other["targets"] < 1.3 * len(three_id_table)
    )  # default windows overlap


def test_evaluate_suggests_all_for_empty_split(fitted, vitals):
    train = fitted.load_evaluation_data(split="train").samples
    trained_on = train.table.ids[train.windows["record"][0]]
    with pytest.raises(InputError, match=r"has no targets; try split='all'$"):
        fitted.evaluate(vitals[vitals["id"] == trained_on], mllm=False)


def test_predict_is_invariant_to_time_zone(vitals, three_id_table, tmp_path):
    def convert_zone(table, zone):
        return table.assign(time=table["time"].dt.tz_localize("UTC").dt.tz_convert(zone))

    model = Forecaster(history="24h", horizon="6h", mllm=False, settings=SMALL).fit(
        convert_zone(vitals, "UTC")
    )
    expected = model.predict(convert_zone(three_id_table, "UTC"), every="3h")
    for zone, offset in [("Asia/Kolkata", "+05:30"), ("America/New_York", "-05:00")]:
        convert_zone(three_id_table, zone).to_csv(tmp_path / "t.csv", index=False)
        for source in (convert_zone(three_id_table, zone), tmp_path / "t.csv"):
            forecasts = model.predict(source, every="3h")
            assert_same_forecasts(forecasts, expected)
            assert forecasts["time"].tolist() == expected["time"].tolist()
            assert str(forecasts["time"][0]).endswith(offset)
    with pytest.raises(InputError, match="without a zone, but they must be dates with a zone"):
        model.predict(three_id_table, every="3h")


@pytest.fixture(scope="module")
def degenerate_table():
    """A wide table whose future is told by a dose, a ward, and nothing else."""
    random = np.random.default_rng(0)
    ward = random.choice(["east", "west"], 120)
    dose = random.uniform(-1, 1, 120)
    table = pd.DataFrame({"bed": np.arange(120).repeat(8), "hour": np.tile(np.arange(8), 120)})
    first = table["hour"] == 0
    late = (2 * (ward == "east") + 2 * dose)[table["bed"]] * (table["hour"] >= 4)
    table = table.assign(
        ward=ward[table["bed"]],
        dose=np.where(first, dose[table["bed"]], np.nan),
        tiny=0.01 + 0.001 * (late + random.normal(0, 0.1, len(table))),
        huge=1e6 + 1e5 * (late + random.normal(0, 0.1, len(table))),
        constant=7.0,
        part=np.array(["train", "train", "val", "test"])[table["bed"] % 4],
        once=np.nan,
        unseen=np.nan,
    )
    table.loc[1, "once"] = 3.0
    table.loc[25, "unseen"] = 5.0
    table.loc[[6, 22], "huge"] *= 1000  # in training, and in validation
    return table


@pytest.mark.slow
def test_fit_handles_roles_and_degenerate_variables(degenerate_table):
    targets = ["tiny", "huge", "constant", "once", "unseen"]
    model = Forecaster(
        history=8,
        horizon=4,
        stride=4,
        id_column="bed",
        time_column="hour",
        static="ward",
        split_column="part",
        targets=targets,
        mllm=False,
        settings={"train.epochs": 60, "train.refit": False},
    ).fit(degenerate_table)
    test = degenerate_table[degenerate_table["part"] == "test"]
    forecasts = model.predict(test[test["hour"] < 4].drop(columns="part"), every=4)
    assert list(forecasts.columns[:2]) == ["bed", "hour"]
    assert forecasts["bed"].dtype.kind == "i"
    assert set(forecasts["variable"]) == set(targets)
    assert np.isfinite(forecasts[NUMBERS]).all(axis=None)
    point = forecasts.pivot(index="bed", columns="variable", values="forecast")
    truth = test[test["hour"] == 7].set_index("bed")
    assert (point["constant"] == 7).all()
    for name in ("tiny", "huge"):
        assert (point[name] - truth[name]).abs().mean() < 0.3 * truth[name].std()


@pytest.mark.slow
def test_fit_beats_baselines_on_forty_windows():
    random = np.random.default_rng(0)
    hours = np.sort(random.uniform(0, 24 * 40, 700))
    table = pd.DataFrame(
        {"time": hours, "load": np.sin(hours * np.pi / 12) + random.normal(0, 0.2, 700)}
    )
    result = (
        Forecaster(history="2d", horizon="1d", stride="1d", time_unit="h", mllm=False)
        .fit(table)
        .evaluate()
    )
    assert result["mse"] < 0.6 * min(rows["mse"] for rows in result["baselines"].values())


def test_evaluate_warns_when_baseline_wins(fitted, three_id_table, caplog):
    fitted.evaluate(
        three_id_table.assign(
            value=three_id_table.groupby(["id", "variable"])["value"].transform("first")
        ),
        split="all",
        mllm=False,
    )
    assert "The model is worse than the" in caplog.text


def test_write_table_escapes_formulas(tmp_path):
    ids = ["=1+1", "@SUM(A1)", "-2+3", "+cmd", "-5", "007", "NA"]
    table = pd.DataFrame({"=id": ids, "forecast": -1.5})
    write_table(table, tmp_path / "out.csv")
    written = pd.read_csv(tmp_path / "out.csv", dtype=str, keep_default_na=False)
    assert written["'=id"].tolist() == [*("'" + name for name in ids[:4]), *ids[4:]]
    assert set(written["forecast"]) == {"-1.5"}
    write_table(table, tmp_path / "out.parquet")
    assert pd.read_parquet(tmp_path / "out.parquet")["=id"].tolist() == ids


def test_report_is_self_contained_and_escaped(vitals, notes, tiny_settings, tmp_path):
    hostile = "<script>alert(1)</script> $\\frac$"
    table = vitals.assign(variable=vitals["variable"].replace("lactate", hostile))
    notes = notes.assign(text=hostile)
    model = Forecaster(
        history="24h",
        horizon="6h",
        description=hostile,
        settings=tiny_settings | IN_PROMPT | {"train.epochs": 1},
    )
    # Training on other ids would change the batch shapes, and so compile again.
    renamed = (rows.assign(id=hostile + rows["id"]) for rows in (table, notes))
    model.fit(table, notes).report(tmp_path / "report.html", *renamed)
    page = (tmp_path / "report.html").read_text()
    assert "<script" not in page
    assert "ago: &lt;script&gt;" in page
    assert page.count("<img") == page.count('src="data:image/png;base64,') == 14
