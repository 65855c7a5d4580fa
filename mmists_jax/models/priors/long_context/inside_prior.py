"""The long-context prior at times inside a series, where its context has rows on both sides."""

import dataclasses
from typing import NamedTuple

import numpy as np

from mmists_jax.data.table import Table
from mmists_jax.models.priors.base import PriorEstimates, SeriesSet
from mmists_jax.models.priors.long_context.context import MAX_CONTEXT_LENGTH
from mmists_jax.models.priors.long_context.context_prior import LongContextPrior, iterate_batches
from mmists_jax.models.priors.long_context.context_rows import select_window_rows
from mmists_jax.runtime.ragged import RowIndices

# Pretraining hides observations only among this many of a context's newest.
MAX_INSIDE_RANK = MAX_CONTEXT_LENGTH // 2


class TwoSidedContexts(NamedTuple):
    """Contexts around blocks of rows. A query's context does not depend on the other queries.

    Attributes:
        length: The most rows in a context.
        block_length: The queries among this many consecutive rows share a context.
        later_count: The fewest rows after a block, if the series has that many.
    """

    length: int
    block_length: int
    later_count: int

    def find_stops(self, first: RowIndices, position: RowIndices, end: RowIndices) -> RowIndices:
        """Returns the row after each query's context.

        Args:
            first: The first row of the query's series.
            position: Its first row after the query's time.
            end: The row after its last.
        """
        block = (end - position - self.later_count).clip(min=0) // self.block_length
        earliest = np.minimum(end, first + min(self.length, MAX_INSIDE_RANK))
        return np.maximum(end - block * self.block_length, earliest)


class CausalContexts(NamedTuple):
    """A context for each query, of up to `length` rows before it."""

    length: int

    def find_stops(self, first: RowIndices, position: RowIndices, end: RowIndices) -> RowIndices:
        """Returns the row after each query's context, as `TwoSidedContexts` does."""
        return position


@dataclasses.dataclass(frozen=True)
class InsidePrior:
    """A `Prior` for windows on `table.series_rows`, whose queries may precede their origin.

    Attributes:
        table: Holds the known-future rows of the series' ids.
    """

    pretrained: LongContextPrior
    table: Table
    reads_known_future = True

    @property
    def hidden_width(self) -> int:
        """0, as no trained model reads these estimates."""
        return 0

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        """Returns the estimates of `series.queries`, in their order. Each window is one series."""
        samples = series.samples
        windows = samples.windows.copy()
        first = samples.table.observations.locate_rows(windows["record"], -np.inf)
        is_whole = windows["history"][:, 0] == first
        rows = select_window_rows(series)._replace(complete_duration=np.where(is_whole, np.inf, 0))
        windows["record"] //= len(self.table.variables)
        by_id = dataclasses.replace(samples, table=self.table, windows=windows)
        series = dataclasses.replace(series, samples=by_id)
        # Padding to a longer shape changes an estimate's rounding, which other rows must not do.
        batches = iterate_batches(series, rows, max_padding=0)
        estimates = self.pretrained.forecast_batches(series, batches)
        return estimates._replace(hidden=estimates.hidden[:, :0])
