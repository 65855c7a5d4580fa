import dataclasses
import shutil
from typing import get_args

import numpy as np
import pandas as pd
import pytest

from embed.backbone import Backbone
from embed.extraction import extract_tokens
from embed.workers import Worker
from mmists_jax import InputError
from mmists_jax.config import DataConfig, EmbedConfig, ImageKind
from mmists_jax.data.histories import Histories
from mmists_jax.embeddings import image
from mmists_jax.embeddings.prompt import format_statistics_lines
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.embeddings.store import TokenStore, UnusableStoreError
from mmists_jax.preprocessing.dataset_builder import load_dataset

WINDOWS = DataConfig(history="24h", horizon="6h", stride="12h", limit=6)


@pytest.fixture(scope="module")
def data(vitals, notes):
    return load_dataset(WINDOWS, vitals, notes)


@pytest.fixture(scope="module")
def spec(data, tiny_mllm):
    return EmbeddingSpec(EmbedConfig(backbone=str(tiny_mllm), layer=2), "Made-up data.", data.task)


@pytest.fixture(scope="module")
def unit_task(data):
    scaling = data.task.scaling.model_copy(
        update={"center": np.zeros(3), "spread": np.ones(3), "gap": np.ones(3)}
    )
    return data.task.model_copy(update={"scaling": scaling, "history": 8.0})


def replace_settings(spec, **settings):
    return dataclasses.replace(spec, config=dataclasses.replace(spec.config, **settings))


def build_history(*variables):
    counts = np.array([[len(rows) for rows in variables]])
    time, value = np.array([row for rows in variables for row in rows], float).T
    return Histories(counts, np.repeat(np.arange(len(variables)), counts[0]), time, value)


