"""Writing a token store, and resuming an interrupted one."""

import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from jaxtyping import Int

from embed.grouping import group_by_length
from embed.workers import Worker, get_store_lock
from mmists_jax.data.durations import format_duration
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.spec import Spec
from mmists_jax.embeddings.store import Texts, TokenStore, UnusableStoreError, compute_store_size
from mmists_jax.errors import InputError, format_count
from mmists_jax.runtime.progress import create_progress_bar

if TYPE_CHECKING:
    from embed.backbone import LanguageModel

log = logging.getLogger("mmists")

# Workers divide the samples in shards of this many tokens, independent of their batch sizes.
SHARD_TOKEN_COUNT = 16384
SINGLE_WORKER = Worker()


def load_backbone(spec: Spec, directory: str | None = None) -> "LanguageModel":
    """Loads the model that writes the store of `spec`, from `directory` if that is given."""
    from embed import backbone  # torch takes seconds to import, and may be absent

    model_types: dict[str, Any] = {"notes": backbone.NoteEncoder, "fusion": backbone.Backbone}
    return model_types[spec.mode](spec, directory)


def extract_tokens(
    spec: Spec,
    samples: WindowSet | Texts,
    directory: Path,
    load: Callable[[Spec], "LanguageModel"] = load_backbone,
    worker: Worker = SINGLE_WORKER,
) -> TokenStore:
    """Writes the worker's shards to `directory`. Calls `load` only if the store is incomplete."""
    with contextlib.suppress(UnusableStoreError):
        store = TokenStore(directory)
        # A complete store needs no lock, so many runs can share it, even if it is read-only.
        if not store.count_unwritten_samples() and not len(store.find_missing_samples()):
            revision = store.manifest.release.revision
            revision_text = f", from revision {revision[:10]} of its backbone" if revision else ""
            log.info(f"The token store {directory} is complete{revision_text}.")
            return store
        spec = dataclasses.replace(spec, release=store.manifest.release)
    with worker.lock_shard(directory):
        backbone = load(spec)
        indices = create_progress_bar(
            iterable=range(len(samples)), desc="prompts", leave=False, delay=2
        )
        sizes = [
            backbone.measure_input(backbone.spec.build_sample_input(samples, i)) for i in indices
        ]
        costs, stored_counts, truncated_counts = np.array(sizes).T
        _log_note_usage(spec, costs, truncated_counts)
        with get_store_lock(directory):
            store = _open_or_create_store(directory, backbone, samples, stored_counts)

        # Batches do not depend on the worker count, and an incomplete one is recomputed entirely.
        # A resumed or distributed extraction is therefore bit-identical to an uninterrupted one.
        assigned = [
            shard[batch]
            for shard in group_by_length(costs, SHARD_TOKEN_COUNT)[worker.rank :: worker.workers]
            for batch in group_by_length(costs[shard], backbone.batch_tokens)
        ]
        batches = [batch for batch in assigned if len(store.find_missing_samples(batch))]
        assigned_count = sum(map(len, assigned))
        remaining_count = sum(map(len, batches))
        noun = backbone.noun
        assigned_text = format_count(assigned_count, noun)
        done_count = assigned_count - remaining_count
        name = f"Worker {worker.rank + 1} of {worker.workers}: " if worker != SINGLE_WORKER else ""
        action = f"Resuming after {done_count:,} of" if done_count else "Embedding"
        byte_count = compute_store_size(stored_counts, store.manifest.width)
        size = f"{byte_count / 1e6:,.1f} MB in {directory}"
        log.info(f"{name}{action} {assigned_text} on {backbone.device}: {size}")
        cumulative_costs = np.cumsum([costs[batch].sum() for batch in batches], dtype=int)
        with backbone.open_parallel_map(math.ceil(costs.sum() / backbone.batch_tokens)) as map_jobs:
            counts = map_jobs(lambda batch: _embed_batch(batch, samples, backbone, store), batches)
            _report_progress(counts, remaining_count, noun, cumulative_costs)
    store = TokenStore(directory)
    if unwritten := store.count_unwritten_samples():
        log.info(
            f"This worker has finished, and {unwritten:,} {noun}s are assigned to other workers. "
            "If those do not extract this store, add --alone."
        )
    else:
        log.info(f"Embedded {format_count(remaining_count, noun)}.")
    return store


