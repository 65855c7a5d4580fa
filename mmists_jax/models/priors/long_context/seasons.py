"""Seasonal anchors: means of the observations at a point's phase in other periods."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mmists_jax.models.layers import compute_asinh
from mmists_jax.models.priors.features import Features
from mmists_jax.models.priors.long_context.anchors import (
    TEST_LENGTH,
    ScoredAnchors,
    compute_log_errors,
    join_anchors,
    score_forecasts,
)

CYCLE_COUNT = 4
# Each cycle has a mean that forgets over each of these numbers of periods.
PERIOD_DECAYS = np.array([0.4, 4], np.float32)
MEAN_COUNT = CYCLE_COUNT * len(PERIOD_DECAYS)
SEASONAL_ANCHOR_COUNT = 5 * MEAN_COUNT
SEASONAL_FEATURE_COUNT = MEAN_COUNT + 2 * CYCLE_COUNT
# In squared bandwidths. At this difference of phase, an observation has a tenth of the weight.
MAX_MISMATCH = 1.1544
# In periods. Regular data have lags of exactly half a period, which rounding must not divide.
MIN_LAG = 0.5003
# Linear values are limited to this. Far above 0, their logarithm is nearly linear.
MAX_LINEAR_VALUE = 1e3
ADDITIVE_HEIGHT = 1e5
# In linear values. It keeps a constant history from counting as an exact pattern.
MIN_PATTERN_DEVIATION = 0.02


class Pattern(NamedTuple):
    """At each query, the seasonal mean of the cycle that has repeated most exactly."""

    mean: Float[Array, " queries"]
    # These two are in the units of `Features.linear`.
    deviation: Float[Array, " queries"]  # of a value from `mean`, if the pattern holds
    # It is larger if the pattern is untested, or just failed.
    log_variance: Float[Array, " queries"]


class Seasons(NamedTuple):
    """The seasonal anchors, and each query's features of them."""

    anchors: ScoredAnchors
    features: Float[Array, "queries features"]
    pattern: Pattern


def forecast_seasons(
    features: Features,
    mask: Bool[Array, " length"],
    interval: Float[Array, ""],
    effect: Float[Array, " length"],
    query_effect: Float[Array, " queries"],
) -> Seasons:
    """Returns five anchors for each cycle and decay.

    They are the mean itself; shifted by its mean residual, and by its newest residual; and
    continued with an additive, and with a multiplicative trend.

    Args:
        features: Of the series.
        mask: Which slots hold observations.
        interval: The recent sampling interval, in the unit of `features.time`.
        effect: Of the covariates, in the units of `features.linear`. The trends exclude it.
        query_effect: The same, at the queries.
    """
    value = features.observations[:, 0]
    adjusted = (features.linear - effect).clip(-MAX_LINEAR_VALUE, MAX_LINEAR_VALUE) * mask
    is_positive = adjusted.min() > 0.999 * features.zero
    height = jnp.where(is_positive, -features.zero, ADDITIVE_HEIGHT).clip(1e-6, ADDITIVE_HEIGHT)
    heights = jnp.array([ADDITIVE_HEIGHT, height])[:, None]
    logs = heights * jnp.log1p(adjusted[None] / heights)

    point_time = jnp.concatenate([features.time[:TEST_LENGTH], features.query_time])
    weights = _compute_phase_weights(point_time, features, mask, interval)
    columns = jnp.stack([jnp.ones_like(value), value, value**2, features.time, *logs, logs[0] ** 2])
    sums = jnp.einsum("mpk,kc->mpc", weights, columns.T, precision="highest").transpose(2, 0, 1)
    is_known = sums[0] > 1e-25
    # Of the value, its square, the time, the two logarithms, and the additive one's square.
    moments = sums[1:] / sums[:1].clip(min=1e-25)
    means = jnp.where(is_known, moments[0], value[0])
    is_tested = is_known[:, :TEST_LENGTH] & mask[None, :TEST_LENGTH]
    shifted = _shift_means(means, is_tested, features)

    lag = point_time[None] - moments[2]
    residual = (logs[:, None, :TEST_LENGTH] - moments[3:5, :, :TEST_LENGTH]) * is_tested[None]
    drift = residual.sum(axis=2) / ((lag[:, :TEST_LENGTH] * is_tested).sum(axis=1) + 1e-6)[None]
    growth = (moments[3:5] + drift[..., None] * lag[None]) / heights[..., None]
    point_effect = jnp.concatenate([effect[:TEST_LENGTH], query_effect])
    trends = heights[..., None] * jnp.expm1(growth.clip(-8, 8)) + point_effect[None, None]
    trends = jnp.where(is_known[None], trends, features.linear[0]).reshape(2 * MEAN_COUNT, -1)
    continued = score_forecasts(trends, jnp.tile(is_tested, (2, 1)), features)

    # Of the slowly decaying means: how many observations they rest on, and how those scatter.
    slow = np.s_[CYCLE_COUNT:, TEST_LENGTH:]
    deviation = jnp.sqrt((moments[1] - moments[0] ** 2)[slow].clip(min=0))
    corrected = shifted.values[:, MEAN_COUNT : 2 * MEAN_COUNT]
    query_features = [
        compute_asinh((corrected - value[0]) / features.step) / 2,
        jnp.log(sums[0][slow] + 1e-3).T / 4,
        (is_known[slow] * jnp.log(deviation / features.step + 0.03)).T / 2,
    ]
    misfit = features.linear[None, :TEST_LENGTH] - jnp.sinh(means[CYCLE_COUNT:, :TEST_LENGTH])
    # A trend, or a covariate's effect, moves the additive forecast away from the mean.
    departure = trends[:MEAN_COUNT][slow] - jnp.sinh(means[slow])
    scatter = (moments[5] - moments[3] ** 2)[slow].clip(min=0) + departure**2
    pattern = _select_pattern(means[slow], scatter, sums[0][slow], misfit, is_tested[CYCLE_COUNT:])
    return Seasons(join_anchors(shifted, continued), jnp.hstack(query_features), pattern)


