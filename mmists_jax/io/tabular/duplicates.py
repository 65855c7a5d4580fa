"""Rows that share an id, a time and a variable."""

import dataclasses
import functools
import logging

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.config import DataConfig
from mmists_jax.data.table import Repeats
from mmists_jax.errors import InputError, format_count, format_names
from mmists_jax.io.tabular.raw_table import RawTable
from mmists_jax.io.tabular.roles import Roles
from mmists_jax.runtime.ragged import expand_ranges
from mmists_jax.runtime.spill import allocate_array

log = logging.getLogger("mmists")

# Fewer conflicts than this are data-entry noise. More suggest that several series were merged.
MAX_CONFLICT_FRACTION = 0.01
# This many conflicting rows are searched for a column that tells them apart.
MAX_EXAMPLE_COUNT = 2000


@dataclasses.dataclass
class DuplicateMerger:
    """Merges each partition of a table in turn, and then reports on them all."""

    raw_table: RawTable
    roles: Roles
    config: DataConfig
    raw_table_rows: slice | Int[np.ndarray, " cells"]  # of each cell that becomes an observation
    variables: pd.Categorical
    indicators: tuple[str, ...]  # the variables of categories
    tolerated_count: int  # conflicts that are averaged however short the table is

    def __post_init__(self) -> None:
        self._group_count = 0
        self._conflict_count = 0
        self._examples: list[pd.DataFrame] = []

    def __call__(self, repeats: Repeats) -> Float[np.ndarray, " groups"]:
        """Returns one value for each group: the sum of events, or else by `config.duplicates`."""
        groups = np.flatnonzero(repeats.sizes > 1)
        if not len(groups):
            return repeats.value
        variable = self.variables.codes[repeats.source_row[repeats.starts[groups]]]
        names = self.variables.categories
        is_event = names.isin(self.config.events)[variable]
        merged = self._merge_groups(repeats, groups[~is_event])
        merged[groups[is_event]] = repeats.compute_sums()[groups[is_event]]
        if self.config.duplicates == "sum":  # a category holds once, however many rows repeat it
            averaged = groups[names.isin(self.indicators)[variable]]
            merged[averaged] = repeats.compute_means()[averaged]
        return merged

    def _merge_groups(
        self, repeats: Repeats, groups: Int[np.ndarray, " repeated"]
    ) -> Float[np.ndarray, " groups"]:
        self._group_count += len(groups)
        if self.config.duplicates is None:
            return self._merge_by_default(repeats, groups)
        if self.config.duplicates == "last":
            return repeats.value[repeats.starts + repeats.sizes - 1]
        if self.config.duplicates == "sum":
            return repeats.compute_sums()
        return repeats.compute_means()

    def report_duplicates(self) -> None:
        """Raises if too many rows were in conflict."""
        if self._group_count and self.config.duplicates is not None:
            log.info(
                f"Took the {self.config.duplicates} of repeated values at "
                f"{format_count(self._group_count, 'time')} in {self.raw_table.name}."
            )
        if not self._conflict_count:
            return
        conflicts = pd.concat(self._examples)[:MAX_EXAMPLE_COUNT]
        summary = (
            f"{self.raw_table.name} has {format_count(self._conflict_count, 'value')} in conflict "
            f"with another of the same id, time and variable: {self._describe_example(conflicts)}"
        )
        limit = max(self.tolerated_count, MAX_CONFLICT_FRACTION * len(self.raw_table))
        if np.count_nonzero(self._is_extra_row) > limit:
            raise InputError(f"{summary}. {self._suggest_remedy(conflicts)}")
        log.warning(f"{summary}. They were averaged.")

    def _merge_by_default(
        self, repeats: Repeats, groups: Int[np.ndarray, " repeated"]
    ) -> Float[np.ndarray, " groups"]:
        """The mean of each group's distinct values."""
        starts = repeats.starts[groups]
        rows, group_index = expand_ranges(starts, starts + repeats.sizes[groups])
        value = repeats.value[rows]
        cell = repeats.source_row[rows]
        group = self._group_count - len(groups) + group_index  # it counts through the partitions
        cells = pd.DataFrame({"group": group, "value": value, "cell": cell})
        distinct = cells.drop_duplicates(["group", "value"]).sort_values(["group", "value"])
        if len(distinct) > len(groups):
            self._conflict_count += len(distinct) - len(groups)
            self._is_extra_row[self._get_rows(distinct[distinct.duplicated("group")])] = True
            if sum(map(len, self._examples)) < MAX_EXAMPLE_COUNT:
                self._examples.append(distinct[distinct.duplicated("group", keep=False)])
        merged = repeats.value[repeats.starts]
        merged[groups] = distinct.groupby("group")["value"].mean().to_numpy()
        return merged

    @functools.cached_property
    def _is_extra_row(self) -> np.ndarray:
        return allocate_array((len(self.raw_table),), bool)

    def _get_rows(self, conflicts: pd.DataFrame) -> Int[np.ndarray, " conflicts"]:
        cells = conflicts["cell"].to_numpy()
        return cells if isinstance(self.raw_table_rows, slice) else self.raw_table_rows[cells]

    def _get_raw_table(self, conflicts: pd.DataFrame) -> RawTable:
        return self.raw_table.take_rows(self._get_rows(conflicts))

    def _describe_example(self, conflicts: pd.DataFrame) -> str:
        pair = conflicts[:2]
        raw_table = self._get_raw_table(pair)
        of_id = f" of id {raw_table.get_text(self.roles.id).iloc[0]!r}" if self.roles.id else ""
        rows = zip(pair["value"], map(raw_table.format_row, range(2)), strict=True)
        first, second = (f"{value:.10g} (row {row})" for value, row in rows)
        name = self.variables[pair["cell"].iloc[0]]
        time = raw_table.get_text(self.roles.time)
        return f"{name!r}{of_id} at {time.iloc[0]} is both {first} and {second}"

    def _suggest_remedy(self, conflicts: pd.DataFrame) -> str:
        combine = "To combine such rows, pass --duplicates mean|sum|last, or --events for events"
        if columns := self._find_separating_columns(conflicts):
            action = "join it to the id" if self.roles.id else "name it with --id-column"
            return (
                f"Column {format_names(columns, 3)} tells them apart: if the rows belong to "
                f"several series, {action}. {combine}"
            )
        if self.roles.id is None:
            return f"If it holds several series, name their column with --id-column. {combine}"
        return combine

    def _find_separating_columns(self, conflicts: pd.DataFrame) -> list[str]:
        """The columns that separate most conflicting rows, sorted by their distinct count."""
        raw_table = self._get_raw_table(conflicts)
        group = conflicts["group"].to_numpy()
        conflict_count = len(group) - len(np.unique(group))
        distinct_counts = {}
        for column in raw_table.frame.columns:
            codes, distinct = pd.factorize(raw_table.frame[column].astype(object).map(repr))
            is_measurement = column in self.roles.values and (
                self.roles.variable is not None or len(distinct) > np.bincount(group).max()
            )
            remaining_count = pd.DataFrame({"group": group, "code": codes}).duplicated().sum()
            if not is_measurement and remaining_count <= 0.5 * conflict_count:
                distinct_counts[column] = len(distinct)
        return sorted(distinct_counts, key=distinct_counts.__getitem__)
