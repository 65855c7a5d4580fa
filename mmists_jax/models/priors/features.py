"""The features that both priors use. They are invariant to the units of values and times."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mmists_jax.models.layers import compute_asinh
from mmists_jax.models.priors.cycles import find_cycles
from mmists_jax.models.priors.series import Series
from mmists_jax.runtime.devices import Tensor

OBSERVATION_FEATURE_COUNT = 12
QUERY_FEATURE_COUNT = 16
SERIES_FEATURE_COUNT = 41
ANCHOR_COUNT = 9
# The recency-weighted means forget over this many observations.
DECAY_LENGTHS = np.array([1.5, 5, 20], np.float32)
# The table's typical step counts as this many observations in the series' scale.
TABLE_SCALE_WEIGHT = 1.5


class Features(NamedTuple):
    """The network's values are `asinh((value - center) / scale)`."""

    center: Float[Array, ""]
    scale: Float[Array, ""]
    linear: Float[Array, " length"]  # `(value - center) / scale`; 0 for padding
    zero: Float[Array, ""]  # the data's 0, in the units of `linear`
    time_unit: Float[Array, ""]  # of `time`, in the unit of the series' times
    step: Float[Array, ""]  # the mean absolute change of the network's values
    frequency: Float[Array, " 4"]
    time: Float[Array, " length"]
    query_time: Float[Array, " queries"]
    observations: Float[Array, "length observation_features"]  # the first column is the value
    queries: Float[Array, "queries query_features"]
    series: Float[Array, " series_features"]
    anchors: Float[Array, "queries anchors"]  # simple forecasts, which the network mixes


