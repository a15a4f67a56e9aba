"""Logistic and Poisson regression."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED, Refits
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import COUNT, NON_NEGATIVE, POSITIVE, SHARE
from jaxstab._core.numerics import linear_scores, safe_divide
from jaxstab._core.pytree import Array, evolve, field
from jaxstab._core.tracing import is_concrete
from jaxstab._core.weights import unit_weights
from jaxstab._core.wording import RowsError
from jaxstab._learners.class_weights import (
    Balance,
    ClassWeighted,
    class_weight_field,
)
from jaxstab._learners.glm.descent import ClassBlocks
from jaxstab._learners.glm.families import Bernoulli, Counts, Family, Objective, Softmax
from jaxstab._learners.glm.newton import Solution, is_large, minimize
from jaxstab._learners.glm.points import Coordinates, row_space
from jaxstab._learners.glm.refits import CountRefits, LogitRefits, SetRefits, chunk_width
from jaxstab._learners.glm.removal import Geometry, Removal, curvature_roots
from jaxstab._learners.linear.ridge import centre
from jaxstab._learners.linear_model import LinearLearner, LinearModel
from jaxstab._learners.sparse.model import Penalty, fit_classifier
from jaxstab._learners.sparse.warm import WarmRefits
from jaxstab._runtime.compilation import BRISK, staged
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance, whiten

NEGATIVE_COUNT = Kind(
    "negative-count",
    "y is negative in {rows}, but Poisson needs counts or rates of at least 0",
    "Correct them, or use Ridge.",
)
# However flat the objective, refits also go on until their scores are within about this many times `tol`.
_SCORE_TOLERANCE = 100


class _Fit(NamedTuple):
    """`weights` and `alpha` are those of the objective, which is scaled to weights of mean 1."""

    model: LinearModel
    objective: Objective
    solution: Solution
    centred: Array
    basis: Array
    alpha: Array
    typical_offset: Array
    weights: Array | None = None


@functools.partial(staged, static_argnames=("intercept", "max_iter"))
def _solve(
    family: Family,
    alpha: Array,
    X: Array,
    targets: Array,
    weights: Array,
    offset: Array | None,
    intercept: bool,
    max_iter: int,
) -> _Fit:
    """Fit in coordinates that make the columns orthonormal. No fit depends on them, so they are constants."""
    n, d = X.shape
    centred, x_mean = centre(X, (weights > 0).astype(X.dtype), intercept)
    fixed, fixed_alpha, offsets = jax.lax.stop_gradient((centred, alpha, x_mean))
    if d > n:
        span = row_space(fixed)
        # Rounding in the rotation is relative to whole rows, not to each column.
        offsets = jnp.sqrt(jnp.sum(fixed**2) / n + jnp.sum(offsets**2))
        basis, error, dropped = whiten(fixed @ span, fixed_alpha, offsets)
        basis = span @ basis
    else:
        basis, error, dropped = whiten(fixed, fixed_alpha, offsets)
    design = centred @ basis
    penalty = (alpha * basis).T @ basis + jnp.diag(dropped.astype(X.dtype))
    weights = weights[:, None]
    mean_target = jnp.sum(weights * targets, axis=0, keepdims=True) / jnp.sum(weights)
    if intercept:
        design, penalty = jnp.pad(design, ((0, 0), (0, 1)), constant_values=1), jnp.pad(penalty, (0, 1))
        family = family.around(mean_target)
    origin = family.origin
    typical: Array = jnp.zeros(1, X.dtype)
    if intercept and offset is not None:
        typical = jax.lax.stop_gradient(family.typical_offset(offset, weights))
        offset, origin = offset - typical[None], origin - typical
    start = jnp.zeros((len(penalty), family.contract(mean_target).shape[1]), X.dtype)

    objective = Objective(family, design, design.T, penalty, targets, offset)
    solution = minimize(objective, weights, start, max_iter)
    theta = family.expand(solution.theta)
    coef = basis @ theta[: basis.shape[1]]
    if d > n:
        # The optimum has alpha·coef = −Xᵀ·residuals, so a change in X also turns it out of today's span.
        pull = (centred - fixed).T @ objective.residuals(objective.scores(solution.theta), weights)
        coef -= safe_divide(pull - span @ (span.T @ pull), alpha)
    converged = solution.converged & (alpha >= 0) & jnp.all((targets >= 0) | (weights == 0))
    status = jnp.where(error < tolerance(X.dtype), jnp.where(converged, 0, NOT_CONVERGED), IMPRECISE)
    level = theta[-1] + origin if intercept else jnp.zeros(theta.shape[1], X.dtype)
    if targets.shape[1] == 1:
        coef, level = coef[:, 0], level[0]
    model = LinearModel(coef, x_mean, level, status.astype(jnp.int32))
    return _Fit(model, objective, solution, centred, basis, alpha, typical)


def _with_every_row(fit: _Fit, X: Array) -> Objective:
    """The objective, with the rows of weight 0 restored to its design, since refits predict on them too."""
    if fit.weights is None:
        return fit.objective
    rows = (jnp.asarray(X, fit.basis.dtype) - fit.model.x_mean[None]) @ fit.basis
    absent = jnp.where(fit.weights[:, None] == 0, rows, 0)
    return evolve(fit.objective, design=jnp.asarray(fit.objective.design).at[:, : rows.shape[1]].add(absent))


def _read_offset(name: str, offset: Array, targets: Array) -> Array:
    wanted = targets.shape if targets.shape[1] > 1 else targets.shape[:1]
    if jnp.shape(offset) != wanted:
        each = "row and class" if len(wanted) > 1 else "row"
        raise ValueError(
            f"{name} needs one offset for each {each}; a row's has shape {jnp.shape(offset)[1:]}."
        )
    return jnp.asarray(offset, targets.dtype).reshape(targets.shape)


class _LinearModelLearner(LinearLearner):
    alpha: float = 1.0
    intercept: bool = True
    tol: float = field(static=True, default=1e-8, repr=False)
    max_iter: int = field(default=100, repr=False)

    compiler_options = BRISK
    fit_metadata = ("weights", "offset")

    _constraints: ClassVar = {"alpha": NON_NEGATIVE, "tol": POSITIVE, "max_iter": COUNT}

    def _read_targets(self, y: Array, dtype: Any) -> tuple[Family, Array]:
        """The family, and targets of shape (rows, outputs)."""
        raise NotImplementedError

    def _balance(self, y: Array, weights: Array | None, dtype: Any) -> Balance | None:
        return None

    def _read(self, X: Array, y: Array) -> tuple[Family, Array]:
        self._require_table(X, y)
        self._require_scalars()
        if y.ndim != 1:
            raise ValueError(
                f"{type(self).__name__} needs one value of y for each row; y has shape {y.shape}."
            )
        return self._read_targets(y, jnp.result_type(X, 1.0))

    def _fit(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> _Fit:
        family, targets = self._read(X, y)
        name, dtype = type(self).__name__, targets.dtype
        columns = min(X.shape) + self.intercept
        size = columns * targets.shape[1]
        entries = 6.0 * size**2 + 3.0 * targets.size * size
        if is_large(len(X), columns, targets.shape[1]):
            entries = 2.0 * size * columns + 6.0 * (columns**2 + X.size + targets.size)
        needed = entries * dtype.itemsize
        Device.current().require_room(
            f"{name} with {size:,} coefficients", needed, "Use fewer columns or rows."
        )
        alpha, X = jnp.asarray(self.alpha, dtype), jnp.asarray(X, dtype)
        offset = None if offset is None else _read_offset(name, offset, targets)
        if (weights := self._row_weights(y, weights, dtype)) is not None:
            # Tolerances and coordinates then do not depend on the weights' unit.
            unit = jax.lax.stop_gradient(jnp.sum(weights) / jnp.sum(weights > 0, dtype=dtype))
            alpha, weights = alpha / unit, weights / unit
        used = unit_weights(len(X), dtype) if weights is None else weights
        fit = _solve(family, alpha, X, targets, used, offset, self.intercept, self.max_iter)
        return fit._replace(weights=weights)

    def _model(self, X: Array, y: Array, weights: Array | None, offset: Array | None) -> LinearModel:
        return self._fit(X, y, weights, offset).model

    def fit(
        self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None
    ) -> LinearModel:
        return self._model(X, y, weights, offset)

    fit_weighted = fit

    def predict(self, model: LinearModel, x: Array, offset: Array | None = None) -> Array:
        level = model.level if offset is None else model.level + offset
        if self.output == "logits":
            return linear_scores(x - model.x_mean, model.coef, level, self.intercept)
        return (x - model.x_mean) @ model.coef + level

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        fit = self._fit(X, y, weights, offset)
        objective = _with_every_row(fit, X)
        theta, inverse, *_ = fit.solution
        balance = self._balance(y, weights, theta.dtype)
        removal = Removal(
            objective, theta, inverse, self.max_iter, chunk_width(objective), fit.weights, balance
        )
        # Without the labels' names, the refits compile once for every way of writing them.
        is_anonymous = self.classes is not None and not isinstance(getattr(self, "class_weight", None), tuple)
        learner = evolve(self, classes=self.class_count(y)) if is_anonymous else self
        coordinates = Coordinates(fit.model.x_mean, fit.basis, fit.alpha, fit.typical_offset)
        if isinstance(inverse, ClassBlocks):
            return SetRefits(learner, X, y, removal, fit.model.status, coordinates)
        geometry = Geometry.at(objective, fit.solution, fit.weights)
        removal = evolve(removal, geometry=geometry)
        threshold = self.tol / jnp.maximum(self._steepness(fit), geometry.reach / _SCORE_TOLERANCE)
        kind = LogitRefits if self.output == "logits" else CountRefits
        return kind(learner, X, y, removal, fit.model.status, coordinates, jax.lax.stop_gradient(threshold))

    def _steepness(self, fit: _Fit) -> Array:
        """The largest entry of a gradient whose norm is 1 in the metric of the inverse Hessian.

        A column whose spread is above 1 is measured in units of that spread.
        """
        roots, squares = curvature_roots(fit.objective, fit.solution.theta, fit.weights), fit.centred**2
        curvature = jnp.sum(roots**2, axis=(1, 2))
        diagonal = (curvature @ squares + fit.alpha) / jnp.maximum(jnp.mean(squares, axis=0), 1)
        return jnp.sqrt(jnp.maximum(jnp.max(diagonal), jnp.sum(curvature))).astype(curvature.dtype)


class Logistic(ClassWeighted, _LinearModelLearner):
    """Minimises `Σ log loss + (alpha/2)·‖w‖²`, with the intercept unpenalised: scikit-learn's `C` is 1/alpha.

    It predicts one logit for two classes, and otherwise one for each class. A refit stops once its gradient
    is below `tol`, or at the rounding level. A fit with no finite optimum, or none within `max_iter` Newton
    steps, is flagged.

    `class_weight` maps labels to weights in the fit. "balanced" gives all classes one total in each refit.

    With `l1_ratio` the penalty is that of `ElasticNet`. Every refit then meets the conditions of optimality
    to rounding, whatever `tol` is, and costs far more.

    >>> js.fit(js.Logistic(), [0, 1, 4, 5], ["low", "low", "high", "high"]).predict([0.5, 6]).tolist()
    ['low', 'high']
    """

    class_weight: Any = class_weight_field()
    l1_ratio: float | None = field(default=None, kw_only=True)

    output = "logits"

    _constraints: ClassVar = {**_LinearModelLearner._constraints, "l1_ratio": SHARE}

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.l1_ratio is not None:
            POSITIVE.require(self, "alpha", self.alpha)

    def _fit_near(
        self, X: Array, y: Array, weights: Array | None, offset: Array | None, near: Array | None
    ) -> tuple[LinearModel, Array]:
        """The fit with an L1 term, and its θ, at which `near` is a guess."""
        family, targets = self._read(X, y)
        X, weights = jnp.asarray(X, targets.dtype), self._row_weights(y, weights, targets.dtype)
        offset = jnp.zeros_like(targets) if offset is None else _read_offset("Logistic", offset, targets)
        penalty = Penalty.mixed(self, self.max_iter)
        fit = fit_classifier(family, penalty, X, targets, weights, offset, near)
        coef, level = (fit.coef, fit.level) if targets.shape[1] > 1 else (fit.coef[:, 0], fit.level[0])
        return LinearModel(coef, fit.x_mean, level, fit.status), fit.theta

    def _model(self, X: Array, y: Array, weights: Array | None, offset: Array | None) -> LinearModel:
        if self.l1_ratio is None:
            return super()._model(X, y, weights, offset)
        return self._fit_near(X, y, weights, offset, None)[0]

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        if self.l1_ratio is None:
            return super().refits(X, y, weights, offset)
        theta = jax.lax.stop_gradient(self._fit_near(X, y, weights, offset, None)[1])
        return WarmRefits(self, X, y, Logistic._fit_near, weights, offset, theta)

    def _balance(self, y: Array, weights: Array | None, dtype: Any) -> Balance | None:
        return Balance.of(self, y, weights, dtype)

    def _read_targets(self, y: Array, dtype: Any) -> tuple[Family, Array]:
        count = self.class_count(y)
        if count == 2:
            return Bernoulli(), (y[:, None] == 1).astype(dtype)
        return Softmax(count), (y[:, None] == np.arange(count, dtype=y.dtype)[None]).astype(dtype)


class Poisson(_LinearModelLearner):
    """Minimises `Σ (μ − y·log μ) + (alpha/2)·‖w‖²` for `μ = exp(xᵀw + b)`, and predicts the mean μ.

    `y` holds counts or rates of at least 0. `tol` and `max_iter` are as for `Logistic`.
    An `offset=` is added to `log μ`.

    >>> js.fit(js.Poisson(0.0), [0, 1, 2], [1, 2, 4]).predict([3]).round(6)
    array([8.])
    """

    def require_targets(self, y: Array) -> None:
        """Raise for the faults of `input_flags` that are known now."""
        if is_concrete(y) and len(rows := np.flatnonzero(np.asarray(y) < 0)):
            raise RowsError(f"{NEGATIVE_COUNT.cause}. {NEGATIVE_COUNT.remedy}", rows)

    def _read_targets(self, y: Array, dtype: Any) -> tuple[Family, Array]:
        return Counts(jnp.ones((), dtype)), y[:, None].astype(dtype)

    def _fit(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> _Fit:
        if weights is None:
            self.require_targets(y)
        return super()._fit(X, y, weights, offset)

    def predict(self, model: LinearModel, x: Array, offset: Array | None = None) -> Array:
        return jnp.exp(super().predict(model, x, offset))

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        # Redefining `predict` would otherwise drop the fast path.
        return super().refits(X, y, weights, offset)

    def input_flags(self, X: Array, y: Array) -> Flags:
        return super().input_flags(X, y).add(NEGATIVE_COUNT, y < 0)
