"""The settings of runs in earlier formats, whose defaults differ from today's."""

import json
from pathlib import Path
from typing import Any

# In format 2, any other value of these settings put the notes into each window's prompt.
FORMAT_2_PROMPT_DEFAULTS = {
    "embed.image": "channels",
    "embed.prompt": ["image", "data", "task", "statistics"],
    "embed.statistics": "terse",
    "embed.tau": 0.8,
    "embed.tokens": "pooled",
}


def get_migrated_settings(run_directory: Path) -> dict[str, Any]:
    """Returns the settings that rebuild an earlier format's windows and model.

    The result is empty for a run of the current format, and for any other directory.
    """
    try:
        fields = json.loads((run_directory / "run.json").read_bytes())
        get_settings = {1: _get_format_1_settings, 2: _get_format_2_settings}
        settings = get_settings[fields["format_version"]](fields)
        # These formats took every column of a static table, without --static.
        statics = [static["name"] for static in fields["task"].get("statics", [])]
        return settings | ({"data.static": statics} if statics else {})
    except (OSError, ValueError, KeyError, TypeError):  # loading the run reports these
        return {}


def migrate_settings(settings: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Returns `settings`, with the unset ones as the run in `run_directory` had them."""
    migrated = get_migrated_settings(run_directory)
    if settings.get("data.benchmark"):  # its protocol decides the windows
        migrated = {key: value for key, value in migrated.items() if not key.startswith("data.")}
    if "model.max_points" in settings:  # null is one of its values
        migrated.pop("model.max_points", None)
    if settings.get("data.group_column") or settings.get("data.split_column"):
        migrated.pop("data.split_by", None)
    return settings | {
        key: value
        for key, value in migrated.items()
        if settings.get(key) is None
        or key == "embed.note_input"
        or (key == "data.static" and not settings[key])
    }


def _get_format_1_settings(fields: dict[str, Any]) -> dict[str, Any]:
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
        "train.refit": False,
        "data.duplicates": "mean",
        "data.note_dates": "start",
        "data.as_variable": task["variables"],
        "data.stride": stride,
        "data.split_by": "id" if task["cutoffs"] is None else None,
    }


def _get_format_2_settings(fields: dict[str, Any]) -> dict[str, Any]:
    stored = fields["settings"]
    has_default_prompt = FORMAT_2_PROMPT_DEFAULTS.items() <= stored.items()
    return {} if has_default_prompt else {"embed.note_input": "prompt"}
