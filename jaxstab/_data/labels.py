"""Class labels and groups, encoded once on the host."""

import datetime
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, plain_values
from jaxstab._core.wording import RowsError, label_text
from jaxstab._data.arrays import Column, Table, is_pytree
from jaxstab._data.grouping import Grouping
from jaxstab._data.text import refuse_numbers_as_text, refuse_respelled


def _portable(label: Any) -> Any:
    """A label in the form that it keeps in every precision of floats and every unit of time: nanoseconds."""
    if isinstance(label, float | np.floating) and label % 1:
        return float(np.float32(label))
    if isinstance(label, datetime.date | np.datetime64) and not getattr(label, "tzinfo", None):
        return 1000 * int(np.array(label, "M8[us]").astype(np.int64))
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return 1000 * int(np.timedelta64(label, "us").astype(np.int64))
    return label


def codes_of(values: Array, labels: Sequence[Any]) -> Array:
    """Each value's position among the labels, or −1."""
    if isinstance(values, jax.core.Tracer):
        matches = jnp.stack([values == label for label in labels], axis=1)
        return jnp.where(matches.any(axis=1), jnp.argmax(matches, axis=1), -1).astype(jnp.int32)
    exact = {label: k for k, label in enumerate(labels)}
    near = {_portable(label): k for k, label in enumerate(labels)}
    codes = [exact[each] if each in exact else near.get(_portable(each), -1) for each in plain_values(values)]
    return np.array(codes, np.int32)


def is_text(y: Any) -> bool:
    return not is_pytree(y) and any(column.is_text for column in Table(y, "y").parts)


def _one_per_row(data: Any, name: str) -> Column:
    columns = Table(data, name).columns
    if len(columns) != 1:
        raise ValueError(f"{name} must hold one label for each row; it has {len(columns)} columns.")
    column, values = columns[0], columns[0].values
    if isinstance(values, np.ndarray):
        missing = ~np.isfinite(values) if values.dtype.kind == "f" else column.gaps
        if missing.any():
            raise RowsError(f"{name} has no usable label in {{rows}}.", np.flatnonzero(missing))
    return column


def _distinct(values: Array, name: str) -> tuple[np.ndarray, np.ndarray]:
    try:
        distinct, codes = np.unique(values, return_inverse=True)
    except TypeError as error:
        raise ValueError(f"{name} mixes labels that cannot be ordered, such as text and numbers.") from error
    return distinct, codes.astype(np.int32)


def _as_those_of(values: Array, classes: Any) -> list[Any]:
    """The stated classes. Dates of two types or units need not be equal, so they take those of `values`."""
    return plain_values(np.asarray(classes, values.dtype if values.dtype.kind in "mM" else None))


def encode_labels(y: Any, classes: Any) -> tuple[Array, tuple[Any, ...]]:
    """Codes 0..K−1 and the K labels. A traced label that is no class becomes −1."""
    if y is None:
        raise ValueError("A classifier needs labels, but y is None.")
    column = _one_per_row(y, "y")
    values = column.values
    if classes is not None:
        classes = tuple(range(classes) if np.ndim(classes) == 0 else _as_those_of(values, classes))
        if len(classes) < 2 or len(set(classes)) < len(classes):
            raise ValueError(f"classes must list at least two different labels; got {classes}.")
    if isinstance(values, jax.core.Tracer):
        if classes is None or any(isinstance(label, str) for label in classes):
            raise ValueError(
                "y is traced, so its labels cannot be read. Pass their values, as in classes=(0, 1), "
                "or close over y instead of passing it through jit, vmap or grad."
            )
        return codes_of(values, classes), classes
    distinct, codes = _distinct(values, "y")
    seen = plain_values(distinct)
    if classes is None:
        if len(seen) < 2:
            raise ValueError(f"y holds only {seen}; a classifier needs two classes. Name them in classes=.")
        if len(seen) > 2 and any(isinstance(label, float) and label % 1 for label in seen):
            raise ValueError(
                f"y looks continuous ({len(seen)} values, not all whole), but this learner is a classifier. "
                "Use a regressor, or list the labels in classes=."
            )
        if column.is_plain_text:
            opt_in = "list them in classes=, or give y a categorical type"
            if len(seen) > 2 and not all(str(label).lstrip("+-").isdigit() for label in seen):
                refuse_numbers_as_text(values, "y", f"If these are classes, {opt_in}.")
            refuse_respelled(values, "y", opt_in)
        if not column.order:
            return codes, tuple(seen)
        classes = tuple(seen[k] for k in np.argsort(codes_of(distinct, column.order)))
    codes = np.asarray(codes_of(distinct, classes))[codes]
    if (codes < 0).any():
        label = values[codes.argmin()]
        message = f"y holds {label_text(label)} in {{rows}}, which is not among classes={classes}."
        raise RowsError(message, np.flatnonzero(values == label))
    return codes, classes


def encode_groups(
    groups: Any, n: int, name: str = "groups", *, check_spelling: bool = False
) -> tuple[Grouping, np.ndarray]:
    """The groups and their labels, both in the labels' sorted order."""
    column = _one_per_row(groups, name)
    if isinstance(column.values, jax.core.Tracer):
        raise ValueError(f"{name} fixes array shapes, so it cannot be traced. Close over it instead.")
    if len(column.values) != n:
        raise ValueError(f"{name} has {len(column.values)} entries, but X has {n} rows.")
    labels, codes = _distinct(column.values, name)
    if check_spelling and column.is_plain_text:
        refuse_respelled(column.values, "groups", "give groups a categorical type, or number them")
    return Grouping.of(codes), labels
