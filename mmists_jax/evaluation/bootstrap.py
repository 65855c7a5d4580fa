"""A paired bootstrap over records, for the difference between two methods' scores.

Windows of one record overlap and are correlated, so the resampling unit is the record.
"""

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

CONFIDENCE_LEVEL = 0.95
# With fewer records than this, a percentile interval's coverage is well below its nominal level.
MIN_RECORD_COUNT = 20


class Difference(NamedTuple):
    """A difference between two scores, and its interval at `CONFIDENCE_LEVEL`."""

    estimate: float
    low: float | None  # None for a single record, which no resample can vary
    high: float | None
    records: int  # the number of records with a target


def list_interval_warnings(records: int) -> list[str]:
    """Returns a warning if an interval is based on too few `records`, and otherwise none."""
    is_too_few = 1 < records < MIN_RECORD_COUNT
    return (
        [f"With only {records} records, the interval is likely too narrow."] if is_too_few else []
    )


def estimate_paired_difference(
    first: Float[np.ndarray, "records variables"],
    second: Float[np.ndarray, "records variables"],
    counts: Int[np.ndarray, "records variables"],
    resamples: int = 2000,
    seed: int = 0,
) -> Difference:
    """The first method's score minus the second's, from their sums of errors on the same targets.

    A score is linear in these sums, so their mean over several runs gives the runs' mean score.
    """
    scored = counts.any(axis=1)
    gaps = (first - second)[scored]
    targets = counts[scored].astype(np.float64)
    records = len(gaps)
    random = np.random.default_rng(seed)

    def compute_difference(weights: Float[np.ndarray, " records"]) -> float:
        """Each variable's mean over its targets, then the mean over variables that have any."""
        gap = weights @ gaps
        count = weights @ targets
        return float(np.mean(gap[count > 0] / count[count > 0]))

    estimate = compute_difference(np.ones(records))
    if records == 1:
        return Difference(estimate, None, None, records)
    draws = []
    for _ in range(resamples):
        multiplicity = np.bincount(random.integers(records, size=records), minlength=records)
        draws.append(compute_difference(multiplicity * 1.0))
    low, high = np.quantile(draws, [(1 - CONFIDENCE_LEVEL) / 2, (1 + CONFIDENCE_LEVEL) / 2])
    return Difference(estimate, float(low), float(high), records)
