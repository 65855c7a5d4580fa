import numpy as np
import pandas as pd
import pytest

from mmists_jax import InputError
from mmists_jax.config import load_config
from mmists_jax.data.splits import SPLITS
from mmists_jax.io.datasets.mimic import database, labels, reader
from mmists_jax.io.datasets.registry import read_benchmark
from mmists_jax.preprocessing.dataset_builder import load_dataset

ADMITTED = pd.Timestamp("2150-01-01")
ITEMS = {label: 100 + n for n, label in enumerate([*labels.VARIABLES, "Unlisted"])}
COLUMNS = {
    "ADMISSIONS": "subject_id hadm_id admittime dischtime admission_type has_chartevents_data",
    "PATIENTS": "subject_id dob",
    "D_ITEMS": "itemid label",
    "D_LABITEMS": "itemid label",
    "INPUTEVENTS_MV": "hadm_id itemid starttime endtime amount amountuom rate rateuom",
    "LABEVENTS": "hadm_id itemid charttime value valuenum",
    "OUTPUTEVENTS": "hadm_id itemid charttime value",
    "PRESCRIPTIONS": "hadm_id startdate drug dose_val_rx dose_unit_rx",
}


def format_timestamp(minute):
    return ADMITTED + pd.Timedelta(minutes=minute)


class Hospital:
    """Made-up tables. Each admission has a sodium at minute 0, which fixes its time zero."""

    def __init__(self, directory):
        self.directory = directory
        self.rows = {name: [] for name in COLUMNS}
        self.rows["D_ITEMS"] = [(item, label) for label, item in ITEMS.items()]
        self.rows["D_LABITEMS"] = [*self.rows["D_ITEMS"], (1, " pH "), (2, "PH")]
        self.add_admission(1)

    def add_admission(
        self, stay, days=5, age=50, kind="URGENT", charted=1, patient=None, sodium=True
    ):
        self.rows["ADMISSIONS"].append(
            (
                patient or stay,
                stay,
                format_timestamp(0),
                format_timestamp(days * 1440),
                kind,
                charted,
            )
        )
        if patient is None:
            born = np.datetime64(ADMITTED, "D") - round(age * 365)
            self.rows["PATIENTS"].append((stay, f"{born} 00:00:00"))
        if sodium:
            self.add_lab("Sodium", 0, 140, stay=stay)

    def add_input(self, label, minute, amount, length=1, unit="mg", rate=None, per="mL/hour"):
        row = (
            1,
            ITEMS[label],
            format_timestamp(minute),
            format_timestamp(minute + length),
            amount,
            unit,
            rate,
            per,
        )
        self.rows["INPUTEVENTS_MV"].append(row)

    def add_lab(self, label, minute, number, text=None, stay=1):
        self.rows["LABEVENTS"].append(
            (stay, ITEMS.get(label, label), format_timestamp(minute), text, number)
        )

    def add_output(self, label, minute, value, stay=1):
        self.rows["OUTPUTEVENTS"].append((stay, ITEMS[label], format_timestamp(minute), value))

    def add_prescription(self, drug, minute, dose, unit="mg"):
        self.rows["PRESCRIPTIONS"].append((1, format_timestamp(minute), drug, dose, unit))

    def write_files(self, spell=str.upper, suffix=".csv"):
        for name, rows in self.rows.items():
            table = pd.DataFrame(rows, columns=spell(COLUMNS[name]).split())
            table.to_csv(self.directory / f"{spell(name)}{suffix}", index=False)
        return self.directory

    def read_table(self):
        return reader.read_files(reader.find_files(self.write_files()))

    def read_events(self):
        """{label: {minute: value}}, sodium apart."""
        table = self.read_table()
        found = {}
        rows = table.observations
        for variable, time, value in zip(rows.variable, rows.time, rows.value, strict=True):
            found.setdefault(table.variables[variable], {})[round(time * 60)] = value
        del found["Sodium"]
        return found


