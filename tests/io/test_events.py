import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.data.times import to_time_column
from mmists_jax.errors import InputError
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from mmists_jax.runtime import chunks
from tests.io.contents import read_contents

DAILY = {"events": ("minutes",), "event_interval": "1d", "horizon": "7d"}
SECOND = pd.Timedelta(seconds=1)


def build_trips(start="2025-03-03", end="2025-04-14", count=1500, zone=None):
    """Whole minutes, so that some trips share a time. The id `late` starts halfway."""
    random = np.random.default_rng(0)
    times = pd.date_range(start, end, freq="min", tz=zone, inclusive="left")
    index = np.append(random.integers(len(times), size=count), [0, len(times) - 1, 0])
    is_late = (index > len(times) // 2) & (random.random(len(index)) < 0.05)
    minutes = random.integers(1, 60, len(index))
    ids = np.where(is_late, "late", "busy")
    return pd.DataFrame({"id": ids, "time": times[index], "minutes": minutes})


def read_sums(source, notes=None, task=None, **options):
    table = read_histories(DataConfig(**DAILY | options), InputTables(source, notes), task)
    rows = table.observations
    keys = [np.take(table.ids, rows.record), np.take(table.variables, rows.variable)]
    time = to_time_column(rows.time, rows.record, table.clock, table.zones)
    return pd.Series(rows.value, pd.MultiIndex.from_arrays([*keys, time])).sort_index()


def request_keys(source, at=None, every=None, origin=None, variables=None, **options):
    config = DataConfig(**DAILY | options)
    table = read_histories(config, InputTables(source), None)
    task = build_zero_shot_task(config, table)
    request = read_request(table, task, config, at, every, origin, variables=variables)
    return request, to_time_column(request.time, 0 * request.window, table.clock, table.zones)


@pytest.mark.parametrize("zone", [None, "Europe/Berlin", "America/Santiago", "Asia/Kolkata"])
@pytest.mark.parametrize(
    ("interval", "frequency", "start", "end"),
    [
        ("1d", "D", "2025-03-03", "2025-04-14"),
        ("1h", "h", "2025-10-24", "2025-10-28"),
        ("1w", "W-MON", "2025-03-03", "2025-05-05"),
        ("3mo", "QS", "2024-01-01", "2025-04-01"),
    ],
)
def test_sums_match_pandas(interval, frequency, start, end, zone):
    trips = build_trips(start, end, zone=zone)
    sums = read_sums(trips, event_interval=interval, horizon="1y")
    edges = pd.date_range(start, end, freq=frequency, tz=zone)
    for name, own in trips.groupby("id"):
        index = edges.searchsorted(own["time"], "right") - 1
        expected = np.bincount(index, own["minutes"], len(edges) - 1)[index.min() :]
        assert sums[name, "minutes"].tolist() == expected.tolist()
        assert sums[name, "minutes"].index.tolist() == (edges[index.min() + 1 :] - SECOND).tolist()


@pytest.mark.parametrize("start", ["2025-03-10", "2025-10-06"])
def test_text_offsets_give_local_days(start):
    trips = build_trips(start, pd.Timestamp(start) + pd.Timedelta(days=42), zone="Europe/Berlin")
    sums = read_sums(trips.astype({"time": str}))
    expected = read_sums(trips)
    assert sums.tolist() == expected.tolist()
    assert sums["busy", "minutes"].index.tolist() == expected["busy", "minutes"].index.tolist()


def test_numeric_times_are_summed_from_zero():
    table = pd.DataFrame({"time": [0.1, 0.3, 0.3, 0.39], "minutes": [1, 2, 2, 4]})
    sums = read_sums(table, event_interval="0.1", horizon="1", events_until="0.5")
    assert sums["", "minutes"].to_dict() == {0.1999: 1, 0.2999: 0, 0.3999: 8, 0.4999: 0}


def test_chunks_give_the_same_sums(monkeypatch):
    trips = build_trips(zone="Europe/Berlin").astype({"time": str})
    options = DAILY | {"events": ("minutes", "count")}
    expected = read_contents(trips, **options)
    monkeypatch.setattr(chunks, "CHUNK_ROW_COUNT", 50)
    assert read_contents(trips, **options) == expected


@pytest.mark.parametrize("is_date", [False, True])
def test_partial_intervals_are_left_out(is_date, caplog):
    trips = build_trips()
    trips = trips.assign(time=trips["time"].dt.floor("D")) if is_date else trips
    whole = read_sums(trips, event_interval="1w", events_until="2025-04-14")
    assert not caplog.records
    cut = read_sums(trips[trips["time"].between("2025-03-06", "2025-04-11")], event_interval="1w")
    assert cut["busy"].equals(whole["busy"][1:-1])
    assert "2025-04-14 00:00:00'" in caplog.text


def test_interval_is_complete_after_its_usual_last_event():
    trips = build_trips()
    opening_hours = trips[trips["time"].dt.hour.between(9, 12)]
    extra = pd.DataFrame({"id": "busy", "time": ["2025-03-03 09:00", "2025-04-13 12:59"]})
    table = pd.concat([opening_hours, extra.astype({"time": "M8[us]"}).assign(minutes=1)])
    assert read_sums(table).sum() == table["minutes"].sum()


def test_sparse_events_keep_their_first_interval_and_trailing_zeros():
    table = [
        {"time": f"2025-03-0{day} {hour}:00", "minutes": 5} for day, hour in [(1, 20), (3, 11)]
    ]
    assert read_sums(table).tolist() == [5, 0]
    assert read_sums(table, events_until="2025-03-06").tolist() == [5, 0, 5, 0, 0]
    assert read_sums(table, events_until="2025-03-02").tolist() == [5, 0]


def test_month_that_has_not_begun_is_no_zero():
    table = pd.DataFrame({"time": pd.date_range("2024-03-01", "2025-01-01", freq="MS").repeat(9)})
    options = {"event_interval": "1mo", "horizon": "1y", "events_until": "2025-02-01"}
    assert read_sums(table, events=("count",), **options).tolist() == [9] * 11


def test_intervals_do_not_depend_on_the_start_of_the_table():
    trips = build_trips()
    whole = read_sums(trips, event_interval="3d")["busy"]
    later = read_sums(trips[trips["time"] > "2025-03-11 07:00"], event_interval="3d")["busy"]
    assert 5 < len(later) < len(whole)
    assert later.equals(whole[-len(later) :])


def test_rows_without_values_are_counted():
    trips = build_trips()
    expected = read_sums(trips.assign(minutes=1)).tolist()
    keys = trips[["id", "time"]]
    assert read_sums(keys, events=("count",)).tolist() == expected
    long = keys.assign(variable="trip")
    assert read_sums(long, events=("trip",), value_column="count").tolist() == expected
    assert read_sums(trips.assign(minutes=1), duplicates="last").tolist() == expected


def test_trained_event_variable_without_rows_is_zero():
    trips = build_trips().rename(columns={"minutes": "value"})
    trips["variable"] = np.where(trips.index % 9 == 1, "refund", "minutes")
    options = {"events": ("minutes", "refund")}
    task = load_dataset(DataConfig(**DAILY | options), trips).task
    sums = read_sums(trips[trips["variable"] == "minutes"], task=task, **options)
    assert sums["busy", "refund"].tolist() == [0] * 42


def test_plans_do_not_extend_the_zeros():
    trips = build_trips()
    plan = pd.DataFrame({"id": "busy", "time": pd.date_range("2025-04-01", "2025-05-01")})
    sums = read_sums(pd.concat([trips, plan.assign(price=2)]), known_future=("price",))
    assert sums["busy", "minutes"].equals(read_sums(trips)["busy", "minutes"])


@pytest.mark.parametrize("is_date", [False, True])
def test_no_window_reads_an_interval_that_it_forecasts(is_date):
    """Each event is 1, so a history's sums count the events that it reveals."""
    trips = build_trips().query("id == 'busy'").assign(minutes=1, distance=3.0)
    trips = trips.assign(time=trips["time"].dt.floor("D")) if is_date else trips
    notes = pd.DataFrame(
        {"id": "busy", "time": pd.date_range("2025-03-03", periods=40), "text": "x"}
    )
    config = DataConfig(**DAILY, history="100d", as_variable=("distance",))
    dataset = load_dataset(config, trips, notes)
    samples = dataset.samples
    assert dataset.task.targets == ("minutes",)
    rows = samples.table.observations
    event_times = np.sort(trips["time"].to_numpy("M8[s]").astype(float))
    for window in samples.windows:
        history = rows.select_rows(slice(*window["history"]))
        is_sum = history.variable == dataset.task.variables.index("minutes")
        assert history.value[is_sum].sum() <= (event_times <= window["origin"]).sum()
        target_start = samples.target_rows.time[window["queries"][0]] + 1 - 86400
        assert (samples.table.notes.time[slice(*window["notes"])] <= target_start).all()
        assert not is_date or (history.time < target_start).all()
    assert samples.table.notes.time[0] == event_times[0] + 86400


@pytest.mark.parametrize("zone", [None, "Europe/Berlin"])
@pytest.mark.parametrize("origin", [None, "2025-03-27 00:00", "2025-03-27 15:00"])
def test_grid_has_each_interval_of_the_horizon(origin, zone):
    trips = build_trips(end="2025-03-27", zone=zone).query("id == 'busy'")
    _, time = request_keys(trips, every="24h", origin=origin and pd.Timestamp(origin, tz=zone))
    assert time.tolist() == (pd.date_range("2025-03-28", periods=7, tz=zone) - SECOND).tolist()


def test_horizon_of_months_holds_whole_months_beside_a_plan():
    trips = build_trips("2024-03-01", "2025-03-01").query("id == 'busy'")
    plan = pd.DataFrame({"id": "busy", "time": pd.date_range("2025-01-01", "2025-06-01")})
    options = {"event_interval": "1mo", "horizon": "3mo", "known_future": ("price",)}
    _, time = request_keys(pd.concat([trips, plan.assign(price=1)]), every="1mo", **options)
    assert time.dt.strftime("%m-%d").tolist() == ["03-31", "04-30", "05-31"]


def test_query_asks_for_the_interval_of_its_time():
    at = pd.DataFrame({"id": "busy", "time": ["2025-04-14 00:00", "2025-04-15 23:59:59"]})
    request, time = request_keys(build_trips(), at=at, origin="2025-04-14 09:00")
    assert time.astype(str).tolist() == ["2025-04-14 23:59:59", "2025-04-15 23:59:59"]
    assert request.keys["time"].tolist() == at["time"].tolist()


def test_midnight_query_after_a_clock_change_keeps_its_date():
    trips = build_trips(end="2025-03-27", zone="Europe/Berlin").astype({"time": str})
    at = [{"id": "busy", "time": f"2025-03-{day}"} for day in ("29 00:00+01:00", "31 00:00+02:00")]
    _, time = request_keys(trips, at=at)
    assert time.dt.day.tolist() == [29, 31]


def test_other_step_is_rejected_only_for_events():
    trips = build_trips().assign(speed=lambda frame: frame["time"].dt.day)
    options = {"targets": ("minutes", "speed"), "every": "12h"}
    with pytest.raises(InputError, match="each forecast of 'minutes' is a sum over"):
        request_keys(trips, **options)
    request, _ = request_keys(trips, variables="speed", **options)
    assert request.keys["variable"].tolist() == ["speed"] * 28


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"event_interval": None}, "--events needs --event-interval"),
        ({"events": ()}, "need --events"),
        ({"events": ("minuets",)}, "no column 'minuets'"),
        ({"known_future": ("minutes",)}, "both --events and --known-future"),
        ({"events": ("count",), "known_future": ("minutes",)}, "would also count"),
        ({"event_interval": "2w"}, "holds no interval"),
        ({"event_interval": "1y", "horizon": "1y"}, "no complete --event-interval"),
        ({"event_interval": "1ms"}, f"the limit is {limits.MAX_EVENT_SUMS:,}"),
        ({"variable_column": "id"}, "no column 'value'.*would count the rows"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        read_sums(build_trips(), **options)


def build_daily_rows():
    days = pd.date_range("2025-03-03", periods=20)
    return pd.DataFrame({"id": "a", "time": days, "minutes": 5, "price": np.arange(20.0)})


def test_dated_measurement_counts_from_end_of_its_interval():
    rows = build_daily_rows()
    sums = read_sums(rows)["a"]
    assert sums["price"].index.equals(sums["minutes"].index)
    timed = pd.DataFrame({"id": "a", "time": [pd.Timestamp("2025-04-01 09:30")], "minutes": 1})
    pd.testing.assert_series_equal(
        read_sums(pd.concat([rows, timed]))["a"]["price"].iloc[:19], sums["price"]
    )


def test_query_of_dated_measurement_names_its_interval():
    at = pd.DataFrame({"id": ["a"], "time": pd.Timestamp("2025-03-24"), "variable": "price"})
    _, time = request_keys(build_daily_rows(), at=at, targets=("price",))
    assert time.tolist() == [pd.Timestamp("2025-03-25") - SECOND]


def test_fit_rejects_events_until_now():
    with pytest.raises(InputError, match="not now"):
        Forecaster(**DAILY, events_until="now").fit(build_trips())
