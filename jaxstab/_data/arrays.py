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
from jaxstab._core.pytree import Array, PyTree, is_float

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


def refuse_numbers_as_text(values: Array, where: str, opt_in: str = "") -> None:
    """Raise if most of a column's rows, or of its distinct values, read as numbers or as dates."""
    counts = collections.Counter(str(value) for value in values.tolist() if value is not None)
    number = _NUMBER + _UNIT if len(counts) > _MOST_LEVELS else _NUMBER
    for what, pattern in (("dates", _DATE), ("numbers", number)):
        odd = [text for text in counts if not re.fullmatch(pattern, _folded(text))]
        if 2 * len(odd) >= len(counts) and 2 * sum(counts[text] for text in odd) >= counts.total():
            continue
        remedy = _REMEDIES[what]
        if odd and odd[0] == next(iter(counts)):
            remedy = f"{_IF_HEADER} Otherwise: {remedy}"
        example = (odd or [text for text in counts if re.search(r"[^-\d.]", text)] or list(counts))[0]
        found = f"{where} holds text, such as {example!r} in {{rows}}, though most of it reads as {what}."
        raise RowsError(f"{found} {remedy} {opt_in}".strip(), np.flatnonzero(values.astype(str) == example))


def refuse_respelled(values: Array, where: str, opt_in: str, known: Iterable[Any] = ()) -> None:
    """Raise for a label that differs from a commoner or a `known` one only in case, spaces or a last dot."""
    known = dict.fromkeys(label for label in known if isinstance(label, str))
    spellings = {_folded(label): label for label in known}
    for label, _ in collections.Counter(values.tolist()).most_common():
        if not isinstance(label, str) or label in known:
            continue
        if (other := spellings.setdefault(_folded(label), label)) != label:
            raise RowsError(
                f"{where} holds {label!r} in {{rows}}, which looks like {other!r} spelled another way. "
                f"Give them one spelling. If they do differ, {opt_in}.",
                np.flatnonzero(values == label),
            )


TO_CONVERT = "Convert it, or drop it."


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


def column_position(column: Any, names: list[Any] | None, count: int) -> int:
    """The position of a column given by name or by position."""
    if names is not None and column in names:
        return names.index(column)
    if not isinstance(column, str) and column in range(-count, count):
        return int(column) % count
    raise ValueError(f"X has no column {column!r}; it has {names or f'columns 0 to {count - 1}'}.")


def is_pytree(data: Any) -> bool:
    """A container of arrays, as opposed to one table. A list is always a list of rows."""
    if isinstance(data, list):
        return False
    if type(data) is tuple:
        return any(getattr(item, "shape", ()) != () or isinstance(item, dict) for item in data)
    return not jax.tree_util.all_leaves([data])


def is_list(node: Any) -> bool:
    return isinstance(node, list)


class Column(NamedTuple):
    """A column's values, with None for a gap among objects, and the `order` of ordered categories."""

    where: str
    values: Array
    is_categorical: bool = False
    order: tuple[Any, ...] = ()

    @property
    def is_text(self) -> bool:
        if self.values.dtype == object:
            return any(isinstance(value, str | bytes) for value in self.values.ravel())
        return self.values.dtype.kind in "US"

    @property
    def is_plain_text(self) -> bool:
        """Whether it is text whose type does not vouch for its labels."""
        return not self.is_categorical and self.is_text

    @property
    def has_labels(self) -> bool:
        return self.is_categorical or self.is_text

    @property
    def gaps(self) -> Array:
        """Where values are missing. Some readers give blank text for an empty cell."""
        if self.values.dtype.kind in "OU":
            return np.array([each is None or not str(each).strip() for each in self.values.tolist()], bool)
        return self.values != self.values

    def numbers(self, remedy: str = TO_CONVERT) -> Array:
        """The values as real numbers, with NaN for a gap."""
        values = self.values
        if values.dtype.kind in "biu" or is_float(values):
            return values
        if self.is_text:
            refuse_numbers_as_text(values.ravel(), self.where)
            what = "text"
            odd: Any = next(each for each in values.ravel() if isinstance(each, str | bytes))
        else:
            odd = next((each for each in values.ravel() if not _is_real(each)), None)
            if odd is None:
                return values.astype(float)
            what, remedy = f"{type(odd).__name__} values", TO_CONVERT
        raise ValueError(
            f"{self.where} holds {what}, such as {str(odd)!r}, where real numbers are needed. {remedy}"
        )


def _is_real(value: Any) -> bool:
    is_number = isinstance(value, numbers.Number | np.bool_ | None)
    return is_number and not isinstance(value, complex | np.complexfloating | np.timedelta64)


def _read_series(series: nw.Series, where: str) -> Column:
    if series.dtype.is_float():
        return Column(where, series.to_numpy())
    # Gaps are put back last: converted with them, integers lose digits and a dictionary's gaps become labels.
    gaps = series.is_null().to_numpy()
    present = series.drop_nulls() if gaps.any() else series
    values = present.to_numpy()
    if getattr(series.dtype, "time_zone", None):
        values = np.array(present.to_list(), object)
    if values.ndim > 1:
        raise ValueError(f"{where} holds arrays. Give each of their entries a column.")
    if gaps.any():
        padded = np.full(len(gaps), None, values.dtype if values.dtype.kind in "fmM" else object)
        padded[~gaps] = values
        values = padded
    return Column(where, values, series.dtype in (nw.Categorical, nw.Enum), _stated_order(series))


