"""`evaluate`: the figures that people publish, each with an interval, from one set of refits."""

import functools
import html
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxstab._contracts.learner import Learner, refits_of
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Wording, label_text, rows_shown, worded
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import (
    Array,
    Module,
    Numeric,
    PyTree,
    evolve,
    field,
    is_concrete,
    not_none,
    row_count,
    take,
)
from jaxstab._data import arrays
from jaxstab._data.groups import codes_of, encode_groups
from jaxstab._data.problem import Problem, open_problem
from jaxstab._data.weights import Weights, copies_of_rows, repeated
from jaxstab._engine.candidates import candidate_of
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options
from jaxstab._engine.units import Shares
from jaxstab._results import text
from jaxstab._results.moments import NamedIntervals, Pairs
from jaxstab._runtime.compilation import numpy_or_jit
from jaxstab._runtime.precision import cast, to_host
from jaxstab.losses import ZeroOne
from jaxstab.metrics._confusion import ConfusionMetric, balance_bias
from jaxstab.metrics._means import Metric, Risk
from jaxstab.metrics._measure import measure_metrics, scores_labels, with_loss
from jaxstab.metrics._moments import JointMoments
from jaxstab.metrics._names import as_metric, named_metrics, standard_name, suited, usual_metrics
from jaxstab.metrics._ranking import AUC
from jaxstab.metrics._scoring import Decoder, Scorer, Subgroups, decoder_of


class _Frame(Module):
    """The labels of the user's pandas table. An `index` of None counts the rows."""

    index: tuple[Any, ...] | None = field(static=True)
    names: tuple[Any, ...] = field(static=True)
    # The dtype of an index of times, some of which are stored as text.
    dtype: str | None
    columns: tuple[Any, ...] = field(static=True)

    @staticmethod
    def of(problem: Problem, **tables: Any) -> "_Frame | None":
        if not (indexes := arrays.pandas_indexes(tables)):
            return None
        labels = arrays.row_labels(**tables)
        index = next(iter(indexes.values())) if labels is None else labels
        return _Frame(
            None if labels is None else tuple(map(text.plain_label, labels)),
            tuple(name and text.plain_label(name) for name in index.names),
            str(index.dtype) if hasattr(index, "freq") else None,
            tuple(map(text.plain_label, problem.learner.classes or problem.target_schema.names)),
        )

    def labelled(self, values: Array) -> Any:
        import pandas

        labels = range(len(values)) if self.index is None else list(self.index)
        index = pandas.Index(labels, self.dtype).set_names(self.names)
        if values.ndim == 1:
            return pandas.Series(values, index, name="prediction")
        columns = self.columns if values.shape[1] == len(self.columns) else None
        return pandas.DataFrame(values, index, columns) if values.ndim == 2 else values

    def rows(self, rows: np.ndarray) -> "_Frame":
        return evolve(self, index=tuple(k if self.index is None else self.index[k] for k in rows.tolist()))


class _Subgroup(Module):
    """A subgroup of `size` units. If it `is_group`, it was left out whole."""

    label: Any = field(static=True)
    size: int
    is_group: bool


