"""X as a learner takes it, with its gaps and categories. Labels are coded once, on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import Intake, Layout, MixedTable
from jaxstab._core.flags import RowsError, label_text
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, PyTree, evolve, is_concrete, plain_values
from jaxstab._data.arrays import (
    Column,
    Table,
    as_narwhals,
    as_numbers,
    column_names,
    column_position,
    is_table,
    side_by_side,
)
from jaxstab._data.groups import codes_of

_TO_ENCODE = (
    " To encode categories, put js.OneHot() in a js.Pipeline, after no steps but js.Impute() and "
    "js.Standardize()."
)
_TO_OPT_IN = " If these are categories, give it a categorical type, or name it in OneHot(columns=)."
_TO_LIST = "list the labels in OneHot(columns={column: labels})"


def _row_shapes(data: PyTree) -> Any:
    shapes = tuple(leaf.shape[1:] for leaf in jax.tree.leaves(data))
    return shapes[0] if len(shapes) == 1 else shapes


class Schema(NamedTuple):
    """The column `names` and `row_shapes` of the sample's X or y, which new rows must have too."""

    names: tuple[Any, ...]  # for a pytree, a tuple for each of its tables
    row_shapes: Any

    @staticmethod
    def of(given: Any, clean: PyTree) -> "Schema":
        names = tuple(tuple(column_names(table) or ()) for table in jax.tree.leaves(given, is_table))
        if not any(names):
            return Schema((), _row_shapes(clean))
        return Schema(names[0] if is_table(given) else names, _row_shapes(clean))

    def select(self, data: Any, name: str) -> Any:
        """The sample's columns of a frame, by name, in its own library. Other data goes by position."""
        if not is_table(data):
            tables, structure = jax.tree.flatten(data, is_table)
            for k, names in enumerate(self.names[: len(tables)]):
                tables[k] = self._replace(names=names).select(tables[k], name)
            return jax.tree.unflatten(structure, tables)
        frame = as_narwhals(data)
        if isinstance(frame, nw.Series) and frame.dtype != nw.Array and len(self.names) > 1:
            raise ValueError(
                f"{name} is a series, but the fit had {len(self.names)} columns. "
                "Pass a single row as a frame of one row: frame.iloc[[0]] in pandas."
            )
        if not self.names or not isinstance(frame, nw.DataFrame) or tuple(frame.columns) == self.names:
            return data
        positions = {column: k for k, column in enumerate(frame.columns)}
        if missing := [column for column in self.names if column not in positions]:
            raise ValueError(f"{name} lacks the columns {missing} of the fit; it has {frame.columns}.")
        return frame[:, [positions[column] for column in self.names]].to_native()

    def require_shapes(self, clean: PyTree, name: str) -> None:
        if _row_shapes(clean) != self.row_shapes:
            raise ValueError(
                f"A row of {name} has shape {_row_shapes(clean)}, but had {self.row_shapes} in the fit. "
                f"Pass a single row as {name}[None], or as a list of one row."
            )


def _labels(column: Column) -> tuple[Any, ...]:
    if not is_concrete(column.values):
        raise ValueError(
            f"{column.name} is traced, so its categories cannot be read. Close over X instead of passing it "
            f"through jit, or {_TO_LIST}."
        )
    try:
        seen = set(plain_values(column.values[~column.gaps]))
    except TypeError as error:
        raise ValueError(f"{column.name} holds lists or other containers, which are no labels.") from error
    try:
        return tuple(sorted(seen))
    except TypeError:
        return tuple(sorted(seen, key=lambda label: (type(label).__name__, str(label))))


def _layout(table: Table, intake: Intake) -> Layout | None:
    """The columns of categories and their labels, or None if the learner gets only numbers."""
    if not intake.columns and not any(part.has_labels for part in table.parts):
        return None
    columns = table.columns
    stated = {column_position(name, table.names, len(columns)): labels for name, labels in intake.columns}
    # First for all columns, since a header that was read as a row makes text of every one.
    for k, column in enumerate(columns):
        if k not in stated:
            column.refuse_numbers_as_text(_TO_OPT_IN if intake.categories else "")
    if not intake.categories:
        return None
    found = {}
    for k, column in enumerate(columns):
        if listed := stated.get(k):
            found[k] = listed
        elif k in stated or column.has_labels:
            found[k] = _labels(column)
            column.refuse_respelled(_TO_LIST)
    gaps = tuple(not is_concrete(columns[k].values) or bool(columns[k].gaps.any()) for k in found)
    return Layout(len(columns), tuple(found), tuple(found.values()), gaps)


