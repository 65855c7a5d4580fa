import numpy as np
import pytest
import torch

from embed.backbone import NoteEncoder
from embed.backbone.note_encoder import MAX_CHUNK_TOKEN_COUNT
from embed.extraction import extract_tokens
from mmists_jax import InputError
from mmists_jax.config import DataConfig, EmbedConfig, load_config
from mmists_jax.embeddings.spec import EmbeddingSpec, NoteSpec, build_spec
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support import tiny_models
from tests.support.plain_forward import PlainForward


def build_encoder(directory, **settings):
    return NoteEncoder(NoteSpec(EmbedConfig(str(directory), precision="float32", **settings)))


@pytest.fixture(scope="module")
def encoder(tiny_mllm):
    return build_encoder(tiny_mllm)


def embed_notes(encoder, *texts):
    return np.concatenate([states.hidden for states in encoder.embed_samples(texts)])


def compute_plain_vector(encoder, text):
    """Each sentence alone through every layer of the stock model, with no cache or padding."""
    language = PlainForward(encoder.directory).model.get_decoder()
    activations = []
    for layer in language.layers[:2]:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: activations.append(x[0][0]))
    means = []
    chunks = encoder.split_note(text)
    for chunk in chunks:
        with torch.no_grad():
            language(torch.tensor([[*encoder._chat.fixed_ids, *chunk]]))
        values = torch.cat(activations[-2:], dim=1)[-len(chunk) :].numpy()
        means.append((np.sign(values) * np.sqrt(abs(values))).mean(axis=0))
    return np.average(means, axis=0, weights=[len(chunk) ** 0.5 for chunk in chunks])


@pytest.mark.parametrize("family", ["smolvlm", "qwen2_vl"])
def test_vector_matches_plain_forward(family, tmp_path):
    encoder = build_encoder(getattr(tiny_models, f"save_{family}")(tmp_path))
    text = "Fever expected. Blood cultures were positive this morning! <image>"
    assert len(encoder.split_note(text)) == 3
    vector = embed_notes(encoder, "Another note, which pads the batch to a greater length.", text)[
        1
    ]
    np.testing.assert_allclose(vector, compute_plain_vector(encoder, text), atol=2e-4)


def test_long_note_is_read_whole(encoder):
    text = "word " * 3000
    chunks = encoder.split_note(text + "fever")
    assert max(map(len, chunks)) <= MAX_CHUNK_TOKEN_COUNT
    assert "".join(map(encoder.tokenizer.decode, map(list, chunks))).strip() == text + "fever"
    first, second = embed_notes(encoder, text + "fever", text + "lunch")
    assert abs(first - second).max() > 1e-4


def test_line_breaks_change_no_vector(encoder):
    first, second = embed_notes(
        encoder, "Fever is expected. Rest.", " Fever is\r\nexpected.\n\nRest."
    )
    np.testing.assert_array_equal(first, second)


def test_more_layers_than_backbone_has_are_rejected(tiny_mllm):
    with pytest.raises(InputError, match=r"embed\.note_layers is 9"):
        build_encoder(tiny_mllm, note_layers=9)


def test_store_is_independent_of_windows(encoder, vitals, notes, tmp_path):
    stores = set()
    for stride in ("1h", "12h"):
        samples = load_dataset(
            DataConfig(history="24h", horizon="6h", stride=stride), vitals, notes
        ).samples
        texts = encoder.spec.select_inputs(samples)
        directory = encoder.spec.get_store_directory(texts, tmp_path)
        stores.add(
            (directory, len(extract_tokens(encoder.spec, texts, directory, lambda _: encoder)))
        )
    assert [count for _, count in stores] == [notes["text"].nunique()]


@pytest.mark.parametrize(
    ("configs", "has_notes", "expected"),
    [
        ([], True, NoteSpec),
        (["qwen2-vl", "shuffled"], True, NoteSpec),
        ([], False, EmbeddingSpec),
        *(
            ([name], True, EmbeddingSpec)
            for name in ("paper", "notes-in-prompt", "no-image", "no-notes")
        ),
    ],
)
def test_settings_choose_spec(configs, has_notes, expected):
    assert type(build_spec(load_config(configs), None, has_notes)) is expected
