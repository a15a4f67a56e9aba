"""One fit of a generalised linear model, by damped Newton steps unless it is large, and its derivative."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._core.pytree import Array
from jaxstab._learners.glm.batch import Operator, conjugate_gradients
from jaxstab._learners.glm.descent import ClassBlocks, fit_by_blocks
from jaxstab._learners.glm.families import Objective
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.linalg import inverse_cholesky, tolerance

# The operations in a Newton step, from which a fit of many classes forms no Hessian.
_LARGE_STEP = 2e10


def is_large(rows: int, columns: int, outputs: int) -> bool:
    """Whether to do without the Hessian. For one output it is no larger than a preconditioner."""
    size = columns * (outputs - 1)
    return size**2 * (2 * rows + size) > _LARGE_STEP


class Solution(NamedTuple):
    """`inverse` is the inverse Hessian or `ClassBlocks`, and `condition` estimates its scaled condition."""

    theta: Array
    inverse: Any
    condition: Array
    converged: Array


def _step_length(objective: Objective, weights: Array, theta: Array, step: Array, *along: Array) -> Array:
    """Halve until the objective still falls there, or no score moves enough for it to have risen."""
    scores, move = along
    reach = objective.family.volatility * jnp.max(jnp.abs(move))
    pull = objective.penalty_gradient(step)

    def too_long(length: Array) -> Array:
        slope = jnp.sum(objective.residuals(scores + length * move, weights) * move)
        return (length * reach > 1) & ~(slope + jnp.sum(pull * (theta + length * step)) <= 0)

    return jax.lax.while_loop(too_long, lambda length: length / 2, jnp.ones((), theta.dtype))


@staged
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
        gradient = objective.loss_gradient(objective.residuals(scores, weights))
        step = -(inverse @ (gradient + objective.penalty_gradient(theta)).ravel()).reshape(theta.shape)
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
    solve: Callable[[Callable[[Array], Array], Array], Array],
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

    def solve(product: Operator, b: Array) -> Array:
        column = jnp.where(solution.converged, b, jnp.nan).reshape(-1, 1)
        if not isinstance(inverse, ClassBlocks):
            return (inverse @ column).reshape(b.shape)
        return conjugate_gradients(
            lambda x: product(x.reshape(b.shape)).reshape(-1, 1), inverse.__matmul__, column
        ).reshape(b.shape)

    return theta, implicit_tangent(
        lambda theta, objective, weights: objective.gradient(theta, weights),
        theta,
        primals[:2],
        tangents[:2],
        solve,
    )


def minimize(objective: Objective, weights: Array, start: Array, max_iter: int) -> Solution:
    """The minimum, with a θ that is differentiable in the objective and the weights."""
    fixed = jax.lax.stop_gradient((objective, weights, start))
    if is_large(len(weights), len(start), objective.targets.shape[1]):
        theta, blocks, reached = fit_by_blocks(*fixed, max_iter)
        solution = Solution(theta, blocks, jnp.ones(()), reached)
    else:
        solution = newton(*fixed, jnp.int32(max_iter))
    return solution._replace(theta=_differentiable(objective, weights, solution))
