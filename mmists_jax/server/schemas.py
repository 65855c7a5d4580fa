"""The bodies of requests and responses.

A request has only the fields that are listed here. `Forecaster` reads a string as a path wherever
it takes a table, so each such field is a list.
"""

from typing import Annotated, Any, Literal

import pydantic
from pydantic import Field

MAX_BODY_BYTE_COUNT = 16_000_000
MAX_ROW_COUNT = 100_000
MAX_CELL_COUNT = 1_000_000  # rows times distinct keys
MAX_QUERY_COUNT = 20_000  # forecasts, estimates or readings
MAX_PATH_COUNT = 10_000
MAX_PATH_ROW_COUNT = 200_000  # paths times queries
MAX_LIST_LENGTH = 100


def _check_cell_count(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    cell_count = len(rows) * len(set().union(*rows))
    if cell_count > MAX_CELL_COUNT:
        raise ValueError(f"the table has {cell_count:,} cells, and the limit is {MAX_CELL_COUNT:,}")
    return rows


Name = Annotated[str, Field(max_length=200)]
Names = Annotated[list[Name], Field(max_length=MAX_LIST_LENGTH)]
Cell = str | bool | Annotated[int, Field(ge=-(2**63), lt=2**63)] | float | None
Time = Name | float
Rows = Annotated[
    list[dict[str, Cell]],
    Field(min_length=1, max_length=MAX_ROW_COUNT, fail_fast=True),
    pydantic.AfterValidator(_check_cell_count),
]
Times = Annotated[list[Time], Field(min_length=1, max_length=MAX_QUERY_COUNT, fail_fast=True)]
Level = Annotated[float, Field(gt=0, lt=1)]


class TableRequest(pydantic.BaseModel, extra="forbid", strict=True):
    """A table, and the options that say how to read it."""

    rows: Rows = Field(description="The observations, with an object for each row.")
    static_table: Rows | None = Field(None, description="A row of static values for each id.")
    variables: Names | None = Field(None, description="The targets to return. Defaults to all.")
    id_column: Name | None = None
    time_column: Name | None = None
    variable_column: Name | None = None
    value_column: Name | None = None
    unit_column: Name | None = None
    ignore: Names | None = None
    as_variable: Names | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal: Literal[".", ","] | None = None
    bad_values: Literal["drop", "limit"] | None = None
    duplicates: Literal["mean", "sum", "last"] | None = None
    events_until: Time | None = None

    @property
    def max_query_count(self) -> int:
        """The most forecasts, estimates or readings that this request may have."""
        return MAX_QUERY_COUNT

    def get_keywords(self) -> dict[str, Any]:
        """Returns the arguments of the `Forecaster` method, after the table."""
        return {name: value for name, value in self if value is not None and name != "rows"}


class _Queries(TableRequest):
    at: Rows | None = Field(None, description="The id, time and optionally variable of each query.")
    every: Time | None = Field(None, description='A step such as "1h". Give this or `at`.')


class _Origins(_Queries):
    origin: Time | Times | Rows | None = Field(None, description="Times, or rows of id and origin.")
    notes: Rows | None = Field(None, description="Rows of id, time and text.")
    text_column: Name | None = None
    note_dates: Literal["start", "end"] | None = None
    mllm: bool = True

    @pydantic.field_validator("origin")
    @staticmethod
    def _list_single_time(origin: Any) -> Any:
        return [origin] if isinstance(origin, str) else origin


class _Outputs(pydantic.BaseModel):
    quantiles: Annotated[list[Level], Field(max_length=MAX_LIST_LENGTH)] | None = None
    thresholds: dict[Name, float] | None = Field(None, description="Adds `p_above`.")


class PredictRequest(_Outputs, _Origins):
    """The arguments of `Forecaster.predict`."""


class AggregateRequest(_Outputs, _Origins):
    """The arguments of `Forecaster.predict_aggregate`."""

    statistic: Literal["sum", "mean", "max", "min"] = "sum"


class PathRequest(_Origins):
    """The arguments of `Forecaster.sample_paths`."""

    path_count: int = Field(500, ge=1, le=MAX_PATH_COUNT)
    seed: int = Field(0, ge=0)

    @property
    def max_query_count(self) -> int:
        return min(MAX_QUERY_COUNT, MAX_PATH_ROW_COUNT // self.path_count)


class ImputeRequest(_Outputs, _Queries):
    """The arguments of `Forecaster.impute`."""


class AnomalyRequest(TableRequest):
    """The arguments of `Forecaster.detect_anomalies`."""

    causal: bool = False
    significance: Level | None = None


class Health(pydantic.BaseModel):
    """`model` is the name of the run's directory, or "pretrained"."""

    status: Literal["ok"]
    model: str


class Problem(pydantic.BaseModel):
    """One reason for a refusal. `loc` is the path of the field, as in ["body", "rows"]."""

    loc: list[str | int]
    msg: str
    type: str


class ErrorResponse(pydantic.BaseModel):
    """The body of a response with the status 422."""

    detail: list[Problem]
