"""What can be checked of the GPU and TPU path on a CPU."""

import jax
import jax.export
import pytest

from mmists_jax import Forecaster
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.training.stages import Stages
from mmists_jax.training.step import build_steps
from tests.support.commands import NO_PRIOR, SMALL


def test_bfloat16_step_keeps_reductions_in_float32(fitted_with_prompt, monkeypatch):
    run, dataset, _, _, stores, _ = fitted_with_prompt.load_evaluation_data(split="train")
    config = run.config.apply_settings({"model.members": 2})
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    stages = Stages.build(config, run.metadata, dataset, stores, RunDirectory(run.path))
    trainer = stages.build_first_trainer()
    trainer.dispatcher.prepare_samples(trainer.planner.samples)
    stack = next(trainer.dispatcher.iterate_stacks(trainer.planner.plan_epoch(0)))
    steps = jax.jit(build_steps(trainer.network, config.train, trainer.objective.pinball_weight))
    export = jax.export.export(steps, platforms=["tpu", "cuda"])
    lines = export(*trainer.build_step_arguments(stack)).mlir_module().splitlines()
    assert any("dot_general" in line and "bf16" in line for line in lines)
    for operation in ("stablehlo.exponential", "stablehlo.reduce", "stablehlo.round"):
        found = [line for line in lines if operation in line]
        assert found and not any("bf16" in line for line in found)


@pytest.mark.slow
def test_bfloat16_training_matches_float32_error(vitals):
    errors = {}
    for precision in ("float32", "bfloat16"):
        settings = SMALL | NO_PRIOR | {"train.epochs": 12, "model.precision": precision}
        model = Forecaster(history="24h", horizon="6h", mllm=False, settings=settings).fit(vitals)
        errors[precision] = [line["val_mse"] for line in model.model.snapshot.parse_metrics()]
    assert errors["bfloat16"] != errors["float32"]
    assert min(errors["bfloat16"]) == pytest.approx(min(errors["float32"]), rel=0.03)
    assert min(errors["bfloat16"]) < 0.9 * errors["bfloat16"][0]
