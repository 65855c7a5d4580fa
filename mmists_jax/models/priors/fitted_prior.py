"""A prior together with the table statistics that it forecasts with."""

import dataclasses

import numpy as np
from jaxtyping import Float

from mmists_jax.data.levels import HIGH_KNOT, LOW_KNOT
from mmists_jax.data.samples import PriorForecasts, WindowSet
from mmists_jax.data.scaling import OUTLIER_RANGE_FACTOR
from mmists_jax.data.task import Task
from mmists_jax.models.priors import support
from mmists_jax.models.priors.base import Prior, SeriesSet
from mmists_jax.models.priors.statistics import QUANTILE_COLUMNS, ROW_COUNT_COLUMN
from mmists_jax.models.priors.statistics_sources import StatisticsSource, select_series_statistics
from mmists_jax.runtime import chunks
from mmists_jax.runtime.ragged import compute_offsets

# Past the observed extremes, a knot lies at most this many 80 % intervals outside that interval.
MAX_TAIL_LENGTH = 2


@dataclasses.dataclass(frozen=True)
class FittedPrior:
    """Forecasts samples with any `Prior`, and keeps the results within what the data support."""

    pretrained: Prior
    statistics: StatisticsSource

    def attach_forecasts(self, samples: WindowSet, task: Task) -> WindowSet:
        """Returns the samples with the prior's forecasts of their queries."""
        windows = chunks.copy_column(samples.windows)
        windows["prior_row"] = compute_offsets(samples.count_rows("queries"))[:-1]
        parts = (tuple(self._forecast_chunk(chunk, task)) for chunk in samples.iterate_chunks())
        forecasts = PriorForecasts(*chunks.concatenate_chunks(parts))
        return dataclasses.replace(samples, windows=windows, prior=forecasts)

    def _forecast_chunk(self, samples: WindowSet, task: Task) -> PriorForecasts:
        history = samples.gather_histories()
        queries = samples.gather_queries()
        query_cell = queries.sample * len(task.variables) + queries.variable
        cell, query_series = np.unique(query_cell, return_inverse=True)
        statistics = select_series_statistics(self.statistics, samples, history, cell, task)
        observed = support.describe_support(history, cell, statistics, task)
        series = SeriesSet(
            samples, task, history, queries, cell, query_series, statistics, observed.zero
        )
        knots, hidden = self.pretrained.forecast(series)

        observed = support.Support(*(field[query_series] for field in observed))
        statistics = statistics[query_series]
        row_count = statistics[:, ROW_COUNT_COLUMN]
        knots = _limit_tails(knots, observed, statistics[:, QUANTILE_COLUMNS])
        is_constant = observed.minimum == observed.maximum
        is_constant &= row_count >= self.statistics.min_constant_row_count
        knots[is_constant] = observed.minimum[is_constant, None]
        return PriorForecasts(
            knots=knots,
            hidden=hidden.astype(np.float16),
            row_count=row_count,
            is_bounded_at_zero=observed.is_bounded_at_zero,
            may_cross_zero=(observed.minimum >= 0) & ~observed.is_bounded_at_zero,
            tails=support.estimate_tails(statistics, is_constant),
        )


def _limit_tails(
    knots: Float[np.ndarray, "queries knots"],
    observed: support.Support,
    table_quantiles: Float[np.ndarray, "queries 5"],
) -> Float[np.ndarray, "queries knots"]:
    """Keeps the knots near the observed range, as sinh magnifies any error in the outer ones."""
    # A gross outlier, such as -999 for a missing value, does not widen the observed range.
    table_low, table_high = table_quantiles[:, [0, -1]].T
    table_width = table_high - table_low
    table_margin = np.where(table_width > 0, OUTLIER_RANGE_FACTOR * table_width, np.inf)
    minimum = observed.minimum.clip(min=table_low - table_margin)
    maximum = observed.maximum.clip(max=table_high + table_margin)
    low, high = knots[:, [LOW_KNOT, HIGH_KNOT]].T
    margin = MAX_TAIL_LENGTH * (high - low)
    lowest = np.minimum(low - margin, minimum)
    highest = np.maximum(high + margin, maximum)
    return knots.clip(lowest[:, None], highest[:, None])
