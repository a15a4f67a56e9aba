"""How far the minimum of a smooth objective shifts when rows are removed.

A batch of refits shares the data, so each round of L-BFGS is a few matrix products. It runs in coordinates
that make the full fit's Hessian the identity, and Newton's method takes over whatever it leaves in doubt.
`removed` has the shape (refits, rows), and is padded with the number of rows.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import RowSets
from jaxstab._core.pytree import Array, Module, evolve
from jaxstab._learners.base import in_chunks, tile_size
from jaxstab._learners.smooth_solver import (
    Objective,
    Operator,
    Solution,
    conjugate_gradients,
    contraction,
    implicit_tangent,
    minimize,
    norm,
    quasi_newton,
    times,
)
from jaxstab._runtime.device import Device

_QUASI_NEWTON_ROUNDS = 30
_CPU_CHUNK_BYTES = 2**19
_NEWTON_BATCH = 64


def is_kept(n: int, removed: Array) -> Array:
    """Of shape (rows, refits)."""
    if not 0 < removed.shape[1] <= 2:
        return RowSets.of(removed, n).kept.T
    rows = jnp.arange(n, dtype=removed.dtype)[:, None]
    return functools.reduce(jnp.logical_and, [rows != column[None] for column in removed.T])


def chunk_width(bytes_each: int) -> int:
    """How many refits to iterate at once. On a CPU their arrays over the rows should stay in cache."""
    if Device.current().is_cpu:
        return max(16, min(_CPU_CHUNK_BYTES // bytes_each // 16 * 16, 64))
    return tile_size(16 * bytes_each, 2**14)


class Guess(NamedTuple):
    """A line for each refit: its shift in the whitened coordinates, and the rate of its `contraction`."""

    shift: Array
    rate: Array


class Removal(Module):
    """The `full` fit of an objective under these `weights`. `width` refits run at once."""

    objective: Objective
    weights: Array
    full: Solution
    max_iter: int
    width: int

    def weights_without(self, removed: Array) -> Array:
        """Of shape (rows, refits)."""
        return jnp.where(is_kept(len(self.weights), removed), self.weights[:, None], 0)

    def gradients(self, shifts: Array, removed: Array) -> Array:
        """Of each refit's objective, at the full fit plus that refit's column of `shifts`."""
        return self.objective.gradients(self.full.theta[:, None] + shifts, self.weights_without(removed))

    def iterate(self, removed: Array, guess: Guess, wanted: Array) -> Guess:
        """L-BFGS from the guess. The rate is infinite unless it has found an isolated minimum.

        Where the guess's rate is below a half and its shift was about right, that rate stands unchecked.
        """
        root, noise = self.full.root, self.full.noise
        accuracy = float(jnp.finfo(root.dtype).eps) ** 0.5

        def threshold(shifts: Array) -> Array:
            return 4 * noise + accuracy * norm(shifts)

        def chunk(removed: Array, start: Array, rate: Array, wanted: Array) -> Guess:
            def gradients(shifts: Array) -> Array:
                return root.T @ self.gradients(root @ shifts, removed)

            def if_wanted(shifts: Array) -> Array:
                return jnp.where(wanted[None], threshold(shifts), jnp.inf)

            rounds = min(self.max_iter, _QUASI_NEWTON_ROUNDS)
            shifts, size = quasi_newton(gradients, lambda x: x, start.T, if_wanted, rounds)
            solved = wanted[None] & (size <= threshold(shifts))
            as_expected = (rate[None] < 0.5) & (norm(shifts - start.T) <= norm(start.T))
            found = contraction(
                lambda move: gradients(shifts + move), shifts, threshold(shifts), solved & ~as_expected
            )
            rate = jnp.where(solved, jnp.where(as_expected, rate[None], found), jnp.inf)
            return Guess(jnp.where(rate < 1, shifts, 0).T, rate[0])

        if root.ndim == 1:
            return Guess(guess.shift, jnp.full_like(guess.rate, jnp.inf))
        return in_chunks(chunk, self.width, removed, *guess, wanted)

    def rescue(self, removed: Array, shifts: Array, pending: Array, start: Operator) -> tuple[Array, Array]:
        """`shifts`, with Newton's method from `start(weights)` for those `pending`; and where that failed."""
        theta, root = self.full[:2]
        width = min(len(removed), _NEWTON_BATCH, self.width)
        if root.ndim == 2:
            width = 1 if Device.current().is_cpu else max(1, min(width, self.width // len(theta)))

        def refit(rows: Array) -> tuple[Array, Array]:
            weights = self.weights_without(rows[None])[:, 0]
            solution = minimize(self.objective, weights, start(weights), jnp.int32(self.max_iter))
            return jnp.where(solution.converged, solution.theta - theta, 0), ~solution.converged

        def advance(state: tuple) -> tuple:
            shifts, failed, pending = state
            if width == 1:
                k = jnp.argmax(pending)
                shift, fails = refit(jnp.asarray(removed)[k])
            else:
                k = jax.lax.top_k(pending.astype(jnp.float32), width)[1]
                k = jnp.where(pending[k], k, k[0])
                shift, fails = jax.vmap(refit)(jnp.asarray(removed)[k])
            return shifts.at[k].set(shift), failed.at[k].set(fails), pending.at[k].set(False)

        return jax.lax.while_loop(lambda state: jnp.any(state[2]), advance, (shifts, pending, pending))[:2]

    def differentiable(self) -> "Removal":
        """With a full fit that is a function of the objective and the weights."""
        theta, nothing = self.full.theta, jnp.full((1, 1), len(self.weights), jnp.int32)
        shift = differentiable(self, nothing, jnp.zeros_like(theta)[None], self.full.converged[None])
        return evolve(self, full=self.full._replace(theta=theta + shift[0]))


@jax.custom_jvp
def differentiable(removal: Removal, removed: Array, shifts: Array, solved: Array) -> Array:
    """`shifts`, a line for each refit, as functions of the removal's objective, weights and full fit."""
    return shifts


@differentiable.defjvp
@jax.default_matmul_precision("highest")
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (removal, removed, _, solved), moved = primals, tangents[0]
    shifts, root = differentiable(*primals), removal.full.root

    # The checkpoint keeps one chunk's scores alive at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(removed: Array, shifts: Array, solved: Array) -> Array:
        def gradient(shifts: Array, removal: Removal) -> Array:
            thetas = removal.full.theta[:, None] + shifts
            return removal.objective.gradients(thetas, removal.weights_without(removed))

        def solve(product: Operator, b: Array) -> Array:
            # A failed refit has no derivative, but spoils only the results that use it.
            x, found = conjugate_gradients(
                product, lambda x: times(root, times(root.T, x)), jnp.where(solved[None], b, 0)
            )
            return jnp.where(found & (solved[None] | (b == 0)), x, jnp.nan)

        return implicit_tangent(gradient, shifts.T, (removal,), (moved,), solve).T

    return shifts, in_chunks(tangent, removal.width, removed, shifts, solved)
