import json
import shutil

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mmists_jax import Forecaster, InputError
from mmists_jax.evaluation import metrics
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.training import loop
from tests.support.commands import NO_PRIOR, SMALL


def fit_model(vitals, run, **settings):
    settings = SMALL | {"train.epochs": 5} | {f"train.{k}": v for k, v in settings.items()}
    return Forecaster(history="24h", horizon="6h", mllm=False, settings=settings).fit(
        vitals, run=run
    )


def list_epoch_scores(run):
    return [(line["epoch"], line["val_mse"]) for line in RunDirectory(run).read_metrics()]


@pytest.fixture(scope="module")
def uninterrupted_run(vitals, tmp_path_factory):
    return fit_model(vitals, tmp_path_factory.mktemp("run")).model


def test_training_resumes_past_corrupt_checkpoint(
    vitals, uninterrupted_run, tmp_path, monkeypatch, caplog
):
    batches = loop.EpochPlanner.plan_epoch

    def stop_in_fourth_epoch(*arguments):
        if arguments[-1] == 3:
            raise KeyboardInterrupt
        return batches(*arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "MAX_SAVING_FRACTION", np.inf)
        patch.setattr(loop.EpochPlanner, "plan_epoch", stop_in_fourth_epoch)
        fit_model(vitals, tmp_path)
    files = [path for path in (tmp_path / "checkpoints/latest/3").rglob("*") if path.is_file()]
    max(files, key=lambda path: path.stat().st_size).write_bytes(b"corrupt")

    caplog.set_level("INFO", "mmists")
    np.testing.assert_array_equal(
        fit_model(vitals, tmp_path).model.weights, uninterrupted_run.weights
    )
    assert "Resuming after epoch 2 of 5" in caplog.text
    assert list_epoch_scores(tmp_path) == list_epoch_scores(uninterrupted_run.path)


def truncate_checkpoint(checkpoint):
    for path in checkpoint.rglob("d/*"):
        path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize("corrupt", [shutil.rmtree, truncate_checkpoint])
def test_training_rewrites_corrupt_best_checkpoint(vitals, uninterrupted_run, tmp_path, corrupt):
    run = shutil.copytree(uninterrupted_run.path, tmp_path / "run")
    corrupt(run / "checkpoints/best")
    with pytest.raises(InputError, match="run its train command again"):
        Forecaster.load(run)
    np.testing.assert_array_equal(fit_model(vitals, run).model.weights, uninterrupted_run.weights)


def test_training_keeps_unresumable_run(vitals, uninterrupted_run, tmp_path):
    run = shutil.copytree(uninterrupted_run.path, tmp_path / "run")
    shutil.rmtree(run / "checkpoints/latest")
    with pytest.raises(InputError, match="no resumable checkpoint"):
        fit_model(vitals, run)
    np.testing.assert_array_equal(Forecaster.load(run).model.weights, uninterrupted_run.weights)


def test_failed_save_keeps_checkpoint(tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise OSError("full")

    checkpoints.save_checkpoint(tmp_path, 2, {"x": np.ones(1)}, keep=1)
    monkeypatch.setattr("orbax.checkpoint.Checkpointer.save", raise_disk_full)
    checkpoints.save_checkpoint(tmp_path, 2, {"x": np.ones(1)}, keep=1)
    for epoch in (1, 3):
        with pytest.raises(OSError, match="full"):
            checkpoints.save_checkpoint(tmp_path, epoch, {"x": np.zeros(1)}, keep=1)
    assert checkpoints.load_newest_checkpoint(tmp_path) == {"x": 1}


def test_training_stops_early(vitals, tmp_path, monkeypatch):
    errors = iter([3, 1, 2])
    monkeypatch.setattr(loop, "MAX_SAVING_FRACTION", np.inf)
    monkeypatch.setattr(metrics, "compute_validation_pinball", lambda *_: next(errors))
    with pytest.raises(StopIteration):  # with half of its patience spent
        fit_model(vitals, tmp_path, patience=2)
    errors = iter([1, 0])
    fit_model(vitals, tmp_path, patience=2)
    assert len(list_epoch_scores(tmp_path)) == 4
    assert [path.name for path in (tmp_path / "checkpoints/best").iterdir()] == ["2"]


def test_nan_loss_saves_no_checkpoint(vitals, tmp_path):
    with pytest.raises(InputError, match="NaN"):
        fit_model(vitals, tmp_path, learning_rate=1e30)
    assert checkpoints.load_newest_checkpoint(tmp_path / "checkpoints/latest") is None


def test_run_directory_rejects_other_data_and_newer_format(vitals, uninterrupted_run, tmp_path):
    with pytest.raises(InputError, match="the data differ"):
        fit_model(vitals[1:], uninterrupted_run.path)
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match=r"holds config\.yaml"):
        fit_model(vitals, tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"
    (tmp_path / "run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="run format 99"):
        Forecaster.load(tmp_path)


@pytest.mark.slow
def test_ensemble_members_train_independently(vitals):
    def fit_ensemble(members):
        settings = (
            SMALL
            | NO_PRIOR
            | {"model.members": members, "train.weight_decay": 0, "train.epochs": 1}
        )
        forecaster = Forecaster(history="24h", horizon="6h", mllm=False, settings=settings)
        return forecaster.fit(vitals).model

    single = fit_ensemble(1)
    pair = fit_ensemble(2)
    moved = pair.builder.network.to_arrays(pair.weights - pair.builder.network.initial)
    assert all(change[member].any() for change in moved.values() for member in range(2))
    np.testing.assert_allclose(pair.weights[0], single.weights[0], atol=1e-3)
    assert abs(pair.weights[1] - pair.weights[0]).max() > 0.1


def test_tensorboard_logs_each_epoch_once(tmp_path):
    run = RunDirectory(tmp_path)
    for epoch, mse in [(1, 4.0), (2, 3.0)]:
        run.add_metrics({"epoch": epoch, "val_mse": mse})
    run.rewind_metrics(1)
    run.add_metrics({"epoch": 2, "val_mse": 2.0})
    scalars = EventAccumulator(str(tmp_path)).Reload().Scalars("val_mse")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [(1, 4), (2, 2)]
