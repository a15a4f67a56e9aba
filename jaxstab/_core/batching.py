"""Doing costly work for only some entries of a batch, in a way that can be mapped and differentiated."""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxstab._core.numerics import ceil_div
from jaxstab._core.pytree import Array, PyTree


@jax.custom_batching.custom_vmap
def batch_max(count: Array) -> Array:
    """`count`, or under vmap its maximum over the batch. A cond on it still skips the branch not taken."""
    return count


@batch_max.def_vmap
def _batch_max_rule(size: int, batched: list[bool], count: Array) -> tuple[Array, bool]:
    return batch_max(jnp.max(count, axis=0) if batched[0] else count), False


def map_where(needed: Array, function: Callable[[Array], PyTree], otherwise: PyTree, chunk: int) -> PyTree:
    """`function(positions)` where `needed`, for `chunk` positions at a time, and `otherwise` elsewhere.

    The last chunk is filled with the position `len(needed)`, whose results are dropped.
    """
    count = len(needed)
    chunk = min(chunk, count)
    chunks = jnp.nonzero(needed, size=ceil_div(count, chunk) * chunk, fill_value=count)[0].reshape(-1, chunk)

    def skip(positions: Array) -> PyTree:
        return jax.tree.map(lambda leaf: jnp.zeros((chunk, *leaf.shape[1:]), leaf.dtype), otherwise)

    def apply_if_any(positions: Array) -> PyTree:
        return jax.lax.cond(batch_max(count - positions[0]) > 0, function, skip, positions)

    found = jax.lax.map(jax.checkpoint(apply_if_any, prevent_cse=False), chunks)
    return jax.tree.map(lambda old, new: old.at[chunks].set(new, mode="drop"), otherwise, found)
