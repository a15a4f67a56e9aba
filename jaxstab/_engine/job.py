"""A job of independent tiles, and how it runs: in a scan when traced, on every core, or over a mesh."""

import concurrent.futures
import dataclasses
import functools
import threading
import time
import zlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxstab._core.keys import key_or_fresh, storable
from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, field, is_tracing, take
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import (
    XLA_ONE_THREAD,
    XLA_WIDE_VECTORS,
    CompilerOptions,
    cached_jit,
    executable,
)
from jaxstab._runtime.device import ASSUMED_ITERATIONS, Device
from jaxstab._runtime.precision import on_host, transfers_meant

_T = TypeVar("_T")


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

    # How much the job's own speed counts, against the time to compile it well.
    importance: float = field(static=True, default=1.0, kw_only=True)

    @property
    def compiler_options(self) -> CompilerOptions:
        return XLA_WIDE_VECTORS

    @property
    def tiles(self) -> int:
        raise NotImplementedError

    @property
    def flops(self) -> float:
        """Roughly the whole job's operations; 0 keeps it on one thread, with one carry."""
        return 0.0

    @property
    def work(self) -> float | None:
        """The job's part in the progress of its call: the operations that its refits declare, if they do."""
        return None

    def reporting(self, options: Options, steps: int) -> AbstractContextManager[Callable[[int], None]]:
        """A function by which to report that so many more of `steps` are done."""
        return current_call().progress.job(self.work, steps, options.progress)

    def empty(self) -> PyTree:
        raise NotImplementedError

    def step(self, carry: PyTree, tile: Array) -> PyTree:
        raise NotImplementedError

    def merge(self, first: PyTree, second: PyTree) -> PyTree:
        """The carry of two disjoint sets of tiles."""
        return jax.tree.map(jnp.add, first, second)

    def whole(self) -> PyTree:
        """The carry after all tiles, traced."""
        if self.tiles == 1:
            return self.step(self.empty(), jnp.int32(0))
        return scan_tiles(self.step, self.empty(), jnp.arange(self.tiles, dtype=jnp.int32))

    def eagerly(self, options: Options) -> PyTree:
        """The carry after all tiles, for a learner that cannot be traced."""
        if options.mesh is not None:
            raise ValueError("A learner that runs outside JAX cannot be spread over a mesh. Leave mesh out.")
        carry = self.empty()
        with self.reporting(options, self.tiles) as advance:
            for tile in range(self.tiles):
                carry = self.step(carry, np.int32(tile))  # type: ignore[arg-type]
                advance(1)
        return carry

    def finer(self) -> "Job | None":
        """The same work with its `size`, or that of its `tiling`, cut by an eighth; None if it cannot be."""
        sized: Any = getattr(self, "tiling", self)
        if getattr(sized, "size", 1) == 1:
            return None
        smaller = evolve(sized, size=sized.size * 7 // 8)
        return smaller if sized is self else evolve(self, tiling=smaller)


def scan_tiles(step: Callable[[PyTree, Array], PyTree], carry: PyTree, tiles: Array) -> PyTree:
    # Without the checkpoint, a gradient would keep every tile alive.
    body = jax.checkpoint(lambda carry, tile: (step(carry, tile), None), prevent_cse=False)
    return jax.lax.scan(body, carry, tiles)[0]


def add_tiles(job: Job, carry: PyTree, first: Array, count: Array, stride: Numeric) -> PyTree:
    return jax.lax.fori_loop(jnp.int32(0), count, lambda k, carry: job.step(carry, first + k * stride), carry)


def compiled_if_eager(function: Callable[..., _T]) -> Callable[..., _T]:
    """A part of a step. A host learner's steps run eagerly, so it is then compiled on its own."""
    stage = cached_jit(function)

    @functools.wraps(function)
    def call(*args: Any) -> _T:
        return function(*args) if is_tracing() else stage(*args)

    return call


_MESH_CHUNKS = 256
_IDLE_SHARE = 0.25
_mesh_stage = cached_jit.static("mesh")


def _on_each_device(function: Callable[..., PyTree], mesh: Mesh, stacked: tuple[bool, ...]) -> Any:
    """`stacked` says which arguments, and then whether the result, have a leading axis over the devices."""
    *inputs, output = (PartitionSpec(mesh.axis_names) if each else PartitionSpec() for each in stacked)
    # With check_vma on, a jax.grad inside a learner would be summed across devices.
    return jax.shard_map(function, mesh=mesh, in_specs=tuple(inputs), out_specs=output, check_vma=False)


def _select(condition: Array, chosen: PyTree, other: PyTree) -> PyTree:
    return jax.tree.map(functools.partial(jnp.where, condition), chosen, other)


def _merge_devices(job: Job, carry: PyTree, mesh: Mesh) -> PyTree:
    """Merge along a binary tree and broadcast, so that no device ever holds all the carries."""
    axes, device = mesh.axis_names, jax.lax.axis_index(mesh.axis_names)
    if type(job).merge is not Job.merge:
        for stride in (2**level for level in range((mesh.size - 1).bit_length())):
            routes = [(k + stride, k) for k in range(0, mesh.size - stride, 2 * stride)]
            both = job.merge(carry, jax.lax.ppermute(carry, axes, routes))
            carry = _select(device + stride < mesh.size, both, carry)
        carry = _select(device == 0, carry, jax.tree.map(jnp.zeros_like, carry))
    return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), jax.lax.psum(carry, axes), carry)


