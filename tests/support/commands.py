"""Settings and helpers for running the commands."""

import importlib
import subprocess
import sys
from unittest import mock

SMALL = {
    "model.width": 16,
    "model.variable_layers": 1,
    "model.members": 1,
    "train.epochs": 3,
    "train.refit": False,
}
# For tests of the default, which refits a table.
DEFAULT_REFIT = {"train.refit": None}
# For commands that start many times, as the prior adds seconds to each. Within one process, it is
# quicker to keep the prior, and so reuse the programs of the `fitted` fixture.
NO_PRIOR = {"model.prior": False}
# For tests of windows' tokens, which a table with notes does not get by default. Those tests
# also cover drawn targets, whose count depends on the table, and so would make others recompile.
IN_PROMPT = {"embed.note_input": "prompt", "train.target_share": 0.7}


def build_command_line(module, *arguments):
    return [sys.executable, "-m", module, *map(str, arguments)]


def run_command(module, *arguments, **options):
    command = build_command_line(module, *arguments)
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def call_main(module, *arguments):
    """Runs a command in this process, which saves seconds of imports."""
    with mock.patch("sys.argv", [module, *map(str, arguments)]):
        importlib.import_module(module).main()


def assert_fails(result, message):
    assert result.returncode != 0
    assert "Traceback" not in result.stderr
    assert result.stderr.splitlines()[-1].startswith("error: ")
    assert message in result.stderr.splitlines()[-1]


def to_options(settings):
    return [f"--set={key}={value}" for key, value in settings.items()]
