import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.config import DataConfig
from mmists_jax.io.reading import InputTables
from mmists_jax.preprocessing.folds import build_folds
from mmists_jax.reporting.tables import format_fold_scores
from mmists_jax.training.loop import Trainer
from tests.support.commands import SMALL, call_main, to_options
from tests.support.tables import HOURS, build_frame, build_ids

TABLE = build_frame(build_ids(12), HOURS)
LENGTHS = {"history": "8h", "horizon": "4h"}
SETTINGS = SMALL | {"train.epochs": 2}


def run_backtest(table, **options):
    return Forecaster(mllm=False, settings=SETTINGS, **LENGTHS).run_backtest(table, **options)


def test_folds_are_consecutive_and_hold_true_values(capsys):
    forecasts = run_backtest(TABLE, thresholds={"load": 50})
    assert list(forecasts)[:7] == ["fold", "id", "time", "variable", "origin", "value", "forecast"]
    step = forecasts.groupby(["id", "origin"]).cumcount() + 1
    assert (forecasts["step"] == step).all()
    spans = forecasts.groupby("fold")["time"].agg(["min", "max"])
    assert list(spans.index) == [1, 2, 3]
    assert (spans["min"].shift(-1) > spans["max"])[:-1].all()
    assert (forecasts["origin"] <= forecasts["time"]).all()
    assert len(forecasts.merge(TABLE)) == len(forecasts)
    assert len(TABLE[TABLE["time"] >= spans["min"].min()].merge(forecasts)) == len(forecasts)
    assert not capsys.readouterr().out
    printed = format_fold_scores(forecasts.attrs["scores"])
    assert all(text in printed for text in ("fold 3", "seasonal naive MSE", "load Brier"))


@pytest.mark.parametrize("refit", [False, True])
def test_fold_ignores_rows_after_origin(refit):
    before = run_backtest(TABLE, refit=refit)
    start = before.query("fold == 2")["time"].min()
    altered = TABLE.assign(value=TABLE["value"] + 30 * (TABLE["time"] >= start))
    after = run_backtest(altered, refit=refit)
    is_blind = (before["origin"] <= start) & (before["fold"] <= 2)
    assert (before["fold"][is_blind] == 2).any()
    pd.testing.assert_frame_equal(
        before[is_blind].drop(columns="value"), after[is_blind].drop(columns="value")
    )
    assert not np.allclose(before["forecast"], after["forecast"])


def test_command_resumes_finished_folds(tmp_path, monkeypatch):
    expected = run_backtest(TABLE)
    TABLE.to_csv(tmp_path / "table.csv", index=False)
    monkeypatch.delattr(Trainer, "_run_epoch")
    source = "--data", tmp_path / "table.csv", "--history", "8h", "--horizon", "4h", "--no-mllm"
    out = tmp_path / "out.parquet"
    call_main("mmists_jax.backtest", *source, *to_options(SETTINGS), "--out", out)
    np.testing.assert_array_equal(pd.read_parquet(out)["forecast"], expected["forecast"])


def test_id_folds_test_each_group_once():
    table = TABLE.assign(family=TABLE["id"].str[-2:].astype(int) // 2)
    folds = build_folds(DataConfig(group_column="family", **LENGTHS), InputTables(table), 3)
    assert (sum(fold.is_tested for fold in folds) == 1).all()
    for dataset, is_tested, _ in folds:
        parts = dataset["train"], dataset["val"], dataset.samples[is_tested]
        families = [set(part.windows["record"] // 2) for part in parts]
        assert sorted(family for part in families for family in part) == list(range(6))


def test_folds_share_one_token_store(vitals, notes, tiny_settings, tmp_path):
    settings = tiny_settings | {"train.epochs": 1}
    model = Forecaster(history="24h", horizon="6h", settings=settings, store=tmp_path)
    forecasts = model.run_backtest(vitals, notes, fold_count=2)
    assert [scores["mllm"] for scores in forecasts.attrs["scores"]] == [True, True]
    assert len(list(tmp_path.glob("*/tokens.bin"))) == 1


@pytest.mark.parametrize("fold_count", [0, 2.5, 50])
def test_bad_fold_count_is_rejected(fold_count):
    with pytest.raises(InputError, match="fold_count="):
        run_backtest(TABLE, fold_count=fold_count)
