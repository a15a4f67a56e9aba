"""`importance`: what each column adds, from refits with and without it."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import narwhals.stable.v2 as nw
import numpy as np

from jaxstab._contracts.inputs import MixedTable
from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Finding, Kind
from jaxstab._core.pytree import Array, evolve, field, is_tracing, not_none, take
from jaxstab._data.arrays import (
    Column,
    Table,
    as_narwhals,
    choose_columns,
    column_names,
    column_positions,
    is_table,
)
from jaxstab._data.problem import Problem, open_problem
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options
from jaxstab._engine.stack import for_each
from jaxstab._learners.sklearn.estimators import takes_any_columns
from jaxstab._results import text
from jaxstab._results.interval import Interval
from jaxstab._results.moments import NamedIntervals, Pairs
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import HostData, cast
from jaxstab._selection.compare import compare_metric
from jaxstab._selection.simultaneous import metric_errors, shared_delta
from jaxstab.metrics._means import Metric, Risk
from jaxstab.metrics._measure import measure_metrics
from jaxstab.metrics._moments import JointMoments
from jaxstab.metrics._names import loss_or_metric, suited

NEEDS_COLUMN = Kind(
    "constant-column",
    "The fits fail once a column is removed, which is done by making it constant",
    "Penalise its coefficient, however slightly; or really drop it, by js.compare(..., columns=).",
)


class Importance(NamedIntervals):
    """An `Interval` for each column or set, as `result["age"]`: the figure without it, less that with it.

    All intervals hold at once, each at `column_delta`. `estimate` is the held-out figure with every column.
    `ok` is false if any has failed; the others are then still good.
    """

    estimate: Array
    delta: Array
    column_delta: Array
    pairs: Pairs
    unit: str
    metric_name: str
    higher_is_better: bool | None
    names: tuple[Any, ...] = field(static=True, default=())
    learner_name: str = ""

    @property
    def _learners(self) -> int:
        return len(self.names) + 1

    @property
    def table(self) -> text.Table:
        """The columns, from the one that helps most: `estimate`, `lower`, `upper` and `ok`."""
        if not text.is_printable(self, self.delta):
            raise ValueError("A traced or batched result has no table; read each interval's fields.")
        sign = 1 if self.higher_is_better else -1
        order = np.argsort([sign * each.estimate for each in self.intervals], kind="stable")
        fields = ("estimate", "lower", "upper", "ok")
        columns = {name: [getattr(self.intervals[k], name) for k in order] for name in fields}
        return text.Table.of("column", [self.names[k] for k in order], columns)

    def _lines(self) -> list[str]:
        rows = [["Without", "Change", f"{text.level(self.delta)} interval"]]
        for name in self.table.index:
            i = self[name]
            limits = text.limits(i.lower, i.upper) if i.ok else "failed"
            rows.append([name, text.number(i.estimate, i.upper - i.lower), limits])
        helps = {None: "", True: " Below 0, a column helps.", False: " Above 0, a column helps."}
        return [
            f"{self.metric_name} of {self.learner_name}: {self.estimate:.6g} with every column "
            f"({self.pairs.n:,} {self.unit}s, {self._effort})",
            *text.table(rows, right=(1, 2)),
            f"  All intervals hold at once ({text.claim(self.intervals[0])}).{helps[self.higher_is_better]}",
        ]

    def _notes(self) -> list[str]:
        """A finding that is not about all the columns names its own."""
        about: dict[Finding, list[str]] = {}
        for name, interval in self.items():
            for finding in interval.findings:
                about.setdefault(finding, []).append(str(name))
        findings = []
        for found, names in about.items():
            if len(names) < len(self):
                found = dataclasses.replace(found, message=f"Without {', '.join(names)}: {found}")
            findings.append(found)
        return text.verdict_lines(findings)


def _sets_of(columns: Any, X: Any, inputs: Any) -> tuple[dict[Any, list[int]], int]:
    """The positions in each named set, and the width of X. `inputs` is X as it was read."""
    names = column_names(X)
    if isinstance(inputs, dict):
        names, width = list(inputs), len(inputs)
    elif isinstance(inputs, MixedTable):
        width = inputs.layout.width
    elif not is_table(X):
        raise ValueError("importance needs X as one table, or as a dict of arrays.")
    else:
        width = (*inputs.shape, 1)[1]
    if isinstance(columns, Mapping):
        sets = {name: column_positions(each, names, width) for name, each in columns.items()}
    else:
        chosen = range(width) if columns is None else column_positions(columns, names, width)
        sets = {names[k] if names else k: [k] for k in chosen}
    if not sets or not all(sets.values()):
        raise ValueError("columns, or a set in it, is empty. Leave it out to have every column.")
    return sets, width


def _filler_row(column: Column) -> int:
    """The row of the number nearest 0, or of the first label. Any step can take a value that it holds."""
    sizes = np.abs(column.values.astype(float)) if column.values.dtype.kind in "biuf" else 0
    return int(np.argmin(np.where(column.gaps, np.inf, sizes)))


def _held_constant(table: Any, kept: np.ndarray) -> Any:
    """A host learner's table, with one value all through each column that is not kept."""
    if hasattr(table, "tocsr"):
        return table.multiply(kept[None]).tocsr()
    frame = as_narwhals(table)
    columns = Table(table, "X").columns
    if isinstance(frame, nw.DataFrame):
        rows = {k: [_filler_row(columns[k])] * len(frame) for k in np.flatnonzero(~kept).tolist()}
        return frame.with_columns(frame[:, k][rows[k]] for k in rows).to_native()
    values = np.array(table, None if hasattr(table, "shape") else object)
    by_column = values.reshape(len(values), -1)
    for k in np.flatnonzero(~kept):
        by_column[:, k] = by_column[_filler_row(columns[k]), k]
    return values


