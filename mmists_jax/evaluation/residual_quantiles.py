"""Quantiles for a point forecast, from its own errors, so that it has a pinball loss and a CRPS.

The scored windows are cut into two halves. Each takes its quantiles from the other's errors of the
same variable, in units of each history's spread. No window's errors set its own quantiles.
"""

import dataclasses
import functools
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import DEFAULT_LEVELS, compute_pinball_loss
from mmists_jax.data.samples import WindowSet
from mmists_jax.evaluation.metrics import CRPS_LEVELS
from mmists_jax.runtime import chunks

# Each loss's levels, and its multiple of the mean pinball loss over them.
LOSSES = {"pinball": (np.array(DEFAULT_LEVELS), 1), "crps": (CRPS_LEVELS, 2)}
MAX_FIT_QUERY_COUNT = 500_000
# The variable's median spread counts as this many observations in each history's.
TYPICAL_SPREAD_WEIGHT = 4


@dataclasses.dataclass(frozen=True)
class ResidualQuantiles:
    """What all point forecasts of the same queries share."""

    value: Float[np.ndarray, " queries"]
    spread: Float[np.ndarray, " queries"]
    group: Int[np.ndarray, " queries"]  # twice the variable, plus 1 in the second half

    @staticmethod
    def prepare(samples: WindowSet, queries: Queries) -> "ResidualQuantiles":
        """`queries` are those of `samples`."""
        deviation, count = chunks.concatenate_chunks(
            map(_measure_histories, samples.iterate_chunks())
        )
        rows = _select_fit_rows(len(deviation))
        positive = pd.Series(deviation[rows]).where(deviation[rows] > 0)
        medians = positive.groupby(queries.variable[rows]).median()
        typical = medians.reindex(range(len(samples.table.variables))).fillna(1).to_numpy()

        def shrink_spread(own: np.ndarray, count: np.ndarray, variable: np.ndarray) -> np.ndarray:
            weight = TYPICAL_SPREAD_WEIGHT / (TYPICAL_SPREAD_WEIGHT + count)
            return np.asarray(own + weight * (typical[variable] - own))

        spread = chunks.map_chunks(shrink_spread, deviation, count, queries.variable)
        group = chunks.map_chunks(
            lambda variable, sample: 2 * variable + (2 * sample >= len(samples)),
            queries.variable,
            queries.sample,
        )
        return ResidualQuantiles(queries.value, spread, group)

    def compute_losses(
        self, point: Float[np.ndarray, " queries"]
    ) -> dict[str, Float[np.ndarray, " queries"]]:
        """Returns each query's "pinball" and "crps", in the data's units."""
        error = chunks.map_chunks(lambda x, y, s: (x - y) / s, self.value, point, self.spread)
        rows = _select_fit_rows(len(error))
        sample = error[rows]
        other_errors = {key ^ 1: sample[x] for key, x in _find_groups(self.group[rows]).items()}
        losses = {}
        for name, (levels, factor) in LOSSES.items():
            quantiles = {group: np.quantile(x, levels) for group, x in other_errors.items()}
            score_chunk = functools.partial(_score_errors, quantiles, levels, factor)
            losses[name] = chunks.map_chunks(score_chunk, error, self.group, self.spread)
        return losses


def _find_groups(group: Int[np.ndarray, " rows"]) -> dict[Any, Any]:
    """Returns the rows of each group."""
    return pd.Series(group).groupby(group).indices


def _select_fit_rows(query_count: int) -> Int[np.ndarray, " selected"] | slice:
    """At random, as a stride could skip a variable."""
    if query_count <= MAX_FIT_QUERY_COUNT:
        return slice(None)
    return np.sort(np.random.default_rng(0).integers(query_count, size=MAX_FIT_QUERY_COUNT))


def _measure_histories(samples: WindowSet) -> tuple[np.ndarray, np.ndarray]:
    """The mean absolute deviation of each query's history, and its degrees of freedom."""
    history = samples.gather_histories()
    queries = samples.gather_queries()
    mean = history.compute_means(history.value).ravel()[history.cell]
    cell = queries.sample, queries.variable
    deviation = history.compute_means(abs(history.value - mean))[cell]
    # The mean of equal values may differ from them by a rounding error.
    is_varied = deviation > 1e-12 * history.compute_means(abs(history.value))[cell]
    return deviation * is_varied, (history.counts[cell] - 1).clip(min=0)


def _score_errors(
    quantiles: dict[int, np.ndarray],
    levels: Float[np.ndarray, " levels"],
    factor: int,
    error: Float[np.ndarray, " queries"],
    group: Int[np.ndarray, " queries"],
    spread: Float[np.ndarray, " queries"],
) -> Float[np.ndarray, " queries"]:
    """The loss is linear in the error between two quantiles, so it is interpolated exactly."""
    loss = np.empty(len(error))
    for key, rows in _find_groups(group).items():
        # With no error in the other half, it stays a point forecast.
        knots = quantiles.get(key, np.zeros(len(levels)))
        knot_losses = compute_pinball_loss(knots[:, None] - knots[None], levels)
        within = error[rows].clip(knots[0], knots[-1])
        # The levels are symmetric, so the slope beyond them all is 1/2.
        loss[rows] = np.interp(within, knots, knot_losses) + abs(error[rows] - within) / 2
    return factor * spread * loss
