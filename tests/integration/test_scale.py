"""Several devices, hosts and workers give what one gives, and a store need not fit in memory."""

import contextlib
import os
import sys
import types
import zlib

import numpy as np
import pandas as pd
import pytest

from embed.extraction import extract_tokens, load_backbone
from embed.workers import Worker
from mmists_jax import Forecaster, InputError
from mmists_jax.config import load_config
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.embeddings.store import TokenStore, compute_store_size
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runs.directory import RunDirectory
from tests.support.commands import IN_PROMPT, NO_PRIOR, SMALL, to_options
from tests.support.processes import (
    assert_memory_below,
    find_free_port,
    start_command,
    wait_for_exit,
    wait_until,
)


def build_device_environment(count):
    return {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": count}


def assert_same_to_rounding(run, fitted):
    ours = RunDirectory(run).read_metrics()
    single = fitted.model.snapshot.parse_metrics()
    for name in ("epoch", "train_loss", "val_mse"):
        np.testing.assert_allclose([x[name] for x in ours], [x[name] for x in single], rtol=1e-3)
    # Training amplifies rounding in a few weights, as where a ReLU's input is near 0.
    assert np.quantile(abs(Forecaster.load(run).model.weights - fitted.model.weights), 0.95) < 1e-3


@pytest.mark.slow
def test_training_on_four_devices_matches_one(source, fitted_with_prompt, tmp_path):
    command = ["mmists_jax.train", *source, *to_options(IN_PROMPT), "--run", tmp_path]
    with start_command(*command, **build_device_environment(4)) as process:
        assert "on 4 cpu devices" in wait_for_exit(process)
    assert_same_to_rounding(tmp_path, fitted_with_prompt)


@pytest.mark.slow
def test_training_on_two_hosts_matches_one(source, fitted, tmp_path):
    @contextlib.contextmanager
    def start_two_hosts():
        command = ["mmists_jax.train", *source, "--run", tmp_path, "--distributed"]
        address = f"127.0.0.1:{find_free_port()}"
        shared = {"JAX_COORDINATOR_ADDRESS": address, "JAX_COORDINATOR_BIND_ADDRESS": address}
        shared |= {"WORLD_SIZE": 2} | build_device_environment(1)
        with (
            start_command(*command, RANK=0, **shared) as a,
            start_command(*command, RANK=1, **shared) as b,
        ):
            yield a, b

    with start_two_hosts() as (first, _):
        wait_until((tmp_path / "checkpoints/latest/1").exists, first)  # its best is yet to be saved
    with start_two_hosts() as hosts:
        for process in hosts:
            assert "Resuming after epoch" in wait_for_exit(process)
    assert_same_to_rounding(tmp_path, fitted)


@pytest.mark.parametrize(
    ("environment", "position"),
    [
        ({}, (0, 1)),
        ({"RANK": 2, "WORLD_SIZE": 4, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}, (2, 4)),
        ({"SLURM_PROCID": 1, "SLURM_STEP_NUM_TASKS": 3}, (1, 3)),
        ({"SLURM_PROCID": 0, "SLURM_NTASKS": 8}, (0, 1)),  # a batch script without srun
        (
            {"SLURM_ARRAY_TASK_ID": 5, "SLURM_ARRAY_TASK_MIN": 1, "SLURM_ARRAY_TASK_COUNT": 5},
            (4, 5),
        ),
        (
            {"SLURM_ARRAY_TASK_ID": 1, "SLURM_ARRAY_TASK_COUNT": 3, "RANK": 1, "WORLD_SIZE": 2},
            (3, 6),
        ),
    ],
)
def test_worker_reads_rank_from_launcher(environment, position, monkeypatch):
    monkeypatch.setattr(os, "environ", {name: str(value) for name, value in environment.items()})
    assert Worker.from_environment() == position


def test_workers_reject_overlap_and_gaps(tmp_path, monkeypatch):
    with Worker(0, 2).lock_shard(tmp_path), Worker(1, 2).lock_shard(tmp_path):
        for baseline in (Worker(1, 2), Worker(), Worker(2, 3)):
            with pytest.raises(InputError, match="another process"), baseline.lock_shard(tmp_path):
                pass
    monkeypatch.setattr(os, "environ", {"SLURM_ARRAY_TASK_ID": "7", "SLURM_ARRAY_TASK_COUNT": "2"})
    with pytest.raises(InputError, match="without gaps"):
        Worker.from_environment()


def test_workers_on_different_devices_complete_store(fitted_with_prompt, tmp_path, monkeypatch):
    samples = fitted_with_prompt.load_evaluation_data(split="test").dataset.samples
    backbone = load_backbone(fitted_with_prompt.model.spec)
    for rank, tokens in enumerate([1024, 5000]):
        monkeypatch.setattr(type(backbone), "batch_tokens", tokens)
        store = extract_tokens(
            backbone.spec, samples, tmp_path, lambda _: backbone, Worker(rank, 2)
        )
        assert bool(len(store.find_missing_samples())) == (rank == 0)


@pytest.mark.slow
def test_torchrun_workers_exit_and_resume(source, vitals, notes, tiny_settings, tmp_path):
    config = load_config([], tiny_settings | {"data.history": "24h", "data.horizon": "6h"})
    data = load_dataset(config.apply_settings({"data.stride": "15min"}).data, vitals, notes)
    spec = EmbeddingSpec(config.embed, "", data.task)
    directory = spec.get_store_directory(data.samples, tmp_path)
    worker = [
        "embed.extract",
        *source,
        *to_options(IN_PROMPT),
        "--stride",
        "15min",
        "--store",
        tmp_path,
    ]

    def are_both_writing():
        sums = directory / "checksums.bin"
        return len(list(directory.glob(".lock-*"))) == 2 and sums.exists() and sums.stat().st_size

    launcher = [
        "--nproc-per-node=2",
        "--master-addr=127.0.0.1",
        f"--master-port={find_free_port()}",
    ]
    with start_command("torch.distributed.run", *launcher, "-m", *worker) as torchrun:
        wait_until(are_both_writing, torchrun)
        torchrun.kill()
        torchrun.communicate(timeout=300)  # ends when the workers let go of the pipe
    assert TokenStore(directory).count_unwritten_samples()

    array = {"SLURM_ARRAY_TASK_COUNT": 2, "SLURM_ARRAY_TASK_MIN": 1}
    with (
        start_command(*worker, SLURM_ARRAY_TASK_ID=1, **array) as first,
        start_command(*worker, SLURM_ARRAY_TASK_ID=2, **array) as second,
    ):
        extract_tokens(spec, data.samples, tmp_path / "alone")
        messages = wait_for_exit(first) + wait_for_exit(second)
    assert "Worker 2 of 2" in messages and "Resuming after" in messages
    TokenStore.open_verified_store(directory)
    assert (directory / "tokens.bin").read_bytes() == (tmp_path / "alone/tokens.bin").read_bytes()


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.slow
def test_training_memory_stays_below_store_size(tmp_path, monkeypatch):
    cap = 1_300_000_000
    width = 1024
    tokens = 128
    samples = 15_000
    record, step = np.divmod(np.arange(2 * samples), 2)
    table = pd.DataFrame({"id": record, "time": step, "x": np.sin(record + step)})
    table["split"] = np.array(["train"] * 4 + ["val"] + ["test"] * 5)[record % 10]
    table.to_parquet(tmp_path / "table.parquet")
    settings = SMALL | {
        "train.epochs": 1,
        "train.token_share": 1,
        "data.path": tmp_path / "table.parquet",
    }
    settings |= NO_PRIOR | {"data.history": 2, "data.horizon": 2, "data.split_column": "split"}
    config = load_config([], settings)
    data = load_dataset(config.data)

    # Zeros, in a sparse file that takes no room on the disk.
    directory = EmbeddingSpec(config.embed, "", data.task).get_store_directory(
        data.samples, tmp_path
    )
    directory.mkdir()
    lengths = np.full(len(data.samples), tokens)
    release = Release(revision=None, digest="")
    monkeypatch.setattr("shutil.disk_usage", lambda _: types.SimpleNamespace(free=np.inf))
    TokenStore.create(
        directory, lengths, np.empty((0, width)), fingerprint="", backbone="", release=release
    )
    os.truncate(directory / "tokens.bin", compute_store_size(lengths, width))
    checksum = zlib.crc32(bytes(compute_store_size(lengths[:1], width)))
    np.full(len(lengths), checksum, "<u4").tofile(directory / "checksums.bin")
    assert compute_store_size(lengths, width) > 3 * cap

    options = ["--store", tmp_path, "--run", tmp_path / "run", *to_options(settings)]
    with start_command("mmists_jax.train", *options) as process:
        assert_memory_below(cap, process)
        wait_for_exit(process)
    assert len(RunDirectory(tmp_path / "run").read_metrics()) == 1
