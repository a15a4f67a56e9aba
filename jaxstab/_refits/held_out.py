"""One learner's refits after the leave-one-out pass, and its predictions without any two units."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import (
    BlockRefits,
    Doubles,
    Refits,
    Singles,
    SparseRefits,
    Work,
    overrides,
)
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.removals import Predicted, RowSets
from jaxstab._core.flags import Flags
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, Module, PyTree, Span, evolve, field, indices, known, take
from jaxstab._refits.faults import mark_failed, prediction_status
from jaxstab._refits.job import compiled_if_eager
from jaxstab._refits.partition import Partition
from jaxstab._refits.plans import Tile
from jaxstab._refits.statistics import PairStatistic, Side
from jaxstab._runtime.compilation import staged


class Prepared(Module):
    """A learner's refits before any has run. They leave out the sets of `partition`, or else single rows."""

    refits: Refits
    partition: Partition | None
    flags: Flags
    work: Work = field(static=True)
    rounding: Array | None

    @property
    def has_shortcut(self) -> bool:
        """Whether all pairs can be had without listing them one by one."""
        return self.partition is None and isinstance(self.refits, BlockRefits | SparseRefits)

    def scored_by(self, loss: Loss) -> Loss:
        """`loss`, knowing how far rounding may move these refits' predictions."""
        return loss if self.rounding is None else loss._for_rounding(self.rounding)


class TileValues(NamedTuple):
    """A statistic of each pair in a tile: 0 where the tile has no pair, and NaN where the status is not 0."""

    values: PyTree
    status: Array

    @compiled_if_eager
    def masked(self, valid: Array) -> "TileValues":
        def mask(values: Array) -> Array:
            return jnp.where(expand_to(valid, values), mark_failed(values, self.status), 0)

        return TileValues(jax.tree.map(mask, self.values), jnp.where(valid, self.status, 0))


# In a block, the fields of a side that vary along the other side's axis.
_ALONG_OTHER = Side(None, None, None, None, 0, 0)  # type: ignore[arg-type]


class HeldOut(Prepared):
    """`singles` has a held-out prediction for each row, and a status for each unit. It knows no loss."""

    singles: Singles

    def read_pairs(self, tile: Tile, statistic: PairStatistic) -> TileValues:
        """The `statistic` of the fit without each pair of a tile: a list, a block, or a stack of blocks."""
        if tile.valid.ndim == 1:
            found = self._read_list(statistic, tile.i, tile.j)
        elif tile.spans is not None:
            found = self._read_block(statistic, *tile.spans)
        else:
            found = jax.vmap(functools.partial(self._read_block, statistic))(tile.i, tile.j)
        return found.masked(tile.valid)

    @staged
    def _read_list(self, statistic: PairStatistic, i: Array, j: Array) -> TileValues:
        if self.partition is not None:
            return self.partition.map_pairs(functools.partial(self._read_sets, statistic), i, j)
        refits = self.refits
        if statistic.points is not None:
            return self._read_sets(statistic, RowSets.of(namespace(i).stack([j, i], axis=1), refits.n), i, j)
        after = changes = Doubles(None, None, 0)  # type: ignore[arg-type]
        if not refits.changes:
            after = Doubles(*refits.without_two(self.singles, i, j))
        elif statistic.needs_predictions or overrides(refits, Refits.predictions_and_changes):
            after, changes = refits.predictions_and_changes(self.singles, i, j)
        else:
            changes = Doubles(*refits.without_two(self.singles, i, j))
        status = changes.status if refits.changes else after.status
        if refits.changes and statistic.needs_predictions:
            status |= self.singles.status[i] | self.singles.status[j]
        sides = [(j, j, after.on_j, changes.on_j), (i, i, after.on_i, changes.on_i)]
        return _read_each(statistic, refits.y, self.singles.prediction, sides, status)

    def _read_sets(self, statistic: PairStatistic, removed: RowSets, i: Array, j: Array) -> TileValues:
        found = Predicted(*self.refits.without(removed, statistic.points))
        at_points = None if statistic.points is None else found.at(statistic.points)
        halves = (slice(removed.width // 2), slice(removed.width // 2, None))
        sides = [
            (unit, removed.rows[:, half], found.held_out[:, half], None)
            for unit, half in zip((j, i), halves, strict=True)
        ]
        # A host learner's points cannot enter a compiled function.
        statistic = evolve(statistic, points=None)
        return _read_each(statistic, self.refits.y, self.singles.prediction, sides, found.status, at_points)

    def _read_block(self, statistic: PairStatistic, i: Array | Span, j: Array | Span) -> TileValues:
        """A block reports only its own status, so the statistic's faults show only as NaN."""
        assert isinstance(self.refits, BlockRefits)
        on_j, on_i, status = self.refits.without_block(self.singles, i, j)

        def side(rows: Array | Span, moved: Array, other_axis: int) -> Side:
            y, before = take((self.refits.y, self.singles.prediction), rows)
            found = Side(indices(rows), indices(rows), y, before, moved)
            if not self.refits.changes:
                return found
            after = jnp.expand_dims(before, other_axis) + moved if statistic.needs_predictions else None
            return found._replace(after=after, change=moved)

        of_j = side(j, on_j, 0)
        of_i = side(i, on_i, 1)
        status = jnp.broadcast_to(status, on_j.shape[:2])
        if statistic.needs_predictions:
            status = prediction_status(status, of_j.after, of_i.after)
        along_j = jax.vmap(statistic.of_pair, (0, _ALONG_OTHER))
        return TileValues(jax.vmap(along_j, (_ALONG_OTHER, 0))(of_j, of_i)[0], status)


@compiled_if_eager
def _read_each(
    statistic: PairStatistic,
    y: PyTree,
    held_out: Array,
    sides: list[PyTree],
    status: Array,
    at_points: Array | None = None,
) -> TileValues:
    """Each of the two `sides` holds the units, their rows, and the predictions after and their changes."""

    def side(unit: Array, rows: Array, after: Array | None, change: Array | None) -> Side:
        is_row = None
        if rows.ndim > unit.ndim:
            # Padding repeats the first row, so that it adds no NaN to a value or a gradient.
            is_row = rows < len(held_out)
            rows, after = (jnp.where(expand_to(is_row, x), x, x[:, :1]) for x in (rows, known(after)))
        return Side(unit, rows, take(y, rows), take(held_out, rows), after, change, is_row, at_points)

    j, i = (side(*each) for each in sides)
    predictions = [each.change if each.after is None else each.after for each in (j, i)]
    status = prediction_status(
        jnp.broadcast_to(status, j.unit.shape), *jax.tree.leaves((predictions, at_points))
    )
    values, faults = jax.vmap(statistic.of_pair)(j, i)
    return TileValues(values, status | faults)
