"""Ragged samples become fixed-shape batches. Training, scoring and prediction all come here.

The host describes a batch's windows. Their rows are then gathered, and the features computed, by
code that runs unchanged in NumPy and under `jax.jit`.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from mmists_jax.config import ModelConfig
from mmists_jax.data.histories import CellFloats, Histories, Queries
from mmists_jax.data.levels import KNOT_LEVELS
from mmists_jax.data.samples import NO_TOKENS, WindowSet
from mmists_jax.data.series_scaling import SeriesScales
from mmists_jax.data.task import Task
from mmists_jax.embeddings.store import TokenStore
from mmists_jax.embeddings.token_scaling import TokenScaling
from mmists_jax.models.mmists.batching.buckets import fill_buckets
from mmists_jax.models.mmists.batching.layout import Layout, Slots, round_up_to_multiple
from mmists_jax.models.mmists.batching.rows import (
    GatheredRows,
    Measurements,
    PriorRows,
    Reflection,
    SourceColumns,
    TokenRows,
    WindowIndices,
    gather_rows,
    group_rows_by_sample,
)
from mmists_jax.models.mmists.features import seasonality
from mmists_jax.models.mmists.features.history import (
    CLIP_FACTOR,
    compute_observation_features,
    downsample_histories,
    standardise_histories,
    summarise_histories,
)
from mmists_jax.models.mmists.features.known_future import (
    build_known_future_inputs,
    compute_query_signals,
)
from mmists_jax.models.mmists.features.queries import encode_context, encode_queries
from mmists_jax.models.mmists.inputs import Batch, PriorInputs, QueryList, Tokens
from mmists_jax.runtime.arrays import AnyArray, get_namespace, pad_rows

# Errors count in the table's units, as they do in the score, but a series' weight stays within
# this factor of the typical one's: small series are learned too, and large ones do not dominate.
MAX_LOSS_SCALE_FACTOR = 3


class Targets(NamedTuple):
    """The true value of each query of a batch, and how the loss weighs it."""

    value: Float[AnyArray, " queries"]  # in its series' units
    variable: Int[AnyArray, " queries"]
    weight: Float[AnyArray, " queries"]  # 0 for padding
    loss_scale: Float[AnyArray, " queries"]  # multiplies errors in the loss
    center: Float[AnyArray, " queries"]  # of the series
    scale: Float[AnyArray, " queries"]


@dataclasses.dataclass(frozen=True)
class Batcher:
    """Builds the batches of one model, with the scalings that it was trained with."""

    task: Task
    config: ModelConfig
    layout: Layout
    token_scaling: TokenScaling | None
    prior_width: int = 0  # 0 without the prior
    slices: int = 1  # every array is padded to divide among this many devices

    def plan_batches(
        self, samples: WindowSet, store: TokenStore | None, required_slots: Slots | None = None
    ) -> Iterator[tuple[Layout, Int[np.ndarray, " batch"]]]:
        """Yields each batch's layout, and the indices of its samples."""
        indices = samples.windows["index"]
        tokens = (
            np.zeros(len(samples), int)
            if store is None
            else store.get_lengths(indices) * (indices != NO_TOKENS)
        )
        if required_slots is None:
            required_slots = self.layout.count_required_slots(samples, self.config)
        return self.layout.plan_batches(samples, self.config, tokens, required_slots)

    def build_batch(
        self, samples: WindowSet, layout: Layout, store: TokenStore | None
    ) -> tuple[Batch, Targets]:
        """Builds a batch on the host: `describe_windows`, `read_rows` and `compute_batch`."""
        windows = self.describe_windows(samples, layout, store)
        return self.compute_batch(windows, self.read_rows(samples, windows, layout, store), layout)

    def build_example_batch(self) -> Batch:
        """An empty batch of the right widths, to build a model from."""
        batch, _ = self.build_batch(WindowSet.build_empty(self.task.variables), self.layout, None)
        if self.token_scaling is None:
            return batch
        hidden = np.zeros((1, 1, len(self.token_scaling.mean)), np.float32)
        rows = TokenRows(hidden, hidden[..., 0], np.zeros((1, 1), bool))
        return batch._replace(tokens=self._standardise_tokens(rows))

    def pad_layout(self, layout: Layout) -> Layout:
        """Returns `layout` with sizes that divide among `slices` devices."""
        return layout.pad_for_devices(self.slices, len(self.task.variables))

    def describe_windows(
        self,
        samples: WindowSet,
        layout: Layout,
        store: TokenStore | None,
        token_share: float = 1.0,
        reflection: Reflection | None = None,
    ) -> WindowIndices:
        """Returns the row ranges and context of `samples`, padded to `layout`.

        Only the leading `token_share` of a full batch can have tokens.
        """
        padded = self.pad_layout(layout)
        tokens = None
        signals = None
        if store is not None:
            token_sample_count = round_up_to_multiple(
                self.slices, math.ceil(token_share * layout.samples)
            )
            indices = np.full(token_sample_count, NO_TOKENS)
            indices[: len(samples)] = samples.windows["index"][:token_sample_count]
            tokens = np.where(indices[:, None] == NO_TOKENS, (0, -1), store.get_row_ranges(indices))
        size = padded.samples + 1
        if self.task.known_future:
            signals = pad_rows(compute_query_signals(samples, self.task), padded.queries)
        fields = {n: samples.windows[n] for n in ("origin", "history", "queries", "prior_row")}
        fields["context"] = encode_context(samples, self.task)
        return WindowIndices(
            **{name: pad_rows(array, size) for name, array in fields.items()},
            tokens=tokens,
            known_future_signals=signals,
            reflection=reflection and Reflection(*(pad_rows(x, size) for x in reflection)),
        )

    def get_columns(
        self, samples: WindowSet, store: TokenStore | None, token_count: int = 0
    ) -> SourceColumns:
        """Views of the arrays, for a caller that will read `token_count` tokens."""
        prior = None
        if self.prior_width and len(samples):
            assert samples.prior is not None
            prior = PriorRows(samples.prior.knots, samples.prior.hidden)
        elif self.prior_width:
            prior = PriorRows(*(np.zeros((0, n)) for n in (len(KNOT_LEVELS), self.prior_width)))
        history, queries = (
            Measurements(rows.time, rows.variable, rows.value)
            for rows in (samples.table.observations, samples.target_rows)
        )
        tokens = None if store is None else store.get_columns(token_count)
        return SourceColumns(history, queries, prior, tokens)

    def read_rows(
        self, samples: WindowSet, windows: WindowIndices, layout: Layout, store: TokenStore | None
    ) -> GatheredRows:
        """Gathers the rows of `windows` on the host."""
        columns = self.get_columns(samples, store, len(samples) * layout.tokens)
        return gather_rows(columns, windows, layout)

    def compute_batch(
        self, windows: WindowIndices, rows: GatheredRows, layout: Layout
    ) -> tuple[Batch, Targets]:
        """Computes the model's inputs and targets from the gathered `rows`.

        It runs in NumPy, or is compiled for a device with float64 enabled.
        """
        task = self.task
        config = self.config
        layout = self.pad_layout(layout)
        xp = get_namespace(windows.origin)
        raw, queries = group_rows_by_sample(rows, windows, len(task.variables))
        scales, resolution_factor, loss_scale = self._compute_scales(raw)
        history = standardise_histories(raw, task, scales)
        season = xp.zeros(len(queries.time), np.float32)
        if config.extra_features:
            history, season = seasonality.remove_seasons(history, queries, task)
        summary = summarise_histories(history, scales, resolution_factor, config)
        points = downsample_histories(history, config.point_limit)
        observed = compute_observation_features(
            points, summary, scales, resolution_factor, config.extra_features
        )
        time = points.time * (task.history / task.window)
        buckets, slot = fill_buckets(points, time, observed, layout, config)

        cell = (queries.sample * len(task.variables) + queries.variable).astype(np.int32)
        query_features, correction_scale = encode_queries(
            queries, windows.origin, cell, history, task, resolution_factor, config.extra_features
        )
        lead_time = (queries.time / task.window).astype(np.float32)
        prior = rows.prior and self._standardise_prior(rows.prior, queries, scales, cell)
        query_list = QueryList(cell, lead_time, query_features, correction_scale, season, prior)
        if windows.known_future_signals is not None:
            known_future = build_known_future_inputs(
                windows.known_future_signals[: len(cell)], queries, raw, scales, task
            )
            features = xp.hstack([query_features, known_future.features])
            query_list = query_list._replace(
                features=features, known_future_effects=known_future.effects
            )

        value = task.scaling.standardise_values(queries.value, queries.variable)
        # A history that is extreme throughout says nothing about the others.
        level = (scales.center + scales.scale * summary.median).ravel()[cell]
        targets = Targets(
            scales.to_series_units(value, cell).astype(np.float32),
            queries.variable.astype(np.int32),
            (xp.maximum(1, abs(level) / CLIP_FACTOR) ** -2).astype(np.float32),
            loss_scale.astype(np.float32).ravel()[cell],
            *(part.ravel()[cell] for part in scales),
        )

        def pad_with_zeros(array: AnyArray) -> AnyArray:
            is_real = (queries.sample < layout.samples).reshape(-1, *[1] * (array.ndim - 1))
            return pad_rows(xp.where(is_real, array, 0), layout.queries)

        query_list, targets = jax.tree.map(pad_with_zeros, (query_list, targets))
        batch = Batch(
            buckets=buckets,
            slot=slot,
            statistics=summary.statistics[:-1],
            summary=summary.features[:-1],
            anchors=summary.anchors[:-1],
            context=windows.context[:-1],
            queries=query_list,
            tokens=rows.tokens and self._standardise_tokens(rows.tokens),
        )
        return batch, targets

    def _compute_scales(
        self, history: Histories
    ) -> tuple[SeriesScales, Float[np.ndarray, " variables"], CellFloats]:
        """Each series' scale, each variable's resolution factor, and each series' loss scale."""
        series_scaling = self.task.series_scaling
        if not self.config.series_scaling:
            scales = SeriesScales.build_identity(history)
            return scales, self.task.resolution_factor, scales.scale
        assert series_scaling is not None
        scales = series_scaling.compute_scales(history, self.task.scaling)
        typical = series_scaling.typical_scale[None]
        limited = scales.scale.clip(
            typical / MAX_LOSS_SCALE_FACTOR, typical * MAX_LOSS_SCALE_FACTOR
        )
        loss_scale = get_namespace(limited).where(history.counts > 0, limited, scales.scale)
        return scales, np.ones_like(typical[0]), loss_scale

    def _standardise_prior(
        self,
        prior: PriorRows,
        queries: Queries,
        scales: SeriesScales,
        cell: Int[AnyArray, " queries"],
    ) -> PriorInputs:
        standard = self.task.scaling.standardise_values(prior.knots, queries.variable[:, None])
        knots = scales.to_series_units(standard, cell[:, None])
        return PriorInputs(knots.astype(np.float32), prior.hidden.astype(np.float32))

    def _standardise_tokens(self, rows: TokenRows) -> Tokens:
        assert self.token_scaling is not None
        xp = get_namespace(rows.mask)
        scaling = self.token_scaling
        mean, gain = (x.astype(np.float32)[None, None] for x in (scaling.mean, 1 / scaling.scale))
        states = (rows.hidden.astype(np.float32) - mean) * gain * rows.mask[..., None]
        is_note = rows.mask & ~xp.isnan(rows.age)
        time = -xp.where(is_note, rows.age, 0) / np.float32(self.task.window)
        return Tokens(states, rows.mask, is_note, time)
