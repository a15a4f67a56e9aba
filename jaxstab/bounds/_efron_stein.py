"""The exponential Efron–Stein bound of Abou-Moustafa and Szepesvári (2019), from L_q stability."""

import functools
import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt, same_rank, stop_gradient
from jaxstab._core.pytree import Array, Module, Numeric, evolve, field, is_concrete, not_none
from jaxstab.bounds._bound import REACH, Bound, at_optimum, outside_domain, run_job, tail_count
from jaxstab.bounds._classical import lacks_moments
from jaxstab.bounds._constants import Constants, Proxy, in_unit, natural_size, normalised

# The table holds q = 1..32, and then one entry that stands for all higher q.
_TABLE = np.arange(1.0, 34.0)
ORDERS = np.append(4 * _TABLE[:-1], math.inf)
_GRID_POINTS = 32
_GRID_STEPS = 2 * REACH / _GRID_POINTS ** np.arange(1.0, 7.0)


class Growth(Module):
    """Assumptions 2 and 3 as fitted: `moments[..., k] ≤ max(√(q[k]·u), q[k]·w)`, for terms I and II.

    `moments` bounds the L_2q norms of a term's variance proxy. Its last entry holds for every higher q.
    """

    q: Array
    moments: Array
    u: Array
    w: Array


def change_norms(constants: Constants, p: Numeric) -> Array:
    """The L_p norm of the change on removing a row: of the estimate, then of the true risk."""
    of_estimate = constants._spread(p) / constants.n + constants._beta(p, before=True)
    return jnp.stack([of_estimate, constants._beta(p)])


def envelopes(moments: Array) -> tuple[Array, Array]:
    """For each k, the least `(u, w)` with u covering the first k of `moments` and w the rest."""
    first = np.arange(len(_TABLE) + 1)[:, None] > np.arange(len(_TABLE))
    moments, q = same_rank(moments[..., None, :], _TABLE.astype(moments.dtype))
    u = jnp.max(jnp.where(first, moments**2 / q, 0), axis=-1)
    return u, jnp.max(jnp.where(first, 0, moments / q), axis=-1)


def sub_gamma(u: float | Array, w: float | Array) -> tuple[float | Array, float | Array]:
    """`(v, c)` of a non-negative variable whose L_2q norms are at most `max(√(q·u), q·w)`."""
    return 2 * (u + w**2), math.e / 2 * w


def _edge(proxy: Proxy, theta: Numeric) -> Array:
    """The least `1/a` that leaves room for `theta`, with a margin for rounding."""
    margin = 1 + 16 * jnp.finfo(jnp.result_type(proxy.c)).eps
    return namespace(proxy, theta).maximum(proxy.b, safe_sqrt(proxy.c / theta) * margin)


def _at_best_theta(z: Array, proxy: Proxy) -> tuple[Array, Array, Array, Array]:
    """`(a, room, excess, odds)` at the `a` that `z` places, and the best θ for it.

    There `ε = L/a + a·excess/room` with `room = 1 − c·a²`, and `θ = c·a² + room·odds/(1 + odds)`.
    """
    a = 1 / (_edge(proxy, 1) + namespace(z, proxy).exp(-z))
    room = 1 - proxy.c * a**2
    tail = a**2 * proxy.v / (2 * room)
    root = safe_sqrt(tail * (tail + proxy.mean))
    return a, room, proxy.mean + 2 * (tail + root), safe_divide(tail, root)


def _least_z(proxy: Proxy, log_term: Array) -> Array:
    """The `z` that minimises ε. Its slope rises with `a`, and ever finer grids find the change of sign."""
    xp = namespace(proxy, log_term)
    dtype = log_term.dtype
    # A grid's points run along a new last axis.
    proxy = jax.tree.map(lambda leaf: leaf[..., None], proxy)
    points = np.arange(1, _GRID_POINTS, dtype=dtype).reshape((1,) * (proxy.mean.ndim - 1) + (-1,))

    def refine(low: Any, step: Array) -> Any:
        a, room, excess, odds = _at_best_theta(low[..., None] + step * points, proxy)
        falls = a**2 * excess * (2 * (1 + odds) - room) < log_term * room**2
        return low + step * xp.sum(falls, axis=-1, dtype=dtype)

    low = np.full(proxy.mean.shape[:-1], -REACH, dtype)
    steps = _GRID_STEPS.astype(dtype)
    if xp is np:
        return functools.reduce(refine, steps, low)
    return jax.lax.scan(lambda low, step: (refine(low, step), None), low, steps)[0]


