"""`compare`: a paired interval on the difference of two learners' risks."""

from typing import Any

import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt, unless_failed, weighted_mean
from jaxstab._core.pytree import Array, evolve
from jaxstab._data.problem import open_each
from jaxstab._engine.candidates import candidate_of
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options
from jaxstab._engine.stack import Difference, Family
from jaxstab._results import text
from jaxstab._results.moments import DEFAULT_ORDERS, Stability, check_orders
from jaxstab._risk.approximate import default_interval, p_value_of_less, standard_error, student_p_value
from jaxstab._risk.assess import Estimate
from jaxstab._risk.stability import NEAR_ROUNDING, describe, measure
from jaxstab._runtime.compilation import numpy_or_jit
from jaxstab._runtime.precision import cast
from jaxstab.metrics._means import Metric, Risk
from jaxstab.metrics._measure import measure_metrics
from jaxstab.metrics._moments import JointMoments, quantile
from jaxstab.metrics._names import loss_or_metric, suited


class Comparison(Estimate):
    """`estimate`, `lower` and `upper` are for risk(first) − risk(second), so negative favours the first.

    `p_value` is one-sided: it is small when the first learner has the lower risk. `estimates` holds each
    learner's own held-out estimate. With a metric they are for its difference, and `p_value` is small
    when the first is better; `stability` is then that of its linear approximation, with no moments.
    """

    p_value: Array
    estimates: Array
    names: tuple[str, str] = ("", "")
    loss_name: str = ""
    metric_name: str = ""
    higher_is_better: bool | None = False

    _learners = 2

    @property
    def _better(self) -> str:
        return f"the {'higher' if self.higher_is_better else 'lower'} {self.metric_name or 'risk'}"

    @property
    def verdict(self) -> str:
        """What the interval says, in words."""
        if np.ndim(self.estimate):
            raise ValueError("A batch of comparisons has no one verdict; read lower and upper.")
        if not self.ok:
            return "No verdict: the comparison failed."
        if self.lower <= 0 <= self.upper:
            return "The data cannot tell the two apart."
        place = "first" if (self.upper < 0) != bool(self.higher_is_better) else "second"
        return f"The {place} has {self._better}."

    def _lines(self) -> list[str]:
        loss = "" if self.metric_name else f", {self.loss_name} loss"
        lines = [
            f"{self.metric_name or 'Risk'} of {self.names[0]} (first) minus {self.names[1]} (second){loss} "
            f"({self._sample_line()})"
        ]
        if self.ok:
            width = self.upper - self.lower
            first, second = (text.number(estimate, width) for estimate in self.estimates)
            label = "held-out estimate" if self.metric_name else self._estimate_name
            limits = text.limits(self.lower, self.upper)
            rows = [
                (label, text.number(self.estimate, width), f"{first} minus {second}"),
                (f"{text.level(self.delta)} interval", limits, text.claim(self.interval)),
                ("one-sided p-value", f"{self.p_value:.2g}", f"small if the first has {self._better}"),
            ]
            lines += text.table(rows)
        for place, name, estimate in zip(("first", "second"), self.names, self.estimates, strict=True):
            if np.isnan(estimate) and not self.ok:
                lines.append(f"  A refit of {name} ({place}) failed.")
        return [*lines, *self._surviving_estimate(), f"  {self.verdict}"]


@numpy_or_jit
def _conclude(s: Stability, delta: Array, first: Array, second: Array) -> Comparison:
    interval = default_interval(s, delta)
    p_value = unless_failed(interval.ok, p_value_of_less(s), np.nan)
    estimates = namespace(first).stack([weighted_mean(first, s.weights), weighted_mean(second, s.weights)])
    return Comparison(interval, s, p_value, estimates, _flags=interval._flags.without((NEAR_ROUNDING,)))


