"""A learner that is given by its objective, and its fast path."""

from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.flatten_util import ravel_pytree

from jaxstab._contracts.inputs import Metadata, Points, Predicted, RowSets
from jaxstab._contracts.learner import (
    Doubles,
    Learner,
    Refits,
    Singles,
    Work,
    float_dtype,
    overrides,
    predict_rows,
)
from jaxstab._core.flags import Kind
from jaxstab._core.hyperparameters import COUNT, Constrained
from jaxstab._core.numerics import read_weights, unit_weights
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, not_none, row_count, take, undefined
from jaxstab._learners.removal import Removal, Shifts, chunk_width, fit_status
from jaxstab._learners.smooth_solver import Solution, minimize, probes, times
from jaxstab._runtime.device import cost_of
from jaxstab._runtime.linalg import tolerance

_CHORDS = 16
_SLIGHT = 0.25  # of the curvature
_TYPICAL_GRADIENTS, _TYPICAL_NEWTON_GRADIENTS = 5, 200


class MEstimator(Constrained, Learner):
    """A learner that minimises `Σ weight·row_loss + penalty` over any pytree of parameters.

    Define `init`, `row_loss`, `predict` and optionally `penalty`; or `objective`, if the loss is no sum over
    rows. Refits start at the full fit, and are differentiable in every float field and in the data.

    A fit is flagged, and its parameters are NaN, unless `max_iter` Newton steps reach an isolated minimum.
    If the objective shows itself not to be convex, the held-out predictions come from fits started at `init`.

    >>> class Robust(js.MEstimator):
    ...     def init(self, X, y):
    ...         return jnp.zeros(X.shape[1])
    ...
    ...     def row_loss(self, params, x, y):
    ...         return jnp.sqrt(1 + (x @ params - y) ** 2)
    ...
    ...     def predict(self, params, x):
    ...         return x @ params
    >>> js.fit(Robust(), [1, 2, 3, 4], [2, 4, 6, 100]).model.round(1)
    array([2.4])
    """

    max_iter: int = field(default=100, kw_only=True, repr=False)

    fit_metadata: ClassVar[tuple[str, ...]] = ("weights",)
    bad_fit = Kind(
        "not-converged",
        "The fit to all rows reached no isolated minimum",
        "An MEstimator fails unless it reaches an isolated minimum, where the objective is smooth and curves "
        "upwards in every direction: drop or penalise the parameters that the rows do not determine.",
    )

    _constraints: ClassVar = {"max_iter": COUNT}

    def __init_subclass__(cls, **options: Any) -> None:
        # The fast path calls `predict`, so a new one must not drop it.
        if cls.fit is MEstimator.fit and cls.converged is MEstimator.converged:
            cls.refits = cls.refits  # type: ignore[method-assign]
        super().__init_subclass__(**options)

    def init(self, X: PyTree, y: PyTree) -> PyTree:
        """The parameters that a fit starts from. They take the data's precision."""
        raise undefined(self, "init(self, X, y)")

    def row_loss(self, params: PyTree, x: PyTree, y: PyTree) -> Array:
        """One row's loss. It gets that row's `offset=` too, if `fit_metadata` lists "offset"."""
        raise undefined(self, "row_loss or objective")

    def penalty(self, params: PyTree) -> Array | float:
        """Optional: what is added to the summed loss."""
        return 0.0

    def objective(self, params: PyTree, X: PyTree, y: PyTree, weights: Array, **offset: Array) -> Array:
        """What is minimised, with any penalty. A row of weight 0 must count for nothing."""
        return weights @ self._row_losses(params, X, y, offset) + self.penalty(params)

    def _row_losses(self, params: PyTree, X: PyTree, y: PyTree, offset: Metadata) -> Array:
        losses = jax.vmap(lambda x, y, offset: self.row_loss(params, x, y, **offset))(X, y, offset)
        if losses.ndim != 1:
            name = type(self).__name__
            raise ValueError(f"{name}.row_loss must return one number; got shape {losses.shape[1:]}.")
        return losses

    def _model(self, params: PyTree, X: PyTree, weights: Array) -> PyTree:
        """What `predict` gets, from the parameters and the rows that they were fitted to."""
        return params

    def _minimize(self, X: PyTree, y: PyTree, weights: Array | None, offset: Array | None) -> "_Removal":
        n = row_count(X)
        dtype = float_dtype(X, y, self)
        weights = unit_weights(n, dtype) if weights is None else read_weights(self, weights, dtype)
        keywords = {} if offset is None else {"offset": offset}
        objective = _Objective(self, *jax.tree.map(jnp.asarray, (X, y, keywords)))
        fixed, fixed_weights = jax.lax.stop_gradient((objective, weights))
        start = fixed.start(fixed_weights, n)
        full = minimize(fixed, fixed_weights, start, jnp.int32(self.max_iter))
        width = chunk_width((n + len(start)) * start.dtype.itemsize)
        return _Removal(objective, weights, full, self.max_iter, width, n).differentiable()

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None, offset: Array | None = None) -> PyTree:
        """The parameters at the minimum that Newton's method finds from `init`."""
        removal = self._minimize(X, y, weights, offset)
        theta = jnp.where(removal.full.converged, removal.full.theta, jnp.nan)
        return removal.objective.model(theta, removal.weights)

    fit_weighted = fit

    def converged(self, model: PyTree) -> Array:
        return jnp.all(jnp.isfinite(ravel_pytree(model)[0]))

    def refits(
        self, X: PyTree, y: PyTree, weights: Array | None = None, offset: Array | None = None
    ) -> Refits:
        removal = self._minimize(X, y, weights, offset)
        theta, _, noise, _ = removal.full
        accuracy = jnp.asarray(tolerance(theta.dtype), theta.dtype)
        convex = jax.lax.stop_gradient(removal).looks_convex()
        return _Refits(self, X, y, evolve(removal, convex=convex, threshold=4 * noise, accuracy=accuracy))


