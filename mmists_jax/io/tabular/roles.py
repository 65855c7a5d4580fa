"""The role of each column of a user's table."""

import dataclasses
from collections.abc import Sequence

from mmists_jax.config import DataConfig
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.raw_table import RawTable
from mmists_jax.io.tabular.series_keys import is_id_name


@dataclasses.dataclass(frozen=True)
class Roles:
    """The columns of a raw table by role, spelled as in its header."""

    id: str | None  # None for a single series
    time: str
    variable: str | None  # None for a wide table
    values: list[str]
    unit: str | None
    statics: dict[str, str]  # by the name that the settings use
    categorical: dict[str, str]  # likewise; without the statics, and a long table's variables
    group: str | None
    split: str | None
    unused: list[str]

    @staticmethod
    def from_raw_table(
        raw_table: RawTable, config: DataConfig, trained_variables: Sequence[str] = ()
    ) -> "Roles":
        """A partition key is a variable only if `config` or `trained_variables` names it."""
        time = raw_table.require_column(config.get_column("time"), "--time-column")
        id_column = raw_table.find_role_column(config.id_column, "id")
        variable = raw_table.find_role_column(config.variable_column, "variable")
        statics = {name: raw_table.require_column(name, "--static") for name in config.static}
        group = config.group_column
        split = config.split_column
        group = group and raw_table.require_column(group, "--group-column")
        split = split and raw_table.require_column(split, "--split-column")
        taken = {time, id_column, variable, group, split, *statics.values()}
        taken |= {raw_table.require_column(name, "--ignore") for name in config.ignore}
        found = {name: raw_table.find_column(name) for name in config.categorical}
        categorical = {
            name: column for name, column in found.items() if column and column not in taken
        }
        taken |= set(categorical.values())
        declared = (*config.list_declared_variables(), *trained_variables)
        partition_keys = (
            raw_table.partition_columns - taken - set(map(raw_table.find_column, declared))
        )

        unit = None
        values = []
        if variable or config.value_column:
            values = [raw_table.require_column(config.get_column("value"), "--value-column")]
            unit = raw_table.find_role_column(config.unit_column, "unit")
            unit = unit or raw_table.find_column("units")
            unit = None if unit in taken else unit
        partition_keys -= {*values, unit}
        taken |= {*values, unit, *partition_keys}
        rest = [name for name in raw_table.columns if name not in taken]
        values, unused = (values, rest) if values else (sorted(rest), [])
        roles = Roles(
            id_column, time, variable, values, unit, statics, categorical, group, split, unused
        )
        roles._check_nothing_is_merged(raw_table, config, partition_keys)
        return roles

    def _check_nothing_is_merged(
        self, raw_table: RawTable, config: DataConfig, partition_keys: frozenset[str]
    ) -> None:
        """An id or variable column under another name would silently merge many series."""
        is_wide = self.variable is None and len(self.values) > 1
        value = raw_table.find_column("value")
        if is_wide and value in self.values and value not in config.events:
            raise InputError(
                f"{raw_table.name} has a column of values, but none called 'variable'; "
                f"say which of {format_names(self.values)} names the variables with "
                "--variable-column"
            )
        if self.id is not None:
            return
        for column in (*self.unused, *filter(is_id_name, sorted(partition_keys))):
            if column not in config.targets and raw_table.has_several_values(column):
                raise InputError(
                    f"{raw_table.name} has no column 'id', so it would be read as one series; if "
                    f"{column!r} or another tells several apart, name it with --id-column, and "
                    f"otherwise pass --ignore {column!r}"
                )
