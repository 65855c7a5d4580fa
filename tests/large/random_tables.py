"""Seeded tables in many shapes, some with a fault, and all that the product derives from one."""

import numpy as np
import pandas as pd
import pyarrow as pa

from mmists_jax import InputError
from mmists_jax.config import DataConfig
from mmists_jax.data.overlap import find_last_known_times
from mmists_jax.evaluation.baselines import BaselineParameters, score_baselines
from mmists_jax.models.priors.statistics import compute_variable_statistics
from mmists_jax.models.priors.statistics_sources import PastStatistics
from mmists_jax.preprocessing.dataset_builder import load_dataset

ROW_COUNT = 400
TIME_FORMATS = {
    "timestamp": lambda time: time,
    "zoned": lambda time: time.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
    "iso": lambda time: time.dt.strftime("%Y-%m-%d %H:%M"),
    "offset": lambda time: time.dt.strftime("%Y-%m-%dT%H:%M-11:00"),
    "day first": lambda time: time.dt.strftime("%d/%m/%Y %H:%M"),
    "compact": lambda time: time.dt.strftime("%Y%m%d%H%M").astype(int),
}
FORMATS = ("frame", "stream", "parquet", "csv", "parts", "partitions")
# Each is a column, what replaces three of its cells, and a part of the error's message.
FAULTS = {
    "word": ("value", "high", "is not a number"),
    "accounting": ("value", "(12)", "may be a negative number"),
    "stray mark": ("value", "1,234", "decimal or a thousands mark"),
    "blank id": ("id", "", "without its id"),
    "bad time": ("time", "soon", "is not a time"),
    "zone": ("time", "2024-01-20 10:00Z", "with and without a zone"),
    "static": ("age", "1", "is not the only value"),
    "group": ("ward", "elsewhere", "is not the only value"),
    "unit": ("unit", "kg", "is in both"),
    "split": ("part", "train", "would leak"),
}


def generate_rows(random, id_count):
    record = random.integers(0, id_count, ROW_COUNT)
    minutes = random.choice(14 * 24 * 12, ROW_COUNT, replace=False) * 5
    rows = pd.DataFrame(
        {
            "id": record * 7,
            "time": pd.Timestamp("2024-01-05") + pd.to_timedelta(minutes, "min"),
            "variable": random.choice(["dose", "hr", "Temp", "temp"], ROW_COUNT),
            "value": random.normal(5, 4, ROW_COUNT).round(2).clip(min=0),
            "unit": "u",
            "age": 20 + record,
            "ward": np.array(list("abcdefgh"))[record % 8],
            "part": np.array(["train", "val", "test"])[np.digitize(minutes, [12_000, 16_000])],
        }
    )
    rows.loc[random.choice(ROW_COUNT, 20), "value"] = np.nan
    return rows


def save_table(rows, table_format, directory, **csv_options):
    if table_format in ("frame", "stream"):
        table = pa.Table.from_pandas(rows, preserve_index=False).replace_schema_metadata()
        return rows if table_format == "frame" else table
    if table_format == "parquet":
        rows.to_parquet(path := directory / "rows.parquet", row_group_size=130)
        return path
    if table_format == "csv":
        rows.to_csv(path := directory / "rows.csv.gz", index=False, **csv_options)
        return path
    if table_format == "partitions" and "ward" in rows:
        rows.to_parquet(directory, partition_cols=["ward"], basename_template="{i}.parquet")
        return directory
    rows[:30].to_parquet(directory / "a.parquet")
    rows[30:200].to_csv(directory / "b.csv", index=False, **csv_options)
    rows[200:].to_parquet(directory / "c.parquet")
    return directory