def _profile(z: Array, proxy: Proxy, log_term: Array) -> Array:
    """ε at the `a` that `z` places and the best θ for it."""
    a, room, excess, _ = _at_best_theta(z, proxy)
    epsilon = log_term / a + a * excess / room
    return namespace(z, proxy).where(_is_constant(proxy), 0, proxy._unit * epsilon)


@jax.custom_jvp
def least_deviation(proxy: Proxy, log_term: Array) -> Array:
    """The least ε over `a` and θ."""
    return _profile(_least_z(proxy, log_term), proxy, log_term)


@least_deviation.defjvp
def _envelope_theorem(primals: tuple[Proxy, Array], tangents: tuple[Proxy, Array]) -> tuple[Array, Array]:
    """A first derivative holds the optimum fixed. Only a higher one reaches `at_optimum`'s implicit solve."""
    z = _least_z(*stop_gradient(primals))
    z = at_optimum(lambda z, given: _profile(z, *given).sum(), True, z, primals)
    return jax.jvp(functools.partial(_profile, z), primals, tangents)


def fit_growth(constants: Constants, log_term: Array) -> tuple[Growth, Proxy]:
    """The stated or best `(u, w)` for both terms, and the proxies that follow."""
    second = change_norms(constants, 2.0)
    norms = change_norms(constants, jnp.asarray(ORDERS, second.dtype))
    top = jax.lax.stop_gradient(norms[:, -1] * jnp.sqrt(constants.n))
    unit = jnp.where((top > 0) & jnp.isfinite(top) & (constants.growth is None), top, 1)
    mean = constants.n * (second / unit) ** 2
    moments = 4 * constants.n * (norms / unit[:, None]) ** 2
    if constants.growth is not None:
        u, w = (jnp.stack(pair) for pair in zip(*constants.growth, strict=True))
    else:
        us, ws = envelopes(moments)
        candidates = normalised(Proxy(mean[:, None], *sub_gamma(us, ws)), log_term)
        best = jnp.argmin(least_deviation(*stop_gradient((candidates, log_term))), axis=1)[:, None]
        u, w = (jnp.take_along_axis(table, best, axis=1)[:, 0] for table in (us, ws))
    growth = Growth(_TABLE.astype(u.dtype), moments * unit[:, None] ** 2, u * unit**4, w * unit**2)
    return growth, Proxy(mean, *sub_gamma(u, w), jnp.zeros_like(u), _unit=unit)


SOURCES = ("auto", "measured", "stability")

OUTSIDE_DOMAIN = Kind(
    "outside-domain",
    "a and theta are outside the bound's domain, 0 < a ≤ 1/b and c·a² < theta < 1",
    "Leave them out to have them optimised; bound.proxies(...) shows b and c.",
)
_NEEDS_ALL_ORDERS = (
    "needs a limit at every order: a loss with a range, orders up to math.inf, or growth=(u, w)"
)
UNBOUNDED_MOMENTS = Kind(
    "unbounded-moments",
    f"The Efron–Stein bound {_NEEDS_ALL_ORDERS}",
    "Clip the loss, or use the Moment bound.",
)


class Given(NamedTuple):
    """Both terms' proxies, stacked, in a unit near their size; L; term III."""

    proxy: Proxy
    log_term: Array
    bias: Any

    def terms(self, deviations: Array) -> dict[str, Array]:
        return {"I": deviations[0], "II": deviations[1], "III": self.bias}

    def faults(self, of_parameters: Flags) -> Flags:
        """The parameters are blamed only if the proxies are finite."""
        bounded = namespace(self).isfinite(self.proxy.v + self.proxy.c + self.proxy.mean).all()
        return Flags().add(UNBOUNDED_MOMENTS, ~bounded) | of_parameters.where(bounded)


def natural_start(bound: Bound, given: Given, delta: Array, side: str) -> Array:
    """Coordinates that put `1/a` at the proxy's natural size. `Unconstrained` needs their derivative."""
    z = -jnp.log(natural_size(given.proxy, given.log_term))
    return jnp.zeros((1, *bound._shape), z.dtype).at[0, 0].set(z)


def _is_constant(proxy: Proxy) -> Array | bool:
    return (proxy.mean == 0) & (proxy.v == 0) & (proxy.c == 0) & (proxy.b == 0)


def _in_units(a: Numeric | None, proxy: Proxy) -> tuple[Array, Array]:
    """`a` in the proxy's unit, and where it is the limit +inf, which only a constant statistic allows."""
    xp = namespace(a, proxy)
    limit = _is_constant(proxy) & xp.isposinf(a)
    return xp.where(limit, 1, a) * proxy._unit, limit


