"""What `Refits.without` is asked, and what it answers."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxstab._core.pytree import Array, Module, PyTree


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
