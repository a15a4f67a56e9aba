"""Support vector machines, refitted only where a removal can change the solution."""

import functools
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import IMPRECISE, Doubles, Refits, Singles, Work
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import COUNT, NON_NEGATIVE
from jaxstab._core.numerics import batch_max, map_where, safe_divide, settle_ties, tie_width, unless_failed
from jaxstab._core.pytree import Array, PyTree, evolve, field, take, tree_where
from jaxstab._learners.base import ClassWeighted, KernelLearner, class_weight_field, tile_size
from jaxstab._learners.svm_solver import Iterate, Machine, Solution
from jaxstab._runtime.compilation import XLA_FAST_COMPILE, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import inverse_cholesky, tolerance
from jaxstab.kernels import Kernel, Linear

# A basis up to this size is gathered before it is factored.
_SMALL_BASIS = 128


def _solve_on_basis(K: Array, lift: Array, basis: Array, values: Array) -> Array:
    """Solve with `K + lift` on the rows of the basis; 0 on the others."""
    n = len(K)

    def multiply(v: Array) -> Array:
        kept = jnp.where(basis, v, 0)
        return jnp.where(basis, K @ kept + lift * jnp.sum(kept), v)

    def solve_among(size: int, v: jax.Array) -> jax.Array:
        rows = jnp.argsort(~basis)[:size]
        inside = basis[rows, None] & basis[None, rows]
        block = jnp.where(inside, K[jnp.ix_(rows, rows)] + lift, jnp.eye(size, dtype=K.dtype))
        root = inverse_cholesky(block)
        return v.at[rows].set(root.T @ (root @ v[rows]))

    def solve(_: object, v: jax.Array) -> Array:
        if n <= _SMALL_BASIS:
            return solve_among(n, v)
        small = batch_max(jnp.sum(basis)) <= _SMALL_BASIS
        return jax.lax.cond(small, *(functools.partial(solve_among, size) for size in (_SMALL_BASIS, n)), v)

    return jax.lax.custom_linear_solve(multiply, jnp.where(basis, values, 0), solve, symmetric=True)


@jax.custom_jvp
def _coefficients(machine: Machine, coef: Array, basis: Array) -> Array:
    """`coef`, as a function of K and alpha: basic rows stay on the margin, and the others on their bounds."""
    return coef


@_coefficients.defjvp
@jax.default_matmul_precision("highest")
def _coefficients_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    machine, _, basis = primals
    coef = _coefficients(*primals)
    solve = functools.partial(_solve_on_basis, machine.K, machine.lift, basis)
    bounded = jnp.where(basis, 0, -coef * safe_divide(1, machine.alpha) * tangents[0].alpha)
    basic = solve(-(coef @ tangents[0].K + bounded @ machine.K))
    if machine.intercept:
        ones = solve(jnp.ones_like(coef))
        basic -= safe_divide(ones, jnp.sum(ones)) * jnp.sum(basic + bounded)
    return coef, basic + bounded


def margin_rounding(diagonal: Array, coef: Array, intercept: bool) -> Array:
    """How far rounding may move a typical margin, given the kernel's diagonal and each machine's `coef`."""
    sizes, squares = jax.lax.stop_gradient((jnp.abs(diagonal), coef**2))
    typical = safe_divide(squares @ sizes, jnp.sqrt(jnp.sum(squares, axis=-1)))
    return jnp.minimum(tie_width(sizes.dtype) * (int(intercept) + jnp.max(typical)), tolerance(sizes.dtype))


def by_class(values: Array) -> Array:
    """The leading axis over machines, moved to the end; dropped for two classes."""
    return values[0] if len(values) == 1 else jnp.moveaxis(values, 0, -1)


class Fit(NamedTuple):
    """One machine's fit, with its `margins` on all rows.

    A row `matters` if its removal may change the fit: it is a support vector, or fixes the intercept.
    """

    coef: Array
    offset: Array
    margins: Array
    matters: Array
    status: Array

    @staticmethod
    def of(machine: Machine, solution: Solution) -> "Fit":
        coef = _coefficients(machine, solution.coef, solution.basis)
        scores = coef @ machine.K
        offset = jnp.zeros((), coef.dtype)
        matters = solution.coef != 0
        if machine.intercept:
            offset = jnp.mean((machine.signs - scores)[solution.anchors])
            matters |= jnp.isin(jnp.arange(len(coef), dtype=solution.anchors.dtype), solution.anchors)
        return Fit(coef, offset, scores + offset, matters, solution.status)


class FullFit(NamedTuple):
    """One machine's fit to all rows, and the `start` that it gives the refits."""

    signs: Array
    fit: Fit
    start: tuple[Array, Iterate]


def _fit_each(machines: Machine) -> FullFit:
    def fit(signs: Array) -> FullFit:
        machine = evolve(machines, signs=signs)
        solution, start = jax.lax.stop_gradient(machine).solve()
        return FullFit(signs, Fit.of(machine, solution), start)

    return jax.lax.map(fit, machines.signs)


_CPU_CHUNK = 16


