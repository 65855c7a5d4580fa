"""No row or note at or after the origin changes a forecast, whatever its timestamp."""

import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.config import DataConfig
from mmists_jax.data.task import Task
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.preprocessing.dataset_builder import load_dataset, load_for_task
from tests.support.tables import DAYS, HOURS, build_frame

TESTS = Path(__file__).parents[1]
FORMAT_2 = TESTS / "format_2"
SEEDS = range(4)
MONTH_ENDS = pd.date_range(end="2022-11-30", periods=40, freq="ME")
WINTER_DAYS = pd.date_range(end="2025-03-28", periods=40, tz="Europe/Berlin")
NUMBER_COLUMNS = ["forecast", "q0.1", "q0.5", "q0.9"]


def draw_later_times(random, origin, count):
    """From seconds to a year after `origin`, and `origin` itself. A third are at midnight."""
    seconds = np.exp(random.uniform(0, 17.3, count)).round() * (np.arange(count) > 0)
    times = origin + pd.to_timedelta(seconds, "s")
    return times.where(np.arange(count) % 3 != 2, times.normalize() + pd.Timedelta("24h"))


def draw_later_rows(random, origin, ids, variables, count=30):
    rows = {
        "id": random.choice([*ids, "a later id"], count),
        "time": draw_later_times(random, origin, count),
        "variable": random.choice([*variables, "a later variable"], count),
        "value": random.normal(size=count) * 10 ** random.uniform(-3, 7, count),
    }
    return pd.DataFrame(rows).drop_duplicates(["id", "time", "variable"])


