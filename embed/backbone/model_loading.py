"""Loading a backbone from its directory, truncated after the last layer that is stored."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import torch
import transformers

from embed.backbone.qwen2_vl import Qwen2VL
from embed.backbone.smolvlm import SmolVLM
from embed.backbone.torch_devices import get_precision_options
from embed.backbone.vision import Vision
from mmists_jax.embeddings.spec import Spec
from mmists_jax.errors import InputError, format_names

# By the `model_type` of config.json.
FAMILIES: dict[str, type[Vision]] = {"idefics3": SmolVLM, "smolvlm": SmolVLM, "qwen2_vl": Qwen2VL}


class Parts(NamedTuple):
    """The components of a loaded backbone."""

    tokenizer: Any
    language: Any
    vision: Vision | None  # None where no image is shown


def load_parts(spec: Spec, directory: Path, device: torch.device) -> Parts:
    """Loads the backbone in `directory` onto `device`, with only the layers that `spec` uses.

    Raises `InputError` if its files are incomplete or its architecture is unsupported.
    """
    try:
        with _silence_transformers():
            return _read_parts(spec, directory, device)
    except (OSError, json.JSONDecodeError, safetensors.SafetensorError) as error:
        raise InputError(f"backbone {spec.config.backbone!r} is incomplete: {error}") from None


@contextlib.contextmanager
def _silence_transformers() -> Iterator[None]:
    """Hides its progress bar, and its report of the layers that were left out on purpose."""
    verbosity = transformers.logging.get_verbosity()
    has_progress_bar = transformers.logging.is_progress_bar_enabled()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        if has_progress_bar:
            transformers.logging.enable_progress_bar()


def _read_parts(spec: Spec, directory: Path, device: torch.device) -> Parts:
    setting = spec.layer_setting
    name = spec.config.backbone
    layer = getattr(spec.config, setting)
    architecture = json.loads((directory / "config.json").read_bytes()).get("model_type")
    if not (family := FAMILIES.get(architecture)):
        raise InputError(
            f"backbone {name!r} is a {architecture!r} model; the supported architectures "
            f"are {', '.join(FAMILIES)}"
        )
    config = transformers.AutoConfig.from_pretrained(directory, trust_remote_code=False)
    text = config.text_config
    depth = text.num_hidden_layers
    if layer > depth:
        raise InputError(f"embed.{setting} is {layer}, but {name!r} has {depth} layers")
    token_side = family.get_token_side(config)
    if spec.image_side and spec.config.image_size % token_side:
        raise InputError(f"embed.image_size must be a multiple of {token_side} for {name!r}")

    tower = config.vision_config
    field = family.depth_field
    if limit := spec.config.vision_layers if spec.image_side else 1:
        setattr(tower, field, min(limit, getattr(tower, field)))
    text.num_hidden_layers = layer
    if getattr(text, "layer_types", None):
        text.layer_types = text.layer_types[:layer]  # the cache has an entry for each
    model, report = transformers.AutoModel.from_pretrained(
        directory,
        config=config,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **get_precision_options(spec.config.precision, device),
    )
    # transformers would silently initialise missing weights at random.
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"backbone {name!r} lacks the weights {format_names(missing, 3)}")
    language = model.get_decoder().to(device)
    if layer < depth:
        language.norm = torch.nn.Identity()  # the final norm applies only to the last layer
    vision = family(model.to(device), directory, spec.image_side) if spec.image_side else None
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    # A tokenizer does not read this file, in which a processor keeps the template for images.
    if (path := directory / "chat_template.json").exists():
        tokenizer.chat_template = json.loads(path.read_bytes()).get("chat_template")
    return Parts(tokenizer, language, vision)
