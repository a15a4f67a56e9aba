"""The solver of a support vector machine's dual problem.

The rows of the basis stay exactly on the margin. A step moves one other coefficient until it reaches the
margin or a bound, or pushes a basic one to a bound. The basis's kernel matrix thus stays invertible even if K
is not, and the method ends after finitely many steps (Scheinberg, JMLR 2006). Nothing here is differentiated.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED
from jaxstab._core.numerics import batch_max
from jaxstab._core.pytree import Array, Module, evolve, tree_where
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import tolerance

_BUFFER = 32


class Sweeps(NamedTuple):
    """The kernel matrix swept on a basis B of rows (Goodnight, The American Statistician 1979).

    That tableau holds `−K_BB⁻¹`, `K_BB⁻¹ K_BN` and the Schur complement on the other rows N. A row joins or
    leaves B by an update of rank one. Updates wait here, so a step costs O(n) and refits share one table: the
    tableau is that table, zeroed outside the rows and columns `untouched`, plus `Σ weight·v vᵀ`.
    """

    basis: Array
    ones: Array  # the tableau's column for a vector of ones, which belongs to the intercept
    untouched: Array
    vectors: Array
    weights: Array
    count: Array  # type: ignore[assignment]  # hides the method of tuple

    @classmethod
    def none(cls, like: Array) -> "Sweeps":
        n = len(like)
        vectors = jnp.zeros((min(_BUFFER, n), n), like.dtype)
        rows = jnp.ones(n, bool)
        return cls(~rows, jnp.ones_like(like), rows, vectors, vectors[:, 0], jnp.int32(0))

    def column(self, row: Array, k: Array) -> Array:
        """Column k of the tableau, given row k of the table."""
        stored = jnp.where(self.untouched & self.untouched[k], row, 0)
        return stored + (self.weights * self.vectors[:, k]) @ self.vectors

    def swept(self, k: Array, column: Array, wanted: Array) -> "Sweeps":
        """If `wanted`, with row k moved into the basis or out of it. `column` is the tableau's column k."""
        is_k = (jnp.arange(len(column), dtype=k.dtype) == k) & wanted
        vector = jnp.where(is_k, jnp.where(self.basis, 1, -1), column)
        weight = jnp.where(wanted, -1 / column[k], 0)
        # Row and column k are replaced, not updated, which would cancel.
        is_next = jnp.arange(len(self.weights), dtype=self.count.dtype) == self.count
        return Sweeps(
            basis=self.basis ^ is_k,
            ones=jnp.where(is_k, 0, self.ones) + weight * self.ones[k] * vector,
            untouched=self.untouched & ~is_k,
            vectors=jnp.where(is_next[:, None], vector, jnp.where(is_k, 0, self.vectors)),
            weights=jnp.where(is_next, weight, self.weights),
            count=self.count + jnp.where(wanted, 1, 0),
        )

    def applied_to(self, table: Array) -> tuple[Array, "Sweeps"]:
        """The tableau written out, and an empty buffer."""
        stored = jnp.where(self.untouched[:, None] & self.untouched[None], table, 0)
        emptied = Sweeps.none(self.ones)._replace(basis=self.basis, ones=self.ones)
        return stored + (self.vectors.T * self.weights[None]) @ self.vectors, emptied


_MOST_REBUILDS = 4


class Iterate(NamedTuple):
    coef: Array
    offset: Array
    gradient: Array  # Kβ + b − y
    sweeps: Sweeps
    parked: Array  # between their bounds, but dependent on the basis, as a duplicate row is
    steps: Any = np.int32(0)
    rebuilds: Any = np.int32(0)
    stale: Any = np.False_  # rounding has spoilt the tableau, which must be rebuilt
    owns_table: Any = np.False_
    finished: Any = np.False_
    status: Any = np.int32(0)


class Solution(NamedTuple):
    """The intercept is the mean of `y − Kβ` over the two rows `anchors`."""

    coef: Array
    basis: Array
    anchors: Array
    status: Array


