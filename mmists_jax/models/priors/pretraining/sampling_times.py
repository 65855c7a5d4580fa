"""When a generated series is observed and queried: grids, dropouts, bursts and visit plans.

Time is in windows, the unit of the signals' time constants. A context spans 1 to 24 windows.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mmists_jax.data.task import CALENDAR_PERIOD_DAYS
from mmists_jax.models.priors.long_context.context import (
    MAX_CONTEXT_LENGTH,
    UNBOUNDED_GAP,
    select_ranks,
)
from mmists_jax.models.priors.pretraining.distributions import Random

QUERY_COUNT = 16
# Common sampling intervals in days, from a minute to a quarter.
INTERVAL_DAYS = (1 / 1440, 1 / 288, 1 / 96, 1 / 48, 1 / 24, 1 / 8, 1 / 3, 1, 3.5, 7, 30.44, 91.31)
# For each context length: their relative frequencies, and the range of a typical series' count.
INTERVAL_WEIGHTS = {
    32: (0.5, 1, 1.2, 0.7, 4, 1.2, 0.7, 4, 0.4, 1.4, 2, 1.6),
    128: (0.5, 1, 1, 0.7, 3.5, 1.2, 0.7, 3.5, 0.4, 1.4, 4, 1.3),
    MAX_CONTEXT_LENGTH: (0.5, 1, 1.2, 0.9, 6, 1.2, 0.7, 3.5, 0.3, 1.2, 2, 0.1),
}
COUNT_RANGES = {32: (1.5, 36), 128: (25, 140), MAX_CONTEXT_LENGTH: (110, 2500)}


class Schedule(NamedTuple):
    """The history's slots, oldest first, then the queries. The origin is at 0."""

    time: Float[Array, " points"]
    recorded_time: Float[Array, " points"]  # differs where months have unequal lengths
    mask: Bool[Array, " length"]
    interval: Float[Array, ""]  # the table's typical time between observations
    frequency: Float[Array, " 3"]  # of the day, week and year
    preceding_gap: Float[Array, ""]  # see `Context`
    starts_with_process: Bool[Array, ""]  # whether the process began at the first observation


def draw_schedule(table: Random, series: Random, length: int) -> Schedule:
    """`table` draws what all series of a table share, and `series` the rest."""
    count = table.draw_log_uniform(*COUNT_RANGES[length])
    # A context is cut by the user's history window, or else it reaches to the series' start.
    is_windowed = table.draw_bernoulli(0.4)
    min_span = (count / 400).clip(min=1)
    span = table.draw_log_uniform(min_span, (count / 12).clip(1.001, 24))
    span = jnp.where(table.draw_bernoulli(jnp.where(is_windowed, 0.6, 0.1)), min_span, span)
    # A short history may also be the start of a dense series.
    is_young = table.draw_bernoulli(0.1) & (length < MAX_CONTEXT_LENGTH)
    density = count / span * jnp.where(is_young, table.draw_log_uniform(1, 4), 1)
    is_regular = table.draw_bernoulli(jnp.where(count > 20, 0.7, 0.4))
    interval = jnp.exp(~is_regular * table.draw_uniform(0, 0.9) * series.draw_normal()) / density

    gaps = _draw_gaps(table, series, is_regular, count, density, length)
    # The origin is just after an observation, on the next point of the grid, or in between.
    alignment = series.draw_index(7, 4, 9)
    origin_fraction = jnp.array([0, 1, series.draw_uniform()])[alignment]
    history = -jnp.cumsum(gaps.at[0].multiply(origin_fraction)) * interval
    is_subsampled = count > length + 40
    is_partial = series.draw_bernoulli(jnp.where(is_young, 1, table.draw_uniform(0, 0.8) ** 2))
    is_partial &= ~is_subsampled
    reach = span * jnp.where(is_partial, series.draw_log_uniform(0.07, 1), 1)
    reach = jnp.where(is_subsampled, 4 * span, reach)
    mask = (history >= -reach) & ~series.draw_bernoulli(0.2 / (1 + count))
    is_complete = ~is_windowed & (~is_subsampled | table.draw_bernoulli(0.5))
    window_gap = (span + jnp.min(history * mask)).clip(min=0) * ~mask[-1]

    horizon = jnp.maximum(table.draw_log_uniform(0.06, 1.1), interval.clip(max=1))
    horizon *= jnp.where(table.draw_bernoulli(0.1), 0.3, 1)
    horizon *= jnp.where(table.draw_bernoulli(0.15), span**0.5, 1)
    # Stratified, so that the queries are sorted and cover the horizon.
    fraction = (jnp.arange(QUERY_COUNT) + series.draw_uniform(shape=(QUERY_COUNT,))) / QUERY_COUNT
    queries = horizon * fraction**1.2
    step_count = jnp.ceil((queries - history[0]) / interval) - (alignment == 1)
    snapped = (history[0] + interval * step_count.clip(min=1)).clip(min=0)
    time = jnp.append(history.clip(min=-reach - 0.5)[::-1], jnp.where(is_regular, snapped, queries))

    interval_days = jnp.array(INTERVAL_DAYS)[table.draw_index(*INTERVAL_WEIGHTS[length])]
    interval_days *= jnp.where(is_regular, 1, table.draw_log_uniform(0.5, 2))
    window_days = density * interval_days
    dates = _round_to_month_starts(time * window_days, series) / window_days
    return Schedule(
        time=time,
        recorded_time=jnp.where(is_regular & (interval_days > 28), dates, time),
        mask=mask[::-1],
        interval=1 / density,
        frequency=window_days / np.array(CALENDAR_PERIOD_DAYS, np.float32),
        preceding_gap=jnp.where(is_complete, UNBOUNDED_GAP, is_windowed * window_gap),
        starts_with_process=is_partial | (is_complete & table.draw_bernoulli(0.7)),
    )