def generate_valid_case(seed, directory):
    """Returns a table, and the options to read it with."""
    random = np.random.default_rng(seed)

    def choose(*choices):
        return choices[random.integers(len(choices))]

    rows = generate_rows(random, choose(2, 5, 40))
    options = {"history": "2d", "horizon": "1d"}
    repeats = rows.sample(choose(0, 3, 3, 60), random_state=seed)
    rows = pd.concat([rows, repeats.assign(value=repeats["value"] + 1)], ignore_index=True)
    if len(repeats) > 3:
        options["duplicates"] = choose("mean", "sum", "last")
    if choose(False, False, True):
        rows = rows.sort_values(["id", "time"], kind="stable")
    rows["id"] = choose(rows["id"], "p" + rows["id"].astype(str), rows["id"].astype(float))
    rows["variable"] = rows["variable"].astype(choose(str, "category"))
    options |= choose({}, {"targets": ("hr",)}, {"known_future": ("dose",)})
    options |= choose({}, {}, {"stride": "12h"}, {"horizon": "1mo", "stride": "1mo"})
    options |= choose({"split_by": "time"}, {"split_column": "part"}, {}, {"group_column": "ward"})
    if "group_column" in options and rows["ward"].nunique() < 8:
        del options["group_column"]
    options["static"] = choose((), ("age",), ("age", "ward"))
    used = (*options["static"], options.get("group_column"), options.get("split_column"))
    rows = rows.drop(columns=[name for name in ("age", "ward", "part") if name not in used])
    if choose(False, False, True):
        variable, value, _ = map(rows.pop, ("variable", "value", "unit"))
        rows = rows.assign(**{name: value.where(variable == name) for name in ("hr", "dose")})
        rows["never"] = np.nan
    time_format = choose(*TIME_FORMATS)
    rows["time"] = TIME_FORMATS[time_format](rows["time"])
    options["date_order"] = "ymd" if time_format == "compact" else None
    if choose(False, True):
        rows["id"] = rows["id"].convert_dtypes().mask(random.random(len(rows)) < 0.01)
        options["bad_values"] = "drop"
    csv_options = choose({}, {"sep": ";", "decimal": ","}) if rows["id"].dtype != float else {}
    return save_table(rows, FORMATS[seed % len(FORMATS)], directory, **csv_options), options


def generate_faulty_case(fault, table_format, directory, seed=0):
    random = np.random.default_rng(seed)
    column, cell, _ = FAULTS[fault]
    rows = generate_rows(random, 10).dropna().astype(str)
    rows.loc[random.choice(rows.index[100:], 3, replace=False), column] = cell
    if fault == "split":
        rows.loc[rows["time"].idxmax(), "part"] = "train"
    options = {"history": "2d", "horizon": "1d", "static": ("age", "ward"), "split_column": "part"}
    return save_table(rows, table_format, directory), options


def describe_outcome(table, options):
    """The error's message, or else everything that training derives from the table."""
    try:
        dataset = load_dataset(DataConfig(**options), table)
    except InputError as error:
        return {"error": str(error)}
    samples = dataset.samples
    task = dataset.task
    rows = samples.table
    digests = dataset.compute_training_digests()
    baselines = BaselineParameters.fit(dataset["val"], task)
    origin = samples.windows["origin"]
    variable = np.arange(len(samples)) % len(task.variables)
    arrays = {
        "windows": samples.windows,
        "records": rows.observations.record,
        "training digests": digests,
        "known times": find_last_known_times(rows, digests),
        "matched times": dataset.match_training_rows(rows),
        "statistics": compute_variable_statistics(
            dataset.select_training_rows(), len(task.variables), task.history
        ),
        "past statistics": PastStatistics().compute_statistics(
            rows, task.history, variable, origin
        ),
    }
    return {name: (array.dtype, array.tobytes()) for name, array in arrays.items()} | {
        "digest": dataset.digest,
        "task": task.model_dump_json(),
        "ids": repr((rows.ids, rows.labels, rows.groups, rows.zones)),
        "baselines": baselines.model_dump(),
        "baseline errors": [x["mse"] for x in score_baselines(samples, task, baselines).values()],
    }
