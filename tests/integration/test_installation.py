"""The package as users get it: from a wheel, from git, without extras, and in the notebook."""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import packages_distributions
from pathlib import Path

import nbclient
import nbformat
import pandas as pd
import pytest
from packaging.utils import canonicalize_name

from tests.support.commands import NO_PRIOR, SMALL, assert_fails, run_command, to_options

ROOT = Path(__file__).parents[2]
NOTEBOOK = ROOT / "notebooks/colab.ipynb"
PACKAGED = ["embed", "mmists_jax", "configs", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"]


def run_pip(*arguments):
    result = run_command("pip", *arguments, "--no-deps", "--no-build-isolation", "--no-index")
    assert result.returncode == 0, result.stderr


def list_files(directory):
    found = (
        path.relative_to(directory)
        for path in directory.rglob("*")
        if path.suffix in (".py", ".yaml", ".safetensors")
    )
    return {path.as_posix() for path in found}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a commit, so that building leaves nothing in the checkout."""
    directory = tmp_path_factory.mktemp("repository")
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, directory / name)
    git = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.org", "-C", directory]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=Test"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return directory


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    directory = tmp_path_factory.mktemp("wheel")
    run_pip("wheel", "--wheel-dir", directory, f"git+{repository.as_uri()}")
    return next(directory.glob("*.whl"))


def test_wheel_contains_all_modules_without_torch(wheel):
    expected = {f"mmists_jax/configs/{name}" for name in list_files(ROOT / "configs")}
    for package in ("embed", "mmists_jax"):
        expected |= {f"{package}/{name}" for name in list_files(ROOT / package)}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info" not in name} == expected
        metadata = archive.read(next(name for name in archive.namelist() if "METADATA" in name))
    needed = [line for line in metadata.decode().splitlines() if line.startswith("Requires-Dist")]
    heavy = [line for line in needed if "torch" in line or "transformers" in line]
    assert heavy and all('extra == "embed"' in line for line in heavy)


def test_wheel_declares_every_imported_package(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name).decode(errors="replace") for name in archive.namelist()}
    source = "\n".join(text for name, text in files.items() if name.endswith(".py"))
    imported = set(re.findall(r"(?m)^ *(?:import|from(?= \S+ import)) (\w+)", source))
    metadata = next(text for name, text in files.items() if name.endswith("METADATA"))
    declared = set(map(canonicalize_name, re.findall(r"Requires-Dist: ([\w-]+)", metadata)))
    providers = packages_distributions()
    for module in imported - {*sys.stdlib_module_names, "embed", "mmists_jax"}:
        assert declared & set(map(canonicalize_name, providers[module])), module
    assert {"cuda", "tpu"} <= set(re.findall(r"Provides-Extra: (\w+)", metadata))


@pytest.mark.slow
def test_base_install_trains_and_names_extra(wheel, vitals, tmp_path):
    site = tmp_path / "site"
    run_pip("install", "--target", site, wheel)
    absent = "import sys; sys.modules.update(torch=None, transformers=None, tensorboard=None)"
    (site / "sitecustomize.py").write_text(absent)
    (site / "mmists_jax/configs/only-installed.yaml").write_text("train: {seed: 1}")
    vitals.to_csv(tmp_path / "vitals.csv", index=False)
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    source = ["--data", "vitals.csv", "--history", "24h", "--horizon", "6h", *to_options(SMALL)]
    source += ["--config", "only-installed"]

    assert_fails(run_command("embed.extract", *source, **elsewhere), "mmists[embed]")
    for command in (
        ["train", *source, "--no-mllm", "--set=train.epochs=1"],
        ["predict", "--data", "vitals.csv", "--every", "6h", "--out", "out.csv"],
    ):
        result = run_command(f"mmists_jax.{command[0]}", "--run", "run", *command[1:], **elsewhere)
        assert result.returncode == 0, result.stderr
    zero_shot = ["--pretrained", *source[:6], "--every", "6h", "--out", "zero_shot.csv"]
    script = [sys.executable, site / "bin/mmists"]
    result = subprocess.run([*script, "predict", *zero_shot], capture_output=True, **elsewhere)
    assert result.returncode == 0, result.stderr
    usage = subprocess.check_output([*script, "extract", "--help"], text=True, **elsewhere)
    assert usage.startswith("usage: mmists extract")
    for name in ("out.csv", "zero_shot.csv"):
        assert pd.read_csv(tmp_path / name)["id"].nunique() == vitals["id"].nunique()


def test_notebook_asks_for_repository_url():
    cells = nbformat.read(NOTEBOOK, as_version=4).cells
    with pytest.raises(ValueError, match="Set REPOSITORY_URL"):
        exec("\n".join(cell.source for cell in cells[1:4]), {})


@pytest.mark.slow
def test_notebook_resumes_and_forecasts(repository, tiny_settings, tmp_path, monkeypatch):
    # pip resolves the requirements against this environment, and must not change it.
    monkeypatch.setenv("PIP_DRY_RUN", "1")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_NO_BUILD_ISOLATION", "0")  # pip inverts this variable
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.read(NOTEBOOK, as_version=4)
    (cell,) = (cell for cell in notebook.cells if "settings" in cell.metadata.get("tags", ()))
    small = {"REPOSITORY_URL": f"file://localhost{repository}", "WORK_DIRECTORY": str(tmp_path)}
    small |= {
        "PATIENTS": 40,
        "SETTINGS": to_options(tiny_settings | NO_PRIOR | {"train.epochs": 25}),
    }
    cell.source += f"\nglobals().update({small!r})"
    notebook.cells.insert(-1, nbformat.v4.new_code_cell("%reset -f"))  # as a runtime restart does

    nbclient.execute(notebook, cwd=tmp_path, timeout=300)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
    printed = "".join(output.get("text", "") for output in outputs)
    assert "Resuming after epoch" in printed and "history mean" in printed
    assert "image/png" in outputs[-1]["data"]
    assert "jax==" in (tmp_path / "pins.txt").read_text()
