"""A study's table: on disk, as text, and as a figure."""

import logging
from pathlib import Path

import pandas as pd

from mmists_jax.cli.studies.figure import draw_study
from mmists_jax.errors import InputError, format_names
from mmists_jax.evaluation.bootstrap import CONFIDENCE_LEVEL, list_interval_warnings
from mmists_jax.io.tabular.writer import write_chunks
from mmists_jax.reporting.style import save_figure
from mmists_jax.runtime.filesystem import write_atomically

log = logging.getLogger("mmists")

NUMBERS = ["mse", "mse_std", "epoch_seconds", "weights"]
DRAWN = ["source", "variant", "split", *NUMBERS]


def write_results(table: pd.DataFrame, path: Path) -> None:
    """Writes `table` to `path`, with numbers rounded to six significant digits."""
    rounded = table.map(lambda cell: float(f"{cell:.6g}") if isinstance(cell, float) else cell)
    write_chunks(iter([rounded]), path)


def redraw_figure(path: Path) -> None:
    """Draws the table at `path` into a figure beside it."""
    try:
        table = pd.read_csv(path, dtype=str, keep_default_na=False)
        table[NUMBERS] = table[NUMBERS].replace("", "nan").astype(float)
        drawable = not table[DRAWN].empty
    except (ValueError, KeyError):
        drawable = False
    if not drawable:
        raise InputError(f"{path} is not a study's table, with rows of {format_names(DRAWN)}")
    with write_atomically(path.with_suffix(".png")) as scratch:
        save_figure(draw_study(table), scratch)
    log.info(f"Drew {path} into {path.with_suffix('.png')}.")


def format_results(table: pd.DataFrame) -> str:
    """Returns the table as text: each arm's scores, and its difference from the first arm."""
    shown = table.loc[:, :"split"].copy()
    for name in ("val_mse", "mse", "mae"):
        shown[name] = list(map(_format_with_spread, table[name], table[f"{name}_std"]))
    if "difference_estimate" not in table:
        return shown.to_string(index=False)
    heading = f"mse minus the first scored arm's, {CONFIDENCE_LEVEL:.0%} interval"
    shown[heading] = table.apply(_format_difference, axis=1)
    records = int(table["difference_records"].min())
    return "\n".join([shown.to_string(index=False), *list_interval_warnings(records)])


def _format_with_spread(mean: float, std: float) -> str:
    return f"{mean:.4g}" if pd.isna(std) else f"{mean:.4g} ± {std:.2g}"


def _format_difference(row: pd.Series) -> str:
    template = "{difference_estimate:+.2g} [{difference_low:+.2g}, {difference_high:+.2g}]"
    return "" if pd.isna(row["difference_low"]) else template.format(**row)
