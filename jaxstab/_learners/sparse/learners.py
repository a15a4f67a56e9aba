"""The lasso and the elastic net."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits
from jaxstab._core.hyperparameters import POSITIVE, SHARE
from jaxstab._core.pytree import Array
from jaxstab._core.weights import unit_weights
from jaxstab._learners.linear_model import LinearLearner, LinearModel
from jaxstab._learners.sparse.model import Penalty
from jaxstab._learners.sparse.refits import LassoRefits, fit_least_squares
from jaxstab._runtime.compilation import LEAN

_MOST_STEPS = 200


class _SparseRegression(LinearLearner):
    alpha: float = 1.0

    compiler_options = LEAN

    _constraints: ClassVar = {"alpha": POSITIVE}

    def _read(self, X: Array, y: Array, weights: Array | None) -> tuple[Array, Array, Array]:
        X, weights = self._read_table(X, y, weights)
        return X, jnp.asarray(y, X.dtype), unit_weights(len(X), X.dtype) if weights is None else weights

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> LinearModel:
        X, y, weights = self._read(X, y, weights)
        penalty = Penalty.mixed(self, _MOST_STEPS)

        def one_output(y: Array) -> LinearModel:
            return fit_least_squares(penalty, X, y, weights)[0]

        if y.ndim == 1:
            return one_output(y)
        each = jax.lax.map(one_output, y.T)
        return LinearModel(each.coef.T, each.x_mean[0], each.level, jnp.max(each.status))

    fit_weighted = fit

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        if y.ndim != 1:
            return Refits(self, X, y)
        return LassoRefits.of(self, Penalty.mixed(self, _MOST_STEPS), *self._read(X, y, weights))


class Lasso(_SparseRegression):
    """Minimises `½Σ(y − xᵀw − b)² + alpha·‖w‖₁`, with the intercept b unpenalised. `y` may have columns.

    That is scikit-learn's `Lasso(alpha / rows)`. Every fit and refit meets the conditions of optimality to
    rounding, or is flagged.

    >>> js.fit(js.Lasso(1.0), [[0, 1], [1, 0], [2, 1]], [1, 3, 5]).model.coef.round(6)
    array([1.5, 0. ])
    """

    intercept: bool = True

    l1_ratio: ClassVar[float] = 1.0


class ElasticNet(_SparseRegression):
    """`Lasso` with the penalty `alpha·(l1_ratio·‖w‖₁ + (1 − l1_ratio)·‖w‖²/2)`.

    That is scikit-learn's `ElasticNet(alpha / rows, l1_ratio=l1_ratio)`.

    >>> js.fit(js.ElasticNet(2.0, 0.5), [[0, 1], [1, 0], [2, 1]], [1, 3, 5]).model.coef.round(6)
    array([1., 0.])
    """

    l1_ratio: float = 0.5
    intercept: bool = True

    _constraints: ClassVar = {"alpha": POSITIVE, "l1_ratio": SHARE}
