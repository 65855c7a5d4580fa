"""The predictor of a model with the prior, against a NumPy version that takes a query at a time."""

import jax
import numpy as np
import pytest

from mmists_jax.models.layers import LayerFactory
from mmists_jax.models.mmists.adapter import PriorAdapter
from mmists_jax.models.mmists.inputs import PriorInputs, QueryList
from mmists_jax.models.pure import PureModule
from tests.support import reference

WIDTH = 8
CELL_COUNT = 4
QUERY_COUNT = 9
MEAN_SHIFT_INDEX = 2


class AdapterCase:
    """Random inputs and weights. One query's variable is constant, and one has a point mass."""

    def __init__(self, anchor_count, effect_count):
        random = np.random.default_rng(0)

        def draw_normal(*shape):
            return random.normal(size=shape).astype(np.float32)

        knots = np.sort(draw_normal(QUERY_COUNT, len(reference.KNOT_LEVELS)))
        knots[1] = knots[1].clip(min=knots[1, 8])
        self.queries = QueryList(
            cell=random.integers(CELL_COUNT, size=QUERY_COUNT),
            time=draw_normal(QUERY_COUNT),
            features=draw_normal(QUERY_COUNT, 3),
            correction_scale=np.linspace(0, 1, QUERY_COUNT, dtype=np.float32),
            season=draw_normal(QUERY_COUNT),
            prior=PriorInputs(knots, draw_normal(QUERY_COUNT, 5)),
            known_future_effects=draw_normal(QUERY_COUNT, effect_count) if effect_count else None,
        )
        self.h = draw_normal(CELL_COUNT, WIDTH)
        self.phi = draw_normal(QUERY_COUNT, WIDTH)
        self.anchors = draw_normal(CELL_COUNT, anchor_count)
        factory = LayerFactory(WIDTH, 1, np.float32, random)
        self.module = PureModule(PriorAdapter(factory, self.queries, anchor_count))
        # The initial outputs are near 0, which would hide most terms.
        self.weights = {
            name: 0.3 * draw_normal(*array.shape) for name, array in self.module.initial.items()
        }

    def apply_adapter(self, weights):
        inputs = jax.tree.map(jax.numpy.asarray, (self.h, self.phi, self.anchors, self.queries))
        return self.module.build_model(weights)(*inputs)


@pytest.mark.parametrize(("anchor_count", "effect_count"), [(6, 0), (6, 2), (0, 0)])
def test_adapter_matches_reference(anchor_count, effect_count):
    case = AdapterCase(anchor_count, effect_count)
    queries = case.queries
    means, knots = jax.jit(case.apply_adapter)(case.weights)
    for index, cell in enumerate(queries.cell):
        expected_mean, expected_knots = reference.apply_adapter(
            case.weights,
            case.h[cell],
            case.phi[index],
            case.anchors[cell] + queries.season[index],
            queries.features[index],
            queries.correction_scale[index],
            queries.prior.knots[index],
            queries.prior.hidden[index],
            queries.known_future_effects[index] if effect_count else None,
        )
        np.testing.assert_allclose(np.asarray(knots)[index], expected_knots, rtol=2e-4, atol=2e-5)
        np.testing.assert_allclose(np.asarray(means)[index], expected_mean, rtol=2e-4, atol=2e-5)


def test_gradient_of_mean_reaches_only_its_own_output():
    case = AdapterCase(6, 2)
    compute_gradient = jax.jit(jax.grad(lambda weights: case.apply_adapter(weights)[0].sum()))
    gradient = compute_gradient(case.weights)
    assert np.flatnonzero(gradient["output.bias"]).tolist() == [MEAN_SHIFT_INDEX]
    assert not np.any(gradient["plan_gains.kernel"])
