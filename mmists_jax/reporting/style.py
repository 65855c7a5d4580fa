"""How every figure looks, and how it is saved."""

import io
from pathlib import Path
from typing import IO

import matplotlib
from matplotlib.figure import Figure

from mmists_jax.errors import InputError

# Labels hold user text, in which a dollar sign must not start math mode.
apply_style = matplotlib.rc_context(
    {"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
)


class DisplayedFigure(Figure):
    """A notebook shows it even where pyplot was never imported."""

    def _repr_png_(self) -> bytes:
        png = io.BytesIO()
        save_figure(self, png)
        return png.getvalue()


def save_figure(figure: Figure, target: Path | IO[bytes]) -> None:
    """Writes `figure` to a stream as PNG, or to a path in the format of its suffix."""
    file_types = figure.canvas.get_supported_filetypes()
    if isinstance(target, Path) and target.suffix[1:].lower() not in file_types:
        raise InputError(f"the figure {target.name} must be a .png, .svg or .pdf file")
    figure.savefig(target, dpi=110)
