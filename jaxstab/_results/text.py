"""Numbers, reports and small labelled tables as text."""

import datetime
import html
import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from jaxstab._core.flags import Finding, label_text
from jaxstab._core.pytree import PyTree, field, is_concrete, plain_values
from jaxstab._results.interval import Interval
from jaxstab._results.record import Record

_WIDTH = 100
_CLAIMS = {
    "proved": "proved",
    "assumed": "assumed: holds if the stated constants do",
    "simulated": "simulated: constants bounded by simulation",
    "plug-in": "plug-in: a bound fed estimates, no certificate",
    "approximate": "approximate: coverage measured, not proved",
    "none": "none: no guarantee",
}


def is_printable(result: PyTree, scalar: Any) -> bool:
    """False while traced, and for a batch from vmap."""
    return is_concrete(result) and np.ndim(scalar) == 0


class Report(Record):
    """A result that prints as its lines and its findings; or, traced or batched, as its `_brief` fields."""

    _brief: ClassVar[tuple[str, ...]] = ("estimate", "lower", "upper")

    def _lines(self) -> list[str]:
        raise NotImplementedError

    def _notes(self) -> list[str]:
        return verdict_lines(self.findings)

    def __repr__(self) -> str:
        if is_printable(self, self.ok):
            return "\n".join(self._lines() + self._notes())
        fields = (f"{name}={getattr(self, name)}" for name in (*self._brief, "ok"))
        return f"{type(self).__name__}({', '.join(fields)})"


def number(value: Any, width: Any = None) -> str:
    """`value`, to the digits that an interval of this width leaves meaningful."""
    value = float(value)
    if width is None or not (0 < width < math.inf and math.isfinite(value)):
        return f"{value:.4g}"
    decimals = max(0, 2 - math.floor(math.log10(width)))
    if decimals > 7 or abs(value) >= 1e9:
        digits = math.floor(math.log10(max(abs(value), width) / width)) + 3
        return f"{value:.{digits}g}"
    return f"{value:.{decimals}f}"


def limits(lower: Any, upper: Any, width: Any = None) -> str:
    width = upper - lower if width is None else width
    return f"[{number(lower, width)}, {number(upper, width)}]"


def level(delta: Any) -> str:
    return f"{100 * (1 - float(delta)):.6g}%"


def claim(interval: Interval) -> str:
    return _CLAIMS[interval.guarantee] + ("; vacuous" if interval.vacuous and interval.ok else "")


def table(rows: Sequence[Sequence[Any]], right: Sequence[int] = ()) -> list[str]:
    """Indented lines with aligned columns; those in `right` are right-aligned."""
    columns = []
    for k, column in enumerate(zip(*rows, strict=True)):
        cells = list(map(str, column))
        justify = str.rjust if k in right else str.ljust
        width = max(map(len, cells))
        columns.append([justify(cell, width) for cell in cells])
    return ["  " + "  ".join(row).rstrip() for row in zip(*columns, strict=True)]


def html_table(rows: Sequence[Sequence[str]], caption: str = "") -> str:
    """The first row and the first column are headings. The classes keep MathJax from reading formulas."""
    head, *body = ([html.escape(cell) for cell in row] for row in rows)
    lines = "".join(f"<tr><th>{row[0]}</th><td>{'</td><td>'.join(row[1:])}</td></tr>" for row in body)
    title = f"<caption>{html.escape(caption)}</caption>" if caption else ""
    return (
        f'<table class="tex2jax_ignore mathjax_ignore">{title}'
        f"<thead><tr><th>{'</th><th>'.join(head)}</th></tr></thead><tbody>{lines}</tbody></table>"
    )


def for_markdown(cell: str) -> str:
    """Text that Markdown shows as it is, on one line of a table."""
    return re.sub(r"[\\`*_~^$@&|<>\[\]]", r"\\\g<0>", " ".join(cell.splitlines()))


def wrapped(sentence: str) -> str:
    return textwrap.fill(sentence, _WIDTH, initial_indent="  ", subsequent_indent="    ")


def premise_lines(premises: Iterable[str]) -> list[str]:
    return [wrapped(f"Premise: {each}.") for each in premises]


def key_lines(key: Any) -> list[str]:
    """How to repeat a call whose key is an integer, as a fresh one is."""
    return [f"  To repeat it, pass key={key}."] if key is not None and np.ndim(key) == 0 else []


def verdict_lines(findings: Sequence[Finding]) -> list[str]:
    lines = [wrapped(f"{'FAILED' if f.fails else 'Advice'}: {f}") for f in findings]
    return lines or ["  Diagnostics: no warnings."]


def describe(module: Any) -> str:
    """A learner's or loss's name, without values that may be traced."""
    function = getattr(module, "fn", None)
    if function is None:
        return getattr(module, "printed_name", type(module).__name__)
    return getattr(function, "__name__", "custom")


def plain_label(label: Any) -> Any:
    label = plain_values(label) if isinstance(label, np.generic) else label
    if isinstance(label, float) and math.isnan(label):
        return math.nan  # the one object, which makes tuples that hold it equal
    if isinstance(label, tuple):
        return tuple(map(plain_label, label))
    return label if isinstance(label, int | float | str | datetime.date | np.datetime64) else str(label)


def cell(value: Any) -> str:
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
            [cell(row[0]), *(f"{v:.5g}" if isinstance(v, float) else cell(v) for v in row[1:])]
            for row in rows
        ]
        return [[self.index_name, *self.columns], *body]

    def lines(self, most: int | None = None) -> list[str]:
        """The table as text, cut after `most` rows."""
        numeric = [k + 1 for k, column in enumerate(self._values) if column and isinstance(column[0], float)]
        hidden = 0 if most is None else max(len(self) - most, 0)
        lines = table(self._cells()[: len(self) - hidden + 1], numeric)
        return [*lines, f"  ... and {hidden} more"] if hidden else lines

    def __repr__(self) -> str:
        return "\n".join(self.lines())

    def _repr_html_(self) -> str:
        return html_table(self._cells())
