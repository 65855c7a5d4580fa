"""Data parallelism: every device holds all the weights and a slice of each batch.

Every host plans the same batches, so neither they nor the result depend on the number of devices.
"""

import collections
import functools
import logging
import os
import subprocess
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Int

from mmists_jax.errors import InputError

Tensor = jax.Array | np.ndarray

Item = TypeVar("Item")

log = logging.getLogger("mmists")


class Devices:
    """A one-dimensional mesh, whose axis splits each batch."""

    def __init__(self, devices: Sequence[jax.Device]) -> None:
        warn_of_unused_gpu()
        self.count = len(devices)
        self.platform = devices[0].platform
        self._mesh = Mesh(np.array(devices), ("batch",))
        self.replicated = NamedSharding(self._mesh, PartitionSpec())

    def __str__(self) -> str:
        return self.platform if self.count == 1 else f"{self.count} {self.platform} devices"

    def get_split_sharding(self, axis: int) -> NamedSharding:
        """The sharding that divides `axis` among the devices."""
        return NamedSharding(self._mesh, PartitionSpec(*[None] * axis, "batch"))

    def compile_function(self, function: Callable[..., Any], *shardings: NamedSharding) -> Any:
        """Compiles `function` for arguments with these `shardings`. Its results are replicated."""
        return jax.jit(
            function,
            in_shardings=shardings,
            out_shardings=self.replicated,
            compiler_options=get_compiler_options(),
        )

    def put_arrays(self, tree: Any, sharding: NamedSharding) -> Any:
        """Copies this host's shards of `tree`, which every host holds, to its devices."""
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), tree
        )

    def get_local_indices(self, length: int) -> Int[np.ndarray, " local"]:
        """The indices that this host's devices hold, of an axis that is split among all devices."""
        is_local = [device.process_index == jax.process_index() for device in self._mesh.devices]
        return np.flatnonzero(np.repeat(is_local, length // self.count))

    def put_local_arrays(self, tree: Any) -> Any:
        """Joins the hosts' trees, each of which has its `get_local_indices` of the first axis."""
        sharding = self.get_split_sharding(0)
        if sharding.is_fully_addressable:
            return jax.device_put(tree, sharding)
        return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), tree)


def get_default_device() -> jax.Device:
    """Returns the device of a new array, which `jax.default_device` sets for the calling thread."""
    (device,) = jax.device_put(False).devices()
    return device


def enable_float64() -> AbstractContextManager[Any]:
    """Enables JAX's 64-bit types for the calling thread, within a `with` block."""
    module = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved in JAX 0.8
    return module.enable_x64(True)


@functools.cache
def get_compiler_options(is_reused: bool = False) -> dict[str, Any] | None:
    """Returns XLA's options for the default backend.

    On a CPU they take a third of the time to compile, for code that is as fast. A program that
    `is_reused` between tables is optimised even if JAX's setting says otherwise.
    """
    if jax.default_backend() != "cpu":
        return None
    level = int(is_reused or not jax.config.read("jax_disable_most_optimizations"))
    options = {"xla_backend_optimization_level": level, "xla_cpu_use_fusion_emitters": False}
    try:
        jax.jit(lambda: 0, compiler_options=options).lower().compile()
    except jax.errors.JaxRuntimeError:  # not every supported XLA has the second option
        del options["xla_cpu_use_fusion_emitters"]
    return options


def iterate_with_lookahead(items: Iterable[Item], count: int) -> Iterator[Item]:
    """Takes `count` items ahead, so that the host dispatches work before it waits for a result."""
    pending: collections.deque[Item] = collections.deque()
    for item in items:
        pending.append(item)
        if len(pending) > count:
            yield pending.popleft()
    yield from pending


def join_hosts() -> None:
    """Connects this process to the other hosts of a distributed run.

    Under Slurm, MPI or on a TPU pod, JAX finds them itself.
    """
    try:
        hosts = int(os.environ["WORLD_SIZE"]) if "WORLD_SIZE" in os.environ else None
        rank = int(os.environ["RANK"]) if "RANK" in os.environ else None
        jax.distributed.initialize(
            num_processes=hosts, process_id=rank, local_device_ids=_get_bound_device_ids()
        )
    except (ValueError, TypeError) as error:
        raise InputError(
            f"--distributed could not find the other hosts ({error}); start it with srun or "
            "mpirun, or set JAX_COORDINATOR_ADDRESS, WORLD_SIZE and RANK"
        ) from None


def _get_bound_device_ids() -> list[int] | None:
    """The GPUs that the launcher bound to this task, if it did.

    JAX would take the GPU whose index is the task's local rank, which such a task cannot see.
    """
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    count = len(visible.split(",")) if visible else 0
    is_bound = count == 1 or (count > 1 and "SLURM_GPUS_PER_TASK" in os.environ)
    return list(range(count)) if is_bound and "JAX_LOCAL_DEVICE_IDS" not in os.environ else None


@functools.cache
def warn_of_unused_gpu() -> None:
    """Warns once per process, unless the user selected the CPU."""
    if os.environ.get("JAX_PLATFORMS") or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return
    if jax.default_backend() == "cpu" and _has_nvidia_gpu():
        log.warning(
            "This machine has an NVIDIA GPU, but JAX runs on the CPU. To use the GPU, install the "
            "extra `mmists[cuda]`."
        )


def _has_nvidia_gpu() -> bool:
    try:
        return b"GPU" in subprocess.check_output(["nvidia-smi", "-L"], timeout=10)
    except (OSError, subprocess.SubprocessError):
        return False


def broadcast_flag(flag: bool) -> bool:
    """Waits for all hosts, and returns the primary host's `flag`."""
    if jax.process_count() == 1:
        return flag
    return bool(multihost_utils.broadcast_one_to_all(np.int32(flag)))


def run_on_primary_host(write: Callable[[], object]) -> None:
    """One host writes to the shared directory while the others wait. If it fails, all stop."""
    failure: Exception | None = None
    if jax.process_index() == 0:
        try:
            write()
        except (InputError, OSError) as error:
            failure = error
    if broadcast_flag(failure is not None):
        raise failure or InputError("the first host could not write the run; see its message")


def has_native_bfloat16() -> bool:
    """Whether the default backend computes bfloat16 in hardware.

    CUDA GPUs before compute capability 8, such as the T4 and V100, only emulate it.
    """
    if jax.default_backend() != "gpu":
        return jax.default_backend() == "tpu"
    capability = str(getattr(jax.local_devices()[0], "compute_capability", ""))
    return capability.split(".")[0] not in ("5", "6", "7")
