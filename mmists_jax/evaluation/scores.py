"""All the scores of one split's forecasts, as `evaluate` returns them."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Float

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.baselines import BaselineParameters, score_baselines
from mmists_jax.evaluation.diagnostics import diagnose_errors, list_score_warnings
from mmists_jax.evaluation.probabilities import score_thresholds

log = logging.getLogger("mmists")


def compute_scores(
    forecasts: Forecasts,
    samples: WindowSet,
    task: Task,
    split: str,
    baselines: BaselineParameters | None,
    *,
    thresholds: Mapping[str, float] | None = None,
    without_mllm: Forecasts | None = None,
    other_columns: Mapping[str, Float[np.ndarray, " queries"]] | None = None,
) -> dict[str, Any]:
    """Scores `forecasts` beside the baselines, and logs a warning on each weakness.

    Args:
        thresholds: A value for some variables, whose exceedance probabilities are scored.
        without_mllm: The same model's forecasts without the MLLM, if `forecasts` used it.
        other_columns: Another method's forecasts, by column name.
    """
    queries = forecasts.queries
    result: dict[str, Any] = {
        "split": split,
        "samples": len(samples),
        "targets": int(samples.count_rows("queries").sum()),
        "mllm": without_mllm is not None,
        **metrics.score_forecasts(forecasts, task),
        **diagnose_errors(forecasts, task),
        "baselines": score_baselines(samples, task, baselines),
    }
    if thresholds:
        result["thresholds"] = score_thresholds(forecasts, samples, thresholds)
    if without_mllm is not None:
        result["without_mllm"] = metrics.score_forecasts(without_mllm, task)
        cluster = metrics.assign_clusters(samples, task)
        result["mllm_effect"] = metrics.estimate_differences(
            forecasts.point, without_mllm.point, queries, samples, task, cluster
        )
    if other_columns is not None:
        result["forecasts"] = metrics.score_columns(other_columns, queries, task)
        _warn_of_unusable_quantiles(other_columns, result["forecasts"])
        result["difference"] = metrics.estimate_differences(
            forecasts.point, other_columns["forecast"], queries, samples, task
        )
    for method in (result, *filter(None, map(result.get, ("without_mllm", "forecasts")))):
        metrics.add_skill(method, result["baselines"], task)
    for warning in list_score_warnings(result, split):
        log.warning(warning)
    return result


def _warn_of_unusable_quantiles(
    columns: Mapping[str, Float[np.ndarray, " queries"]], scores: Mapping[str, Any]
) -> None:
    if "q0.1" in columns and "q0.9" in columns and (columns["q0.1"] > columns["q0.9"]).any():
        log.warning("The given forecasts have a q0.1 above their q0.9 in some rows.")
    if len(columns) > 1 and "pinball" not in scores:
        log.warning("The given forecasts need q0.1, q0.5 and q0.9 for a pinball loss.")
