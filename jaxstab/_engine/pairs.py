"""The one loop over pairs, and the accumulator that keeps them all."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, PyTree, is_tracing
from jaxstab._engine.candidates import Candidates
from jaxstab._engine.faults import BITS, first_cause, pair_flags
from jaxstab._engine.held_out import TileValues
from jaxstab._engine.job import Job, Options, compiled_if_eager, merged, run
from jaxstab._engine.plans import Blocks, Listed, Tile, Tiling, planned
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import to_host


class Accumulator(Module):
    """What is kept of the pairs: a carry, into which tiles are added in any order."""

    def empty(self, candidates: Any) -> PyTree:
        raise NotImplementedError

    def add(self, carry: PyTree, candidates: Any, tile: Tile) -> PyTree:
        raise NotImplementedError

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return jax.tree.map(jnp.add, first, second)

    @property
    def is_large(self) -> bool:
        """Whether the carry is too large for each thread to hold its own."""
        return False

    def tilings(self, candidates: Any, plan: Pairs, options: Options) -> list[Tiling]:
        """The pairs of `plan`, cut into tiles. Each tiling is compiled and run on its own."""
        size = options.tile or candidates.work.pair_tile
        if plan.is_all and candidates.changing is not None:
            return [Listed(len(candidates.changing[0]), size, *candidates.changing)]
        if plan.is_all and candidates.block_outputs:
            return [Blocks(plan.count, options.tile or block_side(candidates), plan.n)]
        return [planned(plan, size)]


def block_side(candidates: Candidates) -> int:
    device = Device.current()
    itemsize = candidates.losses.dtype.itemsize
    if not device.is_cpu:
        side = 2 ** int(np.log2(device.tile_bytes / (16 * itemsize)) // 2)
    elif is_tracing():
        side = 768  # there is one loop, whose ops need this much work each to occupy several cores
    else:
        side = 512 if candidates.n <= 512 else 256  # one thread's tile should stay in its L2 cache
    count = math.prod(candidates.losses.shape[:-1])
    side = max(64, side // 2 ** int(np.log2(count) // 2))
    entries = device.tile_bytes // (candidates.block_outputs * itemsize)
    return min(side, 2 ** int(np.log2(max(entries, 64)) // 2))


class PairJob(Job):
    candidates: Any
    accumulator: Accumulator

    def empty(self) -> PyTree:
        return self.accumulator.empty(self.candidates)

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return self.accumulator.merge(first, second)

    def step(self, carry: PyTree, tile: Array) -> PyTree:
        return self.accumulator.add(carry, self.candidates, to_host(_tile(self.tiling, tile)))


@compiled_if_eager
def _tile(tiling: Tiling, number: Array) -> Tile:
    return tiling.tile(number)._replace(number=number)


def sum_over_pairs(candidates: Any, plan: Pairs, accumulator: Accumulator, options: Options) -> PyTree:
    """The accumulator's carry after one visit to each pair of `plan`."""
    carries = []
    for tiling in accumulator.tilings(candidates, plan, options):
        flops = 0.0 if accumulator.is_large else tiling.count * candidates.work.pair_flops
        job = PairJob(tiling, candidates, accumulator, flops=flops, work=candidates.work)
        carries.append(run(job, options))
    return carries[0] if len(carries) == 1 else merged(accumulator, carries)


def count_failures(failures: Array, causes: Array, tile: Tile, status: Array) -> tuple[jax.Array, jax.Array]:
    """The counts of failed pairs for each unit and for each cause, with those of a list of pairs added."""
    units = jnp.concatenate([tile.i, tile.j])

    def count(state: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        _, failures, causes = state
        failures = failures.at[units].add(jnp.tile(status != 0, 2).astype(failures.dtype))
        causes += jnp.stack(first_cause(status)).sum(axis=1, dtype=causes.dtype)
        return jnp.bool_(False), failures, causes

    state = (jnp.any(status != 0), jnp.asarray(failures), jax.lax.stop_gradient(jnp.asarray(causes)))
    # A CPU skips the scatter by a loop that runs once or never, since a cond would copy the carry. A GPU
    # would have to ask the host.
    if Device.current().is_cpu:
        return jax.lax.while_loop(lambda state: state[0], count, state)[1:]
    return count(state)[1:]


class _Table(Accumulator):
    statistic: Any
    diagonal: Array

    @property
    def is_large(self) -> bool:
        return len(self.diagonal) * self.diagonal.size > 2**20

    def tilings(self, candidates: Any, plan: Pairs, options: Options) -> list[Tiling]:
        return [planned(plan, options.tile or candidates.work.pair_tile)]

    def empty(self, candidates: Any) -> PyTree:
        xp = namespace(self.diagonal)
        n = len(self.diagonal)
        table = xp.zeros((n, *self.diagonal.shape), self.diagonal.dtype)
        return table, xp.zeros(n, np.int32), xp.zeros(len(BITS), np.float32)

    def add(self, carry: PyTree, candidates: Any, tile: Tile) -> PyTree:
        return _enter(carry, tile, candidates.read_pairs(tile, self.statistic))


@functools.partial(cached_jit, donate_argnums=(0,))
def _enter(carry: PyTree, tile: Tile, found: TileValues) -> PyTree:
    table, failures, causes = map(jnp.asarray, carry)
    on_j, on_i = (values.astype(table.dtype) for values in found.values)
    table = table.at[tile.i, tile.j].add(on_j).at[tile.j, tile.i].add(on_i)
    return table, *count_failures(failures, causes, tile, found.status)


@functools.partial(cached_jit, donate_argnums=(0,))
def _finish(table: jax.Array, failures: Array, causes: Array, diagonal: Array) -> tuple[Array, Flags]:
    units = jnp.arange(len(table))
    # A failed single fit takes all its pairs with it, and is the thing to report.
    flags = pair_flags(failures, causes).where(jnp.all(jnp.isfinite(diagonal)))
    return table.at[units, units].set(diagonal), flags


def table_of_pairs(candidates: Any, statistic: Any, diagonal: Array, options: Options) -> tuple[Array, Flags]:
    """Entry [i, j] is the statistic, on j, of the fit without i and j; NaN, with a flag, if it failed."""
    sums = sum_over_pairs(candidates, Pairs(len(diagonal)), _Table(statistic, diagonal), options)
    return _finish(*sums, diagonal)
