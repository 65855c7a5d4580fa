"""Lengths of time, such as `90min`, to and from a table's unit of time."""

import math
import re
from typing import NamedTuple

from mmists_jax.errors import InputError

SECONDS = {
    "y": 365.2425 * 86400, "mo": 365.2425 * 86400 / 12, "w": 604800, "d": 86400, "h": 3600,
    "min": 60, "s": 1, "ms": 1e-3, "us": 1e-6, "ns": 1e-9,
}  # fmt: skip
_UNIT_WORDS = {
    "year": "y", "yr": "y", "month": "mo", "week": "w", "day": "d", "hour": "h", "hr": "h",
    "minute": "min", "min": "min", "second": "s", "sec": "s",
}  # fmt: skip
_PLURALS = {f"{word}s": unit for word, unit in _UNIT_WORDS.items()}
_UNIT_NAMES = {unit: unit for unit in SECONDS} | _UNIT_WORDS | _PLURALS
_PART = r"(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*"


class Duration(NamedTuple):
    """A length of time. On dates, whole months or days can also be counted on the calendar."""

    length: float  # in the table's unit; a month has its mean length
    month_count: int = 0
    day_count: int = 0


def parse_duration(text: str, option: str, seconds_per_unit: float | None, dates: bool) -> Duration:
    """A positive length in the table's unit of time."""
    try:
        duration = Duration(float(text))
    except ValueError:
        parts = _parse_parts(text, option)
        if seconds_per_unit is None:
            raise InputError(
                f"{option} is {text!r}, but the table's times are plain numbers; give a number "
                "in their unit, or name that unit with --time-unit"
            ) from None
        seconds = sum(number * SECONDS[unit] for number, unit in parts)
        length = float(f"{seconds / seconds_per_unit:.15g}")
        counts = _count_whole_units(parts, "mo", "y"), _count_whole_units(parts, "d", "w")
        duration = Duration(length, *counts) if dates else Duration(length)
    else:
        if dates:
            raise InputError(f"{option} needs a unit, such as {text}h, as the times are dates")
    if not 0 < duration.length < math.inf:
        raise InputError(f"{option} must be a positive length of time, not {text!r}")
    return duration


def format_duration(length: float, seconds_per_unit: float | None, digits: int = 4) -> str:
    """`length` to that many significant `digits`, with a unit if the table has one."""
    unit = ""
    if seconds_per_unit is not None and length > 0:
        unit = choose_unit(length * seconds_per_unit)
        length *= seconds_per_unit / SECONDS[unit]
    return f"{float(f'{length:.{digits}g}'):g}{unit}"


def choose_unit(seconds: float) -> str:
    """The largest unit up to days in which `seconds` is at least 1, or for days at least 2."""
    if seconds >= 2 * SECONDS["d"]:
        return "d"
    return next((unit for unit in ("h", "min", "s", "ms", "us") if seconds >= SECONDS[unit]), "ns")


def has_duration_syntax(text: str) -> bool:
    """Whether `text` is a sequence of numbers with known units, such as `1h 30min`."""
    lower = text.strip().lower()
    has_known_units = all(unit in _UNIT_NAMES for _, unit in re.findall(_PART, lower))
    return has_known_units and re.fullmatch(f"(?:{_PART})+", lower) is not None


def _parse_parts(text: str, option: str) -> list[tuple[float, str]]:
    if not has_duration_syntax(text):
        raise InputError(
            f"{option} is {text!r}; write a length such as 90min, 24h, 7d or 3mo "
            f"(the units are {', '.join(SECONDS)})"
        )
    if re.search(r"M[Ss]|mS", text):  # to pandas, MS is a month
        raise InputError(
            f"{option} is {text!r}, which is ambiguous; write mo for months, or ms for milliseconds"
        )
    return [(float(number), _UNIT_NAMES[unit]) for number, unit in re.findall(_PART, text.lower())]


def _count_whole_units(parts: list[tuple[float, str]], unit: str, multiple: str) -> int:
    """The sum of `parts` in `unit`; 0 if it is not an integer or a part has another unit."""
    if any(name not in (unit, multiple) for _, name in parts):
        return 0
    count = sum(number * round(SECONDS[name] / SECONDS[unit]) for number, name in parts)
    return int(count) if count % 1 == 0 else 0
