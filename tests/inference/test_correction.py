"""The note correction on generated tables, with random vectors in place of the MLLM's."""

import dataclasses
import functools
import types
import zlib

import numpy as np
import pandas as pd
import pytest

from mmists_jax.config import DataConfig
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import KNOT_LOGITS
from mmists_jax.data.table import Notes
from mmists_jax.inference.notes import correction as correction_module
from mmists_jax.inference.notes import correction_fit
from mmists_jax.inference.notes.correction import NoteCorrection, NoteShift
from mmists_jax.inference.notes.correction_fit import fit_note_correction
from mmists_jax.preprocessing.dataset_builder import load_dataset

HOUR_COUNT = 3000
DELAY = 4
EFFECTS = {"rise": 2.0, "fall": -2.0, "calm": 0.0}


def read_vectors(texts):
    """A sum of one random vector for each word."""

    def embed_word(word):
        return np.random.default_rng(zlib.crc32(word.encode())).normal(size=32)

    return np.array([sum(map(embed_word, text.split())) for text in texts], np.float32)


def build_dataset(seed, effects=EFFECTS, id_count=1, note_rate=0.1):
    """White noise, to which each note adds its first word's effect, DELAY to DELAY + 2 hours on."""
    random = np.random.default_rng(seed)
    value = random.normal(size=HOUR_COUNT + 10)
    noted = np.flatnonzero(random.random(HOUR_COUNT) < note_rate)
    kinds = random.choice(list(effects), len(noted))
    for hour, kind in zip(noted, kinds, strict=True):
        value[hour + DELAY : hour + DELAY + 3] += effects[kind]
    hours = np.arange(HOUR_COUNT)
    length = HOUR_COUNT // id_count
    table = pd.DataFrame({"id": hours // length, "time": hours % length, "x": value[:HOUR_COUNT]})
    texts = [f"{kind} word{random.integers(50)}" for kind in kinds]
    notes = pd.DataFrame({"id": noted // length, "time": noted % length + 0.5, "text": texts})
    split_by = "time" if id_count == 1 else "id"
    config = DataConfig(history="10", horizon="3", stride="3", split_by=split_by)
    return load_dataset(config, table, notes)


def forecast_zero(samples):
    queries = samples.gather_queries()
    return Forecasts(queries, 0 * queries.time, np.tile(KNOT_LOGITS, (len(queries.time), 1)))


def fit_correction(dataset, shuffle_seed=None):
    splits = dataset["train"], dataset["val"]
    return fit_note_correction(*splits, forecast_zero, dataset.task, read_vectors, shuffle_seed)


def build_shift(correction, dataset, read=read_vectors):
    return NoteShift(correction, dataset.task, types.SimpleNamespace(read_vectors=read))


def apply_correction(correction, dataset, samples, read=read_vectors):
    return build_shift(correction, dataset, read).apply(forecast_zero(samples), samples)


def compute_relative_mse(correction, dataset):
    forecasts = apply_correction(correction, dataset, dataset["test"])
    value = forecasts.queries.value
    return np.mean((forecasts.point - value) ** 2) / np.mean(value**2)


@functools.cache
def get_fitted(id_count=1):
    dataset = build_dataset(0, id_count=id_count)
    return dataset, fit_correction(dataset)


@pytest.mark.parametrize("id_count", [1, 60])
def test_texts_lower_test_error(id_count):
    dataset, correction = get_fitted(id_count)
    assert compute_relative_mse(correction, dataset) < 0.75


def test_timing_lowers_test_error_whatever_the_texts():
    dataset = build_dataset(1, {"event": 2.0})
    assert compute_relative_mse(fit_correction(dataset), dataset) < 0.6


def test_uninformative_notes_are_mostly_ignored_and_never_harmful():
    active_count = 0
    for seed in range(8):
        dataset = build_dataset(seed, {"calm": 0.0, "still": 0.0}, id_count=(1, 60)[seed % 2])
        correction = fit_correction(dataset)
        active_count += correction.is_active
        assert compute_relative_mse(correction, dataset) < 1.005
    assert active_count <= 3


def test_shuffled_control_changes_no_forecast():
    assert not fit_correction(get_fitted()[0], shuffle_seed=0).is_active


def test_too_few_windows_give_inactive_correction(caplog):
    dataset, _ = get_fitted()
    splits = dataset["train"][:10], dataset["val"]
    assert not fit_note_correction(*splits, forecast_zero, dataset.task, read_vectors).is_active
    assert "too few to learn from" in caplog.text


def test_window_without_notes_keeps_its_forecasts():
    dataset, correction = get_fitted()
    samples = dataset["test"]
    before = forecast_zero(samples)
    after = apply_correction(correction, dataset, samples)
    is_noted = samples.count_rows("notes")[before.queries.sample] > 0
    assert 0 < is_noted.mean() < 1 and (after.point[is_noted] != 0).all()
    np.testing.assert_array_equal(after.point[~is_noted], before.point[~is_noted])
    np.testing.assert_array_equal(after.knots[~is_noted], before.knots[~is_noted])


def test_forecast_depends_on_no_other_window_or_chunk(monkeypatch):
    dataset, correction = get_fitted()
    samples = dataset["test"][:40]
    together = apply_correction(correction, dataset, samples)
    alone = [apply_correction(correction, dataset, samples[i : i + 1]).point for i in range(40)]
    np.testing.assert_allclose(np.concatenate(alone), together.point, atol=1e-5)
    monkeypatch.setattr(correction_module, "MAX_CHUNK_PAIR_COUNT", 20)
    monkeypatch.setattr(correction_module, "MAX_CHUNK_NOTE_COUNT", 3)
    np.testing.assert_allclose(
        apply_correction(correction, dataset, samples).knots, together.knots, atol=1e-5
    )


def test_only_notes_of_the_histories_are_read():
    dataset, correction = get_fitted()
    samples = dataset["test"][:20]
    requested = []
    apply_correction(correction, dataset, samples, lambda t: requested.extend(t) or read_vectors(t))
    first, last = samples.windows["notes"][[0, -1], [0, 1]]
    assert requested == sorted(set(samples.table.notes.text[first:last]))


def test_validation_forecasts_use_no_regression_fitted_to_validation_rows():
    dataset, correction = get_fitted()
    weights = correction.text_weights * np.array([1, 0], np.float32)[:, None, None]
    changed = dataclasses.replace(correction, text_weights=weights)
    for split, is_expected_equal in (("val", True), ("test", False)):
        points = (apply_correction(c, dataset, dataset[split]).point for c in (correction, changed))
        assert np.array_equal(*points) == is_expected_equal


def test_point_mass_stays_while_other_knots_move():
    dataset, correction = get_fitted()
    samples = dataset["test"]
    forecasts = forecast_zero(samples)
    forecasts = dataclasses.replace(forecasts, knots=forecasts.knots.clip(min=0))
    after = build_shift(correction, dataset).apply(forecasts, samples)
    is_raised = after.point > 1
    assert is_raised.any() and (after.knots[is_raised, :7] == 0).all()
    assert (after.knots[is_raised, 9] > forecasts.knots[is_raised, 9] + 0.5).all()


def test_arrays_restore_correction():
    dataset, correction = get_fitted()
    for original in (correction, NoteCorrection.build_empty(dataset.task)):
        arrays = original.to_arrays()
        assert all(array.size for array in arrays.values())
        restored = NoteCorrection.from_arrays(arrays)
        assert compute_relative_mse(restored, dataset) == compute_relative_mse(original, dataset)


def test_burst_of_notes_stays_within_fitted_errors():
    dataset = build_dataset(1, {"event": 2.0})
    correction = fit_correction(dataset)
    sample = dataset["test"][1:2]
    count = 2000
    time = np.full(count, sample.windows["origin"][0] - DELAY + 0.5)
    notes = Notes(np.zeros(count, int), time, np.full(count, "event word1", object))
    windows = sample.windows.copy()
    windows["notes"] = 0, count
    table = dataclasses.replace(sample.table, notes=notes)
    point = apply_correction(
        correction, dataset, dataclasses.replace(sample, table=table, windows=windows)
    ).point
    assert 2 < point.max() < 2 * sample.table.observations.value.max()


def test_bias_of_forecasts_is_not_credited_to_frequent_notes():
    def forecast_with_bias(samples):
        forecasts = forecast_zero(samples)
        return dataclasses.replace(forecasts, point=forecasts.point + 0.3)

    for seed in range(3):
        dataset = build_dataset(seed, {"calm": 0.0}, note_rate=0.5)
        arguments = forecast_with_bias, dataset.task, read_vectors
        assert not fit_note_correction(dataset["train"], dataset["val"], *arguments).is_active


def test_note_limit_keeps_enough_windows(monkeypatch, caplog):
    monkeypatch.setattr(correction_fit, "MAX_NOTE_COUNT", 10)
    caplog.set_level("INFO", "mmists")
    dataset, _ = get_fitted()
    assert compute_relative_mse(fit_correction(dataset), dataset) < 0.9
    assert "The notes' fit uses" in caplog.text


def test_interval_widens_with_uncertain_shift():
    # Both spellings have one vector, so an event's size is unknown.
    dataset = build_dataset(3, {"event": 6.0, "event ": 1.0})
    forecasts = apply_correction(fit_correction(dataset), dataset, dataset["test"])
    low, _, high = forecasts.compute_quantiles().T
    is_shifted = forecasts.point > 2
    assert (high - low)[is_shifted].mean() > 1.5 * (high - low)[abs(forecasts.point) < 0.5].min()


def test_repeated_note_counts_once():
    table = pd.DataFrame({"time": np.arange(100), "x": np.sin(np.arange(100))})
    notes = pd.DataFrame({"time": [5, 5, 5, 6], "text": ["a", "a", "b", "a"]})
    dataset = load_dataset(DataConfig(history="10", horizon="3"), table, notes)
    assert dataset.samples.table.notes.text.tolist() == ["a", "b", "a"]
