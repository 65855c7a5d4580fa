"""GPUs, launchers, Windows and a missing model hub, by way of mocks."""

import os
import subprocess
import sys
import tempfile
import threading
import types
from pathlib import Path

import jax
import pytest
import torch

from embed.backbone import torch_devices as torch_devices
from embed.backbone.weight_files import locate_backbone
from mmists_jax import InputError
from mmists_jax.runtime import devices
from mmists_jax.runtime.devices import has_native_bfloat16

COMPILING_SCRIPT = """
from mmists_jax.cli import runner
runner.prepare_jax()
import jax
jax.jit(lambda x: x + 1)(1.0)
"""


@pytest.mark.parametrize(
    ("capability", "expected"), [("7.0", False), ("7.5", False), ("8.0", True), ("12.0", True)]
)
def test_bfloat16_needs_native_gpu_support(monkeypatch, capability, expected):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(
        jax, "local_devices", lambda: [types.SimpleNamespace(compute_capability=capability)]
    )
    assert has_native_bfloat16() == expected
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation: expected or including_emulation
    )
    assert (
        torch_devices.get_precision_options("auto", torch.device("cuda"))["dtype"] == torch.bfloat16
    ) == expected


def test_mps_extraction_uses_one_thread():
    def get_thread_id(_):
        threading.Event().wait(0.01)
        return threading.get_ident()

    with torch_devices.open_parallel_map(torch.device("mps"), 8) as map_jobs:
        assert len(set(map_jobs(get_thread_id, range(8)))) == 1


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"CUDA_VISIBLE_DEVICES": "3"}, [0]),
        ({"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPUS_PER_TASK": "2"}, [0, 1]),
        ({"CUDA_VISIBLE_DEVICES": "0,1,2,3"}, None),
    ],
)
def test_join_hosts_uses_gpus_bound_to_task(monkeypatch, environment, expected):
    options = {}
    monkeypatch.setattr(jax.distributed, "initialize", options.update)
    for name, value in (environment | {"SLURM_LOCALID": "1"}).items():
        monkeypatch.setenv(name, value)
    devices.join_hosts()
    assert options["local_device_ids"] == expected


def test_unused_gpu_warns_once(monkeypatch, tmp_path, caplog):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU 0: Mock\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cpus = jax.devices()
    for is_cpu_chosen in (True, False):
        if not is_cpu_chosen:
            monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
            monkeypatch.delenv("JAX_PLATFORMS")
        devices.warn_of_unused_gpu.cache_clear()
        for _ in range(2):
            devices.Devices(cpus)
        assert caplog.text.count("mmists[cuda]") == (not is_cpu_chosen)


@pytest.mark.parametrize(("given", "expected"), [(None, "false"), ("true", "true")])
def test_import_disables_gpu_preallocation(monkeypatch, given, expected):
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    monkeypatch.delenv(name)
    environment = os.environ | ({name: given} if given else {})
    command = [sys.executable, "-c", f"import mmists_jax, os; print(os.environ[{name!r}])"]
    assert subprocess.check_output(command, env=environment, text=True).strip() == expected


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_predict_unmaps_tokens_before_deletion(fitted, notes, vitals, monkeypatch):
    cleanup = tempfile.TemporaryDirectory.cleanup
    mapped = []

    def record_and_clean_up(directory):
        mapped.append(directory.name in Path("/proc/self/maps").read_text())
        cleanup(directory)

    monkeypatch.setattr(tempfile.TemporaryDirectory, "cleanup", record_and_clean_up)
    fitted.predict(vitals[:50], notes=notes, every="6h")
    assert mapped and not any(mapped)


def test_truncated_compiled_program_is_replaced(tmp_path):
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    environment["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    command = [sys.executable, "-c", COMPILING_SCRIPT]
    subprocess.run(command, env=environment, check=True)
    (entry,) = tmp_path.glob("*-cache")
    os.truncate(entry, 100)
    assert not subprocess.run(command, env=environment, check=True, capture_output=True).stderr
    assert entry.stat().st_size > 100


def test_unavailable_backbone_names_remedies(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"'nobody/nothing'.*--backbone DIR.*--no-mllm"):
        locate_backbone("nobody/nothing", None, None)
