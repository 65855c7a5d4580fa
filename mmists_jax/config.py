"""Settings: frozen dataclasses, filled from YAML files and `section.name=value` overrides."""

import dataclasses
import datetime
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pydantic
import yaml

from mmists_jax.errors import InputError, find_closest_name
from mmists_jax.migration import migrate_settings
from mmists_jax.runtime.paths import StrPath, parse_path

PositiveInt = Annotated[int, pydantic.Field(gt=0)]
NonNegativeInt = Annotated[int, pydantic.Field(ge=0)]
NonNegativeFloat = Annotated[float, pydantic.Field(ge=0, allow_inf_nan=False)]
Fraction = Annotated[float, pydantic.Field(ge=0, le=1)]
Names = tuple[str, ...]
ImageKind = Literal["channels", "values", "line", "heatmap"]
PromptPart = Literal["image", "data", "task", "statistics"]
Precision = Literal["auto", "float32", "bfloat16"]
MllmMode = Literal["off", "fusion", "notes"]
"""How a model uses the MLLM: not at all, through the paper's fusion, or to correct by notes."""
BenchmarkName = Literal[
    "activity",
    "physionet",
    "ushcn",
    "mimic",
    "cesnet",
    "clustertrace",
    "epa-air",
    "fnspid",
    "gdelt",
    "repohealth",
]


@dataclasses.dataclass(frozen=True)
class DataConfig:
    benchmark: BenchmarkName | None = None
    path: str | Names | None = None  # a file, directory or glob, or several
    limit: PositiveInt | None = None
    history: str | None = None  # by default the whole past, with a window chosen from the data
    context: Literal["history", "all"] = "history"  # what the prior reads if `history` is given
    horizon: str | None = None
    stride: str | None = None
    periods: Names | None = None  # of the seasons; by default a table's day, week and year
    description: str = ""
    notes: str | None = None
    static_table: str | None = None
    id_from_file_name: bool = False

    id_column: str | None = None
    time_column: str | None = None
    variable_column: str | None = None
    value_column: str | None = None
    unit_column: str | None = None
    text_column: str | None = None
    targets: Names = ()
    known_future: Names = ()
    static: Names = ()
    ignore: Names = ()
    as_variable: Names = ()
    categorical: Names = ()
    events: Names = ()
    event_interval: str | None = None
    events_until: str | None = None  # the table has every event before it, even if it ends sooner

    split_by: Literal["id", "time"] | None = None
    group_column: str | None = None
    split_column: str | None = None
    cutoffs: tuple[str, str] | None = None

    time_unit: Literal["ns", "us", "ms", "s", "min", "h", "d"] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: str | None = None
    bad_values: Literal["drop", "limit"] | None = None
    duplicates: Literal["mean", "sum", "last"] | None = None
    note_dates: Literal["start", "end"] | None = None

    @property
    def reads_whole_past(self) -> bool:
        """Whether the prior also reads the rows before the history window."""
        return self.history is None or self.context == "all"

    def get_column(self, role: Literal["id", "time", "variable", "value"]) -> str:
        return getattr(self, f"{role}_column") or role

    def list_declared_variables(self) -> Names:
        """Returns the names that some option shows to be variables."""
        return *self.targets, *self.known_future, *self.as_variable, *self.events

    def list_paths(self) -> list[str | Names | None]:
        return [self.path, self.notes, self.static_table]

    def drop_file_settings(self) -> "DataConfig":
        """For another table: these settings describe one set of files, and would misread others."""
        names = "notes", "static_table", "limit", "decimal", "encoding", "events_until"
        cleared: dict[str, Any] = dict.fromkeys(names)
        return dataclasses.replace(self, **cleared)

    def drop_split_columns(self) -> "DataConfig":
        """For a table that is used whole: the columns that chose splits may be gone."""
        ignored = tuple(filter(None, (*self.ignore, self.group_column, self.split_column)))
        return dataclasses.replace(self, ignore=ignored, group_column=None, split_column=None)


