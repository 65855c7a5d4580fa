"""Human Activity (UCI 196): the positions of four body-worn tags. Times are milliseconds."""

from pathlib import Path

import numpy as np
import pandas as pd

from mmists_jax.data.table import Table, build_table, get_variable_indices
from mmists_jax.io.datasets.benchmark import Benchmark

TAGS = {
    "010-000-024-033": "left_ankle",
    "010-000-030-096": "right_ankle",
    "020-000-033-111": "chest",
    "020-000-032-221": "belt",
}
AXES = ["x", "y", "z"]
VARIABLES = [f"{part}_{axis}" for part in TAGS.values() for axis in AXES]


def read_files(files: list[Path]) -> Table:
    """Reads the published file, with one record for each sequence."""
    columns = ["sequence", "tag", "ticks", "date", *AXES, "activity"]
    rows = pd.read_csv(files[0], names=columns, dtype={"ticks": np.int64})
    # The protocol rounds ticks to float64 first, which moves some times by a millisecond.
    ticks = rows["ticks"].astype(np.float64)
    time = ((ticks - ticks.groupby(rows["sequence"]).transform("first")) / 1e4).round()
    ids = pd.Categorical.from_codes(*pd.factorize(rows["sequence"])).repeat(3)
    variable = 3 * get_variable_indices(rows["tag"].tolist(), list(TAGS))[:, None] + np.arange(3)
    names = pd.Categorical.from_codes(variable.ravel(), pd.Index(VARIABLES))
    values = rows[AXES].to_numpy(np.float64).ravel()
    return build_table(ids, time.to_numpy().repeat(3), names, values)


BENCHMARK = Benchmark(
    url="https://archive.ics.uci.edu/ml/machine-learning-databases/00196/",
    files={
        "ConfLongDemo_JSI.txt": "1fbc965b8d7faf499ea854428b2138132d94e6a26404bc8e4b0c62144f513e8a"
    },
    find=lambda directory: sorted(directory.glob("ConfLongDemo_JSI.*"))[:1],
    read=read_files,
)
