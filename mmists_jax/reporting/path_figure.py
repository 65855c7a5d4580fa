"""Sample paths as lines on a panel of forecasts."""

import numpy as np
from jaxtyping import Float, Shaped
from matplotlib.axes import Axes

# More lines hide each other.
MAX_DRAWN_PATH_COUNT = 30


def draw_paths(
    axes: Axes,
    time: Shaped[np.ndarray, " rows"],
    path: Shaped[np.ndarray, " rows"],
    value: Float[np.ndarray, " rows"],
) -> None:
    """Adds the first paths of one series and origin, from its rows of `sample_paths`."""
    order = np.argsort(time, stable=True)
    marker = "." if (time == time[0]).all() else ""
    for index, number in enumerate(np.unique(path)[:MAX_DRAWN_PATH_COUNT]):
        rows = order[path[order] == number]
        label = None if index else "paths"
        axes.plot(time[rows], value[rows], c="C0", alpha=0.25, lw=0.6, marker=marker, label=label)
