"""`certify`: a proved interval on the true risk, for any learner."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np

from jaxstab._certify.bridge import gather_for_bridge, in_words, require_premises
from jaxstab._certify.limits import (
    METHODS,
    MOMENTS_SHARE,
    Conclusion,
    Limits,
    as_table,
    conclude,
    plan_for,
    width_of,
)
from jaxstab._certify.prefixes import Order, gather, late_class_flags
from jaxstab._contracts.learner import Learner
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flagged, Flags, Kind
from jaxstab._core.keys import is_too_wide_to_trace, key_or_fresh, storable
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import (
    Array,
    PyTree,
    evolve,
    field,
    is_concrete,
    is_tracing,
    not_none,
    row_count,
    take,
)
from jaxstab._data.problem import open_each
from jaxstab._data.weights import refuse_sampling_weights
from jaxstab._engine.entry import proved_entry_point
from jaxstab._new_rows.fit import Fitted
from jaxstab._results import text
from jaxstab._results.interval import Headline, Interval, check_side, make_interval
from jaxstab._results.record import Basis, stated_range
from jaxstab._results.text import Table
from jaxstab._runtime.precision import cast, to_host
from jaxstab._selection.select import _candidates
from jaxstab.bounds._constants import Premises
from jaxstab.losses import ZeroOne

_ROWS_PRINTED = 5
_NOT_ALL = "not a fit to all of them"


class Mixture(Flagged):
    """A random predictor: for each row it draws one of `models`, with the probabilities `weights`."""

    models: tuple[Fitted, ...]
    weights: Array

    def _drawn(self, answers: list[PyTree], key: Any) -> PyTree:
        rows = row_count(answers[0])
        key = key_or_fresh(key)
        draws: Array
        if isinstance(key, jax.Array):
            draws = jax.random.uniform(key, (rows,), np.float32)
            draws = draws if is_tracing() else np.asarray(draws)
        else:
            draws = np.random.default_rng(key).random(rows, np.float32)
        xp = namespace(answers, draws, self.weights)
        chosen = (draws[:, None] >= xp.cumsum(self.weights)[None, :-1]).sum(axis=1)
        return jax.tree.map(lambda *each: xp.stack(each)[chosen, np.arange(rows)], *answers)

    def outputs(self, X: Any, *, key: Any = None, offset: Any = None) -> Array:
        """`Fitted.outputs` of a model drawn for each row. Without a `key`, each call draws afresh."""
        return self._drawn([model.outputs(X, offset=offset) for model in self.models], key)

    def predict(self, X: Any, *, key: Any = None, offset: Any = None) -> Array:
        """`Fitted.predict` of a model drawn for each row. Without a `key`, each call draws afresh."""
        return self._drawn([model.predict(X, offset=offset) for model in self.models], key)


class _Proved(text.Report, Headline):
    _brief = ("lower", "upper")

    @property
    def premises(self) -> tuple[str, ...]:
        """In words, what the guarantee rests on beyond independent rows. Not inside jit."""
        return self.interval.premises

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed, whose guarantee is then only "assumed"."""
        changed = super().replace(**changes)
        return evolve(changed, interval=changed.interval._untied()) if changes else changed

    def _lines(self: Any) -> list[str]:
        body = self._body() if self.ok else []
        return [self._title(), *body, *text.premise_lines(self.premises), *text.key_lines(self.key)]

    def _limits_row(self) -> tuple[str, str, str]:
        level = text.level(self.delta)
        side = self.interval.side
        if side == "both":
            return f"{level} interval", text.limits(self.lower, self.upper), text.claim(self.interval)
        limit = text.number(self.upper if side == "upper" else self.lower, width_of(self, side))
        return f"{level} {side} limit", limit, text.claim(self.interval)


