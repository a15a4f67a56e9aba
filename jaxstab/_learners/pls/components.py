"""The components of partial least squares, from products with the design alone."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED
from jaxstab._core.numerics import held, safe_divide, safe_sqrt, unit_scale
from jaxstab._core.pytree import Array
from jaxstab._learners.linear.ridge import centre
from jaxstab._learners.linear_model import LinearModel
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.linalg import tolerance

# Enough to tell apart two directions whose covariances differ in the eighth digit.
_SQUARINGS = 32


class Design(NamedTuple):
    """Rows that count `signs` times: 1, 0, or −1 to cancel a row that the others include.

    `scores` takes a direction to the rows, and `covariances` takes (outputs, rows) to (outputs, columns).
    `constant` is the intercept's column. Rounding in products is relative to the columns' `norms`, and
    that in the data to their `sizes`, which include the means that were subtracted.
    """

    scores: Callable[[Array], Array]
    covariances: Callable[[Array], Array]
    signs: Array
    constant: Array
    norms: Array
    sizes: Array


def _leading(covariances: Array) -> tuple[Array, Array]:
    """The direction of greatest covariance, and whether there is just one.

    By squaring, since the derivative of `eigh` is NaN where any two of the other eigenvalues are equal.
    """
    if len(covariances) == 1:
        return covariances[0], jnp.bool_(True)
    covariances = covariances / unit_scale(covariances)

    def square(_: Array, matrix: Array) -> Array:
        matrix = safe_divide(matrix, jnp.trace(matrix))
        return matrix @ matrix

    projector = jax.lax.fori_loop(0, _SQUARINGS, square, covariances @ covariances.T)
    return projector[jnp.argmax(jnp.diagonal(projector))] @ covariances, jnp.trace(projector) > 0.9


def _mix(shares: Array, vectors: Array) -> Array:
    # Slices fuse with their neighbours, where a reduction would not.
    if len(vectors) > 16:
        return jnp.sum(shares[:, None] * vectors, axis=0)
    return sum(shares[k] * vectors[k] for k in range(len(vectors)))  # type: ignore[return-value]


def regress(design: Design, targets: Array, components: int) -> tuple[Array, Array]:
    """The coefficients, as (outputs, columns), and the status. `targets` is (outputs, rows).

    This is NIPALS, with each score orthogonalised against the earlier ones in place of a deflated X.
    """
    signs, dtype = design.signs, targets.dtype
    eps = float(jnp.finfo(dtype).eps)
    noise = (
        held(8 * eps * jnp.sqrt(jnp.sum(jnp.abs(signs)[None] * targets**2, axis=1)))[:, None]
        * design.norms[None]
    )

    def inner(vectors: Array, other: Array) -> Array:
        return vectors @ (signs * other)

    def add(state: tuple[Any, ...], k: Array) -> tuple[tuple[Any, ...], Array]:
        residuals, last, scores, directions, coef = state
        # Stored before they are read, and not after, they are updated in place.
        scores = jax.lax.dynamic_update_index_in_dim(scores, last[0], k, 0)
        directions = jax.lax.dynamic_update_index_in_dim(directions, last[1], k, 0)
        covariances = design.covariances(signs[None] * residuals)
        direction, is_unique = _leading(covariances)
        direction = safe_divide(direction, held(jnp.abs(direction) @ design.norms))
        score, size = design.scores(direction), jnp.abs(direction) @ design.sizes
        # Two passes keep the scores orthogonal. With one output, only the last has more than rounding in it.
        recent = (last[0][None], last[1][None]) if len(targets) == 1 else (scores, directions)
        for earlier, theirs in (recent, (scores, directions)):
            shares = inner(earlier, score)
            score, direction = score - _mix(shares, earlier), direction - _mix(shares, theirs)
        length = safe_sqrt(jnp.sum(signs * score**2))

        # No component is left once the fit is that of least squares, or the columns are used up.
        found = jnp.any(jnp.abs(covariances) > noise) & (length > 4 * eps * size)
        scale = safe_divide(1, jnp.where(found, length, 0))
        score, direction = scale * score, scale * direction
        loadings = inner(residuals, score)[:, None]
        imprecise = eps * scale * jnp.sum(jnp.abs(signs) * score**2) > tolerance(dtype)
        status = jnp.where(imprecise, IMPRECISE, jnp.where(found & ~is_unique, NOT_CONVERGED, 0))
        residuals, coef = residuals - loadings * score[None], coef + loadings * direction[None]
        return (residuals, (score, direction), scores, directions, coef), status

    level = design.constant / jnp.sqrt(jnp.sum(signs * design.constant**2))
    first = (level, jnp.zeros_like(design.norms))
    stores = (jnp.zeros((components, len(each)), dtype) for each in first)
    start = (targets - inner(targets, level)[:, None] * level[None], first, *stores, jnp.zeros_like(noise))
    (*_, coef), statuses = jax.lax.scan(add, start, jnp.arange(components))
    return coef, jnp.max(statuses).astype(jnp.int32)


def centred(X: Array, y: Array, weights: Array) -> tuple[Array, Array, Array, Array]:
    """X and y less their means and times the roots of the weights, and those means. y has columns."""
    (X, x_mean), (y, y_mean), roots = centre(X, weights, True), centre(y, weights, True), safe_sqrt(weights)
    return roots[:, None] * X, roots[:, None] * y, x_mean, y_mean


def column_sizes(rows: Array, x_mean: Array, weights: Array) -> tuple[Array, Array]:
    """The `norms` and `sizes` of a `Design`."""
    rows, x_mean, weights = jax.lax.stop_gradient((rows, x_mean, weights))
    norms = jnp.linalg.norm(rows, axis=0)
    return norms, norms + jnp.sqrt(jnp.sum(weights)) * jnp.abs(x_mean)


@functools.partial(staged, static_argnames=("components",))
def fit_pls(X: Array, y: Array, weights: Array, components: int) -> LinearModel:
    rows, targets, x_mean, y_mean = centred(X, y, weights)
    products = (lambda direction: rows @ direction, lambda residuals: residuals @ rows)
    design = Design(
        *products, jnp.ones_like(weights), safe_sqrt(weights), *column_sizes(rows, x_mean, weights)
    )
    coef, status = regress(design, targets.T, components)
    return LinearModel(coef.T, x_mean, y_mean, status)
