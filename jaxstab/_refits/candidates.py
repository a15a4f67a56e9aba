"""Learners with their held-out losses, whose pairs are to be visited: one, or the difference of two."""

import jax
import jax.numpy as jnp

from jaxstab._contracts.learner import BlockRefits, Refits, Singles, SparseRefits, Work
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags
from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, known
from jaxstab._data.problem import Problem
from jaxstab._refits.faults import (
    ALL_TIES,
    CLASSES_LOST,
    ERRORS_LOST,
    EXACT_FIT,
    loss_status,
    mark_failed,
    single_flags,
)
from jaxstab._refits.full_fit import with_full_fit
from jaxstab._refits.held_out import HeldOut, TileValues
from jaxstab._refits.job import Options, compiled_if_eager
from jaxstab._refits.plans import Tile
from jaxstab._refits.singles import leave_each_out
from jaxstab._refits.statistics import LossChange
from jaxstab._refits.units import Shares, Units
from jaxstab._runtime.compilation import WIDE, staged, summary
from jaxstab._runtime.precision import on_host, to_host


class Candidates(Module):
    """What the loop over pairs plans by. `losses` is NaN where a refit failed, and `flags` says why."""

    losses: Array
    flags: Flags
    work: Work = field(static=True)
    weights: Array | None
    # (i, j, valid), if only these pairs can change a loss.
    changing: tuple[Array, Array, Array] | None = field(default=None, kw_only=True)
    folds: int | None = field(default=None, kw_only=True)

    @property
    def n(self) -> int:
        """How many sets are left out in turn: the folds, or else the units."""
        return self.folds or int(self.losses.shape[-1])

    @property
    def block_outputs(self) -> int:
        """How many numbers a block holds for each prediction; 0 if the pairs cannot be had by blocks."""
        raise NotImplementedError

    def changes(self, tile: Tile) -> TileValues:
        """`D_ij` and `D_ji` for a tile of pairs."""
        raise NotImplementedError

    def sensitivities(self) -> Array:
        """Higher for the units that are likely to be in the pairs that matter."""
        raise NotImplementedError


