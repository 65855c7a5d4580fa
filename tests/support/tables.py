"""Small generated tables for tests."""

import numpy as np
import pandas as pd

HOURS = pd.date_range("2025-05-05", periods=72, freq="h")
DAYS = pd.date_range("2025-01-06", periods=140, freq="D")


def build_frame(ids, times, values=None, variable="load"):
    """A long table. `values` broadcasts to [ids, times], and defaults to noise around 50."""
    shape = len(ids), len(times)
    if values is None:
        values = np.random.default_rng(0).normal(50, 5, shape).round(2)
    keys = pd.MultiIndex.from_product([ids, times], names=["id", "time"]).to_frame(index=False)
    return keys.assign(variable=variable, value=np.broadcast_to(values, shape).ravel())


def build_ids(id_count):
    return [f"unit-{index:02}" for index in range(id_count)]


def build_dosed_table(id_count=24, hour_count=160):
    """Hourly `level` follows random doses. `noise` and the static `height` affect nothing."""
    random = np.random.default_rng(0)
    shape = (id_count, hour_count)
    ids = build_ids(id_count)
    times = pd.date_range("2025-05-05", periods=hour_count, freq="h")
    dose = random.uniform(1, 3, shape) * (random.random(shape) < 0.15)
    age = np.arange(hour_count)[None] - np.arange(hour_count)[:, None]
    level = 5 + dose @ (np.exp(-age.clip(min=0) / 3) * (age >= 0)) + random.normal(0, 0.1, shape)
    doses = build_frame(ids, times, dose, "dose")
    noise = build_frame(ids, times[::4], variable="noise")
    table = pd.concat([build_frame(ids, times, level, "level"), doses[doses["value"] > 0], noise])
    statics = pd.DataFrame({"id": ids, "height": random.normal(170, 9, id_count).round()})
    return table.reset_index(drop=True), statics
