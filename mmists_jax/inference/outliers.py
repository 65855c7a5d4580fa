"""Replacing lone gross outliers, such as -999 or a wrong unit, before any model reads a history.

A value is judged by its series' earlier values and by the training data. A later value that
resembles it confirms it as a real jump or a recurring spike, for the origins after that value.
"""

import dataclasses
import itertools
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import Scaling
from mmists_jax.data.table import Observations, Table
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices, RowMask

# An outlier lies this many of its series' ranges beyond the earlier values.
MIN_RANGE_COUNT = 8
MIN_EARLIER_COUNT = 3
# Fewer values understate a range, so the distance grows with the square of their shortfall.
FULL_RANGE_VALUE_COUNT = 8
# From this many values on, the range omits the extreme on each side, which may be an outlier.
TRIMMED_RANGE_VALUE_COUNT = 20
# The range of a trending series counts as at most this many of its largest steps.
MAX_RANGE_STEP_COUNT = 5
# The least range, as a fraction of the magnitude: of a series that varies, and of a constant one.
MIN_VARYING_FRACTION = 0.01
MIN_CONSTANT_FRACTION = 0.5
# A rare negative value this many times the series' maximum is a code, even if it recurs.
MIN_CODE_FACTOR = 3
MAX_CODE_FRACTION = 0.1
# The training data's range counts as at most this many standard deviations, as it may hold codes.
MAX_TRAINING_DEVIATION_COUNT = 20
# Beyond this many training ranges, a lone value is an outlier however short its series is.
DECISIVE_TRAINING_RANGE_COUNT = 3
MAX_CONFIRMATION_DISTANCE = 10_000  # in rows of the series


class Outliers(NamedTuple):
    """Rows of a table's observations, which are suspect until a later row confirms them."""

    row: Int[np.ndarray, " outliers"]
    replacement: Float[np.ndarray, " outliers"]
    confirming_row: Int[np.ndarray, " outliers"]  # the end of its record if there is none


@dataclasses.dataclass(frozen=True)
class OutlierFilter:
    """Replaces outliers by their series' previous values, in the samples that need it.

    Attributes:
        scaling: The statistics of the train split, or None for a zero-shot forecast.
    """

    scaling: Scaling | None

    def split_samples(
        self, samples: WindowSet
    ) -> list[tuple[Bool[np.ndarray, " samples"], WindowSet]]:
        """Returns up to two parts of `samples`, each with its mask and the table to forecast from.

        A sample whose id has an unconfirmed outlier before the origin gets the cleaned table.
        """
        cleaned, _ = self._get_cleaned_table(samples.table)
        if cleaned is None or not (is_cleaned := self._mark_cleaned_samples(samples)).any():
            return [(np.ones(len(samples), bool), samples)]
        parts = [(is_cleaned, dataclasses.replace(samples[is_cleaned], table=cleaned))]
        return parts if is_cleaned.all() else [*parts, (~is_cleaned, samples[~is_cleaned])]

    def clean_table(self, table: Table) -> Table:
        """Returns `table` with all its outliers replaced, even those that are confirmed later."""
        return self._get_cleaned_table(table)[0] or table

    def find_replaced_rows(self, samples: WindowSet) -> Int[np.ndarray, " outliers"]:
        """Returns the table's rows that are replaced in some sample's history."""
        rows = self._get_cleaned_table(samples.table)[1].row
        start, stop = samples.windows["history"][self._mark_cleaned_samples(samples)].T
        return rows[_is_in_any_range(rows, start, stop)]

    def _mark_cleaned_samples(self, samples: WindowSet) -> Bool[np.ndarray, " samples"]:
        outliers = self._get_cleaned_table(samples.table)[1]
        last_row = samples.windows["history"][:, 1] - 1
        has_past = last_row >= samples.table.observations.locate_rows(
            samples.windows["record"], -np.inf
        )
        return has_past & _is_in_any_range(last_row, outliers.row, outliers.confirming_row)

    def _get_cleaned_table(self, table: Table) -> tuple[Table | None, Outliers]:
        """The table is None if it has no outlier, so that its cache does not refer to itself."""
        key = "outliers", self.scaling and self.scaling.model_dump_json()
        if key not in table.cache:
            outliers = self._find_table_outliers(table)
            cleaned = _replace_values(table, outliers) if len(outliers.row) else None
            table.cache[key] = cleaned, outliers
        return table.cache[key]

    def _find_table_outliers(self, table: Table) -> Outliers:
        observations = table.observations
        is_measured = ~table.mark_variables(table.input_only_variables)
        # Chunks start at a record's first row, so that each series is judged whole.
        firsts = observations.record[:: chunks.CHUNK_ROW_COUNT]
        edges = [*np.unique(np.searchsorted(observations.record, firsts)), len(observations)]
        parts = [Outliers(np.empty(0, int), np.empty(0), np.empty(0, int))]
        for start, stop in itertools.pairwise(edges):
            part = self._find_outliers(observations.select_rows(slice(start, stop)), is_measured)
            parts.append(Outliers(start + part.row, part.replacement, start + part.confirming_row))
        return Outliers(*map(np.concatenate, zip(*parts, strict=True)))

    def _find_outliers(
        self, rows: Observations, is_measured: Bool[np.ndarray, " variables"]
    ) -> Outliers:
        # Small integers sort in linear time, and the rows are already in order of record and time.
        order = np.argsort(rows.variable.astype(np.min_scalar_type(len(is_measured))), stable=True)
        variable = rows.variable[order]
        value = rows.value[order]
        is_first = (np.diff(variable, prepend=-1) != 0) | (
            np.diff(rows.record[order], prepend=-1) != 0
        )
        is_outlier = _mark_series_outliers(value, is_first)
        if self.scaling is not None:
            distance = _measure_training_distance(value, variable, self.scaling)
            is_outlier &= ~(distance <= 1)
            follows_usual = (np.roll(distance, 1) <= 1) & ~is_first
            is_outlier |= follows_usual & (distance > DECISIVE_TRAINING_RANGE_COUNT)
        is_outlier &= is_measured[variable]
        index = np.flatnonzero(is_outlier)
        replacement = value[np.maximum.accumulate(np.arange(len(value)) * ~is_outlier)[index]]
        confirming_row = np.searchsorted(rows.record, rows.record[order[index]], "right")
        series_stop = np.append(np.flatnonzero(is_first), len(value))[np.cumsum(is_first)[index]]
        for position, (row, stop) in enumerate(zip(index, series_stop, strict=True)):
            later = value[row + 1 : min(stop, row + MAX_CONFIRMATION_DISTANCE)]
            is_alike = abs(later - value[row]) < abs(later - replacement[position])
            if is_alike.any():
                confirming_row[position] = order[row + 1 + is_alike.argmax()]
        return Outliers(order[index], replacement, confirming_row)


