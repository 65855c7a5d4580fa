"""Grouping inputs into batches with little padding."""

import numpy as np
from jaxtyping import Int


def group_by_length(lengths: Int[np.ndarray, " samples"], tokens: int) -> list[np.ndarray]:
    """Batches of similar length and about `tokens` tokens, longest first."""
    order = np.argsort(-lengths, kind="stable")
    batches = []
    start = 0
    while start < len(order):
        size = max(1, tokens // lengths[order[start]])
        batches.append(order[start : start + size])
        start += size
    return batches
