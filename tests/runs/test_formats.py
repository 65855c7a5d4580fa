"""A run and a token store written in format 1, from generated data, must keep opening."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.config import load_config
from mmists_jax.preprocessing.dataset_builder import load_dataset

FORMAT_1 = Path(__file__).parents[1] / "format_1"
UNFINISHED = Path(__file__).parents[1] / "format_1_unfinished"


def test_format_1_run_gives_recorded_forecasts(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_1, tmp_path / "copy"))
    model = Forecaster.load("run", store="stores")
    forecasts = model.predict("generated_vitals.csv", every="3h", mllm=False)
    recorded = pd.read_csv("forecasts.csv")
    np.testing.assert_allclose(forecasts.iloc[:, 3:7], recorded.iloc[:, 3:7], rtol=1e-4)
    with pytest.raises(InputError, match="retrain"):
        model.predict("generated_vitals.csv", every="3h", mllm=False, quantiles=[0.95])

    # The backbone is gone, so these scores can only come from the stored tokens.
    scores = model.evaluate()
    recorded = pd.read_json("scores.json", typ="series")
    np.testing.assert_allclose([scores[name] for name in recorded.index], recorded, rtol=1e-4)
    assert abs(scores["mse"] / scores["without_mllm"]["mse"] - 1) > 1e-3


@pytest.fixture
def unfinished(tmp_path, monkeypatch):
    """Its table has shared dates, conflicting rows, a constant column and date-only notes."""
    monkeypatch.chdir(shutil.copytree(UNFINISHED, tmp_path / "copy"))


def test_format_1_config_rebuilds_windows(unfinished):
    dataset = load_dataset(load_config(["run/config.yaml"]).data)
    assert dataset.digest == json.loads(Path("run/run.json").read_text())["data_digest"]


def test_format_1_run_resumes_to_recorded_weights(unfinished):
    settings = {"model.width": 16, "model.variable_layers": 1, "model.members": 2}
    settings |= {"train.epochs": 4, "embed.layer": 2, "embed.precision": "float32"}
    options = {"history": "24h", "horizon": "12h", "static": "ward", "backbone": "backbone"}
    tables = {"table": "generated_table.csv", "notes": "generated_notes.csv"}
    Forecaster(store="stores", settings=settings, **options).fit(**tables, run="run", extract=False)

    model = Forecaster.load("run", store="stores")
    weights = model.model.builder.network.to_arrays(model.model.weights)
    with np.load("final_weights.npz") as recorded:
        assert list(weights) == list(recorded)
        for name, array in weights.items():  # CPUs round differently, and training amplifies it
            assert abs(array - recorded[name]).mean() < 2e-3, name
    assert len(model.model.snapshot.parse_metrics()) == 4
    forecasts = model.predict(**tables, every="12h")
    np.testing.assert_allclose(
        forecasts.iloc[:, 3:7], pd.read_csv("forecasts.csv").iloc[:, 3:7], atol=0.02
    )
    scores = model.evaluate()
    expected = pd.read_json("scores.json", typ="series")
    np.testing.assert_allclose([scores[name] for name in expected.index], expected, rtol=1e-2)

    # Format 1 keeps no digests of its training rows, so they come from its data.
    Path("run/training_digests.npy").unlink()
    model = Forecaster.load("run", store="stores")
    result = model.evaluate(pd.read_csv(tables["table"])[:200], split="all", mllm=False)
    assert result["trained_samples"] > 0 and result["samples"] > 0
