"""The null learner."""

import jax.numpy as jnp

from jaxstab._contracts.learner import Refits, float_dtype
from jaxstab._contracts.smoother import FactoredSmoother
from jaxstab._core.pytree import Array, PyTree, evolve, field
from jaxstab._learners.base import BuiltInLearner, optional_weights


class Baseline(BuiltInLearner):
    """Ignores X, and predicts the mean of y or each class's share of the rows.

    It is a classifier if the labels are text, `classes` is given, the loss or metric is one for classes, or
    it is compared with a classifier. `output="probabilities"` makes it one in any case.

    >>> js.leave_one_out(js.Baseline(), [0, 0, 0], [1, 3, 5]).round(6)
    array([4., 3., 2.])
    """

    output: str = field(default="value", kw_only=True)  # type: ignore[misc]

    def __post_init__(self) -> None:
        if self.output not in ("value", "probabilities"):
            raise ValueError(f'Baseline\'s output must be "value" or "probabilities"; got {self.output!r}.')

    def for_labels(self) -> "Baseline":
        return evolve(self, output="probabilities")

    def require_targets(self, y: PyTree) -> None:
        if not hasattr(y, "shape"):
            raise ValueError("Baseline predicts the mean of y, so it needs y as one array.")

    def fit(self, X: PyTree, y: Array, weights: Array | None = None) -> Array:
        targets = self._targets(y, float_dtype(X, y))
        return jnp.average(targets, 0, optional_weights(self, weights, targets.dtype))

    fit_weighted = fit

    def predict(self, model: Array, x: PyTree) -> Array:
        return model

    def refits(self, X: PyTree, y: Array, weights: Array | None = None) -> Refits:
        targets = self._targets(y, float_dtype(X, y))
        weights = optional_weights(self, weights, targets.dtype)
        total = len(y) if weights is None else jnp.sum(weights)
        U = jnp.full((len(y), 1), total**-0.5, targets.dtype)
        centred = targets - self.fit(X, y, weights)[None]
        return FactoredSmoother.of(self, X, y, U, targets=targets, centred=centred, weights=weights)
