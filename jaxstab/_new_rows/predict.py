"""`predict_interval` and `predict_set`: where the target of a new row lies, by jackknife+ or CV+."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import Learner, require_class_scores
from jaxstab._contracts.predictions import Outline, require_mean, unpacked
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.keys import storable
from jaxstab._core.numerics import namespace, stop_gradient, tie_width, unless_failed
from jaxstab._core.pytree import Array, PyTree, evolve, is_concrete, is_tracing, not_none, row_count, take
from jaxstab._data.categories import unlisted_columns
from jaxstab._data.groups import deal_blindly, uniform_draws
from jaxstab._data.problem import Problem, open_problem, read_points
from jaxstab._data.survival import ONLY_CONCORDANCE, Survival
from jaxstab._data.weights import as_weights
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import fit_flags, prediction_status, single_flags
from jaxstab._engine.folds import USUAL_FOLDS, check_folds, folds_of, is_auto, require_units, share_of_budget
from jaxstab._engine.job import Options, key_for_all_hosts, require_same_on_all_hosts
from jaxstab._engine.points import PointStatistic, PointValues, in_turns, without_each_unit
from jaxstab._engine.singles import held_out_status, prepare_refits
from jaxstab._new_rows.jackknife import (
    PredictionInterval,
    PredictionSet,
    Votes,
    kept_labels,
    limits,
    nonconformity,
    proved_miss,
    spare,
    working_level,
)
from jaxstab._results import text
from jaxstab._results.interval import BAD_DELTA
from jaxstab._runtime.precision import to_host

TOO_FEW = Kind(
    "vacuous",
    "This sample is too small to rule anything out at this delta",
    "It takes 1/delta − 1 rows, or groups. proved=True takes 2/delta − 1, times the number of any folds.",
    fails=False,
)


def _checked(removed: RowSets, found: Predicted, at: Points) -> tuple[Array, Array, Array]:
    """The predictions on the rows removed and at the points, and the status."""
    held_out, status = held_out_status(removed, found)
    after = found.at(at)
    # A mean is finite just if its terms are, and XLA:CPU's matrix kernels take it fastest.
    means = after.reshape(len(after), -1) @ jnp.full(at.fitted.size, 1 / at.fitted.size, after.dtype)
    return held_out, after, prediction_status(status, means)


class _Residuals(PointStatistic):
    """The predictions at the points, and the absolute residuals of the rows removed."""

    y: Array
    outline: Outline | None

    def __call__(self, removed: RowSets, found: Predicted, at: Points) -> PointValues:
        *predictions, status = _checked(removed, found, at)
        held_out, after = (require_mean(unpacked(self.outline, each)) for each in predictions)
        if after[0, 0].size != self.y[0].size:
            raise ValueError(
                f"A prediction has shape {after.shape[2:]}, but a row of y has {self.y.shape[1:]}."
            )
        targets = self.y[removed.indices].reshape(held_out.shape)
        # Residuals round up, or a limit that should equal a common value of y could fall just short of it.
        rounding = tie_width(held_out.dtype) * stop_gradient(jnp.maximum(jnp.abs(targets), jnp.abs(held_out)))
        return PointValues(after, status, jnp.abs(targets - held_out) + rounding)


class _Nonconformity(PointStatistic):
    """The score of every label at the points, and of their own for the rows removed.

    The adaptive score needs a uniform share for each row and each point.
    """

    y: Array
    output: str
    classes: int
    row_shares: Array | None
    point_shares: Array | None

    def __call__(self, removed: RowSets, found: Predicted, at: Points) -> PointValues:
        held_out, after, status = _checked(removed, found, at)
        score = jax.vmap(
            lambda prediction, share: nonconformity(prediction, self.output, self.classes, share)
        )
        own = jax.vmap(score)(held_out, take(self.row_shares, removed.indices))
        own = jnp.take_along_axis(own, self.y[removed.indices][..., None], axis=-1)[..., 0]
        return PointValues(jax.vmap(score, (0, None))(after, self.point_shares), status, own)


class _Request(NamedTuple):
    delta: Any
    proved: bool
    whole_groups: bool
    options: Options


def _request(
    delta: Any, proved: Any, whole_groups: Any, groups: Any, weights: Any, options: Options
) -> _Request:
    for name, value in (("proved", proved), ("whole_groups", whole_groups)):
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False; got {value!r}.")
    if whole_groups and groups is None:
        raise ValueError("whole_groups=True covers all rows of a new group, so it needs groups=.")
    if weights is not None and not_none(as_weights(weights)).kind != "frequency":
        raise ValueError(
            "Sampling weights stand for another population than the rows', but jackknife+ covers only new "
            "rows that are drawn like the old. Leave them out; if they count repeated draws, pass "
            'js.Weights(counts, kind="frequency").'
        )
    return _Request(delta, bool(proved), bool(whole_groups), options)


def _with_folds(
    problem: Problem, folds: Any, key: Any, request: _Request, shares: int = 0
) -> tuple[Problem, Any, Array]:
    """The problem with its folds, if any; the key, if one is needed; and so many uniform `shares`."""
    check_folds(folds, 2)
    n = problem.units
    if is_auto(folds):
        # Folds need a key, and a proof from them needs more rows.
        can_fold = key is not None or not is_tracing()
        if request.proved:
            can_fold = can_fold and is_concrete(request.delta) and n * request.delta >= 2 * USUAL_FOLDS
        folds = USUAL_FOLDS if can_fold and share_of_budget(problem) > 1 else None
    dealt = n if isinstance(folds, int | np.integer) else 0
    key = key_for_all_hosts(request.options.mesh, key) if dealt or shares else None
    draws = uniform_draws(key, dealt + shares)
    if dealt:
        require_units(problem, folds)
        problem = evolve(problem, folds=deal_blindly(int(folds), draws[:n], problem.grouping))
    elif folds is not None:
        problem = evolve(problem, folds=folds_of(problem, folds, None, 2))
    return problem, key, draws[dealt:].astype(problem.dtype)


def _premises(problem: Problem, folds: Any, classes_stated: bool) -> tuple[str, ...]:
    """What the theorem needs where a refit knows something of the rows that it lacks."""
    premises = []
    if not (folds is None or isinstance(folds, str | int | np.integer)):
        premises.append("the folds were drawn without looking at the rows (use folds=10 for a proof)")
    if not (classes_stated or isinstance(problem.learner.classes[0], bool)):
        premises.append("the population has no class that this sample lacks (state classes= for a proof)")
    if unlisted_columns(problem):
        premises.append("the population has no category that this sample lacks (list them in OneHot)")
    if "rows" in problem.metadata:
        premises.append("the learner's draws for a row, such as minibatches, ignore the row's position")
    return tuple(premises)


def _jackknife(
    problem: Problem,
    premises: tuple[str, ...],
    points: PyTree,
    flags: Flags,
    request: _Request,
    statistic: Callable[[slice], PointStatistic],
    conclude: Callable[..., PyTree],
) -> tuple[PyTree, Array, dict[str, Any]]:
    """What `conclude` finds for each point, the full fit's predictions, and the fields of a `Prediction`."""
    delta, grouping, n, learner = request.delta, problem.grouping, row_count(problem.X), problem.learner
    require_same_on_all_hosts(request.options.mesh, points)
    folds = None if problem.folds is None else problem.folds.count
    level = working_level(delta, problem.units, folds) if request.proved else delta
    beyond = spare(stop_gradient(level), problem.units)
    votes = Votes.of(grouping, problem.folds, request.whole_groups)
    prepared = prepare_refits(problem, request.options)
    flags = to_host(flags | prepared.flags)
    found = []
    outputs = problem.y[0].size if learner.classes is None else len(learner.classes)
    for turn, part in in_turns(prepared, points, held=n * outputs):
        (table, status, own), at = without_each_unit(prepared, part, statistic(turn), request.options)
        require_class_scores(learner, at.fitted.shape[1:])
        if request.whole_groups:
            own = not_none(grouping).reduce(not_none(own), "max", initial=-np.inf)
        if problem.folds is not None:
            status = status[problem.folds.of_unit]
        flags |= fit_flags(at.status).where(flags.ok)
        flags |= single_flags(status).where(flags.ok)
        with np.errstate(all="ignore"):
            found.append((conclude(table, own, votes, beyond), at.fitted))
    xp = namespace(found, delta)
    flags = flags.add(BAD_DELTA, xp.logical_not((delta > 0) & (delta < 1))).add(TOO_FEW, beyond < 0)
    strongest = "assumed" if premises else "proved"
    fields = {
        "delta": xp.asarray(delta)[()],
        "proved_coverage": xp.maximum(1 - proved_miss(level, problem.units, folds), 0),
        "folds": folds,
        "guarantee": strongest if request.proved else "approximate",
        "premises": premises,
        "n": problem.units,
        "unit": problem.unit,
        "whole_groups": request.whole_groups,
        "learner_name": text.describe(learner),
        "_flags": flags,
    }
    concluded, fitted = jax.tree.map(lambda *turns: xp.concatenate(turns), *found)
    return concluded, fitted, fields


