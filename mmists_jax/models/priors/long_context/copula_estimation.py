"""The long-context prior's copula of any samples' queries, from one pass of its network."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Observations
from mmists_jax.data.task import Task
from mmists_jax.models.priors.architectures import load_long_context_prior
from mmists_jax.models.priors.base import Prior, PriorEstimates, SeriesSet
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.long_context.context_prior import LongContextPrior, iterate_batches
from mmists_jax.models.priors.long_context.context_rows import select_context_rows
from mmists_jax.models.priors.long_context.copula import KERNEL_COUNT
from mmists_jax.models.priors.long_context.copula_sampling import Copula
from mmists_jax.models.priors.packing import PackedBatch, run_batches
from mmists_jax.models.priors.series import PriorOutput
from mmists_jax.models.priors.statistics import build_lagged_rows, summarise_rows
from mmists_jax.models.priors.statistics_sources import PastStatistics


def estimate_copula(
    prior: FittedPrior | None, samples: WindowSet, task: Task
) -> tuple[WindowSet, Copula]:
    """Returns the samples and their queries' copula, for a model with `prior`.

    A long-context `prior` attaches its forecasts to the samples in the same pass. For another
    prior, or none, the shipped long-context prior supplies the copula.
    """
    if prior and isinstance(prior.pretrained, LongContextPrior):
        recorder = _CopulaRecorder(prior.pretrained)
        attached = FittedPrior(recorder, prior.statistics).attach_forecasts(samples, task)
        return attached, recorder.join_copulas()
    recorder = _CopulaRecorder(load_long_context_prior())
    if prior:
        FittedPrior(recorder, prior.statistics).attach_forecasts(samples, task)
    else:
        FittedPrior(_OwnStatisticsPrior(recorder), PastStatistics()).attach_forecasts(samples, task)
    return samples, recorder.join_copulas()


class _CopulaRecorder:
    """Forecasts as `prior` does, and keeps the copula of each call. Threads cannot share one."""

    reads_known_future = True

    def __init__(self, prior: LongContextPrior) -> None:
        self.hidden_width = prior.hidden_width
        self._prior = prior
        self._copulas: list[Copula] = []

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        copula = allocate_copula(len(series.query_series))
        outputs = []

        def run_batch(batch: PackedBatch) -> Sequence[Any]:
            output = self._prior.run_network(batch.inputs)
            outputs.append((batch.layout, (output.loadings, output.log_lead)))
            return output[: len(PriorOutput._fields)]

        batches = iterate_batches(series, select_context_rows(series))
        estimates = run_batches(run_batch, batches, len(series.query_series), self.hidden_width)
        for layout, arrays in outputs:
            for field, array in zip(copula, arrays, strict=True):
                field[layout.query[layout.is_used]] = np.asarray(array)[layout.is_used]
        self._copulas.append(copula)
        return estimates

    def join_copulas(self) -> Copula:
        return Copula(*map(np.concatenate, zip(*self._copulas, strict=True)))


def allocate_copula(query_count: int) -> Copula:
    """Returns uninitialised arrays for that many queries."""
    return Copula(
        np.empty((query_count, KERNEL_COUNT), np.float32), np.empty(query_count, np.float32)
    )


class _OwnStatisticsPrior:
    """Gives each series its own history's statistics, as a run with no prior stores none.

    Those of the table would make a series' copula depend on the other ids.
    """

    def __init__(self, prior: Prior) -> None:
        self.hidden_width = prior.hidden_width
        self.reads_known_future = prior.reads_known_future
        self._prior = prior

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        history = series.history
        rows = Observations(history.cell, history.time, history.variable, history.value)
        parts = (rows.select_rows(slice(*history.offsets[cell : cell + 2])) for cell in series.cell)
        statistics = [summarise_rows(build_lagged_rows(x, series.task.history)) for x in parts]
        zero = np.zeros(len(statistics))
        own = dataclasses.replace(series, statistics=np.array(statistics), zero=zero)
        return self._prior.forecast(own)
