"""Minima of smooth objectives: Newton's method for one, L-BFGS for many near it, and their derivatives.

No solver trusts a small gradient, which a flat objective has too. A minimum counts once `contraction` has
found curvature in every direction. Several vectors at once are the columns of a matrix.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.linalg import diagonal, one_at_a_time

Operator = Callable[[Array], Array]

_MOST_FOR_HESSIAN = 500  # parameters
_MOST_TRIALS = 60
_INEXACT = 1e-3  # the relative residual of a Newton step without a Hessian
_SLOWEST_RATE = 0.7
# A flat direction goes unseen if its share of a random vector is below this.
_UNSEEN = 1e-6
_PROBE_RADIUS = 64  # in gradients at the minimum


def dot(a: Array, b: Array) -> Array:
    return jnp.sum(a * b, axis=0, keepdims=True)


def norm(a: Array) -> Array:
    return jnp.sqrt(dot(a, a))


def times(root: Array, vectors: Array) -> Array:
    """`root` is a matrix, or the diagonal of one."""
    return root @ vectors if root.ndim == 2 else root[:, None] * vectors


def probes(like: Array, count: int) -> Array:
    """Random unit vectors of the length and dtype of `like`, the same in every call."""
    drawn = np.random.default_rng(0).normal(size=(len(like), count))
    return (drawn / np.linalg.norm(drawn, axis=0)).astype(like.dtype)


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
        gradient = gradient - shares[-1] * secant.change
        scaled = scaled - shares[-1] * secant.scaled_change
    for secant, share in reversed(list(zip(secants, shares, strict=True))):
        scaled += (share - secant.weight * dot(secant.change, scaled)) * secant.step
    return -scaled


def quasi_newton(
    gradient_at: Operator, precondition: Operator, start: Array, threshold: Operator, most: int
) -> tuple[Array, Array]:
    """Points, and the preconditioned norm of the gradient one step before: at most `threshold` on success.

    There is no line search, so a problem may diverge, and its norm be NaN.
    """

    def advance(state: tuple) -> tuple:
        count, point, step, old_gradient, old_scaled, _, active, older = state
        taken = jnp.where(active, step, 0)
        point += taken
        gradient = gradient_at(point)
        scaled = precondition(gradient)
        size = jnp.sqrt(jnp.abs(dot(gradient, scaled)))
        change = gradient - old_gradient
        bend = dot(taken, change)
        newest = _Secant(taken, change, scaled - old_scaled, jnp.where(bend > 0, 1 / bend, 0))
        step = jnp.where(active, _direction(gradient, scaled, (newest, older)), step)
        active &= size > threshold(point)
        return count + 1, point, step, gradient, scaled, size, active, newest

    # The first round takes a step of zero, so that the gradient is compiled only once.
    zero = jnp.zeros_like(start)
    none = _Secant(zero, zero, zero, zero[:1])
    first = (jnp.int32(0), start, zero, zero, zero, zero[:1], jnp.ones_like(zero[:1], bool), none)
    _, point, step, _, _, size, _, _ = jax.lax.while_loop(
        lambda state: (state[0] <= most) & jnp.any(state[6]), advance, first
    )
    return point + step, size


def conjugate_gradients(
    product: Operator, precondition: Operator, b: Array, accuracy: float | None = None
) -> tuple[Array, Array]:
    """The solutions of `product(x) = b`, and whether each was found. By default, nearly to rounding.

    A direction without positive curvature ends the search, at an x that still has `b·x > 0`.
    """
    # Cotangents come in any size, and their squares must not underflow.
    unit = jnp.max(jnp.abs(b), axis=0, keepdims=True)
    b = b / jnp.where(unit > 0, unit, 1)
    scaled = precondition(b)
    goal = dot(b, scaled) * (accuracy or float(jnp.finfo(b.dtype).eps) ** 0.7) ** 2

    def advance(state: tuple) -> tuple:
        count, x, residual, direction, size = state
        bent = product(direction)
        bend = dot(direction, bent)
        length = jnp.where(size > goal, jnp.where(bend > 0, size / bend, 1), 0)
        x = x + length * direction
        residual = residual - length * bent
        scaled = precondition(residual)
        new_size = jnp.where(size > goal, jnp.where(bend > 0, dot(residual, scaled), jnp.nan), size)
        direction = jnp.where(new_size > goal, scaled + new_size / size * direction, 0)
        return count + 1, x, residual, direction, new_size

    _, x, _, _, size = jax.lax.while_loop(
        lambda state: (state[0] < 50 + 10 * len(b)) & jnp.any(state[4] > goal),
        advance,
        (jnp.int32(0), jnp.zeros_like(b), b, scaled, dot(b, scaled)),
    )
    return x * unit, size <= goal


def contraction(change: Operator, suspect: Array, gradient_size: Array, wanted: Array) -> tuple[Array, Array]:
    """The share of its error that a Newton step leaves at worst, or infinity if that is near 1 or more.

    `change(v)` is how the gradient changes along the step that should change it by v. The steps are well
    beyond `gradient_size`, so a small share shows a minimum within them, and curvature in every direction.
    It is found by power iteration, from a random vector plus the `suspect` direction.
    The second result u is such that `I + u uᵀ` corrects the steps along the worst direction.
    """
    radius = _PROBE_RADIUS * gradient_size

    def advance(state: tuple) -> tuple:
        direction, left, rate, lost, active = state
        error = direction - change(radius * direction) / radius
        rate = jnp.where(active, norm(error), rate)
        lost = jnp.where(active, dot(error, direction), lost)
        direction = jnp.where(active, safe_divide(error, rate), direction)
        return direction, left * rate, rate, lost, active & (rate < _SLOWEST_RATE) & (left * rate > _UNSEEN)

    zero = jnp.zeros_like(radius)
    start = safe_divide(suspect, norm(suspect)) + probes(suspect, 1) / 2
    first = (start, zero + 1, zero, zero, wanted)
    direction, _, rate, lost, _ = jax.lax.while_loop(lambda state: jnp.any(state[4]), advance, first)
    is_curved = rate < _SLOWEST_RATE
    update = jnp.where(is_curved & (lost > 0), direction * jnp.sqrt(lost / (1 - lost)), 0)
    return jnp.where(is_curved, rate, jnp.inf), update


def _step_length(along: Callable[[Array], tuple[Array, Array]], ceiling: Array, slope: Array) -> Array:
    """A length at which `along` has a value below `ceiling`, and has lost most of its first `slope`."""

    def trial(state: tuple) -> tuple:
        length, low, high, left = state
        value, here = along(length)
        is_low = value <= ceiling
        done = is_low & (jnp.abs(here) <= -slope / 4)
        low = jnp.where(done | (is_low & (here < 0)), length, low)
        high = jnp.where(low == length, high, length)
        following = jnp.where(low == 0, high / 4, jnp.minimum((low + high) / 2, 4 * low))
        return following, low, high, jnp.where(done, 0, left - 1)

    one = jnp.ones_like(slope)
    first = (one, 0 * one, jnp.inf * one, jnp.where(slope < 0, jnp.int32(_MOST_TRIALS), 0))
    return jax.lax.while_loop(lambda state: state[3] > 0, trial, first)[1]


class Solution(NamedTuple):
    """`root` R makes `RᵀHR` the identity. Of many parameters it is a diagonal, which evens their scales.

    `noise` is the norm of `Rᵀ·gradient` that rounding leaves.
    """

    theta: Array
    root: Array
    noise: Array
    converged: Array


def _inverse_root(hessian: Array, scales: Array) -> tuple[Array, Array]:
    """R, with negative curvature taken as positive and none as a little; and each parameter's scale."""
    own = jnp.abs(diagonal(hessian))
    scales = jnp.where(own > 0, jax.lax.rsqrt(own), scales)
    scaled = scales[:, None] * hessian * scales[None]
    values, vectors = one_at_a_time(lambda matrix: jnp.linalg.eigh(matrix))(scaled)
    least = 8 * jnp.finfo(hessian.dtype).eps * jnp.maximum(values[-1], 1)
    return scales[:, None] * vectors * jax.lax.rsqrt(jnp.maximum(jnp.abs(values), least))[None], scales


