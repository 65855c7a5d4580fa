"""How much the pinball loss rises when each input is taken from other windows."""

import dataclasses

import numpy as np
import pandas as pd
from jaxtyping import Float

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS
from mmists_jax.data.permutation import Feature, permute_feature
from mmists_jax.data.samples import PriorForecasts, WindowSet
from mmists_jax.data.task import Task
from mmists_jax.errors import InputError
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.bootstrap import estimate_paired_difference
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.runtime.progress import create_progress_bar

# Every feature costs a forward pass, so larger splits are subsampled.
MAX_ROW_COUNT = 150_000
MAX_WINDOW_COUNT = 1000
NOTES = Feature("notes", "notes")


def compute_permutation_importance(
    pipeline: Pipeline, samples: WindowSet, note_pipeline: Pipeline | None = None
) -> pd.DataFrame:
    """Returns a row for each feature, the most important first.

    Args:
        note_pipeline: Forecasts windows whose notes were exchanged. Without it, notes get no row.
    """
    task = pipeline.task
    samples = samples[samples.count_rows("queries") > 0].select_subsample(MAX_ROW_COUNT)
    samples = samples[:: -(-len(samples) // MAX_WINDOW_COUNT) or 1]
    if len(samples) < 2:
        raise InputError("feature importance needs at least 2 windows to exchange inputs between")
    order = np.random.default_rng(0).permutation(len(samples))
    source_index = np.arange(len(samples))
    source_index[order] = np.roll(order, 1)
    cluster = metrics.assign_clusters(samples, task)
    queries = samples.gather_queries()

    def sum_losses(forecasts: Forecasts) -> Float[np.ndarray, "clusters variables"]:
        loss = metrics.compute_quantile_loss(forecasts, DEFAULT_LEVELS)
        scored_loss = metrics.to_score_units(loss, queries, task)
        return metrics.sum_by_cluster(scored_loss, queries, cluster, task)

    intact = pipeline.attach_prior(permute_feature(samples, task, None, source_index))
    base = sum_losses(pipeline.compute_forecasts(intact))
    counts = metrics.sum_by_cluster(None, queries, cluster, task)
    base_loss = np.mean(base.sum(axis=0) / counts.sum(axis=0))
    pipelines = dict.fromkeys(_list_features(task), pipeline)
    if note_pipeline is not None:
        pipelines[NOTES] = note_pipeline
    rows = []
    for feature in create_progress_bar(iterable=pipelines, unit="feature", leave=False, delay=1):
        permuted = permute_feature(samples, task, feature, source_index)
        permuted = _reuse_prior(pipeline, permuted, intact, feature)
        losses = sum_losses(pipelines[feature].compute_forecasts(permuted))
        rise = estimate_paired_difference(losses, base, counts)
        relative = rise.estimate / base_loss if base_loss else 0.0
        rows.append((*feature, rise.estimate, rise.low, rise.high, relative))
    table = pd.DataFrame(rows, columns=["feature", "kind", "importance", "low", "high", "relative"])
    return table.sort_values("importance", ascending=False, ignore_index=True)


def _list_features(task: Task) -> list[Feature]:
    variables = [
        Feature(name, "known future" if name in task.known_future else "variable")
        for name in task.variables
    ]
    return variables + [Feature(static.name, "static") for static in task.statics]


def _reuse_prior(
    pipeline: Pipeline, permuted: WindowSet, intact: WindowSet, feature: Feature
) -> WindowSet:
    """Reuses the prior's forecasts wherever `feature` cannot change them."""
    if pipeline.prior is None or intact.prior is None:
        return permuted
    if feature.kind == "known future" and pipeline.prior.pretrained.reads_known_future:
        return permuted
    prior = intact.prior
    permuted.windows["prior_row"] = intact.windows["prior_row"]
    if feature.kind == "variable" and feature.name in pipeline.task.targets:
        variable = pipeline.task.variables.index(feature.name)
        if (is_changed := permuted.gather_queries().variable == variable).any():
            changed = pipeline.attach_prior(permuted.select_variable(variable)).prior or prior
            prior = PriorForecasts(*(array.copy() for array in prior))
            for array, part in zip(prior, changed, strict=True):
                array[is_changed] = part
    return dataclasses.replace(permuted, prior=prior)
