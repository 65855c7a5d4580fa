"""How much independent evidence some validation windows hold."""

import numpy as np
from jaxtyping import Int

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task


class WindowCounter:
    """The windows of one id are correlated, and in a split by time so are those of one date."""

    def __init__(self, samples: WindowSet, task: Task) -> None:
        windows = samples.windows
        is_by_id = task.cutoffs is None
        self._cluster = windows["record"] if is_by_id else windows["origin"] // task.horizon

    def count_windows(self, sample: Int[np.ndarray, " queries"]) -> float:
        """Returns the geometric mean of the counts of these queries' windows and clusters."""
        windows = np.unique(sample)
        return float(np.sqrt(len(windows) * len(np.unique(self._cluster[windows]))))
