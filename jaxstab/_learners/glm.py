"""Logistic and Poisson regression, and their fast path."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets, split_offset
from jaxstab._contracts.learner import IMPRECISE, Doubles, Refits, Singles, Work, predict_rows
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
from jaxstab._learners.glm_families import Bernoulli, Counts, Family, Objective, Softmax, Subspace
from jaxstab._learners.glm_removal import LinearRemoval
from jaxstab._learners.glm_solver import is_large, minimize
from jaxstab._learners.lasso_solver import WarmRefits, fit_sparse, settle_intercepts
from jaxstab._learners.removal import Shifts, chunk_width, fit_status
from jaxstab._learners.ridge import centre
from jaxstab._runtime.compilation import XLA_FAST_COMPILE, XLA_FAST_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance, whiten

_TYPICAL_ROUNDS = 4
_TYPICAL_SET_ROUNDS = 30
_SETS_PER_PASS = 24  # so that the pairs of ten folds make two tiles


class SetRefits(Refits):
    """Refits without any sets of rows, which need no Hessian. `model` is the full fit.

    A row of the design is `(x − x_mean) @ basis`, followed by a 1 for an intercept.
    """

    learner: "_LinearModelLearner"
    model: LinearModel
    removal: LinearRemoval
    basis: Array
    span: Subspace | None

    @property
    def family(self) -> Family:
        return self.removal.objective.family

    def read_points(self, X: PyTree, sizes: tuple[int, ...]) -> Points:
        centred = split_offset(X)[0] - self.model.x_mean[None]
        design = jnp.pad(centred @ self.basis, ((0, 0), (0, int(self.learner.intercept))), constant_values=1)
        turning = None
        if self.span is not None:  # what each row's residual adds to each point's score
            turning = centred @ self.span.turned(self.X, jnp.eye(self.n, dtype=design.dtype))
        return Points(X, predict_rows(self.learner, self.model, X), self.model.status, (design, turning))

    def point_size(self, width: int) -> int:
        return 2 * len(self.removal.objective.penalty)

    def _moves(self, shifts: Array, rows: Array) -> Array:
        """What each shift adds to the scores of its own row."""
        design = self.removal.objective.design[rows]
        return self.family.expand(jnp.sum(design[..., None] * shifts.reshape(*design.shape, -1), axis=1))

    def _predictions(self, shifts: Array, rows: Array) -> Array:
        return self.family.predict(self.removal.scores[rows] + self._moves(shifts, rows))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        removal = self.removal
        objective = removal.objective
        if removed.width > 2 or not removal.has_hessian:  # one pass over X serves the whole tile
            removal = evolve(removal, width=len(removed.rows))
        shifts, status, *_ = removal.without(removed.rows, self.model.status)
        held_out = jax.vmap(self._predictions, (None, 1), 1)(shifts, removed.indices)
        if at is None:
            return Predicted(held_out, status)
        design, turning = at.shared
        moves = jnp.einsum("mp,pkf->fmk", design, objective.coefficients(shifts.T))
        if turning is not None:
            scores = removal.scores[..., None] + objective.moves(shifts.T)
            residuals = objective.residuals(scores, removal.weights_without(removed.rows))
            moves += jnp.einsum("mn,nkf->fmk", turning, residuals - removal.residuals[..., None])
        return Predicted(held_out, status, *self.family.moved(at.fitted[None], moves))

    def fitted(self) -> Array:
        return self.family.predict(self.removal.scores)

    def refit_cost(self, width: int) -> Work:
        targets = self.removal.objective.targets
        flops = _TYPICAL_SET_ROUNDS * targets.size * (4 * len(self.removal.objective.penalty) + 32)
        tile = tile_size(targets.size * targets.dtype.itemsize, max(self.removal.width, _SETS_PER_PASS))
        return Work(tile, tile, flops, options=XLA_FAST_COMPILE)


class LinearModelRefits(SetRefits):
    """Refits with the Hessian, which for one row or two take a few rounds."""

    changes = True

    def without_one(self, i: Array) -> Singles:
        found = self.removal.without(i[:, None], self.model.status)
        return Singles(self._predictions(found.shift, i), found.status, found)

    def pair_shifts(self, singles: Singles, i: Array, j: Array) -> Shifts:
        # Removing more rows never restores a minimum.
        status = singles.status[i] | singles.status[j]
        return self.removal.without(jnp.stack([i, j], axis=1), status, alone=singles.state)

    def predictions_and_changes(self, singles: Singles, i: Array, j: Array) -> tuple[Doubles, Doubles]:
        """A Poisson mean may fall by more orders of magnitude than its change has digits."""
        shifts, status, *_ = self.pair_shifts(singles, i, j)
        on_j, on_i = (
            self.family.moved(singles.prediction[k], self._moves(shifts - singles.state.shift[k], k))
            for k in (j, i)
        )
        return Doubles(on_j[0], on_i[0], status), Doubles(on_j[1], on_i[1], status)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        return self.predictions_and_changes(singles, i, j)[1]

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        objective = self.removal.objective
        shifts = objective.coefficients(singles.state.shift[i].T)
        scores = self.removal.scores[rows][None] + jnp.einsum("np,pki->ink", objective.design[rows], shifts)
        return self.family.predict(jnp.where(singles.status[i][:, None, None] == 0, scores, jnp.nan))

    def refit_cost(self, width: int) -> Work:
        if width > 2:
            return super().refit_cost(width)
        objective = self.removal.objective
        size = len(self.removal.full.theta)
        flops = _TYPICAL_ROUNDS * (objective.targets.size * (4 * len(objective.penalty) + 8) + 2 * size**2)
        return self.removal.work(flops, width, options=XLA_FAST_LEVEL_1)

    def rounding(self) -> Array | None:
        """What the solver's tolerance and rounding leave in a logit."""
        if self.learner.output != "logits":
            return None
        removal = jax.lax.stop_gradient(self.removal)
        size = jnp.clip(jnp.max(jnp.abs(removal.scores)), int(self.learner.intercept), 1)
        unsolved = not_none(removal.threshold) * not_none(removal.reach)
        return jnp.minimum(unsolved, 1e-6) + tie_width(size.dtype) * size


