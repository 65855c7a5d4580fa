"""A source's task, samples and splits."""

import dataclasses
import functools
import hashlib
import math

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data import splits
from mmists_jax.data.overlap import Digests, RowMatcher, compute_block_digests, match_last_times
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Observations, Table
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowMask, compute_offsets, expand_ranges

# Values within this many standard deviations of a training row's match it, to allow for rounding.
MATCH_TOLERANCE = 0.06
# Validation runs after every epoch, and holds all of its forecasts in memory.
MAX_VALIDATION_TARGET_COUNT = 1_000_000
# The prior forecasts each training target once, which would take hours on a huge table.
MAX_TRAINING_TARGET_COUNT = 2_000_000
UNUSED = len(splits.SPLITS)  # the split of the windows that a backtest withholds from a fold


@dataclasses.dataclass(frozen=True)
class Dataset:
    """All the windows of a source, with the task that was fitted to its train split.

    `dataset[name]` gives the windows of "train", "val", "test" or "all". `split` holds each
    window's index in `SPLITS`, or `UNUSED`.
    """

    task: Task
    samples: WindowSet
    split: Int[np.ndarray, " samples"]
    split_starts: splits.SplitStarts

    def __getitem__(self, name: str) -> WindowSet:
        if name == "all":
            has_unused = self.split.max(initial=0) >= UNUSED
            return self.samples[self.split < UNUSED] if has_unused else self.samples
        if name not in splits.SPLITS:
            valid_names = format_names([*splits.SPLITS, "all"])
            raise InputError(f"the split is {name!r}, not one of {valid_names}")
        return self.samples[self.split == splits.SPLITS.index(name)]

    def select_validation_samples(self) -> WindowSet:
        """What training validates on: the validation split, or a random part of a huge one."""
        return _sample_windows(self["val"], MAX_VALIDATION_TARGET_COUNT)

    def select_training_samples(self, name: str, has_prior: bool) -> WindowSet:
        """What a stage trains on: the split `name`, or with the prior a sample of a huge one."""
        return _sample_windows(self[name], MAX_TRAINING_TARGET_COUNT if has_prior else math.inf)

    def get_query_indices(self, part: WindowSet) -> Int[np.ndarray, " queries"]:
        """The indices of `part`'s queries among all queries: an export's `query` column."""
        offsets = compute_offsets(self.samples.count_rows("queries"))
        index = part.windows["index"]
        return expand_ranges(offsets[index], offsets[index + 1])[0]

    def compute_training_digests(self, is_refit: bool = False) -> Digests:
        """Returns digests that recognise the training rows, or all rows if `is_refit`."""
        return compute_block_digests(self.samples.table, self._select_identifying_rows(is_refit))

    def match_training_rows(
        self, table: Table, is_refit: bool = False
    ) -> Float[np.ndarray, " records"]:
        """For each record of another table, the time of its last row that this data set has."""
        selected = self._select_identifying_rows(is_refit)
        tolerance = MATCH_TOLERANCE * self.task.scaling.spread
        return match_last_times(table, self.samples.table, selected, tolerance)

    def select_training_rows(self) -> Observations:
        """Returns the observations that precede each record's validation split."""
        return self.samples.table.observations.select_rows(self._mark_training_rows())

    def _select_identifying_rows(self, is_refit: bool) -> RowMask:
        # In a split by time any row identifies a record, and the cutoff bounds the time.
        if is_refit or self.task.cutoffs is not None:
            time = self.samples.table.observations.time
            return chunks.map_chunks(lambda chunk: np.ones(len(chunk), bool), time)
        return self._mark_training_rows()

    def _mark_training_rows(self) -> RowMask:
        return splits.mark_rows_before(self.split_starts, self.samples.table.observations, 1)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all training inputs: the samples, their split and the static values."""
        statics = [values.tolist() for values in self.samples.table.statics.values()]
        parts = self.samples.digest, self.split.tobytes(), statics
        return hashlib.sha256(repr(parts).encode()).hexdigest()


def _sample_windows(samples: WindowSet, max_target_count: float) -> WindowSet:
    """Returns all of `samples`, or a fixed random part with about `max_target_count` targets."""
    fraction = max_target_count / max(1, samples.count_rows("queries").sum())
    if fraction >= 1:
        return samples
    count = math.ceil(fraction * len(samples))
    return samples[np.sort(np.random.default_rng(0).choice(len(samples), count, False))]


def find_trained_windows(
    samples: WindowSet, task: Task, match_rows: RowMatcher, is_refit: bool = False
) -> Bool[np.ndarray, " samples"]:
    """The windows with a target at or before their record's last training target."""
    last_time = match_rows(samples.table)
    if task.cutoffs is not None and not is_refit:
        last_time = last_time.clip(max=np.nextafter(task.cutoffs[0], -np.inf))
    return samples.get_first_target_times() <= last_time[samples.windows["record"]]
