"""The leave-one-out pass, and the checks on its predictions."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.inputs import Metadata, Predicted, RowSets
from jaxstab._contracts.learner import (
    Learner,
    Refits,
    Singles,
    SparseRefits,
    refits_of,
    require_class_scores,
)
from jaxstab._contracts.loss import Loss
from jaxstab._contracts.predictions import mean_of, unpacked
from jaxstab._contracts.wrapper import HOST_FLOPS, HostLearner
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import bulk_size, central_row, expand_to, namespace, stop_gradient
from jaxstab._core.pytree import Array, PyTree, evolve, is_tracing, not_none, take
from jaxstab._data.checks import per_group, without_harmless_blur
from jaxstab._data.groups import Folds, Grouping
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import SWAMPED, prediction_status
from jaxstab._engine.held_out import HeldOut, Partition, Prepared
from jaxstab._engine.job import Options, compiled_if_eager, map_indices, require_same_on_all_hosts
from jaxstab._engine.plans import pair_count, require_listable
from jaxstab._results.moments import Pairs
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import Runs, cached_jit, numpy_or_jit, output_shapes
from jaxstab._runtime.linalg import tolerance
from jaxstab._runtime.precision import interruptibly, on_host, to_host
from jaxstab.losses import Absolute, GaussianNLL, Huber, Squared, _predicted_class

DEPENDENT = Kind(
    "dependent-rows",
    "The held-out residuals of successive times are correlated, so the error on later rows may be far larger",
    'Leave out blocks of time that outlast the correlation, as with groups=X.index.to_period("W").',
    fails=False,
)
# A lag-1 correlation counts from this size, and from this many standard errors.
_LEAST_CORRELATION, _FAR = 0.25, 3.5


@cached_jit.static("output", "class_count")
def _is_correlated(predictions: Array, y: Array, rows: Array, output: str, class_count: int) -> Array:
    predictions, y = take((predictions, y), rows)
    if class_count:
        if output != "value":
            predictions = jax.vmap(lambda each: _predicted_class(each, output))(predictions)
        predictions, y = (jax.nn.one_hot(each.astype(jnp.int32), class_count) for each in (predictions, y))
    residuals = y.reshape(len(y), -1) - predictions.reshape(len(y), -1).astype(y.dtype)
    residuals -= jnp.mean(residuals, axis=0, keepdims=True)
    least = max(_LEAST_CORRELATION, _FAR / len(y) ** 0.5)
    return jnp.any(jnp.sum(residuals[1:] * residuals[:-1], axis=0) > least * jnp.sum(residuals**2, axis=0))


def _of_targets(problem: Problem, predictions: Array) -> Array | None:
    """The part of the predictions that estimates y entry by entry, if there is one."""
    values = mean_of(unpacked(problem.outline, predictions))
    return values if values is not None and values.size == getattr(problem.y, "size", None) else None


def dependence_flags(problem: Problem, predictions: Array) -> Flags:
    """Advice from the held-out `predictions`. A classifier's residuals are those of its predicted classes."""
    learner, y = problem.learner, problem.y
    class_count = len(learner.classes or ())
    if problem.time_order is None:
        return Flags()
    if (values := predictions if class_count else _of_targets(problem, predictions)) is None:
        return Flags()
    found = _is_correlated(values, y, problem.time_order, output=learner.output, class_count=class_count)
    return Flags().add(DEPENDENT, to_host(found))


# Targets so far from the rest that a closed form cannot remove them: it subtracts, and their rounding stays.
# That is harmless to the moments of a loss which the outlier dominates too, so the loss is asked.

# A target within this many typical deviations is left to the fit's own estimate of its error.
_ORDINARY = 30


class _Blur(NamedTuple):
    """The rounding in each row's predictions: `own`, from its target, and `shared`, from the others'."""

    culprits: Array  # the outliers whose rounding shows beside the other rows, or else the largest
    own: Array
    shared: Array
    deviations: Array  # of the held-out predictions
    spread: Array


def _blur(held_out: Array, y: Array, rounding: Array) -> _Blur:
    xp = namespace(held_out, y, rounding)
    centre = central_row(y)[None]
    sizes, deviations = xp.abs(y - centre), xp.abs(held_out - centre)
    spread = bulk_size(sizes)[None]
    outliers = sizes > _ORDINARY * spread
    own = xp.where(outliers, rounding * xp.abs(y - held_out), 0)
    shared = xp.where(outliers.any(axis=0), rounding * (deviations + deviations.mean(axis=0)[None]), 0)
    shows = (rounding * sizes > tolerance(y.dtype) * spread) | (sizes == xp.max(sizes, axis=0)[None])
    return _Blur(_by_row(outliers) & _by_row(shows), own, shared, deviations, spread)


def _by_row(mask: Array) -> Array:
    return namespace(mask).any(mask.reshape(len(mask), -1), axis=1)


