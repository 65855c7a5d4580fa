"""Progress bars, which appear in a terminal or a notebook, and not in a log file."""

import sys
from typing import Any

from tqdm import tqdm


def create_progress_bar(is_hidden: bool = False, **options: Any) -> tqdm:
    """Returns a `tqdm` with these `options`, which draws nothing if `is_hidden`."""
    if "ipykernel" in sys.modules:  # a notebook is no terminal, and colours standard error red
        return tqdm(disable=is_hidden, file=sys.stdout, **options)
    return tqdm(disable=is_hidden or None, **options)
