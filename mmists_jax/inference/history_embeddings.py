"""Embeddings: a vector of features for each id and origin, for other models to use.

Each variable contributes a summary of its history window and, if it is measured, its forecasts. The
prior's hidden states, averaged over the variables, describe the dynamics.
"""

import logging
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from mmists_jax.data.levels import HIGH_KNOT, LOW_KNOT, MEDIAN_KNOT
from mmists_jax.data.origins import compute_offset
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Table
from mmists_jax.data.task import Task
from mmists_jax.errors import format_names
from mmists_jax.inference.assembly import build_zero_shot_pipeline
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.inference.prediction import PredictionInput
from mmists_jax.io.tabular.origin_reader import Origins, build_default_origins, read_origins
from mmists_jax.io.tabular.outputs import get_output_name
from mmists_jax.io.tabular.request_reader import Request, build_key_columns
from mmists_jax.models.priors.architectures import load_long_context_prior
from mmists_jax.runtime import chunks

log = logging.getLogger("mmists")

# Each chunk of origins has about this many series, whose histories and states are held in memory.
CHUNK_SERIES_COUNT = 20_000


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
    if new := table.variables[len(task.variables) :]:
        log.warning(f"Left out {format_names(new)}, which the model was not trained with.")
    table = table.drop_new_variables(len(task.variables))
    origin_count = max(1, CHUNK_SERIES_COUNT // len(task.variables))
    parts = [
        _embed_origins(pipeline, table, origins.select_rows(part))
        for part in chunks.iterate_slices(len(origins), origin_count)
    ]
    written = origins.time + compute_offset(origins.time, task) * origins.just_after
    keys = build_key_columns(table, config, origins.record, written, np.zeros_like(origins.record))
    keys = keys.drop(columns=config.get_column("variable"))
    keys = keys.rename(columns={config.get_column("time"): get_output_name("origin", config)})
    return pd.concat([keys, pd.concat(parts, ignore_index=True)], axis=1)


def _embed_origins(pipeline: Pipeline, table: Table, origins: Origins) -> pd.DataFrame:
    task = pipeline.task
    is_measured = ~table.mark_variables(task.known_future)
    samples = _cut_samples(table, task, origins, np.flatnonzero(is_measured))
    quantiles, states = _run_model(pipeline, samples)
    shape = len(origins), -1, int(is_measured.sum())  # the middle axis has the leads
    low, median, high = (column.reshape(shape) for column in quantiles.T)
    estimates = {"level": median[:, 0], "forecast": median[:, -1], "spread": (high - low)[:, -1]}

    history = samples.gather_histories()
    has_rows = history.counts > 0
    mean = history.compute_means(history.value)
    mean[:, is_measured] = np.where(has_rows[:, is_measured], mean[:, is_measured], median[:, 0])
    age = np.where(has_rows, -history.get_last_values(history.time) / task.history, 1)
    summaries = {"mean": mean, "count": np.log1p(history.counts), "age": age}

    weight = has_rows[:, is_measured, None]
    states = states.reshape(*median.shape, -1).mean(axis=1, dtype=np.float32)
    state = (weight * states).sum(axis=1) / weight.sum(axis=1).clip(min=1)
    names = np.array(task.variables)
    columns = _name_columns(estimates, names[is_measured]) | _name_columns(summaries, names)
    return pd.DataFrame(columns | {f"state_{index}": x for index, x in enumerate(state.T)})


def _name_columns(
    features: dict[str, np.ndarray], variables: Iterable[str]
) -> dict[str, Float[np.ndarray, " samples"]]:
    return {
        f"{variable}_{name}": values[:, index]
        for index, variable in enumerate(variables)
        for name, values in features.items()
    }


def _run_model(
    pipeline: Pipeline, samples: WindowSet
) -> tuple[Float[np.ndarray, "queries 3"], Float[np.ndarray, "queries width"]]:
    """Returns the default quantiles, which are 0 where nothing is known, and the prior's states."""
    task = pipeline.task
    if pipeline.prior:
        samples = pipeline.attach_prior(samples)
        prior = samples.gather_prior_forecasts(with_hidden=True)
    else:
        zero_shot = build_zero_shot_pipeline(load_long_context_prior(), task)
        prior = zero_shot.attach_prior(samples).gather_prior_forecasts(with_hidden=True)
    forecasts = pipeline.compute_forecasts(samples)
    # A trained network has learned only its targets.
    is_target = samples.table.mark_variables(task.targets)[forecasts.queries.variable, None]
    untrained = prior.knots[:, [LOW_KNOT, MEDIAN_KNOT, HIGH_KNOT]]
    quantiles = np.where(is_target, forecasts.compute_quantiles(), untrained)
    return np.nan_to_num(quantiles), prior.hidden


def _cut_samples(
    table: Table, task: Task, origins: Origins, variables: Int[np.ndarray, " variables"]
) -> WindowSet:
    """Returns windows that ask for `variables` at the origin, and at the end of the horizon."""
    leads = [0.0, task.horizon]
    if task.known_future:
        # A query reads planned rows up to its own time, within a tolerance of about one offset.
        margin = 4 * compute_offset(origins.time, task) + 2e-9 * task.horizon
        earlier = origins.time - margin * ~origins.just_after
        origins = Origins(origins.record, earlier, np.ones(len(origins), bool))
        leads = [0.0]
    grid = np.meshgrid(np.arange(len(origins)), leads, variables, indexing="ij")
    window, lead, variable = map(np.ravel, grid)
    time = origins.time[window] + lead
    request = Request(table, origins, False, pd.DataFrame(index=window), window, time, variable)
    return request.cut_samples(table, task, np.ones(len(window), bool))[0]
