"""Mirroring and shifting the axes of training samples."""

import numpy as np
from jaxtyping import Bool

from mmists_jax.config import TrainConfig
from mmists_jax.data.table import get_variable_indices
from mmists_jax.data.task import Task
from mmists_jax.models.mmists.batching.rows import Reflection

# Mirrored axes are also shifted, by this many of their standard deviations.
MIRROR_SHIFT = 0.3


class MirrorAugmentation:
    """Reflects and shifts groups of variables that share an axis with no preferred direction."""

    def __init__(self, task: Task, config: TrainConfig) -> None:
        groups = (get_variable_indices(names, task.variables) for names in config.mirror)
        center = task.scaling.center
        spread = task.scaling.spread
        self._axes = [(group, center[group].mean(), spread[group].mean()) for group in groups]
        self._variable_count = len(task.variables)

    def draw_reflection(
        self, is_altered: Bool[np.ndarray, " samples"], random: np.random.Generator
    ) -> Reflection | None:
        """Draws a reflection of the samples that `is_altered` marks; None without any axis."""
        if not self._axes:
            return None
        shape = len(is_altered), self._variable_count
        sign = np.ones(shape)
        offset = np.zeros(shape)
        for group, center, spread in self._axes:
            flip = is_altered & (random.random(shape[0]) < 0.5)
            shift = is_altered * random.normal(0, MIRROR_SHIFT * spread, shape[0])
            sign[:, group] = (1 - 2 * flip)[:, None]
            offset[:, group] = (2 * center * flip + shift)[:, None]
        return Reflection(sign, offset)
