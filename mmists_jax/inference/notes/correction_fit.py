"""Fitting the note correction: stacking out-of-fold regressions, if validation confirms a gain."""

import dataclasses
import logging
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task
from mmists_jax.evaluation import metrics
from mmists_jax.evaluation.bootstrap import estimate_paired_difference
from mmists_jax.inference.notes import pairs
from mmists_jax.inference.notes.correction import NoteCorrection, VectorReader
from mmists_jax.inference.notes.regression import (
    VALIDATION_FOLD,
    TextFeatures,
    fit_text,
    fit_timing,
)

log = logging.getLogger("mmists")

# Larger splits are subsampled, to bound time and memory.
MAX_PAIR_COUNT = 4_000_000
MAX_NOTE_COUNT = 20_000
BLOCK_WINDOW_COUNT = 50
# A variable needs this many training windows with notes, and validation this many clusters.
MIN_WINDOW_COUNT = 20
MIN_CLUSTER_COUNT = 5
# Targets are clipped to the quantiles this far from either end.
OUTLIER_FRACTION = 0.002
STACKING_PENALTY = 2.0
# The model has fitted the train split's errors, so a validation error counts this many times.
VALIDATION_WEIGHT = 6.0
# The correction grows from nothing to its full size between these validation gains and z-scores.
GAIN_RANGE = (0.003, 0.01)
Z_SCORE_RANGE = (1.0, 2.0)


class _Errors(NamedTuple):
    """Of each query. A control stack has only columns that use no note, such as a constant."""

    uncorrected: Float[np.ndarray, " queries"]
    final: Float[np.ndarray, " queries"]  # the only one stacked with the validation errors
    notes: Float[np.ndarray, " queries"]
    controls: Float[np.ndarray, " queries"]
    controls_and_notes: Float[np.ndarray, " queries"]


class _VariableFit(NamedTuple):
    mix: Float[np.ndarray, " columns"]  # of the text columns
    ranges: Float[np.ndarray, "2 targets"]
    text_weights: Float[np.ndarray, "2 components used"]
    text_biases: Float[np.ndarray, "2 used"]
    timing_weights: Float[np.ndarray, "2 knots"]
    errors: _Errors


def fit_note_correction(
    train: WindowSet,
    validation: WindowSet,
    compute_forecasts: Callable[[WindowSet], Forecasts],
    task: Task,
    read_vectors: VectorReader,
    shuffle_seed: int | None = None,
) -> NoteCorrection:
    """Returns an inactive correction unless it lowers the error of `compute_forecasts`."""
    train = _select_fitted_samples(train)
    validation = _select_fitted_samples(validation)
    cluster_count = len(np.unique(metrics.assign_clusters(validation, task)))
    if len(train) < MIN_WINDOW_COUNT or cluster_count < MIN_CLUSTER_COUNT:
        log.warning(
            f"The notes change no forecast, as they are too few to learn from: {len(train):,} "
            f"training windows have one, where {MIN_WINDOW_COUNT} must, and {cluster_count:,} "
            f"validation ids or periods of two horizons, where {MIN_CLUSTER_COUNT} must."
        )
        return NoteCorrection.build_empty(task)
    windows = np.concatenate([train.windows, validation.windows])
    samples = dataclasses.replace(train, windows=windows, prior=None)
    point = np.concatenate([compute_forecasts(part).point for part in (train, validation)])
    queries = samples.gather_queries()
    fold = _assign_folds(samples, len(train), task)
    source_index = pairs.choose_source_indices(len(samples), shuffle_seed)
    note_rows = pairs.list_history_notes(samples)
    is_in_history = [
        np.isin(note_rows, pairs.list_history_notes(samples[source_index[fold == index]]))
        for index in range(VALIDATION_FOLD + 1)
    ]
    features = TextFeatures(
        read_vectors(samples.table.notes.text[note_rows]), np.stack(is_in_history)
    )

    fits = {}
    columns = np.zeros((len(_Errors._fields), len(point)))
    value = task.scaling.standardise_values(queries.value, queries.variable)
    for note_pairs in pairs.iterate_note_query_pairs(samples, point, task, source_index):
        sample = queries.sample[note_pairs.rows]
        if len(np.unique(sample[sample < len(train)])) >= MIN_WINDOW_COUNT:
            lag_basis = note_pairs.lag_basis._replace(
                note=np.searchsorted(note_rows, note_pairs.lag_basis.note)
            )
            note_pairs = dataclasses.replace(note_pairs, lag_basis=lag_basis)
            fit = _fit_variable(note_pairs, value[note_pairs.rows], sample, fold[sample], features)
            columns[:, note_pairs.rows] = fit.errors
            is_scored = sample >= len(train)
            # A variable must gain on its own, and the table's test below counts those that do not.
            if (fit.errors.notes**2 - fit.errors.uncorrected**2)[is_scored].sum() < 0:
                fits[note_pairs.variable] = fit

    is_held_out = queries.sample >= len(train)
    errors = _Errors(*columns[:, is_held_out])
    gain, z_score = _measure_gain(validation, errors, task)
    # The train split chose the columns, so only the excess of its z-score counts, and by half.
    _, train_z_score = _measure_gain(train, _Errors(*columns[:, ~is_held_out]), task)
    z_score += np.clip(train_z_score - Z_SCORE_RANGE[1], 0, 3) / 2
    strength = np.interp(z_score, Z_SCORE_RANGE, (0, 1)) * np.interp(gain, GAIN_RANGE, (0, 1))
    if not strength:
        log.warning("The notes gain nothing beyond noise on validation, and change no forecast.")
        return NoteCorrection.build_empty(task)
    log.info(f"In windows that have notes, they lower the validation MSE by {gain:.1%}.")
    correction = _build_correction(fits, features, float(strength), task)
    for variable in fits:
        error, final = (x[queries.variable[is_held_out] == variable] for x in errors[:2])
        spread = _fit_spread(error, strength * (error - final))
        correction.spread_factors[variable], correction.relative_errors[variable] = spread
    return correction


