"""`evaluate`: the figures that people publish, each with an interval, from one set of refits."""

import functools
import html
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from jaxstab._contracts.learner import Learner, refits_of
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import label_text, worded
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Numeric, evolve, field
from jaxstab._data.problem import Problem, open_problem
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options
from jaxstab._engine.stack import family_of
from jaxstab._engine.units import Shares
from jaxstab._results import text
from jaxstab._results.interval import Interval
from jaxstab._results.moments import Pairs, Refitted
from jaxstab._results.text import Table
from jaxstab._runtime.compilation import numpy_or_jit
from jaxstab._runtime.precision import cast
from jaxstab.losses import ZeroOne
from jaxstab.metrics._classes import ConfusionMetric, balance_bias
from jaxstab.metrics._means import Metric, Risk
from jaxstab.metrics._measuring import Measured, measure_metrics
from jaxstab.metrics._moments import JointMoments
from jaxstab.metrics._readings import Decoder
from jaxstab.metrics._request import (
    as_metric,
    decoder_of,
    judges_calls,
    named_metrics,
    needs_of,
    row_shape,
    standard_name,
    suited,
    usual_metrics,
    with_carrier,
)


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
    _first_column = "Metric"

    @property
    def _scope(self) -> str:
        return "Each interval holds on its own"

    def _position(self, metric: Any) -> int | None:
        if isinstance(metric, str) and metric in self.names:
            return self.names.index(metric)
        name = standard_name(metric) if isinstance(metric, str) else as_metric(metric).name
        own = [interval.name for interval in self.intervals]
        return own.index(name) if own.count(name) == 1 else None

    def __getitem__(self, metric: str | Metric) -> Interval:
        if (position := self._position(metric)) is None:
            raise KeyError(f"There is no {metric!r} here, only {', '.join(map(str, self.names))}.")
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
        return Table.of(self._first_column.lower(), self.names, columns | rest)

    def to_pandas(self) -> Any:
        """`table` as a DataFrame."""
        return self.table.to_pandas()

    def _cells(self) -> list[list[str]]:
        rows = [[self._first_column, "Estimate", f"{text.level(self.delta)} interval", "Baseline"]]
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
        lines = [f"  {self._scope} ({text.claim(self.intervals[0]).removesuffix('; vacuous')})."]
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


def _overrules_its_scores(problem: Problem) -> bool:
    """Whether a host learner predicts other classes than its top scores, as with a tuned threshold."""
    assert isinstance(problem.learner, HostLearner)
    plain, following = (
        refits_of(problem.learner.for_loss(loss), problem.X, problem.y, problem.metadata).fitted()
        for loss in (None, ZeroOne())
    )
    if plain.ndim == 1:
        return not np.array_equal(plain > 0, following > 0)
    return not np.array_equal(plain.argmax(axis=1), following.argmax(axis=1))


