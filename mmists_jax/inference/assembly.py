"""The parts of each model's `Pipeline`, in order, and fitting those that validation decides."""

import dataclasses
from collections.abc import Mapping

import numpy as np
from jaxtyping import Float

from mmists_jax.config import Config
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.embeddings.readers import MllmReaders
from mmists_jax.inference.forecast_models import NetworkModel, PriorModel
from mmists_jax.inference.notes.correction import NoteCorrection, NoteShift
from mmists_jax.inference.outliers import OutlierFilter
from mmists_jax.inference.pipeline import Pipeline, Postprocessor
from mmists_jax.inference.postprocessing.blending import Blend, fit_blend
from mmists_jax.inference.postprocessing.calibration import Calibration, fit_calibration
from mmists_jax.inference.postprocessing.clipping import Clipping, ZeroClipping
from mmists_jax.inference.postprocessing.interval_calibration import (
    IntervalCalibration,
    fit_interval_calibration,
)
from mmists_jax.inference.postprocessing.point_masses import PointMasses, RareChanges
from mmists_jax.inference.postprocessing.shrinkage import WindowCounter
from mmists_jax.models.mmists.network import Ensemble, Network
from mmists_jax.models.priors.base import Prior
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.statistics_sources import PastStatistics

# Checkpoint keys of the fitted steps: "blend" or "calibration", a dot, and one of these.
SERIES_BRANCH = "series"
FUSED_BRANCH = "mllm"
POSTPROCESSING_PREFIXES = ("blend.", "calibration.")
# The key of the dependence calibration, which serves both branches. Older runs lack it.
PERSISTENCE_SHIFT = "persistence_shift"


def build_zero_shot_pipeline(
    prior: Prior, task: Task, train_statistics: Float[np.ndarray, "variables columns"] | None = None
) -> Pipeline:
    """Returns the prior alone. `train_statistics` serve a variable with no earlier row."""
    return Pipeline(
        task=task,
        outlier_filter=OutlierFilter(scaling=None),
        prior=FittedPrior(prior, PastStatistics(train_statistics)),
        model=PriorModel(allows_empty=train_statistics is None),
        postprocessors=(PointMasses(), RareChanges(), ZeroClipping()),
    )


@dataclasses.dataclass(frozen=True)
class PipelineBuilder:
    """Assembles the pipelines of one trained network, from any of its weights."""

    config: Config
    task: Task
    prior: FittedPrior | None
    network: Network

    def build_pipeline(
        self,
        weights: Ensemble,
        postprocessing: Mapping[str, np.ndarray],
        readers: MllmReaders,
        note_correction: NoteCorrection | None = None,
    ) -> Pipeline:
        """`postprocessing` has the arrays that `fit_postprocessing` returned."""
        branch = FUSED_BRANCH if readers.tokens else SERIES_BRANCH
        calibration = postprocessing[f"calibration.{branch}"]
        steps = self._build_blend(postprocessing, branch)
        if readers.notes and note_correction:
            seed = self.config.train.shuffle_seed
            steps.append(NoteShift(note_correction, self.task, readers.notes, seed))
        if self.config.model.distribution:
            steps += [Calibration(calibration, self.task.horizon), PointMasses()]
        else:
            steps.append(IntervalCalibration(calibration))
        if self.prior:
            steps.append(RareChanges())
        if self.clipping:
            steps.append(self.clipping)
        pipeline = self._assemble(NetworkModel(self.network, weights, readers.tokens), steps)
        shift = float(postprocessing.get(PERSISTENCE_SHIFT, 0))
        return dataclasses.replace(pipeline, persistence_shift=shift)

    def build_uncorrected_pipeline(
        self, weights: Ensemble, postprocessing: Mapping[str, np.ndarray]
    ) -> Pipeline:
        """Returns the steps before the note correction, whose errors that correction learns."""
        steps = self._build_blend(postprocessing, SERIES_BRANCH)
        return self._assemble(NetworkModel(self.network, weights), steps)

    def fit_postprocessing(
        self, forecasts: Forecasts, samples: WindowSet, branch: str
    ) -> dict[str, np.ndarray]:
        """Returns checkpoint arrays, from the network's `forecasts` of validation `samples`."""
        if not self.config.model.distribution:
            calibration = fit_interval_calibration(forecasts, len(self.task.variables))
            return {f"calibration.{branch}": calibration.factors}
        arrays = {}
        counter = WindowCounter(samples, self.task)
        if self.prior:
            blend = fit_blend(forecasts, samples, counter, self.prior.pretrained)
            arrays[f"blend.{branch}"] = blend.weights
            forecasts = blend.apply(forecasts, samples)
        if self.clipping:
            forecasts = self.clipping.apply(forecasts, samples)
        arrays[f"calibration.{branch}"] = fit_calibration(forecasts, self.task, counter).terms
        return arrays

    @property
    def clipping(self) -> Clipping | None:
        """The step that applies the train split's bounds, unless the settings turn it off."""
        bounds = self.task.bounds
        return Clipping(bounds) if bounds and self.config.model.bounds else None

    def _build_blend(self, arrays: Mapping[str, np.ndarray], branch: str) -> list[Postprocessor]:
        return [Blend(arrays[f"blend.{branch}"])] if self.prior else []

    def _assemble(self, model: NetworkModel, steps: list[Postprocessor]) -> Pipeline:
        return Pipeline(
            self.task, OutlierFilter(self.task.scaling), self.prior, model, tuple(steps)
        )
