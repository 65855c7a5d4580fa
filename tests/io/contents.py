"""A table's contents, in a form that `==` compares."""

from mmists_jax.config import DataConfig
from mmists_jax.io.tabular.table_reader import read_table


def read_contents(source, static_table=None, **options):
    table = read_table(source, None, DataConfig(**options), static_table=static_table)
    rows = [column.tolist() for column in vars(table.observations).values()]
    return table.ids, table.variables, rows, str(sorted(table.statics.items()))
