"""Transforms that treat each column alone."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Intake, MixedTable
from jaxstab._contracts.learner import float_dtype
from jaxstab._contracts.transform import Transform
from jaxstab._core.numerics import expand_to, for_each_row, safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, PyTree, evolve, field, is_float
from jaxstab._data.arrays import as_tuple
from jaxstab._learners.base import optional_weights
from jaxstab._learners.ridge import centre
from jaxstab._runtime.device import Device


def _category_totals(X: MixedTable, weights: Array | None) -> list[Array]:
    """For each column of codes, the weight of each label and then that of the gaps."""
    weights = jnp.ones(len(X.codes), X.numbers.dtype) if weights is None else weights
    return [
        weights @ (X.codes[:, k, None] == np.arange(count + 1, dtype=np.int32)[None]).astype(weights.dtype)
        for k, count in enumerate(X.counts)
    ]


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
    counted = shares > 0
    total = jnp.sum(shares, axis=0)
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
            return filling_of(X.numbers, weights), jnp.stack(list(map(_mode, _category_totals(X, weights))))
        return jax.tree.map(lambda leaf: filling_of(leaf, weights) if is_float(leaf) else None, X)

    fit_weighted = fit

    def apply(self, state: PyTree, x: PyTree) -> PyTree:
        if isinstance(x, MixedTable):
            filling, modes = state
            codes = jnp.where(x.codes == np.array(x.counts, np.int32), modes, x.codes)
            return MixedTable(filling.apply(x.numbers), codes, evolve(x.layout, gaps=(False,) * len(modes)))
        return jax.tree.map(lambda leaf, filling: leaf if filling is None else filling.apply(leaf), x, state)


@dataclasses.dataclass(frozen=True, repr=False)
class _Stated:
    """Pairs of a column and its labels or None, in a form that can be hashed."""

    pairs: tuple[tuple[Any, tuple[Any, ...] | None], ...]

    def __repr__(self) -> str:
        stated = dict(self.pairs)
        return repr(stated if any(stated.values()) else list(stated))


class OneHot(Transform):
    """Turns each column of text or of a categorical type into indicators, placed after the other columns.

    A label that the rows kept lack has no indicator, so a row that has it gets zeros. A gap that no `Impute`
    has filled is a label of its own. `drop_first` drops the first label that the rows kept have.
    `columns` names or numbers further columns to encode; a dict also lists their labels.

    >>> pipeline = js.Pipeline(js.OneHot(drop_first=True), js.Ridge(0.0))
    >>> js.fit(pipeline, ["a", "a", "b"], [1, 3, 7]).predict(["a", "b", "new"]).round(6)
    array([2., 7., 2.])
    """

    drop_first: bool = False
    columns: Any = field(static=True, default=None, kw_only=True)

    symmetric = True
    keeps_columns = True

    def __post_init__(self) -> None:
        if not isinstance(self.drop_first, bool):
            raise TypeError(
                f"OneHot's drop_first is True or False, not {self.drop_first!r}. Name columns by columns=."
            )
        if isinstance(self.columns, _Stated | None):
            return
        named = self.columns if isinstance(self.columns, Mapping) else dict.fromkeys(as_tuple(self.columns))
        pairs = tuple((column, None if each is None else as_tuple(each)) for column, each in named.items())
        for column, labels in pairs:
            if labels is not None and not 0 < len(labels) == len(set(labels)):
                raise ValueError(f"OneHot's labels for column {column!r} must differ; got {labels}.")
        object.__setattr__(self, "columns", _Stated(pairs))

    def intake(self, later: Intake) -> Intake:
        return Intake(later.gaps, True, self.columns.pairs if self.columns else ())

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None) -> tuple[Array, ...] | None:
        """For each column, which of its labels have an indicator. The shapes are those of all rows."""
        weights = optional_weights(self, weights, float_dtype(X))
        if not isinstance(X, MixedTable):
            if self.columns and self.columns.pairs:
                raise ValueError("OneHot's columns= are read by js.fit and the workflows. Call one of those.")
            return None
        Device.current().require_room(
            f"OneHot with {sum(X.counts):,} labels",
            4.0 * len(X.codes) * sum(X.counts) * X.numbers.dtype.itemsize,
            "Drop the columns that only identify rows, or merge rare labels.",
        )
        used = []
        for totals, has_gaps in zip(_category_totals(X, weights), X.layout.gaps, strict=True):
            present = (totals if has_gaps else totals[:-1]) > 0
            is_first = jnp.cumsum(present.astype(jnp.int32)) == 1
            used.append((present & ~is_first)[1:] if self.drop_first else present)
        return tuple(used)

    fit_weighted = fit

    def apply(self, state: tuple[Array, ...] | None, x: PyTree) -> PyTree:
        if state is None:
            return x
        parts = []
        for k, used in enumerate(state):
            labels = np.arange(len(used), dtype=np.int32) + int(self.drop_first)
            parts.append((used & (x.codes[k] == labels)).astype(x.numbers.dtype))
        # With no column at all, the placeholder tells a learner just as little.
        return jnp.concatenate([x.numbers, *parts] if x.has_numbers or not any(map(len, state)) else parts)
