"""The latent signal of a generated series: a random sum of processes, or a clean pattern."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from mmists_jax.models.priors.cycles import compute_waves
from mmists_jax.models.priors.pretraining.distributions import solve_recurrence
from mmists_jax.models.priors.pretraining.periodic_signals import (
    draw_cycles,
    draw_days_off,
    draw_profile,
)
from mmists_jax.models.priors.pretraining.signals import Signal, SignalSampler


def draw_signal(sampler: SignalSampler, covariate_effect: Signal) -> Signal:
    """Returns a signal of one of four families, which the table's series share."""
    table = sampler.table
    noise = sampler.volatility * sampler.draw_innovations()
    trend = sampler.draw_trend()
    level_time_constant = sampler.span * table.draw_log_uniform(0.3, 10)
    level = sampler.draw_gaussian_processes(level_time_constant[None])[0]
    autoregressions = sampler.draw_autoregressions()
    smooth = sampler.draw_smooth(table.draw_log_uniform(0.25, 3))
    shapes = jnp.stack([sampler.draw_curve(), sampler.draw_step_response(), smooth])

    curve = 2 * shapes[table.draw_index(5, 3, 2)] + table.draw_log_uniform(0.01, 0.5) * (
        table.draw_uniform() * noise + sampler.draw_weight(0.7, 2.5) * autoregressions[2]
    )
    process = _apply_breaks(sampler, _draw_process(sampler, noise, autoregressions, shapes))
    process += sampler.draw_weight(0.18, 3) * trend + sampler.draw_weight(0.22, 1.2) * level
    disturbance = (
        sampler.draw_weight(0.8, 0.7) * noise
        + sampler.draw_weight(0.4) * autoregressions[table.draw_index(1, 1)]
        + sampler.draw_weight(0.5, 4) * level
        + sampler.draw_weight(0.35, 12) * trend
    )
    disturbance *= table.draw_log_uniform(0.01, 0.5)
    seasonal = _draw_seasonal_pattern(sampler) + disturbance
    # With no step, only the covariates' effect and the disturbance remain.
    steps = _draw_steps(sampler) + 0.5 * disturbance

    signal = jnp.stack([process, curve, steps])[table.draw_index(77, 17, 6)]
    signal = jnp.where(sampler.has_season & table.draw_bernoulli(0.22), seasonal, signal)
    is_outlier = sampler.series.draw_bernoulli(table.draw_log_uniform(0.002, 0.04), sampler.shape)
    outliers = sampler.draw_weight(0.15, 4) * is_outlier * sampler.draw_innovations()
    return signal + outliers + covariate_effect


def _draw_process(
    sampler: SignalSampler,
    noise: Signal,
    autoregressions: Float[Array, "3 points"],
    shapes: Float[Array, "3 points"],
) -> Signal:
    """Cycles, plus a sum of stochastic processes and curves."""
    table = sampler.table
    fast, middle, slow = autoregressions
    curve, response, smooth = shapes
    process = (
        sampler.draw_weight(0.6, 0.7) * fast
        + sampler.draw_weight(0.55) * middle
        + sampler.draw_weight(0.55, 1.6) * slow
        + sampler.draw_weight(0.25) * sampler.draw_smooth(table.draw_log_uniform(0.01, 0.25))
        + sampler.draw_weight(0.25, 1.3) * smooth
        + sampler.draw_weight(0.15, 1.2) * curve
        + sampler.draw_weight(0.1, 1.5) * response
        + sampler.draw_weight(0.18, 1.3) * sampler.draw_regimes()
        + sampler.draw_weight(0.2, 1.3) * sampler.draw_impulses()
        + sampler.draw_weight(0.08, 1.2) * _draw_oscillation(sampler)
        + (sampler.draw_weight(0.75, 0.55) + 0.02) * noise
    )
    cycles = draw_cycles(sampler)
    is_clean = table.draw_bernoulli(0.2) & cycles.any()
    process = cycles + process * jnp.where(is_clean, table.draw_log_uniform(0.03, 0.5), 1)
    # A sensor or a body responds slowly, so consecutive values lie on a smooth curve.
    inertia = table.draw_bernoulli(0.08) * sampler.schedule.interval * table.draw_log_uniform(1, 8)
    return sampler.apply_lag(sampler.apply_lag(process, inertia + 1e-7), inertia / 2 + 1e-7)


def _draw_oscillation(sampler: SignalSampler) -> Signal:
    """A stochastic cycle, whose amplitude and phase decorrelate within some periods."""
    period = sampler.schedule.interval * sampler.table.draw_log_uniform(4, 100)
    time_constant = period * sampler.table.draw_log_uniform(0.3, 10)
    states = sampler.draw_gaussian_processes(jnp.full(2, time_constant))
    return (compute_waves(sampler.time / period) * states).sum(axis=0)


def _apply_breaks(sampler: SignalSampler, signal: Signal) -> Signal:
    """Adds structural breaks, at which the level and the size of changes are drawn anew."""
    rate = sampler.table.draw_log_uniform(0.5, 8) / sampler.span
    is_break = sampler.series.draw_bernoulli(-jnp.expm1(-rate * sampler.elapsed), sampler.shape)
    forcing = is_break[None] * sampler.series.draw_normal((2, *sampler.shape))
    shift, log_size = solve_recurrence(jnp.tile(1.0 * ~is_break, (2, 1)), forcing)
    strength = sampler.table.draw_bernoulli(0.25) * sampler.table.draw_uniform(0.2, 1)
    shift *= strength * sampler.draw_weight(0.7, 2)
    return signal * jnp.exp(0.8 * strength * log_size) + shift


def _draw_seasonal_pattern(sampler: SignalSampler) -> Signal:
    """A shape that repeats almost exactly, and may be different on some days of the week."""
    table = sampler.table
    shapes = [1.5 * sampler.draw_wave(sampler.season_phase), 0.7 * draw_profile(sampler)]
    shape = jnp.stack(shapes)[table.draw_index(2, 3)]
    has_weeks = sampler.is_resolved[1] & table.draw_bernoulli(0.5)
    days_off = has_weeks * draw_days_off(sampler, table.draw_uniform(-0.2, 0.2).clip(min=0))
    shape *= ~(has_weeks & table.draw_bernoulli(0.3))
    shape *= 1 + table.draw_uniform(-0.5, 1.3).clip(0, 1) * days_off
    return shape + table.draw_log_uniform(0.3, 6) * jnp.sign(table.draw_normal() + 1) * days_off


def _draw_steps(sampler: SignalSampler) -> Signal:
    """Rare shifts of the level that last. Often one of them is among the newest observations."""
    series = sampler.series
    rate = sampler.table.draw_log_uniform(0.05, 3) / sampler.span
    is_step = series.draw_bernoulli(-jnp.expm1(-rate * sampler.elapsed), sampler.shape)
    slot = len(sampler.schedule.mask) - series.draw_log_uniform(2, 60).astype(int)
    is_step |= (jnp.arange(len(is_step)) == slot) & series.draw_bernoulli(0.4)
    return jnp.cumsum(3 * is_step * series.draw_normal(sampler.shape))
