"""A job of independent tiles, and how it runs: in a scan when traced, on every core, or over a mesh."""

import dataclasses
import functools
import threading
import time
import zlib
from collections.abc import Callable
from concurrent import futures
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxstab._contracts.learner import Work
from jaxstab._core.keys import key_or_fresh, storable
from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, field, is_tracing, take, tree_where
from jaxstab._engine.plans import Tiling
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import XLA_ONE_THREAD, cached_jit, executable
from jaxstab._runtime.device import ASSUMED_ITERATIONS, Device
from jaxstab._runtime.precision import on_host, transfers_meant

_T = TypeVar("_T")
_Report = Callable[[int], None]
_CHUNK_SECONDS = 0.25
_MOST_LANES = 16
# Below this many operations, starting threads costs more than it saves.
_FLOPS_FOR_LANES = 2e8
_MESH_CHUNKS = 256
_UNDECLARED = Work(1, 1, 0.0)


@dataclasses.dataclass(frozen=True)
class Options:
    """How to run, which never changes a result beyond rounding."""

    tile: int | None = None
    mesh: Mesh | None = None
    progress: bool | None = None
    backend: str = "xla"

    def __post_init__(self) -> None:
        if self.backend not in ("xla", "pallas"):
            raise ValueError(f'backend must be "xla" or "pallas"; got {self.backend!r}.')
        if self.tile is not None and not (isinstance(self.tile, int | np.integer) and self.tile >= 1):
            raise ValueError(f"tile must be a positive integer; got {self.tile!r}.")
        if self.mesh is not None and not isinstance(self.mesh, Mesh):
            raise TypeError(f"mesh must be a jax.sharding.Mesh, as from jax.make_mesh; got {self.mesh!r}.")


class Job(Module):
    """Independent tiles, each added into a carry."""

    tiling: Tiling
    # Roughly its operations; 0 keeps it on one thread, with one carry.
    flops: float = field(static=True, kw_only=True)
    # What each refit declares: its operations, for the progress bar, and how to compile it.
    work: Work = field(static=True, default=_UNDECLARED, kw_only=True)
    # How much the job's own speed counts, against the time to compile it well.
    importance: float = field(static=True, default=1.0, kw_only=True)

    @property
    def tiles(self) -> int:
        return self.tiling.tiles

    @property
    def progress(self) -> float | None:
        return self.tiling.count * self.work.pair_flops or None

    def empty(self) -> PyTree:
        raise NotImplementedError

    def step(self, carry: PyTree, tile: Array) -> PyTree:
        raise NotImplementedError

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        """The carry of two disjoint sets of tiles."""
        return jax.tree.map(jnp.add, first, second)

    def whole(self) -> PyTree:
        return _scan(self, jnp.arange(self.tiles, dtype=jnp.int32))


def run(job: Job, options: Options) -> PyTree:
    """The carry after all tiles."""
    if job.tiles >= 2**31:
        raise ValueError(f"This run needs {job.tiles:,} tiles, more than can be counted. Use pairs='auto'.")
    if options.mesh is not None:
        return _run_on_mesh(job, options, _working_mesh(job, options.mesh))
    progress = current_call().progress
    is_eager = on_host(job)
    if not is_eager and (is_tracing() or job.tiles == 1):
        progress.skip(0 if is_tracing() else job.progress)
        return _whole.program((job,), runs=job.importance, options=job.work.options)(job)
    with progress.job(job.progress, job.tiles, options.progress) as report:
        if is_eager:
            return _run_in_order(job, report)
        return (_run_in_lanes if Device.current().is_cpu else _run_in_order)(jax.device_put(job), report)


def compiled_if_eager(function: Callable[..., _T]) -> Callable[..., _T]:
    """A part of a step. A host learner's steps run eagerly, so it is then compiled on its own."""
    compiled = cached_jit(function)

    @functools.wraps(function)
    def call(*args: Any) -> _T:
        return function(*args) if is_tracing() else compiled(*args)

    return call


