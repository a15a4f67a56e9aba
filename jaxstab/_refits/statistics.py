"""What is read from the predictions of a refit that lacks two units."""

from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.loss import Loss
from jaxstab._contracts.removals import Points
from jaxstab._core.pytree import Array, Module, PyTree, field, known
from jaxstab._refits.faults import loss_status
from jaxstab._refits.units import Units


class Side(NamedTuple):
    """One unit of a pair, with its held-out prediction `before` the other unit is removed too.

    The new prediction is given as it is `after`, as its `change`, or both. If the unit is a set of rows, the
    fields from `rows` on have a first axis over those, whose padding repeats the first row. `at_points`,
    the refit's predictions at a statistic's `points`, is the same for both sides.
    """

    unit: Array
    rows: Array
    y: PyTree
    before: Array
    after: Array | None
    change: Array | None = None
    is_row: Array | None = None
    at_points: Array | None = None


class PairStatistic(Module):
    """Numbers read from one refit without two units. With `points`, the pairs must come as a list."""

    points: Points | None = field(static=False, default=None, kw_only=True)

    # Whether it reads `after` even from refits that give changes.
    needs_predictions: ClassVar[bool] = True

    def of_pair(self, j: Side, i: Side) -> tuple[PyTree, Array]:
        """The numbers, and a status for what is wrong with them. By default, those of each side."""
        on_j, status_j = self.of_side(j)
        on_i, status_i = self.of_side(i)
        return (on_j, on_i), status_j | status_i

    def of_side(self, side: Side) -> tuple[Array, Array]:
        raise NotImplementedError


class Prediction(PairStatistic):
    """The prediction on each row of a pair."""

    def of_side(self, side: Side) -> tuple[Array, Array]:
        return known(side.after), jnp.int32(0)


def change_in_loss(
    loss: Loss, y: PyTree, before: Array, loss_before: Array, after: Array | None, change: Array | None
) -> Array:
    """How one row's loss changes with its prediction, which is given `after`, as its `change`, or both."""
    if after is None:
        return loss.change(before, known(change), y)
    subtracted = jnp.where(jnp.all(after == before), 0, loss(after, y) - loss_before)
    if change is None:
        return subtracted
    is_small = jnp.all(jnp.abs(change) <= jnp.abs(after))
    return jnp.where(is_small, loss.change(before, jnp.where(is_small, change, 0), y), subtracted)


class LossAfter(PairStatistic):
    """The loss on each unit of a pair: for a set of rows, their mean. `losses` are the held-out ones."""

    loss: Loss
    losses: Array
    units: Units

    def _of_row(self, side: Side, loss_before: Array) -> tuple[Array, Array]:
        value = self.loss(known(side.after), side.y).astype(self.losses.dtype)
        return value, loss_status(value, self.loss, check_range=self.loss.range is not None)

    def of_side(self, side: Side) -> tuple[Array, Array]:
        if side.is_row is None:
            return self._of_row(side, self.losses[side.unit])
        before = jax.vmap(self.loss)(side.before, side.y)
        values, status = jax.vmap(self._of_row)(side._replace(unit=side.rows), before)
        if self.units.within is not None:
            values *= self.units.within[side.rows]
        return jnp.mean(values, where=side.is_row), jnp.max(status)


class LossChange(LossAfter):
    """`D_ij` and `D_ji`: the change in each unit's held-out loss, times that unit's weight."""

    needs_predictions = False

    def _of_row(self, side: Side, loss_before: Array) -> tuple[Array, Array]:
        change = change_in_loss(self.loss, side.y, side.before, loss_before, side.after, side.change)
        change = change.astype(self.losses.dtype)
        if self.loss.range is None:
            return change, loss_status(change, self.loss, check_range=False)
        return change, loss_status(loss_before + change, self.loss)

    def of_side(self, side: Side) -> tuple[Array, Array]:
        change, status = super().of_side(side)
        if self.units.weights is not None:
            change *= self.units.weights[side.unit]
        return change, status
