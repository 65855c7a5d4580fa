"""Serving a directory of runs: the warm-up, newer runs, and the command."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.runtime.programs import StoredProgram
from mmists_jax.server import served_model
from mmists_jax.server.run_watcher import RunWatcher
from tests.support.processes import start_command
from tests.support.servers import Client, serve_in_thread


@pytest.fixture
def short_warm_up(monkeypatch):
    monkeypatch.setattr(served_model, "PRIOR_LENGTHS", [4])
    monkeypatch.setattr(served_model, "_list_network_sizes", lambda *_: [])


def corrupt_files(directory):
    for path in filter(lambda path: path.is_file(), directory.rglob("*")):
        path.write_bytes(path.read_bytes()[:20])


@pytest.mark.slow
def test_watcher_takes_only_newer_finished_whole_runs(fitted, tmp_path, short_warm_up, caplog):
    with pytest.raises(InputError, match="not a finished run"):
        RunWatcher(tmp_path)
    fitted.save(tmp_path / "monday")
    watcher = RunWatcher(tmp_path)

    for name in ("training", "bad-checkpoint", "bad-prior", "bad-metadata"):
        fitted.save(tmp_path / name)
    (tmp_path / "training/unfinished").touch()
    corrupt_files(tmp_path / "bad-checkpoint/checkpoints/best")
    (tmp_path / "bad-prior/prior.safetensors").write_bytes(b"\0" * 100)
    (tmp_path / "bad-metadata/run.json").write_text("{")
    watcher.refresh_model()
    watcher.refresh_model()
    assert watcher.model.name == "monday"
    assert caplog.text.count("Skipped the run") == 3

    (tmp_path / "training/unfinished").unlink()
    watcher.refresh_model()
    assert watcher.model.name == "training"
    corrupt_files(tmp_path / "training/checkpoints/best")
    watcher.refresh_model()
    assert watcher.model.name == "training"
    shutil.rmtree(tmp_path / "training")
    watcher.refresh_model()
    assert watcher.model.name == "monday"


@pytest.mark.slow
def test_no_request_fails_while_symlink_moves(tmp_path, short_warm_up):
    for horizon in ("6h", "12h"):
        Forecaster.load_pretrained(horizon=horizon).save(tmp_path / horizon)
    link = tmp_path / "current"
    link.symlink_to("6h")
    watcher = RunWatcher(link)
    request = watcher.model.example
    link.unlink()
    link.symlink_to("12h")
    with serve_in_thread(lambda: watcher.model) as client, ThreadPoolExecutor(1) as pool:
        replies = [client.send("/predict", request)]
        refresh = pool.submit(watcher.refresh_model)
        while not refresh.done():
            replies.append(client.send("/predict", request))
        replies.append(client.send("/predict", request))
    assert {status for status, _ in replies} == {200}
    assert {(body["model"], len(body["forecasts"])) for _, body in replies} == {
        ("6h", 3),
        ("12h", 6),
    }


@pytest.mark.slow
def test_no_request_compiles_after_warm_up(fitted, vitals, tmp_path, monkeypatch):
    monkeypatch.setattr(served_model, "MAX_QUERY_COUNT", 4 * fitted.model.metadata.layout.queries)
    fitted.save(tmp_path / "run")
    model = served_model.ServedModel.load_run(tmp_path / "run")
    monkeypatch.setattr(StoredProgram, "_load_or_compile", None)
    patient = vitals[vitals["id"] == vitals["id"].iloc[0]]
    dense = patient.loc[patient.index.repeat(12)].reset_index(drop=True)
    dense["time"] += (dense.index % 12).astype("timedelta64[s]")
    seconds = 6 * 3600 * len(fitted.model.task.targets) / served_model.MAX_QUERY_COUNT
    with jax.no_tracing():
        for table, every in [(patient[:2], "6h"), (vitals, "1h"), (dense, f"{2 * seconds}s")]:
            assert len(model.forecaster.predict(table, every=every, mllm=False))
            assert len(model.forecaster.predict_aggregate(table, every=every, mllm=False))
        assert len(model.forecaster.impute(dense, every="6h"))
        assert len(model.forecaster.detect_anomalies(patient))


@pytest.mark.slow
def test_command_serves_and_follows_runs(tmp_path):
    Forecaster.load_pretrained(horizon=3).save(tmp_path / "first")
    with start_command("mmists_jax", "serve", "--run", tmp_path, "--port", 0) as process:
        line = next(line for line in process.stderr if line.startswith("Serving"))
        client = Client(int(line.removeprefix("Serving on http://127.0.0.1:").split(";")[0]))
        assert client.send("/health")[1]["model"] == "first"
        Forecaster.load_pretrained(horizon=5).save(tmp_path / "second")
        assert "second" in process.stderr.readline()
        rows = [{"time": time, "level": 3 + time % 2} for time in range(9)]
        body = client.send("/predict", {"rows": rows, "every": 1})[1]
        assert [row["time"] for row in body["forecasts"]] == [9, 10, 11, 12, 13]
