"""Simple estimates within a gap: a line, a spline, and a regression on the id's other variables.

Rows and queries are keyed as `Table.series_rows` are.
"""

import dataclasses
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int

from mmists_jax.data.table import Observations
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowFloats, RowIndices

# The regressors are this many of the most often observed variables.
MAX_REGRESSOR_COUNT = 40
MAX_FIT_ROW_COUNT = 30_000
# Regressors are limited to this quantile of their magnitude, or gross errors would pass through.
REGRESSOR_LIMIT_LEVEL = 0.98
# A coefficient of 0 counts as this many rows.
RIDGE_ROW_COUNT = 20
REWEIGHTING_COUNT = 12
# In mean absolute targets. Below it, the loss is quadratic.
MIN_RESIDUAL = 0.05


class Gaps(NamedTuple):
    """The rows on either side of each query. They mean nothing unless it `is_inside`."""

    previous: Int[np.ndarray, " queries"]
    following: Int[np.ndarray, " queries"]
    is_inside: Bool[np.ndarray, " queries"]

    @staticmethod
    def locate(rows: Observations, series: RowIndices, time: RowFloats) -> "Gaps":
        """A row at a query's own time is its `previous`. `rows` is not empty."""
        position = rows.locate_rows(series, time, True)
        return Gaps.from_rows(rows, series, position - 1, position)

    @staticmethod
    def from_rows(
        rows: Observations, series: RowIndices, previous: RowIndices, following: RowIndices
    ) -> "Gaps":
        """`previous` and `following` may lie outside `series`, and outside `rows`."""
        is_inside = (previous >= 0) & (following < len(rows))
        previous, following = (row.clip(0, len(rows) - 1) for row in (previous, following))
        is_inside &= (rows.record[previous] == series) & (rows.record[following] == series)
        return Gaps(previous, following, is_inside)

    def measure_durations(self, rows: Observations) -> Float[np.ndarray, " queries"]:
        """Returns each gap's length of time, which is infinite outside a series."""
        return np.where(
            self.is_inside, rows.time[self.following] - rows.time[self.previous], np.inf
        )

    def compute_fractions(self, rows: Observations, time: RowFloats) -> RowFloats:
        """Returns how far through its gap each time lies, from 0 to 1."""
        duration = self.measure_durations(rows)
        return (time - rows.time[self.previous]) / np.where(duration > 0, duration, np.inf)

    def interpolate(self, rows: Observations, time: RowFloats) -> RowFloats:
        """Returns the line through each gap's two rows."""
        start = rows.value[self.previous]
        return start + self.compute_fractions(rows, time) * (rows.value[self.following] - start)

    def compute_bends(self, rows: Observations, time: RowFloats) -> RowFloats:
        """Returns a cubic spline's difference from the line. It passes through four rows."""
        series = rows.record[self.previous]
        duration = np.where(self.is_inside, self.measure_durations(rows), 0)
        change = rows.value[self.following] - rows.value[self.previous]
        excesses = []
        for start in (self.previous - 1, self.following):
            outer = Gaps.from_rows(rows, series, start, start + 1)
            outer_duration = outer.measure_durations(rows)
            outer_change = rows.value[outer.following] - rows.value[outer.previous]
            # The slope of the chord over both intervals, less the gap's own, times `duration`.
            fraction = duration / np.where(duration > 0, duration + outer_duration, np.inf)
            excesses.append(outer.is_inside * (fraction * (change + outer_change) - change))
        u = self.compute_fractions(rows, time)
        return u * (1 - u) * ((1 - u) * excesses[0] - u * excesses[1])


def compute_median_gaps(rows: Observations, variable_count: int) -> Float[np.ndarray, " variables"]:
    """Returns the median time between a series' rows, or NaN where no series has two."""
    later = _sample_rows(rows)
    gaps = Gaps.from_rows(rows, rows.record[later], later - 1, later)
    durations = pd.Series(gaps.measure_durations(rows), rows.variable[later])[gaps.is_inside]
    return durations.groupby(level=0).median().reindex(range(variable_count)).to_numpy()


def _sample_rows(rows: Observations) -> Int[np.ndarray, " sample"]:
    sample_count = min(len(rows), MAX_FIT_ROW_COUNT)
    return np.sort(np.random.default_rng(0).choice(len(rows), sample_count, replace=False))


