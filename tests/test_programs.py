"""Programs that are kept in the cache directory."""

import hashlib
import importlib.metadata
import os
import pickle
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pandas as pd
import pytest
from jax.experimental.compilation_cache import compilation_cache

from mmists_jax import Forecaster
from mmists_jax.config import load_config
from mmists_jax.io.demo_data import generate_vitals
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime import programs
from mmists_jax.runtime.devices import enable_float64
from mmists_jax.runtime.programs import StoredProgram, read_or_compute
from tests.support.commands import run_command

# Prints the device of each result. `sys.argv[1]` says whether the function may be traced.
DEVICES_SCRIPT = """
import sys
import jax, numpy as np
from mmists_jax.runtime.programs import StoredProgram

def build():
    assert sys.argv[1] == "cold"
    return lambda x: (x + 1,)

program = StoredProgram("increment", build)
x = np.zeros(2, np.float32)
with jax.default_device(jax.devices()[2]):
    results = [program(x), program(jax.device_put(x, jax.devices()[1]))]
results.append(program(x))
assert all(y.tolist() == [1, 1] for (y,) in results)
print(*(y.device.id for (y,) in results))
"""


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MMISTS_CACHE", str(tmp_path / "cache"))
    monkeypatch.delenv("MMISTS_PROGRAM_CACHE", raising=False)
    return tmp_path / "cache"


@pytest.fixture
def jax_cache(tmp_path):
    """JAX's own persistent cache, empty, which keeps even the shortest compilation."""
    directory = tmp_path / "jax"
    directory.mkdir()
    compilation_cache.reset_cache()
    with (
        jax._src.config.compilation_cache_dir(str(directory)),
        jax._src.config.persistent_cache_min_compile_time_secs(0),
    ):
        yield directory
    compilation_cache.reset_cache()


def build_doubling():
    return lambda x: (2 * x,)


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


def test_stored_program_leaves_no_copy_in_jax_cache(cache, jax_cache):
    x = np.ones((64, 64), np.float32)
    for key in ("first", "second"):
        StoredProgram(key, lambda: lambda x: (jax.numpy.tanh(x) + 1,))(x)
    np.testing.assert_allclose(StoredProgram("second", fail_build)(x)[0], np.tanh(x) + 1, rtol=1e-5)
    assert not list(jax_cache.glob("*program*"))


def test_jax_cache_mode_keys_entries_by_computation(cache, jax_cache, monkeypatch):
    monkeypatch.setenv("MMISTS_PROGRAM_CACHE", "jax")
    for key in ("before an edit", "after an edit"):
        assert StoredProgram(key, build_doubling)(np.ones(5, np.float32))[0].tolist() == [2] * 5
    assert len(list(jax_cache.glob("*program*"))) == 1
    assert not cache.exists()


def test_stored_program_runs_on_default_or_committed_device(cache):
    environment = os.environ | {"XLA_FLAGS": "--xla_force_host_platform_device_count=3"}
    for state in ("cold", "warm"):
        command = [sys.executable, "-c", DEVICES_SCRIPT, state]
        assert subprocess.check_output(command, env=environment, text=True) == "2 1 0\n"


@pytest.mark.parametrize(
    "content",
    [b"", b"cno_such_module\nname\n.", pickle.dumps(1), pickle.dumps((b"code", None, None))],
    ids=["empty", "missing module", "wrong type", "invalid executable"],
)
def test_entry_that_fails_to_load_is_compiled_again(cache, content):
    x = np.ones(2, np.float32)
    StoredProgram("double", build_doubling)(x)
    (path,) = (cache / "programs").iterdir()
    path.write_bytes(hashlib.sha256(content).digest() + content)
    assert StoredProgram("double", build_doubling)(x)[0].tolist() == [2, 2]
    assert StoredProgram("double", fail_build)(x)[0].tolist() == [2, 2]


