"""pandas indexes: they name the rows in messages, and show when tables no longer line up."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from narwhals.dependencies import get_pandas, is_pandas_like_dataframe, is_pandas_like_series

from jaxstab._core.wording import RowsError
from jaxstab._data.arrays import is_list, is_pytree


def _indexes(named: dict[str, Any]) -> dict[str, Any]:
    """The index of each table that has one, also within a pytree."""
    return {
        name + jax.tree_util.keystr(path): table.index
        for name, data in named.items()
        for path, table in (jax.tree.leaves_with_path(data, is_list) if is_pytree(data) else [((), data)])
        if is_pandas_like_dataframe(table) or is_pandas_like_series(table)
    }


def _counts_rows(index: Any) -> bool:
    return index.dtype.kind in "iu" and np.array_equal(index, np.arange(len(index)))


def row_labels(**named: Any) -> Any:
    """The first index that says more than the positions do, or None."""
    return next((index for index in _indexes(named).values() if not _counts_rows(index)), None)


def time_order(labels: Any) -> np.ndarray | None:
    """The first row at each time, from early to late, if the rows' labels are times."""
    pandas = get_pandas()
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
    found = _indexes(named)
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
