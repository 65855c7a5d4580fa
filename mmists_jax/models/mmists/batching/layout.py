"""The fixed shapes of a batch, and the assignment of samples to batches."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic
from jaxtyping import Bool, Int

from mmists_jax.config import ModelConfig
from mmists_jax.data.samples import WindowSet
from mmists_jax.runtime.arrays import AnyArray
from mmists_jax.runtime.ragged import compute_offsets

MAX_BUCKET_COUNT = 3
# Another bucket lengthens compilation, so it must save this fraction of the tokens.
BUCKET_COST = 0.15
# One bucket and powers of two are shapes that similar tables share. They are used if they add at
# most this many padded tokens and queries to an epoch, which costs less than compiling again.
MAX_SHARING_COST = 25_000

Slots = Int[np.ndarray, "samples columns"]  # what each sample takes of a layout's capacities


def compute_sequence_lengths(
    counts: Int[AnyArray, "*cells"], config: ModelConfig
) -> Int[AnyArray, "*cells"]:
    """The token count of a history with `counts` observations."""
    points = counts if config.point_limit is None else counts.clip(max=config.point_limit)
    return -(-points // config.patch)


class Layout(pydantic.BaseModel, frozen=True):
    """The sizes of a batch's arrays. Each distinct layout is compiled once."""

    samples: int
    lengths: tuple[int, ...]  # of each bucket's sequences, longest first
    capacities: tuple[int, ...]  # sequences in each bucket
    queries: int
    tokens: int  # MLLM tokens of one sample

    @staticmethod
    def fit(samples: WindowSet, config: ModelConfig, batch_size: int, tokens: int) -> "Layout":
        """Shapes with little padding for `samples`. An oversized sample gets its own layout."""
        batch_size = min(batch_size, len(samples))
        row_count = samples.count_rows("history") + samples.count_rows("queries")
        size = row_count + len(samples.table.variables)
        typical = samples[size <= max(batch_size, 8) * np.median(size)]
        lengths = _choose_bucket_lengths(typical, config)
        required_slots = _count_required_slots(typical, config, lengths)[:, 1:]
        capacity = estimate_batch_total(required_slots, batch_size)
        max_slots = required_slots.max(axis=0)
        capacity = np.ceil(capacity.clip(max_slots, batch_size * max_slots)).astype(int)
        cumulative_capacities = np.maximum.accumulate(capacity[:-1].clip(min=1))
        fitted = Layout(
            samples=batch_size,
            lengths=lengths,
            capacities=np.diff(cumulative_capacities, prepend=0).tolist(),
            queries=capacity[-1],
            tokens=tokens,
        )
        shared = Layout(
            samples=batch_size,
            lengths=(_grow_size(2, lengths[0], 2),),
            capacities=(batch_size * len(samples.table.variables),),
            queries=_grow_size(1, fitted.queries, 2),
            tokens=tokens,
        )
        added_cost = (shared._cost - fitted._cost) * len(samples) / batch_size
        return shared if added_cost <= MAX_SHARING_COST else fitted

    def count_required_slots(self, samples: WindowSet, config: ModelConfig) -> Slots:
        """The sequences and queries that each sample takes of this layout's capacities."""
        return _count_required_slots(samples, config, self.lengths)

    def can_hold(self, samples: WindowSet, config: ModelConfig) -> Bool[np.ndarray, " samples"]:
        """Whether each sample, on its own, fits this layout's capacities."""
        return self.has_slots(self.count_required_slots(samples, config))

    def has_slots(self, required_slots: Slots) -> Bool[np.ndarray, " samples"]:
        """`can_hold`, for the result of `count_required_slots`."""
        return np.asarray((required_slots <= self._capacity_limits).all(axis=1))

    def plan_batches(
        self,
        samples: WindowSet,
        config: ModelConfig,
        tokens: Int[np.ndarray, " samples"],
        required_slots: Slots,
    ) -> Iterator[tuple["Layout", Int[np.ndarray, " batch"]]]:
        """Fills batches in the order of `samples`. An oversized sample gets its own batch."""
        fitting = self.has_slots(required_slots) & (tokens <= self.tokens)
        used_slots = np.cumulative_sum(
            required_slots * fitting[:, None], axis=0, include_initial=True
        )
        # For each start, the index of the first sample that would exceed a limit.
        limits = zip(used_slots.T, self._capacity_limits, strict=True)
        stops = np.min([np.searchsorted(used, used + n, "right") - 1 for used, n in limits], axis=0)
        start = 0
        while start < len(samples):
            span = np.arange(start, min(start + self.samples, stops[start]))
            if fitting[span].any():
                yield self, span[fitting[span]]
            for oversized in span[~fitting[span], None]:
                sample = samples[oversized]
                token_count = tokens[oversized][0]
                yield self._build_single_sample_layout(sample, config, token_count), oversized
            start += len(span)

    def pad_for_devices(self, slices: int, variables: int) -> "Layout":
        """Pads to multiples of `slices`. The last bucket also holds an empty row per variable."""
        *capacities, last = self.capacities
        padded = [round_up_to_multiple(slices, capacity) for capacity in capacities]
        sizes = {
            "samples": round_up_to_multiple(slices, self.samples),
            "capacities": (*padded, round_up_to_multiple(slices, last + variables) - variables),
            "queries": round_up_to_multiple(slices, self.queries),
        }
        return self.model_copy(update=sizes)

    @property
    def _cost(self) -> int:
        return int(np.dot(self.capacities, np.add(self.lengths, 1))) + self.queries

    @property
    def _capacity_limits(self) -> Int[np.ndarray, " columns"]:
        return np.append(compute_offsets(np.array(self.capacities)), self.queries)

    def _build_single_sample_layout(
        self, sample: WindowSet, config: ModelConfig, tokens: int
    ) -> "Layout":
        # Sizes grow geometrically, so that few shapes are compiled.
        longest = compute_sequence_lengths(sample.count_observations(), config).max()
        return Layout(
            samples=1,
            lengths=(_grow_size(self.lengths[0], longest, 2),),
            capacities=(len(sample.table.variables),),
            queries=_grow_size(self.queries, sample.count_rows("queries")[0], 4),
            tokens=_grow_size(self.tokens, tokens, 2),
        )


