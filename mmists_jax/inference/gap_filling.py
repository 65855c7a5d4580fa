"""Distributions within gaps: the prior's, corrected by its errors on gaps made in the same table.

Short and long gaps differ in which estimates are accurate, so each class has its own correction.
"""

import dataclasses
from collections.abc import Callable, Iterator

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.table import Observations
from mmists_jax.inference.interpolation import CrossRegression, Gaps, compute_median_gaps
from mmists_jax.inference.postprocessing.gap_correction import GapCorrection, Trials, compute_terms
from mmists_jax.inference.series_estimator import SeriesEstimator
from mmists_jax.models.priors.long_context.context import CONTEXT_LENGTHS
from mmists_jax.models.priors.long_context.inside_prior import TwoSidedContexts
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowIndices, RowMask, expand_ranges

# A gap is long if it exceeds this many of its variable's median gaps.
LONG_GAP_FACTOR = 4.5
# Gaps are made in segments of one series, with about this many rows in all. That bounds the time.
SEGMENT_LENGTH = 96
TRIAL_ROW_COUNT = 12_000
# A table with fewer rows is used again with other gaps, up to this many times.
MAX_ROUND_COUNT = 4
HIDDEN_FRACTION = 0.2
RUN_LENGTH_RANGE = (4, 40)


@dataclasses.dataclass(frozen=True)
class GapClass:
    """Gaps that share a kind of context and a correction.

    Attributes:
        lengths: The exclusive lower and inclusive upper limit of a gap, in median gaps.
        reach: The typical number of rows from a query to each end of its gap.
        mark_hidden: Makes such gaps, given each row's segment and its position in that segment.
    """

    lengths: tuple[float, float]
    contexts: TwoSidedContexts
    reach: int
    mark_hidden: Callable[[np.random.Generator, RowIndices, RowIndices], RowMask]

    def mark_members(
        self, rows: Observations, queries: Observations, median_gap: Float[np.ndarray, " variables"]
    ) -> RowMask:
        """Whether each query lies in such a gap of `rows`. Outside a series, a gap is infinite."""
        duration = Gaps.locate(rows, queries.record, queries.time).measure_durations(rows)
        length = np.nan_to_num(duration / median_gap[queries.variable], nan=np.inf)
        return np.asarray((length > self.lengths[0]) & (length <= self.lengths[1]))


def _mark_scattered(random: np.random.Generator, segment: RowIndices, _: RowIndices) -> RowMask:
    return random.random(len(segment)) < HIDDEN_FRACTION


def _mark_runs(random: np.random.Generator, segment: RowIndices, position: RowIndices) -> RowMask:
    sizes = np.bincount(segment)
    low, high = np.log(RUN_LENGTH_RANGE)
    lengths = np.exp(random.uniform(low, high, len(sizes)))
    lengths = np.minimum(lengths, sizes / 2).astype(int)
    starts = (1 + random.random(len(sizes)) * (sizes - lengths - 1)).astype(int)
    offset = position - starts[segment]
    return np.asarray((offset >= 0) & (offset < lengths[segment]))


GAP_CLASSES = (
    GapClass(
        (-np.inf, LONG_GAP_FACTOR), TwoSidedContexts(CONTEXT_LENGTHS[1], 48, 16), 1, _mark_scattered
    ),
    GapClass(
        (LONG_GAP_FACTOR, np.inf), TwoSidedContexts(CONTEXT_LENGTHS[2], 96, 32), 6, _mark_runs
    ),
)


def fill_gaps(
    estimator: SeriesEstimator, queries: Observations
) -> Iterator[tuple[Int[np.ndarray, " part"], Forecasts]]:
    """Yields the indices of some of `queries`, and their distributions, until all have one.

    `queries` are keyed and sorted as the table's `series_rows` are, of which there are some.
    """
    rows = estimator.table.series_rows
    median_gap = compute_median_gaps(rows, len(estimator.task.variables))
    for gap_class in GAP_CLASSES:
        members = np.flatnonzero(gap_class.mark_members(rows, queries, median_gap))
        if not len(members):
            continue
        correction = _fit_correction(estimator, gap_class, median_gap)
        for (indices,) in chunks.iterate_chunks(members):
            part = queries.select_rows(indices)
            yield indices, estimator.estimate_values(rows, part, gap_class.contexts, correction)


def _fit_correction(
    estimator: SeriesEstimator, gap_class: GapClass, median_gap: Float[np.ndarray, " variables"]
) -> GapCorrection:
    """The hidden rows depend on the table alone, so no estimate depends on the other queries."""
    table = estimator.table
    rows = table.series_rows
    variable_count = len(table.variables)
    is_target = table.mark_variables(estimator.task.targets)
    random = np.random.default_rng(0)
    trials = []
    for _ in range(np.clip(TRIAL_ROW_COUNT // len(rows), 1, MAX_ROUND_COUNT)):
        row = _draw_hidden_rows(rows, is_target, gap_class, random)
        visible = rows.select_rows(np.delete(np.arange(len(rows)), row))
        hidden = rows.select_rows(row)
        hidden = hidden.select_rows(gap_class.mark_members(visible, hidden, median_gap))
        if len(hidden):
            knots = estimator.estimate_values(visible, hidden, gap_class.contexts).knots
            regression = CrossRegression.fit(visible, variable_count, gap_class.reach)
            terms = compute_terms(regression, visible, hidden, knots)
            trials.append(Trials(hidden.variable, hidden.value, knots, terms))
    return GapCorrection.fit(CrossRegression.fit(rows, variable_count, gap_class.reach), trials)


def _draw_hidden_rows(
    rows: Observations,
    is_target: Bool[np.ndarray, " variables"],
    gap_class: GapClass,
    random: np.random.Generator,
) -> Int[np.ndarray, " hidden"]:
    """Returns sorted indices in `rows`. Series keep their ends, so that each lies in a gap."""
    edges = np.append(chunks.find_runs(rows.record), len(rows))
    sizes = np.diff(edges)
    segment_counts = -(-sizes // SEGMENT_LENGTH) * (
        is_target[rows.variable[edges[:-1]]] & (sizes > 2)
    )
    index, series = expand_ranges(np.zeros_like(segment_counts), segment_counts)
    start = edges[series] + index * SEGMENT_LENGTH
    stop = np.minimum(start + SEGMENT_LENGTH, edges[series + 1])
    order = random.permutation(len(start))
    chosen = np.sort(order[np.cumsum((stop - start)[order]) <= TRIAL_ROW_COUNT])
    row, segment = expand_ranges(start[chosen], stop[chosen])
    row = row[gap_class.mark_hidden(random, segment, row - start[chosen][segment])]
    return row[Gaps.from_rows(rows, rows.record[row], row - 1, row + 1).is_inside]
