"""Spreading a job's tiles over a mesh of devices."""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, PartitionSpec

from jaxstab._core.keys import key_or_fresh, storable
from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array, PyTree, take
from jaxstab._core.tracing import is_tracing
from jaxstab._refits.job import Job, Options, add_tiles, scan_tiles
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import on_host, transfers_meant

_MESH_CHUNKS = 256
_IDLE_SHARE = 0.25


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
            merged = job.merge(carry, jax.lax.ppermute(carry, axes, routes))
            carry = _select(device + stride < mesh.size, merged, carry)
        carry = _select(device == 0, carry, jax.tree.map(jnp.zeros_like, carry))
    return jax.tree.map(lambda total, leaf: total.astype(leaf.dtype), jax.lax.psum(carry, axes), carry)


@functools.partial(staged, static_argnames=("mesh",))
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


@functools.partial(staged, static_argnames=("mesh",))
def _empty_on_mesh(job: Job, mesh: Mesh) -> PyTree:
    return _on_each_device(lambda job: take(job.empty(), None), mesh, (False, True))(job)


@functools.partial(staged, static_argnames=("mesh",), donate_argnums=(1,))
def _advance_on_mesh(job: Job, carries: PyTree, start: Array, rounds: Array, mesh: Mesh) -> PyTree:
    def on_device(job: Job, carries: PyTree, start: Array, rounds: Array) -> PyTree:
        first = start * mesh.size + jax.lax.axis_index(mesh.axis_names)
        count = jnp.minimum(rounds, (job.tiles - 1 - first) // mesh.size + 1)
        return take(add_tiles(job, take(carries, 0), first, count, mesh.size), None)

    return _on_each_device(on_device, mesh, (False, True, False, False, True))(job, carries, start, rounds)


@functools.partial(staged, static_argnames=("mesh",))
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


def run_on_mesh(job: Job, options: Options) -> PyTree:
    assert options.mesh is not None
    mesh = _working_mesh(job, options.mesh)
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
            carries = jax.block_until_ready(
                _advance_on_mesh(job, carries, *np.array([start, chunk], np.int32), mesh)
            )
            advance(min(chunk, rounds - start))
    return _merge_on_mesh(job, carries, mesh)


@functools.partial(staged, static_argnames=("mesh",))
def _replicated(job: Job, mesh: Mesh) -> Job:
    """Copy the operands to the devices once, not for every chunk."""
    return _on_each_device(lambda job: job, mesh, (False, False))(job)
