"""The origins and times of a request, and the warnings about its windows."""

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.input_warnings import warn_of_missing_inputs, warn_of_trained_targets
from mmists_jax.io.reading import InputTables, read_histories
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from tests.support.tables import DAYS, HOURS, build_frame, build_ids

TABLE = build_frame(["a", "b"], DAYS)  # it ends on a Sunday


def build_request(frame=TABLE, *, at=None, every=None, origin=None, **options):
    config = DataConfig(**{"history": "14d", "horizon": "4d"} | options)
    table = read_histories(config, InputTables(frame), None)
    task = build_zero_shot_task(config, table)
    request = read_request(table, task, config, at, every, origin)
    samples, _ = request.cut_samples(request.table, task, request.variable >= 0)
    warn_of_missing_inputs(samples, task, request.is_default_origin)
    return request, samples


def list_origins(request):
    return pd.to_datetime(request.origins.time[request.window], unit="s").tolist()


def list_times(frame, every, **options):
    return build_request(frame, every=every, **options)[0].keys["time"].tolist()


def test_queries_use_their_origin_column():
    at = pd.DataFrame({"id": ["b", "a", "b"], "time": DAYS[52], "origin": DAYS[[51, 52, 49]]})
    for origin in (None, DAYS[49:53]):
        request, samples = build_request(at=at, origin=origin)
        assert list_origins(request) == at["origin"].tolist()
        last_history_time = samples.table.observations.time[samples.windows["history"][:, 1] - 1]
        assert (last_history_time == samples.windows["origin"] - 86400).all()


def test_origin_column_may_be_just_after_an_observation():
    origins = [DAYS[50] + pd.Timedelta("1us"), DAYS[50]]
    request, _ = build_request(at=pd.DataFrame({"id": "a", "time": DAYS[51], "origin": origins}))
    assert request.origins.just_after[request.window].tolist() == [True, False]


@pytest.mark.parametrize(
    ("own_origin", "origin", "message"),
    [
        (DAYS[50], DAYS[51], "is not an origin in --origin"),
        (DAYS[53], None, "is before the origin of id 'a'"),
        (DAYS[40], None, "more than the model's horizon"),
        ("Peru", None, "'origin'.* is not a time"),
    ],
)
def test_invalid_origin_column_is_rejected(own_origin, origin, message):
    at = pd.DataFrame({"id": ["a"], "time": DAYS[52], "origin": own_origin})
    with pytest.raises(InputError, match=message):
        build_request(at=at, origin=origin)


def test_static_column_named_origin_is_not_an_origin():
    table = TABLE.assign(origin="Peru")
    at = table.tail(1).assign(time=DAYS[-1] + pd.Timedelta("1D"))
    assert list_origins(build_request(table, at=at, static=("origin",))[0]) == [DAYS[-1]]


@pytest.mark.parametrize(
    "convert", [list, tuple, set, np.asarray, pd.Index, pd.Series, lambda t: list(t.astype(str))]
)
def test_list_of_origins_applies_to_every_id(convert):
    request, samples = build_request(every="4d", origin=convert(DAYS[[60, 30, 60]]))
    assert samples.windows["record"].tolist() == [0, 0, 1, 1]
    assert list_origins(request)[::2] == DAYS[[30, 60, 30, 60]].tolist()


def test_series_indexed_by_id_gives_each_id_its_origin():
    origin = pd.Series(DAYS[[30, 60]], pd.Index(["b", "a"], name="id"))
    assert list_origins(build_request(every="4d", origin=origin)[0])[::2] == [DAYS[60], DAYS[30]]


@pytest.mark.parametrize("origin", [[], [[DAYS[9]]], {"a": DAYS[9]}, [DAYS[9], None], [DAYS[9], 3]])
def test_invalid_list_of_origins_is_rejected(origin):
    with pytest.raises(InputError, match="--origin"):
        build_request(every="1d", origin=origin)


@pytest.mark.parametrize(
    ("every", "expected_days"),
    [
        ("B", [28, 31, 1, 2]),
        ("2B", [31, 2]),
        (pd.offsets.BDay(), [28, 31, 1, 2]),
        (pd.offsets.CustomBusinessDay(weekmask="Sat Mon Tue", holidays=["2025-04-01"]), [29, 31]),
        ("W-MON", [31]),
        ("MS", [1]),
        (pd.offsets.MonthEnd(), [31]),
        (pd.offsets.Day(3), [30, 2]),
        ("D", [28, 29, 30, 31, 1, 2]),
    ],
)
def test_every_offset_keeps_local_time(every, expected_days):
    days = pd.date_range(end="2025-03-27 09:30", periods=30, tz="Europe/Berlin")  # a Thursday
    times = list_times(build_frame(["a"], days), every, horizon="6d")
    assert [time.day for time in times] == expected_days
    assert {(time.hour, time.minute) for time in times} == {(9, 30)}


