"""Frames, series, arrays and lists as NumPy arrays, with their indexes."""

import collections
import contextlib
import functools
import itertools
import numbers
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import jax
import narwhals.stable.v2 as nw
import numpy as np
from narwhals import dependencies

from jaxstab._core.flags import RowsError
from jaxstab._core.pytree import Array, PyTree, is_float, plain_values

_NUMBER = r"[-+−<>($€£¥ ]*[.,]?\d[\d.,'’ ]*(e[-+]?\d+)?[-)%$€£¥ ]*"
_DAY = r"\d{1,4}[-/.]\d\d?[-/.]\d{1,4}|\d\d?[-. ]+[a-z]{3,9}[-., ]+\d{2,4}|[a-z]{3,9}\.? \d\d?, \d{4}"
_DATE = rf"({_DAY}|\d{{4}}-\d\d)([ t]\d\d?:.*)?"
_UNIT = r"([a-z°μ/]{1,5}\d?)?"
# A few labels such as "1st" or "10 mg" are categories. More are measurements with a unit.
_MOST_LEVELS = 10
_REMEDIES = {
    "dates": "Turn it into numbers, such as days since a start, or drop it.",
    "numbers": "Convert it, or tell the file's reader its marks for gaps, decimals and thousands.",
}
_IF_HEADER = "If that row is a header, skip the title above it: skiprows= in pandas, skip_rows= in polars."


def _folded(text: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".")


class Column(NamedTuple):
    """A column's values, with None for a gap among objects, and the `order` of ordered categories."""

    name: str
    values: Array
    is_categorical: bool = False
    order: tuple[Any, ...] = ()

    @property
    def is_text(self) -> bool:
        if self.values.dtype == object:
            return any(isinstance(value, str | bytes) for value in self.values.ravel())
        return self.values.dtype.kind in "US"

    @property
    def has_labels(self) -> bool:
        return self.is_categorical or self.is_text

    @property
    def gaps(self) -> Array:
        """Where values are missing. Some readers give blank text for an empty cell."""
        if self.values.dtype.kind in "OU":
            return np.array([each is None or not str(each).strip() for each in self.values.tolist()], bool)
        return self.values != self.values

    def numbers(self, remedy: str = "") -> Array:
        """The values as real numbers, with NaN for a gap. `remedy` is for text."""
        if self.values.dtype.kind in "biu" or is_float(self.values):
            return self.values
        self.refuse_numbers_as_text()
        for value in self.values.ravel():
            is_number = isinstance(value, numbers.Number | np.bool_ | None)
            if not is_number or isinstance(value, complex | np.complexfloating | np.timedelta64):
                kind = "text" if isinstance(value, str | bytes) else f"{type(value).__name__} values"
                found = f"{self.name} holds {kind}, such as {str(value)!r}, where real numbers are needed"
                raise ValueError(f"{found}. Convert it, or drop it.{remedy if kind == 'text' else ''}")
        return self.values.astype(float)

    def refuse_numbers_as_text(self, opt_in: str = "") -> None:
        """Raise for plain text in which most rows, or most distinct values, read as numbers or as dates."""
        if self.is_categorical or not self.is_text:
            return
        counts = collections.Counter(str(value) for value in self.values.ravel() if value is not None)
        number = _NUMBER + _UNIT if len(counts) > _MOST_LEVELS else _NUMBER
        for kind, pattern in (("dates", _DATE), ("numbers", number)):
            odd = [text for text in counts if not re.fullmatch(pattern, _folded(text))]
            if 2 * len(odd) >= len(counts) and 2 * sum(counts[text] for text in odd) >= counts.total():
                continue
            remedy = _REMEDIES[kind]
            if odd and odd[0] == next(iter(counts)):
                remedy = f"{_IF_HEADER} Otherwise: {remedy}"
            example = (odd or [text for text in counts if re.search(r"[^-\d.]", text)] or list(counts))[0]
            raise RowsError(
                f"{self.name} holds text, such as {example!r} in {{rows}}, though most of it reads as "
                f"{kind}. {remedy}{opt_in}",
                np.flatnonzero(self.values.astype(str) == example),
            )

    def refuse_respelled(self, opt_in: str, known: Iterable[Any] = ()) -> None:
        """Raise for plain text that differs from a commoner or a `known` label only in its spelling."""
        if self.is_categorical or not self.is_text:
            return
        known = dict.fromkeys(label for label in known if isinstance(label, str))
        spellings = {_folded(label): label for label in known}
        for label, _ in collections.Counter(self.values.tolist()).most_common():
            if not isinstance(label, str) or label in known:
                continue
            if (other := spellings.setdefault(_folded(label), label)) != label:
                raise RowsError(
                    f"{self.name} holds {label!r} in {{rows}}, which looks like {other!r} spelled another "
                    f"way. Give them one spelling. If they do differ, use a categorical type, or {opt_in}.",
                    np.flatnonzero(self.values == label),
                )