class Certificate(_Proved):
    """Proved limits on the true risk of `model`, which `covers` describes in words.

    - `model`: a `Fitted`; a `Mixture` for progressive validation; a pair of those for a difference
    - `estimate`: a mean of held-out losses, kept between the limits; NaN unless `ok`
    - `method`: the one that ran. On few rows, "ladder" gives way to "holdout"
    - `fitted_rows`: the positions in X of the rows that `model` was fitted on, in the order that it saw them
    - `sizes`: how many of the `n` rows or groups it was fitted on; for a `Mixture`, each of its models
    - `holdout_width`: what holding out 20% of the rows gives at the same δ. For one side, the distance from
      its estimate to its limit. It is only for comparison: taking the narrower interval voids both
    - `key`: what shuffled the rows. Pass it as `key=` to repeat the call
    """

    model: Any = field(static=False)
    fitted_rows: Array
    holdout_width: Array
    method: str
    n: int
    sizes: tuple[int, ...]
    unit: str
    learner_names: tuple[str, ...]
    loss_name: str
    key: Any = field(static=is_too_wide_to_trace, default=None)

    @property
    def covers(self) -> str:
        """Which model the interval is about, and what that was fitted on."""
        units = f"{self.n:,} {self.unit}s"
        subject = " and ".join(self.learner_names) + (", each" if len(self.learner_names) > 1 else "")
        if self.method == "bridge":
            return f"{subject} fitted on all {units}"
        if self.method == "progressive":
            return (
                f"{subject} drawn at random for each prediction from {len(self.sizes)} fits, to the first "
                f"{self.sizes[0]:,} up to {self.sizes[-1]:,} of the shuffled {units}; {_NOT_ALL}"
            )
        return f"{subject} fitted on a random {self.sizes[0]:,} of the {units}; {_NOT_ALL}"

    def _title(self) -> str:
        per_group = "; risk is per group" if self.unit == "group" else ""
        learners = " minus ".join(self.learner_names)
        return f"Certified risk of {learners}, {self.loss_name} loss (method: {self.method}{per_group})"

    def _body(self) -> list[str]:
        width = width_of(self, self.interval.side)
        rows = [("estimate", text.number(self.estimate, width), ""), self._limits_row()]
        if self.method != "holdout":
            name = "width" if self.interval.side == "both" else "margin"
            against = f"a plain 20% hold-out's is {text.number(self.holdout_width, width)}"
            rows.append((name, text.number(width, width), against))
        return [*text.table(rows), text.wrapped(f"It covers .model: {self.covers}.")]


class CertifiedChoice(_Proved):
    """The best of several learners, with limits that hold although the same rows chose it.

    `certificates` has one for each candidate. All hold at once, so any other choice is covered too.
    """

    index: Array
    certificates: tuple[Certificate, ...]
    candidates: tuple[Learner, ...]

    @property
    def certificate(self) -> Certificate:
        """The chosen learner's own, at its share of δ. Not inside jit."""
        if not is_concrete(self.index) or np.ndim(self.index):
            raise ValueError("The choice is traced, or is a batch. Read index and certificates instead.")
        return self.certificates[int(self.index)]

    @property
    def model(self) -> Any:
        """The model that the interval covers."""
        return self.certificate.model

    @property
    def learner(self) -> Learner:
        """The chosen candidate. Fitting it again gives a model that the interval does not cover."""
        return self.candidates[int(self.index)]

    @property
    def covers(self) -> str:
        """Which model the interval is about, and what that was fitted on."""
        return self.certificate.covers

    @property
    def unit(self) -> str:
        """What the risk is a mean over: "row" or "group"."""
        return self.certificates[0].unit

    @property
    def key(self) -> Any:
        """What shuffled the rows for all the candidates."""
        return self.certificates[0].key

    @property
    def table(self) -> Table:
        """The candidates, by their upper limits."""
        order = np.argsort([each.upper for each in self.certificates], kind="stable").tolist()
        columns: dict[str, Any] = {"learner": [" ".join(repr(self.candidates[k]).split()) for k in order]}
        for name in ("estimate", "lower", "upper"):
            columns[name] = [getattr(self.certificates[k], name) for k in order]
        return Table.of("index", order, columns)

    def _title(self) -> str:
        first = self.certificates[0]
        count = len(self.candidates)
        return f"Certified best of {count} learners, {first.loss_name} loss (method: {first.method})"

    def _body(self) -> list[str]:
        covers = text.wrapped(f"It covers .model: {self.covers}. All these intervals hold at once:")
        return [*text.table([self._limits_row()]), covers, *self.table.lines(_ROWS_PRINTED)]


CANDIDATE_FAILED = Kind(
    "some-failed",
    "Some candidates failed, and were passed over",
    "Their own certificates say why.",
    fails=False,
)


