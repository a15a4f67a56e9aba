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
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field
from jaxstab._learners.base import ClassWeighted, KernelLearner, class_weight_field, tile_size
from jaxstab._learners.svm_solver import Dual, Iterate, Solution
from jaxstab._runtime.compilation import XLA_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import inverse_cholesky, tolerance
from jaxstab.kernels import Kernel, Linear

# A basis up to this size is gathered before it is factored.
_SMALL_BASIS = 128


def _solve_on_basis(K: Array, lift: Array, basis: Array, values: Array) -> Array:
    """Solve with `K + lift` on the rows of the basis; 0 on the others."""
    n, inside = len(K), basis[:, None]

    def multiply(v: Array) -> Array:
        kept = jnp.where(inside, v, 0)
        return jnp.where(inside, K @ kept + lift * jnp.sum(kept, axis=0, keepdims=True), v)

    def solve_among(size: int, v: jax.Array) -> jax.Array:
        rows = jnp.argsort(~basis)[:size]
        block = jnp.where(
            inside[rows] & basis[None, rows],
            K[rows[:, None], rows[None]] + lift,
            jnp.eye(size, dtype=K.dtype),
        )
        root = inverse_cholesky(block)
        return v.at[rows].set(root.T @ (root @ v[rows]))

    def solve(_: object, v: jax.Array) -> Array:
        if n <= _SMALL_BASIS:
            return solve_among(n, v)
        small = batch_max(jnp.sum(basis)) <= _SMALL_BASIS
        return jax.lax.cond(small, *(functools.partial(solve_among, size) for size in (_SMALL_BASIS, n)), v)

    return jax.lax.custom_linear_solve(multiply, jnp.where(inside, values, 0), solve, symmetric=True)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _coefficients(intercept: bool, K: Array, alpha: Array, lift: Array, coef: Array, basis: Array) -> Array:
    """`coef`, as a function of K and alpha: basic rows stay on the margin, and the others on their bounds."""
    return coef


@_coefficients.defjvp
@jax.default_matmul_precision("highest")
def _coefficients_jvp(
    intercept: bool, primals: tuple[Array, ...], tangents: tuple[Array, ...]
) -> tuple[Array, Array]:
    (K, alpha, lift, _, basis), (dK, dalpha, *_) = primals, tangents
    coef = _coefficients(intercept, *primals)
    bounded = jnp.where(basis, 0, -coef * safe_divide(1, alpha) * dalpha)
    basic = _solve_on_basis(K, lift, basis, -(coef @ dK + bounded @ K)[:, None])[:, 0]
    if intercept:
        ones = _solve_on_basis(K, lift, basis, jnp.ones((len(K), 1), K.dtype))[:, 0]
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


class Machine(Module):
    """`signs` are the labels as ±1. `alpha` is one number, or for weighted rows one for each."""

    K: Array
    signs: Array
    alpha: Array
    diagonal: Array
    lift: Array
    intercept: bool
    max_steps: int

    def dual(self, kept: Array) -> Dual:
        K, cost = jax.lax.stop_gradient((self.K, 1 / jnp.abs(self.alpha)))
        return Dual(K, self.diagonal, self.lift, self.signs, cost, kept, self.intercept, self.max_steps)

    def parameters(self, solution: Solution) -> tuple[Array, Array]:
        """The dual coefficients and the intercept, with their derivatives."""
        anchors = solution.anchors
        coef = _coefficients(self.intercept, self.K, self.alpha, self.lift, solution.coef, solution.basis)
        if not self.intercept:
            return coef, jnp.zeros((), coef.dtype)
        return coef, jnp.mean(self.signs[anchors] - self.K[anchors] @ coef)

    def margins(self, solution: Solution, rows: Array | None = None) -> Array:
        coef, offset = self.parameters(solution)
        return (coef @ self.K if rows is None else self.K[rows] @ coef) + offset

    def matters(self, solution: Solution) -> Array:
        """The rows whose removal may change this fit: support vectors, and those that fix the intercept."""
        support = solution.coef != 0
        return support.at[solution.anchors].set(True) if self.intercept else support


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
        return _CPU_CHUNK if Device.current().is_cpu else tile_size(held, 1024)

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
            tile = tile_size(width * self.n * self.machine.K.dtype.itemsize, self._chunk)
            return Work(tile, tile, 16 * flops + 1e3 * width * self.n)
        if not Device.current().is_cpu:
            return Work(self.n, 64 * self._chunk, flops)
        pairs = int(min(4096, max(256, 2e10 / flops)))
        return Work(4 * _CPU_CHUNK, pairs, flops, single_cost=4, options=XLA_LEVEL_1)


def _on_rows(machine: Machine, solution: Solution, rows: Array) -> tuple[Array, Array]:
    return machine.margins(solution, rows), solution.status


def _swap(values: Array) -> Array:
    return jnp.swapaxes(values, 0, 1)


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

    def _machines(self, X: Array, y: Array) -> Machine:
        """The machines share everything but `signs`, which has a row for each."""
        count = self.class_count(y)
        positive = jnp.arange(1 if count == 2 else 0, count)
        K = self._gram(X, copies=5 + 4 * len(positive))
        is_positive = positive[:, None] == jnp.ravel(y).astype(positive.dtype)[None]
        signs = jnp.where(is_positive, 1, -1).astype(K.dtype)
        diagonal = jax.lax.stop_gradient(jnp.abs(jnp.diag(K)))
        typical = jnp.mean(diagonal)
        lift = jnp.where(typical > 0, typical, 1) * int(self.intercept)
        steps = min(self.max_steps or 1000 + 50 * len(X), 2**31 - 1)
        return Machine(K, signs, jnp.asarray(self.alpha, K.dtype), diagonal, lift, self.intercept, steps)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> SVMModel:
        X, weights = self._read_table(X, y, weights)
        X, origin = self._shifted(X, weights)
        coef, offset, status = _fit_machines(self._machines(X, y), weights)
        return SVMModel(coef, offset, status, X, origin)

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
        machines = self._machines(self._shifted(X, None)[0], y)

        def fit(signs: Array) -> FullFit:
            machine = evolve(machines, signs=signs)
            solution, start = machine.dual(jnp.ones(len(X), bool)).solve()
            margins, matters = machine.margins(solution), machine.matters(solution)
            return FullFit(signs, margins, matters, solution.status, start, *machine.parameters(solution))

        full = jax.lax.map(fit, machines.signs)
        return SVMRefits(self, X, y, machines, full, self.status_flags(jnp.max(full.status)))


@cached_jit
def _fit_machines(machines: Machine, weights: Array | None) -> tuple[Array, Array, Array]:
    if weights is not None:
        machines = evolve(machines, alpha=machines.alpha / jnp.where(weights == 0, 1, weights))

    def fit(signs: Array) -> tuple[Array, Array, Array]:
        machine = evolve(machines, signs=signs)
        solution, _ = machine.dual(jnp.ones(len(signs), bool) if weights is None else weights != 0).solve()
        return *machine.parameters(solution), solution.status

    coef, offset, status = jax.lax.map(fit, machines.signs)
    coef, offset = (unless_failed(jnp.all(status == 0), by_class(part), jnp.nan) for part in (coef, offset))
    return coef, offset, jnp.max(status)
