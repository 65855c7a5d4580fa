"""The manual's example of the Flax model, executed from its page, and its list of settings."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from mmists_jax.config import Config, list_shipped_configs

TESTS = Path(__file__).parent
DOCS = TESTS.parent / "docs"


def read_python_block(page, heading):
    section = (DOCS / page).read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    return re.search(r"```python\n(.*?)```", section, re.DOTALL)[1]


@pytest.mark.parametrize(
    ("fixture", "run", "has_gate"),
    [("format_2", "refitted/run", False), ("format_1", "run", True)],
    ids=["prior", "fusion"],
)
def test_flax_example_matches_raw_network_forecasts(fixture, run, has_gate, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(TESTS / fixture, tmp_path / "copy"))
    shutil.copytree(TESTS / "format_1_unfinished" / "backbone", "backbone")
    shutil.copytree(run, "runs/vitals")

    example = {}
    exec(read_python_block("method.md", "Calling the Flax model"), example)

    batched = example["samples"][example["indices"]]
    expected = example["data"].build_pipeline().model.forecast(batched).point
    assert expected.std() > 1
    np.testing.assert_allclose(example["forecast"], expected, rtol=1e-4, atol=1e-4)
    assert (example["outputs"][0].gate is not None) == has_gate


def test_reference_lists_every_setting_and_config():
    reference = (DOCS / "reference.md").read_text(encoding="utf-8")
    settings = [name for name in Config().to_settings() if not name.startswith("data.")]
    names = [*settings, *list_shipped_configs()]
    assert [name for name in names if f"`{name}`" not in reference] == []