class _MapJob(Job):
    function: Callable[[PyTree, Array], PyTree]
    operand: PyTree

    def empty(self) -> PyTree:
        shapes = jax.eval_shape(self.function, self.operand, self.tiling.positions(0))
        return jax.tree.map(lambda leaf: jnp.zeros((self.tiling.count, *leaf.shape[1:]), leaf.dtype), shapes)

    def step(self, carry: PyTree, tile: Array) -> PyTree:
        indices = self.tiling.positions(tile)
        values = self.function(self.operand, jnp.minimum(indices, self.tiling.count - 1))
        return jax.tree.map(lambda stack, new: stack.at[indices].add(new, mode="drop"), carry, values)

    def whole(self) -> PyTree:
        return super().whole() if self.tiles > 1 else self.function(self.operand, self.tiling.positions(0))


def map_indices(
    function: Callable[..., _T], operand: PyTree, count: int, size: int, options: Options, **settings: Any
) -> _T:
    """`function(operand, indices)` for all indices below `count`, `size` at a time, stacked.

    `settings` are fields of a `Job`. Unless `function` is at module level, each call compiles.
    """
    tiling = Tiling(count, min(size, count))
    job = _MapJob(tiling, function, operand, flops=_FLOPS_FOR_LANES * tiling.tiles / 8, **settings)
    if not on_host(operand):
        return run(job, options)
    parts = []
    with current_call().progress.job(job.progress, count, options.progress) as report:
        for indices in np.split(np.arange(count, dtype=np.int32), range(size, count, size)):
            parts.append(function(operand, indices))
            report(len(indices))
    return jax.tree.map(lambda *pieces: np.concatenate(pieces), *parts)


def _scan(job: Job, tiles: Array) -> PyTree:
    if len(tiles) == 1:
        return job.step(job.empty(), tiles[0])
    # Without the checkpoint, a gradient would keep every tile alive.
    body = jax.checkpoint(lambda carry, tile: (job.step(carry, tile), None), prevent_cse=False)
    return jax.lax.scan(body, job.empty(), tiles)[0]


@cached_jit
def _whole(job: Job) -> PyTree:
    return job.whole()


@cached_jit
def _empty(job: Job) -> PyTree:
    return job.empty()


@cached_jit
def merged(owner: Any, carries: list[PyTree]) -> PyTree:
    return functools.reduce(owner.merge, carries)


@functools.partial(cached_jit, donate_argnums=(1,))
def _step(job: Job, carry: PyTree, tile: Array) -> PyTree:
    return job.step(carry, tile)


def _add_tiles(job: Job, carry: PyTree, first: Array, count: Array, stride: Numeric) -> PyTree:
    return jax.lax.fori_loop(jnp.int32(0), count, lambda k, carry: job.step(carry, first + k * stride), carry)


_advance = cached_jit(_add_tiles, donate_argnums=(1,))


def _in_chunks(
    add: Callable[[PyTree, range], PyTree],
    carry: PyTree,
    tiles: range,
    report: _Report,
    stop: threading.Event,
) -> PyTree:
    """The carry after `tiles`, with a pause about four times a second for the progress bar and Ctrl-C."""
    count = 1
    while tiles and not stop.is_set():
        chunk, tiles = tiles[:count], tiles[count:]
        started = time.perf_counter()
        carry = jax.block_until_ready(add(carry, chunk))
        count = max(1, int(count * min(16, _CHUNK_SECONDS / max(time.perf_counter() - started, 1e-6))))
        report(len(chunk))
    return carry


def _run_in_order(job: Job, report: _Report) -> PyTree:
    """The host starts tile after tile. A loop on an accelerator would wait for the host at every turn."""
    carry = _empty(job)
    step = _step.program((job, carry, np.int32(0)))

    def add(carry: PyTree, tiles: range) -> PyTree:
        for tile in tiles:
            carry = step(job, carry, np.int32(tile))
        return carry

    return _in_chunks(add, carry, range(job.tiles), report, threading.Event())


def _lane_count(job: Job) -> int:
    return 1 if job.flops < _FLOPS_FOR_LANES else min(Device.current().cores, _MOST_LANES, job.tiles)


