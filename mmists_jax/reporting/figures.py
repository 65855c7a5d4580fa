"""The figures of a report."""

from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from mmists_jax.data.durations import SECONDS, choose_unit
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS, KNOT_LEVELS
from mmists_jax.data.task import Task
from mmists_jax.evaluation.metrics import find_scored_queries, to_score_units
from mmists_jax.reporting.style import apply_style
from mmists_jax.reporting.tables import get_baseline_scores

MAX_LABEL_COUNT = 60
LEAD_BIN_COUNT = 8


@apply_style
def draw_lead_time_errors(
    forecasts: Forecasts, last_value: Float[np.ndarray, " queries"], task: Task
) -> Figure:
    """The error and the coverage in equal parts of the horizon, of the targets with a history."""
    queries = forecasts.queries
    low, _, high = forecasts.compute_quantiles().T
    unit = ""
    per_unit = 1.0
    if task.seconds_per_unit is not None:
        name = choose_unit(task.horizon * task.seconds_per_unit / 3)
        unit = f" ({name})"
        per_unit = task.seconds_per_unit / SECONDS[name]
    points = {"mmists": forecasts.point, "last value": last_value}
    rows = pd.DataFrame(
        {k: to_score_units(abs(x - queries.value), queries, task) for k, x in points.items()}
    )
    rows = rows.assign(
        lead=queries.time * per_unit, covered=(low <= queries.value) & (queries.value <= high)
    )
    part = (queries.time / task.horizon * LEAD_BIN_COUNT).astype(int).clip(max=LEAD_BIN_COUNT - 1)
    means = (
        rows.assign(part=part)[find_scored_queries(queries, task)].dropna().groupby("part").mean()
    )
    figure = Figure((9, 2.8), layout="constrained")
    errors, coverage = figure.subplots(1, 2)
    for label in points:
        errors.plot(means["lead"], means[label], marker=".", label=label)
    errors.set(xlabel=f"lead time{unit}", ylabel="MAE", ylim=(0, None))
    errors.legend(frameon=False)
    coverage.plot(means["lead"], means["covered"], marker=".")
    coverage.axhline(0.8, color="0.6", lw=0.8, ls="--")
    coverage.set(xlabel=f"lead time{unit}", ylabel="coverage of the 80% interval", ylim=(0, 1))
    coverage.yaxis.set_major_formatter(PercentFormatter(1))
    return figure


@apply_style
def draw_calibration(forecasts: Forecasts) -> Figure:
    """Plots the fraction of targets below each quantile against its level.

    A target that equals a quantile, as at a bound, counts on whichever side suits the level.
    """
    levels = np.array(KNOT_LEVELS if forecasts.has_distribution else DEFAULT_LEVELS)
    quantiles = forecasts.compute_quantiles(levels)
    value = forecasts.queries.value[:, None]
    observed = levels.clip((value < quantiles).mean(axis=0), (value <= quantiles).mean(axis=0))
    figure, axes = _create_figure(3.6, 4.2)
    axes.plot([0, 1], [0, 1], color="0.6", lw=0.8, ls="--")
    axes.plot(levels, observed, marker=".")
    axes.set(xlabel="level of the quantile", ylabel="fraction of targets below it")
    return figure


@apply_style
def draw_importance(importance: pd.DataFrame) -> Figure:
    """Plots the leading rows of `importance`, each with its interval."""
    rows = importance[: MAX_LABEL_COUNT // 2][::-1].fillna(np.nan)
    figure, axes = _create_figure(0.9 + 0.22 * len(rows))
    axes.hlines(range(len(rows)), rows["low"], rows["high"], color="C0", alpha=0.4, lw=4)
    axes.plot(rows["importance"], range(len(rows)), "o", ms=4)
    axes.axvline(0, color="0.6", lw=0.8)
    axes.set_yticks(range(len(rows)), rows["feature"])
    axes.set(xlabel="rise in pinball loss without it", ylim=(-0.6, len(rows) - 0.4))
    return figure


@apply_style
def draw_learning_curve(metrics: list[dict[str, Any]]) -> Figure:
    """Plots the training loss and the validation MSE. `metrics` has an entry for each epoch."""
    figure = Figure((9, 2.6), layout="constrained")
    labels = {"train_loss": "training loss", "val_mse": "validation MSE"}
    for axes, (key, label) in zip(figure.subplots(1, 2), labels.items(), strict=True):
        values = [line.get(key, np.nan) for line in metrics]  # a small update has no validation
        axes.plot([line["epoch"] for line in metrics], values, marker=".")
        axes.set(xlabel="epoch", ylabel=label)
    return figure


@apply_style
def draw_variable_errors(result: dict[str, Any]) -> Figure:
    """The variables with the largest errors, beside the baselines."""
    selected = result["per_variable"]
    names = sorted(selected, key=lambda name: selected[name]["mse"])[-MAX_LABEL_COUNT:]
    figure, axes = _create_figure(1.2 + 0.22 * len(names))
    models = {"mmists": result} | get_baseline_scores(result)
    for (label, scores), marker in zip(models.items(), "ox+1|", strict=False):
        errors = scores["per_variable"]
        axes.plot([errors[name]["mse"] for name in names], range(len(names)), marker, label=label)
    axes.set_yticks(range(len(names)), names)
    axes.set(xlabel="MSE", xlim=(0, None), ylim=(-0.6, len(names) - 0.4))
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False)
    return figure


@apply_style
def draw_attention_map(
    weights: Float[np.ndarray, "variables variables"], variables: tuple[str, ...]
) -> Figure:
    """Plots the alignment's attention from each series feature to each MLLM embedding."""
    side = min(8, 3 + 0.15 * len(variables))
    figure, axes = _create_figure(side, side + 1)
    figure.colorbar(axes.imshow(weights, vmin=0), label="mean attention")
    if len(variables) <= MAX_LABEL_COUNT:
        axes.set_xticks(range(len(variables)), variables, rotation=90)
        axes.set_yticks(range(len(variables)), variables)
    axes.set(xlabel="MLLM embedding", ylabel="series feature")
    return figure


@apply_style
def draw_gate_weights(
    missing_rate: Float[np.ndarray, " cells"], gate: Float[np.ndarray, " cells"]
) -> Figure:
    """Plots each cell's gate weight against its history's missing rate."""
    figure, axes = _create_figure(3)
    axes.plot(missing_rate, gate, ".", ms=3, alpha=0.2)
    axes.set(xlabel="missing rate", ylabel="weight of the MLLM", xlim=(-0.02, 1.02), ylim=(0, 1))
    return figure


def _create_figure(height: float, width: float = 9) -> tuple[Figure, Axes]:
    figure = Figure((width, height), layout="constrained")
    return figure, figure.add_subplot()
