"""The four methods: which models each fits, the evidence of those fits, and how it spends δ."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._certify.bridge import (
    MOMENTS_SHARE,
    NOT_LINEAR,
    Distances,
    LinearScorer,
    as_given,
    box_flags,
    box_of,
    bridge,
    distances_of,
    lipschitz_constant,
    numeric_table,
    steepness_flags,
)
from jaxstab._certify.limits import (
    Limits,
    Rungs,
    holdout,
    holdout_end,
    ladder,
    largest_stake,
    progressive,
    tenths,
    tenths_then_halves,
)
from jaxstab._certify.prefixes import (
    Order,
    PrefixFits,
    PrefixJob,
    Scorer,
    late_class_flags,
    metadata_of,
    pick,
)
from jaxstab._contracts.inputs import Layout, Metadata, with_offset
from jaxstab._contracts.learner import NOT_FINITE, OUT_OF_RANGE, Learner
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, evolve, not_none
from jaxstab._data.categories import layout_before, recoded, unlisted_columns
from jaxstab._data.checks import LONE_CLASS, per_group
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import certified_flags
from jaxstab._engine.job import Options, run
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.precision import cast, to_host
from jaxstab.bounds._constants import Premises

METHODS = ("ladder", "holdout", "progressive", "bridge")
# The share of δ that the ladder leaves to a hold-out, which limits the harm of an unstable learner.
_HOLDOUT_SHARE = 0.2
# With fewer rows than this the hold-out is the narrower: for the 0-1 loss, and for others.
_FEWEST_FOR_ZERO_ONE, _FEWEST = 1000, 500


class Plan(NamedTuple):
    """What is fixed before any fit. `zero_one` says that every loss is 0 or 1."""

    method: str
    rungs: Rungs
    side: str
    zero_one: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        """How many rows or groups each fit takes."""
        return (*self.rungs.ends, self.rungs.n) if self.method == "bridge" else self.rungs.ends

    @property
    def covered(self) -> int:
        """The interval is about this many of the last fits."""
        return len(self.rungs.ends) if self.method == "progressive" else 1


def plan_for(method: str, n: int, side: str, zero_one: bool) -> Plan:
    if method == "holdout" or (method == "ladder" and n < (_FEWEST_FOR_ZERO_ONE if zero_one else _FEWEST)):
        return Plan("holdout", Rungs(n, (holdout_end(n),)), side, zero_one)
    return Plan(method, tenths_then_halves(n) if method == "bridge" else tenths(n), side, zero_one)


class Conclusion(NamedTuple):
    """On the scale of losses in [0, 1]. `weights` are progressive validation's, and `pad` the bridge's."""

    limits: Limits
    holdout_width: Array
    weights: Array | None = None
    pad: Array | None = None


def width_of(limits: Any, side: str) -> Array:
    """The distance between the limits, or from the estimate to the one that was asked for."""
    upper = limits.estimate if side == "lower" else limits.upper
    lower = limits.estimate if side == "upper" else limits.lower
    return upper - lower


def _settled(limits: Limits, side: str) -> Limits:
    """With the estimate between the limits, and the end of the range for a limit that was not asked for."""
    lower = jnp.zeros_like(limits.lower) if side == "upper" else limits.lower
    upper = jnp.ones_like(limits.upper) if side == "lower" else limits.upper
    # Crossed limits have missed already, so they may as well be swapped.
    lower, upper = jnp.minimum(lower, upper), jnp.maximum(lower, upper)
    return Limits(jnp.clip(jnp.clip(limits.estimate, lower, upper), 0, 1), lower, upper)


def _intersected(first: Limits, second: Limits) -> Limits:
    """The second, if they do not meet."""
    lower, upper = jnp.maximum(first.lower, second.lower), jnp.minimum(first.upper, second.upper)
    return jax.tree.map(
        functools.partial(jnp.where, lower <= upper), Limits(first.estimate, lower, upper), second
    )


@functools.partial(cached_jit, static_argnames=("plan",))
def conclude(
    tables: tuple[Array, ...], distances: tuple[Distances, ...], delta: Array, plan: Plan
) -> Conclusion:
    """From one learner's losses for each fit, or from two learners' for their difference."""
    (method, rungs, side, zero_one), weights, pad = plan, None, None
    table = tables[0] if len(tables) == 1 else (1 + tables[0] - tables[1]) / 2
    table = table[: len(rungs.ends), rungs.ends[0] - rungs.n :]
    tail, end = delta / 2 if side == "both" else delta, holdout_end(rungs.n)
    tails = jnp.stack([tail, _HOLDOUT_SHARE * tail] if method == "ladder" else [tail])
    exact = holdout(table[rungs.ends.index(end), end - rungs.n :], tails, zero_one)
    plain, guard = (_settled(Limits(*(each[k] for each in exact)), side) for k in (0, -1))
    if method == "holdout":
        limits = plain
    elif method == "progressive":
        limits, weights = progressive(table, rungs, tail)
    elif method == "ladder":
        climbed = ladder(table, rungs, (1 - _HOLDOUT_SHARE) * tail, largest_stake(rungs))[0]
        limits = _intersected(_settled(climbed, side), guard)
    else:
        apart = jax.tree.map(lambda *each: sum(each) / len(each), *distances)
        limits, pad = bridge(table, rungs, (1 - MOMENTS_SHARE) * tail, apart)
    return Conclusion(_settled(limits, side), width_of(plain, side), weights, pad)


EARLY_FIT_FAILED = Kind(
    "early-fit",
    "A fit to fewer rows than the certified one failed. The interval holds, but may be wider for it",
    'Such a fit may lack a class or need a larger penalty; method="holdout" makes none.',
    fails=False,
)


class Request(NamedTuple):
    """What all the learners of a certificate share. `failure` is the δ of each one's `Distances`."""

    plan: Plan
    order: Order
    premises: Premises | None
    failure: Array
    options: Options


