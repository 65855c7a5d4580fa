"""Starting real commands, and stopping them at chosen moments."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.support.commands import build_command_line


@contextlib.contextmanager
def start_command(module, *arguments, **environment):
    """The running command. It and its children do not outlive the block."""
    with subprocess.Popen(
        build_command_line(module, *arguments),
        env=os.environ | {name: str(value) for name, value in environment.items()},
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def wait_until(condition, process):
    deadline = time.monotonic() + 300
    while (started := time.monotonic()) and not condition():
        assert process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        # Polling must leave the cores to the process.
        time.sleep(0.002 + 20 * min(time.monotonic() - started, 0.002))


def wait_for_exit(process):
    """What a successful command wrote to standard error."""
    messages = process.communicate(timeout=300)[1]
    assert process.returncode == 0, messages
    return messages


def run_limited(limit, size, module, *arguments):
    """Runs a command under one of the `resource` module's limits."""
    program = (
        f"import resource, runpy; resource.setrlimit(resource.{limit}, ({size}, {size})); "
        f"runpy.run_module({module!r}, run_name='__main__', alter_sys=True)"
    )
    command = [sys.executable, "-B", "-c", program, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


def assert_memory_below(cap, process):
    """Caps resident memory, mapped files included, as a cluster's scheduler does."""
    while process.poll() is None:
        pages = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1])
        assert pages * os.sysconf("SC_PAGE_SIZE") < cap
        time.sleep(0.01)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]
