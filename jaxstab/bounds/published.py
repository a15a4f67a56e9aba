"""Lemmas 1, 2, 3 and 5 and Theorem 4 of Abou-Moustafa and Szepesvári (2019), exactly as printed.

They are unsound, and serve only to reproduce the paper: every interval here has the guarantee "none".
For a learner that ignores its data, Theorem 4's radius tends to 0 as `a` grows. Use `js.bounds.EfronStein`.

`growth=(u, w)` is read as the paper defines it, `n·β_4q² ≤ max(√(q·u), q·w)`, and is fitted if left out.
The formulas are two-sided, and `side` does not change them.
"""

import functools
import math
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.numerics import safe_sqrt, same_rank, unless_failed
from jaxstab._core.pytree import Array, Numeric, evolve, field, not_none, take
from jaxstab._runtime.precision import evaluate
from jaxstab.bounds._bound import Bound, _compiled, outside_domain
from jaxstab.bounds._constants import Constants, Proxy, normalised, read_constants
from jaxstab.bounds._efron_stein import ORDERS, Given, envelopes, natural_start

__all__ = ["Lemma1", "Lemma3", "Lemma5", "Theorem4", "lemma_2"]


def _lemma_1(a: Numeric, proxy: Proxy, log_term: Array) -> dict[str, Array]:
    """Its two terms, for `a` in the proxy's unit."""
    a, unit, mean, v, c = same_rank(a, proxy._unit, proxy.mean, proxy.v, proxy.c)
    return {
        "linear": unit * 2 / 3 * (a * c + 1 / a) * log_term,
        "root": unit * 2 * safe_sqrt((mean + a**2 * v / 2) * log_term),
    }


class Lemma1(Bound):
    """`|Z − EZ| ≤ (2/3)(a·c + 1/a)·log(1/δ) + 2√((EV + a²v/2)·log(1/δ))`, on the proxy of term I."""

    a: float | Array | None = None

    name = "Lemma 1 as published"
    free = ("a",)
    guarantee = "none"
    starts = natural_start

    def lacks(self, constants: Constants) -> str | None:
        return None if constants.proxy or constants._measured else "needs proxy=(EV, v, c)"

    def _proxy(self, constants: Constants, log_term: Array) -> Proxy:
        return constants.proxy[0] if constants.proxy else take(constants._measured, 0)

    def prepare(self, constants: Constants, delta: Array, side: str) -> Given:
        log_term = -jnp.log(delta)
        shift = constants._beta(2.0) if isinstance(self, Theorem4) else 0.0
        return Given(normalised(self._proxy(constants, log_term), log_term), log_term, shift)

    def terms(self, given: Given, delta: Array, side: str) -> dict[str, Array]:
        return _lemma_1(not_none(self.a) * given.proxy._unit, given.proxy, given.log_term)

    def faults(self, given: Given, delta: Array, side: str) -> Flags:
        return outside_domain("a is not positive", not_none(self.a) * given.proxy._unit > 0)

    def place(self, z: Array, given: Given, delta: Array, side: str) -> Self:
        return evolve(self, a=jnp.exp(z[0]) / given.proxy._unit)


def lemma_2(constants: Any, q: float = 0.5) -> Array:
    """`‖V_DEL‖_2q ≤ n·β_4q(n−1)²`, which at q = 1/2 limits `E V_DEL`. It lacks the sampling term.

    >>> print(js.bounds.published.lemma_2(js.Constants(100, beta={2: 0.1})).round(6))
    1.0
    """
    given = read_constants(constants, np.asarray(0.05))
    if not 2 <= 4 * q <= given._beta_order:
        raise ValueError(f"lemma_2 needs q of at least 1/2, and beta of order 4q or higher; got q = {q!r}.")
    return evaluate(functools.partial(_compiled, _lemma_2, "both"), Lemma3(q=q), given, 0.05, like=given)


def _lemma_2(bound: "Lemma3", constants: Constants, delta: Array, side: str) -> Array:
    beta = constants._beta(bound._order, before=True)
    return unless_failed(constants.ok, constants.n * beta**2, math.inf)


class _FromStability(Lemma1):
    # 0 for term I, which reads β at size n − 1, and 1 for term II.
    _term: ClassVar[int] = 0
    _order: ClassVar[Any] = 2.0

    def lacks(self, constants: Constants) -> str | None:
        if constants._beta_order < self._order:
            return f"needs beta of order {self._order:g} or higher"
        if constants.growth is None and constants._width() is None and constants._beta_order < math.inf:
            return "needs growth=(u, w), or a range or uniform stability to fit them from"
        return None

    def _proxy(self, constants: Constants, log_term: Array) -> Proxy:
        def root(q: Numeric) -> Array:
            return jnp.sqrt(constants.n) * constants._beta(q, before=self._term == 0)

        def proxy(u: float | Array, w: float | Array, unit: float | Array = 1.0) -> Proxy:
            return Proxy((root(self._order) / unit) ** 2, 2 * (2.2 * u + 1.07 * w**2), 1.46 * w, _unit=unit)

        if constants.growth is not None:
            return proxy(*constants.growth[self._term])
        roots = root(jnp.asarray(ORDERS, log_term.dtype))
        unit = jax.lax.stop_gradient(jnp.where(roots[-1] > 0, roots[-1], 1))
        us, ws = envelopes((roots / unit) ** 2)
        grid = np.geomspace(0.1, 10, 200).astype(log_term.dtype)[:, None]
        radii = sum(_lemma_1(grid, normalised(proxy(us, ws, unit), log_term), log_term).values())
        best = jnp.argmin(jnp.min(radii, axis=0))
        return proxy(us[best], ws[best], unit)


class Lemma3(_FromStability):
    """Term I, `|R̂ − E R̂|`: Lemma 1 with `EV = n·β_4q(n−1)²`, `v/2 = 2.2u₁ + 1.07w₁²` and `c = 1.46w₁`.

    The paper prints `β_4q` and leaves q unbound. The default, q = 1/2, gives the `β₂` of its Theorem 4.
    """

    q: float = field(static=True, default=0.5)

    name = "Lemma 3 as published"

    def __post_init__(self) -> None:
        if not self.q >= 0.5:
            raise ValueError(f"q must be at least 1/2; got {self.q!r}.")

    @property
    def _order(self) -> float:
        return 4.0 * self.q


class Lemma5(_FromStability):
    """Term II, `|R − E R|`: Lemma 1 with `EV = n·β₂(n)²`, `v/2 = 2.2u₂ + 1.07w₂²` and `c = 1.46w₂`."""

    name = "Lemma 5 as published"
    _term = 1


class Theorem4(_FromStability):
    """`|R̂ − R| ≤ β₂(n) + 4√((n·β₂(n−1)² + C₁)·log(1/δ)) + C₂·log(1/δ)`,

    with `C₁ = 2.2a²u₁ + 1.07a²w₁²` and `C₂ = (4/3)(1.46a·w₁ + 1/a)`.
    """

    name = "Theorem 4 as published"

    def terms(self, given: Given, delta: Array, side: str) -> dict[str, Array]:
        doubled = {name: 2 * term for name, term in super().terms(given, delta, side).items()}
        return {"shift": given.bias, **doubled}
