"""Learners with their held-out losses, checked against the fit to all rows: one, or the difference of two."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import (
    BlockRefits,
    Refits,
    Singles,
    SparseRefits,
    Work,
    fit_and_predict,
    overrides,
)
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, safe_divide, stop_gradient
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, not_none, take
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import (
    ALL_TIES,
    CLASSES_LOST,
    ERRORS_LOST,
    EXACT_FIT,
    fit_flags,
    loss_status,
    mark_failed,
    prediction_status,
    single_flags,
)
from jaxstab._engine.held_out import HeldOut, LossChange, TileValues
from jaxstab._engine.job import Options, compiled_if_eager
from jaxstab._engine.plans import Tile
from jaxstab._engine.singles import leave_each_out
from jaxstab._engine.units import Shares, Units
from jaxstab._runtime.compilation import XLA_WIDE_VECTORS, cached_jit, numpy_or_jit
from jaxstab._runtime.precision import on_host, to_host

_REMEDY = (
    "The interval may miss its risk. Look at it with js.fit, and regularise the learner or use js.certify."
)
FITS_WORSE = Kind(
    "full-fit",
    "The model fitted to all rows does worse on them than the refits that left them out",
    _REMEDY,
    fails=False,
)
FITS_OTHERWISE = Kind(
    "full-fit",
    "The model fitted to all rows has a training error far from those of the refits that lack one row",
    _REMEDY,
    fails=False,
)
NEVER_MOVES = Kind(
    "never-refits",
    "No held-out prediction differs from that of the fit to all rows",
    "If the learner holds a model that was trained on these rows before, this is its training error: "
    "move the training into fit.",
    fails=False,
)
# Refits compared, on at most this many rows.
_MODELS, _PROBES = 6, 256
# A gap counts from this many standard errors.
_FAR = 2.0
# Beside the refits of this many sets and their pairs, those few go unnoticed even in unoptimised code.
_MANY_SETS = 200


def _spread(count: int, n: int) -> np.ndarray:
    return np.unique(np.linspace(0, n - 1, min(count, n)).astype(np.int32))


@cached_jit
def _predictions(refits: Refits, singles: Singles | None) -> tuple[Array, Any, Array | None]:
    """Of the full fit on all rows, with its status, and of a few refits on the probes."""
    status: Array
    if overrides(refits, Refits.fitted):
        fitted, status = refits.fitted(), np.zeros((), np.int32)  # the preparation has reported on this fit
    else:
        fitted, status = fit_and_predict(
            refits.learner, refits.X, refits.y, refits.predict_inputs, refits._metadata
        )
    removed, probes = (namespace(refits).asarray(_spread(count, refits.n)) for count in (_MODELS, _PROBES))
    return fitted, status, None if singles is None else refits.predict_without(singles, removed, probes)


@cached_jit
def _with_findings(
    flags: Flags, loss: Loss, y: PyTree, held_out: Array, fitted: Array, status: Array, few: Array | None
) -> Flags:
    n, score, fitted = len(held_out), jax.vmap(loss), fitted.astype(held_out.dtype)
    before, own = score(held_out, y), score(fitted, y)
    least = _FAR * jnp.sqrt((jnp.var(before) + jnp.var(own)) / n) + 1e-4 * jnp.abs(jnp.mean(before))
    worse = jnp.mean(own - before) > least
    found = fit_flags(prediction_status(jnp.asarray(status), fitted)).add(FITS_WORSE, worse)
    if few is not None:
        removed, probes = _spread(_MODELS, n), _spread(_PROBES, n)
        changes = jax.vmap(lambda each: score(each, take(y, probes)) - own[probes])(few.astype(fitted.dtype))
        shifts = jnp.mean(changes, axis=1, where=removed[:, None] != probes)
        # Apart from all of them, by more than they are apart from each other.
        apart = jnp.maximum(jnp.min(shifts), -jnp.max(shifts)) > least + jnp.ptp(shifts)
        found = found.add(FITS_OTHERWISE, apart & ~worse)
    unmoved = jnp.all(fitted == held_out) & jnp.any(fitted != fitted[:1])
    return flags | found.add(NEVER_MOVES, unmoved).where(flags.ok)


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
    """One learner, scored by one loss. With folds, `units` holds those.

    `fitted` holds the predictions of the fit to all rows, if its check has made them.
    """

    held_out: HeldOut
    loss: Loss
    units: Units
    fitted: Array | None = field(default=None, kw_only=True)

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
        refits, held_out = self.held_out.refits, self.held_out.singles.prediction
        if self.fitted is not None:
            return _sensitivity_of_rows(self.loss, held_out, self.fitted, refits.y)
        # Without a shortcut this is one fit after n others, and not worth optimising.
        operands = (refits, held_out, self.loss)
        return _sensitivities.program(operands, runs=float(self.held_out.has_shortcut))(*operands)


@cached_jit
def _deviations(losses: Array) -> Array:
    return jnp.abs(losses - jnp.mean(losses))


@cached_jit
def _sensitivities(refits: Refits, held_out: Array, loss: Loss) -> Array:
    return _sensitivity_of_rows(loss, held_out, refits.fitted(), refits.y)


@compiled_if_eager
def _sensitivity_of_rows(loss: Loss, held_out: Array, fitted: Array, y: PyTree) -> Array:
    return jax.vmap(loss._sensitivity)(held_out, fitted, y)


@cached_jit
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
    loss = held_out.scored_by(not_none(problem.loss))
    units = Units.of(problem)
    is_sparse = held_out.has_shortcut and isinstance(refits, SparseRefits)
    losses, flags, changing = _score(refits.y, held_out.singles, loss, units, refits if is_sparse else None)
    if on_host(refits):
        # What follows then runs eagerly, and JAX would keep a program for each operation.
        losses, flags = to_host((losses, flags))
    flags = held_out.flags | flags
    held_out = evolve(held_out, flags=Flags())
    found = Candidate(losses, flags, held_out.work, units.weights, held_out, loss, units, changing=changing)
    if problem.folds is None:
        return found
    return evolve(found, units=Shares.of(problem).in_folds(), folds=problem.folds.count)


def candidate_of(
    problem: Problem, options: Options, pairs: object = None, shared: PyTree = None
) -> Candidate:
    """The problem's learner. Every interval is about its fit to all rows, so that is checked too."""
    found = scored(problem, leave_each_out(problem, options, pairs, shared))
    held_out = found.held_out
    # These refits are steps from the full fit, or leave most of its predictions as they are.
    if held_out.refits.changes or isinstance(held_out.refits, SparseRefits):
        return found
    refits, singles, loss = stop_gradient((held_out.refits, held_out.singles, found.loss))
    operands = (refits, singles if held_out.partition is None else None)
    # A few fits among many are not worth optimising.
    runs = 0 if found.n >= _MANY_SETS else 0.01
    fitted, status, few = _predictions.program(operands, runs=runs)(*operands)
    flags = _with_findings(found.flags, loss, refits.y, singles.prediction, fitted, status, few)
    return evolve(found, flags=to_host(flags), fitted=fitted)


def combined_work(works: list[Work]) -> Work:
    singles, pairs, flops, _, options = zip(*works, strict=True)
    common = options[0] if len(set(options)) == 1 else XLA_WIDE_VECTORS
    return Work(min(singles), min(pairs), sum(flops), options=common)


def common_block_outputs(candidates: list[Candidate]) -> int:
    outputs = [candidate.block_outputs for candidate in candidates]
    return max(outputs) if all(outputs) else 0


@cached_jit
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


@numpy_or_jit
def _minus(first: Array, second: Array, first_flags: Flags, second_flags: Flags) -> tuple[Array, Flags]:
    return first - second, first_flags | second_flags


@compiled_if_eager
def _subtract(first: TileValues, second: TileValues) -> TileValues:
    # A fused multiply-add would leave a rounding error where the two are equal.
    values = jax.tree.map(lambda a, b: jnp.where(a == b, 0, a - b), first.values, second.values)
    return TileValues(values, first.status | second.status)
