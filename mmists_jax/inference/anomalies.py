"""Anomaly detection: each reading's p-value, under a distribution that is estimated without it.

Three passes keep it fast. All readings are scored on short contexts. Those near a candidate are
then scored without the candidates, and the remaining candidates on long contexts, with more cycles.
"""

import dataclasses
from collections.abc import Iterator
from typing import Annotated, ClassVar, Protocol

import numpy as np
import pandas as pd
import pydantic
from jaxtyping import Float

from mmists_jax.data import limits
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import HIGH_KNOT, KNOT_LEVELS, KNOT_LOGITS, LOW_KNOT
from mmists_jax.data.table import Events, Observations
from mmists_jax.errors import InputError
from mmists_jax.inference.series_estimator import Contexts, SeriesEstimator
from mmists_jax.io.tabular.request_reader import build_key_columns
from mmists_jax.models.priors.long_context.context import CONTEXT_LENGTHS
from mmists_jax.models.priors.long_context.inside_prior import CausalContexts, TwoSidedContexts
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

# A reading with a lower p-value is a candidate, whatever `significance` is.
CANDIDATE_P_VALUE = 0.01
# Fewer other readings of a variable say nothing of its spread.
MIN_REFERENCE_COUNT = 3
FOLD_COUNT = 5
# Its multiples spread evenly over the folds, so that no fold hides one phase of a cycle.
GOLDEN_RATIO = (1 + 5**0.5) / 2
# A burst has up to this many readings, between two jumps this many times any nearby step.
MAX_BURST_LENGTH = 4
MIN_BURST_JUMP_FACTOR = 3
# Of the generalised Pareto tails beyond the outermost knots. Real errors are not exponential.
TAIL_SHAPE = 0.2
# A reading that differs from a knot by this fraction of the knots' range equals it.
VALUE_TOLERANCE = 1e-6
# A calibration exponent of 1 counts as this many readings. A reading's surprisal counts up to this.
UNCALIBRATED_READING_COUNT = 30
MAX_SURPRISAL = 2.5
EXPONENT_RANGE = (0.6, 1.7)

_SIGNIFICANCE = pydantic.TypeAdapter(Annotated[float, pydantic.Field(gt=0, lt=1)])


class ScoringStrategy(Protocol):
    """Says which rows each reading is judged by.

    Attributes:
        neighbour_offsets: The readings that a candidate affects, in rows from it.
    """

    short_contexts: ClassVar[Contexts]
    long_contexts: ClassVar[Contexts]
    neighbour_offsets: ClassVar[tuple[int, ...]]

    def iterate_folds(
        self, rows: Observations, is_scored: RowMask
    ) -> Iterator[tuple[RowMask, RowMask]]:
        """Yields disjoint parts of `is_scored`, each with the rows to hide while it is judged."""

    def sum_reference_rows(self, rows: Observations, values: RowFloats) -> RowFloats:
        """Returns the sum of `values` over the rows of its variable that each row may rest on."""


class TwoSidedScoring:
    """Cross-validation: a fold of scattered readings is hidden, and estimated from the rest."""

    # A fold has about as many readings in a short block as one row of a batch has queries.
    short_contexts: ClassVar[Contexts] = TwoSidedContexts(CONTEXT_LENGTHS[1], 56, 24)
    long_contexts: ClassVar[Contexts] = TwoSidedContexts(CONTEXT_LENGTHS[2], 192, 64)
    neighbour_offsets: ClassVar[tuple[int, ...]] = (-2, -1, 1, 2)

    def iterate_folds(
        self, rows: Observations, is_scored: RowMask
    ) -> Iterator[tuple[RowMask, RowMask]]:
        # A burst's readings share a fold, or each would confirm the next. Units are numbered across
        # series, so that no fold hides the same visit of every id.
        unit = np.cumsum(~mark_burst_continuations(rows))
        fold = (unit * GOLDEN_RATIO % 1 * FOLD_COUNT).astype(int)
        for index in range(FOLD_COUNT):
            is_in_fold = is_scored & (fold == index)
            yield is_in_fold, is_in_fold

    def sum_reference_rows(self, rows: Observations, values: RowFloats) -> RowFloats:
        return np.asarray(np.bincount(rows.variable, values)[rows.variable] - values)


