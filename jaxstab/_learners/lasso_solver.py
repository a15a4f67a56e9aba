"""The solver of linear models with an L1 penalty.

Each step minimises the loss's quadratic model, the penalties and a proximal term that shrinks from step to
step. The term keeps dependent columns harmless, and leaves the optimum where it is. A step is found by
semismooth Newton on its dual (Li, Sun and Toh, SIAM J. Optim. 2018), which has an unknown for each row or
for each column, whichever are fewer.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED, Refits, Work
from jaxstab._core.numerics import ceil_div, safe_divide
from jaxstab._core.pytree import Array, Module, PyTree, evolve
from jaxstab._learners.base import tile_size
from jaxstab._learners.glm_families import Family
from jaxstab._learners.ridge import centre
from jaxstab._learners.smooth_solver import implicit_tangent
from jaxstab._runtime.compilation import XLA_FAST_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import diagonal, inverse_cholesky, one_at_a_time, tolerance


class Gaussian(Family):
    """Half the squared error."""

    volatility = 0.0

    def residual(self, scores: Array, targets: Array) -> Array:
        return scores - targets

    def curvature_root(self, scores: Array) -> Array:
        return jnp.ones_like(scores)[..., None]


class Objective(Module):
    """`Σ weight·loss(offset + design·θ) + Σ l1·|θ| + Σ l2·θ²/2`, for θ of shape (columns, outputs).

    `offset` has the shape of `targets`, `weights` (rows, 1), and the penalties (columns, 1).
    """

    family: Family
    design: Array
    targets: Array
    weights: Array
    offset: Array
    l1: Array
    l2: Array

    def scores(self, theta: Array) -> Array:
        # Masking first keeps a removed row's overflow out of every sum.
        return jnp.where(self.weights > 0, self.offset + self.design @ theta, 0)

    def residuals(self, scores: Array) -> Array:
        return self.weights * self.family.residual(scores, self.targets)

    def gradient(self, theta: Array) -> Array:
        """The gradient of all but the L1 term."""
        return (self.residuals(self.scores(theta)).T @ self.design).T + self.l2 * theta

    def root(self, theta: Array) -> Array:
        """A, with a row for each entry of θ, such that `A Aᵀ` is the loss's Hessian."""
        by_row = self.family.expand(self.family.curvature_root(self.scores(theta)).swapaxes(1, 2))
        by_row = jnp.sqrt(self.weights)[..., None] * by_row
        return (self.design.T[:, None, :, None] * by_row.swapaxes(0, 1)[None]).reshape(theta.size, -1)

    def without(self, removed: Array) -> "Objective":
        """Rows past the last are padding."""
        return evolve(self, weights=jnp.asarray(self.weights).at[removed].set(0, mode="drop"))


def violation(theta: Array, gradient: Array, l1: Array) -> jax.Array:
    """How far each entry is from optimal: the distance from 0 to its subgradients."""
    return jnp.where(
        theta == 0, jnp.maximum(jnp.abs(gradient) - l1, 0), jnp.abs(gradient + l1 * jnp.sign(theta))
    )


_MOST_DUAL_STEPS = 50
_MOST_TRIALS = 40
_REFINEMENTS = 12
_WARM_DAMPING = 1e-4


def least_share(dtype: jnp.dtype) -> float:
    """The least damping, and the least pivot of an independent column, as shares of its curvature."""
    return float(jnp.finfo(dtype).eps) ** 0.5


def _cholesky(matrix: Array) -> Array:
    return jax.lax.linalg.cholesky(matrix, symmetrize_input=False)  # type: ignore[arg-type]


