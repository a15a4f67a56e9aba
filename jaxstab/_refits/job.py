"""A job of independent tiles, and the options for running it."""

import dataclasses
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from jaxstab._core.pytree import Array, Module, Numeric, PyTree, evolve, field
from jaxstab._core.tracing import is_tracing
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import WIDE, CompilerOptions, staged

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
        return WIDE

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
    stage = staged(function)

    @functools.wraps(function)
    def call(*args: Any) -> _T:
        return function(*args) if is_tracing() else stage(*args)

    return call
