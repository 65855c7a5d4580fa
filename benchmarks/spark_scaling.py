"""Seconds of a zero-shot `predict` on a local Spark session, by the table's row count.

    python benchmarks/spark_scaling.py [--rows 1000000 10000000] [--workers 2]

Each id has 1,000 hourly rows, and gets 6 forecasts. The time covers reading a Parquet table, the
prior's statistics, and the forecasts. A small table first starts the workers.
"""

import argparse
import os
import sys
import tempfile
import time

from pyspark.sql import SparkSession

from mmists_jax import Forecaster

ROWS_PER_ID = 1000
WARM_UP_ROW_COUNT = 200_000


def time_forecasts(session: SparkSession, row_count: int) -> str:
    generated = session.range(row_count).selectExpr(
        f"id div {ROWS_PER_ID} as id",
        f"timestamp_seconds(1735689600 + id % {ROWS_PER_ID} * 3600) as time",
        f"50 + 10 * sin(id % {ROWS_PER_ID} * pi() / 12) + randn(0) as load",
    )
    forecaster = Forecaster.load_pretrained(horizon="6h")
    with tempfile.TemporaryDirectory() as directory:
        generated.write.parquet(f"{directory}/table")
        start = time.perf_counter()
        forecasts = forecaster.predict(session.read.parquet(f"{directory}/table"), every="1h")
        planned = time.perf_counter()
        forecast_count = forecasts.where("forecast > 0").count()
        end = time.perf_counter()
    return (
        f"{row_count:,} rows, {forecast_count:,} forecasts: {end - start:.0f} s, of which "
        f"{planned - start:.0f} s before the forecasts; load average {os.getloadavg()[0]:.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    settings = {"spark.ui.enabled": False, "spark.ui.showConsoleProgress": False}
    builder = SparkSession.builder.master(f"local[{arguments.workers}]").config(map=settings)
    with builder.getOrCreate() as session:
        time_forecasts(session, WARM_UP_ROW_COUNT)
        for row_count in arguments.rows:
            print(time_forecasts(session, row_count), flush=True)


if __name__ == "__main__":
    main()
