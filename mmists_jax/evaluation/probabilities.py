"""Scores of the probability that a variable exceeds a threshold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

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
            scores[name] = {
                "threshold": thresholds[name],
                "id_count": len(np.unique(record[rows])),
                "exceeding_id_count": len(np.unique(record[rows & is_above])),
                **_score_events(probability[rows], is_above[rows]),
            }
    return scores


def _score_events(
    probability: Float[np.ndarray, " events"], is_above: Bool[np.ndarray, " events"]
) -> dict[str, Any]:
    # The scored targets' own rate is the best constant forecast, and so the hardest to beat.
    base_rate = float(is_above.mean())
    brier = float(np.mean((probability - is_above) ** 2))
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
        "targets": len(is_above),
        "base_rate": base_rate,
        "brier": brier,
        "base_rate_brier": base_rate_brier,
        "brier_ratio": brier / base_rate_brier if base_rate_brier else None,
        "reliability": reliability,
    }
