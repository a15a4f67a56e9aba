"""A user's own functions and classes. The pickles name them, so they must not move."""

import jax.numpy as jnp
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin

import jaxstab as js


def init(key, x):
    return {"weights": jnp.zeros_like(x), "offset": jnp.zeros((), x.dtype)}


def apply(params, x):
    return params["weights"] @ x + params["offset"]


def quartic(prediction, y):
    return (prediction - y) ** 4


def root(mean):
    return jnp.sqrt(mean)


def rules(x):
    return x[0] - jnp.array([0.25, 0.5, 0.75])


class Shrunk(js.Learner):
    share: float = 0.5

    def fit(self, X, y):
        return self.share * y.mean()

    def predict(self, model, x):
        return model


class Robust(js.MEstimator):
    alpha: float = 1.0

    def init(self, X, y):
        return jnp.zeros(X.shape[1], X.dtype)

    def predict(self, params, x):
        return x @ params

    def row_loss(self, params, x, y):
        return jnp.hypot(1.0, x @ params - y)

    def penalty(self, params):
        return self.alpha / 2 * params @ params


class LeastSquares(RegressorMixin, BaseEstimator):
    """Stands in for scikit-learn's own estimators, whose pickles hold for one version only."""

    def __init__(self, alpha=1.0):
        self.alpha = alpha

    def fit(self, X, y):
        self.coef_ = np.linalg.solve(X.T @ X + self.alpha * np.eye(X.shape[1]), X.T @ y)
        return self

    def predict(self, X):
        return X @ self.coef_
