"""What can be checked of the GPU and TPU path on a CPU."""

import jax
import jax.export
import pytest

from mmists_jax import Forecaster
from mmists_jax.training.loop import Trainer
from mmists_jax.training.step import build_steps
from tests.support.commands import NO_PRIOR, SMALL


def test_bfloat16_step_keeps_reductions_in_float32(fitted_with_prompt, monkeypatch):
    model = fitted_with_prompt.model
    dataset = fitted_with_prompt._dataset
    config = model.config.apply_settings({"model.members": 2})
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    store = model.open_stored_tokens(dataset.samples, None, False)
    trainer = Trainer(config, model.metadata, dataset, store, model.run)
    trainer.dispatcher.prepare_samples(trainer.planner.samples)
    stack = next(trainer.dispatcher.iterate_stacks(trainer.planner.plan_epoch(0)))
    steps = jax.jit(build_steps(trainer.network, config.train))
    export = jax.export.export(steps, platforms=["tpu", "cuda"])
    lines = export(*trainer.build_step_arguments(stack)).mlir_module().splitlines()
    assert any("dot_general" in line and "bf16" in line for line in lines)
    for operation in ("stablehlo.exponential", "stablehlo.reduce", "stablehlo.round"):
        found = [line for line in lines if operation in line]
        assert found and not any("bf16" in line for line in found)


def test_bfloat16_training_matches_float32_error(vitals):
    errors = {}
    for precision in ("float32", "bfloat16"):
        settings = SMALL | NO_PRIOR | {"train.epochs": 12, "model.precision": precision}
        model = Forecaster(history="24h", horizon="6h", mllm=False, settings=settings).fit(vitals)
        errors[precision] = [line["val_mse"] for line in model.model.run.read_metrics()]
    assert errors["bfloat16"] != errors["float32"]
    assert min(errors["bfloat16"]) == pytest.approx(min(errors["float32"]), rel=0.03)
    assert min(errors["bfloat16"]) < 0.9 * errors["bfloat16"][0]
