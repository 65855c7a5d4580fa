"""Diagnostics and warnings that accompany the scores."""

import math
from typing import Any

import numpy as np

from mmists_jax.data.forecast_chunks import map_forecasts
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.task import Task
from mmists_jax.errors import format_names
from mmists_jax.evaluation.metrics import count_targets, select_scored_variables, to_score_units

MIN_COVERAGE = 0.65
MIN_COVERAGE_TARGET_COUNT = 30
LARGEST_ERROR_FRACTION = 0.01


def list_score_warnings(result: dict[str, Any], split: str) -> list[str]:
    """Warnings on a better baseline, outlying errors, unscored variables and low coverage."""
    found = []
    split = "scored" if split == "all" else split
    name, naive = min(result["baselines"].items(), key=lambda item: item[1]["mse"])
    if result["mse"] > naive["mse"]:
        found.append(
            f"The model is worse than the {name.replace('_', '-')} baseline on the {split} "
            f"data (MSE {result['mse']:.4g} against {naive['mse']:.4g})."
        )
    if result.get("largest_errors_fraction", 0) > 0.5:
        found.append(
            f"The largest {LARGEST_ERROR_FRACTION:.0%} of the errors make "
            f"{result['largest_errors_fraction']:.0%} of the MSE on the {split} data, so a few "
            "values dominate it. MAE and pinball loss depend on them less."
        )
    if unscored := result.get("unscored_variables"):
        found.append(
            f"The overall scores leave out {format_names(unscored)}: a variable that was absent or "
            "always 0 in training has no scale to measure its errors in."
        )
    narrow = [
        variable
        for variable, variable_scores in result.get("per_variable", {}).items()
        if variable_scores["targets"] >= MIN_COVERAGE_TARGET_COUNT
        and variable_scores["coverage"] < MIN_COVERAGE
    ]
    if narrow:
        found.append(
            f"The 80% interval covers under {MIN_COVERAGE:.0%} of the {split} targets of "
            f"{format_names(narrow)}."
        )
    return found


def diagnose_errors(forecasts: Forecasts, task: Task) -> dict[str, Any]:
    """The variables excluded from the MSE, and the fraction of it due to the largest errors."""
    counts = count_targets(forecasts.queries)
    present = np.flatnonzero(counts).tolist()
    scored = select_scored_variables(present, task)

    def compute_terms(part: Forecasts) -> np.ndarray:
        queries = part.queries
        squared = to_score_units(part.point - queries.value, queries, task) ** 2
        return (squared / counts[queries.variable])[np.isin(queries.variable, scored)]

    terms = map_forecasts(compute_terms, forecasts)
    terms.sort()
    largest = terms[-math.ceil(LARGEST_ERROR_FRACTION * len(terms)) :]
    return {
        "unscored_variables": [task.variables[n] for n in sorted({*present} - {*scored})],
        "largest_errors_fraction": float(largest.sum() / terms.sum()) if terms.any() else 0.0,
    }