def _read_series(series: nw.Series, name: str) -> Column:
    if series.dtype.is_float():
        return Column(name, series.to_numpy())
    # Gaps are put back last: converted with them, integers lose digits and a dictionary's gaps become labels.
    gaps = series.is_null().to_numpy()
    present = series.drop_nulls() if gaps.any() else series
    values = present.to_numpy()
    if getattr(series.dtype, "time_zone", None):
        values = np.array(present.to_list(), object)
    if values.ndim > 1:
        raise ValueError(f"{name} holds arrays. Give each of their entries a column.")
    if gaps.any():
        padded = np.full(len(gaps), None, values.dtype if values.dtype.kind in "fmM" else object)
        padded[~gaps] = values
        values = padded
    order: Any = series.dtype.categories if isinstance(series.dtype, nw.Enum) else ()
    if series.implementation.is_pyarrow() and nw.is_ordered_categorical(series):
        order = series.cat.get_categories().to_numpy()
    return Column(name, values, series.dtype in (nw.Categorical, nw.Enum), tuple(order))


def _is_gap(value: Any) -> bool:
    pandas = dependencies.get_pandas()
    return (pandas and value is pandas.NA) or bool(value != value)


def _read_array(data: Any, name: str) -> Array:
    if isinstance(data, jax.core.Tracer):
        return data
    if isinstance(data, str) and name != "X":
        raise ValueError(
            f"{name} takes a column, not its name. Pass {name}=frame[{data!r}], and X without that column: "
            f"frame.drop(columns={data!r}) in pandas."
        )
    if hasattr(data, "toarray"):
        if name != "y":
            raise TypeError(f"{name} is a sparse matrix. Pass {name}.toarray().")
        data = data.toarray()
    if np.ma.is_masked(data):
        data = data.filled(np.nan) if is_float(data) else data.tolist()
    try:
        values = np.asarray(data)
    except jax.errors.TracerArrayConversionError:
        return jax.numpy.asarray(data)
    except ValueError as error:
        raise ValueError(f"The rows of {name} differ in length.") from error
    if values.ndim == 0:
        raise ValueError(f"{name} must have one entry for each row; got {data!r}.")
    if values.dtype.kind in "OUST":
        # Among text, NumPy turns numbers and NaN into text too.
        objects: Any = np.array(data, object)
        if values.dtype.kind in "OT" or not all(isinstance(each, str | bytes) for each in objects.flat):
            objects[np.vectorize(_is_gap, [bool])(objects)] = None
            return objects
    return values


def as_narwhals(data: Any) -> Any:
    """A frame or series of any library as narwhals', and other data as it is."""
    pandas, arrow = dependencies.get_pandas(), dependencies.get_pyarrow()
    # narwhals takes no bare arrays, and misses the order of an Arrow dictionary within pandas.
    if pandas and isinstance(getattr(data, "dtype", None), pandas.ArrowDtype):
        data = arrow.array(data)
    if pandas and isinstance(data, pandas.api.extensions.ExtensionArray):
        data = pandas.Series(data)
    elif arrow and isinstance(data, arrow.Array):
        data = arrow.chunked_array([data])
    elif arrow and isinstance(data, arrow.RecordBatch):
        data = arrow.table(data)
    if dependencies.is_into_dataframe(data) or dependencies.is_into_series(data):
        return nw.from_native(data, allow_series=True)
    return data


def column_names(data: Any) -> list[Any] | None:
    frame = as_narwhals(data)
    return frame.columns if isinstance(frame, nw.DataFrame) else None


def as_tuple(values: Any) -> tuple[Any, ...]:
    """Several columns or labels, or one."""
    if isinstance(values, str) or not np.iterable(values):
        return (values,)
    return tuple(plain_values(np.asarray(values)) if hasattr(values, "shape") else values)


def column_position(column: Any, names: Any, count: int) -> int:
    if names and column in names:
        return names.index(column)
    if not isinstance(column, str) and column in range(-count, count):
        return int(column) % count
    raise ValueError(f"X has no column {column!r}; it has {names or f'columns 0 to {count - 1}'}.")


def _converts_whole(frame: nw.DataFrame) -> bool:
    """Whether a frame holds only numbers, whose common type is the one that `side_by_side` would give."""
    types = set(frame.schema.dtypes())
    return (len(types) == 1 or nw.Float64 in types) and all(t.is_float() or t.is_integer() for t in types)


class Table:
    """A frame, series, array or list of rows. `whole` holds its values, if one array can."""

    def __init__(self, data: Any, name: str) -> None:
        self.source = as_narwhals(data)
        self.name = name
        self.names = column_names(self.source)
        self.whole: Column | None = None
        if isinstance(self.source, nw.Series) and self.source.dtype != nw.Array:
            self.whole = _read_series(self.source, name)
        elif self.names is None:
            self.whole = Column(name, _read_array(data, name))
        elif not self.names:
            self.whole = Column(name, np.empty((len(self.source), 0), np.int32))
        elif _converts_whole(self.source):
            self.whole = Column(name, np.ascontiguousarray(self.source.to_numpy()))

    @functools.cached_property
    def columns(self) -> list[Column]:
        if self.whole is None or self.names:
            series = self.source.iter_columns()
            return [_read_series(each, f"Column {each.name!r} of {self.name}") for each in series]
        values = self.whole.values
        if values.ndim == 1:
            return [self.whole]
        if values.ndim > 2:
            raise ValueError(f"{self.name} must be a table of rows and columns; it has shape {values.shape}.")
        return [Column(f"Column {k} of {self.name}", values[:, k]) for k in range(values.shape[1])]

    @property
    def parts(self) -> list[Column]:
        """The values in as few arrays as they allow."""
        return self.columns if self.whole is None else [self.whole]

    def numbers(self, remedy: str = "") -> Array:
        whole = self.whole
        if whole is not None and (whole.values.ndim != 2 or whole.values.dtype.kind not in "OUS"):
            return whole.numbers(remedy)
        return side_by_side([column.numbers(remedy) for column in self.columns])


