"""Tables with gaps and categories, for a learner that takes them. Labels are coded once, on the host."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import Intake, Layout, MixedTable
from jaxstab._core.flags import Flags, Kind, RowsError, label_text
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, PyTree, is_concrete, is_float, plain_values
from jaxstab._data.arrays import (
    TO_CONVERT,
    Column,
    Table,
    as_inputs,
    as_narwhals,
    column_names,
    column_position,
    is_list,
    is_pytree,
    refuse_numbers_as_text,
    refuse_respelled,
    side_by_side,
)
from jaxstab._data.groups import codes_of

_TO_ENCODE = (
    "To encode categories, put js.OneHot() in a js.Pipeline, after no steps but js.Impute() and "
    "js.Standardize(). Or convert the column, or drop it."
)
_TO_OPT_IN = "If these are categories, give it a categorical type, or name it in OneHot(columns=)."
_TO_LIST = "list the labels in OneHot(columns={column: labels})"
# In fewer rows, most labels may well stand once.
_FEWEST_ROWS_FOR_ADVICE = 12


def _row_shapes(data: PyTree) -> Any:
    shapes = tuple(leaf.shape[1:] for leaf in jax.tree.leaves(data))
    return shapes[0] if len(shapes) == 1 else shapes


def _names_in(data: Any) -> tuple[Any, ...]:
    if is_pytree(data):
        names = tuple(map(_names_in, jax.tree.leaves(data, is_list)))
        return names if any(names) else ()
    return tuple(column_names(data) or ())


class Schema(NamedTuple):
    """The column `names` and `row_shapes` of the sample's X or y, which new rows must have too."""

    names: tuple[Any, ...]  # for a pytree, a tuple for each of its tables
    row_shapes: Any

    @staticmethod
    def of(given: Any, clean: PyTree) -> "Schema":
        return Schema(_names_in(given), _row_shapes(clean))

    def select(self, data: Any, name: str) -> Any:
        """The sample's columns of a frame, by name, in its own library. Other data goes by position."""
        if is_pytree(data):
            tables, structure = jax.tree.flatten(data, is_list)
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

    def require_shapes(self, clean: PyTree, given: Any, name: str) -> None:
        if _row_shapes(clean) != self.row_shapes:
            one_row = f"{name}[None]" if isinstance(given, np.ndarray | jax.Array) else "a table of one row"
            raise ValueError(
                f"A row of {name} has shape {_row_shapes(clean)}, but had {self.row_shapes} in the fit. "
                f"Pass a single row as {one_row}."
            )


def _labels(column: Column) -> tuple[Any, ...]:
    if not is_concrete(column.values):
        raise ValueError(
            f"{column.where} is traced, so its categories cannot be read. List them, as in "
            "js.OneHot(columns={0: (1, 2, 3)}), or close over X instead of passing it through jit."
        )
    try:
        seen = set(plain_values(column.values[~column.gaps]))
    except TypeError as error:
        raise ValueError(f"{column.where} holds lists or other containers, which are no labels.") from error
    try:
        return tuple(sorted(seen))
    except TypeError:
        return tuple(sorted(seen, key=lambda label: (type(label).__name__, str(label))))


def _require_one_spelling(column: Column, known: tuple[Any, ...] = ()) -> None:
    if column.is_plain_text:
        refuse_respelled(column.values, column.where, f"give it a categorical type, or {_TO_LIST}", known)


def _layout(table: Table, intake: Intake) -> Layout | None:
    """The columns of categories and their labels, or None if the learner gets only numbers."""
    if not intake.columns and not any(part.has_labels for part in table.parts):
        return None
    columns = table.columns
    stated = {column_position(name, table.names, len(columns)): labels for name, labels in intake.columns}
    # First for all columns, since a header that was read as a row makes text of every one.
    for k, column in enumerate(columns):
        if column.is_plain_text and k not in stated:
            refuse_numbers_as_text(column.values, column.where, _TO_OPT_IN if intake.categories else "")
    if not intake.categories:
        return None
    found = {}
    for k, column in enumerate(columns):
        if listed := stated.get(k):
            found[k] = listed
        elif k in stated or column.has_labels:
            found[k] = _labels(column)
            _require_one_spelling(column)
    gaps = tuple(not is_concrete(columns[k].values) or bool(columns[k].gaps.any()) for k in found)
    return Layout(len(columns), tuple(found), tuple(found.values()), gaps)


