"""Building batches on the devices, which would otherwise wait for the host."""

import logging
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

from mmists_jax.data.samples import WindowSet
from mmists_jax.models.mmists.batching.layout import (
    Layout,
    estimate_batch_total,
    round_up_to_multiple,
)
from mmists_jax.models.mmists.batching.rows import (
    GatheredRows,
    SourceColumns,
    WindowIndices,
    gather_rows,
)
from mmists_jax.runtime.devices import Devices, enable_float64, get_compiler_options
from mmists_jax.training.dispatch import Dispatcher, StepInput, stack_trees
from mmists_jax.training.epochs import BatchSpec

log = logging.getLogger("mmists")

# The columns stay on the devices if they take at most this fraction of one's memory.
MAX_RESIDENT_FRACTION = 0.25
DEFAULT_MEMORY_BYTES = 2_000_000_000  # of a device that does not report it
# The history rows of a batch are padded to their mean count plus this many standard deviations.
CAPACITY_MARGIN = 5
# A row takes a few hundred bytes of temporaries, so a stack with more is computed in parts.
MAX_CONCURRENT_ROW_COUNT = 2_000_000


def choose_dispatcher(devices: Devices) -> type[Dispatcher]:
    """Returns the type that builds batches for `devices`.

    A GPU or several CPU devices build their own. The features need float64, which a TPU lacks.
    """
    is_compiled = devices.platform == "gpu" or (devices.platform == "cpu" and devices.count > 1)
    return DeviceDispatcher if is_compiled else Dispatcher


class DeviceDispatcher(Dispatcher):
    """Each device gathers and computes some batches of a stack, from the windows that it is sent.

    If the columns are too large for the devices, each host sends its batches' rows as well.
    """

    def prepare_samples(self, samples: WindowSet) -> None:
        """Copies the columns to the devices if they fit, and chooses a batch's row capacity."""
        columns = self.batcher.get_columns(samples, self.store)
        # The history and the queries are often the same arrays.
        arrays = {id(array): array for array in jax.tree.leaves(columns)}
        statistics = jax.local_devices()[0].memory_stats() or {}
        limit = MAX_RESIDENT_FRACTION * statistics.get("bytes_limit", DEFAULT_MEMORY_BYTES)
        self._columns: SourceColumns | None = None
        if sum(array.nbytes for array in arrays.values()) <= limit:
            with enable_float64():
                resident = self.devices.put_arrays(arrays, self.devices.replicated)
            self._columns = jax.tree.map(lambda array: resident[id(array)], columns)
        else:
            log.info("The data are too large for the devices' memory, so they are streamed.")
        sizes = samples.count_rows("history")
        count = self.batcher.layout.samples
        sizes = sizes[sizes <= max(count, 8) * max(1, np.median(sizes))]  # outliers pad no others
        self._capacity = int(estimate_batch_total(sizes, count, CAPACITY_MARGIN)) + 1
        self.program = jax.jit(
            self._compute_stack,
            static_argnums=(0, 1),
            out_shardings=StepInput.get_sharding(self.devices),
            compiler_options=get_compiler_options(),
        )

    def compile_batch_program(self, batch_specs: Iterable[BatchSpec]) -> None:
        """Compiles the program that builds stacks, by building the first one."""
        next(self.iterate_stacks(batch_specs))

    def release_samples(self) -> None:
        """Frees the columns on the devices."""
        self._columns = None

    def _compute_steps_per_dispatch(self, layout: Layout) -> int:
        return round_up_to_multiple(self.devices.count, super()._compute_steps_per_dispatch(layout))

    def _build_stack(self, batch_specs: list[BatchSpec]) -> StepInput:
        layout = batch_specs[0].layout
        steps_per_dispatch = self._get_steps_per_dispatch(layout)
        row_count = max(
            int(batch_spec.samples.count_rows("history").sum()) for batch_spec in batch_specs
        )
        # Capacities double, so that few shapes are compiled.
        capacity = self._capacity << ((row_count - 1) // self._capacity).bit_length()
        indices = (
            self.devices.get_local_indices(steps_per_dispatch)
            .clip(max=len(batch_specs) - 1)
            .tolist()
        )
        described = {
            index: self._describe_batch(batch_specs[index], capacity) for index in {*indices}
        }
        with enable_float64():
            inputs = self.devices.put_local_arrays(stack_trees([described[i] for i in indices]))
            return StepInput(*self.program(layout, capacity, self._columns, inputs))

    def _describe_batch(
        self, batch_spec: BatchSpec, capacity: int
    ) -> tuple[WindowIndices, GatheredRows | None, float]:
        windows = self.describe_windows(batch_spec)
        rows = None
        if self._columns is None:
            rows = self.batcher.read_rows(
                batch_spec.samples, windows, batch_spec.layout, self.store
            )
            rows = rows.pad_to_capacity(self.batcher.pad_layout(batch_spec.layout), capacity)
        return windows, rows, batch_spec.sampling_phase

    def _compute_stack(
        self, layout: Layout, capacity: int, columns: SourceColumns | None, inputs: Any
    ) -> Any:
        def compute_step(
            windows: WindowIndices, rows: Any, sampling_phase: np.ndarray
        ) -> StepInput:
            if columns is not None:
                rows = gather_rows(columns, windows, self.batcher.pad_layout(layout), capacity)
            return self.compute_step_input(windows, rows, sampling_phase, layout)

        concurrent_count = max(1, MAX_CONCURRENT_ROW_COUNT * self.devices.count // capacity)
        if concurrent_count >= len(inputs[0].origin):
            return jax.vmap(compute_step)(*inputs)
        return jax.lax.map(lambda one: compute_step(*one), inputs, batch_size=concurrent_count)
