"""From a table to the objective of a penalised linear model, and from its optimum to the model."""

from typing import Any, NamedTuple

import jax.numpy as jnp

from jaxstab._contracts.learner import NOT_CONVERGED
from jaxstab._core.pytree import Array, Module, Numeric
from jaxstab._core.weights import unit_weights
from jaxstab._learners.glm.families import Family
from jaxstab._learners.linear.ridge import centre
from jaxstab._learners.sparse.objective import Objective
from jaxstab._learners.sparse.solver import differentiable, minimize
from jaxstab._runtime.device import Device


class Penalty(Module):
    """`l1·‖w‖₁ + (l2/2)·‖w‖²`, and how to fit under it."""

    l1: Numeric
    l2: Numeric
    intercept: bool
    max_iter: int

    @staticmethod
    def mixed(owner: Any, max_iter: int) -> "Penalty":
        """From the owner's `alpha`, `l1_ratio` and `intercept`."""
        return Penalty(
            owner.alpha * owner.l1_ratio, owner.alpha * (1 - owner.l1_ratio), owner.intercept, max_iter
        )


class SparseFit(NamedTuple):
    """With an intercept, the last row of `theta` holds the scores at `x_mean`."""

    objective: Objective
    theta: Array
    x_mean: Array
    status: Array

    @property
    def coef(self) -> Array:
        return self.theta[: len(self.x_mean)]

    @property
    def level(self) -> Array:
        return jnp.sum(self.theta[len(self.x_mean) :], axis=0)


def fit_sparse(
    family: Family,
    penalty: Penalty,
    X: Array,
    targets: Array,
    weights: Array,
    offset: Array,
    near: Array | None = None,
) -> SparseFit:
    """`targets` and `offset` have a column for each output. `near` is a guess at θ."""
    rows, columns = targets.size, (X.shape[1] + 1) * targets.shape[1]
    needed = (3.0 * rows * columns + 6.0 * min(rows, columns) ** 2) * X.dtype.itemsize
    what = f"An L1 penalty on {columns:,} coefficients and {len(X):,} rows"
    Device.current().require_room(what, needed, "Use fewer columns or rows.")
    design, x_mean = centre(X, weights, penalty.intercept)
    l1, l2 = (jnp.full((X.shape[1], 1), each, X.dtype) for each in (penalty.l1, penalty.l2))
    if penalty.intercept:
        design = jnp.pad(design, ((0, 0), (0, 1)), constant_values=1)
        l1, l2 = (jnp.pad(each, ((0, 1), (0, 0))) for each in (l1, l2))
    objective = Objective(family, design, targets, weights[:, None], offset, l1, l2)
    theta, status = minimize(objective, near, jnp.int32(penalty.max_iter))
    theta = differentiable(objective, theta[None], jnp.zeros((1, 0), jnp.int32))[0]
    return SparseFit(
        objective, theta, x_mean, jnp.where((l1[0, 0] >= 0) & (l2[0, 0] >= 0), status, NOT_CONVERGED)
    )


def fit_classifier(
    family: Family,
    penalty: Penalty,
    X: Array,
    targets: Array,
    weights: Array | None,
    offset: Array,
    near: Array | None,
) -> SparseFit:
    """`fit_sparse` for targets that indicate class 1, or each class."""
    used = unit_weights(len(X), X.dtype) if weights is None else weights
    fit = fit_sparse(family, penalty, X, targets, used, offset, near)
    if not penalty.intercept:
        return fit
    # Without one class the intercept has no finite optimum, though its gradient vanishes far out.
    status = jnp.where(jnp.all((used @ targets > 0) & (used @ (1 - targets) > 0)), fit.status, NOT_CONVERGED)
    if targets.shape[1] == 1:
        return fit._replace(status=status)
    # The loss leaves the intercepts' sum free. scikit-learn's is 0.
    free = jnp.mean(fit.level - fit.x_mean @ fit.coef)
    return fit._replace(theta=jnp.asarray(fit.theta).at[-1].add(-free), status=status)
