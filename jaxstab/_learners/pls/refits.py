"""The fast path of partial least squares, in the terms of the refit engine."""

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.batching import map_where
from jaxstab._core.pytree import Array, Module
from jaxstab._learners.linear_model import LinearModel
from jaxstab._learners.pls.components import fit_pls
from jaxstab._learners.pls.rotation import Rotation
from jaxstab._runtime.compilation import LEAN
from jaxstab._runtime.device import Device

_CPU_TILE_BYTES = 2**19
_DIFFERENTIATED_AT_ONCE = 8


class Sample(Module):
    """The data as floats. y has columns."""

    X: Array
    y: Array
    weights: Array
    components: int

    def refit(self, removed: Array, new: Array) -> tuple[Array, Array]:
        """A fit from the start: its predictions on the `removed` rows and then on `new`, and its status."""
        kept = jnp.asarray(self.weights).at[removed].set(0, mode="drop")
        model = fit_pls(self.X, self.y, kept, self.components)
        return model.scores(jnp.concatenate([self.X[removed % len(kept)], new])), model.status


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
        return Work(tile, tile, float(flops), single_cost=0.1, options=LEAN)
