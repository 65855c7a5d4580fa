"""Sample paths as lines on a panel of the forecast figure."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from mmists_jax.config import DataConfig
from mmists_jax.io.tabular.numbers import parse_numbers
from mmists_jax.io.tabular.outputs import get_output_name
from mmists_jax.io.tabular.raw_table import RawTable

# More lines hide each other.
MAX_DRAWN_PATH_COUNT = 30


def read_path_columns(raw_table: RawTable, config: DataConfig) -> pd.DataFrame:
    """Returns the columns `path` and `value` of a result of `sample_paths`."""
    columns = {}
    for name in ("path", "value"):
        column = raw_table.require_column(get_output_name(name, config), "from sample_paths")
        columns[name] = parse_numbers(raw_table, column, ".")[0]
    return pd.DataFrame(columns)


def draw_paths(axes: Axes, x: np.ndarray, rows: pd.DataFrame) -> None:
    """Adds the first paths of one series. Its `rows` are in order of their positions `x`."""
    marker = "." if (x == x[0]).all() else ""
    for path in np.unique(rows["path"])[:MAX_DRAWN_PATH_COUNT]:
        is_path = (rows["path"] == path).to_numpy()
        value = rows["value"][is_path]
        axes.plot(x[is_path], value, c="C0", alpha=0.3, lw=0.6, marker=marker, label="paths")
