"""The columns and the times of Spark DataFrames."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, functions, types
from pyspark.sql.pandas.types import from_arrow_schema

from mmists_jax.config import DataConfig
from mmists_jax.data.local_time import from_local
from mmists_jax.data.table import Clock
from mmists_jax.data.times import to_time_column
from mmists_jax.errors import InputError
from mmists_jax.io.tabular.files import read_raw_table
from mmists_jax.io.tabular.keys import read_times
from mmists_jax.io.tabular.raw_table import RawTable
from mmists_jax.io.tabular.time_parser import parse_instant
from mmists_jax.spark import is_spark_frame

TIME_TYPES = {
    "number": types.DoubleType(),
    "naive": types.TimestampNTZType(),
    "zoned": types.TimestampType(),
}


def get_column(name: str) -> Column:
    """Returns the column of that exact name, in which a dot is no separator."""
    return functions.col(f"`{name.replace('`', '``')}`")


def get_header(frame: DataFrame, name: str = "the table") -> RawTable:
    """Returns a table with no rows, which finds columns by the readers' rules."""
    return RawTable(name, pd.DataFrame(columns=frame.columns))


def is_text_column(frame: DataFrame, name: str) -> bool:
    """Whether the column holds strings."""
    return isinstance(frame.schema[name].dataType, types.StringType)


def convert_to_spark(
    source: Any, config: DataConfig, name: str, session: SparkSession
) -> DataFrame:
    """Returns any kind of table as a Spark DataFrame. `name` is the table's in messages."""
    if is_spark_frame(source):
        return source
    table = pa.Table.from_pandas(read_raw_table(source, config, name).frame, preserve_index=False)
    schema = from_arrow_schema(table.schema, prefer_timestamp_ntz=True)
    return session.createDataFrame(table, schema)


def cast_timestamps(frame: DataFrame, clock: Clock) -> DataFrame:
    """Gives all timestamps the type of `clock`. Spark converts them in the session's zone."""
    if clock == "number":
        return frame
    names = [name for name, kind in frame.dtypes if kind.startswith("timestamp")]
    return frame.withColumns({name: get_column(name).cast(TIME_TYPES[clock]) for name in names})


def parse_text_times(frame: DataFrame, column: str, config: DataConfig) -> DataFrame:
    """Converts times that are text other than ISO 8601, as their format is the whole column's."""
    cell = get_column(column)
    if not is_text_column(frame, column) or frame.where(~cell.rlike(r"^\d{4}-|^\s*$")).isEmpty():
        return frame
    distinct = frame.select(cell).distinct().toArrow().to_pandas()
    texts = RawTable("the table's distinct times", distinct)
    texts = texts.select_rows(~texts.find_missing_cells(column))
    times = read_times(texts, column, config)
    if times.clock == "zoned":
        raise InputError(
            f"column {column!r} has times with a zone that are not ISO 8601; convert them with "
            "Spark's to_timestamp"
        )
    parsed = to_time_column(times.values, np.zeros(len(texts), int), times.clock, None)
    lookup = pd.DataFrame({"mmists_text": texts.frame[column].array, "mmists_time": parsed})
    pairs = convert_to_spark(lookup, config, "the times", frame.sparkSession)
    joined = frame.join(functions.broadcast(pairs), cell == pairs["mmists_text"], "left")
    return joined.withColumn(column, pairs["mmists_time"]).drop(*pairs.columns)


def resolve_origin_times(origin: Any, clock: Clock, config: DataConfig, zone: str) -> list[Any]:
    """Parses the times of `origin` once for all workers. One with no zone is in `zone`."""

    def parse_time(time: object) -> float:
        if clock == "zoned":
            try:
                return parse_instant(time, "--origin", clock, config)
            except InputError:
                local = np.array([parse_instant(time, "--origin", "naive", config)])
                return float(from_local(local, np.zeros(1, int), zones)[0])
        return parse_instant(time, "--origin", clock, config)

    zones = [pd.Timestamp(0, tz=zone).tz] if clock == "zoned" else None
    times = np.array([*map(parse_time, origin if pd.api.types.is_list_like(origin) else [origin])])
    return to_time_column(times, np.zeros(len(times), int), clock, zones).tolist()
