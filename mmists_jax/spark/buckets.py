"""Dividing the ids of several Spark DataFrames into buckets, each of which one call handles."""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Int
from pyspark.sql import DataFrame, functions, types

from mmists_jax.io.tabular.raw_table import fold_name
from mmists_jax.spark.frames import get_column, get_header

# A table has about this many buckets, as long as their row counts stay within these bounds.
PREFERRED_BUCKET_COUNT = 200
MIN_BUCKET_ROW_COUNT = 100_000
MAX_BUCKET_ROW_COUNT = 1_000_000


class Bucket(NamedTuple):
    """All the rows of some ids, from each DataFrame by its key, in that DataFrame's order."""

    number: int
    tables: dict[str, pa.Table]


def choose_bucket_count(row_count: int) -> int:
    """It depends on neither the partitions nor the cluster, so neither can change a result."""
    size = np.clip(row_count / PREFERRED_BUCKET_COUNT, MIN_BUCKET_ROW_COUNT, MAX_BUCKET_ROW_COUNT)
    return max(1, math.ceil(row_count / size))


def assign_buckets(ids: pd.Series, bucket_count: int) -> Int[np.ndarray, " ids"]:
    """Returns each id's bucket number. All spellings of an id, such as 7 and 7.0, share one."""
    codes, distinct = pd.factorize(ids, use_na_sentinel=False)
    names = pd.Series([fold_name(str(name)) for name in distinct], dtype=object)
    numbers = pd.to_numeric(names.str.replace(",", "."), errors="coerce").astype(float) + 0.0
    keys = names.where(numbers.isna(), numbers.map(repr)).to_numpy(object)
    return (pd.util.hash_array(keys) % bucket_count).astype(np.int32)[codes]


def map_buckets(
    function: Callable[[Bucket], pa.Table],
    schema: types.StructType,
    frames: Mapping[str, DataFrame],
    id_name: str,
    bucket_count: int,
) -> DataFrame:
    """Returns the union of `function`'s results, which have that `schema`. It is lazy."""
    keys = list(frames)

    @functions.arrow_udf("int")
    def compute_bucket(ids: pa.Array) -> pa.Array:
        return pa.array(assign_buckets(ids.to_pandas(), bucket_count))

    def nest_rows(key: str) -> DataFrame:
        id_column = get_header(frames[key], f"--{key}").require_column(id_name, "--id-column")
        return frames[key].select(
            compute_bucket(get_column(id_column).cast("string")).alias("bucket"),
            functions.monotonically_increasing_id().alias("position"),
            functions.struct("*").alias(key),
        )

    def run_bucket(rows: pa.Table) -> pa.Table:
        rows = rows.sort_by("position")
        tables = {key: pa.Table.from_struct_array(rows[key].drop_null()) for key in keys}
        return function(Bucket(rows["bucket"][0].as_py(), tables))

    join_frames = functools.partial(type(frames[keys[0]]).unionByName, allowMissingColumns=True)
    rows = functools.reduce(join_frames, map(nest_rows, keys))
    # Spark would otherwise merge small partitions, which are not quick to forecast.
    rows = rows.repartitionById(bucket_count, "bucket")
    return rows.groupBy("bucket").applyInArrow(run_bucket, schema)
