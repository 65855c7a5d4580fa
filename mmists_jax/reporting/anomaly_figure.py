"""A figure of the series with the most anomalies."""

from pathlib import Path

import matplotlib.dates
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmists_jax.config import DataConfig
from mmists_jax.reporting.style import DisplayedFigure, apply_style, save_figure
from mmists_jax.runtime.filesystem import write_atomically

MAX_PANEL_COUNT = 4
# An anomaly further than this many ranges from the other readings is drawn at the panel's edge.
MAX_RANGE_COUNT = 1
MAX_LABEL_COUNT = 5  # of the values at the edge


def write_anomaly_figure(readings: pd.DataFrame, config: DataConfig, path: Path) -> None:
    """Writes `draw_anomalies` atomically, in the format of the suffix of `path`."""
    with write_atomically(path) as scratch:
        save_figure(draw_anomalies(readings, config), scratch)


@apply_style
def draw_anomalies(readings: pd.DataFrame, config: DataConfig) -> Figure:
    """Draws the result of `detect_anomalies`, with a panel for each of the worst series."""
    keys = [
        name
        for name in (config.get_column("id"), config.get_column("variable"))
        if name in readings
    ]
    series = readings.groupby(keys, sort=False)
    counts = series["is_anomaly"].sum().to_numpy()
    drawn = np.argsort(-counts, stable=True)[:MAX_PANEL_COUNT]
    series_index = series.ngroup()
    figure = DisplayedFigure((9, 1 + 1.9 * len(drawn)), layout="constrained")
    for position, index in enumerate(drawn):
        rows = readings[series_index == index]
        axes = figure.add_subplot(len(drawn), 1, position + 1)
        _draw_series(axes, rows, config)
        axes.set_title(", ".join(map(str, rows[keys].iloc[0])), loc="left")
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    return figure


def _draw_series(axes: Axes, rows: pd.DataFrame, config: DataConfig) -> None:
    time = rows[config.get_column("time")].infer_objects()
    if time.dtype.kind == "M":
        time = time.dt.tz_localize(None)
        locator = matplotlib.dates.AutoDateLocator(minticks=3)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
    value = rows[config.get_column("value")]
    is_anomaly = rows["is_anomaly"]
    usual = value.mask(is_anomaly, rows["expected"])
    margin = MAX_RANGE_COUNT * np.ptp(usual) or np.inf
    shown = value.clip(usual.min() - margin, usual.max() + margin)
    axes.plot(time, rows["expected"], color="C0", lw=0.8, label="expected")
    axes.plot(time[~is_anomaly], value[~is_anomaly], ".", color="0.3", ms=2, label="reading")
    axes.plot(time[is_anomaly], shown[is_anomaly], "x", color="C3", ms=6, label="anomaly")
    for row in value[shown != value].drop_duplicates().index[:MAX_LABEL_COUNT]:
        point = time[row], shown[row]
        axes.annotate(f"{value[row]:g}", point, (5, -3), textcoords="offset points", color="C3")
