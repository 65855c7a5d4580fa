"""Runs of format 1, whose defaults differ from today's."""

import json
from pathlib import Path
from typing import Any


def get_format_1_settings(run_directory: Path) -> dict[str, Any]:
    """The settings that rebuild a format-1 run's windows and model; none for any other directory.

    They apply wherever the run's own config leaves the setting unset.
    """
    try:
        fields = json.loads((run_directory / "run.json").read_bytes())
        if fields["format_version"] != 1:
            return {}
        task = fields["task"]
        stride = f"{task['stride']!r}" if task["clock"] == "number" else f"{task['stride']:.9f}s"
        return {
            "model.series_scaling": False,
            "model.bounds": False,
            "model.distribution": False,
            "model.prior": False,
            "model.members": 1,
            "model.max_points": 256,
            "embed.layer": fields.get("settings", {}).get("embed.layer", 8),
            "embed.vision_layers": None,
            "embed.note_input": "prompt",
            "data.duplicates": "mean",
            "data.note_dates": "start",
            "data.as_variable": task["variables"],
            "data.stride": stride,
            "data.split_by": "id" if task["cutoffs"] is None else None,
        }
    except (OSError, ValueError, KeyError, TypeError):  # reading the run itself reports these
        return {}


def migrate_settings(settings: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """`settings` with the unset ones as that directory's run had them, if its format is 1."""
    legacy = get_format_1_settings(run_directory)
    if settings.get("data.benchmark"):  # its protocol decides the windows
        legacy = {key: value for key, value in legacy.items() if not key.startswith("data.")}
    if "model.max_points" in settings:  # null is one of its values
        legacy.pop("model.max_points", None)
    if settings.get("data.group_column") or settings.get("data.split_column"):
        legacy.pop("data.split_by", None)
    return settings | {key: value for key, value in legacy.items() if settings.get(key) is None}
