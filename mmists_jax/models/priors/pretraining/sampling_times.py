"""When a generated series is observed and queried: grids, dropouts, bursts and visit plans."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mmists_jax.data.task import CALENDAR_PERIOD_DAYS
from mmists_jax.models.priors.pretraining.distributions import Random
from mmists_jax.models.priors.series import MAX_HISTORY_LENGTH

# Common sampling intervals in days, from a minute to a quarter, and their relative frequencies.
INTERVAL_DAYS = (1 / 1440, 1 / 288, 1 / 96, 1 / 48, 1 / 24, 1 / 8, 1 / 3, 1, 3.5, 7, 30.44, 91.3)
INTERVAL_WEIGHTS = (0.5, 1, 1.2, 0.7, 4, 1.2, 0.7, 4, 0.4, 1.2, 1.6, 0.4)
# For each history length, the range of a table's typical observation count.
TYPICAL_COUNT_RANGES = {16: (1.5, 18), 64: (12, 70), MAX_HISTORY_LENGTH: (60, 260)}


class Schedule(NamedTuple):
    """The history's slots, oldest first, then the queries. The history spans -1 to 0."""

    time: Float[Array, " points"]
    mask: Bool[Array, " length"]
    interval: Float[Array, ""]  # the table's typical time between observations
    frequency: Float[Array, " 3"]  # of the day, week and year


def draw_schedule(table: Random, series: Random, length: int, query_count: int) -> Schedule:
    """`table` draws what all series of a table share, and `series` the rest."""
    typical_count = table.draw_log_uniform(*TYPICAL_COUNT_RANGES[length])
    # A short history may also be the start of a dense series.
    is_young = table.draw_bernoulli(0.1) & (length < MAX_HISTORY_LENGTH)
    typical_count *= jnp.where(is_young, table.draw_log_uniform(1, 4), 1)
    is_regular = table.draw_bernoulli(jnp.where(typical_count > 20, 0.7, 0.35))
    rate_spread = jnp.where(is_regular, 0, table.draw_uniform(0, 0.9))
    interval = jnp.exp(rate_spread * series.draw_normal()) / typical_count
    rank = jnp.arange(length)

    drop_rate = jnp.where(table.draw_bernoulli(0.5), 1e-9, table.draw_log_uniform(0.01, 0.6))
    on_grid = 1 + jnp.floor(jnp.log(series.draw_uniform(1e-6, 1, (length,))) / jnp.log(drop_rate))
    jitter = table.draw_log_uniform(0.05, 1.8)
    irregular = jnp.exp(jitter * series.draw_normal((length,)) - jitter**2 / 3)
    # Visits often thin out, or concentrate, as a study goes on.
    trend = table.draw_bernoulli(0.25) * table.draw_uniform(-1, 2.5)
    irregular *= jnp.exp(trend * (0.5 - (rank / typical_count).clip(max=1)))
    gaps = jnp.where(is_regular, on_grid, irregular)
    is_outage = series.draw_bernoulli(table.draw_log_uniform(0.03, 2) / typical_count, (length,))
    gaps += is_outage * jnp.round(typical_count * series.draw_log_uniform(0.03, 0.6))
    stride = jnp.ceil(2 * typical_count / MAX_HISTORY_LENGTH - 1).clip(min=1)
    gaps *= jnp.where(rank >= MAX_HISTORY_LENGTH // 2, stride, 1)
    age = jnp.where(series.draw_bernoulli(0.35), 0, series.draw_uniform())
    history = -jnp.cumsum(gaps.at[0].multiply(age)) * interval
    is_partial = series.draw_bernoulli(jnp.where(is_young, 1, table.draw_uniform(0, 0.8) ** 2))
    span = jnp.where(is_partial, series.draw_log_uniform(0.07, 1), 1)
    mask = (history >= -span) & ~series.draw_bernoulli(0.2 / (1 + typical_count))

    horizon = jnp.maximum(table.draw_log_uniform(0.06, 1.1), interval.clip(max=1))
    horizon *= jnp.where(table.draw_bernoulli(0.1), 0.3, 1)
    # Stratified, so that the queries are sorted and cover the horizon.
    fraction = (jnp.arange(query_count) + series.draw_uniform(shape=(query_count,))) / query_count
    queries = horizon * fraction**1.2
    snapped = history[0] + interval * jnp.ceil((queries - history[0]) / interval)
    queries = jnp.where(is_regular, snapped, queries)

    interval_days = jnp.array(INTERVAL_DAYS)[table.draw_index(*INTERVAL_WEIGHTS)]
    interval_days *= jnp.where(is_regular, 1, table.draw_log_uniform(0.5, 2))
    frequency = typical_count * interval_days / np.array(CALENDAR_PERIOD_DAYS, np.float32)
    time = jnp.concatenate([history.clip(min=-1.5)[::-1], queries])
    return Schedule(time, mask[::-1], 1 / typical_count, frequency)
