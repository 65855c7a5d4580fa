"""Which columns `predict` returns: the quantile levels, and thresholds for `p_above`."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

import numpy as np
import pydantic
from jaxtyping import Float

from mmists_jax.config import DataConfig
from mmists_jax.data.forecasts import Forecasts, spread_thresholds
from mmists_jax.data.levels import DEFAULT_LEVELS
from mmists_jax.errors import InputError, format_names

_LEVELS = pydantic.TypeAdapter(list[Annotated[float, pydantic.Field(gt=0, lt=1)]])
_THRESHOLDS = pydantic.TypeAdapter(
    dict[str, pydantic.FiniteFloat], config={"coerce_numbers_to_str": True}
)


def get_output_name(name: str, config: DataConfig) -> str:
    """A column that mmists adds gets a prefix if a key column has its name, as `origin` may."""
    keys = (config.get_column(role).casefold() for role in ("id", "time", "variable"))
    return f"forecast_{name}" if name in keys else name


@dataclasses.dataclass(frozen=True)
class OutputColumns:
    """The quantile levels and thresholds of a request."""

    levels: Sequence[float]
    thresholds: Mapping[str, float]

    @staticmethod
    def parse_options(quantiles: Any, thresholds: Any) -> "OutputColumns":
        """Validates the arguments `quantiles` and `thresholds`. Either may be None."""
        requested = DEFAULT_LEVELS if quantiles is None else np.ravel(quantiles).tolist()
        try:
            levels = sorted(set(_LEVELS.validate_python(requested)))
        except pydantic.ValidationError as error:
            raise InputError(
                "--quantiles takes levels strictly between 0 and 1, such as 0.025 and 0.975, not "
                f"{error.errors()[0]['input']!r}"
            ) from None
        try:
            return OutputColumns(levels, _THRESHOLDS.validate_python(thresholds or {}))
        except pydantic.ValidationError:
            raise InputError(
                "the thresholds must give each variable a finite number, as in {'lactate': 2}, not "
                f"{thresholds!r}"
            ) from None

    def check_variables(self, targets: Sequence[str]) -> None:
        """Raises if a threshold names a variable that is not in `targets`."""
        if unknown := sorted(self.thresholds.keys() - set(targets)):
            raise InputError(
                f"a threshold names {format_names(unknown)}, but the targets are "
                f"{format_names(targets)}"
            )

    def compute_columns(
        self, forecasts: Forecasts, variables: Sequence[str]
    ) -> dict[str, Float[np.ndarray, " queries"]]:
        """The mean, the quantiles and, with thresholds, `p_above`, by column name."""
        columns = forecasts.to_columns(self.levels)
        if self.thresholds:
            threshold = spread_thresholds(self.thresholds, variables)[forecasts.queries.variable]
            columns["p_above"] = forecasts.compute_exceedance(threshold)
        return columns
