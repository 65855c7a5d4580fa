"""Progress bars in a terminal or a notebook, and an occasional line of progress in a log file."""

import io
import sys
from time import monotonic
from typing import Any

from tqdm import tqdm

LINE_INTERVAL_SECONDS = 30


class _LineWriter(io.StringIO):
    """Takes a bar's redraws, and prints one to standard error every `LINE_INTERVAL_SECONDS`."""

    def __init__(self) -> None:
        super().__init__()
        self._last_time = monotonic()

    def write(self, text: str) -> int:
        is_redraw = text.startswith("\r") and text.strip()  # the rest moves the cursor
        if is_redraw and monotonic() - self._last_time >= LINE_INTERVAL_SECONDS:
            self._last_time = monotonic()
            print(text.strip(), file=sys.stderr, flush=True)
        return len(text)


def create_progress_bar(is_hidden: bool = False, **options: Any) -> tqdm:
    """Returns a `tqdm` with these `options`, which draws nothing if `is_hidden`."""
    if "ipykernel" in sys.modules:  # a notebook is no terminal, and colours standard error red
        return tqdm(disable=is_hidden, file=sys.stdout, **options)
    file = sys.stderr if sys.stderr and sys.stderr.isatty() else _LineWriter()
    return tqdm(disable=is_hidden, file=file, **options)
