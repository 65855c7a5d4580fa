"""Applying a fitted note correction. It is a sum over notes, so each note's part is known."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int, Shaped

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import KNOT_LOGITS
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.embeddings.readers import NoteReader
from mmists_jax.inference.notes import pairs
from mmists_jax.runtime.ragged import compute_offsets, find_run_starts

VectorReader = Callable[[Shaped[np.ndarray, " notes"]], Float[np.ndarray, "notes width"]]
MAX_CHUNK_PAIR_COUNT = 2_000_000
MAX_CHUNK_NOTE_COUNT = 10_000
NORMAL_INTERVAL_WIDTH = 2.56  # from 0.1 to 0.9, in standard deviations
MAX_SPREAD_FACTOR = 5


class Contributions(NamedTuple):
    """Terms whose sum over each query is its correction, in the table's standard units."""

    query: Int[np.ndarray, " terms"]
    note: Int[np.ndarray, " terms"]
    value: Float[np.ndarray, " terms"]


@dataclasses.dataclass(frozen=True)
class NoteCorrection:
    """The fitted effects of notes' texts and timing on each variable's forecasts.

    In a split by time, a second period has weights that were also fitted to validation rows. It
    serves the origins from the start of the test split, which all of those rows precede.
    """

    # A text column is a regression for one variable, lag and target; `mix` marks those in use.
    mix: Float[np.ndarray, "variables lags targets"]
    text_weights: Float[np.ndarray, "periods width columns"]
    text_biases: Float[np.ndarray, "periods columns"]
    ranges: Float[np.ndarray, "variables 2 targets"]
    timing_weights: Float[np.ndarray, "periods variables knots"]
    spread_factors: Float[np.ndarray, " variables"]
    relative_errors: Float[np.ndarray, " variables"]  # a shift's standard error, over its size

    @property
    def is_active(self) -> bool:
        """Whether any note can change any forecast."""
        return bool(self.mix.any() or self.timing_weights.any())

    def to_arrays(self) -> dict[str, np.ndarray]:
        """Returns the fields by name, except empty ones, which a checkpoint cannot hold."""
        return {name: array for name, array in vars(self).items() if array.size}

    @staticmethod
    def from_arrays(arrays: dict[str, np.ndarray]) -> "NoteCorrection":
        """Restores a correction from the result of `to_arrays`."""
        empty = {"text_weights": np.zeros((1, 0, 0)), "text_biases": np.zeros((1, 0))}
        return NoteCorrection(**empty | arrays)

    @staticmethod
    def build_empty(task: Task) -> "NoteCorrection":
        """Returns an inactive correction for the variables of `task`."""
        count = len(task.variables)
        arrays = {
            "mix": np.zeros((count, pairs.LAG_COUNT, pairs.TARGET_COUNT)),
            "ranges": np.zeros((count, 2, pairs.TARGET_COUNT)),
            "timing_weights": np.zeros((1, count, len(pairs.TIMING_KNOTS))),
            "spread_factors": np.ones(count),
            "relative_errors": np.zeros(count),
        }
        return NoteCorrection.from_arrays(arrays)

    def extend_variables(self, task: Task) -> "NoteCorrection":
        """Returns the correction for a task with further variables, which no note changes."""
        arrays = vars(NoteCorrection.build_empty(task))
        for name in ("mix", "ranges", "spread_factors", "relative_errors"):
            arrays[name][: len(self.mix)] = getattr(self, name)
        padding = (0, 0), (0, len(task.variables) - len(self.mix)), (0, 0)
        arrays["timing_weights"] = np.pad(self.timing_weights, padding)
        arrays["text_weights"] = self.text_weights
        arrays["text_biases"] = self.text_biases
        return NoteCorrection(**arrays)

    def iterate_contributions(
        self,
        forecasts: Forecasts,
        samples: WindowSet,
        task: Task,
        read_vectors: VectorReader,
        shuffle_seed: int | None = None,
    ) -> Iterator[Contributions]:
        """Yields each note's terms of each query's correction. One item has all of a query's.

        Args:
            forecasts: The uncorrected forecasts of `samples`.
            samples: The windows, with their notes.
            task: The model's task.
            read_vectors: Embeds notes. It is called only if a text column is in use.
            shuffle_seed: For an experimental control, permutes the notes across windows.
        """
        offsets = compute_offsets(samples.count_rows("queries"))
        score_index = np.cumsum(self.mix > 0).reshape(self.mix.shape) * (self.mix > 0)
        chunk_index = np.cumsum(pairs.count_pairs(samples)) // MAX_CHUNK_PAIR_COUNT
        has_periods = len(self.timing_weights) > 1
        later_start = task.cutoffs[1] if has_periods and task.cutoffs else np.inf
        for start, stop in itertools.pairwise([*find_run_starts(chunk_index), len(samples)]):
            chunk = samples[start:stop]
            point = forecasts.point[offsets[start] : offsets[stop]]
            source_index = pairs.choose_source_indices(len(chunk), shuffle_seed)
            note_rows = pairs.list_history_notes(chunk)
            scores = self._compute_scores(samples.table.notes.text[note_rows], read_vectors)
            is_later = np.repeat(
                chunk.windows["origin"] >= later_start, chunk.count_rows("queries")
            )
            for note_pairs in pairs.iterate_note_query_pairs(chunk, point, task, source_index):
                rows = offsets[start] + note_pairs.rows
                variable = note_pairs.variable
                period = is_later[note_pairs.rows].astype(int)
                ranges = self.ranges[variable]
                query, note, knot, _ = note_pairs.timing
                timing = self.timing_weights[period[query], variable, knot]
                terms = [(rows[query], note, note_pairs.compute_timing_terms(timing, ranges))]
                if self.mix[variable].any():
                    query, note, lag, _ = note_pairs.lag_basis
                    keys = period[query, None], np.searchsorted(note_rows, note)[:, None]
                    text = note_pairs.compute_text_terms(
                        scores[*keys, score_index[variable, lag]], ranges
                    )
                    terms.append((rows[query], note, (text * self.mix[variable, lag]).sum(axis=1)))
                yield Contributions(*map(np.concatenate, zip(*terms, strict=True)))

    def _compute_scores(
        self, texts: Shaped[np.ndarray, " notes"], read_vectors: VectorReader
    ) -> Float[np.ndarray, "periods notes scores"]:
        """The first score is 0, for every column that is not in use."""
        distinct, index = np.unique(texts, return_inverse=True)
        period_count, column_count = self.text_biases.shape
        scores = np.zeros((period_count, len(distinct), 1 + column_count), np.float32)
        for start in range(0, len(distinct) if column_count else 0, MAX_CHUNK_NOTE_COUNT):
            rows = slice(start, start + MAX_CHUNK_NOTE_COUNT)
            products = read_vectors(distinct[rows]) @ self.text_weights
            scores[:, rows, 1:] = products + self.text_biases[:, None]
        return scores[:, index]