@entry_point
def predict_interval(
    learner: Learner,
    X: Any,
    y: Any,
    X_new: Any,
    *,
    delta: float = 0.05,
    proved: bool = False,
    folds: Any = "auto",
    groups: Any = None,
    whole_groups: bool = False,
    weights: Any = None,
    offset: Any = None,
    offset_new: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> PredictionInterval:
    """An interval for the y of each new row, by jackknife+, with no data held out.

    For any learner it covers with a probability of at least `1 − 2·delta`, and usually of `1 − delta`.
    `proved=True` halves delta first. That is an average over samples and over new rows drawn like the old,
    and no promise for this sample or one x. Tuning and scaling must be inside the learner.

    With `folds`, as in `assess`, it is CV+, whose proved coverage is a little lower. They are dealt by `key`:
    by default a fresh one, which the result holds. Inside jit, vmap or grad it must be given.

    With `groups`, it covers a random row of a new group, or with `whole_groups` all its rows at once.
    `weights` must be frequencies, and with `offset` the new rows need `offset_new`. The other
    arguments are those of `stability`.

    >>> band = js.predict_interval(js.Ridge(), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [5], delta=1 / 3)
    >>> band.lower.round(3), band.upper.round(3)
    (array([3.5]), array([6.682]))
    """
    request = _request(delta, proved, whole_groups, groups, weights, Options(tile, mesh, progress))
    problem = open_problem(learner, X, y, groups=groups, dtype=dtype, weights=weights, offset=offset)
    if problem.learner.classes is not None:
        raise TypeError(f"{learner.printed_name} predicts classes. Use js.predict_set.")
    if isinstance(y, Survival):
        raise ValueError(f"A prediction interval {ONLY_CONCORDANCE}")
    if not hasattr(problem.y, "shape"):
        raise ValueError("predict_interval needs y as one array, of the values that the learner predicts.")
    points, flags = read_points(problem, X_new, offset_new, "new")
    premises = _premises(problem, folds, classes_stated=True)
    problem, key, _ = _with_folds(problem, folds, key, request)
    (lower, upper), fitted, fields = _jackknife(
        problem, premises, points, flags, request, lambda _: _Residuals(problem.y, problem.outline), limits
    )
    ok = fields["_flags"].ok
    return PredictionInterval(
        lower=unless_failed(ok, lower, -np.inf),
        upper=unless_failed(ok, upper, np.inf),
        prediction=unless_failed(ok, require_mean(unpacked(problem.outline, fitted)), np.nan),
        key=storable(key),
        **fields,
    )


@entry_point
def predict_set(
    learner: Learner,
    X: Any,
    y: Any,
    X_new: Any,
    *,
    delta: float = 0.05,
    proved: bool = False,
    adaptive: bool = False,
    folds: Any = "auto",
    groups: Any = None,
    whole_groups: bool = False,
    weights: Any = None,
    offset: Any = None,
    offset_new: Any = None,
    classes: Any = None,
    key: Any = None,
    dtype: Any = None,
    tile: int | None = None,
    mesh: Any = None,
    progress: bool | None = None,
) -> PredictionSet:
    """A set of labels for each new row, with the coverage and the arguments of `predict_interval`.

    A label stays unless the refits find it less likely (or its margin lower) than nearly all held-out labels.
    `adaptive=True` scores it by the probability of the likelier labels plus a random share of its own, drawn
    from `key`: sets are then larger, and cover hard rows better. A rare class may be covered far less often.
    Each call needs a key of its own: by default a fresh one is drawn, which the result holds. Inside jit,
    vmap or grad it must be given. Without `classes` or boolean labels, the coverage is only "assumed".

    >>> X, y = [0, 1, 2, 3, 7, 8, 9, 10], list("aaaabbbb")
    >>> js.predict_set(js.KNNClassifier(k=3), X, y, [1, 9], delta=0.2).sets
    [('a',), ('b',)]
    """
    request = _request(delta, proved, whole_groups, groups, weights, Options(tile, mesh, progress))
    problem = open_problem(
        learner, X, y, groups=groups, classes=classes, dtype=dtype, weights=weights, offset=offset
    )
    output, labels = problem.learner.output, problem.learner.classes
    if output == "value":
        raise TypeError(
            f"{learner.printed_name} predicts values, not scores for classes. Use js.predict_interval."
        )
    if adaptive and output == "margin":
        raise ValueError(f"adaptive=True needs probabilities, but {learner.printed_name} gives margins.")
    points, flags = read_points(problem, X_new, offset_new, "new")
    n = row_count(problem.X)
    premises = _premises(problem, folds, classes_stated=classes is not None or learner.classes is not None)
    problem, key, shares = _with_folds(problem, folds, key, request, n + row_count(points) if adaptive else 0)

    def statistic(turn: slice) -> _Nonconformity:
        own, new = (shares[:n], shares[n:][turn]) if adaptive else (None, None)
        return _Nonconformity(problem.y, output, len(labels), own, new)

    kept, _, fields = _jackknife(problem, premises, points, flags, request, statistic, kept_labels)
    contains = kept | ~fields["_flags"].ok
    return PredictionSet(contains=contains, classes=labels, key=storable(key), **fields)
