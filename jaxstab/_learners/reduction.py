"""Transforms that reduce the columns: principal components, and selection by F statistic."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.transform import Transform, TransformRefits
from jaxstab._core.hyperparameters import COUNT, Constrained
from jaxstab._core.numerics import (
    batch_max,
    for_each_row,
    read_weights,
    safe_divide,
    safe_sqrt,
    tie_width,
    unit_scale,
)
from jaxstab._core.pytree import Array, PyTree, evolve, field, is_concrete
from jaxstab._learners.base import optional_weights
from jaxstab._learners.preprocessing import filling_of
from jaxstab._learners.ridge import centre
from jaxstab._runtime.linalg import one_at_a_time


def _as_matrix(step: Transform, X: PyTree) -> Array:
    if getattr(X, "ndim", None) != 2:
        raise ValueError(f"{type(step).__name__} needs X as one table of rows and columns.")
    return jnp.asarray(X, jnp.result_type(X, 1.0))


class Projection(NamedTuple):
    """A row's components are `(x − mean) @ axes`."""

    mean: Array
    axes: Array


def _decompose(A: Array) -> tuple[Array, Array]:
    # LAPACK may never return from NaN.
    finite = jnp.all(jnp.isfinite(A))
    A = jnp.where(finite, A, 0)
    if A.shape[0] < A.shape[1]:
        vectors, values, _ = jnp.linalg.svd(A.T, full_matrices=False)
    else:
        _, values, rows = jnp.linalg.svd(jnp.linalg.qr(A, mode="r"), full_matrices=False)
        vectors = rows.T
    return jnp.where(finite, vectors, np.nan), values


def _rounding(A: Array, singular_values: Array) -> Array:
    return 4 * jnp.finfo(A.dtype).eps * max(A.shape) ** 0.5 * jax.lax.stop_gradient(singular_values[0])


@jax.custom_jvp
def _spectrum(A: Array) -> tuple[Array, Array]:
    """The right singular vectors, and the values. In a derivative, vectors of equal values do not mix."""
    return one_at_a_time(_decompose)(A)  # type: ignore[arg-type, return-value]


@_spectrum.defjvp
@jax.default_matmul_precision("highest")
def _spectrum_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[PyTree, PyTree]:
    (A,), (dA,) = primals, tangents
    vectors, values = _spectrum(A)
    rounding = _rounding(A, values)
    pushed = A.T @ (dA @ vectors) + dA.T @ (A @ vectors)
    within = vectors.T @ pushed
    apart = jnp.abs(values[None] - values[:, None]) > rounding
    turn = safe_divide(within, jnp.where(apart, values[None] ** 2 - values[:, None] ** 2, 0))
    resolved = jnp.where(values > rounding, values, 0)
    moved = vectors @ turn
    if len(values) < len(vectors):
        moved += safe_divide(pushed - vectors @ within, resolved[None] ** 2)
    return (vectors, values), (moved, safe_divide(jnp.diagonal(within), 2 * resolved))


def _centred(X: Array, weights: Array | None) -> tuple[Array, Array]:
    centred, mean = centre(X, weights, intercept=True)
    return centred if weights is None else safe_sqrt(weights)[:, None] * centred, mean


def _leading(A: Array, count: int) -> Array:
    """The first axes. One along which A does not vary is 0: its direction would be arbitrary."""
    vectors, values = _spectrum(A)
    axes = jnp.where((values <= _rounding(A, values))[None, :count], 0, vectors[:, :count])
    return jnp.pad(axes, ((0, 0), (0, count - axes.shape[1])))


def _oriented(axes: Array) -> Array:
    """Each axis with its largest entry positive: the first, of those that tie up to rounding."""
    sizes = jnp.abs(jax.lax.stop_gradient(axes))
    largest = sizes >= jnp.max(sizes, axis=0, keepdims=True) * (1 - jnp.finfo(axes.dtype).eps ** 0.5)
    return jnp.where(jnp.take_along_axis(axes, jnp.argmax(largest, axis=0)[None], axis=0) < 0, -axes, axes)


def _projection(X: Array, weights: Array | None, count: int) -> Projection:
    centred, mean = _centred(X, weights)
    return Projection(mean, _oriented(_leading(centred, count)))


