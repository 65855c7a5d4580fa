"""Ridge regressions of a series on its covariates, within its context."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from mmists_jax.models.priors.features import Features
from mmists_jax.models.priors.long_context.anchors import (
    MAX_LOG_ERROR,
    TEST_LENGTH,
    ScoredAnchors,
    score_forecasts,
)
from mmists_jax.models.priors.long_context.context import Context

# Of the regression of levels, and of the regression of consecutive changes.
RIDGE_PENALTIES = np.array([3, 0.9], np.float32)
REGRESSION_ANCHOR_COUNT = 4
REGRESSION_SUMMARY_COUNT = 6


class Regression(NamedTuple):
    """An axis of size 2 has the regression of levels, then that of consecutive changes."""

    fit: Float[Array, "length 2"]  # in the network's values
    query_fit: Float[Array, "queries 2"]
    log_leverage: Float[Array, "queries 2"]
    summary: Float[Array, " summary"]  # the variance explained, and the degrees of freedom
    # In the units of `Features.linear`, and 0 unless the covariates explain more than chance.
    effect: Float[Array, " length"]
    query_effect: Float[Array, " queries"]
    anchors: ScoredAnchors


def regress_on_covariates(context: Context, features: Features) -> Regression:
    """Fits both the network's values, which resist outliers, and the linear values."""
    mask = jnp.asarray(context.series.mask)
    length = len(mask)
    count = mask.sum().clip(min=1)
    x = _build_design(context, mask)
    has_previous = jnp.roll(mask, -1).at[-1].set(False)

    def stack_levels_and_changes(columns: Float[Array, "length columns"]) -> Array:
        changes = (columns - jnp.roll(columns, -1, 0)) * has_previous[:, None]
        return jnp.stack([columns * mask[:, None], changes])

    values = jnp.stack([features.observations[:, 0], features.linear], axis=1)
    design = stack_levels_and_changes(x[:length])
    target = stack_levels_and_changes(values - values.sum(axis=0, keepdims=True) / count)
    penalty = RIDGE_PENALTIES[:, None, None] * np.eye(x.shape[1], dtype=np.float32)[None]
    inverse = jax.vmap(invert_matrix)(_multiply("rnc,rnd->rcd", design, design) + penalty)
    moment = _multiply("rnc,rnv->rcv", design, target)
    coefficients = _multiply("rcd,rdv->rcv", inverse, moment)
    fit = _multiply("pc,rc->pr", x, coefficients[..., 0])
    offset = jnp.stack([x[length:], x[length:] - x[:1]])
    leverage = _multiply("rqc,rcd,rqd->qr", offset, inverse, offset)
    explained = (coefficients * moment).sum(axis=1) / ((target**2).sum(axis=1) + 1e-6)
    degrees = x.shape[1] - (inverse * penalty).sum(axis=(1, 2))

    # A second ridge step on the residual removes most of the first one's shrinkage.
    linear = coefficients[..., 1]
    linear += RIDGE_PENALTIES[:, None] * _multiply("rcd,rd->rc", inverse, linear)
    linear_fit = _multiply("pc,rc->rp", x, linear)
    # James-Stein shrinkage, by the variance that as many irrelevant covariates would explain.
    chance = degrees[1] * (1 - explained[1, 1]) / (count - degrees[1]).clip(min=1)
    effect = linear_fit[1] * (1 - 2 * chance / explained[1, 1].clip(min=1e-6)).clip(0, 1)
    return Regression(
        fit=fit[:length] * mask[:, None],
        query_fit=fit[length:],
        log_leverage=jnp.log1p(10 * leverage.clip(min=0)) / 2,
        summary=jnp.concatenate([2 * explained[:, 0], 2 * degrees / count, jnp.tanh(degrees)]),
        effect=effect[:length],
        query_effect=effect[length:],
        anchors=_build_anchors(linear_fit, features, mask, degrees[0]),
    )


def invert_matrix(matrix: Float[Array, "size size"]) -> Float[Array, "size size"]:
    """Inverts a positive definite matrix, by Gauss-Jordan elimination.

    `jnp.linalg.inv` calls LAPACK, which a process that only loads stored programs has not loaded.
    """
    if not len(matrix):  # an empty scan cannot run eagerly
        return matrix

    def eliminate_column(rows: Array, unit: Float[Array, " size"]) -> tuple[Array, None]:
        column = (rows[:, : len(unit)] * unit[None]).sum(axis=1)
        pivot_row = (rows * unit[:, None]).sum(axis=0) / (column * unit).sum()
        return jnp.where(
            unit[:, None] > 0, pivot_row[None], rows - jnp.outer(column, pivot_row)
        ), None

    identity = jnp.eye(len(matrix))
    rows, _ = jax.lax.scan(eliminate_column, jnp.hstack([matrix, identity]), identity)
    return rows[:, len(matrix) :]


def _multiply(subscripts: str, *operands: Array) -> Array:
    return jnp.einsum(subscripts, *operands, precision="highest")


def _build_design(context: Context, mask: Bool[Array, " length"]) -> Float[Array, "points columns"]:
    """Standardises each covariate's channels, and adds its absolute value for a nonlinearity."""
    weight = (mask / mask.sum().clip(min=1))[:, None, None]

    def standardise_channels(x: Float[Array, "points covariates channels"]) -> Array:
        x = x - (x[: len(mask)] * weight).sum(axis=0, keepdims=True)
        variance = (x[: len(mask)] ** 2 * weight).sum(axis=0, keepdims=True)
        return jnp.where(variance > 1e-8, x * jax.lax.rsqrt(variance + 1e-8), 0).clip(-20, 20)

    x = standardise_channels(jnp.concatenate([context.covariates, context.query_covariates]))
    x = jnp.concatenate([x, 0.5 * standardise_channels(abs(x[..., :1]))], axis=2)
    return x.reshape(len(x), x.shape[1] * x.shape[2])


def _build_anchors(
    fit: Float[Array, "2 points"],
    features: Features,
    mask: Bool[Array, " length"],
    degrees: Float[Array, ""],
) -> ScoredAnchors:
    """Adds intercepts to the linear fits: the mean, the recent mean and the newest residual."""
    count = mask.sum().clip(min=1)
    fit, query_fit = jnp.split(fit, [len(mask)], axis=1)
    residual = (features.linear[None] - fit) * mask[None]
    recent = residual[:, :TEST_LENGTH].sum(axis=1) / count.clip(max=TEST_LENGTH)
    means = jnp.append(residual[0].sum() / count, recent)[:, None]
    # A tested observation is forecast with the residual of the one before it.
    newest = jnp.append(
        residual[1, 1 : TEST_LENGTH + 1], jnp.full(query_fit.shape[1], residual[1, 0])
    )
    fit = jnp.concatenate([fit[:, :TEST_LENGTH], query_fit], axis=1)
    forecasts = jnp.vstack([fit[np.array([0, 0, 1])] + means, fit[1] + newest])
    is_tested = jnp.tile(mask[None, 1 : TEST_LENGTH + 1], (REGRESSION_ANCHOR_COUNT, 1))
    anchors = score_forecasts(forecasts, is_tested, features)
    # The tested observations were fitted too, which understates the errors.
    log_errors = anchors.log_errors - 1.5 * jnp.log1p(-(degrees / count).clip(0, 0.9))
    log_errors = jnp.where(degrees > 0.01, log_errors.clip(max=MAX_LOG_ERROR), MAX_LOG_ERROR)
    return anchors._replace(log_errors=log_errors)
