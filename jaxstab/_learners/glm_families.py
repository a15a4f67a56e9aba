"""The objectives of generalised linear models.

Scores and targets have the shape (rows, outputs, ...), where further axes run over refits.
"""

import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import expand_to, safe_divide
from jaxstab._core.pytree import Array, Module, Numeric
from jaxstab._runtime.linalg import one_at_a_time


def _exponentials(x: Array) -> tuple[Array, Array]:
    """`exp(x)` and `expm1(x)`, for little more than the price of the first."""
    series: float | Array = 1 / math.factorial(7)
    for order in range(6, 0, -1):
        series = 1 / math.factorial(order) + x * series
    grown = jnp.exp(x)
    return grown, jnp.where(jnp.abs(x) < (1 / 32 if x.dtype == jnp.float64 else 1 / 4), x * series, grown - 1)


class Family(Module):
    # When no score moves by more than t, no curvature changes by more than a factor of exp(volatility·t).
    volatility: ClassVar[float] = 1.0

    def residual(self, scores: Array, targets: Array) -> Array:
        """The loss's derivative in the scores, with all its digits even where it is tiny."""
        raise NotImplementedError

    def residual_change(self, scores: Array, move: Array) -> jax.Array:
        """How the residual changes when the scores move, without cancellation."""
        raise NotImplementedError

    def curvature_root(self, scores: Array) -> Array:
        """F of shape (rows, outputs, free outputs), where `FᵀF` is a row's second derivative."""
        raise NotImplementedError

    def bend(self, scores: Array, move: Array) -> Array:
        """Each row's second derivative along `move`, of shape (rows, 1, ...)."""
        return (self.curvature_root(scores)[..., 0] * move) ** 2

    def gaps(self, scores: Array, values: Array) -> Array:
        """The part of `values`, which are scores or their moves, that the loss depends on."""
        return values

    def around(self, mean_target: Array) -> tuple["Family", Numeric]:
        """The family whose scores are measured from a good start for the intercept, and that start."""
        return self, 0

    def typical_offset(self, offset: Array, weights: Array) -> Array:
        """What an intercept should take over from the offsets, for that start to be good."""
        return jnp.sum(weights * offset, axis=0) / jnp.sum(weights)

    def predict(self, scores: Array) -> Array:
        """The learner's output, from scores along the last axis."""
        return scores[..., 0]

    def moved(self, prediction: Array, move: Array) -> tuple[Array, Array]:
        """A prediction after its scores move, and its change. Neither is computed from the other."""
        return prediction + self.predict(move), self.predict(move)

    def expand(self, free: Array) -> Array:
        """Along axis 1, from the free outputs to all of them."""
        return free

    def contract(self, full: Array) -> Array:
        """The transpose of `expand`."""
        return full


class Bernoulli(Family):
    def residual(self, scores: Array, targets: Array) -> Array:
        sign = 1 - 2 * targets
        return sign * jax.nn.sigmoid(sign * scores)

    def residual_change(self, scores: Array, move: Array) -> jax.Array:
        p, q = jax.nn.sigmoid(scores), jax.nn.sigmoid(-scores)
        grown, growth = _exponentials(move)
        return p * q * growth / (q + p * grown)

    def curvature_root(self, scores: Array) -> Array:
        return (0.5 / jnp.cosh(scores / 2))[..., None]


class Counts(Family):
    """The mean is `unit·exp(score)`. The rounding of a large score would blur a large count."""

    unit: jax.Array

    def residual(self, scores: Array, targets: Array) -> Array:
        return self.unit * jnp.exp(scores) - targets

    def residual_change(self, scores: Array, move: Array) -> jax.Array:
        return self.unit * jnp.exp(scores) * _exponentials(move)[1]

    def curvature_root(self, scores: Array) -> Array:
        return (self.unit**0.5 * jnp.exp(scores / 2))[..., None]

    def around(self, mean_target: Array) -> tuple[Family, Numeric]:
        unit = jax.lax.stop_gradient(jnp.where(mean_target > 0, mean_target, 1).reshape(()))
        return Counts(unit), jnp.log(unit)

    def typical_offset(self, offset: Array, weights: Array) -> Array:
        return jax.nn.logsumexp(offset, axis=0, b=weights / jnp.sum(weights))

    def predict(self, scores: Array) -> Array:
        return self.unit * jnp.exp(scores[..., 0])

    def moved(self, prediction: Array, move: Array) -> tuple[Array, Array]:
        return prediction * jnp.exp(move[..., 0]), prediction * jnp.expm1(move[..., 0])


