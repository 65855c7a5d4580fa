"""Embeddings: a vector of features for each id and origin, for other models to use.

Each measured variable contributes the model's forecasts and a summary of its history window. The
prior's hidden states, averaged over the variables, describe the dynamics.
"""

from typing import Any

import numpy as np
import pandas as pd

from mmists_jax.data.levels import HIGH_KNOT, LOW_KNOT, MEDIAN_KNOT
from mmists_jax.data.origins import compute_offset
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.inference.assembly import build_zero_shot_pipeline
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.inference.prediction import PredictionInput
from mmists_jax.io.tabular.origin_reader import Origins, build_default_origins, read_origins
from mmists_jax.io.tabular.outputs import get_output_name
from mmists_jax.io.tabular.request_reader import Request, build_key_columns
from mmists_jax.models.priors.architectures import load_long_context_prior

# Each chunk of origins has about this many queries, whose hidden states are held in memory.
CHUNK_QUERY_COUNT = 200_000


def embed_table(inputs: PredictionInput, origin: Any) -> pd.DataFrame:
    """Returns the result of `compute_embeddings`, whose argument `origin` is."""
    pipeline = inputs.pipeline
    config = inputs.config
    task = pipeline.task
    table = inputs.table
    if origin is None:
        origins = build_default_origins(table, task)
    else:
        table, origins = read_origins(origin, table, task, config)
    table = table.drop_new_variables(len(task.variables))
    step = max(1, CHUNK_QUERY_COUNT // (2 * len(task.variables)))
    parts = [
        _embed_origins(pipeline, table, origins.select_rows(slice(start, start + step)))
        for start in range(0, len(origins), step)
    ]
    written = origins.time + compute_offset(origins.time, task) * origins.just_after
    keys = build_key_columns(table, config, origins.record, written, 0 * origins.record)
    keys = keys.drop(columns=config.get_column("variable"))
    keys = keys.rename(columns={config.get_column("time"): get_output_name("origin", config)})
    return pd.concat([keys, pd.concat(parts, ignore_index=True)], axis=1)


def _embed_origins(pipeline: Pipeline, table: Table, origins: Origins) -> pd.DataFrame:
    task = pipeline.task
    variables = np.flatnonzero(~table.mark_variables(task.known_future))
    samples = _cut_samples(table, task, origins, variables)
    shape = len(origins), -1, len(variables)
    with_prior = (
        pipeline if pipeline.prior else build_zero_shot_pipeline(load_long_context_prior(), task)
    )
    attached = with_prior.attach_prior(samples)
    prior = attached.gather_prior_forecasts(with_hidden=True)
    levels = [LOW_KNOT, MEDIAN_KNOT, HIGH_KNOT]
    quantiles = pipeline.compute_forecasts(
        attached if pipeline.prior else samples
    ).compute_quantiles()
    # A trained network has learned only its targets.
    is_target = table.mark_variables(task.targets)[samples.gather_queries().variable]
    quantiles = np.where(is_target[:, None], quantiles, prior.knots[:, levels])
    low, median, high = (x.reshape(shape) for x in np.nan_to_num(quantiles).T)
    history = samples.gather_histories()
    count = history.counts[:, variables]
    mean = history.compute_means(history.value)[:, variables]
    age = -history.get_last_values(history.time)[:, variables] / task.history
    features = {
        "level": median[:, 0],
        "forecast": median[:, -1],
        "spread": (high - low)[:, -1],
        "mean": np.where(count > 0, mean, median[:, 0]),
        "count": np.log1p(count),
        "age": np.where(count > 0, age, 1),
    }
    columns = {
        f"{task.variables[variable]}_{name}": values[:, index]
        for index, variable in enumerate(variables)
        for name, values in features.items()
    }
    states = prior.hidden.reshape(*median.shape, -1).mean(axis=1, dtype=np.float32)
    is_observed = (count > 0)[..., None]
    hidden = (states * is_observed).sum(axis=1) / is_observed.sum(axis=1).clip(min=1)
    return pd.DataFrame(columns | {f"state_{index}": x for index, x in enumerate(hidden.T)})


def _cut_samples(table: Table, task: Task, origins: Origins, variables: np.ndarray) -> WindowSet:
    """Returns windows that ask for `variables` at the origin, and at the end of the horizon."""
    leads = np.array([0, task.horizon])
    if task.known_future:
        # A query reads planned rows up to its own time, so it must precede the origin.
        margin = 4 * compute_offset(origins.time, task) + 2e-9 * task.horizon
        time = origins.time - margin * ~origins.just_after
        origins = Origins(origins.record, time, np.ones(len(origins), bool))
        leads = leads[:1]
    window, lead, variable = (
        x.ravel() for x in np.meshgrid(np.arange(len(origins)), leads, variables, indexing="ij")
    )
    request = Request(
        table, origins, False, pd.DataFrame(), window, origins.time[window] + lead, variable
    )
    return request.cut_samples(table, task, np.ones(len(window), bool))[0]
