"""Partial least squares regression, refitted from one small table."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import IMPRECISE, NOT_CONVERGED, Refits, Work
from jaxstab._core.hyperparameters import COUNT
from jaxstab._core.numerics import map_where, safe_divide, safe_sqrt, stop_gradient, unit_scale, unit_weights
from jaxstab._core.pytree import Array, Module, evolve
from jaxstab._learners.base import LinearLearner, LinearModel
from jaxstab._learners.glm_families import row_space
from jaxstab._learners.ridge import centre
from jaxstab._runtime.compilation import XLA_FAST_LEVEL_1, cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.linalg import one_at_a_time, tolerance

# Enough to tell apart two directions whose covariances differ in the eighth digit.
_SQUARINGS = 32


class Design(NamedTuple):
    """Rows that count `signs` times: 1, 0, or −1 to cancel a row that the others include.

    `scores` takes a direction to the rows, and `covariances` takes (outputs, rows) to (outputs, columns).
    `constant` is the intercept's column. Rounding in products is relative to the columns' `norms`, and
    that in the data to their `sizes`, which include the means that were subtracted.
    """

    scores: Callable[[Array], Array]
    covariances: Callable[[Array], Array]
    signs: Array
    constant: Array
    norms: Array
    sizes: Array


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


def regress(design: Design, targets: Array, components: int) -> tuple[Array, Array]:
    """The coefficients, as (outputs, columns), and the status. `targets` is (outputs, rows).

    This is NIPALS, with each score orthogonalised against the earlier ones in place of a deflated X.
    """
    signs, dtype = design.signs, targets.dtype
    eps = float(jnp.finfo(dtype).eps)
    noise = (
        stop_gradient(8 * eps * jnp.sqrt(jnp.sum(jnp.abs(signs)[None] * targets**2, axis=1)))[:, None]
        * design.norms[None]
    )

    def inner(vectors: Array, other: Array) -> Array:
        return vectors @ (signs * other)

    def add(state: tuple[Any, ...], k: Array) -> tuple[tuple[Any, ...], Array]:
        residuals, last, scores, directions, coef = state
        # Stored before they are read, and not after, they are updated in place.
        scores = jax.lax.dynamic_update_index_in_dim(scores, last[0], k, 0)
        directions = jax.lax.dynamic_update_index_in_dim(directions, last[1], k, 0)
        covariances = design.covariances(signs[None] * residuals)
        direction, is_unique = _leading(covariances)
        direction = safe_divide(direction, stop_gradient(jnp.abs(direction) @ design.norms))
        score, size = design.scores(direction), jnp.abs(direction) @ design.sizes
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
        residuals, coef = residuals - loadings * score[None], coef + loadings * direction[None]
        return (residuals, (score, direction), scores, directions, coef), status

    level = design.constant / jnp.sqrt(jnp.sum(signs * design.constant**2))
    first = (level, jnp.zeros_like(design.norms))
    stores = (jnp.zeros((components, len(each)), dtype) for each in first)
    start = (targets - inner(targets, level)[:, None] * level[None], first, *stores, jnp.zeros_like(noise))
    (*_, coef), statuses = jax.lax.scan(add, start, jnp.arange(components))
    return coef, jnp.max(statuses).astype(jnp.int32)


class Sample(Module):
    """The data as floats. y has columns."""

    X: Array
    y: Array
    weights: Array
    components: int

    def centred(self) -> tuple[Array, Array, Array, Array]:
        """X and y less their means and times the roots of the weights, and those means."""
        (X, x_mean), (y, y_mean) = (centre(each, self.weights, True) for each in (self.X, self.y))
        roots = safe_sqrt(self.weights)[:, None]
        return roots * X, roots * y, x_mean, y_mean

    @cached_jit
    def fit(self) -> LinearModel:
        rows, targets, x_mean, y_mean = self.centred()
        products = (lambda direction: rows @ direction, lambda residuals: residuals @ rows)
        sizes = column_sizes(rows, x_mean, self.weights)
        design = Design(*products, jnp.ones_like(self.weights), safe_sqrt(self.weights), *sizes)
        coef, status = regress(design, targets.T, self.components)
        return LinearModel(coef.T, x_mean, y_mean, status)

    def refit(self, removed: Array, new: Array) -> tuple[Array, Array]:
        """A fit from the start: its predictions on the `removed` rows and then on `new`, and its status."""
        kept = jnp.asarray(self.weights).at[removed].set(0, mode="drop")
        model = evolve(self, weights=kept).fit()
        return model.scores(jnp.concatenate([self.X[removed % len(kept)], new])), model.status


def column_sizes(rows: Array, x_mean: Array, weights: Array) -> tuple[Array, Array]:
    """The `norms` and `sizes` of a `Design`."""
    rows, x_mean, weights = jax.lax.stop_gradient((rows, x_mean, weights))
    norms = jnp.linalg.norm(rows, axis=0)
    return norms, norms + jnp.sqrt(jnp.sum(weights)) * jnp.abs(x_mean)


# A refit that keeps less than this share of the squares would inherit the rounding of the rows it lacks.
_LEAST_KEPT = 1 / 64


class Rotation(Module):
    """The centred `inputs` and `targets`, and a `table` with `outputs` that has their weighted products.

    Wide data are turned into the `basis` of their rows, and a refit masks rows of the table. For tall data
    the table is their triangular factor, and a refit subtracts its rows from that.
    """

    x_mean: Array
    y_mean: Array
    basis: Array | None
    inputs: Array
    targets: Array
    roots: Array
    table: Array
    outputs: Array
    constant: Array
    norms: Array
    sizes: Array

    @staticmethod
    def of(sample: Sample) -> "Rotation":
        table, outputs, x_mean, y_mean = sample.centred()
        (n, d), roots = table.shape, safe_sqrt(sample.weights)
        norms, sizes = column_sizes(table, x_mean, sample.weights)
        basis, inputs, targets, constant = None, sample.X - x_mean[None], outputs, roots
        if d > n:
            basis = row_space(table)
            table, inputs = table @ basis, inputs @ basis
            # The rotation spreads each column's rounding over all.
            norms, sizes = (jnp.full(n, jnp.linalg.norm(each) / n**0.5) for each in (norms, sizes))
        elif n > 2 * (d + 1):
            joined = jnp.concatenate([roots[:, None], table, outputs], axis=1)
            factor = one_at_a_time(lambda joined: jnp.linalg.qr(joined, mode="r"))(joined)[: d + 1]
            constant, table, outputs = factor[:, 0], factor[:, 1 : d + 1], factor[:, d + 1 :]
        return Rotation(x_mean, y_mean, basis, inputs, targets, roots, table, outputs, constant, norms, sizes)

    def turned(self, X: Array) -> Array:
        """Any rows, in the coordinates of `inputs`."""
        X = X - self.x_mean[None]
        return X if self.basis is None else X @ self.basis

    def fit_without(self, removed: Array, components: int) -> tuple[LinearModel, Array]:
        """The model, in the coordinates of `inputs`, and whether it is as accurate as a real fit."""
        n, table, size = len(self.roots), self.table, len(self.table)
        real = removed < n
        roots = jnp.where(real, self.roots[removed % n], 0)
        rows, targets = roots[:, None] * self.inputs[removed % n], self.targets[removed % n]
        targets = jnp.where(real[:, None], targets, 0)
        if size == n:
            products = (lambda direction: table @ direction, lambda residuals: residuals @ table)
            kept_rows = jnp.all(jnp.arange(n, dtype=removed.dtype)[None] != removed[:, None], axis=0)
            signs, constant, outputs = kept_rows.astype(table.dtype), self.constant, self.outputs
        else:

            def covariances(residuals: Array) -> Array:
                return residuals[:, :size] @ table + jnp.sum(residuals[:, size:, None] * rows[None], axis=1)

            def scores(direction: Array) -> Array:
                return jnp.concatenate([table @ direction, jnp.sum(rows * direction[None], axis=1)])

            products = (scores, covariances)
            signs = jnp.concatenate([jnp.ones_like(self.constant), -jnp.ones_like(roots)])
            constant, outputs = jnp.concatenate([self.constant, roots]), jnp.vstack([self.outputs, targets])
        design = Design(*products, signs, constant, self.norms, self.sizes)
        coef, status = regress(design, outputs.T, components)

        total = jnp.sum(self.constant**2)
        kept = total - jnp.sum(roots**2)

        def downdated(own: Array, squares: Array) -> tuple[Array, Array]:
            """The kept rows' mean, and by how much their squares about it exceed the least allowed."""
            pull = jnp.sum(roots[:, None] * own, axis=0)
            return -pull / kept, (1 - _LEAST_KEPT) * squares - jnp.sum(own**2, axis=0) - pull**2 / kept

        x_mean, x_spare = downdated(rows, self.norms**2)
        y_mean, y_spare = downdated(targets, jnp.sum(self.targets**2, axis=0))
        # A rotation mixes the columns, so then only their total matters.
        x_spare = jnp.min(x_spare) if self.basis is None else jnp.sum(x_spare)
        accurate = (x_spare >= 0) & jnp.all(y_spare >= 0) & (kept >= _LEAST_KEPT * total) & (status == 0)
        return LinearModel(coef.T, x_mean, self.y_mean + y_mean, status), accurate


