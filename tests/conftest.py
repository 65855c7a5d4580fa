import functools
import os
import sys
import tempfile
from pathlib import Path

import filelock
import pytest

from tests.support import shape_checks
from tests.support.commands import IN_PROMPT, SMALL, to_options

# Before anything imports the source, so that every call checks its arrays' shapes and dtypes.
shape_checks.install_shape_checks(["mmists_jax", "embed"])


def pytest_configure(config):
    if hasattr(config, "workerinput"):  # xdist's workers inherit this cache, and so share it
        return
    cache = tempfile.TemporaryDirectory(prefix="mmists-tests-")
    config.add_cleanup(cache.cleanup)
    os.environ["MMISTS_CACHE"] = cache.name
    # JAX's cache is keyed by the computation, so it is kept between runs and survives edits.
    os.environ["MMISTS_PROGRAM_CACHE"] = "jax"
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(config.rootpath / ".jax_cache")
    os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.1"
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # tests compile much and compute little
    os.environ |= {"JAX_PLATFORMS": "cpu", "CUDA_VISIBLE_DEVICES": ""}
    # Threads that spin while they wait would take the other worker's core.
    os.environ |= {"OMP_WAIT_POLICY": "PASSIVE", "OPENBLAS_NUM_THREADS": "1"}
    os.environ["JAX_NUMPY_RANK_PROMOTION"] = "raise"


def pytest_collection_modifyitems(items):
    """The longest files start first, so that the workers finish together."""
    items.sort(key=lambda item: item.path.parent.name != "integration")


@pytest.fixture(scope="session", autouse=True)
def keep_all_programs():
    """The package keeps the programs of a few model structures, and tests alternate among more."""
    from mmists_jax.models.mmists import network

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(network, "_get_programs", functools.cache(network._get_programs.__wrapped__))
        yield


@pytest.fixture(autouse=True)
def unload_notebook_kernel():
    """The notebook test imports it, which would send later progress bars to standard output."""
    sys.modules.pop("ipykernel", None)


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("MMISTS_DATA"):
        pytest.skip("MMISTS_DATA does not name the directory of the real data sets")
    return Path(os.environ["MMISTS_DATA"])


@pytest.fixture(scope="session")
def tiny_mllm():
    """Its path is a setting of the shared runs, so xdist's workers share it too."""
    directory = Path(os.environ["MMISTS_CACHE"]) / "fixtures" / "tiny-mllm"
    with filelock.FileLock(directory.with_suffix(".lock")):
        if not directory.exists():
            from tests.support import tiny_models  # torch takes seconds to import

            directory.mkdir()
            tiny_models.save_smolvlm(directory)
    return directory


@pytest.fixture(scope="session")
def tiny_settings(tiny_mllm):
    embed = {"embed.backbone": str(tiny_mllm), "embed.layer": 2, "embed.precision": "float32"}
    return SMALL | embed


@pytest.fixture(scope="session")
def demo_tables():
    from mmists_jax.io.demo_data import generate_vitals

    return generate_vitals(40)


@pytest.fixture(scope="session")
def vitals(demo_tables):
    return demo_tables[0]


@pytest.fixture(scope="session")
def notes(demo_tables):
    return demo_tables[1]


@pytest.fixture(scope="session")
def source(vitals, notes, tiny_settings, tmp_path_factory):
    """The command-line options for the data and settings of `fitted`."""
    directory = tmp_path_factory.mktemp("source")
    vitals.to_parquet(directory / "vitals.parquet")
    notes.to_parquet(directory / "notes.parquet")
    files = ["--data", directory / "vitals.parquet", "--notes", directory / "notes.parquet"]
    return [*files, "--history", "24h", "--horizon", "6h", *to_options(tiny_settings)]


def fit_demo_tables(name, tables, settings):
    """The first of xdist's workers trains the run, and the other loads the finished run."""
    from mmists_jax import Forecaster

    run = Path(os.environ["MMISTS_CACHE"]) / "fixtures" / name
    with filelock.FileLock(run.with_suffix(".lock")):
        return Forecaster(history="24h", horizon="6h", settings=settings).fit(*tables, run=run)


@pytest.fixture(scope="session")
def fitted(demo_tables, tiny_settings):
    """With a note correction."""
    return fit_demo_tables("notes", demo_tables, tiny_settings)


@pytest.fixture(scope="session")
def fitted_with_prompt(demo_tables, tiny_settings):
    """With the tokens of each window's image, notes and statistics."""
    return fit_demo_tables("fusion", demo_tables, tiny_settings | IN_PROMPT)
