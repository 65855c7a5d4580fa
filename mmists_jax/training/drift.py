"""Finding the time from which trained weights no longer fit the data.

Continued training on all the windows would let the older majority outvote such a change.
"""

import numpy as np
from jaxtyping import Float

from mmists_jax.data.levels import MEDIAN_KNOT
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.inference.pipeline import Pipeline

# The windows that are tested. They are densest at the end, where a change matters most.
MAX_TESTED_WINDOW_COUNT = 250
MIN_WINDOW_COUNT = 16  # on each side of a change
# After a change, the error relative to a reference forecast's is at least this many times as large.
# The prior's error follows the model's more closely than the history mean's does.
MIN_FACTOR_OVER_MEAN = 2
MIN_FACTOR_OVER_PRIOR = 1.3
# The windows' summed logarithmic excess over that factor must reach this.
MIN_EVIDENCE = 5


def find_change_time(pipeline: Pipeline, samples: WindowSet) -> float | None:
    """Returns the origin from which `pipeline` forecasts far worse than before, if any."""
    samples = samples[samples.count_rows("queries") > 0]
    # A horizon that the split's end cuts short has other error ratios than a whole one.
    end_time = samples.target_rows.time[samples.windows["queries"][:, 1] - 1].max(initial=-np.inf)
    samples = samples[samples.windows["origin"] + pipeline.task.horizon <= end_time]
    if len(samples) < 2 * MIN_WINDOW_COUNT:
        return None
    ages = np.unique(np.geomspace(1, len(samples), MAX_TESTED_WINDOW_COUNT).round().astype(int))
    newest_first = np.argsort(samples.windows["origin"], stable=True)[-ages]
    tested = pipeline.attach_prior(samples[newest_first])
    forecasts = pipeline.compute_forecasts(tested)
    queries = forecasts.queries
    scaling = pipeline.task.scaling

    def sum_errors(point: Float[np.ndarray, " queries"]) -> Float[np.ndarray, " samples"]:
        point = np.where(np.isnan(point), scaling.mean[queries.variable], point)
        error = abs(point - queries.value) / scaling.scale[queries.variable]
        return np.bincount(queries.sample, error)

    # Dividing by a reference's error cancels changes of volatility.
    references: list[tuple[np.ndarray, float]] = [
        (compute_naive_forecasts(tested)[:, 1], MIN_FACTOR_OVER_MEAN)
    ]
    if tested.prior is not None:
        median = tested.gather_prior_forecasts().knots[:, MEDIAN_KNOT]
        references.append((median, MIN_FACTOR_OVER_PRIOR))
    model_error = sum_errors(forecasts.compute_quantiles([0.5])[:, 0])
    for point, min_factor in references:
        error = sum_errors(point)
        floor = 0.02 * np.median(error) + 1e-9
        if count := _count_changed_windows(
            np.log((model_error + floor) / (error + floor)), min_factor
        ):
            return float(tested.windows["origin"][count - 1])
    return None


def _count_changed_windows(log_ratios: Float[np.ndarray, " samples"], min_factor: float) -> int:
    """How many of the newest windows, which come first, have a larger error ratio; 0 if none do."""
    later_count = np.arange(MIN_WINDOW_COUNT, len(log_ratios) - MIN_WINDOW_COUNT + 1)
    earlier_count = len(log_ratios) - later_count
    later_sum = np.cumsum(log_ratios)[later_count - 1]
    rise = later_sum / later_count - (log_ratios.sum() - later_sum) / earlier_count
    # The most likely change point is the one with the largest two-sample statistic.
    weight = later_count * earlier_count / len(log_ratios)
    best = np.argmax(rise * np.sqrt(weight))
    is_changed = weight[best] * (rise[best] - np.log(min_factor)) >= MIN_EVIDENCE
    return int(later_count[best]) * bool(is_changed)
