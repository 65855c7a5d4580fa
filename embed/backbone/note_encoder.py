"""One vector for each note, from the feed-forward activations of the first layers.

Those activations are sparse and specific to words and phrases, which suits a linear regression.
Each sentence is read alone, so a note of any length is read whole, at a cost linear in it.
"""

import re
import threading
from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float

from embed.backbone.language import InputSize, LanguageModel
from embed.grouping import group_by_length
from mmists_jax.embeddings.spec import NoteSpec
from mmists_jax.embeddings.store import States

MAX_CHUNK_TOKEN_COUNT = 128
# A batch of notes fills up to this many forward passes, so that its sentences group by length.
PASSES_PER_BATCH = 8
_SENTENCE_END = re.compile(r"(?<=[.!?]) |(?<=[\u3002\uff01\uff1f])")


class _ActivationRecorder(torch.nn.Module):
    """Replaces a layer's down projection. The last layer's output is unused, so it is skipped."""

    def __init__(self, projection: torch.nn.Linear, is_last: bool) -> None:
        super().__init__()
        self.projection = projection
        self.is_last = is_last
        self.recorded = threading.local()

    def forward(self, activations: Float[torch.Tensor, "batch length units"]) -> torch.Tensor:
        self.recorded.activations = activations
        return activations.new_zeros(()) if self.is_last else self.projection(activations)


class NoteEncoder(LanguageModel):
    """Embeds each note as one vector, for the note correction."""

    noun = "note"

    def __init__(self, spec: NoteSpec, directory: str | None = None) -> None:
        super().__init__(spec, directory)
        layers = self._language.layers
        self._recorders = []
        for layer in layers:
            layer.mlp.down_proj = _ActivationRecorder(layer.mlp.down_proj, layer is layers[-1])
            self._recorders.append(layer.mlp.down_proj)
        width = sum(recorder.projection.in_features for recorder in self._recorders)
        self.shared_tokens = np.empty((0, width), np.float32)

    @property
    def batch_tokens(self) -> int:
        """The token count of a batch of notes, which takes several forward passes."""
        return PASSES_PER_BATCH * super().batch_tokens

    def split_note(self, text: str) -> list[tuple[int, ...]]:
        """The token ids of each sentence. A long one is cut into chunks of about equal length."""
        sentences = list(filter(None, _SENTENCE_END.split(" ".join(text.split())))) or [""]
        chunks = []
        for ids in self._chat.tokenize_text([f" {sentence}" for sentence in sentences]):
            size = -(-len(ids) // -(-len(ids) // MAX_CHUNK_TOKEN_COUNT))
            chunks += [tuple(ids[start : start + size]) for start in range(0, len(ids), size)]
        return chunks

    def measure_input(self, sample_input: str) -> InputSize:
        """Returns the note's token count as its cost. A note takes one row of the store."""
        return InputSize(sum(map(len, self.split_note(sample_input))), 1)

    def embed_samples(self, sample_inputs: Sequence[str]) -> list[States]:
        """Returns a weighted mean of each note's sentences. A repeated sentence runs once."""
        notes = [self.split_note(text) for text in sample_inputs]
        chunks = list(dict.fromkeys(chunk for note in notes for chunk in note))
        lengths = np.array(list(map(len, chunks)))
        index = {c: i for i, c in enumerate(chunks)}
        means = np.empty((len(chunks), self.shared_tokens.shape[1]), np.float32)
        for batch in group_by_length(lengths, super().batch_tokens):
            means[batch] = self._average_activations([list(chunks[i]) for i in batch])
        vectors = []
        for note in notes:
            rows = [index[chunk] for chunk in note]
            # The square root keeps long sentences from dominating the mean.
            vector = np.average(means[rows], axis=0, weights=np.sqrt(lengths[rows]))
            vectors.append(States(vector[None], np.zeros(1)))
        return vectors

    def _average_activations(self, chunks: list[list[int]]) -> Float[np.ndarray, "chunks width"]:
        with torch.inference_mode():
            inputs = self._embed_ids(chunks)
            self._run_layers(inputs)
            lengths = torch.tensor([[len(chunk)] for chunk in chunks], device=self.device)
            weights = (torch.arange(inputs.shape[1], device=self.device) < lengths) / lengths
            means = []
            for recorder in self._recorders:
                values = recorder.recorded.activations.float()
                # A signed root keeps a few large activations from dominating.
                means.append(weights[:, None] @ values.abs().sqrt_().copysign_(values))
            return np.asarray(torch.cat(means, dim=2)[:, 0].cpu().numpy())
