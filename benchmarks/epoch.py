"""An epoch's seconds, and the host's share of them, with batches built in NumPy and on the device.

    python benchmarks/epoch.py --config activity

The options are those of `train`. For the host's share, every compiled program is stubbed out, so a
CPU can measure what a GPU would wait for. Medians are shown.
"""

import statistics
import tempfile
import time
from pathlib import Path
from unittest import mock

import jax
from tqdm import tqdm

from mmists_jax.cli import options
from mmists_jax.config import load_config
from mmists_jax.embeddings.lookup import prepare_stores
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runs.metadata import fit_metadata
from mmists_jax.training import loop
from mmists_jax.training.device_dispatch import DeviceDispatcher
from mmists_jax.training.dispatch import Dispatcher
from mmists_jax.training.stages import Stages

EPOCH_COUNT = 5


def time_epochs(trainer: loop.Trainer) -> float:
    seconds = []
    for epoch in range(EPOCH_COUNT):
        started = time.perf_counter()
        stacks = trainer.dispatcher.iterate_stacks(trainer.planner.plan_epoch(epoch))
        trainer.run_steps(stacks, tqdm(disable=True))
        seconds.append(time.perf_counter() - started)
    return statistics.median(seconds)


def print_timings(trainer: loop.Trainer) -> None:
    started = time.perf_counter()
    trainer.prepare_training()
    preparation = time.perf_counter() - started
    epoch = time_epochs(trainer)
    example = trainer.dispatcher.build_example_stack()
    loss = jax.numpy.zeros(())
    trainer.steps = lambda state, *_: (state, loss)
    if isinstance(trainer.dispatcher, DeviceDispatcher):
        trainer.dispatcher.program = lambda *_: example  # type: ignore[assignment]
    print(
        f"{type(trainer.dispatcher).__name__} on {jax.devices()[0].device_kind}: {epoch:.3f} s an "
        f"epoch, {time_epochs(trainer):.3f} s of the host's, {preparation:.1f} s to prepare",
        flush=True,
    )


def main() -> None:
    parser = options.Parser("benchmarks/epoch.py", __doc__)
    parser.add_training()
    parser.add_source()
    arguments = parser.parse_args()
    settings = options.get_source_settings(arguments) | {"model.mllm": not arguments.no_mllm}
    config = load_config(arguments.config, settings)
    dataset = load_dataset(config.data)
    store_root = arguments.store and Path(arguments.store)
    stores = prepare_stores(config, dataset, store_root)
    metadata = fit_metadata(config, dataset, stores, store_root)
    for dispatcher in (DeviceDispatcher, Dispatcher):
        with (
            tempfile.TemporaryDirectory() as directory,
            mock.patch.object(loop, "choose_dispatcher", return_value=dispatcher),
        ):
            run = RunDirectory(Path(directory))
            run.initialise_or_verify_run(config, metadata, None)
            stages = Stages.build(config, metadata, dataset, stores, run)
            print_timings(stages.build_first_trainer())


if __name__ == "__main__":
    main()
