"""Fits of a generalised linear model: one by Newton's method, or many at once by conjugate gradients."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, Module
from jaxstab._learners.glm_families import Family, Objective
from jaxstab._learners.smooth_solver import Operator, dot
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.linalg import diagonal, inverse_cholesky, tolerance

_ROUNDS_PER_ITERATION = 5
_MOST_RUNS = 5
_STRETCH = 1.125
# Limits on the move of a score in one round. `descend` raises one that is below rounding.
_ROUGH = 0.01
FINE = 1e-9


class ClassBlocks(Module):
    """An approximate inverse Hessian that ignores the coupling of classes: one block for each, or for all."""

    family: Family
    inverses: Array

    @staticmethod
    def at(objective: Objective, p: Array, weights: Array) -> "ClassBlocks":
        """`p` holds the probabilities of each block's class, in a column."""
        eps = jnp.finfo(p.dtype).eps

        def invert(curvature: Array) -> Array:
            block = objective.transposed @ (curvature[:, None] * objective.design) + objective.penalty
            root = inverse_cholesky(block + jnp.diag(eps**0.5 * diagonal(block)))
            return root.T @ root

        return ClassBlocks(objective.family, jax.lax.map(invert, (weights[:, None] * (p * (1 - p) + eps)).T))

    def __call__(self, vectors: Array) -> Array:
        by_class = self.family.expand(vectors.reshape(self.inverses.shape[1], -1, vectors.shape[1]))
        solved = self.inverses @ by_class.swapaxes(0, 1)
        return self.family.contract(solved.swapaxes(0, 1)).reshape(vectors.shape)


def _run(
    objective: Objective,
    weights: Array,
    theta: Array,
    inverse: Operator,
    limit: Array | float,
    max_iter: int,
    active: Array,
    goal: Array | float = jnp.nan,
) -> tuple[Array, Array, Array]:
    """Descend until no score moves by more than `limit`, or all are at `goal`.

    θ, `weights` and `active` have a column for each fit. Returns θ, its scores, and what is still active.
    """
    family = objective.family
    is_kept = weights[:, None] > 0

    def advance(state: tuple) -> tuple:
        count, theta, scores, active, direction, old_gradient, old_size = state
        gradient = objective.gradient_from(objective.residuals(scores, weights), theta)
        scaled = inverse(gradient)
        # Polak and Ribière's direction.
        inertia = jnp.maximum(safe_divide(dot(scaled, gradient - old_gradient), old_size), 0)
        direction = inertia * direction - scaled
        move = objective.moves(direction)
        bend = dot(weights, jnp.where(is_kept, family.bend(scores, move), 0)[:, 0])
        bend += dot(direction, objective.penalty_gradient(direction))
        length = jnp.where(active, -safe_divide(dot(direction, gradient), bend), 0)
        # Newton's step along the line, shortened so that the objective falls however the curvature grows.
        farthest = jnp.max(jnp.where(is_kept, jnp.abs(move), 0), axis=(0, 1))[None]
        reach = jnp.maximum(family.volatility * jnp.abs(length) * farthest, 1)
        length *= (1 + jnp.log(reach)) / reach
        theta += length * direction
        move *= length[None]
        scores += move
        active = ~_is_within(limit, move, scores) & ~_is_at(goal, scores) & jnp.isfinite(length)
        return count + 1, theta, scores, active, direction, gradient, dot(scaled, gradient)

    zero = jnp.zeros_like(theta)
    rounds = _ROUNDS_PER_ITERATION * max_iter
    state = (0, theta, objective.scores(theta), active, zero, zero, zero[:1])
    return jax.lax.while_loop(lambda state: (state[0] < rounds) & jnp.any(state[3]), advance, state)[1:4]


def _is_within(limit: Array | float, move: Array, scores: Array) -> Array:
    return jnp.all(jnp.abs(move) <= limit * (1 + jnp.abs(scores)), axis=(0, 1))[None]


def _is_at(goal: Array | float, scores: Array) -> Array:
    return _is_within(tolerance(scores.dtype), scores - goal, scores)


def descend(
    objective: Objective,
    weights: Array,
    start: Array,
    inverse: Operator,
    limit: float,
    max_iter: int,
    wanted: Array | bool = True,
) -> tuple[Array, Array]:
    """The minima, and whether each was reached. Those not `wanted` are not tried.

    Small steps prove little: along a flat direction a fit stays at its start, which may have seen the rows
    left out. So a result counts only if a run from a stretched copy of it comes back to its scores. Where the
    objective is flat, or falls for ever, the stretch remains. A run that ends elsewhere is the next result.
    """

    def again(state: tuple) -> tuple:
        count, theta, goal, pending, reached, limit = state
        start = jnp.where(count > 0, _STRETCH, 1) * theta
        limit = jnp.maximum(limit, 64 * jnp.finfo(theta.dtype).eps)
        found, scores, unfinished = _run(objective, weights, start, inverse, limit, max_iter, pending, goal)
        reached |= pending & _is_at(goal, scores)
        pending &= ~reached & ~unfinished
        return count + 1, jnp.where(pending, found, theta), scores, pending, reached, limit / 4

    pending = wanted & jnp.any(weights > 0, axis=0, keepdims=True)
    unknown = jnp.full((*objective.targets.shape, start.shape[-1]), jnp.nan, start.dtype)
    state = (0, start, unknown, pending, jnp.zeros_like(pending), jnp.asarray(limit, start.dtype))
    state = jax.lax.while_loop(lambda state: (state[0] < _MOST_RUNS) & jnp.any(state[3]), again, state)
    return state[1], state[4][0]


