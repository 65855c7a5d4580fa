"""The lengths that windows are cut to, and the default stride."""

from typing import NamedTuple

import numpy as np

from mmists_jax.config import DataConfig
from mmists_jax.data.durations import SECONDS, Duration, parse_duration
from mmists_jax.data.table import Clock, Observations, Table
from mmists_jax.runtime import chunks

# The default stride is one of these fractions of the horizon. The largest fits February.
STRIDE_FRACTIONS = np.linspace(0.91, 0.78, 261)
# On small data the horizon is first halved, up to this many times.
MAX_HALVING_COUNT = 3
# Without a given history, the window holds this many observations of a series, within these
# multiples of the horizon. The prior reads the older ones too.
HISTORY_OBSERVATION_COUNT = 16
MIN_HISTORY_FACTOR = 3
MAX_HISTORY_FACTOR = 8


class WindowLengths(NamedTuple):
    """The history, horizon and stride of a source's windows."""

    history: Duration
    horizon: Duration
    stride: Duration
    is_staggered: bool  # origins have a per-record phase, as under the default stride


def get_seconds_per_unit(config: DataConfig, clock: Clock) -> float | None:
    """None where times are numbers of no stated unit."""
    return 1.0 if clock != "number" else SECONDS.get(config.time_unit or "")


def parse_window_lengths(
    config: DataConfig, clock: Clock, history_factor: int = MAX_HISTORY_FACTOR
) -> list[WindowLengths]:
    """Returns the candidates for a source, longest stride first.

    Args:
        history_factor: The history in horizons, if `config` has none.
    """
    assert config.horizon is not None
    unit = get_seconds_per_unit(config, clock)
    dates = clock != "number"
    horizon = parse_duration(config.horizon, "--horizon", unit, dates)
    history = Duration(history_factor * horizon.length, history_factor * horizon.month_count)
    if config.history is not None:
        history = parse_duration(config.history, "--history", unit, dates)
    if config.stride is not None:
        stride = parse_duration(config.stride, "--stride", unit, dates)
        return [WindowLengths(history, horizon, stride, False)]
    if config.benchmark:
        return [WindowLengths(history, horizon, horizon, False)]
    periods = [horizon.length, *(SECONDS[name] / unit for name in "dw" if unit is not None)]
    strides = (_choose_stride(horizon.length / 2**n, periods) for n in range(MAX_HALVING_COUNT + 1))
    return [WindowLengths(history, horizon, Duration(length), True) for length in strides]


def choose_history_factor(config: DataConfig, table: Table, target_rows: Observations) -> int:
    """Returns the history, in horizons, in which a typical series has enough observations."""
    horizon = parse_window_lengths(config, table.clock)[0].horizon.length
    first, last = table.get_time_range(target_rows)
    variable_count = np.count_nonzero(
        chunks.count_codes(target_rows.variable, len(table.variables))
    )
    mean_gap = np.nansum(last - first) * variable_count / len(target_rows)
    factor = np.ceil(HISTORY_OBSERVATION_COUNT * mean_gap / horizon)
    return int(factor.clip(MIN_HISTORY_FACTOR, MAX_HISTORY_FACTOR))


def _choose_stride(max_stride: float, periods: list[float]) -> float:
    """The stride whose multiples spread most evenly over each period.

    A stride that divides the day would train and score at the same few times of day.
    """
    strides = max_stride * STRIDE_FRACTIONS
    harmonics = np.arange(1, 25)[None, None]
    # [strides, periods, harmonics]
    angle = np.pi * strides[:, None, None] / np.array(periods)[None, :, None] * harmonics
    unevenness = np.zeros(len(strides))
    for step_count in (10, 40, 160):
        # The Fourier coefficients of n evenly spaced phases are at most 1 / (n |sin(angle)|).
        bound = 1 / (step_count * abs(np.sin(angle))).clip(min=1)
        unevenness += (bound**2 / harmonics).sum(axis=(1, 2)) * step_count
    return float(f"{strides[np.argmin(np.round(unevenness, 6))]:.6g}")
