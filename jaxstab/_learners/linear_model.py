"""What the learners whose fit is a vector of coefficients and a status have in common."""

from typing import NamedTuple

from jaxstab._core.pytree import Array
from jaxstab._learners.base import BuiltInLearner


class LinearModel(NamedTuple):
    """Its scores are `(x − x_mean) @ coef + level`. `status` is 0 for a good fit."""

    coef: Array
    x_mean: Array
    level: Array
    status: Array

    @property
    def intercept(self) -> Array:
        return self.level - self.x_mean @ self.coef

    def scores(self, X: Array) -> Array:
        return (X - self.x_mean[None]) @ self.coef + self.level[None]


class LinearLearner(BuiltInLearner):
    """Base of the learners whose `fit` returns a `LinearModel`."""

    def predict(self, model: LinearModel, x: Array) -> Array:
        return (x - model.x_mean) @ model.coef + model.level

    def converged(self, model: LinearModel) -> Array:
        return model.status == 0

    def fit_status(self, model: LinearModel) -> Array:
        return super().fit_status(model) | model.status
