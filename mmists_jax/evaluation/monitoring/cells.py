"""The errors of each cell, which is one variable in one window."""

import numpy as np
import pandas as pd

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS, compute_pinball_loss
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.runtime import chunks

# Windows overlap, so those within this many horizons count as one observation.
BLOCK_HORIZON_COUNT = 2
SCORES = ["bias", "pinball", "coverage", "skill"]


def compute_cells(forecasts: Forecasts, samples: WindowSet, task: Task) -> pd.DataFrame:
    """Returns a row for each cell, with its keys and its means over `targets` targets."""
    queries = forecasts.queries
    quantiles = forecasts.compute_quantiles()
    low, median, high = quantiles.T
    naive = compute_naive_forecasts(samples)
    naive = np.where(np.isnan(naive), task.scaling.mean[queries.variable, None], naive)
    columns = {
        "time": samples.windows["origin"][queries.sample] + queries.time,
        "bias": forecasts.point - queries.value,
        "pinball": compute_pinball_loss(queries.value[:, None] - quantiles, DEFAULT_LEVELS),
        "coverage": (low <= queries.value) & (queries.value <= high),
        "width": high - low,
        "sign": np.sign(median - queries.value),
        "squared_error": (forecasts.point - queries.value) ** 2,
        "last_value_error": (naive[:, 0] - queries.value) ** 2,
        "history_mean_error": (naive[:, 1] - queries.value) ** 2,
    }
    groups = pd.DataFrame(columns).groupby([queries.sample, queries.variable])
    cells = groups.mean().assign(targets=groups.size())
    sample, variable = (cells.index.get_level_values(level).to_numpy() for level in (0, 1))
    counts = chunks.concatenate_chunks(
        chunk.count_observations() for chunk in samples.iterate_chunks()
    )
    return cells.reset_index(drop=True).assign(
        record=samples.windows["record"][sample],
        block=samples.windows["origin"][sample] // (BLOCK_HORIZON_COUNT * task.horizon),
        variable=np.array(task.variables, object)[variable],
        history_count=counts[sample, variable],
    )


def summarise_cells(cells: pd.DataFrame, key: str) -> pd.DataFrame:
    """Returns `targets` and `SCORES` for each value of the column `key`, in the data's units."""
    errors = ["squared_error", "last_value_error", "history_mean_error"]
    targets = cells.groupby(key)["targets"].sum()
    sums = cells[["bias", "pinball", "coverage", *errors]].mul(cells["targets"], axis=0)
    means = sums.groupby(cells[key]).sum().div(targets, axis=0)
    baseline = means[errors[1:]].min(axis=1)
    skill = means["squared_error"] / baseline.where(baseline > 0)
    return means.assign(targets=targets, skill=skill)[["targets", *SCORES]]
