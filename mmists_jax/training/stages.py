"""Bringing a run to its end: its metadata, its training, and any refit."""

import contextlib
import hashlib
import logging
from pathlib import Path

import numpy as np

from mmists_jax.batching.layout import Layout
from mmists_jax.config import Config
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.samples import Samples
from mmists_jax.devices import run_on_primary_host
from mmists_jax.embeddings.scaling import TokenScaling
from mmists_jax.embeddings.store import NoteStore, TokenStore
from mmists_jax.evaluation.baselines import BaselineParameters
from mmists_jax.filesystem import lock_directory
from mmists_jax.prior.statistics import compute_variable_statistics
from mmists_jax.runs.directory import RunDirectory, RunMetadata
from mmists_jax.runs.trained_model import TrainedModel
from mmists_jax.training.loop import Trainer
from mmists_jax.training.note_stage import run_note_stage
from mmists_jax.training.refit import Refitter

log = logging.getLogger("mmists")

# A warm start keeps its parent's batch shapes, and so its compiled programs, if this many fit.
MIN_FITTING_FRACTION = 0.98


def train_run(
    config: Config,
    dataset: Dataset,
    store: TokenStore | None,
    run: RunDirectory,
    store_root: Path | None,
    parent: TrainedModel | None = None,
    layout: Layout | None = None,
) -> None:
    """Continues from wherever the run stopped. With `parent`, it starts from that one's weights."""
    metadata = _build_metadata(config, dataset, store, store_root, parent, layout)
    prior_weights = None if parent is None else parent.run.prior_weights
    with contextlib.ExitStack() as held:
        run_on_primary_host(lambda: held.enter_context(lock_directory(run.path)))
        run_on_primary_host(lambda: run.initialise_or_verify_run(config, metadata, prior_weights))
        run_on_primary_host(lambda: _write_digests(run, dataset, config.train.refit, parent))
        if config.train.epochs == 0:
            log.info(f"Saved the pretrained prior, with no training, in {run.path}.")
            return
        arguments = config, run.read_metadata()[1], dataset, _select_window_store(store), run
        trainer = Trainer(*arguments, None if parent is None else (parent.network, parent.weights))
        _run_stage(trainer, store if isinstance(store, NoteStore) else None)
        if config.train.refit:
            _run_stage(Refitter(*arguments, trainer))


def fit_layout(config: Config, samples: Samples, store: TokenStore | None) -> Layout:
    store = _select_window_store(store)
    tokens = 0 if store is None else int(store.get_lengths(np.arange(len(store))).max())
    return Layout.fit(samples, config.model, config.train.batch_size, tokens)


def _select_window_store(store: TokenStore | None) -> TokenStore | None:
    """The network reads windows' tokens only. With a note store, it trains as without the MLLM."""
    return None if isinstance(store, NoteStore) else store


def _run_stage(trainer: Trainer, note_store: NoteStore | None = None) -> None:
    trainer.run_training()
    if note_store is not None:
        run_note_stage(trainer, note_store)
    run_on_primary_host(lambda: trainer.run.unfinished.unlink(missing_ok=True))


def _build_metadata(
    config: Config,
    dataset: Dataset,
    store: TokenStore | None,
    store_root: Path | None,
    parent: TrainedModel | None,
    layout: Layout | None,
) -> RunMetadata:
    samples, task, statistics = dataset["train"], dataset.task, None
    if config.model.prior:
        rows = dataset.select_training_rows()
        statistics = compute_variable_statistics(rows, len(task.variables), task.history)
    layout, digest = layout or fit_layout(config, samples, store), None
    if parent is None:
        tokens, indices = _select_window_store(store), samples.windows["index"]
        token_scaling = None if tokens is None else TokenScaling.fit(tokens, indices)
    else:
        inherited = parent.metadata.layout
        is_fitting = inherited.can_hold(samples, config.model).mean() >= MIN_FITTING_FRACTION
        if is_fitting and config.train.batch_size == parent.config.train.batch_size:
            layout = inherited.model_copy(update={"tokens": max(layout.tokens, inherited.tokens)})
        token_scaling = parent.metadata.token_scaling
        digest = hashlib.sha256(np.asarray(parent.weights).tobytes()).hexdigest()
    return RunMetadata(
        data_digest=dataset.digest,
        task=task,
        notes=len(samples.table.notes) > 0 and config.embed.note_tokens > 0,
        layout=layout,
        token_scaling=token_scaling,
        release=None if store is None else store.manifest.release,
        store_root=None if store_root is None else str(store_root.resolve()),
        settings=config.get_forecasting_settings(),
        prior_statistics=statistics,
        baselines=BaselineParameters.fit(dataset["val"], task),
        end_time=None if task.cutoffs is None else samples.future.time.max(),
        initial_weights_digest=digest,
    )


def _write_digests(
    run: RunDirectory, dataset: Dataset, is_refit: bool, parent: TrainedModel | None
) -> None:
    digests = dataset.compute_training_digests(is_refit)
    inherited = None if parent is None else parent.run.read_training_digests()
    if inherited is not None:
        digests = np.union1d(digests, inherited)
    run.write_digests(digests, inherited if dataset.task.cutoffs is None else None)
