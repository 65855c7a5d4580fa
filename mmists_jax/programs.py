"""Compiled functions, kept in the cache directory, so that a forecast imports no Flax module."""

import contextlib
import functools
import hashlib
import os
import pickle
import secrets
import threading
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any

import jax
import jaxlib.version
from jax.experimental import serialize_executable
from jaxlib import xla_client

from mmists_jax.devices import get_compiler_options
from mmists_jax.filesystem import get_cache_directory, write_atomically

DIGEST_SIZE = 32
MAX_ENTRY_COUNT = 500  # of a few megabytes each


def read_or_compute(key: object, compute: Callable[[], bytes]) -> bytes:
    """Caches `compute` for this `key`, package source and backend. The cache may be unwritable."""
    name = hashlib.sha256(repr((key, _describe_environment())).encode()).hexdigest()
    with contextlib.suppress(OSError):
        stored = (get_cache_directory("programs") / name).read_bytes()
        if hashlib.sha256(stored[DIGEST_SIZE:]).digest() == stored[:DIGEST_SIZE]:
            return stored[DIGEST_SIZE:]
    content = compute()
    with contextlib.suppress(OSError):
        directory = get_cache_directory("programs")
        with write_atomically(directory / name) as path:
            path.write_bytes(hashlib.sha256(content).digest() + content)
        entries = filter(Path.is_file, directory.iterdir())
        for oldest in sorted(entries, key=os.path.getmtime)[:-MAX_ENTRY_COUNT]:
            oldest.unlink(missing_ok=True)
    return content


class StoredProgram:
    """A function on one device, which returns a tuple of arrays. Each shape is compiled once.

    `key` must determine the function that `build` returns, up to its arguments' shapes.
    """

    def __init__(
        self, key: object, build: Callable[[], Callable[..., Any]], is_reused: bool = False
    ) -> None:
        self._key, self._build, self._is_reused = key, functools.cache(build), is_reused
        self._compiled: dict[Hashable, Any] = {}
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> tuple[Any, ...]:
        leaves, structure = jax.tree.flatten(arguments)
        signature = structure, tuple((leaf.shape, leaf.dtype) for leaf in leaves)
        with self._lock:
            if signature not in self._compiled:
                self._compiled[signature] = self._load_or_compile(signature, leaves)
        return tuple(self._compiled[signature](*leaves))

    def _load_or_compile(self, signature: tuple[Any, Hashable], leaves: list[Any]) -> Any:
        @functools.cache
        def compile_function() -> Any:
            function = self._build()

            def run_flat(*leaves: Any) -> tuple[Any, ...]:
                return tuple(function(*jax.tree.unflatten(signature[0], leaves)))

            # A new name misses JAX's own cache, whose executables cannot be serialised again.
            run_flat.__name__ = f"stored_{secrets.token_hex(8)}"
            shapes = (jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
            options = get_compiler_options(self._is_reused)
            return jax.jit(run_flat, compiler_options=options).lower(*shapes).compile()

        def serialise_function() -> bytes:
            return pickle.dumps(serialize_executable.serialize(compile_function()))

        # A backend may be unable to serialise, and an entry may be for another machine.
        with contextlib.suppress(jax.errors.JaxRuntimeError, NotImplementedError):
            content = read_or_compute((self._key, signature), serialise_function)
            if not compile_function.cache_info().currsize:
                code, arguments, results = pickle.loads(content)
                return serialize_executable.deserialize_and_load(
                    code, arguments, results, execution_devices=jax.local_devices()[:1]
                )
        return compile_function()


def _describe_environment() -> object:
    """All that machine code depends on. The topology includes a CPU's instruction set."""
    names = "enable_x64", "default_matmul_precision", "disable_most_optimizations"
    settings = [jax.config.values[f"jax_{name}"] for name in names], os.environ.get("XLA_FLAGS")
    device = jax.local_devices()[0]
    try:
        topology: Any = xla_client.get_topology_for_devices([device])
        hardware = getattr(topology, "fingerprint", None) or topology.serialize  # JAX 0.7 has this
        hardware = hardware()
    except jax.errors.JaxRuntimeError:  # some accelerators have none
        hardware = None
    versions = jax.__version__, jaxlib.version.__version__, device.client.platform_version
    return _compute_source_digest(), versions, settings, hardware, device.id, device.device_kind


@functools.cache
def _compute_source_digest() -> str:
    paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
