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
            made = f", from revision {revision[:10]} of its backbone" if revision else ""
            log.info(f"The token store {directory} is complete{made}.")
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
        costs, stored, truncated_counts = np.array(sizes).T
        _log_note_usage(spec, costs, truncated_counts)
        with get_store_lock(directory):
            store = _open_or_create_store(directory, backbone, samples, stored)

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
        assigned_text = format_count(assigned_count, backbone.noun)
        done_count = assigned_count - remaining_count
        name = f"Worker {worker.rank + 1} of {worker.workers}: " if worker != SINGLE_WORKER else ""
        action = f"Resuming after {done_count:,} of" if done_count else "Embedding"
        size = f"{compute_store_size(stored, store.manifest.width) / 1e6:,.1f} MB in {directory}"
        log.info(f"{name}{action} {assigned_text} on {backbone.device}: {size}")
        work = np.cumsum([costs[batch].sum() for batch in batches], dtype=int)
        with backbone.open_parallel_map(math.ceil(costs.sum() / backbone.batch_tokens)) as map_jobs:
            counts = map_jobs(lambda batch: _embed_batch(batch, samples, backbone, store), batches)
            _report_progress(counts, remaining_count, noun, work)
    store = TokenStore(directory)
    if unwritten := store.count_unwritten_samples():
        log.info(
            f"This worker is done, and {unwritten:,} {noun}s are left to the others. If they have "
            "other work, add --alone."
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
    elif (counts := truncated_counts).any():
        log.warning(
            f"embed.note_tokens={spec.config.note_tokens} truncates or omits {counts.sum():,} "
            f"notes in the prompts of {np.count_nonzero(counts):,} of {len(costs):,} windows."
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
            log.warning(f"The index of {directory} is corrupt, and is written again.")
        return TokenStore.create(
            directory,
            lengths,
            backbone.shared_tokens,
            fingerprint=backbone.spec.compute_fingerprint(samples),
            backbone=backbone.spec.config.backbone,
            release=backbone.release,
        )
    if store.manifest.release.digest != backbone.release.digest:
        raise InputError(f"another worker began {directory} with another release of the backbone")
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
    counts: Iterator[int], total: int, noun: str, work: Int[np.ndarray, " batches"]
) -> None:
    """Shows progress as batches finish. `work` is their cumulative cost."""
    started = time.monotonic()
    announced = False
    with create_progress_bar(total=total, unit=noun, delay=1) as progress:
        for done, count in zip(work, counts, strict=True):
            progress.update(count)
            elapsed = time.monotonic() - started
            if elapsed > 5 and not announced:
                announced = True
                progress.clear()
                length = format_duration(elapsed * work[-1] / done, 1, 2)
                log.info(f"This will take about {length}.")


class TokenExtractor:
    """The core's `Extractor`. It loads the backbone on first use, and keeps it."""

    def __init__(self, spec: Spec, backbone_directory: str | None = None) -> None:
        self._spec = spec
        self._backbone_directory = backbone_directory
        self._backbone: LanguageModel | None = None

    def extract_tokens(self, inputs: WindowSet | Texts, directory: Path) -> TokenStore:
        return extract_tokens(self._spec, inputs, directory, self._get_backbone)

    def decode_notes(self, notes: list[str]) -> str:
        return str(cast(Any, self._get_backbone(self._spec)).decode_notes(notes))

    def _get_backbone(self, store_spec: Spec) -> "LanguageModel":
        """A run's release takes precedence over that of an unfinished store."""
        if self._backbone is None:
            spec = self._spec if self._spec.release else store_spec
            self._backbone = load_backbone(spec, self._backbone_directory)
        return self._backbone
