"""What a generalised linear model adds to `Removal`.

Its gradient is summed from changes, which keeps a small shift's digits. The curvature that one row or two
take with them is known, so no iteration has to measure it. Other sets of rows go to `descend`.
"""

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import RowSets
from jaxstab._core.numerics import expand_to
from jaxstab._core.pytree import Array, evolve, not_none
from jaxstab._learners.base import Balance
from jaxstab._learners.glm_solver import FINE, Solution, descend, newton
from jaxstab._learners.removal import Removal
from jaxstab._learners.smooth_solver import Operator
from jaxstab._runtime.linalg import inverse_cholesky, tolerance

# However flat the objective, refits also go on until their scores are within about this many times `tol`.
_SCORE_TOLERANCE = 100


def _weighted(weights: Array, values: Array) -> Array:
    """Along the first axis. A weight of 0 cancels even an overflow."""
    weights = expand_to(weights, values)
    return jnp.where(weights > 0, weights * values, 0)


class LinearRemoval(Removal):
    """With a `balance`, each refit scales the weights by class."""

    alpha: Array
    balance: Balance | None = None
    reach: Array | None = None  # the most that a score moves for a whitened shift of norm 1

    @property
    def scores(self) -> Array:
        return self.objective.scores(self.full.theta)

    @property
    def residuals(self) -> Array:
        return self.objective.residuals(self.scores, self.weights)

    def prepared(self, centred: Array, tol: float) -> "LinearRemoval":
        """For refits without one row or two, which stop once no entry of their gradient is above `tol`.

        A column of `centred` whose spread is above 1 is measured in units of that spread.
        """
        fixed, squares = jax.lax.stop_gradient((self, jnp.where(self.weights[:, None] > 0, centred**2, 0)))
        objective = fixed.objective
        theta, root, condition, _ = fixed.full
        roots = _weighted(jnp.sqrt(fixed.weights), objective.family.curvature_root(fixed.scores))
        whitened = jnp.tensordot(objective.design, root.reshape(len(objective.penalty), -1, len(root)), 1)
        reach = jnp.sqrt(jnp.max(jnp.sum(whitened**2, axis=(1, 2))))

        # Each row adds `partᵀ part` to the whitened Hessian, and Woodbury's identity takes it away.
        parts = roots @ whitened
        outputs = roots.shape[1]
        kept = jnp.eye(outputs, dtype=theta.dtype)[None] - parts @ parts.mT
        gains = jax.lax.rsqrt(kept) if outputs == 1 else jax.vmap(inverse_cholesky)(kept)

        curvature = jnp.sum(roots**2, axis=(1, 2))
        diagonal = (curvature @ squares + fixed.alpha) / jnp.maximum(jnp.mean(squares, axis=0), 1)
        steepness = jnp.sqrt(jnp.maximum(jnp.max(diagonal), jnp.sum(curvature)))
        return evolve(
            self,
            threshold=tol / jnp.maximum(steepness, reach / _SCORE_TOLERANCE),
            accuracy=jnp.finfo(theta.dtype).eps * (64 + 8 * jnp.sqrt(condition)),
            updates=gains @ parts,
            reach=reach,
        )

    def _class_growth(self, removed: Array) -> Array:
        """With a `balance`: the relative change in each class's weight, of shape (classes, refits)."""
        return not_none(self.balance).growth(RowSets.of(removed, len(self.weights)).kept.T)

    def weights_without(self, removed: Array) -> Array:
        weights = super().weights_without(removed)
        if self.balance is None:
            return weights
        return weights * (1 + self.balance.members @ self._class_growth(removed))

    def gradients(self, shifts: Array, removed: Array) -> Array:
        """The full fit's gradient is zero, so only changes are summed."""
        objective = self.objective
        residuals = self.residuals
        changes = objective.family.residual_change(self.scores[..., None], objective.moves(shifts))
        changes = _weighted(self.weights, changes)
        if self.balance is not None:
            growth = self.balance.members @ self._class_growth(removed)
            changes += growth[:, None] * (changes + residuals[..., None])
        # With several classes, a scatter is twice as fast as a mask.
        refit = jnp.arange(len(removed), dtype=removed.dtype)[:, None]
        lost = -jnp.take(residuals, removed, axis=0, mode="clip")
        changes = jnp.asarray(changes).at[removed, :, refit].set(lost, mode="drop")
        return objective.gradient_from(changes, shifts)

    def newton(self, weights: Array, start: Array) -> Solution:
        return newton(self.objective, weights, start, jnp.int32(self.max_iter))

    def inverse_hessian(self, removed: Array) -> Operator:
        return super().inverse_hessian(removed) if self.has_hessian else self.full.root

    def certify(self, removed: Array, shifts: Array, size: Array, guess: tuple, wanted: Array) -> tuple:
        """Whether a small gradient proves a minimum close by, and not just a flat region far out.

        The curvature has shrunk by at most the exponential of the scores' largest move, which bounds how far
        a Newton step would move any score. If that is well below 1, a minimum lies about that near (Bach,
        Self-concordant analysis for logistic regression, Electron. J. Stat. 2010).
        """
        eps = float(jnp.finfo(size.dtype).eps)
        first, second = jnp.split(self.row_updates(removed), 2)
        # The true inverse Hessian is at most the preconditioner over the slack.
        slack = 1 - jnp.sqrt(jnp.sum(jnp.sum(first[:, None] * second[None], axis=2) ** 2, axis=(0, 1)))[None]
        inflation = 1 + jnp.sum(first**2 + second**2, axis=(0, 1))[None]
        if self.balance is not None:
            inflation /= 1 + jnp.min(self._class_growth(removed), axis=0, initial=0, keepdims=True)
        moves = jnp.max(jnp.abs(self.objective.moves(self.full.root @ shifts)), axis=(0, 1))[None]
        # A gradient that happens to round to zero proves no more than one at the rounding level.
        step = (size * not_none(self.reach) + eps * moves) * jnp.sqrt(inflation)
        is_near = step * jnp.exp(self.objective.family.volatility * moves) < eps**0.2 * slack
        is_resolved = inflation * self.full.condition * eps < 0.01 * slack
        return jnp.where(is_near & is_resolved, jnp.zeros_like(size), jnp.inf), None

    def iterate(self, removed: Array, start: Array, rate: Array, wanted: Array) -> tuple:
        if self.has_hessian and removed.shape[1] == 2:
            return super().iterate(removed, start, rate, wanted)
        limit = FINE
        most = self.max_iter
        if self.has_hessian:
            most = min(most, 10)
            # Without a penalty, Newton's method is the surer judge of whether the minimum is unique.
            wanted &= jnp.all(self.alpha > 0)
        elif removed.shape[1] > 2:
            # Many rows move the scores far, so fewer digits will do.
            limit = tolerance(start.dtype) / 4
        full = jnp.repeat(self.full.theta[:, None], len(removed), axis=1)
        weights = self.weights_without(removed)
        inverse = self.inverse_hessian(removed)
        found, solved = descend(self.objective, weights, full, inverse, limit, most, wanted[None])
        return jnp.where(solved[None], found - full, 0).T, start, jnp.where(solved, 0, jnp.inf), None

    def rescue(self, removed: Array, shifts: Array, pending: Array) -> tuple[Array, Array]:
        return super().rescue(removed, shifts, pending) if self.has_hessian else (shifts, pending)