class _Sample:
    """Several learners on one sample in one order, to be certified singly or as a difference."""

    def __init__(
        self,
        learners: Sequence[Learner],
        X: Any,
        y: Any,
        loss: Any,
        columns: Sequence[Any] | None,
        method: str,
        side: str,
        premises: Premises | None,
        key: Any,
        progress: bool | None,
        **reading: Any,
    ) -> None:
        if method not in METHODS:
            raise ValueError(f"method must be one of {METHODS}; got {method!r}.")
        check_side(side)
        require_premises(method, premises)
        refuse_sampling_weights(
            reading["weights"],
            "A certificate needs a bounded loss, and a weighted loss has no known bound: rows too rare to be "
            "in the sample could carry any weight. Use js.assess",
        )
        self.problems = open_each(learners, X, y, loss, columns, **reading)
        on_host = any(isinstance(learner, HostLearner) for learner in learners)
        if reading["offset"] is not None and (method == "bridge" or on_host):
            raise ValueError(
                'An offset is certified only for a learner in JAX, and not by method="bridge", whose '
                "premises do not bound it."
            )
        self.loss = not_none(self.problems[0].loss)
        limits = self.loss.limits
        if not all(map(math.isfinite, limits)):
            name = text.describe(self.loss)
            example = "js.Loss(fn, range=(0, M), clip=M)" if limits[0] == -math.inf else f"{name}(clip=M)"
            raise ValueError(
                f"A certificate needs a bounded loss, but {name} loss has the range {limits}: rows too rare "
                f"to be in the sample could carry any risk. Cap it with clip=, as in {example}, and choose M "
                "without looking at these rows."
            )
        self.method = method
        self.side = side
        self.premises = premises
        self.progress = progress
        self.key = key_or_fresh(key)
        self.order = Order.of(self.problems[0], self.key)

    def certificate(self, members: Sequence[int], delta: Any) -> Certificate:
        """Of one learner's risk, or of the first's minus the second's."""
        problems = [self.problems[k] for k in members]
        first = problems[0]
        low, high = self.loss.limits
        is_single = len(members) == 1
        # A group's mean loss, or a difference, takes other values too.
        zero_one = type(self.loss) is ZeroOne and (low, high) == (0, 1) and first.grouping is None
        plan = plan_for(self.method, first.units, self.side, zero_one and is_single)
        delta = cast(delta, first.dtype)
        flags = Flags()
        found = []
        for problem in problems:
            flags |= late_class_flags(problem, self.order.first(plan.sizes[0]))
            request = problem, self.order, plan, self.progress
            if self.premises is None:
                found.append(gather(*request))
            else:
                found.append(gather_for_bridge(*request, self.premises, MOMENTS_SHARE * delta / len(members)))
            flags = to_host(found[-1].flags | flags)
        tables = [as_table([own.losses for own in each.scores]) for each in found]
        conclusion = to_host(conclude(tables, [each.distances for each in found], delta, plan))
        if not is_single:
            low, high = low - high, high - low
        interval = _interval(plan.method, conclusion, low, high, delta, self.side, flags)
        basis = Basis.of([each.learner for each in problems], self.loss, first.draw)
        basis = basis.resting_on(stated_range(self.loss) | in_words(self.premises))
        models: list[Any] = [each.models[0] for each in found]
        if conclusion.weights is not None:
            models = [Mixture(e.models, conclusion.weights, _flags=e.models[0]._flags) for e in found]
        certificate = Certificate(
            evolve(interval, _basis=basis),
            models[0] if is_single else tuple(models),
            self.order.first(plan.sizes[-1]),
            unless_failed(flags.ok, conclusion.holdout_width * (high - low), np.nan),
            plan.method,
            first.units,
            plan.sizes[-plan.covered :],
            first.unit,
            tuple(text.describe(each.learner) for each in problems),
            text.describe(self.loss),
            storable(self.key),
            _flags=interval._flags,
        )
        return first.named(to_host(certificate), *problems[1:])


def _interval(
    name: str, conclusion: Conclusion, low: float, high: float, delta: Array, side: str, flags: Flags
) -> Interval:
    # In this form 0 and 1 give the range's ends exactly.
    limits = Limits(*(low * (1 - each) + high * each for each in conclusion.limits))
    terms = {"sampling": width_of(limits, side) / (2 if side == "both" else 1)}
    if conclusion.pad is not None:
        terms["bridge"] = (high - low) * conclusion.pad
        terms["sampling"] -= terms["bridge"]
    return make_interval(
        name,
        estimate=unless_failed(flags.ok, limits.estimate, np.nan),
        terms=terms,
        delta=delta,
        guarantee="proved",
        loss_range=(low, high),
        flags=flags,
        side=side,
        limits=limits[1:],
    )


