"""Categories as columns of 0 and 1."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import float_dtype
from jaxstab._contracts.table import Intake, MixedTable
from jaxstab._contracts.transform import Transform
from jaxstab._core.pytree import Array, PyTree, field, plain_values
from jaxstab._learners.base import optional_weights
from jaxstab._learners.transforms.common import category_totals
from jaxstab._runtime.device import Device


@dataclasses.dataclass(frozen=True, repr=False)
class _Stated:
    """Pairs of a column and its labels or None, in a form that can be hashed."""

    pairs: tuple[tuple[Any, tuple[Any, ...] | None], ...]

    def __repr__(self) -> str:
        stated = dict(self.pairs)
        return repr(stated if any(stated.values()) else list(stated))


def _listed(values: Any) -> list[Any]:
    if isinstance(values, str) or not np.iterable(values):
        return [values]
    return plain_values(np.asarray(values)) if hasattr(values, "shape") else list(values)


def _stated(columns: Any) -> _Stated:
    if not isinstance(columns, Mapping):
        return _Stated(tuple((column, None) for column in _listed(columns)))
    pairs = tuple(
        (column, None if each is None else tuple(_listed(each))) for column, each in columns.items()
    )
    for column, labels in pairs:
        if labels is not None and not 0 < len(labels) == len(set(labels)):
            raise ValueError(f"OneHot's labels for column {column!r} must differ; got {labels}.")
    return _Stated(pairs)


class OneHot(Transform):
    """Turns each column of text or of a categorical type into indicators, placed after the other columns.

    A label that the rows kept lack has no indicator, so a row that has it gets zeros. A gap that no `Impute`
    has filled is a label of its own. `drop_first` drops the first label that the rows kept have.
    `columns` names or numbers further columns to encode; a dict also lists their labels.

    >>> pipeline = js.Pipeline(js.OneHot(drop_first=True), js.Ridge(0.0))
    >>> js.fit(pipeline, ["a", "a", "b"], [1, 3, 7]).predict(["a", "b", "new"]).round(6)
    array([2., 7., 2.])
    """

    drop_first: bool = False
    columns: Any = field(static=True, default=None, kw_only=True)

    symmetric = True
    keeps_columns = True

    def __post_init__(self) -> None:
        if not isinstance(self.drop_first, bool):
            raise TypeError(
                f"OneHot's drop_first is True or False, not {self.drop_first!r}. Name columns by columns=."
            )
        if self.columns is not None and not isinstance(self.columns, _Stated):
            object.__setattr__(self, "columns", _stated(self.columns))

    def intake(self, later: Intake) -> Intake:
        return Intake(later.gaps, True, self.columns.pairs if self.columns else ())

    def fit(self, X: PyTree, y: PyTree, weights: Array | None = None) -> tuple[Array, ...] | None:
        """For each column, which of its labels have an indicator. The shapes are those of all rows."""
        weights = optional_weights(self, weights, float_dtype(X))
        if not isinstance(X, MixedTable):
            if self.columns and self.columns.pairs:
                raise ValueError("OneHot's columns= are read by js.fit and the workflows. Call one of those.")
            return None
        Device.current().require_room(
            f"OneHot with {sum(X.counts):,} labels",
            4.0 * len(X.codes) * sum(X.counts) * X.numbers.dtype.itemsize,
            "Drop the columns that only identify rows, or merge rare labels.",
        )
        used = []
        for totals, has_gaps in zip(category_totals(X, weights), X.layout.gaps, strict=True):
            present = (totals if has_gaps else totals[:-1]) > 0
            is_first = jnp.cumsum(present.astype(jnp.int32)) == 1
            used.append((present & ~is_first)[1:] if self.drop_first else present)
        return tuple(used)

    fit_weighted = fit

    def apply(self, state: tuple[Array, ...] | None, x: PyTree) -> PyTree:
        if state is None:
            return x
        parts = [
            (used & (x.codes[k] == np.arange(len(used), dtype=np.int32) + self.drop_first)).astype(
                x.numbers.dtype
            )
            for k, used in enumerate(state)
        ]
        # With no column at all, the placeholder tells a learner just as little.
        return jnp.concatenate([x.numbers, *parts] if x.has_numbers or not any(map(len, state)) else parts)
