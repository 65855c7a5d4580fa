"""Requests a second, latency and memory of `mmists serve`, with several clients on loopback.

    python benchmarks/server_load.py [--seconds 300] [--clients 8] [--run DIR]

Each request has one generated patient, and asks for hourly forecasts over 6 hours. Every reply is
compared with Python's. The default model is the pretrained prior; a run must be of `mmists demo`.
"""

import argparse
import http.client
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import psutil

from mmists_jax import Forecaster
from mmists_jax.io.demo_data import generate_vitals

PATIENT_COUNT = 40
NUMBER_COLUMNS = ["forecast", "q0.1", "q0.5", "q0.9"]
MEMORY_SAMPLE_COUNT = 10

Case = tuple[bytes, list[list[float]]]


def build_cases(forecaster: Forecaster) -> list[Case]:
    """Returns each request's body, and the numbers that Python gives for it."""
    cases = []
    for _, rows in generate_vitals(PATIENT_COUNT)[0].groupby("id"):
        body: dict[str, Any] = {
            "rows": rows.astype({"time": str}).to_dict("records"),
            "every": "1h",
            "mllm": False,
        }
        expected = forecaster.predict(body["rows"], every="1h", mllm=False)[NUMBER_COLUMNS]
        cases.append((json.dumps(body).encode(), expected.to_numpy().tolist()))
    return cases


def run_client(
    port: int, cases: list[Case], seed: int, end_time: float
) -> list[tuple[float, bool]]:
    """Returns each request's seconds, and whether its reply was right."""
    random = np.random.default_rng(seed)
    connection = http.client.HTTPConnection("127.0.0.1", port)
    results = []
    while (start := time.monotonic()) < end_time:
        body, expected = cases[random.integers(len(cases))]
        connection.request("POST", "/predict", body, {"Content-Type": "application/json"})
        reply = connection.getresponse().read()
        seconds = time.monotonic() - start
        rows = json.loads(reply).get("forecasts", [])
        results.append(
            (seconds, [[row[name] for name in NUMBER_COLUMNS] for row in rows] == expected)
        )
    return results


def measure_load(
    server: psutil.Process, port: int, cases: list[Case], seconds: float, client_count: int
) -> None:
    end_time = time.monotonic() + seconds
    start_cpu = sum(server.cpu_times()[:2])
    megabytes = []
    with ThreadPoolExecutor(client_count) as pool:
        clients = [
            pool.submit(run_client, port, cases, seed, end_time) for seed in range(client_count)
        ]
        for _ in range(MEMORY_SAMPLE_COUNT):
            time.sleep(seconds / MEMORY_SAMPLE_COUNT)
            megabytes.append(round(server.memory_info().rss / 1e6))
        latency, is_right = np.array([result for client in clients for result in client.result()]).T
    median, high = 1000 * np.quantile(latency, [0.5, 0.99])
    cpu_milliseconds = 1000 * (sum(server.cpu_times()[:2]) - start_cpu) / len(latency)
    print(f"{len(latency):,} requests, of which {(is_right == 0).sum():,} were wrong or failed")
    print(f"{len(latency) / seconds:.1f} requests a second")
    print(f"latency: median {median:.0f} ms, 99th percentile {high:.0f} ms")
    print(f"{cpu_milliseconds:.0f} ms of the server's CPU for each; resident MB: {megabytes}")
    print(f"load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--run")
    arguments = parser.parse_args()
    if arguments.run:
        model = ["--run", arguments.run]
        cases = build_cases(Forecaster.load(arguments.run))
    else:
        model = ["--pretrained", "--horizon", "6h"]
        cases = build_cases(Forecaster.load_pretrained(horizon="6h"))
    command = [sys.executable, "-m", "mmists_jax", "serve", *model, "--port", "0"]
    with psutil.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            line = next(line for line in server.stderr if line.startswith("Serving on"))
            port = int(line.split(";")[0].rpartition(":")[2])
            measure_load(server, port, cases, arguments.seconds, arguments.clients)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
