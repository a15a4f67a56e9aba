"""The one loop over pairs. Its users differ in their candidates, their statistics and their accumulators."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, Module, PyTree
from jaxstab._core.tracing import is_tracing
from jaxstab._refits.candidates import Candidates
from jaxstab._refits.driver import run
from jaxstab._refits.faults import first_cause
from jaxstab._refits.job import Job, Options
from jaxstab._refits.plans import Blocks, Listed, Tile, Tiling, pairs_in, planned
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import CompilerOptions, staged
from jaxstab._runtime.device import Device


class Accumulator(Module):
    """What is kept of the pairs: a carry, into which tiles are added in any order."""

    def empty(self, candidates: Any) -> PyTree:
        raise NotImplementedError

    def add(self, carry: PyTree, candidates: Any, tile: Tile) -> PyTree:
        raise NotImplementedError

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        """The carry of two disjoint sets of tiles."""
        return jax.tree.map(jnp.add, first, second)

    @property
    def is_large(self) -> bool:
        """Whether the carry is too large for each thread to hold its own."""
        return False

    def tilings(self, candidates: Any, plan: Pairs, options: Options) -> list[Tiling]:
        """The pairs of `plan`, cut into tiles. Each tiling is compiled and run on its own."""
        size = options.tile or candidates.work.pair_tile
        if plan.is_all and candidates.changing is not None:
            return [Listed(size, *candidates.changing)]
        if plan.is_all and candidates.block_outputs:
            return [Blocks(plan.n, options.tile or block_side(candidates))]
        return [planned(plan, size)]


def block_side(candidates: Candidates) -> int:
    device = Device.current()
    itemsize = candidates.losses.dtype.itemsize
    if device.is_cpu:
        # One thread's tile should stay in its L2 cache. A traced run has one loop, whose ops need more
        # work each to occupy several cores.
        side = 512 if is_tracing() or candidates.n <= 512 else 256
    else:
        side = 2 ** int(np.log2(device.tile_bytes / (16 * itemsize)) // 2)
    count = math.prod(candidates.losses.shape[:-1])
    side = max(64, side // 2 ** int(np.log2(count) // 2))
    entries = device.tile_bytes // (candidates.block_outputs * itemsize)
    return min(side, 2 ** int(np.log2(max(entries, 64)) // 2))


class PairJob(Job):
    candidates: Any
    tiling: Tiling
    accumulator: Accumulator

    @property
    def tiles(self) -> int:
        return self.tiling.tiles

    @property
    def work(self) -> float:
        return self.tiling.count * self.candidates.work.pair_flops

    @property
    def flops(self) -> float:
        return 0.0 if self.accumulator.is_large else self.work

    @property
    def compiler_options(self) -> CompilerOptions:
        return self.candidates.work.options

    def empty(self) -> PyTree:
        return self.accumulator.empty(self.candidates)

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        return self.accumulator.merge(first, second)

    def step(self, carry: PyTree, tile: Array) -> PyTree:
        return self.accumulator.add(carry, self.candidates, pairs_in(self.tiling, tile))


def sum_over_pairs(candidates: Any, plan: Pairs, accumulator: Accumulator, options: Options) -> PyTree:
    """The accumulator's carry after one visit to each pair of `plan`. `candidates.work` gives their cost."""
    jobs = [PairJob(candidates, each, accumulator) for each in accumulator.tilings(candidates, plan, options)]
    carries = [run(job, options) for job in jobs]
    return carries[0] if len(carries) == 1 else _merged(accumulator, *carries)


@staged
def _merged(accumulator: Accumulator, first: PyTree, second: PyTree) -> PyTree:
    return accumulator.merge(first, second)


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
    state = (
        jax.lax.while_loop(lambda state: state[0], count, state) if Device.current().is_cpu else count(state)
    )
    return state[1], state[2]
