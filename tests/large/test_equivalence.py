"""A table gives the same results, warnings and errors in many batches as in one."""

import logging
import mmap

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.config import DataConfig
from mmists_jax.data import dataset as dataset_module
from mmists_jax.io.tabular.table_reader import read_table
from mmists_jax.models.priors import statistics
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.large import random_tables
from tests.large.random_tables import FAULTS, FORMATS, describe_outcome
from tests.support.commands import SMALL

WINDOWS = {"history": "2d", "horizon": "1d"}


@pytest.fixture
def rows():
    return random_tables.generate_rows(np.random.default_rng(0), 10).iloc[:, :4]


@pytest.fixture
def compare_outcomes(tiny_chunks, caplog):
    def compare_outcomes(table, options, chunk_row_count=67):
        caplog.set_level(logging.INFO, "mmists")
        caplog.clear()
        expected = describe_outcome(table, options)
        expected_messages = caplog.messages
        caplog.clear()
        with tiny_chunks(chunk_row_count):
            actual = describe_outcome(table, options)
        # Only the order of a sum differs.
        errors = (outcome.pop("baseline errors", []) for outcome in (actual, expected))
        np.testing.assert_allclose(*errors, rtol=1e-12)
        assert actual == expected
        assert caplog.messages == expected_messages
        return actual

    return compare_outcomes


@pytest.mark.parametrize("seed", range(18))
def test_valid_table_is_independent_of_chunk_size(seed, tmp_path, compare_outcomes):
    case = random_tables.generate_valid_case(seed, tmp_path)
    assert "digest" in compare_outcomes(*case, chunk_row_count=50 + 3 * seed)


@pytest.mark.parametrize(("index", "fault"), list(enumerate(FAULTS)))
def test_error_is_independent_of_chunk_size(index, fault, tmp_path, compare_outcomes):
    case = random_tables.generate_faulty_case(fault, FORMATS[index % len(FORMATS)], tmp_path)
    assert FAULTS[fault][2] in compare_outcomes(*case)["error"]


def test_conflicts_are_counted_over_all_partitions(rows, compare_outcomes):
    repeats = rows.dropna()[::25].assign(value=-1.0, device="b")
    table = pd.concat([rows.assign(device="a"), repeats], ignore_index=True)
    error = compare_outcomes(table, WINDOWS)["error"]
    assert f"has {len(repeats)} values in conflict" in error and "'device' tells them" in error


def test_last_batch_settles_date_order_and_decimal_mark(tmp_path, tiny_chunks):
    lines = [f"{index};0{1 + index % 9}/02/2024;1,234" for index in range(40)]
    path = tmp_path / "rows.csv"
    path.write_text("\n".join(["id;time;x", *lines, "last;02/13/2024;1,234.5"]))
    with tiny_chunks(8):
        observations = read_table(path, None, DataConfig()).observations
    assert observations.time[0] == pd.Timestamp("2024-01-02").timestamp()
    assert set(observations.value) == {1234, 1234.5}


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b'1,2024-01-06,hr,"3\n', "row 402: a quote opens"),
        (b"1,2024-01-06,hr,3,4\n", "row 402: '1,2024-01-06,hr,3,4' has 5 cells"),
        ("1,2024-01-06,é,3\n".encode() + b"\xff", "line 403: byte 0xff"),
        ("1,2024-01-06,é,3\n".encode("cp1252"), None),
        (b",,,\nid,time,variable,value\n", None),
    ],
)
def test_csv_ending_is_independent_of_chunk_size(ending, message, rows, tmp_path, compare_outcomes):
    (path := tmp_path / "rows.csv").write_bytes(rows.to_csv(index=False).encode() + ending)
    outcome = compare_outcomes(path, WINDOWS)
    assert "digest" in outcome if message is None else message in outcome["error"]


def test_parquet_range_index_is_restored_in_batches(rows, tmp_path, compare_outcomes):
    rows[["value"]].set_axis(pd.RangeIndex(5, 805, 2, name="time")).to_parquet(tmp_path / "a.pq")
    assert "digest" in compare_outcomes(tmp_path / "a.pq", {"history": "20", "horizon": "5"})


