"""Tables that could be misread are read correctly, or rejected with the cause."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data import limits
from mmists_jax.io.tabular import table_reader
from mmists_jax.io.tabular.table_reader import read_for_task, read_table
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.tables import DAYS, HOURS, build_frame, build_ids


def read_source(source, notes=None, **options):
    return read_table(source, notes, DataConfig(**options))


@pytest.fixture
def read_bytes(tmp_path):
    def read_content(content, **options):
        (tmp_path / "table.csv").write_bytes(content)
        return read_source(tmp_path / "table.csv", **options)

    return read_content


def assert_same_table(actual, expected):
    assert (actual.ids, actual.variables) == (expected.ids, expected.variables)
    np.testing.assert_equal(vars(actual.observations), vars(expected.observations))


def test_duplicates_exact_repeats_count_once(caplog):
    table = build_frame(["a", "b"], HOURS)
    assert_same_table(read_source(pd.concat([table] * 3)), read_source(table))
    assert not caplog.text


def test_duplicates_few_conflicts_are_averaged_and_counted(caplog):
    table = build_frame(["a", "b"], HOURS, 4)
    repeated = pd.concat([table, table[:1], table[:1].assign(value=10)])
    assert read_source(repeated).observations.value[:2].tolist() == [7, 4]
    assert "1 value in conflict" in caplog.text


@pytest.mark.parametrize("is_wide", [False, True])
def test_duplicates_many_conflicts_name_separating_column(is_wide):
    table = pd.concat(
        build_frame(["a"], HOURS, 10 * depth + np.arange(72)).assign(depth=depth)
        for depth in (1, 2)
    )
    if is_wide:
        table = table.drop(columns="variable").rename(columns={"value": "load"})
    message = r"id 'a' at 2025-05-05.* is both .*Column 'depth' .*--duplicates mean\|sum\|last"
    with pytest.raises(InputError, match=message):
        read_source(table)


@pytest.mark.parametrize(("method", "expected"), [("mean", 4), ("sum", 12), ("last", 2)])
def test_duplicates_option_combines_all_rows(method, expected):
    table = pd.DataFrame({"time": [1, 1, 1, 2], "x": [5, 5, 2, 9]})
    assert read_source(table, duplicates=method).observations.value.tolist() == [expected, 9]


def test_duplicates_single_conflict_passes_in_short_prediction_history():
    table = build_frame(["a"], HOURS, 4)
    config = DataConfig(history="6h", horizon="2h")
    short = pd.concat([table[:5], table[:1].assign(value=6)])
    task = load_dataset(config, table).task
    assert read_for_task(short, None, config, task).observations.value[0] == 5
    with pytest.raises(InputError, match="--duplicates"):
        read_source(short)


@pytest.mark.parametrize(
    "ranges",
    [
        ["06:00-07:00", "07:00-08:00", "08:00-09:00"],
        ["06:15-06:45", "09:00-11:30"],
        ["07:00-15:00", "15:00-23:00", "23:00-07:00"],
        ["08:00-17:00"],
        ["08:00-09:00", "08:00-10:00", "08:00-11:00"],
        ["06:00-09:00", "07:00-08:00", "09:00-10:00"],
        ["08:00:00-09:00", "09:00:00-10:00"],
        ["10:00-11:00", "11:00-12:00", "12:00-01:00", "01:00-02:00"],
        ["0800-0900", "0900-1000"],
        ["08:00 - 09:00", "09:00 - 10:00"],
        ["08:00\u201309:00", "09:00\u201310:00"],
        ["8am-9am", "9am-10am"],
    ],
)
def test_time_ranges_are_rejected(ranges):
    times = [f"2025-02-{day} {text}" for day in (13, 14) for text in ranges]
    with pytest.raises(InputError, match=f"column 'time'.*{ranges[0]}"):
        read_source(build_frame(["a"], times))


@pytest.mark.parametrize("hour", [0, 5, 17])
def test_utc_offsets_of_real_zones_are_accepted(hour):
    instants = pd.date_range(f"2025-02-01 {hour}:00", periods=90, freq="D", tz="UTC")
    zones = ["America/St_Johns", "America/New_York", "America/Los_Angeles"]
    for selected in (zones, zones[1:2]):
        parts = [build_frame([zone], instants.tz_convert(zone).astype(str)) for zone in selected]
        assert set(read_source(pd.concat(parts)).observations.time) == {
            t.timestamp() for t in instants
        }


@pytest.mark.parametrize("kind", [pa.int64(), pa.uint64()])
def test_large_integer_ids_stay_distinct_beside_blank_row(tmp_path, kind):
    ids = [2**62 + 1, 2**62 + 2, None]
    table = pa.table({"id": pa.array(ids, kind), "time": [1, 1, None], "x": [1.0, 2.0, None]})
    pq.write_table(table, tmp_path / "table.parquet")
    for source in (table, tmp_path / "table.parquet"):
        assert read_source(source).labels.tolist() == ids[:2]
    with pytest.raises(InputError, match="too large for a float"):
        read_source(table.to_pandas())


@pytest.fixture
def wide():
    table = build_frame(range(6), HOURS[:12]).drop(columns="variable")
    return table.rename(columns={"value": "pulse"})


def test_constant_column_is_rejected_until_given_role(wide):
    table = wide.assign(readmitted=(wide["id"] > 2).astype(float).mask(wide.index % 5 == 0))
    with pytest.raises(InputError, match=r"'readmitted'.*--ignore.*--static.*--id-column"):
        read_source(table, targets=("pulse",))
    for role, expected in [("static", 1), ("ignore", 1), ("as_variable", 2)]:
        assert len(read_source(table, **{role: ("readmitted",)}).variables) == expected


def test_constant_flag_with_blanks_is_rejected(wide):
    with pytest.raises(InputError, match="'died' is constant"):
        read_source(wide.assign(died=np.where(wide["id"] % 2, 1, np.nan)))


def test_constant_column_check_accepts_single_readings_and_global_constants(wide):
    table = wide.assign(dose=wide["id"].where(wide["time"] == HOURS[0]), ventilated=1)
    assert read_source(table).variables == ("dose", "pulse", "ventilated")


@pytest.mark.parametrize("order", ["chart", "time"])
def test_numeric_id_under_other_name_is_rejected(wide, order):
    table = wide.assign(time=wide["time"] + pd.to_timedelta(wide["id"], "min"))
    table = table.assign(chart=7 * table.pop("id")).sort_values(order)
    with pytest.raises(InputError, match=r"'chart'.*--id-column"):
        read_source(table)


def test_single_series_keeps_integer_variables():
    counts = np.random.default_rng(0).poisson(2, len(HOURS))
    table = pd.DataFrame({"time": HOURS, "calls": counts, "total": counts.cumsum()})
    table = table.assign(hour=HOURS.hour, level=np.arange(len(HOURS)) // 10, phase=HOURS.hour % 2)
    assert len(read_source(table.assign(sensor=counts / 7, meter=counts.cumsum())).variables) == 7


@pytest.mark.parametrize("keys", [["north", "south"], [0, 1]])
def test_unnamed_id_level_is_rejected(keys, read_bytes):
    parts = [pd.DataFrame({"x": range(36)}, HOURS[offset::2]) for offset in range(2)]
    table = pd.concat(parts, keys=keys)
    for source in (
        table,
        table.rename_axis([None, "time"]),
        table.swaplevel(),
        table.sort_index(level=1),
        table.reset_index(1, names=["key", "time"]).rename_axis(None),
    ):
        with pytest.raises(InputError, match="name that level 'id'"):
            read_source(source)
    with pytest.raises(InputError, match="name that level 'id'"):
        read_bytes(table.to_csv().encode())
    assert len(read_source(table.rename_axis(["id", None])).ids) == 2


def test_repeated_row_numbers_are_no_ids(read_bytes):
    table = pd.concat(pd.DataFrame({"time": part, "x": 1.5}) for part in (HOURS[:36], HOURS[36:]))
    melted = table.assign(y=2).reset_index(drop=True).melt("time", ignore_index=False)
    for source in (table, table.sample(frac=1, random_state=0), melted.sort_values("time")):
        assert_same_table(read_bytes(source.to_csv().encode()), read_source(source))


@pytest.mark.parametrize("name", ["Müller", "体温"])
def test_stray_byte_in_utf8_names_line(read_bytes, name):
    content = f"id,time,x\n{name},1,1\n".encode() + b"b\xe9d,2,2\n"
    with pytest.raises(InputError, match=r"line 3: byte 0xe9.*--encoding"):
        read_bytes(content)


def test_windows_1252_reads_despite_accidental_utf8_sequence(read_bytes):
    names = ["„Maß“", *(f"Größe ÄÖ {index}" for index in range(9)), "créée", "«\xa0qualité\xa0»"]
    content = "id,time,x\n" + "".join(f"{name},1,1\n" for name in names)
    assert set(read_bytes(content.encode("cp1252")).ids) == set(names)


@pytest.mark.parametrize(
    ("name", "encoding"),
    [("давление", "cp1251"), ("θερμοκρασία", "cp1253"), ("体温计", "gbk"), ("x", "utf-16-le")],
)
def test_other_encodings_need_option(read_bytes, name, encoding):
    content = f"time,{name}\n1,2\n".encode(encoding)
    with pytest.raises(InputError, match="--encoding"):
        read_bytes(content)
    assert read_bytes(content, encoding=encoding).variables == (name,)


@pytest.mark.parametrize("saved", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("stated", ["utf-8", "utf-8-sig", "UTF8"])
def test_stated_utf8_reads_with_or_without_mark(read_bytes, saved, stated):
    assert read_bytes("time,é\n1,2\n".encode(saved), encoding=stated).variables == ("é",)


def test_unknown_encoding_is_rejected(read_bytes):
    with pytest.raises(InputError, match="'ansii' is not a known text encoding"):
        read_bytes(b"time,x\n1,2\n", encoding="ansii")


def test_delimiter_ignores_title_and_comma_in_name(read_bytes):
    title = "".join(f"# key {index}, value, unit\n" for index in range(30))
    table = read_bytes(f"{title}time;Bilirubin, total\n1;2,5\n2;3,5\n".encode())
    assert (table.variables, table.observations.value[0]) == (("Bilirubin, total",), 2.5)


def test_delimiter_sets_time_column_apart(read_bytes):
    assert read_bytes(b"time;Temp, C\nJan 01, 2024 00:00;0.25\n").variables == ("Temp, C",)


@pytest.mark.parametrize(("step", "count", "period"), [(0.01, 12, "month"), (1, 4, "quarter")])
def test_year_codes_are_rejected(step, count, period):
    years = [2019, 2020] if step < 1 else [20190, 20200]
    times = [round(year + step * index, 2) for year in years for index in range(1, count + 1)]
    with pytest.raises(InputError, match=f"a year and a {period}"):
        read_source(pd.DataFrame({"time": times, "x": 1}))


def test_year_month_numbers_need_date_order():
    table = pd.DataFrame({"time": [202311, 202312, 202401], "x": [1, 2, 3]})
    with pytest.raises(InputError, match=r"'202311'.*--date-order ymd"):
        read_source(table)
    assert np.diff(read_source(table, date_order="ymd").observations.time).tolist() == [
        30 * 86400,
        31 * 86400,
    ]
    weeks = [100 * year + week for year in (2023, 2024) for week in range(1, 53)]
    with pytest.raises(InputError, match="a year and a week"):
        read_source(pd.DataFrame({"time": weeks, "x": 1}))


@pytest.mark.parametrize(
    ("start", "message"),
    [(44000.5, "Excel serial date.*--time-unit d"), (1.7e12, "Unix time.*--time-unit ms")],
)
def test_serial_dates_name_time_unit(start, message):
    with pytest.raises(InputError, match=message):
        read_source(
            pd.DataFrame({"time": start + np.arange(5), "x": 1}), history="2w", horizon="1d"
        )


@pytest.mark.parametrize("frequency", ["h", "W", "M", "Q", "Y"])
def test_periods_read_as_start_times(tmp_path, frequency):
    periods = pd.period_range("2001-01-01", periods=6, freq=frequency)
    table = pd.DataFrame({"time": periods, "x": range(6)})
    table.to_parquet(tmp_path / "table.parquet")
    expected = read_source(table.assign(time=periods.start_time))
    indexed = table.set_index("time").rename_axis(None)
    for source in (table, table.astype({"time": object}), indexed, tmp_path / "table.parquet"):
        assert_same_table(read_source(source), expected)


def test_arrow_tables_read_as_data_frames():
    pl = pytest.importorskip("polars")
    table = build_frame(["Zoë", "b"], HOURS.tz_localize("Asia/Tokyo"))
    frame = pl.from_pandas(table).with_columns(pl.col("variable").cast(pl.Categorical))
    backed_by_arrow = table.convert_dtypes(dtype_backend="pyarrow")
    for source in (pa.Table.from_pandas(table), frame, backed_by_arrow):
        assert_same_table(read_source(source), read_source(table))


def test_case_variants_are_named_and_spaces_trimmed(caplog):
    table = read_source(
        pd.DataFrame({"time": range(3), "variable": ["SpO2", " SpO2 ", "spo2"], "value": 1})
    )
    assert table.variables == ("SpO2", "spo2")
    assert "'SpO2', 'spo2' differ only in letter case" in caplog.text


def test_punctuation_variants_are_named(caplog):
    read_source(pd.DataFrame({"time": 1, "variable": ["urea", "urea."], "value": 1}))
    assert "'urea', 'urea.' differ only in" in caplog.text


@pytest.mark.parametrize(
    ("note_times", "options", "expected"),
    [
        (["2025-05-06"], {}, ["2025-05-07"]),
        ([pd.Timestamp("2025-05-06")], {}, ["2025-05-07"]),
        (HOURS[[24, 58]], {}, [HOURS[48], HOURS[58]]),
        (HOURS[::6], {}, HOURS[::6]),
        (["13 May 2025", "2025-05-15 09:30"], {}, ["2025-05-14", "2025-05-15 09:30"]),
        (
            [f"2025-05-0{day} 00:00:00" for day in (5, 6, 7)],
            {},
            [f"2025-05-0{day}" for day in (6, 7, 8)],
        ),
        (["2025-05-06 00:00", "2025-05-06 06:00"], {}, ["2025-05-06", "2025-05-06 06:00"]),
        (["2025-05-06"], {"note_dates": "start"}, ["2025-05-06"]),
    ],
)
def test_date_only_notes_count_from_end_of_day(note_times, options, expected):
    notes = pd.DataFrame({"id": "a", "time": note_times, "text": "fell"})
    times = read_source(build_frame(["a"], HOURS), notes, **options).notes.time
    assert times.tolist() == [pd.Timestamp(time).timestamp() for time in expected]


def test_date_only_notes_follow_table_clock():
    notes = pd.DataFrame({"id": ["a"], "time": "2025-05-06", "text": "fell"})
    assert (
        read_source(build_frame(["a"], DAYS), notes).notes.time
        == pd.Timestamp("2025-05-06").timestamp()
    )
    zoned = read_source(build_frame(["a"], HOURS.tz_localize("Asia/Tokyo")), notes)
    assert zoned.notes.time == pd.Timestamp("2025-05-07", tz="Asia/Tokyo").timestamp()


def test_window_limit_is_checked_before_rows_are_sorted(monkeypatch):
    table = build_frame(build_ids(4), HOURS).sample(frac=1, random_state=0)
    monkeypatch.setattr(limits, "MAX_WINDOWS", 200)
    assert len(load_dataset(DataConfig(history="4h", horizon="2h", stride="2h"), table).samples)
    monkeypatch.delattr(table_reader, "build_table")
    with pytest.raises(InputError, match="at least 279 windows, and the limit is 200"):
        load_dataset(DataConfig(history="4h", horizon="2h", stride="1h"), table)
