"""Anchors: simple forecasts that the long-context prior mixes, and their recent errors."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import compute_asinh
from mmists_jax.models.priors.features import Features

# An anchor's error is measured on this many of the newest observations.
TEST_LENGTH = 24
# The log error of an anchor that cannot be tested, and the limit of any other.
MAX_LOG_ERROR = 2.5
LOCAL_ANCHOR_COUNT = 7
LOCAL_FEATURE_COUNT = 7
# Past the newest observation, its slope decays over this many sampling intervals.
SLOPE_TIME_CONSTANT = 3


class ScoredAnchors(NamedTuple):
    """Forecasts in the network's values, and the logarithms of their mean errors, in steps."""

    values: Float[Array, "queries anchors"]
    log_errors: Float[Array, " anchors"]


class LocalAnchors(NamedTuple):
    """Forecasts from the observations next to each query, and features of those observations."""

    values: Float[Array, "queries anchors"]
    features: Float[Array, "queries features"]
    previous: Array  # the slot of the last observation before each query


def compute_log_errors(
    residual: Float[Array, "anchors tests"],
    is_tested: Bool[Array, "anchors tests"],
    step: Float[Array, ""],
) -> Float[Array, " anchors"]:
    """Returns each log mean absolute `residual`, which one more test shrinks towards `step`."""
    count = is_tested.sum(axis=1)
    total = jnp.where(is_tested, abs(residual), 0).sum(axis=1)
    log_errors = jnp.log((total / step + 1) / (count + 1)).clip(max=MAX_LOG_ERROR)
    return jnp.where(count > 1, log_errors, MAX_LOG_ERROR)


def score_forecasts(
    linear: Float[Array, "anchors points"],
    is_tested: Bool[Array, "anchors tests"],
    features: Features,
) -> ScoredAnchors:
    """Scores forecasts in the units of `features.linear`, at the tested slots and the queries."""
    tested, values = jnp.split(compute_asinh(linear), [TEST_LENGTH], axis=1)
    residual = features.observations[None, :TEST_LENGTH, 0] - tested
    return ScoredAnchors(values.T, compute_log_errors(residual, is_tested, features.step))


def join_anchors(*parts: ScoredAnchors) -> ScoredAnchors:
    """Concatenates `parts` along the axis of anchors."""
    return ScoredAnchors(*(jnp.concatenate(fields, axis=-1) for fields in zip(*parts, strict=True)))


def compute_local_anchors(
    features: Features, mask: Bool[Array, " length"], interval: Float[Array, ""]
) -> LocalAnchors:
    """Interpolates each query's neighbours. Past the newest observation, both are that one.

    The anchors are the two neighbours, a line and a spline through them, the median of the newest
    three values, the data's 0, and the newest value plus the mean drift.
    """
    time = features.time
    value = features.observations[:, 0]
    oldest = (mask.sum() - 1).clip(min=0)
    later_count = ((time[None] > features.query_time[:, None]) & mask[None]).sum(axis=1)
    is_inside = later_count > 0
    previous = later_count.clip(max=oldest)
    following = (later_count - 1).clip(min=0)
    since = abs(features.query_time - time[previous])
    until = abs(time[following] - features.query_time)
    fraction = since / (since + until + 1e-9)
    difference = value[following] - value[previous]
    line = value[previous] + fraction * difference

    def compute_slope(slot: Array) -> Float[Array, " queries"]:
        older = (slot + 1).clip(max=oldest)
        newer = (slot - 1).clip(min=0)
        return (value[newer] - value[older]) / (time[newer] - time[older] + 1e-3 * interval)

    # The cubic Hermite spline's difference from the line.
    start_slope = compute_slope(previous)
    start_excess = start_slope * (since + until) - difference
    end_excess = compute_slope(following) * (since + until) - difference
    bend = fraction * (1 - fraction) * ((1 - fraction) * start_excess - fraction * end_excess)
    reach = SLOPE_TIME_CONSTANT * interval
    bend = jnp.where(is_inside, bend, -start_slope * reach * jnp.expm1(-since / reach)).clip(-5, 5)

    newest = value[jnp.arange(3).clip(max=oldest)]
    drift = (features.linear[0] - features.linear[oldest]) / (time[0] - time[oldest] + interval)
    anchors = [
        value[previous],
        value[following],
        line,
        line + bend,
        newest.sum() - newest.min() - newest.max(),
        compute_asinh(features.zero.clip(-200, 200)),
        compute_asinh(features.linear[0] + drift * (features.query_time - time[0])),
    ]
    columns = [
        2.0 * is_inside,
        jnp.log(since / interval + 0.05) / 2,
        is_inside * jnp.log(until / interval + 0.05) / 2,
        compute_asinh(difference / features.step),
        is_inside * (2 * fraction - 1),
        line,
        compute_asinh(bend / features.step),
    ]
    values = jnp.stack(jnp.broadcast_arrays(*anchors), axis=1)
    return LocalAnchors(values, jnp.stack(columns, axis=1), previous)
