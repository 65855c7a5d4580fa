"""Seconds of each feature, from Python and as a whole command, on a small and a large table.

    python benchmarks/features.py [--patients 84 2500] [--only NAME ...]

The tables are generated, with about 120 rows and three notes for each patient. The cache starts
empty. Python runs first, in one process, so it pays for compiling the forecast programs.
"""

import argparse
import contextlib
import io
import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from typing import Any

from mmists_jax import Forecaster
from mmists_jax.io.demo_data import generate_vitals

LENGTHS: dict[str, Any] = {"history": "24h", "horizon": "6h"}
SOURCE = "--data vitals.csv --history 24h --horizon 6h"
PREDICT = "predict --every 1h --out out.parquet"


def list_features(model: Forecaster) -> dict[str, tuple[Callable[[], object], str]]:
    """Each feature's call, and its command. Later ones use the run of the first."""
    plain = partial(Forecaster, mllm=False, **LENGTHS)
    predict = partial(model.predict, every="1h")
    return {
        "fit with notes": (
            lambda: model.fit("vitals.csv", "notes.csv"),
            f"train {SOURCE} --notes notes.csv --run run",
        ),
        "fit with a plan, and refit": (
            lambda: plain(known_future=["lactate"]).fit("vitals.csv", refit=True),
            f"train {SOURCE} --no-mllm --known-future lactate --refit --run refit",
        ),
        "warm start": (
            lambda: Forecaster.load("run").fit("vitals.csv", "notes.csv", warm_start=True),
            "train --init-from run --run warm",
        ),
        "backtest": (
            lambda: plain().run_backtest("vitals.csv", run="python-folds"),
            f"backtest {SOURCE} --no-mllm --run folds --out out.parquet",
        ),
        "evaluate": (model.evaluate, "evaluate --run run"),
        "evaluate another table": (
            lambda: model.evaluate("other.csv", "other-notes.csv"),
            "evaluate --run run --data other.csv --notes other-notes.csv",
        ),
        "evaluate with importance": (
            lambda: model.evaluate(importance=True),
            "evaluate --run run --importance",
        ),
        "report": (lambda: model.report("page.html"), "report --run run --out page.html"),
        "predict with notes": (
            lambda: predict("vitals.csv", notes="notes.csv"),
            f"{PREDICT} --run run --data vitals.csv --notes notes.csv",
        ),
        "predict quantiles and a plot": (
            lambda: predict("vitals.csv", mllm=False, quantiles=[0.01, 0.99], plot="p.png"),
            f"{PREDICT} --run run --data vitals.csv --no-mllm --quantiles 0.01 0.99 --plot p.png",
        ),
        "predict zero-shot": (
            lambda: Forecaster.load_pretrained(**LENGTHS).predict("vitals.csv", every="1h"),
            f"{PREDICT} --pretrained {SOURCE}",
        ),
    }


def measure_seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        work()
    return time.perf_counter() - started


def run_command(arguments: str) -> None:
    command = [sys.executable, "-m", *f"mmists_jax.{arguments}".split()]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        sys.exit(f"{arguments} failed: {result.stderr}")


def run_benchmark(patient_count: int, names: list[str] | None) -> None:
    for seed, files in enumerate([("vitals", "notes"), ("other", "other-notes")]):
        for name, table in zip(files, generate_vitals(patient_count, seed), strict=True):
            table.to_csv(f"{name}.csv", index=False)
    for index, (name, (call, command)) in enumerate(list_features(Forecaster(**LENGTHS)).items()):
        if not (index and names and name not in names):
            seconds = measure_seconds(call), measure_seconds(partial(run_command, command))
            print(
                "{:,} patients, {}: {:.1f} s, {:.1f} s".format(patient_count, name, *seconds),
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--patients", type=int, nargs="+", default=[84, 2500])
    parser.add_argument("--only", nargs="+")
    arguments = parser.parse_args()
    logging.getLogger("mmists").setLevel(logging.ERROR)
    for count in arguments.patients:
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            os.environ["MMISTS_CACHE"] = os.path.join(directory, "cache")
            run_benchmark(count, arguments.only)
