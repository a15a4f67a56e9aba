"""What one call of a traced function costs, read from its shapes, and how many to run at once."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.extend.core

from jaxstab._core.pytree import PyTree
from jaxstab._runtime.device import Device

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
    flops, held, side, factorisations, entries = 0.0, 0.0, 0, 0, 0.0
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        outputs = [variable.aval for variable in equation.outvars if hasattr(variable.aval, "shape")]
        size = sum(math.prod(output.shape) for output in outputs)
        held += sum(math.prod(output.shape) * output.dtype.itemsize for output in outputs)
        inner = [jaxpr_cost(child) for child in jax.extend.core.jaxprs_in_params(equation.params)]
        if inner:
            repeats = {"scan": equation.params.get("length"), "while": ASSUMED_ITERATIONS}.get(name, 1)
            flops += (repeats or 0) * sum(cost.flops for cost in inner)
            entries += (repeats or 0) * sum(cost.entries for cost in inner)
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
            factorisations += name != "triangular_solve"
            side = max(side, math.ceil(work ** (1 / 3)))
        else:
            flops += size * (50 if name in ("sort", "top_k") else 4)
            entries += size
    return Cost(flops, held, side, factorisations, entries)


def cost_of(function: Callable[..., Any], *args: PyTree) -> Cost:
    """An estimate that depends on shapes alone. Pass a jitted function, and its trace is reused."""
    return jaxpr_cost(jax.make_jaxpr(function)(*args).jaxpr)


def batch_size(cost: Cost) -> int:
    """How many calls of this cost to vmap at once."""
    size = Device.current().tile_bytes / max(cost.bytes, 1)
    if Device.current().is_cpu:
        size = min(size, max(_CPU_BATCH, _CHEAP_BATCH_FLOPS / max(cost.flops, 1)))
        size = min(size, LAPACK_BATCH_WORK / max(cost.decomposition_side, 1) ** 3)
        # Two may run at once, and a caller's vmap, which cannot be seen from here, multiplies any batch.
        size = 1 if cost.factorisations > 1 else size
    return max(1, min(int(size), 2**16))
