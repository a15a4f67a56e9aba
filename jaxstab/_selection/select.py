"""`select`: the best of several learners, with intervals that survive the choice."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Learner
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.hyperparameters import has_names
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, Module, evolve, field, is_concrete, is_tracing, take
from jaxstab._data.problem import check_learner_type, columns_of_each, open_each, with_columns
from jaxstab._engine.entry import entry_point
from jaxstab._engine.folds import leaving_out
from jaxstab._engine.job import Options
from jaxstab._engine.stack import (
    Anchors,
    JointSums,
    Stack,
    choose_anchors,
    family_of,
    for_each,
    stacked,
    sum_jointly,
)
from jaxstab._results import text
from jaxstab._results.interval import BAD_DELTA, Interval
from jaxstab._results.moments import Pairs, Refitted, Stability
from jaxstab._risk.approximate import default_interval, degrees_of_freedom, standard_error
from jaxstab._risk.stability import NEAR_ROUNDING, Description, describe, plan_pairs, summarize
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast, to_host
from jaxstab._selection.simultaneous import (
    Errors,
    metric_errors,
    pairs_in_sample,
    simultaneous,
    simultaneous_through_anchors,
)
from jaxstab.metrics._means import Metric
from jaxstab.metrics._measure import measure_metrics
from jaxstab.metrics._moments import JointMoments
from jaxstab.metrics._names import loss_or_metric, suited

# Hyperparameters whose names tell which way the fit gets simpler.
_LARGER = ("alpha", "noise", "lengthscale", "n_neighbors", "min_samples_leaf", "ccp_alpha")
_SMALLER = ("C", "components", "n_components", "count", "degree", "max_depth", "rounds", "n_estimators")


def _settings(node: Any, path: str = "") -> dict[str, Any]:
    """All that a learner holds, by dotted name."""
    if isinstance(node, Module):
        parts = {name: getattr(node, name) for name in node._field_names if name != "classes"}
    elif isinstance(node, tuple):
        parts = {str(k): part for k, part in enumerate(node)}
    elif hasattr(node, "get_params") and not isinstance(node, type):
        parts = {k.replace("__", "."): v for k, v in node.get_params().items() if np.isscalar(v) or v is None}
    else:
        return {path: node}
    found = {f"{path}.type": type(node)}
    for name, part in parts.items():
        found |= _settings(part, f"{path}.{name}")
    return found


def _direction(name: str, setting: dict[str, Any]) -> int:
    """1 if a larger value is simpler, −1 if a smaller one is, and 0 if the name does not tell."""
    owner, _, last = name.rpartition(".")
    if last == "k":  # neighbours in a learner, and columns kept in a scikit-learn transform
        return 1 if issubclass(setting.get(f"{owner}.type", object), Learner) else -1
    return (last in _LARGER) - (last in _SMALLER)


def varied_setting(candidates: Sequence[Learner]) -> tuple[str, np.ndarray] | None:
    """The name and values of the one number in which the candidates differ, if there is one. None is inf."""
    settings = [_settings(each) for each in candidates]
    if any(setting.keys() != settings[0].keys() for setting in settings):
        return None
    if not is_concrete(candidates):
        raise ValueError(
            'rule="one-se" orders the candidates by their hyperparameters, so none may be traced.'
        )
    varied = [k for k, first in settings[0].items() if any(not np.array_equal(s[k], first) for s in settings)]
    if len(varied) != 1:
        return None
    values = [np.asarray(np.inf if each[varied[0]] is None else each[varied[0]]) for each in settings]
    if any(value.ndim or value.dtype.kind not in "iuf" for value in values):
        return None
    return varied[0], np.array(values, float)


def complexities(candidates: Sequence[Learner]) -> tuple[np.ndarray, str]:
    """The candidates' ranks from the simplest, and that order in words: the list's, unless a name tells."""
    if varied := varied_setting(candidates):
        name, values = varied
        name = name.replace(".alpha.others", ".alpha")
        if sign := _direction(name, _settings(candidates[0])):
            ranks = np.argsort(np.argsort(-sign * values, kind="stable")).astype(np.int32)
            return ranks, f"{'largest' if sign > 0 else 'smallest'} {name.rpartition('.')[2]}"
    return np.arange(len(candidates), dtype=np.int32), "first listed"


SOME_FAILED = Kind(
    "candidate-failed",
    "Some candidates failed; they are ranked last, with infinite limits, and cannot be ruled out",
    "See result.table, and call js.assess on one for the cause.",
    fails=False,
)
_ROWS_PRINTED = 8


class Selection(Refitted):
    """`index`, `learner`, `estimate`, `lower` and `upper` are the winner's.

    `estimates`, `lowers` and `uppers` follow the order of `candidates`, and all those intervals hold at once.
    `contenders` marks the candidates that cannot be told from the best. `candidate_delta` is the δ that each
    interval was given.
    """

    index: Array
    estimates: Array
    lowers: Array
    uppers: Array
    contenders: Array
    delta: Array
    candidate_delta: Array
    pairs: Pairs
    candidates: tuple[Learner, ...] = field(static=False, default=())
    guarantee: str = "approximate"
    unit: str = "row"
    loss_name: str = ""
    metric_name: str = ""
    higher_is_better: bool = False
    # Under the one-standard-error rule: which candidate counted as simplest, in words.
    simplest: str = ""

    _brief = ("index", "lower", "upper")

    @property
    def _learners(self) -> int:
        return len(self.candidates)

    def _winners(self, values: Array) -> Array:
        xp = namespace(values, self.index)
        return xp.take_along_axis(values, xp.asarray(self.index)[..., None], axis=-1)[..., 0][()]

    @property
    def estimate(self) -> Array:
        """The winner's held-out estimate, which the choice has made optimistic."""
        return self._winners(self.estimates)

    @property
    def lower(self) -> Array:
        """The winner's lower limit, which allows for its having been chosen."""
        return self._winners(self.lowers)

    @property
    def upper(self) -> Array:
        """The winner's upper limit, which allows for its having been chosen."""
        return self._winners(self.uppers)

    @property
    def learner(self) -> Learner:
        """The winner."""
        if is_concrete(self.index) and np.ndim(self.index) == 0:
            return self.candidates[int(self.index)]
        if np.ndim(self.index) or len({_structure(candidate) for candidate in self.candidates}) > 1:
            raise TypeError("Here the winner is no single learner of known structure. Use result.index.")
        return take(stacked(self.candidates, jnp), self.index)

    @property
    def table(self) -> text.Table:
        """The candidates, best first."""
        order = np.argsort(-self.estimates if self.higher_is_better else self.estimates, kind="stable")
        columns = {
            "learner": tuple(" ".join(repr(self.candidates[k]).split()) for k in order),
            "estimate": self.estimates[order],
            "lower": self.lowers[order],
            "upper": self.uppers[order],
            "contender": self.contenders[order],
        }
        return text.Table.of("index", order.tolist(), columns)

    def _lines(self) -> list[str]:
        per_group = "; risk is per group" if self.unit == "group" else ""
        count = len(self.candidates)
        lines = [
            f"Best of {count} learners, {self.metric_name or self.loss_name + ' loss'} "
            f"({self.pairs.n:,} {self.unit}s, {self._effort}{per_group})"
        ]
        if not self.ok:
            return lines
        limits = text.limits(self.lower, self.upper)
        lines.append(f"  {self.learner!r}: true {self.metric_name or 'risk'} in {limits}")
        if self.simplest:
            lines.append(f"  It is the simplest ({self.simplest}) within one standard error of the best.")
        lines.append(
            f"  All intervals hold at once at {text.level(self.delta)} ({self.guarantee}). "
            f"{self.contenders.sum()} of {count} cannot be told from the best."
        )
        return lines + self.table.lines(_ROWS_PRINTED)


