"""The format of GRU-ODE-Bayes: a row for each ID and Time, and a Value and a Mask per variable."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from jaxtyping import Float

from mmists_jax.data.table import Table, build_table

CHUNK_ROW_COUNT = 50_000  # most cells are masked, so the file is far larger than its observations

Times = Float[np.ndarray, " rows"]


def read_masked_table(file: Path, convert_times: Callable[[Times], Times]) -> Table:
    """Records are ordered by ID, and variables are the Value columns in the file's order."""
    header = pd.read_csv(file, nrows=0).columns
    values = [column for column in header if column.startswith("Value")]
    masks = ["Mask" + column.removeprefix("Value") for column in values]
    if not values or not {"ID", "Time", *masks} <= set(header):
        raise ValueError("it needs the columns ID and Time, and a Mask for each Value column")

    parts = []
    columns = ["ID", "Time", *values, *masks]
    with pd.read_csv(file, usecols=columns, dtype=np.float64, chunksize=CHUNK_ROW_COUNT) as chunks:
        for chunk in chunks:
            mask = chunk[masks].to_numpy()
            if not np.isin(mask, (0, 1)).all():
                raise ValueError("a Mask is neither 0 nor 1")
            row, variable = np.nonzero(mask)
            keys = chunk[["ID", "Time"]].to_numpy()
            value = chunk[values].to_numpy()
            parts.append(np.column_stack([keys[row], variable, value[row, variable]]))
    rows = np.concatenate(parts)
    if not len(rows) or not np.isfinite(rows).all():
        raise ValueError(
            "it has no observation, or one whose ID, Time or Value is blank or infinite"
        )
    ids = pd.Categorical(rows[:, 0].astype(np.int64)).rename_categories(str)
    variables = pd.Categorical.from_codes(rows[:, 2].astype(int), pd.Index(values))
    return build_table(ids, convert_times(rows[:, 1]), variables, rows[:, 3])
