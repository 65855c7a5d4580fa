"""Known-future variables as the long-context prior's covariates.

A planned row may set a level that holds, as a price does, or be an event, as a dose is. Each
variable gives a covariate for either reading, and the prior's regression finds which one matters.
"""

import numpy as np
from jaxtyping import Bool, Float, Int

from mmists_jax.data.known_future_states import get_known_future_states, locate_known_future_rows
from mmists_jax.data.table import Table
from mmists_jax.models.priors.long_context.context import COVARIATE_TIME_CONSTANTS

# In sampling intervals. The first channel of an event has decayed by the next observation.
TIME_CONSTANTS = np.array([0.3, *COVARIATE_TIME_CONSTANTS])
# The weights of the present level in its channels, as one more step of each exponential mean.
PRESENT_WEIGHTS = np.array([1, *-np.expm1(-1 / TIME_CONSTANTS[1:])])
# A plan with a row at this fraction of the observations is read as a level only.
MIN_RESTATED_FRACTION = 0.9


def compute_covariates(
    table: Table,
    record: Int[np.ndarray, " rows"],
    time: Float[np.ndarray, "rows points"],
    is_observed: Bool[np.ndarray, "rows points"],
    interval: Float[np.ndarray, " rows"],
    horizon: float,
) -> Float[np.ndarray, "rows points covariates 3"]:
    """Returns two covariates for each of `table.known_future`, scaled for float32.

    A query's depend on the planned rows up to its own time.

    Args:
        table: Holds the planned rows.
        record: The id of each series.
        time: Of each series' observations, newest first, and then of its queries.
        is_observed: Which of those points are observations.
        interval: Each series' sampling interval.
        horizon: Scales the tolerance within which two times are equal.
    """
    channels = np.zeros((*time.shape, len(table.known_future), 2, len(TIME_CONSTANTS)))
    # Rounded to powers of 2, so that series share the plans' cached states.
    interval = 2 ** np.round(np.log2(interval))
    for shared_interval in np.unique(interval) if len(table.known_future_rows) else ():
        rows = interval == shared_interval
        for position in range(len(table.known_future)):
            series = table.get_known_future_series(record[rows], position)
            channels[rows, :, position] = _compute_channels(
                table, series, time[rows], is_observed[rows], shared_interval, horizon
            )
    channels = channels.reshape(*time.shape, 2 * len(table.known_future), len(TIME_CONSTANTS))
    changes = channels - channels[:, :1]
    # The second term keeps the rounding errors of a constant plan negligible.
    sizes = (abs(changes) + 1e-6 * abs(channels)) * is_observed[..., None, None]
    unit = sizes.max(axis=(1, 3), keepdims=True)
    return changes / np.where(unit > 0, unit, np.inf)


def _compute_channels(
    table: Table,
    series: Int[np.ndarray, " rows"],
    time: Float[np.ndarray, "rows points"],
    is_observed: Bool[np.ndarray, "rows points"],
    interval: float,
    horizon: float,
) -> Float[np.ndarray, "rows points 2 3"]:
    """Returns one plan's channels as a level, then as events."""
    plans = table.known_future_rows
    scales = interval * TIME_CONSTANTS
    row = locate_known_future_rows(plans, series.repeat(time.shape[1]), time.ravel(), horizon)
    row = row.reshape(time.shape)
    is_found = row >= 0
    age = np.where(is_found, (time - plans.time[row]).clip(min=0), np.inf)
    decay = np.exp(-age[..., None] / scales[None, None])
    states = get_known_future_states(table, scales[None], np.zeros(len(table.variables)))[:, row]
    value = (plans.value[row] * is_found)[..., None]
    means = decay * states[0] + (1 - decay) * value

    # Before its first row a level is 0 if it has been 0 since, and otherwise that row's value.
    first = plans.locate_rows(series, -np.inf).clip(max=len(plans) - 1)
    has_zero = (is_observed & is_found & (value[..., 0] == 0)).any(axis=1)
    initial = (plans.value[first] * (is_found[:, 0] & ~has_zero))[:, None, None]
    elapsed = (time - plans.time[first, None]).clip(min=0)
    means += initial * np.exp(-elapsed[..., None] / scales[None, None])
    value = np.where(is_found[..., None], value, initial)
    levels = means + PRESENT_WEIGHTS[None, None] * (value - means)

    restated_count = (is_observed & (age < 0.01 * interval)).sum(axis=1)
    has_events = restated_count < MIN_RESTATED_FRACTION * is_observed.sum(axis=1)
    return np.stack([levels, decay * states[1] * has_events[:, None, None]], axis=2)
