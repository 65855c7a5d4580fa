"""The random processes that a generated series is composed of, each of about unit size."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from mmists_jax.models.priors.cycles import compute_waves
from mmists_jax.models.priors.pretraining.distributions import Random, Scalar, solve_recurrence
from mmists_jax.models.priors.pretraining.sampling_times import Schedule

Signal = Float[Array, " points"]


class SignalSampler:
    """Draws processes at the times of `schedule`.

    `table` draws what all series of a table share, and `series` the rest.
    """

    def __init__(self, table: Random, series: Random, schedule: Schedule) -> None:
        self.table = table
        self.series = series
        self.schedule = schedule
        self.time = schedule.time
        self.shape = schedule.time.shape
        # The first point follows a long gap, so each process starts in its stationary state.
        self.elapsed = jnp.diff(self.time, prepend=-1e3).clip(min=0)
        self.start = jnp.min(self.time[: len(schedule.mask)] * schedule.mask)
        self.span = (-self.start).clip(min=1)
        self.tail = table.draw_bernoulli(0.65) * table.draw_uniform(0.1, 0.7)
        self.skew = table.draw_bernoulli(0.4) * table.draw_uniform(-0.25, 0.6)

        frequency = schedule.frequency
        week_offset = series.draw_uniform()
        offsets = jnp.array([7 * week_offset, week_offset, series.draw_uniform()])
        # Of the day, week and year, in periods. A week begins with a day.
        self.phases = frequency[:, None] * self.time[None] + offsets[:, None]
        self.is_resolved = (frequency * self.span > 0.3) & (frequency * schedule.interval < 0.4)
        # The season is one of the calendar's cycles, more likely one that repeats in the context.
        repeats = 1 + 0.7 * (frequency * self.span > 2)
        season = jnp.argmax(self.is_resolved * repeats * table.draw_uniform(0.2, 1, (3,)))
        self.season_frequency = frequency[season]
        self.season_phase = self.phases[season]
        self.has_season = self.is_resolved.any()

        clustering = table.draw_bernoulli(0.45) * table.draw_uniform(0.1, 0.7)
        log_volatility = clustering * self.draw_smooth(table.draw_log_uniform(0.03, 1))
        amplitude = self.has_season * table.draw_bernoulli(0.3) * table.draw_uniform(0, 0.7)
        self.volatility = jnp.exp(log_volatility + amplitude * compute_waves(self.season_phase)[0])

    def draw_weight(self, probability: Scalar, size: float = 1.0) -> Float[Array, ""]:
        """A component's weight: about `size` in this fraction of the tables, and otherwise 0."""
        spread = 0.7 * self.table.draw_normal() + 0.3 * self.series.draw_normal()
        return self.table.draw_bernoulli(probability) * size * jnp.exp(spread)

    def draw_innovations(self, *batch: int) -> Float[Array, "*batch points"]:
        """White noise, with the table's skew and tails."""
        normal, mixing = self.series.draw_normal((2, *batch, *self.shape))
        skewed = normal + self.skew * (normal**2 - 1) / 2
        return skewed * jnp.exp(self.tail * mixing - self.tail**2)

    def draw_events(self, min_rate: float, max_rate: float) -> Array:
        """Whether a Poisson process had an event since the previous point."""
        rate = self.table.draw_log_uniform(min_rate, max_rate)
        return self.series.draw_bernoulli(-jnp.expm1(-rate * self.elapsed), self.shape)

    def draw_autoregressions(self) -> Float[Array, "3 points"]:
        """Ornstein-Uhlenbeck processes on three time scales. The middle one may have momentum."""
        ranges = (0.003, 0.06), (0.04, 0.6), (0.5, 12)
        scales = jnp.array([self.table.draw_log_uniform(*limits) for limits in ranges])
        decay = jnp.exp(-self.elapsed[None] / scales[:, None])
        forcing = jnp.sqrt(1 - decay**2) * self.volatility[None] * self.draw_innovations(3)
        fast, middle, slow = solve_recurrence(decay, forcing)
        lag = scales[1] * self.table.draw_bernoulli(0.4) * self.table.draw_log_uniform(0.05, 1)
        return jnp.stack([fast, self.apply_lag(middle, lag + 1e-6), slow])

    def draw_gaussian_processes(
        self, time_constant: Float[Array, " count"]
    ) -> Float[Array, "count points"]:
        """An Ornstein-Uhlenbeck process with Gaussian innovations for each `time_constant`."""
        decay = jnp.exp(-self.elapsed[None] / time_constant[:, None])
        noise = self.series.draw_normal((len(time_constant), *self.shape))
        return solve_recurrence(decay, jnp.sqrt(1 - decay**2) * noise)

    def draw_trend(self) -> Signal:
        """A local linear trend, whose slope is a drift plus a slow process."""
        time_constant = self.span * self.table.draw_log_uniform(0.03, 3)
        slope = self.draw_gaussian_processes(time_constant[None])[0]
        slope += self.table.draw_bernoulli(0.6) * (0.5 + self.table.draw_normal())
        return jnp.cumsum(slope * self.elapsed.at[0].set(0) * (self.time > self.start)) / self.span

    def apply_lag(self, signal: Signal, time_constant: Scalar) -> Signal:
        """Returns the exponential mean of `signal`."""
        decay = jnp.exp(-self.elapsed / time_constant)
        return solve_recurrence(decay, (1 - decay) * signal)

    def draw_smooth(self, length_scale: Scalar) -> Signal:
        """A Gaussian process, from random Fourier features."""
        normal, mixing = self.series.draw_normal((2, 10, 1))
        frequency = normal * jnp.exp(0.4 * mixing) / (2 * jnp.pi * length_scale)
        turns = frequency * self.time[None] + self.series.draw_uniform(shape=(10, 1))
        return compute_waves(turns)[0].sum(axis=0) / 5**0.5

    def draw_curve(self) -> Signal:
        """A line, exponential, sigmoid or power law, which the table's series resemble."""
        table = self.table
        series = self.series
        diversity = table.draw_log_uniform(0.1, 1.5)
        size = jnp.sign(table.draw_normal() + 0.2) + diversity * series.draw_normal()
        rate = table.draw_log_uniform(0.3, 5) * jnp.exp(0.3 * series.draw_normal())
        age = (self.time - self.start).clip(min=0) + series.draw_log_uniform(0.02, 0.6)
        curves = [
            1.5 * self.time,
            -2 * jnp.exp(-rate * age),
            jnp.exp(0.3 * rate * self.time),
            2 * jax.nn.sigmoid(1.5 * rate * (self.time - series.draw_uniform(-1.2, 0.8))),
            jnp.log(age),
        ]
        return size * jnp.stack(curves)[table.draw_index(3, 2, 1, 2, 2)]

    def draw_log_trajectory(self) -> Signal:
        """The logarithm of the response to one event: a dose, growth or an outbreak."""
        table = self.table
        series = self.series
        diversity = table.draw_log_uniform(0.08, 0.6)

        def draw_parameter(low: float, high: float) -> Float[Array, ""]:
            return table.draw_log_uniform(low, high) * jnp.exp(diversity * series.draw_normal())

        delay = ~self.schedule.starts_with_process * series.draw_log_uniform(0.02, 2)
        age = (self.time - self.start).clip(min=0) + delay + draw_parameter(0.01, 0.1)
        duration = draw_parameter(0.03, 0.7)
        fast = draw_parameter(0.03, 0.5)
        scales = jnp.stack([fast, fast * draw_parameter(2, 12)])[:, None]
        absorbed = -jnp.expm1(-jnp.minimum(age, duration)[None] / scales)
        compartments = absorbed * jnp.exp(-(age - duration).clip(min=0)[None] / scales)
        concentration = compartments[0] + draw_parameter(0.05, 2) * compartments[1]
        trajectories = [
            jnp.log(concentration + 1e-5),
            -draw_parameter(0.5, 4) * jnp.expm1(-age / draw_parameter(0.4, 4)),
            -jnp.logaddexp((age - 2 * duration) / scales[1, 0], (2 * duration - age) / fast),
        ]
        noise = self.draw_weight(1, 0.5) * self.draw_innovations() + self.draw_smooth(0.25)
        trajectory = jnp.stack(trajectories)[table.draw_index(5, 3, 2)].clip(min=-9)
        return trajectory + diversity * series.draw_normal() + draw_parameter(0.02, 0.3) * noise

    def draw_regimes(self) -> Signal:
        """Piecewise constant: level shifts that accumulate, or a few recurring states."""
        is_change = self.draw_events(0.3, 20)
        level = self.series.draw_normal(self.shape)
        is_on = level > self.table.draw_uniform(-0.5, 1)
        level = jnp.where(self.table.draw_bernoulli(0.4), 2.0 * is_on, level)
        retention = self.table.draw_bernoulli(0.3) * 0.95
        return solve_recurrence(jnp.where(is_change, retention, 1.0), is_change * level)

    def draw_step_response(self) -> Signal:
        """A fast and a slow compartment, behind an input that switches on and off."""
        is_on = jnp.cumsum(self.draw_events(0.4, 5)) % 2 == self.series.draw_index(1, 1)
        # The input of an interval is set at its start.
        forcing = jnp.roll(is_on, 1).at[0].set(self.series.draw_bernoulli(0.3)) * 2.0
        fast = self.table.draw_log_uniform(0.02, 0.5) * jnp.exp(0.3 * self.series.draw_normal())
        slow = fast * self.table.draw_log_uniform(2, 15)
        share = self.table.draw_uniform(0.2, 1)
        return share * self.apply_lag(forcing, fast) + (1 - share) * self.apply_lag(forcing, slow)

    def draw_impulses(self) -> Signal:
        """Bursts that rise quickly and decay."""
        table = self.table
        series = self.series
        time_constant = table.draw_log_uniform(0.004, 0.4)
        # An event falls anywhere in the gap before the point that first shows it.
        delay = series.draw_uniform(shape=self.shape) * self.elapsed.clip(max=1)
        size = jnp.exp(0.7 * series.draw_normal(self.shape) - delay / time_constant)
        forcing = self.draw_events(0.7, 25) * size
        bursts = solve_recurrence(jnp.exp(-self.elapsed / time_constant), forcing)
        bursts = self.apply_lag(bursts, time_constant * table.draw_log_uniform(0.01, 1))
        return bursts * jnp.sign(table.draw_normal() + 1)

    def draw_wave(self, turns: Signal) -> Signal:
        """One periodic shape, from a sinusoid to sharp peaks or a square wave."""
        harmonics = jnp.arange(1.0, 7.0)[:, None]
        amplitude = abs(self.series.draw_normal((6, 1))).at[0].add(0.5)
        amplitude *= harmonics ** -self.table.draw_uniform(0.7, 3)
        phase = self.series.draw_uniform(shape=(6, 1))
        wave = (amplitude * compute_waves(harmonics * turns[None] + phase)[0]).sum(axis=0)
        wave *= 1.4 / jnp.linalg.norm(amplitude)
        shapes = [wave, 1.6 * jax.nn.relu(wave), jnp.tanh(2.5 * wave)]
        return jnp.stack(shapes)[self.table.draw_index(7, 2, 1)]
