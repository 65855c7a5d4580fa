"""Answering a request to fill gaps, as a table."""

from typing import Any

import numpy as np
import pandas as pd

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.histories import Queries
from mmists_jax.data.levels import KNOT_LEVELS
from mmists_jax.data.origins import compute_offset
from mmists_jax.data.table import Observations
from mmists_jax.errors import InputError, format_names
from mmists_jax.inference.gap_filling import fill_gaps
from mmists_jax.inference.series_estimator import SeriesEstimator
from mmists_jax.io.tabular.files import Source
from mmists_jax.io.tabular.imputation_request import read_imputation_request
from mmists_jax.io.tabular.outputs import OutputColumns


def impute_table(
    estimator: SeriesEstimator, outputs: OutputColumns, at: Source | None, every: Any
) -> pd.DataFrame:
    """Returns the result of `impute`, whose arguments `at` and `every` are."""
    table = estimator.table
    task = estimator.task
    if events := [name for name in task.targets if name in table.events]:
        raise InputError(
            f"the sums of {format_names(events)} have no gaps, as an interval with no event counts "
            "as 0; name other --variables"
        )
    outputs.check_variables(task.targets)
    keys, record, time, variable = read_imputation_request(table, task, estimator.config, at, every)
    rows = table.series_rows
    series = table.get_series_keys(record, variable)
    tolerance = compute_offset(time, task)
    row = rows.locate_rows(series, time - tolerance)
    is_observed = row < rows.locate_rows(series, time + tolerance, True)

    def build_columns(forecasts: Forecasts, result_rows: np.ndarray) -> pd.DataFrame:
        return pd.DataFrame(outputs.compute_columns(forecasts, task.variables), result_rows)

    order = np.lexsort((time, series))
    missing = order[~is_observed[order]]
    queries = Observations(series, time, variable, np.full(len(time), np.nan)).select_rows(missing)
    parts = [
        build_columns(part, missing[indices]) for indices, part in fill_gaps(estimator, queries)
    ]
    observed = _build_point_masses(rows.select_rows(row[is_observed]))
    parts.append(build_columns(observed, np.flatnonzero(is_observed)))
    history_count = rows.locate_rows(series, np.inf) - rows.locate_rows(series, -np.inf)
    result = pd.concat([keys, pd.concat(parts).sort_index()], axis=1)
    return result.assign(history_count=history_count, is_observed=is_observed)


def _build_point_masses(rows: Observations) -> Forecasts:
    """Returns distributions that are certain of the rows' values."""
    knots = np.broadcast_to(rows.value[:, None], (len(rows), len(KNOT_LEVELS)))
    return Forecasts(Queries(rows.record, rows.variable, rows.time, rows.value), rows.value, knots)
