"""The accumulator that keeps every pair: an n×n table."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree
from jaxstab._refits.faults import BITS, pair_flags
from jaxstab._refits.held_out import TileValues
from jaxstab._refits.job import Options
from jaxstab._refits.pairs import Accumulator, count_failures, sum_over_pairs
from jaxstab._refits.plans import Tile, Tiling, planned
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import staged

_SMALL_TABLE = 2**20


class _Table(Accumulator):
    statistic: Any
    diagonal: Array

    @property
    def is_large(self) -> bool:
        return len(self.diagonal) * self.diagonal.size > _SMALL_TABLE

    def tilings(self, candidates: Any, plan: Pairs, options: Options) -> list[Tiling]:
        return [planned(plan, options.tile or candidates.work.pair_tile)]

    def empty(self, candidates: Any) -> PyTree:
        n, xp = len(self.diagonal), namespace(self.diagonal)
        table = xp.zeros((n, *self.diagonal.shape), self.diagonal.dtype)
        return table, xp.zeros(n, np.int32), xp.zeros(len(BITS), np.float32)

    def add(self, carry: PyTree, candidates: Any, tile: Tile) -> PyTree:
        return _enter(carry, tile, candidates.read_pairs(tile, self.statistic))


@functools.partial(staged, donate_argnums=(0,))
def _enter(carry: PyTree, tile: Tile, found: TileValues) -> PyTree:
    table, failures, causes = map(jnp.asarray, carry)
    on_j, on_i = (values.astype(table.dtype) for values in found.values)
    table = table.at[tile.i, tile.j].add(on_j).at[tile.j, tile.i].add(on_i)
    return table, *count_failures(failures, causes, tile, found.status)


@functools.partial(staged, donate_argnums=(0,))
def _finish(table: jax.Array, failures: Array, causes: Array, diagonal: Array) -> tuple[Array, Flags]:
    units = jnp.arange(len(table))
    # A failed single fit takes all its pairs with it, and is the thing to report.
    flags = pair_flags(failures, causes).where(jnp.all(jnp.isfinite(diagonal)))
    return table.at[units, units].set(diagonal), flags


def table_of_pairs(candidates: Any, statistic: Any, diagonal: Array, options: Options) -> tuple[Array, Flags]:
    """Entry [i, j] is the statistic, on j, of the fit without i and j; NaN, with a flag, if it failed."""
    sums = sum_over_pairs(candidates, Pairs(len(diagonal)), _Table(statistic, diagonal), options)
    return _finish(*sums, diagonal)
