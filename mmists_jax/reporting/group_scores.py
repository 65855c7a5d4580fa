"""The result of `evaluate(by=...)`, for the terminal and the report."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from mmists_jax.errors import format_count

MAX_SHOWN_ROW_COUNT = 30
_FORMATS = {"bias": "+.2g", "pinball": ".3g", "coverage": ".0%", "skill": ".2f"}

Groups = Sequence[Mapping[str, Any]]


def describe_groups(groups: Groups) -> str:
    """Returns the number of flagged groups, and a legend for `build_group_table`."""
    flagged_count = sum(row["is_flagged"] for row in groups)
    text = (
        f"Flagged {flagged_count:,} of {format_count(len(groups), 'group')} as worse than in the "
        "held-out data by more than chance. The held-out scores are in brackets."
    )
    if len(groups) > MAX_SHOWN_ROW_COUNT:
        text += f" These {MAX_SHOWN_ROW_COUNT} have the lowest p-values; `evaluate --json` has all."
    return text


def build_group_table(groups: Groups) -> pd.DataFrame:
    """Returns the formatted scores of the groups with the lowest p-values, by their keys."""
    rows = pd.DataFrame(groups).astype({"p_value": float})
    rows = rows.sort_values("p_value", kind="stable")[:MAX_SHOWN_ROW_COUNT]

    def format_column(name: str, format_spec: str) -> pd.Series:
        return rows[name].map(lambda value: "-" if pd.isna(value) else format(value, format_spec))

    table = pd.DataFrame({"flag": rows["reason"].fillna("")})
    for name, format_spec in _FORMATS.items():
        held_out = format_column(f"held_out_{name}", format_spec)
        table[name] = format_column(name, format_spec) + " (" + held_out + ")"
    keys = rows.loc[:, :"variable"].to_numpy(object)
    return table.set_axis([" ".join(map(str, key)) for key in keys])
