"""Where the y of a new row lies, by jackknife+ or CV+ (Barber, Candès, Ramdas and Tibshirani, 2021)."""

import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Points, Predicted, RowSets
from jaxstab._contracts.learner import Learner, require_class_scores
from jaxstab._contracts.predictions import Outline, probabilities, require_mean, unpacked
from jaxstab._core.flags import Kind
from jaxstab._core.keys import is_too_wide_to_trace, storable
from jaxstab._core.numerics import expand_to, namespace, stop_gradient, tie_width, unless_failed
from jaxstab._core.pytree import (
    Array,
    Numeric,
    evolve,
    field,
    is_concrete,
    is_tracing,
    not_none,
    row_count,
    take,
)
from jaxstab._data.groups import Folds, Grouping, deal_blindly, uniform_draws
from jaxstab._data.problem import Problem, open_problem, read_points, unlisted_columns
from jaxstab._data.survival import ONLY_CONCORDANCE, Survival
from jaxstab._data.weights import refuse_sampling_weights
from jaxstab._engine.entry import entry_point
from jaxstab._engine.faults import fit_flags, prediction_status, single_flags
from jaxstab._engine.folds import USUAL_FOLDS, check_folds, folds_of, is_auto, require_units, share_of_budget
from jaxstab._engine.job import Options, key_for_all_hosts, require_same_on_all_hosts
from jaxstab._engine.points import PointStatistic, PointValues, in_turns, without_each_unit
from jaxstab._engine.singles import held_out_status, prepare_refits
from jaxstab._results import text
from jaxstab._results.interval import BAD_DELTA
from jaxstab._runtime.precision import to_host
from jaxstab.losses import Log, _margin

TOO_FEW = Kind(
    "vacuous",
    "This sample is too small to rule anything out at this delta",
    "It takes 1/delta − 1 rows, or groups. proved=True takes 2/delta − 1, times the number of any folds.",
    fails=False,
)
_UNWEIGHTED = "Jackknife+ covers new rows drawn like the old, but sampling weights describe other rows"
_CACHED_ENTRIES = 2**17
_ROWS_PRINTED = 8


class Votes(NamedTuple):
    """Vote v belongs to the refit `units[v]` and weighs `weights[v]`. None is a vote for each, of 1."""

    units: Array | None = None
    weights: Array | None = None

    @staticmethod
    def of(grouping: Grouping | None, folds: Folds | None, whole_groups: bool) -> "Votes":
        """Each row votes, and a group's rows share a weight of 1; or each of the `whole_groups` votes."""
        if grouping is None or whole_groups:
            return Votes(None if folds is None else folds.of_unit)
        sets = grouping if folds is None else folds.rows
        return Votes(sets.codes, 1 / grouping.counts[grouping.codes])

    def spread(self, table: Array) -> Array:
        return table if self.units is None else table[self.units]


def tail_weight(delta: Numeric, n: int) -> Numeric:
    """The most weight that may lie beyond a limit; below 0, there is none. The new point weighs 1 too."""
    # A product that should be whole must not fall short by rounding.
    slack = 1e-11 if is_concrete(delta) else 4 * float(jnp.finfo(jnp.result_type(delta)).eps)
    return delta * (n + 1) * (1 + slack) - 1


def working_level(miss: Numeric, n: int, folds: int | None) -> Numeric:
    """The δ at which to run, for a proved probability of a miss. It inverts `proved_miss`."""
    return miss / 2 if folds is None else (miss / 2 * (n + folds) - folds + 1) / (n + 1)


def proved_miss(level: Numeric, n: int, folds: int | None) -> Numeric:
    """A limit on the probability of a miss at this δ. docs/prediction.md has the proof for folds."""
    return 2 * level if folds is None else 2 * (level * (n + 1) - 1 + folds) / (n + folds)