def _fit_spread(
    error: Float[np.ndarray, " queries"], shift: Float[np.ndarray, " queries"]
) -> tuple[float, float]:
    """Splits the remaining variance into a constant and a part proportional to the shift's square.

    Returns the root of the constant, relative to the uncorrected error, and of that proportion.
    """
    remaining = (error - shift) ** 2
    size = shift**2
    slope = np.clip(np.mean((size - size.mean()) * remaining) / (size.var() + 1e-30), 0, 1)
    constant = max(1 - slope * size.mean() / (remaining.mean() + 1e-30), 0.25)
    narrowing = min(abs(error - shift).sum() / (abs(error).sum() + 1e-30), 1)
    return float(narrowing * np.sqrt(constant)), float(np.sqrt(slope))


def _select_fitted_samples(samples: WindowSet) -> WindowSet:
    """Evenly spaced blocks of the windows with notes. Neighbouring windows share their notes."""
    samples = samples[pairs.count_pairs(samples) > 0]
    block = np.arange(len(samples)) // BLOCK_WINDOW_COUNT
    selected = samples
    stride = 1
    while len(selected) > 2 * BLOCK_WINDOW_COUNT and (
        pairs.count_pairs(selected).sum() > MAX_PAIR_COUNT
        or len(pairs.list_history_notes(selected)) > MAX_NOTE_COUNT
    ):
        stride += 1 + stride // 4
        selected = samples[block % stride == 0]
    if stride > 1:
        log.info(f"The notes' fit uses {len(selected):,} of a split's {len(samples):,} windows.")
    return selected


def _fit_variable(
    note_pairs: pairs.NoteQueryPairs,
    value: Float[np.ndarray, " queries"],
    sample: Int[np.ndarray, " queries"],
    fold: Int[np.ndarray, " queries"],
    features: TextFeatures,
) -> _VariableFit:
    targets = note_pairs.to_targets(value)
    is_training = fold < VALIDATION_FOLD
    ranges = np.quantile(targets[is_training], [OUTLIER_FRACTION, 1 - OUTLIER_FRACTION], axis=0)
    targets = targets.clip(*ranges)
    text = fit_text(note_pairs, targets, ranges, fold, features)
    timing_column, timing_weights = fit_timing(note_pairs, targets[:, 0], fold)
    columns = np.column_stack([text.columns, timing_column])
    unit = note_pairs.units[:, 0]
    error = targets[:, 0] * unit
    levels = note_pairs.to_targets(note_pairs.forecast).clip(*ranges) * note_pairs.units
    controls = np.column_stack([unit, -unit, -levels[:, 1:]])
    mix = _stack_columns(columns, error, np.where(is_training, 1, VALIDATION_WEIGHT), sample)
    stacked = (
        error - x @ _stack_columns(x, error, is_training * 1.0, sample)
        for x in (columns, controls, np.hstack([controls, columns]))
    )
    is_used = mix[:-1] > 0
    errors = _Errors(error, error - columns @ mix, *stacked)
    used_text = text.weights[..., is_used], text.biases[:, is_used]
    return _VariableFit(mix[:-1], ranges, *used_text, mix[-1] * timing_weights, errors)


