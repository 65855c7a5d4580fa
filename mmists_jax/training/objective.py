"""What training minimises, and which validation loss selects its checkpoint."""

import dataclasses
import functools
import math
from collections.abc import Callable

import numpy as np

from mmists_jax.config import Config
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.evaluation import metrics
from mmists_jax.io.datasets.registry import is_scored_in_ranges
from mmists_jax.models.mmists.batching.layout import Layout, estimate_batch_total
from mmists_jax.training.dispatch import TargetSampling
from mmists_jax.training.loss import LossWeights, compute_variable_weights

# Adam does not mind the scale; it is small so that the quantiles do not steer gradient clipping.
PINBALL_WEIGHT = 0.01
# With the prior, the pinball loss trains the model, and the squared error only corrects the mean.
PINBALL_WEIGHT_WITH_PRIOR = 10.0
# A model that starts from the prior needs fewer targets in a step.
MAX_TARGETS_PER_SAMPLE_WITH_PRIOR = 64


@dataclasses.dataclass(frozen=True)
class Objective:
    """The loss's weights, the targets that a step draws, and the loss that validation compares."""

    loss_weights: LossWeights
    pinball_weight: float
    target_sampling: TargetSampling | None
    compute_selection_loss: Callable[[Forecasts, Task], float]


def build_objective(config: Config, task: Task, layout: Layout, samples: WindowSet) -> Objective:
    """With the prior, the pinball loss leads. Without it, the squared error does."""
    variable_weights = compute_variable_weights(task, is_scored_in_ranges(config.data.benchmark))
    weights = LossWeights.fit(samples, variable_weights, layout.samples)
    target_count = _count_drawn_targets(samples, layout, config.train.target_share)

    def build_sampling(sampling_weight: np.ndarray, count: int) -> TargetSampling | None:
        is_sampled = config.train.target_share < 1 or count < layout.queries
        return TargetSampling(sampling_weight, count) if is_sampled else None

    if config.model.prior:
        # A slow variable's errors are as much smaller as its weight is larger.
        sampling_weight = np.asarray(weights.pinball) * (variable_weights > 0)
        target_count = min(target_count, MAX_TARGETS_PER_SAMPLE_WITH_PRIOR * layout.samples)
        return Objective(
            weights._replace(pinball=weights.absolute),
            PINBALL_WEIGHT_WITH_PRIOR,
            build_sampling(sampling_weight, target_count),
            metrics.compute_validation_pinball,
        )
    # On a table, one outlying validation target must not choose the checkpoint.
    error_cap = math.inf if config.data.benchmark else config.train.huber or math.inf
    return Objective(
        weights,
        PINBALL_WEIGHT,
        build_sampling(np.asarray(weights.absolute), target_count),
        functools.partial(metrics.compute_capped_mse, cap=error_cap),
    )


def _count_drawn_targets(samples: WindowSet, layout: Layout, target_share: float) -> int:
    """`target_share` of the targets of a large batch, without its padding."""
    if target_share == 1:
        return layout.queries
    large = estimate_batch_total(samples.count_rows("queries"), layout.samples)
    return math.ceil(target_share * min(layout.queries, math.ceil(large)))
