"""What `evaluate` scores, and what it reports."""

import functools
import json

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.dataset import find_trained_windows
from mmists_jax.data.overlap import find_last_known_times
from mmists_jax.io.reading import InputTables
from mmists_jax.io.window_export import export_dataset
from mmists_jax.preprocessing.dataset_builder import load_dataset, load_for_task
from mmists_jax.reporting.tables import format_result
from tests.support.commands import SMALL
from tests.support.tables import HOURS, build_frame, build_ids

IDS = build_ids(4)


@pytest.fixture(scope="module")
def table():
    noise = np.random.default_rng(1).normal(size=(len(IDS), len(HOURS))).round(2)
    late = build_frame(IDS, HOURS[-8:], 1e4 * noise[:, :8], "late")
    return pd.concat([build_frame(IDS, HOURS), build_frame(IDS, HOURS, noise, "flow"), late])


@pytest.fixture(scope="module")
def model(table, tmp_path_factory):
    """Reloaded, so that it knows its training rows from the run directory alone."""
    run = tmp_path_factory.mktemp("run")
    Forecaster(history="12h", horizon="3h", mllm=False, settings=SMALL).fit(table, run=run)
    return Forecaster.load(run)


@pytest.fixture(scope="module")
def saved(model, table, tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "scored.parquet"
    return model.evaluate(table, save_forecasts=path), pd.read_parquet(path)


def test_evaluate_leaves_out_trained_windows(model, table, caplog):
    train, val, test = (model.evaluate(table, split=name) for name in ("train", "val", "test"))
    assert "Left out" not in caplog.text
    result = model.evaluate(table.sample(frac=1, random_state=0), split="all")
    assert result["targets"] == val["targets"] + test["targets"]
    assert result["trained_samples"] == train["samples"]
    assert f"Left out {train['samples']} of" in caplog.text


def test_evaluate_rejects_table_of_trained_rows(model, table):
    rows = table[(table["time"] < HOURS[30]) & (table["variable"] == "flow")]
    with pytest.raises(InputError, match=r"trained on the targets of all .*split='train'"):
        model.evaluate(rows[3:], split="all")


def test_evaluate_scores_other_rows_on_same_dates(model, table):
    for other in (table.assign(id="x" + table["id"]), table.assign(value=table["value"] + 1)):
        assert model.evaluate(other, split="all")["trained_samples"] == 0


def test_find_trained_windows_keeps_later_rows_of_training_ids():
    table = build_frame(build_ids(40), range(30))
    config = DataConfig(history="6", horizon="2")
    ends = 3 + np.arange(40).repeat(30) // 2
    data = load_dataset(config, table[table["time"] < ends])
    match_rows = functools.partial(find_last_known_times, digests=data.compute_training_digests())
    samples = load_for_task(config, data.task, InputTables(table), is_split=False).samples
    record = samples.windows["record"]
    first_target = samples.target_rows.time[samples.windows["queries"][:, 0]]
    expected = np.isin(record, data["train"].windows["record"]) & (first_target < 3 + record // 2)
    actual = find_trained_windows(samples, data.task, match_rows)
    np.testing.assert_array_equal(actual, expected)

    truncated = load_for_task(
        config, data.task, InputTables(table[table["time"] < 13]), is_split=False
    ).samples
    record = truncated.windows["record"]
    is_trained = find_trained_windows(truncated, data.task, match_rows)
    assert is_trained[np.isin(record, data["train"].windows["record"]) & (record >= 20)].all()


@pytest.mark.parametrize("split_by", ["id", "time"])
def test_find_trained_windows_survives_thinning_and_rounding(split_by):
    table = build_frame(build_ids(40), range(40))
    config = DataConfig(history="6", horizon="2", split_by=split_by)
    data = load_dataset(config, table)
    other = load_for_task(config, data.task, InputTables(table[::3].round({"value": 1})))
    is_trained = find_trained_windows(other.samples, data.task, data.match_training_rows)
    np.testing.assert_array_equal(is_trained, other.split == 0)
    unrelated = load_for_task(
        config, data.task, InputTables(table.assign(value=table["value"].values[::-1]))
    )
    assert not find_trained_windows(unrelated.samples, data.task, data.match_training_rows).any()


def test_headline_leaves_out_variable_without_training_rows(saved):
    result, _ = saved
    assert result["unscored_variables"] == ["late"]
    assert "not in the overall scores: 'late'" in format_result(result)
    assert result["per_variable"]["late"]["mse"] > 1e6
    for scores, name in [
        (result, "pinball"),
        (result, "mse"),
        (result["baselines"]["last_value"], "mse"),
    ]:
        expected = np.mean([scores["per_variable"][key][name] for key in ("flow", "load")])
        assert scores[name] == pytest.approx(expected)


def test_skill_is_ratio_to_better_baseline(saved):
    result = json.loads(json.dumps(saved[0], allow_nan=False))
    naive = [result["baselines"][name] for name in ("last_value", "history_mean")]
    ratios = [
        result["per_variable"][name]["mse"]
        / min(baseline["per_variable"][name]["mse"] for baseline in naive)
        for name in ("flow", "load")
    ]
    assert result["per_variable"]["flow"]["skill"] == pytest.approx(ratios[0])
    assert result["skill"] == pytest.approx(np.prod(ratios) ** 0.5)


def test_evaluate_reports_dominant_errors(model, table, caplog):
    assert model.evaluate(table)["largest_errors_fraction"] < 0.5
    assert "largest 1%" not in caplog.text
    is_spike = (table["time"] == HOURS[-1]) & (table["id"] == IDS[0])
    model.evaluate(table.assign(value=table["value"].mask(is_spike, 5000)))
    assert "The largest 1% of the errors make" in caplog.text


def test_saved_forecasts_match_export_and_scores(saved, table, tmp_path):
    result, forecasts = saved
    export_dataset(
        load_dataset(DataConfig(history="12h", horizon="3h"), table), tmp_path, "parquet"
    )
    targets = pd.read_parquet(tmp_path / "test/targets.parquet")
    assert list(forecasts) == [
        *targets,
        "forecast",
        "q0.1",
        "q0.5",
        "q0.9",
        "origin",
        "target_time",
    ]
    pd.testing.assert_frame_equal(forecasts[targets.columns], targets)
    errors = (
        (forecasts["forecast"] - forecasts["value"]).abs().groupby(forecasts["variable"]).mean()
    )
    assert errors["load"] == pytest.approx(result["per_variable"]["load"]["mae_in_units"])


def test_given_quantiles_are_scored(model, saved, table):
    result, forecasts = saved
    given = model.evaluate(table, forecasts=forecasts[::-1])["forecasts"]
    for name in ("mse", "skill", "coverage", "pinball"):
        assert given[name] == pytest.approx(result[name])
    interval = forecasts.drop(columns="q0.5").assign(**{"q0.1": -1e9, "q0.9": 1e9})
    given = model.evaluate(table, forecasts=interval)["forecasts"]
    assert given["coverage"] == 1 and "pinball" not in given


def test_save_forecasts_keeps_inputs(model, table, tmp_path):
    table.to_csv(tmp_path / "table.csv", index=False)
    with pytest.raises(InputError, match="is also an input"):
        model.evaluate(tmp_path / "table.csv", save_forecasts=tmp_path / "table.csv")
