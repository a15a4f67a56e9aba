"""Kernel ridge regression, and the blocked inverse behind its refits."""

import itertools
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits
from jaxstab._core.hyperparameters import NON_NEGATIVE
from jaxstab._core.numerics import ceil_div, expand_to, safe_divide
from jaxstab._core.pytree import Array
from jaxstab._learners.base import KernelLearner
from jaxstab._learners.ridge import LinearSmoother, Stored, centre, row_penalties
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import inverse_cholesky, one_at_a_time
from jaxstab.kernels import RBF, Kernel

# No large product has a transposed left operand, for which XLA:CPU uses a slower library. So the factors are
# held transposed, and masked after transposing, or XLA would fold that step into the products.

_NARROWEST_BLOCK, _MOST_BLOCKS = 200, 4
_PANEL = 25


def _eliminate_rows(matrix: Array) -> Array:
    """`inverse_cholesky` of a small matrix, a row at a time."""
    index = jnp.arange(len(matrix), dtype=jnp.int32)

    def eliminate(work: Array, k: Array) -> tuple[Array, None]:
        row = jax.lax.dynamic_index_in_dim(work, k, keepdims=False, allow_negative_indices=False)
        pivot = jax.lax.dynamic_index_in_dim(row, k, allow_negative_indices=False)
        row = jnp.where(index == k, 1, row) / jnp.sqrt(pivot)
        below = jnp.where(index == k, 0, work) - row[:, None] * row[None]
        return jnp.where(index[:, None] > k, below, jnp.where(index[:, None] == k, row, work)), None

    return jnp.tril(jax.lax.scan(eliminate, matrix, index)[0])


