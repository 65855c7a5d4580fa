"""The prior's statistics of all ids' rows, which no bucket can compute from its own."""

import functools
import pickle
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_schema

from mmists_jax.data.shared_statistics import SharedStatistics, StatisticsSteps
from mmists_jax.data.table import build_table
from mmists_jax.inference.outliers import OutlierFilter
from mmists_jax.inference.prediction import PredictionInput
from mmists_jax.io.tabular.request_reader import read_request
from mmists_jax.models.priors.statistics import COLUMN_COUNT, ROW_COUNT_COLUMN
from mmists_jax.models.priors.statistics_sources import PastStatistics, TrainStatistics
from mmists_jax.runtime.ragged import find_run_starts
from mmists_jax.spark.bucket_job import BucketJob
from mmists_jax.spark.buckets import Bucket

# A row with no id is no observation: its time is the end of a history that needs the statistics.
_ROW_SCHEMA = pa.schema(
    {"variable": pa.string(), "id": pa.string()}
    | dict.fromkeys(("time", "value", "cleaned_value"), pa.float64())
)


def compute_shared_statistics(
    job: BucketJob, context: PredictionInput, map_buckets: Callable[..., DataFrame]
) -> SharedStatistics:
    """Runs a Spark job, unless the model has its own statistics of every target.

    Args:
        context: What the model reads from the context rows.
        map_buckets: Takes a function of a bucket, and its result's schema.
    """
    original = {}
    cleaned = {}
    if names := _list_untrained_targets(context):
        extract_rows = functools.partial(_extract_rows, job, names)
        rows = map_buckets(extract_rows, from_arrow_schema(_ROW_SCHEMA))
        history = context.pipeline.task.history
        summaries = rows.groupBy("variable").applyInArrow(
            lambda group: _summarise_variable(group, history), "variable string, steps binary"
        )
        for name, steps in summaries.collect():
            original[name], cleaned[name] = pickle.loads(steps)
    return SharedStatistics(original, cleaned, COLUMN_COUNT)


def _list_untrained_targets(context: PredictionInput) -> list[str]:
    task = context.pipeline.task
    if (prior := context.pipeline.prior) is None:
        return []
    trained = set()
    if isinstance(prior.statistics, TrainStatistics):
        trained = set(np.compress(prior.statistics.rows[:, ROW_COUNT_COLUMN] > 0, task.variables))
    targets = *task.targets, *context.table.variables[len(task.variables) :]
    return [name for name in targets if name not in trained]


def _extract_rows(job: BucketJob, names: list[str], bucket: Bucket) -> pa.Table:
    inputs = job.read_bucket(bucket)
    table = inputs.table
    task = inputs.pipeline.task
    parts = list(_iterate_observations(job, names, bucket, inputs))
    if (queries := job.select_queries(bucket)) is not None:
        new_targets = table.variables[len(task.variables) :]
        request = read_request(table, task, inputs.config, new_targets=new_targets, **queries)
        time = request.origins.time
        ends = np.unique(np.where(request.origins.just_after, np.nextafter(time, np.inf), time))
        parts.append(
            pa.table({"variable": np.repeat(names, len(ends)), "time": np.tile(ends, len(names))})
        )
    return pa.concat_tables([_ROW_SCHEMA.empty_table(), *parts], promote_options="default")


def _iterate_observations(
    job: BucketJob, names: list[str], bucket: Bucket, inputs: PredictionInput
) -> Iterator[pa.Table]:
    """A variable that the model lacks is cleaned as a zero-shot forecast cleans it."""
    whole = inputs.table.select_records(job.mark_own_ids(pd.Series(inputs.table.ids), bucket))
    known_count = len(inputs.pipeline.task.variables)
    for table, outlier_filter, candidates in (
        (whole.drop_new_variables(known_count), inputs.pipeline.outlier_filter, slice(known_count)),
        (whole, OutlierFilter(scaling=None), slice(known_count, None)),
    ):
        if selected := [name for name in table.variables[candidates] if name in names]:
            rows, cleaned = (
                source.observations.select_variables(table.mark_variables(selected))
                for source in (table, outlier_filter.clean_table(table))
            )
            variable = pa.array(table.variables, pa.string()).take(rows.variable)
            ids = pa.array(table.ids, pa.string()).take(rows.record)
            yield pa.table([variable, ids, rows.time, rows.value, cleaned.value], _ROW_SCHEMA.names)


def _summarise_variable(group: pa.Table, history: float) -> pa.Table:
    is_end = group["id"].is_null()
    ends = np.unique(np.append(group["time"].filter(is_end).to_numpy(), -np.inf))
    rows = group.drop_null().to_pandas()
    ids = pd.Categorical(rows["id"])
    variables = pd.Categorical.from_codes(np.zeros(len(rows), np.int8), [""])

    def compute_steps(column: str) -> StatisticsSteps:
        table = build_table(ids, rows["time"].to_numpy(), variables, rows[column].to_numpy(), True)
        statistics = PastStatistics().compute_statistics(
            table, history, np.zeros(len(ends), int), ends
        )
        first = find_run_starts(statistics[:, ROW_COUNT_COLUMN])
        return StatisticsSteps(ends[first], statistics[first])

    original = compute_steps("value")
    is_clean = rows["value"].equals(rows["cleaned_value"])
    steps = original, original if is_clean else compute_steps("cleaned_value")
    return pa.table({"variable": group["variable"][:1], "steps": [pickle.dumps(steps)]})
