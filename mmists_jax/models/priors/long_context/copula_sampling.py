"""Drawing normal scores with the correlation of `copula.py`, in time linear in the query count.

Each kernel is an independent Gaussian process over the log lead time, so no matrix is factorised.
An exponential kernel is an autoregression, and a Gaussian one is smoothed white noise.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.models.priors.long_context.copula import ROUGH_SCALES, SMOOTH_SCALES

# How long each kernel's correlation lasts, from -1 for white noise to 1 for a constant.
KERNEL_PERSISTENCE = np.array([-0.5, 0, 0.5, 1, -0.25, 0.5, -1])
# A Gaussian kernel's basis functions lie this many length scales apart, which gives its
# correlation to within 0.001. They extend this many beyond the queries.
BASIS_SPACING = 0.75
BASIS_MARGIN = 4

# Returns that many rows of standard normal numbers for each series, or one set for all series.
# The first rows must not depend on the row count.
NoiseSource = Callable[[int], Float[np.ndarray, "#series rows paths"]]


class Copula(NamedTuple):
    """The arguments of `compute_correlation`, for the queries of any number of series."""

    loadings: Float[np.ndarray, "*queries kernels"]
    log_lead: Float[np.ndarray, "*queries"]

    def select_queries(self, index: Int[np.ndarray, "*selected"]) -> "Copula":
        """Returns the entries at `index`, in its shape."""
        return Copula(self.loadings[index], self.log_lead[index])

    def shift_persistence(self, shift: float) -> "Copula":
        """Moves variance to the persistent kernels, or for a negative `shift` away from them."""
        loadings = self.loadings * np.exp(0.5 * shift * KERNEL_PERSISTENCE)
        loadings /= np.linalg.norm(loadings, axis=1, keepdims=True)
        return Copula(loadings.astype(np.float32), self.log_lead)


def draw_normal_scores(
    copula: Copula, draw_noise: NoiseSource
) -> Float[np.ndarray, "series times paths"]:
    """Returns standard normal scores. `copula` has a row for each series, in order of time."""
    loadings, log_lead = copula
    series_count, time_count = log_lead.shape
    rough_loadings, smooth_loadings, white_loadings = np.split(loadings, [len(ROUGH_SCALES), -1], 2)
    basis = _compute_smooth_basis(log_lead) * smooth_loadings[:, :, None]
    basis = basis.reshape(series_count, time_count, -1)
    # The basis size depends on the other series, so its noise comes last.
    innovation_count = time_count * (len(ROUGH_SCALES) + 1)
    noise = draw_noise(innovation_count + basis.shape[2])
    innovations = noise[:, :innovation_count].reshape(len(noise), time_count, -1, noise.shape[2])
    scores = basis @ noise[:, innovation_count:]
    scores += white_loadings * innovations[:, :, -1]

    distance = abs(np.diff(log_lead.astype(np.float64), prepend=-np.inf))
    log_decay = -distance[:, :, None, None] / np.array(ROUGH_SCALES)[:, None]
    decay = np.exp(log_decay).astype(np.float32)
    gain = np.sqrt(-np.expm1(2 * log_decay)).astype(np.float32)
    state = np.zeros((series_count, len(ROUGH_SCALES), noise.shape[2]), np.float32)
    for step in range(time_count):
        state *= decay[:, step]
        state += gain[:, step] * innovations[:, step, :-1]
        scores[:, step] += (rough_loadings[:, step, None] @ state)[:, 0]
    return np.asarray(scores)


def _compute_smooth_basis(
    log_lead: Float[np.ndarray, "series times"],
) -> Float[np.ndarray, "series times basis kernels"]:
    position = (log_lead - log_lead[:, :1])[:, :, None, None] / np.array(SMOOTH_SCALES, np.float32)
    centers = np.arange(
        -BASIS_MARGIN, position.max() + BASIS_MARGIN, BASIS_SPACING, dtype=np.float32
    )
    # The limit avoids subnormal numbers, which are slow to multiply.
    basis = np.exp(-np.square(position - centers[:, None]).clip(max=40))
    return np.asarray(basis / np.linalg.norm(basis, axis=2, keepdims=True))
