"""Logistic and Poisson regression, and their fast path."""

import functools
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import IMPRECISE, Doubles, Refits, Singles, Work
from jaxstab._core.flags import Flags, Kind, RowsError
from jaxstab._core.hyperparameters import COUNT, NON_NEGATIVE, POSITIVE, SHARE
from jaxstab._core.numerics import linear_scores, tie_width, unit_weights
from jaxstab._core.pytree import Array, PyTree, evolve, field, is_concrete, not_none
from jaxstab._learners.base import (
    BALANCED,
    Balance,
    ClassWeighted,
    LinearLearner,
    LinearModel,
    class_weight_field,
    tile_size,
)
from jaxstab._learners.glm_families import (
    Bernoulli,
    Coordinates,
    Counts,
    Family,
    Objective,
    PointDesign,
    Softmax,
    Subspace,
)
from jaxstab._learners.glm_removal import LinearRemoval
from jaxstab._learners.glm_solver import is_large, minimize
from jaxstab._learners.lasso_solver import Penalty, WarmRefits, fit_sparse, settle_intercepts
from jaxstab._learners.removal import chunk_width, fit_status
from jaxstab._learners.ridge import centre
from jaxstab._runtime.compilation import XLA_FAST_COMPILE, XLA_FAST_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance, whiten

_TYPICAL_ROUNDS = 4
_TYPICAL_SET_ROUNDS = 30
_SETS_PER_PASS = 24  # so that the pairs of ten folds make two tiles


class SetRefits(Refits):
    """Refits without any sets of rows, which need no Hessian. `status` is the full fit's."""

    learner: "_LinearModelLearner"
    removal: LinearRemoval
    status: Array
    coordinates: Coordinates

    def _residuals(self, theta: Array, removed: Array) -> Array:
        objective = self.removal.objective
        return objective.residuals(objective.scores(theta), self.removal.weights_without(removed)[:, None])

    def _full_fit(self) -> tuple[Array, Array]:
        """θ and the residuals, with a last axis of one fit."""
        theta = self.removal.full.theta[..., None]
        return theta, self._residuals(theta, jnp.full((1, 1), self.n, jnp.int32))  # no such row

    def _scores_at(self, points: PointDesign) -> Array:
        theta, residuals = self._full_fit()
        return points.scores(self.removal.objective.family.expand(theta), residuals) + points.offset[None]

    def read_points(self, X: PyTree, sizes: tuple[int, ...]) -> Points:
        points = PointDesign.of(X, self.X, self.coordinates, self.learner.intercept)
        fitted = self.removal.objective.family.predict(self._scores_at(points)[0])
        return Points(X, fitted, self.status, points)

    def point_size(self, width: int) -> int:
        return 2 * len(self.removal.full.theta)

    def _scores(self, shifts: Array, rows: Array) -> Array:
        """What each shift adds to the scores of its own row."""
        objective = self.removal.objective
        shifts = shifts.reshape(len(rows), *self.removal.full.theta.shape)
        return objective.family.expand(jnp.sum(objective.design[rows][..., None] * shifts, axis=1))

    def _predictions(self, shifts: Array, rows: Array) -> Array:
        scores = self._scores(self.removal.full.theta.reshape(1, -1) + shifts, rows)
        return self.removal.objective.family.predict(self.removal.objective.offset_by(scores, rows))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        removal = self.removal
        if removed.width > 2 or not removal.has_hessian:  # one pass over X serves the whole tile
            removal = evolve(removal, width=len(removed.rows))
        shifts, solved, *_ = removal.without(removed.rows, self.status == 0)
        held_out = jax.vmap(self._predictions, (None, 1), 1)(shifts, removed.indices)
        status = fit_status(solved, self.status)
        if at is None:
            return Predicted(held_out, status)
        family = self.removal.objective.family
        theta, residuals = self._full_fit()
        shifts = self.removal.unflatten(shifts.T)
        before = self._scores_at(at.shared)
        moves = at.shared.scores(
            family.expand(shifts), self._residuals(theta + shifts, removed.rows) - residuals
        )
        change = family.prediction_change(family.predict(before), moves)
        return Predicted(held_out, status, family.predict(before + moves), change)

    def fitted(self) -> Array:
        objective = self.removal.objective
        return objective.family.predict(objective.scores(self.removal.full.theta))

    def refit_cost(self, width: int) -> Work:
        removal = self.removal
        targets = removal.objective.targets
        flops = _TYPICAL_SET_ROUNDS * targets.size * (4 * len(removal.full.theta) + 32)
        tile = tile_size(targets.size * targets.dtype.itemsize, max(removal.width, _SETS_PER_PASS))
        return Work(tile, tile, flops, options=XLA_FAST_COMPILE)


