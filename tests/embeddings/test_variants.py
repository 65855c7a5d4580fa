"""Each variant of the MLLM's input changes what it claims to, and nothing else."""

import dataclasses
import html
import re

import numpy as np
import pytest

from mmists_jax import InputError
from mmists_jax.config import DataConfig, load_config
from mmists_jax.embeddings import image
from mmists_jax.embeddings.extractor import load_extractor
from mmists_jax.embeddings.prompt import IMAGE_PARTS
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.reporting import page

COMPLETE_INPUT = {
    "image part": IMAGE_PARTS["channels"],
    "data part": "Made-up data.",
    "task part": "From the last 24h, forecast each variable over the next 6h.",
    "statistics part": "After the image come the mean, minimum and maximum of the variables.",
    "image": "channels",
    "notes": True,
    "statistics": True,
}
PARTS = [name for name in COMPLETE_INPUT if name.endswith("part")]
NO_PROMPT = dict.fromkeys([*PARTS, "statistics"])
CHANGES = {
    "no-text": NO_PROMPT | {"notes": None},
    "no-image": {
        "image": None,
        "image part": None,
        "statistics part": "Next come the mean, minimum and maximum of the variables.",
    },
    "image-line": {"image": "line", "image part": IMAGE_PARTS["line"]},
    "image-heatmap": {"image": "heatmap", "image part": IMAGE_PARTS["heatmap"]},
    "image-values": {"image": "values", "image part": IMAGE_PARTS["values"]},
    "no-image-part": {"image part": None},
    "no-data-part": {"data part": None},
    "no-task-part": {"task part": None},
    "no-statistics-part": {"statistics part": None, "statistics": None},
    "notes-only": NO_PROMPT,
    "no-notes": {"notes": None},
}


@pytest.fixture(scope="module")
def data(vitals, notes):
    return load_dataset(DataConfig(history="24h", horizon="6h", limit=6), vitals, notes)


def select_sample_with_notes(samples):
    return samples[samples.count_rows("notes") > 0][:1]


def build_spec(data, *variant, settings=None):
    return EmbeddingSpec(
        load_config(variant, settings).embed, COMPLETE_INPUT["data part"], data.task
    )


@pytest.mark.parametrize("variant", CHANGES)
def test_variant_changes_only_stated_input(data, variant):
    default, laid_over = (
        load_config(["activity", *more]).to_settings() for more in ([], [variant])
    )
    changed = {key for key in default if default[key] != laid_over[key]}
    assert changed <= {"embed.image", "embed.prompt", "embed.note_tokens", "embed.note_input"}
    assert load_config([variant]).get_mllm_mode(has_notes=True) == "fusion"

    spec = build_spec(data, variant)
    shown = COMPLETE_INPUT | CHANGES[variant]
    sample = select_sample_with_notes(data.samples)
    sample_input = spec.build_sample_input(sample, 0)
    whole = build_spec(data).build_sample_input(sample, 0)
    assert whole.notes and whole.statistics
    assert spec.fixed_text == " ".join(shown[part] for part in PARTS if shown[part])
    assert sample_input.notes == (whole.notes if shown["notes"] else [])
    assert sample_input.statistics == (whole.statistics if shown["statistics"] else [])
    history = sample.gather_histories()
    pixels = {
        None: None,
        "channels": whole.pixels,
        "values": whole.pixels * [[[1, 0, 0]]],
        "line": image.draw_image("line", history, data.task, 64),
        "heatmap": image.draw_image("heatmap", history, data.task, 64),
    }
    np.testing.assert_array_equal(sample_input.pixels, pixels[shown["image"]])


def test_variants_have_distinct_stores(data):
    found = [build_spec(data, variant).compute_fingerprint(data.samples) for variant in CHANGES]
    default = build_spec(data).compute_fingerprint(data.samples)
    assert len({default, *found}) == 1 + len(CHANGES)
    shuffled = {"embed.prompt": ["statistics", "task", "data", "image", "task"]}
    assert build_spec(data, settings=shuffled).compute_fingerprint(data.samples) == default


def test_config_rejects_empty_mllm_input():
    with pytest.raises(InputError, match="sees nothing of a sample"):
        load_config(["no-text", "no-image"])


@pytest.mark.parametrize("variant", CHANGES)
def test_predict_and_report_follow_variant(
    fitted_with_prompt, data, vitals, notes, variant, monkeypatch
):
    fitted = fitted_with_prompt
    # One training serves all: tokens have the same width whatever the MLLM is shown.
    one_id_table = vitals[vitals["id"] == vitals["id"][0]]
    before = fitted.predict(
        one_id_table, every="3h", notes=notes[notes["id"].isin(one_id_table["id"])]
    )
    model = fitted.model
    kept = "embed.backbone", "embed.layer", "embed.precision"
    own = {key: model.config.to_settings()[key] for key in kept}
    config = dataclasses.replace(model.config, embed=load_config([variant], own).embed)
    spec = EmbeddingSpec(config.embed, model.config.data.description, model.task)
    for name, value in [("config", config), ("spec", spec), ("extractor", load_extractor(spec))]:
        monkeypatch.setitem(vars(model), name, value)  # a run is frozen
    after = fitted.predict(
        one_id_table, every="3h", notes=notes[notes["id"].isin(one_id_table["id"])]
    )
    assert np.isfinite(after["forecast"]).all()
    assert (after["forecast"] != before["forecast"]).any()

    shown = COMPLETE_INPUT | CHANGES[variant]
    section = "\n".join(page._render_mllm_input(model, select_sample_with_notes(data.samples)))
    text = html.unescape(re.search("<pre>(.*)</pre>", section, re.DOTALL)[1])
    assert text.startswith(spec.fixed_text)
    assert ("<img" in section) == ("[the image]" in text) == bool(shown["image"])
    assert (" ago: " in text) == bool(shown["notes"])
    assert ("heart rate" in text) == ("embed.tau" in section) == bool(shown["statistics"])
