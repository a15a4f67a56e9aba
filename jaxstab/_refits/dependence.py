"""Rows with a time index, whose held-out residuals show that they are not independent."""

import functools

import jax
import jax.numpy as jnp

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.pytree import Array, take
from jaxstab._data.problem import Problem
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import to_host
from jaxstab.losses import _predicted_class

DEPENDENT = Kind(
    "dependent-rows",
    "The held-out residuals of successive times are correlated, so the error on later rows may be far larger",
    'Leave out blocks of time that outlast the correlation, as with groups=X.index.to_period("W").',
    fails=False,
)
# A lag-1 correlation counts from this size, and from this many standard errors.
_LEAST_CORRELATION, _FAR = 0.25, 3.5


@functools.partial(staged, static_argnames=("output", "class_count"))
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


def dependence_flags(problem: Problem, predictions: Array) -> Flags:
    """Advice from the held-out `predictions`. A classifier's residuals are those of its predicted classes."""
    learner, y = problem.learner, problem.y
    class_count = len(learner.classes or ())
    has_residuals = class_count or getattr(y, "size", None) == predictions.size
    if problem.time_order is None or not has_residuals:
        return Flags()
    found = _is_correlated(predictions, y, problem.time_order, output=learner.output, class_count=class_count)
    return Flags().add(DEPENDENT, to_host(found))
