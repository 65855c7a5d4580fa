"""Seconds of a first `fit` and of a repeated `predict`, each in a new process.

    python benchmarks/latency.py [--baseline CHECKOUT]

The table has 10,000 generated rows. `fit` starts with empty caches, and is followed by one on
another table. `predict` forecasts one id with warm caches. With the directory of another commit,
the two alternate. Medians are shown.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from mmists_jax.io.demo_data import generate_vitals

PATIENT_COUNT = 84
FIT_ROUND_COUNT = 2
PREDICT_ROUND_COUNT = 3
FIT_SCRIPT = """
import sys
from mmists_jax import Forecaster
model = Forecaster(history="24h", horizon="6h", mllm=False).fit(sys.argv[1], run=sys.argv[2])
"""


def time_python(checkout: Path, directory: Path, cache: str, *arguments: str) -> float:
    environment = os.environ | {"PYTHONPATH": str(checkout), "MMISTS_CACHE": str(directory / cache)}
    command = [sys.executable, *arguments]
    started = time.perf_counter()
    subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)
    return time.perf_counter() - started


def print_medians(name: str, rounds: list[list[float]]) -> None:
    ours, *baseline = map(statistics.median, zip(*rounds, strict=True))
    others = "".join(
        f", against {seconds:.2f} s: {ours / seconds:.2f} of it" for seconds in baseline
    )
    print(f"{name}: {ours:.2f} s{others}", flush=True)


def run_benchmark(checkouts: list[Path], directory: Path) -> None:
    for name, table in zip(("vitals", "notes"), generate_vitals(PATIENT_COUNT), strict=True):
        table.to_csv(directory / f"{name}.csv", index=False)
        table[table["id"] == table["id"][0]].to_csv(directory / f"one-{name}.csv", index=False)
    sides = list(enumerate(checkouts))
    generate_vitals(PATIENT_COUNT, seed=1)[0].to_csv(directory / "other.csv", index=False)
    for name, table in {"fit": "vitals.csv", "a later fit": "other.csv"}.items():
        fits = [
            [
                time_python(path, directory, f"{i}-{n}", "-c", FIT_SCRIPT, table, f"{name}-{i}-{n}")
                for i, path in sides
            ]
            for n in range(FIT_ROUND_COUNT)
        ]
        print_medians(name, fits)

    source = "--data vitals.csv --notes notes.csv --history 24h --horizon 6h --set train.epochs=2"
    for i, path in sides:
        for command in ("embed.extract", f"mmists_jax.train --run run-{i}"):
            time_python(path, directory, f"warm-{i}", "-m", *command.split(), *source.split())
    for name, option in {"predict": "--no-mllm", "with the MLLM": "--notes one-notes.csv"}.items():
        command = f"-m mmists_jax.predict --data one-vitals.csv --every 1h --out out.csv {option}"
        rounds = [
            [
                time_python(path, directory, f"warm-{i}", *command.split(), "--run", f"run-{i}")
                for i, path in sides
            ]
            for _ in range(1 + PREDICT_ROUND_COUNT)
        ]
        print_medians(name, rounds[1:])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--baseline", type=lambda text: Path(text).resolve(), nargs="*", default=[])
    with tempfile.TemporaryDirectory() as scratch:
        run_benchmark(
            [Path(__file__).resolve().parents[1], *parser.parse_args().baseline], Path(scratch)
        )
