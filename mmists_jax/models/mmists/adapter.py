"""The predictor of a model with the prior: it corrects the prior's quantiles with H[n]."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.data.levels import HIGH_KNOT, LOW_KNOT, MEAN_WEIGHTS, MEDIAN_KNOT
from mmists_jax.models.layers import LayerFactory, compute_asinh, normalise_rms
from mmists_jax.models.mmists.inputs import QueryList
from mmists_jax.models.quantiles import GAP_COUNT, LOGISTIC_GAPS, accumulate_gaps
from mmists_jax.runtime.devices import Tensor

# Among the levels that a forecast mixes, the prior's median starts with this logit.
INITIAL_PRIOR_LOGIT = 4.0
_GAP_SIDES = np.sign(np.arange(GAP_COUNT) + 0.5 - MEDIAN_KNOT, dtype=np.float32)[None]


class PriorAdapter(nnx.Module):
    """A residual MLP on the prior's forecasts. At initialisation it barely changes them."""

    def __init__(
        self, factory: LayerFactory, example_queries: QueryList, anchor_count: int
    ) -> None:
        assert example_queries.prior is not None
        width = 2 * factory.width
        feature_count = example_queries.features.shape[1] + 4
        self.from_variable = factory.create_linear(factory.width, width)
        self.from_query = factory.create_linear(factory.width + feature_count, width, 0.5)
        self.from_prior = factory.create_linear(example_queries.prior.hidden.shape[1], width, 0.5)
        self.hidden = factory.create_linear(width, width)
        self.output = factory.create_linear(width, 6 + GAP_COUNT + anchor_count, 0.03)
        if example_queries.known_future_effects is not None:
            # The gains of the known-future effects. Checkpoints store them under this name.
            self.plan_gains = factory.create_linear(
                width, example_queries.known_future_effects.shape[1], 0.03
            )

    def __call__(
        self,
        h: Float[Array, "cells width"],
        phi: Float[Array, "queries width"],
        anchors: Float[Tensor, "cells anchors"],
        queries: QueryList,
    ) -> tuple[Float[Array, " queries"], Float[Array, "queries knots"]]:
        """Returns each query's mean and knots, with the arguments of `Predictor.__call__`.

        `queries.prior` must hold the prior's forecasts.
        """
        assert queries.prior is not None
        knots = jnp.asarray(queries.prior.knots)
        scale = queries.correction_scale[:, None]
        low, median, high = (knots[:, [index]] for index in (LOW_KNOT, MEDIAN_KNOT, HIGH_KNOT))
        spread = (high - low) / 2
        levels = jnp.asarray(anchors)[queries.cell] + queries.season[:, None]
        features = [
            compute_asinh(2 * median),
            jnp.log(spread + 1e-3) / 2 + 0.5,
            (high + low - 2 * median) / (spread + 1e-6),
            compute_asinh((levels[:, :1] - median) / (spread + 1e-3)).sum(axis=1, keepdims=True),
        ]
        x = self.from_query(jnp.concatenate([phi, queries.features, *features], axis=1))
        x += self.from_variable(normalise_rms(h))[queries.cell]
        x += self.from_prior(queries.prior.hidden)
        # A variable that was constant in training has scale 0, and keeps the prior's forecast.
        hidden = jax.nn.relu(self.hidden(jax.nn.relu(x)))
        output = self.output(hidden) * (scale > 0)
        shift, relative_shift, mean_shift, log_spread, skew, prior_logit, log_gaps, logits = (
            jnp.split(output, [1, 2, 3, 4, 5, 6, 6 + GAP_COUNT], axis=1)
        )

        logits = jnp.concatenate([prior_logit + INITIAL_PRIOR_LOGIT, logits], axis=1)
        mixed = (jax.nn.softmax(logits)[:, 1:] * (levels - median)).sum(axis=1, keepdims=True)
        median += mixed + 0.3 * (scale * shift + spread * relative_shift)
        if queries.known_future_effects is not None:  # linear, so that it extends to larger changes
            effects = self.plan_gains(hidden) * queries.known_future_effects * (scale > 0)
            median += 0.3 * effects.sum(axis=1, keepdims=True)
        log_gaps = 0.5 * (log_spread + skew * _GAP_SIDES + 0.5 * log_gaps)
        # The small logistic term lets training open a gap that the prior closed.
        gaps = 0.97 * jnp.diff(knots, axis=1) + 0.015 * spread * LOGISTIC_GAPS
        offsets = accumulate_gaps(gaps * jnp.exp(log_gaps.clip(-9, 5)))
        # The squared error acts only through the mean's shift, so outliers barely move the knots.
        fixed_median = jax.lax.stop_gradient(median[:, 0])
        fixed_offsets = jax.lax.stop_gradient(offsets)
        interval_width = fixed_offsets[:, HIGH_KNOT] - fixed_offsets[:, LOW_KNOT]
        skew_shift = (fixed_offsets * MEAN_WEIGHTS.astype(np.float32)[None]).sum(axis=1)
        mean = fixed_median + skew_shift + 0.1 * interval_width * mean_shift[:, 0]
        return mean, median + offsets
