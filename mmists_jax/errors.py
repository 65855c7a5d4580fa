"""The user-facing exception, and helpers that format messages."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """Invalid user input. The message states the problem and how to correct it."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.command_message = message  # names flags, where `str(self)` may name Python keywords


def format_count(count: int, noun: str) -> str:
    """Returns `count` with the singular or plural of `noun`, as in "1,200 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_names(names: Iterable[object], max_count: int = 12) -> str:
    """Quoted names for a message, truncated after `max_count`."""
    quoted = [repr(str(name)) for name in names]
    rest = f" and {len(quoted) - max_count:,} more" if len(quoted) > max_count else ""
    return ", ".join(quoted[:max_count]) + rest


def find_closest_name(name: str, valid: Iterable[str]) -> str:
    """Returns the entry of `valid` that is spelled most like `name`. `valid` must not be empty."""
    return difflib.get_close_matches(name, list(valid), n=1, cutoff=0)[0]