@proved_entry_point
def certify(
    learner: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    delta: float = 0.05,
    method: str = "ladder",
    side: str = "both",
    premises: Premises | None = None,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Certificate:
    """A proved interval on the true risk of the model that it returns, as `.model`.

    Rows, or `groups`, must be independent draws from one distribution, and the loss must be bounded.

    Args:
        method: "ladder" and "holdout" cover a fit to 80% of the rows, and "progressive" a predictor that
            draws one of eight smaller fits; they assume nothing of the learner. "bridge" covers the fit to
            all rows, for a linear model and a Lipschitz loss.
        side: "upper" or "lower" spends all of `delta` on that limit.
        premises: for the bridge, `js.bounds.Premises(x_range=(low, high))`.
        weights: only frequencies, as `js.Weights(counts, kind="frequency")`.
        classes: a classifier's labels. Without them, the first model's rows must hold every class.
        key: a random JAX key or integer, which shuffles the rows. By default a fresh one is drawn, and
            `key=cert.key` repeats the call. Inside jit, vmap or grad it must be given.

    The other arguments are those of `assess`. Trying several keys, methods or learners and keeping the best
    interval voids it: use `certify_best`, or certify `Tuned(learner)`.

    >>> X, y = js.datasets.penguins()
    >>> cert = js.certify(js.Ridge(), X, y, loss=js.losses.Absolute(clip=1000), key=0)
    >>> print(cert.guarantee, cert.covers)
    proved Ridge fitted on a random 266 of the 333 rows; not a fit to all of them
    >>> cert.model.predict(X[:2]).shape
    (2,)
    """
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    sample = _Sample([learner], X, y, loss, None, method, side, premises, key, progress, **data)
    return sample.certificate([0], delta)


@proved_entry_point
def certify_difference(
    first: Learner,
    second: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    delta: float = 0.05,
    method: str = "ladder",
    side: str = "both",
    columns: tuple[Any, Any] = (None, None),
    premises: Premises | None = None,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> Certificate:
    """A proved interval on risk(first) − risk(second), both fitted on the same rows. `.model` is the pair.

    `columns` is as in `compare`, and the other arguments are those of `certify`.

    >>> X, y = js.datasets.penguins()
    >>> loss = js.losses.Absolute(clip=1000)
    >>> print(js.certify_difference(js.Ridge(), js.Ridge(1e9), X, y, loss=loss, key=0).upper < 0)
    True
    """
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    sample = _Sample([first, second], X, y, loss, columns, method, side, premises, key, progress, **data)
    return sample.certificate([0, 1], delta)


@proved_entry_point
def certify_best(
    learners: Learner | Sequence[Learner],
    X: Any,
    y: Any = None,
    *,
    loss: Any,
    grid: Mapping[str, Any] | None = None,
    delta: float = 0.05,
    method: str = "ladder",
    side: str = "both",
    columns: Sequence[Any] | None = None,
    premises: Premises | None = None,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    progress: bool | None = None,
) -> CertifiedChoice:
    """Choose the learner of least upper limit, with a proved interval that holds after the choice.

    Each candidate is certified at an equal share of `delta`. With `side="lower"` the least estimate wins.
    `learners`, `grid` and `columns` are as in `select`, and the other arguments are those of `certify`.

    >>> X, y = js.datasets.penguins()
    >>> loss = js.losses.Absolute(clip=1000)
    >>> js.certify_best(js.Ridge(), X, y, loss=loss, grid={"alpha": [1, 1e9]}, key=0).learner
    Ridge(alpha=1.0, intercept=True)
    """
    candidates = _candidates(learners, grid)
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    sample = _Sample(candidates, X, y, loss, columns, method, side, premises, key, progress, **data)
    # A traced delta of 1 or more must still be flagged.
    share = namespace(delta).where(delta < 1, delta / len(candidates), delta)[()]
    each = tuple(sample.certificate([k], share) for k in range(len(candidates)))
    intervals = [evolve(certificate.interval, _flags=Flags()) for certificate in each]
    xp = namespace(intervals)
    stacked = jax.tree.map(lambda *values: xp.stack(values), *intervals)
    ok = xp.stack([c.ok for c in each])
    index = xp.argmin(xp.where(ok, stacked.estimate if side == "lower" else stacked.upper, np.inf))
    flags = Flags().add(CANDIDATE_FAILED, ok.any() & ~ok.all())
    for k, certificate in enumerate(each):
        flags |= certificate._flags.where(index == k)
    interval = evolve(take(stacked, index), delta=cast(delta, sample.problems[0].dtype), _flags=flags)
    return CertifiedChoice(*to_host((interval, index)), each, tuple(candidates), _flags=flags)
