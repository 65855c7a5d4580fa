import gzip

import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.io.tabular.table_reader import read_for_task, read_table
from mmists_jax.preprocessing.dataset_builder import load_dataset

CLEAN = (
    "id,time,variable,value\n"
    "Zoë,2024-01-13 08:30:00,HR,61.5\n"
    "Zoë,2024-02-01 14:00:00,Na,1200.25\n"
    "b,2024-01-02 00:00:00,HR,-3\n"
)
EXPECTED = [
    ("Zoë", 1705134600.0, "HR", 61.5),
    ("Zoë", 1706796000.0, "Na", 1200.25),
    ("b", 1704153600.0, "HR", -3.0),
]


@pytest.fixture
def read(tmp_path):
    def read(content, notes=None, **options):
        path = tmp_path / "table.csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(path, notes, DataConfig(**options))

    return read


def list_rows(table):
    o = table.observations
    return [
        (table.ids[r], t, table.variables[v], x)
        for r, t, v, x in zip(o.record, o.time, o.variable, o.value, strict=True)
    ]


def replace_dates(*dates):
    text = CLEAN
    for old, new in zip(
        ["2024-01-13 08:30:00", "2024-02-01 14:00:00", "2024-01-02 00:00:00"], dates, strict=True
    ):
        text = text.replace(old, new)
    return text


SAVED_AS = {
    "clean": CLEAN,
    "semicolons and decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands marks": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "tabs": CLEAN.replace(",", "\t"),
    "BOM and CRLF": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "UTF-16": CLEAN.encode("utf-16"),
    "Windows-1252": CLEAN.encode("cp1252"),
    "title": "Ward 3, all patients,,\nexported,today\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "other case": CLEAN.replace("id,time,variable,value", "ID, Time ,VARIABLE,Value"),
    "padded cells": CLEAN.replace(",", " , "),
    "trailing delimiter": CLEAN.replace("\n", ",\n"),
    "joined files": CLEAN.replace("\nb,", "\nid,time,variable,value\nb,"),
    "other row order": "\n".join([CLEAN.split("\n")[i] for i in (0, 3, 2, 1)]),
    "Markdown code block": f"```csv\n{CLEAN}```\n",
    "full-width digits": CLEAN.replace("61.5", "\uff16\uff11\uff0e5").replace(
        "08:30", "\uff108:30"
    ),
    "zero-byte padding": CLEAN.replace("Zoë,2024-01", "Zoë\0\0,2024-01").replace("-3", "-3\0"),
    "colour codes": CLEAN.replace("Zoë,2024-01", "\x1b[32mZoë\x1b[0m,2024-01"),
    "blank values": CLEAN + "b,2024-03-01,HR,\nc,2024-03-01,K,NA\n",
    "repeated readings": CLEAN + "b,2024-01-02,HR,-3.0\n",
    "day first": replace_dates("13.01.2024 08:30", "01.02.2024 14:00", "02.01.2024"),
    "month first": replace_dates("1/13/24 8:30 AM", "2/1/24 2:00 PM", "1/2/24 12:00 AM"),
    "weekdays": replace_dates(
        "Sat 13/01/2024 08:30", '"Thursday, 01/02/2024 14:00"', "Tue. 2/1/2024"
    ),
    "month names": replace_dates("13 Jan 2024 08:30", '"February 1, 2024 14:00"', "02-Jan-24"),
    "wide": (
        "id,time,Na,HR\nZoë,2024-01-13 08:30,,61.5\n"
        "Zoë,2024-02-01 14:00,1200.25,\nb,2024-01-02,,-3\n"
    ),
}


@pytest.mark.parametrize("name", SAVED_AS)
def test_read_table_accepts_file_variants(read, name):
    assert list_rows(read(SAVED_AS[name])) == EXPECTED


def test_read_table_accepts_frames_parquet_and_gzip(tmp_path):
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(CLEAN.encode()))
    frame = pd.read_csv(tmp_path / "t.csv.gz", parse_dates=["time"])
    frame.to_parquet(tmp_path / "t.parquet")
    wide = frame.pivot(index=["id", "time"], columns="variable", values="value")
    for source in (frame, wide, tmp_path / "t.parquet", tmp_path / "t.csv.gz"):
        assert list_rows(read_table(source, None, DataConfig())) == EXPECTED


def test_read_table_accepts_custom_columns(read):
    table = read(
        "when,test,result\n1,K,4\n2,K,5\n",
        time_column="when",
        variable_column="test",
        value_column="result",
    )
    assert list_rows(table) == [("", 1, "K", 4), ("", 2, "K", 5)]


