"""A batch's windows, which the host finds, and their rows, which NumPy or a device gathers."""

from typing import NamedTuple

import jax
from jaxtyping import Bool, Float, Int

from mmists_jax.data.histories import Histories, Queries
from mmists_jax.embeddings.store import States
from mmists_jax.models.mmists.batching.layout import Layout
from mmists_jax.runtime.arrays import AnyArray, get_namespace, pad_rows, repeat_indices
from mmists_jax.runtime.ragged import expand_ranges


class Reflection(NamedTuple):
    """An augmentation: each value becomes `sign * value + offset`."""

    sign: Float[AnyArray, "samples variables"]
    offset: Float[AnyArray, "samples variables"]


class WindowIndices(NamedTuple):
    """All that a device needs from the host for one batch.

    There is one more sample than the layout has. It is empty, and any padding rows belong to it.
    """

    origin: Float[AnyArray, " samples"]
    history: Int[AnyArray, "samples 2"]  # row ranges
    queries: Int[AnyArray, "samples 2"]
    prior_row: Int[AnyArray, " samples"]
    context: Float[AnyArray, "samples context"]
    # A range of the store's rows; (0, -1) for a sample without tokens.
    tokens: Int[AnyArray, "token_samples 2"] | None
    known_future_signals: Float[AnyArray, "queries known_future 2 signals"] | None
    reflection: Reflection | None


class Measurements(NamedTuple):
    """The columns of observations, without their record."""

    time: Float[AnyArray, " rows"]
    variable: Int[AnyArray, " rows"]
    value: Float[AnyArray, " rows"]


class PriorRows(NamedTuple):
    """The prior's forecasts, with a row for each query."""

    knots: Float[AnyArray, "rows knots"]  # in the data's units
    hidden: Float[AnyArray, "rows prior_width"]


class SourceColumns(NamedTuple):
    """The arrays that `WindowIndices` index, on the host or on the devices."""

    history: Measurements
    queries: Measurements
    prior: PriorRows | None
    tokens: tuple[States, States] | None  # the shared rows, and the others


class TokenRows(NamedTuple):
    """Each sample's stored tokens, padded to the layout's length."""

    hidden: Float[AnyArray, "token_samples tokens mllm_width"]
    age: Float[AnyArray, "token_samples tokens"]
    mask: Bool[AnyArray, "token_samples tokens"]


class GatheredRows(NamedTuple):
    """The rows of one batch's windows, one sample after another."""

    history: Measurements
    queries: Measurements
    prior: PriorRows | None
    tokens: TokenRows | None

    def pad_to_capacity(self, layout: Layout, history_capacity: int) -> "GatheredRows":
        """The shapes that a compiled `gather_rows` returns."""
        history = jax.tree.map(lambda x: pad_rows(x, history_capacity), self.history)
        per_query = jax.tree.map(lambda x: pad_rows(x, layout.queries), (self.queries, self.prior))
        return GatheredRows(history, *per_query, self.tokens)  # type: ignore[call-arg]


def gather_rows(
    columns: SourceColumns, windows: WindowIndices, layout: Layout, history_capacity: int = 0
) -> GatheredRows:
    """Indexes `columns` with `windows`. Under JAX, the history is padded to `history_capacity`."""
    history, _ = expand_ranges(windows.history[:, 0], windows.history[:, 1], history_capacity)
    start, stop = windows.queries.T
    queries, sample = expand_ranges(start, stop, layout.queries)
    prior = queries + (windows.prior_row - start)[sample]
    return GatheredRows(
        jax.tree.map(lambda column: column[history], columns.history),
        jax.tree.map(lambda column: column[queries], columns.queries),
        jax.tree.map(lambda column: column[prior], columns.prior),
        columns.tokens and _gather_tokens(*columns.tokens, windows.tokens, layout.tokens),
    )


def group_rows_by_sample(
    rows: GatheredRows, windows: WindowIndices, variable_count: int
) -> tuple[Histories, Queries]:
    """The rows by sample, with times from its origin, after any reflection."""

    def localise_rows(part: Measurements, ranges: Int[AnyArray, "samples 2"]) -> list[AnyArray]:
        sample = repeat_indices(ranges[:, 1] - ranges[:, 0], len(part.time))
        value = part.value
        if windows.reflection is not None:
            cell = sample * variable_count + part.variable
            sign, offset = (x.ravel()[cell] for x in windows.reflection)
            value = value * sign + offset
        return [sample, part.variable, part.time - windows.origin[sample], value]

    shape = len(windows.origin), variable_count
    history = Histories.from_rows(shape, *localise_rows(rows.history, windows.history))
    return history, Queries(*localise_rows(rows.queries, windows.queries))


def _gather_tokens(
    shared: States, per_sample: States, ranges: Int[AnyArray, "token_samples 2"] | None, length: int
) -> TokenRows:
    assert ranges is not None
    xp = get_namespace(ranges)
    shared_count = len(shared.age)
    start = ranges[:, :1]
    stop = ranges[:, 1:]
    rows = start + xp.arange(length)[None] - shared_count
    indices = rows[:, shared_count:].clip(max=len(per_sample.age) - 1)
    hidden, age = (
        xp.concatenate([xp.broadcast_to(first, (len(rows), *first.shape)), rest[indices]], axis=1)
        for first, rest in zip(shared, per_sample, strict=True)
    )
    return TokenRows(hidden, age, (rows < stop) & (start <= stop))