def _inverse_factor(matrix: Array) -> Array:
    """The transpose of `inverse_cholesky`; on a CPU, by elimination in narrow panels.

    LAPACK would cost a first call the import of SciPy, and wake threads that spin on the cores XLA needs.
    """
    n = len(matrix)
    if not Device.current().is_cpu:
        return inverse_cholesky(matrix).T
    panels = ceil_div(n, _PANEL)
    index = jnp.arange(panels * _PANEL)
    identity = jnp.eye(_PANEL, dtype=matrix.dtype)

    def eliminate(panel: Array, work: Array) -> Array:
        """Columns before the panel hold the result so far, and the others what is left to factor."""
        start = panel * _PANEL
        rows: Array = jax.lax.dynamic_slice_in_dim(work, start, _PANEL)
        root = _eliminate_rows(jax.lax.dynamic_slice_in_dim(rows, start, _PANEL, axis=1))
        rows = root @ jax.lax.dynamic_update_slice_in_dim(rows, identity, start, axis=1)
        factor = jnp.where(index >= start + _PANEL, rows, 0).T
        replaced = (index[None] // _PANEL == panel) & (index[:, None] >= start)
        work = jnp.where(replaced, 0, work) - factor @ rows
        return jax.lax.dynamic_update_slice_in_dim(work, rows, start, axis=0)

    padded = jnp.eye(len(index), dtype=matrix.dtype).at[:n, :n].set(matrix)
    return jnp.triu(jax.lax.fori_loop(0, panels, eliminate, padded)[:n, :n].T)


@jax.custom_jvp
def positive_definite_inverse(matrix: Array) -> Array:
    """The inverse of a positive definite matrix, or NaN, from a Cholesky factor in blocks of columns.

    JAX has no `potri`. Takahashi's recurrence takes under half the operations of `L⁻ᵀ L⁻¹`.
    """
    n = len(matrix)
    blocks = min(max(1, n // _NARROWEST_BLOCK), _MOST_BLOCKS)
    edges = [n * k // blocks for k in range(blocks + 1)]
    roots: list[Array] = []  # the transposed inverses of the factor's diagonal blocks
    panels: list[Array] = []  # the factor's columns below those
    for start, stop in itertools.pairwise(edges):
        column, width = matrix[start:, start:stop], stop - start
        if panels:
            left = jnp.hstack([panel[start - n :] for panel in panels])
            column -= left @ left[:width].T
        roots.append(_inverse_factor(column[:width]))
        panels.append(column[width:] @ roots[-1])

    inverse = roots[-1] @ roots[-1].T
    for root, panel in zip(roots[-2::-1], panels[-2::-1], strict=True):
        coupling = root @ panel.T
        side = -(coupling @ inverse)
        corner = root @ root.T - side @ coupling.T
        inverse = jnp.block([[(corner + corner.T) / 2, side], [side.T, inverse]])
    return inverse


@positive_definite_inverse.defjvp
@jax.default_matmul_precision("highest")
def _inverse_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = positive_definite_inverse(primals[0])
    return inverse, -inverse @ tangents[0] @ inverse


class KernelRidgeModel(NamedTuple):
    """Predicts `kernel(x − origin, X) @ dual_coef + intercept`. `error` estimates its relative rounding."""

    dual_coef: Array
    intercept: Array
    X: Array
    origin: Array
    error: Array


def rounding_error(diagonal: Array, solve: Callable[[Array], Array]) -> Array:
    """The relative error of a solve, if each entry of the matrix is off by an independent rounding.

    That is eps times the Frobenius norm of the equilibrated inverse, which a few probes estimate. The
    condition number assumes that all roundings conspire, and would flag ordinary float32 problems.
    """
    probes = np.random.default_rng(0).standard_normal((len(diagonal), 4)).astype(diagonal.dtype)
    root = jnp.sqrt(jax.lax.stop_gradient(diagonal))[:, None]
    error = jnp.finfo(diagonal.dtype).eps * jnp.linalg.norm(root * solve(root * probes)) / 2
    return jax.lax.stop_gradient(jnp.where(jnp.isfinite(error), error, jnp.inf))


class KernelRidge(KernelLearner, LinearSmoother):
    """Minimises `Σ‖y − f(x) − b‖² + alpha·‖f‖²` over the kernel's functions f. `y` may have columns.

    With `intercept`, b is free and unpenalised; otherwise it is 0.

    >>> js.fit(js.KernelRidge(alpha=1e-6), [0, 1, 2], [1, 3, 2]).predict([1]).round(3)
    array([3.])
    """

    alpha: float = 1.0
    kernel: Kernel | Callable[[Array, Array], Array] = RBF()
    intercept: bool = False

    _constraints: ClassVar = {"alpha": NON_NEGATIVE}

    def _lifted_gram(self, X: Array) -> Array:
        K = self._gram(X, copies=5)
        # A constant changes no fit, but keeps the constant vector from being a null direction.
        return K + jax.lax.stop_gradient(jnp.trace(K)) / len(K) ** 2 if self.intercept else K

    def _system(self, X: Array, weights: Array | None) -> Array:
        """`K + α/weights`, with rows of the identity for the rows of weight 0."""
        K = self._lifted_gram(X)
        identity = jnp.eye(len(K), dtype=K.dtype)
        if weights is None:
            return K + self.alpha * identity
        kept = weights != 0
        return jnp.where(kept[:, None] & kept[None], K + jnp.diag(safe_divide(self.alpha, weights)), identity)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> KernelRidgeModel:
        X, weights = self._read_table(X, y, weights)
        X, origin = self._shifted(X, weights)
        targets, mean = centre(jnp.asarray(y, X.dtype), weights, self.intercept)
        system = self._system(X, weights)
        factor = one_at_a_time(jnp.linalg.cholesky)(jax.lax.stop_gradient(system))

        def apply_inverse(values: Array) -> Array:
            return one_at_a_time(lambda L, b: jax.scipy.linalg.cho_solve((L, True), b))(factor, values)

        def solve(values: Array) -> Array:
            return jax.lax.custom_linear_solve(
                lambda v: system @ v, values, lambda _, v: apply_inverse(v), symmetric=True
            )

        coef = solve(targets)
        if self.intercept:
            constant = solve(jnp.ones(len(X), X.dtype) if weights is None else (weights != 0).astype(X.dtype))
            shift = jnp.sum(coef, axis=0) / jnp.sum(constant)
            coef -= expand_to(constant, coef) * shift[None]
            mean += shift
        return KernelRidgeModel(coef, mean, X, origin, rounding_error(jnp.diag(system), apply_inverse))

    fit_weighted = fit

    def predict(self, model: KernelRidgeModel, x: Array) -> Array:
        return self._similarities(x - model.origin, model.X) @ model.dual_coef + model.intercept

    def _target_weights(self, X: Array, weights: Array | None, new: Array) -> tuple[Array, Array, Array]:
        model = self.fit(X, jnp.eye(len(X), dtype=X.dtype), weights)
        features = jax.vmap(lambda x: self._similarities(x - model.origin, model.X))(new)
        return model.dual_coef.T, features, model.intercept

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        X, weights = self._read_table(X, y, weights)
        rows, _ = self._shifted(X, weights)
        targets = jnp.asarray(y, rows.dtype)
        K = self._lifted_gram(rows)
        penalties = row_penalties(self.alpha, weights, jnp.diag(K))
        system = K + jnp.reshape(penalties, (-1, 1)) * jnp.eye(len(K), dtype=K.dtype)
        G = positive_definite_inverse(system)
        error = rounding_error(jnp.diag(system), G.__matmul__)
        if self.intercept:
            constant, before = jnp.sum(G, axis=1), jnp.diag(G)
            G -= constant[:, None] * (constant / jnp.sum(constant))[None]
            if weights is not None:
                # A row that outweighs all others loses most of its entry to that subtraction.
                lost = jnp.finfo(G.dtype).eps * jnp.max(jnp.abs(before / jnp.diag(G)))
                error = jnp.maximum(error, jax.lax.stop_gradient(lost))
        centred = centre(targets, weights, self.intercept, mask=False)[0]
        return Stored.of(self, X, y, G, penalties, targets=targets, centred=centred, error=error)