class SpanRefits(TransformRefits):
    """A wide X as n×n `coordinates` in an orthonormal basis, `span`, of its rows less one common row."""

    X: Array
    weights: jax.Array
    span: Array
    coordinates: Array
    count: int

    def state_without(self, removed: Array) -> Projection:
        return _by_span(self, self.weights.at[removed].set(0, mode="drop"))

    def flops(self) -> float:
        n, d = self.X.shape
        return 20.0 * n**3 + (4.0 * self.count + 4) * n * d


@jax.custom_jvp
def _by_span(refits: SpanRefits, weights: Array) -> Projection:
    axes = refits.span @ _leading(_centred(refits.coordinates, weights)[0], refits.count)
    return Projection(centre(refits.X, weights, intercept=True)[1], _oriented(axes))


@_by_span.defjvp
@jax.default_matmul_precision("highest")
def _by_span_jvp(primals: tuple[SpanRefits, Array], tangents: tuple[SpanRefits, Array]) -> PyTree:
    """The derivative of a real fit, since a change in X leaves the span."""
    (refits, weights), (moved, reweighted) = primals, tangents
    return jax.jvp(lambda X, w: _projection(X, w, refits.count), (refits.X, weights), (moved.X, reweighted))


class PCA(Constrained, Transform):
    """Replaces the columns by their first principal `components`: centred, and not whitened.

    Each axis has its largest entry positive. Components beyond the rank of the rows kept are 0.

    >>> X = [[0, 0], [1, 1], [2, 2], [3, 3]]
    >>> js.fit(js.Pipeline(js.PCA(1), js.Ridge()), X, [0, 1, 2, 3]).model.states[0].axes.round(3).tolist()
    [[0.707], [0.707]]
    """

    components: int = 2

    symmetric = True

    _constraints: ClassVar = {"components": COUNT}

    def _read(self, X: PyTree, weights: Array | None) -> tuple[Array, Array | None]:
        X = _as_matrix(self, X)
        if self.components > X.shape[1]:
            raise ValueError(
                f"PCA cannot find {self.components} components in {X.shape[1]} columns. Ask for fewer."
            )
        return X, optional_weights(self, weights, X.dtype)

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None) -> Projection:
        return _projection(*self._read(X, weights), self.components)

    fit_weighted = fit

    def apply(self, state: Projection, x: Array) -> Array:
        return (x - for_each_row(state.mean, x)) @ state.axes

    def refits(self, X: PyTree, y: PyTree, weights: Array | None) -> TransformRefits | None:
        X, weights = self._read(X, weights)
        if X.shape[1] <= len(X):
            return None
        fixed = jax.lax.stop_gradient(X)
        # The mean would carry an outlier into the rounding of every row; the row nearest to it does not.
        shifted = fixed - fixed[jnp.argmin(jnp.sum(jnp.abs(_centred(fixed, None)[0]), axis=1))][None]
        span = one_at_a_time(lambda rows: jnp.linalg.qr(rows.T)[0])(shifted)
        weights = jnp.ones(len(X), X.dtype) if weights is None else jnp.asarray(weights)
        return SpanRefits(X, weights, span, shifted @ span, self.components)


# The score of a constant column, below that of any other.
_CONSTANT = -1.0
# Positions are ranked as float32.
_MOST_COLUMNS = 2**24 - 1


def _target_norms(targets: Array, weights: Array, by_class: bool) -> Array:
    """The divisors that turn a column's squared products with the targets into explained variance."""
    if by_class:
        return weights @ targets
    return weights @ centre(targets, weights, intercept=True)[0] ** 2 * targets.shape[1]


def _correlation(products: Array, norms: Array, squares: Array) -> Array:
    """√R², which orders columns as F does, and whose rounding is the same at every size."""
    return jnp.sqrt(safe_divide(jnp.sum(safe_divide(products**2, norms[:, None]), axis=0), squares))


def _rescaled(values: Array, weights: Array) -> Array:
    centred = centre(values, weights, intercept=True)[0]
    return centred / unit_scale(centred, axis=0)[None]


