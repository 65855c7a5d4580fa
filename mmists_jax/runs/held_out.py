"""The windows that a run is scored on, and the weights for which those are held out."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Bool

from mmists_jax.config import DataConfig
from mmists_jax.data.dataset import Dataset, find_trained_windows
from mmists_jax.data.overlap import RowMatcher, find_last_known_times
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.readers import MllmStores
from mmists_jax.errors import InputError
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.io.reading import InputTables
from mmists_jax.preprocessing.dataset_builder import load_for_task
from mmists_jax.runs.run import Run
from mmists_jax.runs.table_settings import check_note_use, resolve_data_config

log = logging.getLogger("mmists")


class ScoredData(NamedTuple):
    """Windows to score, with the run as it was before it trained on any of them."""

    run: Run
    dataset: Dataset
    split: str
    samples: WindowSet
    stores: MllmStores
    trained_sample_count: int = 0  # the split's windows that were left out as training data

    def build_pipeline(self) -> Pipeline:
        """Returns the pipeline that forecasts these windows."""
        return self.run.build_pipeline(self.stores)


def load_scored_data(
    run: Run,
    store_root: Path | None,
    training_dataset: Dataset | None,
    tables: InputTables,
    split: str,
    mllm: bool,
    options: Mapping[str, Any],
) -> ScoredData:
    """Returns one split of `tables`, or of the run's own data if none is given.

    Args:
        training_dataset: The run's own data, if they are still in memory.
    """
    config = resolve_data_config(run.config, tables.table, options)
    mllm = mllm and run.config.model.mllm
    if tables.is_empty:
        dataset = (not options and training_dataset) or _load_training_dataset(run, config)
        if dataset.digest != run.metadata.data_digest:
            raise InputError(
                f"{config.path or config.benchmark} has changed since the run was trained, so "
                "its splits may have too; to score it regardless, name it with --data"
            )
    else:
        if training_dataset is None and split != "train":
            training_dataset = _find_training_dataset(run)
        matcher = _build_row_matcher(run, training_dataset)
        dataset = _load_other_dataset(run, config, tables, split, mllm, matcher)
    samples = select_split(dataset, split)
    is_training_data = dataset.digest == run.metadata.data_digest
    # The refit trained on every id's rows, and a revised copy of them would go unrecognised.
    if is_training_data or (run.task.cutoffs is None and split in ("val", "test")):
        run = run.drop_refit()
    if is_training_data and split == "all":
        run, samples = _select_unseen_samples(
            run, samples, split, lambda _: dataset.match_training_rows
        )
    elif not is_training_data and split != "train":
        if training_dataset is None and run.snapshot.parse_training_digests(run.is_refit) is None:
            log.warning(
                "The run keeps no digests of its training rows, and its data are gone or changed. "
                "Any of those rows in this table may be scored too; train again to leave them out."
            )
        build_matcher = functools.partial(_build_row_matcher, training_dataset=training_dataset)
        run, samples = _select_unseen_samples(run, samples, split, build_matcher)
    # `extract` cannot make a warm start's store, as that has the scaling of another table.
    may_extract = not tables.is_empty or run.metadata.initial_weights_digest is not None
    stores = run.open_stores(dataset.samples, store_root, may_extract) if mllm else MllmStores()
    return ScoredData(run, dataset, split, samples, stores, len(dataset[split]) - len(samples))


def select_split(dataset: Dataset, split: str) -> WindowSet:
    """Returns the split's windows, or raises `InputError` if they have no target."""
    samples = dataset[split]
    if not samples.count_rows("queries").any():
        advice = "" if split == "all" else "; try --split all"
        raise InputError(f"the {split} split of this data has no targets{advice}")
    return samples


def _load_training_dataset(run: Run, config: DataConfig) -> Dataset:
    digests = run.snapshot.parse_inherited_digests()
    return load_for_task(config, run.task, InputTables(), inherited_digests=digests)


