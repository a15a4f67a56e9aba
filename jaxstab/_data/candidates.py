"""Several learners on one sample, each perhaps with its own columns."""

from collections.abc import Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._data.arrays import Table, as_narwhals, column_position, is_pytree
from jaxstab._data.problem import Problem, prepare
from jaxstab._runtime.call import current_call


def _positions(columns: Any, names: list[Any] | None, count: int) -> list[int]:
    if isinstance(columns, slice):
        return list(range(count)[columns])
    columns = np.asarray(columns).tolist() if hasattr(columns, "shape") else columns
    columns = [columns] if np.ndim(columns) == 0 else list(columns)
    if columns and all(isinstance(column, bool | np.bool_) for column in columns):
        if len(columns) != count:
            raise ValueError(f"This mask of columns has {len(columns)} entries, but X has {count} columns.")
        return np.flatnonzero(columns).tolist()
    return [column_position(column, names, count) for column in columns]


def choose_columns(X: Any, columns: Any) -> Any:
    """Columns by name, position, slice or mask; None keeps all."""
    if columns is None:
        return X
    if isinstance(X, dict):
        return {name: X[name] for name in columns}
    if is_pytree(X):
        raise ValueError("columns needs X as one table, or as a dict.")
    frame = as_narwhals(X)
    if isinstance(frame, nw.DataFrame):
        positions = _positions(columns, frame.columns, frame.shape[1])
        return frame[:, positions].to_native() if positions else np.empty((len(frame), 0), np.int32)
    values = Table(X, "X").parts[0].values
    values = values[:, None] if values.ndim == 1 else values
    return values[:, _positions(columns, None, values.shape[1])]


def open_each(
    learners: Sequence[Learner], X: Any, y: Any, loss: Any, columns: Sequence[Any], **options: Any
) -> list[Problem]:
    """As `open_problem`: a problem for each learner, all in one precision."""
    if isinstance(columns, str) or len(columns) != len(learners):
        raise ValueError(
            f"columns must have one entry for each of the {len(learners)} learners (None for all)."
        )

    def prepare_all(**options: Any) -> list[Problem]:
        chosen = (choose_columns(X, own) for own in columns)
        return [
            prepare(learner, inputs, y, loss, **options)
            for learner, inputs in zip(learners, chosen, strict=True)
        ]

    problems = prepare_all(**options)
    if len({problem.dtype for problem in problems}) > 1:
        problems = prepare_all(**{**options, "dtype": np.float64})
    current_call().open(*problems)
    return problems