def _on_host_without(problem: Problem, kept: np.ndarray) -> Problem:
    table = problem.X.table
    if kept.any() and takes_any_columns(getattr(problem.learner, "estimator", None)):
        table = table[:, kept] if hasattr(table, "tocsr") else choose_columns(table, kept)
    else:
        table = _held_constant(table, kept)
    return evolve(problem, X=HostData(table))


def _difference(learner: Array, metric: Metric, joint: JointMoments, delta: Array) -> Interval:
    interval = compare_metric(metric, joint.member(learner * np.array([1, 0], np.int32)), delta).interval
    without, with_all = (joint.member(k).failures.any() for k in (learner, 0))
    return evolve(interval, _flags=interval._flags.add(NEEDS_COLUMN, without & ~with_all))


@np.errstate(all="ignore")
def _conclude(metric: Metric, joint: JointMoments, delta: Array) -> Importance:
    """The first learner has every column."""
    linear, _, errors = metric_errors(metric, joint)
    each_delta = shared_delta(errors.less_first(), delta)
    others = np.arange(1, len(linear.estimate), dtype=np.int32)
    intervals = for_each(_difference, (others,), metric, joint, each_delta)
    return Importance(
        tuple(take(intervals, k) for k in range(len(others))),
        linear.estimate[0],
        delta[()],
        each_delta,
        joint.plan,
        joint.unit,
        metric._title(joint),
        metric.higher_is_better,
        _flags=jax.tree.map(lambda mask: mask.any(axis=0), intervals._flags),
    )


_conclude_traced = cached_jit(_conclude)


@entry_point
def importance(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any = None,
    metric: Any = None,
    columns: Any = None,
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
) -> Importance:
    """For each column: the true risk of `learner` fitted without it, less that with it (LOCO importance).

    `columns` picks the columns to try, by name, position, slice or mask. A dict names sets of them, each
    taken away together. The other arguments are those of `compare`.

    >>> X, y = js.datasets.penguins()
    >>> result = js.importance(js.Ridge(), X, y, loss=js.losses.Squared(), columns={"bill": [0, 1], "fin": 2})
    >>> print(result["bill"].lower > 0, result["fin"].lower > 0)
    False True
    """
    loss, metric = loss_or_metric(loss, metric, positive, threshold)
    options = Options(tile, mesh, progress)
    (learner,) = suited([learner], [metric], positive)
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    problem = open_problem(learner, X, y, loss, **data)
    metric = metric or Risk(not_none(problem.loss))
    sets, width = _sets_of(columns, X, problem.X)
    kept = np.array([~np.isin(np.arange(width), removed) for removed in ([], *sets.values())])
    (problem,), pairs = leaving_out([problem], folds, pairs, key, candidates=[len(kept)])
    if isinstance(problem.X, HostData):
        problems = [problem, *(_on_host_without(problem, each) for each in kept[1:])]
        stacks: list[Array | None] = [None] * len(kept)
    else:
        problems, stacks = [problem], [kept]
    measured = measure_metrics(problems, stacks, [metric], positive, threshold, pairs, key, options)
    conclude = _conclude_traced if is_tracing() else _conclude
    result = conclude(metric, measured.moments[0][0], cast(delta, problem.dtype))
    return evolve(result, names=tuple(map(text.plain_label, sets)), learner_name=text.describe(learner))
