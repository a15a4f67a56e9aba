"""Partial least squares regression, refitted from one small table."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED, Refits, Work
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.numerics import map_where, safe_divide, safe_sqrt, stop_gradient, unit_scale
from jaxstab._core.pytree import Array, Module
from jaxstab._learners.base import LinearLearner, LinearModel
from jaxstab._learners.glm_families import row_space
from jaxstab._learners.ridge import centre
from jaxstab._runtime.compilation import XLA_FAST_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import one_at_a_time, tolerance

# Enough to tell apart two directions whose covariances differ in the eighth digit.
_SQUARINGS = 32


class Design(NamedTuple):
    """Centred, weighted data: the rows of `table` and then those `cancelled`, which the table includes.

    Rows count `signs` times: 1, 0, or −1 if cancelled. `constant` is the intercept's column. Rounding in
    products is relative to the columns' `norms`, and that in the data to their `sizes`, which include the
    means that were subtracted.
    """

    table: Array
    cancelled: Array
    targets: Array
    signs: Array
    constant: Array
    norms: Array
    sizes: Array

    def scores(self, direction: Array) -> Array:
        return jnp.concatenate([self.table @ direction, jnp.sum(self.cancelled * direction[None], axis=1)])

    def covariances(self, residuals: Array) -> Array:
        """From (outputs, rows) to (outputs, columns)."""
        on_table, on_cancelled = jnp.split(self.signs[None] * residuals, [len(self.table)], axis=1)
        return on_table @ self.table + jnp.sum(on_cancelled[..., None] * self.cancelled[None], axis=1)


def _leading(covariances: Array) -> tuple[Array, Array]:
    """The direction of greatest covariance, and whether there is just one.

    By squaring, since the derivative of `eigh` is NaN where any two of the other eigenvalues are equal.
    """
    if len(covariances) == 1:
        return covariances[0], jnp.bool_(True)
    covariances = covariances / unit_scale(covariances)

    def square(_: Array, matrix: Array) -> Array:
        matrix = safe_divide(matrix, jnp.trace(matrix))
        return matrix @ matrix

    projector = jax.lax.fori_loop(0, _SQUARINGS, square, covariances @ covariances.T)
    return projector[jnp.argmax(jnp.diagonal(projector))] @ covariances, jnp.trace(projector) > 0.9


def _mix(shares: Array, vectors: Array) -> Array:
    # Slices fuse with their neighbours, where a reduction would not.
    if len(vectors) > 16:
        return jnp.sum(shares[:, None] * vectors, axis=0)
    return sum(shares[k] * vectors[k] for k in range(len(vectors)))  # type: ignore[return-value]


def regress(design: Design, components: int) -> tuple[Array, Array]:
    """The coefficients, as (columns, outputs), and the status.

    This is NIPALS, with each score orthogonalised against the earlier ones in place of a deflated X.
    """
    signs, targets = design.signs, design.targets.T
    components = min(components, *design.table.shape)
    dtype = targets.dtype
    eps = float(jnp.finfo(dtype).eps)
    lengths = jnp.sqrt(targets**2 @ jnp.abs(signs))
    noise = stop_gradient(8 * eps * lengths[:, None] * design.norms[None])

    def inner(vectors: Array, other: Array) -> Array:
        return vectors @ (signs * other)

    def add(state: tuple[Any, ...], k: Array) -> tuple[tuple[Any, ...], Array]:
        residuals, last, scores, directions, coef = state
        # Stored before they are read, and not after, they are updated in place.
        scores = jax.lax.dynamic_update_index_in_dim(scores, last[0], k, 0)
        directions = jax.lax.dynamic_update_index_in_dim(directions, last[1], k, 0)
        covariances = design.covariances(residuals)
        direction, is_unique = _leading(covariances)
        direction = safe_divide(direction, stop_gradient(jnp.abs(direction) @ design.norms))
        score = design.scores(direction)
        size = jnp.abs(direction) @ design.sizes
        # Two passes keep the scores orthogonal. With one output, only the last has more than rounding in it.
        recent = (last[0][None], last[1][None]) if len(targets) == 1 else (scores, directions)
        for earlier, theirs in (recent, (scores, directions)):
            shares = inner(earlier, score)
            score, direction = score - _mix(shares, earlier), direction - _mix(shares, theirs)
        length = safe_sqrt(jnp.sum(signs * score**2))

        # No component is left once the fit is that of least squares, or the columns are used up.
        found = jnp.any(jnp.abs(covariances) > noise) & (length > 4 * eps * size)
        scale = safe_divide(1, jnp.where(found, length, 0))
        score, direction = scale * score, scale * direction
        loadings = inner(residuals, score)[:, None]
        imprecise = eps * scale * jnp.sum(jnp.abs(signs) * score**2) > tolerance(dtype)
        status = jnp.where(imprecise, IMPRECISE, jnp.where(found & ~is_unique, NOT_CONVERGED, 0))
        residuals -= loadings * score[None]
        coef += loadings * direction[None]
        return (residuals, (score, direction), scores, directions, coef), status

    level = design.constant / jnp.sqrt(jnp.sum(signs * design.constant**2))
    first = (level, jnp.zeros_like(design.norms))
    stores = (jnp.zeros((components, len(each)), dtype) for each in first)
    start = (targets - inner(targets, level)[:, None] * level[None], first, *stores, jnp.zeros_like(noise))
    (*_, coef), statuses = jax.lax.scan(add, start, jnp.arange(components))
    return coef.T, jnp.max(statuses).astype(jnp.int32)


def _centred(X: Array, y: Array, weights: Array) -> tuple[Design, Array, Array]:
    """The design, and the means of X and of y's columns."""
    X, x_mean = centre(X, weights, True)
    y, y_mean = centre(y.reshape(len(y), -1), weights, True)
    roots = safe_sqrt(weights)
    X, y = roots[:, None] * X, roots[:, None] * y
    norms = jnp.linalg.norm(stop_gradient(X), axis=0)
    sizes = norms + stop_gradient(jnp.sqrt(jnp.sum(weights)) * jnp.abs(x_mean))
    return Design(X, X[:0], y, jnp.ones_like(roots), roots, norms, sizes), x_mean, y_mean


