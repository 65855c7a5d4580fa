"""The model's inputs and output. Shapes are fixed for a run, so that it compiles once."""

from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int

from mmists_jax.runtime.devices import Tensor


class Sequences(NamedTuple):
    """Variables' histories of similar length, from any samples of the batch."""

    variable: Int[Tensor, " sequences"]
    time: Float[Tensor, "sequences length"]
    mask: Bool[Tensor, "sequences length"]
    values: Float[Tensor, "sequences length inputs"]  # [x, m, ...] of each observation in a token


class Tokens(NamedTuple):
    """Standardised MLLM states for the batch's leading samples. The others' gate weight is 0."""

    states: Float[Tensor, "token_samples tokens mllm_width"]
    mask: Bool[Tensor, "token_samples tokens"]
    is_note: Bool[Tensor, "token_samples tokens"]
    time: Float[Tensor, "token_samples tokens"]  # of a note


class PriorInputs(NamedTuple):
    """The prior's forecast of each query, and the hidden state that it came from."""

    knots: Float[Tensor, "queries knots"]  # in the series' units
    hidden: Float[Tensor, "queries prior_width"]


class QueryList(NamedTuple):
    """The queries of all samples of a batch, padded with zeros."""

    cell: Int[Tensor, " queries"]  # sample * variables + variable
    time: Float[Tensor, " queries"]
    features: Float[Tensor, "queries query_features"]
    correction_scale: Float[Tensor, " queries"]  # 0 for a constant variable, below 1 if slow
    season: Float[Tensor, " queries"]  # the cycle that was taken out of the history
    prior: PriorInputs | None = None
    known_future_effects: Float[Tensor, "queries effects"] | None = None


class Batch(NamedTuple):
    """The model's input. A cell is one variable of one sample."""

    buckets: tuple[Sequences, ...]
    slot: Int[Tensor, "samples variables"]  # each history's position in the joined buckets
    statistics: Float[Tensor, "samples variables 4"]  # mean, spread, missing rate, count
    summary: Float[Tensor, "samples variables summary"]
    anchors: Float[Tensor, "samples variables anchors"]
    context: Float[Tensor, "samples context"]  # static columns and the origin's calendar
    queries: QueryList
    tokens: Tokens | None


class Output(NamedTuple):
    """The forecasts in each series' units, and the fusion's weights if it ran."""

    point: Float[Array, " queries"]
    knots: Float[Array, "queries knots"]
    gate: Float[Array, "token_samples variables"] | None
    alignment: Float[Array, "token_samples variables variables"] | None