class _Objective(Module):
    learner: MEstimator
    X: PyTree
    y: PyTree
    offset: Metadata = field(static=False)

    def _init(self, X: PyTree, y: PyTree, dtype: Any) -> tuple[Array, Any]:
        return ravel_pytree(jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), self.learner.init(X, y)))

    def params(self, theta: Array) -> PyTree:
        return self._init(self.X, self.y, theta.dtype)[1](theta)

    def model(self, theta: Array, weights: Array) -> PyTree:
        return self.learner._model(self.params(theta), self.X, weights)

    def start(self, weights: Array, size: int) -> Array:
        """`init` of `size` rows. It must not see those of weight 0, so the others are repeated if need be."""
        kept = jnp.nonzero(weights, size=size)[0]
        rows = kept[jnp.arange(size) % jnp.count_nonzero(weights)]
        return self._init(take(self.X, rows), take(self.y, rows), weights.dtype)[0]

    def value(self, theta: Array, weights: Array) -> Array:
        value = self.learner.objective(self.params(theta), self.X, self.y, weights, **self.offset)
        return jnp.asarray(value, theta.dtype)

    def gradient(self, thetas: Array, weights: Array) -> Array:
        # With the batch first, XLA:CPU transposes no data, and runs twice as fast.
        return jax.vmap(jax.grad(self.value))(thetas.T, weights.T).T

    def terms(self, theta: Array, weights: Array) -> Array:
        """The objective's finest parts that are known."""
        if overrides(self.learner, MEstimator.objective):
            return self.value(theta, weights)[None]
        params = self.params(theta)
        losses = self.learner._row_losses(params, self.X, self.y, self.offset)
        return jnp.append(weights * losses, self.learner.penalty(params))


