"""What fits and refits are given: tables, metadata, and the rows to leave out."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, Module, PyTree, evolve, field


class Intake(NamedTuple):
    """What X may hold besides numbers: `gaps` arrive as NaN, and with `categories` X may be a `MixedTable`.

    `columns` lists pairs of a column to read as categories whatever it holds, and its labels or None.
    """

    gaps: bool = False
    categories: bool = False
    columns: tuple[tuple[Any, tuple[Any, ...] | None], ...] = ()


class Layout(Module):
    """Of a table's `width` columns, those at `positions` hold categories, with these `labels`.

    `gaps` says for each of those whether the rows to be fitted may have any.
    """

    width: int
    positions: tuple[int, ...]
    labels: tuple[tuple[Any, ...], ...] = field(static=True)
    gaps: tuple[bool, ...]


class MixedTable(Module):
    """Rows, or one row, of `numbers` and of `codes` for categories. `numbers` is one 0 if there are none.

    A code is a position in its column's `layout.labels`. Their count stands for a gap, and −1 for a label
    that is not listed.
    """

    numbers: Array
    codes: Array
    layout: Layout

    @property
    def counts(self) -> tuple[int, ...]:
        """How many labels each column of codes has."""
        return tuple(map(len, self.layout.labels))

    @property
    def has_numbers(self) -> bool:
        """Whether any column of the table holds numbers."""
        return len(self.layout.positions) < self.layout.width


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


def with_offset(X: PyTree, metadata: Metadata) -> PyTree:
    """X as `predict_rows` takes it. Both are indexed at once."""
    return WithOffset(X, metadata["offset"]) if "offset" in metadata else X


def split_offset(X: PyTree) -> tuple[PyTree, Metadata]:
    return (X.rows, {"offset": X.offset}) if isinstance(X, WithOffset) else (X, {})


def accepted(method: Callable[..., Any], metadata: Metadata) -> Metadata:
    """The part of `metadata` that `method` has keywords for."""
    if not metadata:
        return {}
    parameters = inspect.signature(method).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return metadata
    return {name: value for name, value in metadata.items() if name in parameters}


def serves(method: Callable[..., Any], metadata: Metadata) -> bool:
    """Whether a shortcut takes the weights and the offset, without which it would describe another fit."""
    return not {"weights", "offset"} & (metadata.keys() - accepted(method, metadata))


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


class RowSets(Module):
    """The rows that each of several refits leaves out, of a sample of `n`.

    `rows` has the shape (fits, width), and is padded with n anywhere. `sizes` lists in order how many rows a
    set may hold. `groups` lists likewise how many whole groups it may hold.
    """

    rows: Array
    n: int
    sizes: tuple[int, ...]
    groups: tuple[int, ...] = (0,)

    @staticmethod
    def of(rows: Array, n: int) -> "RowSets":
        """Sets without padding."""
        return RowSets(rows, n, (rows.shape[1],))

    @property
    def width(self) -> int:
        """The most rows that a set has room for."""
        return int(self.rows.shape[1])

    @property
    def is_row(self) -> Array:
        """False for padding."""
        return self.rows < self.n

    @property
    def indices(self) -> Array:
        """`rows`, with row 0 in place of padding."""
        return self.rows % self.n

    @property
    def kept(self) -> Array:
        """Whether each fit keeps each row, of shape (fits, n)."""
        if 0 < self.width <= 2:
            # Comparisons compile far faster than a scatter. Most users want the fits along the last axis.
            rows = jnp.arange(self.n, dtype=jnp.result_type(self.rows))[:, None]
            return functools.reduce(jnp.logical_and, [rows != column[None] for column in self.rows.T]).T
        fits = jnp.arange(len(self.rows))[:, None]
        return jnp.ones((len(self.rows), self.n), bool).at[fits, self.rows].set(False, mode="drop")


class Points(NamedTuple):
    """New `rows` to predict on, with the predictions and the status of the fit to the whole sample.

    `shared` is what a fast path works out once for all refits. With an offset, `rows` is `(rows, offset)`.
    """

    rows: PyTree
    fitted: Array
    status: Array
    shared: PyTree = None


class Predicted(NamedTuple):
    """The predictions of refits on the rows that they left out, their status, and those at new points.

    The last have the shape (fits, points, ...). Give them as they are `after` the removal, or as their
    `change` from the fit to all rows, which keeps its digits, or both if their sum would lose a prediction.
    """

    held_out: Array
    status: Array
    after: Array | None = None
    change: Array | None = None

    def at(self, points: Points) -> Array:
        """The predictions at the points, in whichever form they were given."""
        return points.fitted[None] + self.change if self.after is None else self.after  # type: ignore[operator]