@dataclasses.dataclass(frozen=True)
class EmbedConfig:
    backbone: str = "HuggingFaceTB/SmolVLM-256M-Instruct"
    revision: str | None = None
    layer: PositiveInt = 1
    vision_layers: PositiveInt | None = 1  # at most; None keeps the whole tower
    image_size: PositiveInt = 64
    statistics: Literal["terse", "wordy"] = "terse"
    tau: Fraction = 0.8
    tokens: Literal["pooled", "all"] = "pooled"
    note_tokens: NonNegativeInt = 256
    image: ImageKind | None = "channels"
    prompt: tuple[PromptPart, ...] = ("image", "data", "task", "statistics")
    precision: Precision = "auto"
    note_input: Literal["separate", "prompt"] = "separate"
    note_layers: PositiveInt = 2

    def __post_init__(self) -> None:
        # The parts have one order, so lists of the same parts share a store.
        parts = tuple(part for part in get_args(PromptPart) if part in self.prompt)
        object.__setattr__(self, "prompt", parts)
        if not (self.image or self.note_tokens or "statistics" in parts):
            raise ValueError(
                "with no image, notes or statistics, the MLLM sees nothing of a sample; "
                "keep one of them, or pass --no-mllm"
            )

    def get_mllm_mode(self, has_notes: bool) -> MllmMode:
        """Returns the mode that these settings give if the MLLM is on."""
        reads_notes = has_notes and self.note_tokens > 0
        return "notes" if reads_notes and self.note_input == "separate" else "fusion"


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    mllm: bool = True
    members: PositiveInt | None = None  # by default 3 with the prior, and otherwise 1
    width: PositiveInt = 32
    heads: PositiveInt = 2
    temporal_layers: PositiveInt = 1
    variable_layers: PositiveInt = 2
    qbe_layers: NonNegativeInt = 1
    alignment: bool = True
    patch: PositiveInt = 4
    max_points: PositiveInt | Literal["auto"] | None = "auto"
    extra_features: bool = True
    series_scaling: bool = True
    bounds: bool = True
    distribution: bool = True
    prior: bool = True
    prior_weights: str | None = None  # a file from `pretrain`; by default the shipped one
    precision: Precision = "auto"

    def __post_init__(self) -> None:
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width})")
        if self.prior and not self.distribution:
            raise ValueError("model.prior needs model.distribution; turn both off")

    @property
    def member_count(self) -> int:
        return self.members or (3 if self.prior else 1)

    @property
    def point_limit(self) -> int | None:
        """The temporal encoder needs only an outline of a history that the prior reads in full."""
        return (32 if self.prior else 256) if self.max_points == "auto" else self.max_points


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    seed: NonNegativeInt = 0
    epochs: NonNegativeInt | None = None  # 0 leaves the prior as it is: zero-shot
    patience: PositiveInt | None = None
    batch_size: PositiveInt = 32
    learning_rate: NonNegativeFloat = 8e-3
    weight_decay: NonNegativeFloat = 0.2
    absolute_error: NonNegativeFloat = 0.1
    huber: NonNegativeFloat | None = 10.0
    token_share: Annotated[float, pydantic.Field(gt=0, le=1)] = 0.5
    target_share: Annotated[float, pydantic.Field(gt=0, le=1)] = 1.0
    shuffle_tokens: bool = False
    origin_shift: Fraction = 0.5
    mirror: tuple[Names, ...] = ()
    refit: bool | None = None  # by default true for a table, and false for a benchmark

    @property
    def shuffle_seed(self) -> int | None:
        return self.seed if self.shuffle_tokens else None


@pydantic.with_config(coerce_numbers_to_str=True)
@dataclasses.dataclass(frozen=True)
class Config:
    data: DataConfig = DataConfig()
    embed: EmbedConfig = EmbedConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()

    def __post_init__(self) -> None:
        if self.is_zero_shot:
            if not self.model.prior:
                raise ValueError("train.epochs=0 forecasts with the prior, so set model.prior=true")
            object.__setattr__(self, "model", dataclasses.replace(self.model, mllm=False))
        elif self.train.mirror and self.model.prior:
            raise ValueError(
                "train.mirror cannot be combined with the prior, which forecasts unmirrored "
                "windows; set model.prior=false, or train.mirror=[]"
            )

    @property
    def is_zero_shot(self) -> bool:
        """Whether the prior forecasts alone, with no training."""
        return self.train.epochs == 0

    def get_mllm_mode(self, has_notes: bool) -> MllmMode:
        """Returns the mode for a table with or without notes."""
        if not self.model.mllm:
            return "off"
        return self.embed.get_mllm_mode(has_notes)

    def to_settings(self) -> dict[str, Any]:
        return _flatten_settings(dataclasses.asdict(self))

    def get_changed_settings(self) -> dict[str, Any]:
        defaults = Config().to_settings()
        return {key: value for key, value in self.to_settings().items() if value != defaults[key]}

    def get_forecasting_settings(self) -> dict[str, Any]:
        """The model and token settings that the trained weights require."""
        return {
            key: serialise_value(value)
            for key, value in self.to_settings().items()
            if key.startswith(("model.", "embed.", "data.description")) and key not in PATH_SETTINGS
        }

    def apply_settings(self, settings: Mapping[str, Any]) -> "Config":
        """A checked copy, given settings such as `{"train.epochs": 5}`."""
        sections = dataclasses.asdict(self)
        valid = self.to_settings()
        for key, value in settings.items():
            if key not in valid:
                raise InputError(
                    f"unknown setting {key!r}; the nearest is {find_closest_name(key, valid)!r}"
                )
            if key in PATH_SETTINGS and isinstance(value, str | os.PathLike):
                value = str(path) if (path := parse_path(value)) != Path(value) else value
            section, name = key.split(".")
            is_listed = isinstance(valid[key], tuple) and key not in PATH_SETTINGS
            sections[section][name] = serialise_value(value, is_listed)
        try:
            return _ADAPTER.validate_python(sections)
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"][:2]))
            given = f" = {settings[key]!r}" if key in settings else ""
            flag = key.removeprefix("data.").replace("_", "-")
            if key.startswith("data.") and flag not in ("benchmark", "path", "periods", "context"):
                given += f" (--{flag})"
            subject = f"setting {key}{given}" if key else "the settings"
            raise InputError(f"{subject}: {first['msg']}") from None

    def resolve_paths(self) -> "Config":
        """With absolute paths, so that a run can be used from any directory."""
        settings = self.to_settings()
        paths = {key: settings[key] for key in PATH_SETTINGS if settings[key]}
        if not Path(self.embed.backbone).is_dir():  # it is a name on the model hub
            paths.pop("embed.backbone", None)
        return self.apply_settings({key: resolve_path(path) for key, path in paths.items()})

    def to_yaml(self) -> str:
        return yaml.safe_dump(_ADAPTER.dump_python(self, mode="json"), sort_keys=False)


