import functools
import json

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.splits import SPLITS
from mmists_jax.evaluation.metrics import compute_error_sums
from mmists_jax.io.reading import InputTables
from mmists_jax.io.tabular.forecast_reader import read_forecasts
from mmists_jax.io.window_export import export_dataset
from mmists_jax.preprocessing.dataset_builder import load_dataset, load_for_task
from mmists_jax.reporting.tables import format_comparison, format_result
from tests.support.commands import run_command

DAY = DataConfig(history="24h", horizon="6h")


@pytest.fixture(scope="module")
def exported(vitals, notes, tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    export_dataset(load_dataset(DAY, vitals, notes), directory, "csv")
    return directory


@pytest.fixture(scope="module")
def last_values(exported, fitted):
    """Another method, which knows the export alone, but for the mean that it falls back on."""
    queries, histories = (pd.read_csv(exported / f"test/{n}.csv") for n in ("queries", "histories"))
    last = histories.sort_values("time").groupby(["sample", "variable"])["value"].last()
    rows = queries.join(last.rename("forecast"), on=["sample", "variable"])
    means = dict(zip(fitted.model.task.variables, fitted.model.task.scaling.mean, strict=True))
    return rows.fillna({"forecast": rows["variable"].map(means)})


def test_export_matches_source_rows(exported, vitals, notes):
    numbers = []
    ids = []
    vitals = vitals.groupby(["id", "time", "variable"], as_index=False)["value"].mean()
    vitals = vitals.round({"value": 6})
    for split in SPLITS:
        read = {file.stem: pd.read_csv(file) for file in (exported / split).iterdir()}
        origin = pd.to_datetime(read["samples"].set_index("sample")["origin"], format="ISO8601")
        for name, source in [("histories", vitals), ("targets", vitals), ("notes", notes)]:
            rows = read[name]
            assert (
                rows["time"].between(*(0, 6.01 * 3600) if name == "targets" else (-86400, 0)).all()
            )
            time = rows["sample"].map(origin) + pd.to_timedelta(rows["time"], "s")
            found = rows.round({"value": 6}).assign(time=time.dt.round("ms"))[source.columns]
            assert len(found) and set(map(tuple, found.values)) <= set(map(tuple, source.values))
        pd.testing.assert_frame_equal(read["queries"], read["targets"].drop(columns="value"))
        numbers += read["queries"]["query"].tolist()
        ids += set(read["samples"]["id"])
    assert sorted(numbers) == list(range(len(numbers)))
    assert sorted(ids) == sorted(set(vitals["id"]))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_export_writes_statics_zones_and_empty_split(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(
        WindowSet, "iterate_chunks", functools.partialmethod(WindowSet.iterate_chunks, rows=5)
    )
    times = pd.date_range("2024-01-01", periods=6, freq="h", tz="Asia/Kolkata")
    table = pd.concat(
        pd.DataFrame({"id": name, "time": times, "x": range(6), "ward": ward, "part": part})
        for name, ward, part in [("007", "=A", "train"), ("7", None, "train"), ("8", "B", "val")]
    )
    config = DataConfig(
        history="2h", horizon="1h", stride="1h", static=("ward",), split_column="part"
    )
    data = load_dataset(config, table)
    export_dataset(data, tmp_path / "out", suffix)

    def read(name):
        path = tmp_path / "out" / f"{name}.{suffix}"
        return pd.read_csv(path, dtype={"id": str}) if suffix == "csv" else pd.read_parquet(path)

    ward = "'=A" if suffix == "csv" else "=A"
    assert read("train/statics").fillna("").values.tolist() == [["007", ward], ["7", ""]]
    assert pd.Timestamp(read("val/samples")["origin"][0]) == times[1]
    assert (
        read("train/histories")["value"].tolist() == data["train"].gather_histories().value.tolist()
    )
    assert read("test/targets").shape == (0, 6)


def test_export_overwrites_no_files(exported, vitals, notes):
    before = {file: file.stat().st_mtime_ns for file in exported.rglob("*")}
    export_dataset(load_dataset(DAY, vitals, notes), exported, "csv")
    with pytest.raises(InputError, match="choose a new --out"):
        export_dataset(load_dataset(DAY, vitals[5:], notes), exported, "csv")
    assert before == {file: file.stat().st_mtime_ns for file in exported.rglob("*")}


def test_given_forecasts_score_in_any_order(fitted, last_values):
    result = fitted.evaluate(forecasts=last_values)
    for name in ("mse", "mae"):
        assert result["forecasts"][name] == pytest.approx(result["baselines"]["last_value"][name])
        difference = result["difference"][name]
        assert difference["estimate"] == pytest.approx(result[name] - result["forecasts"][name])
        assert difference["low"] < difference["estimate"] < difference["high"]
        assert difference["records"] == last_values["id"].nunique()
    assert f"With only {last_values['id'].nunique()} records" in format_result(result)
    shuffled = last_values[["forecast", "query"]].sample(frac=1, random_state=0)
    assert fitted.evaluate(forecasts=shuffled) == result


@pytest.mark.parametrize(
    ("column", "cell", "message"),
    [
        ("query", 10**9, "'query', row 3: '1000000000' is not a query of the scored split"),
        ("query", None, "row 3: a blank is not a query"),
        ("forecast", None, "'forecast', row 3: a blank is not a number"),
        ("forecast", np.inf, "row 3: 'inf' is not a number"),
        ("forecast", "high", "row 3: 'high' is not a number"),
        ("variable", "other", "row 3: 'other' is not this query's variable"),
        ("id", "other", "is not this query's id"),
        ("sample", -1, "is not this query's sample"),
        ("time", 1e6, "is not this query's time"),
    ],
)
def test_given_forecasts_error_names_cell(fitted, last_values, column, cell, message):
    rows = last_values.astype({column: object})
    rows.loc[3, column] = cell
    with pytest.raises(InputError, match=message):
        fitted.evaluate(forecasts=rows)


def test_given_forecasts_reject_missing_and_repeated_rows(fitted, last_values):
    for rows, split, message in [
        (last_values.drop([3, 4]), "test", f"lacks 2 of .*'{last_values['query'][3]}'"),
        (last_values[:0], "test", f"lacks {len(last_values):,} of"),
        (pd.concat([last_values, last_values[3:4]]), "test", "in an earlier row too"),
        (last_values, "val", "is not a query of the scored split"),
        (last_values.drop(columns="query"), "test", "has no column 'query'"),
    ]:
        with pytest.raises(InputError, match=message):
            fitted.evaluate(forecasts=rows, split=split)


def test_given_forecasts_accept_reformatted_keys():
    table = pd.DataFrame({"id": "007", "time": np.arange(50) / 3, "=x": 1.0, "caf\u00e9": 2.0})
    samples = load_dataset(DataConfig(history="2", horizon="1"), table)["val"]
    queries = samples.gather_queries()
    names = np.array(["'=x", "cafe\u0301"])[queries.variable]
    rows = pd.DataFrame(
        {"id": 7.0, "time": queries.time.round(3), "variable": names, "forecast": queries.value}
    )
    rows = rows.reset_index(names="query")
    found = read_forecasts(rows, samples, rows.index.values, DataConfig())
    np.testing.assert_array_equal(found["forecast"], queries.value)
    rows["variable"] = rows["variable"].str.upper()
    with pytest.raises(InputError, match="is not this query's variable"):
        read_forecasts(rows, samples, rows.index.values, DataConfig())


def test_given_forecasts_reject_ambiguous_decimal_mark(fitted, last_values, tmp_path):
    rows = last_values[["query"]].assign(forecast=1.234)
    rows.to_csv(tmp_path / "theirs.csv", sep="\t", decimal=",", index=False)
    with pytest.raises(InputError, match="decimal="):
        fitted.evaluate(forecasts=tmp_path / "theirs.csv")
    result = fitted.evaluate(forecasts=tmp_path / "theirs.csv", decimal=",")
    assert result["forecasts"] == fitted.evaluate(forecasts=rows)["forecasts"]


@pytest.mark.parametrize(
    ("low", "high", "records", "words"),
    [
        (-3, -1, 50, "50 records):\nMSE -2 [-3, -1]: mmists is better"),
        (1, 3, 50, "mmists is worse"),
        (-3, 1, 50, "within noise"),
        (None, None, 1, "no interval, as the split has only 1 record):\nMSE -2"),
    ],
)
def test_format_comparison_follows_interval(low, high, records, words):
    text = format_comparison(
        {"mse": {"estimate": -2, "low": low, "high": high, "records": records}}
    )
    assert text.endswith(words)


def test_commands_run_from_export_to_score(fitted, vitals, tmp_path):
    run = tmp_path / "run"
    table = tmp_path / "vitals.csv"
    out = tmp_path / "out"
    fitted.save(run)
    vitals.to_csv(table, index=False)
    source = ["--config", run / "config.yaml", "--data", table]
    assert run_command("mmists_jax.export", *source, "--out", out).returncode == 0
    truth = pd.read_csv(out / "test/targets.csv").rename(columns={"value": "forecast"})
    truth.to_parquet(tmp_path / "truth.parquet")
    options = ["--data", table, "--no-mllm", "--json", "--forecasts", tmp_path / "truth.parquet"]
    result = json.loads(run_command("mmists_jax.evaluate", "--run", run, *options).stdout)
    assert result["forecasts"]["mse"] == pytest.approx(0)
    assert 0 < result["difference"]["mse"]["low"] < result["mse"]


def test_error_sums_pool_group_ids(vitals):
    table = vitals.assign(patient=vitals["id"].str[-2:].astype(int) // 2)
    config = DataConfig(history="24h", horizon="6h", group_column="patient")
    data = load_dataset(config, table)
    queries = data.samples.gather_queries()
    sums = compute_error_sums(queries.value + 1, queries, data.samples, data.task)
    assert len(sums.counts) == 20 < len(data.samples.table.ids)
    assert sums.counts.sum() == len(queries.value)

    for other, groups in [(table, data.samples.table.groups), (vitals, None)]:
        assert (
            load_for_task(
                config, data.task, InputTables(other), is_split=False
            ).samples.table.groups
            == groups
        )