def _run_in_lanes(job: Job, report: _Report) -> PyTree:
    """Each lane is a thread with its own carry, since XLA:CPU leaves cores idle on cache-sized tiles.

    Lane k takes tiles k, k + lanes, ..., so the clock decides where chunks end but never a result.
    """
    lanes = _lane_count(job)
    carries = [_empty(job) for _ in range(lanes)]
    no_tiles = np.array([0, 0, lanes], np.int32)
    options = job.work.options
    if lanes == Device.current().cores:
        options = XLA_ONE_THREAD + options
    runs = job.importance * job.tiles / ASSUMED_ITERATIONS
    advance = _advance.program((job, carries[0], *no_tiles), runs=runs, options=options)
    if lanes > 1:
        advance = executable(advance, job, carries[0], *no_tiles)
    # An empty chunk runs here, where Ctrl-C works and an error has a plain traceback.
    carries = [advance(job, carry, *no_tiles) for carry in carries]
    has_x64 = jax.config.read("jax_enable_x64")
    stop = threading.Event()

    def add(carry: PyTree, tiles: range) -> PyTree:
        return advance(job, carry, *np.array([tiles[0], len(tiles), lanes], np.int32))

    def run_lane(lane: int) -> PyTree:
        with jax.enable_x64(has_x64), transfers_meant():
            return _in_chunks(add, carries[lane], range(lane, job.tiles, lanes), report, stop)

    if lanes == 1:
        return run_lane(0)
    with futures.ThreadPoolExecutor(lanes) as pool:
        try:
            started = [pool.submit(run_lane, lane) for lane in range(lanes)]
            pending = set(started)
            # A notebook's interrupt, or Ctrl-C on Windows, cannot end an unbounded wait.
            while pending:
                done, pending = futures.wait(pending, _CHUNK_SECONDS)
                for lane in done:
                    lane.result()  # one lane's error need not wait for the others
        finally:
            stop.set()
    return merged(job, [lane.result() for lane in started])


def _working_mesh(job: Job, mesh: Mesh) -> Mesh:
    """Automatic axes keep the results' types plain, unless `jax.set_mesh` or the data have chosen others."""
    if on_host(job):
        raise ValueError("A learner that runs outside JAX cannot be spread over a mesh. Leave mesh out.")
    in_use = [jax.sharding.get_abstract_mesh()]
    in_use += [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(job) if isinstance(leaf, jax.Array)]
    current = next((other for other in in_use if not other.empty), None)
    if current is None:
        return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
    if current.shape_tuple != mesh.shape_tuple or current.manual_axes:
        raise ValueError(
            f"mesh has axes {dict(mesh.shape)}, but jax.set_mesh, a shard_map or the data already use "
            f"{current}. Pass that mesh; inside a shard_map, leave mesh out."
        )
    return Mesh(mesh.devices, mesh.axis_names, axis_types=current.axis_types)


