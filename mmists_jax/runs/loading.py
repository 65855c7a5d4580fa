"""From a run directory to a model in memory, which no longer depends on that directory."""

import logging
from pathlib import Path

from mmists_jax.config import Config
from mmists_jax.embeddings.extractor import load_extractor
from mmists_jax.embeddings.spec import build_spec
from mmists_jax.errors import InputError, format_count
from mmists_jax.inference.assembly import PipelineBuilder
from mmists_jax.inference.notes.correction import NoteCorrection
from mmists_jax.models.mmists.network import Network
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import CONFIG, PRIOR_WEIGHTS, RunDirectory
from mmists_jax.runs.metadata import RunMetadata
from mmists_jax.runs.pretrained import PretrainedModel
from mmists_jax.runs.run import Run, TrainedRun, ZeroShotRun
from mmists_jax.runs.snapshot import RunSnapshot
from mmists_jax.runtime.filesystem import ScratchDirectory, write_files

log = logging.getLogger("mmists")


def load_model(path: Path, backbone_directory: str | None = None) -> Run | PretrainedModel:
    """Returns whatever `Forecaster.save` or training wrote to `path`, in any released format."""
    config, metadata = RunDirectory(path).read_metadata()
    if metadata is None:
        return PretrainedModel.load(config, path / PRIOR_WEIGHTS)
    return load_run(RunDirectory(path), config, metadata, backbone_directory)


def load_files(files: dict[str, bytes], backbone_directory: str | None) -> Run | PretrainedModel:
    """Returns the model whose `RunSnapshot` has these `files`."""
    scratch = ScratchDirectory()
    write_files(scratch.path / "run", files)
    return load_model(scratch.path / "run", backbone_directory)


def load_run(
    directory: RunDirectory,
    config: Config,
    metadata: RunMetadata,
    backbone_directory: str | None = None,
) -> Run:
    """Returns the run in `directory`, whose settings and metadata are given."""
    snapshot = RunSnapshot.read(directory.path)
    prior = directory.load_prior(config)
    if config.is_zero_shot:
        assert prior is not None
        return ZeroShotRun(config, metadata, prior, snapshot)
    network = Network(metadata.build_batcher(config, prior), config.train.seed)
    spec = build_spec(config, metadata.task, metadata.notes, metadata.release)
    return TrainedRun(
        config=config,
        metadata=metadata,
        prior=prior,
        snapshot=snapshot,
        path=directory.path,
        spec=spec,
        extractor=load_extractor(spec, backbone_directory),
        backbone_directory=backbone_directory,
        builder=PipelineBuilder(config, metadata.task, metadata.fit_prior(prior), network),
        best=_load_best_checkpoint(directory, config, metadata, network),
        refitted=_load_refitted_checkpoint(directory) if config.train.refit else None,
        note_correction=_load_note_correction(directory) if metadata.mllm_mode == "notes" else None,
    )


def _load_best_checkpoint(
    directory: RunDirectory, config: Config, metadata: RunMetadata, network: Network
) -> checkpoints.Arrays:
    path = directory.path
    best = checkpoints.load_newest_checkpoint(directory.best)
    if best is None:
        raise InputError(f"{path} has no usable best checkpoint; run its train command again")
    now = config.get_forecasting_settings()
    edits = [f"; {key} was {old!r}" for key, old in metadata.settings.items() if now[key] != old]
    if edits or not network.can_restore(best):
        raise InputError(
            f"the settings in {path / CONFIG} were changed after training" + "".join(edits)
        )
    if directory.unfinished.exists():
        log.warning(
            f"The run {path} is unfinished, so this is the best of its first "
            f"{format_count(len(directory.read_metrics()), 'epoch')}. If it was interrupted, "
            "its train command resumes it."
        )
    return best


def _load_refitted_checkpoint(directory: RunDirectory) -> checkpoints.Arrays | None:
    refitted = checkpoints.load_newest_checkpoint(directory.refit.best)
    if refitted is None:
        log.warning(
            f"The refit of {directory.path} is unfinished, so these are the weights from before "
            "it. Its train command resumes it."
        )
    return refitted


def _load_note_correction(directory: RunDirectory) -> NoteCorrection | None:
    if arrays := checkpoints.load_newest_checkpoint(directory.note_correction):
        return NoteCorrection.from_arrays(arrays)
    if not directory.unfinished.exists():
        raise InputError(
            f"{directory.path} has no usable note correction; run its train command again"
        )
    log.warning("The notes change no forecast until training ends.")
    return None
