"""On which windows, for how long and how fast each stage of a run trains."""

import dataclasses
import math

from mmists_jax.config import Config
from mmists_jax.data.samples import WindowSet
from mmists_jax.training.origin_shifts import MAX_COPY_COUNT

# A model that starts from the prior needs this fraction of the epochs.
PRIOR_EPOCH_FRACTION = 0.4
MIN_STALLED_EPOCH_COUNT = 10
# With the prior, the validation error rarely falls again after this fraction of those epochs.
PRIOR_STALLED_FRACTION = 0.5
WARM_START_EPOCH_FRACTION = 0.2
WARM_START_RATE_FRACTION = 0.4
REFIT_RATE_FRACTION = 0.5
MAX_REFIT_COPY_COUNT = 2


@dataclasses.dataclass(frozen=True)
class TrainingSchedule:
    """One stage of training.

    Attributes:
        max_stalled_epoch_count: Training stops after this many epochs without a new best.
        max_copy_count: The most copies of `samples` at earlier origins that the prior forecasts.
    """

    samples: WindowSet
    epoch_count: int
    learning_rate: float
    max_stalled_epoch_count: int
    max_copy_count: int


def compute_default_epochs(batch_count: int, has_prior: bool = False) -> int:
    """200 for a single batch, falling to 5 for a quarter of a million windows."""
    return max(2, round(200 * batch_count**-0.42 * (PRIOR_EPOCH_FRACTION if has_prior else 1)))


def build_full_schedule(config: Config, samples: WindowSet, batch_size: int) -> TrainingSchedule:
    """For a first fit, and for weights that must relearn after the data have changed."""
    batch_count = math.ceil(len(samples) / batch_size)
    epoch_count = config.train.epochs or compute_default_epochs(batch_count, config.model.prior)
    stalled_count = _get_max_stalled_epoch_count(config, epoch_count)
    learning_rate = config.train.learning_rate
    return TrainingSchedule(samples, epoch_count, learning_rate, stalled_count, MAX_COPY_COUNT)


def build_warm_start_schedule(
    config: Config, samples: WindowSet, batch_size: int
) -> TrainingSchedule:
    """A short continuation of another run's weights."""
    full = build_full_schedule(config, samples, batch_size)
    epoch_count = max(1, round(WARM_START_EPOCH_FRACTION * full.epoch_count))
    learning_rate = WARM_START_RATE_FRACTION * full.learning_rate
    stalled_count = _get_max_stalled_epoch_count(config, epoch_count)
    return TrainingSchedule(samples, epoch_count, learning_rate, stalled_count, 0)


def build_refit_schedule(
    config: Config, samples: WindowSet, first: TrainingSchedule, best_epoch: int
) -> TrainingSchedule:
    """A continuation on every split, for as many steps as `first` took to its best epoch."""
    epoch_count = max(1, round(best_epoch * len(first.samples) / len(samples)))
    learning_rate = REFIT_RATE_FRACTION * config.train.learning_rate
    copy_count = min(MAX_REFIT_COPY_COUNT, first.max_copy_count, epoch_count // 2)
    return TrainingSchedule(samples, epoch_count, learning_rate, epoch_count, copy_count)


def _get_max_stalled_epoch_count(config: Config, epoch_count: int) -> int:
    fraction = PRIOR_STALLED_FRACTION if config.model.prior else 1
    return config.train.patience or int(fraction * max(MIN_STALLED_EPOCH_COUNT, epoch_count // 3))
