"""The prior's statistics of a whole table, for a process that holds only some of its ids."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int


class StatisticsSteps(NamedTuple):
    """One variable's statistics as a step function of the history's end. `start` is sorted."""

    start: Float[np.ndarray, " steps"]
    rows: Float[np.ndarray, "steps columns"]


@dataclasses.dataclass(frozen=True)
class SharedStatistics:
    """The steps of each variable by name, of the table as it is and with its outliers replaced."""

    original: Mapping[str, StatisticsSteps]
    cleaned: Mapping[str, StatisticsSteps]
    column_count: int

    def select_cleaned(self) -> "SharedStatistics":
        """Returns the statistics that go with the table whose outliers are replaced."""
        return dataclasses.replace(self, original=self.cleaned)

    def select_rows(
        self,
        variables: Sequence[str],
        variable: Int[np.ndarray, " series"],
        end: Float[np.ndarray, " series"],
    ) -> Float[np.ndarray, "series columns"]:
        """Returns each series' statistics, or zeros for a variable that has no steps."""
        result = np.zeros((len(variable), self.column_count))
        for index in np.unique(variable):
            if steps := self.original.get(variables[index]):
                is_selected = variable == index
                step = np.searchsorted(steps.start, end[is_selected], "right") - 1
                result[is_selected] = steps.rows[step]
        return result