def _passes(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> list[list[int]]:
    """The metrics that each pass serves: all, unless one output cannot give both classes and scores."""
    calls = [k for k, metric in enumerate(metrics) if judges_calls(metric, decoder)]
    mixed = isinstance(problem.learner, HostLearner) and decoder.classes and 0 < len(calls) < len(metrics)
    if mixed and _overrules_its_scores(problem):
        return [[k for k in range(len(metrics)) if k not in calls], calls]
    return [list(range(len(metrics)))]


@numpy_or_jit
def _conclude(metrics: list[Metric], moments: list[JointMoments], delta: Array) -> Evaluation:
    xp, both = namespace(moments), list(zip(metrics, moments, strict=True))
    first = moments[0]
    intervals = tuple(metric._interval(joint, delta) for metric, joint in both)
    baselines = xp.stack([xp.asarray(metric._null(joint), delta.dtype) for metric, joint in both])
    calls = [joint for metric, joint in both if isinstance(metric, ConfusionMetric)]
    by_plain_rows = first.unit == "row" and first.weights is None and first.plan.folds is None
    return Evaluation(
        intervals,
        baselines,
        delta[()],
        first.plan,
        (),
        tuple(metric._title(first.decoder) for metric in metrics),
        balance_bias(calls[0]) if calls and by_plain_rows else None,
        first.unit,
        threshold=first.decoder.threshold,
        effective_n=None if first.weights is None else first.size,
        _flags=functools.reduce(operator.or_, (interval._flags for interval in intervals)),
    )


def _for_plots(
    problem: Problem, metrics: Sequence[Metric], decoder: Decoder, measured: Measured
) -> dict[str, Any]:
    if not decoder.classes:
        return {}
    classes, scores = problem.learner.classes, measured.scores
    viewed = classes if decoder.positive is None else (classes[decoder.positive],)
    if decoder.output == "logits":
        scores = (1 + namespace(scores).tanh(scores / 2)) / 2
    overruled = isinstance(problem.learner, HostLearner) and all(judges_calls(m, decoder) for m in metrics)
    return {
        "setting": "" if decoder.positive is None else f"positive is {label_text(viewed[0])}",
        "_viewed": tuple(map(label_text, viewed)),
        "_probabilities": None if decoder.output == "margin" or overruled else scores,
        "_outcomes": decoder.outcomes(problem.y, np.dtype(bool)),
        "_shares": Shares.of(problem).share,
        "_contests": measured.concordance if problem.grouping is None else None,
    }


@entry_point
def evaluate(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    metrics: Any = None,
    positive: Any = None,
    threshold: float | None = None,
    delta: float = 0.05,
    folds: Any = "auto",
    pairs: Any = "auto",
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Evaluation:
    """Intervals on the true AUC, R², sensitivity and so on of `learner` fitted to all rows.

    Args:
        metrics: a list of names such as "roc_auc", of `js.metrics` and of losses, or a dict that names them.
            By default, the usual ones for a classifier or for a learner of values.
        positive: the label of the positive class; of two classes, by default the later in their order. Of
            more, metrics are macro averages unless it is given, and the other classes then count as one.
        threshold: a row is called positive if its probability, or else its margin, exceeds this. It must not
            have been chosen on these rows. By default the learner's own prediction stands.

    The other arguments are those of `assess`.

    >>> report = js.evaluate(js.Ridge(), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], metrics=["r2"])
    >>> print(f"{report['r2'].estimate:.2f} [{report['r2'].lower:.2f}, {report['r2'].upper:.2f}]")
    0.32 [-4.40, 0.92]
    """
    options = Options(tile, mesh, progress)
    asked = {} if metrics is None else named_metrics(metrics)
    (learner,) = suited([learner], list(asked.values()), positive)
    # Only this loss changes how y is read: it lets a learner of values predict labels that are text.
    on_labels = next(
        (m.loss for m in asked.values() if isinstance(m, Risk) and isinstance(m.loss, ZeroOne)), None
    )
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    problem = open_problem(learner, X, y, on_labels, **data)
    decoder = decoder_of(problem, positive, threshold)
    asked = asked or named_metrics(usual_metrics(decoder, row_shape(problem)))
    listed = cast(list(asked.values()), problem.dtype)
    needs = needs_of(problem, listed, decoder)
    (problem,), pairs = leaving_out([problem], folds, pairs, key)
    moments: dict[int, JointMoments] = {}
    passes = []
    for served in _passes(problem, listed, decoder):
        family = family_of(with_carrier(problem, [listed[k] for k in served], decoder), None, options)
        passes.append(
            measure_metrics(problem, [family], [decoder], [[needs[k] for k in served]], pairs, key, options)
        )
        moments |= dict(zip(served, passes[-1].moments, strict=True))
    result = _conclude(listed, [moments[k] for k in sorted(moments)], cast(delta, problem.dtype))
    return evolve(
        result,
        names=tuple(asked),
        learner_name=text.describe(learner),
        pairs=passes[0].plan,
        # A constant knows no offset, so it would be no fair comparison.
        baselines=result.baselines * (np.nan if offset is not None else 1),
        **_for_plots(problem, listed, decoder, passes[0]),
    )
