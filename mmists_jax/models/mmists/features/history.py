"""The model's input features for standardised histories."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.config import ModelConfig
from mmists_jax.data.histories import Histories, compute_asinh
from mmists_jax.data.series_scaling import SeriesScales
from mmists_jax.data.task import Task
from mmists_jax.runtime.arrays import (
    AnyArray,
    count_indices,
    get_namespace,
    is_on_host,
    reduce_runs,
    repeat_indices,
    take_entries,
)
from mmists_jax.runtime.ragged import compute_offsets

# Values are clipped to median ± CLIP_FACTOR * max(1, |median|).
CLIP_FACTOR = 30
# The time scales of the recency-weighted means, as fractions of the history.
DECAY_TIME_SCALES = (0.05, 0.15, 0.4)

VariableFloats = Float[AnyArray, " variables"]


class Summary(NamedTuple):
    """The features of each whole history. The gate reads `statistics`."""

    statistics: Float[AnyArray, "samples variables 4"]
    features: Float[AnyArray, "samples variables features"]
    anchors: Float[AnyArray, "samples variables anchors"]  # base levels of a forecast
    median: Float[AnyArray, "samples variables"]


def standardise_histories(raw: Histories, task: Task, scales: SeriesScales) -> Histories:
    """Values in their series' units, and times divided by `task.history`, from -1 to 0."""
    standardised = task.scaling.standardise_values(raw.value, raw.variable)
    value = scales.to_series_units(standardised, raw.cell)
    time = (raw.time / task.history).astype(np.float32)
    return Histories(raw.counts, raw.cell, time, value.astype(np.float32))


def summarise_histories(
    history: Histories, scales: SeriesScales, resolution_factor: VariableFloats, config: ModelConfig
) -> Summary:
    """Without `config.extra_features`, the result's `features` and `anchors` have no columns."""
    xp = get_namespace(history.value)
    resolution_factor = resolution_factor[None]
    median = history.compute_medians(history.value)
    limit = CLIP_FACTOR * xp.maximum(1, abs(median)).ravel()[history.cell]
    middle = median.ravel()[history.cell]
    x = history.value.clip(middle - limit, middle + limit)
    mean = history.compute_means(x)
    deviation = x - mean.ravel()[history.cell]
    spread = xp.sqrt(history.compute_means(deviation**2))
    statistics = [
        _encode_level(mean, scales),
        _scale_difference(spread, resolution_factor),
        history.missing_rate,
        xp.log1p(history.counts) / 2,
    ]
    if not config.extra_features:
        empty = xp.zeros((*mean.shape, 0), np.float32)
        return Summary(_stack_columns(statistics), empty, empty, median)

    last = history.get_last_values(x)
    last_time = history.get_last_values(history.time)
    age = last_time.ravel()[history.cell] - history.time
    recent = []
    for time_scale in DECAY_TIME_SCALES:
        weight = xp.exp(-age / time_scale)
        total_weight = history.reduce_cells(np.add, weight).clip(min=1)
        recent.append(history.reduce_cells(np.add, weight * x) / total_weight)
    anchors = [last, *recent, mean, median]
    extremes = [history.reduce_cells(np.minimum, x), history.reduce_cells(np.maximum, x)]
    compared_levels = [last, recent[0], recent[2], mean, median, *extremes]
    features = [
        *statistics,
        history.counts > 0,
        _encode_level(last, scales),
        _encode_level(recent[1], scales),
        xp.sqrt(-last_time.clip(max=0)) * 2,
        _scale_difference(history.get_last_values(history.compute_steps(x)), resolution_factor),
        _scale_difference(history.compute_means(abs(history.compute_steps(x))), resolution_factor),
        *(_scale_difference(level - recent[1], resolution_factor) for level in compared_levels),
    ]
    if config.series_scaling:
        features += [xp.log(scales.scale) / 2, compute_asinh(scales.center / scales.scale)]
    stacked_statistics = _stack_columns(statistics)
    return Summary(stacked_statistics, _stack_columns(features), _stack_columns(anchors), median)


def compute_observation_features(
    history: Histories,
    summary: Summary,
    scales: SeriesScales,
    resolution_factor: VariableFloats,
    extra: bool,
) -> Float[AnyArray, "rows features"]:
    """[x, m], and with `extra` the deviation from the recent level, the step and the age."""
    xp = get_namespace(history.value)
    columns = [_encode_level(history.value, scales, history.cell), xp.ones_like(history.value)]
    if extra:
        level = summary.anchors[..., 2].ravel()[history.cell]
        row_resolution = take_entries(resolution_factor, history.variable)
        columns += [
            _scale_difference(history.value - level, row_resolution),
            _scale_difference(history.compute_steps(history.value), row_resolution),
            2 * history.time + 1,
        ]
    return _stack_columns(columns)


def downsample_histories(history: Histories, max_point_count: int | None) -> Histories:
    """Averages neighbouring observations until no history exceeds `max_point_count`."""
    if max_point_count is None:
        return history
    if is_on_host(history.counts) and history.counts.max(initial=0) <= max_point_count:
        return history
    counts = history.counts.clip(max=max_point_count)
    group = history.position * counts.ravel()[history.cell] // history.counts.ravel()[history.cell]
    point = compute_offsets(counts.ravel())[history.cell] + group
    cell = repeat_indices(counts.ravel(), len(point))
    sizes = count_indices(point, len(cell))
    time, value = (
        reduce_runs(np.add, x, point, compute_offsets(sizes)) / sizes.clip(min=1).astype(x.dtype)
        for x in (history.time, history.value)
    )
    return Histories(counts, cell, time, value)


def _encode_level(
    value: Float[AnyArray, "*shape"],
    scales: SeriesScales,
    cell: Int[AnyArray, "*shape"] | None = None,
) -> Float[AnyArray, "*shape"]:
    """A level relative to the whole table, for each cell or for each row's `cell`."""
    center, scale = (part.astype(np.float32) for part in scales)
    if cell is not None:
        center = center.ravel()[cell]
        scale = scale.ravel()[cell]
    return compute_asinh((center + scale * value).clip(-1e12, 1e12))


def _scale_difference(difference: AnyArray, resolution_factor: AnyArray) -> AnyArray:
    """Scales up differences within a history, which are small relative to a variable's spread."""
    return compute_asinh(4 * difference / resolution_factor.astype(np.float32))


def _stack_columns(columns: list[AnyArray]) -> AnyArray:
    return get_namespace(columns[0]).stack(columns, axis=-1, dtype=np.float32)
