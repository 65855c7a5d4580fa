"""The bounds of each variable's values, to which its forecasts are clipped."""

import numpy as np
import pydantic
from jaxtyping import Float

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.scaling import MAX_FIT_ROW_COUNT, split_by_variable
from mmists_jax.data.table import Observations
from mmists_jax.runtime import chunks

# An extreme is a saturation limit, such as 100 %, if this fraction of the values equal it, and
# series reach it this many times. A single plateau at the end of a trend is thus not a limit.
MIN_SATURATED_FRACTION = 0.02
MIN_ARRIVAL_COUNT = 20
MAX_SIGN_CHANGE_FRACTION = 0.005


class Bounds(pydantic.BaseModel, frozen=True):
    """For each variable, in the data's units; None where there is no limit."""

    lower: tuple[float | None, ...]
    upper: tuple[float | None, ...]
    # True if a non-negative history gets non-negative forecasts, even if other series are negative.
    keeps_sign: tuple[bool, ...]

    @staticmethod
    def fit(train: Observations, samples: WindowSet) -> "Bounds":
        """Infers the bounds from the train split's rows, `train`, and its windows, `samples`."""
        variable_count = len(samples.table.variables)
        series = split_by_variable(train, variable_count)
        negated_upper = [_find_lower_bound(rows, -1) for rows in series]
        return Bounds(
            lower=tuple(_find_lower_bound(rows, 1) for rows in series),
            upper=tuple(None if bound is None else 0.0 - bound for bound in negated_upper),
            keeps_sign=(_measure_sign_changes(samples) < MAX_SIGN_CHANGE_FRACTION).tolist(),
        )

    def compute_query_bounds(self, samples: WindowSet) -> Float[np.ndarray, "queries 2"]:
        """Returns the lower and upper bound of each query; infinite where there is none.

        A bound is dropped for a series whose history violates it, though a bound of 0 may remain.
        """
        lower, upper = (np.array(side, float) for side in (self.lower, self.upper))
        parts = []
        for chunk in samples.iterate_chunks():
            history = chunk.gather_histories()
            queries = chunk.gather_queries()
            sides = []
            for sign, bound in ((1, lower), (-1, -upper)):
                minimum = history.reduce_cells(np.minimum, sign * history.value)
                minimum[history.counts == 0] = np.inf
                keeps_sign = np.array(self.keeps_sign) & (history.counts > 0) & (sign > 0)
                fallback = np.where(((bound >= 0) | keeps_sign) & (minimum >= 0), 0.0, -np.inf)
                applicable = np.where(minimum >= bound, bound, np.nan)
                sides.append(0.0 + sign * np.fmax(applicable, fallback))
            parts.append(np.stack(sides, axis=-1)[queries.sample, queries.variable])
        return np.concatenate(parts)


def _measure_sign_changes(train: WindowSet) -> Float[np.ndarray, " variables"]:
    """The fraction of negative targets after a history with no negative value."""
    samples = train.select_subsample(MAX_FIT_ROW_COUNT)
    history = samples.gather_histories()
    queries = samples.gather_queries()
    is_nonnegative = (history.counts > 0) & (history.reduce_cells(np.minimum, history.value) >= 0)
    follows = is_nonnegative[queries.sample, queries.variable]
    variable_count = history.counts.shape[1]
    negative_count = np.bincount(queries.variable, follows & (queries.value < 0), variable_count)
    return negative_count / np.bincount(queries.variable, follows, variable_count).clip(min=1)


def _find_lower_bound(rows: Observations, sign: int) -> float | None:
    """The lower bound of `sign` times one variable's values, or None if there is none."""
    if not len(rows):
        return None
    extreme = rows.value.min() if sign > 0 else rows.value.max()
    minimum = sign * extreme
    is_minimum = chunks.map_chunks(lambda x: x == extreme, rows.value)
    arrival_count = chunks.take_rows(is_minimum, chunks.find_runs(rows.record, is_minimum)).sum()
    if is_minimum.all():
        return 0.0 if minimum > 0 or (minimum == 0 and sign > 0) else None
    if is_minimum.mean() >= MIN_SATURATED_FRACTION and arrival_count >= MIN_ARRIVAL_COUNT:
        return float(minimum) + 0.0
    return 0.0 if minimum >= 0 else None
