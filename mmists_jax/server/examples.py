"""Generated requests that a model accepts: the OpenAPI page's example, and those of the warm-up."""

import dataclasses
import re
from typing import Any

import numpy as np

from mmists_jax.config import DataConfig
from mmists_jax.data.durations import format_duration
from mmists_jax.data.table import Clock, Observations, Table
from mmists_jax.data.task import Task
from mmists_jax.data.times import format_time
from mmists_jax.preprocessing.tasks import build_zero_shot_task

EXAMPLE_TIME_COUNT = 8
EXAMPLE_STEP_COUNT = 3  # in a horizon
EXAMPLE_ORIGIN = 1_767_571_200.0  # 5 January 2026


@dataclasses.dataclass(frozen=True)
class ExampleBuilder:
    """The values are arbitrary, as the OpenAPI page needs no key."""

    config: DataConfig
    task: Task

    @staticmethod
    def for_pretrained(config: DataConfig) -> "ExampleBuilder":
        """A pretrained model has no task, so this takes one from a table with a single row."""
        has_dates = re.search("[a-z]$", str(config.horizon), re.I) and config.time_unit is None
        clock: Clock = "naive" if has_dates else "number"
        variables = *(config.targets or ["load"]), *config.known_future
        row = Observations(np.zeros(1, int), np.zeros(1), np.zeros(1, int), np.zeros(1))
        table = Table(("a",), variables, row, clock, known_future=config.known_future)
        return ExampleBuilder(config, build_zero_shot_task(config, table))

    def build_example(self) -> dict[str, Any]:
        """Returns the fields of a small request."""
        step = self.task.horizon / EXAMPLE_STEP_COUNT
        every = format_duration(step, self.task.seconds_per_unit)
        return {"rows": self.build_rows(EXAMPLE_TIME_COUNT, step), "every": every}

    def build_rows(self, time_count: int, step: float) -> list[dict[str, Any]]:
        """Returns one id's observations of every variable, at times that end at the origin."""
        config = self.config
        statics = dict.fromkeys([static.name for static in self.task.statics] or config.static)
        return [
            self._build_keys(-age * step, name)
            | {config.get_column("value"): round(10 + float(np.sin(age)), 1)}
            | ({config.unit_column: self.task.units.get(name)} if config.unit_column else {})
            | statics
            for name in self.task.variables
            for age in reversed(range(time_count))
        ]

    def build_queries(self, query_count: int, direction: int = 1) -> list[dict[str, Any]]:
        """Returns queries of one target, after the origin or with a `direction` of -1 before it."""
        leads = direction * np.linspace(0.1, 0.9, query_count) * self.task.horizon
        return [self._build_keys(lead, self.task.targets[0]) for lead in leads.tolist()]

    def _build_keys(self, lead: float, variable: str) -> dict[str, Any]:
        clock = self.task.clock
        time = lead if clock == "number" else format_time(EXAMPLE_ORIGIN + lead, clock)
        names = map(self.config.get_column, ("id", "time", "variable"))
        return dict(zip(names, ("a", time, variable), strict=True))
