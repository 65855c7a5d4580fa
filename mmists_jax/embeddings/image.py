"""The image of one sample's history: the paper's three channels, or one of three alternatives."""

import math

import numpy as np
from jaxtyping import Float, Int, UInt8

from mmists_jax.config import ImageKind
from mmists_jax.data.histories import Histories
from mmists_jax.data.scaling import Scaling
from mmists_jax.data.task import Task

MIN_TILE_WIDTH = 16

Channels = Float[np.ndarray, "3 variables length"]
Pixels = UInt8[np.ndarray, "side side 3"]


def draw_image(kind: ImageKind, history: Histories, task: Task, size: int) -> Pixels:
    """Draws one sample's `history` on a square whose side is a multiple of `size` pixels."""
    variables = history.counts.size
    side = compute_canvas_side(variables, size)
    if kind == "line":
        return draw_line_plot(history, task, side)
    if kind == "heatmap":
        columns = side // _compute_tiling(variables, side)
        return to_pixels(draw_heatmap(history, task, columns), size)
    image = draw_irregularity_image(history, task.scaling)
    if kind == "values":
        image[1:] = 0
    return to_pixels(image, size)


def draw_irregularity_image(history: Histories, scaling: Scaling) -> Channels:
    """Value, mask and gap, each within [0, 1], and 0 where there is no observation."""
    variable = history.variable
    gap = history.compute_steps(history.time)
    image = np.zeros((3, history.counts.size, history.counts.max(initial=1)))
    level = _compute_levels(history, scaling)
    relative_gap = gap / (gap + scaling.gap[variable])
    image[:, variable, history.position] = [level, np.ones(len(gap)), relative_gap]
    return image


def draw_heatmap(history: Histories, task: Task, columns: int) -> Channels:
    """Each slice of time has its mean value, from blue to red, and is black if it has none."""
    cell = history.variable, _compute_time_slices(history, task, columns)
    high, count = np.zeros((2, history.counts.size, columns))
    np.add.at(high, cell, _compute_levels(history, task.scaling))
    np.add.at(count, cell, 1)
    return np.stack([high, np.zeros_like(high), count - high]) / count.clip(min=1)


def draw_line_plot(history: Histories, task: Task, side: int) -> Pixels:
    """A square grid of panels, one for each variable, with a pixel between them."""
    panels_per_side = math.ceil(math.sqrt(history.counts.size))
    pitch = side // panels_per_side
    inner = max(1, pitch - 1)
    row, column = np.divmod(history.variable, panels_per_side)
    x = column * pitch + _compute_time_slices(history, task, inner)
    y = row * pitch + _compute_slices(1 - _compute_levels(history, task.scaling), inner)

    from PIL import Image, ImageDraw  # imported lazily, as only this kind of image needs it

    canvas = Image.new("RGB", (side, side), "white")
    drawing = ImageDraw.Draw(canvas)
    for points in np.split(np.column_stack([x, y]), history.offsets[1:-1]):
        if len(points) > 1:
            drawing.line(points.ravel().tolist(), "blue")
    pixels = np.array(canvas)
    pixels[y, x] = 255, 0, 0
    return pixels


def compute_canvas_side(variables: int, size: int) -> int:
    """The smallest multiple of `size` on which every variable has a row of pixels."""
    side = size
    while side * max(1, side // MIN_TILE_WIDTH) < variables:
        side += size
    return side


def to_pixels(image: Channels, size: int) -> Pixels:
    """Fits the image to a square without blending or losing a row; surplus rows form tiles."""
    _, variables, length = image.shape
    side = compute_canvas_side(variables, size)
    tiles = _compute_tiling(variables, side)
    rows = math.ceil(variables / tiles)
    width = side // tiles

    # Columns are repeated where there are too few, and averaged where there are too many.
    edges = np.arange(width) * length // width
    resized = np.add.reduceat(image, edges, axis=2) / np.diff(edges, append=length).clip(min=1)

    canvas = np.zeros((3, side, side))
    for tile in range(tiles):
        block = resized[:, tile * rows : (tile + 1) * rows].repeat(side // rows, axis=1)
        canvas[:, : block.shape[1], tile * width : (tile + 1) * width] = block
    return np.round(255 * canvas).astype(np.uint8).transpose(1, 2, 0)


def _compute_tiling(variables: int, side: int) -> int:
    return math.ceil(variables / side)


def _compute_levels(history: Histories, scaling: Scaling) -> Float[np.ndarray, " rows"]:
    """Values within [0, 1], on the one scale that every kind of image uses."""
    return 0.5 + 0.5 * np.tanh(scaling.standardise_values(history.value, history.variable) / 2)


def _compute_time_slices(history: Histories, task: Task, count: int) -> Int[np.ndarray, " rows"]:
    return _compute_slices(1 + history.time / task.history, count)


def _compute_slices(fraction: Float[np.ndarray, " rows"], count: int) -> Int[np.ndarray, " rows"]:
    return (fraction * count).astype(int).clip(0, count - 1)
