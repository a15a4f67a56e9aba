"""The leave-one-out pass."""

import dataclasses
import math

import jax
import jax.numpy as jnp

from jaxstab._contracts.host import HostLearner
from jaxstab._contracts.learner import (
    BlockRefits,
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
from jaxstab._data.grouping import Grouping
from jaxstab._data.problem import Problem
from jaxstab._refits.dependence import dependence_flags
from jaxstab._refits.driver import map_indices
from jaxstab._refits.faults import SWAMPED, prediction_status
from jaxstab._refits.held_out import HeldOut, Prepared
from jaxstab._refits.job import Options, compiled_if_eager
from jaxstab._refits.mesh import require_same_on_all_hosts
from jaxstab._refits.partition import Partition
from jaxstab._refits.plans import MOST_LISTED, pair_count, require_listable
from jaxstab._refits.swamping import in_losses, in_predictions, may_swamp
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import Runs, staged
from jaxstab._runtime.precision import interruptibly, on_host


@staged
def _prepare(
    learner: Learner, X: PyTree, y: PyTree, sets: Grouping | None, metadata: Metadata, shared: PyTree
) -> Prepared:
    refits = refits_of(learner, X, y, metadata, shared)
    flags = learner.input_flags(X, y) | refits.preparation_flags()
    # An output would be a second copy of X, so the caller puts its own back.
    light = evolve(refits, X=None) if refits.X is X else refits
    if sets is None:
        return Prepared(light, None, flags, refits.cost(1), refits.rounding())
    partition = Partition.of(refits, sets)
    return Prepared(light, partition, per_group(flags, sets), partition.work, refits.rounding())


def prepare_refits(problem: Problem, options: Options, shared: PyTree = None, runs: Runs = 1) -> Prepared:
    """The problem's refits. `runs` is how much their preparation's own speed counts."""
    require_same_on_all_hosts(options.mesh, problem)
    learner, X = problem.learner, problem.X
    if isinstance(learner, HostLearner):
        learner = learner.for_loss(problem.loss)
    elif not is_tracing() and options.mesh is None:
        X = jax.device_put(X)
    operands = (learner, X, problem.y, problem.grouping, problem.metadata, shared)
    prepared = interruptibly(_prepare.program(operands, runs=runs)(*operands))
    if prepared.refits.X is None:
        prepared = evolve(prepared, refits=evolve(prepared.refits, X=X))
    flags = without_harmless_blur(problem.flags, learner, X, problem.y, problem.metadata)
    return evolve(prepared, flags=flags | prepared.flags)


def require_few_enough(problem: Problem, pairs: object) -> None:
    """Refuse, from shapes alone, more pairs than can be listed one by one."""
    if pairs is None or (isinstance(pairs, str) and pairs == "auto"):
        return
    request = pairs.count if isinstance(pairs, Pairs) else pairs
    count = pair_count(request, problem.units, pair_flops=0, sparse=False)
    if count <= MOST_LISTED:
        return
    if count == math.comb(problem.units, 2) and problem.grouping is None and not on_host(problem.X):
        refits = jax.eval_shape(refits_of, problem.learner, problem.X, problem.y, problem.metadata)
        if isinstance(refits, BlockRefits | SparseRefits):
            return
    require_listable(count)


@dataclasses.dataclass(frozen=True)
class _WorthOptimising:
    """0 if `per_unit` times as many pairs as units follow, so that slow code goes unnoticed; otherwise 1."""

    n: int
    pairs: object
    per_unit: float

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
    label = "leave one out"
    if partition is None:
        size = options.tile or prepared.work.single_tile
        return map_indices(
            _without_row, refits, refits.n, size, options, label, importance, prepared.work.options
        )
    parts = []
    for sets in partition.singles():
        size = options.tile or next(
            tier.work.single_tile for tier in partition.tiers if tier.width >= sets.width
        )
        parts.append(
            map_indices(_without_set, (refits, sets), len(sets.rows), size, options, label, importance)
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
    """The leave-one-out pass, unless too many `pairs` are to follow."""
    require_few_enough(problem, pairs)
    request = pairs.count if isinstance(pairs, Pairs) else pairs
    # The preparation is about one fit, and the pass has one for each unit.
    prepared = prepare_refits(problem, options, shared, _WorthOptimising(problem.units, request, 4))
    singles = _singles(prepared, options, _WorthOptimising(problem.units, request, 100)(prepared))
    require_class_scores(problem.learner, singles.prediction.shape[1:])
    flags = prepared.flags | dependence_flags(problem, singles.prediction)
    held_out = HeldOut(prepared.refits, prepared.partition, flags, prepared.work, prepared.rounding, singles)
    if prepared.rounding is None or problem.learner.output != "value":
        return held_out
    return evolve(held_out, flags=held_out.flags | _swamped(problem, held_out, table))