class Evidence(NamedTuple):
    """`losses` has a row for each fit, and ends at the last row or group. `flags` include `model_flags`.

    Each of `models` comes with the `Layout` of its categories, or None.
    """

    losses: Array
    models: tuple[tuple[Layout | None, PyTree], ...]
    model_flags: Flags
    flags: Flags
    distances: Distances | None = None


@cached_jit
def _input_flags(learner: Learner, X: PyTree, y: PyTree) -> Flags:
    return learner.input_flags(X, y)


def _union(status: Array) -> Array:
    return namespace(status).bitwise_or.reduce(status)


def _evidence(
    problem: Problem, fits: PrefixFits, layouts: list[Layout | None], plan: Plan, flags: Flags
) -> Evidence:
    """Only the covered fits must be good: the proofs hold whatever the others predict."""
    own, scoring = to_host((fits.status, fits.readings.status))
    status = own | scoring
    covered, early = _union(status[-plan.covered :]), _union(status[: -plan.covered])
    # A stated range must hold for every model, and the bridge needs every model's weights.
    fatal = early & (OUT_OF_RANGE | NOT_FINITE * (plan.method == "bridge"))
    inputs = _input_flags(problem.learner, problem.X, problem.y)
    inputs = inputs if problem.grouping is None else per_group(to_host(inputs), problem.grouping)
    faults = problem.flags.failures() | inputs | problem.learner.status_flags(covered)
    model_flags = faults | certified_flags(covered & ~np.int32(OUT_OF_RANGE))
    flags = problem.flags.without((LONE_CLASS,)) | faults | certified_flags(covered | fatal) | flags
    flags = flags.add(EARLY_FIT_FAILED, (early != 0) & ((covered | fatal) == 0))
    models = tuple(zip(layouts[-plan.covered :], fits.models, strict=True))
    return Evidence(fits.readings.losses, models, model_flags, flags)


def _fit_by_layout(
    problem: Problem,
    X: PyTree,
    y: PyTree,
    metadata: tuple[Metadata, ...],
    layouts: list[Layout | None],
    request: Request,
) -> PrefixFits:
    """The plan's fits, scored on the later rows. Fits with the same categories share a program."""
    plan, order, loss = request.plan, request.order, not_none(problem.loss)
    ends = tuple(map(order.row_count, plan.sizes))
    later, units = slice(ends[0], None), order.units_from(plan.sizes[0])
    offset = {name: pick(value, order.rows) for name, value in problem.metadata.items() if name == "offset"}
    runs = []
    for layout, members in itertools.groupby(range(len(ends)), layouts.__getitem__):
        places = list(members)
        own = slice(places[0], places[-1] + 1)
        learner, table = evolve(problem.learner, _layout=layout), recoded(X, layout)
        inputs = pick(with_offset(table, offset), later)
        scorer = Scorer(learner, loss, inputs, pick(y, later), units, problem.dtype.name)
        kept = min(plan.covered, len(places))
        runs.append(
            run(PrefixJob(learner, table, y, metadata[own], scorer, ends[own], kept), request.options)
        )
    if len(runs) == 1:
        return runs[0]
    parts = to_host([fits[:2] for fits in runs])
    readings, status = jax.tree.map(lambda *each: namespace(each).concatenate(each), *parts)
    models = tuple(model for fits in runs for model in fits.models)
    return PrefixFits(readings, status, models[-plan.covered :])


def gather(problem: Problem, classes_stated: bool, request: Request) -> Evidence:
    (plan, order, premises, failure, options), loss = request, not_none(problem.loss)
    if isinstance(problem.learner, HostLearner):
        problem = evolve(problem, learner=problem.learner.for_loss(loss))
    learner, dtype = problem.learner, problem.dtype
    ends = tuple(map(order.row_count, plan.sizes))
    metadata = tuple(metadata_of(problem, order, size) for size in plan.sizes)
    flags = Flags() if classes_stated else late_class_flags(problem, order.rows[: ends[0]])
    X, y = pick(problem.X, order.rows), pick(problem.y, order.rows)
    unlisted = unlisted_columns(problem)
    layouts = [learner._layout] * len(ends)
    if unlisted is not None:
        layouts = [layout_before(X, end, unlisted) for end in ends]
    if premises is None:
        fits = _fit_by_layout(problem, X, y, metadata, layouts, request)
        return _evidence(problem, fits, layouts, plan, flags)

    slope, table = cast(lipschitz_constant(loss, premises), dtype), numeric_table(problem)
    names = list(problem.schema.names) or None
    box, units = box_of(premises, table, names), order.units_from(0)
    flags |= box_flags(problem, box, table, names)
    if isinstance(learner, HostLearner):
        table = numbers = pick(table, order.rows)
    else:  # on the device once, for the fits, the scores and the moments
        table = X = jax.device_put(X)
        numbers = None
    probes = as_given(box.probes(), X)
    scorer = LinearScorer(learner, loss, X, y, units, dtype.name, box, probes, numbers)
    fits = run(PrefixJob(learner, X, y, metadata, scorer, ends, plan.covered), options)
    found = fits.readings
    curved, scoring = to_host((found.curved, found.status))
    flags = flags.add(NOT_LINEAR, (curved & (scoring & NOT_FINITE == 0)).any())
    if premises.lipschitz is not None:
        flags |= steepness_flags(found, box, table, units, slope)
    distances = distances_of(found.weights, box, table, units, slope, failure)
    return _evidence(problem, fits, layouts, plan, flags)._replace(distances=distances)
