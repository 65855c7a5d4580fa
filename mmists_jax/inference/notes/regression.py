"""Cross-validated ridge regressions of one variable, on notes' texts and on their timing.

Folds below VALIDATION_FOLD divide the train split. Each is predicted from the others, which
chooses the penalties, and the validation fold is predicted from all of them.
"""

import functools
from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse
from jaxtyping import Bool, Float, Int

from mmists_jax.inference.notes.pairs import LAG_COUNT, TARGET_COUNT, TIMING_KNOTS, NoteQueryPairs

VALIDATION_FOLD = 4
# The folds that each model is fitted to. Model i predicts fold i, and the last has every fold.
FITTED_FOLDS = ~np.eye(VALIDATION_FOLD + 2, VALIDATION_FOLD + 1, dtype=bool)
FITTED_FOLDS[:-1, VALIDATION_FOLD] = False
COMPONENT_COUNT = 1024
TEXT_PENALTIES = np.geomspace(1e-4, 1e-1, 7)
TIMING_PENALTIES = np.geomspace(1e-4, 10, 11)
# A text column is kept if its out-of-fold correlation is this many standard errors above 0.
MIN_Z_SCORE = 1.5
# The timing effect's prior is a sum of Gaussian kernels of these lengths, in knots.
TIMING_LENGTHS = (1, 4, 16)


class TextFeatures:
    """The notes' standardised principal components, and each model's decomposition of them."""

    def __init__(
        self,
        vectors: Float[np.ndarray, "notes width"],
        is_in_history: Bool[np.ndarray, "folds notes"],
    ) -> None:
        """Overwrites `vectors`. `is_in_history` marks the notes in the histories of each fold."""
        is_training = np.asarray(is_in_history[:VALIDATION_FOLD].any(axis=0))
        self._mean, spread = (
            f(vectors, axis=0, where=is_training[:, None]) for f in (np.mean, np.std)
        )
        gain = 1 / (spread + 0.1 * spread.mean() + 1e-12)
        vectors -= self._mean
        vectors *= gain
        axes = _find_principal_axes(vectors[is_training])
        self.values = vectors @ axes
        norm = np.sqrt((self.values[is_training] ** 2).sum(axis=1).mean()) + 1e-6
        self.values /= norm
        self._projection = gain[:, None] * axes / norm
        self.is_in_history = is_in_history
        self._models = []
        for folds in FITTED_FOLDS:
            x = self.values[is_in_history[folds].any(axis=0)]
            mean = x.sum(axis=0) / max(1, len(x))
            x -= mean
            variances, basis = scipy.linalg.eigh(x.T @ x / max(1, len(x)), driver="evd")
            self._models.append((mean, variances.clip(min=0), basis, max(1, len(x))))

    def solve_ridge(
        self, model: int, targets: Float[np.ndarray, "notes columns"]
    ) -> tuple[Float[np.ndarray, "penalties components columns"], Float[np.ndarray, " components"]]:
        """Returns weights, and the mean that they apply around. Other notes' targets must be 0."""
        mean, variances, basis, count = self._models[model]
        covariance = (self.values.T @ targets - np.outer(mean, targets.sum(axis=0))) / count
        gains = (1 / (variances + TEXT_PENALTIES[:, None])).astype(np.float32)
        return basis @ (gains[..., None] * (basis.T @ covariance)), mean

    def to_vector_weights(
        self,
        weights: Float[np.ndarray, "periods components columns"],
        biases: Float[np.ndarray, "periods columns"],
    ) -> tuple[Float[np.ndarray, "periods width columns"], Float[np.ndarray, "periods columns"]]:
        """The same scores, as a linear function of the stored vectors."""
        expanded = (self._projection @ weights).astype(np.float32)
        return expanded, biases - self._mean @ expanded


class TextFit(NamedTuple):
    """Weights and biases are of the last two models. A column is a lag and a target."""

    columns: Float[np.ndarray, "queries columns"]  # out-of-fold corrections; 0 if not significant
    weights: Float[np.ndarray, "2 components columns"]
    biases: Float[np.ndarray, "2 columns"]