class _FromProxies(Bound):
    source: str = field(default="auto", kw_only=True)

    _axes: ClassVar[dict[str, int]] = {"a": 1, "theta": 1}
    _flagged_lack = _NEEDS_ALL_ORDERS
    starts = natural_start
    # How many statistics share delta: the estimate and the true risk.
    _statistics: ClassVar[int] = 2

    def __post_init__(self) -> None:
        if self.source not in SOURCES:
            raise ValueError(f"source must be one of {SOURCES}; got {self.source!r}.")
        for name in self.free:
            value = getattr(self, name)
            if isinstance(value, tuple | list):
                value = np.asarray(value, float) if is_concrete(value) else jnp.asarray(value)
                vars(self)[name] = value
            if np.shape(value)[-1:] not in ((), (2,)):
                raise ValueError(
                    f"{name} must be a number, or a pair for terms I and II; got shape {np.shape(value)}. "
                    "For a grid of values use jax.vmap."
                )

    def proxies(self, constants: Any, *, delta: float, side: str = "both") -> Proxy:
        """The `(mean, v, c, b)` that the bound uses, each a pair for terms I and II."""
        return run_job(_proxies, self._cleared(), constants, delta, side)

    def growth(self, constants: Any, *, delta: float, side: str = "both") -> Growth:
        """Assumptions 2 and 3, fitted to the L_q stability in `constants`."""
        return run_job(_growth, evolve(self._cleared(), source="stability"), constants, delta, side)

    def _stated(self, constants: Constants) -> Proxy | tuple[Proxy, Proxy] | None:
        if self.source == "stability":
            return None
        return constants._measured if self.source == "measured" else constants.proxy or constants._measured

    def lacks(self, constants: Constants) -> str | None:
        if constants.averaged:
            return "needs β for every position of the removed row, not its average. Use SecondMoment"
        if self._stated(constants) is not None:
            return None if constants._beta_order >= 1 else "needs beta={1: ...} for its term III"
        if self.source == "measured":
            return 'with source="measured" needs the result of js.stability'
        if (reason := lacks_moments(constants)) is not None:
            return f"{reason}; or else proxy=(EV, v, c)"
        return _NEEDS_ALL_ORDERS if constants.growth is None and constants._top_order < math.inf else None

    def prepare(self, constants: Constants, delta: Array, side: str) -> Given:
        xp = namespace(delta)
        log_term = xp.log(self._statistics * tail_count(side) / delta)
        proxy = self._stated(constants) or fit_growth(constants, log_term)[1]
        if isinstance(proxy, tuple):
            proxy = jax.tree.map(lambda *pair: xp.stack(pair), *proxy)
        if proxy is not constants._measured:  # which already counts in units of its largest change
            proxy = normalised(proxy, log_term)
        return Given(proxy, log_term, constants._beta(1.0))

    @property
    def _shape(self) -> tuple[int, ...]:
        return len(self.free), 2


def _proxies(bound: _FromProxies, constants: Constants, delta: Array, side: str) -> Proxy:
    proxy = bound.prepare(constants, delta - constants.spent, side).proxy
    return in_unit(proxy, jnp.ones_like(proxy._unit))


def _growth(bound: _FromProxies, constants: Constants, delta: Array, side: str) -> Growth:
    return fit_growth(constants, jnp.log(2 * tail_count(side) / (delta - constants.spent)))[0]