@dataclasses.dataclass(frozen=True)
class NoteShift:
    """A `Postprocessor` that applies a note correction. A window with no note is unchanged."""

    correction: NoteCorrection
    task: Task
    reader: NoteReader
    shuffle_seed: int | None = None

    def apply(self, forecasts: Forecasts, samples: WindowSet) -> Forecasts:
        """Shifts each forecast by its notes' correction, and rescales its spread."""
        correction = self.correction
        if not correction.is_active:
            return forecasts
        variable = forecasts.queries.variable
        shift = np.zeros(len(variable))
        has_note = np.zeros(len(variable), bool)
        arguments = self.task, self.reader.read_vectors, self.shuffle_seed
        for part in correction.iterate_contributions(forecasts, samples, *arguments):
            np.add.at(shift, part.query, part.value)
            has_note[part.query] = True
        shift *= self.task.scaling.scale[variable]
        low, median, high = forecasts.compute_quantiles().T
        deviation = (high - low) / NORMAL_INTERVAL_WIDTH
        error = correction.relative_errors[variable] * shift
        added = np.divide(error, deviation, out=np.zeros_like(shift), where=deviation > 0)
        factor = np.hypot(correction.spread_factors[variable], added).clip(max=MAX_SPREAD_FACTOR)
        stretch = np.where(has_note, factor - 1, 0)[:, None] * (forecasts.knots - median[:, None])
        change = _compute_shift_weights(forecasts) * (shift[:, None] + stretch)
        knots = np.sort(forecasts.knots + change, axis=1)
        return dataclasses.replace(forecasts, point=forecasts.point + shift, knots=knots)


def _compute_shift_weights(forecasts: Forecasts) -> Float[np.ndarray, "queries knots"]:
    """1, falling to 0 for knots at a point mass, such as no rain, which a shift must not move."""
    if not forecasts.has_distribution:
        return np.ones_like(forecasts.knots)
    slopes = np.gradient(forecasts.knots, KNOT_LOGITS, axis=1)
    typical = 0.3 * slopes.mean(axis=1, keepdims=True)
    return np.divide(slopes, typical, out=np.ones_like(slopes), where=typical > 0).clip(0, 1)
