"""Median seconds of a first `fit`, of `predict` as a command and as a call, and of --help.

    python benchmarks/latency.py [--only fit command call help]

The table has 10,000 generated rows. `fit` starts a process with empty caches, and is followed by
one on another table. The `predict` command forecasts one id with warm caches.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax

from mmists_jax import Forecaster
from mmists_jax.io.demo_data import generate_vitals

PATIENT_COUNT = 84
FIT_ROUND_COUNT = 2
COMMAND_ROUND_COUNT = 3
FIT_SCRIPT = """
import sys
from mmists_jax import Forecaster
Forecaster(history="24h", horizon="6h", mllm=False).fit(sys.argv[1])
"""


def measure_median_seconds(work: Callable[[], object], round_count: int = 1) -> float:
    seconds = []
    for _ in range(round_count):
        started = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def run_python(directory: Path, cache_name: str, *arguments: str) -> None:
    environment = os.environ | {"MMISTS_CACHE": str(directory / cache_name)}
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=directory, env=environment, capture_output=True, check=True)


def time_fits(directory: Path) -> None:
    for seed, name in enumerate(["first fit", "later fit"]):
        generate_vitals(PATIENT_COUNT, seed)[0].to_csv(directory / "table.csv", index=False)
        fits = (
            partial(run_python, directory, f"cache-{index}", "-c", FIT_SCRIPT, "table.csv")
            for index in range(FIT_ROUND_COUNT)
        )
        print(f"{name}: {statistics.median(map(measure_median_seconds, fits)):.2f} s", flush=True)


def time_predict_commands(directory: Path) -> None:
    for name, table in zip(("vitals", "notes"), generate_vitals(PATIENT_COUNT), strict=True):
        table.to_csv(directory / f"{name}.csv", index=False)
        table[table["id"] == table["id"][0]].to_csv(directory / f"one-{name}.csv", index=False)
    run_module = partial(run_python, directory, "cache", "-m")
    source = "--data vitals.csv --notes notes.csv --history 24h --horizon 6h --set train.epochs=2"
    for command in ("embed.extract", "mmists_jax.train --run run"):
        run_module(*command.split(), *source.split())
    command = "mmists_jax.predict --run run --data one-vitals.csv --every 1h --out out.csv"
    for option in ("--no-mllm", "--notes one-notes.csv"):
        predict = partial(run_module, *command.split(), *option.split())
        predict()  # it fills the caches
        seconds = measure_median_seconds(predict, COMMAND_ROUND_COUNT)
        print(f"predict {option}: {seconds:.2f} s", flush=True)


def time_predict_calls(directory: Path) -> None:
    vitals, notes = generate_vitals(30)
    model = Forecaster(history="24h", horizon="6h", stride="24h", settings={"train.epochs": 1})
    predict = partial(model.fit(vitals, notes, run=directory).predict, every="1h")
    id_rows, id_notes = (table[table["id"] == table["id"][0]] for table in (vitals, notes))
    seconds = measure_median_seconds(partial(predict, id_rows, notes=id_notes), 11)
    print(f"one id, with the MLLM and notes: {1000 * seconds:.0f} ms")
    seconds = measure_median_seconds(partial(predict, id_rows, mllm=False), 51)
    print(f"one id, without the MLLM: {1000 * seconds:.1f} ms")

    events = []

    def record_event(event: str, duration_secs: float, **_: object) -> None:
        events.append(event)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    for id_count in (7, 300, 3000):
        table, _ = generate_vitals(id_count, seed=id_count)
        seconds = measure_median_seconds(partial(predict, table, mllm=False))
        count = sum("backend_compile" in event for event in events)
        print(f"{id_count:,} ids, without the MLLM: {seconds:.2f} s, {count} compilations so far")


def time_help(directory: Path) -> None:
    for module in ("embed.extract", "mmists_jax.train", "mmists_jax.predict"):
        print_help = partial(run_python, directory, "cache", "-m", module, "--help")
        print(f"{module} --help: {measure_median_seconds(print_help, 5):.2f} s")


def main() -> None:
    parts = {
        "fit": time_fits,
        "command": time_predict_commands,
        "call": time_predict_calls,
        "help": time_help,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    for name in parser.parse_args().only:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(directory))


if __name__ == "__main__":
    main()