class _Removal(Removal):
    """Newton starts at the full fit if the objective is `convex`, else at `init` of `size` rows."""

    size: int
    convex: Array | None = None

    def newton(self, weights: Array, start: Array) -> Solution:
        start = jnp.where(not_none(self.convex), self.full.theta, self.objective.start(weights, self.size))
        return minimize(self.objective, weights, start, jnp.int32(self.max_iter))

    def looks_convex(self) -> Array:
        """False if a term rises above a chord from the minimum, either to `init` or to a random point."""
        theta, root, *_ = self.full
        at_minimum = self.objective.terms(theta, self.weights)
        lengths = np.geomspace(2**-6, 2**4, _CHORDS, dtype=theta.dtype)[None]
        chords = times(root, probes(theta, _CHORDS)) * lengths * jnp.sqrt(jnp.sum(jnp.abs(at_minimum)))
        chords = jnp.column_stack([chords, self.objective.start(self.weights, self.size) - theta])

        def rises(chord: Array) -> Array:
            middle, end = (self.objective.terms(theta + share * chord, self.weights) for share in (0.5, 1))
            rounding = jnp.finfo(theta.dtype).eps ** 0.5 * (jnp.abs(middle) + jnp.mean(jnp.abs(at_minimum)))
            return jnp.any(middle > (at_minimum + end) / 2 + rounding)

        return ~jnp.any(jax.lax.map(rises, chords.T))


class _Refits(Refits):
    """An objective that is not convex may have several minima, and the full fit chose one by all rows.

    Its refits then start at `init`. Pairs that change the curvature only slightly still start at the full
    fit, if that start gave the same minimum without each row.
    """

    removal: _Removal

    def _shifts(self, removed: RowSets, is_slight: Any = False, alone: Shifts | None = None) -> Shifts:
        removal = evolve(self.removal, size=self.n - removed.sizes[0], updates=alone and alone.update)
        status = fit_status(removal.full.converged)
        return removal.without(removed.rows, status, removal.convex | is_slight, alone)

    def _predicted(self, found: Shifts, removed: RowSets, at: Points | None = None) -> Predicted:
        thetas = self.removal.full.theta[None] + found.shift
        models = jax.vmap(self.removal.objective.model)(thetas, self.removal.weights_without(removed.rows).T)
        return self.predictions_of(models, removed, at)._replace(status=found.status)

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        return self._predicted(self._shifts(removed), removed, at)

    def without_one(self, i: Array) -> Singles:
        removed = RowSets.of(i[:, None], self.n)
        found = self._shifts(removed)
        held_out, status, *_ = self._predicted(found, removed)
        _, root, noise, _ = self.removal.full
        # Whether Newton's method, from `init`, ended elsewhere than L-BFGS from the full fit.
        near = found.whitened.T
        allowed = times(jnp.abs(root), jnp.abs(near) / 100 + 100 * noise)
        strayed = (found.rate < 1) & jnp.any(jnp.abs(found.shift.T - times(root, near)) > allowed, axis=0)
        return Singles(held_out[:, 0], status, (found, strayed.astype(jnp.int32)))

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        alone, strayed = singles.state
        is_slight = ~jnp.any(strayed) & (alone.rate[i] + alone.rate[j] < _SLIGHT)
        # Where a few rows give a direction its curvature, any pair may push them to where it ends.
        least = jnp.where(jnp.max(alone.rate) < 1 / 3, 0, 0.5)
        alone = alone._replace(rate=jnp.maximum(alone.rate, least))
        removed = RowSets.of(jnp.stack([j, i], axis=1), self.n)
        held_out, status, *_ = self._predicted(self._shifts(removed, is_slight, alone), removed)
        return Doubles(held_out[:, 0], held_out[:, 1], status)

    def read_points(self, X: PyTree, sizes: tuple[int, ...]) -> Points:
        theta, *_, converged = self.removal.full
        fitted = predict_rows(self.learner, self.removal.objective.model(theta, self.removal.weights), X)
        return Points(X, fitted, fit_status(converged))

    def fitted(self) -> Array:
        return self.read_points(self.predict_inputs, ()).fitted

    def refit_cost(self, width: int) -> Work:
        removal = self.removal
        gradients = _TYPICAL_GRADIENTS * min(width, 5) if removal.has_hessian else _TYPICAL_NEWTON_GRADIENTS
        one = removal.full.theta[:, None], removal.weights[:, None]
        return removal.work(gradients * cost_of(_Objective.gradient, removal.objective, *one).flops, width)
