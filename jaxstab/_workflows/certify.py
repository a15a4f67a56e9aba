"""`certify`: a proved interval on the true risk, for any learner."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import Learner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.keys import key_or_fresh, storable
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import Array, evolve, known, take
from jaxstab._data.candidates import open_each
from jaxstab._data.problem import Problem
from jaxstab._data.weights import refuse_sampling_weights
from jaxstab._inference.certificates.bridge import MOMENTS_SHARE
from jaxstab._inference.certificates.evidence import Evidence, Request, gather
from jaxstab._inference.certificates.methods import Conclusion, check_method, conclude, plan_for
from jaxstab._inference.certificates.order import shuffle
from jaxstab._inference.certificates.premises import in_words, require_premises
from jaxstab._inference.certificates.scores import require_bounded
from jaxstab._inference.entry import proved_entry_point
from jaxstab._refits.job import Options
from jaxstab._results import text
from jaxstab._results.basis import Basis
from jaxstab._results.interval import Interval, check_side, make_interval
from jaxstab._runtime.precision import cast, to_host
from jaxstab._workflows.certificate import Certificate, CertifiedChoice, Mixture
from jaxstab._workflows.fit import Fitted
from jaxstab._workflows.select import _candidates
from jaxstab.bounds._premises import Premises
from jaxstab.losses import ZeroOne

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
        columns: Sequence[Any],
        method: str,
        side: str,
        premises: Premises | None,
        key: Any,
        progress: bool | None,
        **reading: Any,
    ) -> None:
        check_method(method)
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
        self.loss = known(self.problems[0].loss)
        require_bounded(self.loss)
        self.dtype, self.method, self.side = self.problems[0].dtype, method, side
        self.classes_stated = [
            reading["classes"] is not None or each.classes is not None for each in learners
        ]
        self.premises, self.options = premises, Options(progress=progress)
        self.key = key_or_fresh(key)
        self.order = shuffle(self.problems[0], self.key)

    def certificate(self, members: Sequence[int], delta: Any) -> Certificate:
        """Of one learner's risk, or of the first's minus the second's."""
        first, (low, high) = self.problems[members[0]], self.loss.limits
        # A group's mean loss, or a difference, takes other values too.
        single = len(members) == 1
        zero_one = type(self.loss) is ZeroOne and (low, high) == (0, 1) and single and first.grouping is None
        plan = plan_for(self.method, first.units, self.side, zero_one)
        delta = cast(delta, self.dtype)
        request = Request(plan, self.order, self.premises, MOMENTS_SHARE * delta / len(members), self.options)
        found = [gather(self.problems[k], self.classes_stated[k], request) for k in members]
        distances = tuple(each.distances for each in found if each.distances is not None)
        conclusion = to_host(conclude(tuple(each.losses for each in found), distances, delta, plan))
        flags = to_host(found[0].flags if single else found[0].flags | found[1].flags)
        loss_range = (low, high) if single else (low - high, high - low)
        interval = _interval(plan.method, conclusion, loss_range, delta, self.side, flags)
        basis = Basis.of([self.problems[k].learner for k in members], self.loss, first.draw)
        interval = evolve(interval, _basis=basis.resting_on(in_words(self.loss, self.premises)))
        models = [
            _model(self.problems[k], each, conclusion.weights) for k, each in zip(members, found, strict=True)
        ]
        certificate = Certificate(
            interval,
            models[0] if single else tuple(models),
            self.order.rows[: self.order.row_count(plan.sizes[-1])],
            unless_failed(flags.ok, conclusion.holdout_width * (loss_range[1] - loss_range[0]), np.nan),
            plan.method,
            first.units,
            plan.sizes[-plan.covered :],
            first.unit,
            tuple(text.describe(self.problems[k].learner) for k in members),
            text.describe(self.loss),
            storable(self.key),
            _flags=interval._flags,
        )
        return first.named(to_host(certificate), *(self.problems[k] for k in members[1:]))


def _interval(
    name: str, conclusion: Conclusion, loss_range: tuple[float, float], delta: Array, side: str, flags: Flags
) -> Interval:
    low, high = loss_range
    length = high - low
    # In this form 0 and 1 give the range's ends exactly.
    estimate, lower, upper = (low * (1 - each) + high * each for each in conclusion.limits)
    radius = {"both": (upper - lower) / 2, "upper": upper - estimate, "lower": estimate - lower}[side]
    terms = {"sampling": radius}
    if conclusion.pad is not None:
        terms = {"sampling": radius - length * conclusion.pad, "bridge": length * conclusion.pad}
    return make_interval(
        name,
        estimate=unless_failed(flags.ok, estimate, np.nan),
        terms=terms,
        delta=delta,
        guarantee="proved",
        loss_range=loss_range,
        flags=flags,
        side=side,
        limits=(lower, upper),
    )


def _model(problem: Problem, found: Evidence, weights: Array | None) -> Any:
    flags = found.model_flags
    models = tuple(
        Fitted(
            evolve(problem.learner, _layout=layout),
            model,
            problem.dtype.name,
            *problem.schema,
            _offset_shape=problem.offset_shape,
            _flags=flags,
        )
        for layout, model in found.models
    )
    return models[0] if weights is None else Mixture(models, weights, _flags=flags)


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
    sample = _Sample([learner], X, y, loss, [None], method, side, premises, key, progress, **data)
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
    columns = [None] * len(candidates) if columns is None else columns
    data = {"groups": groups, "weights": weights, "offset": offset, "classes": classes, "dtype": dtype}
    sample = _Sample(candidates, X, y, loss, columns, method, side, premises, key, progress, **data)
    # A traced delta of 1 or more must still be flagged.
    share = namespace(delta).where(delta < 1, delta / len(candidates), delta)[()]
    each = tuple(sample.certificate([k], share) for k in range(len(candidates)))
    intervals = [evolve(certificate.interval, _flags=Flags()) for certificate in each]
    xp = namespace(intervals)
    stacked, ok = jax.tree.map(lambda *values: xp.stack(values), *intervals), xp.stack([c.ok for c in each])
    index = xp.argmin(xp.where(ok, stacked.estimate if side == "lower" else stacked.upper, np.inf))
    flags = Flags().add(CANDIDATE_FAILED, ok.any() & ~ok.all())
    for k, certificate in enumerate(each):
        flags |= certificate._flags.where(index == k)
    interval = evolve(take(stacked, index), delta=cast(delta, sample.dtype), _flags=flags)
    return CertifiedChoice(*to_host((interval, index)), each, tuple(candidates), _flags=flags)
