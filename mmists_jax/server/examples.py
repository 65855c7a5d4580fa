"""Generated requests that a model accepts: the OpenAPI page's example, and those of the warm-up."""

import dataclasses
import math
from typing import Any

from mmists_jax.config import DataConfig
from mmists_jax.data.durations import format_duration, has_duration_syntax, parse_duration
from mmists_jax.data.table import Clock
from mmists_jax.data.task import Task
from mmists_jax.data.times import format_time
from mmists_jax.data.window_lengths import get_seconds_per_unit, parse_window_lengths
from mmists_jax.io.tabular.categories import list_indicators

EXAMPLE_TIME_COUNT = 8
EXAMPLE_STEP_COUNT = 3  # in a horizon
EXAMPLE_ORIGIN = 1_767_571_200.0  # 5 January 2026


@dataclasses.dataclass(frozen=True)
class ExampleBuilder:
    """Its values are arbitrary, as the OpenAPI page needs no key.

    Attributes:
        variables: The names of those that are numbers, starting with a target.
    """

    config: DataConfig
    clock: Clock
    history: float
    horizon: float
    variables: tuple[str, ...]
    statics: tuple[str, ...]
    units: dict[str, str]

    @staticmethod
    def for_run(config: DataConfig, task: Task) -> "ExampleBuilder":
        """Returns the builder of a run's requests."""
        indicators = set().union(*list_indicators(config, task.variables).values())
        names = dict.fromkeys((*task.targets, *task.variables))
        variables = tuple(name for name in names if name not in indicators)
        statics = tuple(static.name for static in task.statics)
        lengths = task.history, task.horizon
        return ExampleBuilder(config, task.clock, *lengths, variables, statics, task.units)

    @staticmethod
    def for_pretrained(config: DataConfig) -> "ExampleBuilder":
        """The times are dates if the horizon has a unit, and the table's numbers have none."""
        has_dates = has_duration_syntax(str(config.horizon)) and config.time_unit is None
        clock: Clock = "naive" if has_dates else "number"
        history, horizon, *_ = parse_window_lengths(config, clock)[0]
        names = dict.fromkeys((*config.targets, *config.events) or ["load"])
        names |= dict.fromkeys(config.known_future)
        variables = tuple(name for name in names if name not in config.categorical)
        lengths = history.length, horizon.length
        return ExampleBuilder(config, clock, *lengths, variables, config.static, {})

    def build_example(self) -> dict[str, Any]:
        """Returns the fields of a small request."""
        step = self.horizon / EXAMPLE_STEP_COUNT
        every = self.config.event_interval or format_duration(step, self._seconds_per_unit)
        return {"rows": self._build_rows(EXAMPLE_TIME_COUNT, step), "every": every}

    def build_window(self, time_count: int, query_count: int) -> dict[str, Any]:
        """Returns the arguments of `predict` for one window, with that many rows of each series."""
        rows = self._build_rows(time_count, 0.9 * self.history / time_count)
        queries = [self._build_keys(0, self.variables[0])] * query_count
        return {"table": rows, "at": queries, "origin": self._format_time(0)}

    def _build_rows(self, time_count: int, step: float) -> list[dict[str, Any]]:
        """One id's observations. Events have one row in each interval, whatever the `step`."""
        config = self.config
        if interval := config.event_interval:
            has_dates = self.clock != "number"
            step = parse_duration(
                interval, "--event-interval", self._seconds_per_unit, has_dates
            ).length
        categorical = [name for name in config.categorical if name not in self.statics]
        return [
            self._build_keys(-age * step, name)
            | {
                config.get_column("value"): "a"
                if name in categorical
                else round(10 + math.sin(age), 1)
            }
            | ({config.unit_column: self.units.get(name)} if config.unit_column else {})
            | dict.fromkeys(self.statics)
            for name in (*self.variables, *categorical)
            for age in range(time_count, 0, -1)
        ]

    def _build_keys(self, lead: float, variable: str) -> dict[str, Any]:
        return {
            self.config.get_column("id"): "a",
            self.config.get_column("time"): self._format_time(lead),
            self.config.get_column("variable"): variable,
        }

    def _format_time(self, lead: float) -> float | str:
        return lead if self.clock == "number" else format_time(EXAMPLE_ORIGIN + lead, self.clock)

    @property
    def _seconds_per_unit(self) -> float | None:
        return get_seconds_per_unit(self.config, self.clock)
