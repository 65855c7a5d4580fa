"""Windows onto a table, whose rows are gathered only when a batch needs them."""

import dataclasses
import functools
import hashlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.histories import Histories, Queries, count_cells
from mmists_jax.data.table import Observations, Table
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import expand_ranges

NO_TOKENS = -1

WINDOW = np.dtype(
    [
        ("record", "i8"),
        ("origin", "f8"),
        ("just_after", "?"),  # an observation at the origin itself is history, not a target
        ("history", "i8", 2),  # row ranges
        ("notes", "i8", 2),
        ("queries", "i8", 2),
        ("index", "i8"),  # in the token store
        ("prior_row", "i8"),  # of the first query, in `WindowSet.prior`
    ]
)


class PriorForecasts(NamedTuple):
    """The prior's forecast of each query, and what its table statistics show about the series."""

    knots: Float[np.ndarray, "queries knots"]  # in the data's units
    hidden: Float[np.ndarray, "queries width"]
    row_count: Float[np.ndarray, " queries"]  # of the variable, in the table statistics
    # Where no value is negative, exactly one of these two is true.
    is_bounded_at_zero: Bool[np.ndarray, " queries"]
    may_cross_zero: Bool[np.ndarray, " queries"]
    tails: Float[np.ndarray, "queries 5"]  # as in `Forecasts`; all 0 unless changes are rare


