"""How a command starts, and how it fails. Imports stay light for --help."""

import contextlib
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

MAX_COMPILED_ENTRY_COUNT = 100


def prepare_jax() -> None:
    """Enables JAX's own cache, for what `StoredProgram` does not compile, such as sharded steps.

    Call it before JAX is imported. A user's own settings take precedence.
    """
    if "JAX_COMPILATION_CACHE_DIR" not in os.environ:
        with contextlib.suppress(OSError, InputError):  # a command also runs without a cache
            _set_compilation_cache()
    os.environ.setdefault("JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS", "0.1")
    if directory := os.environ.get("JAX_COMPILATION_CACHE_DIR"):
        _delete_corrupt_programs_on_read(Path(directory))


def _set_compilation_cache() -> None:
    from mmists_jax.runtime.filesystem import (
        create_cache_directory,
        delete_oldest_files,
        escape_local_path,
    )

    directory = create_cache_directory("compiled")
    if os.access(directory, os.W_OK):
        os.environ["JAX_COMPILATION_CACHE_DIR"] = escape_local_path(directory)
        # JAX's own eviction fails on any entry that has no record of its access time.
        delete_oldest_files(directory, MAX_COMPILED_ENTRY_COUNT)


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


def _configure_logging() -> None:
    """Only a command does this: in a Python call, logging is the caller's to configure."""
    log = logging.getLogger("mmists")
    handler = logging.StreamHandler()
    handler.setFormatter(_CommandFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    # `warn_of_unused_gpu` replaces this warning, and gives the remedy.
    logging.getLogger("jax._src.xla_bridge").addFilter(
        lambda record: "CUDA-enabled jaxlib is not installed" not in record.getMessage()
    )
    # After a failed save, orbax's remaining threads log the traceback of the reported error.
    logging.getLogger("absl").addFilter(lambda record: not record.exc_info)


def _handle_interrupt(*_: object) -> NoReturn:
    # A KeyboardInterrupt can be swallowed by a library's callback, or wait for its threads.
    os.write(2, b"\nInterrupted. The same command resumes from the last checkpoint.\n")
    os._exit(130)


def _report_unraisable(problem: Any) -> None:
    # When one read or write of a checkpoint fails, orbax cancels the others, which each raise.
    if str(problem.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(problem)


def run_command(main: Callable[[], None], resumable: bool = False) -> None:
    """Runs `main`, and reports bad input or a file error in one line, with exit status 1.

    A `resumable` command is safe to kill at any moment, so Ctrl-C need not unwind it.
    """
    if resumable:
        signal.signal(signal.SIGINT, _handle_interrupt)
    gc.set_threshold(100_000)  # importing and tracing make many objects, and little garbage
    sys.unraisablehook = _report_unraisable
    _configure_logging()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        main()
        gc.freeze()  # the collections at exit would take a tenth of a short command
    except (InputError, OSError) as error:
        from mmists_jax.runtime.filesystem import FULL_DISK_ERRNOS

        message = " ".join(getattr(error, "command_message", str(error)).splitlines())
        if getattr(error, "errno", None) in FULL_DISK_ERRNOS:
            message += "; free some space, and the same command resumes from the last checkpoint"
        sys.exit(f"error: {message}")
    except KeyboardInterrupt:
        logging.getLogger("mmists").warning("Interrupted.")
        os._exit(130)  # after a second Ctrl-C, torch's threads would abort an orderly exit
