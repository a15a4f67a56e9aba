"""How far a generalised linear model's coefficients shift when rows are removed.

A batch of refits shares the design, so each round is two matrix products. For one row or two, the full fit's
inverse Hessian, corrected for them, preconditions L-BFGS; other sets go to `descend`. Damped Newton takes
over whatever those leave. A shift is a flattened θ; `removed` has the shape (refits, rows).
"""

import functools

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import RowSets
from jaxstab._core.numerics import expand_to
from jaxstab._core.pytree import Array, Module, PyTree, evolve, not_none
from jaxstab._learners.base import Balance, in_chunks
from jaxstab._learners.glm_families import Objective
from jaxstab._learners.glm_solver import (
    FINE,
    ClassBlocks,
    Operator,
    Solution,
    conjugate_gradients,
    descend,
    implicit_tangent,
    newton,
    quasi_newton,
)
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import inverse_cholesky, tolerance

_QUASI_NEWTON_ROUNDS = 30
_GPU_NEWTON_BATCH = 64
_DIFFERENTIATED = ("objective", "theta", "weights", "balance")


def weighted(weights: Array | None, values: Array) -> Array:
    """Along the first axis. A weight of 0 cancels even an overflow."""
    if weights is None:
        return values
    weights = expand_to(weights, values)
    return jnp.where(weights > 0, weights * values, 0)


def curvature_roots(objective: Objective, theta: Array, weights: Array | None) -> Array:
    """`curvature_root` of each row's weighted loss. It is not to be differentiated."""
    roots = objective.family.curvature_root(objective.scores(theta))
    return weighted(None if weights is None else jnp.sqrt(weights), roots)


class Geometry(Module):
    """The curvature at the full fit, which steers the iterations and is never differentiated.

    Without row i, the inverse Hessian at the same point is `inverse + updates[i]ᵀ updates[i]`.
    """

    inverse: Array
    updates: Array  # (rows, outputs, θ)
    roots: Array  # (rows, outputs, free outputs): with a row of the design, the Hessian times `updates`
    inflation: Array  # (rows,): the update is at most this times `inverse`
    reach: Array  # the most that a score moves for a shift of norm 1
    condition: Array

    @classmethod
    def at(cls, objective: Objective, solution: Solution, weights: Array | None) -> "Geometry":
        objective, (theta, inverse, condition, _), weights = jax.lax.stop_gradient(
            (objective, solution, weights)
        )
        design, roots = objective.design, curvature_roots(objective, theta, weights)
        solved = jnp.tensordot(design, inverse.reshape(theta.shape * 2), 1)
        variances = jnp.sum(solved * design[:, None, :, None], axis=2)
        outputs = roots.shape[1]
        kept = jnp.eye(outputs, dtype=theta.dtype)[None] - roots @ variances @ roots.mT
        gains = jax.lax.rsqrt(kept) if outputs == 1 else jax.vmap(inverse_cholesky)(kept)
        inflation = jnp.sum(gains**2, axis=(1, 2)) - outputs
        usable = inflation * condition < 0.01 / jnp.finfo(theta.dtype).eps
        roots = jnp.where(usable[:, None, None], gains @ roots, 0)
        updates = roots @ solved.reshape(len(design), theta.shape[1], -1)
        reach = jnp.sqrt(jnp.max(jnp.trace(variances, axis1=1, axis2=2)))
        return cls(inverse, updates, roots, jnp.where(usable, inflation, jnp.inf), reach, condition)

    def preconditioner(self, removed: Array) -> Operator:
        """Adds the rows' updates, leaving out their coupling."""
        updates = jnp.moveaxis(self.updates[removed].reshape(len(removed), -1, len(self.inverse)), 0, -1)

        def precondition(vectors: Array) -> Array:
            shares = jnp.sum(updates * vectors[None], axis=1, keepdims=True)
            return self.inverse @ vectors + sum(updates[k] * shares[k] for k in range(len(updates)))

        return precondition

    def slack(self, design: Array, removed: Array) -> Array:
        """One minus the coupling. The true inverse Hessian is at most the preconditioner over this."""
        if removed.shape[1] == 1:
            return jnp.ones(len(removed), design.dtype)
        i, j = removed.T
        rows = (design[j][:, None, :, None] * self.roots[j][:, :, None]).reshape(self.updates[i].shape)
        coupling = jnp.sum(self.updates[i][:, :, None] * rows[:, None], axis=-1)
        return 1 - jnp.sqrt(jnp.sum(coupling**2, axis=(1, 2)))


