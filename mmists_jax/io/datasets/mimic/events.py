"""MIMIC-III's four kinds of event, cleaned by the standard protocol. The rules' order matters.

Each gives rows of `hadm_id`, `time` in seconds, `label` and `value`.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from mmists_jax.io.datasets.mimic import labels
from mmists_jax.io.datasets.mimic.database import Database
from mmists_jax.runtime.ragged import expand_ranges

LABEL = pd.CategoricalDtype(labels.VARIABLES)
INFUSION_STEP = 30 * 60

AMOUNT_UNITS = {"Magnesium Sulfate": ["grams"], "Metoprolol": ["mg"]}
RATE_LABELS = ("Dextrose 5%", "Magnesium Sulfate (Bolus)", "Piggyback", "Packed Red Blood Cells")
RATE_UNITS = {label: ["mL/hour"] for label in RATE_LABELS}
DOSE_UNITS = {
    "D5W Drug": ["mL", "ml"], "Magnesium Sulfate Drug": ["gm"], "Potassium Chloride Drug": ["mEq"],
    "Bisacodyl Drug": ["mg"], "Humulin-R Insulin Drug": ["UNIT"], "Pantoprazole Drug": ["mg"],
}  # fmt: skip
MIN_VALUES = {"Anion Gap": 0, "Base Excess": -50, "Pre-Admission": 0, "Void": 0}
MAX_VALUES = {
    "Calcium Gluconate": 10, "Gastric Meds": 5000, "Heparin Sodium": 50000, "Hydralazine": 200,
    "Insulin - Humalog": 100, "Insulin - Regular": 1000, "Magnesium Sulfate": 51, "Base Excess": 50,
    "Hemoglobin": 25, "Potassium": 30, "Foley": 5500, "OR EBL": 5000, "Pre-Admission": 5000,
}  # fmt: skip
# Only in these admissions is a glucose above 2,000 dropped.
FAULTY_GLUCOSE = (103500, 117066)


def read_input_events(database: Database, admissions: pd.Series) -> pd.DataFrame:
    """Returns the inputs, with each infusion divided into steps of `INFUSION_STEP` seconds."""
    columns = ["starttime", "endtime", "amount", "amountuom", "rate", "rateuom"]
    parts = []
    for chunk in _label_rows(database, "INPUTEVENTS_MV", columns, labels.INPUTS, admissions):
        chunk = _filter_units(chunk, "amountuom", AMOUNT_UNITS)
        chunk = _filter_units(chunk, "rateuom", RATE_UNITS)
        parts.append(chunk.drop(columns=["amountuom", "rateuom"]))
    rows = pd.concat(parts)
    is_reversed = rows["amount"] < 0
    rows = rows.assign(
        time=rows["starttime"].mask(is_reversed, rows["endtime"]),
        length=(rows["endtime"] - rows["starttime"]) * np.where(is_reversed, -1, 1),
        value=rows["amount"].abs(),
    )
    rows = _filter_limits(rows)
    rows = rows[~((rows["label"] == "D5 1/2NS") & (rows["rate"] > 1000))]
    rows = _drop_outliers(rows, 4, "rate")

    steps = np.ceil(rows["length"].fillna(0).to_numpy() / INFUSION_STEP).clip(min=1).astype(int)
    step, row = expand_ranges(np.zeros_like(steps), steps)
    rows = rows[["hadm_id", "time", "label", "value"]].iloc[row].reset_index(drop=True)
    rows = rows.assign(time=rows["time"] + step * INFUSION_STEP, value=rows["value"] / steps[row])
    return _build_events(_drop_outliers(rows, 5))


def read_lab_events(database: Database, admissions: pd.Series) -> pd.DataFrame:
    """Returns the laboratory results. A glucose of NEG is -1."""
    columns = ["charttime", "value", "valuenum"]
    parts = []
    for rows in _label_rows(database, "LABEVENTS", columns, labels.LABS, admissions):
        glucose = rows["label"] == "Glucose"
        negative = glucose & rows["valuenum"].isna() & (rows["value"] == "NEG")
        faulty = glucose & (rows["valuenum"] > 2000) & rows["hadm_id"].isin(FAULTY_GLUCOSE)
        rows = rows.assign(time=rows["charttime"], value=rows["valuenum"].mask(negative, -1))
        parts.append(_build_events(_filter_limits(rows[~faulty])))
    return pd.concat(parts)


def read_output_events(database: Database, admissions: pd.Series) -> pd.DataFrame:
    """Returns the fluid outputs, without outliers."""
    columns = ["charttime", "value"]
    chunks = _label_rows(database, "OUTPUTEVENTS", columns, labels.OUTPUTS, admissions)
    rows = pd.concat(chunk.astype({"value": np.float64}) for chunk in chunks)
    return _build_events(_filter_limits(_drop_outliers(rows.assign(time=rows["charttime"]), 4)))


def read_prescriptions(database: Database, admissions: pd.Series) -> pd.DataFrame:
    """Returns the prescribed doses. A range of doses counts as its midpoint."""
    columns = ["hadm_id", "startdate", "drug", "dose_val_rx", "dose_unit_rx"]
    parts = []
    for rows in database.iterate_chunks("PRESCRIPTIONS", columns, admissions):
        rows = rows.assign(label=rows["drug"].map(labels.DRUG_LABELS).astype(LABEL))
        rows = rows.dropna(subset=["label", "dose_unit_rx"])
        rows = _filter_units(rows, "dose_unit_rx", DOSE_UNITS)
        number = r"(\d+\.?\d*|\.\d+)"
        ends = rows["dose_val_rx"].str.extract(f"^{number}(?: *- *{number}?)?$").astype(np.float64)
        dose = ends.mean(axis=1)
        parts.append(rows[["hadm_id", "label"]].assign(time=rows["startdate"], value=dose))
    return _build_events(_drop_outliers(pd.concat(parts), 4))


READERS = (read_input_events, read_lab_events, read_output_events, read_prescriptions)


def _label_rows(
    database: Database, table: str, columns: list[str], expected: list[str], admissions: pd.Series
) -> Iterator[pd.DataFrame]:
    """The cohort's rows with an `expected` label. Items that share a label are one variable."""
    item_table = "D_LABITEMS" if table == "LABEVENTS" else "D_ITEMS"
    items = database.read_table(item_table, ["itemid", "label"])
    items = items[items["label"].isin(expected)].astype({"label": LABEL})
    for rows in database.iterate_chunks(table, ["hadm_id", "itemid", *columns], admissions):
        yield rows.merge(items, on="itemid")


def _filter_units(rows: pd.DataFrame, column: str, units: Mapping[str, list[str]]) -> pd.DataFrame:
    is_invalid = [
        (rows["label"] == label) & ~rows[column].isin(valid) for label, valid in units.items()
    ]
    return rows[~np.any(is_invalid, axis=0)]


def _filter_limits(rows: pd.DataFrame) -> pd.DataFrame:
    limits = pd.DataFrame({"low": MIN_VALUES, "high": MAX_VALUES}).reindex(labels.VARIABLES)
    low, high = limits.to_numpy()[rows["label"].cat.codes].T
    return rows[~((rows["value"] < low) | (rows["value"] > high))]


def _drop_outliers(rows: pd.DataFrame, sigmas: int, column: str = "value") -> pd.DataFrame:
    """Drops rows over `sigmas` standard deviations above their label's mean, in one pass."""
    groups = rows.groupby("label", observed=True)[column]
    return rows[~(rows[column] > groups.transform("mean") + sigmas * groups.transform("std"))]


def _build_events(rows: pd.DataFrame) -> pd.DataFrame:
    return rows[["hadm_id", "time", "label", "value"]].dropna()
