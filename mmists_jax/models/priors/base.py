"""The contract of a prior: a pretrained model that forecasts any series without training."""

import dataclasses
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Float, Int

from mmists_jax.data.histories import Histories, Queries
from mmists_jax.data.samples import WindowSet
from mmists_jax.data.task import Task


@dataclasses.dataclass(frozen=True)
class SeriesSet:
    """The series that some samples ask about. A series is one variable of one sample.

    Attributes:
        history: The samples' observations, of every variable.
        cell: Each series' index in `history`: its sample times the variable count, plus its
            variable.
        query_series: The series of each query.
        statistics: Each series' row of table statistics, whose columns `statistics.py` defines.
        zero: The value that the prior should take for 0. It lies far below a series that is
            about to cross 0, as a prior expects positive series to stay positive.
    """

    samples: WindowSet
    task: Task
    history: Histories
    queries: Queries
    cell: Int[np.ndarray, " series"]
    query_series: Int[np.ndarray, " queries"]
    statistics: Float[np.ndarray, "series columns"]
    zero: Float[np.ndarray, " series"]


class PriorEstimates(NamedTuple):
    """A prior's quantiles at KNOT_LEVELS, in the data's units, and the states behind them."""

    knots: Float[np.ndarray, "queries knots"]
    hidden: Float[np.ndarray, "queries width"]


@runtime_checkable
class Prior(Protocol):
    """A frozen forecaster, built from a weights file by `load_prior`.

    A series' forecast may depend on its own rows before the origin, on its table statistics and,
    if `reads_known_future`, on its id's known-future rows. It must not depend on the other series
    of the set. Forecasting mutates nothing, so threads may share a prior.
    """

    @property
    def hidden_width(self) -> int:
        """The size of each query's hidden state, which the trained model reads."""

    @property
    def reads_known_future(self) -> bool:
        """Whether known-future variables change its forecasts."""

    def forecast(self, series: SeriesSet) -> PriorEstimates:
        """Returns the estimates of `series.queries`, in their order."""
