"""The device of a call, and how much work it takes at once."""

import dataclasses
import functools
import math
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core
import proclimits

from jaxstab._core.pytree import PyTree

_CPU_TILE_BYTES = 32 * 2**20
_WITHOUT_FLOAT64 = ("tpu", "metal")
_first_process = functools.cache(os.getpid)


def require_unforked() -> None:
    """A forked child inherits XLA's locks but not its threads, and would wait for ever."""
    if _first_process() != os.getpid():
        raise RuntimeError(
            "This process was forked from one that had already computed with JAX, which would hang here. "
            'Start workers by spawning: multiprocessing.get_context("spawn").'
        )


@dataclasses.dataclass(frozen=True)
class Device:
    """A device, by which tiles and algorithms are chosen. `handle` is the `jax.Device`."""

    handle: Any

    @staticmethod
    def current() -> "Device":
        """JAX's default device. During a call, that is the one that holds the data, if it was put on one."""
        default = jax.config.jax_default_device  # type: ignore[attr-defined]
        return Device(jax.local_devices(backend=default)[0] if isinstance(default, str | None) else default)

    @staticmethod
    def holding(data: PyTree) -> "Device | None":
        """The one device that `data` was committed to, if there is one."""
        leaves = jax.tree.leaves(data, is_leaf=lambda node: isinstance(node, list))
        at_hand = (leaf for leaf in leaves if not isinstance(leaf, jax.core.Tracer))
        found = {d for a in at_hand if isinstance(a, jax.Array) and a.committed for d in a.devices()}
        return Device(found.pop()) if len(found) == 1 else None

    @property
    def is_cpu(self) -> bool:
        """False for any accelerator."""
        return bool(self.handle.platform == "cpu")

    @property
    def is_gpu(self) -> bool:
        """Whether Pallas can compile for it."""
        return bool(self.handle.platform == "gpu")

    @property
    def has_float64(self) -> bool:
        """False on a TPU and on Apple's Metal, where calls compute in float32."""
        return self.handle.platform.lower() not in _WITHOUT_FLOAT64

    @property
    def cores(self) -> int:
        """The host's cores that this process may use."""
        cores = proclimits.get_cpu_limit() or proclimits.get_machine_cpu_count() or 1
        if sys.platform == "linux":  # proclimits sees neither `taskset` nor `ulimit -v`
            cores = min(cores, len(os.sched_getaffinity(0)))
        return math.ceil(cores)

    @property
    def memory_bytes(self) -> int:
        """All the memory that this process may take on the device."""
        if not self.is_cpu:
            return int((self.handle.memory_stats() or {}).get("bytes_limit", 2**33))
        budget = proclimits.get_memory_budget()
        size = (budget.limit if budget else proclimits.get_machine_memory_bytes()) or sys.maxsize
        if sys.platform == "linux":
            import resource

            if (own := resource.getrlimit(resource.RLIMIT_AS)[0]) != resource.RLIM_INFINITY:
                size = min(size, own)
        return int(size)

    @property
    def tile_bytes(self) -> int:
        """The working memory of one tile: a cache-sized piece on a CPU, a share of a GPU's memory."""
        # Rounded, so that hosts whose free memory differs a little cut the same tiles.
        return _CPU_TILE_BYTES if self.is_cpu else 2 ** int(math.log2(self.memory_bytes / 16))

    def require_room(self, what: str, size_bytes: float, remedy: str) -> None:
        """Raise `MemoryError` before allocating what the device cannot hold."""
        if size_bytes > (available := self.memory_bytes):
            raise MemoryError(
                f"{what} needs about {size_bytes / 1e9:,.1f} GB, but the device has "
                f"{available / 1e9:,.1f} GB. {remedy}"
            )


ASSUMED_ITERATIONS = 20
DECOMPOSITIONS = frozenset(
    {"lu", "cholesky", "triangular_solve", "qr", "geqrf", "geqp3", "eigh", "eig", "svd", "tridiagonal_solve"}
    | {"householder_product", "ormqr", "hessenberg", "schur", "tridiagonal"}
)
# jaxlib 0.10 splits a larger batch of LAPACK calls over the thread pool that it is running on, and waits:
# as many such batches at once as there are cores deadlock. Hangs were seen from batch·side³ ≈ 9e5.
LAPACK_BATCH_WORK = 2e5
_CPU_BATCH = 32
_CHEAP_BATCH_FLOPS = 2e6
# A batch that costs more gains nothing from its size, and leaves the cache.
_COSTLY_BATCH_FLOPS = 2e9


class Cost(NamedTuple):
    flops: float
    bytes: float
    decomposition_side: int = 0
    factorisations: int = 0
    # Array entries written by generated code, as opposed to library calls such as matrix products.
    entries: float = 0.0


def decomposition_work(equation: Any) -> int:
    """Roughly the operations of one of the `DECOMPOSITIONS`, over its whole batch."""
    shape = equation.invars[0].aval.shape
    size = sum(variable.aval.size for variable in equation.outvars)
    return int(max(size, math.prod(shape)) * min(shape[-2:]))


def jaxpr_cost(jaxpr: Any) -> Cost:
    flops = held = entries = 0.0
    side = factorisations = 0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        outputs = [variable.aval for variable in equation.outvars if hasattr(variable.aval, "shape")]
        size = sum(output.size for output in outputs)
        held += sum(output.size * output.dtype.itemsize for output in outputs)
        inner = [jaxpr_cost(child) for child in jax.extend.core.jaxprs_in_params(equation.params)]
        if inner:
            repeats = {"scan": equation.params.get("length", 0), "while": ASSUMED_ITERATIONS}.get(name, 1)
            flops += repeats * sum(cost.flops for cost in inner)
            entries += repeats * sum(cost.entries for cost in inner)
            held += max(cost.bytes for cost in inner)
            if name != "custom_vmap_call":  # the built-ins' decompositions are never batched on a CPU
                side = max(side, *(cost.decomposition_side for cost in inner))
                factorisations += sum(cost.factorisations for cost in inner)
        elif name == "dot_general":
            contracted = equation.params["dimension_numbers"][0][0]
            flops += 2 * size * math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
        elif name in DECOMPOSITIONS:
            work = decomposition_work(equation)
            flops += work
            if name != "triangular_solve":
                factorisations += 1
            side = max(side, math.ceil(work ** (1 / 3)))
        else:
            flops += size * (50 if name in ("sort", "top_k") else 4)
            entries += size
    return Cost(flops, held, side, factorisations, entries)


def cost_of(function: Callable[..., Any], *args: PyTree) -> Cost:
    """The cost of a call, from shapes alone. Pass a jitted function, and its trace is reused."""
    return jaxpr_cost(jax.make_jaxpr(function)(*args).jaxpr)


def batch_size(cost: Cost) -> int:
    """How many calls of this cost to vmap at once."""
    size = Device.current().tile_bytes / max(cost.bytes, 1)
    if Device.current().is_cpu:
        flops = max(cost.flops, 1)
        size = min(size, max(_CPU_BATCH, _CHEAP_BATCH_FLOPS / flops), _COSTLY_BATCH_FLOPS / flops)
        size = min(size, LAPACK_BATCH_WORK / max(cost.decomposition_side, 1) ** 3)
        # Two may run at once, and a caller's vmap, which cannot be seen from here, multiplies any batch.
        if cost.factorisations > 1:
            return 1
    return max(1, min(int(size), 2**16))
