"""Times as users see them: in messages, and in the columns of a table."""

import datetime
from collections.abc import Sequence

import numpy as np
import pandas as pd

from mmists_jax.data.local_time import iterate_zone_rows, to_timestamps
from mmists_jax.data.table import Clock
from mmists_jax.errors import InputError
from mmists_jax.runtime.ragged import RowFloats

CLOCKS = {"number": "plain numbers", "naive": "dates without a zone", "zoned": "dates with a zone"}


def check_clock(found: Clock, expected: Clock, where: str) -> None:
    """Raises if the times of the input named `where` are not of the `expected` type."""
    if found != expected:
        raise InputError(
            f"{where} has times as {CLOCKS[found]}, but they must be {CLOCKS[expected]}"
        )


def format_time(time: float, clock: Clock) -> str:
    """One time for a message: a number, or a timestamp, in UTC if it has a zone."""
    if clock == "number":
        return f"{time:.15g}"
    timestamp = to_timestamps(np.array([time]))[0]
    return str(timestamp if clock == "naive" else timestamp.tz_localize("UTC"))


def to_time_column(
    time: RowFloats, record: np.ndarray, clock: Clock, zones: Sequence[datetime.tzinfo] | None
) -> pd.Series:
    """Times as the user's table had them: numbers, or dates in each record's zone."""
    if clock == "number":
        is_integer = (time == time.round()).all() and (abs(time) < 2.0**63).all()
        return pd.Series(time.astype(np.int64) if is_integer else time)
    timestamps = pd.Series(to_timestamps(time))
    if zones is None:
        return timestamps
    timestamps = timestamps.dt.tz_localize("UTC")
    groups = iterate_zone_rows(zones, record)
    return pd.concat([timestamps[rows].dt.tz_convert(zone) for zone, rows in groups]).sort_index()
