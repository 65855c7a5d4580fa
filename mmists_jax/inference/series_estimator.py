"""Distributions of values at any times in a table's series, for imputation and anomalies."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from mmists_jax.config import DataConfig
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WINDOW, WindowSet
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.inference.assembly import build_zero_shot_pipeline
from mmists_jax.inference.pipeline import Postprocessor
from mmists_jax.io.reading import select_target_rows
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.long_context.context_prior import LongContextPrior
from mmists_jax.models.priors.long_context.inside_prior import (
    CausalContexts,
    InsidePrior,
    TwoSidedContexts,
)
from mmists_jax.models.priors.statistics_sources import StatisticsSource, WholeTableStatistics
from mmists_jax.runtime.ragged import find_run_starts

Contexts = TwoSidedContexts | CausalContexts


@dataclasses.dataclass(frozen=True)
class SeriesEstimator:
    """Runs the zero-shot pipeline on contexts that lie anywhere in the series of one table.

    Attributes:
        config: The settings that `table` was read with.
        task: Has all of the table's variables.
        statistics: Those of a run's train split, or else of `table`.
        postprocessors: Steps after the zero-shot ones, such as a run's bounds.
    """

    table: Table
    config: DataConfig
    task: Task
    prior: LongContextPrior
    statistics: StatisticsSource
    postprocessors: tuple[Postprocessor, ...] = ()

    def select_targets(self, variables: str | Sequence[str] | None) -> "SeriesEstimator":
        """Returns the estimator of `variables`, or of the model's targets if that is None.

        It is an `InputError` if the table has no value of any of them.
        """
        given = self.task.targets if variables is None else variables
        names = tuple(dict.fromkeys(np.ravel(np.array(given, str)).tolist()))
        inputs = set(self.table.input_only_variables)
        measured = [name for name in self.task.variables if name not in inputs]
        if not names or not set(names) <= set(measured):
            raise InputError(
                f"--variables is {variables!r}, and must name some of {format_names(measured)}"
            )
        select_target_rows(self.table, names)
        return dataclasses.replace(self, task=self.task.model_copy(update={"targets": names}))

    def estimate_values(
        self,
        rows: Observations,
        queries: Observations,
        contexts: Contexts,
        *corrections: Postprocessor,
    ) -> Forecasts:
        """Returns each query's distribution. No row at a query's own time is in a causal context.

        Args:
            rows: Those of `table.series_rows` that the estimates may rest on.
            queries: At least one, keyed and sorted as `rows` are.
            contexts: Chooses the rows around each query.
            *corrections: Steps on the prior's distributions, before all others.
        """
        table = dataclasses.replace(self.table, observations=rows)
        statistics = self.statistics
        if isinstance(contexts, TwoSidedContexts):
            statistics = WholeTableStatistics(statistics)
        prior = InsidePrior(self.prior, self.table)
        zero_shot = build_zero_shot_pipeline(prior, self.task)
        pipeline = dataclasses.replace(
            zero_shot,
            prior=FittedPrior(prior, statistics),
            postprocessors=(*corrections, *zero_shot.postprocessors, *self.postprocessors),
        )
        return pipeline.compute_forecasts(_cut_contexts(table, queries, contexts))


def _cut_contexts(table: Table, queries: Observations, contexts: Contexts) -> WindowSet:
    """Returns a window for each distinct context. Its origin is just after its newest row."""
    rows = table.observations
    first, position, end = (
        rows.locate_rows(queries.record, time) for time in (-np.inf, queries.time, np.inf)
    )
    stop = contexts.find_stops(first, position, end)
    starts = find_run_starts(queries.record, stop)
    start = np.maximum(first, stop - contexts.length)[starts]
    stop = stop[starts]
    has_rows = stop > start
    windows = np.zeros(len(starts), WINDOW)
    windows["record"] = queries.record[starts]
    windows["origin"] = queries.time[starts]
    windows["origin"][has_rows] = rows.time[stop[has_rows] - 1]
    windows["just_after"] = has_rows
    windows["history"] = np.column_stack([start, stop])
    windows["queries"] = np.column_stack([starts, np.append(starts[1:], len(queries))])
    return WindowSet(table, queries, windows)
