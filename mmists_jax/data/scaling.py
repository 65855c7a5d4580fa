"""Per-variable statistics of the train split."""

import itertools
from typing import Annotated

import numpy as np
import pydantic
from jaxtyping import Float, Int

from mmists_jax.data.samples import WindowSet
from mmists_jax.data.table import Observations
from mmists_jax.runtime import chunks
from mmists_jax.runtime.arrays import AnyArray, take_entries
from mmists_jax.runtime.ragged import RowFloats, RowMask
from mmists_jax.runtime.sorting import group_rows

Vector = Annotated[
    np.ndarray,
    pydantic.PlainValidator(lambda values: np.asarray(values, np.float64)),
    pydantic.PlainSerializer(np.ndarray.tolist),
]

# A reading this many times the 1-99 % range from the median does not count towards the scale.
OUTLIER_RANGE_FACTOR = 10
# A variable is slow if its last value has an error below this fraction of its spread.
MAX_SLOW_ERROR = 0.15
MIN_TARGET_COUNT = 30
# Statistics of windows are estimated from about this many rows.
MAX_FIT_ROW_COUNT = 300_000


class Scaling(pydantic.BaseModel, frozen=True):
    """Each variable's statistics, in the data's units. Standard units are defined by them."""

    mean: Vector
    center: Vector  # the mean without outliers
    spread: Vector  # their standard deviation; 0 for a constant or unseen variable
    extent: Vector  # maximum minus minimum
    gap: Vector  # the typical time between observations

    @staticmethod
    def fit(rows: Observations, variables: int) -> "Scaling":
        """Computes the statistics of `variables` variables from the training `rows`."""
        columns = np.array(list(map(_compute_statistics, split_by_variable(rows, variables)))).T
        return Scaling(**dict(zip(Scaling.model_fields, columns, strict=True)))

    def inherit_from(self, parent: "Scaling") -> "Scaling":
        """Keeps the statistics of the leading variables, where `parent` saw them vary."""
        kept = np.flatnonzero(parent.spread > 0)
        fields = {name: values.copy() for name, values in self}
        for name, values in parent:
            fields[name][kept] = values[kept]
        return Scaling(**fields)

    @property
    def scale(self) -> Float[np.ndarray, " variables"]:
        """The size of a standard unit: `spread`, or 1 where that is 0."""
        return np.where(self.spread > 0, self.spread, 1.0)

    def list_unscaled(self, variables: tuple[str, ...]) -> tuple[str, ...]:
        """The variables that were absent or always 0 in training, whose errors have no unit."""
        return tuple(itertools.compress(variables, (self.spread == 0) & (self.center == 0)))

    def standardise_values(
        self, value: Float[AnyArray, "*shape"], variable: Int[AnyArray, "*#shape"]
    ) -> Float[AnyArray, "*shape"]:
        """Converts each `value` of its `variable` from the data's units to standard units."""
        center, scale = (take_entries(x, variable) for x in (self.center, self.scale))
        return ((value - center) / scale).clip(-1e12, 1e12)  # so that squares are finite in float32


def split_by_variable(rows: Observations, variable_count: int) -> list[Observations]:
    """Returns the rows of each variable, still sorted by record and time."""
    columns = rows.record, rows.time, rows.variable, rows.value
    grouped, offsets = group_rows(rows.variable, variable_count, columns)
    return [
        Observations(*grouped).select_rows(slice(*ends)) for ends in itertools.pairwise(offsets)
    ]


def compute_center_and_spread(values: RowFloats) -> tuple[float, float]:
    """The mean and standard deviation, excluding outliers."""
    if not len(values):
        return 0.0, 0.0
    ordered = chunks.copy_column(values)
    ordered.sort()
    tail = min(int(np.ceil(0.01 * len(values))), (len(values) - 1) // 4)
    typical_range = ordered[-1 - tail] - ordered[tail]
    if typical_range > 0:
        median = ordered[len(values) // 2]
        limit = OUTLIER_RANGE_FACTOR * typical_range
        ordered = chunks.map_chunks(lambda chunk: chunk[abs(chunk - median) <= limit], ordered)
    if ordered[0] == ordered[-1]:
        return float(ordered[0]), 0.0
    mean = ordered.mean()
    ordered -= mean  # in place, where `np.std` would copy
    ordered *= ordered
    return float(mean), float(np.sqrt(ordered.mean()))


def compute_protocol_unit(rows: Observations, variables: int) -> Float[np.ndarray, " variables"]:
    """The benchmarks' score unit: each variable's range."""
    low = np.full(variables, np.inf)
    high = np.full(variables, -np.inf)
    np.minimum.at(low, rows.variable, rows.value)
    np.maximum.at(high, rows.variable, rows.value)
    return np.where(high > low, high - low, 1e-8)


def compute_standard_unit(
    rows: Observations, seen: RowMask, scaling: Scaling
) -> Float[np.ndarray, " variables"]:
    """A table's score unit: the standard deviation, or if that is 0, the largest magnitude."""
    unit = scaling.spread.copy()
    for variable, value, is_seen in chunks.iterate_chunks(rows.variable, rows.value, seen):
        is_flat = is_seen & (scaling.spread == 0)[variable]
        np.maximum.at(unit, variable[is_flat], abs(value[is_flat]))
    return np.where(unit > 0, unit, 1.0)


def compute_resolution_factors(
    train: WindowSet, scaling: Scaling
) -> Float[np.ndarray, " variables"]:
    """The resolution, as a fraction of its spread, at which each variable is modelled.

    A share price or a running total differs far more between windows than within one.
    """
    samples = train.select_subsample(MAX_FIT_ROW_COUNT)
    history = samples.gather_histories()
    queries = samples.gather_queries()
    known = history.counts[queries.sample, queries.variable] > 0
    last = history.get_last_values(history.value)[queries.sample, queries.variable]
    error = (last - queries.value)[known]
    variable = queries.variable[known]
    counts, squares = (np.bincount(variable, x, len(scaling.spread)) for x in (None, error**2))
    typical = np.sqrt(squares / counts.clip(min=1)) / scaling.scale
    is_measured = (typical > 0) & (counts >= MIN_TARGET_COUNT)
    return np.where(is_measured, (typical / MAX_SLOW_ERROR).clip(1e-4, 1), 1.0)


def _compute_statistics(rows: Observations) -> tuple[float, ...]:
    if not len(rows):
        return 0.0, 0.0, 0.0, 0.0, 1.0

    def compute_gaps(part: slice) -> np.ndarray:
        pairs = rows.select_rows(slice(part.start, part.stop + 1))
        gaps = np.diff(pairs.time)[np.diff(pairs.record) == 0]
        return gaps[gaps > 0]  # Time-IMM repeats times

    gaps = chunks.concatenate_chunks(map(compute_gaps, chunks.iterate_slices(len(rows))))
    gap = np.median(gaps, overwrite_input=True) if len(gaps) else 1.0
    return rows.value.mean(), *compute_center_and_spread(rows.value), np.ptp(rows.value), gap
