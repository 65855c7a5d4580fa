"""Time and peak memory on large tables. Each table is written, and read, by a process of its own.

python benchmarks/large_tables.py --directory DIRECTORY_ON_A_DISK
python benchmarks/large_tables.py --millions 1 10 --layouts wide csv --stages dataset metadata
"""

import argparse
import multiprocessing
import re
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet

BATCH_ROW_COUNT = 1_000_000
VARIABLES = [f"signal {index}" for index in range(20)]
WIDE_COLUMN_COUNT = 4
LAYOUTS = {
    "long": "one Parquet file, with 200 rows to an integer id",
    "partitioned": "a directory with a Parquet file for each million rows, and text ids",
    "few-ids": "one Parquet file, with four ids and two variables",
    "wide": f"one Parquet file, with {WIDE_COLUMN_COUNT} columns of values, each half blank",
    "csv": "the long table as one CSV file",
}
STAGES = {
    "dataset": "load_dataset: read, check, sort, split, cut windows and fit the task",
    "metadata": "fit with no epoch, which also fits the run's metadata and writes its digests",
    "evaluate": "that, and the scores of the prior on the test split",
    "predict": "the pretrained prior's forecast for each id and variable",
}


def generate_batch(layout: str, row_count: int, random: np.random.Generator) -> pa.Table:
    """Shuffled rows. An id spans two days of one year, or with few ids, 4 s for each row."""
    size = min(row_count, BATCH_ROW_COUNT)
    has_few_ids = layout == "few-ids"
    ids = random.integers(0, 4 if has_few_ids else row_count // 200, size)
    start = 1_700_000_000 + ids * 7919 % 31_536_000
    milliseconds = 1000 * start + random.integers(
        0, 1000 * (4 * row_count if has_few_ids else 172_800), size
    )
    columns = {"id": pa.array(ids), "time": milliseconds.astype("datetime64[ms]")}
    if layout == "partitioned":
        columns["id"] = pa.array(np.char.add("patient ", ids.astype(str)))
    if layout == "wide":
        for name in VARIABLES[:WIDE_COLUMN_COUNT]:
            columns[name] = pa.array(random.normal(80, 10, size), mask=random.random(size) < 0.5)
        return pa.table(columns)
    variable = random.integers(0, 2 if has_few_ids else len(VARIABLES), size)
    columns["variable"] = pa.array(VARIABLES).take(variable)
    return pa.table(columns | {"value": random.normal(80, 10, size).round(3)})


def write_table(directory: Path, layout: str, row_count: int) -> Path:
    random = np.random.default_rng(0)
    batches = (
        generate_batch(layout, row_count, random) for _ in range(0, row_count, BATCH_ROW_COUNT)
    )
    if layout == "partitioned":
        for index, batch in enumerate(batches):
            pyarrow.parquet.write_table(batch, directory / f"part-{index}.parquet")
        return directory
    first = next(batches)
    path = directory / ("rows.csv" if layout == "csv" else "rows.parquet")
    open_writer = pyarrow.csv.CSVWriter if layout == "csv" else pyarrow.parquet.ParquetWriter
    with open_writer(path, first.schema) as writer:
        writer.write_table(first)
        for batch in batches:
            writer.write_table(batch)
    return path


def measure_stage(path: Path, stage: str) -> str:
    from mmists_jax.config import DataConfig
    from mmists_jax.preprocessing.dataset_builder import load_dataset

    if stage != "dataset":
        from mmists_jax import Forecaster
    started = time.perf_counter()
    if stage == "dataset":
        dataset = load_dataset(DataConfig(path=str(path), history="24h", horizon="6h"))
        outcome = f"{len(dataset.samples):,} windows"
    elif stage in ("metadata", "evaluate"):
        model = Forecaster(history="24h", horizon="6h", settings={"train.epochs": 0}).fit(path)
        outcome = "a run" if stage == "metadata" else f"{model.evaluate()['targets']:,} targets"
    else:
        model = Forecaster.load_pretrained(history="24h", horizon="6h")
        outcome = f"{len(model.predict(path, every='6h')):,} forecasts"
    seconds = time.perf_counter() - started
    kibibytes = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
    return f"{outcome} in {seconds:.1f} s and {kibibytes * 1024 / 1e9:.2f} GB"


def run_in_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def describe_choices(choices: dict[str, str]) -> str:
    return "; ".join(f"{name}: {meaning}" for name, meaning in choices.items())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--directory", help="where to write the tables; each is deleted after use")
    parser.add_argument("--millions", type=int, nargs="+", default=[1, 10, 100], help="of rows")
    parser.add_argument(
        "--layouts", choices=LAYOUTS, nargs="+", default=["long"], help=describe_choices(LAYOUTS)
    )
    parser.add_argument(
        "--stages", choices=STAGES, nargs="+", default=["dataset"], help=describe_choices(STAGES)
    )
    options = parser.parse_args()
    for layout in options.layouts:
        for row_count in (1_000_000 * millions for millions in options.millions):
            with tempfile.TemporaryDirectory(dir=options.directory) as directory:
                path = run_in_process(write_table, Path(directory), layout, row_count)
                for stage in options.stages:
                    result = run_in_process(measure_stage, path, stage)
                    print(f"{layout}, {row_count:,} rows, {stage}: {result}", flush=True)
