"""The leave-one-out pass."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.host import HOST_FLOPS, HostLearner
from jaxstab._contracts.learner import (
    Learner,
    Refits,
    Singles,
    SparseRefits,
    refits_of,
    require_class_scores,
)
from jaxstab._contracts.metadata import Metadata
from jaxstab._contracts.removals import Predicted, RowSets
from jaxstab._core.flags import Flags
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, PyTree, evolve, take
from jaxstab._core.tracing import is_tracing
from jaxstab._data.blur import without_harmless_blur
from jaxstab._data.checks import per_group
from jaxstab._data.folds import Folds
from jaxstab._data.grouping import Grouping
from jaxstab._data.problem import Problem
from jaxstab._refits.dependence import dependence_flags
from jaxstab._refits.driver import map_indices
from jaxstab._refits.faults import SWAMPED, prediction_status
from jaxstab._refits.held_out import HeldOut, Prepared
from jaxstab._refits.job import Options, compiled_if_eager
from jaxstab._refits.mesh import require_same_on_all_hosts
from jaxstab._refits.partition import Partition
from jaxstab._refits.plans import pair_count, require_listable
from jaxstab._refits.swamping import in_losses, in_predictions, may_swamp
from jaxstab._results.moments import Pairs
from jaxstab._runtime.call import current_call
from jaxstab._runtime.compilation import Runs, staged
from jaxstab._runtime.precision import interruptibly, on_host, to_host


@staged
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


class Outline(NamedTuple):
    """What the passes over the sets and their pairs will take: so many `fits` of so many `flops`."""

    fits: int
    flops: float
    has_shortcut: bool

    @staticmethod
    def of(problem: Problem, pairs: object) -> "Outline":
        """From shapes alone. `pairs` is None if none are to follow."""
        plan = _WorthOptimising.of(problem, pairs, 4)
        flops = HOST_FLOPS
        has_shortcut = sparse = False
        if not on_host(problem.X):
            operands = _operands(problem)
            # `prepare_refits` reuses this trace.
            program: Any = _prepare.program(operands, runs=plan)
            prepared = program.trace(*operands).out_info
            flops = prepared.work.pair_flops
            has_shortcut = prepared.has_shortcut
            sparse = has_shortcut and isinstance(prepared.refits, SparseRefits)
        count = 0 if pairs is None or sparse else pair_count(plan.pairs, plan.n, flops, sparse=False)
        if not (has_shortcut and count == math.comb(plan.n, 2)):
            require_listable(count)
        return Outline(plan.n + count, flops, has_shortcut)


def announce(problems: Sequence[Problem], pairs: object, candidates: Sequence[int] = (1,)) -> None:
    """Declare a call's work, for so many `candidates` like each problem's. Too many pairs are refused."""
    outlines = [Outline.of(problem, pairs) for problem in problems]
    fits = [count * outline.fits for count, outline in zip(candidates, outlines, strict=True)]
    cheaper = "With folds=10, assess and evaluate take 56."
    if problems[0].folds is not None:
        cheaper = "To try something out, use fewer rows or a smaller model."
    work = sum(count * outline.flops for count, outline in zip(fits, outlines, strict=True))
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
        count = pair_count(self.pairs, self.n, prepared.work.pair_flops, sparse=False)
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
    refits, partition = prepared.refits, prepared.partition
    flops = prepared.work.pair_flops
    if partition is None:
        size = options.tile or prepared.work.single_tile
        return map_indices(
            _without_row, refits, refits.n, size, options, flops, importance, prepared.work.options
        )
    parts = []
    for sets in partition.singles():
        size = options.tile or next(
            tier.work.single_tile for tier in partition.tiers if tier.width >= sets.width
        )
        parts.append(
            map_indices(_without_set, (refits, sets), len(sets.rows), size, options, flops, importance)
        )
    predictions = partition.by_row([part.prediction for part in parts])
    return Singles(predictions, partition.sets.joined([part.status for part in parts]))


def _swamped(problem: Problem, held_out: HeldOut, table: bool) -> Flags:
    """In a `table` of pairs each entry must be right, however small beside the others."""
    predictions, loss = held_out.singles.prediction, problem.loss
    operands = (predictions, problem.y, held_out.rounding)
    flags = Flags()
    if loss is not None and may_swamp(predictions, problem.y, loss):
        flags = flags.add(SWAMPED, in_losses(*operands, loss))
    if (loss is None or table) and may_swamp(predictions, problem.y, None):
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
