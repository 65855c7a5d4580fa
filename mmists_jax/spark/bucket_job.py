"""What a worker needs to read and forecast one bucket."""

import dataclasses
import functools
import pickle
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from jaxtyping import Bool

from mmists_jax.inference.prediction import PredictionInput
from mmists_jax.io.reading import InputTables
from mmists_jax.io.tabular.origin_reader import find_last_times
from mmists_jax.runs.loading import load_files
from mmists_jax.runs.pretrained import PretrainedModel
from mmists_jax.runs.run import Run
from mmists_jax.spark.buckets import Bucket, assign_buckets


def serialise_model(model: Run | PretrainedModel) -> bytes:
    """Returns the value of `BucketJob.model`."""
    return pickle.dumps((model.snapshot.files, model.backbone_directory))


@functools.lru_cache(maxsize=1)
def _load_model(content: bytes) -> Run | PretrainedModel:
    """Spark reuses its Python workers, so each loads a model once."""
    return load_files(*pickle.loads(content))


@dataclasses.dataclass(frozen=True)
class BucketJob:
    """The arguments of `predict` that all buckets share.

    Attributes:
        context_rows: The result of `collect_context_rows`.
        options: The column and parsing options.
        query_options: Those of `predict_table`. A bucket's own tables replace `at` and `origin`.
    """

    model: bytes
    context_rows: pa.Table
    id_column: str
    bucket_count: int
    static_table: Any
    mllm: bool
    options: Mapping[str, Any]
    query_options: Mapping[str, Any]

    def read_bucket(self, bucket: Bucket) -> PredictionInput:
        """Returns the bucket's ids, and the id with the last time, which default origins need."""
        rows = bucket.tables["table"]
        context = self.context_rows.cast(rows.schema)
        context = context.filter(~self.mark_own_ids(context[self.id_column].to_pandas(), bucket))
        notes = bucket.tables.get("notes")
        tables = InputTables(pa.concat_tables([rows, context]), notes, self.static_table)
        inputs = _load_model(self.model).prepare_prediction(tables, self.options, self.mllm)
        is_kept = self.mark_own_ids(pd.Series(inputs.table.ids), bucket)
        last_time = find_last_times(inputs.table, inputs.pipeline.task)
        is_kept[np.nan_to_num(last_time, nan=-np.inf).argmax()] = True
        return inputs._replace(table=inputs.table.select_records(is_kept))

    def select_queries(self, bucket: Bucket) -> dict[str, Any] | None:
        """Returns the bucket's arguments of `predict_table`, or None if it has no queries."""
        own: dict[str, Any] = {
            key: bucket.tables[key] for key in ("at", "origin") if key in bucket.tables
        }
        queries = next(iter(own.values()), bucket.tables["table"])
        return {**self.query_options, **own} if len(queries) else None

    def mark_own_ids(self, ids: pd.Series, bucket: Bucket) -> Bool[np.ndarray, " ids"]:
        """Whether each of `ids` belongs to `bucket`."""
        return np.asarray(assign_buckets(ids, self.bucket_count) == bucket.number)