class LinearModelRefits(SetRefits):
    """With the Hessian, one row or two take a few rounds."""

    changes = True

    def without_one(self, i: Array) -> Singles:
        shifts, solved, guess, _ = self.removal.without(i[:, None], self.status == 0)
        return Singles(self._predictions(shifts, i), fit_status(solved, self.status), (shifts, guess))

    def pair_shifts(self, singles: Singles, i: Array, j: Array) -> tuple[Array, Array]:
        """The shift from the full fit without both rows, and the status."""
        # Removing more rows never restores a minimum.
        status = singles.status[i] | singles.status[j]
        found = self.removal.without_pairs(singles.state[1], jnp.stack([i, j], axis=1), status == 0)
        return found.shift, fit_status(found.solved, status)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        return self._changes(singles, i, j, *self.pair_shifts(singles, i, j))

    def _changes(self, singles: Singles, i: Array, j: Array, shifts: Array, status: Array) -> Doubles:
        alone, change = singles.state[0], self.removal.objective.family.prediction_change
        on_j, on_i = (change(singles.prediction[k], self._scores(shifts - alone[k], k)) for k in (j, i))
        return Doubles(on_j, on_i, status)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        objective, theta = self.removal.objective, self.removal.full.theta
        thetas = theta[..., None] + self.removal.unflatten(singles.state[0][i].T)
        scores = jnp.einsum("np,pki->ink", objective.design[rows], objective.family.expand(thetas))
        scores = scores if objective.offset is None else scores + objective.offset[rows][None]
        return objective.family.predict(jnp.where(singles.status[i][:, None, None] == 0, scores, jnp.nan))

    def refit_cost(self, width: int) -> Work:
        if width > 2:
            return super().refit_cost(width)
        removal, size = self.removal, self.removal.full.theta.size
        n, outputs = removal.objective.targets.shape
        flops = _TYPICAL_ROUNDS * (n * outputs * (4 * len(removal.full.theta) + 8) + 2 * size**2)
        return removal.work(flops, width, options=XLA_FAST_LEVEL_1)


class LogitRefits(LinearModelRefits):
    def rounding(self) -> Array:
        """What the solver's tolerance and rounding leave in a logit."""
        removal = jax.lax.stop_gradient(self.removal)
        size = jnp.minimum(jnp.max(jnp.abs(removal.objective.scores(removal.full.theta))), 1)
        size = jnp.maximum(size, int(self.learner.intercept))
        return (
            jnp.minimum(not_none(removal.threshold) * not_none(removal.reach), 1e-6)
            + tie_width(size.dtype) * size
        )


class CountRefits(LinearModelRefits):
    def predictions_and_changes(self, singles: Singles, i: Array, j: Array) -> tuple[Doubles, Doubles]:
        """A mean may fall by more orders of magnitude than its change has digits."""
        shifts, status = self.pair_shifts(singles, i, j)
        predictions = Doubles(self._predictions(shifts, j), self._predictions(shifts, i), status)
        return predictions, self._changes(singles, i, j, shifts, status)


NEGATIVE_COUNT = Kind(
    "negative-count",
    "y is negative in {rows}, but Poisson needs counts or rates of at least 0",
    "Correct them, or use Ridge.",
)


class _Fit(NamedTuple):
    model: LinearModel
    removal: LinearRemoval
    centred: Array
    coordinates: Coordinates


def _coefficients(X: Array, alpha: Array) -> int:
    """For each output, and without the intercept. A `Subspace` holds those of a wide table."""
    return min(X.shape[1], len(X) * (1 + alpha.ndim))


