"""An MLP on [H[n], phi(t)] answers each query, with quantiles from a head of their own."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from mmists_jax.models.layers import MLP, LayerFactory, normalise_rms
from mmists_jax.models.mmists.inputs import QueryList
from mmists_jax.models.quantiles import GAP_COUNT, LOGISTIC_GAPS, accumulate_gaps
from mmists_jax.runtime.devices import Tensor


class Predictor(nnx.Module):
    """The predictor of a model without the prior."""

    def __init__(
        self, factory: LayerFactory, query_features: int, anchors: int, has_distribution: bool
    ) -> None:
        # The first layer is split, so that its H[n] half runs once per variable, not per query.
        self.from_variable = factory.create_linear(factory.width)
        self.from_query = factory.create_linear(factory.width + query_features, gain=0.5)
        self.hidden = factory.create_linear(factory.width)
        self.output = factory.create_linear(factory.width, 2 + anchors if anchors else 1, gain=0.05)
        outputs = 3 + has_distribution * GAP_COUNT
        self.band_from_variable = MLP(factory, factory.width, factory.width, outputs, gain=0.1)
        self.band_from_query = factory.create_linear(factory.width, outputs, gain=0.1)

    def __call__(
        self,
        h: Float[Array, "cells width"],
        phi: Float[Array, "queries width"],
        anchors: Float[Tensor, "cells anchors"],
        queries: QueryList,
    ) -> tuple[Float[Array, " queries"], Float[Array, "queries knots"]]:
        """Returns each query's point forecast and knots, in its series' units.

        Args:
            h: H[n], the features of each variable of each sample.
            phi: The time embedding of each query.
            anchors: Levels of each history, such as its last value, that a forecast mixes.
            queries: Each query's row of `h`, and its features.
        """
        h = normalise_rms(h)
        query_term = self.from_query(jnp.concatenate([phi, queries.features], axis=1))
        variable_term = self.from_variable(h)[queries.cell]
        hidden = jax.nn.relu(self.hidden(jax.nn.relu(variable_term + query_term)))
        output = self.output(hidden)
        point = output[:, 0] * queries.correction_scale + queries.season
        if anchors.shape[1]:
            level = (jax.nn.softmax(output[:, 2:]) * jnp.asarray(anchors)[queries.cell]).sum(axis=1)
            point += level * (1 + 0.2 * queries.correction_scale * output[:, 1])

        # No gradient flows back from the quantiles, so they cost the point forecast nothing.
        h, hidden, center = jax.lax.stop_gradient((h, hidden, point))
        band = self.band_from_variable(h)[queries.cell] + self.band_from_query(hidden)
        shift, below, above = band[:, :3].T
        below, above = (
            0.3 * queries.correction_scale * jnp.exp(x.clip(-12, 6)) for x in (below, above)
        )
        median = center + 0.5 * jnp.tanh(shift) * (below + above)
        if band.shape[1] == 3:
            return point, jnp.stack([median - below, median, median + above], axis=1)
        sides = jnp.repeat(jnp.stack([below, above], axis=1), GAP_COUNT // 2, axis=1)
        gaps = 0.5 * sides * LOGISTIC_GAPS * jnp.exp(0.5 * band[:, 3:].clip(-12, 6))
        return point, median[:, None] + accumulate_gaps(gaps)
