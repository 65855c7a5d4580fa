"""Scores of the probability that a variable exceeds a threshold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.forecast_chunks import map_forecasts
from mmists_jax.data.forecasts import Forecasts, spread_thresholds
from mmists_jax.data.samples import WindowSet

BIN_EDGES = np.array([0, 0.02, 0.1, 0.3, 0.5, 0.7, 0.9, 1])


def score_thresholds(
    forecasts: Forecasts, samples: WindowSet, thresholds: Mapping[str, float]
) -> dict[str, dict[str, Any]]:
    """Returns the scores of each variable that has a threshold and a target."""
    variables = samples.table.variables
    scores = {}
    by_variable = spread_thresholds(thresholds, variables)

    def select_events(part: Forecasts) -> tuple[np.ndarray, ...]:
        """Of the queries that have a threshold."""
        queries = part.queries
        threshold = by_variable[part.queries.variable]
        record = samples.windows["record"][queries.sample]
        is_above = queries.value > threshold
        columns = queries.variable, record, part.compute_exceedance(threshold), is_above
        return tuple(column[~np.isnan(threshold)] for column in columns)

    variable, record, probability, is_above = map_forecasts(select_events, forecasts)
    for name in thresholds:
        if (rows := variable == variables.index(name)).any():
            events = probability[rows], is_above[rows], record[rows]
            scores[name] = score_events(thresholds[name], *events)
    return scores


def score_probabilities(
    probability: Float[np.ndarray, " events"], is_above: Bool[np.ndarray, " events"]
) -> dict[str, Any]:
    """Returns the Brier score and the AUROC, which is None if all the outcomes are equal."""
    above = probability[is_above]
    below = np.sort(probability[~is_above])
    # A tie counts as half of a correctly ordered pair.
    doubled_count = sum(np.searchsorted(below, above, side).sum() for side in ("left", "right"))
    pair_count = len(above) * len(below)
    return {
        "brier": float(np.mean((probability - is_above) ** 2)),
        "auroc": float(doubled_count / (2 * pair_count)) if pair_count else None,
    }


def score_events(
    threshold: float,
    probability: Float[np.ndarray, " events"],
    is_above: Bool[np.ndarray, " events"],
    record: Int[np.ndarray, " events"],
) -> dict[str, Any]:
    """Returns one variable's entry of "thresholds"."""
    scores = score_probabilities(probability, is_above)
    # The scored targets' own rate is the best constant forecast, and so the hardest to beat.
    base_rate = float(is_above.mean())
    base_rate_brier = base_rate * (1 - base_rate)
    bins = np.digitize(probability, BIN_EDGES[1:-1])
    reliability = [
        {
            "low": float(BIN_EDGES[index]),
            "high": float(BIN_EDGES[index + 1]),
            "targets": int(np.sum(bins == index)),
            "forecast": float(probability[bins == index].mean()),
            "observed": float(is_above[bins == index].mean()),
        }
        for index in np.unique(bins)
    ]
    return {
        "threshold": threshold,
        "id_count": len(np.unique(record)),
        "exceeding_id_count": len(np.unique(record[is_above])),
        "targets": len(is_above),
        "base_rate": base_rate,
        **scores,
        "base_rate_brier": base_rate_brier,
        "brier_ratio": scores["brier"] / base_rate_brier if base_rate_brier else None,
        "reliability": reliability,
    }
