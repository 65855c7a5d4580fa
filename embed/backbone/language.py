"""A backbone's language model, run on top of the cache of the text that all inputs share."""

import abc
import copy
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int

from embed.backbone import model_loading, torch_devices, weight_files
from embed.backbone.chat import Chat
from embed.backbone.vision import Positions
from mmists_jax.embeddings.spec import Spec
from mmists_jax.embeddings.store import States


class InputSize(NamedTuple):
    """What one input costs to embed and to store."""

    cost: int  # in text tokens
    stored_count: int  # of rows in the store
    truncated_note_count: int = 0  # the notes that `embed.note_tokens` truncates or omits


class LanguageModel(abc.ABC):
    """A frozen backbone, loaded on this worker's device.

    A subclass defines how one kind of input becomes stored tokens. Threads may call `embed_samples`
    concurrently.
    """

    noun: str  # what a store's samples are
    shared_tokens: Float[np.ndarray, "tokens width"]  # stored once, as they lead every sample

    def __init__(self, spec: Spec, directory: str | None = None) -> None:
        """`directory` holds a local copy of the spec's backbone."""
        self.spec: Any = spec
        name = directory or spec.config.backbone
        revision = spec.config.revision
        self.directory, self.release = weight_files.locate_backbone(name, revision, spec.release)
        self.device = torch_devices.select_device()
        self.open_parallel_map = functools.partial(torch_devices.open_parallel_map, self.device)
        parts = model_loading.load_parts(spec, self.directory, self.device)
        self.tokenizer, self._language, self._vision = parts
        self._chat = Chat(spec, self.tokenizer, self._vision)
        with torch.inference_mode():
            fixed = self._language(self._to_tensor([self._chat.fixed_ids]), use_cache=True)
        # The cache is accessed by position, because its name varies between transformers releases.
        self._fixed_states = fixed[0][0].float().cpu().numpy()
        self._fixed_cache = fixed[1]

    @property
    def batch_tokens(self) -> int:
        """The token count per batch that saturates the device."""
        return 2048 if self.device.type == "cpu" else 16384

    @abc.abstractmethod
    def measure_input(self, sample_input: Any) -> InputSize:
        """Returns the size of a result of `spec.build_sample_input`, without running the model."""

    @abc.abstractmethod
    def embed_samples(self, sample_inputs: Sequence[Any]) -> list[States]:
        """Runs one batch, and returns the tokens to store for each input, in order."""

    def _embed_ids(self, ids: Sequence[list[int]]) -> Float[torch.Tensor, "batch length width"]:
        longest = max(map(len, ids))
        # Padding follows the text, where causal attention cannot see it, so it needs no mask.
        padded = [row + row[-1:] * (longest - len(row)) for row in ids]
        return self._language.get_input_embeddings()(self._to_tensor(padded))

    def _run_layers(
        self, inputs: Float[torch.Tensor, "batch length width"], positions: Positions | None = None
    ) -> Float[torch.Tensor, "batch length width"]:
        cache = copy.deepcopy(self._fixed_cache)  # a forward pass adds to its cache
        cache.batch_repeat_interleave(len(inputs))
        return self._language(None, None, positions, cache, inputs_embeds=inputs, use_cache=True)[0]

    def _to_tensor(self, ids: list[list[int]]) -> Int[torch.Tensor, "batch length"]:
        return torch.as_tensor(ids, device=self.device)
