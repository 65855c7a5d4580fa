import dataclasses

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.data.splits import SPLITS
from mmists_jax.data.windows import shift_origins
from mmists_jax.models.mmists.features.seasonality import encode_calendar
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime.ragged import expand_ranges


def generate_table(ids, seed=0):
    random = np.random.default_rng(seed)
    sizes = random.integers(1, 200, ids)
    return pd.DataFrame(
        {
            "id": np.repeat([f"id{i}" for i in range(ids)], sizes),
            "time": random.integers(0, 400, sizes.sum()) / 4,
            "variable": random.choice(["a", "b", "c"], sizes.sum()),
            "value": random.normal(size=sizes.sum()),
        }
    ).drop_duplicates(["id", "time", "variable"])


def load_frame(frame, **options):
    return load_dataset(DataConfig(**{"history": "20", "horizon": "5"} | options), frame)


def collect_target_rows(samples):
    return set(expand_ranges(*samples.windows["queries"].T)[0])


def collect_ids_by_split(data):
    return [{data.samples.table.ids[r] for r in data[name].windows["record"]} for name in SPLITS]


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("ids", [3, 50])
def test_windows_hold_history_and_disjoint_targets(ids, seed):
    data = load_frame(generate_table(ids, seed), stride=["1", "5", "7"][seed % 3])
    rows = data.samples.table.observations
    for window in data.samples.windows:
        age = np.where(rows.record == window["record"], window["origin"] - rows.time, np.nan)
        past = (age >= 0) & (age < 20) if window["just_after"] else (age > 0) & (age <= 20)
        assert np.flatnonzero(past).tolist() == list(range(*window["history"]))
        lead = -age[slice(*window["queries"])]
        assert len(lead) and (lead >= 0).all() and (lead <= 5).all()
        assert window["queries"][0] >= window["history"][1]
    assert 0.1 < data["train"].windows["just_after"].mean() < 0.8

    shift = np.random.default_rng(seed).uniform(0, 5, len(data["train"]))
    moved = shift_origins(data["train"], shift, 20, 5)
    assert (moved.windows["queries"][:, 0] >= moved.windows["history"][:, 1]).all()
    train, val, test = (collect_target_rows(data[name]) for name in SPLITS)
    assert not ((train | collect_target_rows(moved)) & (val | test) or val & test)