def _load_other_dataset(
    run: Run,
    config: DataConfig,
    tables: InputTables,
    split: str,
    mllm: bool,
    matcher: RowMatcher,
) -> Dataset:
    has_notes = tables.notes is not None or config.notes is not None
    brings_own_notes = config.benchmark and not has_notes
    if not brings_own_notes and not check_note_use(run.metadata.notes, has_notes, mllm):
        tables = dataclasses.replace(tables, uses_notes=False)
    digests = run.snapshot.parse_inherited_digests()
    dataset = load_for_task(config, run.task, tables, split != "all", matcher, digests)
    # A benchmark's protocol draws a different split for different records.
    if config.benchmark and split != "all" and dataset.digest != run.metadata.data_digest:
        raise InputError(
            f"these are not the {config.benchmark} files that the run learned from, so "
            f"their {split} split may hold its training records; pass --split all"
        )
    return dataset


def _find_training_dataset(run: Run) -> Dataset | None:
    """The run's own data, if their files are still there and unchanged."""
    if run.config.data.path is None:
        return None
    log.info("Reading the run's own data, to recognise its training rows.")
    with contextlib.suppress(InputError):
        dataset = _load_training_dataset(run, run.config.data)
        if dataset.digest == run.metadata.data_digest:
            return dataset
    return None


def _build_row_matcher(run: Run, training_dataset: Dataset | None) -> RowMatcher:
    """Matches rows against the run's digests and its training data, as far as it has either."""
    matchers: list[RowMatcher] = [lambda table: np.full(len(table.ids), -np.inf)]
    if (digests := run.snapshot.parse_training_digests(run.is_refit)) is not None:
        matchers.append(functools.partial(find_last_known_times, digests=digests))
    if training_dataset is not None:
        match_rows = training_dataset.match_training_rows
        matchers.append(functools.partial(match_rows, is_refit=run.is_refit))
    return lambda table: np.max([match(table) for match in matchers], axis=0)


def _select_unseen_samples(
    run: Run, samples: WindowSet, split: str, build_matcher: Callable[[Run], RowMatcher]
) -> tuple[Run, WindowSet]:
    """Leaves out the windows whose targets the run trained on.

    If a refit trained on all of them, the run is returned as it was before the refit.
    """
    is_trained = _mark_trained_windows(run, samples, split, build_matcher(run))
    unseen = samples[~is_trained]
    if not unseen.count_rows("queries").any():
        if run.is_refit:
            return _select_unseen_samples(run.drop_refit(), samples, split, build_matcher)
        raise InputError(
            f"the run trained on the targets of all {is_trained.sum():,} windows of this data; "
            "give later rows or other ids, or pass --split train to score them regardless"
        )
    _warn_of_unrecognised_rows(run, samples, is_trained)
    if is_trained.any():
        log.warning(
            f"Left out {is_trained.sum():,} of {len(samples):,} windows, as the run trained on "
            "their targets; --split train scores those."
        )
    return run, unseen


def _mark_trained_windows(
    run: Run, samples: WindowSet, split: str, match_rows: RowMatcher
) -> Bool[np.ndarray, " samples"]:
    is_trained = find_trained_windows(samples, run.task, match_rows, run.is_refit)
    first_target = samples.get_first_target_times()
    if (inherited := run.snapshot.parse_inherited_digests()) is not None:
        last_time = find_last_known_times(samples.table, inherited)
        is_trained |= first_target <= last_time[samples.windows["record"]]
    if run.is_refit and run.metadata.end_time is not None and split != "all":
        # The test split's dates protect it no longer, and revised values go unrecognised.
        is_trained |= first_target <= run.metadata.end_time
    return is_trained


def _warn_of_unrecognised_rows(
    run: Run, samples: WindowSet, is_trained: Bool[np.ndarray, " samples"]
) -> None:
    task = run.task
    if task.cutoffs is not None:
        end_time = (run.is_refit and run.metadata.end_time) or task.cutoffs[0]
        is_early = samples.windows["origin"] + task.horizon < end_time
        if early_count := (is_early & ~is_trained).sum():
            log.warning(
                f"{early_count:,} scored windows are not recognised as training rows, but lie "
                "before the end of the training period, so they do not test later dates."
            )
    elif run.is_refit and not is_trained.any():
        log.warning(
            "No row of this table is recognised as one that the refit trained on. If it is a "
            "revised copy of the run's data, these scores are of training rows."
        )
