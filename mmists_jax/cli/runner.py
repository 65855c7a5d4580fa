"""How a command starts, and how it fails. Imports stay light for --help."""

import contextlib
import errno
import gc
import io
import logging
import os
import re
import signal
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from mmists_jax.errors import InputError


def prepare_jax() -> None:
    """Call before JAX is imported. A user's own settings win."""
    from mmists_jax.filesystem import get_cache_directory

    directory = os.environ.setdefault(
        "JAX_COMPILATION_CACHE_DIR", str(get_cache_directory("compiled"))
    )
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    _delete_corrupt_programs_on_read(Path(directory))


def _delete_corrupt_programs_on_read(cache_directory: Path) -> None:
    """JAX warns of an unreadable entry and recompiles, but writes only entries that are absent."""
    pattern = r"Error reading persistent compilation cache entry for '([\w.-]+)'"
    show_warning = warnings.showwarning

    def handle_warning(message: Warning | str, *details: Any, **options: Any) -> None:
        if not (match := re.match(pattern, str(message))):
            show_warning(message, *details, **options)
            return
        for entry in cache_directory.glob(f"{match[1]}-*"):
            with contextlib.suppress(OSError):
                entry.unlink()

    warnings.filterwarnings("always", pattern)
    warnings.showwarning = handle_warning


class _CommandFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return vars(record).get("command_message") or super().format(record)


def _handle_interrupt(*_: object) -> NoReturn:
    # A KeyboardInterrupt can be swallowed by a library's callback, or wait for its threads.
    os.write(2, b"\nInterrupted. The same command goes on from what was saved.\n")
    os._exit(130)


def _report_unraisable(problem: Any) -> None:
    # When one read or write of a checkpoint fails, orbax abandons the others, and each complains.
    if str(problem.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(problem)


def run_command(main: Callable[[], None], resumable: bool = False) -> None:
    """A `resumable` command is safe to kill at any moment, so Ctrl-C need not unwind it."""
    if resumable:
        signal.signal(signal.SIGINT, _handle_interrupt)
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    sys.unraisablehook = _report_unraisable
    log = logging.getLogger("mmists")
    handler = logging.StreamHandler()
    handler.setFormatter(_CommandFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        gc.freeze()  # the collections at exit would take a tenth of a short command
    except (InputError, OSError) as error:
        message = " ".join(getattr(error, "command_message", str(error)).splitlines())
        if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            message += "; free some space, and the same command goes on from what was saved"
        sys.exit(f"error: {message}")
    except KeyboardInterrupt:
        log.warning("Interrupted.")
        os._exit(130)  # after a second Ctrl-C, torch's threads would abort an orderly exit
