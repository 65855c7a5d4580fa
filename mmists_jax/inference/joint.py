"""The joint distribution of each series' queries: a pipeline's marginals, and a Gaussian copula.

A series is one variable of one sample. Different series are independent.
"""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator

import numpy as np
import scipy.special
from jaxtyping import Float, Int

from mmists_jax.data.aggregation import SeriesIndex
from mmists_jax.data.forecast_chunks import merge_prior_forecasts, select_forecasts
from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS, KNOT_LOGITS, compute_logits
from mmists_jax.data.samples import WindowSet
from mmists_jax.inference.pipeline import Pipeline
from mmists_jax.models.priors.long_context.copula_estimation import allocate_copula, estimate_copula
from mmists_jax.models.priors.long_context.copula_sampling import Copula
from mmists_jax.runtime import chunks

# A block has about this many times multiplied by paths, unless one series has more.
BLOCK_VALUE_COUNT = 2**19
# A series' smooth kernels take about as much memory as this many further times.
BLOCK_OVERHEAD_TIME_COUNT = 8


@dataclasses.dataclass(frozen=True)
class SeriesBlock:
    """Some series with equally many queries.

    Attributes:
        series: Their indices in `JointForecasts.series`.
        query: The indices of their queries, in order of time.
        marginals: The forecasts of `query`, flattened.
        copula: In the shape of `query`.
    """

    series: Int[np.ndarray, " series"]
    query: Int[np.ndarray, "series times"]
    marginals: Forecasts
    copula: Copula

    def compute_values(
        self, scores: Float[np.ndarray, "series times paths"]
    ) -> Float[np.ndarray, "series times paths"]:
        """Returns the quantile of each query's distribution at the level of each normal score."""
        levels = scipy.special.ndtr(scores.reshape(self.query.size, -1).astype(np.float64))
        return self.marginals.compute_quantiles(levels).reshape(scores.shape)


@dataclasses.dataclass(frozen=True)
class JointForecasts:
    """A distribution for each query, and the copula that joins those of a series."""

    marginals: Forecasts
    copula: Copula

    @functools.cached_property
    def series(self) -> SeriesIndex:
        """The queries of each series."""
        return SeriesIndex(self.marginals.queries)

    def iterate_blocks(self, path_count: int) -> Iterator[SeriesBlock]:
        """Yields every series once, in blocks whose paths take little memory."""
        for series, queries in self.series.iterate_groups():
            value_count = path_count * (queries.shape[1] + BLOCK_OVERHEAD_TIME_COUNT)
            series_count = max(1, BLOCK_VALUE_COUNT // value_count)
            for rows in chunks.iterate_slices(len(series), series_count):
                query = queries[rows]
                marginals = _complete_knots(select_forecasts(self.marginals, query.ravel()))
                yield SeriesBlock(series[rows], query, marginals, self.copula.select_queries(query))

    def map_blocks(
        self, function: Callable[[SeriesBlock], Iterable[np.ndarray]], path_count: int
    ) -> list[np.ndarray]:
        """Returns `function`'s arrays, which have a row for each series, for all the series."""
        results: list[np.ndarray] = []
        for block in self.iterate_blocks(path_count):
            arrays = list(function(block))
            results = results or [np.empty((len(self.series), *x.shape[1:])) for x in arrays]
            for result, array in zip(results, arrays, strict=True):
                result[block.series] = array
        return results

    def shift_persistence(self, shift: float) -> "JointForecasts":
        """Returns the same marginals, with more dependence for a positive `shift`."""
        return JointForecasts(self.marginals, self.copula.shift_persistence(shift))


def compute_joint_forecasts(
    pipeline: Pipeline, samples: WindowSet
) -> tuple[WindowSet, JointForecasts]:
    """Returns the samples with the prior's forecasts, for reuse, and their joint distribution."""
    sample = np.arange(len(samples)).repeat(samples.count_rows("queries"))
    copula = allocate_copula(len(sample))
    parts = []
    for mask, part in pipeline.outlier_filter.split_samples(samples):
        attached, part_copula = estimate_copula(pipeline.prior, part, pipeline.task)
        for field, part_field in zip(copula, part_copula, strict=True):
            field[mask[sample]] = part_field
        parts.append((mask, attached))
    if attached.prior is not None:
        samples = merge_prior_forecasts(samples, parts)
    samples = pipeline.attach_prior(samples)
    joint = JointForecasts(pipeline.compute_forecasts(samples), copula)
    return samples, joint.shift_persistence(pipeline.persistence_shift)


def _complete_knots(forecasts: Forecasts) -> Forecasts:
    """A model with three quantiles gets the distribution that is logistic on each side."""
    if forecasts.has_distribution:
        return forecasts
    low, median, high = forecasts.knots.T[:, :, None]
    half_width = np.where(KNOT_LOGITS < 0, median - low, high - median)
    knots = median + half_width * KNOT_LOGITS / compute_logits(DEFAULT_LEVELS)[-1]
    return dataclasses.replace(forecasts, knots=knots)
