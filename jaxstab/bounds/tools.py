"""The Efron–Stein tools of Abou-Moustafa and Szepesvári (2019), for any statistic of independent rows.

A `statistic` is a pure JAX function from a sample (an array or pytree, rows first) to one number.
Like a formula outside its domain, a limit that does not exist is +inf.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax.scipy.special import logsumexp

from jaxstab._core.numerics import namespace, safe_sqrt, same_rank, unless_failed
from jaxstab._core.pytree import Array, Numeric, PyTree, row_count, take
from jaxstab._results.curves import weighted_norm
from jaxstab._results.interval import check_delta, check_side
from jaxstab._runtime.compilation import cached_jit
from jaxstab._runtime.device import batch_size, cost_of
from jaxstab._runtime.precision import evaluate
from jaxstab.bounds._bound import tail_count
from jaxstab.bounds._constants import Constants, Proxy, check_not_negative, in_unit, measured_proxy
from jaxstab.bounds._efron_stein import EfronStein, sub_gamma

__all__ = [
    "cgf_bound",
    "deviation",
    "moment_from_sub_gamma",
    "removal_proxy",
    "replacement_proxies",
    "sub_gamma_from_moments",
    "sub_gamma_tail",
]

Statistic = Callable[[PyTree], Array]


class Replacement(NamedTuple):
    """`v = Σ(Z − E′Z′ᵢ)²`, `plus = Σ E′(Z − Z′ᵢ)₊²` and `minus = Σ E′(Z − Z′ᵢ)₋²`. All have one mean."""

    v: Array
    plus: Array
    minus: Array


def _value(statistic: Statistic, sample: PyTree) -> Array:
    value = jnp.asarray(statistic(sample))
    if value.shape:
        raise ValueError(f"The statistic must return one number; it returned shape {value.shape}.")
    return value * 1.0


def _map(function: Callable[[Array], Array], count: int, statistic: Statistic, sample: PyTree) -> Array:
    cost = cost_of(jax.jit(functools.partial(_value, statistic)), sample)
    copied = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(sample))
    tile = min(count, batch_size(cost._replace(bytes=cost.bytes + copied)))
    return jax.lax.map(jax.checkpoint(function), jnp.arange(count), batch_size=tile)


@cached_jit.static("statistic")
def _removal(statistic: Statistic, sample: PyTree) -> Proxy:
    n = row_count(sample)
    kept = jnp.arange(n - 1)
    without = _map(
        lambda i: _value(statistic, take(sample, jnp.where(kept >= i, kept + 1, kept))), n, statistic, sample
    )
    proxy = measured_proxy(_value(statistic, sample) - without)
    return in_unit(proxy, jnp.ones_like(proxy.mean))


def removal_proxy(statistic: Statistic, sample: PyTree) -> Proxy:
    """Corollary 1: `mean` is this sample's `V_DEL = Σ(Z − Z₋ᵢ)²`, whose expectation bounds `Var Z`.

    `v`, `c` and `b` are plug-in estimates that treat the n squares as independent.
    """
    return evaluate(functools.partial(_removal, statistic), sample)


@cached_jit.static("statistic")
def _replacement(statistic: Statistic, sample: PyTree, fresh: PyTree) -> Replacement:
    n, m = row_count(sample), row_count(fresh)

    def replaced(k: Array) -> Array:
        return _value(statistic, jax.tree.map(lambda old, new: old.at[k // m].set(new[k % m]), sample, fresh))

    changes = _value(statistic, sample) - _map(replaced, n * m, statistic, sample).reshape(n, m)
    plus, minus = (jnp.sum(jnp.maximum(sign * changes, 0) ** 2) / m for sign in (1, -1))
    return Replacement(jnp.sum(jnp.mean(changes, axis=1) ** 2), plus, minus)


def replacement_proxies(statistic: Statistic, sample: PyTree, fresh: PyTree) -> Replacement:
    """Theorem 1's `V`, and `V₊` and `V₋`, with each row replaced in turn by every row of `fresh`.

    They are exact if `fresh` lists the population. If it is an independent draw, `plus` and `minus` are
    unbiased, and `v` is too large on average.
    """
    return evaluate(functools.partial(_replacement, statistic), sample, fresh)


@cached_jit
def _cgf_bound(proxy: Any, lam: Array, theta: Array, b: Array) -> Array:
    rate = lam / theta
    inside = (lam > 0) & (theta > 0) & (lam * theta < 1) & (lam * b <= 1)
    if isinstance(proxy, Proxy):
        inside &= (rate * proxy.c < 1) & (lam * proxy.b <= 1)
        cgf = rate * proxy.mean + rate**2 * proxy.v / (2 * (1 - rate * proxy.c))
    else:
        cgf = logsumexp(jnp.multiply(*same_rank(rate[..., None], proxy)), axis=-1, b=1 / proxy.shape[-1])
    return unless_failed(inside, lam * theta / (1 - lam * theta) * cgf, jnp.inf)


def cgf_bound(proxy: Proxy | Array, *, lam: float, theta: float, b: float | None = None) -> Array:
    """Theorem 2: `log E exp(λ(Z − EZ)) ≤ λθ/(1 − λθ) · log E exp(λV/θ)`, for `λθ < 1` and `λb ≤ 1`.

    `proxy` is a `Proxy`, or equally likely values of V. Those need `b`: a limit on every `|Z − Z₋ᵢ|` for
    the removal proxy, or 0 for `V₊`.
    """
    if b is None and not isinstance(proxy, Proxy):
        raise ValueError("Values of V need b=: a limit on every |Z − Z₋ᵢ|, or 0 for a replacement proxy.")
    check_not_negative(proxy=proxy, b=b)
    return evaluate(_cgf_bound, proxy, lam * 1.0, theta * 1.0, 0.0 if b is None else b * 1.0)


class _OneStatistic(EfronStein):
    _statistics: ClassVar[int] = 1


def deviation(
    proxy: Proxy, *, delta: float, side: str = "both", a: float | None = None, theta: float | None = None
) -> Array:
    """The ε with `|Z − EZ| ≤ ε` at confidence `1 − delta`: `EfronStein`'s, at its best by default."""
    constants = Constants(2, uniform=0, proxy=(proxy, proxy))
    return _OneStatistic(a, theta)(constants, delta=delta, side=side).terms["I"]


