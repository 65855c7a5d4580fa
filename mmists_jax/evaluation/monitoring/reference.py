"""How a variable's errors vary in held-out data, and how unlikely a group's errors are by that.

Healthy ids differ from each other, and all ids have good and bad days. A group's mean is therefore
compared with the variation between ids, between times and within both. Its worst window is
compared with the tail of the held-out windows.
"""

import numpy as np
import pandas as pd
import pydantic
import scipy

from mmists_jax.evaluation.monitoring.cells import SCORES, summarise_cells

# A group's mean may differ this much for no reason that the held-out data show, such as a season.
MIN_DEVIATION = 0.1
# The fraction of the mean pinball loss that is added before a logarithm, as a loss can be 0.
LOSS_FLOOR_FRACTION = 0.02
# The pinball loss of a calibrated normal forecast, over the width of its 80 % interval.
EXPECTED_LOSS_RATIO = 0.1
TAIL_FRACTION = 0.25
MIN_MEAN_EXCESS = 0.1
# Errors are larger at a table's start. A window with less than this fraction of the history that
# nearly all held-out windows have is not tested.
MIN_HISTORY_FRACTION = 0.5
MEAN_TESTS = ("bias", "loss", "intervals")
# A mean is tested over these last fractions of a group's times, as a change may have begun late.
TESTED_FRACTIONS = (1, 0.5, 0.25)


class MeanModel(pydantic.BaseModel, frozen=True):
    """A statistic of blocks as the sum of an id's effect, a time's effect and a residual."""

    mean: float
    variances: tuple[float, ...]  # of those three terms
    counts: tuple[int, ...]  # of the ids, the times and the blocks behind them

    @staticmethod
    def fit(blocks: pd.Series) -> "MeanModel":
        """`blocks` is indexed by `record` and `block`."""
        centred = blocks - blocks.mean()
        shared = [_estimate_covariance(centred, level) for level in ("record", "block")]
        residual = max(0, (centred**2).sum() / max(1, len(blocks) - 1) - sum(shared))
        counts = *(len(blocks.index.unique(level)) for level in ("record", "block")), len(blocks)
        return MeanModel(mean=blocks.mean(), variances=(*shared, residual), counts=counts)

    def compute_p_values(self, blocks: pd.Series) -> pd.Series:
        """The probability of so high a mean, for each `group` in the index of `blocks`."""
        sizes = blocks.groupby("group").size()
        shares = [
            (blocks.groupby(["group", level]).size() ** 2).groupby("group").sum() / sizes**2
            for level in ("record", "block")
        ]
        counts = np.array([self.counts])
        terms = np.array([self.variances]) * (np.column_stack([*shares, 1 / sizes]) + 1 / counts)
        variance = terms.sum(axis=1) + MIN_DEVIATION**2
        # Satterthwaite's degrees of freedom, as a few held-out ids say little about their variance.
        uncertainty = (terms**2 / (counts - 1).clip(min=1)).sum(axis=1)
        degrees = (variance**2 / uncertainty.clip(min=1e-12)).clip(max=max(1, self.counts[2] - 1))
        excess = blocks.groupby("group").mean() - self.mean
        return scipy.special.stdtr(degrees, -excess / np.sqrt(variance))


class TailModel(pydantic.BaseModel, frozen=True):
    """The largest `TAIL_FRACTION` of a statistic, which exceed `threshold` exponentially."""

    threshold: float
    mean_excess: float
    count: int

    @staticmethod
    def fit(values: pd.Series) -> "TailModel":
        """Returns the model of the tail of `values`."""
        threshold = values.quantile(1 - TAIL_FRACTION)
        excess = values[values >= threshold] - threshold
        mean_excess = max(MIN_MEAN_EXCESS, excess.mean())
        return TailModel(threshold=threshold, mean_excess=mean_excess, count=len(excess))

    def compute_p_values(self, values: pd.Series) -> pd.Series:
        """The probability of so high a maximum, for each `group` in the index of `values`."""
        groups = values.groupby("group")
        excess = groups.max() - self.threshold
        # A Lomax distribution, which allows for the error in the estimate of the mean excess.
        survival = (1 + excess.clip(lower=0) / (self.count * self.mean_excess)) ** -self.count
        return (groups.size() * TAIL_FRACTION * survival).clip(upper=1).where(excess > 0, 1)


class Reference(pydantic.BaseModel, frozen=True):
    """One variable's held-out scores, and their variation. It holds no ids, times or rows."""

    scores: dict[str, float | None]
    loss_floor: float
    min_history_count: float
    means: dict[str, MeanModel]
    tail: TailModel

    @staticmethod
    def fit(cells: pd.DataFrame) -> "Reference":
        """`cells` are the rows of `compute_cells` for this variable."""
        scores = summarise_cells(cells, "variable").iloc[0]
        loss_floor = max(LOSS_FLOOR_FRACTION * scores["pinball"], 1e-100)
        statistics = _compute_statistics(cells, loss_floor)
        blocks = statistics.groupby(["record", "block"]).mean()
        return Reference(
            scores={name: None if pd.isna(scores[name]) else scores[name] for name in SCORES},
            loss_floor=loss_floor,
            min_history_count=MIN_HISTORY_FRACTION * cells["history_count"].quantile(0.1),
            means={name: MeanModel.fit(blocks[name]) for name in MEAN_TESTS},
            tail=TailModel.fit(statistics["intervals"]),
        )

    def compute_p_values(self, cells: pd.DataFrame) -> pd.DataFrame:
        """Returns a column for each test, and a row for each `group` with a window to test."""
        cells = cells[cells["history_count"] >= self.min_history_count]
        statistics = _compute_statistics(cells, self.loss_floor)
        statistics = statistics.set_index(cells["group"], append=True)
        blocks = statistics.groupby(["record", "block", "group"]).mean()
        times = blocks.index.to_frame(index=False).groupby("group")["block"]
        position = times.rank(method="dense", pct=True).to_numpy()
        spans = [self._test_means(blocks[position > 1 - last]) for last in TESTED_FRACTIONS]
        p_values = (len(spans) * pd.concat(spans).groupby("group").min()).clip(upper=1)
        return p_values.assign(jump=self.tail.compute_p_values(statistics["intervals"]))

    def _test_means(self, blocks: pd.DataFrame) -> pd.DataFrame:
        p_values = {name: self.means[name].compute_p_values(blocks[name]) for name in MEAN_TESTS}
        p_values["bias"] = 2 * np.minimum(p_values["bias"], 1 - p_values["bias"])
        return pd.DataFrame(p_values)


def fit_references(cells: pd.DataFrame) -> dict[str, Reference]:
    """Returns the reference of each variable of `cells`."""
    return {str(name): Reference.fit(rows) for name, rows in cells.groupby("variable")}


def _compute_statistics(cells: pd.DataFrame, loss_floor: float) -> pd.DataFrame:
    """Signs and logarithms, whose means are nearly normal even where errors have long tails."""
    loss = np.log(cells["pinball"] + loss_floor)
    expected = np.log(EXPECTED_LOSS_RATIO * cells["width"] + loss_floor)
    columns = {"bias": cells["sign"], "loss": loss, "intervals": loss - expected}
    return pd.DataFrame(columns).set_index([cells["record"], cells["block"]])


def _estimate_covariance(centred: pd.Series, level: str) -> float:
    """The mean product of two values that share that index `level`, or 0 if it is negative."""
    groups = centred.groupby(level)
    pair_count = (groups.size() * (groups.size() - 1)).sum()
    return max(0.0, ((groups.sum() ** 2).sum() - (centred**2).sum()) / max(1, pair_count))
