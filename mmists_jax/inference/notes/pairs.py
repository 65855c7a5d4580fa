"""Each query paired with the notes of its window's history, and the bases of their time gaps."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.runtime.ragged import expand_ranges

# A text's effect varies over the lag basis. Each of its functions, called a lag, is triangular in
# the gap from note to query or, for the latest note, in the lead time. Gaps are fractions of
# history plus horizon, and their knots are half an octave apart.
GAP_KNOTS = np.arange(-6, 0, 0.5)
LEAD_KNOTS = np.linspace(0, 1, 3)
LAG_COUNT = len(GAP_KNOTS) + len(LEAD_KNOTS)
# A note's existence acts through a finer basis, which resolves an hour of two weeks.
TIMING_KNOTS = np.linspace(0, 1, 385)
# What a text is regressed on: the forecast's error, the value, and the value within its series.
TARGET_COUNT = 3


class Entries(NamedTuple):
    """The nonzero values of a basis at each pair of a query and a note."""

    query: Int[np.ndarray, " entries"]
    note: Int[np.ndarray, " entries"]  # a row of the table's notes
    column: Int[np.ndarray, " entries"]
    weight: Float[np.ndarray, " entries"]


@dataclasses.dataclass(frozen=True)
class NoteQueryPairs:
    """One variable's queries whose window has a note. Values are in the table's standard units."""

    variable: int
    rows: Int[np.ndarray, " queries"]  # of the forecasts
    forecast: Float[np.ndarray, " queries"]
    anchors: Float[np.ndarray, "queries targets"]
    units: Float[np.ndarray, "queries targets"]
    lag_basis: Entries  # a query's weights at one lag sum to at most 1
    timing: Entries

    def to_targets(self, value: Float[np.ndarray, " queries"]) -> Float[np.ndarray, "queries 3"]:
        """Converts each query's `value` to the targets that texts are regressed on."""
        return (value[:, None] - self.anchors) / self.units

    def compute_text_terms(
        self, scores: Float[np.ndarray, "entries targets"], ranges: Float[np.ndarray, "2 targets"]
    ) -> Float[np.ndarray, "entries targets"]:
        """How far each entry's score is from the forecast. Both stay within the fitted `ranges`."""
        query = self.lag_basis.query
        current = self.to_targets(self.forecast).clip(*ranges)
        differences = (scores.clip(*ranges) - current[query]) * self.units[query]
        return differences * self.lag_basis.weight[:, None]

    def compute_timing_terms(
        self, weights: Float[np.ndarray, " entries"], ranges: Float[np.ndarray, "2 targets"]
    ) -> Float[np.ndarray, " entries"]:
        """A query's sum stays within the fitted errors, however many notes arrive at once."""
        query = self.timing.query
        terms = weights * self.timing.weight
        total = np.bincount(query, terms, len(self.rows))
        limited = total.clip(min(ranges[0, 0], 0), max(ranges[1, 0], 0))
        factor = np.divide(limited, total, out=np.ones_like(total), where=total != 0)
        return terms * (factor * self.units[:, 0])[query]


def iterate_note_query_pairs(
    samples: WindowSet,
    point: Float[np.ndarray, " all_queries"],
    task: Task,
    source_index: Int[np.ndarray, " samples"],
) -> Iterator[NoteQueryPairs]:
    """Yields the pairs of each variable that has any. `point` holds the uncorrected forecasts.

    Each window takes the notes of the one at its `source_index`, from `choose_source_indices`.
    """
    queries = samples.gather_queries()
    windows = samples.windows[source_index]
    has_notes = samples.count_rows("notes")[source_index] > 0
    center, scale = _compute_series_scales(samples, task)
    for variable in np.unique(queries.variable[has_notes[queries.sample]]).tolist():
        rows = np.flatnonzero((queries.variable == variable) & has_notes[queries.sample])
        sample = queries.sample[rows]
        lead = queries.time[rows]
        note, query = expand_ranges(*windows["notes"][sample].T)
        age = windows["origin"][sample[query]] - samples.table.notes.time[note]
        gap = (age + lead[query]) / task.window

        by_gap = _evaluate_basis(query, note, np.log2(gap.clip(min=1e-9)), GAP_KNOTS)
        latest = windows["notes"][sample, 1] - 1
        by_lead = _evaluate_basis(np.arange(len(rows)), latest, lead / task.horizon, LEAD_KNOTS)
        by_lead = by_lead._replace(column=by_lead.column + len(GAP_KNOTS))
        lag_basis = Entries(*map(np.concatenate, zip(by_gap, by_lead, strict=True)))
        cell = lag_basis.query * LAG_COUNT + lag_basis.column
        lag_basis = lag_basis._replace(
            weight=lag_basis.weight / np.bincount(cell, lag_basis.weight).clip(1)[cell]
        )

        forecast = task.scaling.standardise_values(point[rows], queries.variable[rows])
        unit = scale[sample, variable]
        anchors = np.column_stack([forecast, np.zeros(len(rows)), center[sample, variable]])
        units = np.column_stack([unit, np.ones(len(rows)), unit])
        timing = _evaluate_basis(query, note, gap, TIMING_KNOTS)
        yield NoteQueryPairs(variable, rows, forecast, anchors, units, lag_basis, timing)


def count_pairs(samples: WindowSet) -> Int[np.ndarray, " samples"]:
    """Returns each window's number of pairs of a query and a note."""
    return samples.count_rows("queries") * samples.count_rows("notes")


def list_history_notes(samples: WindowSet) -> Int[np.ndarray, " notes"]:
    """The rows of the table's notes that lie in any of these histories, in order."""
    start, stop = (
        np.bincount(edge, minlength=len(samples.table.notes) + 1)
        for edge in samples.windows["notes"].T
    )
    return np.flatnonzero(np.cumsum(start - stop))


def choose_source_indices(
    sample_count: int, shuffle_seed: int | None
) -> Int[np.ndarray, " samples"]:
    """Returns the window that each takes its notes from: itself, unless there is a seed."""
    if shuffle_seed is None:
        return np.arange(sample_count)
    return np.random.default_rng(shuffle_seed).permutation(sample_count)


def _compute_series_scales(samples: WindowSet, task: Task) -> Float[np.ndarray, "2 samples vars"]:
    """Each history's center, and its scale relative to the variable's typical one."""
    assert task.series_scaling is not None
    parts = [
        task.series_scaling.compute_scales(chunk.gather_histories(), task.scaling)
        for chunk in samples.iterate_chunks()
    ]
    scales = np.concatenate(parts, axis=1)
    scales[1] /= task.series_scaling.typical_scale
    return scales


def _evaluate_basis(
    query: Int[np.ndarray, " pairs"],
    note: Int[np.ndarray, " pairs"],
    x: Float[np.ndarray, " pairs"],
    knots: Float[np.ndarray, " knots"],
) -> Entries:
    """Linear interpolation between evenly spaced `knots`, constant beyond them."""
    position = ((x - knots[0]) / (knots[1] - knots[0])).clip(0, len(knots) - 1)
    left = position.astype(int).clip(max=len(knots) - 2)
    column = np.append(left, left + 1)
    weight = np.append(left + 1 - position, position - left)
    kept = np.flatnonzero(weight > 1e-6)
    return Entries(query[kept % len(x)], note[kept % len(x)], column[kept], weight[kept])
