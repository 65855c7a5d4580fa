"""Packing a batch's histories into the layout's buckets of sequences."""

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.config import ModelConfig
from mmists_jax.data.histories import Histories
from mmists_jax.models.mmists.batching.layout import Layout, compute_sequence_lengths
from mmists_jax.models.mmists.inputs import Sequences
from mmists_jax.runtime.arrays import (
    AnyArray,
    argsort_indices,
    get_namespace,
    scatter_rows,
    take_entries,
)
from mmists_jax.runtime.ragged import compute_offsets


def fill_buckets(
    history: Histories,
    time: Float[AnyArray, " rows"],
    observed: Float[AnyArray, "rows features"],
    layout: Layout,
    config: ModelConfig,
) -> tuple[tuple[Sequences, ...], Int[AnyArray, "batch variables"]]:
    """The buckets and each history's slot in them. Slots are assigned by decreasing length.

    Rows of samples past `layout.samples` are padding, and are dropped.
    """
    xp = get_namespace(time)
    variables = history.counts.shape[1]
    patch = config.patch
    counts = history.counts[: layout.samples].ravel()
    # A variable with no history is the same in every sample, so the last bucket ends with one
    # empty sequence for each variable.
    capacities = np.array(layout.capacities)
    capacities[-1] += variables
    cells = xp.arange(len(counts))
    slot_count = int(capacities.sum())
    shortfall = layout.lengths[0] - compute_sequence_lengths(counts, config)
    rank = scatter_rows(cells, argsort_indices(shortfall, layout.lengths[0]), len(cells))
    slot = xp.where(counts > 0, rank, slot_count - variables + cells % variables)
    variable = scatter_rows((cells % variables).astype(np.int32), slot, slot_count)

    # Observations are laid out newest first, so that only the oldest token is partly filled.
    starts = compute_offsets(np.repeat(layout.lengths, capacities))
    size = int(starts[-1]) * patch
    ends = take_entries(starts, slot) * patch + counts - 1
    position = xp.where(history.cell < len(cells), ends[history.cell] - history.position, size)
    times, mask, values = (
        scatter_rows(x, position, size) for x in (time, xp.ones(len(time), bool), observed)
    )
    per_token = times[::patch], mask[::patch], values.reshape(starts[-1], -1)

    edges = compute_offsets(capacities)
    buckets = []
    for first, stop, length in zip(edges[:-1], edges[1:], layout.lengths, strict=True):
        if stop > first:
            token_rows = slice(starts[first], starts[stop])
            arrays = (x[token_rows].reshape(stop - first, length, *x.shape[1:]) for x in per_token)
            buckets.append(Sequences(variable[first:stop], *arrays))
    return tuple(buckets), slot.astype(np.int32).reshape(layout.samples, variables)
