import dataclasses
import functools
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from embed.backbone import Backbone, torch_devices
from embed.backbone.weight_files import locate_backbone
from embed.extraction import extract_tokens
from mmists_jax import InputError
from mmists_jax.config import DataConfig, EmbedConfig
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.preprocessing.dataset_builder import load_dataset
from tests.support import tiny_models
from tests.support.plain_forward import PlainForward


@pytest.fixture(scope="module")
def data(vitals, notes):
    windows = DataConfig(history="24h", horizon="6h", stride="12h", limit=6)
    return load_dataset(windows, vitals, notes)


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    return functools.cache(
        lambda name: getattr(tiny_models, f"save_{name}")(tmp_path_factory.mktemp(name))
    )


WHOLE_TOWER = {"vision_layers": None}


def build_spec(data, directory, **settings):
    config = EmbedConfig(**{"backbone": str(directory), "layer": 2} | WHOLE_TOWER | settings)
    return EmbeddingSpec(config, "Made-up data.", data.task)


def set_precision(spec, precision):
    config = dataclasses.replace(spec.config, precision=precision)
    return dataclasses.replace(spec, config=config)


def assert_store_matches_plain_forward(spec, samples, directory):
    spec = set_precision(spec, "float32")
    backbone = Backbone(spec)
    store = extract_tokens(spec, samples, directory, lambda _: backbone)
    plain = PlainForward(backbone.directory)
    for number in (0, 3, 5):
        sample_input = spec.build_sample_input(samples, number)
        prompt = backbone.build_prompt(sample_input)
        text, states = plain(spec, sample_input)
        assert backbone.tokenizer.decode(backbone._chat.fixed_ids + prompt.ids) == text
        if spec.config.tokens == "pooled":
            own = states[-len(prompt.ids) :]
            states = np.stack([own[start:stop].mean(axis=0) for start, stop in prompt.spans])
            image = prompt.ids.count(plain.model.config.image_token_id)
            assert len(states) == image + len(sample_input.notes) + len(sample_input.statistics) + 1
        np.testing.assert_allclose(store[number].hidden, states, rtol=2**-7, atol=2e-3)
        ages = store[number].age
        assert set(ages[~np.isnan(ages)]) == set(sample_input.note_ages)


EVERYTHING = {"tokens": "all", "statistics": "wordy", "layer": 3}
NO_TEXT = {"prompt": (), "note_tokens": 0}


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("smolvlm", {}),
        ("smolvlm", EVERYTHING | {"image_size": 128}),
        ("smolvlm", {"image": None}),
        ("smolvlm", NO_TEXT),
        ("smolvlm2", {"image_size": 192}),
        ("qwen2_vl", {"image_size": 56}),
        ("qwen2_vl", EVERYTHING | {"image_size": 84}),
        ("qwen2_vl", {"image": None}),
        ("qwen2_vl", NO_TEXT | {"image_size": 112}),
    ],
    ids=str,
)
def test_extraction_matches_plain_forward(data, tiny, family, settings, tmp_path):
    spec = build_spec(data, tiny(family), **settings)
    assert_store_matches_plain_forward(spec, data.samples[:6], tmp_path)


@pytest.mark.parametrize(("family", "side"), [("smolvlm", 64), ("qwen2_vl", 56)])
def test_vision_layers_truncates_tower(data, tiny, family, side):
    def embed_sample(count):
        spec = build_spec(data, tiny(family), image_size=side, vision_layers=count)
        return Backbone(spec).embed_samples([spec.build_sample_input(data.samples, 3)])[0].hidden

    whole = embed_sample(None)
    np.testing.assert_array_equal(embed_sample(99), whole)
    assert not np.allclose(embed_sample(1), whole)


def test_extraction_matches_plain_forward_on_real_weights(data, tmp_path):
    try:
        locate_backbone(EmbedConfig().backbone, None, None)
    except InputError as error:
        pytest.skip(f"needs the model hub: {error}")
    spec = EmbeddingSpec(EmbedConfig(vision_layers=None), "Made-up data.", data.task)
    assert_store_matches_plain_forward(spec, data.samples[:6], tmp_path)


@pytest.mark.parametrize("amx", [False, True])
@pytest.mark.parametrize(("family", "side"), [("smolvlm", 64), ("qwen2_vl", 56)])
def test_bfloat16_tokens_match_float32_in_any_batch(data, tiny, family, side, amx, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: amx)
    spec = build_spec(data, tiny(family), image_size=side)
    sample_inputs = [spec.build_sample_input(data.samples, number) for number in range(6)]
    exact, rounded = (Backbone(set_precision(spec, name)) for name in ("float32", "bfloat16"))
    for sample_input, *found in zip(
        sample_inputs,
        exact.embed_samples(sample_inputs),
        rounded.embed_samples(sample_inputs),
        strict=True,
    ):
        expected, batched, alone = (
            s.hidden for s in [*found, *rounded.embed_samples([sample_input])]
        )
        for states in (batched, alone):
            assert 1e-4 < np.linalg.norm(states - expected) / np.linalg.norm(expected) < 2e-2


