"""No split holds out a row that the scored weights, or their ancestors, were trained on."""

import copy
import dataclasses
import shutil
from pathlib import Path

import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.io.reading import InputTables
from mmists_jax.models.priors.architectures import SHIPPED_WEIGHTS
from mmists_jax.training.warm_start import load_updated_dataset
from tests.support.commands import NO_PRIOR, SMALL

FORMAT_2 = Path(__file__).parents[1] / "format_2"
TABLE = pd.read_csv(FORMAT_2 / "generated_table.csv", parse_dates=["time"])


def test_warm_start_holds_out_no_row_of_an_earlier_ancestor():
    parent = Forecaster.load(FORMAT_2 / "unfinished/run").model
    ancestor_end = TABLE["time"].max() - pd.Timedelta("10D")
    assert parent.task.cutoffs[0] < ancestor_end.timestamp()
    metadata = parent.metadata.model_copy(update={"initial_end_time": ancestor_end.timestamp()})
    parent = dataclasses.replace(parent, metadata=metadata)
    dataset = load_updated_dataset(parent.config, InputTables(TABLE), parent)
    assert dataset.task.cutoffs[0] > ancestor_end.timestamp()


def test_saved_pretrained_model_fits_from_its_own_prior(tmp_path):
    weights = shutil.copy(SHIPPED_WEIGHTS, tmp_path / "moved.safetensors")
    settings = {"model.prior_weights": weights, "train.epochs": 0}
    Forecaster.load_pretrained(history="14d", horizon="3d", settings=settings).save(tmp_path / "a")
    weights.unlink()
    fitted = Forecaster.load(tmp_path / "a").fit(TABLE)
    assert fitted.model.snapshot.prior_weights == SHIPPED_WEIGHTS.read_bytes()


@pytest.mark.slow
def test_refitted_run_split_by_id_scores_no_trained_row(vitals, tmp_path):
    options = {"history": "24h", "horizon": "6h", "split_by": "id", "mllm": False}
    model = Forecaster(**options, settings=SMALL | NO_PRIOR)
    model.fit(vitals, refit=True, run=tmp_path / "run")
    expected = model.evaluate()
    revised = vitals.assign(value=vitals["value"] * 1.05)
    assert model.evaluate(revised)["before_refit"]
    loaded = Forecaster.load(tmp_path / "run")
    every_split = loaded.evaluate(vitals, split="all")
    assert every_split["before_refit"] and every_split["samples"] > expected["samples"]
    with pytest.raises(InputError, match="trained on every row"):
        copy.copy(loaded).fit(vitals, warm_start=True)
    (tmp_path / "run/training_digests.npy").unlink()
    with pytest.raises(InputError, match="cannot tell which ids"):
        Forecaster.load(tmp_path / "run").fit(vitals, warm_start=True)
