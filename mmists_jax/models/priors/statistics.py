"""Table statistics: one row of numbers that summarises a variable, for the prior."""

import numpy as np
from jaxtyping import Float

from mmists_jax.data.scaling import split_by_variable
from mmists_jax.data.table import Observations
from mmists_jax.models.priors.series import TableStatistics, compute_table_statistics
from mmists_jax.runtime import chunks
from mmists_jax.runtime.sorting import Columns

# A row holds the fields of `TableStatistics` in order, and then the columns after the row count.
QUANTILE_COLUMNS = slice(0, 5)
MEDIAN_COLUMN = 2
DEVIATION_COLUMN = 5
STEP_COLUMN = 6
DYNAMICS_COLUMNS = slice(7, 10)
GAP_COLUMN = 10
ROW_COUNT_COLUMN = 11
MINIMUM_COLUMN = 12
MAXIMUM_COLUMN = 13
RELATIVE_STEP_COLUMN = 14
# The fractions of the rows below and above the median, and their mean distances from it.
CHANGE_RATE_COLUMNS = slice(15, 17)
CHANGE_SIZE_COLUMNS = slice(17, 19)
COLUMN_COUNT = 19

# Series differ in size if their logarithms spread this widely, and this many typical steps.
MIN_LOG_SPREAD = 1.5
MIN_LOG_SPREAD_IN_STEPS = 5
# Assumed until a step is seen: its size in deviations, and its duration in history lengths.
UNKNOWN_STEP_FRACTION = 0.8
UNKNOWN_GAP = 0.2
# The quantiles and means of a variable with more rows come from a stratified sample of this many.
MAX_SUMMARISED_ROW_COUNT = 4_000_000


def unpack_statistics(rows: Float[np.ndarray, "series columns"]) -> TableStatistics:
    """Returns the columns that a prior's network reads."""
    return TableStatistics(
        quantiles=rows[:, QUANTILE_COLUMNS],
        deviation=rows[:, DEVIATION_COLUMN],
        step=rows[:, STEP_COLUMN],
        dynamics=rows[:, DYNAMICS_COLUMNS],
        gap=rows[:, GAP_COLUMN],
        row_count=rows[:, ROW_COUNT_COLUMN],
    )


def complete_statistics(
    rows: Float[np.ndarray, "variables stored_columns"],
) -> Float[np.ndarray, "variables columns"]:
    """Adds the columns on changes that run format 2 lacks, as if all had the extremes' size."""
    if rows.shape[1] == COLUMN_COUNT:
        return rows
    sizes = abs(rows[:, [MINIMUM_COLUMN, MAXIMUM_COLUMN]] - rows[:, [MEDIAN_COLUMN]])
    rates = (sizes > 0) * rows[:, [DEVIATION_COLUMN]] / sizes.sum(1, keepdims=True).clip(min=1e-300)
    is_rare = np.ptp(rows[:, QUANTILE_COLUMNS], axis=1, keepdims=True) == 0
    return np.hstack([rows, np.where(is_rare, rates, 0.5), sizes])


def rescale_statistics(
    rows: Float[np.ndarray, "series columns"], size: Float[np.ndarray, " series"]
) -> Float[np.ndarray, "series columns"]:
    """Where series differ widely in size, gives each the statistics of a table of its `size`.

    A shop that sells 2 a day learns from those that sell 20,000 only their relative step.
    """
    step = rows[:, [RELATIVE_STEP_COLUMN]]
    log_spread = 0.5 + 2 * step  # of a log-normal table, whose series keep their levels
    quantiles = np.exp(log_spread * np.array([-1.64, -0.67, 0, 0.67, 1.64]))
    rescaled = rows.copy()
    rescaled[:, : STEP_COLUMN + 1] = size[:, None] * np.hstack([quantiles, log_spread, step])
    rescaled[:, CHANGE_RATE_COLUMNS] = 0.5
    return np.where((step > 0) & (size[:, None] > 0), rescaled, rows)


def compute_variable_statistics(
    rows: Observations, variable_count: int, history: float
) -> Float[np.ndarray, "variables columns"]:
    """Returns each variable's statistics over all of `rows`."""
    parts = split_by_variable(rows, variable_count)
    return np.array([summarise_rows(build_lagged_rows(part, history)) for part in parts])


def build_lagged_rows(rows: Observations, history: float) -> Columns:
    """Returns one variable's values, their first and second lags, and the gaps to the first."""

    def lag_chunk(part: slice) -> Columns:
        start = max(0, part.start - 2)  # the lags of a chunk's first rows lie before it
        chunk = rows.select_rows(slice(start, part.stop))
        continues = np.diff(chunk.record, prepend=-1) == 0

        def lag_column(column: np.ndarray) -> np.ndarray:
            return np.where(continues, np.roll(column, 1), np.nan)

        previous = lag_column(chunk.value)
        gap = (chunk.time - lag_column(chunk.time)) / history
        return tuple(x[part.start - start :] for x in (previous, lag_column(previous), gap))

    return rows.value, *chunks.concatenate_chunks(map(lag_chunk, chunks.iterate_slices(len(rows))))


def summarise_rows(columns: Columns) -> Float[np.ndarray, " columns"]:
    """Returns the statistics of the result of `build_lagged_rows`; all 0 if it is empty."""
    row_count = len(columns[0])
    sample: slice | np.ndarray = slice(None)
    if not row_count:
        return np.zeros(COLUMN_COUNT)
    if row_count > MAX_SUMMARISED_ROW_COUNT:  # with jitter, as a fixed step may match a period
        edges = np.linspace(0, row_count, MAX_SUMMARISED_ROW_COUNT + 1).astype(np.int64)
        sample = np.random.default_rng(0).integers(edges[:-1], edges[1:])
    lagged = np.stack([column[sample] for column in columns])
    statistics = compute_table_statistics(lagged[:3], lagged[3])
    statistics = statistics._replace(row_count=np.array(float(row_count)))
    # While no series has two rows, a step of 0 would wrongly say that values never change.
    if statistics.gap == 0 and statistics.deviation > 0:
        step = UNKNOWN_STEP_FRACTION * statistics.deviation
        statistics = statistics._replace(step=np.array(step), gap=np.array(UNKNOWN_GAP))
    extremes = columns[0].min(), columns[0].max()
    changes = _describe_changes(lagged[0] - statistics.quantiles[MEDIAN_COLUMN])
    return np.hstack([*statistics, *extremes, _compute_relative_step(lagged), changes])


def _describe_changes(change: Float[np.ndarray, " rows"]) -> Float[np.ndarray, " 4"]:
    sides = -change[change < 0], change[change > 0]
    rates = [len(side) / len(change) for side in sides]
    sizes = [side.sum() / max(1, len(side)) for side in sides]
    return np.array(rates + sizes)


def _compute_relative_step(lagged: Float[np.ndarray, "4 rows"]) -> float:
    """Returns the mean absolute step of the logarithm if the series differ in size, or else 0."""
    logs = np.log(lagged[:2, (lagged[:2] > 0).all(axis=0)])
    if lagged[0].min() < 0 or not logs.size:
        return 0.0
    log_step = abs(logs[0] - logs[1]).mean()
    is_varied = logs[0].std() > max(MIN_LOG_SPREAD, MIN_LOG_SPREAD_IN_STEPS * log_step)
    return float(log_step) if is_varied else 0.0
