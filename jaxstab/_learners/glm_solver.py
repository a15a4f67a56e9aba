"""Fits of a generalised linear model: one by Newton's method, or many at once by iterative solvers.

θ has the shape (columns, free outputs, fits), and `weights` the shape (rows, 1, fits).
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, Module
from jaxstab._learners.glm_families import Family, Objective
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.linalg import diagonal, inverse_cholesky, tolerance

Operator = Callable[[Array], Array]

_MEMORY = 2


def dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=-2, keepdims=True)


class _Secant(NamedTuple):
    step: Array
    change: Array  # in the gradient
    scaled_change: Array  # in the preconditioned gradient
    weight: Array  # 1/(step·change), or 0 to ignore this secant


def _direction(gradient: Array, scaled: Array, secants: tuple[_Secant, ...]) -> Array:
    """The two-loop recursion of L-BFGS (Nocedal, Math. Comp. 1980). The newest secant comes first."""
    shares = []
    for secant in secants:
        shares.append(secant.weight * dot(secant.step, gradient))
        gradient, scaled = gradient - shares[-1] * secant.change, scaled - shares[-1] * secant.scaled_change
    for secant, share in reversed(list(zip(secants, shares, strict=True))):
        scaled += (share - secant.weight * dot(secant.change, scaled)) * secant.step
    return -scaled


def quasi_newton(
    gradient_at: Operator, precondition: Operator, start: Array, threshold: Array, most: int
) -> tuple[Array, Array]:
    """Points, and the preconditioned norm of the gradient at each: at most `threshold` where it succeeded.

    There is no line search, so a problem may diverge, and its norm be NaN.
    """

    def measure(point: Array) -> tuple[Array, Array, Array]:
        gradient = gradient_at(point)
        scaled = precondition(gradient)
        return gradient, scaled, jnp.sqrt(jnp.abs(dot(gradient, scaled)))

    def advance(state: tuple) -> tuple:
        count, point, old_gradient, old_scaled, norm, secants = state
        step = jnp.where(norm > threshold, _direction(old_gradient, old_scaled, secants), 0)
        gradient, scaled, norm = measure(point + step)
        bend = dot(step, gradient - old_gradient)
        newest = _Secant(step, gradient - old_gradient, scaled - old_scaled, jnp.where(bend > 0, 1 / bend, 0))
        return count + 1, point + step, gradient, scaled, norm, (newest, *secants[:-1])

    # The first round takes a step of zero, so that the gradient is compiled only once.
    zero, unknown = jnp.zeros_like(start), jnp.full_like(threshold, jnp.inf)
    secants = (_Secant(zero, zero, zero, jnp.zeros_like(threshold)),) * _MEMORY
    _, point, _, _, norm, _ = jax.lax.while_loop(
        lambda state: (state[0] <= most) & jnp.any(state[4] > threshold),
        advance,
        (jnp.int32(0), start, zero, zero, unknown, secants),
    )
    return point, norm


def conjugate_gradients(product: Operator, precondition: Operator, b: Array) -> Array:
    """The solutions of `product(x) = b`, and NaN for those that were not found."""
    # Cotangents come in any size, and their squares must not underflow.
    unit = jnp.max(jnp.abs(b), axis=0, keepdims=True)
    b = b / jnp.where(unit > 0, unit, 1)
    scaled = precondition(b)
    goal = dot(b, scaled) * float(jnp.finfo(b.dtype).eps) ** 1.4

    def advance(state: tuple) -> tuple:
        count, x, residual, direction, size = state
        active, bent = size > goal, product(direction)
        length = jnp.where(active, size / dot(direction, bent), 0)
        x, residual = x + length * direction, residual - length * bent
        scaled = precondition(residual)
        new_size = dot(residual, scaled)
        return count + 1, x, residual, jnp.where(active, scaled + new_size / size * direction, 0), new_size

    _, x, _, _, size = jax.lax.while_loop(
        lambda state: (state[0] < 50 + 10 * len(b)) & jnp.any(state[4] > goal),
        advance,
        (jnp.int32(0), jnp.zeros_like(b), b, scaled, dot(b, scaled)),
    )
    return jnp.where(size <= goal, x * unit, jnp.nan)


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

        return ClassBlocks(objective.family, jax.lax.map(invert, (weights * (p * (1 - p) + eps)).T))

    def __matmul__(self, vectors: Array) -> Array:
        by_class = self.family.expand(vectors.reshape(self.inverses.shape[1], -1, vectors.shape[1]))
        solved = self.inverses @ by_class.swapaxes(0, 1)
        return self.family.contract(solved.swapaxes(0, 1)).reshape(vectors.shape)


def _dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=(0, 1), keepdims=True)


def _run(
    objective: Objective,
    weights: Array,
    theta: Array,
    inverse: Array | ClassBlocks,
    limit: Array | float,
    max_iter: int,
    active: Array,
    goal: Array | float = jnp.nan,
) -> tuple[Array, Array, Array]:
    """Descend until no score moves by more than `limit`, or all are at `goal`.

    Returns θ, its scores, and which of the `active` fits ran out of rounds first.
    """
    family, is_kept = objective.family, weights > 0

    def advance(state: tuple) -> tuple:
        count, theta, scores, active, direction, old_gradient, old_size = state
        gradient = objective.gradient(theta, weights, scores)
        scaled = (inverse @ gradient.reshape(-1, theta.shape[-1])).reshape(theta.shape)
        # Polak and Ribière's direction.
        inertia = jnp.maximum(safe_divide(_dot(scaled, gradient - old_gradient), old_size), 0)
        direction = inertia * direction - scaled
        move = objective.moves(direction)
        bend = _dot(weights, jnp.where(is_kept, family.bend(scores, move), 0))
        bend += _dot(direction, objective.penalty_gradient(direction))
        length = jnp.where(active, -safe_divide(_dot(direction, gradient), bend), 0)
        # Newton's step along the line, shortened so that the objective falls however the curvature grows.
        farthest = jnp.max(jnp.where(is_kept, jnp.abs(move), 0), axis=(0, 1), keepdims=True)
        reach = jnp.maximum(family.volatility * jnp.abs(length) * farthest, 1)
        length *= (1 + jnp.log(reach)) / reach
        theta += length * direction
        scores += length * move
        active = ~_is_within(limit, length * move, scores) & ~_is_at(goal, scores) & jnp.isfinite(length)
        return count + 1, theta, scores, active, direction, gradient, _dot(scaled, gradient)

    zero, rounds = jnp.zeros_like(theta), _ROUNDS_PER_ITERATION * max_iter
    state = (0, theta, objective.scores(theta), active, zero, zero, zero[:1, :1])
    state = jax.lax.while_loop(lambda state: (state[0] < rounds) & jnp.any(state[3]), advance, state)
    return state[1:4]


def _is_within(limit: Array | float, move: Array, scores: Array) -> Array:
    return jnp.all(jnp.abs(move) <= limit * (1 + jnp.abs(scores)), axis=(0, 1), keepdims=True)


def _is_at(goal: Array | float, scores: Array) -> Array:
    return _is_within(tolerance(scores.dtype), scores - goal, scores)


def descend(
    objective: Objective,
    weights: Array,
    start: Array,
    inverse: Array | ClassBlocks,
    limit: float,
    max_iter: int,
    wanted: Array | bool = True,
) -> tuple[jax.Array, jax.Array]:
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
    return jnp.asarray(state[1]), state[4].ravel()


class Solution(NamedTuple):
    """`inverse` is the inverse Hessian or `ClassBlocks`, and `condition` estimates its scaled condition."""

    theta: Array
    inverse: Any
    condition: Array
    converged: Array


def fit_by_blocks(objective: Objective, weights: Array, start: Array, max_iter: int) -> Solution:
    """One fit of many classes."""
    even = jnp.full((1, 1), 1 / objective.targets.shape[1], start.dtype)
    blocks = ClassBlocks.at(objective, even, weights)
    each = weights[..., None]
    rough = _run(objective, each, start[..., None], blocks, _ROUGH, max_iter, jnp.ones((1, 1, 1), bool))
    blocks = ClassBlocks.at(objective, jax.nn.softmax(rough[1][..., 0]), weights)
    theta, reached = descend(objective, each, rough[0], blocks, FINE, max_iter)
    return Solution(theta[..., 0], blocks, jnp.ones(()), reached[0])


# The operations in a Newton step, from which a fit of many classes forms no Hessian.
_LARGE_STEP = 2e10


def is_large(rows: int, columns: int, outputs: int) -> bool:
    """Whether to do without the Hessian. For one output it is no larger than a preconditioner."""
    size = columns * (outputs - 1)
    return size**2 * (2 * rows + size) > _LARGE_STEP


def _step_length(objective: Objective, weights: Array, theta: Array, step: Array, *along: Array) -> Array:
    """Halve until the objective still falls there, or no score moves enough for it to have risen."""
    scores, move = along
    reach = objective.family.volatility * jnp.max(jnp.abs(move))
    pull = objective.penalty_gradient(step)

    def too_long(length: Array) -> Array:
        slope = jnp.sum(objective.residuals(scores + length * move, weights) * move)
        return (length * reach > 1) & ~(slope + jnp.sum(pull * (theta + length * step)) <= 0)

    return jax.lax.while_loop(too_long, lambda length: length / 2, jnp.ones((), theta.dtype))


@cached_jit
def newton(objective: Objective, weights: Array, start: Array, max_iter: Array) -> Solution:
    """The minimum, to rounding.

    Convergence is judged by how far a step moves the scores: where no minimum exists the gradient vanishes
    far out, but the steps do not shrink. It takes two small steps in a row, from a Hessian that has not
    been lost in rounding.
    """
    dtype = start.dtype

    def advance(state: tuple[Solution, jax.Array, jax.Array]) -> tuple[Solution, jax.Array, jax.Array]:
        (theta, *_), was_small, remaining = state
        scores = objective.scores(theta)
        hessian = objective.hessian(scores, weights)
        root = inverse_cholesky(hessian)
        inverse = root.T @ root
        step = -(inverse @ objective.gradient(theta, weights, scores).ravel()).reshape(theta.shape)
        move = jnp.where(weights > 0, objective.moves(step), 0)
        condition = jnp.sum(hessian * inverse * jnp.eye(theta.size, dtype=dtype)) / theta.size
        resolved = condition * (4 * theta.size * jnp.finfo(dtype).eps) < 1
        # Two huge scores may still be close to each other, and then a small step matters.
        sizes, moves = (jnp.abs(objective.family.gaps(scores, each)) for each in (scores, move))
        small = jnp.all(moves <= tolerance(dtype) * (1 + sizes)) & resolved
        moved = theta + _step_length(objective, weights, theta, step, scores, move) * step
        solution = Solution(jnp.where(resolved, moved, theta), inverse, condition, small & was_small)
        return solution, small, jnp.where(resolved & ~solution.converged, remaining - 1, 0)

    first = Solution(start, jnp.zeros((start.size, start.size), dtype), jnp.ones((), dtype), jnp.bool_(False))
    state = (first, jnp.bool_(False), jnp.asarray(max_iter, jnp.int32))
    return jax.lax.while_loop(lambda state: state[2] > 0, advance, state)[0]


def implicit_tangent(
    gradient: Callable[..., Array],
    root: Array,
    inputs: tuple,
    tangents: tuple,
    solve: Callable[[Operator, Array], Array],
) -> Array:
    """How the root of `gradient(·, *inputs)` moves. `solve(product, b)` inverts the Hessian."""
    pushed = jax.jvp(lambda *inputs: gradient(root, *inputs), inputs, tangents)[1]
    product = jax.linearize(lambda root: gradient(root, *inputs), root)[1]
    return -jax.lax.custom_linear_solve(product, pushed, solve, symmetric=True)


@jax.custom_jvp
def _differentiable(objective: Objective, weights: Array, solution: Solution) -> Array:
    return solution.theta


@_differentiable.defjvp
@jax.default_matmul_precision("highest")
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    theta, solution = _differentiable(*primals), primals[2]
    inverse = solution.inverse

    def gradient(theta: Array, objective: Objective, weights: Array) -> Array:
        return objective.gradient(theta, weights)

    def solve(product: Operator, b: Array) -> Array:
        column = jnp.where(solution.converged, b, jnp.nan).reshape(-1, 1)
        if not isinstance(inverse, ClassBlocks):
            return (inverse @ column).reshape(b.shape)
        return conjugate_gradients(
            lambda x: product(x.reshape(b.shape)).reshape(-1, 1), inverse.__matmul__, column
        ).reshape(b.shape)

    return theta, implicit_tangent(gradient, theta, primals[:2], tangents[:2], solve)


def minimize(objective: Objective, weights: Array, start: Array, max_iter: int) -> Solution:
    """The minimum, with a θ that is differentiable in the objective and the weights."""
    fixed = jax.lax.stop_gradient((objective, weights, start))
    if is_large(len(weights), len(start), objective.targets.shape[1]):
        solution = fit_by_blocks(*fixed, max_iter)
    else:
        solution = newton(*fixed, jnp.int32(max_iter))
    return solution._replace(theta=_differentiable(objective, weights, solution))
