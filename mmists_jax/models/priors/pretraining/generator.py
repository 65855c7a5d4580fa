"""Generated tables of series, as the prior's inputs and targets. No real data is involved."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from mmists_jax.models.priors.long_context.context import MAX_CONTEXT_LENGTH, Context
from mmists_jax.models.priors.pretraining.covariate_effects import draw_covariates
from mmists_jax.models.priors.pretraining.distributions import Random
from mmists_jax.models.priors.pretraining.measurements import draw_measurements
from mmists_jax.models.priors.pretraining.mixtures import draw_signal
from mmists_jax.models.priors.pretraining.sampling_times import QUERY_COUNT, draw_schedule
from mmists_jax.models.priors.pretraining.signals import SignalSampler
from mmists_jax.models.priors.series import Series, TableStatistics, compute_table_statistics
from mmists_jax.models.priors.statistics import UNKNOWN_GAP

SERIES_PER_TABLE = 32
# A table's statistics come from groups of this many series.
GROUP_SIZES = (1, 4, SERIES_PER_TABLE)
# The older slots of the longest contexts may be a subsample, whose steps are not the series' own.
MAX_CONSECUTIVE_LENGTH = MAX_CONTEXT_LENGTH // 2


class Examples(NamedTuple):
    """A series that is not scored has no table statistics, or its values overflowed."""

    context: Context
    target: Float[Array, "*batch queries"]
    is_scored: Bool[Array, "*batch"]


class Points(NamedTuple):
    """Observations or queries of one series."""

    time: Float[Array, "*batch points"]
    value: Float[Array, "*batch points"]
    covariates: Float[Array, "*batch points covariates 3"]


class GeneratedSeries(NamedTuple):
    """Times are in windows, and the history is ordered newest first."""

    history: Points
    mask: Bool[Array, "*batch length"]
    queries: Points
    frequency: Float[Array, "*batch 3"]
    preceding_gap: Float[Array, "*batch"]


def generate_tables(key: PRNGKeyArray, table_count: int, length: int) -> Examples:
    """Returns finite arrays with the leading axes (SERIES_PER_TABLE, table_count)."""
    keys = jax.random.split(key, table_count)
    tables = jax.vmap(lambda key: _generate_table(key, length), out_axes=1)(keys)
    return jax.tree.map(lambda x: jnp.nan_to_num(x, posinf=0, neginf=0), tables)


def _generate_table(key: PRNGKeyArray, length: int) -> Examples:
    table_key, series_key, option_key = jax.random.split(key, 3)
    keys = jax.random.split(series_key, SERIES_PER_TABLE)
    generated = jax.vmap(lambda key: _generate_series(Random(table_key), Random(key), length))(keys)
    history, mask, queries, frequency, preceding_gap = generated
    options = Random(option_key)
    statistics = _draw_statistics(options, history, mask)
    unit = jnp.where(statistics.gap > 0, statistics.gap, UNKNOWN_GAP)
    unit -= jnp.min(history.time * mask, axis=1)
    series = Series(
        time=history.time / unit[:, None],
        value=history.value,
        mask=mask,
        query_time=queries.time / unit[:, None],
        frequency=frequency * unit[:, None] * options.draw_bernoulli(0.85),
        zero=jnp.zeros(SERIES_PER_TABLE),
        table=statistics._replace(gap=statistics.gap / unit),
    )
    context = Context(series, preceding_gap / unit, history.covariates, queries.covariates)
    is_finite = jnp.isfinite(jnp.hstack([history.value, queries.value])).all(axis=1)
    return Examples(context, queries.value, is_finite & (statistics.row_count > 0))


def _generate_series(table: Random, series: Random, length: int) -> GeneratedSeries:
    schedule = draw_schedule(table, series, length)
    sampler = SignalSampler(table, series, schedule)
    covariates, effect = draw_covariates(sampler)
    value = draw_measurements(sampler, draw_signal(sampler, effect))
    points = Points(schedule.recorded_time, value, covariates)
    history = jax.tree.map(lambda x: x[length - 1 :: -1], points)
    mask = schedule.mask[::-1]

    # Hidden observations leave the history, and replace every second query.
    is_hidden = _draw_hidden_slots(series, mask)
    chosen = jnp.argsort(series.draw_uniform(shape=(length,)) - is_hidden)[: QUERY_COUNT // 2]
    query_slots = length + jnp.arange(QUERY_COUNT)
    replaced = jnp.where(is_hidden[chosen], length - 1 - chosen, query_slots[1::2])
    query_slots = query_slots.at[1::2].set(replaced)
    kept = jnp.argsort(is_hidden, stable=True)
    history = history._replace(value=_add_recording_errors(table, series, history.value, mask))
    return GeneratedSeries(
        history=jax.tree.map(lambda x: x[kept], history),
        mask=(mask & ~is_hidden)[kept],
        queries=jax.tree.map(lambda x: x[query_slots], points),
        frequency=schedule.frequency,
        preceding_gap=schedule.preceding_gap,
    )


def _draw_hidden_slots(series: Random, mask: Bool[Array, " length"]) -> Bool[Array, " length"]:
    """In some series, scattered observations or a run of them, but never the newest."""
    rank = jnp.arange(len(mask))
    limit = mask.sum().clip(max=MAX_CONSECUTIVE_LENGTH)
    first = 1 + jnp.floor(series.draw_uniform() * (limit - 2))
    is_in_run = (rank >= first) & (rank < first + series.draw_log_uniform(1, 1 + limit / 3))
    is_scattered = series.draw_bernoulli(series.draw_log_uniform(0.03, 0.3), mask.shape)
    is_hidden = jnp.where(series.draw_bernoulli(0.4), is_in_run, is_scattered)
    return is_hidden & (rank > 0) & (rank < limit) & series.draw_bernoulli(0.15)


def _add_recording_errors(
    table: Random, series: Random, value: Float[Array, " length"], mask: Bool[Array, " length"]
) -> Float[Array, " length"]:
    """Replaces some values by one in a wrong unit, or by a code for a missing value."""
    rate = table.draw_bernoulli(0.08) * table.draw_log_uniform(0.002, 0.03)
    is_error = series.draw_bernoulli(rate, mask.shape)
    # The newest value matters most, and may be the only error in the whole table.
    is_error |= (jnp.arange(len(mask)) == 0) & series.draw_bernoulli(0.012)
    size = (abs(value) * mask).sum() / mask.sum().clip(min=1) * series.draw_log_uniform(5, 1000)
    return jnp.where(is_error, size * jnp.array([1, -1, 0])[series.draw_index(6, 3, 1)], value)


def _draw_statistics(
    options: Random, history: Points, mask: Bool[Array, "series length"]
) -> TableStatistics:
    """Returns each series' table statistics, from a group of series of a random size."""
    # Tables of short series have many of them.
    group_weights = (1, 1, 1) if mask.shape[1] == MAX_CONTEXT_LENGTH else (1.5, 2, 9)
    length = min(mask.shape[1], MAX_CONSECUTIVE_LENGTH)
    mask = mask[:, :length]
    # Statistics may predate the newest rows, as those of a train split do.
    skipped_fraction = options.draw_bernoulli(0.25) * options.draw_uniform(0.2, 0.8)
    skipped_count = jnp.floor(skipped_fraction * mask.sum(axis=1, keepdims=True))
    is_counted = mask & (jnp.arange(length)[None] >= skipped_count)
    observed = jnp.where(is_counted, history.value[:, :length], jnp.nan)
    padded = jnp.pad(observed, [(0, 0), (0, 2)], constant_values=jnp.nan)
    lagged = jnp.stack([padded[:, lag : lag + length] for lag in range(3)])
    gap = (history.time - jnp.roll(history.time, -1, 1))[:, :length]
    gap = jnp.where(jnp.isnan(lagged[0] + lagged[1]), jnp.nan, gap)

    def compute_group_statistics(size: int) -> TableStatistics:
        groups = lagged.reshape(3, -1, size * length), gap.reshape(-1, size * length)
        statistics = jax.vmap(compute_table_statistics, (1, 0))(*groups)
        return jax.tree.map(lambda field: jnp.repeat(field, size, axis=0), statistics)

    group = options.draw_index(*group_weights)
    candidates = map(compute_group_statistics, GROUP_SIZES)
    return jax.tree.map(lambda *fields: jnp.stack(fields)[group], *candidates)
