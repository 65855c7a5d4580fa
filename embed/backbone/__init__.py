"""The frozen MLLM: the only package that imports torch and transformers."""

from mmists_jax.errors import InputError

try:
    from embed.backbone.forward import Backbone
    from embed.backbone.language import LanguageModel
    from embed.backbone.note_encoder import NoteEncoder
except ModuleNotFoundError as error:
    raise InputError(
        f"the MLLM needs {error.name}, which comes with the extra `mmists[embed]`; "
        "install that, or train and predict with --no-mllm"
    ) from None

__all__ = ["Backbone", "LanguageModel", "NoteEncoder"]
