"""Programs that are kept in the cache directory."""

import os

import jax
import numpy as np
import pandas as pd
import pytest

from mmists_jax.batching.layout import Layout
from mmists_jax.config import load_config
from mmists_jax.programs import StoredProgram, read_or_compute
from mmists_jax.sources.demo_data import generate_vitals
from mmists_jax.sources.loading import load_dataset
from tests.support.commands import run_command


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMISTS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def fail_build():
    raise AssertionError("the function was traced again")


def test_stored_program_is_traced_once_for_each_key_and_shape(cache):
    x = np.arange(3, dtype=np.float32)
    StoredProgram("double", lambda: lambda tree: (2 * tree["x"], None))({"x": x})
    doubled, nothing = StoredProgram("double", fail_build)({"x": x})
    assert doubled.tolist() == [0, 2, 4] and nothing is None
    for key, argument in (("triple", x), ("double", x[:2])):
        with pytest.raises(AssertionError, match="traced again"):
            StoredProgram(key, fail_build)({"x": argument})


def test_stored_program_loads_although_jax_has_cached_its_function(cache):
    x = np.ones((64, 64), np.float32)
    with jax._src.config.persistent_cache_min_compile_time_secs(0):
        for key in ("first", "second"):
            StoredProgram(key, lambda: lambda x: (jax.numpy.tanh(x) + 1,))(x)
    np.testing.assert_allclose(StoredProgram("second", fail_build)(x)[0], np.tanh(x) + 1, rtol=1e-5)


def test_corrupt_entry_is_replaced(cache):
    assert read_or_compute("key", lambda: b"first") == b"first"
    (path,) = (cache / "programs").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert read_or_compute("key", lambda: b"second") == b"second"
    assert read_or_compute("key", fail_build) == b"second"


def test_oldest_entries_are_deleted(cache, monkeypatch):
    monkeypatch.setattr("mmists_jax.programs.MAX_ENTRY_COUNT", 1)
    read_or_compute("old", lambda: b"first")
    os.utime(*(cache / "programs").iterdir(), (0, 0))
    read_or_compute("new", lambda: b"second")
    assert read_or_compute("new", fail_build) == b"second"
    assert read_or_compute("old", lambda: b"again") == b"again"


def test_similar_small_tables_share_their_shapes():
    config = load_config([], {"data.history": "24h", "data.horizon": "6h"})
    tables = (generate_vitals(count, seed=count)[0] for count in (40, 60, 80, 800))
    datasets = (load_dataset(config.data, table) for table in tables)
    *small, large = (Layout.fit(data["train"], config.model, 32, 0) for data in datasets)
    assert len(set(small)) == 1
    assert len(large.lengths) > 1


def test_unwritable_cache_is_not_an_error(cache):
    cache.write_text("a file")
    assert read_or_compute("key", lambda: b"content") == b"content"


def test_repeated_predict_imports_no_flax_orbax_or_torch(fitted, vitals, tmp_path, monkeypatch):
    fitted.save(tmp_path / "run")
    table = vitals[vitals["id"] == vitals["id"][0]]
    table.to_parquet(tmp_path / "table.parquet")
    expected = fitted.predict(table, every="3h")
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    arguments = "--run", "run", "--data", "table.parquet", "--every", "3h", "--out", "out.parquet"
    run_command("mmists_jax.predict", *arguments, cwd=tmp_path)
    result = run_command("mmists_jax.predict", *arguments, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jax" in imported and not imported & {"flax", "orbax", "torch", "optax"}
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet")["forecast"], expected["forecast"], rtol=1e-5
    )
