"""USHCN: four years of five thinned, standardised weather variables. Times are months, 0 to 48."""

import dataclasses
from pathlib import Path

import numpy as np

from mmists_jax.data.table import Table
from mmists_jax.io.datasets.benchmark import Benchmark
from mmists_jax.io.datasets.masked import Times, read_masked_table

FILE = "small_chunked_sporadic.csv"
LAST_TIME = 200
MONTHS = 48


def read_files(files: list[Path]) -> Table:
    """Reads the published file, with one record for each station."""
    table = read_masked_table(files[0], _convert_to_months)
    # Every station gets every window, however early its observations stop.
    return dataclasses.replace(table, ends=np.full(len(table.ids), float(MONTHS)))


def _convert_to_months(time: Times) -> Times:
    # The protocol's float32 puts a time such as 99.99999999999991 on the edge of a window.
    months = time.astype(np.float32) * np.float32(MONTHS / LAST_TIME)
    if months.min() < 0 or months.max() > MONTHS:
        raise ValueError(f"its times do not lie between 0 and {LAST_TIME}")
    return months.astype(np.float64)


BENCHMARK = Benchmark(
    url="https://raw.githubusercontent.com/edebrouwer/gru_ode_bayes/master/gru_ode_bayes/datasets/Climate/",
    files={FILE: None},
    find=lambda directory: sorted(directory.glob(f"{FILE}*"))[:1],
    read=read_files,
    cached=False,
    scored_in="own units",
)
