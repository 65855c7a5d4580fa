"""Runs and pickles that commit 376a1b5 wrote, from generated data, must keep their forecasts.

Their paths were made relative. The backbone is that of `tests/format_1_unfinished`.
"""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster

FORMAT_2 = Path(__file__).parents[1] / "format_2"
BACKBONE = Path(__file__).parents[1] / "format_1_unfinished" / "backbone"
TABLE = "generated_table.csv"
QUANTILES = [0.025, 0.1, 0.5, 0.9, 0.975]
NUMBER_COLUMNS = ["forecast", *(f"q{level}" for level in QUANTILES)]
REQUEST = {
    "every": "1d",
    "origin": "2025-05-02",
    "quantiles": QUANTILES,
    "thresholds": {"sales": 110, "returns": 1},
}


@pytest.fixture(autouse=True)
def fixture_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FORMAT_2, tmp_path / "copy"))


def assert_recorded_forecasts(model, name, tolerance=1e-3, **options):
    forecasts = model.predict(TABLE, **REQUEST, **options)
    recorded = pd.read_csv(f"{name}/forecasts.csv")
    columns = ["forecast", "p_above", "history_count"]
    np.testing.assert_allclose(forecasts[columns], recorded[columns], atol=tolerance)
    # That commit did not round a count's quantiles, which disagreed with its probabilities.
    difference = abs(forecasts[NUMBER_COLUMNS] - recorded[NUMBER_COLUMNS]).max(axis=1)
    assert (difference <= tolerance + 0.5 * (recorded["variable"] == "returns")).all()


def assert_recorded_scores(model, name, tolerance=1e-3):
    scores = model.evaluate()
    recorded = json.loads(Path(f"{name}/scores.json").read_text())
    # Rounding a count's quantiles lets its interval include the counts at both ends.
    assert recorded.pop("coverage") - tolerance <= scores["coverage"] < 0.88
    for key, value in recorded.items():
        is_of_quantiles = key in ("pinball", "crps")
        assert scores[key] == pytest.approx(value, rel=0.03 if is_of_quantiles else tolerance), key


def test_refitted_run_with_notes_gives_recorded_results():
    model = Forecaster.load("refitted/run", store="stores", backbone=BACKBONE)
    assert_recorded_forecasts(model, "refitted", notes="generated_notes.csv")
    assert_recorded_scores(model, "refitted")


def test_zero_shot_run_gives_recorded_results():
    model = Forecaster.load("zero_shot/run")
    assert_recorded_forecasts(model, "zero_shot")
    assert_recorded_scores(model, "zero_shot")


def test_unfinished_run_resumes_to_recorded_weights():
    model = Forecaster(config="unfinished/run/config.yaml").fit(TABLE, run="unfinished/run")
    with np.load("unfinished/final_weights.npz") as recorded:
        # CPUs round differently, and training amplifies it.
        assert abs(model.model.weights - recorded["weights"]).mean() < 2e-3
    assert_recorded_forecasts(model, "unfinished", tolerance=0.3)
    assert_recorded_scores(model, "unfinished", tolerance=2e-2)


def test_pickle_gives_recorded_forecasts():
    model = pickle.loads(Path("pickled/forecaster.pickle").read_bytes())
    assert_recorded_forecasts(model, "pickled")


def test_pretrained_pickle_uses_shipped_prior():
    model = pickle.loads(Path("pickled/pretrained.pickle").read_bytes())
    data = model.config.data
    expected = Forecaster.load_pretrained(
        history=data.history, horizon=data.horizon, known_future=data.known_future
    )
    pd.testing.assert_frame_equal(*(one.predict(TABLE, **REQUEST) for one in (model, expected)))


def test_first_prior_gives_recorded_forecasts():
    settings = {"model.prior_weights": "zero_shot/run/prior.safetensors"}
    model = Forecaster.load_pretrained(history="7d", horizon="1d", settings=settings)
    recorded = pd.read_csv("prior/forecasts.csv")
    queries = recorded[["id", "time", "variable"]]
    forecasts = model.predict(
        "prior/generated_series.csv", at=queries, origin="2025-03-10", quantiles=QUANTILES
    )
    np.testing.assert_allclose(forecasts[NUMBER_COLUMNS], recorded[NUMBER_COLUMNS], atol=2e-3)
