"""The periodic components of a generated series."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mmists_jax.models.priors.cycles import compute_waves
from mmists_jax.models.priors.pretraining.signals import Signal, SignalSampler

MAX_SLOT_COUNT = 48
MAX_STEP_PERIOD = 32


def draw_cycles(sampler: SignalSampler) -> Signal:
    """The sum of all kinds of cycles, most of which have the weight 0 in any one table."""
    table = sampler.table
    profile_size = table.draw_bernoulli(0.22) * table.draw_log_uniform(0.2, 2.5)
    seasons = _draw_evolving_seasons(sampler) + profile_size * draw_profile(sampler)
    return (
        _draw_calendar_cycles(sampler)
        + sampler.has_season * seasons
        + sampler.draw_weight(0.02, 1.5) * _draw_step_cycle(sampler)
    )


def draw_profile(sampler: SignalSampler) -> Signal:
    """A free shape over the season's hours, days or months: rough, spiked, or on and off."""
    table = sampler.table
    series = sampler.series
    slot = jnp.arange(MAX_SLOT_COUNT)
    slot_count = jnp.round(1 / (sampler.season_frequency * sampler.schedule.interval))
    slot_count = slot_count.clip(2, MAX_SLOT_COUNT).astype(int)
    rough = series.draw_normal((MAX_SLOT_COUNT,))
    rough += table.draw_uniform() * jnp.roll(rough, 1)
    rough += 3 * table.draw_uniform() * compute_waves(slot / slot_count)[0]
    is_spike = series.draw_bernoulli(table.draw_log_uniform(0.01, 0.12), slot.shape).at[0].set(True)
    spikes = is_spike * jnp.exp(table.draw_uniform(-0.7, 0.7).clip(min=0) * rough.clip(-1, 1))
    spikes *= 7 * jnp.sign(table.draw_normal() + 1)
    block = 4.0 * (slot < series.draw_uniform(0.1, 0.9) * slot_count)
    background = table.draw_uniform(-0.5, 0.5).clip(min=0) * rough
    levels = jnp.stack([rough, spikes + background, block + background])[table.draw_index(12, 5, 3)]
    index, fraction = jnp.divmod(slot_count * sampler.season_phase, 1)
    index = index.astype(int)
    fraction *= table.draw_bernoulli(0.4)
    shape = (1 - fraction) * levels[index % slot_count] + fraction * levels[
        (index + 1) % slot_count
    ]
    envelope = sampler.draw_smooth(table.draw_log_uniform(1, 20) / sampler.season_frequency)
    return shape * jnp.exp(0.2 * table.draw_uniform() ** 2 * envelope)


def draw_days_off(sampler: SignalSampler, variation: Float[Array, ""] | float) -> Signal:
    """About -1 on one or two days of each week, and otherwise 0. Days differ by `variation`."""
    weekday = jnp.floor(7 * sampler.phases[1]).astype(int) % 7
    is_off = weekday >= 5 + sampler.table.draw_bernoulli(0.3)
    return variation * sampler.series.draw_normal((7,))[weekday] - is_off


def _draw_calendar_cycles(sampler: SignalSampler) -> Signal:
    """Daily, weekly and yearly cycles, and one of any period, whose size and phase drift."""
    table = sampler.table
    frequency = sampler.schedule.frequency
    is_resolved = (frequency > 0.15) & (frequency * sampler.schedule.interval < 0.6)
    day, _, year = sampler.phases
    drift = table.draw_log_uniform(0.001, 0.06) * sampler.draw_smooth(0.3)
    weekly = (2 * draw_days_off(sampler, 0.2) + 0.6) * jnp.sign(table.draw_normal() + 0.8)
    weekly_size = is_resolved[1] * sampler.draw_weight(0.4, 0.8)
    modulation = jnp.exp(table.draw_uniform(0, 0.5) * weekly * (weekly_size > 0))
    other = sampler.time * table.draw_log_uniform(1.5, 30)
    other *= jnp.exp(0.1 * sampler.series.draw_normal())
    daily = sampler.draw_wave(day + drift) * modulation
    cycles = (
        is_resolved[0] * sampler.draw_weight(0.7, 1.2) * daily
        + weekly_size * weekly
        + is_resolved[2] * sampler.draw_weight(0.65, 1.2) * sampler.draw_wave(year + drift)
        + sampler.draw_weight(0.08, 1.5) * sampler.draw_wave(other + 3 * drift)
    )
    envelope = sampler.draw_smooth(table.draw_log_uniform(0.03, 1))
    return cycles * jnp.exp(0.55 * table.draw_uniform() ** 1.5 * envelope)


def _draw_evolving_seasons(sampler: SignalSampler) -> Signal:
    """Harmonics that wander over several periods, and a yearly epidemic's varying peaks."""
    table = sampler.table
    period = 1 / sampler.season_frequency
    time_constants = period * jnp.append(jnp.full(8, table.draw_log_uniform(1, 60)), jnp.ones(2))
    states = sampler.draw_gaussian_processes(time_constants)
    harmonics = jnp.arange(1.0, 5.0)[:, None]
    waves = compute_waves(harmonics * sampler.season_phase[None])
    waves *= harmonics[None] ** -table.draw_uniform(0.5, 2)
    evolving = (waves.reshape(8, -1) * states[:8]).sum(axis=0)
    timing, size = states[8:]
    cosine = compute_waves(sampler.season_phase + table.draw_uniform(0, 0.07) * timing)[0]
    log_peaks = table.draw_log_uniform(1, 12) * (cosine - 1) + table.draw_uniform(0, 0.5) * size
    peaks = 3 * jnp.exp(log_peaks)
    return sampler.draw_weight(0.25, 0.7) * evolving + sampler.draw_weight(0.15, 0.9) * peaks


def _draw_step_cycle(sampler: SignalSampler) -> Signal:
    """A profile that repeats after a whole number of steps, which is no period of the calendar."""
    step_count = jnp.floor(sampler.table.draw_log_uniform(2, MAX_STEP_PERIOD))
    position = jnp.round((sampler.time - sampler.time[-1]) / sampler.schedule.interval) % step_count
    return sampler.series.draw_normal((MAX_STEP_PERIOD,))[position.astype(int)]
