"""Whether the cost of an epoch follows the observations, as variables and their histories grow.

    python benchmarks/shapes.py

Each table has one window for each id, whose future holds a quarter as many values as its history.
The series branch is trained alone: a sample's tokens do not grow with its observations.
"""

import argparse
import tempfile
import time

import numpy as np
import pandas as pd

from mmists_jax import Forecaster

SHAPES = [(5, 10), (100, 10), (500, 10), (5, 2000), (100, 2000)]  # variables, observations of each
MAX_ROW_COUNT = 4_000_000


def generate_table(ids: int, variables: int, observations: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    shape = ids, variables, observations * 5 // 4
    record, variable, _ = np.indices(shape)
    time = random.uniform(0, 10, shape)
    time[:, 0, 0] = 0
    columns = {"id": record, "time": time, "variable": variable, "value": random.normal(size=shape)}
    return pd.DataFrame({name: values.ravel() for name, values in columns.items()})


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for variables, observations in SHAPES:
        ids = int(np.clip(MAX_ROW_COUNT // (variables * observations), 30, 200))
        table = generate_table(ids, variables, observations)
        model = Forecaster(
            history=8,
            horizon=2,
            stride=8,
            mllm=False,
            settings={"train.epochs": 3, "model.prior": False},
        )
        with tempfile.TemporaryDirectory() as run:
            lines = model.fit(table, run=run, refit=False).model.snapshot.parse_metrics()
            model.evaluate(split="train")  # compiles
            started = time.perf_counter()
            windows = model.evaluate(split="train")["samples"]
            scoring = (time.perf_counter() - started) / windows
        epoch = min(line["train_seconds"] for line in lines) / windows
        print(
            f"{variables} variables of {observations:,} observations: {1000 * epoch:.2f} ms to "
            f"train on a window and {1000 * scoring:.2f} ms to score it",
            flush=True,
        )


if __name__ == "__main__":
    main()
