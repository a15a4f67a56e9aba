"""A learner with its held-out losses, checked against its fit to all rows."""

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
from jaxstab._core.numerics import namespace, stop_gradient
from jaxstab._core.pytree import Array, Module, PyTree, evolve, field, not_none, take
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import fit_flags, loss_status, mark_failed, prediction_status, single_flags
from jaxstab._engine.held_out import HeldOut, LossChange, TileValues
from jaxstab._engine.job import Options
from jaxstab._engine.plans import Tile
from jaxstab._engine.singles import leave_each_out
from jaxstab._engine.units import Shares, Units
from jaxstab._runtime.compilation import cached_jit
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
# A cause, its remedy in float32, and the advice in float64.
_ONLY_ROUNDING = (
    "The held-out errors are no larger than the rounding of y, so the losses are noise",
    "Compute in float64.",
    "The learner fits exactly: is y a function of X?",
)
_NEAR_TIES = (
    "The held-out scores are so near a tie that rounding chooses the classes",
    "Compute in float64, or lower the penalty.",
    "Ties go to the first class. Lower the penalty.",
)
# So many refits are compared with the full fit, on at most so many rows.
_MODELS = 6
_PROBES = 256
# A gap counts from this many standard errors.
_FAR = 2.0
# Beside the refits of this many sets and their pairs, those few go unnoticed even in unoptimised code.
_MANY_SETS = 200


def _spread(count: int, n: int) -> np.ndarray:
    return np.unique(np.linspace(0, n - 1, min(count, n)).astype(np.int32))


@cached_jit
def _predictions(refits: Refits, singles: Singles | None) -> tuple[Array, Array, Array | None]:
    """Of the full fit on all rows, with its status, and of a few refits on the probes."""
    if overrides(refits, Refits.fitted):
        fitted = refits.fitted()
        status: Array = np.zeros((), np.int32)  # the preparation has reported on this fit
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
    n = len(held_out)
    score = jax.vmap(loss)
    fitted = fitted.astype(held_out.dtype)
    before = score(held_out, y)
    own = score(fitted, y)
    least = _FAR * jnp.sqrt((jnp.var(before) + jnp.var(own)) / n) + 1e-4 * jnp.abs(jnp.mean(before))
    worse = jnp.mean(own - before) > least
    found = fit_flags(prediction_status(jnp.asarray(status), fitted)).add(FITS_WORSE, worse)
    if few is not None:
        removed = _spread(_MODELS, n)
        probes = _spread(_PROBES, n)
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
    # How many numbers a block holds for each prediction; 0 if the pairs cannot be had by blocks.
    block_outputs: int = field(default=0, kw_only=True)
    # (i, j, valid), if only these pairs can change a loss.
    changing: tuple[Array, Array, Array] | None = field(default=None, kw_only=True)
    folds: int | None = field(default=None, kw_only=True)

    @property
    def n(self) -> int:
        """How many sets are left out in turn: the folds, or else the units."""
        return self.folds or int(self.losses.shape[-1])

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
    # The predictions of the fit to all rows, if its check has made them.
    fitted: Array | None = field(default=None, kw_only=True)

    def changes(self, tile: Tile) -> TileValues:
        return self.held_out.read_pairs(tile, LossChange(self.loss, self.losses, self.units))

    def sensitivities(self) -> Array:
        if self.held_out.partition is not None:
            return _deviations(self.losses)
        refits = self.held_out.refits
        full_fit = refits if self.fitted is None else self.fitted
        operands = (self.loss, self.held_out.singles.prediction, full_fit, refits.y)
        # Without a shortcut this is at most one fit after n others, and not worth optimising.
        return _sensitivities.program(operands, runs=float(self.held_out.has_shortcut))(*operands)


@cached_jit
def _deviations(losses: Array) -> Array:
    return jnp.abs(losses - jnp.mean(losses))


@cached_jit
def _sensitivities(loss: Loss, held_out: Array, full_fit: Refits | Array, y: PyTree) -> Array:
    fitted = full_fit.fitted() if isinstance(full_fit, Refits) else full_fit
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
        cause, remedy, explanation = _ONLY_ROUNDING if loss.output == "value" else _NEAR_TIES
        if losses.dtype == jnp.float64:
            flags = flags.add(Kind("near-rounding", cause, explanation, fails=False), is_rounding)
        else:
            flags = flags.add(Kind("precision", cause, remedy), is_rounding)
    changing = None if sparse is None else sparse.changing_pairs(singles)
    return mark_failed(losses, status), flags, changing


def scored(problem: Problem, held_out: HeldOut) -> Candidate:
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
    # A block reports failure only as NaN, which cannot tell a loss outside a stated range.
    if held_out.has_shortcut and isinstance(refits, BlockRefits) and loss.range is None:
        return evolve(found, block_outputs=held_out.singles.prediction.size // losses.size)
    if problem.folds is None:
        return found
    return evolve(found, units=Shares.of(problem).in_folds(), folds=problem.folds.count)


def candidate_of(
    problem: Problem, options: Options, pairs: object = None, shared: PyTree = None
) -> Candidate:
    """Every interval is about the fit to all rows, so that is checked too."""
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
