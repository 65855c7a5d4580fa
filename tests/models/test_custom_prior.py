"""Any `Prior` trains, saves, loads and gives importance, with no change to the source."""

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.data.levels import KNOT_LOGITS
from mmists_jax.models.priors import architectures
from mmists_jax.models.priors.base import PriorEstimates
from mmists_jax.models.priors.weights import write_arrays
from tests.support.commands import SMALL
from tests.support.tables import HOURS, build_frame, build_ids


class LastValuePrior:
    """A logistic distribution around each series' last value."""

    hidden_width = 2
    reads_known_future = False

    def __init__(self, arrays, metadata):
        self.scale = arrays["scale"]

    def forecast(self, series):
        last = series.history.get_last_values(series.history.value).ravel()[series.cell]
        knots = last[series.query_series, None] + self.scale * KNOT_LOGITS[None]
        return PriorEstimates(knots, np.zeros((len(knots), self.hidden_width)))


def test_custom_prior_trains_saves_loads_and_gives_importance(tmp_path, monkeypatch):
    weights = tmp_path / "last-value.safetensors"
    write_arrays(weights, {"scale": np.ones(1)}, {"architecture": "last_value"})
    walks = 100 * np.arange(8)[:, None] + np.random.default_rng(0).normal(size=(8, 72)).cumsum(1)
    noise = build_frame(build_ids(8), HOURS, variable="noise")
    table = pd.concat([build_frame(build_ids(8), HOURS, walks), noise])
    options = {"history": "8h", "horizon": "4h", "targets": "load"}
    options["settings"] = SMALL | {"model.prior_weights": weights}
    with pytest.raises(InputError, match="architecture 'last_value'"):
        Forecaster.load_pretrained(**options)

    monkeypatch.setitem(architectures.ARCHITECTURES, "last_value", LastValuePrior)
    zero_shot = Forecaster.load_pretrained(**options).predict(table, every="4h")
    np.testing.assert_allclose(zero_shot["q0.5"], walks[:, -1])
    model = Forecaster(**options, mllm=False).fit(table)
    model.save(tmp_path / "run")
    weights.unlink()
    loaded = Forecaster.load(tmp_path / "run")
    forecasts = loaded.predict(table, every="4h")
    pd.testing.assert_frame_equal(forecasts, model.predict(table, every="4h"))
    np.testing.assert_allclose(forecasts["forecast"], walks[:, -1], atol=8)
    assert loaded.compute_feature_importance(table)["feature"].tolist() == ["load", "noise"]