def fit_text(
    note_pairs: NoteQueryPairs,
    targets: Float[np.ndarray, "queries targets"],
    ranges: Float[np.ndarray, "2 targets"],
    fold: Int[np.ndarray, " queries"],
    features: TextFeatures,
) -> TextFit:
    """Regresses each note's vector on the mean target of its queries, at each lag.

    `note_pairs.lag_basis.note` must index the rows of `features`.
    """
    query, note, lag, weight = note_pairs.lag_basis
    is_training = fold < VALIDATION_FOLD
    note_count = len(features.values)
    mean_target = targets[is_training].mean(axis=0)
    centered = targets - mean_target
    query_to_note = scipy.sparse.csr_array(
        (weight, (note * LAG_COUNT + lag, query)), (note_count * LAG_COUNT, len(fold))
    )

    def average_targets(is_used: Bool[np.ndarray, " queries"]) -> Float[np.ndarray, "notes _"]:
        sums = query_to_note @ (np.column_stack([centered, np.ones(len(fold))]) * is_used[:, None])
        sums, counts = np.split(sums.reshape(note_count, LAG_COUNT, -1), [-1], axis=2)
        typical = counts.sum(axis=0) / (counts > 0).sum(axis=0).clip(min=1)
        return (2 * sums / (counts + typical + 1e-12)).reshape(note_count, -1).astype(np.float32)

    solutions = [
        features.solve_ridge(model, average_targets(folds[fold]))
        for model, folds in enumerate(FITTED_FOLDS)
    ]
    moments = np.zeros((3, len(TEXT_PENALTIES), LAG_COUNT * TARGET_COUNT))
    for index, (weights, mean) in enumerate(solutions[:VALIDATION_FOLD]):
        rows = features.is_in_history[index]
        scores = (features.values[rows] - mean) @ weights
        products = scores * average_targets(fold == index)[rows]
        moments += [x.sum(axis=1) for x in (products, products**2, scores**2)]
    covariance, product_squares, variance = moments
    explained = covariance.clip(min=0) ** 2 / (variance + 1e-30)
    explained = explained.reshape(-1, LAG_COUNT, TARGET_COUNT)
    best = np.tile(explained.sum(axis=1).argmax(axis=0), LAG_COUNT)  # a penalty for each target
    column = np.arange(len(best))
    is_significant = (covariance > MIN_Z_SCORE * np.sqrt(product_squares))[best, column]
    chosen = np.stack([weights[best, :, column].T for weights, _ in solutions])
    offsets = np.stack([-mean @ chosen[model] for model, (_, mean) in enumerate(solutions)])

    scores = np.zeros((len(query), TARGET_COUNT))
    for index in range(VALIDATION_FOLD + 1):
        of_notes = features.values @ chosen[index] + offsets[index]
        rows = fold[query] == index
        scores[rows] = of_notes.reshape(note_count, LAG_COUNT, -1)[note[rows], lag[rows]]
    # Ridge scores are shrunk. They are compared with the forecast, so they need their full scale.
    pooled = _sum_by_lag(note_pairs, scores * weight[:, None])[is_training]
    presence = _sum_by_lag(note_pairs, weight[:, None])[is_training]
    slope = (pooled * presence * centered[is_training, None]).sum(axis=0)
    slope = (slope / ((pooled**2).sum(axis=0) + 1e-12)).clip(min=0)
    mean_target[0] = 0  # the model's bias is no effect of a text
    terms = note_pairs.compute_text_terms(scores * slope[lag] + mean_target, ranges)
    columns = _sum_by_lag(note_pairs, terms).reshape(len(fold), -1) * is_significant
    biases = offsets[-2:] * slope.ravel() + np.tile(mean_target, LAG_COUNT)
    return TextFit(columns, chosen[-2:] * slope.ravel(), biases)


def fit_timing(
    note_pairs: NoteQueryPairs,
    residual: Float[np.ndarray, " queries"],
    fold: Int[np.ndarray, " queries"],
) -> tuple[Float[np.ndarray, " queries"], Float[np.ndarray, "2 knots"]]:
    """Returns out-of-fold corrections, and the weights of the last two models."""
    query, _, knot, weight = note_pairs.timing
    design = scipy.sparse.csr_array((weight, (query, knot)), (len(fold), len(TIMING_KNOTS)))
    parts = [(design[fold == i], residual[fold == i]) for i in range(VALIDATION_FOLD + 1)]
    grams = np.stack([(x.T @ x).toarray() for x, _ in parts])
    covariances = np.stack([x.T @ y for x, y in parts])
    factor = _get_timing_factor()
    solutions = []
    for folds in FITTED_FOLDS:
        variances, basis = np.linalg.eigh(factor.T @ grams[folds].sum(axis=0) @ factor)
        basis = factor @ basis
        penalties = TIMING_PENALTIES * max(1, folds[fold].sum())
        gains = 1 / (variances.clip(min=0)[:, None] + penalties)
        solutions.append(basis @ (gains * (covariances[folds].sum(axis=0) @ basis)[:, None]))
    predictions = np.zeros((len(fold), len(TIMING_PENALTIES)))
    for index, (x, _) in enumerate(parts):
        predictions[fold == index] = x @ solutions[index]
    best = ((residual[:, None] - predictions)[fold < VALIDATION_FOLD] ** 2).sum(axis=0).argmin()
    column = predictions[:, best].clip(residual.min(initial=0), residual.max(initial=0))
    return column * note_pairs.units[:, 0], np.stack(solutions[-2:])[..., best]


@functools.cache
def _get_timing_factor() -> Float[np.ndarray, "knots rank"]:
    """A square root of the prior's covariance between knots."""
    distance = np.subtract.outer(*[np.arange(len(TIMING_KNOTS))] * 2)
    kernel = np.mean([np.exp(-0.5 * (distance / length) ** 2) for length in TIMING_LENGTHS], axis=0)
    variances, basis = np.linalg.eigh(kernel)
    return (basis * np.sqrt(variances.clip(min=0)))[:, variances > 2e-3 * variances.max()]


def _sum_by_lag(
    note_pairs: NoteQueryPairs, values: Float[np.ndarray, "entries width"]
) -> Float[np.ndarray, "queries lags width"]:
    cell = note_pairs.lag_basis.query * LAG_COUNT + note_pairs.lag_basis.column
    size = len(note_pairs.rows) * LAG_COUNT
    sums = np.column_stack([np.bincount(cell, column, size) for column in values.T])
    return sums.reshape(len(note_pairs.rows), LAG_COUNT, -1)


def _find_principal_axes(x: Float[np.ndarray, "notes width"]) -> Float[np.ndarray, "width rank"]:
    """An orthonormal basis of nearly the leading components, by randomised subspace iteration."""
    rank = min(COMPONENT_COUNT, *x.shape)
    axes = x.T @ np.random.default_rng(0).standard_normal((len(x), rank), np.float32)
    # LU keeps the columns independent, for a fraction of QR's cost. SciPy's stay in float32.
    axes = x.T @ (x @ scipy.linalg.lu(axes, permute_l=True)[0])
    return np.asarray(scipy.linalg.qr(axes, mode="economic")[0])
