"""From an epoch's batch specs to stacks of batches on the devices, for several steps a dispatch."""

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Float

from mmists_jax.data.samples import WindowSet
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.models.mmists.batching.batcher import Batcher, Targets
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.models.mmists.batching.rows import GatheredRows, WindowIndices
from mmists_jax.models.mmists.inputs import Batch
from mmists_jax.runtime.arrays import AnyArray
from mmists_jax.runtime.devices import Devices
from mmists_jax.training.epochs import BatchSpec
from mmists_jax.training.target_sampling import draw_targets

STACK_BYTES = 16_000_000
MAX_STEPS_PER_DISPATCH = 8


class StepInput(NamedTuple):
    """The inputs of one training step, or with a leading axis, of a stack of steps."""

    batch: Batch
    targets: Targets

    @staticmethod
    def get_sharding(devices: Devices) -> Any:
        """Returns a stack's sharding, which splits each step's rows among `devices`."""
        return devices.get_split_sharding(axis=1)


class Stack(NamedTuple):
    """Consecutive batches of one layout, which one dispatch trains on."""

    inputs: StepInput  # padded to the layout's steps per dispatch
    epoch_fractions: list[float]  # for each real step, the fraction of the epoch that it completes


class TargetSampling(NamedTuple):
    """Each step draws `size` targets, with probabilities proportional to their `weight`."""

    weight: Float[np.ndarray, " variables"]
    size: int


class Dispatcher:
    """Builds batches in NumPy. On a CPU that overlaps with the steps, and compiles nothing."""

    def __init__(
        self,
        batcher: Batcher,
        store: TokenStore | None,
        devices: Devices,
        token_share: float,
        sampling: TargetSampling | None,
    ) -> None:
        self.batcher = batcher
        self.store = store
        self.devices = devices
        self._token_share = token_share
        self._sampling = sampling
        self._get_steps_per_dispatch = functools.cache(self._compute_steps_per_dispatch)

    def prepare_samples(self, samples: WindowSet) -> None:
        """Does any one-time work for these training samples."""

    def compile_batch_program(self, batch_specs: Iterable[BatchSpec]) -> None:
        """Compiles whatever builds these batches. It reads none of them if nothing does."""

    def release_samples(self) -> None:
        """Frees what `prepare_samples` put on the devices."""

    def iterate_stacks(self, batch_specs: Iterable[BatchSpec]) -> Iterator[Stack]:
        """Builds the batches in order, and yields them in stacks that are on the devices."""
        for layout, same_shaped in itertools.groupby(
            batch_specs, lambda batch_spec: batch_spec.layout
        ):
            steps_per_dispatch = self._get_steps_per_dispatch(layout)
            while group := list(itertools.islice(same_shaped, steps_per_dispatch)):
                yield Stack(
                    self._build_stack(group), [batch_spec.epoch_fraction for batch_spec in group]
                )

    def build_example_stack(self) -> StepInput:
        """An empty stack, to compile the steps with."""
        layout = self.batcher.layout
        return self._put_stack([self._build_empty_input(layout)], layout)

    def describe_windows(self, batch_spec: BatchSpec) -> WindowIndices:
        """Returns the row ranges and context of the batch's windows."""
        return self.batcher.describe_windows(
            batch_spec.samples,
            batch_spec.layout,
            self.store,
            self._token_share,
            batch_spec.reflection,
        )

    def compute_step_input(
        self,
        windows: WindowIndices,
        rows: GatheredRows,
        sampling_phase: Float[AnyArray, ""],
        layout: Layout,
    ) -> StepInput:
        """Computes a batch from its gathered `rows`, and subsamples its targets if configured."""
        batch, targets = self.batcher.compute_batch(windows, rows, layout)
        if self._sampling is not None:
            arguments = *self._sampling, sampling_phase, self.devices.count
            batch, targets = draw_targets(batch, targets, *arguments)
        scale = targets.scale.astype(np.float32)
        center = targets.center.astype(np.float32)
        return StepInput(batch, targets._replace(scale=scale, center=center))

    def _build_stack(self, batch_specs: list[BatchSpec]) -> StepInput:
        return self._put_stack(
            list(map(self._build_step_input, batch_specs)), batch_specs[0].layout
        )

    def _put_stack(self, inputs: list[StepInput], layout: Layout) -> StepInput:
        padding_count = self._get_steps_per_dispatch(layout) - len(inputs)
        stack = stack_trees(inputs + inputs[-1:] * padding_count)
        return StepInput(*self.devices.put_arrays(stack, StepInput.get_sharding(self.devices)))

    def _build_step_input(self, batch_spec: BatchSpec) -> StepInput:
        windows = self.describe_windows(batch_spec)
        rows = self.batcher.read_rows(batch_spec.samples, windows, batch_spec.layout, self.store)
        return self.compute_step_input(
            windows, rows, np.array(batch_spec.sampling_phase), batch_spec.layout
        )

    def _build_empty_input(self, layout: Layout) -> StepInput:
        no_samples = WindowSet.build_empty(self.batcher.task.variables)
        return self._build_step_input(BatchSpec(layout, no_samples, None, 0.0, 0.0))

    def _compute_steps_per_dispatch(self, layout: Layout) -> int:
        size = sum(array.nbytes for array in jax.tree.leaves(self._build_empty_input(layout)))
        return int(np.clip(STACK_BYTES // size, 1, MAX_STEPS_PER_DISPATCH))


def stack_trees(trees: list[Any]) -> Any:
    """Stacks the leaves of trees of one structure along a new first axis, in NumPy."""
    return jax.tree.map(lambda *arrays: np.array(arrays), *trees)