def compute_center_and_scale(series: Series) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """Returns the median, and a winsorised deviation that is shrunk towards the table's step."""
    table = series.table
    count = series.mask.sum()
    ordered = jnp.sort(jnp.where(series.mask, series.value, jnp.inf))
    median = (ordered[(count - 1) // 2] + ordered[count // 2]) / 2
    center = jnp.where(count > 0, median, table.quantiles[2])
    magnitude = abs(center - series.zero)
    deviations = jnp.abs(series.value - center) * series.mask
    observed = jnp.array(jnp.inf)
    for _ in range(3):
        observed = deviations.clip(max=6 * observed).sum() / count.clip(min=1)

    fallback = jnp.where(magnitude > 0, 0.1 * magnitude, 1)
    expected = jnp.where(table.deviation > 0, table.deviation, fallback)
    expected = jnp.where((table.step > 0) & (count > 0), table.step, expected)
    # Among positive series of very different sizes, a small one has a small scale.
    is_positive = (table.quantiles[0] >= series.zero) & (center > series.zero) & (count > 0)
    expected = jnp.where(is_positive, jnp.minimum(expected, magnitude), expected)
    # Winsorising leaves nothing of a history that is constant apart from a few values.
    plain = deviations.sum() / count.clip(min=1)
    observed = jnp.maximum(observed, jnp.minimum(plain, 0.5 * expected))
    observed = jnp.where(observed > 0, 1.3 * observed, 0.5 * expected)
    weight = TABLE_SCALE_WEIGHT / (TABLE_SCALE_WEIGHT + (count - 1).clip(min=0))
    return center, expected**weight * observed ** (1 - weight)


def compute_features(series: Series, max_frequency: float) -> Features:
    """Cycles are searched up to `max_frequency`, in cycles per span of the observations."""
    center, scale = compute_center_and_scale(series)
    mask = jnp.asarray(series.mask)
    table = series.table
    count = mask.sum()
    rank = jnp.arange(len(mask))
    weight = mask / count.clip(min=1)
    # The unit of time is near the observed span, as the history length is the user's choice.
    span = -jnp.min(series.time * mask)
    unit = span + (1 - span) / (1 + count)
    time = series.time * mask / unit
    query_time = jnp.asarray(series.query_time) / unit

    linear = ((series.value - center) / scale).clip(-1e6, 1e6) * mask
    zero = (series.zero - center) / scale
    x = compute_asinh(linear)
    has_previous = rank < count - 1
    has_two_previous = rank < count - 2
    gap = ((time - jnp.roll(time, -1)) * has_previous).clip(min=1e-6)
    mean_gap = jnp.where(count > 1, _compute_masked_mean(gap, has_previous), 0.5)
    change = (x - jnp.roll(x, -1)) * has_previous
    step = jnp.where(count > 1, _compute_masked_mean(abs(change), has_previous), 1) + 0.01
    # The error of extrapolating the two previous observations shows how smooth the series is.
    continued = jnp.roll(change, -1) * (gap / jnp.roll(gap, -1)).clip(max=4)
    curvature = (change - continued) * has_two_previous
    is_repeat = (series.value == jnp.roll(series.value, -1)) & has_previous
    is_zero = (series.value == series.zero) & mask
    frequency, power = find_cycles(time, x, weight, unit * series.frequency, max_frequency)

    observations = [
        x,
        mask,
        change,
        compute_asinh(change / step),
        compute_asinh(curvature / step),
        compute_asinh((x - x[0]) / step) / 2,
        is_repeat,
        is_zero,
        has_previous * jnp.log(gap / mean_gap + 0.02),
        2 * time + 1,
        jnp.log(time[0] - time + 0.3 * mean_gap) / 2 + 1,
        jnp.log1p(rank) / 2 - 1,
    ]
    table_quantiles = compute_asinh((jnp.asarray(table.quantiles) - center) / scale)
    lead = query_time - time[0]
    anchors = _compute_anchors(time, linear, mask, zero, lead, table_quantiles[2])
    queries = [
        compute_asinh(query_time),
        jnp.log(lead + 1e-3) / 2 + 0.5,
        jnp.log(lead / mean_gap + 0.05) / 2,
        jnp.exp(-lead / mean_gap),
        jnp.log(lead * unit / jnp.where(table.gap > 0, table.gap, 1) + 0.05) / 2,
        jnp.log(query_time * unit + 0.01) / 2 + 1,
        *compute_asinh((anchors[:, 1:] - x[0]) / step).T / 2,
        anchors[:, -1],
        anchors[:, -2],
    ]
    minimum = jnp.min(jnp.where(mask, linear, jnp.inf))
    summary = [
        count == 0,
        count == 1,
        jnp.log1p(count) / 2 - 1,
        jnp.log(unit) / 2,
        jnp.log(1e-3 - time[0]) / 3 + 1,
        x[0],
        *anchors[0, 3:6],
        jnp.log(step),
        jnp.log(_compute_masked_mean(abs(curvature), has_two_previous) / step + 0.03) * (count > 2),
        _compute_masked_mean(change, has_previous) / step,
        _compute_masked_mean(is_repeat, has_previous),
        _compute_masked_mean(is_zero, mask),
        compute_asinh(zero.clip(-200, 200)) / 2,
        (minimum >= zero) & (table.quantiles[0] >= series.zero),
        compute_asinh(jnp.where(count > 0, minimum, 0)) / 2,
        jnp.max(x) / 2,
        *table_quantiles / 2,
        compute_asinh((center - table.quantiles[2]) / (table.deviation + 1e-3 * scale)),
        jnp.log((table.deviation / scale).clip(0.01, 1e3)) / 2,
        jnp.log((table.step / scale).clip(0.01, 1e3)) / 2,
        jnp.log((table.step / (table.deviation + 1e-3 * scale)).clip(0.01, 10)),
        *2 * jnp.asarray(table.dynamics).clip(-1, 1),
        jnp.log(jnp.where(table.gap > 0, table.gap / (mean_gap * unit), 1).clip(0.02, 50)) / 2,
        jnp.log(((table.row_count + 1) / (count + 1)).clip(1, 20)) / 2,
        jnp.log1p(jnp.minimum(table.row_count, 60)) / 4,
        *2 * power,
        *jnp.log1p(frequency.clip(max=1e3)) / 2,
    ]
    return Features(
        center,
        scale,
        linear,
        zero,
        unit,
        step,
        frequency,
        time,
        query_time,
        jnp.where(mask[:, None], jnp.stack(observations, axis=1, dtype=jnp.float32), 0),
        jnp.stack(queries, axis=1),
        jnp.array(summary, jnp.float32),
        anchors,
    )


def _compute_anchors(
    time: Float[Array, " length"],
    linear: Float[Array, " length"],
    mask: Tensor,
    zero: Float[Array, ""],
    lead: Float[Array, " queries"],
    table_median: Float[Array, ""],
) -> Float[Array, "queries anchors"]:
    """The last value, two medians, recency-weighted means, and linear and exponential trends."""
    weights = jnp.exp(-np.arange(len(time))[None] / DECAY_LENGTHS[:, None]) * mask[None]
    weights /= weights.sum(axis=1, keepdims=True).clip(min=1e-9)
    centered = time[None] - (weights * time[None]).sum(axis=1, keepdims=True)
    regression = weights * centered / ((weights * centered**2).sum(axis=1, keepdims=True) + 1e-7)
    x = compute_asinh(linear)
    height = (linear - zero).clip(1e-4, 1e6)
    fast, slow, _ = (regression * linear[None]).sum(axis=1)
    growth = (regression[0] * jnp.log(height / height[0])).sum() * (linear[0] > zero)
    trends = [
        linear[0] + height[0] * jnp.expm1((growth * lead).clip(-8, 3)),
        linear[0] + fast * lead,
        (weights[1] * linear).sum() + slow * (lead + centered[1, 0]),
    ]
    levels = [x[0], jnp.zeros(()), table_median, *(weights * x[None]).sum(axis=1)]
    return jnp.stack(jnp.broadcast_arrays(*levels, *map(compute_asinh, trends)), axis=1)


def _compute_masked_mean(values: Tensor, mask: Tensor) -> Float[Array, ""]:
    return jnp.where(mask, values, 0).sum() / jnp.maximum(mask.sum(), 1)
