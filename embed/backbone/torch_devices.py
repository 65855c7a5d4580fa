"""A worker's device, precision and thread pool."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

from mmists_jax.config import Precision
from mmists_jax.errors import InputError

# LOCAL_RANK takes precedence: inside a Slurm job, torchrun's workers share one SLURM_LOCALID.
RANK_VARIABLES = ("LOCAL_RANK", "SLURM_LOCALID")


def select_device() -> torch.device:
    """Returns this worker's accelerator and makes it current, or else returns the CPU."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None:
        return torch.device("cpu")
    # A launcher may expose all of a machine's devices to each worker, or only the assigned one.
    device = torch.device(accelerator.type, _read_local_rank() % torch.accelerator.device_count())
    _set_current_device(device)
    return device


def get_precision_options(precision: Precision, device: torch.device) -> dict[str, Any]:
    """Returns the options of `from_pretrained` that give `precision` on `device`."""
    if precision == "float32" or (precision == "auto" and not _has_bfloat16(device)):
        return {"dtype": torch.float32}
    # Without AMX, a CPU computes plain bfloat16 products faster than fused attention.
    fused = device.type != "cpu" or torch.cpu._is_amx_tile_supported()
    return {"dtype": torch.bfloat16, "attn_implementation": None if fused else "eager"}


@contextmanager
def open_parallel_map(device: torch.device, jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yields a `map` that runs `jobs` batches on a thread pool.

    On a CPU, one batch for each core is faster than all cores on each batch.
    """
    cores = torch.get_num_threads()

    def start_thread() -> None:
        torch.set_num_threads(1 if jobs > 1 else cores)
        _set_current_device(device)

    # On CUDA, a second thread prepares a batch while the first waits. MPS is not thread-safe.
    workers = max(1, min(jobs, {"cpu": cores, "cuda": 2}.get(device.type, 1)))
    pool = ThreadPoolExecutor(workers, initializer=start_thread)
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(cores)
        if device.type == "cuda":
            torch.cuda.empty_cache()  # JAX allocates on the same GPU next


def _has_bfloat16(device: torch.device) -> bool:
    """Whether bfloat16 is native. Emulated bfloat16 is far slower than float32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu._is_avx512_bf16_supported())


def _read_local_rank() -> int:
    for name in RANK_VARIABLES:
        if text := os.environ.get(name):
            try:
                return max(0, int(text))  # some launchers set -1 for a single process
            except ValueError:
                raise InputError(f"{name} is {text!r}, and must be an integer") from None
    return 0


def _set_current_device(device: torch.device) -> None:
    # Each thread starts on device 0, where it would take memory from another worker.
    if device.index:
        torch.accelerator.set_device_index(device.index)
