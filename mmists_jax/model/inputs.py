"""The model's inputs and output. Shapes are fixed for a run, so that it compiles once."""

from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Array, Bool, Float, Int

Tensor = jax.Array | np.ndarray


class Sequences(NamedTuple):
    """Variables' histories of similar length, from any samples of the batch."""

    variable: Int[Tensor, " sequences"]
    time: Float[Tensor, "sequences length"]
    mask: Bool[Tensor, "sequences length"]
    values: Float[Tensor, "sequences length inputs"]  # [x, m, ...] of each observation in a token


class Tokens(NamedTuple):
    """Standardised MLLM states for the batch's leading samples. The others' gates stay shut."""

    states: Float[Tensor, "open tokens mllm_width"]
    mask: Bool[Tensor, "open tokens"]
    is_note: Bool[Tensor, "open tokens"]
    time: Float[Tensor, "open tokens"]  # of a note


class PriorInputs(NamedTuple):
    knots: Float[Tensor, "queries knots"]  # in the series' units
    hidden: Float[Tensor, "queries prior_width"]


class QueryList(NamedTuple):
    cell: Int[Tensor, " queries"]  # sample * variables + variable
    time: Float[Tensor, " queries"]
    features: Float[Tensor, "queries query_features"]
    correction_scale: Float[Tensor, " queries"]  # 0 for a constant variable, below 1 if slow
    season: Float[Tensor, " queries"]  # the cycle that was taken out of the history
    prior: PriorInputs | None = None
    plan_effects: Float[Tensor, "queries effects"] | None = None


class Batch(NamedTuple):
    buckets: tuple[Sequences, ...]
    slot: Int[Tensor, "samples variables"]  # each history's position in the joined buckets
    statistics: Float[Tensor, "samples variables 4"]  # mean, spread, missing rate, count
    summary: Float[Tensor, "samples variables summary"]
    anchors: Float[Tensor, "samples variables anchors"]
    context: Float[Tensor, "samples context"]  # static columns and the origin's calendar
    queries: QueryList
    tokens: Tokens | None


class Output(NamedTuple):
    point: Float[Array, " queries"]
    knots: Float[Array, "queries knots"]
    gate: Float[Array, "open variables"] | None
    alignment: Float[Array, "open variables variables"] | None
