"""`predict` from a Spark DataFrame to a Spark DataFrame, with the rows that one process gives."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, types
from pyspark.sql.pandas.types import to_arrow_schema

from mmists_jax.config import DataConfig, to_data_settings
from mmists_jax.data.forecasts import format_quantile_column
from mmists_jax.data.shared_statistics import SharedStatistics
from mmists_jax.data.table import Clock
from mmists_jax.errors import InputError
from mmists_jax.inference.prediction import PredictionInput, predict_table
from mmists_jax.io.reading import InputTables
from mmists_jax.io.tabular.origin_reader import is_origin_table
from mmists_jax.io.tabular.outputs import OutputColumns, get_output_name
from mmists_jax.io.tabular.raw_table import is_same_name
from mmists_jax.runs.pretrained import PretrainedModel
from mmists_jax.runs.run import Run
from mmists_jax.runs.table_settings import inherit_config
from mmists_jax.spark import buckets, frames, is_spark_frame
from mmists_jax.spark.bucket_job import BucketJob, serialise_model
from mmists_jax.spark.context_rows import collect_context_rows
from mmists_jax.spark.statistics import compute_shared_statistics


def predict_frame(
    model: Run | PretrainedModel,
    tables: InputTables,
    options: Mapping[str, Any],
    mllm: bool,
    outputs: OutputColumns,
    **query_options: Any,
) -> DataFrame:
    """Returns the lazy forecasts of `tables.table`. `query_options` are `predict_table`'s."""
    source: DataFrame = tables.table
    config = inherit_config(model.config, source) if isinstance(model, Run) else model.config
    data = config.apply_settings(to_data_settings(options)).data
    _reject_whole_table_options(data, isinstance(model, Run))
    if (query_options["at"] is None) == (query_options["every"] is None):
        raise InputError("say when to forecast, with either --at or --every")
    header = frames.get_header(source)
    time_column = header.require_column(data.get_column("time"), "--time-column")
    frame = frames.parse_text_times(source, time_column, data)
    if isinstance(model, Run):
        frame = frames.cast_timestamps(frame, model.task.clock)
    context_rows, row_count = collect_context_rows(frame, data)
    statics: Any = tables.static_table
    statics = statics.toArrow() if is_spark_frame(statics) else statics
    # In so few rows any column may be constant within each id, so only the buckets check that.
    unchecked = {**options, "as_variable": source.columns}
    context = model.prepare_prediction(InputTables(context_rows, None, statics), unchecked, False)
    outputs.check_variables(context.table.variables)

    inputs, query_options = _distribute_arguments(frame, tables, query_options, context)
    job = BucketJob(
        model=serialise_model(model),
        context_rows=context_rows,
        id_column=header.require_column(data.get_column("id"), "--id-column"),
        bucket_count=buckets.choose_bucket_count(row_count),
        static_table=statics,
        mllm=mllm,
        options=options,
        query_options=query_options,
    )
    map_buckets = functools.partial(
        buckets.map_buckets, frames=inputs, id_name=job.id_column, bucket_count=job.bucket_count
    )
    statistics = compute_shared_statistics(job, context, map_buckets)
    schema = _build_schema(inputs, data, context.table.clock, outputs)
    arrow_schema = to_arrow_schema(schema, timezone="UTC")
    forecast = functools.partial(_forecast_bucket, job, statistics, outputs, arrow_schema)
    forecasts = map_buckets(forecast, schema)
    is_instant = source.schema[time_column].dataType == types.TimestampType()
    return frames.cast_timestamps(forecasts, "zoned") if is_instant else forecasts


def _reject_whole_table_options(config: DataConfig, is_trained: bool) -> None:
    """These depend on all the rows in ways that the context rows cannot show a bucket."""
    if config.limit is not None:
        raise InputError("--limit does not apply to a Spark DataFrame; filter its ids in Spark")
    if config.events:
        raise InputError(
            "--events does not apply to a Spark DataFrame; sum each interval's rows in Spark, and "
            "use a model without that option"
        )
    if config.categorical and not is_trained:
        raise InputError(
            "with a Spark DataFrame, --categorical needs a fitted model, which fixes the "
            "categories; fit one to a sample, with train.epochs=0 if it should stay zero-shot"
        )


def _distribute_arguments(
    frame: DataFrame, tables: InputTables, query_options: dict[str, Any], context: PredictionInput
) -> tuple[dict[str, DataFrame], dict[str, Any]]:
    """Returns the tables to divide by id, and the query options without those tables."""
    config = context.config
    clock = context.table.clock
    session = frame.sparkSession
    origin = query_options["origin"]
    id_name = config.get_column("id")
    if isinstance(origin, pd.Series) and is_same_name(str(origin.index.name), id_name):
        origin = origin.to_frame(get_output_name("origin", config))
    sources = {"at": query_options["at"], "notes": tables.notes}
    if is_spark_frame(origin) or is_origin_table(origin):
        sources["origin"] = origin
        origin = None
    elif origin is not None:
        zone = session.conf.get("spark.sql.session.timeZone")
        origin = frames.resolve_origin_times(origin, clock, config, zone)
    inputs = {
        key: frames.cast_timestamps(frames.convert_to_spark(source, config, key, session), clock)
        for key, source in sources.items()
        if source is not None
    }
    return {"table": frame} | inputs, query_options | {"at": None, "origin": origin}


def _build_schema(
    inputs: Mapping[str, DataFrame], config: DataConfig, clock: Clock, outputs: OutputColumns
) -> types.StructType:
    """The columns of `predict_table`. The ids and times of `at` keep their types."""
    keyed = inputs.get("at", inputs["table"])
    header = frames.get_header(keyed, "the queries")
    columns = {}
    for role in ("id", "time"):
        name = config.get_column(role)
        columns[name] = keyed.schema[header.require_column(name, f"--{role}-column")].dataType
    if "at" not in inputs:
        columns[config.get_column("time")] = frames.TIME_TYPES[clock]
    columns[config.get_column("variable")] = types.StringType()
    numbers = ["forecast", *map(format_quantile_column, outputs.levels)]
    columns |= dict.fromkeys(numbers + ["p_above"] * bool(outputs.thresholds), types.DoubleType())
    columns[get_output_name("origin", config)] = frames.TIME_TYPES[clock]
    columns["history_count"] = types.LongType()
    return types.StructType([types.StructField(*column) for column in columns.items()])


def _forecast_bucket(
    job: BucketJob,
    statistics: SharedStatistics,
    outputs: OutputColumns,
    schema: pa.Schema,
    bucket: buckets.Bucket,
) -> pa.Table:
    if (queries := job.select_queries(bucket)) is None:
        return schema.empty_table()
    inputs = job.read_bucket(bucket)
    table = dataclasses.replace(inputs.table, shared_statistics=statistics)
    forecasts = predict_table(inputs._replace(table=table), outputs, **queries)
    forecasts = forecasts[job.mark_own_ids(forecasts.iloc[:, 0], bucket)]
    return pa.Table.from_pandas(forecasts, preserve_index=False).cast(schema)
