"""One learner's refits after the leave-one-out pass, and what is read from each pair of sets."""

import functools
import math
from collections.abc import Callable
from typing import ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import BlockRefits, Doubles, Refits, Singles, SparseRefits, Work, overrides
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags
from jaxstab._core.numerics import expand_to, map_where, namespace
from jaxstab._core.pytree import Array, Module, PyTree, Span, evolve, field, indices, not_none, take
from jaxstab._data.groups import Grouping
from jaxstab._engine.faults import loss_status, mark_failed, prediction_status
from jaxstab._engine.job import compiled_if_eager
from jaxstab._engine.plans import Tile
from jaxstab._engine.units import Units
from jaxstab._runtime.compilation import cached_jit

_T = TypeVar("_T")
# A tile's pairs of a rare size are run in at most about this many chunks.
_MOST_CHUNKS = 32


class Tier(NamedTuple):
    """The pairs whose larger set has more than `above` rows and at most `width`: this `share` of all."""

    above: int
    width: int
    share: float
    work: Work


class Partition(Module):
    """The sets that refits leave out. Classes of like size share a tier unless that would double a cost.

    `groups` lists in order how many groups a set may hold.
    """

    sets: Grouping
    tiers: tuple[Tier, ...] = field(static=True)
    groups: tuple[int, ...] = field(static=True)

    @staticmethod
    def of(refits: Refits, sets: Grouping, groups: tuple[int, ...]) -> "Partition":
        tiers: list[Tier] = []
        above = smaller = 0
        for members, (*_, width) in zip(sets.classes, sets.sizes, strict=True):
            pairs = math.comb(smaller + len(members), 2) - math.comb(smaller, 2)
            tier = Tier(above, width, pairs / math.comb(sets.count, 2), refits.refit_cost(2 * width))
            if tiers and (not tiers[-1].share or tier.work.pair_flops < 2 * tiers[-1].work.pair_flops):
                last = tiers.pop()
                tier = tier._replace(above=last.above, share=last.share + tier.share)
            tiers.append(tier)
            above = width
            smaller += len(members)
        return Partition(sets, tuple(tiers), groups)

    def row_sets(self, rows: Array, sizes: set[int], groups: tuple[int, ...]) -> RowSets:
        n = len(self.sets.rows)
        # Within a fit, the sizes include some that only the full data can reach.
        return RowSets(rows, n, tuple(sorted(size for size in sizes if size < n)), groups)

    def pairs(self, tier: Tier, i: Array, j: Array) -> RowSets:
        """The rows of the sets j and then i, each padded to the tier's width."""
        members = [self.sets.members(each, tier.width) for each in (j, i)]
        sizes = [size for sizes in self.sets.sizes for size in sizes if size <= tier.width]
        totals = {a + b for k, a in enumerate(sizes) if a > tier.above for b in sizes[:k]}
        groups = tuple(sorted({a + b for a in self.groups for b in self.groups}))
        return self.row_sets(namespace(members).concatenate(members, axis=1), totals, groups)

    @cached_jit
    def by_row(self, parts: list[Array]) -> Array:
        """An array over the rows, from one of the shape (sets, width, ...) for each class."""
        values = jnp.zeros((len(self.sets.rows), *parts[0].shape[2:]), parts[0].dtype)
        for part, rows in zip(parts, self.sets.tables(), strict=True):
            values = values.at[rows].set(part, mode="drop")
        return values


class Prepared(Module):
    """A learner's refits before any has run. They leave out the sets of `partition`, or else single rows."""

    refits: Refits
    partition: Partition | None
    work: Work = field(static=True)
    flags: Flags = field(default=Flags(), kw_only=True)
    rounding: Array | None = field(default=None, kw_only=True)

    @property
    def has_shortcut(self) -> bool:
        """Whether all pairs can be had without listing them one by one."""
        return self.partition is None and isinstance(self.refits, BlockRefits | SparseRefits)

    def scored_by(self, loss: Loss) -> Loss:
        """`loss`, knowing how far rounding may move these refits' predictions."""
        return loss if self.rounding is None else loss._for_rounding(self.rounding)

    def single_sets(self) -> list[RowSets]:
        """Every set, by class of size."""
        if (partition := self.partition) is None:
            return [RowSets.of(np.arange(self.refits.n, dtype=np.int32)[:, None], self.refits.n)]
        classes = zip(partition.sets.tables(), partition.sets.sizes, strict=True)
        return [partition.row_sets(rows, set(sizes), partition.groups) for rows, sizes in classes]

    def pair_sets(self, i: Array, j: Array) -> RowSets:
        """The rows of the sets j and then i, with room for any two sets."""
        if self.partition is None:
            return RowSets.of(namespace(i).stack([j, i], axis=1), self.refits.n)
        return self.partition.pairs(self.partition.tiers[-1]._replace(above=0), i, j)

    def map_pairs(self, function: Callable[[RowSets, Array, Array], _T], i: Array, j: Array) -> _T:
        """`function(pairs, i, j)`, with each pair in its own tier."""
        partition = self.partition
        if partition is None or len(partition.tiers) == 1:
            return function(self.pair_sets(i, j), i, j)

        def at(tier: Tier, positions: Array) -> _T:
            # The filling repeats a pair that fits this tier.
            positions = jnp.where(positions < len(i), positions, positions[0])
            pairs = i[positions], j[positions]
            return function(partition.pairs(tier, *pairs), *pairs)

        shapes = jax.eval_shape(functools.partial(at, partition.tiers[0]), i)
        found = jax.tree.map(jnp.zeros_like, shapes)
        larger = jnp.maximum(partition.sets.counts[i], partition.sets.counts[j])
        for tier in partition.tiers:
            chunk = min(tier.work.pair_tile, math.ceil(len(i) * max(1.25 * tier.share, 1 / _MOST_CHUNKS)))
            belongs = (larger > tier.above) & (larger <= tier.width)
            found = map_where(belongs, functools.partial(at, tier), found, chunk)
        return found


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
    def of_side(self, side: Side) -> tuple[Array, Array]:
        return not_none(side.after), jnp.int32(0)


def change_in_loss(
    loss: Loss, y: PyTree, before: Array, loss_before: Array, after: Array | None, change: Array | None
) -> Array:
    """How one row's loss changes with its prediction, which is given `after`, as its `change`, or both."""
    if after is None:
        return loss.change(before, not_none(change), y)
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
        value = self.loss(not_none(side.after), side.y).astype(self.losses.dtype)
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

    @cached_jit
    def _read_list(self, statistic: PairStatistic, i: Array, j: Array) -> TileValues:
        if self.partition is not None or statistic.points is not None:
            return self.map_pairs(functools.partial(self._read_sets, statistic), i, j)
        refits = self.refits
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
            rows, after = (jnp.where(expand_to(is_row, x), x, x[:, :1]) for x in (rows, not_none(after)))
        return Side(unit, rows, take(y, rows), take(held_out, rows), after, change, is_row, at_points)

    j, i = (side(*each) for each in sides)
    predictions = [each.change if each.after is None else each.after for each in (j, i)]
    status = prediction_status(
        jnp.broadcast_to(status, j.unit.shape), *jax.tree.leaves((predictions, at_points))
    )
    values, faults = jax.vmap(statistic.of_pair)(j, i)
    return TileValues(values, status | faults)
