"""Whether windows' tokens help where training data are scarce, over seeds.

    python benchmarks/few_windows.py --config physionet [--fractions 0.05 0.1] [--seeds 0 1 2]

Each seed draws its own part of one pool of training windows, which has twice the largest fraction.
Scaling statistics are those of the whole train split, in every arm. At most HELD_OUT_COUNTS
evenly spaced windows validate and test. Intervals are paired, and resample ids or periods.
"""

import dataclasses
import logging
import tempfile
from pathlib import Path

import numpy as np

from mmists_jax.cli import options, runner
from mmists_jax.config import Config, load_config
from mmists_jax.data.dataset import UNUSED, Dataset
from mmists_jax.embeddings.lookup import prepare_stores
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.bootstrap import estimate_paired_difference
from mmists_jax.preprocessing.dataset_builder import load_dataset
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runs.loading import load_run
from mmists_jax.runs.metadata import fit_layout, fit_metadata
from mmists_jax.training.stages import train_run

HELD_OUT_COUNTS = (300, 800)
ARMS = {"no MLLM": {"model.mllm": False}, "tokens": {}, "shuffled": {"train.shuffle_tokens": True}}


def select_pool(dataset: Dataset, train_count: int) -> Dataset:
    """Only these windows are extracted."""
    parts = []
    for split, count in enumerate((train_count, *HELD_OUT_COUNTS)):
        indices = np.flatnonzero(dataset.split == split)
        parts.append(indices[np.linspace(0, len(indices) - 1, count).astype(int)])
    kept = np.unique(np.concatenate(parts))
    samples = dataset.samples[kept]
    samples.windows["index"] = np.arange(len(kept))
    return dataclasses.replace(dataset, samples=samples, split=dataset.split[kept])


def score_arm(config: Config, pool: Dataset, train_count: int) -> metrics.ErrorSums:
    stores = prepare_stores(config, pool, None)
    split = pool.split.copy()
    order = np.random.default_rng(config.train.seed).permutation(np.flatnonzero(split == 0))
    split[order[train_count:]] = UNUSED
    dataset = dataclasses.replace(pool, split=split)
    layout = fit_layout(config, pool["train"], stores)
    metadata = fit_metadata(config, dataset, stores, None, layout)
    with tempfile.TemporaryDirectory() as path:
        directory = RunDirectory(Path(path))
        train_run(config, metadata, dataset, stores, directory)
        pipeline = load_run(directory, config, metadata).build_pipeline(stores)
    forecasts = pipeline.compute_forecasts(pool["test"])
    cluster = metrics.assign_clusters(pool["test"], pool.task)
    arguments = forecasts.queries, pool["test"], pool.task, cluster
    return metrics.compute_error_sums(forecasts.point, *arguments)


def main() -> None:
    parser = options.Parser("benchmarks.few_windows", __doc__)
    parser.add_argument("--fractions", type=float, nargs="+", default=(0.05, 0.1))
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    parser.add_source()
    arguments = parser.parse_args()
    logging.getLogger("mmists").setLevel("ERROR")
    config = load_config(arguments.config, options.get_source_settings(arguments))
    dataset = load_dataset(config.data)
    counts = [round(fraction * len(dataset["train"])) for fraction in arguments.fractions]
    pool = select_pool(dataset, 2 * max(counts))
    for count in counts:
        baseline = None
        for name, settings in ARMS.items():
            configs = (config.apply_settings(settings | {"train.seed": s}) for s in arguments.seeds)
            sums = [score_arm(each, pool, count) for each in configs]
            losses = [np.mean(x.squared.sum(axis=0) / x.counts.sum(axis=0)) for x in sums]
            line = (
                f"{count} windows, {name}: MSE {np.mean(losses):.4g} ± {np.std(losses, ddof=1):.2g}"
            )
            squared = np.mean([x.squared for x in sums], axis=0)
            if baseline is None:
                baseline = squared, np.mean(losses)
            else:
                change = estimate_paired_difference(squared, baseline[0], sums[0].counts)
                line += ", {:+.1%} [{:+.1%}, {:+.1%}]".format(*(np.array(change[:3]) / baseline[1]))
            print(line, flush=True)


if __name__ == "__main__":
    runner.prepare_jax()
    runner.run_command(main)