class CausalScoring:
    """Each reading is forecast from the rows before it, so none has to be hidden."""

    short_contexts: ClassVar[Contexts] = CausalContexts(CONTEXT_LENGTHS[0])
    long_contexts: ClassVar[Contexts] = CausalContexts(CONTEXT_LENGTHS[2])
    neighbour_offsets: ClassVar[tuple[int, ...]] = (1, 2)

    def iterate_folds(
        self, rows: Observations, is_scored: RowMask
    ) -> Iterator[tuple[RowMask, RowMask]]:
        yield is_scored, np.zeros_like(is_scored)

    def sum_reference_rows(self, rows: Observations, values: RowFloats) -> RowFloats:
        order = np.lexsort((rows.time, rows.variable))
        by_time = Events(rows.variable[order], rows.time[order])
        sums = np.cumulative_sum(values[order], include_initial=True)
        start, stop = (by_time.locate_rows(rows.variable, time) for time in (-np.inf, rows.time))
        return np.asarray(sums[stop] - sums[start])


def detect_table_anomalies(
    estimator: SeriesEstimator, causal: bool, significance: float
) -> pd.DataFrame:
    """Returns the result of `detect_anomalies`, whose arguments these are."""
    try:
        significance = _SIGNIFICANCE.validate_python(significance)
    except pydantic.ValidationError:
        raise InputError(
            f"--significance is {significance!r}, and must be strictly between 0 and 1"
        ) from None
    table = estimator.table
    config = estimator.config
    rows = table.series_rows.select_variables(table.mark_variables(estimator.task.targets))
    limits.check_forecasts(len(rows))
    expected, p_value = _score_rows(
        estimator, rows, CausalScoring() if causal else TwoSidedScoring()
    )
    record = rows.record // len(table.variables)
    order = np.lexsort((rows.time, record))
    result = build_key_columns(table, config, record[order], rows.time[order], rows.variable[order])
    result[config.get_column("value")] = rows.value[order]
    return result.assign(
        expected=expected[order], p_value=p_value[order], is_anomaly=p_value[order] < significance
    )


def _score_rows(
    estimator: SeriesEstimator, rows: Observations, strategy: ScoringStrategy
) -> tuple[RowFloats, RowFloats]:
    """Returns each row's expected value and p-value."""
    expected, p_value = np.full((2, len(rows)), np.nan)

    def run_pass(is_scored: RowMask, is_excluded: RowMask, contexts: Contexts) -> None:
        for is_queried, is_hidden in strategy.iterate_folds(rows, is_scored):
            if not is_queried.any():
                continue
            visible = rows.select_rows(~(is_hidden | is_excluded))
            for (indices,) in chunks.iterate_chunks(np.flatnonzero(is_queried)):
                forecasts = estimator.estimate_values(visible, rows.select_rows(indices), contexts)
                expected[indices] = forecasts.compute_quantiles([0.5])[:, 0]
                p_value[indices] = compute_p_values(forecasts)

    no_row = np.zeros(len(rows), bool)
    has_references = _mark_rows_with_references(estimator, rows, strategy)
    run_pass(has_references, no_row, strategy.short_contexts)
    exponent = _fit_exponents(rows, p_value, strategy)
    is_candidate = p_value**exponent < CANDIDATE_P_VALUE
    is_neighbour = _mark_neighbours(rows.record, is_candidate, strategy.neighbour_offsets)
    run_pass(is_neighbour & has_references, is_candidate, strategy.short_contexts)
    run_pass(p_value**exponent < CANDIDATE_P_VALUE, no_row, strategy.long_contexts)
    return expected, p_value**exponent


def _mark_rows_with_references(
    estimator: SeriesEstimator, rows: Observations, strategy: ScoringStrategy
) -> RowMask:
    """Whether the variable's spread is known, and after a series' first row, the size of a step."""
    if not estimator.statistics.min_constant_row_count:  # a run's statistics need no further rows
        return np.ones(len(rows), bool)
    is_first = np.diff(rows.record, prepend=-1) != 0
    has_spread = strategy.sum_reference_rows(rows, np.ones(len(rows))) >= MIN_REFERENCE_COUNT
    return has_spread & (is_first | (strategy.sum_reference_rows(rows, 1.0 * ~is_first) > 0))