class Softmax(Family):
    """Scores sum to zero over the classes, as those of least penalty do, so one fewer than that is free."""

    classes: int

    volatility = 2.0

    def _contrasts(self, dtype: np.dtype) -> Array:
        """Helmert's orthonormal basis of the vectors that sum to zero."""
        row, column = np.arange(self.classes)[:, None], np.arange(1, self.classes)
        return (((row < column) - column * (row == column)) / np.sqrt(column * (column + 1))).astype(dtype)

    def residual(self, scores: Array, targets: Array) -> Array:
        others = jax.nn.softmax(scores, axis=1) * (1 - targets)
        return others - targets * jnp.sum(others, axis=1, keepdims=True)

    def residual_change(self, scores: Array, move: Array) -> jax.Array:
        p = jax.nn.softmax(scores, axis=1)
        # Measured from the likeliest class, whose change is then a sum of small terms.
        grown, growth = _exponentials(self.gaps(scores, move))
        return p * (growth - self._total(p * growth)) / self._total(p * grown)

    def gaps(self, scores: Array, values: Array) -> Array:
        likeliest = jax.nn.one_hot(jnp.argmax(scores, axis=1), self.classes, axis=1, dtype=values.dtype)
        return values - self._total(likeliest * values)

    def _total(self, values: Array) -> Array:
        # Slices fuse with their neighbours, where a reduction over a middle axis would not.
        if self.classes > 16:
            return jnp.sum(values, axis=1, keepdims=True)
        return sum(values[:, k : k + 1] for k in range(self.classes))  # type: ignore[return-value]

    def curvature_root(self, scores: Array) -> Array:
        p = jax.nn.softmax(scores, axis=1)
        contrasts = self._contrasts(scores.dtype)
        return jnp.sqrt(p)[..., None] * (contrasts[None] - (p @ contrasts)[:, None])

    def bend(self, scores: Array, move: Array) -> Array:
        p = jax.nn.softmax(scores, axis=1)
        return self._total(p * (move - self._total(p * move)) ** 2)

    def predict(self, scores: Array) -> Array:
        return scores

    def expand(self, free: Array) -> Array:
        return jnp.einsum("km,pm...->pk...", self._contrasts(free.dtype), free)

    def contract(self, full: Array) -> Array:
        return jnp.einsum("km,pk...->pm...", self._contrasts(full.dtype), full)


class Objective(Module):
    """`Σ weight·loss(design·θ + offset) + θᵀ·penalty·θ/2`, where θ flattens (columns, free outputs).

    θ and the weights are vectors, or have a column for each refit.
    """

    family: Family
    design: Array
    transposed: Array  # a copy, since XLA:CPU multiplies by a transpose three times more slowly
    penalty: Array
    targets: Array
    offset: Array | None  # of the shape of `targets`

    def coefficients(self, theta: Array) -> Array:
        """Of shape (columns, outputs, ...)."""
        return self.family.expand(theta.reshape(len(self.penalty), -1, *theta.shape[1:]))

    def moves(self, step: Array) -> Array:
        """What a step in θ adds to the scores."""
        return jnp.tensordot(self.design, self.coefficients(step), 1)

    def scores(self, theta: Array) -> Array:
        moves = self.moves(theta)
        return moves if self.offset is None else moves + expand_to(self.offset, moves)

    def residuals(self, scores: Array, weights: Array) -> Array:
        # Masking first keeps a removed row's overflow out of the sum.
        scores = jnp.where(weights[:, None] > 0, scores, 0)
        return weights[:, None] * self.family.residual(scores, expand_to(self.targets, scores))

    def penalty_gradient(self, theta: Array) -> Array:
        return (self.penalty @ theta.reshape(len(self.penalty), -1)).reshape(theta.shape)

    def gradient_from(self, residuals: Array, theta: Array) -> Array:
        of_loss = self.family.contract(jnp.tensordot(self.transposed, residuals, 1))
        return of_loss.reshape(theta.shape) + self.penalty_gradient(theta)

    def gradient(self, theta: Array, weights: Array) -> Array:
        return self.gradient_from(self.residuals(self.scores(theta), weights), theta)

    def hessian(self, scores: Array, weights: Array) -> Array:
        """Of one fit."""
        root = self.family.curvature_root(jnp.where(weights[:, None] > 0, scores, 0))
        curvature = weights[:, None, None] * jnp.sum(root[..., None] * root[:, :, None], axis=1)
        weighted = curvature[:, :, None] * self.design[:, None, :, None]
        penalty = jnp.kron(self.penalty, jnp.eye(root.shape[-1], dtype=root.dtype))
        return jnp.tensordot(self.transposed, weighted, 1).reshape(penalty.shape) + penalty


def row_space(X: Array) -> Array:
    """An orthonormal basis. On a CPU a vmap of it becomes a loop, as for `inverse_cholesky`."""
    return one_at_a_time(lambda X: jnp.linalg.qr(X.T)[0])(X)


class Subspace(NamedTuple):
    """Of more columns than rows: an orthonormal `basis` that holds the coefficients of `X·scale`.

    `penalty` is that of each basis vector, and `alpha` that of every direction outside.
    """

    basis: Array
    scale: Array
    penalty: Array
    alpha: Array

    @staticmethod
    def of(X: Array, alpha: Array) -> "Subspace":
        n, d = X.shape
        if alpha.ndim == 0:
            return Subspace(row_space(jax.lax.stop_gradient(X)), jnp.ones((1, 1), X.dtype), alpha, alpha)
        # The least penalised columns stay as they are, since they may have none. The rest get a penalty of 1.
        least = jax.lax.top_k(-alpha, n)[1]
        chosen = jax.nn.one_hot(least, d, dtype=X.dtype)
        is_least = jnp.any(chosen > 0, axis=0, keepdims=True)
        scale = jax.lax.rsqrt(jnp.where(is_least, 1, alpha[None]))
        basis = row_space(jax.lax.stop_gradient(jnp.vstack([chosen, jnp.where(is_least, 0, X * scale)])))
        return Subspace(basis, scale, jnp.pad(alpha[least], (0, n), constant_values=1), jnp.ones((), X.dtype))

    def turned(self, X: Array, residuals: Array) -> Array:
        """The coefficients outside the basis: 0, but a change in X turns the optimum out of it.

        That has `alpha·coef = −Xᵀ·residuals`, in the scaled columns.
        """
        pull = (jax.lax.stop_gradient(X * self.scale) - X * self.scale).T @ residuals
        return self.scale.T * safe_divide(pull - self.basis @ (self.basis.T @ pull), self.alpha)