def estimate_batch_total(
    sizes: Int[np.ndarray, " samples *columns"], batch_size: int, margin: float = 1
) -> Any:
    """Returns the mean sum of `batch_size` random `sizes`, plus `margin` standard deviations."""
    return batch_size * sizes.mean(axis=0) + margin * np.sqrt(batch_size) * sizes.std(axis=0)


def round_up_to_multiple(divisor: int, minimum: int) -> int:
    """The smallest multiple of `divisor` that is at least `minimum`."""
    return minimum + -minimum % divisor


def _grow_size(size: int, needed: int, factor: int) -> int:
    return size if size >= needed else _grow_size(size * factor, needed, factor)


def _count_required_slots(
    samples: WindowSet, config: ModelConfig, lengths: tuple[int, ...]
) -> Slots:
    """Counts the sequences longer than each of `lengths`, the non-empty ones, and the queries.

    A short sequence can use a longer bucket, so only these cumulative counts must fit.
    """
    longer = []
    for chunk in samples.iterate_chunks():
        row_lengths = compute_sequence_lengths(chunk.count_observations(), config)
        counts = [(row_lengths > length).sum(axis=1) for length in (*lengths, 0)]
        longer.append(np.stack(counts, axis=1))
    return np.column_stack([np.concatenate(longer), samples.count_rows("queries")])


def _choose_bucket_lengths(samples: WindowSet, config: ModelConfig) -> tuple[int, ...]:
    histogram = np.zeros(2, int)
    for chunk in samples.iterate_chunks():
        row_lengths = compute_sequence_lengths(chunk.count_observations(), config)
        counts = np.bincount(row_lengths.ravel(), minlength=len(histogram))
        histogram = counts + np.pad(histogram, (0, len(counts) - len(histogram)))
    longest = len(histogram) - 1
    at_most = np.cumsum(histogram)

    def compute_cost(lengths: tuple[int, ...]) -> float:
        sequences = -np.diff(at_most[[*lengths, 0]])
        return float(sequences @ (np.array(lengths) + 1) * (1 + BUCKET_COST * len(lengths)))

    shorter = sorted({int(n) for n in np.geomspace(1, longest, 30)} - {longest}, reverse=True)
    choices = (itertools.combinations(shorter, extra) for extra in range(MAX_BUCKET_COUNT))
    return min(((longest, *rest) for rest in itertools.chain(*choices)), key=compute_cost)
