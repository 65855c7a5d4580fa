import gc
import itertools
import os
import re
import resource
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime import chunks, spill
from mmists_jax.runtime.sorting import iterate_partitions
from tests.large import random_tables

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc/self")


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("MMISTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/spill"


@pytest.fixture
def config(tmp_path):
    rows = random_tables.generate_rows(np.random.default_rng(0), 10)
    rows.to_parquet(tmp_path / "rows.parquet")
    return DataConfig(path=str(tmp_path / "rows.parquet"), history="2d", horizon="1d")


def list_open_files(directory):
    gc.collect()
    links = (link for link in Path("/proc/self/fd").iterdir() if link.exists())
    return [link for link in links if os.readlink(link).startswith(str(directory))]


def test_small_table_touches_no_disk(config, directory):
    load_dataset(config)
    assert not directory.exists()


@needs_linux
def test_spill_files_are_private_unnamed_and_freed(config, directory, tiny_chunks):
    with tiny_chunks(50):
        dataset = load_dataset(config)
    assert {stat.S_IMODE(file.stat().st_mode) for file in list_open_files(directory)} == {0o600}
    assert stat.S_IMODE(directory.stat().st_mode) == 0o700 and not any(directory.iterdir())
    del dataset
    spill._RELEASER.release_pages()  # waits for the thread to drop its references
    assert not list_open_files(directory)


@pytest.mark.parametrize(
    "write",
    [
        lambda: spill.allocate_array((100_000,), float),
        lambda: chunks.copy_column(np.zeros(100_000)),
        lambda: spill.ObjectFile().write_object(np.zeros(100_000)),
    ],
)
def test_full_disk_raises_input_error(write, directory, tiny_chunks):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with tiny_chunks(1000), pytest.raises(InputError, match=r"cache/spill cannot .* MMISTS_CACHE"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        try:
            write()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@needs_linux
def test_released_pages_leave_memory_and_keep_their_contents(directory, tiny_chunks):
    with tiny_chunks(1000):
        array = spill.allocate_array((100_000,), np.int64)
        array[:] = np.arange(len(array))
        spill._RELEASER.release_pages()
    mappings = Path("/proc/self/smaps").read_text()
    assert re.findall(rf"(?s){re.escape(str(directory))}.*?Rss: +(\d+)", mappings) == ["0"]
    np.testing.assert_array_equal(array, np.arange(len(array)))


def test_long_record_spans_partitions_of_bounded_length(tiny_chunks):
    time = np.random.default_rng(0).integers(0, 2000, 5000).astype(float)
    with tiny_chunks(200):
        times = [part for _, part in iterate_partitions(np.zeros(len(time), np.int8), time)]
    assert max(map(len, times)) < 300 and sum(map(len, times)) == len(time)
    assert all(earlier.max() < later.min() for earlier, later in itertools.pairwise(times))
