"""The package's warnings and errors, as a response has them. They quote rows, so no log may."""

import contextlib
import contextvars
import logging
import re
from collections.abc import Iterator

from mmists_jax.errors import InputError
from mmists_jax.keywords import replace_flags
from mmists_jax.server.schemas import Problem, TableRequest

# What messages call each table.
_TABLE_FIELDS = {
    "the table": "rows",
    "the static table": "static_table",
    "queries": "at",
    "the origins": "origin",
    "the notes": "notes",
    "threshold": "thresholds",
}
_FIELD_PATTERN = re.compile("|".join([*_TABLE_FIELDS, "(?<=--)[a-z-]+"]))
_captured: contextvars.ContextVar[list[str]] = contextvars.ContextVar("captured")


def _capture_record(record: logging.LogRecord) -> bool:
    if (warnings := _captured.get(None)) is None:
        return True
    if record.levelno >= logging.WARNING:
        warnings.append(record.getMessage())
    return False


logging.getLogger("mmists").addFilter(_capture_record)


@contextlib.contextmanager
def capture_warnings() -> Iterator[list[str]]:
    """Yields a list that gets this thread's warnings. None of its messages reaches a handler."""
    token = _captured.set([])
    try:
        yield _captured.get()
    finally:
        _captured.reset(token)


def describe_input_error(error: InputError, request: TableRequest) -> Problem:
    """The field is the first that the message names, and preferably one that the request has."""
    terms = _FIELD_PATTERN.findall(error.command_message)
    named = [_TABLE_FIELDS.get(term, term.replace("-", "_")) for term in terms]
    given = [name for name in named if name in request.model_fields_set]
    known = [name for name in named if name in type(request).model_fields]
    field = (*given, *known, "rows")[0]
    return Problem(loc=["body", field], msg=replace_flags(error.command_message), type="input")
