"""The four-part prompt: image, data, task, and each variable's statistics."""

import math

import numpy as np
from jaxtyping import Int

from mmists_jax.config import EmbedConfig, ImageKind
from mmists_jax.data.durations import format_duration
from mmists_jax.data.histories import Histories
from mmists_jax.data.task import Task

_BY_POSITION = (
    "The image has a row for each variable and a column for each of its observations, in order. "
)
IMAGE_PARTS: dict[ImageKind, str] = {
    "channels": _BY_POSITION
    + "Red is the value, green marks an observation, and blue is the time since the one before.",
    "values": _BY_POSITION + "Red is the value.",
    "heatmap": "The image has a row for each variable, and time runs from left to right. "
    "Red is a high value, blue is a low one, and black is a time with no observation.",
    "line": "The image has a panel for each variable, with its value plotted against time. "
    "Red points are observations, and a blue line joins them.",
}
DEFAULT_DESCRIPTION = "The data are measurements taken at irregular times."


def build_fixed_text(description: str, task: Task, config: EmbedConfig) -> str:
    """The text that all samples share. It comes first, so that it is computed once."""
    history = format_duration(task.history, task.seconds_per_unit)
    horizon = format_duration(task.horizon, task.seconds_per_unit)
    position = "After the image" if config.image else "Next"
    parts = {
        "image": config.image and IMAGE_PARTS[config.image],
        "data": description.strip() or DEFAULT_DESCRIPTION,
        "task": f"From the last {history}, forecast each variable over the next {horizon}.",
        "statistics": f"{position} come the mean, minimum and maximum of the variables.",
    }
    return " ".join(filter(None, (parts[name] for name in config.prompt)))


def format_note_lines(notes: list[tuple[float, str]], task: Task) -> list[str]:
    """Returns a line such as "3h ago: text" for each pair of an age and a text."""
    return [
        f"\n{format_duration(age, task.seconds_per_unit, 2)} ago: {' '.join(text.split())}"
        for age, text in notes
    ]


def select_shown_variables(history: Histories, config: EmbedConfig) -> Int[np.ndarray, " shown"]:
    """The indices of observed variables whose missing rate is at most `config.tau`."""
    return np.flatnonzero((history.counts[0] > 0) & (history.missing_rate[0] <= config.tau + 1e-9))


def format_statistics_lines(history: Histories, task: Task, config: EmbedConfig) -> list[str]:
    """One piece of text for each variable that is shown."""
    low, high = (history.reduce_cells(ufunc, history.value) for ufunc in (np.minimum, np.maximum))
    statistics = np.concatenate([history.compute_means(history.value), low, high]).T
    lines = []
    for n in select_shown_variables(history, config):
        name = " ".join(task.variables[n].replace("_", " ").split())
        if config.statistics == "wordy":
            lines.append("\n{}: mean {:.2f}, min {:.2f}, max {:.2f}".format(name, *statistics[n]))
        else:
            scale = task.scaling.scale[n]
            numbers = (_format_short_number(value, scale) for value in statistics[n])
            lines.append(" ".join(["", name, *numbers]))
    return lines


def _format_short_number(value: float, scale: float) -> str:
    # Each digit costs a token, so only those that are significant at `scale` are kept.
    decimals = max(0, -math.floor(math.log10(scale / 2)))
    return f"{round(float(value), decimals) + 0.0:g}"
