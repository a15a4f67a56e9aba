"""Running a job's tiles: in a scan when traced, and otherwise in interruptible chunks on every core."""

import concurrent.futures
import functools
import threading
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array, PyTree, field
from jaxstab._core.tracing import is_tracing
from jaxstab._refits.job import Job, Options, add_tiles
from jaxstab._refits.mesh import run_on_mesh
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import UNSPLIT, WIDE, CompilerOptions, executable, staged
from jaxstab._runtime.cost import ASSUMED_ITERATIONS
from jaxstab._runtime.device import Device
from jaxstab._runtime.precision import on_host, transfers_meant

_CHUNK_SECONDS = 0.25
_MOST_LANES = 16
# Below this many operations, starting threads costs more than it saves.
_FLOPS_FOR_LANES = 2e8


class MapJob(Job):
    """`function(operand, indices)` for all indices below `count`, stacked along the first axis."""

    function: Callable[[PyTree, Array], PyTree]
    operand: PyTree
    count: int
    size: int
    options: CompilerOptions = field(static=True)
    flops_each: float | None = field(static=True)

    @property
    def compiler_options(self) -> CompilerOptions:
        return self.options

    @property
    def tiles(self) -> int:
        return ceil_div(self.count, self.size)

    @property
    def flops(self) -> float:
        return _FLOPS_FOR_LANES * self.tiles / 8

    @property
    def work(self) -> float | None:
        return self.flops_each and self.count * self.flops_each

    def _indices(self, tile: Array | np.int32) -> Array:
        width = ceil_div(self.count, self.tiles)
        return tile * width + jnp.arange(width, dtype=jnp.int32)

    def empty(self) -> PyTree:
        shapes = jax.eval_shape(self.function, self.operand, self._indices(np.int32(0)))
        return jax.tree.map(lambda leaf: jnp.zeros((self.count, *leaf.shape[1:]), leaf.dtype), shapes)

    def step(self, carry: PyTree, tile: Array) -> PyTree:
        indices = self._indices(tile)
        values = self.function(self.operand, jnp.minimum(indices, self.count - 1))
        return jax.tree.map(lambda stack, new: stack.at[indices].add(new, mode="drop"), carry, values)

    def whole(self) -> PyTree:
        if self.tiles > 1:
            return super().whole()
        return self.function(self.operand, jnp.arange(self.count, dtype=jnp.int32))

    def eagerly(self, options: Options) -> PyTree:
        parts, rows = [], np.arange(self.count, dtype=np.int32)
        with self.reporting(options, self.count) as advance:
            for indices in np.split(rows, rows[self.size :: self.size]):
                parts.append(self.function(self.operand, indices))
                advance(len(indices))
        return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


def map_indices(
    function: Callable[[PyTree, Array], PyTree],
    operand: PyTree,
    count: int,
    size: int,
    options: Options,
    flops: float | None = None,
    importance: float = 1.0,
    compiler_options: CompilerOptions = WIDE,
) -> PyTree:
    """Run a `MapJob`, of `flops` for each index. Unless `function` is at module level, each call compiles."""
    job = MapJob(function, operand, count, min(size, count), compiler_options, flops, importance=importance)
    return run(job, options)


def run(job: Job, options: Options) -> PyTree:
    """The carry after all tiles."""
    if job.tiles >= 2**31:
        raise ValueError(f"This run needs {job.tiles:,} tiles, more than can be counted. Use pairs='auto'.")
    if on_host(job):
        return job.eagerly(options)
    if options.mesh is not None:
        return run_on_mesh(job, options)
    if is_tracing() or job.tiles == 1:
        carry = _whole.program((job,), runs=job.importance, options=job.compiler_options)(job)
        current_call().progress.skip(0 if is_tracing() else job.work)
        return carry
    with job.reporting(options, job.tiles) as advance:
        return _run_in_lanes(job, advance)


@staged
def _whole(job: Job) -> PyTree:
    return job.whole()


@staged
def _empty(job: Job) -> PyTree:
    return job.empty()


@staged
def _merge(job: Job, carries: list[PyTree]) -> PyTree:
    return functools.reduce(job.merge, carries)


_advance = staged(add_tiles, donate_argnums=(1,))


def _lane_count(job: Job) -> int:
    if not Device.current().is_cpu or job.flops < _FLOPS_FOR_LANES:
        return 1
    return max(1, min(Device.current().cores, _MOST_LANES, job.tiles))


def _run_in_lanes(job: Job, advance: Callable[[int], None]) -> PyTree:
    """Each lane is a thread with its own carry, since XLA:CPU leaves cores idle on cache-sized tiles.

    Lane k takes tiles k, k + lanes, ..., so the clock decides where chunks end but never a result.
    """
    job, lanes, stop = jax.device_put(job), _lane_count(job), threading.Event()
    wide = jax.config.read("jax_enable_x64")
    nothing, carries = np.array([0, 0, lanes], np.int32), [_empty(job) for _ in range(lanes)]
    runs = job.importance * job.tiles / ASSUMED_ITERATIONS
    options = UNSPLIT * (lanes == Device.current().cores) + job.compiler_options
    step = _advance.program((job, carries[0], *nothing), runs=runs, options=options)
    step = step if lanes == 1 else executable(step, job, carries[0], *nothing)
    # An empty chunk runs here, where Ctrl-C works and an error has a plain traceback.
    carries = [step(job, carry, *nothing) for carry in carries]
    advance(0)

    def run_lane(lane: int) -> PyTree:
        carry, tiles, chunk = carries[lane], range(lane, job.tiles, lanes), 1
        with jax.enable_x64(wide), transfers_meant():
            while tiles and not stop.is_set():
                count, started = min(chunk, len(tiles)), time.perf_counter()
                carry = jax.block_until_ready(step(job, carry, *np.array([tiles[0], count, lanes], np.int32)))
                tiles, elapsed = tiles[count:], time.perf_counter() - started
                chunk = max(1, int(count * min(16, _CHUNK_SECONDS / max(elapsed, 1e-6))))
                advance(count)
        return carry

    if lanes == 1:
        return run_lane(0)
    with concurrent.futures.ThreadPoolExecutor(lanes) as pool:
        try:
            return _merge(job, _results([pool.submit(run_lane, lane) for lane in range(lanes)]))
        finally:
            stop.set()


def _results(futures: list[concurrent.futures.Future]) -> list[PyTree]:
    """Waits in short spells: a notebook's interrupt, or Ctrl-C on Windows, cannot end an unbounded wait."""
    pending = set(futures)
    while pending:
        done, pending = concurrent.futures.wait(pending, _CHUNK_SECONDS)
        for future in done:
            future.result()  # one lane's error need not wait for the others
    return [future.result() for future in futures]
