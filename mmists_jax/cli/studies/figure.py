"""A study's figure, drawn from its table alone."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from mmists_jax.reporting.style import apply_style

MIN_RADAR_SOURCE_COUNT = 3


@apply_style
def draw_study(table: pd.DataFrame) -> Figure:
    """A radar chart for many sources, a heatmap for a grid of two settings, and otherwise dots."""
    settings = [name for name in table.columns if "." in name]
    sources = table["source"].unique()
    names = table["variant"].astype(str)
    for name in settings:
        names += f", {name}=" + table[name].astype(str)
    table = table.assign(arm=names.str.removeprefix("default, "))
    if len(sources) >= MIN_RADAR_SOURCE_COUNT:
        return _draw_radar(table)
    if len(settings) == 2 and len(sources) == table["variant"].nunique() == 1:
        return _draw_heatmap(table, *settings)
    return _draw_dots(table)


def _draw_dots(table: pd.DataFrame) -> Figure:
    groups = list(table.groupby("source", sort=False))
    figure = Figure((10, 1.3 * len(groups) + 0.25 * len(table)), layout="constrained")
    panels = figure.subplots(len(groups), 3, sharey="row", squeeze=False, width_ratios=[3, 1, 1])
    for (source, arms), (error, seconds, weights) in zip(groups, panels, strict=True):
        position = -np.arange(len(arms))
        error.errorbar(arms["mse"], position, xerr=arms["mse_std"].fillna(0), fmt="o", capsize=3)
        error.axvline(arms["mse"].iloc[0], color="grey", linewidth=0.7)
        error.set(yticks=position, yticklabels=arms["arm"], title=source)
        error.set_xlabel(f"{_format_score_label(table)}, with the standard deviation of seeds")
        seconds.barh(position, arms["epoch_seconds"], color="grey")
        seconds.set_xlabel("seconds an epoch")
        weights.barh(position, arms["weights"] / 1000, color="grey")
        weights.set_xlabel("thousands of weights")
    return figure


def _draw_heatmap(table: pd.DataFrame, rows: str, columns: str) -> Figure:
    grid = table.pivot_table("mse", rows, columns, sort=False, dropna=False)
    figure = Figure((2 + 1.1 * grid.shape[1], 1.2 + 0.6 * grid.shape[0]), layout="constrained")
    axes = figure.add_subplot(title=f"{table['source'].iloc[0]}: {_format_score_label(table)}")
    axes.imshow(grid, cmap="Oranges", alpha=0.7, aspect="auto")
    for (row, column), mse in np.ndenumerate(grid.to_numpy()):
        label = f"{mse:.4g}" if np.isfinite(mse) else "diverged"
        axes.text(column, row, label, ha="center", va="center")
    axes.set(xticks=range(grid.shape[1]), xticklabels=grid.columns, xlabel=columns)
    axes.set(yticks=range(grid.shape[0]), yticklabels=grid.index, ylabel=rows)
    return figure


def _draw_radar(table: pd.DataFrame) -> Figure:
    grid = table.pivot_table("mse", "source", "arm", sort=False, dropna=False)
    reference = grid.count().idxmax()  # the first arm, unless it diverged somewhere
    relative = grid.div(grid[reference], axis=0)
    angles = np.linspace(0, 2 * np.pi, len(grid) + 1)
    figure = Figure((7, 6), layout="constrained")
    axes = figure.add_subplot(projection="polar")
    for arm, ratios in relative.items():
        axes.plot(angles, [*ratios, ratios.iloc[0]], "o-", markersize=3, label=arm)
    reach = max(0.02, float(abs(relative - 1).max(axis=None)))
    axes.set(xticks=angles[:-1], xticklabels=grid.index, ylim=(1 - 2 * reach, 1 + 1.1 * reach))
    axes.tick_params(axis="x", pad=20)
    title = f"{_format_score_label(table)} as a fraction of {reference}'s; inner is better"
    axes.set_title(title, pad=15)
    figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def _format_score_label(table: pd.DataFrame) -> str:
    return f"{table['split'].iloc[0]} MSE"