def _log_note_usage(
    spec: Spec, costs: Int[np.ndarray, " samples"], truncated_counts: Int[np.ndarray, " samples"]
) -> None:
    if spec.mode == "notes":
        log.info(
            f"Every note is read whole: {costs.sum():,} tokens, and {costs.max():,} in the longest."
        )
    elif truncated_counts.any():
        window_count = np.count_nonzero(truncated_counts)
        log.warning(
            f"embed.note_tokens={spec.config.note_tokens} truncates or omits "
            f"{truncated_counts.sum():,} notes in the prompts of {window_count:,} of "
            f"{len(costs):,} windows."
        )


def _open_or_create_store(
    directory: Path,
    backbone: "LanguageModel",
    samples: WindowSet | Texts,
    lengths: Int[np.ndarray, " samples"],
) -> TokenStore:
    try:
        store = TokenStore(directory)
    except UnusableStoreError:
        if (directory / "manifest.json").exists():
            log.warning(f"The index of {directory} is corrupt, so it is rebuilt.")
        return TokenStore.create(
            directory,
            lengths,
            backbone.shared_tokens,
            fingerprint=backbone.spec.compute_fingerprint(samples),
            backbone=backbone.spec.config.backbone,
            release=backbone.release,
        )
    if store.manifest.release.digest != backbone.release.digest:
        raise InputError(f"another worker created {directory} with another release of the backbone")
    return store


def _embed_batch(
    batch: Int[np.ndarray, " batch"],
    samples: WindowSet | Texts,
    backbone: "LanguageModel",
    store: TokenStore,
) -> int:
    sample_inputs = [backbone.spec.build_sample_input(samples, index) for index in batch]
    embedded = backbone.embed_samples(sample_inputs)
    with get_store_lock(store.directory):
        for index, states in zip(batch, embedded, strict=True):
            store.write_sample(index, states)
    return len(batch)


def _report_progress(
    counts: Iterator[int], total: int, noun: str, cumulative_costs: Int[np.ndarray, " batches"]
) -> None:
    """Shows progress as batches finish. `cumulative_costs` is their cumulative cost."""
    start_time = time.monotonic()
    has_logged_estimate = False
    with create_progress_bar(total=total, unit=noun, delay=1) as progress:
        for completed_cost, count in zip(cumulative_costs, counts, strict=True):
            progress.update(count)
            elapsed = time.monotonic() - start_time
            if elapsed > 5 and not has_logged_estimate:
                has_logged_estimate = True
                progress.clear()
                length = format_duration(elapsed * cumulative_costs[-1] / completed_cost, 1, 2)
                log.info(f"This will take about {length}.")


class TokenExtractor:
    """The core's `Extractor`. It loads the backbone on first use, and keeps it."""

    def __init__(self, spec: Spec, backbone_directory: str | None = None) -> None:
        self._spec = spec
        self._backbone_directory = backbone_directory
        self._backbone: LanguageModel | None = None

    def extract_tokens(self, inputs: WindowSet | Texts, directory: Path) -> TokenStore:
        """Completes the store of `inputs` in `directory`, and returns it."""
        return extract_tokens(self._spec, inputs, directory, self._get_backbone)

    def decode_notes(self, notes: list[str]) -> str:
        """Returns the text of `notes` that fits in a window's prompt."""
        return str(cast(Any, self._get_backbone(self._spec)).decode_notes(notes))

    def _get_backbone(self, store_spec: Spec) -> "LanguageModel":
        """A run's release takes precedence over that of an unfinished store."""
        if self._backbone is None:
            spec = self._spec if self._spec.release else store_spec
            self._backbone = load_backbone(spec, self._backbone_directory)
        return self._backbone
