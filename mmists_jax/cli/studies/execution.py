"""Running a study's arms, and aggregating each over its seeds."""

import hashlib
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
import pandas as pd

from mmists_jax.cli.studies import results
from mmists_jax.cli.studies.grid import Arm
from mmists_jax.data.histories import Queries
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.baselines import score_baselines
from mmists_jax.evaluation.bootstrap import estimate_paired_difference
from mmists_jax.forecaster import Forecaster
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.runs.scoring import forecast_scored_data
from mmists_jax.runtime.filesystem import lock_directory
from mmists_jax.training.loop import DivergenceError

log = logging.getLogger("mmists")

MEASURES = ["val_mse", "mse", "mae", "coverage", "epoch_seconds"]
SEED_INVARIANT_COLUMNS = ["weights", "last_value_mse", "history_mean_mse"]


class Outcome(NamedTuple):
    """The results of one arm with one seed."""

    figures: dict[str, float]
    sums: metrics.ErrorSums
    targets: str  # equal for runs that are scored on the same targets


def run_study(
    arms: Sequence[Arm],
    seeds: Sequence[int],
    directory: Path,
    store: Path | None,
    split: str | None,
) -> pd.DataFrame:
    """Returns the results table, and writes it and its figure to `directory` after each arm."""
    split = split or ("val" if arms[0].grid else "test")  # a grid chooses settings
    if (directory / "results.csv").exists() and not (directory / "runs").is_dir():
        raise InputError(
            f"{directory} is not a study's, yet holds results.csv; choose a new directory"
        )
    rows = []
    with lock_directory(directory):
        for row in _iterate_rows(arms, sorted(set(seeds)), directory, store, split):
            rows.append(row)
            results.write_results(pd.DataFrame(rows), directory / "results.csv")
            results.redraw_figure(directory / "results.csv")
    return pd.DataFrame(rows)


def _iterate_rows(
    arms: Sequence[Arm], seeds: Sequence[int], directory: Path, store: Path | None, split: str
) -> Iterator[dict[str, Any]]:
    """Each arm is compared with the first of its source that has scores."""
    firsts: dict[str, Outcome] = {}
    for index, arm in enumerate(arms, 1):
        log.info(f"\nArm {index} of {len(arms)}: {', '.join(arm.labels.values())}")
        row: dict[str, Any] = arm.labels | {"split": split, "seeds": len(seeds)}
        try:
            outcomes = [_run_seed(arm, seed, directory, store, split) for seed in seeds]
        except DivergenceError as problem:
            log.warning(f"This arm has no scores: {problem}.")
            yield row | _summarise_outcomes([])
            continue
        row |= _summarise_outcomes(outcomes)
        sums = metrics.ErrorSums(*np.mean([outcome.sums for outcome in outcomes], axis=0))
        pooled = outcomes[0]._replace(sums=sums)
        first = firsts.setdefault(arm.source, pooled)
        if first.targets != pooled.targets:
            log.warning("This arm has no interval: its targets or units differ from the first's.")
        elif first is not pooled:
            difference = estimate_paired_difference(sums.squared, first.sums.squared, sums.counts)
            row |= {f"difference_{name}": value for name, value in difference._asdict().items()}
        yield row


def _summarise_outcomes(outcomes: list[Outcome]) -> dict[str, float]:
    columns = MEASURES + SEED_INVARIANT_COLUMNS
    figures = pd.DataFrame([outcome.figures for outcome in outcomes], columns=columns, dtype=float)
    summary: dict[str, float] = {}
    for name in MEASURES:
        summary |= {name: figures[name].mean(), f"{name}_std": figures[name].std()}
    return summary | figures[SEED_INVARIANT_COLUMNS].mean().to_dict()


def _run_seed(arm: Arm, seed: int, directory: Path, store: Path | None, split: str) -> Outcome:
    jax.clear_caches()  # or a long study keeps every program that it compiled
    settings = arm.config.to_settings() | {"train.seed": seed}
    run = arm.get_run_directory(directory, seed)
    # Only held-out scores are reported, which a refit does not change.
    refit = bool(arm.config.train.refit)
    forecaster = Forecaster(settings=settings, store=store).fit(run=run, refit=refit)
    scored, forecasts = forecast_scored_data(forecaster.load_evaluation_data(split=split))
    model = scored.run
    samples = scored.samples
    result = metrics.score_forecasts(forecasts, model.task)
    naive = score_baselines(samples, model.task)
    figures = {
        **_get_training_figures(forecaster),
        **{name: result[name] for name in ("mse", "mae", "coverage")},
        **{f"{name}_mse": baseline["mse"] for name, baseline in naive.items()},
    }
    sums = metrics.compute_error_sums(forecasts.point, forecasts.queries, samples, model.task)
    return Outcome(figures, sums, _compute_target_digest(samples, forecasts.queries, model.task))


def _get_training_figures(forecaster: Forecaster) -> dict[str, Any]:
    model = forecaster.model.get_trained_run()
    if model is None:
        return {
            "val_mse": forecaster.evaluate(split="val")["mse"],
            "epoch_seconds": 0,
            "weights": 0,
        }
    epochs = model.snapshot.parse_metrics()
    best = int(checkpoints.list_checkpoints(RunDirectory(model.path).best)[0].name)
    return {
        "val_mse": next(line["val_mse"] for line in epochs if line["epoch"] == best),
        "epoch_seconds": np.median([line["train_seconds"] for line in epochs[1:] or epochs]),
        "weights": model.weights.size,
    }


def _compute_target_digest(samples: WindowSet, queries: Queries, task: Task) -> str:
    record = samples.windows["record"][queries.sample]
    keys = record, queries.variable, metrics.to_score_units(queries.value, queries, task)
    return hashlib.sha256(b"".join(key.tobytes() for key in keys)).hexdigest()
