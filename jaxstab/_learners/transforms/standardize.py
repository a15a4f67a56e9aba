"""Columns brought to mean 0 and variance 1."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import float_dtype
from jaxstab._contracts.table import Intake
from jaxstab._contracts.transform import Transform
from jaxstab._core.numerics import for_each_row, safe_sqrt
from jaxstab._core.pytree import Array, PyTree, is_float
from jaxstab._learners.base import optional_weights
from jaxstab._learners.linear.ridge import centre


class Scaling(NamedTuple):
    mean: Array
    scale: Array

    def apply(self, x: Array) -> Array:
        return (x - for_each_row(self.mean, x)) / for_each_row(self.scale, x)


def scaling_of(values: Array, weights: Array | None) -> Scaling:
    """Each column's mean and standard deviation (divisor n), or a scale of 1 if it is constant."""
    centred, mean = centre(jnp.reshape(values, (len(values), -1)), weights, intercept=True)
    largest = jax.lax.stop_gradient(jnp.max(jnp.abs(centred), axis=0))
    # Scaling up what only rounding moved would turn noise into a feature.
    varies = largest > 2 * jnp.finfo(mean.dtype).eps * jnp.abs(mean)
    unit = jnp.where(varies, largest, 1)
    scale = jnp.where(varies, unit * safe_sqrt(jnp.average((centred / unit[None]) ** 2, 0, weights)), 1)
    return Scaling(mean.reshape(values.shape[1:]), scale.reshape(values.shape[1:]))


class Standardize(Transform):
    """Gives each column mean 0 and variance 1; a constant column is only centred.

    In a pytree, integer leaves pass unchanged, since they may be indices. So do a table's categories.
    """

    symmetric = True
    keeps_columns = True

    def intake(self, later: Intake) -> Intake:
        return later._replace(gaps=False)

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None) -> PyTree:
        weights = optional_weights(self, weights, float_dtype(X))
        return jax.tree.map(lambda leaf: scaling_of(leaf, weights) if is_float(leaf) else None, X)

    fit_weighted = fit

    def apply(self, state: PyTree, x: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf, scaling: leaf if scaling is None else scaling.apply(leaf), x, state)
