"""Expanding a study's sources, variants and grid into arms."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from mmists_jax.config import Config, load_config, parse_yaml, read_settings
from mmists_jax.errors import InputError

DEFAULT = "default"


@dataclasses.dataclass(frozen=True)
class Arm:
    """One row of a study's table: a config, to be run with each seed."""

    source: str  # "" where the study has one source
    variant: str
    grid: dict[str, str]  # as typed
    config: Config

    @property
    def labels(self) -> dict[str, str]:
        """The columns that identify this arm in the results table."""
        source = self.source or self.config.data.benchmark or "table"
        return {"source": source, "variant": self.variant} | self.grid

    def get_run_directory(self, root: Path, seed: int) -> Path:
        """Returns the directory of this arm's run with `seed`, in the study's directory `root`."""
        parts = [self.source, self.variant, *(f"{key}={text}" for key, text in self.grid.items())]
        name = ",".join(quote(part, safe="+=") for part in parts if part)
        return root / "runs" / f"{name},seed={seed}"


def expand_study_grid(
    base: Sequence[str],
    settings: Mapping[str, Any],
    sources: Sequence[str],
    variants: Sequence[str],
    grid: Sequence[str],
) -> list[Arm]:
    """Returns an arm for every source, variant and grid point, each with a validated config.

    Args:
        base: The configs that all arms share.
        settings: Dotted settings that override `base`.
        sources: A config for each data set; empty if `base` or `settings` names the only one.
        variants: Configs to compare. "a+b" applies two, and "default" applies none.
        grid: Axes such as "model.width=16,32".
    """
    axes = dict(map(_parse_grid_axis, grid))
    if len(axes) < len(grid):
        raise InputError("give each setting one --grid, with commas between all of its values")
    if "train.seed" in axes.keys() | settings.keys():
        raise InputError("give a study's seeds with --seeds, not as train.seed")
    arms = []
    dimensions = (sources or [""], variants, *axes.values())
    for source, variant, *texts in itertools.product(*map(dict.fromkeys, dimensions)):
        point = dict(zip(axes, texts, strict=True))
        values = {key: parse_yaml(text, f"--grid {key}") for key, text in point.items()}
        # The variant overrides `settings`, which could otherwise silently cancel it.
        changes = {**settings, **read_settings(_parse_variant(*variant.split("+"))), **values}
        config = load_config(_parse_variant(source, *base), changes)
        arms.append(Arm(source, variant, point, config))
    return arms


def _parse_variant(*names: str) -> list[str]:
    return [name for name in names if name not in ("", DEFAULT)]


def _parse_grid_axis(text: str) -> tuple[str, list[str]]:
    key, equals, values = text.partition("=")
    if not (equals and values):
        raise InputError(f"--grid takes NAME=VALUES, such as model.width=16,32, not {text!r}")
    return key.strip(), [value.strip() for value in values.split(",")]
