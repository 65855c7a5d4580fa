"""A model whose programs are all compiled, so that no request waits for one."""

import contextlib
import dataclasses
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from mmists_jax.config import ModelConfig
from mmists_jax.errors import InputError
from mmists_jax.forecaster import Forecaster
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.priors import window_prior
from mmists_jax.models.priors.long_context import context_prior
from mmists_jax.runs import checkpoints
from mmists_jax.runs.directory import RunDirectory
from mmists_jax.server.examples import ExampleBuilder
from mmists_jax.server.messages import capture_warnings
from mmists_jax.server.routes import PREDICT, ROUTES
from mmists_jax.server.schemas import MAX_QUERY_COUNT

# A history of each of these lengths runs one of the priors' programs.
PRIOR_LENGTHS = sorted({shape.length for shape in (*window_prior.SHAPES, *context_prior.SHAPES)})


@dataclasses.dataclass(frozen=True)
class ServedModel:
    """A warm forecaster, its name in responses, and the fields of a request that it accepts."""

    forecaster: Forecaster
    name: str
    example: dict[str, Any]

    @staticmethod
    def load_run(path: Path, backbone: str | None = None) -> "ServedModel":
        """Raises unless the run is finished and whole."""
        directory = RunDirectory(path)
        config, metadata = directory.read_metadata()
        if metadata is None:
            return ServedModel.from_pretrained(Forecaster.load(path), path.name)
        sizes = []
        if not config.is_zero_shot:
            _check_checkpoint(directory.best)
            if config.train.refit:
                _check_checkpoint(directory.refit.best)
            sizes = _list_network_sizes(metadata.layout, config.model)
        examples = ExampleBuilder.for_run(config.data, metadata.task)
        return _warm_up(Forecaster.load(path, backbone=backbone), path.name, examples, sizes)

    @staticmethod
    def from_pretrained(forecaster: Forecaster, name: str = "pretrained") -> "ServedModel":
        """Warms up a forecaster that has no run."""
        return _warm_up(forecaster, name, ExampleBuilder.for_pretrained(forecaster.config.data), [])


def _check_checkpoint(directory: Path) -> None:
    """Loading would only warn, and use the weights of an earlier epoch or stage."""
    paths = checkpoints.list_checkpoints(directory)
    if not paths or checkpoints.restore_checkpoint(paths[0]) is None:
        raise InputError(f"the checkpoint in {directory} is missing or corrupt")


def _warm_up(
    forecaster: Forecaster, name: str, examples: ExampleBuilder, sizes: list[tuple[int, int]]
) -> ServedModel:
    """`sizes` are the time and query counts of windows to forecast, besides the priors' own."""
    with capture_warnings():
        for size in [*sizes, *((length, 1) for length in PRIOR_LENGTHS)]:
            forecasts = forecaster.predict(**examples.build_window(*size), mllm=False)
            if not np.isfinite(forecasts["forecast"]).all():
                raise InputError("its forecasts are not finite")
        # The other routes run the long-context prior, even if `predict` does not.
        for shape in context_prior.SHAPES:
            window = examples.build_window(shape.length - 1, 1)
            with contextlib.suppress(InputError):  # sums of events cannot be imputed
                forecaster.impute(window["table"], at=window["at"])
    model = ServedModel(forecaster, name, examples.build_example())
    for route in ROUTES:
        request = route.request_type(**route.select_fields(model.example))
        # A run with no distribution has no paths, and its other routes still work.
        with contextlib.nullcontext() if route is PREDICT else contextlib.suppress(InputError):
            route.compute_response(forecaster, name, request)
    return model


def _list_network_sizes(layout: Layout, config: ModelConfig) -> list[tuple[int, int]]:
    """A window that exceeds the run's layout gets one that is larger by factors of 2 and of 4."""
    longest = config.point_limit or PRIOR_LENGTHS[-1]
    time_counts = _list_sizes(layout.lengths[0] * config.patch, 2, longest)
    return [*itertools.product(time_counts, _list_sizes(layout.queries, 4, MAX_QUERY_COUNT))]


def _list_sizes(capacity: int, factor: int, limit: int) -> list[int]:
    """Returns `capacity`, and the least size that needs each larger one, up to `limit`."""
    sizes = [capacity]
    while capacity < limit:
        sizes.append(capacity + 1)
        capacity *= factor
    return sizes
