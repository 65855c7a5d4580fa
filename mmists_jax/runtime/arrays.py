"""The few operations that NumPy and JAX spell differently, so that one function serves both.

A compiled function has fixed shapes. Where a length depends on the data, JAX pads to a `capacity`
and NumPy ignores it. This module does not import JAX.
"""

from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from jaxtyping import Int, Shaped

if TYPE_CHECKING:
    AnyArray: TypeAlias = np.ndarray
else:
    AnyArray = Any  # a NumPy array or a JAX tracer


def get_namespace(array: AnyArray) -> Any:
    """`numpy` or `jax.numpy`."""
    return array.__array_namespace__()


def is_on_host(array: AnyArray) -> bool:
    """Whether `array` is NumPy's, and so may have a shape that depends on the data."""
    return isinstance(array, np.ndarray)


def take_entries(array: AnyArray, indices: Int[AnyArray, "*shape"]) -> AnyArray:
    """`array[indices]`, also for a NumPy constant and traced indices."""
    return get_namespace(indices).asarray(array)[indices]


def pad_rows(array: AnyArray, length: int) -> AnyArray:
    """Appends rows of zeros until there are `length`."""
    xp = get_namespace(array)
    zeros = xp.zeros((length - len(array), *array.shape[1:]), array.dtype)
    return xp.concatenate([array, zeros])


def scatter_rows(values: AnyArray, indices: Int[AnyArray, " rows"], length: int) -> AnyArray:
    """Zeros, with `values` at `indices`. JAX drops the rows whose index is out of range."""
    result = get_namespace(values).zeros((length, *values.shape[1:]), values.dtype)
    if not is_on_host(values):
        return result.at[indices].set(values, mode="drop")
    result[indices] = values
    return result


def repeat_indices(counts: Int[AnyArray, " runs"], capacity: int) -> Int[AnyArray, " items"]:
    """Each index as often as its count. JAX's padding repeats the last index."""
    xp = get_namespace(counts)
    padding = {"total_repeat_length": capacity}
    return xp.repeat(xp.arange(len(counts)), counts, **({} if is_on_host(counts) else padding))


def count_indices(indices: Int[AnyArray, " rows"], length: int) -> Int[AnyArray, " counts"]:
    """`np.bincount`, for `indices` below `length`."""
    keyword = "minlength" if is_on_host(indices) else "length"
    return get_namespace(indices).bincount(indices, **{keyword: length})


def argsort_indices(indices: Int[AnyArray, " rows"], length: int) -> Int[AnyArray, " rows"]:
    """A stable sort of values below `length`. Narrow keys make a radix sort possible, and short."""
    return get_namespace(indices).argsort(indices.astype(np.min_scalar_type(length)), stable=True)


def reduce_runs(
    operation: np.ufunc,
    values: Shaped[AnyArray, " rows *columns"],
    run: Int[AnyArray, " rows"],
    offsets: Int[AnyArray, " offsets"],
) -> Shaped[AnyArray, " runs *columns"]:
    """Folds each run with `np.add`, `np.minimum` or `np.maximum`; 0 for an empty run."""
    xp = get_namespace(values)
    is_filled = offsets[1:] > offsets[:-1]
    result = xp.zeros((len(is_filled), *values.shape[1:]), values.dtype)
    if is_on_host(values):
        result[is_filled] = operation.reduceat(values, offsets[:-1][is_filled])
        return result
    if operation is np.add:
        return result.at[run].add(values, indices_are_sorted=True)
    initial = xp.where(is_filled.reshape(-1, *[1] * (values.ndim - 1)), values[offsets[:-1]], 0)
    return getattr(initial.at[run], operation.__name__[:3])(values, indices_are_sorted=True)
