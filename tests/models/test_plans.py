import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.permutation import permute_feature
from mmists_jax.models.mmists.features.known_future import TIME_SCALES, compute_signals
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.tables import HOURS, build_dosed_table, build_frame

OPTIONS = {"history": "12h", "horizon": "6h", "known_future": ("dose",)}
TABLE = build_dosed_table(4)[0]


def test_impulses_match_direct_sum():
    dataset = load_dataset(DataConfig(**OPTIONS), TABLE)
    table = dataset.samples.table
    task = dataset.task
    rows = table.observations.select_rows(table.observations.variable == 0)
    time = np.random.default_rng(0).uniform(rows.time.min(), rows.time.max(), 50)
    time[:5] = rows.time[rows.record == 2][:5]
    record = np.full(50, 2)
    features = compute_signals(table, task, 0, record, time)
    own = rows.select_rows(rows.record == 2)
    age = time[:, None] - own.time[None]
    for column, scale in enumerate(task.horizon * TIME_SCALES, 5):
        expected = (np.exp(-age.clip(min=0) / scale) * (age >= 0)) @ own.value
        actual = features[:, column]
        np.testing.assert_allclose(actual / actual.max(), expected / expected.max(), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targets": ("dose",)}, "in both"),
        ({"known_future": ("dosage",)}, "unknown variable 'dosage'"),
        ({"known_future": ("dose", "level", "noise")}, "none to forecast"),
    ],
)
def test_known_future_rejects_bad_names(options, message):
    with pytest.raises(InputError, match=message):
        load_dataset(DataConfig(**OPTIONS | options), TABLE)


@pytest.mark.parametrize(("run_length", "is_held"), [(12, True), (1, False)])
def test_restated_level_reads_as_its_changes(run_length, is_held):
    dose = build_frame(["a"], HOURS, 2.0 * (np.arange(72) // run_length % 3 == 1), "dose")
    level = build_frame(["a"], HOURS)
    config = DataConfig(**OPTIONS)
    restated, changes = (
        load_dataset(config, pd.concat([level, rows]))
        for rows in (dose, dose[dose["value"].diff() != 0])
    )
    time = restated.samples.target_rows.time + 600
    features = [
        compute_signals(dataset.samples.table, restated.task, 0, np.zeros(72, int), time)
        for dataset in (restated, changes)
    ]
    assert restated.task.piecewise_constant_variables == ("dose",) * is_held
    assert np.allclose(*features, atol=1e-5) == is_held


def test_monthly_plans_survive_unpermuted_copy():
    months = pd.date_range("2015-01-01", periods=60, freq="MS")
    table = pd.concat([build_frame(["a"], months), build_frame(["a"], months, range(60), "dose")])
    dataset = load_dataset(DataConfig(history="6mo", horizon="1mo", known_future=("dose",)), table)
    samples = dataset["val"]
    task = dataset.task
    copied = permute_feature(samples, task, None, np.arange(len(samples)))
    sample = samples.gather_queries().sample
    time = samples.target_rows.time[samples.locate_queries()]
    expected, actual = (
        compute_signals(part.table, task, 0, part.windows["record"][sample], time)[:, 1]
        for part in (samples, copied)
    )
    np.testing.assert_array_equal(actual, expected)