_CPU_TILE_BYTES = 2**19
_DIFFERENTIATED_AT_ONCE = 8


@jax.custom_jvp
def _refit_each(sample: Sample, new: Array, rotation: Rotation, removed: Array) -> tuple[Array, Array]:
    """`Sample.refit` for each set of rows, which is padded with n."""
    turned = rotation.turned(new)

    def rotated(removed: Array) -> tuple[tuple[Array, Array], Array]:
        model, accurate = rotation.fit_without(removed, sample.components)
        own = model.scores(rotation.inputs[removed % len(sample.X)])
        others = turned @ model.coef + (model.level - model.x_mean @ model.coef)[None]
        return (jnp.concatenate([own, others]), model.status), accurate

    def from_the_start(positions: Array) -> tuple[Array, Array]:
        return jax.vmap(sample.refit, (0, None))(jnp.asarray(removed)[positions], new)

    found, accurate = jax.vmap(rotated)(removed)
    return map_where(~accurate, from_the_start, found, 1 if Device.current().is_cpu else 32)


@_refit_each.defjvp
@jax.default_matmul_precision("highest")
def _refit_each_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    """That of real fits: a change in X also turns the rotation, whose own derivative need not exist."""

    def tangent(removed: Array) -> Array:
        return jax.jvp(lambda sample, new: sample.refit(removed, new), primals[:2], tangents[:2])[1]

    each = jax.checkpoint(tangent, prevent_cse=False)
    return _refit_each(*primals), jax.lax.map(each, primals[3], batch_size=_DIFFERENTIATED_AT_ONCE)