def _build_correction(
    fits: dict[int, _VariableFit],
    features: TextFeatures,
    strength: float,
    task: Task,
) -> NoteCorrection:
    empty = NoteCorrection.build_empty(task)
    periods = slice(1 if task.cutoffs is None else 2)
    mix = empty.mix
    ranges = empty.ranges
    timing = np.repeat(empty.timing_weights, 2, axis=0)
    for variable, fit in fits.items():
        mix[variable] = strength * fit.mix.reshape(mix.shape[1:])
        ranges[variable] = fit.ranges
        timing[:, variable] = strength * fit.timing_weights
    weights, biases = features.to_vector_weights(
        np.concatenate([fit.text_weights[periods] for fit in fits.values()], axis=2),
        np.concatenate([fit.text_biases[periods] for fit in fits.values()], axis=1),
    )
    return dataclasses.replace(
        empty, text_weights=weights, text_biases=biases, timing_weights=timing[periods]
    )


def _assign_folds(samples: WindowSet, train_count: int, task: Task) -> Int[np.ndarray, " samples"]:
    """Contiguous periods, or in a split by id, ranges of ids, as neighbours share their errors."""
    train = samples[:train_count]
    keys = metrics.get_group_keys(train) if task.cutoffs is None else train.windows["origin"]
    fold = np.full(len(samples), VALIDATION_FOLD)
    fold[np.argsort(keys, kind="stable")] = np.arange(train_count) * VALIDATION_FOLD // train_count
    return fold


def _stack_columns(
    columns: Float[np.ndarray, "queries columns"],
    error: Float[np.ndarray, " queries"],
    weight: Float[np.ndarray, " queries"],
    sample: Int[np.ndarray, " queries"],
) -> Float[np.ndarray, " columns"]:
    """Non-negative ridge weights, with a penalty that falls as the windows become many."""
    import scipy.optimize  # it takes half a second to import, and only this stage needs it

    weight = weight / weight.sum()
    penalty = STACKING_PENALTY * (weight @ error**2) / len(np.unique(sample[weight > 0]))
    gram = (columns.T * weight) @ columns
    factor = np.linalg.cholesky(gram + (penalty + 1e-12 * (1 + gram.max())) * np.eye(len(gram)))
    target = np.linalg.solve(factor, (weight * error) @ columns)
    mix = scipy.optimize.nnls(factor.T, target, maxiter=100 * len(gram))[0]
    return np.where(mix > 1e-6, mix, 0)  # rounding gives columns of zeros a weight


def _measure_gain(samples: WindowSet, errors: _Errors, task: Task) -> tuple[float, float]:
    """Returns the fraction of the MSE that the notes remove, and its z-score.

    Each is the lower of those without and with the controls, as frequent notes can act as one.
    """
    queries = samples.gather_queries()
    cluster = metrics.assign_clusters(samples, task)
    counts = metrics.sum_by_cluster(None, queries, cluster, task)
    results = []
    for pair in (errors.uncorrected, errors.notes), (errors.controls, errors.controls_and_notes):
        before, after = (metrics.sum_by_cluster(x**2, queries, cluster, task) for x in pair)
        gain = estimate_paired_difference(before, after, counts, resamples=500)
        if gain.estimate <= 0 or gain.low is None:
            return 0.0, 0.0
        loss = np.mean(before.sum(axis=0) / counts.sum(axis=0))
        z_score = 1.96 * gain.estimate / max(gain.estimate - gain.low, 1e-30)
        results.append((gain.estimate / loss, z_score))
    fraction, z_score = np.min(results, axis=0)
    return float(fraction), float(z_score)