def _scores(X: Array, targets: Array, weights: Array, by_class: bool) -> Array:
    centred = _rescaled(X, weights)
    targets = targets if by_class else _rescaled(targets, weights)
    squares = weights @ centred**2
    products = (weights[:, None] * targets).T @ centred
    scores = _correlation(products, _target_norms(targets, weights, by_class), squares)
    return jnp.where(squares > 0, scores, _CONSTANT)


def _kth_largest(scores: Array, k: int) -> Array:
    # In two rounds of float32, since XLA:CPU ranks float64 a hundred times more slowly.
    value = jnp.zeros((), scores.dtype)
    for _ in range(scores.dtype.itemsize // 4):
        value += jnp.min(jax.lax.top_k((scores - value).astype(jnp.float32), k)[0]).astype(scores.dtype)
    return value


def _best(scores: Array, threshold: Array, k: int) -> Array:
    """The positions of the k best, in order. Of scores within rounding of the k-th, the later wins."""
    width = tie_width(scores.dtype)
    positions = jnp.arange(len(scores), dtype=jnp.float32)
    rank = jnp.where(scores > threshold + width, len(scores), positions)
    return jnp.sort(jax.lax.top_k(jnp.where(scores >= threshold - width, rank, -1), k)[1])


class _Sums(NamedTuple):
    """Over the rows that have a value in each column: of 1, z and z², and of each target t, alone and by z.

    `moved` counts the rows in which z is not 0.
    """

    weight: Array
    values: Array
    squares: Array
    targets: Array
    products: Array
    moved: Array


def _sums(z: Array, targets: Array, weights: Array) -> _Sums:
    present = (~jnp.isnan(z)).astype(z.dtype)
    z = jnp.where(jnp.isnan(z), 0, z)
    by_target = (weights[:, None] * targets).T
    moved = jnp.sum((z != 0) & (weights[:, None] > 0), axis=0)
    return _Sums(weights @ present, weights @ z, weights @ z**2, by_target @ present, by_target @ z, moved)


class BestRefits(TransformRefits):
    """Scores from sums over all rows, less those over the rows removed. `z` is X, shifted and scaled.

    A gap counts as the kept rows' mean, so it adds nothing to a centred sum.
    """

    X: Array
    z: Array
    targets: Array
    centred_targets: Array
    weights: Array
    totals: _Sums
    count: int
    by_class: bool

    def _by_subtraction(self, removed: Array, weights: Array) -> tuple[Array, Array]:
        """The scores, and about how far cancellation may have moved each."""
        n = len(self.z)
        totals = self.totals
        rows = removed % n
        gone = _sums(self.z[rows], self.centred_targets[rows], jnp.where(removed < n, self.weights[rows], 0))
        kept = jax.tree.map(jnp.subtract, totals, gone)
        mean = safe_divide(kept.values, kept.weight)
        squares = kept.squares - mean * kept.values
        varies = kept.moved > 0
        norms = _target_norms(self.centred_targets, weights, self.by_class)
        scores = _correlation(kept.products - mean[None] * kept.targets, norms, jnp.maximum(squares, 0))

        shrunk = safe_divide(_target_norms(self.centred_targets, self.weights, self.by_class), norms)
        # Values of y that differ only beyond the digits of an outlier are equal once centred.
        shrunk = jnp.where((norms > 0) | self.by_class, shrunk, np.inf)
        left = squares * kept.weight
        growth = jnp.where(left > 0, safe_divide(totals.squares * totals.weight, left), np.inf)
        errors = 2 * jnp.finfo(scores.dtype).eps * (growth + jnp.max(shrunk))
        return jnp.where(varies, scores, _CONSTANT), jnp.where(varies, errors, 0)

    def state_without(self, removed: Array) -> Array:
        weights = jnp.asarray(self.weights).at[removed].set(0, mode="drop")
        scores, errors = self._by_subtraction(removed, weights)
        threshold = _kth_largest(scores, self.count)
        width = tie_width(scores.dtype)
        in_doubt = (errors > width / 4) & ~(jnp.abs(scores - threshold) > errors + width)

        def afresh() -> tuple[Array, Array]:
            filled = filling_of(self.X, weights).apply(self.X)
            scores = _scores(filled, self.targets, weights, self.by_class)
            return scores, _kth_largest(scores, self.count)

        needed = batch_max(jnp.any(in_doubt).astype(jnp.int32)) > 0
        scores, threshold = jax.lax.cond(needed, afresh, lambda: (scores, threshold))
        return _best(scores, threshold, self.count)

    def flops(self) -> float:
        return (100.0 + 20 * self.targets.shape[1]) * self.z.shape[1]


class SelectBest(Constrained, Transform):
    """Keeps the `count` columns of largest F statistic, in their order; all of them, if there are no more.

    For a classifier that is the analysis of variance across classes, and otherwise the F of a regression on
    that column alone. Several targets rank by their mean R². Of columns that tie, the later is kept.

    >>> X = [[0, 5], [1, 3], [2, 4], [3, 5]]
    >>> js.fit(js.Pipeline(js.SelectBest(1), js.Ridge()), X, [0, 1, 2, 3]).model.states[0].tolist()
    [0]
    """

    count: int = 10
    # Set by the pipeline. Without it, integers are taken for labels.
    _classes: int | None = field(static=True, default=None, kw_only=True, repr=False)

    symmetric = True
    selects_columns = True

    _constraints: ClassVar = {"count": COUNT}

    def for_classes(self, count: int) -> "SelectBest":
        return evolve(self, _classes=count)

    def _class_count(self, y: Array) -> int:
        if self._classes is not None:
            return self._classes
        if y.dtype.kind not in "biu":
            return 0
        if not is_concrete(y):
            raise ValueError("SelectBest cannot count the labels of a traced y. Give the pipeline classes=.")
        return max(2, int(np.max(np.asarray(y))) + 1)

    def _read(self, X: PyTree, y: PyTree, weights: Array | None) -> tuple[Array, Array, Array, bool]:
        """As constants: X, a column for each target, the weights, and whether the targets mark classes."""
        X = _as_matrix(self, X)
        if getattr(y, "ndim", None) not in (1, 2):
            raise ValueError(
                "SelectBest ranks columns by y, which must be one array of labels or observed values. For "
                "censored times, use PCA or a penalty."
            )
        if X.shape[1] > _MOST_COLUMNS:
            raise ValueError(f"SelectBest takes up to {_MOST_COLUMNS:,} columns; X has {X.shape[1]:,}.")
        # Two classes have the F of a regression on 0 and 1.
        count = self._class_count(y)
        targets = y[:, None] == np.arange(count, dtype=y.dtype)[None] if count > 2 else y.reshape(len(y), -1)
        weights = jnp.ones(len(X), X.dtype) if weights is None else read_weights(self, weights, X.dtype)
        return *jax.lax.stop_gradient((X, jnp.asarray(targets, X.dtype), weights)), count > 2

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None) -> Array:
        read = self._read(X, y, weights)
        if X.shape[1] <= self.count:
            return jnp.arange(X.shape[1], dtype=jnp.int32)
        scores = _scores(*read)
        return _best(scores, _kth_largest(scores, self.count), self.count)

    fit_weighted = fit

    def apply(self, state: Array, x: Array) -> Array:
        return x if len(state) == len(x) else jnp.asarray(x)[state]

    def refits(self, X: PyTree, y: PyTree, weights: Array | None) -> TransformRefits | None:
        X, targets, weights, by_class = self._read(X, y, weights)
        if X.shape[1] <= self.count:
            return None
        # The origin is a value of the column itself, so that a column of mostly that value stays mostly 0.
        distance = jnp.abs(X - filling_of(X, weights).mean[None])
        nearest = jnp.argmin(jnp.where(jnp.isnan(X) | (weights[:, None] == 0), np.inf, distance), axis=0)
        z = jnp.where(weights[:, None] > 0, X - jnp.take_along_axis(X, nearest[None], axis=0), np.nan)
        z /= unit_scale(jnp.where(jnp.isnan(z), 0, z), axis=0)[None]
        centred = targets if by_class else _rescaled(targets, weights)
        return BestRefits(X, z, targets, centred, weights, _sums(z, centred, weights), self.count, by_class)
