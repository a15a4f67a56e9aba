"""Principal components, by a singular value decomposition: a covariance would square the condition."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.transform import Transform, TransformRefits
from jaxstab._core.hyperparameters import COUNT, Constrained
from jaxstab._core.numerics import for_each_row, safe_divide, safe_sqrt
from jaxstab._core.pytree import Array, PyTree
from jaxstab._learners.base import optional_weights
from jaxstab._learners.linear.ridge import centre
from jaxstab._learners.transforms.common import as_matrix, kept_weights
from jaxstab._runtime.linalg import one_at_a_time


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


def _rounding(A: Array, values: Array) -> Array:
    """Of A's singular values."""
    return 4 * jnp.finfo(A.dtype).eps * max(A.shape) ** 0.5 * jax.lax.stop_gradient(values[0])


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
    weights: Array | None
    span: Array
    coordinates: Array
    count: int

    @staticmethod
    def of(X: Array, weights: Array | None, count: int) -> "SpanRefits":
        fixed = jax.lax.stop_gradient(X)
        # The mean would carry an outlier into the rounding of every row; the row nearest to it does not.
        centred = centre(fixed, None, intercept=True)[0]
        shifted = fixed - fixed[jnp.argmin(jnp.sum(jnp.abs(centred), axis=1))][None]
        span = one_at_a_time(lambda rows: jnp.linalg.qr(rows.T)[0])(shifted)
        return SpanRefits(X, weights, span, shifted @ span, count)

    def state_without(self, removed: Array) -> Projection:
        return _by_span(self, kept_weights(self.weights, removed, len(self.X), self.X.dtype))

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
    """That of a real fit, since a change in X leaves today's span."""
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
        X = as_matrix(self, X)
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
        return SpanRefits.of(X, weights, self.components) if X.shape[1] > len(X) else None
