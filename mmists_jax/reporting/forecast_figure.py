"""A figure of one id's forecasts, over its observations."""

import dataclasses
import logging
import math
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.dates
import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from mmists_jax.config import DataConfig
from mmists_jax.data.local_time import to_local, to_timestamps
from mmists_jax.data.table import Table, get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.inference.prediction import PredictionInput
from mmists_jax.io.tabular.files import Source, read_raw_table
from mmists_jax.io.tabular.keys import read_names
from mmists_jax.io.tabular.numbers import parse_numbers
from mmists_jax.io.tabular.origin_reader import read_keys
from mmists_jax.io.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.io.tabular.raw_table import get_name_key
from mmists_jax.reporting.path_figure import draw_paths, read_path_columns
from mmists_jax.reporting.style import DisplayedFigure, apply_style, save_figure
from mmists_jax.runtime.filesystem import write_atomically
from mmists_jax.runtime.ragged import RowFloats

log = logging.getLogger("mmists")

MAX_PANEL_COUNT = 6
MAX_ORIGIN_COUNT = 30  # of a backtest, the latest are drawn
# The value axis leaves out an observation this many ranges beyond all else that its panel shows.
MAX_OUTLIER_DISTANCE = 3
QUANTILE_COLUMN = re.compile(r"q0\.\d+")


def write_forecast_figure(
    forecasts: pd.DataFrame,
    inputs: PredictionInput,
    path: Path,
    chosen_id: object,
    thresholds: Mapping[str, float] | None,
) -> None:
    """Writes `draw_table` atomically, in the format of the suffix of `path`."""
    task = inputs.pipeline.task
    figure = draw_table(forecasts, inputs.table, task, inputs.config, chosen_id, None, thresholds)
    with write_atomically(path) as scratch:
        save_figure(figure, scratch)
    log.info(f"Drew one id's forecasts into {path}.")