class EfronStein(_FromProxies):
    """The exponential Efron–Stein bound: `radius = ε_I(a, θ) + ε_II(a, θ) + β₁`, where

        ε(a, θ) = L/a + a/(1 − θ) · (EV + a²v / (2(θ − c·a²))),    0 < a ≤ 1/b,  c·a² < θ < 1

    and `L = log(4/δ)`, or `log(2/δ)` for one side. Term I is the estimate's deviation from its mean, II the
    true risk's, and III the gap between the two means. `a` and `theta` are each a number or a pair (I, II).

    `source` says where `(EV, v, c, b)` come from: "measured" on a sample, or derived from L_q "stability".
    "auto" takes a stated or measured proxy if there is one.
    """

    a: float | Array | None = None
    theta: float | Array | None = None

    name = "Efron–Stein"
    free = ("a", "theta")

    def terms(self, given: Given, delta: Array, side: str) -> dict[str, Array]:
        proxy, log_term, _ = given
        if self._solves_itself:
            return given.terms(least_deviation(proxy, log_term))
        a, limit = _in_units(self.a, proxy)
        theta = not_none(self.theta)
        excess = proxy.mean + safe_divide(a**2 * proxy.v, 2 * (theta - proxy.c * a**2))
        return given.terms(jnp.where(limit, 0, proxy._unit * (log_term / a + a / (1 - theta) * excess)))

    def faults(self, given: Given, delta: Array, side: str) -> Flags:
        if self._solves_itself:
            return given.faults(Flags())
        a = _in_units(self.a, given.proxy)[0]
        theta = not_none(self.theta)
        within_b = a * given.proxy.b <= 1 + 4 * np.finfo(a.dtype).eps
        inside = (a > 0) & within_b & (given.proxy.c * a**2 < theta) & (theta < 1)
        return given.faults(Flags().add(OUTSIDE_DOMAIN, ~inside.all()))

    @property
    def _solves_itself(self) -> bool:
        # A subclass may have changed the formula.
        return type(self) is EfronStein and self.a is None and self.theta is None

    def _runs_in_numpy(self, constants: Any) -> bool:
        return self._solves_itself and self._stated(constants) is not None and 1 in (constants.beta or {})

    def _solve(self, given: Given) -> Array:
        xp = namespace(given)
        z = _least_z(given.proxy, given.log_term)
        odds = _at_best_theta(z, given.proxy)[-1]
        return xp.stack([z, xp.maximum(xp.log(odds), -REACH)])

    def starts(self, given: Given, delta: Array, side: str) -> Array:
        natural = natural_start(self, given, delta, side)
        if self.a is None or self.theta is None:
            return natural
        proxy = given.proxy
        a = _in_units(self.a, proxy)[0]
        beyond_edge = (1 / a - _edge(proxy, 1)) / natural_size(proxy, given.log_term)
        gaps = jnp.stack([beyond_edge, safe_divide(1 - self.theta, self.theta - proxy.c * a**2)])
        return natural - jnp.clip(jnp.log(jnp.where(gaps > 0, gaps, 1)), -6, 6)[None]

    def place(self, z: Array, given: Given, delta: Array, side: str) -> Self:
        xp = namespace(z, given)
        proxy, a, theta = given.proxy, self.a, self.theta
        eps = np.finfo(z.dtype).eps
        if a is None:
            a = 1 / (_edge(proxy, 1 if theta is None else theta) + xp.exp(-z[0])) / proxy._unit
            a = xp.where(_is_constant(proxy), np.inf, a)
        if theta is None:
            floor = proxy.c * _in_units(a, proxy)[0] ** 2 * (1 + 8 * eps)
            # With v = 0 the infimum lies at the floor; just above it, ε equals the infimum to rounding.
            share = xp.where(proxy.v == 0, eps, 1 / (1 + xp.exp(-z[1])))
            theta = floor + (1 - 2 * eps - floor) * share
        return evolve(self, a=a, theta=theta)


class RelaxedEfronStein(_FromProxies):
    """`EfronStein` with Lemma 1, corrected, in place of ε. It holds for every `a > 0`, and is never narrower:

    2·√((EV + a²v/2)·L) + max(b, a·c + 1/a)·L
    """

    a: float | Array | None = None

    name = "relaxed Efron–Stein"
    free = ("a",)

    def terms(self, given: Given, delta: Array, side: str) -> dict[str, Array]:
        proxy, log_term, _ = given
        a, limit = _in_units(self.a, proxy)
        root = 2 * safe_sqrt((proxy.mean + a**2 * proxy.v / 2) * log_term)
        linear = jnp.maximum(proxy.b, a * proxy.c + 1 / a) * log_term
        return given.terms(jnp.where(limit, 0, proxy._unit * (root + linear)))

    def faults(self, given: Given, delta: Array, side: str) -> Flags:
        return given.faults(outside_domain("a is not positive", jnp.all(not_none(self.a) > 0)))

    def place(self, z: Array, given: Given, delta: Array, side: str) -> Self:
        proxy = given.proxy
        # The best a may lie on the kink a·c + 1/a = b, which moves with the constants. So z counts from
        # there, and the envelope theorem still holds.
        kinked = proxy.b**2 > 4 * proxy.c
        kink = jnp.where(kinked, (proxy.b + safe_sqrt(proxy.b**2 - 4 * proxy.c)) / 2, 0)
        inverse = kink + jnp.where((proxy.v == 0) & (proxy.c == 0), jnp.finfo(z.dtype).eps, jnp.exp(-z[0]))
        return evolve(self, a=jnp.where(_is_constant(proxy), jnp.inf, 1 / inverse / proxy._unit))
