"""The tokens of windows: each one's image, notes and statistics, after the fixed text."""

from collections.abc import Sequence

import numpy as np
import torch

from embed.backbone.chat import Prompt
from embed.backbone.language import InputSize, LanguageModel
from mmists_jax.embeddings.spec import EmbeddingSpec, SampleInput
from mmists_jax.embeddings.store import States

# An image token costs about as much as this many text tokens.
IMAGE_WEIGHT = 16


class Backbone(LanguageModel):
    """Embeds each window's prompt, for the fusion."""

    noun = "sample"

    def __init__(self, spec: EmbeddingSpec, directory: str | None = None) -> None:
        super().__init__(spec, directory)
        self.shared_tokens = self._fixed_states[: None if spec.config.tokens == "all" else 0]

    def build_prompt(self, sample_input: SampleInput) -> Prompt:
        """Returns the window's token ids, and the spans of them that are stored."""
        return self._chat.build_prompt(sample_input)

    def decode_notes(self, notes: list[str]) -> str:
        """Returns the text of `notes` that fits within `embed.note_tokens`."""
        return "".join(self.tokenizer.decode(line) for line in self._chat.fit_notes(notes)[0])

    def measure_input(self, sample_input: SampleInput) -> InputSize:
        """Returns the size of a window's prompt, without running the model."""
        prompt = self.build_prompt(sample_input)
        cost = len(prompt.ids) + IMAGE_WEIGHT * (self.spec.image_side // 64) ** 2
        return InputSize(cost, len(prompt.spans), prompt.truncated_note_count)

    def embed_samples(self, sample_inputs: Sequence[SampleInput]) -> list[States]:
        """Returns each window's hidden states, averaged over each span of its prompt."""
        prompts = [self.build_prompt(sample_input) for sample_input in sample_inputs]
        with torch.inference_mode():
            inputs = self._embed_ids([prompt.ids for prompt in prompts])
            positions = None
            if self._vision:
                # `stack` keeps the images' memory order, on which the tower's rounding depends.
                pixels = np.stack([e.pixels for e in sample_inputs if e.pixels is not None])
                inputs[:, : self._vision.tokens] = self._vision.embed_images(pixels)
                positions = self._vision.compute_positions(
                    len(self._chat.fixed_ids), *inputs.shape[:2]
                )
            states = self._run_layers(inputs, positions).float().cpu().numpy()
        return [
            States(np.stack([hidden[a:b].mean(axis=0) for a, b in prompt.spans]), prompt.ages)
            for hidden, prompt in zip(states, prompts, strict=True)
        ]