def _structure(learner: Learner) -> Any:
    leaves, structure = jax.tree.flatten(learner)
    return structure, tuple(map(np.shape, leaves))


def _candidates(learners: Any, grid: Mapping[str, Any] | None) -> list[Learner]:
    if isinstance(learners, Learner) and grid is None:
        lengths = {len(leaf) for leaf in jax.tree.leaves(learners) if np.ndim(leaf)}
        if len(lengths) != 1 or has_names(learners):
            raise ValueError(
                'select needs a list of learners, or one with a grid: grid={"alpha": [0.1, 1, 10]}.'
            )
        values = learners if not is_concrete(learners) else jax.tree.map(np.asarray, learners)
        return [jax.tree.map(lambda a, k=k: a[k] if np.ndim(a) else a, values) for k in range(*lengths)]
    learners = learners if isinstance(learners, Sequence) else [learners]
    for learner in learners:
        check_learner_type(learner)
    axes = {
        name: np.asarray(v) if isinstance(v, jax.Array) and is_concrete(v) else v
        for name, v in (grid or {}).items()
    }
    points = [dict(zip(axes, point, strict=True)) for point in itertools.product(*axes.values())]
    if not learners or not points:
        raise ValueError("There are no candidates to select from.")
    return [learner.at_grid_point(point) for learner in learners for point in points]


