"""Gaps filled from the rows kept."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import float_dtype
from jaxstab._contracts.table import Intake, MixedTable
from jaxstab._contracts.transform import Transform
from jaxstab._core.numerics import expand_to, for_each_row, safe_divide
from jaxstab._core.pytree import Array, PyTree, evolve, is_float
from jaxstab._learners.base import optional_weights
from jaxstab._learners.transforms.common import category_totals


class Filling(NamedTuple):
    """Each column's mean, and whether any row had a value there."""

    mean: Array
    observed: Array

    def apply(self, x: Array) -> Array:
        mean, observed = (for_each_row(each, x) for each in self)
        return jnp.where(observed, jnp.where(jnp.isnan(x), mean, x), 0)


def filling_of(values: Array, weights: Array | None) -> Filling:
    shares = (~jnp.isnan(values)).astype(values.dtype)
    shares = shares if weights is None else shares * expand_to(weights, values)
    counted, total = shares > 0, jnp.sum(shares, axis=0)
    # The mean of a constant column must be that constant, or the filled gaps would make it vary.
    origin = jax.lax.stop_gradient(jnp.max(jnp.where(counted, values, -np.inf), axis=0))
    origin = jnp.where(total > 0, origin, 0)
    shifted = jnp.where(counted, values, origin[None]) - origin[None]
    return Filling(origin + safe_divide(jnp.sum(shares * shifted, axis=0), total), total > 0)


def _mode(totals: Array) -> Array:
    """The first of the commonest labels, or −1 if there is none. Sums of weights tie up to rounding."""
    labels = jnp.append(totals[:-1], jnp.zeros(1, totals.dtype))
    most = jnp.max(labels)
    first = jnp.argmax(labels >= most * (1 - 8 * jnp.finfo(most.dtype).eps))
    return jnp.where(most > 0, first, -1).astype(jnp.int32)


class Impute(Transform):
    """Fills each gap with the mean of its column in the rows kept, or with a category's mode.

    A column that those rows leave empty becomes 0 in every row, also in one that has a value there.

    >>> js.fit(js.Pipeline(js.Impute(), js.Ridge(0.0)), [0, None, 4], [1, 2, 3]).predict([None, 8]).round(6)
    array([2., 5.])
    """

    symmetric = True
    keeps_columns = True

    def intake(self, later: Intake) -> Intake:
        return later._replace(gaps=True)

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None) -> PyTree:
        weights = optional_weights(self, weights, float_dtype(X))
        if isinstance(X, MixedTable):
            return filling_of(X.numbers, weights), jnp.stack(list(map(_mode, category_totals(X, weights))))
        return jax.tree.map(lambda leaf: filling_of(leaf, weights) if is_float(leaf) else None, X)

    fit_weighted = fit

    def apply(self, state: PyTree, x: PyTree) -> PyTree:
        if isinstance(x, MixedTable):
            filling, modes = state
            codes = jnp.where(x.codes == np.array(x.counts, np.int32), modes, x.codes)
            return MixedTable(filling.apply(x.numbers), codes, evolve(x.layout, gaps=(False,) * len(modes)))
        return jax.tree.map(lambda leaf, filling: leaf if filling is None else filling.apply(leaf), x, state)
