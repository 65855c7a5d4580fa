"""A model in memory depends on no directory, and mutates nothing when it forecasts."""

import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError

FORMAT_2 = Path(__file__).parents[1] / "format_2"
TABLE = pd.read_csv(FORMAT_2 / "generated_table.csv")
WINDOWS = {"history": "14d", "horizon": "3d"}


def predict_table(model, table=TABLE):
    return model.predict(table, every="1d", mllm=False)


@pytest.mark.parametrize("replacement", [None, "zero_shot/run"])
def test_save_writes_model_whose_directory_changed(tmp_path, replacement):
    run = shutil.copytree(FORMAT_2 / "refitted/run", tmp_path / "run")
    model = Forecaster.load(run)
    expected = predict_table(model)
    shutil.rmtree(run)
    if replacement:
        shutil.copytree(FORMAT_2 / replacement, run)
    model.save(tmp_path / "saved")
    for restored in (Forecaster.load(tmp_path / "saved"), pickle.loads(pickle.dumps(model))):
        pd.testing.assert_frame_equal(predict_table(restored), expected)
        assert repr(restored) == repr(model)


def test_pretrained_model_saves_scores_and_reports(tmp_path):
    model = Forecaster.load_pretrained(**WINDOWS, known_future="promotion")
    model.save(tmp_path / "run")
    loaded = Forecaster.load(tmp_path / "run")
    pd.testing.assert_frame_equal(predict_table(loaded), predict_table(model))
    as_run = Forecaster(**WINDOWS, known_future="promotion", settings={"train.epochs": 0})
    assert loaded.evaluate(TABLE)["pinball"] == as_run.fit(TABLE).evaluate()["pinball"]
    assert loaded.evaluate(TABLE, split="all")["trained_samples"] == 0
    loaded.report(tmp_path / "report.html", TABLE)
    assert "with no training" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="give it a table"):
        loaded.evaluate()


def test_threads_share_models():
    models = Forecaster.load(FORMAT_2 / "refitted/run"), Forecaster.load_pretrained(**WINDOWS)
    jobs = [(model, rows) for model in models for _, rows in TABLE.groupby("id")] * 3
    with ThreadPoolExecutor(6) as pool:
        results = list(pool.map(lambda job: predict_table(*job), jobs))
    for job, result in zip(jobs, results, strict=True):
        pd.testing.assert_frame_equal(result, predict_table(*job), check_exact=True)


def test_format_2_run_with_changed_prompt_keeps_fusion(tmp_path):
    """In that format, a changed `embed.tau` put the notes into the prompt as a side effect."""
    run = shutil.copytree(FORMAT_2 / "unfinished/run", tmp_path / "run")
    for name, old in (("config.yaml", "tau: 0.8"), ("run.json", '"embed.tau": 0.8')):
        (run / name).write_text((run / name).read_text().replace(old, old[:-1] + "7"))
    assert Forecaster.load(run).config.embed.note_input == "prompt"
    assert Forecaster.load(FORMAT_2 / "refitted/run").config.embed.note_input == "separate"
