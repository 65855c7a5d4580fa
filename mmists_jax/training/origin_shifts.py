"""Training windows at earlier origins, which multiply the examples that a small table gives."""

import dataclasses

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.config import TrainConfig
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.data.windows import shift_origins
from mmists_jax.models.priors.fitted_prior import FittedPrior

# The prior forecasts each shifted copy once. There are as many copies as this many queries allow.
SHIFTED_QUERY_BUDGET = 250_000
MAX_COPY_COUNT = 8


class OriginShifts:
    """Supplies the training `samples` at earlier origins.

    With a `prior`, shifts are rounded to those of a few copies, which it forecasts once.
    """

    def __init__(
        self,
        samples: WindowSet,
        task: Task,
        config: TrainConfig,
        prior: FittedPrior | None,
        max_copy_count: int = MAX_COPY_COUNT,
    ) -> None:
        self.samples = samples
        self._task = task
        self._max_shift = config.origin_shift * min(task.history, task.horizon)
        self._copies: np.ndarray | None = None
        if prior is None:
            return
        budgeted_count = round(SHIFTED_QUERY_BUDGET / samples.count_rows("queries").sum())
        # A window is shifted in at most every second epoch.
        usable_count = -(-config.epochs // 2) if config.epochs else MAX_COPY_COUNT
        count = min(max_copy_count, usable_count, budgeted_count) if self._max_shift else 0
        jitter = np.random.default_rng(config.seed).random((count, len(samples)))
        shifted = [self._shift_samples(samples, (i + jitter[i]) / count) for i in range(count)]
        windows = np.concatenate([part.windows for part in (samples, *shifted)])
        # An origin that moves back to the latest observation is often the same in several copies.
        distinct, inverse = (
            np.unique(windows, return_inverse=True) if count else (windows, slice(None))
        )
        attached = prior.attach_forecasts(dataclasses.replace(samples, windows=distinct), task)
        joined = attached[inverse]
        self.samples = joined[: len(samples)]
        self._copies = joined.windows.reshape(count + 1, -1)[min(count, 1) :]

    def select_shifted(
        self, indices: Int[np.ndarray, " samples"], fraction: Float[np.ndarray, " samples"]
    ) -> WindowSet:
        """Returns those samples, each earlier by its `fraction` of the largest shift."""
        if self._copies is None:
            return self._shift_samples(self.samples[indices], fraction)
        windows = self._copies[(fraction * len(self._copies)).astype(int), indices]
        return dataclasses.replace(self.samples, windows=windows)

    def _shift_samples(
        self, samples: WindowSet, fraction: Float[np.ndarray, " samples"]
    ) -> WindowSet:
        task = self._task
        return shift_origins(samples, self._max_shift * fraction, task.history, task.horizon)
