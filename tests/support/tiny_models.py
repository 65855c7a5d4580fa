"""Randomly initialised backbones of each family, with byte-level tokenizers."""

import json

import safetensors.torch
import tokenizers
import torch
import transformers


def build_template(opening, image, closing):
    return (
        opening + "{% for part in messages[0]['content'] %}"
        "{% if part['type'] == 'text' %}{{ part['text'] }}{% else %}" + image + "{% endif %}"
        "{% endfor %}{{ " + json.dumps(closing) + " }}"
    )


def build_byte_tokenizer(marks, chat_template):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    core.add_special_tokens(marks)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, chat_template=chat_template)


def write_json(path, content):
    path.write_text(json.dumps(content))


def save_smolvlm(directory):
    marks = ["|im_start|", "image", "fake_token_around_image", "global-img", "end_of_utterance"]
    opening = "<|im_start|>User:{{ ' ' if messages[0]['content'][0]['type'] == 'text' }}"
    chat = build_template(opening, "<image>", "<end_of_utterance>\nAssistant:")
    tokenizer = build_byte_tokenizer([f"<{mark}>" for mark in marks], chat)
    tokenizer.save_pretrained(directory)

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.Idefics3Config(
        vision_config=sizes | {"num_hidden_layers": 2, "image_size": 128, "patch_size": 16},
        text_config=sizes
        | {"model_type": "llama", "num_hidden_layers": 3, "num_key_value_heads": 1}
        | {"vocab_size": len(tokenizer), "pad_token_id": 0, "initializer_range": 0.2},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=0,
        scale_factor=4,
    )
    torch.manual_seed(0)
    transformers.Idefics3ForConditionalGeneration(config).save_pretrained(directory)
    pixels = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    write_json(directory / "preprocessor_config.json", pixels)
    return directory


def save_smolvlm2(directory):
    """The same weights as a `smolvlm` model, with the processor file that transformers 5 saves."""
    config = json.loads((save_smolvlm(directory) / "config.json").read_text())
    config["model_type"] = "smolvlm"
    config["vision_config"]["model_type"] = "smolvlm_vision"
    write_json(directory / "config.json", config)
    (directory / "preprocessor_config.json").unlink()
    pixels = {"image_mean": [0.2, 0.4, 0.6], "image_std": [0.3] * 3, "rescale_factor": 0.005}
    write_json(directory / "processor_config.json", {"image_processor": pixels})
    return directory


def save_qwen2_vl(directory):
    """Laid out as the published checkpoints are, which are older than transformers 5."""
    ids = ["vision_start", "vision_end", "image_pad", "video_pad"]
    tokenizer = build_byte_tokenizer([f"<|{mark}|>" for mark in ["im_start", "im_end", *ids]], None)
    tokenizer.save_pretrained(directory)
    chat = build_template(
        '{{ "<|im_start|>system\\nHelp.<|im_end|>\\n<|im_start|>user\\n" }}',
        "<|vision_start|><|image_pad|><|vision_end|>",
        "<|im_end|>\n<|im_start|>assistant\n",
    )
    write_json(directory / "chat_template.json", {"chat_template": chat})
    pixels = {"image_mean": [0.48, 0.46, 0.41], "image_std": [0.27, 0.26, 0.28]}
    write_json(directory / "preprocessor_config.json", pixels | {"min_pixels": 3136})

    vision = {"depth": 2, "embed_dim": 32, "num_heads": 2, "hidden_size": 32}
    config = {
        "model_type": "qwen2_vl",
        "architectures": ["Qwen2VLForConditionalGeneration"],
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 3,
        "max_window_layers": 3,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "vocab_size": len(tokenizer),
        "initializer_range": 0.2,
        # A low theta makes every axis of a position count, though each has so few frequencies.
        "rope_theta": 10.0,
        "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
        "sliding_window": 16,
        "use_sliding_window": False,
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        "vision_config": vision
        | {"in_chans": 3, "spatial_patch_size": 14, "initializer_range": 0.2},
    }
    for mark in ids:
        name = mark.removesuffix("_pad")
        config[f"{name}_token_id"] = tokenizer.convert_tokens_to_ids(f"<|{mark}|>")
    write_json(directory / "config.json", config)
    torch.manual_seed(0)
    model = transformers.Qwen2VLModel(transformers.AutoConfig.from_pretrained(directory))
    weights = {
        name.replace("language_model.", "model."): value.bfloat16()
        for name, value in model.state_dict().items()
    }
    files = {name: f"{name.partition('.')[0]}-shard.safetensors" for name in weights}
    for file in set(files.values()):
        shard = {name: value for name, value in weights.items() if files[name] == file}
        safetensors.torch.save_file(shard, directory / file, {"format": "pt"})
    write_json(directory / "model.safetensors.index.json", {"metadata": {}, "weight_map": files})
    return directory