@functools.partial(cached_jit, static_argnames=("intercept", "max_iter"))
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
    span = Subspace.of(centred, alpha) if _coefficients(X, alpha) < d else None
    if span is None:
        basis, error, dropped = whiten(*jax.lax.stop_gradient((centred, alpha, x_mean)))
    else:
        scaled = centred * span.scale
        # Rounding in the rotation is relative to whole rows, not to each column.
        offsets = jnp.sqrt(jnp.sum(scaled**2) / n + jnp.sum((x_mean[None] * span.scale) ** 2))
        basis, error, dropped = whiten(*jax.lax.stop_gradient((scaled @ span.basis, span.penalty, offsets)))
        basis = span.scale.T * (span.basis @ basis)
    design = centred @ basis
    penalty = (alpha.reshape(-1, 1) * basis).T @ basis + jnp.diag(dropped.astype(X.dtype))
    column = weights[:, None]
    mean_target = jnp.sum(column * targets, axis=0, keepdims=True) / jnp.sum(weights)
    if intercept:
        design, penalty = jnp.pad(design, ((0, 0), (0, 1)), constant_values=1), jnp.pad(penalty, (0, 1))
        family = family.around(mean_target)
    origin = family.origin
    typical: Array = jnp.zeros(1, X.dtype)
    if intercept and offset is not None:
        typical = jax.lax.stop_gradient(family.typical_offset(offset, column))
        offset, origin = offset - typical[None], origin - typical
    start = jnp.zeros((len(penalty), family.contract(mean_target).shape[1]), X.dtype)

    objective = Objective(family, design, design.T, penalty, targets, offset)
    full = minimize(objective, column, start, max_iter)
    width = chunk_width((targets.size + len(penalty) * targets.shape[1] ** 2) * X.dtype.itemsize)
    removal = LinearRemoval(objective, weights, full, max_iter, width, alpha).differentiable()
    theta = family.expand(removal.full.theta)
    coef = basis @ theta[: basis.shape[1]]
    if span is not None:
        coef += span.turned(centred, objective.residuals(objective.scores(removal.full.theta), column))
    converged = full.converged & jnp.all(alpha >= 0) & jnp.all((targets >= 0) | (column == 0))
    status = fit_status(converged, jnp.where(error < tolerance(X.dtype), 0, IMPRECISE))
    level = theta[-1] + origin if intercept else jnp.zeros(theta.shape[1], X.dtype)
    if targets.shape[1] == 1:
        coef, level = coef[:, 0], level[0]
    model = LinearModel(coef, x_mean, level, status)
    return _Fit(model, removal, centred, Coordinates(x_mean, basis, span, typical))


def _with_every_row(fit: _Fit, X: Array) -> Objective:
    """The objective, with the rows of weight 0 restored to its design, since refits predict on them too."""
    objective, (x_mean, basis, *_) = fit.removal.objective, fit.coordinates
    rows = (jnp.asarray(X, basis.dtype) - x_mean[None]) @ basis
    absent = jnp.where(fit.removal.weights[:, None] == 0, rows, 0)
    return evolve(objective, design=jnp.asarray(objective.design).at[:, : rows.shape[1]].add(absent))


def _read_offset(name: str, offset: Array, targets: Array) -> Array:
    wanted = targets.shape if targets.shape[1] > 1 else targets.shape[:1]
    if jnp.shape(offset) != wanted:
        each = "row and class" if len(wanted) > 1 else "row"
        raise ValueError(
            f"{name} needs one offset for each {each}; a row's has shape {jnp.shape(offset)[1:]}."
        )
    return jnp.asarray(offset, targets.dtype).reshape(targets.shape)


