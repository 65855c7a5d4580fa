"""Joining a table with one row for each id onto the observations."""

import dataclasses
import functools
import logging

import pandas as pd

from mmists_jax.config import DataConfig
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError, format_names
from mmists_jax.io.tabular.files import Source, read_raw_table
from mmists_jax.io.tabular.keys import read_names
from mmists_jax.io.tabular.numbers import convert_decimals
from mmists_jax.io.tabular.raw_table import RawTable

log = logging.getLogger("mmists")


def join_static_table(
    raw_table: RawTable, source: Source, config: DataConfig, task: Task | None, is_training: bool
) -> tuple[RawTable, DataConfig]:
    """Returns the joined table, and a config in which each new column is static or ignored.

    `task` is that of a trained model, if there is one.
    """
    id_name = config.get_column("id")
    # The reader finds a file's header by the name of its time column, which here is the id's.
    by_id = dataclasses.replace(config, time_column=id_name)
    statics = read_raw_table(source, by_id, "the static table")
    id_column = statics.require_column(id_name, "--id-column")
    if statics.frame.empty:
        raise InputError(f"{statics.name} has no rows")
    ids = raw_table.read_categories(raw_table.require_column(id_name, "--id-column"))
    row_ids = read_names(statics, id_column, ids.categories.tolist()).astype(object)
    texts = statics.frame.astype(object).map(str).assign(**{id_column: row_ids})
    is_distinct = ~texts.duplicated().to_numpy()
    statics = statics.select_rows(is_distinct)
    static_ids = pd.Index(row_ids[is_distinct])
    statics.reject_cells(id_column, static_ids.duplicated(), "repeats an id, with other values")
    row = static_ids.get_indexer(ids.categories)
    if len(row) and (row < 0).all():
        raise InputError(
            f"{statics.name} has none of the ids of {raw_table.name}: it has "
            f"{format_names(static_ids, 3)}, and not {format_names(ids.categories, 3)}"
        )
    if len(missing := ids.categories[row < 0]):
        log.warning(
            f"{statics.name} has no row for {len(missing):,} of {len(row):,} ids, whose static "
            f"values count as unknown: {format_names(missing, 5)}."
        )

    names = [name for name in statics.frame.columns if name != id_column]
    shared = [name for name in names if raw_table.find_column(name)]
    if shared and task is None:
        raise InputError(
            f"{statics.name} and {raw_table.name} both have the column {format_names(shared)}; "
            "remove it from one"
        )
    names = [name for name in names if name not in shared]
    roles = *config.static, *config.ignore, config.group_column, config.split_column
    named = {statics.find_column(name) for name in roles if name}
    unassigned = tuple(name for name in names if name not in named)
    if unassigned and is_training and not config.static:
        raise InputError(
            f"{statics.name}, column {format_names(unassigned)} is constant within each id, so it "
            "may be an outcome that leaks the future; name the columns that are known from the "
            "start with --static, which leaves out the others, or pass --ignore for each"
        )
    config = dataclasses.replace(config, ignore=(*config.ignore, *unassigned))
    static_names = {statics.find_column(name) for name in config.static}
    categorical_columns = statics.categorical_columns.intersection(names)
    if task is not None:
        trained = (static.name for static in task.statics if static.categories is not None)
        categorical_columns = frozenset(filter(None, map(statics.find_column, trained)))
    number_columns = (
        static_names - categorical_columns - set(map(statics.find_column, config.categorical))
    )

    def take_cells(cells: pd.Series, rows: slice) -> pd.api.extensions.ExtensionArray:
        return cells.array.take(row[ids.codes[rows]], allow_fill=True)

    builders = {}
    for name in names:
        numbers = convert_decimals(statics, name, config) if name in number_columns else None
        cells = statics.frame[name] if numbers is None else pd.Series(numbers)
        if statics.has_scalar_cells(name):
            cells = cells.convert_dtypes()
        builders[name] = functools.partial(take_cells, cells)
    joined = dataclasses.replace(
        raw_table.assign_columns(builders),
        name=f"{raw_table.name}, joined with {statics.name}",
        categorical_columns=raw_table.categorical_columns | categorical_columns,
    )
    return joined, config