def test_image_encodes_value_mask_and_gap(unit_task):
    value, mask, gap = image.draw_irregularity_image(
        build_history([(-9, 0), (-8, 2), (-5, -2)], [], [(-1, 0)]), unit_task.scaling
    )
    np.testing.assert_allclose(value, [[0.5, 0.881, 0.119], [0, 0, 0], [0.5, 0, 0]], atol=1e-3)
    np.testing.assert_array_equal(mask, [[1, 1, 1], [0, 0, 0], [1, 0, 0]])
    np.testing.assert_allclose(gap, [[0, 0.5, 0.75], [0, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize(
    ("variables", "length"), [(1, 1), (41, 109), (64, 5), (200, 30), (500, 3), (2000, 40)]
)
def test_image_resize_preserves_rows(variables, length):
    colours = np.stack(
        [np.arange(variables) % 250, np.arange(variables) // 250, np.ones(variables)]
    )
    pixels = image.to_pixels(np.repeat(colours[:, :, None] / 255, length, axis=2), 64)
    assert set(map(tuple, pixels.reshape(-1, 3))) - {(0, 0, 0)} == set(map(tuple, colours.T))


def test_heatmap_shows_mean_values(unit_task):
    history = build_history([(-8, 99), (-3.5, 99), (-3, -99), (0, -99)], [], [(-5, 99)])
    black = (0, 0, 0)
    red = (255, 0, 0)
    purple = (128, 0, 128)
    blue = (0, 0, 255)
    np.testing.assert_array_equal(
        image.draw_image("heatmap", history, unit_task, 4),
        [[red, black, purple, blue], [black] * 4, [black, red, black, black], [black] * 4],
    )


def test_line_plot_uses_one_panel_per_variable(unit_task):
    pixels = image.draw_image(
        "line", build_history([(-8, -99), (0, 99)], [], [(-4, 0)]), unit_task, 8
    )
    signs = {(255, 255, 255): " ", (255, 0, 0): "o", (0, 0, 255): "/"}
    rows = ["".join(signs[tuple(pixel)] for pixel in row).rstrip() for row in pixels]
    assert rows == ["  o", " /", "o", "", "", " o", "", ""]


@pytest.mark.parametrize("kind", get_args(ImageKind))
@pytest.mark.parametrize("variables", [1, 41, 300])
def test_image_shows_all_variables_and_empty_history(unit_task, kind, variables):
    ones = np.ones(variables)
    scaling = unit_task.scaling.model_copy(update={"center": ones, "spread": ones, "gap": ones})
    task = unit_task.model_copy(update={"scaling": scaling})
    side = image.compute_canvas_side(variables, 64)
    empty = Histories(np.zeros((1, variables), int), np.empty(0, int), np.empty(0), np.empty(0))
    blank = image.draw_image(kind, empty, task, 64)
    assert blank.shape == (side, side, 3)
    marked = np.zeros((side, side), int)
    for n in range(variables):
        alone = build_history(*([(-1, 1)] if other == n else [] for other in range(variables)))
        own = (image.draw_image(kind, alone, task, 64) != blank).any(axis=2)
        assert own.any()
        marked += own
    assert marked.max() == 1


def test_prompt_omits_statistics_above_tau(spec):
    history = build_history([(-t, 70 + t) for t in range(5, 0, -1)], [(-1, 1.52)], [], [])
    lines = [
        format_statistics_lines(history, spec.task, replace_settings(spec, tau=tau).config)
        for tau in (0.7, 0.8, 1)
    ]
    assert lines[0] == [" heart rate 73 71 75"]
    assert lines[1] == lines[2] == [" heart rate 73 71 75", " lactate 1.5 1.5 1.5"]


def test_prompt_keeps_newest_notes_within_budget(data, spec):
    backbone = Backbone(replace_settings(spec, note_tokens=20))
    assert (
        backbone.decode_notes(["\nolder", "\nsecond newest note", "\nthe <image>"])
        == "\nsecond \nthe <image>"
    )
    sample_input = spec.build_sample_input(data.samples, 0)._replace(
        notes=["\n<image>"], note_ages=[1.0]
    )
    assert (
        backbone.build_prompt(sample_input).ids.count(
            backbone.tokenizer.convert_tokens_to_ids("<image>")
        )
        == 1
    )


def test_sample_input_ignores_future(data, spec, vitals, notes):
    number = np.flatnonzero(data.split == 2)[0]
    origin = pd.Timestamp(data.samples.windows["origin"][number], unit="s")
    later = max(origin, pd.Timestamp(data.task.cutoffs[0], unit="s"))
    other = load_dataset(
        WINDOWS,
        vitals.assign(value=vitals["value"].mask(vitals["time"] > later, 999)),
        notes.assign(text=notes["text"].mask(notes["time"] > later, "changed")),
    )
    assert (other.samples[number : number + 1].gather_queries().value == 999).any()
    for kind in get_args(ImageKind):
        own = replace_settings(spec, image=kind)
        before = own.build_sample_input(data.samples, number)
        after = dataclasses.replace(own, task=other.task).build_sample_input(other.samples, number)
        np.testing.assert_array_equal(before.pixels, after.pixels)
        assert before[1:] == after[1:]


def test_fingerprint_follows_data_and_settings(data, spec, vitals, notes, tiny_mllm, tmp_path):
    copy = replace_settings(spec, backbone=str(shutil.copytree(tiny_mllm, tmp_path / "copy")))
    assert copy.compute_fingerprint(data.samples) == spec.compute_fingerprint(data.samples)
    with (tmp_path / "copy/tokenizer.json").open("a") as file:
        file.write(" ")
    recipes = [
        spec,
        copy,
        replace_settings(spec, layer=1),
        dataclasses.replace(spec, description="Other."),
    ]
    tables = [
        (vitals.assign(value=vitals["value"] + 1), notes),
        (vitals, notes.assign(text="Other.")),
    ]
    found = [r.compute_fingerprint(data.samples) for r in recipes]
    found += [spec.compute_fingerprint(load_dataset(WINDOWS, *pair).samples) for pair in tables]
    assert len(set(found)) == len(found)


def flip_byte(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


CORRUPTIONS = {
    "cut short": lambda directory: (directory / "tokens.bin").write_bytes(
        (directory / "tokens.bin").read_bytes()[:-100]
    ),
    "a flipped bit": lambda directory: flip_byte(directory / "tokens.bin"),
    "a bad index": lambda directory: flip_byte(directory / "offsets.bin"),
    "no checksums": lambda directory: (directory / "checksums.bin").unlink(),
    "half a manifest": lambda directory: (directory / "manifest.json").write_text("{"),
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_store_rejects_and_repairs_corruption(data, spec, tmp_path, corrupt, caplog):
    caplog.set_level("INFO", "mmists")
    extract_tokens(spec, data.samples, tmp_path)
    whole = (tmp_path / "tokens.bin").read_bytes()
    CORRUPTIONS[corrupt](tmp_path)
    with pytest.raises(UnusableStoreError, match="corrupt"):
        TokenStore.open_verified_store(tmp_path)
    extract_tokens(spec, data.samples, tmp_path)
    assert (tmp_path / "tokens.bin").read_bytes() == whole
    assert ("Resuming after" in caplog.text) == (corrupt not in ("no checksums", "half a manifest"))
    with Worker().lock_shard(tmp_path):  # a whole store needs neither the lock nor the backbone
        assert not len(
            extract_tokens(spec, data.samples, tmp_path, load=None).find_missing_samples()
        )


def test_store_rejects_newer_format_second_writer_and_full_disk(data, spec, tmp_path, monkeypatch):
    with Worker().lock_shard(tmp_path), pytest.raises(InputError, match="another process"):
        extract_tokens(spec, data.samples, tmp_path)
    nearly_full = shutil.disk_usage(tmp_path)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: nearly_full)
    with pytest.raises(InputError, match="MB free"):
        extract_tokens(spec, data.samples, tmp_path)
    (tmp_path / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="store format 99"):
        extract_tokens(spec, data.samples, tmp_path)


def test_extraction_counts_notes_beyond_prompt_budget(data, spec, tmp_path, caplog):
    samples = data.samples[data.samples.count_rows("notes") > 0][:4]
    extract_tokens(replace_settings(spec, note_tokens=1), samples, tmp_path / "short")
    note_count = samples.count_rows("notes").sum()
    assert f"truncates or omits {note_count} notes in the prompts of 4 of 4 windows" in caplog.text
    caplog.clear()
    extract_tokens(replace_settings(spec, note_tokens=1000), samples, tmp_path / "long")
    assert "truncates" not in caplog.text
