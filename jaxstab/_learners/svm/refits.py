"""The SVM's refits: solved from the full fit, and only where a removal can change the solution."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Doubles, Refits, Singles, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.batching import map_where
from jaxstab._core.flags import Flags
from jaxstab._core.pytree import Array, PyTree, evolve
from jaxstab._learners.svm.machine import Machine, by_class, margin_rounding
from jaxstab._learners.svm.solver import Iterate, Solution
from jaxstab._runtime.compilation import LIGHT
from jaxstab._runtime.device import Device

_CPU_CHUNK = 16


class FullFit(NamedTuple):
    """One machine's fit to all rows."""

    signs: Array
    margins: Array
    matters: Array
    status: Array
    start: tuple[Array, Iterate]
    coef: Array
    offset: Array


class _Without(NamedTuple):
    """For each fit without one row: its margins on all rows, the rows that matter to it, and its status."""

    margins: Array
    matters: Array
    status: Array


class SVMRefits(Refits):
    """`full` has a leading axis over the machines: one for two classes, and otherwise one for each class."""

    machine: Machine
    full: FullFit
    flags: Flags

    @property
    def _chunk(self) -> int:
        # Off a CPU, each refit of a chunk may come to hold a tableau of its own.
        held = 3 * self.n**2 * self.machine.K.dtype.itemsize
        return (
            _CPU_CHUNK if Device.current().is_cpu else max(1, min(Device.current().tile_bytes // held, 1024))
        )

    def _refit_where(
        self,
        full: FullFit,
        needed: Array,
        removed: Array,
        read: Callable[[Machine, Solution, Array], PyTree],
        otherwise: PyTree,
    ) -> PyTree:
        """`read` of the fit without each set of rows `removed` where `needed`, and `otherwise` elsewhere."""
        machine, everything = evolve(self.machine, signs=full.signs), jnp.ones(self.n, bool)

        def solve(positions: Array) -> PyTree:
            rows = jnp.asarray(removed).at[positions].get(mode="fill", fill_value=self.n)
            kept = jax.vmap(lambda rows: everything.at[rows].set(False, mode="drop"))(rows)
            solutions = machine.dual(everything).solve_subsets(full.start, kept)
            return jax.vmap(lambda solution, rows: read(machine, solution, rows % self.n))(solutions, rows)

        return map_where(needed & (full.status == 0), solve, otherwise, self._chunk)

    def without_one(self, i: Array) -> Singles:
        def read(machine: Machine, solution: Solution, rows: Array) -> _Without:
            return _Without(machine.margins(solution), machine.matters(solution), solution.status)

        def of_machine(full: FullFit) -> _Without:
            same = _Without(full.margins, full.matters, full.status)
            same = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (len(i), *leaf.shape)), same)
            return self._refit_where(full, full.matters[i], i[:, None], read, same)

        without = jax.lax.map(of_machine, self.full)
        prediction = by_class(without.margins[:, jnp.arange(len(i)), i])
        state = jax.tree.map(_swap, without._replace(matters=without.matters.astype(jnp.int8)))
        return Singles(prediction, jnp.max(without.status, axis=0), state)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        without = singles.state

        def of_machine(machine: tuple[Array, FullFit]) -> tuple[Array, Array]:
            k, full = machine
            # If i does not matter to the fit without j, that fit is also the fit without both.
            moves_j, moves_i = without.matters[j, k, i] != 0, without.matters[i, k, j] != 0
            on_j = without.margins[jnp.where(moves_j, i, j), k, j]
            on_i = without.margins[jnp.where(moves_i, j, i), k, i]
            known = jnp.stack([on_j, on_i], axis=1), without.status[i, k] | without.status[j, k]
            return self._refit_where(full, moves_j & moves_i, jnp.stack([j, i], axis=1), _on_rows, known)

        margins, status = jax.lax.map(of_machine, (jnp.arange(len(self.full.signs)), self.full))
        return Doubles(by_class(margins[..., 0]), by_class(margins[..., 1]), jnp.max(status, axis=0))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        def of_machine(full: FullFit) -> Predicted:
            def read(machine: Machine, solution: Solution, rows: Array) -> tuple[Any, ...]:
                coef, offset = machine.parameters(solution)
                moves = () if at is None else (coef - full.coef, offset - full.offset)
                return *_on_rows(machine, solution, rows), *moves

            needed = jnp.any(full.matters[removed.indices] & removed.is_row, axis=1)
            zeros = jnp.zeros((len(needed), self.n), full.coef.dtype)
            unmoved = () if at is None else (zeros, zeros[:, 0])
            same = full.margins[removed.indices], jnp.broadcast_to(full.status, needed.shape), *unmoved
            held_out, status, *moves = self._refit_where(full, needed, removed.rows, read, same)
            change = None if at is None else moves[0] @ at.shared + moves[1][:, None]
            return Predicted(held_out, status, change=change)

        found = jax.lax.map(of_machine, self.full)
        held_out, change = jax.tree.map(by_class, (found.held_out, found.change))
        return Predicted(held_out, jnp.max(found.status, axis=0), change=change)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        return by_class(_swap(singles.state.margins[i][:, :, rows]))

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        """The points share their kernel with the rows, of shape (rows, points)."""
        learner: Any = self.learner
        rows, origin = learner._shifted(self.X, None)
        kernel = jax.vmap(lambda x: learner._similarities(x - origin, rows), out_axes=1)(X)
        fitted = by_class(self.full.coef @ kernel + self.full.offset[:, None])
        return Points(X, fitted, jnp.max(self.full.status), kernel)

    def point_size(self, width: int) -> int:
        return self.n

    def fitted(self) -> Array:
        return by_class(self.full.margins)

    def rounding(self) -> Array:
        return margin_rounding(self.machine.diagonal, self.full.start[1].coef, self.machine.intercept)

    def preparation_flags(self) -> Flags:
        return self.flags

    def refit_cost(self, width: int) -> Work:
        # Shapes cannot tell how many pairs need solving. This assumes that a quarter of the rows matter, and
        # counts a solve's many small steps by their measured time.
        flops = len(self.full.signs) * self.n * (2.0 * self.n + 6e3)
        if width > 1:
            fits = Device.current().tile_bytes // (width * self.n * self.machine.K.dtype.itemsize)
            tile = max(1, min(self._chunk, fits))
            return Work(tile, tile, 16 * flops + 1e3 * width * self.n)
        if not Device.current().is_cpu:
            return Work(self.n, 64 * self._chunk, flops)
        pairs = int(min(4096, max(256, 2e10 / flops)))
        return Work(4 * _CPU_CHUNK, pairs, flops, single_cost=4, options=LIGHT)


def _on_rows(machine: Machine, solution: Solution, rows: Array) -> tuple[Array, Array]:
    return machine.margins(solution, rows), solution.status


def _swap(values: Array) -> Array:
    return jnp.swapaxes(values, 0, 1)