class Solution(NamedTuple):
    """`root` is `ClassBlocks`, or R with `R Rᵀ` the inverse Hessian, of about this scaled `condition`."""

    theta: Array
    root: Any
    condition: Array
    converged: Array


# The operations in a Newton step, from which a fit of many classes forms no Hessian.
_LARGE_STEP = 2e10


def is_large(rows: int, columns: int, outputs: int) -> bool:
    """Whether to do without the Hessian. For one output it is no larger than a preconditioner."""
    size = columns * (outputs - 1)
    return size**2 * (2 * rows + size) > _LARGE_STEP


@cached_jit
def newton(objective: Objective, weights: Array, start: Array, max_iter: Array) -> Solution:
    """The minimum, to rounding.

    Convergence is judged by how far a step moves the scores: where no minimum exists the gradient vanishes
    far out, but the steps do not shrink. It takes two small steps in a row, from a Hessian that has not
    been lost in rounding.
    """
    dtype = start.dtype
    family = objective.family

    def advance(state: tuple) -> tuple:
        (theta, *_), was_small, remaining = state
        scores = objective.scores(theta)
        hessian = objective.hessian(scores, weights)
        root = inverse_cholesky(hessian)
        step = -(root @ objective.gradient(theta, weights)) @ root
        move = jnp.where(weights[:, None] > 0, objective.moves(step), 0)
        # A column's outputs share one scale, or a class that fades away would look well conditioned.
        by_column = diagonal(hessian).reshape(len(objective.penalty), -1)
        scales = jnp.repeat(jnp.mean(by_column, axis=1), by_column.shape[1])
        condition = jnp.sum(scales[None] * root**2) / len(theta)
        resolved = condition * (4 * len(theta) * jnp.finfo(dtype).eps) < 1
        # Two huge scores may still be close to each other, and then a small step matters.
        sizes, moves = (jnp.abs(family.gaps(scores, each)) for each in (scores, move))
        small = jnp.all(moves <= tolerance(dtype) * (1 + sizes)) & resolved
        reach = family.volatility * jnp.max(jnp.abs(move))
        pull = objective.penalty_gradient(step)

        def is_too_long(length: Array) -> Array:
            """Unless the objective still falls there, or no score moves enough for it to have risen."""
            slope = jnp.sum(objective.residuals(scores + length * move, weights) * move)
            return (length * reach > 1) & ~(slope + jnp.sum(pull * (theta + length * step)) <= 0)

        step *= jax.lax.while_loop(is_too_long, lambda length: length / 2, jnp.ones((), dtype))
        solution = Solution(jnp.where(resolved, theta + step, theta), root.T, condition, small & was_small)
        return solution, small, jnp.where(resolved & ~solution.converged, remaining - 1, 0)

    first = Solution(start, jnp.eye(len(start), dtype=dtype), jnp.ones((), dtype), jnp.bool_(False))
    return jax.lax.while_loop(lambda state: state[2] > 0, advance, (first, False, max_iter))[0]


def minimize(objective: Objective, weights: Array, max_iter: int) -> Solution:
    """The minimum, as a constant."""
    objective, weights = jax.lax.stop_gradient((objective, weights))
    columns = len(objective.penalty)
    outputs = objective.targets.shape[1]
    start = jnp.zeros(columns * max(outputs - 1, 1), weights.dtype)
    if not is_large(len(weights), columns, outputs):
        return newton(objective, weights, start, jnp.int32(max_iter))
    # A rough fit, under even probabilities, gives the blocks for a fine one.
    blocks = ClassBlocks.at(objective, jnp.full((1, 1), 1 / outputs, start.dtype), weights)
    column = weights[:, None]
    active = jnp.ones((1, 1), bool)
    theta, scores, _ = _run(objective, column, start[:, None], blocks, _ROUGH, max_iter, active)
    blocks = ClassBlocks.at(objective, jax.nn.softmax(scores[..., 0]), weights)
    theta, reached = descend(objective, column, theta, blocks, FINE, max_iter)
    return Solution(theta[:, 0], blocks, jnp.ones(()), reached[0])