DATA_PATH_SETTINGS = ("data.path", "data.notes", "data.static_table")
PATH_SETTINGS = (*DATA_PATH_SETTINGS, "embed.backbone", "model.prior_weights")
_ADAPTER = pydantic.TypeAdapter(Config)


def resolve_path(path: StrPath | Sequence[StrPath]) -> str | Names:
    if isinstance(path, str | os.PathLike):
        return os.path.abspath(parse_path(path))
    return tuple(os.path.abspath(parse_path(item)) for item in path)


def load_config(
    files: Iterable[str | Path] = (), settings: Mapping[str, Any] | None = None
) -> Config:
    """Lays shipped configs or YAML files over the defaults in order, then `settings`."""
    return Config().apply_settings(read_settings(files) | dict(settings or {}))


def read_settings(files: Iterable[str | Path]) -> dict[str, Any]:
    """What those configs set, by dotted name. Later ones win."""
    merged: dict[str, Any] = {}
    for name in files:
        path = _find_config(str(name))
        sections = parse_yaml(path.read_bytes(), str(path)) or {}
        if not isinstance(sections, dict):
            raise InputError(f"{path} must hold sections, such as `train: {{epochs: 5}}`")
        settings = _flatten_settings(sections)
        merged |= (
            migrate_settings(settings, path.parent) if path.name == "config.yaml" else settings
        )
    return merged


def to_data_settings(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that table options, given as keywords, stand for."""
    for name in {"threshold", "quantile"} & options.keys():  # easily mistyped from their flags
        raise InputError(f"unknown keyword {name!r}; the nearest is '{name}s'")
    return {f"data.{name}": value for name, value in options.items()}


def parse_yaml(text: str | bytes, source: str) -> Any:
    try:
        return yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise InputError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from None


def list_shipped_configs() -> dict[str, Path]:
    # A wheel holds the directory inside the package, and a checkout beside it.
    package = Path(__file__).parent
    directory = (
        package / "configs" if (package / "configs").is_dir() else package.parent / "configs"
    )
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _find_config(name: str) -> Path:
    path = list_shipped_configs().get(name) or parse_path(name)
    if not path.is_file():
        raise InputError(
            f"config {name!r} is neither a file nor a shipped one; the nearest is "
            f"{find_closest_name(name, list_shipped_configs())!r}"
        )
    return path


def serialise_value(value: Any, listed: bool = False) -> Any:
    """Python's own lengths of time, dates and paths, as the text that a command line would have."""
    if isinstance(value, datetime.timedelta):
        return f"{value.total_seconds():f}s"
    if isinstance(value, datetime.date | os.PathLike):
        return str(value)
    if isinstance(value, list | tuple):
        return [serialise_value(item) for item in value]
    return [value] if listed and isinstance(value, str) else value


def _flatten_settings(sections: Mapping[str, Any]) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for section, values in sections.items():
        if isinstance(values, dict):
            flat |= {f"{section}.{name}": value for name, value in values.items()}
        else:
            flat[str(section)] = values
    return flat
