"""A context as the long-context prior's features, which extend those that both priors use."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float

from mmists_jax.models.layers import compute_asinh
from mmists_jax.models.priors import features as shared
from mmists_jax.models.priors.long_context.anchors import (
    LOCAL_ANCHOR_COUNT,
    LOCAL_FEATURE_COUNT,
    ScoredAnchors,
    compute_local_anchors,
    join_anchors,
)
from mmists_jax.models.priors.long_context.context import Context
from mmists_jax.models.priors.long_context.regression import (
    REGRESSION_ANCHOR_COUNT,
    REGRESSION_SUMMARY_COUNT,
    Regression,
    regress_on_covariates,
)
from mmists_jax.models.priors.long_context.seasons import (
    SEASONAL_ANCHOR_COUNT,
    SEASONAL_FEATURE_COUNT,
    Pattern,
    forecast_seasons,
)

OBSERVATION_FEATURE_COUNT = shared.OBSERVATION_FEATURE_COUNT + 4
QUERY_FEATURE_COUNT = shared.QUERY_FEATURE_COUNT + LOCAL_FEATURE_COUNT + 4 + SEASONAL_FEATURE_COUNT
SCORED_ANCHOR_COUNT = SEASONAL_ANCHOR_COUNT + REGRESSION_ANCHOR_COUNT
SERIES_FEATURE_COUNT = shared.SERIES_FEATURE_COUNT + REGRESSION_SUMMARY_COUNT + 4
ANCHOR_COUNT = shared.ANCHOR_COUNT + LOCAL_ANCHOR_COUNT
# In cycles per span of the observations.
MAX_SEARCHED_FREQUENCY = 130.0
# The recent sampling interval is the mean of this many gaps.
RECENT_GAP_COUNT = 15


class ContextFeatures(NamedTuple):
    """`base` has the shared features, with further columns and anchors appended."""

    base: shared.Features
    interval: Float[Array, ""]  # the recent sampling interval, in the unit of `base.time`
    scored_anchors: ScoredAnchors
    pattern: Pattern
    regression: Regression
    fit_change: Float[Array, "queries 2"]  # of each regression, since the previous observation


def compute_context_features(context: Context) -> ContextFeatures:
    """Computes all of the network's inputs for one series. They involve no parameter."""
    series = context.series
    mask = jnp.asarray(series.mask)
    max_frequency = min(len(mask) / 2 + 1, MAX_SEARCHED_FREQUENCY)
    # The shared features describe a query inside the history as one at the origin.
    at_origin = series._replace(query_time=series.query_time.clip(min=0))
    base = shared.compute_features(at_origin, max_frequency)
    base = base._replace(query_time=jnp.asarray(series.query_time) / base.time_unit)
    count = mask.sum()
    gap_count = (count - 1).clip(0, RECENT_GAP_COUNT)
    interval = (base.time[0] - base.time[gap_count]) / gap_count.clip(min=1)
    interval = jnp.where(gap_count > 0, interval, 0.5) + 1e-5

    local = compute_local_anchors(base, mask, interval)
    regression = regress_on_covariates(context, base)
    seasons = forecast_seasons(base, mask, interval, regression.effect, regression.query_effect)
    fit_change = regression.query_fit - regression.fit[local.previous]

    parts = jnp.hstack([regression.fit, base.observations[:, :1] - regression.fit])
    observations = compute_asinh((parts - parts[:1]) / base.step) / 2 * mask[:, None]
    queries = [
        local.features,
        regression.log_leverage,
        compute_asinh(fit_change / base.step),
        seasons.features,
    ]
    preceding_gap = context.preceding_gap / base.time_unit
    sampling = [
        jnp.log(interval) / 3 + 1,
        jnp.log(interval * (count + 1)) / 2,
        2 * preceding_gap / (preceding_gap + 3 * interval),
        2 * preceding_gap / (preceding_gap + 3),
    ]
    base = base._replace(
        observations=jnp.hstack([base.observations, observations]),
        queries=jnp.hstack([base.queries, *queries]),
        series=jnp.hstack([base.series, regression.summary, *sampling]),
        anchors=jnp.hstack([base.anchors, local.values]),
    )
    scored_anchors = join_anchors(seasons.anchors, regression.anchors)
    return ContextFeatures(base, interval, scored_anchors, seasons.pattern, regression, fit_change)