def _coded(table: Table, layout: Layout | None, remedy: str) -> Array | MixedTable:
    if layout is None:
        values = table.numbers(remedy)
        if 0 in values.shape[1:]:
            # A column of zeros tells a learner just as little, and spares each the case of an empty array.
            return np.zeros((len(values), 1), values.dtype)
        return values[:, None] if values.ndim == 1 else values
    codes = []
    for k, labels in zip(layout.positions, layout.labels, strict=True):
        column = table.columns[k]
        found = codes_of(column.values, labels)
        codes.append(namespace(found).where(column.gaps & (found < 0), len(labels), found))
    numbers = [column.numbers(remedy) for k, column in enumerate(table.columns) if k not in layout.positions]
    numbers = numbers or [np.zeros(len(codes[0]), np.int32)]
    stack = side_by_side if is_concrete(codes) else lambda parts: jnp.stack(parts, axis=1)
    return MixedTable(stack(numbers), stack(codes), layout)


def read_table(X: Any, intake: Intake) -> PyTree:
    """X as an array of at least two axes, a pytree of arrays, or a `MixedTable` if it has categories."""
    if X is None:
        raise ValueError("X is None. Pass the rows as X; it is y that may be None.")
    if not is_table(X):
        if intake.columns:
            raise ValueError("OneHot's columns= needs X as one table, such as a DataFrame.")
        return as_numbers(X, "X")
    table = Table(X, "X")
    coded = _coded(table, _layout(table, intake), _TO_ENCODE)
    if isinstance(coded, MixedTable) and is_concrete(coded) and (coded.codes < 0).any():
        row, place = np.argwhere(coded.codes < 0)[0]
        column = table.columns[coded.layout.positions[place]]
        found = f"{column.name} holds {label_text(column.values[row])} in {{rows}}"
        raise RowsError(f"{found}, which OneHot's columns= does not list.", [row])
    return coded


def as_inputs(X: Any, layout: Layout | None = None) -> PyTree:
    """X as numbers, or coded as the table of this `layout` was."""
    if layout is None and not is_table(X):
        return as_numbers(X, "X")
    table = Table(X, "X")
    if layout is not None:
        if len(table.columns) != layout.width:
            raise ValueError(
                f"X had {layout.width} columns in the fit, but has {len(table.columns)} here. "
                "Pass a single row as a table of one row."
            )
        for k, labels in zip(layout.positions, layout.labels, strict=True):
            _require_familiar(table.columns[k], labels)
    return _coded(table, layout, " It held numbers in the fit.")


def _require_familiar(column: Column, labels: tuple[Any, ...]) -> None:
    # A label that the fit never saw gets no indicator, so another spelling or type would pass in silence.
    is_traced = not is_concrete(column.values)
    seen = (0,) if is_traced else _labels(column)
    if not seen or not labels:
        return
    column.refuse_respelled(_TO_LIST, labels)
    is_text = {isinstance(label, str | bytes) for label in labels}
    share_a_type = any(isinstance(label, str | bytes) in is_text for label in seen)
    # One row may well have a new label.
    are_many = not is_traced and np.count_nonzero(~column.gaps) > 1
    if not share_a_type or (are_many and (codes_of(column.values, labels) < 0).all()):
        raise ValueError(
            f"{column.name} holds labels such as {seen[0]!r}, but held labels such as {labels[0]!r} in the "
            f"fit, and none of these. Write them as the fit did. If they are all new, {_TO_LIST}."
        )


def blanked(X: PyTree, kept: Array) -> PyTree:
    """X with zeros, or a label that no fit knows, in the columns not `kept`. A dict's are its entries."""
    if isinstance(X, MixedTable):
        positions = np.array(X.layout.positions)
        numbers = blanked(X.numbers, jnp.delete(kept, positions)) if X.has_numbers else X.numbers
        return MixedTable(numbers, jnp.where(kept[positions][None], X.codes, -1), X.layout)
    if isinstance(X, dict):
        return {name: blanked(X[name], kept[k]) for k, name in enumerate(X)}
    return jax.tree.map(lambda leaf: jnp.where(expand_to(kept[None], leaf), leaf, jnp.zeros_like(leaf)), X)


def layout_before(X: MixedTable, end: int, unlisted: list[int]) -> Layout:
    """The layout of the first `end` rows alone, since a later row's label must not shape their model."""
    if not is_concrete(X.codes):
        if unlisted:
            raise ValueError(
                "The key decides which categories a fit sees, and so its shapes. Inside jit or vmap, pass an "
                'integer key, or list every column\'s labels, as in js.OneHot(columns={"city": ("a", "b")}).'
            )
        return evolve(X.layout, gaps=(True,) * len(X.counts))
    labels = list(X.layout.labels)
    gaps = []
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
    xp = namespace(X.codes)
    columns = []
    for k, labels in enumerate(layout.labels):
        code_of = {label: code for code, label in enumerate(labels)}
        # The last two entries are for a gap, and for the code −1.
        codes = [*(code_of.get(label, -1) for label in X.layout.labels[k]), len(labels), -1]
        columns.append(xp.asarray(codes, np.int32)[X.codes[:, k]])
    return MixedTable(X.numbers, xp.stack(columns, axis=1), layout)
