"""Categories as a fit to the first rows knows them, since a later row's label must not shape its model."""

from typing import Any

import numpy as np

from jaxstab._contracts.inputs import Layout, MixedTable
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Module, PyTree, evolve, is_built_in, is_concrete
from jaxstab._data.arrays import column_position
from jaxstab._data.problem import Problem


def _ignores_empty_columns(part: Any) -> bool:
    """Whether a column of zeros changes no prediction. It moves a network's start, and may a user's code."""
    if isinstance(part, tuple):
        return all(map(_ignores_empty_columns, part))
    if not isinstance(part, Module):
        return not callable(part)
    is_network = getattr(part, "training_steps", None) is not None
    return is_built_in(type(part)) and not is_network and _ignores_empty_columns(tuple(vars(part).values()))


def unlisted_columns(problem: Problem) -> list[int] | None:
    """The columns of codes whose labels were read from the rows, or None if no layout can shape the fit."""
    if not isinstance(problem.X, MixedTable) or _ignores_empty_columns(problem.learner):
        return None
    layout, stated = problem.X.layout, problem.learner.intake.columns
    names = problem.schema.names
    listed = {column_position(column, names, layout.width) for column, labels in stated if labels}
    return [k for k, position in enumerate(layout.positions) if position not in listed]


def layout_before(X: MixedTable, end: int, unlisted: list[int]) -> Layout:
    """The layout of the first `end` rows alone."""
    if not is_concrete(X.codes):
        if unlisted:
            raise ValueError(
                "The key decides which categories a fit sees, and so its shapes. Inside jit or vmap, pass an "
                'integer key, or list every column\'s labels, as in js.OneHot(columns={"city": ("a", "b")}).'
            )
        return evolve(X.layout, gaps=(True,) * len(X.counts))
    labels, gaps = list(X.layout.labels), []
    for k, count in enumerate(X.counts):
        seen = np.isin(np.arange(count + 1), X.codes[:end, k])
        gaps.append(bool(seen[count]))
        if k in unlisted:
            labels[k] = tuple(labels[k][code] for code in np.flatnonzero(seen[:count]))
    return evolve(X.layout, labels=tuple(labels), gaps=tuple(gaps))


def recoded(X: PyTree, layout: Layout | None) -> PyTree:
    """X in a layout that has some of its labels. The others become unknown, as in a new row."""
    if layout is None or layout == X.layout:
        return X
    xp, columns = namespace(X.codes), []
    for k, labels in enumerate(layout.labels):
        code_of = {label: code for code, label in enumerate(labels)}
        # The last two entries are for a gap, and for the code −1.
        codes = [*(code_of.get(label, -1) for label in X.layout.labels[k]), len(labels), -1]
        columns.append(xp.asarray(codes, np.int32)[X.codes[:, k]])
    return MixedTable(X.numbers, xp.stack(columns, axis=1), layout)
