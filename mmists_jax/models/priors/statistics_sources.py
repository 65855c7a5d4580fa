"""The rows behind a series' table statistics: the train split's, all earlier ones, or its own."""

import dataclasses
from typing import ClassVar, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.histories import Histories
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import split_by_variable
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.task import Task
from mmists_jax.models.priors import statistics as columns
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import compute_offsets, find_run_starts
from mmists_jax.runtime.sorting import Columns, sort_rows
from mmists_jax.runtime.spill import allocate_array

# Statistics are recomputed whenever the rows have grown by about a tenth, not for every origin.
PREFIX_LENGTHS = np.unique(np.floor(1.1 ** np.arange(-1, 300)).astype(np.int64))
# A series is unlike its table if their steps differ by this factor.
MISMATCH_FACTOR = 30
MIN_MISMATCH_ROW_COUNT = 3
# A small range may be chance in fewer rows than this, and so may a run of zeros.
MIN_CALM_ROW_COUNT = 20
MIN_ZERO_ROW_COUNT = 8
# For a series that stays an interquartile range from the table's median, this factor is enough. In
# fewer than MIN_CALM_ROW_COUNT rows, it is proportionally larger.
SMALL_SERIES_FACTOR = 3
# Its step then counts as at least this fraction of its magnitude, as rounding hides small steps.
MIN_STEP_FRACTION = 0.1
# A series with zeros cannot be rescaled, so from this many rows the next factor is enough.
MIN_INTERMITTENT_ROW_COUNT = 50
INTERMITTENT_SERIES_FACTOR = 2
# A whole past is examined if it would be unlike the table with this many times the window's rows.
PAST_ROW_FACTOR = 4


@runtime_checkable
class StatisticsSource(Protocol):
    """Gives series the statistics of their variable. A forecast's may use no row from `end` on."""

    @property
    def min_constant_row_count(self) -> int:
        """A variable whose values are all equal is forecast as constant from this many rows."""

    def compute_statistics(
        self,
        table: Table,
        history: float,
        variable: Int[np.ndarray, " series"],
        end: Float[np.ndarray, " series"],
    ) -> Float[np.ndarray, "series columns"]:
        """Returns a row for each series, whose history holds the times before its `end`."""


@dataclasses.dataclass(frozen=True)
class TrainStatistics:
    """Those of the train split, or for a variable that it lacks, of the rows before the origin."""

    rows: Float[np.ndarray, "variables columns"]
    min_constant_row_count: ClassVar[int] = 0

    def compute_statistics(
        self,
        table: Table,
        history: float,
        variable: Int[np.ndarray, " series"],
        end: Float[np.ndarray, " series"],
    ) -> Float[np.ndarray, "series columns"]:
        train = self.rows[variable]
        if train[:, columns.ROW_COUNT_COLUMN].all():
            return train
        return _fill_empty_rows(
            train, PastStatistics().compute_statistics(table, history, variable, end)
        )


@dataclasses.dataclass(frozen=True)
class PastStatistics:
    """Those of all ids' rows before the origin, or where there are none, those of `fallback`."""

    fallback: Float[np.ndarray, "variables columns"] | None = None
    min_constant_row_count: ClassVar[int] = 10

    def compute_statistics(
        self,
        table: Table,
        history: float,
        variable: Int[np.ndarray, " series"],
        end: Float[np.ndarray, " series"],
    ) -> Float[np.ndarray, "series columns"]:
        if table.shared_statistics:
            past = table.shared_statistics.select_rows(table.variables, variable, end)
        else:
            past = _get_summaries(table, history).summarise_prefixes(variable, end)
        return past if self.fallback is None else _fill_empty_rows(past, self.fallback[variable])