class Evaluation(NamedIntervals):
    """An `Interval` for each metric, as `report["roc_auc"]`. Each holds on its own, not all at once.

    `ok` is false if any has failed; the others are then still good. `baselines` holds what a constant
    prediction scores on these rows, or NaN where that says nothing. `balance_bias` has an entry for the
    negative and the positive class, or for each class: the bias in its recall that comes of a held-out row
    leaving its class one short. It is not subtracted, and is None with groups, weights or folds.

    `by` has an `Evaluation` for each subgroup, with an `ok` of its own.
    """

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
    _predictions: PyTree = field(static=False, default=None, repr=False)
    _frame: _Frame | None = field(default=None, repr=False)
    _subgroups: tuple["Evaluation", ...] = field(static=False, default=(), repr=False)
    _subgroup: _Subgroup | None = field(default=None, repr=False)

    def _position(self, metric: Any) -> int | None:
        if isinstance(metric, str) and metric in self.names:
            return self.names.index(metric)
        name = standard_name(metric) if isinstance(metric, str) else as_metric(metric).name
        own = [interval.name for interval in self.intervals]
        return own.index(name) if own.count(name) == 1 else None

    @property
    def predictions(self) -> Any:
        """Each row's prediction by the model fitted without it, or without its group or fold.

        A classifier's are probabilities, a column for each class, or else margins. They are NaN where a refit
        failed. For data from pandas they are a Series or a DataFrame with its index.
        """
        if self._predictions is None:
            raise AttributeError("This result holds no predictions. They come from js.evaluate.")
        if self._frame is None or not text.is_printable(self, self.delta):
            return self._predictions
        return jax.tree.map(self._frame.labelled, self._predictions)

    @property
    def by(self) -> dict[Any, "Evaluation"]:
        """An evaluation for each subgroup, by its label. Without `by=` it is empty."""
        index = self._frame and self._frame.index
        found = {}
        for part in self._subgroups:
            wording = self._wording
            if part.unit == "row" and is_concrete(part):
                wording = Wording.of("row", index, rows_shown(part))
            found[not_none(part._subgroup).label] = worded(part, wording)
        return found

    @property
    def _size(self) -> int:
        return self.pairs.n if self._subgroup is None else self._subgroup.size

    def _rows(self) -> list[tuple[Any, "Evaluation", int]]:
        """For each row of the table: its subgroup's label, that one's evaluation, and the metric's place."""
        by = self.by
        whole = "all"
        while whole in by:
            whole = f"({whole})"
        parts = [(whole, self), *by.items()]
        return [(label, part, k) for k in range(len(self)) for label, part in parts]

    @property
    def table(self) -> text.Table:
        """A row for each metric: `estimate`, `lower`, `upper`, `baseline` and `ok`.

        With `by=`, each is followed by those of the subgroups, and there are the columns `subgroup` and `n`.
        The whole sample is "all" there, or "(all)" if a subgroup has that label.
        """
        if not text.is_printable(self, self.delta):
            raise ValueError("A traced or batched evaluation has no table; read each interval's fields.")
        rows = self._rows()
        columns = {}
        if self._subgroups:
            columns = {"subgroup": [label for label, _, _ in rows], "n": [part._size for _, part, _ in rows]}
        for name in ("estimate", "lower", "upper"):
            columns[name] = [getattr(part.intervals[k], name) for _, part, k in rows]
        columns["baseline"] = [part.baselines[k] for _, part, k in rows]
        columns["ok"] = [part.intervals[k].ok for _, part, k in rows]
        return text.Table.of("metric", [self.names[k] for *_, k in rows], columns)

    def _figures(self, place: int) -> list[str]:
        """A metric's estimate, limits and baseline, as text."""
        i = self.intervals[place]
        # Shares get three decimals, so that they line up, unless two digits of the width need more.
        width = float(i.upper - i.lower)
        width = min(10 * width, 0.5) if 0 < width <= 2 else width
        estimate, baseline = (
            "" if np.isnan(x) else text.number(x, width) for x in (i.estimate, self.baselines[place])
        )
        return [estimate or "undefined", text.limits(i.lower, i.upper, width) if i.ok else "failed", baseline]

    def _cells(self) -> list[list[str]]:
        interval = f"{text.level(self.delta)} interval"
        rows = [["Metric", "Subgroup", "n", "Estimate", interval, "Baseline"]]
        for label, part, k in self._rows():
            metric = part.labels[k] if part is self or part.labels[k] != self.labels[k] else ""
            rows.append([metric, text.cell(label), f"{part._size:,}", *part._figures(k)])
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        return rows if self._subgroups else [[row[0], *row[3:]] for row in rows]

    @property
    def _text_columns(self) -> int:
        return 2 if self._subgroups else 1

    @property
    def _within(self) -> str:
        return "" if self._subgroup is None else f" in {label_text(self._subgroup.label)}"

    def _heading(self) -> str:
        weighted = "" if self.effective_n is None else f", weighted (effective size {self.effective_n:,.0f})"
        parts = [f"{self._size:,} {self.unit}s{weighted}{self._within}, {self._effort}"]
        if self.unit == "group" and self.effective_n is None:
            parts.append("each group counts once")
        if self.setting:
            parts.append(self.setting + ("" if self.threshold is None else f" above {self.threshold:.6g}"))
        return f"Held-out performance of {self.learner_name} ({'; '.join(parts)})"

    def _notes(self) -> list[str]:
        """A finding that is not about all the metrics names its own, and one of a subgroup names that."""
        about: dict[tuple[bool, str], dict[str, list[str]]] = {}
        for _, part, k in self._rows():
            for finding in part[self.names[k]].findings:
                places = about.setdefault((not finding.fails, finding.message), {})
                places.setdefault("" if part is self else part._within, []).append(self.labels[k])
        claim = text.claim(self.intervals[0]).removesuffix("; vacuous")
        lines = [f"  Each interval holds on its own ({claim})."]
        if any(part._subgroup is not None and part._subgroup.is_group for part in (self, *self._subgroups)):
            lines.append(
                "  A group's intervals are for the model fitted without it, on new rows of that group."
            )
        if any(interval.name.startswith("net_benefit@") for interval in self.intervals):
            lines.append("  The baseline of a net benefit is treating all. Treating none has 0.")
        for (is_advice, message), places in sorted(about.items(), key=lambda item: item[0][0]):
            whose = "; ".join(
                (("" if len(labels) == len(self) else ", ".join(labels)) + within).strip() or "all"
                for within, labels in places.items()
            )
            whose = "" if whose == "all" else f" ({whose})"
            lines.append(text.wrapped(f"{'Advice' if is_advice else 'FAILED'}{whose}: {message}"))
        return lines + ([] if about else text.verdict_lines(()))

    def to_markdown(self) -> str:
        """The printed table alone, for a manuscript."""
        head, *body = self._cells()
        words = self._text_columns
        body = [[*map(text.for_markdown, row[:words]), *row[words:]] for row in body]
        rule = [":--"] * words + ["--:"] * (len(head) - words)
        return "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))

    def _lines(self) -> list[str]:
        return [self._heading(), *text.table(self._cells(), right=range(self._text_columns, 6))]

    def _repr_html_(self) -> str:
        if not text.is_printable(self, self.delta):
            return super()._repr_html_()
        notes = html.escape("\n".join(self._notes()))
        return f"{text.html_table(self._cells(), self._heading())}<pre>{notes}</pre>"