@pytest.fixture
def hospital(tmp_path):
    return Hospital(tmp_path)


def test_cohort_follows_protocol(hospital):
    for stay, kept in enumerate([{"days": 3}, {"days": 29.9}, {"age": 15.01}, {"age": 89}], 8):
        hospital.add_admission(stay, **kept)
    dropped = [{"days": 2.9}, {"days": 30}, {"age": 15}, {"age": 300}, {"kind": "NEWBORN"}]
    dropped += [{"charted": 0}, {"sodium": False}, {}, {"patient": 27, "days": 1}]
    for stay, reason in enumerate(dropped, 20):
        hospital.add_admission(stay, **reason)
    table = hospital.read_table()
    assert table.ids == ("1", "8", "9", "10", "11")
    assert len(table.variables) == 96


def test_inputs_require_expected_units(hospital):
    hospital.add_input("Magnesium Sulfate", 1, 2, unit="grams")
    hospital.add_input("Magnesium Sulfate", 2, 2, unit="mg")
    hospital.add_input("Metoprolol", 3, 5)
    hospital.add_input("Metoprolol", 4, 5, unit="dose")
    for label in ("Dextrose 5%", "Magnesium Sulfate (Bolus)", "Packed Red Blood Cells"):
        hospital.add_input(label, 5, 9, per="mL/min")
    hospital.add_input("Piggyback", 6, 9, per=None)
    hospital.add_input("Piggyback", 7, 9)
    hospital.add_input("LR", 8, 9, per=None)
    hospital.add_input("Unlisted", 9, 9)
    assert hospital.read_events() == {
        "Magnesium Sulfate": {1: 2},
        "Metoprolol": {3: 5},
        "Piggyback": {7: 9},
        "LR": {8: 9},
    }


def test_infusions_spread_over_half_hours(hospital):
    hospital.add_input("LR", 10, 90, length=61)
    hospital.add_input("Solution", 10, 90, length=30, rate=180)
    hospital.add_input("GT Flush", 70, -8, length=-60)
    hospital.add_input("Calcium Gluconate", 10, 12, length=120)  # the limit is on the whole amount
    hospital.add_input("Hydralazine", 70, -201, length=-1)
    assert hospital.read_events() == {
        "LR": {10: 30, 40: 30, 70: 30},
        "Solution": {10: 90},
        "GT Flush": {10: 4, 40: 4},
    }


def test_limits_are_inclusive(hospital):
    def add_grams(label, minute, amount):
        hospital.add_input(label, minute, amount, unit="grams")

    limits = [
        *[(add_grams, "Calcium Gluconate", 10), (add_grams, "Gastric Meds", 5000)],
        *[(add_grams, "Heparin Sodium", 50000), (add_grams, "Hydralazine", 200)],
        *[(add_grams, "Insulin - Humalog", 100), (add_grams, "Insulin - Regular", 1000)],
        *[(add_grams, "Magnesium Sulfate", 51), (hospital.add_lab, "Anion Gap", 0)],
        *[(hospital.add_lab, "Base Excess", -50), (hospital.add_lab, "Base Excess", 50)],
        *[(hospital.add_lab, "Hemoglobin", 25), (hospital.add_lab, "Potassium", 30)],
        *[(hospital.add_output, "Foley", 5500), (hospital.add_output, "OR EBL", 5000)],
        *[(hospital.add_output, "Pre-Admission", 0), (hospital.add_output, "Pre-Admission", 5000)],
        (hospital.add_output, "Void", 0),
    ]
    expected = {}
    for minute, (record, label, limit) in enumerate(limits, 1):
        record(label, minute, limit)
        record(label, 100 + minute, limit + (0.5 if limit > 0 else -0.5))
        expected.setdefault(label, {})[minute] = limit
    assert hospital.read_events() == expected


