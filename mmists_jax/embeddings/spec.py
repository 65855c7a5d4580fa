"""The inputs that determine a sample's tokens, and the fingerprint that identifies a store."""

import dataclasses
import hashlib
import json
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from mmists_jax.config import Config, EmbedConfig, MllmMode
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.embeddings import image, prompt
from mmists_jax.embeddings.release import Release, compute_directory_digest
from mmists_jax.embeddings.store import Texts
from mmists_jax.runtime.filesystem import get_cache_directory

# Increment this when the image, or the wording of notes or statistics, changes.
SPEC_VERSION = 1
# Increment this when the splitting or pooling of notes changes.
NOTE_SPEC_VERSION = 1
# Settings that are newer than store format 1, with the value that its stores were made with.
# At that value a setting is omitted from the fingerprint, so those stores are still found.
LATER_SETTINGS = {
    "image": "channels",
    "prompt": ("image", "data", "task", "statistics"),
    "precision": "auto",
    "vision_layers": None,
}
# Settings with no effect on the tokens of windows.
NOTE_SETTINGS = ("note_input", "note_layers")


class SampleInput(NamedTuple):
    """One sample's part of the MLLM's input, which follows the fixed text."""

    pixels: image.Pixels | None
    notes: list[str]
    note_ages: list[float]
    statistics: list[str]


@dataclasses.dataclass(frozen=True)
class EmbeddingSpec:
    """A store with the tokens of each window's prompt."""

    config: EmbedConfig
    description: str
    task: Task
    release: Release | None = None  # pins a trained run to the backbone that it was trained with
    mode: ClassVar[MllmMode] = "fusion"
    layer_setting: ClassVar[str] = "layer"  # the field of `config` with the last layer to run

    @property
    def fixed_text(self) -> str:
        """The text that starts every window's prompt."""
        return prompt.build_fixed_text(self.description, self.task, self.config)

    @property
    def image_side(self) -> int:
        """The image's side in pixels; 0 where there is no image."""
        if self.config.image is None:
            return 0
        return image.compute_canvas_side(len(self.task.variables), self.config.image_size)

    def select_inputs(self, samples: WindowSet) -> WindowSet:
        """Returns what the store has an entry for: every window."""
        return samples

    def build_sample_input(self, samples: WindowSet, index: int) -> SampleInput:
        """Returns the image, notes and statistics of the window at `index`."""
        config = self.config
        task = self.task
        history = samples[index : index + 1].gather_histories()
        notes = samples.gather_notes(index) if config.note_tokens else []
        pixels = config.image and image.draw_image(config.image, history, task, config.image_size)
        has_statistics = "statistics" in config.prompt
        statistics = prompt.format_statistics_lines(history, task, config) if has_statistics else []
        note_ages = [age for age, _ in notes]
        return SampleInput(pixels, prompt.format_note_lines(notes, task), note_ages, statistics)

    def compute_fingerprint(self, samples: WindowSet) -> str:
        """Returns a hash of the backbone, settings and data that determine the tokens."""
        fields = dataclasses.asdict(self.config).items()
        settings = dict(field for field in fields if field not in LATER_SETTINGS.items())
        settings = {name: settings[name] for name in settings if name not in NOTE_SETTINGS}
        settings["backbone"] = _identify_backbone(self.config, self.release)
        scaling = self.task.scaling
        # float32 hides the last-digit differences between machines.
        statistics = np.array([scaling.center, scaling.spread, scaling.gap], np.float32).tobytes()
        parts = SPEC_VERSION, settings, self.fixed_text, statistics, samples.digest
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def get_store_directory(self, samples: WindowSet, root: Path | None) -> Path:
        """Returns the directory of the windows' store, in `root` or else in the cache."""
        return _get_store_directory(self.compute_fingerprint(samples), root)


@dataclasses.dataclass(frozen=True)
class NoteSpec:
    """A store with one vector for each distinct note. It depends on no window, split or value."""

    config: EmbedConfig
    release: Release | None = None
    mode: ClassVar[MllmMode] = "notes"
    layer_setting: ClassVar[str] = "note_layers"
    fixed_text: ClassVar[str] = ""
    image_side: ClassVar[int] = 0

    def select_inputs(self, samples: WindowSet) -> Texts:
        """Returns what the store has an entry for: the table's distinct notes, sorted."""
        return np.unique(samples.table.notes.text)

    def build_sample_input(self, texts: Texts, index: int) -> str:
        """Returns the note at `index`."""
        return str(texts[index])

    def compute_fingerprint(self, texts: Texts) -> str:
        """Returns a hash of the backbone, settings and texts that determine the vectors."""
        config = self.config
        backbone = _identify_backbone(self.config, self.release)
        settings = (
            NOTE_SPEC_VERSION,
            backbone,
            config.revision,
            config.precision,
            config.note_layers,
        )
        return hashlib.sha256(json.dumps(["notes", settings, texts.tolist()]).encode()).hexdigest()

    def get_store_directory(self, texts: Texts, root: Path | None) -> Path:
        """Returns the directory of the notes' store, in `root` or else in the cache."""
        return _get_store_directory(self.compute_fingerprint(texts), root)


Spec = EmbeddingSpec | NoteSpec


def build_spec(config: Config, task: Task, has_notes: bool, release: Release | None = None) -> Spec:
    """Returns the spec of the store that `config` needs for a table with or without notes."""
    if config.embed.get_mllm_mode(has_notes) == "notes":
        return NoteSpec(config.embed, release)
    return EmbeddingSpec(config.embed, config.data.description, task, release)


def locate_store(spec: Spec, samples: WindowSet, root: Path | None) -> tuple[Any, Path]:
    """Returns what `spec` embeds of `samples`, windows or texts, and the directory of its store."""
    inputs: Any = spec.select_inputs(samples)
    return inputs, spec.get_store_directory(inputs, root)


def _identify_backbone(config: EmbedConfig, release: Release | None) -> str:
    """A directory is identified by its contents, and a hub model by its name."""
    if release is not None:
        return release.digest if release.revision is None else config.backbone
    is_directory = Path(config.backbone).is_dir()
    return compute_directory_digest(Path(config.backbone)) if is_directory else config.backbone


def _get_store_directory(fingerprint: str, root: Path | None) -> Path:
    return (root or get_cache_directory("stores")) / fingerprint[:20]
