import dataclasses
import functools

import jax
import numpy as np
import pytest

from mmists_jax import InputError
from mmists_jax.models.priors.architectures import load_prior
from mmists_jax.models.priors.pretraining import loop, training_steps
from mmists_jax.models.priors.weights import read_arrays, write_arrays
from tests.support.commands import assert_fails, run_command

CONFIG = loop.PretrainingConfig(
    seed=3, step_count=70, batch_size=4, width=32, layer_count=2, learning_rate=2e-3
)
pretrain = functools.partial(loop.pretrain_prior, provenance={"command": "test"})


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    """With one context length, as compilation dominates the time. Later runs reuse the programs."""
    path = tmp_path_factory.mktemp("pretrained") / "weights"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(training_steps, "BATCH_FRACTIONS", {32: 1.0})
        pretrain(CONFIG, path)
    return path


def test_generator_gives_ordered_series_with_gaps_and_covariates(weights_path):
    steps = loop.get_training_steps(CONFIG.width, CONFIG.layer_count, CONFIG.batch_size)
    batches = [steps.generate_batches(jax.random.key(seed))[0] for seed in range(8)]
    examples = jax.tree.map(lambda *arrays: np.concatenate(arrays), *batches)
    series = examples.context.series
    assert examples.is_scored.mean() > 0.9
    assert (np.diff(series.time)[series.mask[..., 1:]] <= 0).all()
    assert (np.diff(series.mask * 1) <= 0).all()
    assert (series.time <= 0).all()
    assert len(np.unique(series.mask.sum(axis=-1))) > 10
    assert 0 < (series.query_time < 0).mean() < 0.1
    assert 0 < examples.context.covariates.any(axis=(2, 3, 4)).mean() < 0.6


def test_pretraining_resumes_to_same_weights(weights_path, tmp_path, monkeypatch):
    def write_and_stop(*arguments):
        write_arrays(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "write_arrays", write_and_stop)
        pretrain(CONFIG, tmp_path / "resumed")
    with pytest.raises(InputError, match="choose another --out"):
        pretrain(dataclasses.replace(CONFIG, seed=4), tmp_path / "resumed")
    pretrain(CONFIG, tmp_path / "resumed")

    expected = read_arrays(weights_path)[0]
    np.testing.assert_equal(read_arrays(tmp_path / "resumed")[0], expected)
    assert abs(expected["head.linear.bias"]).max() > 1e-3  # it starts at 0
    assert [path.name for path in tmp_path.iterdir()] == ["resumed"]


def test_metadata_counts_series_of_all_stages(weights_path, tmp_path):
    pretrain(dataclasses.replace(CONFIG, step_count=5, init_from=weights_path), tmp_path / "next")
    metadata = read_arrays(tmp_path / "next")[1]
    assert load_prior(tmp_path / "next").hidden_width == CONFIG.width
    assert metadata["series_count"] == str((70 + 5) * 4)
    assert str(weights_path.parent) not in str(metadata)


def test_init_from_rejects_other_weights(weights_path, tmp_path):
    with pytest.raises(InputError, match="this --width"):
        pretrain(dataclasses.replace(CONFIG, width=64, init_from=weights_path), tmp_path / "out")
    write_arrays(tmp_path / "first", read_arrays(weights_path)[0], {"command": "test"})
    with pytest.raises(InputError, match="architecture 'long_context'"):
        pretrain(dataclasses.replace(CONFIG, init_from=tmp_path / "first"), tmp_path / "out")


def test_learning_rate_is_zero_past_step_count():
    rates = loop.compute_learning_rates(CONFIG, first_step=64)
    assert (rates[:6] > 0).all()
    assert (rates[6:] == 0).all()


@pytest.mark.parametrize(
    ("option", "value", "message"),
    [("--width", "40", "multiple of 32"), ("--learning-rate", "nan", "must be above 0")],
)
def test_pretrain_command_rejects_bad_option(tmp_path, option, value, message):
    result = run_command("mmists_jax.pretrain", "--out", tmp_path / "weights", option, value)
    assert_fails(result, message)