class PLSRefits(Refits):
    sample: Sample
    rotation: Rotation
    model: LinearModel

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        new = self.sample.X[:0] if at is None else at.shared
        predictions, status = _refit_each(self.sample, new, self.rotation, removed.rows)
        if self.y.ndim == 1:
            predictions = predictions[..., 0]
        held_out, after = jnp.split(predictions, [removed.width], axis=1)
        return Predicted(held_out, status, None if at is None else after)

    def read_points(self, X: Array, sizes: tuple[int, ...]) -> Points:
        floats = jnp.asarray(X, self.sample.X.dtype)
        return Points(X, self.model.scores(floats), self.model.status, floats)

    def fitted(self) -> Array:
        return self.model.scores(self.sample.X)

    def refit_cost(self, width: int) -> Work:
        (rows, columns), device = self.rotation.table.shape, Device.current()
        rows, components, outputs = rows + max(width, 2), self.sample.components, self.sample.y.shape[1]
        held = (components + outputs) * (rows + columns) + max(width, 2) * columns
        room = _CPU_TILE_BYTES if device.is_cpu else device.tile_bytes // 8
        tile = min(max(8, room // (held * self.sample.X.dtype.itemsize)), 2**14)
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

    def _sample(self, X: Array, y: Array, weights: Array | None) -> Sample:
        X, weights = self._read_table(X, y, weights)
        weights = unit_weights(len(X), X.dtype) if weights is None else weights
        y = jnp.asarray(y, X.dtype).reshape(len(y), -1)
        return Sample(X, y, weights, min(self.components, *X.shape))

    def fit(self, X: Array, y: Array, weights: Array | None = None) -> LinearModel:
        model = self._sample(X, y, weights).fit()
        return model if y.ndim == 2 else model._replace(coef=model.coef[:, 0], level=model.level[0])

    fit_weighted = fit

    def refits(self, X: Array, y: Array, weights: Array | None = None) -> Refits:
        sample = self._sample(X, y, weights)
        rotation = Rotation.of(jax.lax.stop_gradient(sample))
        return PLSRefits(self, X, y, sample, rotation, self.fit(X, y, weights))
