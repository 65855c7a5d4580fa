"""The public data sets, each as a long table."""

import contextlib
import hashlib
import zipfile
from pathlib import Path

import numpy as np

from mmists_jax.data.table import Observations, Table
from mmists_jax.errors import InputError
from mmists_jax.io.datasets import activity, physionet, time_imm, ushcn
from mmists_jax.io.datasets.benchmark import Benchmark
from mmists_jax.io.datasets.mimic import reader
from mmists_jax.runtime.filesystem import (
    get_cache_directory,
    make_private_directory,
    write_atomically,
)

BENCHMARKS = {
    "activity": activity.BENCHMARK,
    "physionet": physionet.BENCHMARK,
    "ushcn": ushcn.BENCHMARK,
    "mimic": reader.BENCHMARK,
    **time_imm.BENCHMARKS,
}
# Increment this when a reader's result changes, to invalidate cached tables.
PARSE_VERSION = 2


def read_benchmark(name: str, path: Path | None) -> Table:
    """Reads the files at `path`, or downloads them. A slow reader's table is cached."""
    benchmark = BENCHMARKS[name]
    files = _download_files(name, benchmark) if path is None else _find_files(name, benchmark, path)
    if not benchmark.cached:
        return _parse_files(name, path, files)
    stats = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    key = hashlib.sha256(repr((PARSE_VERSION, stats)).encode()).hexdigest()[:16]
    cached = get_cache_directory("tables") / f"{name}-{key}.npz"
    with contextlib.suppress(FileNotFoundError, zipfile.BadZipFile, EOFError, ValueError):
        return _restore_table(cached)
    table = _parse_files(name, path, files)
    with write_atomically(cached) as scratch:
        np.savez(scratch, ids=table.ids, variables=table.variables, **vars(table.observations))
        scratch.chmod(0o600)  # patient data must be private even in a shared cache directory
    return _restore_table(cached)


def is_scored_in_ranges(name: str | None) -> bool:
    """Whether the benchmark `name` measures errors as fractions of each variable's range."""
    return name is not None and BENCHMARKS[name].scored_in == "ranges"


def _restore_table(cached: Path) -> Table:
    with np.load(cached) as stored:
        arrays = dict(stored)
    ids, variables = (tuple(arrays.pop(names).tolist()) for names in ("ids", "variables"))
    return Table(ids, variables, Observations(**arrays))


def _parse_files(name: str, path: Path | None, files: list[Path]) -> Table:
    try:
        return BENCHMARKS[name].read(files)
    except Benchmark.MALFORMED as error:
        raise InputError(
            f"{path or files[0].parent} does not hold the {name} data as published: {error}"
        ) from None


def _find_files(name: str, benchmark: Benchmark, path: Path) -> list[Path]:
    if not path.exists():
        raise InputError(f"{path} does not exist")
    files = [path] if path.is_file() else benchmark.find(path)
    if not files and (path / name).is_dir():  # one --data may serve a study's several sources
        files = benchmark.find(path / name)
    if not files:
        raise InputError(f"{path} holds none of the {name} files: {', '.join(benchmark.files)}")
    return files


def _download_files(name: str, benchmark: Benchmark) -> list[Path]:
    if not benchmark.downloadable:
        raise InputError(
            f"mmists does not download {name}; get it from {benchmark.url} and give its directory "
            "with --data"
        )
    import pooch  # imported lazily, as few commands download

    directory = make_private_directory(get_cache_directory("downloads") / name)
    try:
        return [
            Path(pooch.retrieve(benchmark.url + file, digest, fname=file, path=directory))
            for file, digest in benchmark.files.items()
        ]
    except (OSError, ValueError) as error:
        cause = "wrong checksum" if "hash" in str(error) else type(error).__name__
        raise InputError(
            f"could not download {name} from {benchmark.url} ({cause}); "
            f"fetch {', '.join(benchmark.files)} yourself and give their directory with --data"
        ) from None