def _upper_limit(values: Array, weights: Array | None, beyond: Numeric) -> Array:
    """Along the last axis, the least value with a weight of at most `beyond` above it, or inf."""
    xp = namespace(values, beyond)
    last = values.shape[-1] - 1
    if weights is None:
        place = last - xp.clip(beyond, 0, last).astype(np.int32)
        found = (np.partition(values, place) if xp is np else jnp.sort(values))[..., place]
    else:
        order = xp.argsort(-stop_gradient(values))
        reached = xp.cumsum(xp.asarray(weights, float if xp is np else values.dtype)[order], axis=-1)
        place = xp.sum(reached <= xp.asarray(beyond, reached.dtype), axis=-1, keepdims=True)
        chosen = xp.take_along_axis(order, xp.minimum(place, last), axis=-1)
        found = xp.take_along_axis(values, chosen, axis=-1)[..., 0]
    return xp.where(beyond < 0, np.inf, found)


def limits(table: Array, errors: Array, votes: Votes, beyond: Numeric) -> tuple[Array, Array]:
    """The limits, from the refits' predictions (refits, points, ...) and each vote's absolute residual."""
    xp = namespace(table, errors, beyond)
    lower, upper = [], []
    errors = xp.moveaxis(errors[:, None], 0, -1)
    # NumPy takes a few points at a time, which stay in cache while they are turned and ordered.
    step = max(1, _CACHED_ENTRIES // errors.size) if xp is np else table.shape[1]
    for start in range(0, table.shape[1], step):
        part = xp.moveaxis(votes.spread(table[:, start : start + step]), 0, -1).copy()
        lower.append(-_upper_limit(errors - part, votes.weights, beyond))
        upper.append(_upper_limit(part + errors, votes.weights, beyond))
    return xp.concatenate(lower), xp.concatenate(upper)


def kept_labels(table: Array, scores: Array, votes: Votes, beyond: Numeric) -> Array:
    """The sets, from scores (refits, points, classes) and each vote's own. Near ties keep a label."""
    xp = namespace(table, scores, beyond)
    table = votes.spread(table)
    conforms = expand_to(scores + tie_width(scores.dtype) * (1 + xp.abs(scores)), table) >= table
    weights = xp.asarray(np.ones(len(table)) if votes.weights is None else votes.weights, float)
    return xp.tensordot(weights, conforms.astype(weights.dtype), 1) > xp.asarray(beyond, float)


def nonconformity(prediction: Array, output: str, classes: int, share: Array | None) -> Array:
    """Each label's nonconformity score for one row: the less likely, or the further behind, the higher.

    With a uniform `share`, the probability of the likelier labels plus that share of its own (Romano, Sesia
    and Candès, 2020).
    """
    if share is not None:
        p = probabilities(prediction, output)
        return jnp.sum(jnp.where(p[None] > p[:, None], p[None], 0), axis=1) + share * p
    if output == "probabilities":
        return 1 - probabilities(prediction, output)
    # The log loss is in the order of one less the probability, which would round to 1.
    score = Log(output=output) if output == "logits" else lambda scores, label: -_margin(scores, label)
    return jax.vmap(lambda label: score(prediction, label).reshape(()))(jnp.arange(classes, dtype=jnp.int32))


class Prediction(text.Report):
    """Intervals or sets that cover a share `1 − delta` of new rows, on average over samples and rows.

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

    def _described(self, what: str, table: text.Table) -> list[str]:
        covered = "a new row" if self.unit == "row" else "a random row of a new group"
        if self.whole_groups:
            covered = "all rows of a new group at once"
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
    def table(self) -> text.Table:
        """A line for each new row, by position."""
        columns: dict[str, Array] = {}
        for name in ("prediction", "lower", "upper"):
            values = getattr(self, name).reshape(len(self.lower), -1).T
            columns |= {name if len(values) == 1 else f"{name} {k}": each for k, each in enumerate(values)}
        return text.Table.of("row", range(len(self.lower)), columns)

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
    def table(self) -> text.Table:
        """A line for each new row, by position."""
        return text.Table.of("row", range(len(self.contains)), {"set": self.sets})

    def _lines(self) -> list[str]:
        return self._described("sets", self.table)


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
    """The score of every label at the points, and of their own for the rows removed."""

    y: Array
    output: str
    classes: int
    # Uniform numbers, for the adaptive score.
    row_shares: Array | None = None
    point_shares: Array | None = None

    def __call__(self, removed: RowSets, found: Predicted, at: Points) -> PointValues:
        held_out, after, status = _checked(removed, found, at)
        score = jax.vmap(lambda scores, share: nonconformity(scores, self.output, self.classes, share))
        own = jax.vmap(score)(held_out, take(self.row_shares, removed.indices))
        own = jnp.take_along_axis(own, self.y[removed.indices][..., None], axis=-1)[..., 0]
        return PointValues(jax.vmap(score, (0, None))(after, self.point_shares), status, own)


def _premises(problem: Problem, folds: Any) -> tuple[str, ...]:
    """What the theorem needs where a refit knows something of the rows that it lacks."""
    premises = []
    if not isinstance(folds, str | int | np.integer | None):
        premises.append("the folds were drawn without looking at the rows (use folds=10 for a proof)")
    if problem.may_lack_class:
        premises.append("the population has no class that this sample lacks (state classes= for a proof)")
    if unlisted_columns(problem):
        premises.append("the population has no category that this sample lacks (list them in OneHot)")
    if "rows" in problem.metadata:
        premises.append("the learner's draws for a row, such as minibatches, ignore the row's position")
    return tuple(premises)


def _auto_folds(problem: Problem, delta: Any, proved: bool, key: Any) -> int | None:
    # Folds need a key, and a proof from them needs more rows.
    if key is None and is_tracing():
        return None
    if proved and not (is_concrete(delta) and problem.units * delta >= 2 * USUAL_FOLDS):
        return None
    return USUAL_FOLDS if share_of_budget(problem) > 1 else None


def _jackknife(
    problem: Problem,
    new_rows: tuple[Any, Any],
    delta: Any,
    proved: bool,
    folds: Any,
    whole_groups: bool,
    key: Any,
    options: Options,
    adaptive: bool = False,
) -> Any:
    """A `PredictionInterval`, or for a classifier a `PredictionSet`. `new_rows` are X_new and offset_new."""
    learner = problem.learner
    grouping = problem.grouping
    units = problem.units
    n = row_count(problem.X)
    for name, value in (("proved", proved), ("whole_groups", whole_groups)):
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False; got {value!r}.")
    if whole_groups and grouping is None:
        raise ValueError("whole_groups=True covers all rows of a new group, so it needs groups=.")
    points, flags = read_points(problem, *new_rows, "_new")
    require_same_on_all_hosts(options.mesh, points)
    check_folds(folds, 2)
    premises = _premises(problem, folds)

    if is_auto(folds):
        folds = _auto_folds(problem, delta, proved, key)
    dealt = units if isinstance(folds, int | np.integer) else 0
    key = key_for_all_hosts(options.mesh, key) if dealt or adaptive else None
    draws = uniform_draws(key, dealt + n + row_count(points) if adaptive else dealt)
    shares = draws[dealt:].astype(problem.dtype)
    if dealt:
        require_units(problem, folds)
        folds = deal_blindly(int(folds), draws[:dealt], grouping)
    elif folds is not None:
        folds = folds_of(problem, folds, None, 2)
    fold_count = None if folds is None else folds.count
    level = working_level(delta, units, fold_count) if proved else delta
    beyond = tail_weight(stop_gradient(level), units)
    votes = Votes.of(grouping, folds, whole_groups)

    statistic: PointStatistic
    if learner.classes is None:
        width = problem.y[0].size
        statistic = _Residuals(problem.y, problem.outline)
    else:
        width = len(learner.classes)
        statistic = _Nonconformity(problem.y, learner.output, width)
    conclude = limits if learner.classes is None else kept_labels
    prepared = prepare_refits(evolve(problem, folds=folds), options)
    flags = to_host(flags | prepared.flags)
    turns = []
    for turn, part in in_turns(prepared, points, held=n * width):
        if adaptive:
            statistic = evolve(statistic, row_shares=shares[:n], point_shares=shares[n:][turn])
        (table, status, own), at = without_each_unit(prepared, part, statistic, options)
        require_class_scores(learner, at.fitted.shape[1:])
        if whole_groups:
            own = not_none(grouping).reduce(not_none(own), "max", initial=-np.inf)
        flags |= fit_flags(at.status).where(flags.ok)
        flags |= single_flags(status if folds is None else status[folds.of_unit]).where(flags.ok)
        with np.errstate(all="ignore"):
            turns.append((conclude(table, not_none(own), votes, beyond), at.fitted))
    xp = namespace(turns, delta)
    found, fitted = jax.tree.map(lambda *each: xp.concatenate(each), *turns)

    flags = flags.add(BAD_DELTA, xp.logical_not((delta > 0) & (delta < 1))).add(TOO_FEW, beyond < 0)
    strongest = "assumed" if premises else "proved"
    fields: dict[str, Any] = {
        "delta": xp.asarray(delta)[()],
        "proved_coverage": xp.maximum(1 - proved_miss(level, units, fold_count), 0),
        "folds": fold_count,
        "guarantee": strongest if proved else "approximate",
        "premises": premises,
        "n": units,
        "unit": problem.unit,
        "whole_groups": bool(whole_groups),
        "learner_name": text.describe(learner),
        "key": storable(key),
        "_flags": flags,
    }
    if learner.classes is not None:
        return PredictionSet(contains=found | ~flags.ok, classes=learner.classes, **fields)
    return PredictionInterval(
        lower=unless_failed(flags.ok, found[0], -np.inf),
        upper=unless_failed(flags.ok, found[1], np.inf),
        prediction=unless_failed(flags.ok, require_mean(unpacked(problem.outline, fitted)), np.nan),
        **fields,
    )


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

    With `folds` it is CV+, whose proved coverage is a little lower. They are dealt by `key`: by default a
    fresh one, which the result holds. Inside jit, vmap or grad it must be given.

    With `groups`, it covers a random row of a new group, or with `whole_groups` all its rows at once.
    `weights` must be frequencies, and with `offset` the new rows need `offset_new`. The other
    arguments are those of `assess`.

    >>> band = js.predict_interval(js.Ridge(), [0, 1, 2, 3, 4], [1, 3, 2, 5, 4], [5], delta=1 / 3)
    >>> band.lower.round(3), band.upper.round(3)
    (array([3.5]), array([6.682]))
    """
    refuse_sampling_weights(weights, _UNWEIGHTED)
    problem = open_problem(learner, X, y, groups=groups, dtype=dtype, weights=weights, offset=offset)
    if problem.learner.classes is not None:
        raise TypeError(f"{learner.printed_name} predicts classes. Use js.predict_set.")
    if isinstance(y, Survival):
        raise ValueError(f"A prediction interval {ONLY_CONCORDANCE}")
    if not hasattr(problem.y, "shape"):
        raise ValueError("predict_interval needs y as one array, of the values that the learner predicts.")
    options = Options(tile, mesh, progress)
    return _jackknife(problem, (X_new, offset_new), delta, proved, folds, whole_groups, key, options)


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
    `adaptive=True` scores it by the probability of the likelier labels plus a random share of its own: sets
    are then larger, and cover hard rows better. As for folds, each call needs a `key` of its own. A rare
    class may be covered far less often. Without `classes` or boolean labels, the coverage is only "assumed".

    >>> X, y = [0, 1, 2, 3, 7, 8, 9, 10], list("aaaabbbb")
    >>> js.predict_set(js.KNNClassifier(k=3), X, y, [1, 9], delta=0.2).sets
    [('a',), ('b',)]
    """
    refuse_sampling_weights(weights, _UNWEIGHTED)
    problem = open_problem(
        learner, X, y, groups=groups, classes=classes, dtype=dtype, weights=weights, offset=offset
    )
    output = problem.learner.output
    if output == "value":
        raise TypeError(
            f"{learner.printed_name} predicts values, not scores for classes. Use js.predict_interval."
        )
    if adaptive and output == "margin":
        raise ValueError(f"adaptive=True needs probabilities, but {learner.printed_name} gives margins.")
    options = Options(tile, mesh, progress)
    return _jackknife(
        problem, (X_new, offset_new), delta, proved, folds, whole_groups, key, options, adaptive
    )
