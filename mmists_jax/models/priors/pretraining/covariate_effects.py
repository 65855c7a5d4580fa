"""Generated covariates, such as promotions, doses and temperatures, and their effect."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mmists_jax.models.priors.cycles import compute_waves
from mmists_jax.models.priors.long_context.context import COVARIATE_TIME_CONSTANTS
from mmists_jax.models.priors.pretraining.distributions import solve_recurrence
from mmists_jax.models.priors.pretraining.signals import Signal, SignalSampler

COVARIATE_COUNT = 3


def draw_covariates(sampler: SignalSampler) -> tuple[Float[Array, "points covariates 3"], Signal]:
    """Returns the covariates' channels, and their summed effect. Most tables have none."""
    table = sampler.table
    interval = sampler.schedule.interval
    column = (COVARIATE_COUNT, 1)
    values = _draw_values(sampler)
    lag = interval * table.draw_bernoulli(0.35, column) * table.draw_log_uniform(0.5, 15, column)
    time_constants = [jnp.full(column, interval * count) for count in COVARIATE_TIME_CONSTANTS]
    decay = jnp.exp(-sampler.elapsed[None] / jnp.concatenate([*time_constants, lag + 1e-7]))
    means = solve_recurrence(decay, (1 - decay) * jnp.tile(values, (3, 1)))
    fast, slow, lagged = jnp.split(means, 3)

    bend = table.draw_bernoulli(0.3, column) * table.draw_normal(column)
    response = lagged + bend * abs(lagged - 0.5 * table.draw_normal(column))
    size = table.draw_bernoulli(0.7, column) * table.draw_log_uniform(0.2, 6, column)
    size *= jnp.sign(table.draw_normal(column)) + 0.3 * sampler.series.draw_normal(column)
    return jnp.stack([values, fast, slow]).T, (size * response).sum(axis=0)


def _draw_values(sampler: SignalSampler) -> Float[Array, "covariates points"]:
    """Switches, piecewise constant levels and smooth processes. An absent covariate is all 0."""
    table = sampler.table
    column = (COVARIATE_COUNT, 1)
    shape = (COVARIATE_COUNT, *sampler.shape)
    duration = sampler.schedule.interval * table.draw_log_uniform(0.2, 60, column)
    is_change = sampler.series.draw_bernoulli(-jnp.expm1(-sampler.elapsed[None] / duration), shape)
    level = solve_recurrence(1.0 * ~is_change, is_change * sampler.series.draw_normal(shape))
    switch = 2.0 * (level > table.draw_uniform(0, 1.7, column))
    seasonality = table.draw_uniform(-1, 2, column).clip(min=0) * sampler.has_season
    smooth = sampler.draw_gaussian_processes(3 * duration[:, 0])
    smooth += seasonality * compute_waves(sampler.season_phase)[:1]
    kind = table.draw_uniform(shape=column)
    values = jnp.where(kind < 0.4, switch, jnp.where(kind < 0.6, level, smooth))
    count = table.draw_bernoulli(0.25) * (1 + table.draw_index(2, 1, 2))
    return values * (np.arange(COVARIATE_COUNT)[:, None] < count)
