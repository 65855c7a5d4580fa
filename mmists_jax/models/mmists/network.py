"""The model as pure functions of one weight vector, and forecasts in the data's own units."""

import dataclasses
import functools
import json
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from mmists_jax.data.forecasts import Forecasts
from mmists_jax.data.levels import DEFAULT_LEVELS, KNOT_LEVELS
from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.models.mmists.batching.batcher import Batcher, Targets
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.mmists.inputs import Batch, Output
from mmists_jax.runtime.devices import Devices, Tensor, get_default_device, iterate_with_lookahead
from mmists_jax.runtime.programs import StoredProgram, read_or_compute
from mmists_jax.runtime.ragged import compute_offsets, expand_ranges

if TYPE_CHECKING:
    from mmists_jax.models.mmists.mmists import MMISTS
    from mmists_jax.models.pure import PureModule

Weights = Float[Tensor, " weights"]
Ensemble = Float[Tensor, "members weights"]
Prepared = tuple[np.ndarray, Batch, Targets]  # the samples' indices, and their batch on the devices
SHARED_STRUCTURE_COUNT = 4
UNSTRUCTURED_SETTINGS: dict[str, Any] = {
    "mllm": False,
    "prior_weights": None,
    "bounds": False,
    "max_points": None,
}


def map_members(function: Callable[[Any], Any], members: Any) -> Any:
    """Maps `function` over the first axis of `members`, which is that of an ensemble.

    A CPU takes them in turn, to stay within its cache. An accelerator takes all at once.
    """
    if len(jax.tree.leaves(members)[0]) == 1:
        result = function(jax.tree.map(lambda x: x[0], members))
        return jax.tree.map(lambda x: x[None], result)
    if jax.default_backend() == "cpu":
        return jax.lax.map(function, members)
    return jax.vmap(function)(members)


@functools.lru_cache(maxsize=SHARED_STRUCTURE_COUNT)
def _get_programs(structure: Hashable) -> dict[Hashable, Any]:
    return {}


