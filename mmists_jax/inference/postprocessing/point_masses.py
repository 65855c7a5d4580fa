"""Point masses: knots close to a value that the history repeats become exactly that value.

A network's knots only approach such a value, which would misstate the probability of exceeding it.
"""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.forecasts import GRID_TOLERANCE, Forecasts
from mmists_jax.data.histories import Histories
from mmists_jax.data.samples import WindowSet
from mmists_jax.runtime.ragged import find_run_starts

MIN_FREQUENCY = 0.25
# A value attracts the knots within this fraction of their range, times its frequency.
CAPTURE_FRACTION = 0.05
# A history is discrete if several values repeat, and at most this fraction of its rows does not.
MAX_SINGLE_FRACTION = 0.2
# A rarely left value attracts the knots within this fraction of its mean change.
RARE_CAPTURE_FRACTION = 0.1


@dataclasses.dataclass(frozen=True)
class PointMasses:
    """A `Postprocessor` for a history's mode and last value, and for a discrete history's grid."""

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        parts = []
        for chunk in samples.iterate_chunks():
            queries = chunk.gather_queries()
            repeats = _describe_repeats(chunk.gather_histories())
            parts.append(repeats[queries.sample, queries.variable])
        mode, mode_frequency, last, last_frequency, step = np.concatenate(parts).T[..., None]
        knots = forecasts.knots
        knot_range = knots[:, -1:] - knots[:, :1]
        for value, frequency in ((mode, mode_frequency), (last, last_frequency)):
            radius = CAPTURE_FRACTION * knot_range * frequency * (frequency >= MIN_FREQUENCY)
            knots = np.where(abs(knots - value) < radius, value, knots)
        return dataclasses.replace(forecasts, knots=knots, grid=np.hstack([mode, step]))


@dataclasses.dataclass(frozen=True)
class RareChanges:
    """A `Postprocessor` for a variable that rarely leaves one value, by the prior's statistics.

    Knots far nearer to that value than its changes are become the value. Changes that are too rare
    for any knot to show become the distribution's `tails`.
    """

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        tails = samples.gather_prior_forecasts().tails
        value, _, _, low_size, high_size = tails.T[:, :, None]
        # A side with no change has the other's size.
        is_low = (forecasts.knots < value) & (low_size > 0) | (high_size == 0)
        size = is_low * low_size + ~is_low * high_size
        is_captured = abs(forecasts.knots - value) < RARE_CAPTURE_FRACTION * size
        # A network may shift a constant series' knots, but they have no spread to justify it.
        is_captured |= (size > 0) & (forecasts.knots[:, :1] == forecasts.knots[:, -1:])
        knots = np.where(is_captured, value, forecasts.knots)
        return dataclasses.replace(forecasts, knots=knots, tails=tails)


def _describe_repeats(history: Histories) -> Float[np.ndarray, "samples variables 5"]:
    """Returns each history's mode and last value, each with its frequency, and its grid's step.

    The last value's frequency is that with which the series keeps any value. The step is 0 unless
    the history is discrete.
    """
    counts = history.counts.ravel()
    result = np.zeros((len(counts), 5))
    order = np.lexsort((history.value, history.cell))
    starts = find_run_starts(history.cell, history.value[order])
    distinct = history.value[order[starts]]
    cell = history.cell[starts]
    sizes = np.diff(starts, append=len(order))
    modes = np.lexsort((-sizes, cell))[find_run_starts(cell)]
    result[cell[modes], :2] = np.column_stack([distinct[modes], sizes[modes] - 1])
    is_repeat = (history.compute_steps(history.value) == 0) & (history.position > 0)
    result[:, 2] = history.get_last_values(history.value).ravel()
    result[:, 3] = history.reduce_cells(np.add, is_repeat * 1.0).ravel()
    result[:, [1, 3]] /= counts[:, None] + 1

    single, repeated = (np.bincount(cell, x, len(counts)) for x in (sizes == 1, sizes > 1))
    is_discrete = (repeated > 1) & (single <= MAX_SINGLE_FRACTION * counts)
    result[:, 4] = np.where(is_discrete, _find_grid_steps(distinct, cell, len(counts)), 0)
    return result.reshape(*history.counts.shape, 5)


def _find_grid_steps(
    distinct: Float[np.ndarray, " values"], cell: Int[np.ndarray, " values"], cell_count: int
) -> Float[np.ndarray, " cells"]:
    """The least gap between each cell's sorted values, or 0 unless all gaps are its multiples."""
    is_next = np.diff(cell) == 0
    gaps = np.diff(distinct)[is_next]
    gap_cell = cell[1:][is_next]
    step = np.full(cell_count, np.inf)
    np.minimum.at(step, gap_cell, gaps)
    multiples = gaps / step[gap_cell]
    is_off_grid = abs(multiples - multiples.round()) > GRID_TOLERANCE * multiples
    # The whole range gives the step more precisely than its least gap does.
    extent, step_count = (np.bincount(gap_cell, x, cell_count) for x in (gaps, multiples.round()))
    is_grid = np.bincount(gap_cell, is_off_grid, cell_count) == 0
    return np.asarray(is_grid * extent / step_count.clip(min=1))
