"""MIMIC-III: 96 variables over an admission's first two days. Times are hours.

It is read from the database tables, or from the protocol's preprocessed `full_dataset.csv`.
"""

from pathlib import Path

import numpy as np
import pandas as pd

from mmists_jax.data.table import Table, build_table
from mmists_jax.errors import InputError
from mmists_jax.io.datasets.benchmark import Benchmark
from mmists_jax.io.datasets.masked import read_masked_table
from mmists_jax.io.datasets.mimic import events
from mmists_jax.io.datasets.mimic.database import TABLES, Database, get_table_name
from mmists_jax.io.datasets.mimic.labels import VARIABLES

PREPARED = "full_dataset.csv"
KEPT_MINUTES = 48 * 60
# Ages past 89 are recorded as about 300 years. The reference code drops them by overflow.
MAX_AGE = 292


def find_files(directory: Path) -> list[Path]:
    """Returns the database's tables, or else the preprocessed file, or else no file."""
    files = {get_table_name(file): file for file in sorted(directory.iterdir(), reverse=True)}
    missing = [name for name in TABLES if name not in files]
    if not missing:
        return [files[name] for name in TABLES]
    prepared = sorted(directory.glob(f"{PREPARED}*"))[:1]
    if not prepared and len(missing) < len(TABLES):
        raise InputError(f"{directory} lacks MIMIC-III's {', '.join(missing)} (.csv or .csv.gz)")
    return prepared


def read_files(files: list[Path]) -> Table:
    """Reads one preprocessed file, or applies the protocol to the database's tables."""
    if len(files) == 1:
        return read_masked_table(files[0], lambda minutes: minutes / 60)
    database = Database(files)
    admissions = select_cohort(database)
    parts = [read_events(database, admissions) for read_events in events.READERS]
    return merge_events(pd.concat(parts, ignore_index=True))


def select_cohort(database: Database) -> pd.Series:
    """The ids of adults' only admissions, where those lasted 3 to 29 days."""
    columns = ["subject_id", "hadm_id", "admittime", "dischtime"]
    rows = database.read_table("ADMISSIONS", [*columns, "admission_type", "has_chartevents_data"])
    rows = rows.drop_duplicates("subject_id", keep=False)
    rows = rows.merge(database.read_table("PATIENTS", ["subject_id", "dob"]))
    days = (rows["dischtime"] - rows["admittime"]) // 86400
    age = (rows["admittime"] - rows["dob"]) // 86400 / 365
    is_eligible = (rows["has_chartevents_data"] == 1) & (rows["admission_type"] != "NEWBORN")
    return rows["hadm_id"][days.between(3, 29) & age.between(15, MAX_AGE, "right") & is_eligible]


def merge_events(rows: pd.DataFrame) -> Table:
    """Times become minutes from an admission's first event, and a minute keeps its maximum."""
    if rows.empty:
        raise ValueError("no admission in it meets the protocol's rules")
    rows["time"] = (rows["time"] - rows.groupby("hadm_id")["time"].transform("min")) // 60
    rows = rows[rows["time"] < KEPT_MINUTES]
    rows = rows.groupby(["hadm_id", "time", "label"], observed=True)["value"].max().reset_index()
    # The reference's maximum is over zero-filled rows, so a negative value in a shared minute is 0.
    shared = rows.duplicated(["hadm_id", "time"], keep=False)
    value = rows["value"].mask(shared & (rows["value"] < 0), 0).to_numpy()
    ids = pd.Categorical(rows["hadm_id"].astype(np.int64)).rename_categories(str)
    variables = pd.Categorical(rows["label"], VARIABLES)
    return build_table(ids, rows["time"].to_numpy() / 60, variables, value)


BENCHMARK = Benchmark(
    url="https://physionet.org/content/mimiciii/1.4/",
    files=dict.fromkeys([*(f"{name}.csv.gz" for name in TABLES), PREPARED]),
    find=find_files,
    read=read_files,
    downloadable=False,
)
