"""The windows of a backtest, and the key columns of scored forecasts."""

import numpy as np
import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.io.reading import InputTables
from mmists_jax.io.tabular.request_reader import build_step_column
from mmists_jax.io.window_export import build_query_table, build_time_columns
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.preprocessing.folds import build_folds
from tests.support.tables import DAYS, HOURS, build_frame

MONTHS = pd.date_range("2010-01-01", periods=130, freq="MS")


@pytest.mark.parametrize("is_strided", [False, True])
@pytest.mark.parametrize(
    ("times", "horizon", "stride", "lead_days"),
    [(MONTHS, "4mo", "1mo", {28, 29, 30, 31}), (DAYS, "4d", "2d", {1})],
)
def test_backtest_windows_are_whole_within_a_fold(times, horizon, stride, lead_days, is_strided):
    config = DataConfig(history="1y", horizon=horizon, stride=stride if is_strided else None)
    table = pd.concat(build_frame(["a", "b"], times, variable=name) for name in "xy")
    folds = build_folds(config, InputTables(table), 4)
    for dataset, is_tested, _ in folds:
        tested = folds[0].dataset.samples[is_tested]
        queries = tested.gather_queries()
        step = build_step_column(tested, config).to_numpy()
        assert set(queries.time[step == 1] / 86400) <= lead_days
        time = tested.target_rows.time[tested.locate_queries()]
        windows = pd.DataFrame({"step": step, "time": time}).groupby(queries.sample).max()
        assert set(windows["step"][windows["time"] < time.max()]) == {4}

        parts = dataset["train"], dataset["val"]
        train, val = (part.target_rows.time[part.locate_queries()] for part in parts)
        assert train.max() < dataset.task.cutoffs[0] <= val.min()
        assert val.max() < dataset.task.cutoffs[1] <= time.min()


@pytest.mark.parametrize("times", [HOURS, HOURS.tz_localize("Asia/Kolkata"), np.arange(72) / 10])
def test_saved_queries_join_to_the_source(times):
    table = build_frame(["a", "b"], times)
    lengths = ("0.8", "0.3") if times.dtype.kind == "f" else ("8h", "3h")
    dataset = load_dataset(DataConfig(history=lengths[0], horizon=lengths[1]), table)
    saved = build_query_table(dataset, dataset["test"])
    saved = saved.assign(**build_time_columns(dataset["test"], dataset.task))
    joined = saved.merge(table.rename(columns={"time": "target_time"}), how="left")
    np.testing.assert_array_equal(joined["value"], dataset["test"].gather_queries().value)
    lead = saved["target_time"] - saved["origin"]
    lead = lead if times.dtype.kind == "f" else lead.dt.total_seconds()
    np.testing.assert_allclose(lead, saved["time"], rtol=0, atol=1e-6)
