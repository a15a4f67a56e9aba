"""What `evaluate` returns."""

import html
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxstab._core.flags import worded
from jaxstab._core.pytree import Array, Numeric, field
from jaxstab._results import text
from jaxstab._results.interval import Interval
from jaxstab._results.moments import Pairs, Refitted
from jaxstab._results.table import Table
from jaxstab.metrics._metric import Metric
from jaxstab.metrics._names import as_metric, standard_name


class Evaluation(Refitted):
    """An `Interval` for each metric, as `report["roc_auc"]`. Each holds on its own, not all at once.

    `ok` is false if any has failed; the others are then still good. `baselines` holds what a constant
    prediction scores on these rows, or NaN where that says nothing. `balance_bias` has an entry for the
    negative and the positive class, or for each class: the bias in its recall that comes of a held-out row
    leaving its class one short. It is not subtracted, and is None with groups, weights or folds.
    """

    intervals: tuple[Interval, ...]
    baselines: Array
    delta: Array
    pairs: Pairs
    names: tuple[str, ...] = field(static=True)
    labels: tuple[str, ...] = field(static=True)
    balance_bias: Array | None = None
    unit: str = "row"
    learner_name: str = ""
    # In words, the positive class and its threshold.
    setting: str = ""
    threshold: Numeric | None = None
    effective_n: Numeric | None = None
    # For the plots. By row and viewed class: the held-out probability, the outcome, and the row's share.
    _viewed: tuple[str, ...] = field(static=True, default=(), repr=False)
    _probabilities: Array | None = field(default=None, repr=False)
    _outcomes: Array | None = field(default=None, repr=False)
    _shares: Array | None = field(default=None, repr=False)
    _contests: Array | None = field(default=None, repr=False)

    _brief = ("names",)

    def _position(self, metric: Any) -> int | None:
        if isinstance(metric, str) and metric in self.names:
            return self.names.index(metric)
        name = standard_name(metric) if isinstance(metric, str) else as_metric(metric).name
        own = [interval.name for interval in self.intervals]
        return own.index(name) if own.count(name) == 1 else None

    def __getitem__(self, metric: str | Metric) -> Interval:
        if (position := self._position(metric)) is None:
            raise KeyError(f"There is no metric {metric!r} here, only {', '.join(self.names)}.")
        return worded(self.intervals[position], self._wording)

    def __contains__(self, metric: object) -> bool:
        return self._position(metric) is not None

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def keys(self) -> tuple[str, ...]:
        """The metrics' names, in the order asked for."""
        return self.names

    def items(self) -> list[tuple[str, Interval]]:
        """Each name with its interval."""
        return [(name, self[name]) for name in self.names]

    @property
    def guarantee(self) -> str:
        """What each interval may claim."""
        return self.intervals[0].guarantee

    @property
    def table(self) -> Table:
        """A row for each metric: `estimate`, `lower`, `upper`, `baseline` and `ok`."""
        if not text.is_printable(self, self.delta):
            raise ValueError("A traced or batched evaluation has no table; read each interval's fields.")
        columns = {
            name: [getattr(i, name) for i in self.intervals] for name in ("estimate", "lower", "upper")
        }
        rest = {"baseline": self.baselines, "ok": [interval.ok for interval in self.intervals]}
        return Table.of("metric", self.names, columns | rest)

    def to_pandas(self) -> Any:
        """`table` as a DataFrame."""
        return self.table.to_pandas()

    def _cells(self) -> list[list[str]]:
        rows = [["Metric", "Estimate", f"{text.level(self.delta)} interval", "Baseline"]]
        for label, i, baseline in zip(self.labels, self.intervals, self.baselines, strict=True):
            # Shares get three decimals, so that they line up, unless two digits of the width need more.
            width = float(i.upper - i.lower)
            width = min(10 * width, 0.5) if 0 < width <= 2 else width
            estimate, baseline = (
                "" if np.isnan(x) else text.number(x, width) for x in (i.estimate, baseline)
            )
            limits = text.limits(i.lower, i.upper, width) if i.ok else "failed"
            rows.append([label, estimate or "undefined", limits, baseline])
        return rows if any(row[3] for row in rows[1:]) else [row[:3] for row in rows]

    def _heading(self) -> str:
        weighted = "" if self.effective_n is None else f", weighted (effective size {self.effective_n:,.0f})"
        parts = [f"{self.pairs.n:,} {self.unit}s{weighted}, {self._effort}"]
        parts += ["each group counts once"] * (self.unit == "group" and self.effective_n is None)
        threshold = "" if self.threshold is None else f" above {self.threshold:.6g}"
        parts += [self.setting + threshold] * bool(self.setting)
        return f"Held-out performance of {self.learner_name} ({'; '.join(parts)})"

    def _notes(self) -> list[str]:
        """A finding that is not about all the metrics names its own."""
        about: dict[tuple[bool, str], list[str]] = {}
        for name, label in zip(self.names, self.labels, strict=True):
            for finding in self[name].findings:
                about.setdefault((not finding.fails, finding.message), []).append(label)
        lines = [
            f"  Each interval holds on its own ({text.claim(self.intervals[0]).removesuffix('; vacuous')})."
        ]
        for (is_advice, message), labels in sorted(about.items(), key=lambda item: item[0][0]):
            whose = "" if len(labels) == len(self) else f" ({', '.join(labels)})"
            lines.append(text.wrapped(f"{'Advice' if is_advice else 'FAILED'}{whose}: {message}"))
        return lines + ([] if about else text.verdict_lines(()))

    def to_markdown(self) -> str:
        """The printed table alone, for a manuscript."""
        head, *body = self._cells()
        body = [[text.for_markdown(label), *figures] for label, *figures in body]
        rule = [":--", *["--:"] * (len(head) - 1)]
        return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))

    def _lines(self) -> list[str]:
        return [self._heading(), *text.table(self._cells(), right=(1, 2, 3))]

    def _repr_html_(self) -> str:
        if not text.is_printable(self, self.delta):
            return super()._repr_html_()
        notes = html.escape("\n".join(self._notes()))
        return f"{text.html_table(self._cells(), self._heading())}<pre>{notes}</pre>"