class Network:
    """MM-ISTS as compiled functions of a flat weight vector for each member of an ensemble.

    One vector, not a tree of a hundred arrays, makes a step quick to compile and dispatch. The Flax
    modules are built on first use, so a forecast from a stored program never builds them.

    Args:
        batcher: Defines the architecture's settings and the inputs' shapes.
        seed: Determines the initial weights.
        devices: Where it runs. The default is JAX's default device at construction.
    """

    def __init__(self, batcher: Batcher, seed: int, devices: Devices | None = None) -> None:
        self.devices = devices or Devices([get_default_device()])
        self.batcher = dataclasses.replace(batcher, slices=self.devices.count)
        self._seed = seed
        self._example_batch = batcher.build_example_batch()
        # Without the settings that change only the inputs' values, or nothing in the network.
        config = dataclasses.replace(batcher.config, **UNSTRUCTURED_SETTINGS)
        key = "shapes", config, jax.tree.map(np.shape, self._example_batch)
        shapes = json.loads(read_or_compute(key, lambda: json.dumps(self._list_shapes()).encode()))
        self.shapes = {name: tuple(shape) for name, shape in shapes}
        self._edges = np.cumsum([math.prod(shape) for shape in self.shapes.values()])
        self._structure = config, tuple(self.shapes.items())
        shardings = self.devices.replicated, self.devices.get_split_sharding(0)
        self._forward = self.compile_program("forward", self._average_members, *shardings)

    @functools.cached_property
    def _members(self) -> "list[PureModule[MMISTS]]":
        from mmists_jax.models.mmists.mmists import MMISTS
        from mmists_jax.models.pure import PureModule

        config = self.batcher.config
        random = np.random.default_rng(self._seed)
        generators = [random, *random.spawn(config.member_count - 1)]
        return [
            PureModule(MMISTS(config, self._example_batch, generator)) for generator in generators
        ]

    @functools.cached_property
    def initial(self) -> Ensemble:
        """The randomly initialised weights of each member."""
        arrays = (jax.device_get(list(member.initial.values())) for member in self._members)
        return np.stack([np.concatenate(member, axis=None) for member in arrays])

    def _list_shapes(self) -> list[tuple[str, tuple[int, ...]]]:
        return [(name, array.shape) for name, array in self._members[0].initial.items()]

    def compile_program(
        self, name: Hashable, function: Callable[..., Any], *shardings: Any
    ) -> Callable[..., Any]:
        """Returns `function` compiled for the devices, with `shardings` for its arguments.

        The result is cached, so `name` and the network's structure must determine `function`.
        """

        def build_program() -> Any:
            if self.devices.count == 1:
                return StoredProgram((name, self._structure), lambda: function)
            return self.devices.compile_function(function, *shardings)

        return self.share_program(name, build_program)

    def share_program(self, name: Hashable, build: Callable[[], Any]) -> Any:
        """Networks of one structure share what `build` returns, and so its compiled programs."""
        programs = _get_programs((self._structure, self.devices.replicated, jax.default_backend()))
        if name not in programs:
            programs[name] = build()
        return programs[name]

    def unflatten_weights(self, weights: Weights) -> dict[str, Any]:
        """Splits one member's vector into parameters by name. For NumPy, these are views."""
        assert weights.shape == (self._edges[-1],)
        parts = (np if isinstance(weights, np.ndarray) else jnp).split(weights, self._edges[:-1])
        return {
            name: part.reshape(shape)
            for (name, shape), part in zip(self.shapes.items(), parts, strict=True)
        }

    def can_restore(self, arrays: dict[str, np.ndarray]) -> bool:
        """Whether `arrays` have the names and shapes that `to_arrays` gives."""
        count = self.batcher.config.member_count
        members = () if count == 1 else (count,)
        return all(
            name in arrays and arrays[name].shape == (*members, *shape)
            for name, shape in self.shapes.items()
        )

    def to_arrays(self, ensemble: Ensemble) -> dict[str, np.ndarray]:
        """Weights by name. They lead with an axis of members if there are several."""
        members = [self.unflatten_weights(weights) for weights in ensemble]
        return members[0] if len(members) == 1 else jax.tree.map(lambda *x: np.stack(x), *members)

    def from_arrays(self, arrays: dict[str, np.ndarray]) -> Ensemble:
        """Joins weights by name into one vector for each member: the inverse of `to_arrays`."""
        members = self.batcher.config.member_count
        return np.concatenate([arrays[name].reshape(members, -1) for name in self.shapes], axis=1)

    def inherit_weights(
        self, parent: "Network", weights: Float[Tensor, "members parent_weights"]
    ) -> Ensemble:
        """Returns `parent`'s weights, with initial ones for the variables that it lacked."""
        inherited = self.initial.copy()
        for member, parent_member in zip(inherited, weights, strict=True):
            views = self.unflatten_weights(member)
            for name, array in parent.unflatten_weights(parent_member).items():
                views[name][: len(array)] = array
        return inherited

    def build_model(self, weights: Weights) -> "MMISTS":
        """Returns the Flax module with one member's `weights`."""
        return self._members[0].build_model(self.unflatten_weights(weights))

    def apply_model(self, weights: Weights, batch: Batch) -> Output:
        """Runs one member on `batch`. It is a pure function, which JAX can differentiate."""
        return self.build_model(weights)(batch)

    def _average_members(self, ensemble: Ensemble, batch: Batch) -> Output:
        outputs = map_members(lambda weights: self.apply_model(weights, batch), ensemble)
        return jax.tree.map(lambda x: x.mean(axis=0), outputs)

    def prepare_forward(self, weights: Ensemble, store: TokenStore | None) -> None:
        """Compiles or loads the forward pass, by running it on an empty batch once."""

        def run_empty_batch() -> None:
            no_samples = WindowSet.build_empty(self.batcher.task.variables)
            batch = np.arange(0), *self._prepare_batch(no_samples, self.batcher.layout, store)
            jax.block_until_ready(next(self.iterate_outputs(weights, [batch])))

        self.share_program(("prepared", self.batcher.layout, store is None), run_empty_batch)

    def _prepare_batch(
        self, samples: WindowSet, layout: Layout, store: TokenStore | None
    ) -> tuple[Batch, Targets]:
        batch, targets = self.batcher.build_batch(samples, layout, store)
        if self.devices.count > 1 or self.devices.platform != "cpu":  # else the call is quicker
            batch = self.devices.put_arrays(batch, self.devices.get_split_sharding(0))
        return batch, targets

    def iterate_batches(self, samples: WindowSet, store: TokenStore | None) -> Iterator[Prepared]:
        """Yields the indices in `samples`, the inputs and the targets of each batch."""
        for layout, indices in self.batcher.plan_batches(samples, store):
            yield indices, *self._prepare_batch(samples[indices], layout, store)

    def iterate_outputs(
        self, weights: Ensemble, batches: Iterable[Prepared]
    ) -> Iterator[tuple[np.ndarray, Targets, Output]]:
        """Each batch's samples, targets and output. The next is built while the device works."""
        weights = self.devices.put_arrays(weights, self.devices.replicated)
        outputs = (
            (indices, targets, Output(*self._forward(weights, batch)))
            for indices, batch, targets in batches
        )
        return iterate_with_lookahead(outputs, 4)

    def compute_forecasts(
        self,
        weights: Ensemble,
        samples: WindowSet,
        store: TokenStore | None,
        batches: Iterable[Prepared] | None = None,
    ) -> Forecasts:
        """Returns the ensemble's mean forecasts of `samples`, in the data's units.

        `batches` are those of `iterate_batches`, if the caller has kept them.
        """
        offsets = compute_offsets(samples.count_rows("queries"))
        knot_count = len(KNOT_LEVELS if self.batcher.config.distribution else DEFAULT_LEVELS)
        standard = np.empty((offsets[-1], 1 + knot_count))
        batches = batches or self.iterate_batches(samples, store)
        for indices, targets, output in self.iterate_outputs(weights, batches):
            rows, _ = expand_ranges(offsets[indices], offsets[indices + 1])
            in_series_units = np.column_stack([output.point, output.knots])
            padded = in_series_units * targets.scale[:, None] + targets.center[:, None]
            standard[rows] = padded[: len(rows)]
        queries = samples.gather_queries()
        scaling = self.batcher.task.scaling
        standard *= scaling.scale[queries.variable, None]
        standard += scaling.center[queries.variable, None]
        return Forecasts(queries, standard[:, 0], standard[:, 1:])
