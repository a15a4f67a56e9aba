"""What a `fit` may ask to know of its rows, besides X and y."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, Module, PyTree, evolve

# By the keyword under which `fit` gets it. Every leaf has an entry for each row.
Metadata: TypeAlias = dict[str, Any]


class RowGroups(Module):
    """The groups of the rows that a `fit` was given: row r is in group `codes[r]`, from 0 to `count` − 1.

    `codes` may be traced, but `count` and `sizes` are Python integers, which can fix shapes. `sizes` lists
    in order how many rows the full data's groups hold, each number twice at most.
    """

    codes: Array
    count: int
    sizes: tuple[int, ...]


class RowNumbers(Module):
    """Where the rows that a `fit` was given stand in the full data: row r is its `numbers[r]`, of `total`.

    Randomness drawn by these numbers, and not by position, stays the same from one refit to the next.
    """

    numbers: Array
    total: int

    @staticmethod
    def of_all(total: int) -> "RowNumbers":
        """The numbers of a fit that lacks no row."""
        return RowNumbers(np.arange(total, dtype=np.int32), total)


class WithOffset(NamedTuple):
    """Rows to predict on, each with the offset that `predict` gets."""

    rows: PyTree
    offset: Any


def with_offset(X: PyTree, metadata: Metadata | None) -> PyTree:
    """X as `predict_rows` takes it. Both are indexed at once."""
    return WithOffset(X, metadata["offset"]) if metadata and "offset" in metadata else X


def serves(method: Callable[..., Any], metadata: Metadata) -> bool:
    """Whether a shortcut has keywords for the weights and the offset, without which it is of another fit."""
    needed: Metadata = {name: None for name in ("weights", "offset") if name in metadata}
    return accepted(method, needed).keys() == needed.keys()


def accepted(method: Callable[..., Any], metadata: Metadata) -> Metadata:
    """What `method` has keywords for. A subclass may inherit a request that its own method predates."""
    if not metadata:
        return {}
    parameters = inspect.signature(method).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return metadata
    return {name: value for name, value in metadata.items() if name in parameters}


def less_groups(metadata: Metadata, kept: Array, left_out: int) -> Metadata:
    """The metadata of all rows, for a refit that keeps the rows `kept` and lacks so many groups, or more.

    The groups that remain are numbered without gaps. A row that is not kept gets their count: no group.
    """
    if (groups := metadata.get("groups")) is None:
        return metadata
    count = groups.count - left_out
    numbers = jnp.cumsum(groups_kept(groups, kept), dtype=jnp.int32) - 1
    codes = jnp.where(kept & (groups.codes < groups.count), numbers[groups.codes], count)
    return {**metadata, "groups": evolve(groups, codes=codes, count=count)}


def groups_kept(groups: RowGroups, kept: Array) -> Array:
    return jnp.zeros(groups.count, bool).at[groups.codes].max(kept)
