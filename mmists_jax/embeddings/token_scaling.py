"""The statistics that standardise stored tokens."""

import numpy as np
import pydantic
from jaxtyping import Int

from mmists_jax.data.scaling import Vector
from mmists_jax.embeddings.store import TokenStore


class TokenScaling(pydantic.BaseModel, frozen=True):
    """The mean and standard deviation of each dimension of the MLLM's hidden states."""

    mean: Vector
    scale: Vector

    @staticmethod
    def fit(store: TokenStore, indices: Int[np.ndarray, " samples"]) -> "TokenScaling":
        """Estimates from about 10,000 tokens of evenly spaced training samples."""
        step = max(1, int(store.get_lengths(indices).sum()) // 10_000)
        tokens = np.concatenate([store[index].hidden for index in indices[::step]])
        return TokenScaling(mean=tokens.mean(axis=0), scale=tokens.std(axis=0) + 1e-3)
