"""Index arithmetic for flat arrays that hold many runs of different lengths."""

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.runtime.arrays import AnyArray, get_namespace, repeat_indices

# Columns of a flat table, which share its row axis.
RowFloats = Float[np.ndarray, " rows"]
RowIndices = Int[np.ndarray, " rows"]
RowMask = Bool[np.ndarray, " rows"]


def compute_offsets(lengths: Int[AnyArray, " runs"]) -> Int[AnyArray, " offsets"]:
    """The start of each run, followed by the total length."""
    return get_namespace(lengths).cumulative_sum(lengths, include_initial=True)


def expand_ranges(
    start: Int[AnyArray, " runs"], stop: Int[AnyArray, " runs"], capacity: int = 0
) -> tuple[Int[AnyArray, " items"], Int[AnyArray, " items"]]:
    """Every index of every range [start, stop), and the range that it came from.

    JAX extends the last range until there are `capacity` items.
    """
    xp = get_namespace(start)
    lengths = stop - start
    range_index = repeat_indices(lengths, capacity)
    return xp.arange(len(range_index)) + (stop - xp.cumsum(lengths))[range_index], range_index


def find_run_starts(*keys: np.ndarray) -> Int[np.ndarray, " runs"]:
    """The indices at which any of the equally long `keys` differs from its previous item."""
    starts = np.zeros(len(keys[0]), bool)
    starts[:1] = True
    for key in keys:
        starts[1:] |= key[1:] != key[:-1]
    return np.flatnonzero(starts)