def test_read_table_keeps_names_as_typed(read):
    ids = ["007", "7", "NA", "null", "1e3"]
    table = read("id,time,variable,value\n" + "".join(f"{i},1,NA,1\n{i},1,Na,2\n" for i in ids))
    assert (table.ids, table.variables) == (tuple(sorted(ids)), ("NA", "Na"))


@pytest.mark.parametrize("zone", ["UTC", "Asia/Kolkata", "America/New_York"])
def test_parse_times_handles_clock_change(read, zone):
    times = pd.date_range("2024-11-03 04:30", periods=4, freq="h", tz="UTC").tz_convert(zone)
    frame = pd.DataFrame({"time": times, "x": range(4)})
    for table in (read(frame.to_csv(index=False)), read_table(frame, None, DataConfig())):
        assert table.observations.time.tolist() == [1730608200 + 3600 * k for k in range(4)]


@pytest.mark.parametrize("zone", ["CST", "ET", "R"])
def test_parse_times_rejects_zone_abbreviation(read, zone):
    with pytest.raises(InputError, match=f"10:00 {zone}.*as offsets"):
        read(f"time,x\n2024-01-01 10:00 {zone},1\n")
    assert read("time,x\n1970-01-01 1:00 PM,1\n").observations.time.tolist() == [13 * 3600]


@pytest.mark.parametrize("second", [1, 10**9])
def test_parse_times_keeps_epoch_precision(read, second):
    table = read(f"time,x\n{1_700_000_000 * second},1\n{1_700_000_001 * second},2\n")
    assert np.diff(table.observations.time).tolist() == [second]


@pytest.mark.parametrize("cell", ["inf", "1e39", "<0.1", "haemolysed"])
def test_parse_values_names_invalid_cell(read, cell):
    with pytest.raises(InputError, match=f"column 'value', row 6: '{cell}'.*--bad-values drop"):
        read("A title\n" + CLEAN.replace("\nb", "\n\nb").replace("-3", cell))


def test_parse_values_drops_or_limits_with_count(read, caplog):
    text = "time,x\n1,5\n2,<0.1\n3,haemolysed\n4,inf\n"
    assert read(text, bad_values="drop").observations.value.tolist() == [5]
    assert read(text, bad_values="limit").observations.value.tolist() == [5, 0.1]
    assert "dropped 3 cells" in caplog.text
    assert "dropped 2 cells with no number, and took the limit of 1" in caplog.text


