"""Paths, copies and messages, as Python callers expect them."""

import copy
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.keywords import replace_flags
from tests.support.commands import assert_fails, run_command

FORK_SCRIPT = """
import os, sys
from mmists_jax.runtime.filesystem import ScratchDirectory
scratch = ScratchDirectory()
if os.fork() == 0:
    sys.exit()
os.wait()
print(scratch.path, scratch.path.is_dir())
"""


def test_paths_expand_home(fitted, vitals, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    fitted.save("~/run")
    vitals[:50].to_csv(tmp_path / "home/table.csv", index=False)
    Forecaster.load("~/run").predict("~/table.csv", every="6h", mllm=False, plot="~/plot.png")
    assert sorted(path.name for path in tmp_path.glob("*/[!.]*")) == [
        "plot.png",
        "run",
        "table.csv",
    ]
    model = Forecaster(config="~/run/config.yaml", store="~/stores", notes="~/notes.csv")
    assert model.store == tmp_path / "home/stores"
    assert model.config.data.notes == str(tmp_path / "home/notes.csv")
    assert [path.name for path in tmp_path.iterdir()] == ["home"]


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_urls_are_rejected_by_name(fitted, vitals, url):
    untrained = Forecaster(history="24h", horizon="6h", mllm=False)
    for call in (
        fitted.save,
        Forecaster.load,
        untrained.fit,
        lambda path: untrained.fit(vitals, run=path),
        lambda path: fitted.predict(path, every="1h"),
        lambda path: Forecaster(store=path),
    ):
        with pytest.raises(InputError, match=f"{str(url)[:2]}:// URL"):
            call(url)


def test_pickle_round_trips_without_rows(fitted, vitals, notes):
    content = pickle.dumps(fitted)
    assert vitals["id"][0].encode() not in content
    expected = fitted.predict(vitals[:99], notes=notes, every="3h")
    for duplicate in (pickle.loads(content), copy.deepcopy(fitted)):
        pd.testing.assert_frame_equal(
            duplicate.predict(vitals[:99], notes=notes, every="3h"), expected
        )
    untrained = pickle.loads(pickle.dumps(Forecaster(history="2h")))
    assert untrained.config.data.history == "2h"


def test_scratch_directory_outlives_forked_child_only():
    path, exists = subprocess.check_output([sys.executable, "-c", FORK_SCRIPT], text=True).split()
    assert exists == "True"
    assert not Path(path).exists()


def test_errors_name_keywords_in_python_and_flags_in_commands(tmp_path):
    (tmp_path / "table.csv").write_text("when,x\n1,2\n")
    with pytest.raises(InputError, match=r"\(time_column=\)") as caught:
        Forecaster(history=1, horizon=1, mllm=False).fit(tmp_path / "table.csv")
    assert "--" not in str(pickle.loads(pickle.dumps(caught.value)))
    source = ["--data", tmp_path / "table.csv", "--history", 1, "--horizon", 1, "--no-mllm"]
    assert_fails(run_command("mmists_jax.train", *source, "--run", tmp_path), "(--time-column)")


def test_warnings_name_keywords_in_python(fitted, vitals, notes, caplog):
    fitted.predict(
        vitals[:5], notes=notes.assign(time=pd.Timestamp("2030-01-01 10:00")), every="6h"
    )
    assert "give an origin= after them" in caplog.text


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("pass --decimal . or --decimal ,", "pass decimal='.' or decimal=','"),
        ("the run's --ignore 'a b', or --no-mllm.", "the run's ignore='a b', or mllm=False."),
        ("--duplicates mean|sum", "duplicates='mean'|'sum'"),
        ("cell 'see --stride' of --data", "cell 'see --stride' of table="),
        ("--store; run: python -m x --store y", "store=; run: python -m x --store y"),
    ],
)
def test_replace_flags_spares_quoted_text_and_commands(message, expected):
    assert replace_flags(message) == expected
