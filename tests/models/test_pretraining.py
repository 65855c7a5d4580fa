import dataclasses
import functools

import jax
import numpy as np
import pytest
from mmists_jax.models.priors.inference import PretrainedPrior

from mmists_jax import InputError
from mmists_jax.models.priors.pretraining import loop
from mmists_jax.models.priors.weights import read_arrays
from tests.support.commands import assert_fails, run_command

CONFIG = loop.PretrainingConfig(seed=3, step_count=96, batch_size=4, width=32, layer_count=2)


@pytest.fixture
def short_histories(monkeypatch):
    """One history length, and one trace of the steps, as tracing dominates the time."""
    monkeypatch.setattr(loop, "BATCH_FRACTIONS", {16: 1.0})
    steps = {}
    build_steps = loop._build_steps
    monkeypatch.setattr(
        loop, "_build_steps", lambda *parts: steps.setdefault(0, build_steps(*parts))
    )


def test_generator_gives_finite_ordered_series(short_histories):
    options = loop.get_compiler_options()
    generate_batches = jax.jit(loop._generate_batches, static_argnums=1, compiler_options=options)
    ((series, target),) = jax.device_get(generate_batches(jax.random.key(0), CONFIG.batch_size))
    assert all(np.isfinite(array).all() for array in jax.tree.leaves((series, target)))
    assert (np.diff(series.time) <= 0).all() and (np.diff(series.mask * 1) <= 0).all()
    assert (series.time <= 0).all() and (series.query_time >= 0).all()
    assert len(np.unique(series.mask.sum(axis=-1))) > 3


def test_pretraining_resumes_to_same_weights(short_histories, tmp_path, monkeypatch):
    pretrain = functools.partial(loop.pretrain_prior, provenance={"command": "test"})
    pretrain(CONFIG, tmp_path / "whole")
    write_arrays = loop.write_arrays

    def write_and_stop(*arguments):
        write_arrays(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "write_arrays", write_and_stop)
        pretrain(CONFIG, tmp_path / "resumed")
    with pytest.raises(InputError, match="choose another --out"):
        pretrain(dataclasses.replace(CONFIG, seed=4), tmp_path / "resumed")
    pretrain(CONFIG, tmp_path / "resumed")

    whole, resumed = (read_arrays(tmp_path / name)[0] for name in ("whole", "resumed"))
    np.testing.assert_equal(resumed, whole)
    assert abs(whole["head.bias"]).max() > 1e-3  # it starts at 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["resumed", "whole"]
    assert PretrainedPrior(tmp_path / "whole").width == CONFIG.width


def test_pretrain_command_rejects_bad_width(tmp_path):
    result = run_command("mmists_jax.pretrain", "--out", tmp_path / "weights", "--width", "40")
    assert_fails(result, "multiple of 32")