class _LinearModelLearner(LinearLearner):
    alpha: float | Any = 1.0
    intercept: bool = True
    tol: float = field(static=True, default=1e-8, repr=False)
    max_iter: int = field(default=100, repr=False)

    compiler_options = XLA_FAST_COMPILE
    fit_metadata = ("weights", "offset")

    _constraints: ClassVar = {"alpha": NON_NEGATIVE, "tol": POSITIVE, "max_iter": COUNT}
    _by_column = True

    def _read_targets(self, y: Array, dtype: Any) -> tuple[Family, Array]:
        """The family, and targets of shape (rows, outputs)."""
        raise NotImplementedError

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
        X = jnp.asarray(X, dtype)
        alpha = self._penalty(X)
        columns = _coefficients(X, alpha) + self.intercept
        size = columns * targets.shape[1]
        entries = 6.0 * size**2 + 3.0 * targets.size * size
        if is_large(len(X), columns, targets.shape[1]):
            entries = 2.0 * size * columns + 6.0 * (columns**2 + X.size + targets.size)
        needed = entries * dtype.itemsize
        Device.current().require_room(
            f"{name} with {size:,} coefficients", needed, "Use fewer columns or rows."
        )
        offset = None if offset is None else _read_offset(name, offset, targets)
        if (weights := self._row_weights(y, weights, dtype)) is not None:
            # Tolerances and coordinates then do not depend on the weights' unit.
            unit = jax.lax.stop_gradient(jnp.sum(weights) / jnp.sum(weights > 0, dtype=dtype))
            alpha, weights = alpha / unit, weights / unit
        used = unit_weights(len(X), dtype) if weights is None else weights
        return _solve(family, alpha, X, targets, used, offset, self.intercept, self.max_iter)

    def fit(
        self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None
    ) -> LinearModel:
        return self._fit(X, y, weights, offset).model

    fit_weighted = fit

    def predict(self, model: LinearModel, x: Array, offset: Array | None = None) -> Array:
        level = model.level if offset is None else model.level + offset
        if self.output == "logits":
            return linear_scores(x - model.x_mean, model.coef, level, self.intercept)
        return jnp.exp((x - model.x_mean) @ model.coef + level)

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        fit = self._fit(X, y, weights, offset)
        removal, class_weight = fit.removal, getattr(self, "class_weight", None)
        if weights is not None or class_weight is not None:
            removal = evolve(removal, objective=_with_every_row(fit, X))
        if class_weight == BALANCED:
            dtype = removal.weights.dtype
            own = jnp.ones(len(y), dtype) if weights is None else jnp.asarray(weights, dtype)
            removal = evolve(removal, balance=Balance(self._one_hot(y, dtype), own))
        # Without the labels' names, the refits compile once for every way of writing them.
        is_anonymous = self.classes is not None and not isinstance(class_weight, tuple)
        learner = evolve(self, classes=self.class_count(y)) if is_anonymous else self
        if not removal.has_hessian:
            return SetRefits(learner, X, y, removal, fit.model.status, fit.coordinates)
        kind = LogitRefits if self.output == "logits" else CountRefits
        return kind(learner, X, y, removal.prepared(fit.centred, self.tol), fit.model.status, fit.coordinates)


class Logistic(ClassWeighted, _LinearModelLearner):
    """Minimises `Σ log loss + (alpha/2)·‖w‖²`, with the intercept unpenalised: scikit-learn's `C` is 1/alpha.

    It predicts one logit for two classes, and otherwise one for each class. A refit stops once its gradient
    is below `tol`, or at the rounding level. A fit with no finite optimum, or none within `max_iter` Newton
    steps, is flagged.

    `alpha` may hold a penalty for each column, as for `Ridge`.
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
        if self.l1_ratio is not None and not self._is_by_column("alpha"):
            POSITIVE.require(self, "alpha", self.alpha)

    def _fit_near(
        self, X: Array, y: Array, weights: Array | None, offset: Array | None, near: Array | None
    ) -> tuple[LinearModel, Array]:
        """The fit with an L1 term, and its θ, at which `near` is a guess."""
        family, targets = self._read(X, y)
        X, weights = jnp.asarray(X, targets.dtype), self._row_weights(y, weights, targets.dtype)
        offset = jnp.zeros_like(targets) if offset is None else _read_offset("Logistic", offset, targets)
        weights = unit_weights(len(X), X.dtype) if weights is None else weights
        fit = fit_sparse(family, Penalty.mixed(self, X, self.max_iter), X, targets, weights, offset, near)
        fit = settle_intercepts(fit) if self.intercept else fit
        coef, level = (fit.coef, fit.level) if targets.shape[1] > 1 else (fit.coef[:, 0], fit.level[0])
        return LinearModel(coef, fit.x_mean, level, fit.status), fit.theta

    def fit(
        self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None
    ) -> LinearModel:
        if self.l1_ratio is None:
            return super().fit(X, y, weights, offset)
        return self._fit_near(X, y, weights, offset, None)[0]

    fit_weighted = fit

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        if self.l1_ratio is None:
            return super().refits(X, y, weights, offset)
        theta = jax.lax.stop_gradient(self._fit_near(X, y, weights, offset, None)[1])
        return WarmRefits(self, X, y, weights, offset, theta)

    def _read_targets(self, y: Array, dtype: Any) -> tuple[Family, Array]:
        count = self.class_count(y)
        if count == 2:
            return Bernoulli(), (y[:, None] == 1).astype(dtype)
        return Softmax(count), (y[:, None] == np.arange(count, dtype=y.dtype)[None]).astype(dtype)


class Poisson(_LinearModelLearner):
    """Minimises `Σ (μ − y·log μ) + (alpha/2)·‖w‖²` for `μ = exp(xᵀw + b)`, and predicts the mean μ.

    `y` holds counts or rates of at least 0. `alpha`, `tol` and `max_iter` are as for `Logistic`.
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

    def input_flags(self, X: Array, y: Array) -> Flags:
        return super().input_flags(X, y).add(NEGATIVE_COUNT, y < 0)
