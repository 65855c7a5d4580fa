"""What a run must share with the run whose weights it continues, and what it inherits."""

import hashlib

import numpy as np

from mmists_jax.config import Config
from mmists_jax.data.dataset import Dataset
from mmists_jax.errors import InputError
from mmists_jax.inference.assembly import PERSISTENCE_SHIFT, POSTPROCESSING_PREFIXES
from mmists_jax.io.reading import InputTables, read_source
from mmists_jax.preprocessing.dataset_builder import WarmStartConstraints, build_updated_dataset
from mmists_jax.runs.metadata import RunMetadata
from mmists_jax.runs.run import TrainedRun
from mmists_jax.runs.table_settings import FIXED_BY_TRAINING, check_note_use

CHANGEABLE_SETTINGS = ("stride", "targets", "cutoffs")
# A warm start keeps its parent's batch shapes, and so its compiled programs, if this many fit.
MIN_FITTING_FRACTION = 0.98


def check_inherited_settings(config: Config, parent: TrainedRun) -> None:
    """Raises `InputError` if `config` changes a setting that the parent's weights depend on."""
    if config.data.benchmark:
        raise InputError("a warm start takes a table, and not a benchmark")
    fixed = [f"data.{name}" for name in FIXED_BY_TRAINING if name not in CHANGEABLE_SETTINGS]
    before = parent.config.to_settings()
    now = config.to_settings()
    for key in (*fixed, *config.get_forecasting_settings()):
        if before[key] != now[key]:
            raise InputError(
                f"a warm start keeps {key} as {before[key]!r}; leave it out, or fit from scratch"
            )
    if parent.task.cutoffs is None and config.data.cutoffs is not None:
        raise InputError("a warm start keeps the split by id, so it takes no --cutoffs")


def load_updated_dataset(config: Config, tables: InputTables, parent: TrainedRun) -> Dataset:
    """Reads a newer table, and splits it so that nothing the parent trained on is held out."""
    task = parent.task
    table = read_source(config.data, tables, task)
    has_notes = len(table.notes) > 0
    if config.get_mllm_mode(has_notes) != parent.metadata.mllm_mode:
        raise InputError(
            f"the run was trained {'without' if has_notes else 'with'} --notes, and a warm "
            "start must be too; to change that, fit from scratch"
        )
    if config.model.mllm:
        check_note_use(parent.metadata.notes, has_notes, mllm=True)
    digests = parent.get_training_rows().digests
    end_time = parent.trained_end_time
    if parent.is_refit and end_time is None and digests is None:
        raise InputError(
            "the run was refitted on all its ids and has no training_digests.npy, so a warm "
            "start cannot tell which ids to hold out; restore that file, or fit from scratch"
        )
    constraints = WarmStartConstraints(task, end_time, digests)
    dataset = build_updated_dataset(config.data, table, constraints)
    if end_time is not None and dataset.samples.table.trained_until is None:
        train = dataset["train"]
        last_target = train.target_rows.time[train.windows["queries"][:, 1] - 1].max()
        if last_target <= end_time and not config.train.refit:
            raise InputError(
                "the new rows are so few that all are held out, so only a refit would learn from "
                "them; pass --refit"
            )
    return dataset


def inherit_metadata(
    metadata: RunMetadata, config: Config, dataset: Dataset, parent: TrainedRun
) -> RunMetadata:
    """Returns `metadata` for a warm start, with what `parent`'s weights and programs depend on."""
    layout = metadata.layout
    inherited = parent.metadata.layout
    fitting_fraction = inherited.can_hold(dataset["train"], config.model).mean()
    has_same_batch_size = config.train.batch_size == parent.config.train.batch_size
    if has_same_batch_size and fitting_fraction >= MIN_FITTING_FRACTION:
        layout = inherited.model_copy(update={"tokens": max(layout.tokens, inherited.tokens)})
    update = {
        "layout": layout,
        "initial_end_time": parent.trained_end_time,
        "token_scaling": parent.metadata.token_scaling,
        "initial_weights_digest": hashlib.sha256(np.asarray(parent.weights).tobytes()).hexdigest(),
    }
    return metadata.model_copy(update=update)


def inherit_postprocessing(parent: TrainedRun, variable_count: int) -> dict[str, np.ndarray]:
    """Returns the parent's blend and calibrations. A new variable gets the others' mean."""
    inherited = {}
    for name, array in parent.best.items():
        if name.startswith(POSTPROCESSING_PREFIXES):
            padding = [(0, variable_count - len(array))] + [(0, 0)] * (array.ndim - 1)
            inherited[name] = np.pad(array, padding, "mean")
        elif name == PERSISTENCE_SHIFT:
            inherited[name] = array
    return inherited