@numpy_or_jit
def in_predictions(held_out: Array, y: Array, rounding: Array, own: bool, pairs: bool) -> Array:
    held_out, y = stop_gradient((held_out, y.reshape(held_out.shape)))
    blur, allowed = _blur(held_out, y, rounding), tolerance(y.dtype)
    # Where all other targets are equal, they alone give a scale.
    spread = namespace(y).where(blur.spread > 0, blur.spread, np.inf)
    alone = _by_row(blur.own > allowed * (blur.deviations + spread)) & own
    return alone | (blur.culprits & (blur.shared > allowed * spread).any() & pairs)


@cached_jit
def in_losses(held_out: Array, y: Array, rounding: Array, loss: Loss) -> Array:
    """The rows to blame if a blur moves a loss, held out or where a pair may bring it: near its target."""
    held_out, y, loss = jax.lax.stop_gradient((held_out, y, loss))
    targets = y.reshape(held_out.shape)
    blur, score = _blur(held_out, targets, rounding), jax.vmap(jax.vmap(loss), (0, None))
    points = jnp.stack([held_out, targets, targets + blur.spread])
    before, after = score(points, y), score(points + jnp.stack([blur.own, blur.shared, blur.shared]), y)
    moved = jnp.abs(after - before) > tolerance(y.dtype) * (jnp.abs(before) + jnp.mean(jnp.abs(before[0])))
    return moved[0] | (blur.culprits & jnp.any(moved[1:]))


@cached_jit
def _prepare(
    learner: Learner,
    X: PyTree,
    y: PyTree,
    grouping: Grouping | None,
    folds: Folds | None,
    metadata: Metadata,
    shared: PyTree,
) -> Prepared:
    refits = refits_of(learner, X, y, metadata, shared)
    flags = learner.input_flags(X, y) | refits.preparation_flags()
    partition = None
    if folds is not None:
        partition = Partition.of(refits, folds.rows, folds.units)
    elif grouping is not None:
        partition = Partition.of(refits, grouping, (1,))
    if grouping is not None:
        flags = per_group(flags, grouping)
    work = refits.refit_cost(1) if partition is None else partition.work
    # An output would be a second copy of X, so the caller puts its own back.
    light = evolve(refits, X=None) if refits.X is X else refits
    return Prepared(light, partition, flags, work, refits.rounding())


def _operands(problem: Problem, shared: PyTree = None) -> tuple[PyTree, ...]:
    return problem.learner, problem.X, problem.y, problem.grouping, problem.folds, problem.metadata, shared


def prepare_refits(problem: Problem, options: Options, shared: PyTree = None, runs: Runs = 1) -> Prepared:
    """The problem's refits. `runs` is how much their preparation's own speed counts."""
    require_same_on_all_hosts(options.mesh, problem)
    if isinstance(problem.learner, HostLearner):
        problem = evolve(problem, learner=problem.learner.for_loss(problem.loss))
    elif not is_tracing() and options.mesh is None:
        problem = evolve(problem, X=jax.device_put(problem.X))
    operands = _operands(problem, shared)
    prepared = interruptibly(_prepare.program(operands, runs=runs)(*operands))
    if prepared.refits.X is None:
        prepared = evolve(prepared, refits=evolve(prepared.refits, X=problem.X))
    flags = without_harmless_blur(problem.flags, problem.learner, problem.X, problem.y, problem.metadata)
    return evolve(prepared, flags=flags | prepared.flags)


class Workload(NamedTuple):
    """What the passes over the sets and their pairs will take: so many `fits` of so many `flops`."""

    fits: int
    flops: float
    has_shortcut: bool
    has_folds: bool

    @staticmethod
    def of(problem: Problem, pairs: object) -> "Workload":
        """From shapes alone. `pairs` is None if none are to follow. Too many pairs are refused."""
        plan = _WorthOptimising.of(problem, pairs, 4)
        flops = HOST_FLOPS
        has_shortcut = sparse = False
        if not on_host(problem.X):
            operands = _operands(problem)
            prepared = output_shapes(_prepare.program(operands, runs=plan), *operands)
            flops = prepared.work.pair_flops
            has_shortcut = prepared.has_shortcut
            sparse = has_shortcut and isinstance(prepared.refits, SparseRefits)
        count = 0 if pairs is None or sparse else pair_count(plan.pairs, plan.n, flops)
        if not (has_shortcut and count == math.comb(plan.n, 2)):
            require_listable(count)
        return Workload(plan.n + count, flops, has_shortcut, problem.folds is not None)