@pytest.mark.parametrize("upgraded", ["flax", "optax", "numpy", "jaxlib"])
def test_library_upgrade_invalidates_entries(cache, monkeypatch, upgraded):
    read_or_compute("key", lambda: b"old")
    get_version = importlib.metadata.version
    monkeypatch.setattr(
        "importlib.metadata.version", lambda name: "99" if name == upgraded else get_version(name)
    )
    monkeypatch.setattr(programs, "_describe_software", programs._describe_software.__wrapped__)
    assert read_or_compute("key", lambda: b"new") == b"new"


def test_changed_jax_setting_selects_another_executable(cache):
    program = StoredProgram("ones", lambda: lambda x: (jax.numpy.ones(len(x)),))
    x = np.ones(2, np.float32)
    assert program(x)[0].dtype == np.float32
    with enable_float64():
        assert program(x)[0].dtype == np.float64


def test_disable_jit_runs_function_eagerly(cache):
    def repeat_doubling(x, count):
        return (jax.lax.fori_loop(0, count, lambda _, y: 2 * y, x + float(x[0])),)

    with jax.disable_jit():
        (result,) = StoredProgram("loop", lambda: repeat_doubling)(np.ones(1), np.int32(3))
    assert result.tolist() == [16]


@pytest.mark.slow
def test_eager_zero_shot_forecast_equals_compiled_one():
    table = pd.DataFrame({"time": np.arange(12), "level": np.cos(np.arange(12))})
    forecaster = Forecaster.load_pretrained(history=12, horizon=2)
    expected = forecaster.predict(table, every=1)
    with jax.disable_jit():
        pd.testing.assert_frame_equal(forecaster.predict(table, every=1), expected, atol=1e-3)


def test_threads_share_one_compilation_for_each_shape(cache):
    traced_lengths = []
    barrier = threading.Barrier(6)

    def double_values(x):
        traced_lengths.append(len(x))
        return (2 * x,)

    def call_program(index):
        barrier.wait()
        return program(np.full(1 + index % 2, index, np.float32))[0].tolist()

    program = StoredProgram("double", lambda: double_values)
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(call_program, range(6)))
    assert results == [[0], [2, 2], [4], [6, 6], [8], [10, 10]]
    assert sorted(traced_lengths) == [1, 2]


def test_corrupt_entry_is_replaced(cache):
    assert read_or_compute("key", lambda: b"first") == b"first"
    (path,) = (cache / "programs").iterdir()
    path.write_bytes(path.read_bytes()[:-1])
    assert read_or_compute("key", lambda: b"second") == b"second"
    assert read_or_compute("key", fail_build) == b"second"


def test_least_recently_used_entries_are_deleted(cache, monkeypatch):
    monkeypatch.setattr("mmists_jax.runtime.programs.MAX_ENTRY_COUNT", 2)
    for key in ("used", "unused"):
        read_or_compute(key, lambda: b"old")
    for path in (cache / "programs").iterdir():
        os.utime(path, (0, 0))
    read_or_compute("used", fail_build)
    read_or_compute("new", lambda: b"new")
    assert read_or_compute("new", fail_build) == b"new"
    assert read_or_compute("used", fail_build) == b"old"
    assert read_or_compute("unused", lambda: b"again") == b"again"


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


@pytest.mark.slow
def test_repeated_predict_imports_no_flax_orbax_or_torch(fitted, vitals, tmp_path, monkeypatch):
    fitted.save(tmp_path / "run")
    table = vitals[vitals["id"] == vitals["id"][0]]
    table.to_parquet(tmp_path / "table.parquet")
    expected = fitted.predict(table, every="3h")
    monkeypatch.delenv("MMISTS_PROGRAM_CACHE", raising=False)
    monkeypatch.setenv("PYTHONPROFILEIMPORTTIME", "1")
    arguments = "--run", "run", "--data", "table.parquet", "--every", "3h", "--out", "out.parquet"
    run_command("mmists_jax.predict", *arguments, cwd=tmp_path)
    result = run_command("mmists_jax.predict", *arguments, cwd=tmp_path)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "jax" in imported and not imported & {"flax", "orbax", "torch", "optax"}
    np.testing.assert_allclose(
        pd.read_parquet(tmp_path / "out.parquet")["forecast"], expected["forecast"], rtol=1e-5
    )
