"""Simple forecasts, whose scores are reported beside the model's."""

from typing import Any

import numpy as np
import pydantic
from jaxtyping import Float

from mmists_jax.data.forecast_chunks import gather_all_queries, split_by_queries
from mmists_jax.data.naive import compute_naive_forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import MAX_FIT_ROW_COUNT
from mmists_jax.data.table import Observations
from mmists_jax.data.task import Task
from mmists_jax.evaluation.metrics import add_loss, compute_error_metrics
from mmists_jax.evaluation.residual_quantiles import ResidualQuantiles
from mmists_jax.runtime import chunks
from mmists_jax.runtime.sorting import sort_rows

# The candidate time constants of exponential smoothing, in the variable's typical gaps.
SMOOTHING_GAP_COUNTS = 2.0 ** np.arange(-2, 8)


class BaselineParameters(pydantic.BaseModel, frozen=True):
    """Each variable's smoothing time constant and seasonal period, in the task's unit of time."""

    time_constant: tuple[float, ...]
    period: tuple[float, ...]  # empty without a calendar

    @staticmethod
    def fit(validation: WindowSet, task: Task) -> "BaselineParameters":
        """Chooses, for each variable, the candidates with the lowest MSE on `validation`."""
        samples = validation.select_subsample(MAX_FIT_ROW_COUNT)
        queries = samples.gather_queries()
        variable_count = len(task.variables)

        def choose_candidates(forecasts: Float[np.ndarray, "queries candidates"]) -> np.ndarray:
            """A variable with no validation target takes the candidate that suits the others."""
            errors = np.nan_to_num(forecasts - queries.value[:, None]) ** 2
            sums = np.stack([np.bincount(queries.variable, x, variable_count) for x in errors.T], 1)
            overall = np.log(sums + 1e-300).sum(axis=0).argmin()
            return np.where(sums.any(axis=1), sums.argmin(axis=1), overall)

        time_constants = task.scaling.gap[:, None] * SMOOTHING_GAP_COUNTS[None]
        best = choose_candidates(_smooth_histories(samples, time_constants))
        periods = np.tile(task.periods, (variable_count, 1))
        if task.periods:
            periods = periods[0, choose_candidates(_repeat_seasons(samples, periods))]
        return BaselineParameters(
            time_constant=time_constants[np.arange(variable_count), best].tolist(),
            period=periods.ravel().tolist(),
        )


def score_baselines(
    samples: WindowSet, task: Task, parameters: BaselineParameters | None = None
) -> dict[str, dict[str, Any]]:
    """Returns the errors of each baseline by name. Smoothing and seasons need `parameters`.

    Where a baseline has no forecast, it uses the last value, or else the train mean. The pinball
    loss and the CRPS are those of its point forecast with `ResidualQuantiles`.
    """
    queries = gather_all_queries(samples)
    parts = split_by_queries(samples)
    last, mean = chunks.concatenate_chunks(map(compute_naive_forecasts, parts)).T
    points = {"last_value": last, "history_mean": mean}
    if parameters is not None:
        smoothed = _smooth_histories(samples, np.array(parameters.time_constant)[:, None])
        points["exponential_smoothing"] = smoothed[:, 0]
    if parameters is not None and parameters.period:
        seasonal = _repeat_seasons(samples, np.array(parameters.period)[:, None])
        points["seasonal_naive"] = seasonal[:, 0]

    def fill_gaps(point: np.ndarray, last: np.ndarray, variable: np.ndarray) -> np.ndarray:
        fallback = np.where(np.isnan(last), task.scaling.mean[variable], last)
        return np.where(np.isnan(point), fallback, point)

    residuals = ResidualQuantiles.prepare(samples, queries)
    scores = {}
    for name, gapped in points.items():
        point = chunks.map_chunks(fill_gaps, gapped, last, queries.variable)
        scores[name] = compute_error_metrics(point, queries, task)
        for loss_name, loss in residuals.compute_losses(point).items():
            add_loss(scores[name], loss_name, loss, queries, task)
    return scores


def _smooth_histories(
    samples: WindowSet, time_constants: Float[np.ndarray, "variables candidates"]
) -> Float[np.ndarray, "queries candidates"]:
    """Exponential smoothing for irregular times: a mean whose weights decay with age."""

    def smooth_chunk(chunk: WindowSet) -> np.ndarray:
        history = chunk.gather_histories()
        queries = chunk.gather_queries()
        age = history.get_last_values(history.time).ravel()[history.cell] - history.time
        levels = []
        for time_constant in time_constants.T:
            weight = np.exp(-age / time_constant[history.variable])
            total = np.where(history.counts > 0, history.reduce_cells(np.add, weight), np.nan)
            levels.append(history.reduce_cells(np.add, weight * history.value) / total)
        return np.stack(levels, axis=-1)[queries.sample, queries.variable]

    return chunks.concatenate_chunks(map(smooth_chunk, samples.iterate_chunks()))


def _repeat_seasons(
    samples: WindowSet, periods: Float[np.ndarray, "variables candidates"]
) -> Float[np.ndarray, "queries candidates"]:
    """The value nearest to whole periods before each query, even if older than the history."""
    table = samples.table
    variable_count = len(periods)
    is_used = np.bincount(samples.windows["record"], minlength=len(table.ids)) > 0
    used = table.observations.select_rows(chunks.take_rows(is_used, table.observations.record))
    series = chunks.map_chunks(
        lambda record, variable: record.astype(np.int64) * variable_count + variable,
        used.record,
        used.variable,
    )
    rows = Observations(*sort_rows(series, used.time, used.variable, used.value))
    parts = (_find_seasonal_values(chunk, rows, periods) for chunk in samples.iterate_chunks())
    return chunks.concatenate_chunks(parts)


def _find_seasonal_values(
    samples: WindowSet, rows: Observations, periods: Float[np.ndarray, "variables candidates"]
) -> Float[np.ndarray, "queries candidates"]:
    """In `rows`, each variable of each record is a record of its own."""
    queries = samples.gather_queries()
    windows = samples.windows[queries.sample]
    series = windows["record"] * len(periods) + queries.variable
    first = rows.locate_rows(series, -np.inf)
    last = rows.locate_rows(series, windows["origin"], windows["just_after"]) - 1
    forecasts = []
    for period in periods[queries.variable].T:
        cycles = queries.time / period
        count = np.where(windows["just_after"], np.ceil(cycles - 1e-9), np.floor(cycles + 1e-9) + 1)
        time = windows["origin"] + queries.time - count.clip(min=1) * period
        after = rows.locate_rows(series, time)
        before, after = (np.minimum(np.maximum(row, first), last) for row in (after - 1, after))
        is_before = time - rows.time[before] < rows.time[after] - time
        value = rows.value[np.where(is_before, before, after)]
        forecasts.append(np.where(last >= first, value, np.nan))
    return np.column_stack(forecasts)
