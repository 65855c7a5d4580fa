"""A positive control: the QBE, alignment and gate learn from tokens that encode the target.

Without it, "the MLLM does not help" could not be told from a fault in training the fusion.
"""

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.store import States, TokenStore

ID_COUNT = 60
STEP_COUNT = 8
VARIABLES = ("a", "b")
TOKEN_COUNT = 6
MLLM_WIDTH = 16
# An ensemble's members train independently, so one stands for all.
SHORT_TRAINING = {"model.members": 1, "train.epochs": 12}


def build_random_walks():
    """Without tokens, the last value is the optimal forecast."""
    random = np.random.default_rng(0)
    columns = {
        "id": np.arange(ID_COUNT).repeat(STEP_COUNT),
        "time": np.tile(np.arange(STEP_COUNT), ID_COUNT),
    }
    for name in VARIABLES:
        columns[name] = random.normal(size=(ID_COUNT, STEP_COUNT)).cumsum(axis=1).ravel()
    return pd.DataFrame(columns)


class IncrementExtractor:
    """Replaces the MLLM. A token for each variable encodes its increment, among tokens of noise."""

    def __init__(self, *_):
        random = np.random.default_rng(1)
        self.markers, self.directions = random.normal(size=(2, len(VARIABLES), MLLM_WIDTH))

    def extract_tokens(self, samples, directory):
        directory.mkdir(parents=True, exist_ok=True)
        store = TokenStore.create(
            directory,
            np.full(len(samples), TOKEN_COUNT),
            np.empty((0, MLLM_WIDTH)),
            fingerprint="",
            backbone="",
            release=Release(revision="stub", digest=""),
        )
        random = np.random.default_rng(2)
        for index, increments in enumerate(compute_increments(samples)):
            hidden = random.normal(size=(TOKEN_COUNT, MLLM_WIDTH))
            hidden[: len(VARIABLES)] = self.markers + increments[:, None] * self.directions
            store.write_sample(
                index, States(random.permutation(hidden), np.full(TOKEN_COUNT, np.nan))
            )
        return TokenStore.open_verified_store(directory)


def compute_increments(samples):
    """Each variable's target minus its last value, for each window."""
    history = samples.gather_histories()
    queries = samples.gather_queries()
    cell = queries.sample, queries.variable
    increments = np.zeros((len(samples), len(VARIABLES)))
    increments[cell] = queries.value - history.get_last_values(history.value)[cell]
    return increments


@pytest.fixture(params=[[], ["paper"]], ids=["default", "paper"])
def compute_relative_mse(request, monkeypatch, tmp_path):
    """Trains, and returns the test split's MSE divided by that of the last value."""
    monkeypatch.setattr("embed.extraction.TokenExtractor", IncrementExtractor)

    def train_and_score(is_shuffled):
        forecaster = Forecaster(
            history=4,
            horizon=1,
            config=request.param,
            mllm=True,
            store=tmp_path,
            settings=SHORT_TRAINING | {"train.shuffle_tokens": is_shuffled},
        )
        scores = forecaster.fit(build_random_walks(), refit=False).evaluate()
        return scores["mse"] / scores["baselines"]["last_value"]["mse"]

    return train_and_score


def test_informative_tokens_lower_held_out_error(compute_relative_mse):
    assert compute_relative_mse(is_shuffled=False) < 0.5


def test_shuffled_tokens_do_not_lower_held_out_error(compute_relative_mse):
    assert compute_relative_mse(is_shuffled=True) > 0.9
