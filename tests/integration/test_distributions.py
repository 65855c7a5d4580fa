"""The source distribution, the wheel that is built from it, and its extras."""

import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.integration.test_installation import PACKAGED, ROOT
from tests.support.commands import assert_fails, run_command

EXTRAS = {"serve": ["fastapi", "starlette", "uvicorn"], "spark": ["pyspark"], "sktime": ["sktime"]}

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def distributions(tmp_path_factory):
    source = tmp_path_factory.mktemp("source")
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, source / name)
    result = run_command("build", "--no-isolation", source)
    assert result.returncode == 0, result.stderr
    return {path.suffix: path for path in (source / "dist").iterdir()}


def test_distributions_pass_twine_check(distributions):
    result = run_command("twine", "check", "--strict", distributions[".gz"], distributions[".whl"])
    assert result.returncode == 0, result.stdout
    with zipfile.ZipFile(distributions[".whl"]) as archive:
        names = set(archive.namelist())
    assert {
        "mmists_jax/configs/paper.yaml",
        "mmists_jax/models/priors/long_context.safetensors",
    } <= names


def test_base_install_needs_no_extra(distributions, tmp_path):
    with zipfile.ZipFile(distributions[".whl"]) as archive:
        archive.extractall(tmp_path)
    metadata = next(tmp_path.glob("*.dist-info/METADATA")).read_text().splitlines()
    for extra, packages in EXTRAS.items():
        for package in packages:
            (line,) = (line for line in metadata if line.startswith(f"Requires-Dist: {package}"))
            assert line.endswith(f'extra == "{extra}"')

    absent = dict.fromkeys(package for packages in EXTRAS.values() for package in packages)
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update({absent})")
    elsewhere = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(tmp_path)}}
    subprocess.run([sys.executable, "-c", "import mmists_jax.forecaster"], check=True, **elsewhere)
    assert_fails(run_command("mmists_jax", "serve", "--run", "run", **elsewhere), "mmists[serve]")
