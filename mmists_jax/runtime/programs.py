"""Compiled functions, kept in the cache directory, so that a forecast imports no Flax module.

With `MMISTS_PROGRAM_CACHE=jax`, every process traces them with `jax.jit` instead, and JAX's own
persistent cache applies. That is slower to start, but its key is the computation, not the source,
so its entries survive edits to the package.
"""

import contextlib
import functools
import hashlib
import importlib.metadata
import logging
import math
import os
import pickle
import sys
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, NamedTuple

import jax
from jax._src.config import persistent_cache_min_compile_time_secs
from jax.experimental import serialize_executable
from jaxlib import xla_client

from mmists_jax.runtime.devices import get_compiler_options, get_default_device
from mmists_jax.runtime.filesystem import delete_oldest_files, get_cache_directory, write_atomically

log = logging.getLogger("mmists")

DIGEST_SIZE = 32
MAX_ENTRY_COUNT = 500  # of a few megabytes each
# The distributions whose code runs while a function is traced or compiled.
TRACED_DISTRIBUTIONS = ("chex", "flax", "jax", "jaxlib", "numpy", "optax")
COMPILER_VARIABLES = ("XLA_FLAGS", "LIBTPU_INIT_ARGS")
COMPILER_SETTINGS = (
    "jax_enable_x64",
    "jax_default_matmul_precision",
    "jax_disable_most_optimizations",
    "jax_optimization_level",
    "jax_memory_fitting_level",
)

Function = Callable[..., Any]


def read_or_compute(key: object, compute: Callable[[], bytes]) -> bytes:
    """Caches `compute` for this `key`, source and library versions. The cache may be unwritable."""
    content = _read_entry(key)
    if content is None:
        content = compute()
        _write_entry(key, content)
    return content


class _Signature(NamedTuple):
    """What selects an executable, and may differ between the calls of one process."""

    structure: Any
    arrays: tuple[tuple[tuple[int, ...], Any], ...]  # the shape and dtype of each leaf
    device: Any
    settings: tuple[Hashable, ...]


class StoredProgram:
    """A function on one device, which returns a tuple of arrays. Each shape is compiled once.

    As with `jax.jit`, it runs on the device that its arguments are committed to, or else on the
    default device, and runs eagerly under `jax.disable_jit`. Threads may share it.

    Args:
        key: Must determine the function that `build` returns, up to its arguments' shapes.
        build: Returns the function. It is not called if the executable is in the cache.
        is_reused: Whether many tables share the program, so that it is worth optimising.
    """

    def __init__(self, key: object, build: Callable[[], Function], is_reused: bool = False) -> None:
        self._key = key
        self._build = functools.cache(build)
        self._is_reused = is_reused
        self._executables: dict[_Signature, Function] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        """Runs the executable for these `arguments`, loading or compiling it on first use."""
        settings = jax.config.values
        if settings["jax_disable_jit"]:
            return tuple(self._build()(*jax.device_put(arguments)))
        leaves, structure = jax.tree.flatten(arguments)
        signature = _Signature(
            structure,
            tuple((leaf.shape, leaf.dtype) for leaf in leaves),
            _select_device(leaves),
            tuple(settings[name] for name in COMPILER_SETTINGS),
        )
        if signature not in self._executables:
            with self._lock:
                if signature not in self._executables:  # another thread may have added it
                    self._executables[signature] = self._load_or_compile(signature)
        return tuple(self._executables[signature](*leaves))

    def _load_or_compile(self, signature: _Signature) -> Function:
        if os.environ.get("MMISTS_PROGRAM_CACHE") == "jax":
            return self._compile_function(signature, "jitted_program")
        key = self._key, self._is_reused, signature, _describe_hardware(signature.device)
        executable = _load_executable(key, signature.device)
        if executable is None:
            # JAX's own cache must hold no copy: an executable from it cannot be serialised again.
            with persistent_cache_min_compile_time_secs(math.inf):
                executable = self._compile_function(signature, "stored_program")
            _store_executable(key, executable)
        return executable

    def _compile_function(self, signature: _Signature, name: str) -> jax.stages.Compiled:
        """`name` is part of the key in JAX's own cache."""
        function = self._build()

        def run_flat(*leaves: Any) -> tuple[Any, ...]:
            return tuple(function(*jax.tree.unflatten(signature.structure, leaves)))

        run_flat.__name__ = name
        shapes = (jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in signature.arrays)
        jitted = jax.jit(run_flat, compiler_options=get_compiler_options(self._is_reused))
        with jax.default_device(signature.device):
            return jitted.lower(*shapes).compile()


def _select_device(leaves: list[Any]) -> jax.Device:
    committed = (leaf for leaf in leaves if isinstance(leaf, jax.Array) and leaf.committed)
    array = next(committed, None)
    if array is None:
        return get_default_device()
    (device,) = array.devices()
    return device


def _load_executable(key: object, device: jax.Device) -> jax.stages.Compiled | None:
    content = _read_entry(key)
    if content is None:
        return None
    try:
        code, arguments, results = pickle.loads(content)
        return serialize_executable.deserialize_and_load(
            code, arguments, results, device.client, [device]
        )
    except Exception:  # unpickling can raise any type, and compiling again is always correct
        log.debug("A cached executable failed to load.", exc_info=True)
        return None


def _store_executable(key: object, executable: jax.stages.Compiled) -> None:
    # Not every backend can serialise.
    with contextlib.suppress(jax.errors.JaxRuntimeError, NotImplementedError, ValueError):
        _write_entry(key, pickle.dumps(serialize_executable.serialize(executable)))


def _read_entry(key: object) -> bytes | None:
    """Returns None if the entry is absent or corrupt."""
    try:
        path = _get_entry_path(key)
        stored = path.read_bytes()
    except OSError:
        return None
    with contextlib.suppress(OSError):
        os.utime(path)  # so that the least recently used entries are deleted first
    content = stored[DIGEST_SIZE:]
    return content if hashlib.sha256(content).digest() == stored[:DIGEST_SIZE] else None


def _write_entry(key: object, content: bytes) -> None:
    with contextlib.suppress(OSError):
        path = _get_entry_path(key)
        with write_atomically(path) as scratch:
            scratch.write_bytes(hashlib.sha256(content).digest() + content)
        delete_oldest_files(path.parent, MAX_ENTRY_COUNT)


def _get_entry_path(key: object) -> Path:
    name = hashlib.sha256(repr((key, _describe_software())).encode()).hexdigest()
    return get_cache_directory("programs") / name


@functools.cache
def _describe_software() -> object:
    paths = sorted(Path(__file__).parents[1].rglob("*.py"))
    source_digest = hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
    versions = [importlib.metadata.version(name) for name in TRACED_DISTRIBUTIONS]
    return source_digest, sys.version_info[:2], versions


def _describe_hardware(device: jax.Device) -> object:
    """The compiler's target and flags. The topology includes a CPU's instruction set."""
    try:
        topology: Any = xla_client.get_topology_for_devices([device])
        # JAX 0.7, the oldest supported release, has only `serialize`.
        describe = getattr(topology, "fingerprint", None) or topology.serialize
        fingerprint = describe()
    except jax.errors.JaxRuntimeError:  # some accelerators have none
        fingerprint = None
    flags = [os.environ.get(name) for name in COMPILER_VARIABLES]
    platform = jax.default_backend(), device.client.platform_version
    return fingerprint, platform, device.device_kind, flags