def _is_kept(n: int, removed: Array) -> Array:
    """Of shape (rows, 1, refits)."""
    if removed.shape[1] > 2:
        return RowSets.of(removed, n).kept.T[:, None]
    rows = jnp.arange(n, dtype=removed.dtype)[:, None, None]
    return functools.reduce(jnp.logical_and, [rows != column[None, None] for column in removed.T])


class Removal(Module):
    """The full fit `theta` of an objective, and what it takes to refit it. `width` refits run at once.

    `weights` are those of the full fit. With a `balance`, each refit scales them by class.
    """

    objective: Objective
    theta: Array
    inverse: Array | ClassBlocks
    max_iter: int
    width: int
    weights: Array | None
    balance: Balance | None
    geometry: Geometry | None = None  # for `shifts`

    def residuals(self) -> Array:
        """Each row's weighted residual at the full fit."""
        objective = self.objective
        return weighted(
            self.weights, objective.family.residual(objective.scores(self.theta), objective.targets)
        )

    def class_growth(self, removed: Array) -> Array:
        """With a `balance`: the relative change in each class's weight, of shape (classes, refits)."""
        return not_none(self.balance).growth(_is_kept(len(self.objective.design), removed)[:, 0])

    def _growth(self, removed: Array) -> Array:
        """The same for each row, of shape (rows, 1, refits)."""
        return (not_none(self.balance).members @ self.class_growth(removed))[:, None]

    def weights_without(self, removed: Array) -> Array:
        """Of shape (rows, 1, refits)."""
        weights = _is_kept(len(self.objective.design), removed).astype(self.theta.dtype)
        weights = weights if self.weights is None else weights * self.weights[:, None, None]
        return weights if self.balance is None else weights * (1 + self._growth(removed))

    def shifts(self, removed: Array, start: Array, threshold: Array, wanted: Array) -> tuple[Array, Array]:
        """The shifts, and whether each converged. Those not `wanted` are not tried.

        `threshold` limits the gradient's norm in the metric of the inverse Hessian.
        """
        fixed, start, threshold = jax.lax.stop_gradient((self, start, threshold))
        threshold = jnp.where(wanted, threshold, jnp.inf)
        shifts, solved = in_chunks(fixed._iterate, self.width, removed, start, threshold)
        shifts, solved = fixed._rescue(removed, shifts, solved & wanted, wanted & ~solved)
        return _differentiable(self, removed, jnp.where(solved[:, None], shifts, 0), solved), solved

    def any_shifts(self, removed: Array, wanted: Array, is_penalised: Array) -> tuple[Array, Array]:
        """`shifts` for sets of any size, padded with the number of rows."""
        plain = evolve(self, geometry=None)
        fixed = jax.lax.stop_gradient(plain)
        start = jnp.repeat(fixed.theta[..., None], len(removed), axis=-1)
        problem = (fixed.objective, fixed.weights_without(removed), start, fixed.inverse)
        has_hessian = self.geometry is not None
        if has_hessian:
            # Without a penalty, Newton's method is the surer judge of whether the minimum is unique.
            found, solved = descend(*problem, FINE, min(self.max_iter, 10), wanted & is_penalised)
        else:
            # Many rows move the scores far, so fewer digits will do.
            limit = tolerance(start.dtype) / 4 if removed.shape[1] > 2 else FINE
            found, solved = descend(*problem, limit, self.max_iter, wanted)
        shifts = jnp.where(solved[None, None], found - start, 0).reshape(-1, len(removed)).T
        if has_hessian:
            shifts, solved = fixed._rescue(removed, shifts, solved, ~solved & wanted)
        return _differentiable(plain, removed, jnp.where(solved[:, None], shifts, 0), solved), solved

    def unflatten(self, shifts: Array) -> Array:
        return shifts.reshape(*self.theta.shape, -1)

    def _iterate(self, removed: Array, start: Array, threshold: Array) -> tuple[Array, Array]:
        objective, geometry, family = self.objective, not_none(self.geometry), self.objective.family
        scores = objective.scores(self.theta)[..., None]
        residuals, growth = self.residuals(), None if self.balance is None else self._growth(removed)
        lost = -residuals[removed]
        refit = jnp.arange(len(removed), dtype=removed.dtype)[:, None]

        # The full fit's gradient is zero, so only changes are summed, and a small shift keeps its digits.
        def gradient(shifts: Array) -> Array:
            shifts = self.unflatten(shifts)
            changes = weighted(self.weights, family.residual_change(scores, objective.moves(shifts)))
            if growth is not None:
                changes += growth * (changes + residuals[..., None])
            changes = jnp.asarray(changes).at[removed, :, refit].set(lost, mode="promise_in_bounds")
            total = objective.loss_gradient(changes) + objective.penalty_gradient(shifts)
            return total.reshape(-1, len(removed))

        rounds = min(self.max_iter, _QUASI_NEWTON_ROUNDS)
        shifts, (norm,) = quasi_newton(
            gradient, geometry.preconditioner(removed), start.T, threshold[None], rounds
        )
        solved = (norm <= threshold) & self._is_near_minimum(removed, shifts, norm)
        return jnp.where((norm <= 1e3 * threshold)[:, None], shifts.T, 0), solved

    def _is_near_minimum(self, removed: Array, shifts: Array, norm: Array) -> Array:
        """Whether a small gradient proves a minimum close by, and not just a flat region far out.

        The curvature has shrunk by at most the exponential of the scores' largest move, which bounds how far
        a Newton step would move any score. If that is well below 1, a minimum lies about that near (Bach,
        Self-concordant analysis for logistic regression, Electron. J. Stat. 2010).
        """
        objective, geometry = self.objective, not_none(self.geometry)
        eps, slack = float(jnp.finfo(norm.dtype).eps), geometry.slack(objective.design, removed)
        inflation = 1 + jnp.sum(geometry.inflation[removed], axis=1)
        if self.balance is not None:
            inflation /= 1 + jnp.min(self.class_growth(removed), axis=0, initial=0)

        def is_near(moves: Array) -> Array:
            # A gradient that happens to round to zero proves no more than one at the rounding level.
            step = (norm * geometry.reach + eps * moves) * jnp.sqrt(inflation)
            return step * jnp.exp(objective.family.volatility * moves) < eps**0.2 * slack

        # A row of the design has a squared norm of at most 2, which usually saves looking at the scores.
        surely = is_near(jnp.sqrt(2 * jnp.sum(shifts**2, axis=0)))
        near = jax.lax.cond(
            jnp.all(surely),
            lambda: surely,
            lambda: is_near(jnp.max(jnp.abs(objective.moves(self.unflatten(shifts))), axis=(0, 1))),
        )
        return near & (inflation * geometry.condition * eps < 0.01 * slack)

    def _rescue(
        self, removed: Array, shifts: jax.Array, solved: jax.Array, pending: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """Damped Newton for the `pending` refits."""
        width = max(1, min(len(removed), _GPU_NEWTON_BATCH, self.width // self.theta.size))
        if Device.current().is_cpu:
            width = 1

        def refit(rows: Array, shift: Array) -> tuple[Array, Array]:
            weights = self.weights_without(rows[None])[..., 0]
            start = self.theta + shift.reshape(self.theta.shape)
            solution = newton(self.objective, weights, start, jnp.int32(self.max_iter))
            return (solution.theta - self.theta).ravel(), solution.converged

        def rescue(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            shifts, solved, pending = state
            if width == 1:
                k = jnp.argmax(pending)
                shift, converged = refit(removed[k], shifts[k])
            else:
                k = jax.lax.top_k(pending.astype(jnp.float32), width)[1]
                k = jnp.where(pending[k], k, k[0])
                shift, converged = jax.vmap(refit)(removed[k], shifts[k])
            return shifts.at[k].set(shift), solved.at[k].set(converged), pending.at[k].set(False)

        return jax.lax.while_loop(lambda state: jnp.any(state[2]), rescue, (shifts, solved, pending))[:2]


@jax.custom_jvp
def _differentiable(removal: Removal, removed: Array, shifts: Array, solved: Array) -> Array:
    return shifts


@_differentiable.defjvp
@jax.default_matmul_precision("highest")
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (removal, removed, _, solved), moved = primals, tangents[0]
    shifts = _differentiable(*primals)

    # The checkpoint keeps one chunk's scores alive at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(removed: Array, shifts: Array, solved: Array) -> Array:
        geometry = removal.geometry
        precondition = removal.inverse.__matmul__ if geometry is None else geometry.preconditioner(removed)

        def gradient(shifts: Array, fields: dict[str, PyTree]) -> Array:
            fit = evolve(removal, **fields)
            at = fit.theta[..., None] + fit.unflatten(shifts)
            return fit.objective.gradient(at, fit.weights_without(removed)).reshape(shifts.shape)

        def solve(product: Operator, b: Array) -> Array:
            # A failed refit has no derivative, but spoils only the results that use it.
            found = conjugate_gradients(product, precondition, jnp.where(solved[None], b, 0))
            return jnp.where(solved[None] | (b == 0), found, jnp.nan)

        inputs, moves = ({name: getattr(each, name) for name in _DIFFERENTIATED} for each in (removal, moved))
        return implicit_tangent(gradient, shifts.T, (inputs,), (moves,), solve).T

    return shifts, in_chunks(tangent, removal.width, removed, shifts, solved)