@dataclasses.dataclass(frozen=True)
class WholeTableStatistics:
    """Those of `source` at the table's end. Only estimates that use later rows may have them."""

    source: StatisticsSource

    @property
    def min_constant_row_count(self) -> int:
        return self.source.min_constant_row_count

    def compute_statistics(
        self,
        table: Table,
        history: float,
        variable: Int[np.ndarray, " series"],
        end: Float[np.ndarray, " series"],
    ) -> Float[np.ndarray, "series columns"]:
        return self.source.compute_statistics(table, history, variable, np.full_like(end, np.inf))


def select_series_statistics(
    source: StatisticsSource,
    samples: WindowSet,
    history: Histories,
    cell: Int[np.ndarray, " series"],
    task: Task,
) -> Float[np.ndarray, "series columns"]:
    """Returns each series' statistics. One that is unlike its table gets those of its own past."""
    sample, variable = np.divmod(cell, len(task.variables))
    windows = samples.windows[sample]
    origin = windows["origin"]
    end = np.where(windows["just_after"], np.nextafter(origin, np.inf), origin)
    table_statistics = source.compute_statistics(samples.table, task.history, variable, end)
    size = history.compute_means(history.value).ravel()[cell]
    statistics = columns.rescale_statistics(table_statistics, size)
    # Rescaling assumes log-normal values, so it cannot make a table like a series with zeros.
    minimum = history.reduce_cells(np.minimum, history.value).ravel()[cell]
    compared = np.where(minimum[:, None] > 0, statistics, table_statistics)

    # The history window is a cheap test, and the series' whole past confirms it.
    row_count = history.counts.ravel()[cell]
    is_candidate = _mark_mismatches(
        compared,
        minimum=minimum,
        maximum=history.reduce_cells(np.maximum, history.value).ravel()[cell],
        step=history.compute_means(abs(history.compute_steps(history.value))).ravel()[cell],
        row_count=PAST_ROW_FACTOR * 1.0 * row_count,
    )
    candidates = np.flatnonzero(is_candidate & (row_count >= MIN_MISMATCH_ROW_COUNT))
    own = _compute_own_statistics(
        samples.table, task, windows["record"][candidates], variable[candidates], end[candidates]
    )
    is_unlike = _mark_mismatches(
        compared[candidates],
        minimum=own[:, columns.MINIMUM_COLUMN],
        maximum=own[:, columns.MAXIMUM_COLUMN],
        step=own[:, columns.STEP_COLUMN],
        row_count=own[:, columns.ROW_COUNT_COLUMN],
    )
    statistics[candidates[is_unlike]] = own[is_unlike]
    return statistics


def _mark_mismatches(
    statistics: Float[np.ndarray, "series columns"],
    minimum: Float[np.ndarray, " series"],
    maximum: Float[np.ndarray, " series"],
    step: Float[np.ndarray, " series"],
    row_count: Float[np.ndarray, " series"],
) -> Bool[np.ndarray, " series"]:
    """Whether each series moves far less, or far more, than its table's `statistics` say."""
    table_step = statistics[:, columns.STEP_COLUMN]
    _, lower_quartile, median, upper_quartile, _ = statistics[:, columns.QUANTILE_COLUMNS].T
    magnitude = np.maximum(abs(minimum), abs(maximum))
    factor = SMALL_SERIES_FACTOR * np.maximum(1, MIN_CALM_ROW_COUNT / row_count.clip(min=1))
    is_small = factor * np.maximum(step, MIN_STEP_FRACTION * magnitude) < table_step
    is_small &= np.maximum(median - maximum, minimum - median) > upper_quartile - lower_quartile
    is_small &= (magnitude > 0) | (row_count >= MIN_ZERO_ROW_COUNT)
    is_tiny = (magnitude > 0) & (MISMATCH_FACTOR * magnitude < table_step)
    is_calm = MISMATCH_FACTOR * (maximum - minimum) < table_step
    is_calm &= row_count >= MIN_CALM_ROW_COUNT
    is_large = (table_step > 0) & (step > MISMATCH_FACTOR * table_step)
    is_intermittent = (minimum == 0) & (INTERMITTENT_SERIES_FACTOR * step < table_step)
    is_intermittent &= row_count >= MIN_INTERMITTENT_ROW_COUNT
    return np.asarray(is_small | is_tiny | is_calm | is_large | is_intermittent)


