"""One learner's fits for a certificate: their losses, the models to be covered, and what went wrong."""

import itertools
from typing import NamedTuple

import jax
import numpy as np

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import NOT_FINITE, OUT_OF_RANGE, Learner
from jaxstab._contracts.metadata import Metadata, with_offset
from jaxstab._contracts.table import Layout
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, PyTree, evolve, known
from jaxstab._data.checks import LONE_CLASS, per_group
from jaxstab._data.problem import Problem
from jaxstab._inference.certificates.bridge import (
    NOT_LINEAR,
    Distances,
    LinearScorer,
    distances_of,
    steepness_flags,
)
from jaxstab._inference.certificates.categories import layout_before, recoded, unlisted_columns
from jaxstab._inference.certificates.methods import Plan
from jaxstab._inference.certificates.order import Order, late_class_flags, metadata_of
from jaxstab._inference.certificates.premises import (
    as_given,
    box_flags,
    box_of,
    lipschitz_constant,
    numeric_table,
)
from jaxstab._inference.certificates.scores import Scorer
from jaxstab._refits.driver import run
from jaxstab._refits.faults import certified_flags
from jaxstab._refits.job import Options
from jaxstab._refits.prefixes import PrefixFits, PrefixJob, pick
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import cast, to_host
from jaxstab.bounds._premises import Premises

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


@staged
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
    plan, order, loss = request.plan, request.order, known(problem.loss)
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
    """Run the plan's fits."""
    (plan, order, premises, failure, options), loss = request, known(problem.loss)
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
