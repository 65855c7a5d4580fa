"""The table of `evaluate(by=...)`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import scipy  # it imports scipy.stats on first use, which takes a second

from mmists_jax.config import serialise_value
from mmists_jax.data.durations import Duration, parse_duration
from mmists_jax.data.event_intervals import FIRST_MONDAY
from mmists_jax.data.local_time import to_local, to_timestamps
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.evaluation.monitoring.cells import SCORES, summarise_cells
from mmists_jax.evaluation.monitoring.reference import Reference

FALSE_DISCOVERY_RATE = 0.05
# The default period is the first of these that has enough horizons, or else just that many.
DEFAULT_PERIODS = ("1h", "1d", "1w", "1mo", "1y")
PERIOD_HORIZON_COUNT = 4


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The keys of a group besides its variable, and the length of a period."""

    keys: tuple[str, ...]
    period: Duration

    def compute_keys(self, cells: pd.DataFrame, table: Table) -> pd.DataFrame:
        """Returns the keys and the variable of each cell."""
        record = cells["record"].to_numpy()
        columns = {name: values[record] for name, values in table.statics.items()}
        columns["id"] = (np.array(table.ids) if table.labels is None else table.labels)[record]
        columns["period"] = self._find_period_starts(cells["time"].to_numpy(), record, table)
        keys = {name: columns[name] for name in self.keys}
        return pd.DataFrame(keys | {"variable": cells["variable"]})

    def _find_period_starts(self, time: np.ndarray, record: np.ndarray, table: Table) -> np.ndarray:
        """Dates are text, on each id's local clock."""
        length = self.period.length
        if table.clock == "number":
            return time // length * length
        local = to_local(time, record, table.zones)
        if month_count := self.period.month_count:
            month = to_timestamps(local).to_numpy().astype("datetime64[M]").astype(np.int64)
            starts = pd.DatetimeIndex((month - month % month_count).astype("datetime64[M]"))
        else:
            starts = to_timestamps(local - (local - FIRST_MONDAY) % length)
        return np.asarray(starts.astype(str))


def parse_grouping(by: str | Sequence[str] | None, period: Any, task: Task) -> Grouping | None:
    """Validates the arguments `by` and `period` of `evaluate`. It is None without `by`."""
    names = [] if by is None else list(map(str, by if pd.api.types.is_list_like(by) else [by]))
    if period is not None and "period" not in names:
        raise InputError("--period is the length of the key 'period', so add that to --by")
    if by is None:
        return None
    valid = ["id", "period", "variable", *(static.name for static in task.statics)]
    if not set(names) <= set(valid):
        raise InputError(f"--by takes some of {format_names(valid)}, not {by!r}")
    keys = tuple(name for name in dict.fromkeys(names) if name != "variable")
    return Grouping(keys, _choose_period(task) if period is None else _parse_period(period, task))


def score_groups(
    cells: pd.DataFrame, keys: pd.DataFrame, references: Mapping[str, Reference]
) -> pd.DataFrame:
    """Returns a row for each distinct row of `keys`, which has one for each cell."""
    groups = keys.groupby(list(keys), dropna=False)
    cells = cells.assign(group=groups.ngroup())
    table = groups.size().index.to_frame(index=False).join(summarise_cells(cells, "group"))
    for name in SCORES:
        scores = {variable: reference.scores[name] for variable, reference in references.items()}
        table[f"held_out_{name}"] = table["variable"].map(scores).astype(float)
    tests = [
        references[str(variable)].compute_p_values(rows)
        for variable, rows in cells.groupby("variable")
        if variable in references
    ]
    p_values = pd.concat(tests) if tests else pd.DataFrame({"none": []})
    smallest = (p_values.min(axis=1) * p_values.shape[1]).clip(upper=1)
    table["p_value"] = pd.Series(scipy.stats.false_discovery_control(smallest), smallest.index)
    table["is_flagged"] = table["p_value"] < FALSE_DISCOVERY_RATE
    table["reason"] = p_values.idxmin(axis=1).reindex(table.index).where(table["is_flagged"])
    return table


def _parse_period(length: Any, task: Task) -> Duration:
    text = str(serialise_value(length))
    return parse_duration(text, "--period", task.seconds_per_unit, task.clock != "number")


def _choose_period(task: Task) -> Duration:
    shortest = Duration(PERIOD_HORIZON_COUNT * task.horizon)
    periods = (_parse_period(text, task) for text in DEFAULT_PERIODS if task.seconds_per_unit)
    return next((period for period in periods if period.length >= shortest.length), shortest)
