"""The options that the commands share. Imports stay light for --help."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any, NoReturn

from mmists_jax.errors import InputError
from mmists_jax.runtime.paths import parse_path

# Each option sets the `data.*` setting of its name.
_COLUMNS: dict[str, dict[str, Any]] = {
    "id-column": {"help": "default: id; without one, the table is a single series"},
    "time-column": {"help": "default: time"},
    "variable-column": {"help": "default: variable; without one, the table is wide"},
    "value-column": {"help": "default: value"},
    "unit-column": {"help": "default: unit; each variable must have one unit"},
    "text-column": {"help": "of the notes; default: their only other column, or text"},
    "ignore": {"nargs": "+", "help": "columns to exclude"},
    "static-table": {"metavar": "TABLE", "help": "a row of static values for each id"},
    "id-from-file-name": {"action": "store_true", "help": "each file holds one id's rows"},
    "as-variable": {"nargs": "+", "help": "columns that look like ids or static ones, but vary"},
    "events-until": {
        "metavar": "TIME",
        "help": "the table has every event before this time, or now; default: its last event",
    },
}
_PARSING_OPTIONS: dict[str, dict[str, Any]] = {
    "date-order": {
        "choices": ["dmy", "mdy", "ymd"],
        "help": "disambiguates dates such as 01/02/2024",
    },
    "decimal": {"metavar": "MARK", "help": "'.' or ','; disambiguates numbers such as 1.234"},
    "encoding": {
        "metavar": "NAME",
        "help": "default: UTF-8, UTF-16 with a byte-order mark, or cp1252",
    },
    "bad-values": {
        "choices": ["drop", "limit"],
        "help": "drop non-numeric values; limit also reads <0.1 as 0.1",
    },
    "duplicates": {
        "choices": ["mean", "sum", "last"],
        "help": "combines the rows that share an id, time and variable",
    },
    "note-dates": {
        "choices": ["start", "end"],
        "help": "when in its day a note with no time of day becomes known; default: end",
    },
}
_TASK: dict[str, dict[str, Any]] = {
    "history": {
        "metavar": "LENGTH",
        "help": "the furthest that the model looks back, such as 24h; default: no limit",
    },
    "horizon": {"metavar": "LENGTH", "help": "how far it forecasts, such as 6h"},
    "stride": {
        "metavar": "LENGTH",
        "help": "between windows; default: a little under the horizon, less on small data",
    },
    "time-unit": {
        "metavar": "UNIT",
        "help": "of times that are numbers: ns, us, ms, s, min, h or d",
    },
    "targets": {"nargs": "+", "metavar": "VARIABLE", "help": "what to forecast; default: all"},
    "known-future": {
        "nargs": "+",
        "metavar": "VARIABLE",
        "help": "inputs that are known in advance, such as doses or prices",
    },
    "static": {"nargs": "+", "help": "columns with one value for each id"},
    "categorical": {
        "nargs": "+",
        "metavar": "VARIABLE",
        "help": "inputs whose values are categories, such as text, yes/no or codes",
    },
    "events": {
        "nargs": "+",
        "metavar": "VARIABLE",
        "help": "variables whose rows are events to sum, such as purchases; count counts the rows",
    },
    "event-interval": {"metavar": "LENGTH", "help": "what each sum of events covers, such as 1d"},
    "description": {"metavar": "TEXT", "help": "tells the MLLM what the data are"},
    "notes": {"metavar": "TABLE", "help": "timestamped texts: id, time, text"},
    "limit": {"metavar": "RECORDS", "help": "keep only the first ids"},
}
_SPLITS: dict[str, dict[str, Any]] = {
    "split-by": {
        "choices": ["id", "time"],
        "help": "default: time, or id for 30 or more ids that do not share their dates",
    },
    "group-column": {"help": "ids that share a value here share a split"},
    "split-column": {"help": "holds train, val or test"},
    "cutoffs": {
        "nargs": 2,
        "metavar": ("VAL", "TEST"),
        "help": "the times where these splits begin",
    },
}


def parse_path_argument(text: str) -> Path:
    """Parses a path as an argparse `type`, so that an invalid one is a usage error."""
    try:
        return parse_path(text)
    except InputError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


class _StoreOneOrMore(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        setattr(namespace, self.dest, values[0] if len(values) == 1 else values)


class _StoreThresholds(argparse.Action):
    def __call__(self, parser: Any, namespace: Any, values: Any, option: Any = None) -> None:
        namespace.thresholds = thresholds = namespace.thresholds or {}
        for text in values:
            name, _, value = text.rpartition("=")
            if not name or name in thresholds:
                problem = "repeats a variable" if name else "is not VARIABLE=VALUE, as in lactate=2"
                parser.error(f"--threshold {text!r} {problem}")
            try:
                thresholds[name] = float(value)
            except ValueError:
                parser.error(f"--threshold {text!r} has a value that is not a number")


class Parser(argparse.ArgumentParser):
    """A command's argument parser, with a method that adds each group of shared options.

    Args:
        module: The command's module, such as "mmists_jax.train".
        description: The text at the top of `--help`.
        command: Its name after `mmists`, if that is not the module's.
    """

    def __init__(self, module: str, description: str | None, command: str | None = None) -> None:
        is_script = Path(sys.argv[0]).stem == "mmists"
        command = command or module.partition(".")[2]
        name = f"mmists {command}" if is_script else f"python -m {module}"
        super().__init__(name, "%(prog)s [options]", description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        """Prints `message` on one line, without the usage, and exits with status 2."""
        self.exit(2, f"error: {message} (see --help)\n")

    def add_source(self) -> None:
        """Adds the options that define a data set and its settings, for `get_source_settings`."""
        self.add_argument(
            "--config",
            action="append",
            default=[],
            help="a shipped name or a YAML file; later ones take precedence",
        )
        self.add_table("a CSV or Parquet table, or a benchmark's files")
        self.add_argument(
            "--set",
            action="append",
            default=[],
            metavar="NAME=VALUE",
            help="such as train.epochs=5",
        )
        self.add_argument(
            "--backbone", metavar="DIR", help="the MLLM: a directory, or a name on the model hub"
        )
        self.add_store()
        self._add_data_options("the task", _TASK)
        self._add_data_options("splits", _SPLITS)
        self._add_reading()

    def add_table(self, description: str, required: bool = False) -> None:
        """Adds `--data`, whose value is one path or a list of several."""
        self.add_argument(
            "--data",
            nargs="+",
            action=_StoreOneOrMore,
            required=required,
            metavar="PATH",
            help=f"{description}; a directory, a glob or several files are read as one table",
        )

    def add_output_file(self) -> None:
        """Adds `--out`."""
        self.add_argument(
            "--out",
            type=parse_path_argument,
            required=True,
            metavar="FILE",
            help="a .csv or .parquet file",
        )

    def add_output_table(self) -> None:
        """Adds `--out`, and the options that choose the columns of the forecasts."""
        self.add_output_file()
        self.add_argument(
            "--quantiles", nargs="+", action="extend", metavar="LEVEL", help="default: 0.1 0.5 0.9"
        )
        self.add_thresholds("adds p_above, the probability of exceeding the value")

    def add_thresholds(self, description: str) -> None:
        """Adds `--threshold`, which is parsed into `thresholds`, a value by variable."""
        self.add_argument(
            "--threshold",
            dest="thresholds",
            nargs="+",
            action=_StoreThresholds,
            metavar="VARIABLE=VALUE",
            help=description,
        )

    def add_training(self) -> None:
        """Adds `--no-mllm` and `--refit`."""
        self.add_argument("--no-mllm", action="store_true", help="train the series branch alone")
        self.add_argument(
            "--refit",
            action=argparse.BooleanOptionalAction,
            help="after calibration, train on the held-out rows too; default: yes for a table",
        )

    def add_store(self) -> None:
        """Adds `--store`, the parent directory of the token stores."""
        self.add_argument(
            "--store",
            type=parse_path_argument,
            metavar="DIR",
            help="holds token stores; default: the user's cache",
        )

    def add_trained_run(self, allow_pretrained: bool = False, uses_mllm: bool = True) -> None:
        """Adds `--run`, and the options for reading a table with that run.

        With `allow_pretrained`, `--pretrained` and a task's options may replace `--run`.
        Without `uses_mllm`, there are no options for notes and the MLLM.
        """
        model = self.add_mutually_exclusive_group(required=True) if allow_pretrained else self
        model.add_argument(
            "--run",
            type=parse_path_argument,
            required=not allow_pretrained,
            metavar="DIR",
            help="a trained run's directory",
        )
        if allow_pretrained:
            model.add_argument(
                "--pretrained", action="store_true", help="forecast zero-shot, with no training"
            )
            names = ["history", "horizon", "time-unit", "targets", "known-future", "static"]
            names += ["categorical", "events", "event-interval"]
            self._add_data_options("with --pretrained", {name: _TASK[name] for name in names})
        self._add_reading()
        if not uses_mllm:
            return
        self.add_argument(
            "--notes", dest="notes_table", metavar="TABLE", help="notes that go with --data"
        )
        self.add_argument(
            "--no-mllm", action="store_true", help="use the series branch alone, without torch"
        )
        self.add_argument(
            "--backbone", metavar="DIR", help="a copy of the run's MLLM, if that has moved"
        )

    def add_scored_data(self) -> None:
        """Adds the options that select the windows to score, and that group them."""
        self.add_table("other data than the run's own")
        self.add_argument(
            "--split",
            choices=["train", "val", "test", "all"],
            help="default: test, or with --data and --by, all",
        )
        self.add_argument(
            "--by",
            nargs="+",
            action="extend",
            metavar="KEY",
            help="id, period or a static column; flags groups that are worse than held-out data",
        )
        self.add_argument("--period", metavar="LENGTH", help="of --by period, such as 1w")
        self.add_store()

    def _add_reading(self) -> None:
        self._add_data_options("columns", _COLUMNS)
        self._add_data_options("files that can be read in several ways", _PARSING_OPTIONS)

    def _add_data_options(self, title: str, options: dict[str, dict[str, Any]]) -> None:
        group = self.add_argument_group(title)
        for name, details in options.items():
            defaults: dict[str, Any] = {"dest": f"data.{name.replace('-', '_')}", "default": None}
            defaults |= {} if {"choices", "action"} & details.keys() else {"metavar": "COLUMN"}
            defaults |= {"action": "extend"} if details.get("nargs") == "+" else {}
            group.add_argument(f"--{name}", **defaults | details)


def get_data_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the table options that were passed, as keywords of `Forecaster`."""
    options = {}
    for key, value in vars(arguments).items():
        if key.startswith("data.") and value is not None:
            # "a,b" is two names, and "Bilirubin, Total" is one.
            names = isinstance(value, list) and [
                name for item in value for name in re.split(",(?! )", item)
            ]
            options[key.removeprefix("data.")] = names or value
    return options


def get_source_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """Returns the options of `Parser.add_source` as dotted settings. `--set` takes precedence."""
    from mmists_jax.config import parse_yaml

    settings = {f"data.{name}": value for name, value in get_data_options(arguments).items()}
    if arguments.data is not None:
        settings["data.path"] = arguments.data
    if arguments.backbone is not None:
        settings["embed.backbone"] = arguments.backbone
    for assignment in arguments.set:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set takes NAME=VALUE, such as train.epochs=5, not {assignment!r}")
        settings[key.strip()] = parse_yaml(value, f"--set {key}")
    return settings
