"""A pipeline's refits when one step has a fast path: that step narrows X, and the rest is really fitted."""

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Learner, Refits, Work
from jaxstab._contracts.metadata import WithOffset
from jaxstab._contracts.removals import Points, Predicted, RowSets
from jaxstab._contracts.table import MixedTable
from jaxstab._contracts.transform import Transform, TransformRefits
from jaxstab._core.pytree import Array, PyTree, evolve, take
from jaxstab._runtime.cost import batch_size, cost_of
from jaxstab._runtime.device import Device


class NarrowedRefits(Refits):
    """`shortcut` gives the state of `step` in each refit, and `rest` is fitted to what that makes of X."""

    step: Transform
    shortcut: TransformRefits
    rest: Learner

    def _narrowed(self, state: PyTree, X: PyTree) -> PyTree:
        if isinstance(X, WithOffset):
            return X._replace(rows=self._narrowed(state, X.rows))
        if isinstance(X, MixedTable) and self.step.selects_columns:
            return evolve(X, numbers=self._narrowed(state, X.numbers))
        return jax.vmap(lambda x: self.step.apply(state, x))(X)

    def _real(self, state: PyTree) -> Refits:
        return Refits(self.rest, self._narrowed(state, self.X), self.y, _metadata=self._metadata)

    def _states(self, removed: Array) -> PyTree:
        if Device.current().is_cpu:  # one at a time, a state's work stays in cache
            return jax.lax.map(jax.checkpoint(self.shortcut.state_without, prevent_cse=False), removed)
        size = batch_size(cost_of(self.shortcut.state_without, removed[0]))
        return jax.lax.map(self.shortcut.state_without, removed, batch_size=min(size, len(removed)))

    def without(self, removed: RowSets, at: Points | None = None) -> Predicted:
        def refit(each: tuple[PyTree, Array]) -> Predicted:
            state, rows = each
            points = None if at is None else at._replace(rows=self._narrowed(state, at.rows))
            return take(self._real(state).without(evolve(removed, rows=rows[None]), points), 0)

        sets = (self._states(removed.rows), removed.rows)
        # Under vmap, each set would run a fit of every size.
        return jax.vmap(refit)(sets) if len(removed.sizes) == 1 else jax.lax.map(refit, sets)

    def refit_cost(self, width: int) -> Work:
        state = jax.eval_shape(self.shortcut.state_without, jnp.zeros(2, jnp.int32))
        work = jax.eval_shape(lambda refits, state: refits._real(state), self, state).refit_cost(width)
        held = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
        tile = max(1, min(work.pair_tile, Device.current().tile_bytes // max(held, 1)))
        return work._replace(
            single_tile=tile, pair_tile=tile, pair_flops=work.pair_flops + self.shortcut.flops()
        )
