"""The options that make a table's rows events, and counting rows that have no value."""

import dataclasses

from mmists_jax.config import DataConfig
from mmists_jax.data.durations import parse_duration
from mmists_jax.data.event_sums import sum_events
from mmists_jax.data.table import Table
from mmists_jax.data.window_lengths import get_seconds_per_unit, parse_window_lengths
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.raw_table import RawTable, is_same_name
from mmists_jax.io.tabular.time_parser import parse_instant

ROW_COUNT_NAME = "count"


def check_event_options(config: DataConfig) -> None:
    """Raises unless the options of events are all unset, or complete and consistent."""
    if not config.events and (config.event_interval or config.events_until):
        raise InputError("--event-interval and --events-until need --events, the variables to sum")
    if config.events and config.event_interval is None:
        raise InputError("--events needs --event-interval, the length to sum over, such as 1d")
    for option in ("known_future", "categorical", "static", "ignore"):
        if both := sorted({*config.events} & {*getattr(config, option)}):
            flag = option.replace("_", "-")
            raise InputError(f"{format_names(both)} is in both --events and --{flag}; choose one")


def add_count_column(raw_table: RawTable, config: DataConfig) -> RawTable:
    """Adds `count` as a column of ones, if that absent column should hold the events' values."""
    if not config.events:
        return raw_table
    is_long = raw_table.find_role_column(config.variable_column, "variable") is not None
    option = "--value-column" if is_long else "--events"
    for name in [config.get_column("value")] if is_long else config.events:
        if is_same_name(name, ROW_COUNT_NAME) and not raw_table.find_column(name):
            if not is_long and any(map(raw_table.find_column, config.known_future)):
                raise InputError(
                    f"{name!r} would also count the rows that only hold --known-future values; "
                    f"add a column {name!r} that is 1 in each event's row"
                )
            raw_table = raw_table.add_constant_column(name, "1")
        raw_table.require_column(name, f"{option} {ROW_COUNT_NAME!r} would count the rows")
    return raw_table


def convert_events(table: Table, config: DataConfig, is_trained: bool) -> Table:
    """Sums `config.events`. For a trained model, one that has no row is 0 in every interval."""
    assert config.event_interval is not None
    unit = get_seconds_per_unit(config, table.clock)
    has_dates = table.clock != "number"
    interval = parse_duration(config.event_interval, "--event-interval", unit, has_dates)
    if interval.length > parse_window_lengths(config, table.clock)[0].horizon.length:
        raise InputError(
            f"--event-interval is {config.event_interval}, so the --horizon of {config.horizon} "
            "holds no interval; lengthen the horizon"
        )
    events = tuple(dict.fromkeys(config.events))
    absent = [name for name in events if is_trained and name not in table.variables]
    table = dataclasses.replace(
        table, variables=(*table.variables, *absent), events=events, event_interval=interval
    )
    if config.events_until is None:
        return sum_events(table)
    end_time = parse_instant(config.events_until, "--events-until", table.clock, config)
    return sum_events(table, end_time)
