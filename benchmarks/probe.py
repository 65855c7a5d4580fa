"""What stored tokens know of the future, by a linear probe that compares embedding specs.

    python benchmarks/probe.py --run runs/series embed.layer=2 embed.tau=1,embed.layer=20

The run was trained with --no-mllm. For each variable, a ridge regression reads the token of its
statistics, the image's mean token and the last token, on the first validation samples. Shown is
the leave-one-out MSE that is left, as a fraction: of the error of each variable's train mean, which
says what the tokens know at all, and of the run's own error, which says what they could add.
"""

import argparse
import time
from pathlib import Path

import numpy as np
from jaxtyping import Float

from embed.extraction import extract_tokens
from mmists_jax import Forecaster
from mmists_jax.cli import runner
from mmists_jax.config import parse_yaml
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.prompt import select_shown_variables
from mmists_jax.embeddings.spec import EmbeddingSpec
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.errors import InputError

PENALTIES = np.geomspace(1e-2, 1e3, 11)
MIN_SAMPLE_COUNT = 30


def build_features(
    spec: EmbeddingSpec, samples: WindowSet, store: TokenStore
) -> Float[np.ndarray, "variables samples features"]:
    found = np.zeros((len(spec.task.variables), len(samples), 3, store.manifest.width), "f4")
    for index in range(len(samples)):
        shown = select_shown_variables(samples[index : index + 1].gather_histories(), spec.config)
        tokens = store[index].hidden
        image, selected, last = np.split(tokens, [-1 - len(shown), -1])
        found[:, index, :2] = image.mean(axis=0), last[0]
        found[shown, index, 2] = selected
    return found.reshape(*found.shape[:2], -1)


def compute_ridge_residuals(
    x: Float[np.ndarray, "samples features"], y: Float[np.ndarray, " samples"]
) -> Float[np.ndarray, "penalties samples"]:
    """Leave-one-out residuals, from the eigenvectors of the samples' similarities."""
    x = (x - x.mean(axis=0)) / (x.std(axis=0) + 1e-3)
    strength, basis = np.linalg.eigh(x @ x.T / x.shape[1])
    inverse = 1 / (strength[None] + PENALTIES[:, None])
    return (inverse * (y @ basis)) @ basis.T / (inverse @ basis.T**2)


def compute_residual_fraction(
    x: np.ndarray, error: np.ndarray, sample: np.ndarray, variable: np.ndarray
) -> float:
    """At the best penalty, which all variables share. The probe corrects a sample's mean error."""
    before = 0.0
    after = np.zeros(len(PENALTIES))
    for n in np.unique(variable):
        selected = error[variable == n]
        rows, row, counts = np.unique(
            sample[variable == n], return_inverse=True, return_counts=True
        )
        if len(rows) >= MIN_SAMPLE_COUNT:
            mean = np.bincount(row, selected) / counts
            correction = mean - compute_ridge_residuals(x[n, rows].astype(np.float64), mean)
            before += np.mean(selected**2)
            after += np.mean((selected - correction[:, row]) ** 2, axis=1)
    if not before:
        raise InputError(f"no variable has targets in {MIN_SAMPLE_COUNT} samples; raise --samples")
    return float(after.min() / before)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=500)
    parser.add_argument("specs", nargs="*", help="settings, joined by commas")
    arguments = parser.parse_args()

    forecaster = Forecaster.load(arguments.run)
    model = forecaster.model
    task = forecaster.model.task
    scored = forecaster.load_evaluation_data(split="val", mllm=False)
    samples = scored.samples[: arguments.samples]
    forecasts = scored.build_pipeline().compute_forecasts(samples)
    queries = forecasts.queries
    point = forecasts.point
    errors = [
        (queries.value - guess) / task.score_unit[queries.variable]
        for guess in (task.scaling.mean[queries.variable], point)
    ]
    for text in ["", *arguments.specs]:
        pairs = (setting.split("=") for setting in text.split(",") if setting)
        config = model.config.apply_settings({key: parse_yaml(value, key) for key, value in pairs})
        spec = EmbeddingSpec(config.embed, config.data.description, task)
        started = time.monotonic()
        store = extract_tokens(spec, samples, spec.get_store_directory(samples, None))
        x = build_features(spec, samples, store)
        seconds = time.monotonic() - started
        known, added = (
            compute_residual_fraction(x, e, queries.sample, queries.variable) for e in errors
        )
        print(
            f"{text or 'default'}: {known:.1%} of the mean's error and {added:.1%} of the run's "
            f"are left ({seconds:.0f} s)",
            flush=True,
        )


if __name__ == "__main__":
    runner.prepare_jax()
    runner.run_command(main)