@pytest.mark.parametrize("tenths", [False, True])
def test_windows_cover_all_later_observations(tenths):
    frame = generate_table(40)
    if tenths:
        frame["time"] = (frame["time"] * 4 // 10) * 0.1
        frame = frame.drop_duplicates(["id", "time", "variable"])
    samples = load_frame(frame, horizon="0.1" if tenths else "5").samples
    rows = samples.table.observations
    assert collect_target_rows(samples) == set(
        np.flatnonzero(rows.time > samples.table.get_time_range()[0][rows.record])
    )


def test_default_split_is_by_time_for_few_ids(caplog):
    caplog.set_level("INFO", "mmists")
    data = load_frame(generate_table(4))
    time = data.samples.target_rows.time
    train, val, test = (time[list(collect_target_rows(data[name]))] for name in SPLITS)
    assert (
        train.max()
        < data.task.cutoffs[0]
        <= val.min()
        <= val.max()
        < data.task.cutoffs[1]
        <= test.min()
    )
    assert "Read 4 ids, 3 variables" in caplog.text
    assert "split by time" in caplog.text


def test_hash_split_is_stable_as_ids_arrive():
    later = generate_table(120)
    earlier = later[later["id"].str[2:].astype(int) % 2 == 0]
    for before, after in zip(
        collect_ids_by_split(load_frame(earlier)),
        collect_ids_by_split(load_frame(later)),
        strict=True,
    ):
        assert before and before < after


def test_group_split_keeps_groups_together():
    frame = generate_table(90).assign(patient=lambda rows: rows["id"].str[2:].astype(int) // 3)
    groups = [
        {int(name[2:]) // 3 for name in ids}
        for ids in collect_ids_by_split(load_frame(frame, group_column="patient"))
    ]
    assert all(groups)
    assert sum(map(len, groups)) == len(set().union(*groups))


def test_split_follows_column_and_cutoffs():
    frame = generate_table(3)
    by_id = frame.assign(part=frame["id"].map({"id0": "Test", "id1": "train", "id2": "validation"}))
    assert collect_ids_by_split(load_frame(by_id, split_column="part")) == [
        {"id1"},
        {"id2"},
        {"id0"},
    ]
    data = load_frame(frame, cutoffs=("30", "50"))
    assert (
        data.samples.target_rows.time[list(collect_target_rows(data["val"]))].max()
        < 50
        == data.task.cutoffs[1]
    )
    with pytest.raises(InputError, match="would leak"):
        load_frame(
            frame.assign(part=np.where(frame["time"] < 50, "val", "train")), split_column="part"
        )


def test_scaling_uses_train_split_without_outliers():
    frame = generate_table(4)
    clean = load_frame(frame).task
    changed = frame.assign(value=frame["value"] + 100 * (frame["time"] >= clean.cutoffs[0]))
    changed.loc[changed["time"].idxmin(), "value"] = 1e6
    scaling = load_frame(changed).task.scaling
    np.testing.assert_allclose(scaling.center, clean.scaling.center, atol=0.05)
    np.testing.assert_allclose(scaling.spread, clean.scaling.spread, rtol=0.05)


def test_queries_cover_only_targets():
    samples = load_frame(generate_table(4), targets=("b",)).samples
    assert set(samples.gather_queries().variable) == {1}
    assert samples.count_observations().any(axis=0).all()
    with pytest.raises(InputError, match="unknown variable 'z'"):
        load_frame(generate_table(4), targets=("z",))


def test_samples_hold_only_past_notes(vitals, notes):
    samples = load_dataset(DataConfig(history="10h", horizon="6h"), vitals, notes).samples
    assert samples.count_rows("notes").any()
    for i, window in enumerate(samples.windows):
        own = notes[notes["id"] == samples.table.ids[window["record"]]]
        age = window["origin"] - (own["time"] - pd.Timestamp(0)).dt.total_seconds()
        inside = age.between(0, 36000, inclusive="left" if window["just_after"] else "right")
        assert samples.gather_notes(i) == list(zip(age[inside], own["text"][inside], strict=True))


def test_calendar_uses_periods_covered_by_training(vitals):
    task = load_dataset(DataConfig(history="10h", horizon="6h"), vitals).task
    assert task.periods == (86400, 604800)
    monday, tuesday, next_monday = encode_calendar(
        np.array([0, 1, 7]) * 86400.0 + 1736150000, task.periods
    )
    np.testing.assert_allclose(monday, next_monday, atol=1e-5)
    assert 0 < np.isclose(monday, tuesday, atol=1e-5).sum() < len(monday)


def test_limits_reject_oversized_data(monkeypatch):
    samples = load_frame(generate_table(3)).samples
    wide = dataclasses.replace(samples.table, variables=("v",) * (limits.MAX_VARIABLES + 1))
    with pytest.raises(InputError, match="2,001 variables, and the limit"):
        limits.check_samples(dataclasses.replace(samples, table=wide))
    monkeypatch.setattr(limits, "MAX_WINDOW_ROWS", 5)
    with pytest.raises(InputError, match="a window of id"):
        limits.check_samples(samples)
    monkeypatch.setattr(limits, "MAX_WINDOWS", 5)
    with pytest.raises(InputError, match="longer --stride"):
        limits.check_samples(samples)


def test_summary_warns_of_unused_notes(vitals, notes, caplog):
    config = DataConfig(history="24h", horizon="6h")
    load_dataset(config, vitals, notes)
    assert "have a note" not in caplog.text
    load_dataset(config, vitals, notes.assign(time=notes["time"] - pd.Timedelta("300D")))
    assert "0 of the windows have a note" in caplog.text


def test_task_ignores_test_values():
    def task(last):
        table = pd.DataFrame({"time": range(100), "x": np.sin(range(100)), "flat": 2.0})
        table.loc[99, ["x", "flat"]] = last
        return load_dataset(DataConfig(history="4", horizon="2"), table).task

    assert task(1000).model_dump_json() == task(2).model_dump_json()
