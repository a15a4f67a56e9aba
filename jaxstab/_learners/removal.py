"""How far the minimum of a smooth objective shifts when rows are removed.

A batch of refits shares the data, so each round of L-BFGS is a few matrix products. It runs in coordinates
that make the full fit's Hessian the identity, and Newton's method takes over whatever it leaves in doubt.
`removed` has the shape (refits, rows), and is padded with the number of rows.
"""

import functools
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import RowSets
from jaxstab._contracts.learner import NOT_CONVERGED, Work
from jaxstab._core.pytree import Array, Module, evolve, field, not_none, take
from jaxstab._learners.base import in_chunks, tile_size
from jaxstab._learners.smooth_solver import (
    Operator,
    conjugate_gradients,
    contraction,
    dot,
    implicit_tangent,
    norm,
    quasi_newton,
    times,
)
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device

_QUASI_NEWTON_ROUNDS = 30
_NEWTON_BATCH = 64
_CPU_CHUNK_BYTES = 2**19
_CPU_TILE_FLOPS = 4e9
_CHUNKS_IN_TILE = 64
# For fewer chunks, or fewer rows times parameters, a sort saves less than it takes to compile.
_FEWEST_CHUNKS_SORTED = 12
_LEAST_SIZE_SORTED = 2**13


def chunk_width(bytes_each: int) -> int:
    """How many refits to iterate at once. On a CPU their arrays over the rows should stay in cache."""
    if Device.current().is_cpu:
        return 16 * max(1, min(round(_CPU_CHUNK_BYTES / bytes_each / 16), 4))
    return tile_size(16 * bytes_each, 2**14)


def fit_status(solved: Array, earlier: Any = 0) -> Array:
    """A fit's status, unless the `earlier` fit that it started from has failed already."""
    return jnp.where(solved | (earlier != 0), earlier, NOT_CONVERGED).astype(jnp.int32)


class Shifts(NamedTuple):
    """For each refit: the `shift` of θ and its `status`, and then what L-BFGS alone found.

    That is a `whitened` shift, the `rate` of `contraction` there, and an entry of `Removal.updates` or None.
    """

    shift: Array
    status: Array
    whitened: Array
    rate: Array
    update: Array | None