def _joint_pass(
    stack: Stack, plan: Pairs, description: Description, options: Options
) -> tuple[JointSums, Anchors | None]:
    def through_anchors_of(losses: Array) -> tuple[JointSums, Anchors | None]:
        anchored = plan.folds is None and not is_tracing()
        anchors = choose_anchors(losses, description.zero_one) if anchored else None
        return sum_jointly(stack, plan, description.moments, anchors, options), anchors

    sums, anchors = through_anchors_of(stack.losses)
    if anchors is None:
        return sums, anchors
    # An anchor that fails in a pair would leave its neighbours unexplained, and all intervals wide.
    failed = ~np.all(np.isfinite(sums.each.influence), axis=1)
    if failed[anchors.index].any():
        return through_anchors_of(np.where(failed[:, None], np.nan, stack.losses))
    return sums, anchors


class _Choice(NamedTuple):
    """`order` takes the stack's candidates to the caller's. `ranks` are for the one-standard-error rule."""

    delta: Array
    order: Array
    ranks: Array | None


def _chosen(
    s: Stability,
    costs: Array,
    intervals: Interval,
    each_delta: Array,
    contenders: Array,
    plan: Pairs,
    choice: _Choice,
) -> Selection:
    """The least of `costs`; or the first by rank of those within one standard error of it."""
    delta, order, ranks = choice
    costs, intervals = take((costs, intervals), order)
    xp = namespace(costs)
    ok = costs < np.inf
    index = xp.argmin(costs)
    if ranks is not None:
        near = costs <= costs[index] + for_each(standard_error, (s,))[order][index]
        index = xp.where(ok.any(), xp.argmin(xp.where(near & ok, ranks, len(ranks))), index)[()]
    flags = take(intervals._flags, index).without((NEAR_ROUNDING,)).add(SOME_FAILED, ok.any() & ~ok.all())
    return Selection(
        index,
        costs,
        intervals.lower,
        intervals.upper,
        contenders | ~ok,
        delta[()],
        each_delta,
        plan,
        guarantee=intervals.guarantee,
        unit=s.unit,
        _flags=flags.add(BAD_DELTA, ~((delta > 0) & (delta < 1))),
    )


@np.errstate(all="ignore")
def _conclude(
    losses: Array,
    flags: Flags,
    sums: JointSums,
    anchors: Anchors | None,
    plan: Pairs,
    description: Description,
    choice: _Choice,
) -> Selection:
    s = for_each(summarize, (losses, flags, sums.each), plan, description)
    costs = namespace(s).where(s.ok, s.estimate, np.inf)
    n = degrees_of_freedom(evolve(s, weights=description.weights)) + 1
    total = pairs_in_sample(s)
    if anchors is None:
        errors = Errors.of_those(costs < np.inf, s, sums.cross / total)
        each_delta, contenders = simultaneous(costs, errors, n, choice.delta, choice.order)
    else:
        # What is finite of a failed anchor still serves the others.
        terms, influence, cross = (
            np.where(np.isfinite(x), x, 0) for x in (s._terms, s.influence, sums.cross / total)
        )
        errors = Errors.of(terms, influence, cross, None)
        rest = np.where(np.isfinite(sums.cross).all(), sums.remainder, np.inf) / total
        each_delta, contenders = simultaneous_through_anchors(costs, errors, *anchors, rest, n, choice.delta)
        contenders = contenders[choice.order]
    intervals = for_each(default_interval, (s,), each_delta)
    return _chosen(s, costs, intervals, each_delta, contenders, plan, choice)


def _interval_of(learner: Array, metric: Metric, joint: JointMoments, delta: Array) -> Interval:
    return metric._interval(joint.member(learner), delta)


@np.errstate(all="ignore")
def _conclude_metric(metric: Metric, joint: JointMoments, choice: _Choice) -> Selection:
    xp = namespace(joint)
    learners = np.arange(len(choice.order), dtype=np.int32)
    linear, s, errors = metric_errors(metric, joint)
    sign = -1 if metric.higher_is_better else 1
    costs = xp.where(s.ok & ~xp.isnan(linear.estimate), sign * linear.estimate, np.inf)
    trials = joint.size if linear.trials is None else xp.median(linear.trials)
    n = xp.maximum(xp.asarray(trials, costs.dtype), 3)
    each_delta, contenders = simultaneous(costs, errors, n, choice.delta, choice.order)
    intervals = for_each(_interval_of, (learners,), metric, joint, each_delta)
    result = _chosen(s, costs, intervals, each_delta, contenders, joint.plan, choice)
    return evolve(
        result,
        estimates=sign * result.estimates,
        metric_name=metric._title(joint),
        higher_is_better=metric.higher_is_better,
    )