@pytest.mark.parametrize(
    ("text", "message", "options"),
    [
        (
            CLEAN + ",2024-03-01,HR,1\n",
            "'id', row 5: a blank.*--bad-values drop",
            {"bad_values": "drop"},
        ),
        (CLEAN + "b,,HR,1\n", "'time', row 5: a blank.*--bad-values drop", {"bad_values": "drop"}),
        ("time,x,ward\n1,2,east\n", "'ward', row 2: 'east'.*--ignore", {"ignore": ("ward",)}),
        ("time,x\n01/02/2024,1\n", "'01/02/2024'.*--date-order dmy", {"date_order": "dmy"}),
        ("time;x\n1;1.234\n", "'1.234'.*--decimal", {"decimal": ","}),
        (
            'time,x\n1,7.350\n2,7.412\n3,"7,4"\n',
            "'7.350'.*--decimal",
            {"decimal": ".", "bad_values": "drop"},
        ),
        (
            "time;x\n1;7,350\n2;7,412\n3;7.4\n",
            "'7,350'.*--decimal",
            {"decimal": ",", "bad_values": "drop"},
        ),
        ("time,x\n24/01/12,1\n24/01/13,2\n", "'24/01/12'.*--date-order ymd", {"date_order": "ymd"}),
        ("time,x\n20240131,1\n20240201,2\n", "'20240131'.*--date-order ymd", {"date_order": "ymd"}),
        ("date,x\n1,2\n", "no column 'time' .--time-column.*'date'", {"time_column": "date"}),
        ("who,time,variable,value\na,1,x,5\nb,2,x,6\n", "--id-column", {"id_column": "who"}),
        ("stay_id,time,x\n1,1,5\n2,2,6\n", "'stay_id'.*--id-column", {"id_column": "stay_id"}),
        ("time,item,value\n1,211,80\n", "--variable-column", {"variable_column": "item"}),
        (CLEAN + "b,NA,HR,1\n", "row 5: 'NA'.*--bad-values drop", {"bad_values": "drop"}),
        ("bed,time,x\n1,1,5\n2,1,6\n", "several series.*--id-column", {"id_column": "bed"}),
        (
            "id,time,variable,value,unit\na,1,glucose,5,mmol/L\na,2,glucose,90,mg/dL\n",
            "'glucose' is in both 'mg/dL' and 'mmol/L'",
            {"ignore": ("unit",)},
        ),
    ],
)
def test_read_table_error_names_option(read, text, message, options):
    with pytest.raises(InputError, match=message):
        read(text)
    assert len(read(text, **options).observations)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("time,x\n2024-01-01 10:00Z,1\n2024-01-01 11:00,2\n", "with and without a zone"),
        (
            "time,x\n13/01/2024,1\n14/01/2024,1\n01/15/2024,2\n",
            "row 4: '01/15/2024' is an impossible",
        ),
        ("time,x\n2023-02-28,1\n2023-02-29,2\n", "row 3: '2023-02-29' is an impossible date"),
        ("time,x\n30 Apr 2024,1\n31 Apr 2024,2\n", "'31 Apr 2024' is an impossible date"),
        ("time,x\n2024-01-01T10:00Z,1\n2024-01-01T25:00Z,2\n", "is an impossible date"),
        ("time,x\n1,1\n2,1\n2024-01-05,2\n", "'2024-01-05' is not a time like"),
        ("time,x\non Sun 11/02/2024,1\n", "is not a time"),
        ("time,x\n10:30,1\n", "'10:30' is not a time"),
        ("time,x\n2024-01-01 10:00 CST,1\n", "is not a time"),
        ("time,x,x\n1,2,3\n", "more than one column called 'x'"),
        ("time,a b,a\xa0b\n1,2,3\n", "more than one column called"),
        ("time,x\n1,2\n2,3,4\n", "row 3: '2,3,4' has 3 cells"),
        ("", "is empty"),
        ('time,x,id\n1,2,a\n2,3,"b\n3,4,c\n', "row 3: a quote opens and never closes"),
        ("time,x\n2024-01-05 10:00 +0100 (CET),1\n", "is not a time"),
        ("time;x;pH\n1;36.6;7,350\n", "'7,350'.*--decimal"),
        ("time,variable,value,unit\n1,a,1,mU\n2,a,1,MU\n", "in both 'MU' and 'mU'"),
        ("time,x\n", "has no rows"),
        ("time,x\n1,5\n2,(7.5)\n", "row 3: '.7.5.' may be a negative number"),
        ("time,x\n1,5\n,12\n", "row 3: a blank leaves the row '', '12'.*totals"),
    ],
)
def test_read_table_rejects_malformed_file(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


def test_decimal_mark_uses_other_columns(read):
    rows = "time;x;pulse\n0;7.350;72,5\n" + "".join(f"{n};7.350;PULSE\n" for n in range(1, 20))
    assert read(rows.replace("PULSE", "70,5")).observations.value.max() == 7350
    with pytest.raises(InputError, match=r"'7\.350'.*--decimal"):
        read(rows.replace("PULSE", "70"))


@pytest.mark.parametrize("blank", ["", "NA"])
def test_decimal_mark_needs_several_cells(read, blank):
    def table(*pulses):
        cells = [*pulses, *[blank] * 40]
        return "time;x;pulse\n" + "".join(f"{n};7.350;{cell}\n" for n, cell in enumerate(cells))

    assert read(table("72,5", "70,5", "71,5")).observations.value.max() == 7350
    with pytest.raises(InputError, match=r"'7\.350'.*--decimal"):
        read(table("72,5", "70", "71"))


@pytest.mark.parametrize(("typical", "stray"), [("7,31", "7.400"), ("7.31", "7,400")])
def test_decimal_mark_rejects_stray_mark(read, typical, stray):
    def table(*values):
        return "time;x\n" + "".join(f"{n};{value}\n" for n, value in enumerate(values))

    with pytest.raises(InputError, match=f"row 32: '{stray}'.*correct it"):
        read(table(*[typical] * 30, stray))
    assert read(table(*[typical] * 30, *[stray] * 10)).observations.value.max() == 7400


def test_read_table_obeys_parsing_options(read):
    assert read("time\tx\n1\t1.200\n", decimal=",").observations.value.tolist() == [1200]
    with pytest.raises(InputError, match=r"'03/20/2024'.*in the order dmy"):
        read("time,x\n01/02/2024,1\n03/20/2024,2\n", date_order="dmy")
    assert read("time,пульс\n1,2\n".encode("cp1251"), encoding="cp1251").variables == ("пульс",)


@pytest.mark.parametrize("rest", ["", "10", "1030", "103000"])
def test_compact_dates_cross_month_end(read, rest):
    table = read(f"time,x\n20240131{rest},1\n20240201{rest},2\n", date_order="ymd")
    assert np.diff(table.observations.time).tolist() == [86400]
    assert read(f"time,x\n20240131{rest},1\n20240199{rest},2\n").clock == "number"


def test_compact_dates_reject_invalid_day(read):
    days = "time,x\n" + "".join(f"202401{day},1\n" for day in range(10, 33))
    with pytest.raises(InputError, match="looks like a date"):
        read(days)
    with pytest.raises(InputError, match="row 24: '20240132' is an impossible date"):
        read(days, date_order="ymd")


@pytest.mark.parametrize(("date", "order"), [("31012024", "dmy"), ("240131", "ymd")])
def test_date_order_rejects_unsupported_digits(read, date, order):
    with pytest.raises(InputError, match=f"'{date}' is not a date like"):
        read(f"time,x\n{date},1\n", date_order=order)


def test_decimal_mark_follows_cell_with_both_marks(read):
    table = read("time;x\n1;1.200\n2;1.300\n3;1.400,5\n")
    assert table.observations.value.tolist() == [1200, 1300, 1400.5]


def test_read_notes_rejects_several_ids_for_single_series(read):
    notes = pd.DataFrame({"id": ["a", "b"], "time": 1, "text": "awake"})
    with pytest.raises(InputError, match="has several ids"):
        read("time,x\n1,2\n", notes)
    assert len(read("time,x\n1,2\n", notes[:1]).notes) == 1


def test_read_table_skips_blank_units_and_uses_date_index(read):
    text = "time,variable,value,unit\n1,g,5,mmol/L\n2,g,,mg/dL\n3,g,6,NA\n4,g,7,mmol/l\n"
    assert read(text).units == {"g": "mmol/L"}
    assert list_rows(read(",x\n1970-01-02,5\n")) == [("", 86400, "x", 5)]


def test_static_columns_hold_one_value_per_id(read):
    text = "id,time,x,age,ward\na,1,1,70,east\na,2,1,,east\nb,1,1,,west\n"
    statics = read(text, static=("age", "ward")).statics
    np.testing.assert_array_equal(statics["age"], [70, np.nan])
    assert statics["ward"].tolist() == ["east", "west"]
    with pytest.raises(InputError, match="not the only value for id 'a'"):
        read(text + "a,3,1,71,east\n", static=("age", "ward"))


def test_decode_text_prefers_utf8(read):
    table = read("id,time,x\n" + "".join(f"Zoë A,{time},\u22120.5\n" for time in range(20)))
    assert table.ids == ("Zoë A",)
    assert set(table.observations.value) == {-0.5}


def test_names_ignore_no_break_space(read):
    table = read("id,time,x\nbed 1,1,1\nbed\xa01,2,2\nbed\xa02,3,3\nbed 3,4,4\n")
    assert table.ids == ("bed 1", "bed 3", "bed\xa02")
    assert table.observations.record.tolist() == [0, 0, 1, 2]


def test_names_ignore_accent_encoding(read):
    assert len(read("id,time,x\nZo\xeb,1,1\nZoe\u0308,2,2\n").ids) == 1


def test_groups_and_categories_ignore_no_break_space(read):
    content = "id,time,x,who,ward\na,1,1,Ann B,east 1\nb,2,2,Ann\xa0B,east\xa01\n"
    table = read(content, group_column="who", static=("ward",))
    assert list(table.groups) == ["Ann B"] * 2
    assert table.statics["ward"].tolist() == ["east 1"] * 2


@pytest.mark.parametrize("wide", [False, True])
@pytest.mark.parametrize(("learned", "given"), [(" ", "\xa0"), ("\xa0", " ")])
def test_names_match_across_files(learned, given, wide):
    def table(space):
        facts = {
            "id": [f"bed {n}" for n in range(1, 6)] * 60,
            "time": np.arange(300) // 5,
            "ward": f"east{space}1",
        }
        name = f"heart{space}rate"
        return pd.DataFrame(facts | ({name: 1} if wide else {"variable": name, "value": 1}))

    config = DataConfig(history="4", horizon="2", static=("ward",))
    task = load_dataset(config, table(learned)).task
    notes = pd.DataFrame({"id": ["bed\xa01"], "time": 58, "text": "awake"})
    later = read_for_task(table(given), notes, config, task)
    assert later.notes.text.tolist() == ["awake"]
    assert later.statics["ward"].tolist() == [f"east{learned}1"] * 5

    at = pd.DataFrame({"id": ["bed\xa01"], "time": 60, "variable": f"heart{given}rate"})
    request = read_request(later, task, config, at, None, None)
    samples, _ = request.cut_samples(request.table, task, request.variable >= 0)
    assert samples.count_rows("history").tolist() == [4]
