"""Gaussian process regression. Its mean is that of kernel ridge, whose inverse G gives the variances too.

Without a set S of rows, their targets have the covariance `signal·G_SS⁻¹` (Rasmussen and Williams, 2006,
section 5.4.2). The notation is that of `smoother.py`.
"""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import BlockRefits, Doubles, Refits, Singles, Work
from jaxstab._contracts.predictions import Normal, packed
from jaxstab._core.hyperparameters import POSITIVE
from jaxstab._core.pytree import Array, Span, indices, take
from jaxstab._learners.base import KernelLearner, tile_size
from jaxstab._learners.kernel_ridge import KernelRidge, rounding_error
from jaxstab._learners.ridge import LinearSmoother, Stored
from jaxstab._runtime.linalg import diagonal, inverse_cholesky
from jaxstab.kernels import RBF, Kernel


class GaussianRefits(BlockRefits):
    """`variances` are those of the leave-one-out fits, and `scales` is `signal/G_ii`."""

    learner: Any
    means: Stored
    variances: Array
    scales: Array

    changes = True

    def without_one(self, i: Array) -> Singles:
        mean, status, _ = self.means.without_one(i)
        return Singles(packed(Normal(mean, self.variances[i])), status)

    def _with_variances(self, means: Doubles, c: Array, scale_i: Array, scale_j: Array) -> Doubles:
        growth = c**2 / ((1 - c) * (1 + c))
        on_j = packed(Normal(means.on_j, growth * scale_j), c.ndim)
        on_i = packed(Normal(means.on_i, growth * scale_i), c.ndim)
        return Doubles(on_j, on_i, means.status)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        c = jnp.where(i == j, 0, self.means._coupling(i, j))
        return self._with_variances(self.means.without_two(singles, i, j), c, self.scales[i], self.scales[j])

    def without_block(self, singles: Singles, i: Array | Span, j: Array | Span) -> Doubles:
        c = jnp.where(indices(i)[:, None] == indices(j)[None], 0, self.means._coupling_block(i, j))
        means = self.means.without_block(singles, i, j)
        return self._with_variances(means, c, take(self.scales, i)[:, None], take(self.scales, j)[None])

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        means = self.means

        def refit(rows: Array, real: Array) -> Predicted:
            c, root = means._factor_on(rows, real)
            whitened = root @ means.t[rows]
            mean = means.targets[rows] - means._scaled(root.T @ whitened, rows)
            # The diagonal of `C⁻¹ − I`, without that subtraction.
            growth = jnp.sum(root * (root @ c), axis=0)
            held_out = packed(Normal(mean, self.variances[rows] + growth * self.scales[rows]))
            status = means._status_without(rows, real, 1 + growth)
            if at is None:
                return Predicted(held_out, status)
            loadings = (root @ jnp.where(real[:, None], means._scaled(at.shared[rows], rows), 0)).T
            change = Normal(-loadings @ whitened, self.learner.signal * jnp.sum(loadings**2, axis=1))
            return Predicted(held_out, status, change=packed(change))

        return jax.vmap(refit)(removed.indices, removed.is_row)

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        """What is shared is each target's weight at each point."""
        similarities = jax.vmap(self.learner._similarities, (0, None), 1)(X, self.X)
        return super().read_points(X, sizes)._replace(shared=self.means.G @ similarities)

    def point_size(self, width: int) -> int:
        return 2 * self.n

    def fitted(self) -> Array:
        noise = self.learner.noise
        unexplained = self.means.residual_scale / self.means.inverse_root**2
        return packed(Normal(self.means.fitted(), noise + (self.variances - noise) * unexplained))

    def rounding(self) -> Array:
        return self.means.rounding()

    def refit_cost(self, width: int) -> Work:
        if width == 1:
            return self.means.refit_cost(1)
        tile = tile_size(8 * width**2 * self.scales.dtype.itemsize, 256)
        return Work(tile, tile, 2e4 + width * (3.0 * width**2 + 500))


class GaussianProcessModel(NamedTuple):
    """`root` is the inverse Cholesky factor of `kernel(X, X) + noise/signal`, and `error` its rounding."""

    dual_coef: Array
    root: Array
    X: Array
    error: Array


class GaussianProcess(KernelLearner, LinearSmoother):
    """Regression under a prior with mean 0 and covariance `signal·kernel`. `noise` is a variance.

    It predicts the named tuple `(mean, variance)` of a new y, the noise included. A row of weight w has the
    noise `noise/w`. `y` may have columns, which share one variance.

    >>> mean, variance = js.fit(js.GaussianProcess(noise=1.0), [0], [4]).predict([0, 100])
    >>> mean.round(6), variance.round(6)
    (array([2., 0.]), array([1.5, 2. ]))
    """

    kernel: Kernel | Callable[[Array, Array], Array] = RBF()
    noise: float = 0.1
    signal: float = 1.0

    _constraints: ClassVar = {"noise": POSITIVE, "signal": POSITIVE}
    may_predict_pytrees = True

    @property
    def _ridge(self) -> KernelRidge:
        return KernelRidge(self.noise / self.signal, self.kernel)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> GaussianProcessModel:
        X, weights = self._read_table(X, y, weights)
        system = self._ridge._system(X, weights)
        root = inverse_cholesky(system)
        error = rounding_error(diagonal(system), lambda values: root.T @ (root @ values))
        if weights is not None:
            root = jnp.where(weights[None] == 0, 0, root)
        return GaussianProcessModel(root.T @ (root @ jnp.asarray(y, X.dtype)), root, X, error)

    fit_weighted = fit

    def predict(self, model: GaussianProcessModel, x: Array) -> Normal:
        similarities, prior = (self._similarities(x, rows) for rows in (model.X, x[None]))
        left = jnp.maximum(prior[0] - jnp.sum((model.root @ similarities) ** 2), 0)
        return Normal(similarities @ model.dual_coef, self.noise + self.signal * left)

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        X, weights = self._read_table(X, y, weights)
        means: Any = self._ridge.refits(X, y, weights)
        variances = scales = self.signal * means.inverse_root**2
        if weights is not None:
            # `scales` holds each row's own noise, which may be too large to subtract.
            variances = self.noise + scales * jnp.sum(means.G * self._ridge._lifted_gram(X), axis=1)
        return GaussianRefits(self, X, y, means, variances, scales)
