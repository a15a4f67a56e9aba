"""Partial least squares regression."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.pytree import Array
from jaxstab._core.weights import unit_weights
from jaxstab._learners.linear_model import LinearLearner, LinearModel
from jaxstab._learners.pls.components import fit_pls
from jaxstab._learners.pls.refits import PLSRefits, Sample
from jaxstab._learners.pls.rotation import Rotation
from jaxstab._runtime.compilation import LEAN


class PLS(LinearLearner):
    """Least squares on the `components` directions of X that covary most with `y`, which may have columns.

    It centres and does not scale, as scikit-learn's `PLSRegression(components, scale=False)`. Components
    beyond the rank of X add nothing: the fit is then that of least squares.

    >>> js.fit(js.PLS(1), [[0, 0], [1, 2], [2, 4]], [1, 3, 5]).predict([[3, 6]]).round(6)
    array([7.])
    """

    components: int = 2

    compiler_options = LEAN

    _constraints: ClassVar = {"components": COUNT}

    def _sample(self, X: Array, y: Array, weights: Array | None) -> Sample:
        X, weights = self._read_table(X, y, weights)
        weights = unit_weights(len(X), X.dtype) if weights is None else weights
        y = jnp.asarray(y, X.dtype).reshape(len(y), -1)
        return Sample(X, y, weights, min(self.components, *X.shape))

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> LinearModel:
        sample = self._sample(X, y, weights)
        model = fit_pls(sample.X, sample.y, sample.weights, sample.components)
        return model if y.ndim == 2 else model._replace(coef=model.coef[:, 0], level=model.level[0])

    fit_weighted = fit

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        sample = self._sample(X, y, weights)
        rotation = Rotation.of(*jax.lax.stop_gradient((sample.X, sample.y, sample.weights)))
        return PLSRefits(self, X, y, sample, rotation, self.fit(X, y, weights))