@dataclasses.dataclass(frozen=True)
class WindowSet:
    """Windows of one table. Each is one sample: an id's history before an origin, and its queries.

    Attributes:
        target_rows: The rows that may be asked for, with NaN values where the truth is unknown.
        windows: An array of WINDOW, whose row ranges refer to `table` and `target_rows`.
        prior: The prior's forecasts of the queries, once they have been attached.
    """

    table: Table
    target_rows: Observations
    windows: np.ndarray
    prior: PriorForecasts | None = None

    @staticmethod
    def cut_windows(
        table: Table,
        target_rows: Observations,
        record: Int[np.ndarray, " samples"],
        origin: Float[np.ndarray, " samples"],
        just_after: Bool[np.ndarray, " samples"] | bool,
        history: Float[np.ndarray, " samples"] | float,
        horizon: Float[np.ndarray, " samples"] | float,
    ) -> "WindowSet":
        """Returns a window for each entry of `record` and `origin`.

        Args:
            table: Holds the histories and the notes.
            target_rows: The rows that become queries.
            record: Each window's index in `table.ids`.
            origin: The time at which each history ends and its horizon starts.
            just_after: Whether a row at the origin belongs to the history, and not to the queries.
            history: The length of time before the origin.
            horizon: The length of time after the origin.
        """
        windows = np.zeros(len(record), WINDOW)
        windows["record"] = record
        windows["origin"] = origin
        windows["just_after"] = just_after
        windows["index"] = np.arange(len(record))
        for name, events, bounds in [
            ("history", table.observations, (origin - history, origin)),
            ("notes", table.notes, (origin - history, origin)),
            ("queries", target_rows, (origin, origin + horizon)),
        ]:
            for side, bound in enumerate(bounds):
                windows[name][:, side] = events.locate_rows(record, bound, just_after)
        return WindowSet(table, target_rows, windows)

    @staticmethod
    def build_empty(variables: tuple[str, ...]) -> "WindowSet":
        """Returns a set with no windows, of a table with these `variables` and no rows."""
        rows = Observations(np.empty(0, int), np.empty(0), np.empty(0, int), np.empty(0))
        return WindowSet(Table((), variables, rows), rows, np.empty(0, WINDOW))

    def __len__(self) -> int:
        return len(self.windows)

    def __getitem__(self, selection: np.ndarray | slice) -> "WindowSet":
        return dataclasses.replace(self, windows=chunks.take_rows(self.windows, selection))

    def count_rows(self, part: str) -> Int[np.ndarray, " samples"]:
        """The number of rows in each sample's "history", "notes" or "queries"."""
        return self.windows[part][:, 1] - self.windows[part][:, 0]

    def iterate_chunks(self, rows: int = 1_000_000) -> Iterator["WindowSet"]:
        """Consecutive parts of about that many rows, to bound memory."""
        size = self.count_rows("history") + self.count_rows("queries") + len(self.table.variables)
        edges = np.flatnonzero(np.diff(np.cumsum(size) // rows)) + 1
        for windows in np.split(self.windows, edges):
            yield dataclasses.replace(self, windows=windows)

    def select_subsample(self, row_count: int) -> "WindowSet":
        """Evenly spaced samples, with at least about `row_count` rows in all."""
        total_row_count = int(self.count_rows("history").sum() + self.count_rows("queries").sum())
        return self[:: max(1, total_row_count // row_count)]

    def select_variable(self, variable: int) -> "WindowSet":
        """The same windows, with only that variable's queries."""
        rows = chunks.find_rows(
            chunks.map_chunks(
                lambda row_variable: row_variable == variable, self.target_rows.variable
            )
        )
        windows = chunks.copy_column(self.windows)
        windows["queries"] = np.searchsorted(rows, windows["queries"])
        return WindowSet(self.table, self.target_rows.select_rows(rows), windows)

    def count_observations(self) -> Int[np.ndarray, "samples variables"]:
        """Returns the number of observations of each variable in each history."""
        rows, sample = expand_ranges(*self.windows["history"].T)
        shape = len(self), len(self.table.variables)
        return count_cells(sample * shape[1] + self.table.observations.variable[rows], shape)

    def gather_histories(self) -> Histories:
        """Copies the histories' rows into memory, with times relative to their origins."""
        rows, sample = expand_ranges(*self.windows["history"].T)
        source = self.table.observations
        shape = (len(self), len(self.table.variables))
        time = source.time[rows] - self.windows["origin"][sample]
        return Histories.from_rows(shape, sample, source.variable[rows], time, source.value[rows])

    def get_first_target_times(self) -> Float[np.ndarray, " samples"]:
        """Returns the time of each window's first target; infinite if it has none."""
        first = np.full(len(self), np.inf)
        has_target = self.count_rows("queries") > 0
        first[has_target] = self.target_rows.time[self.windows["queries"][has_target, 0]]
        return first

    def locate_queries(self) -> Int[np.ndarray, " queries"]:
        """Each query's row of `target_rows`."""
        return expand_ranges(*self.windows["queries"].T)[0]

    def gather_queries(self) -> Queries:
        """Copies the queries' rows into memory, with times relative to their origins."""
        rows, sample = expand_ranges(*self.windows["queries"].T)
        time = self.target_rows.time[rows] - self.windows["origin"][sample]
        variable = self.target_rows.variable[rows]
        units = self.table.score_units
        unit = None if units is None else units[self.windows["record"][sample], variable]
        return Queries(sample, variable, time, self.target_rows.value[rows], unit)

    def gather_prior_forecasts(self, with_hidden: bool = False) -> PriorForecasts:
        """Returns the attached prior's forecasts, in the order of the queries.

        The hidden states are large, so they have no columns unless `with_hidden`.
        """
        assert self.prior is not None
        prior = self.prior if with_hidden else self.prior._replace(hidden=self.prior.hidden[:, :0])
        start = self.windows["prior_row"]
        rows, _ = expand_ranges(start, start + self.count_rows("queries"))
        return PriorForecasts(*(array[rows] for array in prior))

    def gather_notes(self, sample: int) -> list[tuple[float, str]]:
        """One sample's notes as (age, text), oldest first."""
        window = self.windows[sample]
        notes = self.table.notes.select_rows(np.arange(*window["notes"]))
        return list(zip((window["origin"] - notes.time).tolist(), notes.text, strict=True))

    @functools.cached_property
    def digest(self) -> str:
        """Changes whenever a variable's name, an observation, a note or a history does."""
        rows = self.table.observations
        notes = self.table.notes
        digest = hashlib.sha256(repr((self.table.variables, notes.text.tolist())).encode())
        windows = [self.windows[name] for name in ("origin", "history", "notes")]
        for array in (rows.time, rows.variable, rows.value, notes.time, *windows):
            for (chunk,) in chunks.iterate_chunks(array):
                digest.update(np.ascontiguousarray(chunk).data)
        return digest.hexdigest()
