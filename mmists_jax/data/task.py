"""All that a trained model knows about its data. It holds no ids, rows or notes."""

from typing import Annotated

import pydantic

from mmists_jax.data.bounds import Bounds
from mmists_jax.data.durations import Duration, format_duration
from mmists_jax.data.scaling import Scaling, Vector
from mmists_jax.data.series_scaling import SeriesScaling
from mmists_jax.data.statics import Static
from mmists_jax.data.table import Clock, NoteConvention

CALENDAR_PERIOD_DAYS = (1.0, 7.0, 365.2425)


class Task(pydantic.BaseModel, frozen=True):
    """The variables, window lengths and fitted statistics that a run stores in run.json.

    A field's alias is its stored key.
    """

    model_config = pydantic.ConfigDict(validate_by_name=True, serialize_by_alias=True)

    variables: tuple[str, ...]
    targets: tuple[str, ...]
    known_future: tuple[str, ...] = ()
    # The known-future variables whose rows are levels, and never events.
    piecewise_constant_variables: Annotated[
        tuple[str, ...], pydantic.Field(alias="held_variables")
    ] = ()
    units: dict[str, str]
    statics: tuple[Static, ...]
    scaling: Scaling
    score_unit: Vector  # errors are divided by this, unless the table has its own `score_units`
    # 1, or less for a variable that barely moves within a window.
    resolution_factor: Annotated[Vector, pydantic.Field(alias="pace")]
    unscored_variables: tuple[str, ...] = ()  # training gave them no scale
    has_ids: bool
    series_scaling: SeriesScaling | None = None  # these two are None in run format 1
    bounds: Bounds | None = None
    note_convention: NoteConvention | None = None  # None without notes, and in older runs

    clock: Clock
    seconds_per_unit: float | None  # None when times are numbers of no stated unit
    history: float
    horizon: float
    stride: float
    month_counts: tuple[int, int, int] = (0, 0, 0)  # of those three, where given in months
    reads_whole_past: bool = False  # the prior also reads the rows before the history window
    cutoffs: tuple[float, float] | None  # where validation and test begin, in a split by time
    periods: tuple[float, ...]  # day, week and year, as far as the train split covers them

    @property
    def window(self) -> float:
        """The model's unit of time."""
        return self.history + self.horizon

    @property
    def durations(self) -> tuple[Duration, ...]:
        """The history, the horizon and the stride."""
        return tuple(map(Duration, (self.history, self.horizon, self.stride), self.month_counts))

    def format_durations(self) -> list[str]:
        """`durations` as text, such as `24h` or `3mo`."""
        return [
            f"{duration.month_count}mo"
            if duration.month_count
            else format_duration(duration.length, self.seconds_per_unit)
            for duration in self.durations
        ]
