"""The example notebooks, run in this process with small models."""

import sys
from pathlib import Path

import nbformat
import pytest

from tests.support.commands import DEFAULT_REFIT

EXAMPLES = Path(__file__).parents[1] / "notebooks/examples"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lab_thresholds", "sensor_backtest", "planned_demand"])
def test_example_runs_and_shows_progress(name, tiny_settings, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "ipykernel", None)
    namespace = {}
    for cell in nbformat.read(EXAMPLES / f"{name}.ipynb", as_version=4).cells:
        if cell.cell_type == "code":
            exec(cell.source, namespace)
        if "settings" in cell.metadata.get("tags", ()):
            namespace |= {"SETTINGS": tiny_settings | DEFAULT_REFIT, "DAY_COUNT": 30}
    assert namespace["figure"]._repr_png_().startswith(b"\x89PNG")
    assert "epoch 3.0/3" in capsys.readouterr().out
