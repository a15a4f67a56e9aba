"""Targets so far from the rest that a closed form cannot remove them: it subtracts, and their rounding stays.

That is harmless to the moments of a loss which the outlier dominates too, so the loss is asked.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._contracts.loss import Loss
from jaxstab._core.numerics import held, namespace
from jaxstab._core.outliers import bulk_size, central_row
from jaxstab._core.pytree import Array, PyTree
from jaxstab._runtime.compilation import staged, summary
from jaxstab._runtime.linalg import tolerance
from jaxstab.losses import Absolute, Huber, Squared

# A target within this many typical deviations is left to the fit's own estimate of its error.
_ORDINARY = 30


class _Blur(NamedTuple):
    """The rounding in each row's predictions: `own`, from its target, and `shared`, from the others'."""

    outliers: Array
    own: Array
    shared: Array
    deviations: Array  # of the held-out predictions
    spread: Array


def _blur(held_out: Array, y: Array, rounding: Array) -> _Blur:
    xp = namespace(held_out, y, rounding)
    centre = central_row(y)[None]
    spread, deviations = bulk_size(xp.abs(y - centre))[None], xp.abs(held_out - centre)
    outliers = xp.abs(y - centre) > _ORDINARY * spread
    own = xp.where(outliers, rounding * xp.abs(y - held_out), 0)
    shared = xp.where(outliers.any(axis=0), rounding * (deviations + deviations.mean(axis=0)[None]), 0)
    return _Blur(_by_row(outliers), own, shared, deviations, spread)


def _by_row(mask: Array) -> Array:
    return namespace(mask).any(mask.reshape(len(mask), -1), axis=1)


def _culprits(blur: _Blur, y: Array, rounding: Array) -> Array:
    """The outliers whose rounding shows beside the other rows, or failing that the largest."""
    xp = namespace(blur, y)
    sizes = xp.abs(y - central_row(y)[None])
    is_large = rounding * sizes > tolerance(y.dtype) * blur.spread
    return blur.outliers & _by_row(is_large | (sizes == xp.max(sizes, axis=0)[None]))


@summary
def in_predictions(held_out: Array, y: Array, rounding: Array, own: bool, pairs: bool) -> Array:
    held_out, y = held((held_out, y.reshape(held_out.shape)))
    blur, allowed = _blur(held_out, y, rounding), tolerance(y.dtype)
    # Where all other targets are equal, they alone give a scale.
    spread = namespace(y).where(blur.spread > 0, blur.spread, np.inf)
    alone = _by_row(blur.own > allowed * (blur.deviations + spread)) & own
    return alone | (_culprits(blur, y, rounding) & (blur.shared > allowed * spread).any() & pairs)


@staged
def in_losses(held_out: Array, y: Array, rounding: Array, loss: Loss) -> Array:
    """The rows to blame if a blur moves a loss, held out or where a pair may bring it: near its target."""
    held_out, y, loss = jax.lax.stop_gradient((held_out, y, loss))
    targets = y.reshape(held_out.shape)
    blur, score = _blur(held_out, targets, rounding), functools.partial(_scores, loss, y)
    points = jnp.stack([held_out, targets, targets + blur.spread])
    before, after = score(points), score(points + jnp.stack([blur.own, blur.shared, blur.shared]))
    moved = jnp.abs(after - before) > tolerance(y.dtype) * (jnp.abs(before) + jnp.mean(jnp.abs(before[0])))
    return moved[0] | (_culprits(blur, targets, rounding) & jnp.any(moved[1:]))


def _scores(loss: Loss, y: Array, points: Array) -> Array:
    return jax.vmap(jax.vmap(loss), (0, None))(points, y)


def may_swamp(held_out: Array, y: PyTree, loss: Loss | None) -> bool:
    """False if predictions are not of the targets, or the loss grows with an outlier as its rounding does."""
    grows = loss is not None and type(loss) in (Squared, Absolute, Huber) and loss.clip is None
    return getattr(y, "size", None) == held_out.size and not grows