NEGATIVE_COUNT = Kind(
    "negative-count",
    "y is negative in {rows}, but Poisson needs counts or rates of at least 0",
    "Correct them, or use Ridge.",
)


def _coefficients(X: Array, alpha: Array) -> int:
    """The coefficients of one output, less the intercept. A wide table's lie in a `Subspace`."""
    return min(X.shape[1], len(X) * (1 + alpha.ndim))


@cached_jit.static("intercept", "max_iter")
def _solve(
    family: Family,
    alpha: Array,
    X: Array,
    targets: Array,
    weights: Array | None,
    offset: Array | None,
    intercept: bool,
    max_iter: int,
) -> tuple[LinearModel, LinearRemoval, Array, Subspace | None]:
    """Fit in coordinates that make the columns orthonormal. No fit depends on them, so they are constants."""
    # Rows of weight 0 stay in the design, since refits predict on them.
    kept = None if weights is None else (weights > 0).astype(X.dtype)
    every_row, x_mean = centre(X, kept, intercept, mask=False)
    centred = every_row if kept is None else kept[:, None] * every_row
    if weights is None:
        weights = unit_weights(len(X), X.dtype)
    else:  # tolerances and coordinates must not depend on the weights' unit
        unit = jax.lax.stop_gradient(jnp.mean(weights, where=weights > 0))
        alpha, weights = alpha / unit, weights / unit
    span = Subspace.of(centred, alpha) if _coefficients(X, alpha) < X.shape[1] else None
    if span is None:
        basis, error, dropped = whiten(*jax.lax.stop_gradient((centred, alpha, x_mean)))
    else:
        scaled = centred * span.scale
        # Rounding in the rotation is relative to whole rows, not to each column.
        offsets = jnp.sqrt(jnp.sum(scaled**2) / len(X) + jnp.sum((x_mean[None] * span.scale) ** 2))
        basis, error, dropped = whiten(*jax.lax.stop_gradient((scaled @ span.basis, span.penalty, offsets)))
        basis = span.scale.T * (span.basis @ basis)
    design = every_row @ basis
    penalty = (alpha.reshape(-1, 1) * basis).T @ basis + jnp.diag(dropped.astype(X.dtype))
    level: Any = jnp.zeros(targets.shape[1], X.dtype)
    if intercept:
        design = jnp.pad(design, ((0, 0), (0, 1)), constant_values=1)
        penalty = jnp.pad(penalty, (0, 1))
        family, level = family.around(weights @ targets / jnp.sum(weights))
        if offset is not None:
            typical = jax.lax.stop_gradient(family.typical_offset(offset, weights[:, None]))
            offset = offset - typical[None]
            level = level - typical

    objective = Objective(family, design, design.T, penalty, targets, offset)
    full = minimize(objective, weights, max_iter)
    width = chunk_width((targets.size + len(penalty) * targets.shape[1] ** 2) * X.dtype.itemsize)
    removal = LinearRemoval(objective, weights, full, max_iter, width, alpha).differentiable()
    theta = objective.coefficients(removal.full.theta)
    coef = basis @ theta[: basis.shape[1]]
    if span is not None:
        coef += span.turned(centred, removal.residuals)
    if intercept:
        level += theta[-1]
    if targets.shape[1] == 1:
        coef, level = coef[:, 0], level[0]
    converged = full.converged & jnp.all(alpha >= 0) & jnp.all((targets >= 0) | (weights[:, None] == 0))
    status = fit_status(converged, jnp.where(error < tolerance(X.dtype), 0, IMPRECISE))
    return LinearModel(coef, x_mean, level, status), removal, basis, span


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

    def _read(self, X: Array, y: Array, weights: Array | None, offset: Array | None) -> tuple:
        """The family, X, the targets, the rows' weights, and the offset in the targets' shape."""
        name = type(self).__name__
        if getattr(y, "ndim", 1) != 1:
            raise ValueError(f"{name} needs one value of y for each row; y has shape {y.shape}.")
        X, used = self._read_table(X, y, weights)
        if weights is None:
            self.require_targets(y)
        family, targets = self._read_targets(y, X.dtype)
        if offset is not None:
            is_by_class = targets.shape[1] > 1
            if jnp.shape(offset) != (targets.shape if is_by_class else y.shape):
                each = "row and class" if is_by_class else "row"
                raise ValueError(
                    f"{name} needs one offset for each {each}; a row's has shape {jnp.shape(offset)[1:]}."
                )
            offset = jnp.asarray(offset, X.dtype).reshape(targets.shape)
        return family, X, targets, used, offset

    def _fit(self, X: Array, y: Array, weights: Array | None, offset: Array | None) -> tuple:
        family, X, targets, weights, offset = self._read(X, y, weights, offset)
        alpha = self._penalty(X)
        columns = _coefficients(X, alpha) + self.intercept
        size = columns * targets.shape[1]
        entries = 6.0 * size**2 + 3.0 * targets.size * size
        if is_large(len(X), columns, targets.shape[1]):
            entries = 2.0 * size * columns + 6.0 * (columns**2 + X.size + targets.size)
        what = f"{type(self).__name__} with {size:,} coefficients"
        Device.current().require_room(what, entries * X.dtype.itemsize, "Use fewer columns or rows.")
        return _solve(family, alpha, X, targets, weights, offset, self.intercept, self.max_iter)

    def fit(
        self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None
    ) -> LinearModel:
        return self._fit(X, y, weights, offset)[0]

    fit_weighted = fit

    def predict(self, model: LinearModel, x: Array, offset: Array | None = None) -> Array:
        level = model.level if offset is None else model.level + offset
        if self.output == "logits":
            return linear_scores(x - model.x_mean, model.coef, level, self.intercept)
        return jnp.exp((x - model.x_mean) @ model.coef + level)

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        model, removal, basis, span = self._fit(X, y, weights, offset)
        class_weight = getattr(self, "class_weight", None)
        if class_weight == BALANCED:
            dtype = removal.weights.dtype
            own = jnp.ones(len(y), dtype) if weights is None else jnp.asarray(weights, dtype)
            removal = evolve(removal, balance=Balance(self._one_hot(y, dtype), own))
        # Without the labels' names, the refits compile once for every way of writing them.
        is_anonymous = self.classes is not None and not isinstance(class_weight, tuple)
        learner = evolve(self, classes=self.class_count(y)) if is_anonymous else self
        if not removal.has_hessian:
            return SetRefits(learner, X, y, model, removal, basis, span)
        removal = removal.prepared(jnp.asarray(X, basis.dtype) - model.x_mean[None], self.tol)
        return LinearModelRefits(learner, X, y, model, removal, basis, span)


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
        family, X, targets, weights, offset = self._read(X, y, weights, offset)
        offset = jnp.zeros_like(targets) if offset is None else offset
        weights = unit_weights(len(X), X.dtype) if weights is None else weights
        fit = fit_sparse(self, family, X, targets, weights, offset, near)
        fit = settle_intercepts(fit) if self.intercept else fit
        coef, level = (fit.coef, fit.level) if targets.shape[1] > 1 else (fit.coef[:, 0], fit.level[0])
        return LinearModel(coef, fit.x_mean, level, fit.status), fit.theta

    def _fit(self, X: Array, y: Array, weights: Array | None, offset: Array | None) -> tuple:
        if self.l1_ratio is None:
            return super()._fit(X, y, weights, offset)
        return self._fit_near(X, y, weights, offset, None)

    def refits(self, X: Array, y: Array, weights: Array | None = None, offset: Array | None = None) -> Refits:
        if self.l1_ratio is None:
            return super().refits(X, y, weights, offset)
        theta = jax.lax.stop_gradient(self._fit(X, y, weights, offset)[1])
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
        if is_concrete(y) and len(rows := np.flatnonzero(np.asarray(y) < 0)):
            raise RowsError(f"{NEGATIVE_COUNT.cause}. {NEGATIVE_COUNT.remedy}", rows)

    def _read_targets(self, y: Array, dtype: Any) -> tuple[Family, Array]:
        return Counts(jnp.ones((), dtype)), y[:, None].astype(dtype)

    def input_flags(self, X: Array, y: Array) -> Flags:
        return super().input_flags(X, y).add(NEGATIVE_COUNT, y < 0)
