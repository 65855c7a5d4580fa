"""The pretrained prior before it has seen any table."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from mmists_jax.config import Config, to_data_settings
from mmists_jax.embeddings.readers import MllmStores
from mmists_jax.errors import InputError
from mmists_jax.inference.assembly import build_zero_shot_pipeline
from mmists_jax.inference.prediction import PredictionInput
from mmists_jax.io.reading import InputTables, read_histories, read_source
from mmists_jax.models.priors.architectures import load_prior
from mmists_jax.models.priors.base import Prior
from mmists_jax.preprocessing.dataset_builder import build_dataset
from mmists_jax.preprocessing.tasks import build_zero_shot_task
from mmists_jax.runs import directory
from mmists_jax.runs.held_out import ScoredData, select_split
from mmists_jax.runs.metadata import FORMAT_VERSION, fit_metadata
from mmists_jax.runs.run import ZeroShotRun
from mmists_jax.runs.snapshot import RunSnapshot

log = logging.getLogger("mmists")


@dataclasses.dataclass(frozen=True)
class PretrainedModel:
    """Forecasts and saves as a `Run` does, but takes its task from each table that it is given."""

    config: Config
    prior: Prior
    snapshot: RunSnapshot
    is_pretrained: ClassVar[bool] = True
    backbone_directory: ClassVar[None] = None

    @staticmethod
    def load(config: Config, weights: Path) -> "PretrainedModel":
        """Returns the model with these settings, and the prior in the file `weights`."""
        prior = load_prior(weights)
        files = {
            directory.CONFIG: config.to_yaml().encode(),
            directory.METADATA: json.dumps(
                {"format_version": FORMAT_VERSION, "pretrained": True}
            ).encode(),
            directory.PRIOR_WEIGHTS: weights.read_bytes(),
        }
        return PretrainedModel(config, prior, RunSnapshot(files))

    def prepare_prediction(
        self, tables: InputTables, options: Mapping[str, Any], mllm: bool
    ) -> PredictionInput:
        """Reads a table of histories, and builds the pipeline for its variables."""
        config = self.config.apply_settings(to_data_settings(options)).data
        if tables.notes is not None:
            log.warning("The notes are not used, as the pretrained prior reads none.")
        table = read_histories(config, tables, None)
        task = build_zero_shot_task(config, table)
        if task.known_future and not self.prior.reads_known_future:
            log.warning(
                "This prior ignores the known-future variables; leave "
                "out model.prior_weights to use one that can, or fit a model."
            )
        return PredictionInput(table, config, build_zero_shot_pipeline(self.prior, task))

    def load_scored_data(
        self, tables: InputTables, split: str, options: Mapping[str, Any]
    ) -> ScoredData:
        """Splits a table as `fit` would, so that its scores compare with a trained model's."""
        config = self.config.apply_settings(to_data_settings(options) | {"train.epochs": 0})
        if tables.table is None and not (config.data.path or config.data.benchmark):
            raise InputError("a pretrained model has no data, so give it a table to score (--data)")
        dataset = build_dataset(config.data, read_source(config.data, tables))
        stores = MllmStores()
        metadata = fit_metadata(config, dataset, stores, store_root=None)
        run = ZeroShotRun(config, metadata, self.prior, self.snapshot)
        return ScoredData(run, dataset, split, select_split(dataset, split), stores)

    def get_trained_run(self) -> None:
        """It has no weights that a warm start could continue."""

    def describe(self) -> str:
        """Returns one line on the task."""
        data = self.config.data
        return f"history={data.history!r}, horizon={data.horizon!r}; pretrained, zero-shot"
