"""One metric of several learners: their difference, and their errors together."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxstab._core.numerics import held, incomplete_beta, namespace, safe_divide, safe_sqrt, unless_failed
from jaxstab._core.pytree import Array
from jaxstab._data.problem import Problem
from jaxstab._inference.approximate import default_interval, p_value_of_less, standard_error
from jaxstab._inference.each import for_each
from jaxstab._inference.metrics.limits import quantile
from jaxstab._inference.metrics.measuring import Entrant, measure_metrics
from jaxstab._inference.metrics.spread import Spread
from jaxstab._inference.simultaneous import Errors, simultaneous
from jaxstab._refits.job import Options
from jaxstab._refits.readings import Reading
from jaxstab._refits.stack import family_of
from jaxstab._refits.units import Shares
from jaxstab._results.interval import Interval
from jaxstab._results.moments import Stability
from jaxstab._runtime.compilation import summary
from jaxstab._runtime.precision import cast
from jaxstab._workflows.evaluation import task
from jaxstab.metrics._metric import Linear, Metric


class Joint(NamedTuple):
    """`reading` is the first learner's; all count the same classes."""

    metric: Metric
    spread: Spread
    reading: Reading


def measure_several(
    problems: Sequence[Problem],
    together: Sequence[Any],
    metric: Metric,
    setting: tuple[Any, Any],
    pairs: Any,
    key: Any,
    options: Options,
) -> Joint:
    """`together` holds each problem's stacked learners, or None. `setting` is `(positive, threshold)`."""
    metric, readings = cast(metric, problems[0].dtype), [task.reading_of(each, *setting) for each in problems]
    if setting[1] is not None and len({reading.output == "margin" for reading in readings}) > 1:
        raise ValueError("One threshold cannot serve both a margin and a probability. Leave threshold out.")
    needs = [task.needs_of(each, [metric], reading) for each, reading in zip(problems, readings, strict=True)]
    if len({problem.learner.classes for problem in problems}) > 1:
        raise ValueError("The learners must all predict values, or all have the same classes in one order.")
    entrants = [
        Entrant(family_of(task.with_carrier(problem, [metric], reading), learners, options), reading, own)
        for problem, learners, reading, own in zip(problems, together, readings, needs, strict=True)
    ]
    measured = measure_metrics(entrants, Shares.of(problems[0]), problems[0].y, pairs, key, options)
    return Joint(metric, measured.spreads[0], readings[0])


def _tail(square: Array, trials: Any) -> Array:
    """The chance that Student's t exceeds the root of `square`."""
    xp = namespace(square, trials)
    dof = held(xp.maximum(xp.asarray(trials, square.dtype) - 1, 2))
    inside = xp.where(square > 0, square, 1)
    return xp.where(square > 0, incomplete_beta(dof / 2, 0.5, dof / (dof + inside)) / 2, 0.5)


@summary
def difference(joint: Joint, delta: Array) -> tuple[Interval, Stability, Array, Array]:
    """Of the first's less the second's: the interval, the stability, the p-value and both estimates."""
    (metric, spread, reading), xp = joint, namespace(joint.spread)
    first, second = (metric._linear(spread.member(k), reading) for k in (0, 1))
    estimate, span = first.estimate - second.estimate, metric._range[1] - metric._range[0]
    direction = xp.concatenate([first.direction, -second.direction])
    s = spread.along(direction, xp.nan_to_num(estimate), (-span, span), difference=True)
    if first.trials is None or second.trials is None:
        found, less = default_interval(s, delta), p_value_of_less(s)
        limits = found.lower, found.upper
    else:
        error = safe_sqrt(standard_error(s) ** 2 + first.unseen + second.unseen)
        trials = xp.minimum(first.trials, second.trials)
        reach, tail = quantile(delta, trials) * error, _tail(safe_divide(estimate, error) ** 2, trials)
        limits, less = (estimate - reach, estimate + reach), xp.where(estimate < 0, tail, 1 - tail)
    interval = metric._finish(estimate, limits, s, delta)
    p_value = unless_failed(
        interval.ok & ~xp.isnan(estimate), 1 - less if metric.higher_is_better else less, np.nan
    )
    failed = xp.stack([~xp.isfinite(spread.member(k).values).all() for k in (0, 1)])
    return interval, s, p_value, xp.where(failed, np.nan, xp.stack([first.estimate, second.estimate]))


def _linearised(learner: Array, joint: Joint) -> tuple[Linear, Stability]:
    own = joint.spread.member(learner)
    linear = joint.metric._linear(own, joint.reading)
    s = own.along(linear.direction)
    return linear._replace(unseen=namespace(s).asarray(linear.unseen, s.losses.dtype)), s


def _interval_of(learner: Array, delta: Array, joint: Joint) -> Interval:
    return joint.metric._interval(joint.spread.member(learner), joint.reading, delta)


class Ranked(NamedTuple):
    """For each candidate, in the caller's order. `costs` are least for the best, and inf if it failed."""

    costs: Array
    errors: Array | None
    intervals: Interval
    contenders: Array
    each_delta: Array


def ranked(joint: Joint, order: Array, delta: Array) -> Ranked:
    """Intervals that hold for all at once."""
    spread, xp, count = joint.spread, namespace(joint.spread), len(order)
    linear, s = for_each(_linearised, (order,), joint)
    ok = xp.broadcast_to(s.ok, order.shape) & ~xp.isnan(linear.estimate)
    costs = xp.where(ok, -linear.estimate if joint.metric.higher_is_better else linear.estimate, np.inf)
    linear, s, cross = held((linear, s, spread.cross.reshape(count, -1, *linear.direction.shape)))
    sets = spread.plan.folds or (s._size if s.weights is None else s._size[0])
    both = ok[:, None] & ok[None]
    cross = xp.einsum("ak,akbl,bl->ab", linear.direction, cross[order][:, :, order], linear.direction)
    cross = xp.where(both, cross / (sets * (sets - 1) / 2), 0) + xp.diag(xp.where(ok, linear.unseen, 0))
    terms, influence = (xp.where(ok[:, None], each, 0) for each in (s._terms, s.influence))
    errors = Errors.of(terms, influence, cross, spread.plan.folds)
    trials = spread.size if linear.trials is None else xp.median(linear.trials)
    each_delta, contenders = simultaneous(
        held(costs), errors, xp.maximum(xp.asarray(trials, delta.dtype), 3), delta
    )
    intervals = for_each(_interval_of, (order,), each_delta, joint)
    return Ranked(costs, for_each(standard_error, (s,)), intervals, contenders, each_delta)
