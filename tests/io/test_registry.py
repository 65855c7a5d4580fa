import dataclasses
import functools
import http.server
import shutil
import tarfile
import threading

import numpy as np
import pooch
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.config import load_config
from mmists_jax.data.splits import SPLITS
from mmists_jax.evaluation.baselines import score_baselines
from mmists_jax.io.datasets import registry
from mmists_jax.io.datasets.registry import read_benchmark
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support.commands import NO_PRIOR, SMALL

PROTOCOL = {
    "activity": {
        "samples": [3318, 1007, 1075],
        "history": [903282, 272208, 291270],
        "queries": [300411, 90453, 96963],
        "test": {"B04", "D02", "A01", "E04", "C02"},
        "val": {"B03", "C01", "C05", "D05", "B02"},
        "baselines": ["3.571e-03", "3.350e-02", "4.347e-03", "4.087e-02"],
    },
    "physionet": {
        "samples": [7200, 2400, 2400],
        "history": [1755053, 586479, 571729],
        "queries": [1413280, 470588, 462494],
        "test": {"137448", "148956", "136914", "155610", "133454"},
        "val": {"144010", "133476", "162981", "132893", "136788"},
        "baselines": ["6.37e-03", "3.75e-02", "7.52e-03", "4.26e-02"],
    },
}


@pytest.mark.parametrize(("name", "digits"), [("activity", 3), ("physionet", 2)])
def test_benchmark_matches_protocol_counts_and_baselines(real_data, name, digits):
    data = load_dataset(load_config([name], {"data.path": real_data / name}).data)
    expected = PROTOCOL[name]
    assert [len(data[split]) for split in SPLITS] == expected["samples"]
    for part in ("history", "queries"):
        assert [data[split].count_rows(part).sum() for split in SPLITS] == expected[part]
    for split in ("val", "test"):
        assert expected[split] <= {data.samples.table.ids[r] for r in data[split].windows["record"]}
    naive = score_baselines(data["test"], data.task).values()
    assert [f"{own[score]:.{digits}e}" for own in naive for score in ("mse", "mae")] == expected[
        "baselines"
    ]


@pytest.fixture
def stays(tmp_path, monkeypatch):
    """Three made-up stays in PhysioNet's format, packed and unpacked."""
    monkeypatch.setattr(registry.physionet, "STAY_COUNT", 3)
    (tmp_path / "packed").mkdir()
    for number, name in zip((3, 1, 2), ("set-a", "set-b", "set-c"), strict=True):
        directory = tmp_path / "unpacked" / name
        directory.mkdir(parents=True)
        lines = ["Time,Parameter,Value", f"00:00,RecordID,{number}", "00:00,Height,-1", "01:30,,7"]
        (directory / f"{number}.txt").write_text(
            "\n".join([*lines, "25:30,HR,60", f"25:30,HR,{60 + 2 * number}\n"])
        )
        with tarfile.open(tmp_path / "packed" / f"{name}.tar.gz", "w:gz") as archive:
            archive.add(directory, name)
    return tmp_path


def assert_generated_stays(table):
    assert table.ids == ("1", "2", "3")
    np.testing.assert_array_equal(table.observations.time, [0, 25.5] * 3)
    np.testing.assert_array_equal(table.observations.value, [-1, 61, -1, 62, -1, 63])


@pytest.mark.parametrize("form", ["packed", "unpacked"])
def test_physionet_reads_packed_or_unpacked(stays, form):
    assert_generated_stays(read_benchmark("physionet", stays / form))


def test_archive_extracts_no_files(stays, monkeypatch):
    monkeypatch.chdir(stays / "packed")
    with tarfile.open("set-a.tar.gz", "w:gz") as archive:
        archive.add(stays / "unpacked/set-a/3.txt", "../3.txt")
    before = set(stays.rglob("*"))
    assert_generated_stays(read_benchmark("physionet", stays / "packed"))
    assert set(stays.rglob("*")) == before


def test_read_benchmark_rebuilds_corrupt_cache(stays, monkeypatch):
    monkeypatch.setenv("MMISTS_CACHE", str(stays / "cache"))
    read_benchmark("physionet", stays / "packed")
    (cached,) = (stays / "cache/tables").glob("*.npz")
    for length in (500, 2, 0):
        cached.write_bytes(cached.read_bytes()[:length])
        assert_generated_stays(read_benchmark("physionet", stays / "packed"))


def test_read_benchmark_reparses_changed_file(stays):
    read_benchmark("physionet", stays / "unpacked")
    (stays / "unpacked/set-b/1.txt").write_text("Time,Parameter,Value\n00:00,Age,50\n")
    assert read_benchmark("physionet", stays / "unpacked").observations.value[0] == 50


def test_read_benchmark_finds_named_subdirectory(stays):
    shutil.copytree(stays / "packed", stays / "all/physionet")
    assert_generated_stays(read_benchmark("physionet", stays / "all"))


def test_evaluate_rejects_new_protocol_split(stays, monkeypatch):
    settings = SMALL | NO_PRIOR | {"train.epochs": 1}
    model = Forecaster(config="physionet", settings=settings, mllm=False).fit(stays / "packed")
    assert model.evaluate(stays / "unpacked")["samples"] == 1
    shutil.copy(stays / "unpacked/set-a/3.txt", stays / "unpacked/set-a/4.txt")
    monkeypatch.setattr(registry.physionet, "STAY_COUNT", 4)
    with pytest.raises(InputError, match="may hold its training records; pass split='all'"):
        model.evaluate(stays / "unpacked")
    result = model.evaluate(stays / "unpacked", split="all")
    assert (result["samples"], result["trained_samples"]) == (3, 1)


def test_physionet_rejects_incomplete_directory(stays):
    path = stays / "unpacked/set-c/2.txt"
    path.write_text(path.read_text()[:-2])
    with pytest.raises(InputError, match="stay 2 is truncated"):
        read_benchmark("physionet", stays / "unpacked")
    path.unlink()
    with pytest.raises(InputError, match="has 2 of the 3 stays"):
        read_benchmark("physionet", stays / "unpacked")


def test_read_benchmark_downloads_once(stays, monkeypatch):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=stays / "packed")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        local = dataclasses.replace(
            registry.BENCHMARKS["physionet"], url=f"http://127.0.0.1:{server.server_port}/"
        )
        monkeypatch.setitem(registry.BENCHMARKS, "physionet", local)
        monkeypatch.setenv("MMISTS_CACHE", str(stays / "cache"))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        with pytest.raises(InputError, match="wrong checksum"):
            read_benchmark("physionet", None)
        digests = {name: pooch.file_hash(stays / "packed" / name) for name in local.files}
        monkeypatch.setitem(
            registry.BENCHMARKS, "physionet", dataclasses.replace(local, files=digests)
        )
        assert_generated_stays(read_benchmark("physionet", None))
        server.shutdown()
    assert_generated_stays(read_benchmark("physionet", None))
    monkeypatch.setenv("MMISTS_CACHE", str(stays / "empty-cache"))
    with pytest.raises(InputError, match=r"could not download.*--data"):
        read_benchmark("physionet", None)


@pytest.mark.parametrize("name", PROTOCOL)
def test_read_benchmark_rejects_other_files(name, tmp_path):
    (tmp_path / "other.csv").write_text("id,time\n1,2\n")
    for path, message in [
        ("other.csv", "as published"),
        ("", "holds none of"),
        ("absent", "does not exist"),
    ]:
        with pytest.raises(InputError, match=message):
            read_benchmark(name, tmp_path / path)