@dataclasses.dataclass(frozen=True)
class CrossRegression:
    """Predicts a variable's departure from its line, from those of other variables in that gap.

    Attributes:
        regressors: Indices of variables.
        limits: Of the magnitude of each regressor's departure.
    """

    regressors: Int[np.ndarray, " regressors"]
    limits: Float[np.ndarray, "variables regressors"]
    coefficients: Float[np.ndarray, "variables regressors"]

    @staticmethod
    def fit(rows: Observations, variable_count: int, reach: int) -> "CrossRegression":
        """Fits rows at the center of gaps that reach `reach` rows to either side."""
        counts = chunks.count_codes(rows.variable, variable_count)
        regressors = np.argsort(-counts, stable=True)[:MAX_REGRESSOR_COUNT]
        row = _sample_rows(rows)
        queries = rows.select_rows(row)
        gaps = Gaps.from_rows(rows, queries.record, row - reach, row + reach)
        design = _measure_departures(rows, queries, gaps, regressors)
        target = queries.value - gaps.interpolate(rows, queries.time)
        limits, coefficients = np.zeros((2, variable_count, len(regressors)))
        for variable in np.unique(queries.variable[gaps.is_inside]):
            is_own = gaps.is_inside & (queries.variable == variable)
            limits[variable] = np.quantile(abs(design[is_own]), REGRESSOR_LIMIT_LEVEL, axis=0)
            x = design[is_own].clip(-limits[[variable]], limits[[variable]])
            unit = np.sqrt((x**2).mean(axis=0))
            unit[unit == 0] = 1
            scale = abs(target[is_own]).mean() or 1
            fitted = fit_median_regression(x / unit, target[is_own] / scale, 1, RIDGE_ROW_COUNT)
            coefficients[variable] = fitted * scale / unit
        return CrossRegression(regressors, limits, coefficients)

    def predict(self, rows: Observations, queries: Observations, gaps: Gaps) -> RowFloats:
        """Returns each query's expected difference from the line through its gap."""
        limits = self.limits[queries.variable]
        design = _measure_departures(rows, queries, gaps, self.regressors).clip(-limits, limits)
        return np.asarray((design * self.coefficients[queries.variable]).sum(axis=1))


def _measure_departures(
    rows: Observations,
    queries: Observations,
    gaps: Gaps,
    regressors: Int[np.ndarray, " regressors"],
) -> Float[np.ndarray, "queries regressors"]:
    """How far each other variable lies from its own line across the query's gap; 0 if unknown."""
    departures = np.zeros((len(queries), len(regressors)))
    fraction = gaps.compute_fractions(rows, queries.time)
    # Just before the gap's end, so that a series' last row has a gap too.
    times = rows.time[gaps.previous], queries.time, np.nextafter(rows.time[gaps.following], -np.inf)
    for index, variable in enumerate(regressors):
        series = queries.record - queries.variable + variable
        is_known = gaps.is_inside & (queries.variable != variable)
        values = []
        for time in times:
            other = Gaps.locate(rows, series, time)
            is_known &= other.is_inside
            values.append(other.interpolate(rows, time))
        start, middle, end = values
        departure = middle - start - fraction * (end - start)
        # Within one gap of the other variable, only rounding errors are left.
        is_known &= abs(departure) > 1e-6 * (abs(end - start) + 1e-6 * abs(middle))
        departures[:, index] = departure * is_known
    return departures


def fit_median_regression(
    design: Float[np.ndarray, "rows columns"],
    target: RowFloats,
    row_weight: RowFloats | float,
    penalty: float,
) -> Float[np.ndarray, " columns"]:
    """Minimises the weighted absolute residuals, plus `penalty` times the squared coefficients.

    `target` has a mean magnitude of about 1.
    """
    ridge = penalty * np.eye(design.shape[1])
    coefficients = np.zeros(design.shape[1])
    for _ in range(REWEIGHTING_COUNT):
        residual = abs(target - design @ coefficients).clip(min=MIN_RESIDUAL)
        weighted = design.T * (row_weight / residual)[None]
        coefficients = np.linalg.solve(weighted @ design + ridge, weighted @ target)
    return coefficients