def _stated_order(series: nw.Series) -> tuple[Any, ...]:
    if isinstance(series.dtype, nw.Enum):
        return series.dtype.categories
    if series.implementation.is_pyarrow() and nw.is_ordered_categorical(series):
        return tuple(series.cat.get_categories().to_numpy())
    return ()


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
        rows = np.flatnonzero(np.ma.getmaskarray(data).reshape(len(data), -1).any(axis=1))
        raise RowsError(f"{name} has masked values in {{rows}}. Drop or impute them first.", rows)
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
        objects = np.array(data, object)
        if values.dtype.kind in "OT" or not all(isinstance(each, str | bytes) for each in objects.flat):
            return np.where(np.vectorize(_is_gap, [bool])(objects), None, objects)  # type: ignore[call-overload]
    return values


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

    def _where(self, k: int) -> str:
        return f"Column {self.names[k] if self.names else k!r} of {self.name}"

    @functools.cached_property
    def columns(self) -> list[Column]:
        if self.whole is None or self.names:
            return [_read_series(each, self._where(k)) for k, each in enumerate(self.source.iter_columns())]
        values = self.whole.values
        if values.ndim == 1:
            return [self.whole]
        if values.ndim > 2:
            raise ValueError(f"{self.name} must be a table of rows and columns; it has shape {values.shape}.")
        return [Column(self._where(k), values[:, k]) for k in range(values.shape[1])]

    @property
    def parts(self) -> list[Column]:
        """The values in as few arrays as they allow."""
        return self.columns if self.whole is None else [self.whole]

    def numbers(self, remedy: str = TO_CONVERT) -> Array:
        """One numeric array, whose first axis runs over rows."""
        whole = self.whole
        if whole is not None and (whole.values.ndim != 2 or whole.values.dtype.kind not in "OUS"):
            return whole.numbers(remedy)
        return side_by_side([column.numbers(remedy) for column in self.columns])


def side_by_side(columns: list[Array]) -> Array:
    if not any(column.dtype.kind == "f" for column in columns):
        return np.stack(columns, axis=1)
    # Integers widen float32 columns only if it cannot hold them, as with a timestamp.
    widening = [c.dtype for c in columns if c.dtype.kind == "f" or np.any(c != c.astype(np.float32))]
    return np.stack(columns, axis=1, dtype=np.result_type(np.float32, *widening))


def _as_pytree(data: Any, name: str) -> PyTree:
    return jax.tree.map_with_path(
        lambda path, leaf: Table(leaf, name + jax.tree_util.keystr(path)).numbers(), data, is_leaf=is_list
    )


def as_inputs(X: Any, remedy: str = TO_CONVERT) -> PyTree:
    """X as an array of at least two axes, or as a pytree of arrays."""
    if X is None:
        raise ValueError("X is None. Pass the rows as X; it is y that may be None.")
    if is_pytree(X):
        return _as_pytree(X, "X")
    table = (X if isinstance(X, Table) else Table(X, "X")).numbers(remedy)
    if 0 in table.shape[1:]:
        # A column of zeros tells a learner just as little, and spares each the case of an empty array.
        return np.zeros((len(table), 1), table.dtype)
    return table[:, None] if table.ndim == 1 else table


def squeeze_column(values: Array) -> Array:
    return values[:, 0] if values.ndim == 2 and values.shape[1] == 1 else values


def as_targets(y: Any) -> PyTree:
    if isinstance(y, np.ndarray) and y.dtype.names:
        y = {name: y[name] for name in y.dtype.names}
    return _as_pytree(y, "y") if is_pytree(y) else squeeze_column(Table(y, "y").numbers())


def pandas_indexes(named: dict[str, Any]) -> dict[str, Any]:
    """The index of each table that has one, also within a pytree."""
    return {
        name + jax.tree_util.keystr(path): table.index
        for name, data in named.items()
        for path, table in (jax.tree.leaves_with_path(data, is_list) if is_pytree(data) else [((), data)])
        if dependencies.is_pandas_like_dataframe(table) or dependencies.is_pandas_like_series(table)
    }


def _counts_rows(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def row_labels(**named: Any) -> Any:
    """The first index that says more than the positions do, or None."""
    return next((index for index in pandas_indexes(named).values() if not _counts_rows(index)), None)


def time_order(labels: Any) -> np.ndarray | None:
    """The first row at each time, from early to late, if the rows' labels are times."""
    pandas = dependencies.get_pandas()
    if not pandas or not isinstance(labels, pandas.DatetimeIndex | pandas.PeriodIndex):
        return None
    return np.unique(labels.asi8, return_index=True)[1].astype(np.int32)


@contextlib.contextmanager
def naming_rows(labels: Any) -> Iterator[None]:
    """Errors about rows name them by these labels."""
    try:
        yield
    except RowsError as error:
        if labels is None or max(error.rows) >= len(labels):
            raise
        raise RowsError(error.template, error.rows, labels).with_traceback(error.__traceback__) from None


def require_aligned(**named: Any) -> None:
    """Rows are paired by position, so tables of one length must have one index."""
    found = pandas_indexes(named)
    # A fresh 0, 1, 2, … beside names or dates is no sign of a shift.
    if any(index.dtype.kind not in "iuf" for index in found.values()):
        found = {name: index for name, index in found.items() if not _counts_rows(index)}
    for (first, expected), (name, index) in itertools.pairwise(found.items()):
        if len(index) != len(expected) or index.equals(expected):
            continue
        # `equals` tells nullable integers from plain ones.
        if not index.astype(object).equals(expected.astype(object)):
            raise ValueError(
                f"{first} and {name} have different indexes, or the same index in a different order, but "
                f"rows are paired by position. Pass {first}.loc[rows] and {name}.loc[rows], with rows = "
                f"{first}.index.intersection({name}.index). If positions are meant, pass {name}.to_numpy()."
            )
