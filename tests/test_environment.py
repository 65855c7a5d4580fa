"""The process's logging, the cache directory, and file systems that lack a feature."""

import errno
import logging
import os
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from etils import epath

from mmists_jax import Forecaster, InputError
from mmists_jax.cli import runner
from mmists_jax.runs import checkpoints
from mmists_jax.runtime import spill
from mmists_jax.runtime.filesystem import escape_local_path
from tests.support.commands import call_main, run_command

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it uses /proc/self")

TABLE = pd.DataFrame({"time": np.arange(200), "flow": np.sin(np.arange(200) / 3)})


@pytest.fixture
def command_environment(monkeypatch):
    """The environment of a command whose user has not configured JAX's cache."""
    monkeypatch.setattr("warnings.showwarning", runner.warnings.showwarning)
    with mock.patch.dict(os.environ):
        os.environ.pop("JAX_COMPILATION_CACHE_DIR", None)
        yield os.environ


@pytest.fixture
def uncreatable_cache(tmp_path, command_environment):
    (tmp_path / "file").touch()
    command_environment["MMISTS_CACHE"] = str(tmp_path / "file/cache")
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    return ["--data", tmp_path / "table.csv", "--history", "20", "--horizon", "4"]


def describe_logging():
    """The configuration of the root logger, and of the libraries that have been imported."""
    names = "", "mmists", "absl", "jax._src.xla_bridge", "transformers"
    loggers = map(logging.getLogger, names)
    return [(log.level, log.propagate, log.handlers[:], log.filters[:]) for log in loggers]


@needs_linux
@pytest.mark.parametrize("root", sorted(epath.gpath._URI_SCHEMES))
def test_escaped_path_is_not_mapped_to_url(root):
    path = Path(f"/{root}/project/run")
    assert os.fspath(epath.Path(path)) == f"{root}://project/run"
    mapped = os.fspath(epath.Path(escape_local_path(path)) / "checkpoints")
    assert Path(mapped).resolve() == path / "checkpoints"


@needs_linux
def test_checkpoint_under_scheme_named_directory_is_saved_locally(tmp_path, monkeypatch):
    # This scheme has no backend, so a path that is mapped to it raises without any request.
    scheme = tmp_path.resolve().parts[1]
    monkeypatch.setattr("etils.epath.gpath._URI_SCHEMES", {scheme})
    monkeypatch.setattr("mmists_jax.runtime.filesystem.URL_ROOTS", [f"/{scheme}"])
    with pytest.raises(NotImplementedError):
        epath.Path(tmp_path.resolve()).exists()
    checkpoints.save_checkpoint(tmp_path, 1, {"weights": np.arange(3.0)}, keep=1)
    assert checkpoints.load_newest_checkpoint(tmp_path)["weights"].tolist() == [0, 1, 2]


def test_scheme_named_directory_is_refused_without_proc(tmp_path, monkeypatch):
    monkeypatch.setattr("mmists_jax.runtime.filesystem.PROCESS_ROOT", tmp_path / "absent")
    assert escape_local_path(Path("/s3-mirror/run")) == "/s3-mirror/run"
    with pytest.raises(InputError, match="under /s3 as a URL"):
        escape_local_path(Path("/s3/run"))


def test_saving_checkpoint_leaves_logging_unconfigured(tmp_path):
    with mock.patch.object(logging.root, "handlers", []):
        expected = describe_logging()
        checkpoints.save_checkpoint(tmp_path, 1, {"weights": np.zeros(2)}, keep=1)
        assert describe_logging() == expected
    assert not logging.getLogger("absl").filters
    assert not logging.getLogger("jax._src.xla_bridge").filters


def test_fit_and_predict_leave_logging_unconfigured(demo_tables, tiny_settings, tmp_path):
    forecaster = Forecaster(history="24h", horizon="6h", settings=tiny_settings, store=tmp_path)
    vitals, notes = demo_tables
    with mock.patch.object(logging.root, "handlers", []):
        logging.getLogger("transformers").setLevel(logging.WARNING)
        expected = describe_logging()
        forecaster.fit(vitals, notes).predict(vitals, notes=notes, every="6h")
        assert describe_logging() == expected


def test_backtest_command_runs_without_cache(uncreatable_cache, tmp_path):
    options = "--set", "train.epochs=0", "--out", tmp_path / "out.csv"
    result = run_command("mmists_jax.backtest", *uncreatable_cache, *options)
    assert result.returncode == 0, result.stderr
    assert pd.read_csv(tmp_path / "out.csv")["fold"].nunique() == 3


def test_extract_command_refuses_temporary_store(uncreatable_cache, monkeypatch):
    monkeypatch.setattr("embed.workers.watch_parent_process", lambda: None)
    with pytest.raises(InputError, match=r"cannot be created .* --store"):
        call_main("embed.extract", *uncreatable_cache)


def test_commands_bound_jax_cache(tmp_path, command_environment, monkeypatch):
    command_environment["MMISTS_CACHE"] = str(tmp_path)
    monkeypatch.setattr(runner, "MAX_COMPILED_ENTRY_COUNT", 2)
    directory = tmp_path / "compiled"
    directory.mkdir()
    for index in range(5):
        (directory / f"{index}-cache").touch()
        os.utime(directory / f"{index}-cache", (index, index))
    runner.prepare_jax()
    assert directory.samefile(command_environment["JAX_COMPILATION_CACHE_DIR"])
    assert sorted(os.listdir(directory)) == ["3-cache", "4-cache"]


def raise_os_error(code):
    return mock.Mock(side_effect=OSError(code, os.strerror(code)))


@pytest.mark.parametrize("code", [errno.EOPNOTSUPP, errno.EINVAL])
def test_array_spills_without_posix_fallocate(code, monkeypatch):
    monkeypatch.setattr(spill, "MAX_IN_MEMORY_BYTES", 8)
    monkeypatch.setattr(os, "posix_fallocate", raise_os_error(code), raising=False)
    array = spill.allocate_array((10_000, 3), np.int32)
    assert not array.flags.owndata
    np.testing.assert_array_equal(array, np.zeros((10_000, 3)))


@pytest.mark.parametrize(("code", "is_full"), [(errno.ENOSPC, True), (errno.EIO, False)])
def test_spill_error_names_its_cause(code, is_full, monkeypatch):
    monkeypatch.setattr(spill, "MAX_IN_MEMORY_BYTES", 8)
    monkeypatch.setattr(os, "posix_fallocate", raise_os_error(code), raising=False)
    with pytest.raises(InputError, match=os.strerror(code)) as raised:
        spill.allocate_array((100,), np.int32)
    assert ("free some space" in str(raised.value)) == is_full
