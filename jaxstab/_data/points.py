"""Rows beside the sample, read as the sample was."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, is_float
from jaxstab._core.tracing import is_concrete
from jaxstab._data.arrays import as_targets, column_names
from jaxstab._data.checks import require_finite
from jaxstab._data.index import naming_rows, require_aligned, row_labels
from jaxstab._data.labels import encode_labels
from jaxstab._data.problem import Problem, count_rows, to_floats
from jaxstab._data.tables import Schema, numbers_in, read_table_like
from jaxstab._data.weights import clean_offset, read_row_weights
from jaxstab._runtime.precision import HostData, transfers_meant

NEW_NOT_FINITE = Kind("data-not-finite", "The new rows hold NaN or infinity", "Drop or impute them.")
NEW_UNKNOWN_LABEL = Kind("unknown-label", "y_valid holds a label outside classes=", "List every label.")


@contextlib.contextmanager
def _in(name: str) -> Iterator[None]:
    """The reader calls every table X or y."""
    try:
        yield
    except ValueError as error:
        if name == "X":
            raise
        raise ValueError(f"In {name}: {error}") from error


def read_new_rows(learner: Learner, schema: Schema, X: Any, dtype: np.dtype, name: str = "X") -> PyTree:
    """The one reader of rows to predict on, for a learner whose sample had this `schema`."""
    if X is None:
        raise ValueError(f"{name} is None. Pass the rows to predict on.")
    X = schema.select(X, name)
    with _in(name), naming_rows(row_labels(X=X)), transfers_meant():
        if isinstance(learner, HostLearner):
            return HostData(learner.read_table(X))
        points = to_floats(read_table_like(X, learner.intake, learner._layout), dtype)
        numbers, names = numbers_in(points, column_names(X), learner.intake)
        require_finite(numbers, "X", names)
    schema.require_shapes(points, X, name)
    return points


def _like(new: PyTree, sample: PyTree, gaps: bool = False) -> tuple[PyTree, Flags]:
    """`new` in the types of the sample. With `gaps` it may hold NaN."""
    flags = Flags()
    for leaf in jax.tree.leaves(new):
        if is_float(leaf) and not is_concrete(leaf):
            flags = flags.add(NEW_NOT_FINITE, jnp.any(jnp.isinf(leaf) if gaps else ~jnp.isfinite(leaf)))
    new = jax.tree.map(lambda leaf, own: leaf.astype(own.dtype) if is_float(own) else leaf, new, sample)
    return new, flags


def _as_one(flags: Flags) -> Flags:
    """Flags over the new rows, which must not be read as naming rows of the sample."""
    kinds = (
        dataclasses.replace(kind, cause=kind.cause.replace("{rows}", "the new rows")) for kind in flags.kinds
    )
    return Flags(tuple(kinds), tuple(namespace(mask).any(mask, keepdims=True) for mask in flags.masks))


def read_points(problem: Problem, X_new: Any, offset: Any, suffix: str) -> tuple[PyTree, Flags]:
    """The arguments `X_<suffix>` and `offset_<suffix>`."""
    name, flags = f"X_{suffix}", Flags()
    points = read_new_rows(problem.learner, problem.schema, X_new, problem.dtype, name)
    if not count_rows(**{name: points}):
        raise ValueError(f"{name} has no rows.")
    if not isinstance(problem.learner, HostLearner):
        points, flags = _like(points, problem.X, problem.learner.intake.gaps)
    if offset is None and problem.offset_shape is not None:
        raise ValueError(f"The fit has an offset, so the rows of {name} need theirs: pass offset_{suffix}=.")
    with _in(f"offset_{suffix}"):
        return clean_offset(points, X_new, offset, problem.offset_shape, problem.dtype), flags


class Validation(NamedTuple):
    """Rows to score the refits on. Their `shares` add up to 1."""

    points: PyTree
    y: PyTree
    shares: Array


def read_validation(
    problem: Problem, X_valid: Any, y_valid: Any, weights: Any, offset: Any
) -> tuple[Validation, Flags]:
    points, flags = read_points(problem, X_valid, offset, "valid")
    if (y_valid is None) != (problem.y is None):
        raise ValueError("y and y_valid must both be given, or both be None.")
    require_aligned(X_valid=X_valid, y_valid=y_valid, weights_valid=weights, offset_valid=offset)
    schema = problem.target_schema
    y_valid = schema.select(y_valid, "y_valid")
    with _in("y_valid"), naming_rows(row_labels(X=X_valid, y=y_valid)):
        if problem.learner.classes is not None:
            targets, _ = encode_labels(y_valid, problem.learner.classes)
            flags = flags.add(NEW_UNKNOWN_LABEL, (targets < 0).any())
        else:
            targets = to_floats(as_targets(y_valid), problem.dtype)
            require_finite(targets, "y", column_names(y_valid))
        problem.learner.require_targets(targets)
    schema.require_shapes(targets, y_valid, "y_valid")
    targets, more = _like(targets, problem.y)
    count = count_rows(X_valid=points, y_valid=targets)
    with _in("weights_valid"):
        weights, bad = read_row_weights(np.ones(count) if weights is None else weights, count, problem.dtype)
    return Validation(points, targets, weights / weights.sum()), flags | more | _as_one(bad)
