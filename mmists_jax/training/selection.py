"""How a stage of training chooses its weights, and what it stores beside them."""

import dataclasses
import functools
import logging
from collections.abc import Mapping
from typing import NamedTuple, Protocol, runtime_checkable

import jax
import numpy as np

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.readers import MllmReaders, MllmStores
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.baselines import BaselineParameters, score_baselines
from mmists_jax.evaluation.diagnostics import list_score_warnings
from mmists_jax.inference.assembly import (
    FUSED_BRANCH,
    PERSISTENCE_SHIFT,
    SERIES_BRANCH,
    PipelineBuilder,
)
from mmists_jax.inference.dependence_calibration import DependenceCalibrator
from mmists_jax.models.mmists.network import Ensemble, Prepared
from mmists_jax.training.objective import Objective

log = logging.getLogger("mmists")

MAX_CACHED_BATCH_BYTES = 250_000_000


class EpochScore(NamedTuple):
    """The epoch with the lowest `selection_loss` is kept. `metrics` go into metrics.jsonl."""

    selection_loss: float
    metrics: dict[str, float]


@runtime_checkable
class Selection(Protocol):
    """Ranks a stage's epochs, and supplies the rest of its best checkpoint."""

    def prepare_data(self) -> None:
        """Does the one-time work that `score_epoch` needs, while the step compiles."""

    def prepare_program(self) -> None:
        """Compiles what `score_epoch` runs. It may be called from another thread."""

    def score_epoch(self, weights: Ensemble, epoch: int, objective: Objective) -> EpochScore:
        """Scores the weights after `epoch`, which counts from 1."""

    def build_checkpoint(self, weights: Ensemble, is_final: bool) -> dict[str, np.ndarray] | None:
        """Returns the arrays to store beside the best weights, or None to store nothing yet."""

    def log_result(self, best_epoch: int, epoch_count: int) -> None:
        """Reports on the finished stage."""


class ValidationSelection:
    """Keeps the epoch that validates best, and fits the postprocessing to its errors."""

    def __init__(
        self,
        builder: PipelineBuilder,
        samples: WindowSet,
        stores: MllmStores,
        baselines: BaselineParameters | None,
    ) -> None:
        self._builder = builder
        self._samples = samples
        self._stores = stores
        self._baselines = baselines
        self._final_mse: float | None = None  # of the last checkpoint, after postprocessing

    # These are lazy, so that a finished run costs no forward pass of the prior.
    @functools.cached_property
    def samples(self) -> WindowSet:
        """The validation samples, with the prior's forecasts."""
        prior = self._builder.prior
        return prior.attach_forecasts(self._samples, self._builder.task) if prior else self._samples

    @functools.cached_property
    def _bounds(self) -> np.ndarray | None:
        clipping = self._builder.clipping
        return clipping.compute_bounds(self.samples) if clipping else None

    @functools.cached_property
    def _dependence_calibrator(self) -> DependenceCalibrator | None:
        """A run that is trained without a prior runs none, so its dependence is not calibrated."""
        prior = self._builder.prior
        return DependenceCalibrator(prior, self._samples, self._builder.task) if prior else None

    @functools.cached_property
    def _batches(self) -> list[Prepared] | None:
        """Every epoch validates on the same batches, so they are kept unless they are too large."""
        batches = []
        byte_count = 0
        for batch in self._builder.network.iterate_batches(self.samples, self._stores.token_store):
            batches.append(batch)
            byte_count += sum(leaf.nbytes for leaf in jax.tree.leaves(batch))
            if byte_count > MAX_CACHED_BATCH_BYTES:
                return None
        return batches

    def prepare_data(self) -> None:
        _ = self._batches

    def prepare_program(self) -> None:
        network = self._builder.network
        network.prepare_forward(network.initial, self._stores.token_store)

    def score_epoch(self, weights: Ensemble, epoch: int, objective: Objective) -> EpochScore:
        task = self._builder.task
        forecasts = self._forecast(weights, self._stores.token_store).clip_to_bounds(self._bounds)
        errors = metrics.compute_error_metrics(forecasts.point, forecasts.queries, task)
        line = {"val_mse": errors["mse"], "val_mae": errors["mae"]}
        return EpochScore(objective.compute_selection_loss(forecasts, task), line)

    def build_checkpoint(self, weights: Ensemble, is_final: bool) -> dict[str, np.ndarray]:
        branches: dict[str, TokenStore | None] = {SERIES_BRANCH: None}
        if self._stores.token_store is not None:
            branches[FUSED_BRANCH] = self._stores.token_store
        arrays: dict[str, np.ndarray] = {}
        for branch, store in branches.items():
            forecasts = self._forecast(weights, store)
            arrays |= self._builder.fit_postprocessing(forecasts, self.samples, branch)
        pipeline = self._builder.build_pipeline(weights, arrays, MllmReaders(self._stores.tokens))
        final = pipeline.postprocess(forecasts, self.samples)
        errors = metrics.compute_error_metrics(final.point, final.queries, self._builder.task)
        self._final_mse = errors["mse"]
        if calibrator := self._dependence_calibrator:
            arrays[PERSISTENCE_SHIFT] = np.array(calibrator.fit_shift(final))
        return arrays

    def log_result(self, best_epoch: int, epoch_count: int) -> None:
        naive = score_baselines(self.samples, self._builder.task, self._baselines)
        log.info(
            f"Best validation MSE {self._final_mse:.4g}, at epoch {best_epoch} of {epoch_count} "
            f"(last value {naive['last_value']['mse']:.4g}, "
            f"history mean {naive['history_mean']['mse']:.4g})."
        )
        result = {"mse": self._final_mse, "baselines": naive}
        for warning in list_score_warnings(result, "validation"):
            log.warning(warning)
        if best_epoch == 1 < epoch_count and not self._builder.prior:
            log.warning(
                "No epoch did better than the first, so the model has learned little; more data, "
                "a shorter --stride or fewer --targets may help."
            )

    def _forecast(self, weights: Ensemble, store: TokenStore | None) -> Forecasts:
        batches = self._batches if store is self._stores.token_store else None
        return self._builder.network.compute_forecasts(weights, self.samples, store, batches)


@dataclasses.dataclass(frozen=True)
class LastEpochSelection:
    """Keeps the final weights, where too little is held out to choose by.

    Attributes:
        arrays: Stored beside the weights, such as an earlier run's postprocessing.
        message: Logged at the end.
    """

    arrays: Mapping[str, np.ndarray]
    message: str

    def prepare_data(self) -> None:
        """It reads no data."""

    def prepare_program(self) -> None:
        """It runs no program."""

    def score_epoch(self, weights: Ensemble, epoch: int, objective: Objective) -> EpochScore:
        return EpochScore(-epoch, {})

    def build_checkpoint(self, weights: Ensemble, is_final: bool) -> dict[str, np.ndarray] | None:
        return dict(self.arrays) if is_final else None

    def log_result(self, best_epoch: int, epoch_count: int) -> None:
        log.info(self.message)