def test_every_offset_includes_only_a_valid_origin():
    assert list_times(TABLE[:140], "B", origin=DAYS[4]) == DAYS[[4, 7, 8]].tolist()
    assert list_times(TABLE[:140], "B", origin=DAYS[5]) == DAYS[[7, 8, 9]].tolist()
    hourly = build_frame(["a"], HOURS[:40])
    assert list_times(hourly, pd.offsets.Hour(2), horizon="4h") == HOURS[[41, 43]].tolist()


def test_origins_without_a_business_day_are_counted(caplog):
    table = pd.concat([build_frame(["a"], DAYS[:12]), build_frame(["b"], DAYS[:11])])
    assert list_times(table, "B", horizon="1d") == [DAYS[11]]
    assert "1 of 2 origins have no forecast" in caplog.text


@pytest.mark.parametrize(
    ("every", "message"),
    [
        ("-1B", "positive"),
        ("-1h", "positive"),
        ("QS", "beyond the model's horizon"),
        ("5m", "write a length"),
        ("often", "write a length"),
        (pd.DateOffset(days=-1), "--every is"),
    ],
)
def test_invalid_step_is_rejected(every, message):
    with pytest.raises(InputError, match=message):
        build_request(every=every)


def test_offset_needs_dates():
    with pytest.raises(InputError, match="needs dates"):
        build_request(build_frame(["a"], range(9)), every="B", history="4", horizon="2")


@pytest.mark.parametrize(
    ("load_count", "price_count", "origin", "message"),
    [
        (100, 140, DAYS[100], None),
        (100, 140, None, None),
        (0, 140, DAYS[100], "have no history"),
        (100, 99, DAYS[100], "have no row of 'price'"),
        (100, 100, None, "have no row of 'price'"),
        (87, 140, DAYS[100], "have had no observation for more than 3 horizons"),
        (50, 140, None, "have their last observation"),
    ],
)
def test_warning_counts_ids_with_missing_inputs(load_count, price_count, origin, message, caplog):
    table = pd.concat(
        [
            build_frame(["a"], DAYS[:100]),
            build_frame(["a"], DAYS, variable="price"),
            build_frame(["b"], DAYS[:load_count]),
            build_frame(["b"], DAYS[:price_count], variable="price"),
        ]
    )
    build_request(table, every="1d", origin=origin, known_future=("price",))
    if message is None:
        assert not caplog.messages
    else:
        (warning,) = caplog.messages
        assert warning.startswith(f"1 of 2 ids {message}")
        assert warning.endswith(": 'b'.")


@pytest.mark.parametrize(
    ("origin_index", "is_refit", "is_trained"),
    [(50, False, True), (120, False, False), (120, True, True), (140, True, False)],
)
def test_warning_counts_ids_whose_targets_were_trained_on(
    origin_index, is_refit, is_trained, caplog
):
    dataset = load_dataset(DataConfig(history="14d", horizon="4d"), TABLE)
    origin = DAYS[0] + pd.Timedelta(days=origin_index)
    table = pd.concat([TABLE, build_frame(["new"], DAYS)]).query("time < @origin")
    _, samples = build_request(table, every="1d", origin=origin)
    digests = dataset.compute_training_digests(is_refit)
    end_time = DAYS[-1].timestamp() if is_refit else None
    warn_of_trained_targets(samples, dataset.task, digests, end_time)
    assert ("2 of 3 ids ask for times that the model was trained on" in caplog.text) == is_trained


def test_trained_targets_follow_a_split_by_id(caplog):
    table = build_frame(build_ids(40), range(30))
    lengths = {"history": "6", "horizon": "2"}
    dataset = load_dataset(DataConfig(**lengths), table)
    _, samples = build_request(table, every=1, origin=20, **lengths)
    warn_of_trained_targets(samples, dataset.task, dataset.compute_training_digests(), None)
    trained_count = len(np.unique(dataset["train"].windows["record"]))
    assert f"{trained_count} of 40 ids ask for times" in caplog.text
