"""Storing a run's held-out scores, and comparing the groups of later data with them."""

import dataclasses
import logging
from typing import Any

import pydantic

from mmists_jax.data.dataset import Dataset
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.embeddings.readers import MllmStores
from mmists_jax.errors import InputError
from mmists_jax.evaluation.monitoring.cells import compute_cells
from mmists_jax.evaluation.monitoring.groups import Grouping, score_groups
from mmists_jax.evaluation.monitoring.reference import Reference, fit_references
from mmists_jax.runs.directory import HELD_OUT_SCORES, RunDirectory
from mmists_jax.runs.held_out import ScoredData
from mmists_jax.runs.run import Run
from mmists_jax.runs.snapshot import RunSnapshot
from mmists_jax.runtime.devices import run_on_primary_host
from mmists_jax.runtime.filesystem import write_text

log = logging.getLogger("mmists")

# A larger split is scored on evenly spaced windows, with about this many rows in all.
MAX_HELD_OUT_ROW_COUNT = 1_000_000
_REFERENCES = pydantic.TypeAdapter(dict[str, Reference])


def store_held_out_scores(
    run: Run, dataset: Dataset, stores: MllmStores, directory: RunDirectory
) -> Run:
    """Scores the test split, or else the validation split, and returns `run` with the new file.

    A benchmark's test split is left for `evaluate`.
    """
    splits = (dataset[name] for name in ("test", "val"))
    samples = next((split for split in splits if split.count_rows("queries").any()), None)
    if samples is None or run.config.data.benchmark:
        return run
    samples = samples[samples.count_rows("queries") > 0].select_subsample(MAX_HELD_OUT_ROW_COUNT)
    content = run.snapshot.files.get(HELD_OUT_SCORES)
    if content is None:
        forecasts = run.drop_refit().build_pipeline(stores).compute_forecasts(samples)
        references = fit_references(compute_cells(forecasts, samples, run.task))
        content = _REFERENCES.dump_json(references, indent=1)
    run_on_primary_host(lambda: write_text(directory.path / HELD_OUT_SCORES, content.decode()))
    snapshot = RunSnapshot(run.snapshot.files | {HELD_OUT_SCORES: content})
    return dataclasses.replace(run, snapshot=snapshot)


def choose_default_split(table: object, by: object) -> str:
    """Monitoring covers all of a new table, of which the test split may hold only a few ids."""
    return "test" if table is None or by is None else "all"


def monitor_groups(
    scored: ScoredData, forecasts: Forecasts, grouping: Grouping
) -> list[dict[Any, Any]]:
    """Returns the rows of `evaluate(by=...)`, from the run's `forecasts` of the scored data."""
    cells = compute_cells(forecasts, scored.samples, scored.run.task)
    references = _parse_references(scored.run.snapshot)
    if references is None:
        log.warning(
            "The model keeps no held-out scores, so each group is compared with all the scored "
            "windows, and a change in all groups is not flagged. A newly fitted model keeps them."
        )
        references = fit_references(cells)
    table = score_groups(cells, grouping.compute_keys(cells, scored.samples.table), references)
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _parse_references(snapshot: RunSnapshot) -> dict[str, Reference] | None:
    content = snapshot.files.get(HELD_OUT_SCORES)
    try:
        return None if content is None else _REFERENCES.validate_json(content)
    except pydantic.ValidationError:
        raise InputError(
            f"the run's {HELD_OUT_SCORES} is corrupt; delete it, and run the train command again"
        ) from None
