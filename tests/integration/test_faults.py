"""Real commands, killed and starved, must end as uninterrupted ones do."""

import signal
import time

import numpy as np
import pytest

from mmists_jax import Forecaster
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory
from tests.support.commands import IN_PROMPT, NO_PRIOR, assert_fails, run_command, to_options
from tests.support.processes import run_limited, start_command, wait_for_exit, wait_until

EARLY_STOPPING = NO_PRIOR | {"train.epochs": 100, "train.patience": 25, "train.refit": True}


def count_written_samples(root):
    files = list(root.glob("*/checksums.bin"))
    return np.count_nonzero(np.fromfile(files[0], np.uint32)) if files else 0


def read_contents(root):
    return {path.relative_to(root): path.read_bytes() for path in root.glob("*/[!.]*")}


def stop_process(process, how):
    process.send_signal(how)
    messages = process.communicate(timeout=60)[1]
    assert process.returncode == (130 if how == signal.SIGINT else -how), messages
    assert "Traceback" not in messages
    return messages


@pytest.mark.slow
def test_extraction_recovers_from_faults(source, tmp_path):
    random = np.random.default_rng(0)
    root = tmp_path / "stores"
    source = [*source, *to_options(IN_PROMPT), "--stride", "1h"]
    command = ["embed.extract", *source, "--store", root]
    with start_command("embed.extract", *source, "--store", tmp_path / "whole") as process:
        assert_fails(run_limited("RLIMIT_FSIZE", 100_000, *command), "free some space")
        wait_for_exit(process)

    for how in (signal.SIGKILL, signal.SIGINT):
        moment = count_written_samples(root) + random.integers(20, 200)
        with start_command(*command) as process:
            wait_until(lambda moment=moment: count_written_samples(root) > moment, process)
            time.sleep(random.uniform(0, 0.02))
            stop_process(process, how)
    refused = run_command("mmists_jax.train", *command[1:], "--run", tmp_path / "run")
    assert_fails(refused, "run: python -m embed.extract")

    with next(root.glob("*/tokens.bin")).open("r+b") as tokens:
        tokens.write(b"corrupt")
    with start_command(*command) as process:
        messages = wait_for_exit(process)
    assert "Resuming after" in messages
    assert "\r" not in messages  # no progress bar, as this is no terminal
    assert read_contents(root) == read_contents(tmp_path / "whole")


@pytest.fixture(scope="module")
def train(source, fitted):
    """The command, less its run directory. `fitted` has made its store."""
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("MMISTS_PROGRAM_CACHE")  # each restart then loads the stored programs
        yield ["mmists_jax.train", *source, *to_options(EARLY_STOPPING), "--run"]


@pytest.fixture(scope="module")
def uninterrupted_run(train, tmp_path_factory):
    run = tmp_path_factory.mktemp("uninterrupted")
    with start_command(*train, run) as process:
        wait_for_exit(process)
    return RunDirectory(run)


def assert_same_run(run, other):
    for directory in ("best", "latest"):
        actual, expected = (
            checkpoints.load_newest_checkpoint(getattr(each, directory)) for each in (run, other)
        )
        np.testing.assert_equal(actual, expected)
    actual, expected = (
        [line | {"train_seconds": 0} for line in each.read_metrics()] for each in (run, other)
    )
    assert actual == expected


@pytest.mark.slow
def test_training_recovers_from_faults(train, uninterrupted_run, tmp_path, caplog):
    random = np.random.default_rng(0)
    run = RunDirectory(tmp_path)
    assert len(uninterrupted_run.read_metrics()) < EARLY_STOPPING["train.epochs"]
    early, late = random.integers([3, 12], [8, 20])
    moments = [
        (signal.SIGKILL, lambda: any(run.best.glob("*-tmp*"))),
        (signal.SIGINT, lambda: len(run.read_metrics()) > early),
        (signal.SIGKILL, lambda: any(run.latest.glob("*-tmp*"))),
        (signal.SIGKILL, lambda: len(run.read_metrics()) > late),
    ]
    assert_fails(run_limited("RLIMIT_FSIZE", 40_000, *train, tmp_path), "free some space")
    for how, moment in moments:
        with start_command(*train, tmp_path) as process:
            wait_until(moment, process)
            time.sleep(random.uniform(0, 0.02))
            stop_process(process, how)
    Forecaster.load(tmp_path)
    assert "is unfinished" in caplog.text

    done = len(run.read_metrics())
    with start_command(*train, tmp_path) as process:
        wait_until(lambda: len(run.read_metrics()) > done, process)
        process.send_signal(signal.SIGSTOP)
        assert_fails(run_command(*train, tmp_path), "another process is writing")
        process.send_signal(signal.SIGCONT)
        assert "Resuming after epoch" in wait_for_exit(process)
    assert not run.unfinished.exists()
    assert_same_run(run, uninterrupted_run)
    assert_same_run(run.refit, uninterrupted_run.refit)
    assert not [*tmp_path.rglob("*-tmp*"), *tmp_path.glob(".partial-*")]
