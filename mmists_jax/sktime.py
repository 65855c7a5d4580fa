"""`Forecaster` as an sktime forecaster. It needs the extra `mmists[sktime]`."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
from sktime.datatypes import update_data
from sktime.forecasting.base import BaseForecaster, ForecastingHorizon

from mmists_jax.data.forecasts import format_quantile_column
from mmists_jax.errors import InputError
from mmists_jax.forecaster import Forecaster

_MTYPES = ["pd.DataFrame", "pd-multiindex", "pd_multiindex_hier"]


class MmistsForecaster(BaseForecaster):
    """One model for all the series of `y`. The columns of `X` are known-future variables.

    Args:
        train: False forecasts zero-shot with the pretrained prior. True trains on `y`.
        horizon: How far a model forecasts, such as "7d", or a number for an integer index.
            Defaults to the end of `fh`, which `fit` then needs if `train` is true.
        history: The furthest that the model looks back. Defaults to no limit.
        settings: Any setting by its dotted name, as in `{"train.epochs": 5}`.

    Examples:
        >>> import pandas as pd
        >>> from mmists_jax.sktime import MmistsForecaster
        >>> y = pd.Series([4.1, 5.0, 4.4, 5.2], pd.period_range("2025-01", periods=4, freq="M"))
        >>> MmistsForecaster().fit(y).predict_quantiles(fh=[1, 2], alpha=[0.1, 0.5, 0.9]).shape
        (2, 3)
    """

    _tags: ClassVar[dict[str, Any]] = {
        "authors": "mmists",
        "maintainers": "mmists",
        "y_inner_mtype": _MTYPES,
        "X_inner_mtype": _MTYPES,
        "requires-fh-in-fit": False,
        "X-y-must-have-same-index": False,
        "capability:multivariate": True,
        "capability:exogenous": True,
        "capability:categorical_in_X": False,
        "capability:missing_values": True,
        "capability:update": True,
        "capability:insample": False,
        "capability:pred_int": True,
        "capability:pred_int:insample": False,
    }

    def __init__(
        self,
        train: bool = False,
        horizon: Any = None,
        history: Any = None,
        settings: Mapping[str, Any] | None = None,
    ) -> None:
        self.train = train
        self.horizon = horizon
        self.history = history
        self.settings = settings
        super().__init__()

    def _fit(self, y: pd.DataFrame, X: pd.DataFrame | None, fh: ForecastingHorizon | None) -> Self:
        self.observations_ = y
        self.exogenous_ = X
        self._infer_frequency()
        self.forecaster_: Forecaster | None = None
        if self.train:
            if fh is None and self.horizon is None:
                raise InputError("train=True needs horizon=, or the argument fh of fit")
            # Steps differ in length, as months do, and later cutoffs must reach as many.
            horizon = self.horizon or _find_longest_lead(fh, y, self.cutoff)
            self.forecaster_ = Forecaster(mllm=False, **self._get_options(horizon))
            self.forecaster_.fit(self._build_table(X))
        return self

    def _update(
        self, y: pd.DataFrame, X: pd.DataFrame | None = None, update_params: bool = True
    ) -> Self:
        self.observations_ = update_data(self.observations_, y)
        self._infer_frequency()
        if self.exogenous_ is not None:
            self.exogenous_ = update_data(self.exogenous_, X)
        if update_params and self.forecaster_:
            self.forecaster_.fit(self._build_table(self.exogenous_), warm_start=True)
        return self

    def _predict(self, fh: ForecastingHorizon, X: pd.DataFrame | None) -> pd.DataFrame:
        return self._forecast(fh, X, None, ["forecast"]).set_axis(
            self.observations_.columns, axis=1
        )

    def _predict_quantiles(
        self, fh: ForecastingHorizon, X: pd.DataFrame | None, alpha: Sequence[float]
    ) -> pd.DataFrame:
        quantiles = self._forecast(fh, X, alpha, [*map(format_quantile_column, alpha)])
        return quantiles.set_axis(self._get_columns("predict_quantiles", alpha=alpha), axis=1)

    def _forecast(
        self,
        fh: ForecastingHorizon,
        X: pd.DataFrame | None,
        levels: Sequence[float] | None,
        columns: list[str],
    ) -> pd.DataFrame:
        """Returns a row for each series and time, and these `columns` for each variable."""
        index = fh.get_expected_pred_idx(self.observations_, self.cutoff)
        index = index.set_names(self.observations_.index.names)
        queries = self._build_keys(index)
        cutoff = _convert_times(self.cutoff)[0]
        lead = queries["time"].max() - cutoff
        # An origin is just after an observation if it is later by about this much.
        offset = pd.Timedelta(microseconds=1) if isinstance(lead, pd.Timedelta) else 1e-9 * lead
        forecaster = self.forecaster_ or Forecaster.load_pretrained(
            **self._get_options(self.horizon or lead)
        )
        exogenous = None if self.exogenous_ is None else update_data(self.exogenous_, X)
        forecasts = forecaster.predict(
            self._build_table(exogenous), at=queries, origin=cutoff + offset, quantiles=levels
        )
        return pd.DataFrame(forecasts[columns].to_numpy().reshape(len(index), -1), index)

    def _infer_frequency(self) -> None:
        """A relative `fh` needs one, which sktime infers for a series and not for a panel."""
        if isinstance(self.cutoff, pd.DatetimeIndex) and self.cutoff.freq is None:
            self.cutoff.freq = _list_times(self.observations_).inferred_freq

    def _get_options(self, horizon: Any) -> dict[str, Any]:
        return {
            "horizon": horizon.item() if isinstance(horizon, np.number) else horizon,
            "history": self.history,
            "settings": self.settings,
            "targets": _name_variables("y", self.observations_),
            "known_future": _name_variables("X", self.exogenous_),
        }

    def _build_table(self, exogenous: pd.DataFrame | None) -> pd.DataFrame:
        """Returns the long table of the observations and of `exogenous`."""
        parts = []
        for prefix, frame in (("y", self.observations_), ("X", exogenous)):
            if frame is not None:
                keys = self._build_keys(frame.index)
                columns = zip(_name_variables(prefix, frame), frame.items(), strict=True)
                parts += [
                    keys.assign(variable=name, value=cells.to_numpy(float, na_value=np.nan))
                    for name, (_, cells) in columns
                ]
        return pd.concat(parts, ignore_index=True)

    def _build_keys(self, index: pd.Index) -> pd.DataFrame:
        """Returns the id and time of each entry. An id is the text of a series' key."""
        keys = pd.DataFrame({"time": _convert_times(index.get_level_values(-1))})
        return keys.assign(id=index.droplevel(-1).map(str)) if index.nlevels > 1 else keys

    @classmethod
    def get_test_params(cls, parameter_set: str = "default") -> list[dict[str, Any]]:
        """Returns the parameters of sktime's checks, whose series are too short to train on."""
        return [{}, {"settings": {"data.context": "all"}}]


def _name_variables(prefix: str, frame: pd.DataFrame | None) -> list[str]:
    """`y` and `X` may have columns of the same name."""
    return [] if frame is None else [f"{prefix}:{name}" for name in frame.columns]


def _list_times(frame: pd.DataFrame) -> pd.Index:
    return frame.index.get_level_values(-1).unique().sort_values()


def _convert_times(index: pd.Index) -> pd.Index:
    return index.to_timestamp() if isinstance(index, pd.PeriodIndex) else index


def _find_longest_lead(fh: ForecastingHorizon, y: pd.DataFrame, cutoff: pd.Index) -> Any:
    """The longest time that the steps of `fh` span, after the cutoff or within the data."""
    times = _list_times(y)
    ahead = _convert_times(fh.to_absolute_index(cutoff)).max() - _convert_times(cutoff)[0]
    step_count = fh.to_relative(cutoff).to_pandas().max()
    if not pd.api.types.is_integer(step_count) or pd.api.types.is_integer_dtype(times):
        return ahead
    spans = pd.Series(_convert_times(times)).diff(step_count)
    return max([ahead, *spans.dropna()])
