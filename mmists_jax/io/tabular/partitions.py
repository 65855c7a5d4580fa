"""The keys of a partitioned data set, which are stored in directory names such as `id=7`."""

import dataclasses
import urllib.parse
from pathlib import Path

from mmists_jax.config import DataConfig
from mmists_jax.io.tabular.raw_table import RawTable, is_same_name

NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parse_partition_keys(file: Path, source: Path, config: DataConfig) -> dict[str, str]:
    """Returns the value of each key in the path of `file`, which was found under `source`.

    Of the directories in `source` itself, only the innermost consecutive partitions count, so an
    unrelated ancestor adds no column.
    """
    keys: dict[str, str] = {}
    for directory in file.parents:
        name, separator, value = map(urllib.parse.unquote, directory.name.partition("="))
        is_in_source = source.is_relative_to(directory)
        if not (name and separator):
            if is_in_source:
                break
            continue
        is_file_id = config.id_from_file_name and is_same_name(name, config.get_column("id"))
        if not (is_in_source and is_file_id):
            keys.setdefault(name, "" if value == NULL_PARTITION else value)
    return keys


def add_partition_columns(part: RawTable, keys: dict[str, str]) -> RawTable:
    """Adds a column for each key, unless the file stores it too, as polars' files do."""
    columns = set()
    for name, value in keys.items():
        column = part.find_column(name)
        if column is None:
            part = part.add_constant_column(name, value)
        if column is None or not part.has_several_values(column):
            columns.add(column or name)
    return dataclasses.replace(part, partition_columns=frozenset(columns))
