"""Notes, and the choice of the MLLM, through `Forecaster`."""

import pickle
import shutil
from unittest import mock

import numpy as np
import pandas as pd
import pytest

from mmists_jax import Forecaster, InputError
from mmists_jax.reporting.page import _render_note_effects
from mmists_jax.reporting.tables import format_result

WINDOWS = {"history": "24h", "horizon": "6h"}


@pytest.fixture(scope="module")
def without_notes(vitals, tiny_settings):
    return Forecaster(**WINDOWS, settings=tiny_settings).fit(vitals)


def test_network_is_that_of_no_mllm(fitted, without_notes):
    np.testing.assert_array_equal(fitted.model.weights, without_notes.model.weights)
    assert fitted.evaluate()["without_mllm"]["mse"] == without_notes.evaluate()["mse"]


def test_evaluate_states_effect_with_interval(fitted):
    result = fitted.evaluate()
    effect = result["mllm_effect"]["mse"]
    assert effect["estimate"] == pytest.approx(result["mse"] - result["without_mllm"]["mse"])
    assert effect["low"] < effect["estimate"] < effect["high"] < 0
    assert result["mse"] < 0.75 * result["without_mllm"]["mse"]
    assert result["pinball"] < result["without_mllm"]["pinball"]
    assert "]: a gain (95% paired" in format_result(result)


def test_predict_follows_text_and_needs_no_mllm_without_notes(fitted, vitals, monkeypatch):
    rows = vitals[vitals["id"] == vitals["id"][0]]

    def predict_heart_rate(text):
        time = rows["time"].max() - pd.Timedelta("2h")
        notes = text and pd.DataFrame({"id": [rows["id"][0]], "time": [time], "text": [text]})
        forecasts = fitted.predict(rows, notes=notes, every="6h")
        return forecasts.query("variable == 'heart_rate'")["forecast"].item()

    fever, cooling = map(
        predict_heart_rate,
        ["Wound looks infected, fever expected.", "Sedation and cooling ordered."],
    )
    monkeypatch.setattr(fitted.model.extractor, "extract_tokens", None)
    assert fever > predict_heart_rate(None) + 5 > cooling + 10
    pd.testing.assert_frame_equal(
        fitted.predict(rows, every="6h"), fitted.predict(rows, every="6h", mllm=False)
    )


def test_importance_ranks_notes_first(fitted):
    assert fitted.compute_feature_importance()["feature"][0] == "notes"


def test_report_lists_escaped_notes_by_effect(fitted, vitals, notes):
    tables = vitals, notes.assign(text=notes["text"] + " <b>")
    renamed = (rows.assign(id="<i>" + rows["id"]) for rows in tables)
    scored = fitted.load_evaluation_data(*renamed, split="all")
    pipeline = scored.build_pipeline()
    samples = pipeline.attach_prior(scored.samples)
    forecasts = pipeline.compute_forecasts(samples)
    section = "".join(_render_note_effects(scored.run, samples, scored.stores.notes, forecasts))
    assert "<b>" not in section and "<i>" not in section
    assert section.count("&lt;b&gt;") == section.count("&lt;i&gt;") == 10
    assert not any(text in section for text in ("Family visited", "Bed linen", "Ate lunch"))


def test_lost_correction_is_reported_and_refitted(fitted, demo_tables, tiny_settings, tmp_path):
    fitted.save(tmp_path / "run")
    shutil.rmtree(tmp_path / "run/checkpoints/notes")
    with pytest.raises(InputError, match="no usable note correction"):
        Forecaster.load(tmp_path / "run")
    resumed = Forecaster(**WINDOWS, settings=tiny_settings).fit(*demo_tables, run=tmp_path / "run")
    assert resumed.evaluate()["mse"] == pytest.approx(fitted.evaluate()["mse"])


def test_warm_start_requires_same_use_of_notes(fitted, vitals):
    with pytest.raises(InputError, match="trained with notes=, and a warm start must be too"):
        pickle.loads(pickle.dumps(fitted)).fit(vitals, warm_start=True)


def test_auto_turns_mllm_off_without_notes(without_notes, fitted):
    assert not without_notes.model.config.model.mllm and without_notes.config.model.mllm
    assert fitted.model.config.model.mllm


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, False),
        ({"mllm": True}, True),
        ({"config": "paper"}, True),
        ({"settings": {"model.mllm": True}}, True),
    ],
    ids=str,
)
def test_explicit_choice_overrides_auto(vitals, options, expected, caplog, monkeypatch):
    # `fit` stops where it would run the MLLM, with its settings resolved.
    prepare_stores = mock.Mock(side_effect=InterruptedError)
    monkeypatch.setattr("mmists_jax.training.fitting.prepare_stores", prepare_stores)
    with pytest.raises(InterruptedError):
        Forecaster(**WINDOWS, **options).fit(vitals)
    assert prepare_stores.call_args.args[0].model.mllm == expected
    assert caplog.text.count("The MLLM is off, as there are no notes") == (not expected)


def test_unknown_mllm_choice_is_rejected():
    with pytest.raises(InputError, match="must be 'auto', True or False"):
        Forecaster(**WINDOWS, mllm="no")