def _draw_gaps(
    table: Random,
    series: Random,
    is_regular: Bool[Array, ""],
    count: Float[Array, ""],
    density: Float[Array, ""],
    length: int,
) -> Float[Array, " length"]:
    """Returns the time after each observation, newest first, in sampling intervals."""
    drop_rate = jnp.where(table.draw_bernoulli(0.6), 1e-9, table.draw_log_uniform(0.01, 0.6))
    on_grid = 1 + jnp.floor(jnp.log(series.draw_uniform(1e-6, 1, (length,))) / jnp.log(drop_rate))
    jitter = table.draw_log_uniform(0.05, 1.8)
    irregular = jnp.exp(jitter * series.draw_normal((length,)) - jitter**2 / 3)
    # Visits often thin out, or concentrate, as a study goes on.
    trend = table.draw_bernoulli(0.25) * table.draw_uniform(-1, 2.5)
    irregular *= jnp.exp(trend * (0.5 - (jnp.arange(length) / count).clip(max=1)))
    gaps = jnp.where(is_regular, on_grid, irregular)
    has_outages = table.draw_bernoulli(jnp.where(is_regular, 0.55, 0.8))
    outage_rate = has_outages * table.draw_log_uniform(0.03, 2) / density
    outages = jnp.round(density * series.draw_log_uniform(0.03, 0.6, (length,)))
    gaps += series.draw_bernoulli(outage_rate, (length,)) * outages
    return gaps + jnp.diff(select_ranks(count, length), prepend=-1) - 1


def _round_to_month_starts(
    days: Float[Array, " points"], series: Random
) -> Float[Array, " points"]:
    """Makes all differences whole days, 28 to 32 for a month. The newest observation stays."""
    newest = days[-QUERY_COUNT - 1]
    year_fraction = (days - newest) / CALENDAR_PERIOD_DAYS[-1] + series.draw_index(*[1] * 12) / 12
    # The months drift ahead of an even grid, and February takes that back.
    deviation = 2 * ((year_fraction + 1 / 24) % 1)
    dates = newest + jnp.round(days - newest + deviation - deviation[-QUERY_COUNT - 1])
    return jnp.where(days < 0, dates.clip(max=0), dates.clip(min=0))
