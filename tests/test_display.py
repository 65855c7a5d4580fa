"""What users see: figures, score tables and progress."""

import itertools

import numpy as np
import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import KNOT_LOGITS
from mmists_jax.errors import InputError
from mmists_jax.evaluation.baselines import BaselineParameters
from mmists_jax.evaluation.scores import compute_scores
from mmists_jax.io.tabular.table_reader import read_table
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from mmists_jax.reporting import tables
from mmists_jax.reporting.forecast_figure import draw_table
from mmists_jax.runtime import progress
from tests.support.tables import HOURS, build_frame


def draw_panel(observed, **options):
    config = DataConfig(horizon="12h")
    table = read_table(build_frame([7, 8], HOURS[:60], [np.zeros(60), observed]), None, config)
    forecasts = build_frame([7, 8], HOURS[60:], 50).rename(columns={"value": "forecast"})
    forecasts = forecasts.assign(**{"q0.1": 47, "q0.9": 53})
    task = build_zero_shot_task(config, table)
    (axes,) = draw_table(forecasts, table, task, config, 8.0, **options).axes
    return axes


@pytest.mark.parametrize("outlier", [-999, 1e6])
def test_outlier_is_labelled_at_the_edge(outlier):
    observed = np.linspace(45, 55, 60)
    observed[20] = outlier
    axes = draw_panel(observed)
    low, high = axes.get_ylim()
    assert 40 < low < 45 and 55 < high < 60
    assert [float(text.get_text()) for text in axes.texts] == [outlier]


def test_recurring_peaks_stay_on_the_axis():
    axes = draw_panel(np.where(np.arange(60) % 10, 50, 900))
    assert axes.get_ylim()[1] > 900
    assert not axes.texts


def test_threshold_is_drawn_within_the_axis():
    axes = draw_panel(np.append(np.full(59, 50), 9999), thresholds={"load": 80})
    (line,) = (line for line in axes.lines if line.get_label() == "threshold")
    assert line.get_ydata()[0] == 80 < axes.get_ylim()[1] < 100
    with pytest.raises(InputError, match="a threshold names 'lode'"):
        draw_panel(np.ones(60), thresholds={"lode": 80})


def test_scores_fit_the_line_width_and_lose_no_column():
    names = ["x", "a very long name of a laboratory test, " * 3 + "in serum"]
    frame = pd.concat(build_frame(list("abc"), HOURS, variable=name) for name in names)
    dataset = load_dataset(DataConfig(history="12h", horizon="3h"), frame)
    samples = dataset["test"]
    queries = samples.gather_queries()
    point = np.full(len(queries.value), 50.0)
    forecasts = Forecasts(queries, point, point[:, None] + 3 * KNOT_LOGITS[None])
    baselines = BaselineParameters.fit(dataset["val"], dataset.task)
    arguments = forecasts, samples, dataset.task, "test", baselines
    result = compute_scores(*arguments, thresholds={names[1]: 55}, without_mllm=forecasts)
    text = tables.format_result(result)
    folds = tables.format_fold_scores([result | {"fold": n, "tested": "9 ids"} for n in range(30)])
    assert max(map(len, (text + "\n" + folds).splitlines())) <= tables.LINE_WIDTH
    by_variable = tables.build_variable_table(result)
    assert all(cell in text for cell in [*by_variable.columns, *by_variable.to_numpy().ravel()])
    assert f"{result['baselines']['seasonal_naive']['crps']:.4g}" in text
    assert "fold 29" in folds


def test_progress_without_a_terminal_is_an_occasional_line(capsys, monkeypatch):
    clock = itertools.count(step=progress.LINE_INTERVAL_SECONDS / 10)
    monkeypatch.setattr(progress, "monotonic", clock.__next__)
    for is_hidden in (False, True):
        with progress.create_progress_bar(is_hidden, total=35, mininterval=0, miniters=1) as bar:
            for _ in range(35):
                bar.update()
    printed = capsys.readouterr().err
    assert "\r" not in printed
    assert [line.split()[-3] for line in printed.splitlines()] == ["9/35", "19/35", "29/35"]