class SVMRefits(Refits):
    """`full` has a leading axis over the machines: one for two classes, and otherwise one for each class."""

    learner: "SVM"
    machines: Machine
    full: FullFit

    @property
    def _chunk(self) -> int:
        # Off a CPU, each refit of a chunk may come to hold a tableau of its own.
        nbytes = 3 * self.n**2 * self.machines.K.dtype.itemsize
        return _CPU_CHUNK if Device.current().is_cpu else tile_size(nbytes, 1024)

    def _refit_where(
        self, full: FullFit, needed: Array, removed: Array, read: Callable[[Fit, Array], PyTree]
    ) -> PyTree:
        """`read(fit, rows)` for each set of rows `removed`, of the full fit unless a refit is `needed`."""
        machine = evolve(self.machines, signs=full.signs)

        def solve(positions: Array) -> PyTree:
            sets = RowSets.of(jnp.take(removed, positions, axis=0, fill_value=self.n), self.n)
            solutions = jax.lax.stop_gradient(machine).solve_subsets(full.start, sets.kept)
            return jax.vmap(read)(jax.vmap(Fit.of, (None, 0))(machine, solutions), sets.indices)

        unchanged = jax.vmap(read, (None, 0))(full.fit, removed % self.n)
        return map_where(needed & (full.fit.status == 0), solve, unchanged, self._chunk)

    def without_one(self, i: Array) -> Singles:
        def read(fit: Fit, _: Array) -> tuple[Array, ...]:
            return fit.margins, fit.matters.astype(jnp.int8), fit.status

        def of_machine(full: FullFit) -> PyTree:
            return self._refit_where(full, full.fit.matters[i], i[:, None], read)

        found = jax.lax.map(of_machine, self.full)
        margins, _, status = found
        state = [jnp.swapaxes(part, 0, 1) for part in found]
        return Singles(by_class(margins[:, jnp.arange(len(i)), i]), jnp.max(status, axis=0), state)

    def without_two(self, singles: Singles, i: Array, j: Array) -> Doubles:
        margins, matters, status = singles.state

        def read(fit: Fit, rows: Array) -> Doubles:
            return Doubles(fit.margins[rows[0]], fit.margins[rows[1]], fit.status)

        def of_machine(k: Array) -> Doubles:
            # If i does not matter to the fit without j, that fit is also the fit without both.
            moves_j, moves_i = matters[j, k, i] != 0, matters[i, k, j] != 0
            on_j = margins[jnp.where(moves_j, i, j), k, j]
            on_i = margins[jnp.where(moves_i, j, i), k, i]
            known = Doubles(on_j, on_i, status[i, k] | status[j, k])
            needed = moves_j & moves_i
            solved = self._refit_where(take(self.full, k), needed, jnp.stack([j, i], axis=1), read)
            return tree_where(needed, solved, known)

        found = jax.lax.map(of_machine, jnp.arange(len(self.full.signs)))
        return Doubles(by_class(found.on_j), by_class(found.on_i), jnp.max(found.status, axis=0))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        def of_machine(full: FullFit) -> Predicted:
            def read(fit: Fit, rows: Array) -> tuple[Array, ...]:
                return fit.margins[rows], fit.status, fit.coef - full.fit.coef, fit.offset - full.fit.offset

            needed = jnp.any(full.fit.matters[removed.indices] & removed.is_row, axis=1)
            held_out, status, coef, offset = self._refit_where(full, needed, removed.rows, read)
            change = None if at is None else coef @ at.shared + offset[:, None]
            return Predicted(held_out, status, change=change)

        found = jax.lax.map(of_machine, self.full)
        held_out, change = jax.tree.map(by_class, (found.held_out, found.change))
        return Predicted(held_out, jnp.max(found.status, axis=0), change=change)

    def predict_without(self, singles: Singles, i: Array, rows: Array) -> Array:
        margins = singles.state[0][i][:, :, rows]
        return by_class(jnp.swapaxes(margins, 0, 1))

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        """The points share their kernel with the rows, of shape (rows, points)."""
        rows, origin = self.learner._shifted(self.X, None)
        kernel = jax.vmap(lambda x: self.learner._similarities(x - origin, rows), out_axes=1)(X)
        coef, offset, _, _, status = self.full.fit
        return Points(X, by_class(coef @ kernel + offset[:, None]), jnp.max(status), kernel)

    def point_size(self, width: int) -> int:
        return self.n

    def fitted(self) -> Array:
        return by_class(self.full.fit.margins)

    def rounding(self) -> Array:
        return margin_rounding(self.machines.diagonal, self.full.fit.coef, self.machines.intercept)

    def preparation_flags(self) -> Flags:
        return self.learner.status_flags(jnp.max(self.full.fit.status))

    def refit_cost(self, width: int) -> Work:
        # Shapes cannot tell how many pairs need solving. This assumes that a quarter of the rows matter, and
        # counts a solve's many small steps by their measured time.
        flops = len(self.full.signs) * self.n * (2.0 * self.n + 6e3)
        if width > 1:
            tile = tile_size(width * self.n * self.machines.K.dtype.itemsize, self._chunk)
            return Work(tile, tile, 16 * flops + 1e3 * width * self.n)
        if not Device.current().is_cpu:
            return Work(self.n, 1024 * self._chunk, flops)
        pairs = int(min(4096, max(256, 2e10 / flops)))
        return Work(4 * _CPU_CHUNK, pairs, flops, single_cost=4, options=XLA_FAST_COMPILE)