class Candidate(Candidates):
    """One learner, scored by one loss. With folds, `units` holds those."""

    held_out: HeldOut
    loss: Loss
    units: Units

    @property
    def block_outputs(self) -> int:
        by_blocks = self.held_out.partition is None and isinstance(self.held_out.refits, BlockRefits)
        # A block reports failure only as NaN, which cannot tell a loss outside a stated range.
        if not by_blocks or self.loss.range is not None:
            return 0
        return int(self.held_out.singles.prediction.size // self.losses.size)

    def changes(self, tile: Tile) -> TileValues:
        return self.held_out.read_pairs(tile, LossChange(self.loss, self.losses, self.units))

    def sensitivities(self) -> Array:
        if self.held_out.partition is not None:
            return _deviations(self.losses)
        # Without a shortcut this is one fit after n others, and not worth optimising.
        operands = (self.held_out.refits, self.held_out.singles.prediction, self.loss)
        return _sensitivities.program(operands, runs=float(self.held_out.has_shortcut))(*operands)


@staged
def _deviations(losses: Array) -> Array:
    return jnp.abs(losses - jnp.mean(losses))


@staged
def _sensitivities(refits: Refits, held_out: Array, loss: Loss) -> Array:
    return _sensitivity_of_rows(loss, held_out, refits.fitted(), refits.y)


@compiled_if_eager
def _sensitivity_of_rows(loss: Loss, held_out: Array, fitted: Array, y: PyTree) -> Array:
    return jax.vmap(loss._sensitivity)(held_out, fitted, y)


@staged
def _score(
    y: PyTree, singles: Singles, loss: Loss, units: Units, sparse: SparseRefits | None
) -> tuple[Array, Flags, PyTree]:
    losses = jax.vmap(loss)(singles.prediction, y).astype(singles.prediction.dtype)
    status = loss_status(losses, loss)
    if units.grouping is not None:
        losses = units.grouping.mean(losses if units.within is None else units.within * losses)
        status = units.grouping.reduce(status, "max", initial=0)
    status |= singles.status
    flags = single_flags(status)
    if (is_rounding := loss._is_rounding(singles.prediction, y)) is not None:
        failure, advice = (ERRORS_LOST, EXACT_FIT) if loss.output == "value" else (CLASSES_LOST, ALL_TIES)
        flags = flags.add(advice if losses.dtype == jnp.float64 else failure, is_rounding)
    changing = None if sparse is None else sparse.changing_pairs(singles)
    return mark_failed(losses, status), flags, changing


def scored(problem: Problem, held_out: HeldOut) -> Candidate:
    """The leave-one-out pass of `problem`, scored by its loss."""
    refits = held_out.refits
    loss = held_out.scored_by(known(problem.loss))
    units = Units.of(problem)
    is_sparse = held_out.has_shortcut and isinstance(refits, SparseRefits)
    losses, flags, changing = _score(refits.y, held_out.singles, loss, units, refits if is_sparse else None)
    if on_host(refits):
        # What follows then runs eagerly, and JAX would keep a program for each operation.
        losses, flags = to_host((losses, flags))
    flags = held_out.flags | flags
    held_out = evolve(held_out, flags=Flags())
    found = Candidate(losses, flags, held_out.work, units.weights, held_out, loss, units, changing=changing)
    if (folds := problem.folds) is None:
        return found
    return evolve(found, units=Shares.of(problem).in_folds(), folds=folds.count)


def candidate_of(
    problem: Problem, options: Options, pairs: object = None, shared: PyTree = None
) -> Candidate:
    """The problem's learner, with flags for its fit to all rows."""
    found = scored(problem, leave_each_out(problem, options, pairs, shared))
    return evolve(found, flags=with_full_fit(found.flags, found.held_out, found.loss))


def combined_work(works: list[Work]) -> Work:
    singles, pairs, flops, _, options = zip(*works, strict=True)
    return Work(min(singles), min(pairs), sum(flops), options=options[0] if len(set(options)) == 1 else WIDE)


def common_block_outputs(candidates: list[Candidate]) -> int:
    outputs = [candidate.block_outputs for candidate in candidates]
    return max(outputs) if all(outputs) else 0


@staged
def combined_sensitivities(parts: list[Array]) -> Array:
    """The sum over the candidates, each relative to its own mean. A part has one candidate's, or a stack."""
    stack = jnp.vstack(parts)
    return jnp.nansum(safe_divide(stack, jnp.mean(stack, axis=-1, keepdims=True)), axis=0)


class Difference(Candidates):
    """The first learner's losses minus the second's, on the same pairs."""

    first: Candidate
    second: Candidate

    @staticmethod
    def of(first: Candidate, second: Candidate) -> "Difference":
        losses, flags = _minus(first.losses, second.losses, first.flags, second.flags)
        work = combined_work([first.work, second.work])
        return Difference(losses, flags, work, first.weights, first, second, folds=first.folds)

    @property
    def block_outputs(self) -> int:
        return common_block_outputs([self.first, self.second])

    def changes(self, tile: Tile) -> TileValues:
        return _subtract(self.first.changes(tile), self.second.changes(tile))

    def sensitivities(self) -> Array:
        return combined_sensitivities([self.first.sensitivities(), self.second.sensitivities()])


@summary
def _minus(first: Array, second: Array, first_flags: Flags, second_flags: Flags) -> tuple[Array, Flags]:
    return first - second, first_flags | second_flags


@compiled_if_eager
def _subtract(first: TileValues, second: TileValues) -> TileValues:
    # A fused multiply-add would leave a rounding error where the two are equal.
    values = jax.tree.map(lambda a, b: jnp.where(a == b, 0, a - b), first.values, second.values)
    return TileValues(values, first.status | second.status)
