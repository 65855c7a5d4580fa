"""Properties that hold for any table, on seeded examples."""

import csv
import datetime
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jaxtyping import TypeCheckError

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.durations import SECONDS, format_duration, parse_duration
from mmists_jax.data.splits import SPLITS
from mmists_jax.data.times import format_time
from mmists_jax.io.tabular.table_reader import read_table
from mmists_jax.io.tabular.time_parser import parse_instant
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime.ragged import expand_ranges

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")

KEYS = st.tuples(st.sampled_from("abc"), st.integers(0, 400), st.sampled_from("xy"))
CELLS = st.one_of(
    st.sampled_from(["", "NA", "1,5", "1.234", "<2", "1e400", "-0", "202401", '"', "\0", "(3)"]),
    st.sampled_from(["01/02/2024", "2024-13-01", "2024-01-05 08:00-09:00", "0001-01-01T00:00Z"]),
    st.text(max_size=6),
    st.integers().map(str),
    st.datetimes().map(str),
)


@st.composite
def generate_datasets(draw):
    keys = draw(st.lists(KEYS, min_size=30, max_size=90, unique=True))
    table = pd.DataFrame(keys, columns=["id", "time", "variable"])
    table = table.assign(time=table["time"] * draw(st.sampled_from([0.1, 1, 7])), value=table.index)
    history, horizon = (str(draw(st.sampled_from([0.3, 5, 40, 900]))) for _ in range(2))
    stride = draw(st.sampled_from([None, "0.7", "13"]))
    try:
        return load_dataset(DataConfig(history=history, horizon=horizon, stride=stride), table)
    except InputError:  # a split has no window
        assume(False)


@given(generate_datasets())
def test_history_precedes_origin_and_targets(dataset):
    windows = dataset.samples.windows
    time = dataset.samples.table.observations.time
    rows, sample = expand_ranges(*windows["history"].T)
    origin = windows["origin"][sample]
    assert ((time[rows] < origin) | (windows["just_after"][sample] & (time[rows] == origin))).all()
    assert (time[rows] < time[windows["queries"][sample, 0]]).all()


@given(generate_datasets())
def test_splits_share_no_target(dataset):
    targets = [set(expand_ranges(*dataset[name].windows["queries"].T)[0]) for name in SPLITS]
    assert sum(map(len, targets)) == len(set().union(*targets))


@settings(max_examples=10)
@given(seed=st.integers(0, 2**31), prefix=st.text("aZ0é-", min_size=1, max_size=4))
def test_predict_ignores_row_order_and_id_text(fitted, vitals, seed, prefix):
    table = vitals[:250]
    expected = fitted.predict(table, every="3h", mllm=False)
    changed = table.assign(id=prefix + table["id"]).sample(frac=1, random_state=seed)
    actual = fitted.predict(changed, every="3h", mllm=False)
    pd.testing.assert_frame_equal(actual.drop(columns="id"), expected.drop(columns="id"))


@settings(max_examples=15)
@given(
    st.sampled_from(["America/Sao_Paulo", "Asia/Kathmandu", "Europe/Dublin"]), st.integers(0, 365)
)
def test_model_inputs_ignore_time_zone(zone, day):
    times = pd.Timestamp("2018-01-01", tz="UTC") + pd.to_timedelta(
        24 * day + 7 * np.arange(99), "h"
    )
    config = DataConfig(history="2d", horizon="1d")
    expected, actual = (
        load_dataset(config, pd.DataFrame({"time": column, "x": np.sin(np.arange(99))}))
        for column in (times, times.tz_convert(zone).astype(str))
    )
    assert actual.digest == expected.digest
    assert actual.task.model_dump_json() == expected.task.model_dump_json()


@given(st.integers(1, 999), st.sampled_from(["ms", "s", "min", "h", "d", "w"]))
def test_duration_round_trips(count, unit):
    length = parse_duration(f"{count}{unit}", "--history", 1.0, True).length
    assert length == pytest.approx(count * SECONDS[unit])
    text = format_duration(length, 1.0, digits=6)
    assert parse_duration(text, "--history", 1.0, True).length == pytest.approx(length, rel=1e-5)


@given(
    st.datetimes(datetime.datetime(1900, 1, 1), datetime.datetime(2100, 1, 1)),
    st.sampled_from(["naive", "zoned"]),
)
def test_time_round_trips(moment, clock):
    seconds = (moment - datetime.datetime(1970, 1, 1)).total_seconds()
    parsed = parse_instant(format_time(seconds, clock), "--origin", clock, DataConfig())
    assert parsed == pytest.approx(seconds, abs=2e-6, rel=0)


@given(
    st.lists(
        st.tuples(st.integers(0, 9999), st.sampled_from(list(SECONDS))), min_size=1, max_size=3
    ),
    st.sampled_from(["", " "]),
    st.sampled_from(["-{}", "{}x", "{} 5", "h{}", "{}.", "{}, 1h"]),
)
def test_parse_duration_returns_positive_length_or_input_error(parts, space, corruption):
    text = space.join(f"{hundredths / 100}{space}{unit}" for hundredths, unit in parts)
    expected = sum(hundredths / 100 * SECONDS[unit] for hundredths, unit in parts)
    if expected:
        length = parse_duration(text, "--history", 1.0, True).length
        assert length == pytest.approx(expected, rel=1e-12, abs=0)
    else:
        with pytest.raises(InputError, match="must be a positive length"):
            parse_duration(text, "--history", 1.0, True)
    with pytest.raises(InputError, match="write a length such as"):
        parse_duration(corruption.format(text), "--history", 1.0, True)


@settings(max_examples=200)
@given(row=st.integers(0, 11), column=st.sampled_from(["id", "time", "x"]), cell=CELLS)
def test_one_corrupt_cell_changes_no_other_row_or_raises_input_error(
    tmp_path_factory, row, column, cell
):
    times = pd.date_range("2024-01-13 08:30", periods=12, freq="D")
    table = pd.DataFrame(
        {"id": list("ab") * 6, "time": times.astype(str), "x": np.arange(12) + 0.5}
    )
    intact = table.drop(index=row).assign(time=[time.timestamp() for time in times.delete(row)])
    table = table.astype(str)
    table.loc[row, column] = cell
    path = tmp_path_factory.getbasetemp() / "generated.csv"
    table.to_csv(path, index=False, quoting=csv.QUOTE_ALL, escapechar="\\")
    try:
        actual = read_table(path, None, DataConfig())
    except InputError as error:
        assert re.search(rf"row {row + 2}\b|zero bytes", str(error))
        return
    rows = actual.observations
    assert np.isfinite([rows.time, rows.value]).all()
    assert len(rows) <= len(table)
    actual_rows = zip(np.array(actual.ids)[rows.record], rows.time, rows.value, strict=True)
    assert set(intact.itertuples(index=False, name=None)) <= set(actual_rows)


def test_shape_annotations_are_enforced():
    with pytest.raises(TypeCheckError):
        expand_ranges(np.zeros(2, int), np.ones(1, int))