# A refit that keeps less than this share of the squares would inherit the rounding of the rows it lacks.
_LEAST_KEPT = 1 / 64


class Rotation(Module):
    """A small `design` with the sample's products, and its centred `inputs` and weighted `targets`.

    Wide data are turned into the `basis` of their rows, and a refit masks rows of the table. For tall data
    the table is their triangular factor, and a refit cancels its rows in that.
    """

    design: Design
    x_mean: Array
    y_mean: Array
    basis: Array | None
    inputs: Array
    targets: Array
    roots: Array

    @staticmethod
    def of(X: Array, y: Array, weights: Array) -> "Rotation":
        design, x_mean, y_mean = _centred(X, y, weights)
        table, _, targets, signs, roots, norms, sizes = design
        n, d = table.shape
        basis = None
        inputs = X - x_mean[None]
        if d > n:
            basis = row_space(table)
            table, inputs = table @ basis, inputs @ basis
            # The rotation spreads each column's rounding over all.
            norms, sizes = (jnp.full(n, jnp.linalg.norm(each) / n**0.5) for each in (norms, sizes))
            design = Design(table, table[:0], targets, signs, roots, norms, sizes)
        elif n > 2 * (d + 1):
            joined = jnp.column_stack([roots, table, targets])
            factor = one_at_a_time(lambda joined: jnp.linalg.qr(joined, mode="r"))(joined)[: d + 1]
            constant, table, outputs = jnp.split(factor, [1, d + 1], axis=1)
            design = Design(table, table[:0], outputs, signs[: d + 1], constant[:, 0], norms, sizes)
        return Rotation(design, x_mean, y_mean, basis, inputs, targets, roots)

    def fit_without(self, removed: Array, components: int) -> tuple[LinearModel, Array]:
        """The model, in the coordinates of `inputs`, and whether it is as accurate as a real fit."""
        n = len(self.roots)
        design = self.design
        roots, rows, targets = (
            jnp.take(each, removed, axis=0, fill_value=0) for each in (self.roots, self.inputs, self.targets)
        )
        rows *= roots[:, None]
        total = jnp.sum(design.constant**2)
        if len(design.table) == n:
            is_kept = jnp.all(jnp.arange(n, dtype=removed.dtype)[None] != removed[:, None], axis=0)
            design = design._replace(signs=is_kept.astype(rows.dtype))
        else:
            design = design._replace(
                cancelled=rows,
                targets=jnp.vstack([design.targets, targets]),
                signs=jnp.concatenate([design.signs, -jnp.ones_like(roots)]),
                constant=jnp.concatenate([design.constant, roots]),
            )
        coef, status = regress(design, components)

        kept = total - jnp.sum(roots**2)

        def downdated(own: Array, squares: Array) -> tuple[Array, Array]:
            """The kept rows' mean, and by how much their squares about it exceed the least allowed."""
            pull = jnp.sum(roots[:, None] * own, axis=0)
            return -pull / kept, (1 - _LEAST_KEPT) * squares - jnp.sum(own**2, axis=0) - pull**2 / kept

        x_mean, x_spare = downdated(rows, design.norms**2)
        y_mean, y_spare = downdated(targets, jnp.sum(self.targets**2, axis=0))
        # A rotation mixes the columns, so then only their total matters.
        x_spare = jnp.min(x_spare) if self.basis is None else jnp.sum(x_spare)
        accurate = (x_spare >= 0) & jnp.all(y_spare >= 0) & (kept >= _LEAST_KEPT * total) & (status == 0)
        return LinearModel(coef, x_mean, self.y_mean + y_mean, status), accurate


