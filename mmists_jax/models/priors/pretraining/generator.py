"""Generated tables of series, as the prior's inputs and targets. No real data is involved."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from mmists_jax.models.priors.pretraining.distributions import Random
from mmists_jax.models.priors.pretraining.measurements import draw_measurements
from mmists_jax.models.priors.pretraining.sampling_times import draw_schedule
from mmists_jax.models.priors.pretraining.signals import SignalSampler
from mmists_jax.models.priors.series import Series, TableStatistics, compute_table_statistics

SERIES_PER_TABLE, QUERY_COUNT = 32, 16
# A table's statistics come from groups of this many series, with these relative frequencies.
GROUP_SIZES, GROUP_WEIGHTS = (1, 4, SERIES_PER_TABLE), (1, 2, 9)


class Examples(NamedTuple):
    series: Series
    target: Float[Array, "*batch queries"]


def generate_tables(key: PRNGKeyArray, table_count: int, length: int) -> Examples:
    """Returns arrays with the leading axes (table_count, SERIES_PER_TABLE)."""
    return jax.vmap(lambda key: _generate_table(key, length))(jax.random.split(key, table_count))


def _generate_table(key: PRNGKeyArray, length: int) -> Examples:
    table_key, series_key, option_key = jax.random.split(key, 3)

    def generate_series(series_key: PRNGKeyArray) -> tuple[Array, ...]:
        table, series = Random(table_key), Random(series_key)
        schedule = draw_schedule(table, series, length, QUERY_COUNT)
        value = draw_measurements(SignalSampler(table, series, schedule))
        return schedule.time, value, schedule.mask, schedule.frequency

    keys = jax.random.split(series_key, SERIES_PER_TABLE)
    time, value, mask, frequency = jax.vmap(generate_series)(keys)
    history, mask = value[:, length - 1 :: -1], mask[:, ::-1]
    options = Random(option_key)
    # Statistics may predate the newest rows, as those of a train split do.
    skipped_fraction = options.draw_bernoulli(0.25) * options.draw_uniform(0.2, 0.8)
    skipped_count = jnp.floor(skipped_fraction * mask.sum(axis=1, keepdims=True))
    observed = jnp.where(mask & (jnp.arange(length)[None] >= skipped_count), history, jnp.nan)
    padded = jnp.pad(observed, [(0, 0), (0, 2)], constant_values=jnp.nan)
    lagged = jnp.stack([padded[:, lag : lag + length] for lag in range(3)])
    history_time = time[:, length - 1 :: -1]
    gap = history_time - jnp.roll(history_time, -1, 1)
    gap = jnp.where(jnp.isnan(lagged[0] + lagged[1]), jnp.nan, gap)

    def compute_group_statistics(size: int) -> TableStatistics:
        groups = lagged.reshape(3, -1, size * length), gap.reshape(-1, size * length)
        statistics = jax.vmap(compute_table_statistics, (1, 0))(*groups)
        return jax.tree.map(lambda field: jnp.repeat(field, size, axis=0), statistics)

    group = options.draw_index(*GROUP_WEIGHTS)
    statistics = jax.tree.map(
        lambda *fields: jnp.stack(fields)[group], *map(compute_group_statistics, GROUP_SIZES)
    )
    series = Series(
        time=history_time,
        value=history,
        mask=mask,
        query_time=time[:, length:],
        frequency=frequency * options.draw_bernoulli(0.8),
        zero=jnp.zeros(SERIES_PER_TABLE),
        table=statistics,
    )
    return Examples(series, value[:, length:])