@pytest.mark.parametrize(("native", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_precision_uses_bfloat16_only_with_cpu_support(native, dtype, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: native)
    assert torch_devices.get_precision_options("auto", torch.device("cpu"))["dtype"] == dtype


def drop_weight(directory):
    weights = safetensors.torch.load_file(directory / "visual-shard.safetensors")
    del weights["visual.merger.ln_q.bias"]
    safetensors.torch.save_file(weights, directory / "visual-shard.safetensors", {"format": "pt"})


CORRUPTIONS = {
    "'gpt2' model": lambda directory: (directory / "config.json").write_text(
        '{"model_type": "gpt2"}'
    ),
    "lacks the weights 'visual.merger.ln_q.bias'": drop_weight,
    "is incomplete": lambda directory: (directory / "model-shard.safetensors").write_bytes(b"cut"),
    "no chat template": lambda directory: (directory / "chat_template.json").unlink(),
    "instruction-tuned": lambda directory: tiny_models.write_json(
        directory / "chat_template.json", {"chat_template": "{{ messages[0]['text'] }}"}
    ),
}


@pytest.mark.parametrize("message", CORRUPTIONS)
def test_backbone_rejects_corrupt_files(data, tiny, message, tmp_path):
    directory = shutil.copytree(tiny("qwen2_vl"), tmp_path / "copy")
    CORRUPTIONS[message](directory)
    with pytest.raises(InputError, match=f"{directory}.*{message}"):
        Backbone(build_spec(data, directory, image_size=56))


@pytest.mark.parametrize(
    ("settings", "message"), [({"layer": 4}, "has 3 layers"), ({}, "a multiple of 28")]
)
def test_backbone_rejects_unsupported_setting(data, tiny, settings, message):
    with pytest.raises(InputError, match=message):
        Backbone(build_spec(data, tiny("qwen2_vl"), **settings))


def test_backbone_runs_no_remote_code(data, tiny_mllm, tmp_path, monkeypatch):
    directory = shutil.copytree(tiny_mllm, tmp_path / "backbone")
    (directory / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.A", "AutoModel": "own.B", "AutoTokenizer": ["own.C", "own.C"]}
    for path in (directory / "config.json", directory / "tokenizer_config.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": classes}))
    monkeypatch.setattr("builtins.input", lambda _: "y")
    Backbone(build_spec(data, directory))
    assert not (tmp_path / "ran").exists()


def test_backbone_skips_vision_tower_without_image(data, tiny):
    def list_called_modules(spec):
        names = set()
        with torch.nn.modules.module.register_module_forward_hook(
            lambda module, *_: names.add(type(module).__name__)
        ):
            Backbone(spec).embed_samples([spec.build_sample_input(data.samples, 0)])
        return " ".join(names)

    spec = build_spec(data, tiny("smolvlm"))
    blind = dataclasses.replace(spec.config, image=None)
    assert "Vision" in list_called_modules(spec)
    assert "Vision" not in list_called_modules(dataclasses.replace(spec, config=blind))


@pytest.fixture
def four_gpus(monkeypatch):
    """The indices that were made current."""
    current = []
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    monkeypatch.setattr(torch.accelerator, "set_device_index", current.append)
    for name in torch_devices.RANK_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    return current


@pytest.mark.parametrize(
    ("environment", "index"),
    [
        ({}, 0),
        ({"LOCAL_RANK": "2"}, 2),
        ({"SLURM_LOCALID": "7"}, 3),
        ({"LOCAL_RANK": "0", "SLURM_LOCALID": "3"}, 0),
        ({"LOCAL_RANK": "-1"}, 0),
    ],
)
def test_select_device_gives_each_worker_one_gpu(four_gpus, monkeypatch, environment, index):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    device = torch_devices.select_device()
    with torch_devices.open_parallel_map(device, 1) as each:
        list(each(str, [0]))
    assert device == torch.device("cuda", index)
    assert four_gpus == ([index, index] if index else [])


def test_select_device_rejects_non_integer_rank(four_gpus, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "first")
    with pytest.raises(InputError, match="LOCAL_RANK is 'first'"):
        torch_devices.select_device()
