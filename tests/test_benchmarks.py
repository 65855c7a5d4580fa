"""The scripts of benchmarks/ import. mypy checks their calls into the package."""

import inspect
import runpy
from pathlib import Path

import pytest

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda path: path.stem)
def test_script_imports_and_documents_its_command(script):
    namespace = runpy.run_path(str(script))
    assert f"python benchmarks/{script.name}" in inspect.cleandoc(namespace["__doc__"])
