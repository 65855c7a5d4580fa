"""The deployed model has trained on the newest rows, and is scored on held-out ones."""

import copy

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from tests.support.commands import DEFAULT_REFIT, SMALL

pytestmark = pytest.mark.slow

DAYS = pd.date_range("2024-03-04", periods=240)
OLD_DAY_COUNT = 170
OPTIONS = {"history": "10d", "horizon": "5d", "known_future": "outage", "mllm": False}


def build_table(day_count, ids=range(7), reversal_day=OLD_DAY_COUNT):
    """An outage subtracts 12 from the load, and adds 12 from `reversal_day` on."""
    frames = []
    for index in ids:
        random = np.random.default_rng(index)
        outage = 1.0 * (random.random(len(DAYS)) < 0.3)
        effect = np.where(np.arange(len(DAYS)) < reversal_day, -12, 12)
        columns = {
            "id": f"site-{index}",
            "time": DAYS,
            "outage": outage,
            "load": 60 + effect * outage + random.normal(0, 1, len(DAYS)),
            "rare": 30.0 * (random.random(len(DAYS)) < 0.012),
        }
        frames.append(pd.DataFrame(columns)[:day_count])
    return pd.concat(frames, ignore_index=True)


def measure_effect(model, day):
    table = build_table(len(DAYS))
    forecasts = model.predict(table, every="1d", origin=DAYS[day]).query("variable == 'load'")
    means = forecasts.merge(table).groupby("outage")["forecast"].mean()
    return means[1] - means[0]


def get_scored_times(model, *tables):
    samples = model.load_evaluation_data(*tables, split="test").samples
    return pd.to_datetime(samples.target_rows.time[samples.locate_queries()], unit="s")


@pytest.fixture(scope="module")
def model():
    settings = SMALL | DEFAULT_REFIT | {"train.epochs": None}
    return Forecaster(**OPTIONS, settings=settings).fit(build_table(OLD_DAY_COUNT))


def test_fit_refits_and_scores_held_out_weights(model):
    assert model.model.is_refit and model.config.train.refit is None
    assert model.evaluate()["before_refit"]
    assert measure_effect(model, 160) == pytest.approx(-12, abs=2)


def test_evaluate_scores_trained_rows_with_weights_from_before_refit(model):
    result = model.evaluate(build_table(OLD_DAY_COUNT, ids=range(3)), split="all")
    assert result["before_refit"] and result["samples"] > 0 and result["trained_samples"] > 0


def test_rare_event_has_its_base_rate(model):
    forecasts = model.predict(build_table(OLD_DAY_COUNT), every="1d", thresholds={"rare": 0})
    assert 0.004 < forecasts["p_above"].min() <= forecasts["p_above"].mean() < 0.035


def test_warm_start_learns_reversed_effect_and_keeps_it(model):
    updated = copy.copy(model).fit(build_table(220), warm_start=True)
    assert measure_effect(updated, 225) == pytest.approx(12, abs=3)
    assert get_scored_times(updated).min() >= DAYS[OLD_DAY_COUNT]
    updated.fit(build_table(221), warm_start=True)
    assert measure_effect(updated, 225) == pytest.approx(12, abs=3)


def test_warm_start_accepts_one_new_day(model):
    table = build_table(OLD_DAY_COUNT + 1, reversal_day=len(DAYS))
    updated = copy.copy(model).fit(table, warm_start=True)
    assert updated.model.metadata.end_time == DAYS[OLD_DAY_COUNT].timestamp()
    assert set(get_scored_times(updated)) == {DAYS[OLD_DAY_COUNT]}
    assert measure_effect(updated, 160) == pytest.approx(-12, abs=2)
    with pytest.raises(InputError, match="only a refit would learn"):
        copy.copy(model).fit(table, warm_start=True, refit=False)


def test_warm_start_accepts_new_ids_on_same_dates(model, tmp_path):
    table = build_table(OLD_DAY_COUNT, ids=range(9))
    copy.copy(model).fit(table, warm_start=True).save(tmp_path / "run")
    samples = Forecaster.load(tmp_path / "run").load_evaluation_data(table, split="test").samples
    assert {samples.table.ids[index] for index in samples.windows["record"]} == {"site-7", "site-8"}


def test_warm_start_rejects_table_with_nothing_new(model):
    with pytest.raises(InputError, match="trained on every row"):
        copy.copy(model).fit(build_table(OLD_DAY_COUNT), warm_start=True)


def test_refit_learns_change_in_held_out_rows():
    settings = SMALL | DEFAULT_REFIT | {"train.epochs": None}
    model = Forecaster(**OPTIONS, settings=settings).fit(build_table(210))
    assert measure_effect(model, 225) == pytest.approx(12, abs=3)