def draw_table(
    forecasts: Source,
    table: Table,
    task: Task,
    config: DataConfig,
    chosen_id: object = None,
    variables: str | Sequence[str] | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Figure:
    """Draws forecasts as `predict`, `sample_paths` and `run_backtest` return them."""
    raw_table = read_raw_table(forecasts, config, "the forecasts")
    table, record, time = read_keys(raw_table, table, config)
    variable_column = raw_table.require_column(config.get_column("variable"), "--variable-column")
    names = read_names(raw_table, variable_column, table.variables)
    variable = get_variable_indices(names.categories.tolist(), table.variables)[names.codes]
    if raw_table.find_column(get_output_name("path", config)):
        rows = read_path_columns(raw_table, config)
    else:
        numbers = [raw_table.require_column("forecast", "from predict")]
        numbers += filter(QUANTILE_COLUMN.fullmatch, raw_table.frame.columns)
        rows = pd.DataFrame({x.lower(): parse_numbers(raw_table, x, ".")[0] for x in numbers})
    origin = pd.Series(time).groupby(record).transform("min").to_numpy()
    if column := raw_table.find_column(get_output_name("origin", config)):
        origin = read_keys(raw_table, table, dataclasses.replace(config, time_column=column))[2]
    rows = rows.assign(time=time, variable=variable, origin=origin)

    ids = {get_name_key(table.ids[index]): index for index in pd.unique(record)}
    index = record[0] if chosen_id is None else ids.get(get_name_key(str(chosen_id)))
    if index is None:
        raise InputError(f"the forecasts have no id {str(chosen_id)!r}, but {format_names(ids, 5)}")
    drawn_variables = None if variables is None else list(map(str, np.ravel(variables)))
    outputs = OutputColumns.parse_options(None, thresholds)
    outputs.check_variables(table.variables)
    rows = rows[record == index]
    return draw_forecasts(rows, table, task, int(index), drawn_variables, outputs.thresholds)


@apply_style
def draw_forecasts(
    rows: pd.DataFrame,
    table: Table,
    task: Task,
    record: int,
    variables: Sequence[str] | None = None,
    thresholds: Mapping[str, float] | None = None,
) -> Figure:
    """Draws one record's forecasts, with a panel for each variable.

    Args:
        rows: A forecast and its quantiles, with a time, origin and variable as `table` encodes
            them.
        table: Holds the observations.
        task: The model's task.
        record: The index in `table.ids`.
        variables: The default is the targets with a threshold or else the most observations, and
            some known-future variables.
        thresholds: A value for some variables, which is drawn as a line.
    """
    thresholds = thresholds or {}
    origins = np.unique(rows["origin"])[-MAX_ORIGIN_COUNT:]
    rows = rows[rows["origin"] >= origins[0]].sort_values("time")
    start = origins[0] - task.history
    end = max(rows["time"].max(), origins[-1] + task.horizon)
    observed = table.observations
    is_in_range = (observed.record == record) & (observed.time >= start) & (observed.time <= end)
    observed = observed.select_rows(is_in_range)
    start = observed.time.min(initial=origins[0])
    known_future = get_variable_indices(task.known_future, table.variables)
    if variables:
        drawn_variables = get_variable_indices(variables, table.variables)
    else:
        counts = np.bincount(observed.variable, minlength=len(table.variables))
        targets = np.unique(rows["variable"])
        has_threshold = table.mark_variables(list(thresholds))
        targets = targets[np.lexsort((-counts[targets], ~has_threshold[targets]))]
        drawn_variables = np.sort(targets[: MAX_PANEL_COUNT - len(known_future[:2])])
        drawn_variables = np.append(
            drawn_variables, known_future[: MAX_PANEL_COUNT - len(drawn_variables)]
        )

    def to_axis(time: RowFloats) -> np.ndarray:
        if table.clock == "number":
            return time
        return to_timestamps(to_local(time, np.full(len(time), record), table.zones)).to_numpy()

    column_count = 1 if len(drawn_variables) <= 3 else 2
    row_count = math.ceil(len(drawn_variables) / column_count)
    figure = DisplayedFigure((9, 1 + 1.9 * row_count), layout="constrained")
    legend: dict[str, Any] = {}
    for position, variable in enumerate(drawn_variables):
        axes = figure.add_subplot(row_count, column_count, position + 1)
        series = observed.select_rows(observed.variable == variable)
        name = table.variables[variable]
        x = to_axis(series.time)
        is_later = series.time >= origins[0]
        if variable in known_future:
            axes.plot(
                x, series.value, ".-", color="C2", lw=0.8, ms=3, ds="steps-post", label="planned"
            )
        else:
            axes.plot(
                x[~is_later], series.value[~is_later], ".-", c="0.3", lw=0.5, ms=4, label="history"
            )
            if is_later.any():
                axes.plot(x[is_later], series.value[is_later], "x", c="C3", ms=4, label="observed")
        own_rows = rows[rows["variable"] == variable]
        for _, window in own_rows.groupby("origin"):
            draw_window = draw_paths if "path" in window else _draw_window
            draw_window(axes, to_axis(window["time"].to_numpy()), window)
        shown = (
            own_rows[rows.columns.difference(["time", "variable", "origin", "path"])]
            .to_numpy()
            .ravel()
        )
        if name in thresholds:
            axes.axhline(thresholds[name], color="C1", ls="--", lw=1, label="threshold")
            shown = np.append(shown, thresholds[name])
        if variable not in known_future:
            _exclude_outliers(axes, x, series.value, shown[np.isfinite(shown)])
        for time in to_axis(origins):
            axes.axvline(time, color="0.8", lw=0.8, zorder=0)
        axes.set_title(
            name + (f" ({table.units[name]})" if name in table.units else ""), loc="left"
        )
        axes.set_xlim(*to_axis(np.array([start, end]) + 0.02 * task.window * np.array([-1, 1])))
        if table.clock != "number":
            locator = matplotlib.dates.AutoDateLocator(minticks=3, maxticks=12 // column_count + 1)
            axes.xaxis.set_major_locator(locator)
            axes.xaxis.set_major_formatter(matplotlib.dates.ConciseDateFormatter(locator))
        legend |= dict(zip(*reversed(axes.get_legend_handles_labels()), strict=True))
    zone = f" ({table.zones[record]})" if table.zones else ""
    figure.suptitle((f"id {table.ids[record]}" * task.has_ids + zone).strip())
    figure.legend(
        list(legend.values()), list(legend), loc="outside lower center", ncols=7, frameon=False
    )
    return figure


def _exclude_outliers(
    axes: Axes, x: np.ndarray, observed: RowFloats, shown: Float[np.ndarray, " values"]
) -> None:
    """Fits the value axis to `shown` and the usual observations, and labels others at its edge."""
    trimmed_count = len(observed) // 50 + 1
    usual = np.append(np.sort(observed)[trimmed_count:-trimmed_count], shown)
    if not len(usual) or not (extent := np.ptp(usual)):
        return
    distance = abs(observed - observed.clip(usual.min(), usual.max()))
    is_outlier = distance > MAX_OUTLIER_DISTANCE * extent
    if not is_outlier.any():
        return
    kept = np.append(usual, observed[~is_outlier])
    margin = 0.15 * np.ptp(kept)
    low, high = axes.set_ylim(kept.min() - margin, kept.max() + margin)
    for position, value in zip(x[is_outlier], observed[is_outlier], strict=True):
        edge = np.clip(value, low, high)
        marker, alignment = ("^", "top") if value > high else ("v", "bottom")
        axes.plot([position], [edge], marker, c="C3", ms=5, clip_on=False, label="off scale")
        axes.text(position, edge, f"  {value:g}", color="C3", va=alignment, in_layout=False)


def _draw_window(axes: Axes, x: np.ndarray, window: pd.DataFrame) -> None:
    """Quantiles are paired into intervals from the outside in."""
    levels = sorted(filter(QUANTILE_COLUMN.fullmatch, window.columns), key=lambda c: float(c[1:]))
    for depth in range(len(levels) // 2):
        low = levels[depth]
        high = levels[-1 - depth]
        is_central = math.isclose(float(low[1:]) + float(high[1:]), 1)
        label = (
            f"{100 * (1 - 2 * float(low[1:])):g}% interval" if is_central else f"{low} to {high}"
        )
        band = x, window[low], window[high]
        if len(x) > 1:
            axes.fill_between(*band, color="C0", alpha=0.2 + 0.1 * depth, lw=0, label=label)
        else:
            axes.vlines(*band, color="C0", alpha=0.3, lw=6, label=label)
    axes.plot(
        x, window["forecast"], color="C0", marker="." if len(x) < 13 else "", label="forecast"
    )
