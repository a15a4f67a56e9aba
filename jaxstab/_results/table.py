"""A small labelled table that needs no data-frame library."""

import datetime
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from jaxstab._core.pytree import field, plain_values
from jaxstab._core.wording import label_text
from jaxstab._results import text
from jaxstab._results.record import Record


def plain_label(label: Any) -> Any:
    label = plain_values(label) if isinstance(label, np.generic) else label
    if isinstance(label, float) and math.isnan(label):
        return math.nan  # the one object, which makes tuples that hold it equal
    if isinstance(label, tuple):
        return tuple(map(plain_label, label))
    return (
        label if isinstance(label, bool | int | float | str | datetime.date | np.datetime64) else str(label)
    )


def _cell(value: Any) -> str:
    return label_text(value) if isinstance(value, np.datetime64) else str(value)


class Table(Record):
    """Ranked rows. `table["name"]` is a column, and `index` holds each row's label."""

    index_name: str
    index: tuple[Any, ...] = field(static=True)
    columns: tuple[str, ...] = field(static=True)
    _values: tuple[tuple[Any, ...], ...] = field(static=True)

    @classmethod
    def of(cls, index_name: str, index: Iterable[Any], columns: Mapping[str, Iterable[Any]]) -> "Table":
        values = tuple(tuple(map(plain_label, column)) for column in columns.values())
        return cls(index_name, tuple(map(plain_label, index)), tuple(columns), values)

    def __len__(self) -> int:
        return len(self.index)

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.columns:
            raise KeyError(f"There is no column {name!r}, only {', '.join(self.columns)}.")
        return np.asarray(self._values[self.columns.index(name)])

    def to_pandas(self) -> Any:
        try:
            import pandas
        except ImportError as error:
            raise ImportError("to_pandas needs pandas: pip install pandas") from error
        index = pandas.Index(self.index, name=self.index_name, tupleize_cols=False)
        return pandas.DataFrame(dict(zip(self.columns, self._values, strict=True)), index=index)

    def _cells(self) -> list[list[str]]:
        rows = zip(self.index, *self._values, strict=True)
        body = [
            [_cell(row[0]), *(f"{v:.5g}" if isinstance(v, float) else _cell(v) for v in row[1:])]
            for row in rows
        ]
        return [[self.index_name, *self.columns], *body]

    def lines(self, most: int | None = None) -> list[str]:
        """The table as text, cut after `most` rows."""
        numeric = [k + 1 for k, column in enumerate(self._values) if column and isinstance(column[0], float)]
        hidden = 0 if most is None else max(len(self) - most, 0)
        lines = text.table(self._cells()[: len(self) - hidden + 1], numeric)
        return lines + [f"  ... and {hidden} more"] * (hidden > 0)

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        return text.html_table(self._cells())
