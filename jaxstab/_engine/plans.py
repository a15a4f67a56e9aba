"""Which pairs to leave out, and their division into tiles."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array, Module, Numeric, Span, indices, not_none
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import cached_jit

# "auto" takes all pairs while they cost fewer operations than this: about a second on a laptop.
_AUTO_FLOPS = 5e10
_FEWEST_PER_ROW = 16
_AUTO_SAMPLE = 2**20
_MOST_INFLUENTIAL = 1024
_MOST_LISTED = 2**31 - 2**24


def require_listable(count: int) -> None:
    if count > _MOST_LISTED:
        raise ValueError(
            f"{count:,} refits one by one are beyond the limit of {_MOST_LISTED:,}. "
            'Use pairs="auto" or a smaller count.'
        )


def pair_count(pairs: Any, n: int, pair_flops: float, sparse: bool = False) -> int:
    """How many pairs a request stands for. It depends on shapes and the declared cost alone."""
    total = n * (n - 1) // 2
    if isinstance(pairs, str):
        if pairs == "all" or sparse or total * pair_flops <= _AUTO_FLOPS:
            return total
        count = max(_FEWEST_PER_ROW * n, int(min(_AUTO_FLOPS / 2 / pair_flops, _AUTO_SAMPLE)))
        return total if 3 * count >= 2 * total else min(count, _MOST_LISTED)
    return min(int(pairs), total)


@cached_jit.static("count")
def largest_positions(scores: Array, count: int, weights: Array | None = None) -> Array:
    if weights is not None:
        scores *= weights
    # top_k is a hundred times slower in float64 on a CPU.
    scores = jnp.nan_to_num(jax.lax.stop_gradient(scores).astype(jnp.float32))
    return jax.lax.top_k(scores, count)[1].astype(jnp.int32)


@cached_jit.static("n")
def _shuffled(key: Array, n: int) -> Array:
    return jax.random.permutation(key, n).astype(jnp.int32)


def shuffled(key: Any, n: int) -> Array:
    """The numbers below n in random order. `key` is a JAX key, an integer, or None for a fixed seed."""
    if key is None or isinstance(key, int | np.integer):
        return np.random.default_rng(key or 0).permutation(n).astype(np.int32)
    return _shuffled(key, n)


def sample_pairs(scores: Array, count: int, key: Any, weights: Array | None = None) -> Pairs:
    """Spend a quarter of `count` on all pairs among the rows of highest score, and sample the rest."""
    n = len(scores)
    influential = min(max(1, math.isqrt(count // 2)), _MOST_INFLUENTIAL)
    sampled = count - math.comb(influential, 2)
    return Pairs(n, sampled, largest_positions(scores, influential, weights), shuffled(key, n))


class Tile(NamedTuple):
    """Index vectors that are zipped into pairs, or crossed into a block.

    Each valid entry is a distinct unordered pair, which stands for `weight` pairs.
    """

    i: Array
    j: Array
    valid: Array
    weight: Numeric = 1
    is_sampled: Array | bool | None = None
    spans: tuple[Span, Span] | None = None  # `i` and `j` again, if they are consecutive
    number: Array | int = 0  # of the tile in its tiling


def _on_circle(position: Array, n: int, count: int) -> tuple[Array, Array]:
    """The first `count` pairs of n points on a circle, by growing distance, so all points get equal shares.

    Consecutive positions share a point, which keeps its row in cache.
    """
    laps = count // n
    in_lap = position < laps * n
    start = jnp.where(in_lap, position // max(laps, 1), position - laps * n) % n
    distance = jnp.where(in_lap, position % max(laps, 1), min(laps, n - 2)) + 1
    return start, (start + distance) % n


class Tiling(Module):
    """So many pairs, or other items, in tiles of at most `size`: by default, lists of equal length."""

    count: int
    size: int

    @property
    def tiles(self) -> int:
        require_listable(self.count)
        return ceil_div(self.count, self.size)

    def tile(self, index: Array) -> Tile:
        raise NotImplementedError

    def positions(self, index: Array | int) -> Array:
        width = ceil_div(self.count, self.tiles)
        return index * width + jnp.arange(width, dtype=jnp.int32)


class Listed(Tiling):
    """The valid ones of some given pairs."""

    i: Array
    j: Array
    valid: Array

    def tile(self, index: Array) -> Tile:
        position = self.positions(index)
        inside = jnp.minimum(position, self.count - 1)
        valid = self.valid[inside] & (position < self.count)
        return Tile(jnp.where(valid, self.i[inside], 0), jnp.where(valid, self.j[inside], 1), valid)


class Planned(Tiling):
    """The first pairs of a plan, one by one. A sampled plan begins with its influential pairs."""

    plan: Pairs
    is_influential: Any

    def tile(self, index: Array) -> Tile:
        plan = self.plan
        position = self.positions(index)
        if plan.influential is None or plan.order is None:
            return Tile(*_on_circle(position, plan.sets, self.count), position < self.count)
        certain = plan.count - plan.sampled
        is_sampled = position >= certain
        drawn = [plan.order[k] for k in _on_circle(position - certain, plan.n, plan.sampled)]
        chosen = [plan.influential[k] for k in _on_circle(position, len(plan.influential), certain)]
        i, j = (jnp.where(is_sampled, a, b) for a, b in zip(drawn, chosen, strict=True))
        counted_already = is_sampled & self.is_influential[i] & self.is_influential[j]
        # The shuffle gives every pair the same chance, sampled / total, of being drawn.
        weight = jnp.where(is_sampled, plan.total / plan.sampled, 1.0)
        return Tile(i, j, (position < self.count) & ~counted_already, weight, is_sampled)


@cached_jit
def _mark_influential(plan: Pairs) -> Array:
    return jnp.zeros(plan.n, bool).at[plan.influential].set(True)


def planned(plan: Pairs, size: int) -> Planned:
    return Planned(plan.count, size, plan, None if plan.is_all else _mark_influential(plan))


class Bands(Planned):
    """A plan's sampled pairs as stacks of small blocks, which gather each row once for many pairs.

    In the shuffled order, those pairs lie in a band beside the diagonal.
    """

    @staticmethod
    def suit(plan: Pairs) -> bool:
        """Whether they repay a compilation of their own."""
        return plan.sampled >= 2**20 and 4 <= plan.sampled // plan.n <= 1024

    @property
    def _shape(self) -> tuple[int, int, int]:
        rows = 16
        columns = ceil_div(rows + self.count // self.plan.n, 16) * 16
        return max(1, self.size // (rows * columns)), rows, columns

    @property
    def tiles(self) -> int:
        return ceil_div(self.plan.n, math.prod(self._shape[:2]))

    def tile(self, index: Array) -> Tile:
        n = self.plan.n
        order = not_none(self.plan.order)
        blocks, rows, columns = self._shape
        laps, extra = divmod(self.count, n)
        starts = (index * blocks + jnp.arange(blocks, dtype=jnp.int32))[:, None] * rows
        first = starts + jnp.arange(rows, dtype=jnp.int32)[None]
        i = order[first % n]
        j = order[(starts + 1 + jnp.arange(columns, dtype=jnp.int32)[None]) % n]
        distance = (1 + np.arange(columns) - np.arange(rows)[:, None]).astype(np.int32)[None]
        reach = jnp.where(first < n, laps + jnp.int32(first < extra), 0)[:, :, None]
        counted_already = self.is_influential[i][:, :, None] & self.is_influential[j][:, None, :]
        valid = (distance > 0) & (distance <= reach) & ~counted_already
        return Tile(i, j, valid, self.plan.total / self.count, True)


class Blocks(Tiling):
    """All pairs, as the blocks on one side of the n×n matrix's diagonal. `size` limits a block's side."""

    n: int

    @property
    def side(self) -> int:
        even = ceil_div(self.n, ceil_div(self.n, self.size))
        return min(self.size, ceil_div(even, 16) * 16)

    @property
    def tiles(self) -> int:
        return math.comb(ceil_div(self.n, self.side) + 1, 2)

    def corner(self, index: Array) -> tuple[Array, Array]:
        """A block's first row and first column."""
        strips = ceil_div(self.n, self.side)
        first = index % strips
        return first * self.side, (first + index // strips) % strips * self.side

    def tile(self, index: Array) -> Tile:
        top, left = self.corner(index)
        side = min(self.side, self.n)
        # The last block reaches back into the one before it.
        rows, columns = (Span(jnp.minimum(edge, self.n - side), side) for edge in (top, left))
        i, j = indices(rows), indices(columns)
        # One comparison for each entry covers both the diagonal and that overlap.
        rank_i = jnp.where(i >= top, jnp.where(top == left, i, -1), self.n)
        return Tile(i, j, rank_i[:, None] < jnp.where(j >= left, j, -1)[None], spans=(rows, columns))