def _fit_exponents(rows: Observations, p_value: RowFloats, strategy: ScoringStrategy) -> RowFloats:
    """Returns the power that calibrates each p-value, from other readings of its variable.

    Where a calibrated p-value is below 0.5, its surprisal, -log(2 p), is exponential with mean 1.
    The limit on it keeps anomalies from counting for more than ordinary large errors do.
    """
    is_counted = p_value < 0.5
    surprisal = -np.log((2 * p_value).clip(min=np.exp(-MAX_SURPRISAL))) / -np.expm1(-MAX_SURPRISAL)
    count, total = (
        strategy.sum_reference_rows(rows, np.where(is_counted, x, 0.0)) for x in (1.0, surprisal)
    )
    exponent = (count + UNCALIBRATED_READING_COUNT) / (total + UNCALIBRATED_READING_COUNT)
    return np.asarray(exponent.clip(*EXPONENT_RANGE))


def _mark_neighbours(series: RowIndices, is_marked: RowMask, offsets: tuple[int, ...]) -> RowMask:
    """Whether each row lies one of `offsets` from a marked row of its series."""
    marked = np.flatnonzero(is_marked)[:, None]
    neighbour = marked + np.array([offsets])
    is_valid = (neighbour >= 0) & (neighbour < len(series))
    is_valid &= series.take(neighbour, mode="clip") == series[marked]
    return np.bincount(neighbour[is_valid], minlength=len(series)) > 0


def mark_burst_continuations(rows: Observations) -> RowMask:
    """Marks all but the first reading of each short run that jumps away from its series, and back.

    `rows` are in order of series and time.
    """
    padding = MAX_BURST_LENGTH + 2
    is_first = np.diff(rows.record, prepend=-1) != 0
    # NaN at a series' first row fails every comparison, so no burst spans two series.
    steps = np.where(is_first, np.nan, np.diff(rows.value, prepend=0))
    steps = np.pad(steps, padding, constant_values=np.nan)

    def get_steps(offset: int) -> RowFloats:
        return steps[padding + offset :][: len(rows)]

    is_continuation = np.zeros(len(rows), bool)
    inner = np.zeros(len(rows))
    for length in range(2, MAX_BURST_LENGTH + 1):
        inner = np.maximum(inner, abs(get_steps(length - 1)))
        outer = np.fmax(abs(get_steps(-1)), abs(get_steps(length + 1)))
        jump = np.minimum(abs(get_steps(0)), -np.sign(get_steps(0)) * get_steps(length))
        first = np.flatnonzero(jump > MIN_BURST_JUMP_FACTOR * np.maximum(inner, outer))
        is_continuation[first[:, None] + np.arange(1, length)[None]] = True
    return is_continuation


def compute_p_values(forecasts: Forecasts) -> Float[np.ndarray, " queries"]:
    """Returns twice the probability of a value as far out as `forecasts.queries.value`, or further.

    A point mass, or a step of a discrete series' grid, counts whole. Bounds are ignored, as they
    are only inferred from the other readings.
    """
    unbounded = dataclasses.replace(forecasts, bounds=None)
    knots = forecasts.knots
    value = forecasts.queries.value
    half_step = 0 * value if forecasts.grid is None else forecasts.grid[:, 1] / 2
    margin = np.maximum(half_step, VALUE_TOLERANCE * np.ptp(knots, axis=1))
    at_least = unbounded.compute_exceedance(np.nextafter(value - margin, -np.inf))
    at_most = 1 - unbounded.compute_exceedance(value + margin)

    is_high = value > knots[:, -1]
    excess = np.where(is_high, value - knots[:, -1], knots[:, 0] - value) - margin
    spread = np.where(is_high, knots[:, -1] - knots[:, HIGH_KNOT], knots[:, LOW_KNOT] - knots[:, 0])
    scale = np.maximum(spread / (KNOT_LOGITS[-1] - KNOT_LOGITS[HIGH_KNOT]), 2 * margin)
    ratio = np.divide(
        excess, scale, out=np.full(len(value), np.inf), where=(excess > 0) & (scale > 0)
    )
    pareto = KNOT_LEVELS[0] * (1 + TAIL_SHAPE * ratio) ** (-1 / TAIL_SHAPE)
    return np.minimum(1, 2 * np.maximum(np.minimum(at_least, at_most), pareto))