def test_outlier_cuts_follow_protocol(hospital, monkeypatch):
    monkeypatch.setattr(database, "CHUNK_ROW_COUNT", 16)  # the statistics must span chunks
    # Beside n equal values, another lies n / sqrt(n + 1) sample deviations from the mean.
    cases = [
        (lambda label, t, x: hospital.add_input(label, t, 1, rate=x), "LR", "Solution", 17),
        (hospital.add_input, "PO Intake", "GT Flush", 26),
        (hospital.add_output, "Void", "Fecal Bag", 17),
        (
            lambda label, t, x: hospital.add_prescription(label[:-5], t, x),
            "Aspirin Drug",
            "Bisacodyl Drug",
            17,
        ),
    ]
    for record, cut, spared, enough in cases:
        for label, others in [(cut, enough), (spared, enough - 1)]:
            record(label, 5, 900)
            for n in range(others):
                record(label, 5000 + n, 10)  # the whole stay counts
    for n in range(40):
        hospital.add_lab("Lactate", 5 + 5000 * n, 10 if n else 900)
        hospital.add_output("Foley", 5 + 5000 * n, 900 if n else 10)
        hospital.add_output("Fecal Bag", 5, 10, stay=999)  # not of the cohort
    spared = {"Solution", "GT Flush", "Fecal Bag", "Bisacodyl Drug", "Lactate", "Foley"}
    assert hospital.read_events().keys() == spared


def test_outlier_cuts_and_limits_apply_in_order(hospital):
    hospital.add_input("D5 1/2NS", 1, 1, rate=1e6)  # goes first, and so does not mask the next
    hospital.add_input("D5 1/2NS", 2, 1, rate=900)
    hospital.add_input("D5 1/2NS", 3, 1)
    hospital.add_output("Foley", 1, 1e6)  # goes last, and so masks the next
    hospital.add_output("Foley", 2, 900)
    hospital.add_input("LR", 1, 20, length=60)  # is usual once it has been spread
    for n in range(30):
        hospital.add_input("D5 1/2NS", 5000 + n, 1, rate=10)
        hospital.add_output("Foley", 5000 + n, 10)
        hospital.add_input("LR", 5000 + n, 10)
    assert hospital.read_events() == {"D5 1/2NS": {3: 1}, "Foley": {2: 900}, "LR": {1: 10, 31: 10}}


def test_labs_follow_protocol(hospital):
    hospital.add_admission(103500)
    hospital.add_lab("Glucose", 1, None, "NEG")
    hospital.add_lab("Glucose", 2, None, "TR")
    hospital.add_lab("Glucose", 3, 2500)
    hospital.add_lab("Glucose", 4, 2500, stay=103500)
    hospital.add_lab("Glucose", 5, 90, stay=None)
    hospital.add_lab("Lactate", 6, None, "NEG")
    hospital.add_lab("pH", 7, 7.5)
    hospital.add_lab(1, 8, 5)  # another item of the same label
    hospital.add_lab(2, 9, 6)  # and one that differs in case
    assert hospital.read_events() == {"Glucose": {1: -1, 3: 2500}, "pH": {7: 7.5, 8: 5}}


def test_prescriptions_follow_protocol(hospital):
    for minute, dose in enumerate(["81", "325-650", "5-", "1-2mg", "25,000", None], 1):
        hospital.add_prescription("Aspirin", minute, dose)
    hospital.add_prescription("Aspirin", 9, "81", unit=None)
    hospital.add_prescription("Sodium Chloride 0.9%  Flush", 1, "3", "mL")
    hospital.add_prescription("Sodium Chloride 0.9% Flush", 2, "3", "mL")
    units = {"D5W": "ml", "Magnesium Sulfate": "gm", "Potassium Chloride": "mEq"}
    units |= {"Bisacodyl": "mg", "Humulin-R Insulin": "UNIT", "Pantoprazole": "mg"}
    for drug, unit in units.items():
        hospital.add_prescription(drug, 1, "2", unit)
        hospital.add_prescription(drug, 2, "2", "BAG")
    assert hospital.read_events() == {f"{drug} Drug": {1: 2} for drug in units} | {
        "Aspirin Drug": {1: 81, 2: 487.5, 3: 5},
        "Sodium Chloride 0.9%  Flush Drug": {1: 3},
    }


