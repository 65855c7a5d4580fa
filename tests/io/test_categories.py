import numpy as np
import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.io.tabular.categories import MAX_INDICATOR_COUNT
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime import chunks
from tests.io.contents import read_contents
from tests.support.tables import HOURS, build_frame, build_ids

SHIFT = {"categorical": ("shift",), "horizon": "6h"}


def build_wide(categories=("day", "late", "night"), id_count=2):
    frame = build_frame(build_ids(id_count), HOURS).drop(columns="variable")
    shift = pd.Series(categories).take(np.arange(len(frame)) % len(categories))
    return frame.rename(columns={"value": "load"}).assign(shift=shift.array)


def read_indicators(source, task=None, **options):
    table = read_histories(DataConfig(**SHIFT | options), InputTables(source), task)
    rows = table.observations
    return {
        name: rows.value[rows.variable == table.variables.index(name)].tolist()
        for name in table.indicators["shift"]
    }


def fit_task(table, **options):
    return load_dataset(DataConfig(**SHIFT | options), table).task


def test_each_category_is_an_input_and_no_target():
    wide = build_wide()
    assert read_indicators(wide)["shift=late"] == (wide["shift"] == "late").tolist()
    indicators = ("shift=day", "shift=late", "shift=night")
    task = fit_task(wide)
    assert (task.variables, task.targets, task.known_future) == (
        ("load", *indicators),
        ("load",),
        (),
    )
    assert fit_task(wide, known_future=("shift",)).known_future == indicators


@pytest.mark.parametrize("chunk_row_count", [50, 10_000])
def test_long_and_wide_tables_agree(chunk_row_count, tmp_path, monkeypatch):
    wide = build_wide(["day", None, "1,5", "night"])
    expected = read_contents(wide, **SHIFT)
    monkeypatch.setattr(chunks, "CHUNK_ROW_COUNT", chunk_row_count)
    long = wide.melt(["id", "time"]).sample(frac=1, random_state=0)
    long.to_csv(tmp_path / "long.csv", index=False)
    for source in long, tmp_path / "long.csv", wide.melt(["id", "time", "shift"]):
        assert read_contents(source, **SHIFT) == expected
    assert (
        read_contents(
            pd.concat([wide, wide]).assign(load=lambda x: x["load"] / 2), **SHIFT, duplicates="sum"
        )
        == expected
    )


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        ([True, False], ["Yes", "no"]),
        (["TRUE", "FALSE"], [1.0, 0.0]),
        ([3, 1, 2], ["3.0", "01", "2"]),
        (["Day", "Night"], [" day", "NIGHT"]),
        (["Aa", "AA", "aa"], pd.Categorical(["Aa", "AA", "aa"], ["aa", "other", "Aa", "AA"])),
    ],
)
def test_other_spellings_are_the_trained_categories(trained, given, caplog):
    task = fit_task(build_wide(trained))
    caplog.clear()
    indicators = read_indicators(build_wide(given), task)
    assert not caplog.records
    assert len(indicators) == len(trained)
    assert indicators == read_indicators(build_wide(trained))


def test_absent_and_unseen_categories_are_zeros(caplog):
    task = fit_task(build_wide())
    indicators = read_indicators(build_wide(["night", "strike"]), task)
    assert {name: values[:2] for name, values in indicators.items()} == {
        "shift=day": [0, 0],
        "shift=late": [0, 0],
        "shift=night": [1, 0],
    }
    assert "a shift of 'strike'" in caplog.text
    assert read_indicators(build_wide().drop(columns="shift"), task)["shift=day"] == []
    only_categories = build_wide().drop(columns="load").melt(["id", "time"])
    assert read_indicators(only_categories, task) == read_indicators(build_wide())


def test_only_frequent_categories_of_many_are_kept(caplog):
    names = [f"code {index}" for index in range(20)] * 5 + ["code 9"] * 4 + [*map(str, range(40))]
    indicators = read_indicators(build_wide(names))
    assert len(indicators) == MAX_INDICATOR_COUNT
    assert sum(indicators["shift=code 9"]) == 9
    assert all(name.startswith("shift=code") for name in indicators)
    assert "has 60 categories" in caplog.text


@pytest.mark.parametrize("is_joined", [False, True])
def test_static_codes_are_categories(is_joined):
    wide = build_wide(id_count=12).drop(columns="shift")
    statics = pd.DataFrame(
        {"id": build_ids(12), "ward": [1.5, 20] * 6, "smoker": [True, False] * 6}
    )
    options = {"static": ("ward", "smoker"), "categorical": ("ward", "smoker"), "horizon": "6h"}
    config = DataConfig(**options)
    task = load_dataset(config, wide.merge(statics)).task
    assert [static.categories for static in task.statics] == [("1.5", "20"), ("0", "1")]
    statics = statics.assign(ward=["1.50", "20.0"] * 6, smoker=["yes", "no"] * 6)
    tables = InputTables(wide, None, statics) if is_joined else InputTables(wide.merge(statics))
    values = read_histories(config, tables, task).statics
    assert (values["ward"][:2].tolist(), values["smoker"][:2].tolist()) == (
        ["1.5", "20"],
        ["1", "0"],
    )


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (build_wide(), {"categorical": ()}, "--categorical 'shift'"),
        (build_wide().melt(["id", "time"]), {"categorical": ()}, "--categorical 'shift'"),
        (build_wide(), {"categorical": ("shift", "shfit")}, "names 'shfit', which is no variable"),
        (build_wide(), {"targets": ("shift",)}, "both --targets and --categorical"),
        (build_wide(), {"targets": ("shift=day",)}, "both --targets and --categorical"),
        (build_wide([None]), {}, "has no value"),
        (build_wide(range(144)), {}, "none has 5 rows"),
        (build_wide(["died"] * 72 + ["lived"] * 72), {}, "constant within each id"),
        (build_wide().assign(**{"shift=day": range(144)}), {}, "is named like a category"),
    ],
)
def test_invalid_categories_are_rejected(table, options, message):
    with pytest.raises(InputError, match=message):
        fit_task(table, **options)