def _subgroups_of(problem: Problem, by: Any, copies: Any, **tables: Any) -> tuple[Subgroups, np.ndarray]:
    """The subgroups and their labels. `copies` are the rows of the `tables` as frequencies repeat them."""
    if isinstance(by, str):
        raise ValueError(f"by takes a label for each row, such as frame[{by!r}].")
    if len(columns := arrays.Table(by, "by").columns) > 1:
        raise ValueError(
            f"by takes one label for each row, but has {len(columns)} columns. Join them, as in "
            'frame["site"] + "/" + frame["sex"], or call evaluate for each.'
        )
    n = row_count(problem.X)
    index = arrays.row_labels(**tables, by=by)
    if copies is not None:
        by, index = repeated(by, "by", *copies), None
    with arrays.naming_rows(index):
        sets, labels = encode_groups(by, n, "by", check_spelling=True)
    codes, count = sets.codes, sets.count
    if categories := columns[0].order:
        order = np.argsort(codes_of(labels, categories))
        labels = labels[order]
        codes = np.argsort(order).astype(np.int32)[codes]
    if 2 * count > n:
        raise ValueError(f"by has {count:,} values in {n:,} rows. Cut it into a few subgroups.")
    are_groups = problem.grouping is not None and (
        count == problem.units == len(np.unique([codes, problem.grouping.codes], axis=1).T)
    )
    weights = np.ones(n, problem.dtype) if problem.weights is None else problem.weights
    problem = evolve(problem, risk_weights=None, grouping=None if are_groups else problem.grouping)
    share = np.zeros(n, problem.dtype)
    for k in range(count):
        inside = evolve(problem, metadata={"weights": namespace(weights).where(codes == k, weights, 0)})
        own = Shares.of(inside).share
        share = share + namespace(own).nan_to_num(own)  # NaN if the subgroup has no weight
    return Subgroups(codes, share, count, are_groups), labels


def _passes(problem: Problem, metrics: Sequence[Metric], decoder: Decoder) -> list[list[int]]:
    """The metrics that each pass serves.

    That is all at once, unless a host learner predicts other classes than its top scores, as with a tuned
    threshold. One output then cannot give both.
    """
    learner = problem.learner
    places = list(range(len(metrics)))
    calls = [k for k in places if scores_labels(metrics[k], decoder)]
    if not (isinstance(learner, HostLearner) and decoder.classes and 0 < len(calls) < len(metrics)):
        return [places]
    outputs = (
        refits_of(learner.for_loss(loss), problem.X, problem.y, problem.metadata).fitted()
        for loss in (None, ZeroOne())
    )
    by_scores, own = (each > 0 if each.ndim == 1 else each.argmax(axis=1) for each in outputs)
    if np.array_equal(by_scores, own):
        return [places]
    return [[k for k in places if k not in calls], calls]


@numpy_or_jit
def _conclude(metrics: list[Metric], moments: Sequence[JointMoments], delta: Array) -> Evaluation:
    xp = namespace(moments)
    both = list(zip(metrics, moments, strict=True))
    first = moments[0]
    intervals = tuple(metric._interval(joint, delta) for metric, joint in both)
    baselines = xp.stack([xp.asarray(metric._baseline(joint), delta.dtype) for metric, joint in both])
    if first.decoder.has_offset:  # a constant knows no offset, so it would be no fair comparison
        baselines = xp.full_like(baselines, np.nan)
    calls = [joint for metric, joint in both if isinstance(metric, ConfusionMetric)]
    ranked = [joint.concordance[0] for joint in moments if joint.concordance is not None]
    by_plain_rows = first.unit == "row" and first.weights is None and first.plan.folds is None
    return Evaluation(
        intervals,
        baselines,
        delta[()],
        first.plan,
        (),
        tuple(metric._title(joint) for metric, joint in both),
        balance_bias(calls[0]) if calls and by_plain_rows else None,
        first.unit,
        threshold=first.decoder.threshold,
        effective_n=None if first.weights is None else first.size,
        _contests=ranked[0] if ranked and first.unit == "row" and first.decoder.classes else None,
        _flags=functools.reduce(operator.or_, (interval._flags for interval in intervals)),
    )


