"""Confidence limits from independent repeats. Concrete inputs go through NumPy, which compiles nothing."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import namespace, normal_quantile, safe_power
from jaxstab._core.pytree import Array, Numeric
from jaxstab._runtime.compilation import staged
from jaxstab._runtime.precision import working_dtype

_NEWTON_STEPS = 8
_BISECTIONS = 48


def as_dtype(xp: Any, value: Numeric, dtype: Any) -> Array:
    """`asarray`, narrowed where a float64 result is read inside a trace with 64-bit mode off."""
    return xp.asarray(value, dtype if xp is np else jax.dtypes.canonicalize_dtype(dtype))


def weighted_norm(values: Array, weights: Numeric, q: Numeric) -> Array:
    """`(Σ weights·values^q)^(1/q)` over the last axis, for values ≥ 0, without underflow. q may be inf."""
    xp = namespace(values, weights, q)
    values, q = xp.where(weights > 0, values, 0), as_dtype(xp, q, values.dtype)
    largest = xp.max(values, axis=-1)
    scale = xp.where(largest > 0, largest, 1)
    order = xp.where(q == math.inf, 1, q)
    total = xp.sum(weights * safe_power(values / scale[..., None], order[..., None]), axis=-1)
    return xp.where(q == math.inf, largest, scale * safe_power(total, 1 / order))


@staged
def _traced_beta_quantile(a: Array, b: Array, level: Array) -> Array:
    # betainc's logarithm is off by about eps·n·log n, which shows in float32: err on the wide side.
    level = level * jnp.exp(-jnp.finfo(level.dtype).eps * (a + b) * jnp.log(a + b))
    fixed = jax.lax.stop_gradient(level)

    def halve(_: Array, ends: tuple[Array, Array]) -> tuple[Array, Array]:
        middle = (ends[0] + ends[1]) / 2
        below = jax.scipy.special.betainc(a, b, jax.nn.sigmoid(middle)) < fixed
        return jnp.where(below, middle, ends[0]), jnp.where(below, ends[1], middle)

    reach = jnp.full_like(a + b + fixed, 40)
    logit = jax.lax.fori_loop(0, _BISECTIONS, halve, (-reach, reach))[0]
    log_slope = a * jax.nn.log_sigmoid(logit) + b * jax.nn.log_sigmoid(-logit)
    # This adds zero, and the implicit derivative in `level`.
    return logit + (level - fixed) / jnp.exp(log_slope - jax.scipy.special.betaln(a, b))


def binomial_limit(count: Array, trials: int, delta: Array, side: str = "upper") -> Array:
    """Clopper and Pearson's exact limit on a probability."""
    xp = namespace(count, delta)
    # An upper limit is one minus the lower limit for the other outcome.
    seen = count if side == "lower" else trials - count
    a = xp.maximum(seen, 1)
    b = trials - a + 1
    if xp is np:
        from scipy.special import betainccinv, betaincinv

        a, b = np.float64(a), np.float64(b)
        limit = betaincinv(a, b, delta) if side == "lower" else betainccinv(b, a, delta)
    else:
        dtype = working_dtype((count, delta))
        logit = _traced_beta_quantile(*(jnp.asarray(x, dtype) for x in (a, b, delta)))
        # The search resolves one minus an upper limit, so only to eps.
        upper = jnp.minimum(jax.nn.sigmoid(-logit) + 4 * jnp.finfo(dtype).eps, 1)
        limit = jax.nn.sigmoid(logit) if side == "lower" else upper
    return xp.where(seen > 0, limit, 0 if side == "lower" else 1)


def chernoff_upper(mean: Array, trials: int, delta: Numeric) -> Array:
    """An upper limit on the expectation of independent values in [0, 1] (Hoeffding 1963, Theorem 1).

    It solves `trials·KL(mean ‖ m) = log(1/delta)`. That is convex in `t = −log(1 − m)`, so Newton's steps
    from above stay above the root.
    """
    xp = namespace(mean, delta)
    mean = np.asarray(mean, np.float64) if xp is np else jnp.asarray(mean)
    edge = 1 - float(np.finfo(mean.dtype).eps)
    p, budget = xp.clip(mean, 1e-30, edge), -xp.log(delta) / trials
    entropy = -p * xp.log(p) - (1 - p) * xp.log1p(-p)
    bernstein = p + xp.sqrt(2 * p * budget) + 2 * budget
    t = xp.where(bernstein < edge, -xp.log1p(-xp.minimum(bernstein, edge)), (budget + entropy) / (1 - p))
    for _ in range(_NEWTON_STEPS):
        m = -xp.expm1(-t)
        t = t - ((1 - p) * t - p * xp.log(m) - entropy - budget) / (1 - p / m)
    return -xp.expm1(-t)


def norm_limit(values: Array, q: Numeric, width: float, delta: float | Array, side: str) -> Array:
    """A limit on `(E values^q)^(1/q)` from independent values in [0, width] along the last axis.

    It is rigorous for a finite width. Otherwise it is a normal approximation on the log scale.
    """
    xp, trials = namespace(values, q, delta), values.shape[-1]
    values = np.asarray(values, np.float64) if xp is np else jnp.asarray(values)
    q = xp.asarray(q, values.dtype)
    order = xp.where(q == math.inf, 1, q)
    norm = weighted_norm(values, 1 / trials, order)
    if math.isfinite(width):
        mean = safe_power(norm / width, order)
        if side == "upper":
            limit = width * chernoff_upper(mean, trials, delta) ** (1 / order)
        else:
            limit = width * safe_power(1 - chernoff_upper(1 - mean, trials, delta), 1 / order)
    else:
        relative = safe_power(values / xp.where(norm > 0, norm, 1)[..., None], order[..., None])
        error = safe_power(xp.var(relative, axis=-1) / max(trials - 1, 1), 0.5) * normal_quantile(delta)
        limit = norm * xp.exp((error if side == "upper" else -error) / order)
    return xp.where(q == math.inf, width if side == "upper" else xp.max(values, axis=-1), limit)
