"""Limits on a share, from its standard error and the number of trials behind it."""

import numpy as np

from jaxstab._core.numerics import namespace, student_quantile
from jaxstab._core.pytree import Array, Numeric
from jaxstab._inference.approximate import _score_limits, wilson_limits

Limits = tuple[Array, Array]


def quantile(delta: Array, trials: Numeric) -> Array:
    """Student's, at one degree of freedom less than `trials`."""
    xp = namespace(delta, trials)
    return student_quantile(delta, xp.maximum(xp.asarray(trials, delta.dtype) - 1, 2)).astype(delta.dtype)


def _gamma_quantile(shape: Array, level: Array) -> Array:
    """Of Gamma(1), (2) or (3) below its median, by Newton's method on the logarithm of its series."""
    xp, orders = namespace(shape, level), np.arange(1, 16, dtype=level.dtype)
    target = xp.log(level * xp.where(shape > 2, 6, shape))
    log_x = target / shape
    for _ in range(3):
        series = 1 + xp.sum(xp.cumprod(xp.exp(log_x) / (shape + orders)))
        log_x = log_x - (shape * log_x - xp.exp(log_x) + xp.log(series) - target) * series / shape
    return xp.exp(log_x)


def proportion_limits(estimate: Array, trials: Numeric, added: Array, t: Array, delta: Array) -> Limits:
    """Wilson's, with the dependence `added` in two ways, and Poisson's for a count of 1, 2 or 3."""
    xp = namespace(estimate, added)

    def towards_zero(share: Array, limit: Array) -> Array:
        count = xp.round(share * trials)
        if xp is np and count > 3:
            return limit
        rare = xp.minimum(limit, _gamma_quantile(xp.clip(count, 1, 3), delta / 2) / trials)
        return xp.where(count == 0, 0, xp.where(count > 3, limit, rare))

    lower, upper = wilson_limits(estimate, trials, added, t)
    return towards_zero(estimate, lower), 1 - towards_zero(1 - estimate, 1 - upper)


def effective_limits(estimate: Array, variance: Array, t: Array, prior: Numeric, trials: Numeric) -> Limits:
    """Wilson's at the size that has this variance. Where the sample shows none, `prior` makes it `trials`."""
    lower, upper = _score_limits(
        estimate, t**2 * (variance + prior) / (estimate * (1 - estimate) + prior * trials), 0
    )
    xp = namespace(lower)
    return xp.minimum(lower, estimate), xp.maximum(upper, estimate)
