"""Each variable's table statistics: of the train split, or of the rows before an origin."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data import chunks
from mmists_jax.data.ragged import compute_offsets
from mmists_jax.data.scaling import split_by_variable
from mmists_jax.data.sorting import Columns, sort_rows
from mmists_jax.data.spill import allocate_array
from mmists_jax.data.table import Observations, Table
from mmists_jax.prior.series import TableStatistics, compute_table_statistics

# A row of statistics holds the fields of `TableStatistics` in order, then the last three of these.
ROW_COUNT_COLUMN, MINIMUM_COLUMN, MAXIMUM_COLUMN, RELATIVE_STEP_COLUMN, COLUMN_COUNT = range(11, 16)
# Series differ in size if their logarithms spread this widely, and this many typical steps.
MIN_LOG_SPREAD, MIN_LOG_SPREAD_IN_STEPS = 1.5, 5
# Assumed until a step is seen: its size in deviations, and its duration in history lengths.
UNKNOWN_STEP_FRACTION, UNKNOWN_GAP = 0.8, 0.2
# Statistics are recomputed whenever the rows have grown by about a tenth, not for every origin.
PREFIX_LENGTHS = np.unique(np.floor(1.1 ** np.arange(-1, 300)).astype(np.int64))
# The quantiles and means of a variable with more rows come from a stratified sample of this many.
MAX_SUMMARISED_ROW_COUNT = 4_000_000


def unpack_statistics(rows: Float[np.ndarray, "series columns"]) -> TableStatistics:
    deviation, step, gap, row_count = rows[:, [5, 6, 10, ROW_COUNT_COLUMN]].T
    return TableStatistics(rows[:, :5], deviation, step, rows[:, 7:10], gap, row_count)


def rescale_statistics(
    rows: Float[np.ndarray, "series columns"], size: Float[np.ndarray, " series"]
) -> Float[np.ndarray, "series columns"]:
    """Where series differ widely in size, gives each the statistics of a table of its `size`.

    A shop that sells 2 a day learns from those that sell 20,000 only their relative step.
    """
    step, rows = rows[:, [RELATIVE_STEP_COLUMN]], rows.copy()
    log_spread = 0.5 + 2 * step  # of a log-normal table, whose series keep their levels
    quantiles = np.exp(log_spread * np.array([-1.64, -0.67, 0, 0.67, 1.64]))
    is_rescaled = (step[:, 0] > 0) & (size > 0)
    rows[is_rescaled, :7] = (size[:, None] * np.hstack([quantiles, log_spread, step]))[is_rescaled]
    return rows


def compute_variable_statistics(
    rows: Observations, variable_count: int, history: float
) -> Float[np.ndarray, "variables columns"]:
    parts = split_by_variable(rows, variable_count)
    return np.array([_summarise_rows(_build_lagged_rows(part, history)) for part in parts])


@dataclasses.dataclass(frozen=True)
class StatisticsSource:
    """A zero-shot forecast uses the rows before its origin, and any other the train split's.

    Where that source has no row of a variable, the other one stands in.
    """

    table: Table
    history: float
    train_statistics: Float[np.ndarray, "variables columns"] | None
    is_zero_shot: bool

    def compute_statistics(
        self, variable: Int[np.ndarray, " series"], windows: np.ndarray
    ) -> Float[np.ndarray, "series columns"]:
        train = np.zeros((len(variable), COLUMN_COUNT))
        if self.train_statistics is not None:
            train = self.train_statistics[variable]
        if train[:, ROW_COUNT_COLUMN].all() and not self.is_zero_shot:
            return train
        origin = windows["origin"]
        end = np.where(windows["just_after"], np.nextafter(origin, np.inf), origin)
        past = self._past.compute_statistics(variable, end)
        preferred, other = (past, train) if self.is_zero_shot else (train, past)
        return np.where(preferred[:, [ROW_COUNT_COLUMN]] > 0, preferred, other)

    @property
    def _past(self) -> "PastStatistics":
        """It is kept with the table, whose samples may be forecast in several chunks."""
        table, key = self.table, f"past statistics {self.history}"
        if key not in table.cache:
            table.cache[key] = PastStatistics(
                table.observations, len(table.variables), self.history
            )
        return table.cache[key]


class PastStatistics:
    """The statistics of all ids' rows before a time. No later row has any effect on them."""

    def __init__(self, rows: Observations, variable_count: int, history: float) -> None:
        # One set of columns for all the variables, as each file-backed array holds a descriptor.
        parts = split_by_variable(rows, variable_count)
        sorted_parts = (_sort_by_time(part, history) for part in parts)
        self._time, *self._lagged = chunks.concatenate_chunks(sorted_parts)
        self._offsets = compute_offsets(np.array([len(part) for part in parts]))
        self._cache: dict[tuple[int, int], np.ndarray] = {}

    def compute_statistics(
        self, variable: Int[np.ndarray, " series"], end: Float[np.ndarray, " series"]
    ) -> Float[np.ndarray, "series columns"]:
        result = np.zeros((len(variable), COLUMN_COUNT))
        for index in np.unique(variable):
            rows = slice(*self._offsets[index : index + 2])
            time, lagged = self._time[rows], [column[rows] for column in self._lagged]
            selected = np.flatnonzero(variable == index)
            available = np.searchsorted(time, end[selected])
            lengths = PREFIX_LENGTHS[np.searchsorted(PREFIX_LENGTHS, available, "right") - 1]
            for length in np.unique(lengths[lengths > 0]):
                if (index, length) not in self._cache:
                    # Rows that share the last time all count, so their order does not matter.
                    stop = np.searchsorted(time, time[length - 1], "right")
                    self._cache[index, length] = _summarise_rows(tuple(x[:stop] for x in lagged))
                result[selected[lengths == length]] = self._cache[index, length]
        return result


def _sort_by_time(rows: Observations, history: float) -> Columns:
    """One variable's times, followed by its lagged rows."""
    one_record = allocate_array((len(rows),), np.int8)
    return sort_rows(one_record, rows.time, *_build_lagged_rows(rows, history))[1:]


def _build_lagged_rows(rows: Observations, history: float) -> Columns:
    """Returns one variable's values, their first and second lags, and the gaps to the first."""

    def lag_chunk(part: slice) -> Columns:
        start = max(0, part.start - 2)  # the lags of a chunk's first rows lie before it
        chunk = rows.select_rows(slice(start, part.stop))
        continues = np.diff(chunk.record, prepend=-1) == 0

        def lag_column(column: np.ndarray) -> np.ndarray:
            return np.where(continues, np.roll(column, 1), np.nan)

        previous, gap = lag_column(chunk.value), (chunk.time - lag_column(chunk.time)) / history
        return tuple(x[part.start - start :] for x in (previous, lag_column(previous), gap))

    return rows.value, *chunks.concatenate_chunks(map(lag_chunk, chunks.iterate_slices(len(rows))))


def _summarise_rows(columns: Columns) -> Float[np.ndarray, " columns"]:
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
    return np.hstack([*statistics, *extremes, _compute_relative_step(lagged)])


def _compute_relative_step(lagged: Float[np.ndarray, "4 rows"]) -> float:
    """Returns the mean absolute step of the logarithm if the series differ in size, or else 0."""
    logs = np.log(lagged[:2, (lagged[:2] > 0).all(axis=0)])
    if lagged[0].min() < 0 or not logs.size:
        return 0.0
    log_step = abs(logs[0] - logs[1]).mean()
    is_varied = logs[0].std() > max(MIN_LOG_SPREAD, MIN_LOG_SPREAD_IN_STEPS * log_step)
    return float(log_step) if is_varied else 0.0
