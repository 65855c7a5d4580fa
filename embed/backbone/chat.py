"""Token ids: the fixed text, then a sample's image, notes and statistics, as one turn of a chat."""

from typing import Any, NamedTuple

import numpy as np

from embed.backbone.vision import Vision
from mmists_jax.embeddings.spec import SampleInput, Spec
from mmists_jax.errors import InputError

_CONTENT = "\0content\0"


class Prompt(NamedTuple):
    """A sample's token ids after the fixed text, and the span that each stored token averages."""

    ids: list[int]
    spans: list[tuple[int, int]]
    ages: np.ndarray
    truncated_note_count: int


class Chat:
    """Tokenizes prompts in the backbone's chat template.

    `fixed_ids` are the leading token ids, which all samples share.
    """

    def __init__(self, spec: Spec, tokenizer: Any, vision: Vision | None) -> None:
        self._config = spec.config
        self.tokenizer = tokenizer
        opening, closing = self._split_template()
        self._closing_ids = self._tokenize_template(closing)
        self._image_tokens = 0
        self._image_ids = []
        image_opening = []
        if vision:
            image_opening = self._tokenize_template(vision.opening)
            image_closing = self._tokenize_template(vision.closing)
            self._image_tokens = vision.tokens
            self._image_ids = [vision.token] * vision.tokens + image_closing
        marks = opening.rstrip(" ")
        opening_ids = self._tokenize_template(marks)
        # A trailing space is tokenized with the next word, and is dropped if there is no text.
        text = spec.fixed_text and opening[len(marks) :] + spec.fixed_text
        # Plain text is tokenized last, so threads never have to switch the tokenizer's mode.
        self.fixed_ids = opening_ids + self.tokenize_text([text])[0] + image_opening

    def build_prompt(self, sample_input: SampleInput) -> Prompt:
        """Returns the token ids that follow `fixed_ids`: the image, notes and statistics."""
        ids = [*self._image_ids]
        spans = [(i, i + 1) for i in range(self._image_tokens)]
        notes, truncated_note_count = self.fit_notes(sample_input.notes)
        age = [np.nan] * len(ids)
        note_ages = sample_input.note_ages[len(sample_input.notes) - len(notes) :]
        lines = notes + self.tokenize_text(sample_input.statistics)
        line_ages = note_ages + [np.nan] * len(sample_input.statistics)
        for line, line_age in zip(lines, line_ages, strict=True):
            spans.append((len(ids), len(ids) + len(line)))
            ids += line
            age += [line_age] * len(line)
        ids += self._closing_ids
        age += [np.nan] * len(self._closing_ids)
        spans.append((len(ids) - 1, len(ids)))
        if self._config.tokens == "all":
            spans = [(i, i + 1) for i in range(len(ids))]
        return Prompt(
            ids, spans, np.array([age[start] for start, _ in spans]), truncated_note_count
        )

    def fit_notes(self, notes: list[str]) -> tuple[list[list[int]], int]:
        """The newest notes within `note_tokens`, oldest first, and how many are cut or omitted."""
        kept = []
        capacity = self._config.note_tokens
        for note in reversed(notes):
            if capacity <= 0:
                break
            ids = self.tokenize_text([note])[0]
            kept.append(ids[:capacity])
            capacity -= len(ids)
        return kept[::-1], len(notes) - len(kept) + (capacity < 0)

    def _split_template(self) -> tuple[str, str]:
        """The chat template's text before and after a user message."""
        turn = [{"role": "user", "content": [{"type": "text", "text": _CONTENT}]}]
        chat = self.tokenizer.chat_template and self.tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, tokenize=False
        )
        opening, _, closing = (chat or "").partition(_CONTENT)
        if not (opening and closing):
            raise InputError(
                f"backbone {self._config.backbone!r} has no chat template for a user's turn; "
                "choose its instruction-tuned release"
            )
        return opening, closing

    def _tokenize_template(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def tokenize_text(self, texts: list[str]) -> list[list[int]]:
        """Special tokens in user text are tokenized as ordinary text."""
        if not texts:
            return []
        encoded = self.tokenizer(texts, add_special_tokens=False, split_special_tokens=True)
        return list(encoded["input_ids"])