class Machine(Module):
    """The problem of one class against the rest, whose labels are the `signs` ±1.

    `alpha` is 1/C: one number, or for weighted rows one for each. Rows not `kept` must end at 0.
    """

    K: Array
    diagonal: Array
    lift: Array  # added to K: given Σβ = 0 it changes nothing, but makes every basis positive definite
    signs: Array
    alpha: Array
    kept: Array
    intercept: bool
    max_steps: int

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.K.dtype).eps)

    @property
    def box(self) -> tuple[Array, Array]:
        far = jnp.where(self.kept, self.signs / jnp.abs(self.alpha), 0)
        return jnp.minimum(far, 0), jnp.maximum(far, 0)

    def _noise(self, coef: Array) -> Array:
        """The rounding error of each row's margin."""
        return self.eps * (2 + jnp.sqrt(self.diagonal * (self.diagonal @ coef**2)))

    def _pulls(self, coef: Array, gradient: Array) -> tuple[Array, Array]:
        """The gain from each coefficient's rise and from its fall, or −∞ where a bound stops it."""
        low, high = self.box
        return jnp.where(coef < high, -gradient, -jnp.inf), jnp.where(coef > low, gradient, -jnp.inf)

    def _choose(self, at: Iterate, noise: Array, is_first: Array) -> tuple[Array, Array]:
        """The next coefficient to move, and whether any needs to."""
        low, high = self.box
        basis = at.sweeps.basis
        top = jnp.finfo(self.K.dtype).max
        score = jnp.maximum(*self._pulls(at.coef, at.gradient)) - 2 * noise
        score = jnp.where((at.coef > low) & (at.coef < high) & ~at.parked, top / 2, score)
        score = jnp.where(~self.kept & ((at.coef != 0) | basis), top, jnp.where(basis, 0, score))
        best, k = _largest(score)
        if self.intercept:
            # With an empty basis, a row that leaves needs another to take over its share of Σβ = 0.
            _, other = _largest(jnp.where(at.coef[k] > 0, *self._pulls(at.coef, at.gradient)))
            k = jnp.where(is_first & ~self.kept[k], other, k)
        # Without a hard margin the coefficients grow for ever. Stop once rounding swamps the margins.
        is_hopeless = (best < top) & (noise[k] > tolerance(self.K.dtype) ** 0.5)
        return k, (best > 0) & ~is_hopeless

    def _step(self, row_of: Callable[[Array], Array], at: Iterate) -> Iterate:
        low, high = self.box
        sweeps, coef, basis = at.sweeps, at.coef, at.sweeps.basis
        noise = self._noise(coef)
        is_first = ~jnp.any(basis) & self.intercept
        k, is_needed = self._choose(at, noise, is_first)
        rows = jnp.arange(len(coef), dtype=k.dtype)
        is_k = rows == k
        is_leaving = ~self.kept[k]
        slope = at.gradient[k]
        column = sweeps.column(row_of(k), k)
        size = self.diagonal + self.lift
        weight, total, spread = jnp.stack([sweeps.ones, column, size * column**2]) @ basis.astype(coef.dtype)

        # For a unit rise of β_k: the intercept's rise, then the fall of each basic coefficient and the rise
        # of each other row's margin.
        shift = (1 - total) / jnp.where(is_first, 1, weight) if self.intercept else 0
        response = column + shift * sweeps.ones
        sign = jnp.where(jnp.where(is_leaving, coef[k], slope) < 0, 1, -1).astype(coef.dtype)
        direction = sign * jnp.where(basis, -response, is_k.astype(coef.dtype))

        rounding = self.eps * (size[k] + spread)
        is_flat = (column[k] <= 16 * rounding) & ~is_first
        to_margin = jnp.abs(slope) / jnp.maximum(response[k], rounding)
        to_margin = jnp.where(is_flat & (jnp.abs(slope) <= 2 * noise[k]), 0, to_margin)
        to_margin = jnp.where(is_leaving, jnp.inf, to_margin)
        bound = jnp.where(direction > 0, high, low)
        lack, blocker = _largest(
            jnp.where(direction != 0, jnp.minimum((coef - bound) / direction, 0), -jnp.inf)
        )

        # The first row joins the basis by moving the intercept alone, and a basic row leaves it in place.
        moves = is_needed & ~is_first & ~basis[k]
        length = jnp.where(moves, jnp.minimum(to_margin, -lack), 0)
        is_blocked = moves & (-lack <= to_margin)
        is_free = is_needed & ~basis[k] & ~is_blocked
        moved = jnp.clip(coef + length * direction, jnp.minimum(low, coef), jnp.maximum(high, coef))
        lands = is_blocked & (length > 0) & (rows == blocker)
        jump = jnp.where(is_needed & is_first, -slope, 0)

        pivot = jnp.where(is_blocked, blocker, k)
        exits = is_needed & basis[pivot]
        return at._replace(
            coef=jnp.where(lands, bound, moved),
            offset=at.offset + jump + length * sign * shift,
            gradient=at.gradient + jump + jnp.where(basis, 0, length * sign * response),
            sweeps=sweeps.swept(pivot, sweeps.column(row_of(pivot), pivot), exits | (is_free & ~is_flat)),
            parked=(at.parked | (is_k & is_free & is_flat)) & ~exits,
            steps=at.steps + 1,
            finished=~is_needed,
        )

    def _check(self, at: Iterate) -> Iterate:
        """Test the conditions for an optimum on margins computed afresh, and decide how to go on."""
        gradient = self.K @ at.coef + at.offset - self.signs
        noise = self._noise(at.coef)
        violation = jnp.where(self.kept, jnp.maximum(*self._pulls(at.coef, gradient)), -jnp.inf)
        allowed = tolerance(self.K.dtype)
        wrong = ~(violation + noise < allowed) | ~jnp.isfinite(gradient)
        loose = violation > jnp.maximum(self.eps**0.6, 16 * noise)
        terms = jnp.stack([wrong, loose, at.coef, jnp.abs(at.coef)], dtype=noise.dtype)
        wrong, loose, total, size = terms @ jnp.ones_like(noise)
        good = wrong == 0
        if self.intercept:
            good &= jnp.abs(total) <= allowed * size
        stale = ~good | (loose > 0) | (at.rebuilds < 0)
        stale &= at.finished & (at.rebuilds < _MOST_REBUILDS)
        return at._replace(
            gradient=jnp.where(at.finished, gradient, at.gradient),
            stale=stale,
            finished=(at.finished & ~stale) | (at.steps >= self.max_steps),
            status=jnp.where(at.finished, jnp.where(good, 0, IMPRECISE), NOT_CONVERGED).astype(jnp.int32),
        )

    @cached_jit
    def _run(self, shared: Array, own: Array, at: Iterate) -> tuple[Array, Iterate]:
        """Rounds of steps, each ended by the optimum or a full buffer of sweeps.

        The first reads the table `shared`. Only a fit that needs more writes a table, into the space `own`.
        """

        def write(carry: tuple[Array, Array, Iterate]) -> tuple[Array, Array, Iterate]:
            _, own, at = carry
            own, sweeps = at.sweeps.applied_to(jnp.where(at.owns_table, own, shared))
            at = at._replace(
                sweeps=tree_where(at.stale, Sweeps.none(at.coef), sweeps),
                parked=at.parked & ~at.stale,
                rebuilds=at.rebuilds + at.stale.astype(at.rebuilds.dtype),
                owns_table=jnp.bool_(True),
            )
            return jnp.bool_(False), jnp.where(at.stale, self.K + self.lift, own), at

        def may_step(at: Iterate) -> Array:
            return ~at.finished & (at.sweeps.count < len(at.sweeps.weights)) & (at.steps < self.max_steps)

        def goes_on(at: Iterate) -> Array:
            # One answer for a whole batch, or vmap would copy every table to choose between old and new.
            # A round changes nothing in a fit that has finished.
            return batch_max(~at.finished)

        def one_round(carry: tuple[Array, Iterate]) -> tuple[Array, Iterate]:
            own, before = carry

            def row_of(k: Array) -> Array:
                return jnp.where(before.owns_table, own[k], shared[k])

            def step_if_allowed(_: Array, at: Iterate) -> Iterate:
                return tree_where(may_step(at), self._step(row_of, at), at)

            if Device.current().is_cpu:
                at = jax.lax.while_loop(may_step, partial(self._step, row_of), before)
            else:  # each test of a loop's condition would wait for the host
                at = jax.lax.fori_loop(0, _BUFFER, step_if_allowed, before)
            at = self._check(at)
            at = at._replace(status=jnp.where(before.finished, before.status, at.status))
            # A loop that runs once or never: a cond would copy the table.
            return jax.lax.while_loop(lambda carry: carry[0], write, (goes_on(at), own, at))[1:]

        return jax.lax.while_loop(lambda carry: goes_on(carry[1]), one_round, (own, at))

    def _started(self, at: Iterate) -> Iterate:
        """Reset the counts. With an intercept, one class alone has the fit β = 0 and b = its sign."""
        at = Iterate(at.coef, at.offset, at.gradient, at.sweeps, at.parked)
        if not self.intercept:
            return at
        mean = jnp.mean(self.signs, where=self.kept)
        is_alone = jnp.abs(mean) > 1 - 0.5 / len(self.signs)
        sign = jnp.sign(mean)
        return at._replace(
            coef=jnp.where(is_alone, 0, at.coef),
            offset=jnp.where(is_alone, sign, at.offset),
            gradient=jnp.where(is_alone, sign - self.signs, at.gradient),
        )

    def _solution(self, at: Iterate) -> Solution:
        low, high = self.box
        coef = at.coef
        nearest = jnp.where(coef - low < high - coef, low, high)
        gap = jnp.abs(coef - nearest)
        largest = jnp.max(jnp.abs(coef))
        # Σβ = 0 leaves no room for just one coefficient between its bounds.
        is_lone = (jnp.sum(gap > 0) == 1) & self.intercept
        coef = jnp.where(is_lone | (gap <= 4 * self.eps * largest), nearest, coef)

        # Without a free support vector any intercept in an interval is optimal; LIBSVM takes its middle.
        free = jnp.where(~is_lone & (gap > self.eps**0.6 * largest), jnp.where(at.sweeps.basis, 2, 1), 0)
        freest, on_margin = _largest(free)
        value, ends = _largest(jnp.stack(self._pulls(nearest, at.gradient)))
        anchors = jnp.where(freest > 0, on_margin, jnp.where(value > -jnp.inf, ends, ends[::-1]))
        return Solution(coef, at.sweeps.basis, anchors, at.status)

    def solve(self) -> tuple[Solution, tuple[Array, Iterate]]:
        """The solution, and a warm start for `solve_subsets`."""
        zeros = jnp.zeros_like(self.signs)
        at = Iterate(zeros, zeros[0], -self.signs, Sweeps.none(zeros), zeros > 0)
        table = self.K + self.lift
        # One rebuild is owed, to clear the rounding that the long way from zero leaves in the tableau.
        own, at = self._run(table, table, self._started(at)._replace(rebuilds=np.int32(-1)))
        table, sweeps = at.sweeps.applied_to(own)
        return self._solution(at), (table, at._replace(sweeps=sweeps))

    def solve_subsets(self, start: tuple[Array, Iterate], kept: Array) -> Solution:
        """The solution for each row of masks `kept`."""
        shared, warm = start

        def solve(own: Array, kept: Array) -> tuple[Array, Solution]:
            machine = evolve(self, kept=kept)
            own, at = machine._run(shared, own, machine._started(warm))
            return own, machine._solution(at)

        own: Array = jnp.zeros_like(shared)
        # On a CPU a batch would only wait for its slowest member.
        if Device.current().is_cpu:
            return jax.lax.scan(solve, own, kept)[1]
        return jax.vmap(solve, (None, 0))(own, kept)[1]


def _largest(values: Array) -> tuple[Array, Array]:
    """The maximum along the last axis, and its first position."""
    position = jax.lax.argmax(values, values.ndim - 1, jnp.uint32)  # unsigned: no wrapping to compile
    return jnp.take_along_axis(values, position[..., None], -1, mode="promise_in_bounds")[..., 0], position