_CPU_TILE_BYTES = 2**19
_DIFFERENTIATED_AT_ONCE = 8


@jax.custom_jvp
def _refit_each(refits: "PLSRefits", new: Array, removed: Array) -> tuple[Array, Array]:
    """`refits.real_fit` for each set of rows, which is padded with n."""
    rotation = refits.rotation
    turned = new - rotation.x_mean[None]
    if rotation.basis is not None:
        turned @= rotation.basis

    def rotated(removed: Array) -> tuple[tuple[Array, Array], Array]:
        model, accurate = rotation.fit_without(removed, refits.learner.components)
        own = model.scores(rotation.inputs[removed % refits.n])
        others = turned @ model.coef + model.intercept[None]
        return (jnp.concatenate([own, others]), model.status), accurate

    found, accurate = jax.vmap(rotated)(removed)
    real = jax.vmap(lambda position: refits.real_fit(new, jnp.asarray(removed)[position]))
    return map_where(~accurate, real, found, 1 if Device.current().is_cpu else 32)


@_refit_each.defjvp
@jax.default_matmul_precision("highest")
def _refit_each_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """The derivative of real fits: a change in X turns the rotation, whose own derivative need not exist."""

    def tangent(removed: Array) -> Array:
        return jax.jvp(lambda refits, new: refits.real_fit(new, removed), primals[:2], tangents[:2])[1]

    each = jax.checkpoint(tangent, prevent_cse=False)
    return _refit_each(*primals), jax.lax.map(each, primals[2], batch_size=_DIFFERENTIATED_AT_ONCE)


class PLSRefits(Refits):
    learner: "PLS"
    weights: Array
    rotation: Rotation

    def real_fit(self, new: Array, removed: Array) -> tuple[Array, Array]:
        """A real fit's predictions on the `removed` rows and then on `new`, and its status."""
        kept = jnp.asarray(self.weights).at[removed].set(0, mode="drop")
        model = self.learner._solve(self.X, self.y, kept)
        return model.scores(jnp.concatenate([self.X[removed % self.n], new])), model.status

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        predictions, status = _refit_each(self, self.X[:0] if at is None else at.shared, removed.rows)
        if self.y.ndim == 1:
            predictions = predictions[..., 0]
        held_out, after = jnp.split(predictions, [removed.width], axis=1)
        return Predicted(held_out, status, None if at is None else after)

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        return super().read_points(X, sizes)._replace(shared=jnp.asarray(X, self.X.dtype))

    def refit_cost(self, width: int) -> Work:
        device = Device.current()
        rows, columns = self.rotation.design.table.shape
        components = min(self.learner.components, rows, columns)
        outputs = len(self.rotation.y_mean)
        rows += max(width, 2)
        entries = (components + outputs) * (rows + columns) + max(width, 2) * columns
        room = _CPU_TILE_BYTES if device.is_cpu else device.tile_bytes // 8
        tile = min(max(8, room // (entries * self.X.dtype.itemsize)), 2**14)
        flops = components * rows * (2 * (outputs + 1) * columns + 20 * components)
        # A low cost leaves the few singles unoptimised, which saves seconds of compiling.
        return Work(tile, tile, float(flops), single_cost=0.1, options=XLA_FAST_LEVEL_1)


class PLS(LinearLearner):
    """Least squares on the `components` directions of X that covary most with `y`, which may have columns.

    It centres and does not scale, as scikit-learn's `PLSRegression(components, scale=False)`. Components
    beyond the rank of X add nothing: the fit is then that of least squares.

    >>> js.fit(js.PLS(1), [[0, 0], [1, 2], [2, 4]], [1, 3, 5]).predict([[3, 6]]).round(6)
    array([7.])
    """

    components: int = 2

    compiler_options = XLA_FAST_LEVEL_1

    _constraints: ClassVar = {"components": COUNT}

    @cached_jit
    def _solve(self, X: Array, y: Array, weights: Array) -> LinearModel:
        design, x_mean, y_mean = _centred(X, y, weights)
        coef, status = regress(design, self.components)
        return LinearModel(coef, x_mean, y_mean, status)

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> LinearModel:
        model = self._solve(*self._as_floats(X, y, weights))
        return model if y.ndim == 2 else model._replace(coef=model.coef[:, 0], level=model.level[0])

    fit_weighted = fit

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        X, y, weights = self._as_floats(X, y, weights)
        rotation = Rotation.of(*jax.lax.stop_gradient((X, y, weights)))
        return PLSRefits(self, X, y, weights, rotation)
