"""Checks on the held-out residuals: for correlation in time, and for outliers that swamp a closed form."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxstab._contracts.predictions import mean_of, unpacked
from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import bulk_size, central_row, namespace, stop_gradient
from jaxstab._core.pytree import Array, take
from jaxstab._data.checks import per_group
from jaxstab._data.problem import Problem
from jaxstab._engine.faults import SWAMPED
from jaxstab._runtime.compilation import cached_jit, numpy_or_jit
from jaxstab._runtime.linalg import tolerance
from jaxstab._runtime.precision import to_host
from jaxstab.losses import Absolute, GaussianNLL, Huber, Loss, Squared, _predicted_class

DEPENDENT = Kind(
    "dependent-rows",
    "The held-out residuals of successive times are correlated, so the error on later rows may be far larger",
    'Leave out blocks of time that outlast the correlation, as with groups=X.index.to_period("W").',
    fails=False,
)
# A lag-1 correlation counts from this size, and from this many standard errors.
_LEAST_CORRELATION = 0.25
_FAR = 3.5
# A target within this many typical deviations is left to the fit's own estimate of its error.
_ORDINARY = 30


def residual_flags(problem: Problem, held_out: Array, rounding: Array | None, table: bool) -> Flags:
    """In a `table` of pairs each entry must be right, however small beside the others."""
    learner = problem.learner
    loss = problem.loss
    y = problem.y
    flags = Flags()
    is_rounded = rounding is not None and learner.output == "value"
    if problem.time_order is None and not is_rounded:
        return flags
    classes = len(learner.classes or ())
    values = mean_of(unpacked(problem.outline, held_out))
    estimates_y = values is not None and values.size == getattr(y, "size", None)
    if problem.time_order is not None and (classes or estimates_y):
        found = _is_correlated(values, y, problem.time_order, output=learner.output, class_count=classes)
        flags = flags.add(DEPENDENT, to_host(found))
    if not (is_rounded and estimates_y):
        return flags
    # A closed form removes a target by subtracting, so an outlier's rounding stays. That is harmless to the
    # moments of a loss which grows with the outlier as its rounding does.
    swamped = Flags()
    if loss is not None and (
        type(loss) not in (Squared, Absolute, Huber, GaussianNLL) or loss.clip is not None
    ):
        if problem.outline is None:
            swamped = swamped.add(SWAMPED, _swamps_losses(values, y, rounding, loss))
        else:  # a loss on a whole pytree cannot be asked about one part
            swamped = swamped.add(SWAMPED, _swamps_predictions(values, y, rounding, True, True))
    if loss is None or table:
        swamped = swamped.add(SWAMPED, _swamps_predictions(values, y, rounding, loss is None, table))
    return flags | (swamped if problem.grouping is None else per_group(swamped, problem.grouping))


@cached_jit.static("output", "class_count")
def _is_correlated(predictions: Array, y: Array, rows: Array, output: str, class_count: int) -> Array:
    predictions, y = take((predictions, y), rows)
    if class_count:  # a classifier's residuals are those of its predicted classes
        if output != "value":
            predictions = jax.vmap(lambda each: _predicted_class(each, output))(predictions)
        predictions, y = (jax.nn.one_hot(each.astype(jnp.int32), class_count) for each in (predictions, y))
    residuals = y.reshape(len(y), -1) - predictions.reshape(len(y), -1).astype(y.dtype)
    residuals -= jnp.mean(residuals, axis=0, keepdims=True)
    least = max(_LEAST_CORRELATION, _FAR / len(y) ** 0.5)
    return jnp.any(jnp.sum(residuals[1:] * residuals[:-1], axis=0) > least * jnp.sum(residuals**2, axis=0))


class _Errors(NamedTuple):
    """The rounding in each row's predictions: `own`, from its target, and `shared`, from the others'."""

    culprits: Array  # the outliers whose rounding shows beside the other rows, or else the largest
    own: Array
    shared: Array
    deviations: Array  # of the held-out predictions
    spread: Array


def _errors(held_out: Array, y: Array, rounding: Array) -> _Errors:
    xp = namespace(held_out, y, rounding)
    centre = central_row(y)[None]
    sizes = xp.abs(y - centre)
    deviations = xp.abs(held_out - centre)
    spread = bulk_size(sizes)[None]
    outliers = sizes > _ORDINARY * spread
    own = xp.where(outliers, rounding * xp.abs(y - held_out), 0)
    shared = xp.where(outliers.any(axis=0), rounding * (deviations + deviations.mean(axis=0)[None]), 0)
    shows = (rounding * sizes > tolerance(y.dtype) * spread) | (sizes == xp.max(sizes, axis=0)[None])
    return _Errors(_by_row(outliers) & _by_row(shows), own, shared, deviations, spread)


def _by_row(mask: Array) -> Array:
    return namespace(mask).any(mask.reshape(len(mask), -1), axis=1)


@numpy_or_jit
def _swamps_predictions(held_out: Array, y: Array, rounding: Array, own: bool, pairs: bool) -> Array:
    held_out, y = stop_gradient((held_out, y.reshape(held_out.shape)))
    error = _errors(held_out, y, rounding)
    allowed = tolerance(y.dtype)
    # Where all other targets are equal, they alone give a scale.
    spread = namespace(y).where(error.spread > 0, error.spread, jnp.inf)
    alone = _by_row(error.own > allowed * (error.deviations + spread)) & own
    return alone | (error.culprits & (error.shared > allowed * spread).any() & pairs)


@cached_jit
def _swamps_losses(held_out: Array, y: Array, rounding: Array, loss: Loss) -> Array:
    """The rows to blame if rounding moves a loss, held out or where a pair may bring it: near its target."""
    held_out, y, loss = jax.lax.stop_gradient((held_out, y, loss))
    targets = y.reshape(held_out.shape)
    error = _errors(held_out, targets, rounding)
    score = jax.vmap(jax.vmap(loss), (0, None))
    points = jnp.stack([held_out, targets, targets + error.spread])
    before = score(points, y)
    after = score(points + jnp.stack([error.own, error.shared, error.shared]), y)
    moved = jnp.abs(after - before) > tolerance(y.dtype) * (jnp.abs(before) + jnp.mean(jnp.abs(before[0])))
    return moved[0] | (error.culprits & jnp.any(moved[1:]))