def announce(workloads: Sequence[Workload], candidates: Sequence[int] = (1,)) -> None:
    """Declare a call's work, for so many `candidates` of each workload."""
    fits = [count * workload.fits for count, workload in zip(candidates, workloads, strict=True)]
    cheaper = "With folds=10, assess and evaluate take 56."
    if workloads[0].has_folds:
        cheaper = "To try something out, use fewer rows or a smaller model."
    work = sum(count * workload.flops for count, workload in zip(fits, workloads, strict=True))
    current_call().progress.expect(work, sum(fits) + sum(candidates), cheaper)


@dataclasses.dataclass(frozen=True)
class _WorthOptimising:
    """0 if `per_unit` times as many pairs as units follow, so that slow code goes unnoticed; otherwise 1."""

    n: int
    pairs: object
    per_unit: float

    @staticmethod
    def of(problem: Problem, pairs: object, per_unit: float) -> "_WorthOptimising":
        sets = problem.units if problem.folds is None else problem.folds.count
        return _WorthOptimising(sets, pairs.count if isinstance(pairs, Pairs) else pairs, per_unit)

    def __call__(self, prepared: Prepared) -> float:
        if self.pairs is None or prepared.has_shortcut:
            return 1.0
        count = pair_count(self.pairs, self.n, prepared.work.pair_flops)
        return float(count < self.per_unit * prepared.work.single_cost * self.n)


def _without_row(refits: Refits, i: Array) -> Singles:
    singles = Singles(*refits.without_one(i))
    status = namespace(singles.status, i).broadcast_to(singles.status, i.shape)
    return singles._replace(status=prediction_status(status, singles.prediction))


def _without_set(operand: tuple[Refits, RowSets], i: Array) -> Singles:
    refits, sets = operand
    removed = take(sets, i)
    return Singles(*held_out_status(removed, Predicted(*refits.without(removed))))


@compiled_if_eager
def held_out_status(removed: RowSets, found: Predicted) -> tuple[Array, Array]:
    """The predictions on the rows removed, with 0 for padding, and a status that says if they are finite."""
    held_out = jnp.where(expand_to(removed.is_row, found.held_out), found.held_out, 0)
    return held_out, prediction_status(jnp.broadcast_to(found.status, len(held_out)), held_out)


def _singles(prepared: Prepared, options: Options, importance: float) -> Singles:
    refits, partition, work = prepared.refits, prepared.partition, prepared.work
    flops = work.pair_flops
    if partition is None:
        size = options.tile or work.single_tile
        return map_indices(_without_row, refits, refits.n, size, options, flops, importance, work.options)
    parts = []
    for sets in partition.singles():
        tier = next(tier for tier in partition.tiers if tier.width >= sets.width)
        size = options.tile or tier.work.single_tile
        parts.append(
            map_indices(_without_set, (refits, sets), len(sets.rows), size, options, flops, importance)
        )
    predictions = partition.by_row([part.prediction for part in parts])
    return Singles(predictions, partition.sets.joined([part.status for part in parts]))


def _swamped(problem: Problem, held_out: HeldOut, table: bool) -> Flags:
    """In a `table` of pairs each entry must be right, however small beside the others."""
    values, loss = _of_targets(problem, held_out.singles.prediction), problem.loss
    operands = (values, problem.y, held_out.rounding)
    flags = Flags()
    if values is None:
        return flags
    # These losses grow with an outlier as its rounding does.
    is_harmless = type(loss) in (Squared, Absolute, Huber, GaussianNLL) and not_none(loss).clip is None
    if loss is not None and not is_harmless:
        if problem.outline is None:
            flags = flags.add(SWAMPED, in_losses(*operands, loss))
        else:  # a loss on a whole pytree cannot be asked about one part
            flags = flags.add(SWAMPED, in_predictions(*operands, True, True))
    if loss is None or table:
        flags = flags.add(SWAMPED, in_predictions(*operands, loss is None, table))
    return flags if problem.grouping is None else per_group(flags, problem.grouping)


def leave_each_out(
    problem: Problem, options: Options, pairs: object = None, shared: PyTree = None, *, table: bool = False
) -> HeldOut:
    """The leave-one-out pass. `pairs` is the request for those that are to follow, if any."""
    # The preparation is about one fit, and the pass has one for each unit.
    prepared = prepare_refits(problem, options, shared, _WorthOptimising.of(problem, pairs, 4))
    singles = _singles(prepared, options, _WorthOptimising.of(problem, pairs, 100)(prepared))
    if problem.folds is not None:
        singles = singles._replace(status=to_host(singles.status)[problem.folds.of_unit])
    require_class_scores(problem.learner, singles.prediction.shape[1:])
    flags = prepared.flags | dependence_flags(problem, singles.prediction)
    held_out = HeldOut(prepared.refits, prepared.partition, flags, prepared.work, prepared.rounding, singles)
    if prepared.rounding is None or problem.learner.output != "value":
        return held_out
    return evolve(held_out, flags=held_out.flags | _swamped(problem, held_out, table))