def test_static_table_joins_every_batch(rows, tmp_path, compare_outcomes):
    pd.DataFrame({"id": np.arange(9) * 7, "age": "1,5", "sex": "f"}).to_csv(
        tmp_path / "static.csv", sep=";", index=False
    )
    options = WINDOWS | {"static_table": str(tmp_path / "static.csv"), "static": ("age", "sex")}
    assert '"name":"age"' in compare_outcomes(rows, options)["task"]


def test_forecasts_and_scores_are_independent_of_chunk_size(rows, tmp_path, tiny_chunks):
    rows.to_parquet(path := tmp_path / "rows.parquet")

    def run_model():
        model = Forecaster(**WINDOWS, settings={"train.epochs": 0}).fit(path)
        scores = model.evaluate(thresholds={"hr": 5})
        return model.predict(path, every="12h"), pd.json_normalize(scores)

    expected = run_model()
    with tiny_chunks(30):
        actual = run_model()
    for frames in zip(actual, expected, strict=True):
        pd.testing.assert_frame_equal(*frames, rtol=1e-3, atol=1e-3)


def test_window_tokens_are_independent_of_chunk_size(fitted_with_prompt, vitals, tiny_chunks):
    table = vitals[vitals["id"].isin(vitals["id"].unique()[:6])]
    expected = fitted_with_prompt.predict(table, every="2h")
    with tiny_chunks(30):
        actual = fitted_with_prompt.predict(table, every="2h")
    pd.testing.assert_frame_equal(actual, expected, rtol=1e-2)


def is_file_backed(array):
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(getattr(array, "obj", array), mmap.mmap)


def test_training_on_file_backed_columns_gives_same_forecasts(vitals, tiny_chunks):
    def list_columns(model):
        observations = model.load_evaluation_data(split="train").samples.table.observations
        return observations.record, observations.time, observations.variable, observations.value

    def fit_model():
        settings = SMALL | {"train.epochs": 1}
        return Forecaster(history="24h", horizon="6h", settings=settings, mllm=False).fit(vitals)

    expected = fit_model()
    with tiny_chunks(1000):
        actual = fit_model()
    assert all(map(is_file_backed, list_columns(actual)))
    assert not any(map(is_file_backed, list_columns(expected)))
    forecasts = (model.predict(vitals, every="6h") for model in (actual, expected))
    pd.testing.assert_frame_equal(*forecasts, check_exact=True)


def test_long_variable_is_summarised_from_sample(monkeypatch):
    time = np.arange(24_000)
    frame = pd.DataFrame({"time": time, "x": 10 + np.sin(time * np.pi / 12) + (time == 7) * 50})
    observations = read_table(frame, None, DataConfig()).observations
    expected = statistics.compute_variable_statistics(observations, 1, 48.0)
    monkeypatch.setattr(statistics, "MAX_SUMMARISED_ROW_COUNT", 1000)  # one row in each period
    actual = statistics.compute_variable_statistics(observations, 1, 48.0)
    exact = [statistics.ROW_COUNT_COLUMN, statistics.MINIMUM_COLUMN, statistics.MAXIMUM_COLUMN]
    np.testing.assert_array_equal(actual[:, exact], expected[:, exact])
    np.testing.assert_allclose(actual[:, :7], expected[:, :7], rtol=0.06)


def test_huge_validation_split_is_subsampled(rows, monkeypatch):
    dataset = load_dataset(DataConfig(**WINDOWS), rows)
    index = dataset["val"].windows["index"]
    np.testing.assert_array_equal(dataset.select_validation_samples().windows["index"], index)
    target_count = dataset["val"].count_rows("queries").sum()
    monkeypatch.setattr(dataset_module, "MAX_VALIDATION_TARGET_COUNT", target_count / 4)
    selected = dataset.select_validation_samples().windows["index"]
    assert len(selected) == -(-len(index) // 4) and np.isin(selected, index).all()


def test_huge_train_split_is_subsampled_only_for_prior(rows, monkeypatch):
    dataset = load_dataset(DataConfig(**WINDOWS), rows)
    index = dataset["train"].windows["index"]
    target_count = dataset["train"].count_rows("queries").sum()
    monkeypatch.setattr(dataset_module, "MAX_TRAINING_TARGET_COUNT", target_count / 4)
    selected = dataset.select_training_samples("train", has_prior=True).windows["index"]
    assert len(selected) == -(-len(index) // 4) and np.isin(selected, index).all()
    assert len(dataset.select_training_samples("train", has_prior=False)) == len(index)