_conclude_metric_traced = cached_jit(_conclude_metric)
_conclude_traced = cached_jit(_conclude)


@entry_point
def select(
    learners: Learner | Sequence[Learner],
    X: Any,
    y: Any = None,
    *,
    loss: Any = None,
    metric: Any = None,
    positive: Any = None,
    threshold: float | None = None,
    rule: str = "best",
    grid: Mapping[str, Any] | None = None,
    delta: float = 0.05,
    columns: Sequence[Any] | None = None,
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
) -> Selection:
    """Choose the learner of least held-out estimate, with intervals that hold for all at once.

    `grid` maps hyperparameter names (such as "alpha" or "kernel.lengthscale") to values, and stands for every
    combination. So does one learner whose hyperparameters are arrays, along their first axis. Candidates that
    differ only in floats share one compilation. `columns` has an entry for each candidate, as in `compare`.
    In place of `loss`, `metric` names one of `evaluate`'s, with its `positive` and `threshold`.

    `rule="one-se"` chooses the simplest candidate within one standard error of the best. If they differ in
    one hyperparameter of a usual name, such as `alpha`, that tells which is simplest; if not, list it first.

    >>> X, y = js.datasets.penguins()
    >>> js.select(js.Ridge(), X, y, loss=js.losses.Squared(), grid={"alpha": [1, 1e4, 1e6]}).learner
    Ridge(alpha=1.0, intercept=True)
    """
    loss, metric = loss_or_metric(loss, metric, positive, threshold)
    if metric is not None and metric.higher_is_better is None:
        raise ValueError(
            f"Neither end of {metric.name} is best, so it cannot rank candidates. For calibration select by "
            '"brier_score" or "log_loss"; for OfMeans set higher_is_better.'
        )
    if rule not in ("best", "one-se"):
        raise ValueError(f'rule must be "best" or "one-se"; got {rule!r}.')
    options = Options(tile, mesh, progress)
    candidates = suited(_candidates(learners, grid), [metric], positive)
    columns = columns_of_each(columns, len(candidates))
    # Candidates of one structure are stacked into a family, which shares a compilation.
    by_structure: dict[Any, list[int]] = {}
    for k, candidate in enumerate(candidates):
        can_stack = not isinstance(candidate, HostLearner) and jax.tree.leaves(candidate)
        name = _structure(candidate) if can_stack and columns[k] is None else k
        by_structure.setdefault(name, []).append(k)
    families = list(by_structure.values())
    firsts, own_columns = ([each[family[0]] for family in families] for each in (candidates, columns))
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    problems = open_each(firsts, X, y, loss, own_columns, **data)
    ranks, simplest = complexities(candidates) if rule == "one-se" else (None, "")

    dtype = problems[0].dtype
    problems, pairs = leaving_out(problems, folds, pairs, key, candidates=list(map(len, families)))
    stacks = []
    for problem, family in zip(problems, families, strict=True):
        learners = [evolve(candidates[k], classes=problem.learner.classes) for k in family]
        learners = with_columns(learners, problem.schema.names, problem.X)
        stacks.append(cast(stacked(learners, namespace(learners)), dtype) if len(family) > 1 else None)
    order = np.argsort(np.concatenate(families)).astype(np.int32)
    choice = _Choice(cast(delta, dtype), order, ranks)
    if metric is None:
        stack = Stack.of(tuple(family_of(*each, options) for each in zip(problems, stacks, strict=True)))
        description = describe(problems[0], stack, (2.0, np.inf))
        plan = plan_pairs(stack, pairs, key)
        sums, anchors = _joint_pass(stack, plan, description, options)
        parts = (stack.losses, stack.flags, sums, anchors, plan, description, choice)
        result = _conclude_traced(*parts) if is_tracing() else _conclude(*to_host(parts))
        result = evolve(result, loss_name=text.describe(problems[0].loss))
    else:
        measured = measure_metrics(problems, stacks, [metric], positive, threshold, pairs, key, options)
        conclude = _conclude_metric_traced if is_tracing() else _conclude_metric
        result = conclude(metric, measured.moments[0][0], choice)
    return evolve(to_host(result), candidates=tuple(candidates), simplest=simplest)
