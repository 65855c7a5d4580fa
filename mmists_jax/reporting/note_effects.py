"""The notes that moved forecasts the most."""

import numpy as np
import pandas as pd

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.times import format_time
from mmists_jax.embeddings.readers import NoteReader
from mmists_jax.runs.run import TrainedRun

SHOWN_NOTE_COUNT = 10
MAX_TEXT_LENGTH = 400


def list_largest_note_effects(
    run: TrainedRun, samples: WindowSet, reader: NoteReader, final: Forecasts
) -> pd.DataFrame:
    """Each note with the forecast that it moved the most, in standard deviations, largest first."""
    task = run.task
    table = samples.table
    correction = run.note_correction
    if correction is None:
        return pd.DataFrame()
    pipeline = run.builder.build_uncorrected_pipeline(run.weights, run.best)
    forecasts = pipeline.compute_forecasts(samples)
    largest = []
    arguments = forecasts, samples, task, reader.read_vectors, run.config.train.shuffle_seed
    for terms in correction.iterate_contributions(*arguments):
        sums = pd.Series(terms.value).groupby([terms.note, terms.query]).sum()
        largest.append(_select_largest(sums[sums != 0]))
    effects = _select_largest(pd.concat(largest)) if largest else pd.Series()
    if effects.empty:
        return pd.DataFrame()
    note, query = (effects.index.get_level_values(level).to_numpy() for level in (0, 1))
    variable = forecasts.queries.variable[query]
    times = samples.target_rows.time[samples.locate_queries()[query]]
    texts = pd.Series(table.notes.text[note], dtype=str)
    rows = {
        "id": [table.ids[record] for record in table.notes.record[note]],
        "noted at": [format_time(time, table.clock) for time in table.notes.time[note]],
        "note": texts.mask(texts.str.len() > MAX_TEXT_LENGTH, texts.str[:MAX_TEXT_LENGTH] + "..."),
        "variable": np.array(task.variables)[variable],
        "forecast for": [format_time(time, table.clock) for time in times],
        "change": [f"{x:+.4g}" for x in effects.to_numpy() * task.scaling.scale[variable]],
        "forecast": [f"{x:.4g}" for x in final.point[query]],
        "true value": [f"{x:.4g}" for x in final.queries.value[query]],
    }
    return pd.DataFrame(rows).drop(columns=[] if task.has_ids else "id")


def _select_largest(effects: pd.Series) -> pd.Series:
    """`effects` are indexed by note and query."""
    ordered = effects.sort_values(key=abs, ascending=False, kind="stable")
    return ordered[~ordered.index.get_level_values(0).duplicated()].head(SHOWN_NOTE_COUNT)