def sub_gamma_tail(v: float, c: float, *, delta: float, side: str = "both") -> Array:
    """Equation (7): `√(2vt) + ct`, which a centred sub-gamma variable passes with chance at most `delta`.

    `t = log(2/δ)`, or `log(1/δ)` for one side.
    """
    check_side(side)
    check_not_negative(v=v, c=c)
    t = namespace(delta).log(tail_count(side) / check_delta(delta))
    return evaluate(lambda v, c, t: safe_sqrt(2 * v * t) + c * t, v * 1.0, c * 1.0, t, like=(v, c))


def moment_from_sub_gamma(v: float, c: float, q: int) -> Array:
    """Theorem 3: `‖X‖_2q ≤ (q!·(8v)^q + (2q)!·(4c)^2q)^(1/2q)` for a centred sub-gamma X and integer q."""
    if q < 1 or q % 1:
        raise ValueError(f"q must be a whole number of at least 1; got {q!r}.")
    check_not_negative(v=v, c=c)

    def norm(v: Array, c: Array) -> Array:
        xp = namespace(v, c)
        gaussian = safe_sqrt(8 * v) * math.exp(math.lgamma(q + 1) / (2 * q))
        exponential = 4 * c * math.exp(math.lgamma(2 * q + 1) / (2 * q))
        return weighted_norm(xp.stack(xp.broadcast_arrays(gaussian, exponential), axis=-1), 1, 2 * q)

    return evaluate(norm, v * 1.0, c * 1.0)


def sub_gamma_from_moments(u: float, w: float, *, non_negative: bool = False) -> tuple[Numeric, Numeric]:
    """Theorem 3's converse: `(v, c)` of a centred X with `‖X‖_2q ≤ max(√(q·u), q·w)` for all integers q ≥ 1.

    With `non_negative`, the norms are those of an uncentred `X ≥ 0`, and `X − EX` gets smaller parameters.
    """
    check_not_negative(u=u, w=w)
    return sub_gamma(u, w) if non_negative else (4 * (1.1 * u + 0.53 * w**2), 1.46 * w)
