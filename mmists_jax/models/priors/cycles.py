"""The cycles that a series may follow: the calendar's, and its periodogram's peak."""

import math

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from mmists_jax.models.time_embedding import compute_sine

# In cycles per unit of time. The step resolves a peak, whose width is about 1.
MIN_SEARCHED_FREQUENCY = 1.8
FREQUENCY_STEP = 0.3
# Observations whose phases agree this closely, as daily rows do in the day, show no cycle.
MAX_PHASE_COHERENCE = 0.97


def compute_waves(turns: Float[Array, "*shape"]) -> Float[Array, "2 ..."]:
    """Returns the cosine and the sine."""
    turns = turns - jnp.round(turns)
    # Broadcasting, unlike stacking, compiles to one vectorised loop.
    offsets = np.array([0.25, 0], np.float32).reshape(2, *[1] * turns.ndim)
    return compute_sine(2 * np.pi * (turns[None] + offsets))


def compute_periodogram(
    time: Float[Array, " length"], signal: Float[Array, " length"], frequency_count: int
) -> Float[Array, " frequencies"]:
    """Returns the power at the first `frequency_count` of the searched frequencies.

    Each is a coarse plus a fine frequency, so by the angle addition formulas the Fourier sums are
    one matrix product, of about the square root as many sines.
    """
    size = math.ceil(math.sqrt(frequency_count))
    fine = FREQUENCY_STEP * np.arange(size, dtype=np.float32)
    coarse = MIN_SEARCHED_FREQUENCY + size * fine
    coarse_waves = compute_waves(time[None] * coarse[:, None]) * signal[None, None]
    by_cosine, by_sine = (
        jnp.matmul(coarse_waves, wave, precision="highest")
        for wave in compute_waves(time[:, None] * fine[None])
    )
    real = by_cosine[0] - by_sine[1]
    imaginary = by_sine[0] + by_cosine[1]
    return (real**2 + imaginary**2).ravel()[:frequency_count]


def find_cycles(
    time: Float[Array, " length"],
    value: Float[Array, " length"],
    weight: Float[Array, " length"],
    calendar: Float[Array, " 3"],
    max_frequency: float,
) -> tuple[Float[Array, " 4"], Float[Array, " 4"]]:
    """Returns each cycle's frequency, 0 if unresolved, and the fraction of variance it explains.

    `weight` sums to 1 over the observations. The periodogram ends at `max_frequency`.
    """
    centered = time - (weight * time).sum()
    slope = (weight * centered * value).sum() / ((weight * centered**2).sum() + 1e-9)
    residual = value - (weight * value).sum() - slope * centered
    variance = (weight * residual**2).sum() + 1e-9

    def compute_power(
        frequency: Float[Array, " count"], signal: Float[Array, " length"]
    ) -> Float[Array, " count"]:
        waves = compute_waves(frequency[:, None] * time[None])
        return ((waves * (weight * signal)[None, None]).sum(axis=2) ** 2).sum(axis=0)

    grid = np.arange(MIN_SEARCHED_FREQUENCY, max_frequency, FREQUENCY_STEP, dtype=np.float32)
    searched = jnp.asarray(grid)
    # The weighting offsets the low-frequency power of a random walk. Frequencies past half the
    # observation count would be aliases.
    power = compute_periodogram(time, weight * residual, len(grid)) * searched**0.7
    peak = jnp.argmax((power * (2 * searched < (weight > 0).sum()))[1:-1]) + 1
    below, at, above = jnp.sqrt(power[peak + np.array([-1, 0, 1])])
    offset = (0.5 * (above - below) / jnp.maximum(2 * at - above - below, 1e-9)).clip(-1, 1)
    frequency = jnp.append(calendar, searched[peak] + FREQUENCY_STEP * offset)
    is_resolved = compute_power(frequency, jnp.ones_like(time)) < MAX_PHASE_COHERENCE**2
    is_resolved &= (weight > 0).sum() > np.array([1, 1, 1, 7])
    fraction = (2 * compute_power(frequency, residual) / variance).clip(max=1.5)
    return frequency * is_resolved, fraction * is_resolved
