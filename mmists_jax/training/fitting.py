"""What `fit` does: resolve the settings, read the data, open the stores, train, and load."""

import dataclasses
import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mmists_jax.config import DATA_PATH_SETTINGS, Config, read_settings
from mmists_jax.data.dataset import Dataset
from mmists_jax.embeddings.lookup import prepare_stores
from mmists_jax.embeddings.readers import MllmStores
from mmists_jax.errors import InputError
from mmists_jax.io.reading import InputTables, read_source
from mmists_jax.io.tabular.files import is_on_disk
from mmists_jax.io.tabular.time_parser import is_now
from mmists_jax.migration import migrate_settings
from mmists_jax.preprocessing.dataset_builder import build_dataset

# What imports JAX is imported late, so that a bad table is rejected seconds sooner.
if TYPE_CHECKING:
    from mmists_jax.runs.run import Run, TrainedRun

log = logging.getLogger("mmists")


@dataclasses.dataclass(frozen=True)
class FitRequest:
    """The arguments of one `fit`.

    Attributes:
        config: The settings before the tables' paths and the defaults are resolved.
        is_mllm_auto: Whether the data decide `model.mllm`.
        path: The run directory.
        extract: False requires an existing token store.
        prior_weights: The prior's file, if not the one that `config` names.
    """

    config: Config
    tables: InputTables
    is_mllm_auto: bool
    path: Path
    store_root: Path | None
    extract: bool
    prior_weights: bytes | None


def fit_run(request: FitRequest, parent: "TrainedRun | None") -> tuple["Run", Dataset]:
    """Returns a run and its data. One that was begun in the directory resumes.

    Args:
        parent: For a warm start, the run whose weights it continues.
    """
    stored = _read_stored_settings(request.path)
    config = resolve_config(request.config, request.tables, stored.get("train.refit"))
    if parent:
        config, dataset, stores = _prepare_warm_start(request, config, parent)
    else:
        config, dataset, stores = _prepare_first_fit(request, config, stored.get("model.mllm"))

    from mmists_jax.runs.directory import RunDirectory
    from mmists_jax.runs.loading import load_run
    from mmists_jax.runs.metadata import fit_metadata
    from mmists_jax.runs.monitoring import store_held_out_scores
    from mmists_jax.training.stages import train_run
    from mmists_jax.training.warm_start import inherit_metadata

    metadata = fit_metadata(config, dataset, stores, request.store_root)
    if parent:
        metadata = inherit_metadata(metadata, config, dataset, parent)
    directory = RunDirectory(request.path)
    metadata = train_run(
        config, metadata, dataset, stores, directory, request.prior_weights, parent
    )
    backbone_directory = parent.backbone_directory if parent else None
    run = load_run(directory, config, metadata, backbone_directory)
    return store_held_out_scores(run, dataset, stores, directory), dataset


def _prepare_first_fit(
    request: FitRequest, config: Config, stored_mllm: bool | None
) -> tuple[Config, Dataset, MllmStores]:
    config = config.apply_settings(migrate_settings(config.get_changed_settings(), request.path))
    dataset = build_dataset(config.data, read_source(config.data, request.tables))
    if request.is_mllm_auto:
        config = resolve_auto_mllm(config, dataset, stored_mllm)
    return config, dataset, prepare_stores(config, dataset, request.store_root, request.extract)


def _prepare_warm_start(
    request: FitRequest, config: Config, parent: "TrainedRun"
) -> tuple[Config, Dataset, MllmStores]:
    from mmists_jax.training import warm_start

    if request.path.resolve() == parent.path.resolve():
        raise InputError(f"a warm start leaves {request.path} as it is, so give it another --run")
    config = config.apply_settings(migrate_settings(config.get_changed_settings(), parent.path))
    if request.is_mllm_auto:
        config = config.apply_settings({"model.mllm": parent.config.model.mllm})
    warm_start.check_inherited_settings(config, parent)
    dataset = warm_start.load_updated_dataset(config, request.tables, parent)
    backbone = parent.metadata.release, parent.backbone_directory
    stores = prepare_stores(config, dataset, request.store_root, request.extract, *backbone)
    return config, dataset, stores


def resolve_config(config: Config, tables: InputTables, stored_refit: bool | None = None) -> Config:
    """Records the tables' paths, of which a table in memory has none, and decides `train.refit`.

    Args:
        stored_refit: The setting of a run that resumes, which replaces the default.
    """
    if is_now(config.data.events_until):
        raise InputError("a run must read its table again, so give --events-until a time, not now")
    settings: dict[str, Any] = {}
    if config.train.refit is None:
        default = not (config.data.benchmark or config.is_zero_shot)
        settings["train.refit"] = default if stored_refit is None else stored_refit
    for key, source in zip(DATA_PATH_SETTINGS, tables.sources, strict=True):
        if source is not None:
            settings[key] = source if is_on_disk(source) else None
    return config.apply_settings(settings).resolve_paths()


def resolve_auto_mllm(config: Config, dataset: Dataset, stored_mllm: bool | None = None) -> Config:
    """Decides `mllm="auto"`. A run that resumes keeps its `stored_mllm`."""
    if not config.model.mllm:
        return config
    if stored_mllm is not None:
        return config.apply_settings({"model.mllm": stored_mllm})
    if config.data.benchmark or len(dataset.samples.table.notes):
        return config
    log.warning("The MLLM is off, as there are no notes; mllm=True or False makes the choice.")
    return config.apply_settings({"model.mllm": False})


def _read_stored_settings(path: Path) -> dict[str, Any]:
    is_run = (path / "run.json").is_file() and (path / "config.yaml").is_file()
    return read_settings([path / "config.yaml"]) if is_run else {}
