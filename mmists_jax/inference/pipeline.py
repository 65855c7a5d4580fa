"""What a forecast is: clean the histories, run the prior, run the model, and postprocess.

Every forecast and score goes through `Pipeline`. `assembly.py` says which parts each model has.
"""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from typing import Protocol, runtime_checkable

from mmists_jax.data.forecast_chunks import (
    compute_in_chunks,
    merge_forecasts,
    merge_prior_forecasts,
)
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.inference.outliers import OutlierFilter
from mmists_jax.models.priors.fitted_prior import FittedPrior


@runtime_checkable
class ForecastModel(Protocol):
    """Turns samples into a distribution for each query. It mutates nothing."""

    def prepare_program(self) -> None:
        """Loads or compiles whatever `forecast` will run, unless this process already has."""

    def forecast(self, samples: WindowSet) -> Forecasts:
        """Returns the forecasts in query order. `samples` carry the prior's, if there is one."""


@runtime_checkable
class Postprocessor(Protocol):
    """One step on each query's distribution. It mutates nothing, and keeps the queries' order."""

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        """Returns `forecasts`, which are those of `samples`, after this step."""


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """All that turns samples into final forecasts. Threads may share one.

    Attributes:
        persistence_shift: The calibration of the dependence between times, for `joint.py`.
    """

    task: Task
    outlier_filter: OutlierFilter
    prior: FittedPrior | None
    model: ForecastModel
    postprocessors: tuple[Postprocessor, ...]
    persistence_shift: float = 0.0

    def compute_forecasts(self, samples: WindowSet) -> Forecasts:
        """Returns the forecast of each query. Large results are file-backed."""
        return compute_in_chunks(samples, self._forecast_chunk)

    def attach_prior(self, samples: WindowSet) -> WindowSet:
        """Returns the samples with the prior's forecasts, which later calls then reuse."""
        if self.prior is None or samples.prior is not None:
            return samples
        parts = self.outlier_filter.split_samples(samples)
        return merge_prior_forecasts(samples, [(mask, self._run_prior(x)) for mask, x in parts])

    def postprocess(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        """Returns the model's `forecasts` of `samples` after every postprocessor."""
        for postprocessor in self.postprocessors:
            forecasts = postprocessor.apply(forecasts, samples)
        return forecasts.limit_mean()

    def _run_prior(self, cleaned: WindowSet) -> WindowSet:
        if self.prior is None or cleaned.prior is not None:
            return cleaned
        with ThreadPoolExecutor(1) as pool:
            pool.submit(self.model.prepare_program)  # it loads while the prior forecasts
            return self.prior.attach_forecasts(cleaned, self.task)

    def _forecast_chunk(self, samples: WindowSet) -> Forecasts:
        parts = []
        for mask, cleaned in self.outlier_filter.split_samples(samples):
            part = self._run_prior(cleaned)
            parts.append((mask, self.postprocess(self.model.forecast(part), part)))
        return merge_forecasts(samples, parts)
