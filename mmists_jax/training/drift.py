"""Finding the time from which trained weights no longer fit the data.

Continued training on all the windows would let the older majority outvote such a change.
"""

import numpy as np
from jaxtyping import Float

from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.inference.pipeline import Pipeline

# The windows that are tested. They are densest at the end, where a change matters most.
MAX_TESTED_WINDOW_COUNT = 250
MIN_WINDOW_COUNT = 16  # on each side of a change
# After a change, the error relative to a naive forecast's is at least this many times as large.
MIN_ERROR_FACTOR = 2.5
# The windows' summed logarithmic excess over that factor must reach this.
MIN_EVIDENCE = 5


def find_change_time(pipeline: Pipeline, samples: WindowSet) -> float | None:
    """Returns the origin from which `pipeline` forecasts far worse than before, if any."""
    samples = samples[samples.count_rows("queries") > 0]
    if len(samples) < 2 * MIN_WINDOW_COUNT:
        return None
    ages = np.unique(np.geomspace(1, len(samples), MAX_TESTED_WINDOW_COUNT).astype(int))
    newest_first = np.argsort(samples.windows["origin"], stable=True)[-ages]
    tested = samples[newest_first]
    scores = _compute_log_error_ratios(pipeline, tested)
    later_count = np.arange(MIN_WINDOW_COUNT, len(scores) - MIN_WINDOW_COUNT + 1)
    if not len(later_count):
        return None
    later_mean = np.cumsum(scores)[later_count - 1] / later_count
    earlier_count = len(scores) - later_count
    rise = later_mean - (scores.sum() - later_mean * later_count) / earlier_count
    # The most likely change point is the one with the largest two-sample statistic.
    weight = later_count * earlier_count / len(scores)
    best = np.argmax(rise * np.sqrt(weight))
    if weight[best] * (rise[best] - np.log(MIN_ERROR_FACTOR)) < MIN_EVIDENCE:
        return None
    return float(tested.windows["origin"][later_count[best] - 1])


def _compute_log_error_ratios(
    pipeline: Pipeline, samples: WindowSet
) -> Float[np.ndarray, " samples"]:
    """Each window's error over that of its histories' means, which cancels volatility."""
    forecasts = pipeline.compute_forecasts(samples)
    queries = forecasts.queries
    scaling = pipeline.task.scaling
    naive = compute_naive_forecasts(samples)[:, 1]
    naive = np.where(np.isnan(naive), scaling.mean[queries.variable], naive)
    model_error, naive_error = (
        np.bincount(queries.sample, abs(point - queries.value) / scaling.scale[queries.variable])
        for point in (forecasts.point, naive)
    )
    floor = 0.02 * np.median(naive_error) + 1e-9
    return np.asarray(np.log((model_error + floor) / (naive_error + floor)))
