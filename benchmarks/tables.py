"""Latency of a loaded model's forecasts, and of --help.

python benchmarks/tables.py
"""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

import jax

from mmists_jax import Forecaster
from mmists_jax.io.demo_data import generate_vitals


def measure_median_seconds(work: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def time_prediction() -> None:
    vitals, notes = generate_vitals(30)
    model = Forecaster(history="24h", horizon="6h", stride="24h", settings={"train.epochs": 1})
    model.fit(vitals, notes)
    one, its_notes = (table[table["id"] == table["id"][0]] for table in (vitals, notes))
    seconds = measure_median_seconds(lambda: model.predict(one, notes=its_notes, every="1h"), 11)
    print(f"one id, with the MLLM and notes: {1000 * seconds:.0f} ms")
    seconds = measure_median_seconds(lambda: model.predict(one, every="1h", mllm=False), 51)
    print(f"one id, without the MLLM: {1000 * seconds:.1f} ms")

    events: list[str] = []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    for ids in (7, 300, 3000):
        table, _ = generate_vitals(ids, seed=ids)
        seconds = measure_median_seconds(
            lambda table=table: model.predict(table, every="1h", mllm=False), 1
        )
        compiled = sum("backend_compile" in event for event in events)
        print(f"{ids:,} ids, without the MLLM: {seconds:.2f} s, {compiled} compilations so far")


def time_help() -> None:
    for module in ("embed.extract", "mmists_jax.train", "mmists_jax.predict"):
        command = [sys.executable, "-m", module, "--help"]
        seconds = measure_median_seconds(
            lambda command=command: subprocess.check_output(command), 5
        )
        print(f"{module} --help: {seconds:.2f} s")


if __name__ == "__main__":
    parts = {"predicting": time_prediction, "helping": time_help}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    for name in parser.parse_args().only:
        parts[name]()
