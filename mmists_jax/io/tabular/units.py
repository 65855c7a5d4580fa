"""A long table's unit column: each variable must have one unit."""

import numpy as np
import pandas as pd

from mmists_jax.errors import InputError
from mmists_jax.io.tabular.raw_table import BLANKS, RawTable
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import RowMask


def read_units(
    raw_table: RawTable, column: str, variables: pd.Categorical, observed: RowMask
) -> dict[str, str]:
    """Returns each variable's unit in the `observed` rows. Raises if a variable has two."""
    names = raw_table.read_categories(column)
    pairs = set[tuple[str, str]]()
    for *codes, kept in chunks.iterate_chunks(variables.codes, names.codes, observed):
        keys = pd.unique((codes[0].astype(np.int64) * len(names.categories) + codes[1])[kept])
        variable_codes, unit_codes = np.divmod(keys, len(names.categories))
        pairs.update(
            zip(variables.categories[variable_codes], names.categories[unit_codes], strict=True)
        )
    units: dict[str, str] = {}
    for variable, unit in sorted(pairs):
        if unit.lower() not in BLANKS and not _is_same_unit(units.setdefault(variable, unit), unit):
            raise InputError(
                f"{raw_table.name}, column {column!r}: {variable!r} is in both {units[variable]!r} "
                f"and {unit!r}; convert one, or pass --ignore {column!r} if they are the same"
            )
    return units


def check_units(found: dict[str, str], learned: dict[str, str], table_name: str) -> None:
    """Raises if a variable's unit in the table `table_name` differs from that in training."""
    for variable, unit in found.items():
        if not _is_same_unit(unit, learned.get(variable, unit)):
            raise InputError(
                f"{table_name} has {variable!r} in {unit!r}, and the model learned it in "
                f"{learned[variable]!r}; convert it"
            )


def _is_same_unit(a: str, b: str) -> bool:
    """mg/dl is mg/dL, but mU is not MU."""
    return a.casefold() == b.casefold() and (a[0] == b[0] or a[0] not in "mM")
