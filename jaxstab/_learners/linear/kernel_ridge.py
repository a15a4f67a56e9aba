"""Kernel ridge regression."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits
from jaxstab._core.numerics import expand_to, safe_divide
from jaxstab._core.pytree import Array
from jaxstab._learners.kernel_base import KernelLearner
from jaxstab._learners.linear.inverse import positive_definite_inverse
from jaxstab._learners.linear.points import LinearSmoother, Stored
from jaxstab._learners.linear.ridge import centre, row_penalties
from jaxstab._runtime.linalg import one_at_a_time
from jaxstab.kernels import RBF, Kernel


class KernelRidgeModel(NamedTuple):
    """Predicts `kernel(x − origin, X) @ dual_coef + intercept`. `error` estimates its relative rounding."""

    dual_coef: Array
    intercept: Array
    X: Array
    origin: Array
    error: Array


def _rounding_error(diagonal: Array, solve: Callable[[Array], Array]) -> Array:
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
            coef, mean = coef - expand_to(constant, coef) * shift[None], mean + shift
        return KernelRidgeModel(coef, mean, X, origin, _rounding_error(jnp.diag(system), apply_inverse))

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
        targets, K = jnp.asarray(y, rows.dtype), self._lifted_gram(rows)
        penalties = (
            self.alpha if weights is None else row_penalties(self.alpha, weights, jnp.max(jnp.diag(K)))
        )
        system = K + jnp.reshape(penalties, (-1, 1)) * jnp.eye(len(K), dtype=K.dtype)
        G = positive_definite_inverse(system)
        error = _rounding_error(jnp.diag(system), G.__matmul__)
        if self.intercept:
            constant, before = jnp.sum(G, axis=1), jnp.diag(G)
            G -= constant[:, None] * (constant / jnp.sum(constant))[None]
            if weights is not None:
                # A row that outweighs all others loses most of its entry to that subtraction.
                lost = jnp.finfo(G.dtype).eps * jnp.max(jnp.abs(before / jnp.diag(G)))
                error = jnp.maximum(error, jax.lax.stop_gradient(lost))
        centred = centre(targets, weights, self.intercept, mask=False)[0]
        return Stored.of(self, X, y, G, penalties, targets=targets, centred=centred, error=error)
