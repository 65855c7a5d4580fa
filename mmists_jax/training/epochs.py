"""An epoch's batches. They depend only on the seed and the epoch, so a resumed run replays them."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from mmists_jax.config import TrainConfig
from mmists_jax.data.samples import NO_TOKENS, WindowSet
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.models.mmists.batching.batcher import Batcher
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.mmists.batching.rows import Reflection
from mmists_jax.training.augmentation import MirrorAugmentation
from mmists_jax.training.origin_shifts import OriginShifts

# Forecasts are scored at the windows' own origins, so at least this fraction of them stays there.
MIN_UNSHIFTED_FRACTION = 0.5


class BatchSpec(NamedTuple):
    """A batch's samples and its random choices."""

    layout: Layout
    samples: WindowSet
    reflection: Reflection | None
    sampling_phase: float
    epoch_fraction: float  # the fraction of the epoch that this batch completes


class EpochPlanner:
    """Shuffles, augments and batches the training samples for each epoch.

    `config.token_share` of the samples are unaltered. The rest may be altered, and so train without
    tokens, which describe the unaltered sample. That also teaches the model to forecast without
    them.
    """

    def __init__(
        self, shifts: OriginShifts, batcher: Batcher, store: TokenStore | None, config: TrainConfig
    ) -> None:
        self.samples = shifts.samples
        self._shifts = shifts
        self._batcher = batcher
        self._store = store
        self._config = config
        self._required_slots = batcher.layout.count_required_slots(self.samples, batcher.config)
        self._mirror = MirrorAugmentation(batcher.task, config)

    def plan_epoch(self, epoch: int) -> Iterator[BatchSpec]:
        """Yields the specs of the batches of `epoch`, which together hold each sample once."""
        config = self._config
        batcher = self._batcher
        count = len(self.samples)
        random = np.random.default_rng([config.seed, epoch])
        phases = np.random.default_rng([config.seed, epoch, 1])
        order = random.permutation(count)
        shift = random.random(count)
        samples = self.samples[order]
        required_slots = self._required_slots[order]
        is_altered = ~_select_evenly(config.token_share, count)
        is_fixed = _select_evenly(max(config.token_share, MIN_UNSHIFTED_FRACTION), count)

        movable = np.flatnonzero(is_altered & ~is_fixed)
        movable = movable[np.argsort(order[movable])]  # searches in the table's order are quicker
        moved = self._shifts.select_shifted(order[movable], shift[movable])
        moved_slots = batcher.layout.count_required_slots(moved, batcher.config)
        usable = (moved.count_rows("queries") > 0) & batcher.layout.has_slots(moved_slots)
        samples.windows[movable[usable]] = moved.windows[usable]
        required_slots[movable[usable]] = moved_slots[usable]
        samples.windows["index"][is_altered] = NO_TOKENS

        batched_count = 0
        for layout, indices in batcher.plan_batches(samples, self._store, required_slots):
            tokens_first = indices[np.argsort(is_altered[indices], kind="stable")]
            batched_count += len(indices)
            reflection = self._mirror.draw_reflection(is_altered[tokens_first], random)
            yield BatchSpec(
                layout, samples[tokens_first], reflection, phases.random(), batched_count / count
            )


def _select_evenly(fraction: float, count: int) -> Bool[np.ndarray, " count"]:
    return np.diff(np.ceil(np.arange(count + 1) * fraction)) > 0
