"""New points in the coordinates of a generalised linear model's design."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.metadata import WithOffset
from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array
from jaxstab._runtime.linalg import one_at_a_time


class Coordinates(NamedTuple):
    """A row of the design is `(x − x_mean) @ basis`, followed by a 1 for an intercept."""

    x_mean: Array
    basis: Array
    alpha: Array  # the objective's, whose weights have mean 1
    typical_offset: Array  # what the intercept took over from the offsets


def row_space(X: Array) -> Array:
    """An orthonormal basis. On a CPU a vmap of it becomes a loop, as for `inverse_cholesky`."""

    def basis(X: Array) -> Array:
        return jnp.linalg.qr(X.T)[0]

    return one_at_a_time(basis)(X)


class PointDesign(NamedTuple):
    """New points as rows of the design, and their offsets, which have an axis over the outputs."""

    design: Array
    offset: Array
    # With more columns than rows, a change in X turns the coefficients out of the basis. So the scores also
    # get the residuals times this (rows, points) matrix, which is 0 but has that derivative.
    turning: Array | None

    @staticmethod
    def of(X: Any, sample: Array, coordinates: Coordinates, intercept: bool) -> "PointDesign":
        X, offset = X if isinstance(X, WithOffset) else (X, jnp.zeros(len(X), X.dtype))
        offset = offset.reshape(len(X), -1) - coordinates.typical_offset[None]
        X = X - coordinates.x_mean[None]
        design = jnp.pad(X @ coordinates.basis, ((0, 0), (0, int(intercept))), constant_values=1)
        if X.shape[1] <= len(sample):
            return PointDesign(design, offset, None)
        span = row_space(jax.lax.stop_gradient(coordinates.basis.T))
        turning = (jax.lax.stop_gradient(sample) - sample) @ (X - X @ span @ span.T).T
        return PointDesign(design, offset, safe_divide(turning, coordinates.alpha))

    def scores(self, coef: Array, residuals: Array) -> Array:
        """(fits, points, outputs), from coefficients and residuals whose last axis runs over the fits."""
        scores = jnp.einsum("mp,pkf->fmk", self.design, coef)
        if self.turning is None:
            return scores
        return scores + jnp.einsum("nm,nkf->fmk", self.turning, residuals)
