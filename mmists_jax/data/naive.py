"""Simple forecasts of each query from its series' history."""

import numpy as np
from jaxtyping import Float

from mmists_jax.data.samples import WindowSet


def compute_naive_forecasts(samples: WindowSet) -> Float[np.ndarray, "queries 2"]:
    """Returns the last value and the history's mean; NaN for an empty history."""
    parts = []
    for chunk in samples.iterate_chunks():
        history = chunk.gather_histories()
        queries = chunk.gather_queries()
        levels = np.stack(
            [history.get_last_values(history.value), history.compute_means(history.value)], axis=-1
        )
        levels[history.counts == 0] = np.nan
        parts.append(levels[queries.sample, queries.variable])
    return np.concatenate(parts)
