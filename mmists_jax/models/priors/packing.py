"""Ragged histories and queries as the prior's fixed-shape inputs."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.histories import Histories
from mmists_jax.models.priors.series import MAX_HISTORY_LENGTH, Series
from mmists_jax.models.priors.statistics import unpack_statistics
from mmists_jax.runtime.ragged import compute_offsets, expand_ranges

# (series, history length, queries). They do not depend on the table, so compiled programs are
# shared between tables. A series with more queries takes several rows.
SHAPES = ((128, 16, 4), (64, 48, 12), (32, 96, 24), (32, MAX_HISTORY_LENGTH, 24))
# Series are padded to a longer shape that is in use, unless that adds more history slots than
# this, which take as long to compute as another shape takes to compile.
COMPILATION_SLOT_COUNT = 600_000


class PackedSeries(NamedTuple):
    """A value in the data's units is `offset + unit * (its value in series)`."""

    series: Series
    query: Int[np.ndarray, "rows queries"]  # the index of each query; -1 for padding
    offset: Float[np.ndarray, " rows"]
    unit: Float[np.ndarray, " rows"]


def pack_series(
    history: Histories,
    cell: Int[np.ndarray, " series"],
    query_series: Int[np.ndarray, " queries"],
    query_time: Float[np.ndarray, " queries"],
    statistics: Float[np.ndarray, "series columns"],
    zero: Float[np.ndarray, " series"],
    frequency: Float[np.ndarray, " 3"],
) -> Iterator[PackedSeries]:
    """Yields batches of the series `cell` of `history`. Times are in history lengths."""
    counts, order = history.counts.ravel()[cell], np.argsort(query_series, kind="stable")
    offsets = compute_offsets(np.bincount(query_series))
    shape_index = np.searchsorted([length for _, length, _ in SHAPES[:-1]], counts)
    for index in range(len(SHAPES) - 1):
        is_shape, longer = shape_index == index, shape_index[shape_index > index]
        target = longer.min() if len(longer) else index
        if is_shape.sum() * (SHAPES[target][1] - SHAPES[index][1]) < COMPILATION_SLOT_COUNT:
            shape_index[is_shape] = target
    time, value = np.append(history.time, 0), np.append(history.value, 0)
    for index, (row_count, length, query_count) in enumerate(SHAPES):
        part_counts = -(-np.diff(offsets) // query_count) * (shape_index == index)
        part, series = expand_ranges(np.zeros_like(part_counts), part_counts)
        for start in range(0, len(series), row_count):
            rows = np.arange(start, start + row_count)
            is_real, rows = rows < len(series), rows.clip(max=len(series) - 1)
            owner = series[rows]
            slots = (offsets[owner] + part[rows] * query_count)[:, None] + np.arange(query_count)
            query = order[np.minimum(slots, offsets[owner + 1, None] - 1)]
            rank = _select_ranks(counts[owner], length)
            mask = rank < counts[owner, None]
            source = np.where(mask, history.offsets[cell[owner] + 1, None] - 1 - rank, -1)

            # Shifted and scaled in float64, so that float32 resolves any data's changes.
            table = unpack_statistics(statistics[owner])
            offset = np.where(mask[:, 0], value[source[:, 0]], table.quantiles[:, 2])
            shifted = (value[source] - offset[:, None]) * mask
            unit = np.maximum(abs(shifted).max(axis=1), table.deviation)
            unit = np.where(unit > 0, unit, np.where(offset != 0, abs(offset), 1))
            packed = Series(
                time=time[source],
                value=shifted / unit[:, None],
                mask=mask,
                query_time=query_time[query],
                frequency=np.tile(frequency, (row_count, 1)),
                zero=(zero[owner] - offset) / unit,
                table=table._replace(
                    quantiles=(table.quantiles - offset[:, None]) / unit[:, None],
                    deviation=table.deviation / unit,
                    step=table.step / unit,
                ),
            )
            packed = jax.tree.map(_to_single_precision, packed)
            is_used = is_real[:, None] & (slots < offsets[owner + 1, None])
            yield PackedSeries(packed, np.where(is_used, query, -1), offset, unit)


def _to_single_precision(array: np.ndarray) -> np.ndarray:
    return array if array.dtype == bool else array.clip(-1e12, 1e12).astype(np.float32)


def _select_ranks(counts: Int[np.ndarray, " rows"], length: int) -> Int[np.ndarray, "rows length"]:
    """Ranks count from the newest observation. The older half of the slots subsamples evenly."""
    rank, half = np.arange(length)[None], length // 2
    stride = np.maximum(1, (counts[:, None] - half) / half)
    return np.where(rank < half, rank, half + ((rank - half) * stride).astype(int))