def _is_in_any_range(
    rows: Int[np.ndarray, " rows"],
    start: Int[np.ndarray, " ranges"],
    stop: Int[np.ndarray, " ranges"],
) -> RowMask:
    started, stopped = (np.searchsorted(np.sort(ends), rows, "right") for ends in (start, stop))
    return np.asarray(started > stopped)


def _replace_values(table: Table, outliers: Outliers) -> Table:
    value = chunks.copy_column(table.observations.value)
    value[outliers.row] = outliers.replacement
    observations = dataclasses.replace(table.observations, value=value)
    statistics = table.shared_statistics and table.shared_statistics.select_cleaned()
    return dataclasses.replace(table, observations=observations, shared_statistics=statistics)


def _measure_training_distance(
    value: RowFloats, variable: RowIndices, scaling: Scaling
) -> RowFloats:
    """From the training mean, in training ranges; NaN for a variable that did not vary."""
    width = np.minimum(scaling.extent, MAX_TRAINING_DEVIATION_COUNT * scaling.spread)
    return abs(value - scaling.center[variable]) / np.where(width > 0, width, np.nan)[variable]


def _mark_series_outliers(value: RowFloats, is_first: RowMask) -> RowMask:
    """The rows of each series are consecutive, in order of time, and begin at `is_first`."""
    series = np.cumsum(is_first)
    first_row = np.flatnonzero(is_first)[series - 1]
    earlier_count = np.arange(len(value)) - first_row

    def get_earlier(values: np.ndarray) -> np.ndarray:
        return np.where(is_first, values, np.roll(values, 1))

    def find_earlier_maxima(values: np.ndarray) -> np.ndarray:
        # Complex numbers compare by their real part first, so each series starts afresh.
        return get_earlier(np.maximum.accumulate(series + 1j * values).imag)

    def find_extremes(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        largest = find_earlier_maxima(values)
        is_trimmed = earlier_count >= TRIMMED_RANGE_VALUE_COUNT
        runner_up = np.where(is_first, values.min(), np.minimum(values, largest))
        return largest, np.where(is_trimmed, find_earlier_maxima(runner_up), largest)

    maximum, high = find_extremes(value)
    minimum, low = (-extreme for extreme in find_extremes(-value))
    previous = get_earlier(value)
    largest_step = find_earlier_maxima(abs(value - previous))
    width = np.minimum(high - low, MAX_RANGE_STEP_COUNT * largest_step)
    fraction = np.where(width > 0, MIN_VARYING_FRACTION, MIN_CONSTANT_FRACTION)
    width = np.maximum(width, fraction * np.maximum(abs(low), abs(high)))
    shortfall = (FULL_RANGE_VALUE_COUNT / earlier_count.clip(min=1)).clip(min=1)
    distance = np.maximum(value - high, low - value)
    is_far = (width > 0) & (distance > MIN_RANGE_COUNT * shortfall**2 * width)
    is_unprecedented = np.maximum(value - maximum, minimum - value) > distance / 2

    negative_count: np.ndarray = np.cumsum(value < 0) - (value < 0)
    negative_count -= negative_count[first_row]
    is_code = (high > 0) & (previous >= 0) & (value < -MIN_CODE_FACTOR * shortfall**2 * high)
    is_code &= negative_count <= MAX_CODE_FRACTION * earlier_count
    return ((is_far & is_unprecedented) | is_code) & (earlier_count >= MIN_EARLIER_COUNT)