class Removal(Module):
    """The `full` fit of an objective under these `weights`, with its `theta`, `root` and `converged`.

    `width` refits run at once. They stop at a whitened gradient of `threshold`, or of `accuracy` times their
    shift. Without row i, the whitened inverse Hessian is about `I + updates[i]ᵀ updates[i]`.
    """

    objective: Any
    weights: Array
    full: Any
    max_iter: int
    width: int
    threshold: Array | None = field(default=None, kw_only=True)
    accuracy: Array | None = field(default=None, kw_only=True)
    updates: Array | None = field(default=None, kw_only=True)

    @property
    def has_hessian(self) -> bool:
        return getattr(self.full.root, "ndim", None) == 2

    def weights_without(self, removed: Array) -> Array:
        """Of shape (rows, refits)."""
        return jnp.where(RowSets.of(removed, len(self.weights)).kept.T, self.weights[:, None], 0)

    def gradients(self, shifts: Array, removed: Array) -> Array:
        """Of each refit's objective, at the full fit plus that refit's column of `shifts`."""
        return self.objective.gradient(self.full.theta[:, None] + shifts, self.weights_without(removed))

    def newton(self, weights: Array, start: Array) -> Any:
        """One careful fit, for which `start` is a guess."""
        raise NotImplementedError

    def row_updates(self, removed: Array) -> Array:
        """The removed rows' `updates`, stacked, each with a column for each refit."""
        updates = jnp.take(not_none(self.updates), removed, axis=0, fill_value=0)
        return jnp.moveaxis(updates.reshape(len(removed), -1, updates.shape[-1]), 0, -1)

    def preconditioner(self, removed: Array) -> Operator:
        """In the whitened coordinates. It leaves out the coupling of the rows."""
        if self.updates is None or removed.shape[1] != 2:
            return lambda vectors: vectors
        updates = list(self.row_updates(removed))
        return lambda vectors: vectors + sum(u * dot(u, vectors) for u in updates)

    def inverse_hessian(self, removed: Array) -> Operator:
        """An approximation, in θ."""
        root = self.full.root
        precondition = self.preconditioner(removed)
        return lambda vectors: times(root, precondition(times(root.T, vectors)))

    def _whitened_gradients(self, removed: Array, shifts: Array) -> Array:
        return self.full.root.T @ self.gradients(self.full.root @ shifts, removed)

    def _limit(self, shifts: Array) -> Array:
        return jnp.maximum(not_none(self.threshold), not_none(self.accuracy) * norm(shifts))

    def certify(self, removed: Array, shifts: Array, size: Array, guess: tuple, wanted: Array) -> tuple:
        """The rates and updates at these whitened `shifts`, whose gradients have this `size`.

        Two rows take no more curvature than the sum of their rates. If that leaves half, and the guess was
        about right, the minimum is isolated.
        """
        start, summed = guess
        as_expected = (summed < 0.5) & (norm(shifts - start) <= norm(start))
        rate, update = contraction(
            lambda move: self._whitened_gradients(removed, shifts + move),
            shifts,
            self._limit(shifts),
            wanted & ~as_expected,
        )
        return jnp.where(as_expected, summed, rate), update.T[:, None]

    def iterate(self, removed: Array, start: Array, rate: Array, wanted: Array) -> tuple:
        """`Shifts` less the status, from a guess at the whitened ones. A rate below 1 means success."""
        if not self.has_hessian:
            return start, start, rate, None
        shifts, size = quasi_newton(
            functools.partial(self._whitened_gradients, removed),
            self.preconditioner(removed),
            start.T,
            lambda shifts: jnp.where(wanted[None], self._limit(shifts), jnp.inf),
            min(self.max_iter, _QUASI_NEWTON_ROUNDS),
        )
        is_small = wanted[None] & (size <= 1.1 * self._limit(shifts))  # which the last step moved
        rate, update = self.certify(removed, shifts, size, (start.T, rate[None]), is_small)
        # What came close is still a good start.
        shifts = jnp.where(size <= 1e3 * self._limit(shifts), shifts, 0)
        return (self.full.root @ shifts).T, shifts.T, jnp.where(is_small, rate, jnp.inf)[0], update

    def rescue(self, removed: Array, shifts: Array, pending: Array) -> tuple[Array, Array]:
        """`shifts`, with Newton's method for those `pending`, and where that failed."""
        theta = self.full.theta
        width = min(len(removed), _NEWTON_BATCH)
        if self.has_hessian:
            width = 1 if Device.current().is_cpu else max(1, min(width, self.width // theta.size))

        def refit(rows: Array, shift: Array) -> tuple[Array, Array]:
            solution = self.newton(self.weights_without(rows[None])[:, 0], theta + shift)
            return solution.theta - theta, ~solution.converged

        def advance(state: tuple) -> tuple:
            shifts, failed, pending = state
            if width == 1:
                k = jnp.argmax(pending)
                shift, fails = refit(removed[k], shifts[k])
            else:
                k = jax.lax.top_k(pending.astype(jnp.float32), width)[1]
                k = jnp.where(pending[k], k, k[0])
                shift, fails = jax.vmap(refit)(removed[k], shifts[k])
            return shifts.at[k].set(shift), failed.at[k].set(fails), pending.at[k].set(False)

        return jax.lax.while_loop(lambda state: jnp.any(state[2]), advance, (shifts, pending, pending))[:2]

    @cached_jit
    def _chunk(self, removed: Array, start: Array, rate: Array, status: Array, is_trusted: Array) -> Shifts:
        fixed = jax.lax.stop_gradient(self)
        wanted = status == 0
        shifts, whitened, rate, update = fixed.iterate(removed, start, rate, wanted)
        shifts, failed = fixed.rescue(removed, shifts, wanted & ~((rate < 1) & is_trusted))
        solved = wanted & ~failed
        shifts = _differentiable(self, removed, shifts, solved)
        return Shifts(shifts, fit_status(solved, status), whitened, rate, update)

    def without(self, removed: Array, status: Array, is_trusted: Any = True, alone: Any = None) -> Shifts:
        """The refits whose `status` is 0 so far. Newton's method repeats any for which L-BFGS is not trusted.

        Given `alone`, the `Shifts` of single rows, a pair starts from the sum of its rows'.
        """
        if removed.shape[1] == 1:  # rows and pairs then compile to the same kernels
            removed = jnp.pad(removed, ((0, 0), (0, 1)), constant_values=len(self.weights))
        count = len(removed)
        theta = self.full.theta
        guess = [jnp.zeros((count, len(theta)), theta.dtype), jnp.ones(count, theta.dtype)]
        if alone is not None:
            guess = [each[removed[:, 0]] + each[removed[:, 1]] for each in (alone.whitened, alone.rate)]
        operands = (removed, *guess, jnp.broadcast_to(status, count), jnp.broadcast_to(is_trusted, count))
        is_few = count < _FEWEST_CHUNKS_SORTED * self.width
        if alone is None or is_few or alone.shift.size < _LEAST_SIZE_SORTED:
            return in_chunks(self._chunk, self.width, *operands)
        # A chunk iterates until its hardest refit is done, so like goes with like.
        sizes = jnp.where(alone.rate < 1, norm(alone.whitened.T)[0], jnp.inf)[removed]
        difficulty = jnp.prod(sizes, axis=1) * jnp.max(sizes, axis=1)
        order = jnp.argsort(difficulty.astype(jnp.float32), stable=False)
        back = jnp.zeros_like(order).at[order].set(jnp.arange(count, dtype=order.dtype))
        return take(in_chunks(self._chunk, self.width, *take(operands, order)), back)

    def work(self, flops: float, width: int, **options: Any) -> Work:
        """For refits of so many operations, which each lack `width` rows."""
        theta = self.full.theta
        chunks = tile_size(8 * self.width * (theta.size + width) * theta.dtype.itemsize, _CHUNKS_IN_TILE)
        if Device.current().is_cpu:
            chunks = min(chunks, int(_CPU_TILE_FLOPS / (flops * self.width)))
        tile = max(1, chunks) * self.width
        return Work(tile, tile, flops, **options)

    def differentiable(self) -> Self:
        """With a full fit that is a function of the objective and the weights."""
        theta = self.full.theta
        no_rows = jnp.zeros((1, 0), jnp.int32)
        shift = _differentiable(self, no_rows, jnp.zeros_like(theta)[None], self.full.converged[None])
        return evolve(self, full=self.full._replace(theta=theta + shift[0]))


@jax.custom_jvp
def _differentiable(removal: Removal, removed: Array, shifts: Array, solved: Array) -> Array:
    # Under vmap the result must be batched whenever its tangent is. `solved` is, even if `shifts` is 0.
    return jnp.where(solved[:, None], shifts, 0)


@_differentiable.defjvp
@jax.default_matmul_precision("highest")
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    removal, removed, _, solved = primals
    shifts = _differentiable(*primals)

    def gradient(shifts: Array, removal: Removal) -> Array:
        return Removal.gradients(removal, shifts, removed)

    def solve(product: Operator, b: Array) -> Array:
        inverse = removal.inverse_hessian(removed)
        if removal.has_hessian and not removed.size:
            return jnp.where(solved[None], inverse(b), jnp.nan)
        # A failed refit has no derivative, but spoils only the results that use it.
        x, found = conjugate_gradients(product, inverse, jnp.where(solved[None], b, 0))
        return jnp.where(found & (solved[None] | (b == 0)), x, jnp.nan)

    # The checkpoint keeps one chunk's scores alive at a time.
    @functools.partial(jax.checkpoint, prevent_cse=False)
    def tangent(shifts: Array, moved: Removal) -> Array:
        return implicit_tangent(gradient, shifts.T, (removal,), (moved,), solve).T

    return shifts, tangent(shifts, tangents[0])
