"""A few rows from which a reader infers what it would from the whole table.

They hold the latest row of each variable and of each number format. Read together with a bucket,
they give it the table's variables, spellings, decimal mark and last time.
"""

import pyarrow as pa
from pyspark.sql import Column, DataFrame, functions

from mmists_jax.config import DataConfig
from mmists_jax.spark.frames import get_column, get_header, is_text_column

# Every digit but a leading zero, which shows that the mark after it is a decimal one.
_MASKED_DIGIT = r"(?<=\d)\d|[1-9]"


def collect_context_rows(frame: DataFrame, config: DataConfig) -> tuple[pa.Table, int]:
    """Returns the context rows, and the row count of the whole table."""
    header = get_header(frame)
    time = header.require_column(config.get_column("time"), "--time-column")
    id_column = header.require_column(config.get_column("id"), "--id-column")
    variable = header.find_role_column(config.variable_column, "variable")
    if variable is None:
        excluded = {id_column, time, *map(header.find_column, (*config.ignore, *config.static))}
        values = [name for name in frame.columns if name not in excluded]
    else:
        values = list(filter(None, [header.find_column(config.get_column("value"))]))
    name = functions.lit("") if variable is None else get_column(variable).cast("string")
    formats = functions.array(*(_describe_cell(frame, column) for column in values or [time]))
    order = get_column(time)
    if is_text_column(frame, time):
        order = order.try_cast("timestamp")
    cells = frame.select(
        functions.struct("*").alias("row"),
        order.alias("time"),
        name.alias("name"),
        functions.posexplode(formats),
    )
    groups = cells.groupBy("name", "pos", "col").agg(
        functions.max_by("row", functions.struct("time")).alias("row"),
        functions.count_if(functions.col("pos") == 0).alias("row_count"),
    )
    collected = groups.toArrow()
    return pa.Table.from_struct_array(collected["row"]), sum(collected["row_count"].to_pylist())


def _describe_cell(frame: DataFrame, column: str) -> Column:
    """Equal for two cells if a reader treats them alike."""
    cell = get_column(column)
    if is_text_column(frame, column):
        return functions.regexp_replace(cell, _MASKED_DIGIT, "1")
    if dict(frame.dtypes)[column] in ("float", "double"):
        cell = functions.nanvl(cell * 0, functions.lit(None))  # infinities are no values either
    return cell.isNull().cast("string")
