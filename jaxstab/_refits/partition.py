"""Sets of rows that are left out together, each padded only to the size of its class."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import Refits, Work
from jaxstab._contracts.removals import RowSets
from jaxstab._core.batching import map_where
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, field
from jaxstab._data.grouping import Grouping
from jaxstab._runtime.compilation import staged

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

    @property
    def work(self) -> Work:
        flops = sum(tier.share * tier.work.pair_flops for tier in self.tiers)
        return self.tiers[0].work._replace(pair_flops=flops)

    def _row_sets(self, rows: Array, sizes: set[int], groups: tuple[int, ...]) -> RowSets:
        n = len(self.sets.rows)
        # Within a fit, the sizes include some that only the full data can reach.
        return RowSets(rows, n, tuple(sorted(size for size in sizes if size < n)), groups)

    def singles(self) -> list[RowSets]:
        """Every set, by class."""
        classes = zip(self.sets.tables(), self.sets.sizes, strict=True)
        return [self._row_sets(rows, set(sizes), self.groups) for rows, sizes in classes]

    def pairs(self, tier: Tier, i: Array, j: Array) -> RowSets:
        """The rows of the sets j and then i, each padded to the tier's width."""
        members = [self.sets.members(each, tier.width) for each in (j, i)]
        sizes = [size for sizes in self.sets.sizes for size in sizes if size <= tier.width]
        totals = {a + b for k, a in enumerate(sizes) if a > tier.above for b in sizes[:k]}
        groups = tuple(sorted({a + b for a in self.groups for b in self.groups}))
        return self._row_sets(namespace(members).concatenate(members, axis=1), totals, groups)

    def map_pairs(self, function: Callable[[RowSets, Array, Array], _T], i: Array, j: Array) -> _T:
        """`function(pairs, i, j)`, with each pair in its own tier."""

        def in_tier(tier: Tier, i: Array, j: Array) -> _T:
            return function(self.pairs(tier, i, j), i, j)

        def at(tier: Tier, positions: Array) -> _T:
            # The filling repeats a pair that fits this tier.
            positions = jnp.where(positions < len(i), positions, positions[0])
            return in_tier(tier, i[positions], j[positions])

        if len(self.tiers) == 1:
            return in_tier(self.tiers[0], i, j)
        shapes = jax.eval_shape(functools.partial(in_tier, self.tiers[0]), i, j)
        found = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
        larger = jnp.maximum(self.sets.counts[i], self.sets.counts[j])
        for tier in self.tiers:
            chunk = min(tier.work.pair_tile, math.ceil(len(i) * max(1.25 * tier.share, 1 / _MOST_CHUNKS)))
            belongs = (larger > tier.above) & (larger <= tier.width)
            found = map_where(belongs, functools.partial(at, tier), found, chunk)
        return found

    @staged
    def by_row(self, parts: list[Array]) -> Array:
        """An array over the rows, from one of the shape (sets, width, ...) for each class."""
        values = jnp.zeros((len(self.sets.rows), *parts[0].shape[2:]), parts[0].dtype)
        for part, rows in zip(parts, self.sets.tables(), strict=True):
            values = values.at[rows].set(part, mode="drop")
        return values
