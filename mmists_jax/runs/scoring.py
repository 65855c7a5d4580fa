"""The result of `evaluate`, with its optional parts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from mmists_jax.config import load_config, to_data_settings
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.readers import MllmReaders
from mmists_jax.evaluation.monitoring.groups import Grouping
from mmists_jax.evaluation.scores import compute_scores
from mmists_jax.inference.importance import compute_permutation_importance
from mmists_jax.io.tabular.files import Source
from mmists_jax.io.tabular.forecast_reader import read_forecasts
from mmists_jax.io.tabular.outputs import OutputColumns
from mmists_jax.io.tabular.writer import write_table
from mmists_jax.io.window_export import build_query_table, build_time_columns
from mmists_jax.runs.aggregate_scoring import evaluate_aggregate
from mmists_jax.runs.held_out import ScoredData
from mmists_jax.runs.monitoring import monitor_groups
from mmists_jax.runtime.paths import StrPath, parse_path


def forecast_scored_data(scored: ScoredData) -> tuple[ScoredData, Forecasts]:
    """Returns the data with the prior's forecasts attached, for reuse, and the run's forecasts."""
    pipeline = scored.build_pipeline()
    samples = pipeline.attach_prior(scored.samples)
    return scored._replace(samples=samples), pipeline.compute_forecasts(samples)


def score_forecasts(
    scored: ScoredData,
    forecasts: Forecasts,
    thresholds: Mapping[str, float] | None = None,
    other_columns: Mapping[str, Float[np.ndarray, " queries"]] | None = None,
) -> dict[str, Any]:
    """Returns the scores of the run's `forecasts`, and of another method's `other_columns`."""
    run = scored.run
    without_mllm = None
    if scored.stores.is_used:
        without_mllm = run.build_pipeline(MllmReaders()).compute_forecasts(scored.samples)
    result = compute_scores(
        forecasts,
        scored.samples,
        run.task,
        scored.split,
        run.metadata.baselines,
        thresholds=thresholds,
        without_mllm=without_mllm,
        other_columns=other_columns,
    )
    return result | {
        "before_refit": run.has_refit_stage and not run.is_refit,
        "trained_samples": scored.trained_sample_count,
    }


def evaluate_run(
    scored: ScoredData,
    outputs: OutputColumns,
    with_importance: bool,
    other_forecasts: Source | None,
    parsing_options: Mapping[str, Any],
    output_path: StrPath | None,
    aggregate: str | None = None,
    grouping: Grouping | None = None,
) -> dict[str, Any]:
    """`parsing_options` apply to `other_forecasts`. `output_path` gets the run's own.

    With `aggregate`, the thresholds apply to that statistic, and not to single targets.
    """
    outputs.check_variables(scored.run.task.targets)
    aggregate_scores = {}
    if aggregate is None:
        scored, forecasts = forecast_scored_data(scored)
    else:
        scored, forecasts, scores = evaluate_aggregate(scored, aggregate, outputs.thresholds)
        aggregate_scores = {"aggregate": scores}
        outputs = dataclasses.replace(outputs, thresholds={})
    other_columns = None
    if other_forecasts is not None:
        config = load_config(settings=to_data_settings(parsing_options)).data
        indices = scored.dataset.get_query_indices(scored.samples)
        names = list(forecasts.to_columns())
        other_columns = read_forecasts(other_forecasts, scored.samples, indices, config, names)
    if output_path is not None:
        table = build_query_table(scored.dataset, scored.samples)
        numbers = outputs.compute_columns(forecasts, scored.run.task.variables)
        times = build_time_columns(scored.samples, scored.dataset.task)
        table = table.assign(value=forecasts.queries.value, **numbers, **times)
        write_table(table, parse_path(output_path))
    result = score_forecasts(scored, forecasts, outputs.thresholds, other_columns)
    result |= aggregate_scores
    if grouping:
        result["groups"] = monitor_groups(scored, forecasts, grouping)
    if with_importance:
        result["importance"] = compute_selection_importance(scored).to_dict("records")
    return result


def compute_selection_importance(scored: ScoredData) -> pd.DataFrame:
    """On the run's own data it uses the validation split, as users choose features by it."""
    is_training_data = scored.dataset.digest == scored.run.metadata.data_digest
    validation = scored.dataset["val"]
    samples = validation if is_training_data and len(validation) else scored.samples
    return compute_importance(scored, samples)


def compute_importance(scored: ScoredData, samples: WindowSet) -> pd.DataFrame:
    """Returns the permutation importance of each input, on `samples` of the scored data set."""
    run = scored.run
    note_pipeline = None
    if scored.stores.is_used and run.metadata.notes and len(samples.table.notes):
        # Stored tokens of a window describe its own notes, so exchanged notes need the MLLM.
        readers = run.build_extracting_readers() if scored.stores.tokens else scored.stores
        note_pipeline = run.build_pipeline(readers)
    return compute_permutation_importance(scored.build_pipeline(), samples, note_pipeline)
