"""The contents of run.json: fitting them to a data set, and reading any format of them."""

from pathlib import Path
from typing import Any

import numpy as np
import pydantic

from mmists_jax.config import Config, MllmMode
from mmists_jax.data.dataset import Dataset
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import Vector
from mmists_jax.data.task import Task
from mmists_jax.embeddings.readers import MllmStores
from mmists_jax.embeddings.release import Release
from mmists_jax.embeddings.token_scaling import TokenScaling
from mmists_jax.evaluation.baselines import BaselineParameters
from mmists_jax.models.mmists.batching.batcher import Batcher
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.priors.base import Prior
from mmists_jax.models.priors.fitted_prior import FittedPrior
from mmists_jax.models.priors.statistics import complete_statistics, compute_variable_statistics
from mmists_jax.models.priors.statistics_sources import TrainStatistics

FORMAT_VERSION = 3


class RunMetadata(pydantic.BaseModel, frozen=True):
    """All that a run knows before it trains. It holds no ids, rows or notes."""

    format_version: int = FORMAT_VERSION
    data_digest: str
    task: Task
    notes: bool  # whether it was trained with any
    mllm_mode: MllmMode
    layout: Layout
    token_scaling: TokenScaling | None
    release: Release | None
    store_root: str | None  # None for the default
    settings: dict[str, Any] = {}  # to notice an edit of config.yaml
    prior_statistics: Vector | None = None  # of the train split, with a row for each variable
    baselines: BaselineParameters | None = None  # None in run format 1
    end_time: float | None = None  # of the last target, in a split by time
    # Of the weights that a warm start continues: their digest, and their last target's time.
    initial_weights_digest: str | None = None
    initial_end_time: float | None = None

    def build_batcher(self, config: Config, prior: Prior | None) -> Batcher:
        """Returns the batcher that the run's weights were trained with."""
        prior_width = 0 if prior is None else prior.hidden_width
        return Batcher(self.task, config.model, self.layout, self.token_scaling, prior_width)

    def fit_prior(self, prior: Prior | None) -> FittedPrior | None:
        """Returns `prior` with the train split's statistics."""
        if prior is None or self.prior_statistics is None:
            return None
        return FittedPrior(prior, TrainStatistics(self.prior_statistics))


def fit_layout(config: Config, samples: WindowSet, stores: MllmStores) -> Layout:
    """Returns batch shapes that suit `samples`, and hold the longest prompt of the store."""
    store = stores.token_store
    token_count = 0 if store is None else int(store.get_lengths(np.arange(len(store))).max())
    return Layout.fit(samples, config.model, config.train.batch_size, token_count)


def fit_metadata(
    config: Config,
    dataset: Dataset,
    stores: MllmStores,
    store_root: Path | None,
    layout: Layout | None = None,
) -> RunMetadata:
    """Returns the metadata of a run from scratch. `layout` defaults to that of its train split."""
    samples = dataset["train"]
    task = dataset.task
    statistics = None
    if config.model.prior:
        rows = dataset.select_training_rows()
        statistics = compute_variable_statistics(rows, len(task.variables), task.history)
    else:  # only a prior reads beyond the window
        task = task.model_copy(update={"reads_whole_past": False})
    token_scaling = None
    if stores.token_store is not None:
        token_scaling = TokenScaling.fit(stores.token_store, samples.windows["index"])
    has_notes = len(samples.table.notes) > 0
    validation = dataset["val"]  # a warm start may have none
    return RunMetadata(
        data_digest=dataset.digest,
        task=task,
        notes=has_notes and config.embed.note_tokens > 0,
        mllm_mode=config.get_mllm_mode(has_notes),
        layout=layout or fit_layout(config, samples, stores),
        token_scaling=token_scaling,
        release=stores.release,
        store_root=None if store_root is None else str(store_root.resolve()),
        settings=config.get_forecasting_settings(),
        prior_statistics=statistics,
        baselines=BaselineParameters.fit(validation if len(validation) else samples, task),
        end_time=None if task.cutoffs is None else samples.target_rows.time.max(),
    )


def parse_metadata(fields: dict[str, Any], config: Config) -> RunMetadata:
    """Returns the metadata of any format up to FORMAT_VERSION, as the current one has it."""
    if fields["format_version"] == FORMAT_VERSION:
        return RunMetadata.model_validate(fields)
    metadata = RunMetadata.model_validate(
        fields | {"mllm_mode": config.get_mllm_mode(fields["notes"])}
    )
    update: dict[str, Any] = {}
    if "embed.note_input" in metadata.settings:  # the config's migration may have changed it
        update["settings"] = metadata.settings | {"embed.note_input": config.embed.note_input}
    if metadata.prior_statistics is not None:
        update["prior_statistics"] = complete_statistics(metadata.prior_statistics)
    if metadata.format_version == 1 and not config.data.benchmark:
        unscored = metadata.task.scaling.list_unscaled(metadata.task.variables)
        update["task"] = metadata.task.model_copy(update={"unscored_variables": unscored})
    return metadata.model_copy(update=update)