def _by_row(problem: Problem, metrics: Sequence[Metric], scorer: Scorer, options: Options) -> dict[str, Any]:
    """The fields of an evaluation that have an entry for each row."""
    decoder = scorer.decoder
    predictions = take(scorer.first.reported, 0)
    if not decoder.classes:
        return {"_predictions": predictions}
    if isinstance(problem.learner, HostLearner) and all(scores_labels(each, decoder) for each in metrics):
        # These refits gave only the learner's predicted classes, so its scores take another pass.
        candidate = candidate_of(with_loss(problem, [AUC()], decoder), options)
        predictions = to_host(evolve(scorer, statistics=(), first=None).first_pass(candidate).reported)
    return {
        "_predictions": predictions,
        "_probabilities": None if decoder.output == "margin" else predictions[:, decoder.viewed],
        "_outcomes": decoder.outcomes(problem.y, np.dtype(bool)),
        "_shares": scorer.units.share,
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
    by: Any = None,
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
        by: a label for each row. Each metric is then also given within each subgroup, from the same refits.
            If these are the `groups`, each is a test set for the model fitted without it.

    The other arguments are those of `assess`.

    >>> report = js.evaluate(js.Ridge(), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], metrics=["r2"])
    >>> print(f"{report['r2'].estimate:.2f} [{report['r2'].lower:.2f}, {report['r2'].upper:.2f}]")
    0.32 [-4.40, 0.92]
    """
    options = Options(tile, mesh, progress)
    asked = {} if metrics is None else named_metrics(metrics)
    (learner,) = suited([learner], asked.values(), positive)
    # Only this loss changes how y is read: it lets a learner of values predict labels that are text.
    losses = (metric.loss for metric in asked.values() if isinstance(metric, Risk))
    on_labels = next((loss for loss in losses if isinstance(loss, ZeroOne)), None)
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    problem = open_problem(learner, X, y, on_labels, **data)
    decoder = decoder_of(problem, positive, threshold)
    asked = asked or named_metrics(usual_metrics(decoder))
    listed = list(asked.values())
    for metric in listed:  # before planning the refits, whose errors would hide these
        metric._checked(decoder)
    copies = None
    if isinstance(weights, Weights) and weights.kind == "frequency":
        copies = copies_of_rows(weights.values)
    by, labels = (None, ()) if by is None else _subgroups_of(problem, by, copies, X=X, y=y)
    (problem,), pairs = leaving_out([problem], folds, pairs, key, needs_rows=by is not None and by.are_groups)
    passes = []
    moments: dict[int, list[JointMoments]] = {}
    for served in _passes(problem, listed, decoder):
        own = [listed[k] for k in served]
        passes.append(measure_metrics([problem], [None], own, positive, threshold, pairs, key, options, by))
        moments |= zip(served, passes[-1].moments, strict=True)
    viewed = tuple(label_text(problem.learner.classes[k]) for k in decoder.viewed)

    def concluded(part: int) -> Evaluation:
        own = [moments[k][part] for k in range(len(listed))]
        result = to_host(_conclude(listed, own, cast(delta, problem.dtype)))
        return evolve(
            result,
            names=tuple(asked),
            learner_name=text.describe(learner),
            pairs=passes[0].plan,
            setting="" if decoder.positive is None else f"positive is {viewed[0]}",
            effective_n=None if problem.weights is None else result.effective_n,
            _viewed=viewed,
        )

    by_row = _by_row(problem, listed, passes[0].scorer, options)
    frame = _Frame.of(problem, X=X, y=y)
    if frame and copies:
        frame = frame.rows(copies[0])
    parts = []
    for k, label in enumerate(labels):
        part = concluded(1 + k)
        rows = np.flatnonzero(by.codes == k)
        units = rows if part.unit == "row" else np.unique(not_none(problem.grouping).codes[rows])
        subgroup = _Subgroup(text.plain_label(label), len(units), by.are_groups)
        own = take(by_row | {"_shares": by.share, "_contests": part._contests}, rows)
        parts.append(evolve(part, **own, _frame=frame and frame.rows(rows), _subgroup=subgroup))
    return evolve(concluded(0), **by_row, _frame=frame, _subgroups=tuple(parts))