def format_with_random_offsets(random, times):
    zones = (datetime.timezone(datetime.timedelta(hours=h)) for h in random.uniform(-9, 9, 99) // 1)
    return [str(time.tz_convert(zone)) for time, zone in zip(times, zones, strict=False)]


def assert_same_forecasts(actual, expected):
    """An id or variable that only later rows have adds forecasts, and changes no other."""
    is_shared = actual["id"].isin(expected["id"]) & actual["variable"].isin(expected["variable"])
    actual = actual[is_shared].reset_index(drop=True)
    assert expected[NUMBER_COLUMNS].notna().all().all()
    np.testing.assert_allclose(actual[NUMBER_COLUMNS], expected[NUMBER_COLUMNS], 1e-5, 1e-5)
    keys = expected.columns.difference(NUMBER_COLUMNS)
    assert actual[keys].map(str).values.tolist() == expected[keys].map(str).values.tolist()


@pytest.mark.parametrize(
    ("times", "origin", "lengths", "is_text"),
    [
        (HOURS, "2025-05-08", ("2d", "6h", "1h"), False),
        (MONTH_ENDS[:-1], "2022-11-30", ("1y", "4mo", "1mo"), False),
        (MONTH_ENDS[:-1].tz_localize("Asia/Tokyo"), "2022-11-30T00+09", ("1y", "4mo", "1mo"), True),
        (WINTER_DAYS, "2025-03-29T00+01", ("1mo", "7d", "1d"), False),
        (WINTER_DAYS, "2025-03-29T00+01", ("1mo", "7d", "B"), True),
    ],
)
def test_zero_shot_forecasts_ignore_later_rows(times, origin, lengths, is_text):
    history, horizon, every = lengths
    model = Forecaster.load_pretrained(history=history, horizon=horizon)
    origin = pd.Timestamp(origin)
    origin = origin.tz_convert(times.tz) if times.tz else origin
    table = build_frame(["m", "n"], times.astype(str) if is_text else times)
    expected = model.predict(table, every=every, origin=origin)
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        later = draw_later_rows(random, origin, ["m", "n"], ["load"])
        if is_text:
            later["time"] = format_with_random_offsets(random, later["time"])
        actual = model.predict(pd.concat([later, table]), every=every, origin=origin)
        assert_same_forecasts(actual, expected)


def test_stored_run_forecasts_ignore_later_rows_and_notes():
    backbone = TESTS / "format_1_unfinished" / "backbone"
    model = Forecaster.load(FORMAT_2 / "refitted" / "run", backbone=backbone)
    origin = pd.Timestamp("2025-04-20")
    table = pd.read_csv(FORMAT_2 / "generated_table.csv", parse_dates=["time"])
    table = table.melt(["id", "time"]).dropna()
    is_plan = table["variable"] == "promotion"
    table = table[table["time"] < origin + is_plan.astype(int) * pd.Timedelta("4D")]
    notes = pd.read_csv(FORMAT_2 / "generated_notes.csv", parse_dates=["time"])
    notes = notes.assign(time=notes["time"].dt.normalize()).query("time < @origin")
    request = {"every": "1d", "origin": origin}
    expected = model.predict(table, notes=notes, **request)
    delayed = notes.assign(time=notes["time"] + pd.Timedelta("1D"))
    assert not expected.equals(model.predict(table, notes=delayed, **request))
    ids = table["id"].unique()
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        rows = draw_later_rows(random, origin, ids, ["sales", "returns", "temperature"])
        plans = draw_later_rows(random, origin + pd.Timedelta("4D"), ids, ["promotion"])
        times = draw_later_times(random, origin, 30)
        times = times.append(pd.date_range(origin + pd.Timedelta("6h"), periods=200))
        later_notes = pd.DataFrame({"id": random.choice(ids, 230), "time": times, "text": "Storm."})
        actual = model.predict(
            pd.concat([table, rows, plans]), notes=pd.concat([notes, later_notes]), **request
        )
        assert_same_forecasts(actual, expected)


def build_notes(times):
    return pd.DataFrame({"id": "a", "time": times, "text": [f"note {time}" for time in times]})


def fit_stored_task(table, notes):
    task = load_dataset(DataConfig(history="2d", horizon="1d"), table, notes).task
    return Task.model_validate_json(task.model_dump_json())


def read_note_times(task, table, notes):
    times = read_histories(DataConfig(), InputTables(table, notes), task).notes.time
    return pd.to_datetime(times, unit="s").tolist()


def test_run_stores_whether_dates_count_from_end_of_day():
    notes = build_notes(["2025-05-06"])
    hourly = build_frame(["a"], pd.date_range("2025-05-01", periods=400, freq="h"))
    daily = build_frame(["a"], DAYS)
    for table in (hourly, daily):
        assert read_note_times(fit_stored_task(daily, notes), table, notes) == [HOURS[24]]
        assert read_note_times(fit_stored_task(hourly, notes), table, notes) == [HOURS[48]]
    config = DataConfig(history="2d", horizon="1d")
    scored = load_for_task(config, fit_stored_task(daily, notes), InputTables(hourly, notes), False)
    assert scored.samples.table.notes.time.tolist() == [HOURS[24].timestamp()]


def test_run_stores_whether_midnight_is_a_date():
    table = build_frame(["a"], pd.date_range("2025-05-01", periods=400, freq="h"))
    scheduled = fit_stored_task(table, build_notes(HOURS[::6]))
    dated = fit_stored_task(table, build_notes(HOURS[::24]))
    assert read_note_times(scheduled, table, build_notes(HOURS[[24]])) == [HOURS[24]]
    assert read_note_times(dated, table, build_notes(HOURS[::6]))[:2] == list(HOURS[[6, 12]])


def test_later_rows_do_not_give_a_new_id_its_notes():
    table = build_frame(["a", "b"], DAYS)
    notes = build_notes(DAYS[:9])
    task = fit_stored_task(table, notes)
    origins = pd.DataFrame({"id": ["a"], "origin": DAYS[5]})
    note_counts = []
    for first_day in (DAYS[0], DAYS[5], DAYS[-1] + pd.Timedelta("1D")):
        rows = table[(table["id"] == "b") | (table["time"] >= first_day)]
        histories = read_histories(DataConfig(), InputTables(rows, notes), task)
        request = read_request(histories, task, DataConfig(), None, "1d", origins)
        samples, _ = request.cut_samples(request.table, task, request.variable >= 0)
        note_counts += samples.count_rows("notes").tolist()
    assert note_counts == [2, 0, 0]


@pytest.mark.parametrize("is_stored", [False, True])
def test_dated_note_uses_utc_offset_of_its_day(is_stored):
    hours = pd.date_range("2025-03-10", "2025-04-10", freq="h", tz="Europe/Berlin")
    table = build_frame(["a"], hours.astype(str))
    notes = build_notes(["2025-03-20", "2025-03-30"])
    task = fit_stored_task(table, notes if is_stored else None)
    expected = pd.to_datetime(["2025-03-20 23:00", "2025-03-30 22:00"]).tolist()
    assert read_note_times(task, table, notes) == expected
