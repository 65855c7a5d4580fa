"""A latent signal as it is recorded: skewed, bounded, counted, rounded or held."""

import jax
import jax.numpy as jnp

from mmists_jax.models.priors.pretraining.distributions import solve_recurrence
from mmists_jax.models.priors.pretraining.signals import Signal, SignalSampler


def draw_measurements(sampler: SignalSampler, signal: Signal) -> Signal:
    """Returns the recorded values of the latent `signal`, of a kind that the table shares."""
    table = sampler.table
    series = sampler.series
    shape = sampler.shape
    heterogeneity = table.draw_bernoulli(0.7) * table.draw_log_uniform(0.15, 2.5)
    latent = 0.5 * signal + heterogeneity * series.draw_normal()
    # Most quantities are far above 0. Others are around it, or cross it only now and then.
    offsets = jnp.array([table.draw_log_uniform(2, 150), 0, table.draw_uniform(-1, 2.5)])
    offset = (1 + heterogeneity) * offsets[table.draw_index(76, 10, 14)]
    positive = jnp.exp((latent * table.draw_log_uniform(0.08, 1.3)).clip(-8, 8))
    threshold = table.draw_uniform(-1.5, 1)
    softness = table.draw_bernoulli(0.5) * table.draw_log_uniform(0.1, 0.7) + 1e-6
    rectified = softness * jax.nn.softplus((latent - threshold) / softness)
    ceiling = jnp.where(table.draw_bernoulli(0.5), 1, table.draw_uniform(1, 1.15))
    fraction = ceiling * jax.nn.sigmoid(latent * table.draw_uniform(0.5, 2.5) - 2 * threshold)
    counts = _draw_counts(sampler, positive * table.draw_log_uniform(0.04, 300))
    increments = positive * sampler.elapsed.at[0].set(0)
    total = jnp.cumsum(increments) + series.draw_log_uniform(0.01, 20) * positive[0]
    baseline = table.draw_bernoulli(0.3) * table.draw_log_uniform(0.03, 1)
    kinds = [
        latent + offset,
        positive,
        rectified ** table.draw_uniform(1, 2),
        fraction.clip(max=1) + offset * table.draw_bernoulli(0.3),
        counts,
        total,
        baseline + jnp.exp(sampler.draw_log_trajectory()),
        _draw_rare_events(sampler, positive),
    ]
    kind = table.draw_index(36, 33, 9, 6, 11, 3, 9, 6)
    value = jnp.stack(kinds)[kind]

    resolution = table.draw_log_uniform(0.03, 0.7) * jnp.where((kind == 3) | (kind == 6), 0.2, 1)
    is_rounded = table.draw_bernoulli(0.3) & (kind != 4) & (kind != 7)
    value = jnp.where(is_rounded, jnp.round(value / resolution) * resolution, value)
    is_dropout = series.draw_bernoulli(table.draw_log_uniform(0.005, 0.6), shape)
    value *= ~(is_dropout & table.draw_bernoulli(0.05))
    # A setting holds its value between changes, and so does a stuck sensor.
    is_held = table.draw_bernoulli(0.07) & ~sampler.draw_events(0.5, 30) | (sampler.elapsed == 0)
    value = solve_recurrence(1.0 * is_held, value * ~is_held)
    size_spread = table.draw_bernoulli(0.2) * table.draw_uniform(0, 1.5) * (kind != 4)
    return value * jnp.exp(size_spread * series.draw_normal())


def _draw_rare_events(sampler: SignalSampler, intensity: Signal) -> Signal:
    """Zeros, apart from events whose size is fixed or varies. A history may have none."""
    # Purchases and trips often have a steady rate, which the prior must learn to recognise.
    intensity **= sampler.table.draw_uniform(-1, 2).clip(0, 1)
    probability = sampler.table.draw_log_uniform(0.002, 0.9) * intensity
    spread = sampler.table.draw_uniform(-1, 1.2).clip(min=0)
    size = jnp.exp(spread * sampler.series.draw_normal(sampler.shape))
    return size * sampler.series.draw_bernoulli(probability, sampler.shape)


def _draw_counts(sampler: SignalSampler, rate: Signal) -> Signal:
    """Overdispersed Poisson counts, by the Cornish-Fisher approximation."""
    normal, mixing = sampler.series.draw_normal((2, *sampler.shape))
    rate *= jnp.exp(sampler.table.draw_uniform(0, 0.9) ** 2 * mixing)
    skew = (normal**2 - 1) / 6 * jnp.minimum(1, 2 * jnp.sqrt(rate))
    return jnp.round(rate + jnp.sqrt(rate) * normal + skew).clip(min=0)