def test_merge_events_keeps_maximum_per_minute(hospital):
    hospital.add_output("Void", -500, -1)
    hospital.add_prescription("Aspirin", -100, "81")
    for minute, value in [(1, 3), (1, 7), (1.5, 5), (2779, 1), (2780, 1)]:
        hospital.add_lab("Lactate", minute, value)
    for minute, value in [(1, -4), (2, -4), (2, -3)]:
        hospital.add_lab("Base Excess", minute, value)
    assert hospital.read_events() == {
        "Aspirin Drug": {0: 81},
        "Lactate": {101: 7, 2879: 1},
        "Base Excess": {101: 0, 102: -3},
    }


def test_reader_caches_packed_tables_privately(hospital, tmp_path, monkeypatch):
    (cache := tmp_path / "cache").mkdir(mode=0o755)
    monkeypatch.setenv("MMISTS_CACHE", str(cache))
    hospital.add_output("Foley", 90, 200)
    rows = read_benchmark("mimic", hospital.write_files(str.lower, ".csv.gz")).observations
    assert (rows.time.tolist(), rows.value.tolist()) == ([0, 1.5], [140, 200])
    assert [file.stat().st_mode & 0o077 for file in cache.rglob("*.npz")] == [0]


def test_reader_names_malformed_tables(hospital):
    with pytest.raises(InputError, match=r"does not download mimic.*--data"):
        read_benchmark("mimic", None)
    patients = hospital.write_files() / "PATIENTS.csv"
    for content, message in [
        ("SUBJECT_ID\n1\n", "PATIENTS.csv has no column DOB"),
        ("SUBJECT_ID,DOB\n1,1/2/00\n", "PATIENTS.csv has a DOB that is not like"),
        ("SUBJECT_ID,DOB\n1,2149-01-01\n", "no admission in it"),
    ]:
        patients.write_text(content)
        with pytest.raises(InputError, match=message):
            read_benchmark("mimic", hospital.directory)
    patients.unlink()
    with pytest.raises(InputError, match="lacks MIMIC-III's PATIENTS"):
        read_benchmark("mimic", hospital.directory)


def test_reader_accepts_prepared_file(tmp_path):
    lines = ["ID,Time,Value_label_7,Mask_label_7,Value_label_2,Mask_label_2"]
    for stay in (10, 9, 2, 1, 0):
        lines += [f"{stay},0,0,1,0,0", f"{stay},1439,0,0,4,1"]
        lines += [f"{stay},1440,5,1,6,1"] * (stay != 9)
    (tmp_path / "full_dataset.csv").write_text("\n".join(lines))
    data = load_dataset(load_config(["mimic"], {"data.path": tmp_path}).data)
    assert data.samples.table.ids == ("0", "1", "2", "9", "10")
    assert data.task.variables == ("Value_label_7", "Value_label_2")
    assert data.samples.count_rows("queries").tolist() == [2, 2, 2, 0, 2]
    np.testing.assert_allclose(data.samples[:1].gather_histories().time, [-24, -1 / 60])
    np.testing.assert_array_equal(data.task.score_unit, [5, 2])


def test_pipeline_runs_on_open_demo(real_data):
    directory = real_data / "mimic3-demo"
    known = [
        *(pd.read_csv(directory / f"{name}.csv.gz")["label"] for name in ("D_ITEMS", "D_LABITEMS")),
        pd.read_csv(directory / "PRESCRIPTIONS.csv.gz")["drug"] + " Drug",
    ]
    assert not set(labels.VARIABLES) - set(pd.concat(known))
    data = load_dataset(load_config(["mimic"], {"data.path": directory}).data)
    assert all(data[split].count_rows("queries").any() for split in SPLITS)
    first, last = data.samples.table.get_time_range()
    assert (first == 0).all() and last.max() < 48
