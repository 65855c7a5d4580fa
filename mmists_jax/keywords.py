"""Messages are written with the commands' flags. Python callers get them with keywords."""

import dataclasses
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError

_KEYWORDS = {field.name for field in dataclasses.fields(DataConfig)} | {
    *("at", "every", "origin", "split", "forecasts", "save_forecasts", "quantiles"),
    *("run", "fold_count", "refit", "variables"),
    *("statistic", "aggregate", "path_count", "seed", "significance"),
    *("backbone", "config", "store", "by", "period"),
}
_RENAMED = {
    "data": "table=",
    "no_mllm": "mllm=False",
    "threshold": "thresholds=",
    "init_from": "warm_start=True",
}
_QUOTED = r"""'[^']*'|"[^"]*\""""
_CHOICE = (
    r"(?:drop|limit|mean|sum|last|dmy|mdy|ymd|all|train|id|time|d|s|start|DIR|utf-\S+\w|cp\d+)"
)
_PATTERN = re.compile(
    rf"(?<!\w)(?:{_QUOTED})|python -m .*"  # user text and shell commands are not rewritten
    rf"|(?<![^\s(])--(?P<name>[a-z][a-z-]*)"
    rf"(?: (?P<value>{_QUOTED}|{_CHOICE}(?:\|\w+)*\b|[.,](?!\S)))?"
)


def replace_flags(message: str) -> str:
    """Turns `--date-order dmy` into `date_order='dmy'`."""

    def replace_flag(match: re.Match[str]) -> str:
        name = (match["name"] or "").replace("-", "_")
        value = match["value"] or ""
        if name not in _KEYWORDS:
            return _RENAMED.get(name, match[0])
        if value and value[0] not in "'\"" and value != "DIR":
            value = "|".join(map(repr, value.split("|")))
        return f"{name}={value}"

    return _PATTERN.sub(replace_flag, message)


def _rewrite_record(record: logging.LogRecord) -> bool:
    vars(record)["command_message"] = record.getMessage()
    record.msg = replace_flags(record.getMessage())
    record.args = ()
    return True


# The commands print `command_message`, so this one filter serves every caller and thread.
logging.getLogger("mmists").addFilter(_rewrite_record)


@contextmanager
def use_keywords() -> Iterator[None]:
    """Rewrites the `InputError` of a block. Its `command_message` keeps the flags."""
    try:
        yield
    except InputError as error:
        error.args = (replace_flags(error.command_message),)
        raise
