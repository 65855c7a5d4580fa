"""What runs, stores and caches reveal to other people."""

import os
import stat

import pytest

from mmists_jax.config import DataConfig
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runtime.filesystem import get_cache_directory
from tests.support.tables import HOURS, build_frame


@pytest.fixture(autouse=True)
def group_umask():
    previous = os.umask(0o002)
    yield
    os.umask(previous)


def collect_modes(directory):
    return {stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.rglob("*")]}


@pytest.mark.parametrize(
    ("group_column", "expected"), [(None, ("east", "west")), ("patient", ("west",))]
)
def test_task_holds_no_category_of_few_ids(group_column, expected):
    table = build_frame(range(200), HOURS[:12])
    table["name"] = "Person " + table["id"].astype(str)
    table["ward"] = table["id"].map(lambda n: "rare" if n < 4 else "east" if n < 16 else "west")
    table["patient"] = table["id"] // 4
    config = DataConfig(
        history="4h", horizon="2h", static=("name", "ward"), group_column=group_column
    )
    task = load_dataset(config, table).task
    assert [static.categories for static in task.statics] == [(), expected]
    assert "Person" not in task.model_dump_json()


def test_task_rounds_static_number_of_few_ids():
    table = build_frame(["a"], HOURS).assign(chart=731_942)
    task = load_dataset(DataConfig(history="4h", horizon="2h", static=("chart",)), table).task
    assert task.statics[0].center == 700_000


def test_token_store_is_private(fitted, notes, tmp_path):
    model = fitted.model
    model.extractor.extract_tokens(notes["text"].to_numpy(object)[:2], tmp_path / "a/b")
    assert collect_modes(tmp_path / "a") == {0o700, 0o600}


def test_cache_is_private_inside_shared_directory(tmp_path, monkeypatch):
    (tmp_path / "shared/tables").mkdir(parents=True)
    monkeypatch.setenv("MMISTS_CACHE", str(tmp_path / "shared"))
    assert (
        collect_modes(get_cache_directory("tables"))
        == collect_modes(get_cache_directory("stores"))
        == {0o700}
    )
    assert stat.S_IMODE((tmp_path / "shared").stat().st_mode) == 0o775


def test_saved_run_follows_umask(fitted, tmp_path):
    fitted.save(tmp_path / "run")
    assert collect_modes(tmp_path / "run") == {0o775, 0o664}