@_mesh_stage
def _spread(job: Job, mesh: Mesh) -> PyTree:
    """Device k takes tiles k, k + devices, ..., in a scan that can be differentiated."""

    def on_device(job: Job) -> PyTree:
        device, (rounds, left) = jax.lax.axis_index(mesh.axis_names), divmod(job.tiles, mesh.size)
        carry = job.step(job.empty(), device) if rounds == 1 else job.empty()
        if rounds > 1:
            carry = scan_tiles(job.step, carry, device + mesh.size * jnp.arange(rounds, dtype=jnp.int32))
        if left:
            last = rounds * mesh.size + jnp.minimum(device, left - 1)
            carry = _select(device < left, job.step(carry, last), carry)
        return _merge_devices(job, carry, mesh)

    return _on_each_device(on_device, mesh, (False, False))(job)


@_mesh_stage
def _empty_on_mesh(job: Job, mesh: Mesh) -> PyTree:
    return _on_each_device(lambda job: take(job.empty(), None), mesh, (False, True))(job)


@functools.partial(_mesh_stage, donate_argnums=(1,))
def _advance_on_mesh(job: Job, carries: PyTree, start: Array, rounds: Array, mesh: Mesh) -> PyTree:
    def on_device(job: Job, carries: PyTree, start: Array, rounds: Array) -> PyTree:
        first = start * mesh.size + jax.lax.axis_index(mesh.axis_names)
        count = jnp.minimum(rounds, (job.tiles - 1 - first) // mesh.size + 1)
        return take(add_tiles(job, take(carries, 0), first, count, mesh.size), None)

    return _on_each_device(on_device, mesh, (False, True, False, False, True))(job, carries, start, rounds)


@_mesh_stage
def _merge_on_mesh(job: Job, carries: PyTree, mesh: Mesh) -> PyTree:
    def on_device(job: Job, carries: PyTree) -> PyTree:
        return _merge_devices(job, take(carries, 0), mesh)

    return _on_each_device(on_device, mesh, (False, True, False))(job, carries)


def _working_mesh(job: Job, mesh: Mesh) -> Mesh:
    """Automatic axes keep the results' types plain, unless `jax.set_mesh` or the data have chosen others."""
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


def key_for_all_hosts(mesh: Mesh | None, key: Any) -> Any:
    """The user's key, or one fresh key that all hosts share."""
    if key is None and mesh is not None and mesh.is_multi_process:
        with transfers_meant():
            return int(multihost_utils.broadcast_one_to_all(key_or_fresh(None)))
    require_same_on_all_hosts(mesh, key)
    return key_or_fresh(key)


def require_same_on_all_hosts(mesh: Mesh | None, inputs: PyTree) -> None:
    """Refuse inputs that differ between hosts. A traced call has no values to compare."""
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


def _run_on_mesh(job: Job, options: Options, mesh: Mesh) -> PyTree:
    # Cut the tiles until few of the devices' turns are idle.
    while options.tile is None and -job.tiles % mesh.size > job.tiles * _IDLE_SHARE:
        if (finer := job.finer()) is None:
            break
        job = finer
    rounds = ceil_div(job.tiles, mesh.size)
    require_same_on_all_hosts(mesh, job.tiles)
    if is_tracing() or rounds == 1:
        return _spread(job, mesh)
    job = _replicated(job, mesh)
    # Every process must make the same calls, so the chunks follow from shapes, not from the clock.
    carries, chunk = _empty_on_mesh(job, mesh), ceil_div(rounds, _MESH_CHUNKS)
    with job.reporting(options, rounds) as advance:
        for start in range(0, rounds, chunk):
            carries = _advance_on_mesh(job, carries, *np.array([start, chunk], np.int32), mesh)
            jax.block_until_ready(carries)
            advance(min(chunk, rounds - start))
    return _merge_on_mesh(job, carries, mesh)


@_mesh_stage
def _replicated(job: Job, mesh: Mesh) -> Job:
    """Copy the operands to the devices once, not for every chunk."""
    return _on_each_device(lambda job: job, mesh, (False, False))(job)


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
    compiler_options: CompilerOptions = XLA_WIDE_VECTORS,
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
        return _run_on_mesh(job, options, _working_mesh(job, options.mesh))
    if is_tracing() or job.tiles == 1:
        carry = _whole.program((job,), runs=job.importance, options=job.compiler_options)(job)
        current_call().progress.skip(0 if is_tracing() else job.work)
        return carry
    with job.reporting(options, job.tiles) as advance:
        return (_run_in_lanes if Device.current().is_cpu else _run_queued)(job, advance)


@cached_jit
def _whole(job: Job) -> PyTree:
    return job.whole()


@cached_jit
def _empty(job: Job) -> PyTree:
    return job.empty()


@cached_jit
def merged(owner: Any, carries: list[PyTree]) -> PyTree:
    return functools.reduce(owner.merge, carries)


_advance = cached_jit(add_tiles, donate_argnums=(1,))


@functools.partial(cached_jit, donate_argnums=(1,))
def _step(job: Job, carry: PyTree, tile: Array) -> PyTree:
    return job.step(carry, tile)


def _in_spells(
    run_tiles: Callable[[PyTree, range], PyTree],
    carry: PyTree,
    tiles: range,
    advance: Callable[[int], None],
    stop: threading.Event,
) -> PyTree:
    """The carry after `tiles`, with a pause about four times a second for the progress bar and Ctrl-C."""
    count = 1
    while tiles and not stop.is_set():
        spell, tiles = tiles[:count], tiles[count:]
        started = time.perf_counter()
        carry = jax.block_until_ready(run_tiles(carry, spell))
        count = max(1, int(count * min(16, _CHUNK_SECONDS / max(time.perf_counter() - started, 1e-6))))
        advance(len(spell))
    return carry


def _run_queued(job: Job, advance: Callable[[int], None]) -> PyTree:
    """The host queues tile after tile. A loop on an accelerator would wait for the host at every turn."""
    job = jax.device_put(job)
    carry = _empty(job)
    step = _step.program((job, carry, np.int32(0)))

    def run_tiles(carry: PyTree, tiles: range) -> PyTree:
        for tile in tiles:
            carry = step(job, carry, np.int32(tile))
        return carry

    return _in_spells(run_tiles, carry, range(job.tiles), advance, threading.Event())


def _lane_count(job: Job) -> int:
    if job.flops < _FLOPS_FOR_LANES:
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
    options = XLA_ONE_THREAD * (lanes == Device.current().cores) + job.compiler_options
    step = _advance.program((job, carries[0], *nothing), runs=runs, options=options)
    step = step if lanes == 1 else executable(step, job, carries[0], *nothing)
    # An empty chunk runs here, where Ctrl-C works and an error has a plain traceback.
    carries = [step(job, carry, *nothing) for carry in carries]

    def run_tiles(carry: PyTree, tiles: range) -> PyTree:
        return step(job, carry, *np.array([tiles[0], len(tiles), lanes], np.int32))

    def run_lane(lane: int) -> PyTree:
        with jax.enable_x64(wide), transfers_meant():
            return _in_spells(run_tiles, carries[lane], range(lane, job.tiles, lanes), advance, stop)

    if lanes == 1:
        return run_lane(0)
    with concurrent.futures.ThreadPoolExecutor(lanes) as pool:
        try:
            return merged(job, _results([pool.submit(run_lane, lane) for lane in range(lanes)]))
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