def _dual_hessian(root: Array, gains: Array) -> Array:
    """`I + rootᵀ·diag(gains)·root`. Of many columns, only those with a gain are read."""
    count, side = root.shape
    identity = jnp.eye(side, dtype=root.dtype)
    if count <= 3 * side:
        return identity + root.T @ (gains[:, None] * root)
    order = jnp.nonzero(gains, size=ceil_div(count, side) * side, fill_value=count)[0].reshape(-1, side)

    def add(k: Array, total: Array) -> Array:
        rows, gain = (jnp.take(each, order[k], axis=0, fill_value=0) for each in (root, gains))
        return total + rows.T @ (gain[:, None] * rows)

    return jax.lax.fori_loop(0, (jnp.count_nonzero(gains) + side - 1) // side, add, identity)


def _line_search(slope: Callable[[Array], tuple[Array, Array]], first: Array) -> Array:
    """A length in (0, 1] at which a convex function's slope, at `first` negative, has nearly vanished."""

    def trial(state: tuple[Array, ...]) -> tuple[Array, ...]:
        length, low, high, left = state
        value, curvature = slope(length)
        done = ~(jnp.abs(value) > -0.1 * first) | ((value < 0) & (length == 1))
        low, high = jnp.where(value < 0, length, low), jnp.where(value < 0, high, length)
        newton = length - value / curvature
        following = jnp.where((newton > low) & (newton < high), newton, (low + high) / 2)
        return jnp.where(done, length, following), low, high, jnp.where(done, 0, left - 1)

    one = jnp.ones_like(first)
    start: tuple[Array, ...] = (one, 0 * one, one, jnp.int32(_MOST_TRIALS))
    return jax.lax.while_loop(lambda state: state[3] > 0, trial, start)[0]


def _step(root: Array, stiffness: Array, theta: Array, gradient: Array, l1: Array) -> tuple[Array, Array]:
    """The δ of least `gradient·δ + ‖rootᵀδ‖²/2 + Σ stiffness·δ²/2 + Σ l1·|θ + δ|`, and if it was found."""
    # The two terms nearly cancel, so they are joined before anything small is added to them.
    rising, falling = -(gradient + l1), -(gradient - l1)

    def primal(push: Array) -> tuple[Array, Array]:
        """δ and the signs of θ + δ, where the dual point u has `root·u = push`."""
        up, down = (rising - push) / stiffness, (falling - push) / stiffness
        signs = jnp.where((theta + up > 0) | (l1 == 0), 1, jnp.where(theta + down < 0, -1, 0))
        return jnp.where(signs > 0, up, jnp.where(signs < 0, down, -theta)), signs

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        dual, push, left = state
        delta, signs = primal(push)
        descent = delta @ root - dual
        factor = _cholesky(_dual_hessian(root, jnp.where(signs == 0, 0, 1 / stiffness)))
        direction = jax.scipy.linalg.cho_solve((factor, True), descent)
        turn = root @ direction

        def slope(length: Array) -> tuple[Array, Array]:
            delta, signs = primal(push + length * turn)
            curvature = direction @ direction + jnp.sum(jnp.where(signs == 0, 0, turn**2 / stiffness))
            return direction @ (dual + length * direction) - turn @ delta, curvature

        # The dual is quadratic for as long as the signs stay.
        exact = jnp.all(primal(push + turn)[1] == signs)
        length = _line_search(slope, jnp.where(exact, -jnp.inf, -direction @ descent))
        return dual + length * direction, push + length * turn, jnp.where(exact, -1, left - 1)

    start: tuple[Array, ...] = (jnp.zeros_like(root[0]), jnp.zeros_like(theta), jnp.int32(_MOST_DUAL_STEPS))
    _, push, left = jax.lax.while_loop(lambda state: state[2] > 0, advance, start)
    return primal(push)[0], left < 0


def _step_length(objective: Objective, theta: Array, step: Array) -> Array:
    """Halve until the objective still falls there, or no score moves enough for it to have risen."""
    scores = objective.scores(theta)
    move = jnp.where(objective.weights > 0, objective.design @ step, 0)
    reach = objective.family.volatility * jnp.max(jnp.abs(move))
    chord = jnp.sum(objective.l1 * (jnp.abs(theta + step) - jnp.abs(theta)))

    def too_long(length: Array) -> Array:
        slope = jnp.sum(objective.residuals(scores + length * move) * move) + chord
        return (length * reach > 1) & ~(slope + jnp.sum(objective.l2 * (theta + length * step) * step) <= 0)

    return jax.lax.while_loop(too_long, lambda length: length / 2, jnp.ones((), theta.dtype))


class _Iterate(NamedTuple):
    theta: Array
    gradient: Array
    damping: Array
    status: Array
    left: Array


def _descend(objective: Objective, start: Array, max_iter: Array) -> tuple[Array, Array]:
    dtype, shape = start.dtype, start.shape
    eps = float(jnp.finfo(dtype).eps)
    quadratic = objective.family.volatility == 0
    weights = objective.weights
    norms = jnp.sqrt(jnp.sum(weights * objective.design**2, axis=0))[:, None]
    l1, l2, norms = (jnp.broadcast_to(each, shape).ravel() for each in (objective.l1, objective.l2, norms))
    is_tall = start.size <= objective.targets.size

    def curvature(theta: Array) -> tuple[Array, Array]:
        """The Hessian or its root, whichever is smaller, and its diagonal."""
        root = objective.root(theta)
        own = jnp.where(norms > 0, jnp.sum(root**2, axis=1) + eps * norms**2, 1)
        return root @ root.T if is_tall else root, own

    constant = curvature(start) if quadratic else None

    def advance(state: _Iterate) -> _Iterate:
        matrix, own = constant or curvature(state.theta)
        proximal = state.damping * own
        root = _cholesky(matrix + jnp.diag(proximal)) if is_tall else matrix
        step, found = _step(root, l2 + proximal, state.theta.ravel(), state.gradient, l1)
        usable = jnp.all(jnp.isfinite(step))
        step = jnp.where(usable, step, 0)
        length = 1 if quadratic else _step_length(objective, state.theta, step.reshape(shape))
        theta = state.theta + length * step.reshape(shape)

        gradient = objective.gradient(theta).ravel()
        sizes = jnp.abs(theta).ravel()
        misfit = jnp.sqrt(jnp.sum(safe_divide(objective.residuals(objective.scores(theta)) ** 2, weights)))
        rounding = 8 * eps * (norms * misfit + jnp.sqrt(own) * (jnp.sqrt(own) @ sizes) + l2 * sizes)
        # Along a flat valley the gradient is small far from the optimum, but the step is not.
        settled = jnp.max(norms * jnp.abs(step)) <= tolerance(dtype) / 32 * (misfit + norms @ sizes)
        converged = usable & settled & jnp.all(violation(theta.ravel(), gradient, l1) <= rounding)
        # A step that was hard to find, or too long, calls for more damping.
        damping = state.damping * jnp.where(usable & found & (length == 1), 0.1, 4).astype(dtype)
        damping = jnp.clip(damping, least_share(dtype), 1)
        left = jnp.where(converged | ~jnp.all(jnp.isfinite(gradient)), 0, state.left - 1)
        # Near interpolation the penalty alone chooses the columns, and rounding must not drown it.
        drowned = (l1 + l2 > 0) & (rounding > 4 * tolerance(dtype) * (l1 + l2 * jnp.max(sizes)))
        equations = jnp.count_nonzero(weights) * shape[1]
        imprecise = jnp.any(drowned & (sizes == 0)) & (2 * jnp.count_nonzero(theta) >= equations)
        imprecise |= jnp.count_nonzero(drowned) > equations
        status = jnp.where(imprecise, IMPRECISE, jnp.where(converged, 0, NOT_CONVERGED)).astype(jnp.int32)
        return _Iterate(theta, gradient, damping, status, left)

    damping = jnp.where(jnp.any(start != 0), _WARM_DAMPING, 1).astype(dtype)
    first = _Iterate(start, objective.gradient(start).ravel(), damping, jnp.int32(NOT_CONVERGED), max_iter)
    last = jax.lax.while_loop(lambda state: state.left > 0, advance, first)
    return last.theta, last.status


def _is_unique(objective: Objective, theta: Array) -> Array:
    """An optimum is unique if the columns that tie for the penalty, and have no L2 term, are independent."""
    rows = jnp.sqrt(objective.weights) * objective.design
    least = least_share(theta.dtype)
    tied = jnp.any((theta != 0) | (jnp.abs(objective.gradient(theta)) >= (1 - least) * objective.l1), axis=1)
    tied &= objective.l2[:, 0] == 0
    count, room = len(tied), min(rows.shape)
    order = jnp.nonzero(tied, size=room, fill_value=count)[0] if count > room else jnp.arange(count)
    chosen = jnp.take(jnp.where(tied[None], rows, 0), order, axis=1, fill_value=0)
    gram = chosen.T @ chosen
    own = jnp.where(diagonal(gram) > 0, 0, 1).astype(gram.dtype)
    pivots = diagonal(_cholesky(gram + jnp.diag(own))) ** 2
    independent = jnp.all(pivots > least * diagonal(gram)) & (jnp.count_nonzero(tied) <= room)
    # An even number of classes can also shift all of a column's coefficients at no cost.
    return independent & (jnp.any(objective.l2 > 0) | (theta.shape[1] % 2 == 1))


def _minimize(objective: Objective, near: Array | None, max_iter: Array) -> tuple[Array, Array]:
    """The optimal θ and its status. The guess `near` changes the result only by rounding."""
    zeros = jnp.zeros((objective.design.shape[1], objective.targets.shape[1]), objective.design.dtype)
    if near is None:
        return _descend(objective, zeros, max_iter)

    def attempt(state: tuple[Array, ...]) -> tuple[Array, ...]:
        theta, status = _descend(objective, state[0], max_iter)
        # The guess has seen rows that this fit lacks, so it must not choose among several optima.
        again = jnp.any(state[0] != 0) & ((status != 0) | ~_is_unique(objective, theta))
        return jnp.where(again, 0, theta), status, again

    # Without a penalty, nothing would move the guess for a column that only the removed rows used.
    is_used = jnp.any(objective.weights * objective.design != 0, axis=0)
    start: tuple[Array, ...] = (jnp.where(is_used[:, None], near, 0), jnp.int32(0), jnp.bool_(True))
    theta, status, _ = jax.lax.while_loop(lambda state: state[2], attempt, start)
    return theta, status


def _hessian_solver(objective: Objective, theta: Array, free: Array) -> Callable[..., Array]:
    """Inverts the Hessian in the `free` entries, by refining the damped inverse: it may be singular."""
    root = jnp.where(free.reshape(-1, 1), objective.root(theta), 0)
    own = jnp.sum(root**2, axis=1)
    l2 = jnp.broadcast_to(objective.l2, theta.shape).ravel()
    stiffness = l2 + jnp.where(own > 0, least_share(theta.dtype) * own, 1)
    is_tall = root.shape[0] <= root.shape[1]
    scaled = root / stiffness[:, None]
    if is_tall:
        factor = inverse_cholesky(root @ root.T + jnp.diag(stiffness))
    else:
        factor = inverse_cholesky(jnp.eye(root.shape[1], dtype=theta.dtype) + root.T @ scaled)

    def damped(b: Array) -> Array:
        if is_tall:
            return (factor @ b) @ factor
        return b / stiffness - scaled @ ((factor @ (b @ scaled)) @ factor)

    def solve(_: object, b: Array) -> Array:
        wanted = jnp.where(free, b, 0).ravel()

        def refine(_: Array, x: Array) -> Array:
            return x + damped(wanted - root @ (x @ root) - l2 * x)

        return jax.lax.fori_loop(0, _REFINEMENTS, refine, jnp.zeros_like(wanted)).reshape(b.shape)

    return solve


@jax.custom_jvp
def differentiable(objective: Objective, thetas: Array, removed: Array) -> Array:
    """`thetas`, each the optimum without its `removed` rows, as functions of the objective."""
    return thetas


@differentiable.defjvp
@jax.default_matmul_precision("highest")
def _differentiable_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    objective, thetas = primals[0], differentiable(*primals)

    def tangent(refit: tuple[Array, Array]) -> Array:
        theta, removed = refit
        frozen, fixed = jax.lax.stop_gradient((objective, theta))
        free = (fixed != 0) | (frozen.l1 == 0)
        signs = jnp.sign(fixed)

        def stationarity(theta: Array, objective: Objective) -> Array:
            gradient = objective.without(removed).gradient(jnp.where(free, theta, 0))
            return jnp.where(free, gradient + objective.l1 * signs, 0)

        solve = _hessian_solver(frozen.without(removed), fixed, free)
        return implicit_tangent(stationarity, theta, (objective,), tangents[:1], solve)

    return thetas, jax.lax.map(jax.checkpoint(tangent, prevent_cse=False), (thetas, primals[2]))


class SparseFit(NamedTuple):
    """With an intercept, the last row of `theta` holds the scores at `x_mean`."""

    objective: Objective
    theta: Array
    x_mean: Array
    status: Array

    @property
    def coef(self) -> Array:
        return self.theta[: len(self.x_mean)]

    @property
    def level(self) -> Array:
        return jnp.sum(self.theta[len(self.x_mean) :], axis=0)


@cached_jit
def fit_sparse(
    learner: Any,
    family: Family,
    X: Array,
    targets: Array,
    weights: Array,
    offset: Array,
    near: Array | None,
) -> SparseFit:
    """The fit under the learner's `alpha`, `l1_ratio`, `intercept` and `max_iter`.

    `targets` and `offset` have a column for each output. `near` is a guess at θ.
    """
    rows, columns = targets.size, (X.shape[1] + 1) * targets.shape[1]
    needed = (3.0 * rows * columns + 6.0 * min(rows, columns) ** 2) * X.dtype.itemsize
    what = f"An L1 penalty on {columns:,} coefficients and {len(X):,} rows"
    Device.current().require_room(what, needed, "Use fewer columns or rows.")
    design, x_mean = centre(X, weights, learner.intercept)
    alpha = jnp.broadcast_to(learner._penalty(X), X.shape[1])[:, None]
    if learner.intercept:
        design = jnp.pad(design, ((0, 0), (0, 1)), constant_values=1)
        alpha = jnp.pad(alpha, ((0, 1), (0, 0)))
    ratio = jnp.asarray(learner.l1_ratio, X.dtype)
    l1, l2 = alpha * ratio, alpha * (1 - ratio)
    objective = Objective(family, design, targets, weights[:, None], offset, l1, l2)
    minimize: Any = one_at_a_time(_minimize)  # type: ignore[arg-type]
    theta, status = minimize(*jax.lax.stop_gradient((objective, near)), jnp.int32(learner.max_iter))
    theta = differentiable(objective, theta[None], jnp.zeros((1, 0), jnp.int32))[0]
    is_convex = jnp.all((l1 >= 0) & (l2 >= 0))
    return SparseFit(objective, theta, x_mean, jnp.where(is_convex, status, NOT_CONVERGED))


def settle_intercepts(fit: SparseFit) -> SparseFit:
    """A classifier's fit, failed if a class is absent, and with many intercepts centred."""
    used, targets = fit.objective.weights[:, 0], fit.objective.targets
    # Without one class the intercept has no finite optimum, though its gradient vanishes far out.
    status = jnp.where(jnp.all((used @ targets > 0) & (used @ (1 - targets) > 0)), fit.status, NOT_CONVERGED)
    if targets.shape[1] == 1:
        return fit._replace(status=status)
    # The loss leaves the intercepts' sum free. scikit-learn's is 0.
    free = jnp.mean(fit.level - fit.x_mean @ fit.coef)
    return fit._replace(theta=jnp.asarray(fit.theta).at[-1].add(-free), status=status)


_TYPICAL_STEPS = 20
_CPU_TILE = 4


class WarmRefits(Refits):
    """The learner's `_fit_near` starts each refit from the full fit's `theta`."""

    learner: Any
    weights: Array | None
    offset: Array | None
    theta: Array

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        weights = jnp.asarray(1 if self.weights is None else self.weights, self.theta.dtype)

        def fit(kept: Array) -> PyTree:
            own = jnp.where(kept, weights, 0)
            return self.learner._fit_near(self.X, self.y, own, self.offset, self.theta)[0]

        return self.predictions_of(jax.vmap(fit)(removed.kept), removed, at)

    def refit_cost(self, width: int) -> Work:
        rows, columns = self.n * self.theta.shape[1], self.theta.size
        side = min(rows, columns)
        most = _CPU_TILE if Device.current().is_cpu else 2**12
        tile = tile_size(8 * rows * columns * self.theta.dtype.itemsize, most)
        flops = _TYPICAL_STEPS * (20 * rows * columns + rows * side**2 + 3 * side**3)
        return Work(tile, tile, float(flops), single_cost=0.1, options=XLA_FAST_LEVEL_1)
