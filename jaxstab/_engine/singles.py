"""The preparation of a learner's refits, and the leave-one-out pass."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxstab._contracts.inputs import Metadata, Predicted, RowSets
from jaxstab._contracts.learner import Learner, Refits, Singles, refits_of, require_class_scores
from jaxstab._contracts.wrapper import HostLearner
from jaxstab._core.numerics import expand_to, namespace
from jaxstab._core.pytree import Array, PyTree, evolve, is_tracing, take
from jaxstab._data.checks import per_group, without_harmless_blur
from jaxstab._data.groups import Folds, Grouping
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import prediction_status
from jaxstab._engine.held_out import HeldOut, Partition, Prepared
from jaxstab._engine.job import Options, compiled_if_eager, map_indices, require_same_on_all_hosts
from jaxstab._engine.plans import pair_count
from jaxstab._engine.residuals import residual_flags
from jaxstab._results.moments import Pairs
from jaxstab._runtime.compilation import XLA_WIDE_VECTORS, Runs, cached_jit, output_shapes
from jaxstab._runtime.precision import interruptibly, to_host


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
    if partition is None:
        work = refits.refit_cost(1)
    else:
        flops = sum(tier.share * tier.work.pair_flops for tier in partition.tiers)
        work = partition.tiers[0].work._replace(pair_flops=flops)
    # An output would be a second copy of X, so the caller puts its own back.
    light = evolve(refits, X=None) if refits.X is X else refits
    return Prepared(light, partition, work, flags=flags, rounding=refits.rounding())


def _operands(problem: Problem, shared: PyTree = None) -> tuple[PyTree, ...]:
    return problem.learner, problem.X, problem.y, problem.grouping, problem.folds, problem.metadata, shared


def prepare_refits(problem: Problem, options: Options, shared: PyTree = None, runs: Runs = 1) -> Prepared:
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


@dataclasses.dataclass(frozen=True)
class Demand:
    """So many `sets` to leave out, and the request for the `pairs` of them that are to follow, if any."""

    sets: int
    pairs: object

    @staticmethod
    def of(problem: Problem, pairs: object) -> "Demand":
        sets = problem.units if problem.folds is None else problem.folds.count
        return Demand(sets, pairs.count if isinstance(pairs, Pairs) else pairs)

    def __call__(self, prepared: Prepared, per_set: float = 4) -> float:
        """How much a step's speed counts: 0 if it goes unnoticed, as `per_set` pairs follow for each set."""
        if self.pairs is None or prepared.has_shortcut:
            return 1.0
        count = pair_count(self.pairs, self.sets, prepared.work.pair_flops)
        return float(count < per_set * prepared.work.single_cost * self.sets)


def prepared_shapes(problem: Problem, demand: Demand) -> Prepared:
    """Those of the refits that `leave_each_out` will prepare, from the trace that it then reuses."""
    operands = _operands(problem)
    return output_shapes(_prepare.program(operands, runs=demand), *operands)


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
    refits = prepared.refits
    partition = prepared.partition
    work = prepared.work
    run = functools.partial(map_indices, options=options, importance=importance)
    if partition is None:
        return run(_without_row, refits, refits.n, options.tile or work.single_tile, work=work)
    work = work._replace(options=XLA_WIDE_VECTORS)
    parts = []
    for sets in prepared.single_sets():
        tier = next(tier for tier in partition.tiers if tier.width >= sets.width)
        size = options.tile or tier.work.single_tile
        parts.append(run(_without_set, (refits, sets), len(sets.rows), size, work=work))
    predictions = partition.by_row([part.prediction for part in parts])
    return Singles(predictions, partition.sets.joined([part.status for part in parts]))


def leave_each_out(
    problem: Problem, options: Options, pairs: object = None, shared: PyTree = None, *, table: bool = False
) -> HeldOut:
    """`pairs` is the request for those that are to follow, if any, and `table` says that each is kept."""
    demand = Demand.of(problem, pairs)
    prepared = prepare_refits(problem, options, shared, runs=demand)
    # The preparation is about one fit, and the pass has one for each set.
    singles = _singles(prepared, options, demand(prepared, per_set=100))
    if problem.folds is not None:
        singles = singles._replace(status=to_host(singles.status)[problem.folds.of_unit])
    require_class_scores(problem.learner, singles.prediction.shape[1:])
    refits = prepared.refits
    rounding = prepared.rounding
    flags = prepared.flags | residual_flags(problem, singles.prediction, rounding, table)
    return HeldOut(refits, prepared.partition, prepared.work, singles, flags=flags, rounding=rounding)
