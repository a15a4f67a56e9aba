"""Faults in the values of the data: raised when they are at hand, flagged when they are traced."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, is_float
from jaxstab._core.tracing import is_concrete
from jaxstab._core.wording import RowsError
from jaxstab._data.blur import blur_flags
from jaxstab._data.duplicates import DUPLICATES
from jaxstab._data.grouping import Grouping
from jaxstab._runtime.precision import NeedsFloat64

NOT_FINITE_DATA = Kind("data-not-finite", "X or y holds NaN or infinity in {rows}", "Drop or impute them.")
UNKNOWN_LABEL = Kind("unknown-label", "y holds a label outside classes= in {rows}", "List every label.")
LONE_CLASS = Kind(
    "class-vanishes",
    "Leaving out {rows} removes a whole class, which that refit cannot learn",
    "Merge rare classes, or collect more of them.",
    fails=False,
)
# Advice that says nothing about a single fit.
ABOUT_REFITS = (LONE_CLASS, DUPLICATES)


def require_finite(data: PyTree, name: str, columns: list[Any] | None) -> None:
    for path, table in jax.tree.leaves_with_path(data):
        if not (is_float(table) and is_concrete(table)) or np.isfinite(table).all():
            continue
        where = name + jax.tree_util.keystr(path)
        values = table.reshape(len(table), -1)
        column = int(np.argmin(np.isfinite(values).all(axis=0)))
        rows = np.flatnonzero(~np.isfinite(values[:, column]))
        if table.ndim > 1:
            where = f"Column {columns[column] if columns else column!r} of {where}"
        is_gap = np.isnan(values[rows[0], column])
        what = "NaN or a missing value" if is_gap else f"infinity (in {table.dtype})"
        remedy = "Drop or impute them"
        if is_gap and name == "X":
            remedy += ": put js.Impute() first in a js.Pipeline, and each refit fills them"
        raise RowsError(f"{where} holds {what} in {{rows}}. {remedy}.", rows)


def require_32_bit_integers(data: PyTree) -> None:
    for table in jax.tree.leaves(data):
        if (
            isinstance(table, np.ndarray)
            and table.dtype.kind in "iu"
            and np.any(table != table.astype(np.int32))
        ):
            raise NeedsFloat64(
                "The data holds integers beyond 32 bits, which float32 mode wraps. Use float64."
            )


def value_flags(X: PyTree, y: PyTree, as_given: bool, columns: list[Any] | None = None) -> Flags:
    """`as_given` says that the data has not been rounded to a narrower type. `columns` names those of X."""
    flags = blur_flags(X, "X", as_given, columns) | blur_flags(y, "y", as_given)
    for table in filter(is_float, jax.tree.leaves((X, y))):
        if not is_concrete(table):
            flags = flags.add(NOT_FINITE_DATA, ~jnp.isfinite(table.reshape(len(table), -1)).all(axis=1))
    return flags


def class_flags(codes: Array, class_count: int, grouping: Grouping | None) -> Flags:
    """Masks run over the units that are left out."""
    xp = namespace(codes)
    if grouping is None:
        counts = np.bincount(codes) if xp is np else jnp.bincount(codes, length=class_count)
        return Flags().add(LONE_CLASS, counts[codes] == 1).add(UNKNOWN_LABEL, codes < 0)
    holds = grouping.reduce(codes[:, None] == np.arange(class_count), "any")
    lone = (holds & (holds.sum(axis=0) == 1)).any(axis=1)
    return Flags().add(LONE_CLASS, lone).add(UNKNOWN_LABEL, grouping.reduce(codes < 0, "any"))


def per_group(flags: Flags, grouping: Grouping) -> Flags:
    """Masks over rows, turned into masks over groups."""
    n = len(grouping.rows)
    masks = (
        grouping.reduce(mask, "any") if len(mask) == n and "{columns}" not in kind.cause else mask
        for kind, mask in zip(flags.kinds, flags.masks, strict=True)
    )
    return Flags(flags.kinds, tuple(masks))
