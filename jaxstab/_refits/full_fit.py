"""Every interval is about the fit to all rows, so that fit is compared with the refits."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.learner import Refits, Singles, SparseRefits, fit_and_predict, overrides
from jaxstab._contracts.loss import Loss
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import held, namespace
from jaxstab._core.pytree import Array, PyTree, take
from jaxstab._refits.faults import fit_flags, prediction_status
from jaxstab._refits.held_out import HeldOut
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import to_host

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


def _spread(count: int, n: int) -> np.ndarray:
    return np.unique(np.linspace(0, n - 1, min(count, n)).astype(np.int32))


@staged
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


@staged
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


def with_full_fit(flags: Flags, held_out: HeldOut, loss: Loss) -> Flags:
    """`flags`, with those for a full fit that fails or is unlike the refits."""
    # These refits are steps from the full fit, or leave most of its predictions as they are.
    if held_out.refits.changes or isinstance(held_out.refits, SparseRefits):
        return flags
    refits, singles, loss = held((held_out.refits, held_out.singles, loss))
    operands = (refits, singles if held_out.partition is None else None)
    # A few fits among many are not worth optimising.
    found = _predictions.program(operands, runs=0.01)(*operands)
    return to_host(_with_findings(flags, loss, refits.y, singles.prediction, *found))
