"""The queries and forecasts of many samples, in parts. Large results are file-backed."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
from jaxtyping import Bool, Int

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.histories import Queries
from mmists_jax.data.samples import PriorForecasts, WindowSet
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import compute_offsets, find_run_starts

T = TypeVar("T", Queries, Forecasts)
SampleMask = Bool[np.ndarray, " samples"]


def split_by_queries(samples: WindowSet) -> list[WindowSet]:
    """Consecutive parts, each with about a chunk of queries."""
    first_query = compute_offsets(samples.count_rows("queries"))[:-1]
    edges = find_run_starts(first_query // chunks.CHUNK_ROW_COUNT)[1:]
    return [dataclasses.replace(samples, windows=x) for x in np.split(samples.windows, edges)]


def gather_all_queries(samples: WindowSet) -> Queries:
    """Returns `samples.gather_queries()`, in file-backed arrays if they are large."""
    return _join_parts(samples, WindowSet.gather_queries)


def compute_in_chunks(samples: WindowSet, compute: Callable[[WindowSet], Forecasts]) -> Forecasts:
    """Returns `compute(samples)`, computed a chunk at a time.

    A forecast's temporaries take about a kilobyte for each query.
    """
    return _join_parts(samples, compute)


def map_forecasts(function: Callable[[Forecasts], Any], forecasts: Forecasts) -> Any:
    """`function(forecasts)`, for a function that maps or filters each query on its own."""
    return chunks.map_chunks(
        lambda *arrays: function(_rebuild(forecasts, iter(arrays))), *_list_arrays(forecasts)
    )


def select_forecasts(forecasts: Forecasts, rows: Int[np.ndarray, " selected"]) -> Forecasts:
    """Returns the forecasts of the queries at `rows`."""
    return _rebuild(forecasts, (array[rows] for array in _list_arrays(forecasts)))


def merge_forecasts(samples: WindowSet, parts: Sequence[tuple[SampleMask, Forecasts]]) -> Forecasts:
    """Returns the forecasts of `samples` in query order, given those of each disjoint mask."""
    if len(parts) == 1:
        return parts[0][1]
    queries = samples.gather_queries()
    order = np.argsort(np.concatenate([np.flatnonzero(mask[queries.sample]) for mask, _ in parts]))
    columns = zip(*(_list_arrays(forecasts) for _, forecasts in parts), strict=True)
    merged = _rebuild(parts[0][1], (np.concatenate(column)[order] for column in columns))
    return dataclasses.replace(merged, queries=queries)


def merge_prior_forecasts(
    samples: WindowSet, parts: Sequence[tuple[SampleMask, WindowSet]]
) -> WindowSet:
    """Returns `samples` with the prior's forecasts, which parts that partition them carry."""
    if len(parts) == 1:
        return dataclasses.replace(parts[0][1], table=samples.table)
    windows = chunks.copy_column(samples.windows)
    priors = [part.prior for _, part in parts if part.prior]
    offsets = compute_offsets(np.array([len(prior.knots) for prior in priors]))
    for (mask, part), offset in zip(parts, offsets, strict=False):
        windows["prior_row"][mask] = offset + part.windows["prior_row"]
    prior = PriorForecasts(*chunks.concatenate_chunks(map(tuple, priors)))
    return dataclasses.replace(samples, windows=windows, prior=prior)


def _join_parts(samples: WindowSet, compute: Callable[[WindowSet], T]) -> T:
    parts: list[WindowSet] = split_by_queries(samples)
    if len(parts) == 1:
        return compute(samples)
    latest: list[T] = []

    def iterate_arrays() -> Iterator[tuple[np.ndarray, ...]]:
        for part, start in zip(parts, compute_offsets(np.array([*map(len, parts)])), strict=False):
            latest[:] = [compute(part)]
            sample, *others = _list_arrays(latest[0])
            yield sample + start, *others

    arrays = chunks.concatenate_chunks(iterate_arrays())
    return _rebuild(latest[0], iter(arrays))


def _list_arrays(value: Queries | Forecasts) -> list[np.ndarray]:
    """Those that it has, in the order of its fields. The first is each query's sample."""
    arrays: list[Any] = []
    for field in vars(value).values():
        arrays += _list_arrays(field) if isinstance(field, Queries) else [field]
    return [array for array in arrays if array is not None]


def _rebuild(template: T, arrays: Iterator[np.ndarray]) -> T:
    """The inverse of `_list_arrays`."""
    fields: dict[str, Any] = {
        name: _rebuild(field, arrays) if isinstance(field, Queries) else next(arrays)
        for name, field in vars(template).items()
        if field is not None
    }
    return type(template)(**fields)