def _compute_own_statistics(
    table: Table,
    task: Task,
    record: Int[np.ndarray, " series"],
    variable: Int[np.ndarray, " series"],
    end: Float[np.ndarray, " series"],
) -> Float[np.ndarray, "series columns"]:
    """The statistics that each series would have if its id were alone in the table."""
    result = np.zeros((len(record), columns.COLUMN_COUNT))
    order = np.lexsort((variable, record))
    start = table.observations.locate_rows(record, -np.inf)
    stop = table.observations.locate_rows(record, np.inf)
    for group in np.split(order, find_run_starts(record[order], variable[order]))[1:]:
        rows = table.observations.select_rows(slice(start[group[0]], stop[group[0]]))
        rows = rows.select_rows(rows.variable == variable[group[0]])
        lagged = columns.build_lagged_rows(rows, task.history)
        result[group] = _summarise_before(rows.time, lagged, end[group], {})
    return result


def _fill_empty_rows(
    preferred: Float[np.ndarray, "series columns"], other: Float[np.ndarray, "series columns"]
) -> Float[np.ndarray, "series columns"]:
    return np.where(preferred[:, [columns.ROW_COUNT_COLUMN]] > 0, preferred, other)


class _PrefixSummaries:
    """Each variable's rows of all ids in order of time, and the statistics computed so far."""

    def __init__(self, rows: Observations, variable_count: int, history: float) -> None:
        # One set of columns for all the variables, as each file-backed array holds a descriptor.
        parts = split_by_variable(rows, variable_count)
        sorted_parts = (_sort_by_time(part, history) for part in parts)
        self._time, *self._lagged = chunks.concatenate_chunks(sorted_parts)
        self._offsets = compute_offsets(np.array([len(part) for part in parts]))
        self._caches: list[dict[int, np.ndarray]] = [{} for _ in parts]

    def summarise_prefixes(
        self, variable: Int[np.ndarray, " series"], end: Float[np.ndarray, " series"]
    ) -> Float[np.ndarray, "series columns"]:
        result = np.zeros((len(variable), columns.COLUMN_COUNT))
        for index in np.unique(variable):
            rows = slice(*self._offsets[index : index + 2])
            lagged = tuple(column[rows] for column in self._lagged)
            selected = variable == index
            cache = self._caches[index]
            result[selected] = _summarise_before(self._time[rows], lagged, end[selected], cache)
        return result


def _get_summaries(table: Table, history: float) -> _PrefixSummaries:
    """The table keeps them, as its samples may be forecast in several chunks."""
    key = "past statistics", history
    if key not in table.cache:
        table.cache[key] = _PrefixSummaries(table.observations, len(table.variables), history)
    return table.cache[key]


def _summarise_before(
    time: Float[np.ndarray, " rows"],
    lagged: Columns,
    end: Float[np.ndarray, " series"],
    cache: dict[int, np.ndarray],
) -> Float[np.ndarray, "series columns"]:
    """The statistics of nearly all the rows before each `end`. `cache` keeps them by length."""
    result = np.zeros((len(end), columns.COLUMN_COUNT))
    available = np.searchsorted(time, end)
    lengths = PREFIX_LENGTHS[np.searchsorted(PREFIX_LENGTHS, available, "right") - 1]
    for length in np.unique(lengths[lengths > 0]):
        if length not in cache:
            # Rows that share the last time all count, so their order does not matter.
            stop = np.searchsorted(time, time[length - 1], "right")
            cache[length] = columns.summarise_rows(tuple(column[:stop] for column in lagged))
        result[lengths == length] = cache[length]
    return result


def _sort_by_time(rows: Observations, history: float) -> Columns:
    """One variable's times, followed by its lagged rows."""
    one_record = allocate_array((len(rows),), np.int8)
    return sort_rows(one_record, rows.time, *columns.build_lagged_rows(rows, history))[1:]
