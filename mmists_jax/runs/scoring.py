"""The result of `evaluate`, with its optional parts."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mmists_jax.config import load_config, to_data_settings
from mmists_jax.paths import StrPath, parse_path
from mmists_jax.runs.importance import compute_permutation_importance
from mmists_jax.runs.inputs import ScoredData
from mmists_jax.sources.export import build_query_table, build_time_columns
from mmists_jax.tabular.files import Source
from mmists_jax.tabular.forecasts import read_forecasts
from mmists_jax.tabular.outputs import OutputColumns
from mmists_jax.tabular.writer import write_table


def score_data(
    scored: ScoredData,
    split: str,
    outputs: OutputColumns,
    with_importance: bool,
    other_forecasts: Source | None,
    parsing_options: Mapping[str, Any],
    output_path: StrPath | None,
) -> dict[str, Any]:
    """`parsing_options` apply to `other_forecasts`. `output_path` gets the run's own."""
    model, dataset, samples, store, trained_count = scored
    forecasts = model.compute_forecasts(samples, store)
    others = None
    if other_forecasts is not None:
        config = load_config(settings=to_data_settings(parsing_options)).data
        indices, columns = dataset.get_query_indices(samples), list(forecasts.to_columns())
        others = read_forecasts(other_forecasts, samples, indices, config, columns)
    if output_path is not None:
        table = build_query_table(dataset, samples).assign(value=forecasts.queries.value)
        numbers = outputs.compute_columns(forecasts, model.task.variables)
        times = build_time_columns(samples, dataset.task)
        write_table(table.assign(**numbers, **times), parse_path(output_path))
    result = model.compute_scores(samples, store, split, forecasts, others, outputs.thresholds)
    if with_importance:
        result["importance"] = compute_scored_importance(scored).to_dict("records")
    return result | {"trained_samples": trained_count}


def compute_scored_importance(scored: ScoredData) -> pd.DataFrame:
    """On the run's own data it uses the validation split, as users choose features by it."""
    is_own = scored.dataset.digest == scored.model.metadata.data_digest
    samples = scored.dataset["val"] if is_own else scored.samples
    return compute_permutation_importance(scored.model, samples, scored.store)