def _coded(table: Table, layout: Layout, remedy: str) -> MixedTable:
    codes = []
    for k, labels in zip(layout.positions, layout.labels, strict=True):
        column = table.columns[k]
        found = codes_of(column.values, labels)
        codes.append(namespace(found).where(column.gaps & (found < 0), len(labels), found))
    numbers = [column.numbers(remedy) for k, column in enumerate(table.columns) if k not in layout.positions]
    numbers = numbers or [np.zeros(len(codes[0]), np.int32)]
    stack = side_by_side if is_concrete(codes) else lambda parts: jnp.stack(parts, axis=1)
    return MixedTable(stack(numbers), stack(codes), layout)


def _table(X: Any, intake: Intake) -> Table:
    if intake.gaps and np.ma.isMaskedArray(X) and X.dtype.kind in "biuf":
        X = np.ma.filled(X.astype(X.dtype if is_float(X) else float), np.nan)
    return Table(X, "X")


def read_table(X: Any, intake: Intake) -> PyTree:
    """X as `as_inputs` gives it, or as a `MixedTable` if it has categories and the learner takes them."""
    if is_pytree(X):
        if intake.columns:
            raise ValueError("OneHot's columns= needs X as one table, such as a DataFrame.")
        return as_inputs(X)
    table = _table(X, intake)
    if (layout := _layout(table, intake)) is None:
        return as_inputs(table, _TO_ENCODE)
    coded = _coded(table, layout, TO_CONVERT)
    if is_concrete(coded) and (coded.codes < 0).any():
        row, place = np.argwhere(coded.codes < 0)[0]
        column = table.columns[layout.positions[place]]
        found = f"{column.where} holds {label_text(column.values[row])} in {{rows}}"
        raise RowsError(f"{found}, which OneHot's columns= does not list.", [row])
    return coded


def read_table_like(X: Any, intake: Intake, layout: Layout | None) -> PyTree:
    """X, coded as the table of this `layout` was."""
    if is_pytree(X) and layout is None:
        return as_inputs(X)
    table, remedy = _table(X, intake), "It held numbers in the fit."
    if layout is None:
        return as_inputs(table, remedy)
    if len(table.columns) != layout.width:
        raise ValueError(
            f"X had {layout.width} columns in the fit, but has {len(table.columns)} here. "
            "Pass a single row as a table of one row."
        )
    for k, labels in zip(layout.positions, layout.labels, strict=True):
        _require_familiar(table.columns[k], labels)
    return _coded(table, layout, remedy)


def _require_familiar(column: Column, labels: tuple[Any, ...]) -> None:
    """A label that the fit never saw gets no indicator, so another spelling or type would pass in silence."""
    is_traced = not is_concrete(column.values)
    seen = (0,) if is_traced else _labels(column)
    if not seen or not labels:
        return
    _require_one_spelling(column, labels)
    now, then = ({isinstance(label, str | bytes) for label in each} for each in (seen, labels))
    # One row may well have a new label.
    are_many = not is_traced and np.count_nonzero(~column.gaps) > 1
    if not now & then or (are_many and (codes_of(column.values, labels) < 0).all()):
        raise ValueError(
            f"{column.where} holds labels such as {seen[0]!r}, but held labels such as {labels[0]!r} in the "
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


def label_flags(inputs: PyTree, names: list[Any] | None) -> Flags:
    """Advice on a column of categories in which new rows will have new labels."""
    if not isinstance(inputs, MixedTable) or not is_concrete(inputs.codes):
        return Flags()
    for k, codes in zip(inputs.layout.positions, inputs.codes.T, strict=True):
        if len(codes) >= _FEWEST_ROWS_FOR_ADVICE and 2 * np.sum(np.bincount(codes) == 1) > len(codes):
            cause = f"Column {names[k] if names else k!r} of X gives most rows a label of their own"
            remedy = "A fit learns next to nothing from it. If it identifies the rows, drop it."
            return Flags().add(Kind("many-labels", cause, remedy, fails=False), True)
    return Flags()


def numbers_in(inputs: PyTree, names: list[Any] | None, intake: Intake) -> tuple[PyTree, list[Any] | None]:
    """What the checks of values should see, and its columns' names. Allowed gaps repeat a column's value."""
    if isinstance(inputs, MixedTable):
        layout, inputs = inputs.layout, inputs.numbers
        names = [names[k] if names else k for k in range(layout.width) if k not in layout.positions]

    def closed(table: Array) -> Array:
        xp = namespace(table)
        if not is_float(table) or (xp is np and not np.isnan(table).any()):
            return table
        largest = xp.max(xp.where(xp.isfinite(table), table, -np.inf), axis=0, keepdims=True)
        return xp.where(xp.isnan(table), xp.where(xp.isfinite(largest), largest, 0), table)

    return (jax.tree.map(closed, inputs) if intake.gaps else inputs), names