@cached_jit
def minimize(objective: Any, weights: Array, start: Array, max_iter: Array) -> Solution:
    """The minimum of `objective.value(θ, weights)` that Newton's method finds from `start`, as a constant."""
    eps = float(jnp.finfo(start.dtype).eps)
    has_hessian = len(start) <= _MOST_FOR_HESSIAN
    value_and_gradient = jax.value_and_grad(lambda theta: objective.value(theta, weights))

    def gradient_at(theta: Array) -> Array:
        return value_and_gradient(theta)[1]

    def whitened_hessian(theta: Array, root: Array) -> Operator:
        product = jax.vmap(jax.linearize(gradient_at, theta)[1], 1, 1)
        return lambda vectors: times(root.T, product(times(root, vectors)))

    def solve(theta: Array, root: Array, b: Array) -> Array:
        if has_hessian:
            return b
        return conjugate_gradients(whitened_hessian(theta, root), lambda x: x, b, _INEXACT)[0]

    def advance(state: tuple) -> tuple:
        (theta, root, *_), scales, previous, left = state
        if has_hessian:
            root, scales = _inverse_root(jax.jacfwd(gradient_at)(theta), scales)
        else:
            # Each round brings the norms of the scaled Hessian's rows nearer to 1.
            squares = len(theta) * jnp.mean(whitened_hessian(theta, root)(probes(theta, 8)) ** 2, axis=1)
            root = scales = jnp.where(squares > 0, scales / squares**0.25, scales)
        value, gradient = value_and_gradient(theta)
        pull = times(root.T, gradient[:, None])
        step = -times(root, solve(theta, root, pull))[:, 0]
        decrement = jnp.sqrt(jnp.abs(step @ gradient))
        misfit = jnp.sqrt(jnp.abs(value))
        size = jnp.linalg.norm(theta / scales)
        # Near the minimum, full steps go on for as long as they gain.
        is_near = decrement <= eps**0.5 * misfit + 64 * eps * size
        rounding = eps * (misfit + size) + jnp.finfo(start.dtype).tiny ** 0.25
        done = is_near & ((decrement >= previous / 2) | (decrement <= rounding))

        def along(length: Array) -> tuple[Array, Array]:
            value, gradient = value_and_gradient(theta + length * step)
            return value, gradient @ step

        ceiling = value + eps**0.5 * jnp.abs(value)
        length = _step_length(along, ceiling, jnp.where(is_near, 0, -(decrement**2)))
        length = jnp.where(is_near & ~done, 1, length)
        solution = Solution(theta + length * step, root, jnp.linalg.norm(pull) + rounding, done)
        return solution, scales, decrement, jnp.where(length > 0, left - 1, 0)

    ones = jnp.ones_like(start)
    unknown = jnp.asarray(jnp.inf, start.dtype)
    first = Solution(start, jnp.diag(ones) if has_hessian else ones, unknown, jnp.bool_(False))
    last = jax.lax.while_loop(lambda state: state[3] > 0, advance, (first, ones, unknown, max_iter))
    theta, root, noise, done = last[0]

    # The objective may be flat on one side only, so the two columns look both ways.
    gradient = gradient_at(theta)[:, None]
    sides = np.array([[1, -1]], start.dtype)

    def change(wanted: Array) -> Array:
        moved = theta[:, None] + sides * times(root, solve(theta, root, wanted))
        return sides * times(root.T, jax.vmap(gradient_at)(moved.T).T - gradient)

    suspect = jnp.tile(times(root.T, gradient), (1, 2))
    rates = contraction(change, suspect, jnp.full((1, 2), noise), jnp.full((1, 2), done))[0]
    return Solution(theta, root, noise, done & jnp.all(rates < 1))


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