def column_positions(columns: Any, names: Any, count: int) -> list[int]:
    if isinstance(columns, slice):
        return list(range(count)[columns])
    columns = as_tuple(columns)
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
    if not is_table(X):
        raise ValueError("columns needs X as one table, or as a dict.")
    frame = as_narwhals(X)
    if isinstance(frame, nw.DataFrame):
        positions = column_positions(columns, frame.columns, frame.shape[1])
        return frame[:, positions].to_native() if positions else np.empty((len(frame), 0), np.int32)
    values = Table(X, "X").parts[0].values
    values = values[:, None] if values.ndim == 1 else values
    return values[:, column_positions(columns, None, values.shape[1])]


def side_by_side(columns: list[Array]) -> Array:
    if not any(column.dtype.kind == "f" for column in columns):
        return np.stack(columns, axis=1)
    # Integers widen float32 columns only if it cannot hold them, as with a timestamp.
    widening = [c.dtype for c in columns if c.dtype.kind == "f" or np.any(c != c.astype(np.float32))]
    return np.stack(columns, axis=1, dtype=np.result_type(np.float32, *widening))


def is_table(data: Any) -> bool:
    """Whether it is one table, as opposed to None or a pytree of tables. A list is always a list of rows."""
    if type(data) is tuple:
        return not any(getattr(item, "shape", ()) != () or isinstance(item, dict) for item in data)
    return isinstance(data, list) or jax.tree_util.all_leaves([data])


def named_tables(**named: Any) -> dict[str, Any]:
    """Each table of these arguments, by a name such as X['dose']."""
    return {
        name + jax.tree_util.keystr(path): table
        for name, data in named.items()
        for path, table in jax.tree.leaves_with_path(data, is_table)
    }


def as_numbers(data: Any, name: str) -> PyTree:
    arrays = [Table(table, own_name).numbers() for own_name, table in named_tables(**{name: data}).items()]
    return jax.tree.unflatten(jax.tree.structure(data, is_table), arrays)


def squeeze_column(values: Array) -> Array:
    return values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values


def as_targets(y: Any) -> PyTree:
    if isinstance(y, np.ndarray) and y.dtype.names:
        y = {name: y[name] for name in y.dtype.names}
    return squeeze_column(as_numbers(y, "y")) if is_table(y) else as_numbers(y, "y")


def count_rows(**named: PyTree) -> int:
    """The one length of all these arrays."""
    lengths = {name: table.shape[0] for name, table in named_tables(**named).items()}
    if len(set(lengths.values())) != 1:
        described = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"The lengths differ: {described or 'there are no'} rows.")
    return next(iter(lengths.values()))


def pandas_indexes(named: dict[str, Any]) -> dict[str, Any]:
    return {
        name: table.index
        for name, table in named_tables(**named).items()
        if dependencies.is_pandas_like_dataframe(table) or dependencies.is_pandas_like_series(table)
    }


def row_labels(**named: Any) -> Any:
    """The pandas index of these tables, unless it is only 0, 1, 2, … Tables of one length must share it."""
    indexes = pandas_indexes(named)
    informative = {
        name: index
        for name, index in indexes.items()
        if index.dtype.kind not in "iu" or not np.array_equal(index, np.arange(len(index)))
    }
    # A fresh 0, 1, 2, … beside names or dates is no sign of a shift.
    if any(index.dtype.kind not in "iuf" for index in indexes.values()):
        indexes = informative
    for (first, expected), (name, index) in itertools.pairwise(indexes.items()):
        differs = len(index) == len(expected) and not index.equals(expected)
        # `equals` tells nullable integers from plain ones.
        if differs and not index.astype(object).equals(expected.astype(object)):
            raise ValueError(
                f"{first} and {name} have different indexes, or the same index in a different order, but "
                f"rows are paired by position. Pass {first}.loc[rows] and {name}.loc[rows], with rows = "
                f"{first}.index.intersection({name}.index). If positions are meant, pass {name}.to_numpy()."
            )
    return next(iter(informative.values()), None)


@contextlib.contextmanager
def naming_rows(labels: Any) -> Iterator[None]:
    try:
        yield
    except RowsError as error:
        if labels is None or max(error.rows) >= len(labels):
            raise
        raise RowsError(error.template, error.rows, labels).with_traceback(error.__traceback__) from None
