"""PhysioNet 2012: the first two days of 12,000 intensive care stays. Times are hours."""

import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from mmists_jax.data.table import Table, build_table, get_variable_indices
from mmists_jax.io.datasets.benchmark import Benchmark, iterate_archive_members

# The SHA-256 of each set's published archive.
SETS = {
    "set-a": "8cb250f179cd0952b4b9ebcf8954b63d70383131670fac1cfee13deaa13ca920",
    "set-b": "b1637a2a423a8e76f8f087896cfc5fdf28f88519e1f4e874fbda69b2a64dac30",
    "set-c": "a4a56b95bcee4d50a3874fe298bf2998f2ed0dd98a676579573dc10419329ee1",
}
STAY_COUNT = 12_000
VARIABLES = [
    "Age", "Gender", "Height", "ICUType", "Weight", "Albumin", "ALP", "ALT", "AST", "Bilirubin",
    "BUN", "Cholesterol", "Creatinine", "DiasABP", "FiO2", "GCS", "Glucose", "HCO3", "HCT", "HR",
    "K", "Lactate", "Mg", "MAP", "MechVent", "Na", "NIDiasABP", "NIMAP", "NISysABP", "PaCO2",
    "PaO2", "pH", "Platelets", "RespRate", "SaO2", "SysABP", "Temp", "TroponinI", "TroponinT",
    "Urine", "WBC",
]  # fmt: skip


def find_files(directory: Path) -> list[Path]:
    """Returns the stays' files, and each set's archive or else its extracted files."""
    files = sorted(directory.glob("[0-9]*.txt"))
    for name in SETS:
        archives = sorted(directory.glob(f"{name}.tar*"))
        files += archives[:1] or sorted(directory.glob(f"{name}/*.txt"))
    return files


def read_files(files: list[Path]) -> Table:
    """Reads all the stays, in order of their ids. Raises `ValueError` on a subset."""
    stays = dict(sorted(_iterate_stays(files)))
    # The protocol's split is a permutation of all stays, so a subset has another test split.
    if len(stays) != STAY_COUNT:
        raise ValueError(
            f"it has {len(stays):,} of the {STAY_COUNT:,} stays; give the directory with all of "
            f"{', '.join(SETS)}, and unpack them fully or not at all. --limit selects fewer"
        )
    if truncated := [name for name, text in stays.items() if not text.endswith(b"\n")]:
        raise ValueError(f"the file of stay {truncated[0]} is truncated; unpack it again")
    # One parse of all stays is many times faster than 12,000 small ones.
    bodies = [text.partition(b"\n")[2].strip() + b"\n" for text in stays.values()]
    rows = pd.read_csv(
        io.BytesIO(b"".join(bodies)),
        names=["time", "variable", "value"],
        dtype={"time": "category", "variable": "category", "value": np.float64},
        skip_blank_lines=False,
    )
    rows["record"] = np.repeat(np.arange(len(bodies)), [body.count(b"\n") for body in bodies])
    rows = rows[rows["variable"].notna() & (rows["variable"] != "RecordID")]

    clock = rows["time"].cat
    names = rows["variable"].cat.remove_unused_categories().cat
    hours = np.array([int(h) + int(m) / 60 for h, m in clock.categories.str.split(":")])
    variable = get_variable_indices(names.categories.tolist(), VARIABLES)[names.codes]
    ids = pd.Categorical.from_codes(rows["record"].to_numpy(), pd.Index(list(stays)))
    variables = pd.Categorical.from_codes(variable, pd.Index(VARIABLES))
    return build_table(ids, hours[clock.codes], variables, rows["value"].to_numpy())


def _iterate_stays(files: list[Path]) -> Iterator[tuple[str, bytes]]:
    for file in files:
        if file.suffix == ".txt":
            yield file.stem, file.read_bytes()
        else:
            for path, content in iterate_archive_members(file, lambda path: path.stem.isdigit()):
                yield path.stem, content


BENCHMARK = Benchmark(
    url="https://physionet.org/files/challenge-2012/1.0.0/",
    files={f"{name}.tar.gz": digest for name, digest in SETS.items()},
    find=find_files,
    read=read_files,
)
