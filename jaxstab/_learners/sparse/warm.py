"""Refits of a classifier with an L1 penalty: real fits, each started from the full fit."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits, Work
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._core.pytree import Array, PyTree
from jaxstab._runtime.compilation import LEAN
from jaxstab._runtime.device import Device

_TYPICAL_STEPS = 20
_CPU_TILE = 4


class WarmRefits(Refits):
    """`fit_near(learner, X, y, weights, offset, theta)` gives a model and its θ. Ours is the full fit's."""

    fit_near: Callable[..., tuple[PyTree, Array]]
    weights: Array | None
    offset: Array | None
    theta: Array

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        weights = jnp.asarray(1 if self.weights is None else self.weights, self.theta.dtype)

        def fit(kept: Array) -> PyTree:
            own = jnp.where(kept, weights, 0)
            return self.fit_near(self.learner, self.X, self.y, own, self.offset, self.theta)[0]

        return self.predictions_of(jax.vmap(fit)(removed.kept), removed, at)

    def refit_cost(self, width: int) -> Work:
        rows, columns, device = self.n * self.theta.shape[1], self.theta.size, Device.current()
        side = min(rows, columns)
        tile = max(1, device.tile_bytes // (8 * rows * columns * self.theta.dtype.itemsize))
        tile = min(tile, _CPU_TILE if device.is_cpu else 2**12)
        flops = _TYPICAL_STEPS * (20 * rows * columns + rows * side**2 + 3 * side**3)
        return Work(tile, tile, float(flops), single_cost=0.1, options=LEAN)