def _run_on_mesh(job: Job, options: Options, mesh: Mesh) -> PyTree:
    """Device k takes tiles k, k + devices, ..., one in each round."""
    # Cut the tiles until the devices' idle turns are at most a quarter of their busy ones.
    while options.tile is None and job.tiling.size > 1 and -job.tiles % mesh.size > job.tiles / 4:
        job = evolve(job, tiling=evolve(job.tiling, size=job.tiling.size * 7 // 8))
    rounds = ceil_div(job.tiles, mesh.size)
    require_same_on_all_hosts(mesh, job.tiles)
    if is_tracing() or rounds == 1:
        return _whole_on_mesh(None, (job,), mesh)[1]
    carries, job = _start_on_mesh(None, (job,), mesh)
    # Every process must make the same calls, so the chunks follow from shapes, not from the clock.
    chunk = ceil_div(rounds, _MESH_CHUNKS)
    with current_call().progress.job(job.progress, rounds, options.progress) as report:
        for start in range(0, rounds, chunk):
            carries, _ = _advance_on_mesh(carries, (job, np.int32(start), np.int32(chunk)), mesh)
            jax.block_until_ready(carries)
            report(min(chunk, rounds - start))
    return _merge_on_mesh(carries, (job,), mesh)[1]


def _on_each_device(function: Callable[..., PyTree]) -> Callable[..., PyTree]:
    """`function(mesh, carry, *shared)` returns a device's next carry, and a result that all devices share."""

    def on_mesh(carries: PyTree, shared: tuple, mesh: Mesh) -> PyTree:
        def on_device(carries: PyTree, shared: tuple) -> PyTree:
            carry, result = function(mesh, take(carries, 0), *shared)
            return take(carry, None), result

        specs = (PartitionSpec(mesh.axis_names), PartitionSpec())
        # With check_vma on, a jax.grad inside a learner would be summed across devices.
        mapped = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=specs, check_vma=False)
        return mapped(carries, shared)

    return cached_jit(on_mesh, static_argnames=("mesh",), donate_argnums=(0,))


@_on_each_device
def _start_on_mesh(mesh: Mesh, _: None, job: Job) -> PyTree:
    # Returning the job copies it to the devices once, not for every chunk.
    return job.empty(), job


@_on_each_device
def _advance_on_mesh(mesh: Mesh, carry: PyTree, job: Job, start: Array, rounds: Array) -> PyTree:
    first = start * mesh.size + jax.lax.axis_index(mesh.axis_names)
    count = jnp.minimum(rounds, (job.tiles - 1 - first) // mesh.size + 1)
    return _add_tiles(job, carry, first, count, mesh.size), None


@_on_each_device
def _whole_on_mesh(mesh: Mesh, _: None, job: Job) -> PyTree:
    device = jax.lax.axis_index(mesh.axis_names)
    rounds, left = divmod(job.tiles, mesh.size)
    carry = _scan(job, device + mesh.size * jnp.arange(rounds, dtype=jnp.int32)) if rounds else job.empty()
    if left:
        last = rounds * mesh.size + jnp.minimum(device, left - 1)
        carry = tree_where(device < left, job.step(carry, last), carry)
    return None, _merge_devices(mesh, carry, job)[1]


def _merge_devices(mesh: Mesh, carry: PyTree, job: Job) -> PyTree:
    """Merge along a binary tree and broadcast, so that no device ever holds all the carries."""
    axes = mesh.axis_names
    device = jax.lax.axis_index(axes)
    if type(job).merge is not Job.merge:
        for stride in (2**level for level in range((mesh.size - 1).bit_length())):
            routes = [(k + stride, k) for k in range(0, mesh.size - stride, 2 * stride)]
            both = job.merge(carry, jax.lax.ppermute(carry, axes, routes))
            carry = tree_where(device + stride < mesh.size, both, carry)
        carry = tree_where(device == 0, carry, jax.tree.map(jnp.zeros_like, carry))
    return carry, jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), jax.lax.psum(carry, axes), carry)


_merge_on_mesh = _on_each_device(_merge_devices)


def key_for_all_hosts(mesh: Mesh | None, key: Any) -> Any:
    """The user's key, or one fresh key that all hosts share."""
    if key is None and mesh is not None and mesh.is_multi_process:
        with transfers_meant():
            return int(multihost_utils.broadcast_one_to_all(key_or_fresh(None)))
    require_same_on_all_hosts(mesh, key)
    return key_or_fresh(key)


def require_same_on_all_hosts(mesh: Mesh | None, inputs: PyTree) -> None:
    # A traced call has no values to compare.
    if mesh is None or not mesh.is_multi_process or is_tracing() or on_host(inputs):
        return
    digest = 0
    with transfers_meant():
        for leaf in jax.tree.leaves(inputs):
            digest = zlib.crc32(np.asarray(storable(leaf)).tobytes(), digest)
        digests = multihost_utils.process_allgather(np.uint32(digest))
    if np.any(digests != digest):
        raise ValueError(
            "The hosts of this mesh were given different data or arguments. Give every host all the rows, in "
            "the same order, and the same arguments. If their cards differ, pass tile= too."
        )
