"""Intervals and sets that hold the target of a new row."""

import itertools
from typing import Any

import numpy as np

from jaxstab._core.keys import is_too_wide_to_trace
from jaxstab._core.pytree import Array, field
from jaxstab._results import text
from jaxstab._results.table import Table

_ROWS_PRINTED = 8


class Prediction(text.Report):
    """`1 − delta` is the share of new rows covered, on average over samples and rows.

    The `guarantee` for that is "proved" or "approximate", and `proved_coverage` is proved in either case.
    Where the theorem needs `premises` that nothing has checked, "proved" gives way to "assumed".
    `folds` is their number for CV+, and None for jackknife+. `key` drew the folds and the random shares of
    adaptive sets: pass it as `key=` to repeat the call.
    """

    delta: Array
    proved_coverage: Array
    guarantee: str
    n: int
    unit: str
    whole_groups: bool
    learner_name: str
    premises: tuple[str, ...] = field(static=True, default=(), kw_only=True)
    folds: int | None = field(default=None, kw_only=True)
    key: Any = field(static=is_too_wide_to_trace, default=None, kw_only=True)

    @property
    def fits(self) -> int:
        """How many fits it took, whether by refitting or by a fast path."""
        return 1 + (self.folds or self.n)

    def _described(self, what: str, table: Table) -> list[str]:
        covered = "a new row" if self.unit == "row" else "a random row of a new group"
        covered = "all rows of a new group at once" if self.whole_groups else covered
        label = "assumed" if self.premises else "proved"
        level = text.level(self.delta)
        claim = f"at least {level} ({label})"
        if self.guarantee == "approximate":
            claim = f"usually {level}, and at least {text.level(1 - self.proved_coverage)} ({label})"
        method = "Jackknife+" if self.folds is None else f"{self.folds}-fold CV+"
        lines = [f"{method} {what} of {self.learner_name} ({self.n:,} {self.unit}s, {self.fits:,} fits)"]
        if self.ok:
            sentence = f"The chance of covering {covered} is {claim}, on average over samples and new rows."
            lines += [text.wrapped(sentence), *table.lines(_ROWS_PRINTED), *text.premise_lines(self.premises)]
        return lines + text.key_lines(self.key)


class PredictionInterval(Prediction):
    """`lower` and `upper` for each new row, ±inf unless `ok`, and the full fit's `prediction`.

    Where y has columns, each has its own interval, which covers that column alone.
    """

    lower: Array
    upper: Array
    prediction: Array

    _brief = ("lower", "upper")

    @property
    def table(self) -> Table:
        """A line for each new row, by position."""
        columns: dict[str, Array] = {}
        for name in ("prediction", "lower", "upper"):
            values = getattr(self, name).reshape(len(self.lower), -1).T
            columns |= {name if len(values) == 1 else f"{name} {k}": each for k, each in enumerate(values)}
        return Table.of("row", range(len(self.lower)), columns)

    def _lines(self) -> list[str]:
        return self._described("intervals", self.table)


class PredictionSet(Prediction):
    """`contains[r, k]` says whether the set of new row r holds `classes[k]`. Unless `ok`, all do."""

    contains: Array
    classes: tuple[Any, ...] = field(static=True)

    _brief = ("contains",)

    @property
    def sets(self) -> list[tuple[Any, ...]]:
        """Each new row's labels. A set may be empty."""
        return [tuple(itertools.compress(self.classes, row)) for row in np.asarray(self.contains)]

    @property
    def table(self) -> Table:
        """A line for each new row, by position."""
        sets = self.sets
        return Table.of("row", range(len(sets)), {"set": sets})

    def _lines(self) -> list[str]:
        return self._described("sets", self.table)