NOT_SEPARABLE = Kind(
    "not-separable",
    "The classes are not separable with this kernel, to this precision, so no hard margin exists",
    "Use alpha > 0 or a richer kernel; a very narrow margin needs float64.",
)


class SVMModel(NamedTuple):
    """The margin is `kernel(x − origin, X) @ dual_coef + intercept`. A failed fit's coefficients are NaN.

    `dual_coef` has the sign of each row's label, and with more than two classes a column for each class.
    """

    dual_coef: Array
    intercept: Array
    status: Array
    X: Array
    origin: Array

    @property
    def support(self) -> Array:
        """Whether each row is a support vector, of any class's machine."""
        nonzero = self.dual_coef != 0
        return nonzero.any(axis=-1) if self.dual_coef.ndim == self.X.ndim else nonzero


class SVM(ClassWeighted, KernelLearner):
    """Minimises `Σ max(0, 1 − y·(f(x) + b)) + (alpha/2)·‖f‖²`, so `alpha = 1/C`; 0 is the hard margin.

    With `intercept`, b is free and unpenalised. More than two classes get one machine each, against the rest.
    `max_steps` limits the solver's steps in one fit, by default to 1,000 and 50 more for each row.
    `class_weight` is as for `Logistic`; with it or with `weights=`, refits are real.
    """

    alpha: float = 1.0
    kernel: Kernel | Callable[[Array, Array], Array] = Linear()
    intercept: bool = True
    max_steps: int | None = field(default=None, kw_only=True)
    class_weight: Any = class_weight_field()

    output = "margin"

    _constraints: ClassVar = {"alpha": NON_NEGATIVE, "max_steps": COUNT}

    def _machines(self, X: Array, y: Array, weights: Array | None) -> Machine:
        """The machines share everything but `signs`, which has a row for each."""
        count = self.class_count(y)
        positive = jnp.arange(1 if count == 2 else 0, count)
        K = self._gram(X, copies=5 + 4 * len(positive))
        is_positive = positive[:, None] == jnp.ravel(y).astype(positive.dtype)[None]
        signs = jnp.where(is_positive, 1, -1).astype(K.dtype)
        diagonal = jax.lax.stop_gradient(jnp.abs(jnp.diag(K)))
        typical = jnp.mean(diagonal)
        lift = jnp.where(typical > 0, typical, 1) if self.intercept else jnp.zeros_like(typical)
        steps = min(self.max_steps or 1000 + 50 * len(X), 2**31 - 1)
        alpha = jnp.asarray(self.alpha, K.dtype)
        kept: Array = jnp.ones(len(X), bool)
        if weights is not None:
            kept = weights != 0
            alpha /= jnp.where(kept, weights, 1)
        return Machine(K, diagonal, lift, signs, alpha, kept, self.intercept, steps)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> SVMModel:
        X, weights = self._read_table(X, y, weights)
        X, origin = self._shifted(X, weights)
        return SVMModel(*_parameters(self._machines(X, y, weights)), X, origin)

    fit_weighted = fit

    def predict(self, model: SVMModel, x: Array) -> Array:
        margins = self._similarities(x - model.origin, model.X) @ model.dual_coef + model.intercept
        diagonal = jax.vmap(lambda row: self._similarities(row, row[None])[0])(jnp.asarray(model.X))
        width = margin_rounding(diagonal, model.dual_coef.T, self.intercept)
        return settle_ties(margins, width, lone=model.dual_coef.ndim == 1)

    def converged(self, model: SVMModel) -> Array:
        return model.status == 0

    def fit_status(self, model: SVMModel) -> Array:
        return jnp.where(model.status != 0, model.status, super().fit_status(model))

    def status_flags(self, status: Array) -> Flags:
        """Without a hard margin the coefficients grow until rounding swamps the margins."""
        return Flags().add(NOT_SEPARABLE, (self.alpha == 0) & (status == IMPRECISE))

    @property
    def refits_are_fits(self) -> bool:
        return self.class_weight is not None or super().refits_are_fits

    def refits(self, X: Array, y: Array) -> Refits:
        if self.class_weight is not None:
            return Refits(self, X, y)
        X, _ = self._read_table(X, y)
        machines = self._machines(self._shifted(X, None)[0], y, None)
        return SVMRefits(self, X, y, machines, _fit_each(machines))


@cached_jit
def _parameters(machines: Machine) -> tuple[Array, Array, Array]:
    coef, offset, _, _, status = _fit_each(machines).fit
    coef, offset = (unless_failed(jnp.all(status == 0), by_class(part), jnp.nan) for part in (coef, offset))
    return coef, offset, jnp.max(status)