@numpy_or_jit
def compare_metric(metric: Metric, joint: JointMoments, delta: Array) -> Comparison:
    xp = namespace(joint)
    members = [joint.member(k) for k in (0, 1)]
    first, second = map(metric._linear, members)
    estimate = first.estimate - second.estimate
    low, high = metric.loss.limits if isinstance(metric, Risk) else metric._range
    zero_one = isinstance(metric, Risk) and metric._is_zero_one(joint)
    direction = xp.concatenate([first.direction, -second.direction])
    span = (low - high, high - low)
    s = joint.along(direction, xp.nan_to_num(estimate), span, zero_one=zero_one, difference=True)
    if first.trials is None or second.trials is None:
        found = default_interval(s, delta)
        limits = found.lower, found.upper
        less = p_value_of_less(s)
    else:
        error = safe_sqrt(standard_error(s) ** 2 + first.unseen + second.unseen)
        trials = xp.asarray(xp.minimum(first.trials, second.trials), delta.dtype)
        reach = quantile(delta, trials) * error
        limits = estimate - reach, estimate + reach
        less = student_p_value(estimate, safe_divide(estimate, error) ** 2, xp.maximum(trials - 1, 2))
    interval = metric._finish(estimate, limits, s, delta)
    p_value = 1 - less if metric.higher_is_better else less
    p_value = unless_failed(interval.ok & ~xp.isnan(estimate), p_value, np.nan)
    is_finite = xp.stack([xp.isfinite(each.values).all() for each in members])
    return Comparison(
        interval,
        s,
        p_value,
        xp.where(is_finite, xp.stack([first.estimate, second.estimate]), np.nan),
        metric_name=metric._title(joint),
        higher_is_better=metric.higher_is_better,
        _flags=interval._flags,
    )


@entry_point
def compare(
    first: Learner,
    second: Learner,
    X: Any,
    y: Any = None,
    *,
    loss: Any = None,
    metric: Any = None,
    positive: Any = None,
    threshold: float | None = None,
    delta: float = 0.05,
    columns: tuple[Any, Any] = (None, None),
    folds: Any = "auto",
    pairs: Any = "auto",
    orders: Any = DEFAULT_ORDERS,
    groups: Any = None,
    weights: Any = None,
    offset: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> Comparison:
    """An interval on risk(first) − risk(second), from the same refits of both.

    `columns` gives each learner its columns of X, by name, position, slice or mask; None is all of them.
    In place of `loss`, `metric` names one of `evaluate`'s, with its `positive` and `threshold`; the interval
    is then on the first's value less the second's. The other arguments are those of `assess`.

    >>> X, y = js.datasets.penguins()
    >>> js.compare(js.Ridge(), js.Ridge(), X, y, loss=js.losses.Squared(), columns=(None, [0])).verdict
    'The first has the lower risk.'
    """
    loss, metric = loss_or_metric(loss, metric, positive, threshold)
    needs_rows = orders is not DEFAULT_ORDERS
    orders = check_orders(orders)
    options = Options(tile, mesh, progress)
    learners = suited((first, second), [metric], positive)
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    problems = open_each(learners, X, y, loss, columns, **data)
    problems, pairs = leaving_out(problems, folds, pairs, key, needs_rows=needs_rows)
    level = cast(delta, problems[0].dtype)
    if metric is None:
        candidates = [candidate_of(problem, options, pairs) for problem in problems]
        description = describe(problems[0], candidates[0], orders)
        length = description.range[1] - description.range[0]
        description = evolve(description, range=(-length, length), difference=True)
        s = measure(Difference.of(tuple(map(Family, candidates))), description, pairs, key, options)
        result = _conclude(s, level, *(each.losses for each in candidates))
        result = evolve(result, loss_name=text.describe(problems[0].loss))
    else:
        measured = measure_metrics(problems, (None, None), [metric], positive, threshold, pairs, key, options)
        result = compare_metric(metric, measured.moments[0][0], level)
    return evolve(result, names=(text.describe(first), text.describe(second)))
