"""Seconds per epoch and time to a given error, alternating with any peer's own command.

    python benchmarks/training.py --target 2.62e-3 [--peer COMMAND] -- --config activity

What follows `--` goes to `extract` and then `train`, which start from the raw files, with empty
caches. Pass `--store` to keep the tokens, or `--no-mllm` to do without. The peer must print each
epoch's seconds and validation MSE, unbuffered.
"""

import argparse
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd

Epoch = tuple[float, float, float]  # seconds since the start, seconds of training, validation MSE


def iterate_mmists_epochs(source: list[str]) -> Iterator[Epoch]:
    with tempfile.TemporaryDirectory() as directory:
        metrics = Path(directory, "run", "metrics.jsonl")
        command = [sys.executable, "-m", "mmists_jax.train", "--run", str(metrics.parent), *source]
        cold = os.environ | {"MMISTS_CACHE": directory, "JAX_COMPILATION_CACHE_DIR": directory}
        started = time.perf_counter()
        seen = 0
        if "--no-mllm" not in source:
            extract = [sys.executable, "-m", "embed.extract", *source]
            subprocess.run(extract, env=cold, stderr=subprocess.DEVNULL, check=True)
            print(f"mmists: {time.perf_counter() - started:.1f} s to extract", flush=True)
        with subprocess.Popen(command, env=cold, stderr=subprocess.DEVNULL) as process:
            while process.poll() is None:
                time.sleep(0.1)
                lines = metrics.read_text().split("\n")[seen:-1] if metrics.exists() else []
                seen += len(lines)
                for line in map(json.loads, lines):
                    yield time.perf_counter() - started, line["train_seconds"], line["val_mse"]
    if process.returncode:
        sys.exit(f"this failed: {shlex.join(command)}")


def iterate_peer_epochs(arguments: argparse.Namespace) -> Iterator[Epoch]:
    """It is stopped when it reaches the target."""
    started = time.perf_counter()
    seconds = float("nan")
    with subprocess.Popen(shlex.split(arguments.peer), stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdout is not None
        for line in peer.stdout:
            if found := re.search(arguments.peer_seconds, line):
                seconds = float(found[1])
            if found := re.search(arguments.peer_error, line):
                yield time.perf_counter() - started, seconds, float(found[1])
                if float(found[1]) <= arguments.target:
                    peer.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", type=float, required=True, help="a validation MSE")
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--peer", help="a command")
    parser.add_argument("--peer-name", default="peer")
    parser.add_argument("--peer-seconds", default=r"cost time: ([\d.]+)", metavar="REGEX")
    parser.add_argument("--peer-error", default=r"Vali Loss: ([\d.]+)", metavar="REGEX")
    parser.add_argument("--out", type=Path, help="a CSV of the last round's epochs")
    parser.add_argument("source", nargs="+")
    arguments = parser.parse_args()

    for _ in range(arguments.rounds):
        sides = {"mmists": iterate_mmists_epochs(arguments.source)}
        if arguments.peer:
            sides[arguments.peer_name] = iterate_peer_epochs(arguments)
        curves = []
        for name, epochs in sides.items():
            curve = pd.DataFrame(epochs, columns=["seconds", "train_seconds", "val_mse"])
            epoch = curve["train_seconds"][1:].median()
            reached = curve["seconds"][curve["val_mse"] <= arguments.target].min()
            when = "short of" if pd.isna(reached) else f"{reached:.1f} s to"
            print(f"{name}: {epoch:.2f} s an epoch, {when} the target", flush=True)
            curves.append(curve.assign(method=name))
        if arguments.out:
            pd.concat(curves).to_csv(arguments.out, index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
