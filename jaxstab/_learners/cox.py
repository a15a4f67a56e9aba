"""Cox's proportional hazards model."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Flags
from jaxstab._core.hyperparameters import NON_NEGATIVE
from jaxstab._core.pytree import Array, PyTree, take
from jaxstab._data.survival import Survival
from jaxstab._learners.m_estimator import MEstimator


def _negative_log_likelihood(scores: Array, y: Survival, weights: Array) -> Array:
    """Efron's: the k-th of d tied events is at risk with (d − k)/d of them, and has their mean weight.

    The rows go from late to early, censored ones first, so an event's risk set ends with its run of ties.
    """
    n = len(scores)
    places = jnp.arange(n)
    differs = (y.time[1:] != y.time[:-1]) | (y.event[1:] != y.event[:-1])
    start = jax.lax.cummax(jnp.where(jnp.append(True, differs), places, 0))
    end = jax.lax.cummin(jnp.where(jnp.append(differs, True), places + 1, n), reverse=True)
    is_event = (y.event == 1) & (weights > 0)

    largest = jax.lax.stop_gradient(jnp.max(scores, where=weights > 0, initial=-jnp.inf))
    scores = jnp.where(weights > 0, scores - largest, 0)
    hazard, weight, events = (
        jnp.cumulative_sum(each, include_initial=True)
        for each in (weights * jnp.exp(scores), weights, is_event.astype(weights.dtype))
    )
    tied = jnp.maximum(events[end] - events[start], 1)
    share = (events[1:] - events[start]) / tied
    at_risk = jnp.where(is_event, (1 - share) * hazard[start] + share * hazard[end], 1)
    mean_weight = jnp.where(tied > 1, (weight[end] - weight[start]) / tied, weights)
    return jnp.sum(mean_weight * jnp.log(at_risk) - weights * scores, where=is_event)


class CoxModel(NamedTuple):
    """The log hazard ratios `coef`, and the mean row, whose risk is 0."""

    coef: Array
    x_mean: Array


class Cox(MEstimator):
    """Cox regression: minimises the negative log partial likelihood plus `alpha/2·‖w‖²`. Ties are Efron's.

    y is a `Survival`. The model's `coef` is w, and the prediction is the risk `(x − x_mean)ᵀw`.
    `alpha` may hold a penalty for each column, as for `Ridge`.

    >>> y = js.Survival(time=[9, 8, 7, 5, 3, 1], event=[0, 1, 0, 1, 1, 1])
    >>> js.fit(js.Cox(alpha=0.0), [0, 1, 0, 0, 1, 1], y).model.coef.round(3)
    array([1.523])
    """

    alpha: float | Any = 1.0

    symmetric = True
    takes_survival = True

    _constraints: ClassVar = {**MEstimator._constraints, "alpha": NON_NEGATIVE}
    _by_column = True

    def require_targets(self, y: PyTree) -> None:
        if not isinstance(y, Survival):
            raise ValueError("Cox must know which times are censored. Pass y as js.Survival(time, event).")

    def input_flags(self, X: Array, y: Survival) -> Flags:
        return self._constraint_flags()

    def init(self, X: Array, y: Survival) -> Array:
        self.require_targets(y)
        if getattr(X, "ndim", None) != 2:
            raise ValueError("Cox needs X as one table of rows and columns.")
        return jnp.zeros(X.shape[1])

    def objective(self, params: Array, X: Array, y: Survival, weights: Array) -> Array:  # type: ignore[override]
        # A column of zeros, as for a label that the rows kept lack, gets the coefficient 0.
        is_empty = weights @ (X != 0).astype(weights.dtype) == 0
        penalty = jnp.sum(jnp.where(is_empty, 1, self._penalty(X)) * params**2) / 2
        order = jnp.lexsort((y.event, -y.time))
        X, y, weights = take((X, y, weights), order)
        # No origin changes the likelihood, and this one keeps the scores' digits.
        centred = X - jax.lax.stop_gradient(jnp.mean(X, axis=0, keepdims=True))
        return _negative_log_likelihood(centred @ params, y, weights) + penalty

    def _model(self, params: Array, X: Array, weights: Array) -> CoxModel:
        # The likelihood fixes no level. That of xᵀw would move with the outcomes of the rows left out.
        return CoxModel(params, weights @ X / jnp.sum(weights))

    def predict(self, model: CoxModel, x: Array) -> Array:
        return (x - model.x_mean) @ model.coef