def _select_pattern(
    mean: Float[Array, "cycles queries"],
    scatter: Float[Array, "cycles queries"],
    total_weight: Float[Array, "cycles queries"],
    residual: Float[Array, "cycles tests"],
    is_tested: Bool[Array, "cycles tests"],
) -> Pattern:
    """Prefers the cycle with the least scatter at the query's phase and the least recent error."""
    squares = residual**2 * is_tested
    test_count = is_tested.sum(axis=1, keepdims=True)
    error = squares.sum(axis=1, keepdims=True) / test_count.clip(min=1) + MIN_PATTERN_DEVIATION**2
    # One observation at a phase, or a few tests, show no pattern.
    evidence = ((total_weight - 1) / 0.3).clip(0, 1) * ((test_count - 2) / 4).clip(0, 1)
    deviation = jnp.sqrt(scatter + error)
    # With no evidence, the variance exceeds any squared distance, even a gross outlier's.
    log_variance = jnp.log(scatter + error + squares[:, :1] / 2) - 2 * jnp.log(evidence + 1e-20)
    weights = jax.nn.softmax(-4 * log_variance, axis=0)
    return Pattern(*((weights * x).sum(axis=0) for x in (mean, deviation, log_variance)))


def _compute_phase_weights(
    point_time: Float[Array, " points"],
    features: Features,
    mask: Bool[Array, " length"],
    interval: Float[Array, ""],
) -> Float[Array, "means points length"]:
    """Weights the observations by their agreement with each point's phase, and by their age."""
    lag = point_time[:, None] - features.time[None]
    # A query inside the history may use later periods too.
    lag = jnp.where(np.arange(len(lag))[:, None] < TEST_LENGTH, lag, abs(lag))
    lag = lag[None] * features.frequency[:, None, None]
    bandwidth = (0.2 * interval * features.frequency).clip(5e-4, 0.04)[:, None, None]
    mismatch = ((lag - jnp.round(lag)) * (1 / bandwidth)) ** 2
    is_usable = mask[None, None] & (lag > MIN_LAG)
    # Ages count from the nearest period that has an observation at the point's phase.
    is_match = is_usable & (mismatch < MAX_MISMATCH)
    nearest = jnp.where(is_match, lag, jnp.inf).min(axis=2, keepdims=True)
    age = (lag - jnp.where(jnp.isfinite(nearest), nearest, 0)).clip(0, 12)
    decay = jnp.exp(age[None] * (-1 / PERIOD_DECAYS[:, None, None, None]))
    weights = jnp.where(is_usable[None], decay, 0) / (1 + mismatch[None]) ** 3
    return weights.reshape(MEAN_COUNT, len(point_time), -1)


def _shift_means(
    means: Float[Array, "means points"], is_tested: Bool[Array, "means tests"], features: Features
) -> ScoredAnchors:
    """Returns the means, then those shifted by their mean residual, then by their newest one."""
    tested, values = jnp.split(means, [TEST_LENGTH], axis=1)
    residual = (features.observations[None, :TEST_LENGTH, 0] - tested) * is_tested
    bias = residual.sum(axis=1, keepdims=True) / is_tested.sum(axis=1, keepdims=True).clip(min=1)
    errors = jnp.concatenate([residual, residual - bias, jnp.diff(residual, axis=1, append=bias)])
    return ScoredAnchors(
        jnp.concatenate([values, values + bias, values + residual[:, :1]]).T,
        compute_log_errors(errors, jnp.tile(is_tested, (3, 1)), features.step),
    )
