"""Rows in groups, held in classes of like size, so that one large group does not pad all the others."""

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.metadata import RowGroups
from jaxstab._core.numerics import expand_to, namespace, safe_divide
from jaxstab._core.pytree import Array, Module, field

# Each class is compiled for, so one may take up to this many times its rows.
_PADDING_ALLOWED = 3


class Grouping(Module):
    """Row r is in group `codes[r]`, and group g holds the `counts[g]` entries of `rows` from `starts[g]` on.

    `classes` lists the groups of each class, the smallest first. `sizes` lists each class's sizes in order
    and twice at most, which is enough to give the row counts of all pairs.
    """

    codes: Array
    rows: Array
    starts: Array
    counts: Array
    classes: tuple[Array, ...]
    places: Array  # of the groups, when the classes are laid end to end
    sizes: tuple[tuple[int, ...], ...] = field(static=True)

    @staticmethod
    def of(codes: np.ndarray) -> "Grouping":
        """From each row's group, counting from 0."""
        counts = np.bincount(codes).astype(np.int32)
        distinct, repeats = np.unique(counts, return_counts=True)
        classes, sizes = [], []
        while len(distinct):
            groups, rows = np.cumsum(repeats[::-1]), np.cumsum((repeats * distinct)[::-1])
            taken = np.count_nonzero(groups * distinct[-1] <= _PADDING_ALLOWED * rows)
            classes.append(np.flatnonzero(np.isin(counts, distinct[-taken:])).astype(np.int32))
            sizes.append(tuple(np.repeat(distinct[-taken:], np.minimum(repeats[-taken:], 2)).tolist()))
            distinct, repeats = distinct[:-taken], repeats[:-taken]
        order, places = (
            np.argsort(x, kind="stable").astype(np.int32) for x in (codes, np.hstack(classes[::-1]))
        )
        starts = np.cumsum(counts, dtype=np.int32) - counts
        return Grouping(codes, order, starts, counts, tuple(classes[::-1]), places, tuple(sizes[::-1]))

    @staticmethod
    def of_kept(groups: RowGroups) -> "Grouping":
        """Within a fit, whose codes may be traced. Sizes are then unknown, so there is one class."""
        codes, every = groups.codes, np.arange(groups.count, dtype=np.int32)
        counts = jnp.bincount(codes, length=groups.count).astype(jnp.int32)
        order, starts = jnp.argsort(codes).astype(jnp.int32), jnp.cumsum(counts, dtype=jnp.int32) - counts
        sizes = tuple(size for size in groups.sizes if size < len(codes))
        return Grouping(codes, order, starts, counts, (every,), every, (sizes or (1,),))

    @property
    def row_groups(self) -> RowGroups:
        """As a learner's `fit` gets them."""
        return RowGroups(self.codes, self.count, tuple(size for sizes in self.sizes for size in sizes))

    @property
    def count(self) -> int:
        return int(self.counts.shape[-1])

    def members(self, groups: Array, width: int) -> Array:
        """The rows of each group, padded with the row count."""
        xp, place = namespace(self.rows, groups), np.arange(width, dtype=np.int32)[None]
        rows, starts, counts = map(xp.asarray, (self.rows, self.starts, self.counts))
        found = rows[xp.minimum(starts[groups][:, None] + place, len(rows) - 1)]
        return xp.where(place < counts[groups][:, None], found, len(rows))

    def tables(self) -> list[Array]:
        """`members` of each class."""
        return [
            self.members(groups, sizes[-1]) for groups, sizes in zip(self.classes, self.sizes, strict=True)
        ]

    def joined(self, parts: list[Array]) -> Array:
        """From an array for each class to one in the order of the groups."""
        if len(parts) == 1:
            return parts[0]
        return namespace(parts, self.places).concatenate(parts)[self.places]

    def mean(self, values: Array) -> Array:
        """Of a vector, for each group. Within a fit a group may have no rows, and then gets 0."""
        return safe_divide(self.reduce(values, "sum"), self.counts.astype(values.dtype))

    def reduce(self, values: Array, reduction: str, **options: object) -> Array:
        """For each group, the NumPy reduction of this name over its rows' values."""
        xp, n = namespace(values, self.rows), len(self.rows)
        parts = []
        for table in self.tables():
            gathered = xp.asarray(values)[table % n]
            parts.append(
                getattr(xp, reduction)(gathered, axis=1, where=expand_to(table < n, gathered), **options)
            )
        return self.joined(parts)
