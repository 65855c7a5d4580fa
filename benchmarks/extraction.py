"""Seconds and stored bytes for each window of `embed.extract`.

    python benchmarks/extraction.py --config activity [--data PATH]

Each round extracts its own random windows, with the backbone already loaded. Medians are shown.
"""

import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

from embed.backbone import Backbone
from embed.extraction import extract_tokens
from mmists_jax.cli import options, runner
from mmists_jax.config import load_config
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.preprocessing.dataset_builder import load_dataset

ROUND_COUNT = 3
WINDOW_COUNT = 120


def main() -> None:
    parser = options.Parser("benchmarks.extraction", __doc__)
    parser.add_source()
    arguments = parser.parse_args()
    config = load_config(arguments.config, options.get_source_settings(arguments))
    dataset = load_dataset(config.data)
    spec = EmbeddingSpec(config.embed, config.data.description, dataset.task)
    backbone = Backbone(spec)

    seconds = []
    byte_counts = []
    random = np.random.default_rng(0)
    for _ in range(ROUND_COUNT):
        samples = dataset.samples[random.permutation(len(dataset.samples))[:WINDOW_COUNT]]
        with tempfile.TemporaryDirectory() as directory:
            started = time.perf_counter()
            extract_tokens(spec, samples, Path(directory), lambda _: backbone).close()
            seconds.append((time.perf_counter() - started) / len(samples))
            byte_counts.append(Path(directory, "tokens.bin").stat().st_size / len(samples))
    kilobytes = statistics.median(byte_counts) / 1000
    print(f"{statistics.median(seconds):.3f} s and {kilobytes:.0f} KB for each window")


if __name__ == "__main__":
    runner.run_command(main)
