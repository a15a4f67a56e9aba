"""Bounds from the moments of the error, and Bousquet and Elisseeff's from uniform stability."""

import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags
from jaxstab._core.numerics import mean_norm
from jaxstab._core.pytree import Array, evolve, not_none
from jaxstab.bounds._bound import Bound, outside_domain, tail_count
from jaxstab.bounds._constants import Constants, centring_norm, chaining_factor

_NEEDS_RANGE = "needs a loss with a finite range. Clip the loss, or use SecondMoment"
# The best order is about log(1/δ) at most, and float64 holds no δ below e^−745.
_HIGHEST_ORDER = 1024.0


def lacks_moments(constants: Constants) -> str | None:
    if constants._beta_order < 2:
        return "needs beta of order 2 or higher, or uniform"
    if constants._top_order < 2:
        return "needs a loss with a range, or spread of order 2 or higher"
    return None


def root_sum_of_squares(first: Array, second: Array) -> Array:
    """Unlike `jnp.hypot`, it has derivatives where the two are equal, or are both 0."""
    return math.sqrt(2) * mean_norm(jnp.stack([first, second]), 2)


class WithSplit(Bound):
    """A bound that spends the share `split` of delta on an exponential tail, and the rest on Markov's."""

    split: float | Array | None = None

    free = ("split",)

    def _shares(self, delta: Array, side: str) -> tuple[Array, Array]:
        """`log(2/δ₁)`, or `log(1/δ₁)` for one side, and δ₂."""
        split = not_none(self.split)
        return jnp.log(tail_count(side) / (split * delta)), (1 - split) * delta

    def faults(self, given: Any, delta: Array, side: str) -> Flags:
        split = not_none(self.split)
        return outside_domain("split is outside (0, 1)", (split > 0) & (split < 1))

    def place(self, z: Array, given: Any, delta: Array, side: str) -> Self:
        return evolve(self, split=jax.nn.sigmoid(z[0]) * (1 - 2 * jnp.finfo(z.dtype).eps))


class SecondMoment(Bound):
    """Chebyshev's inequality on the error: `radius = (√(s₂²/n + β₂(n−1)²) + β₂(n)) / √δ`.

    It needs only order 2, and shrinks whenever `β₂ → 0`. One side has the same radius as both.
    """

    name = "second-moment"
    lacks = staticmethod(lacks_moments)

    def terms(self, given: Constants, delta: Array, side: str) -> dict[str, Array]:
        deviation = root_sum_of_squares(given._spread(2.0) / jnp.sqrt(given.n), given._beta(2.0, before=True))
        return {"deviation": deviation / jnp.sqrt(delta), "shift": given._beta(2.0) / jnp.sqrt(delta)}


class Bernstein(WithSplit):
    """Bernstein's inequality on the error's independent part, and Chebyshev's on the rest:

        radius = √(2·s₂²·L/n) + M·L/(3n) + (√2·β₂(n−1) + β₂(n)) / √(δ − δ₁)

    `split` is `δ₁/δ`, and `L = log(2/δ₁)`, or `log(1/δ₁)` for one side.
    """

    name = "Bernstein"

    def lacks(self, constants: Constants) -> str | None:
        return _NEEDS_RANGE if constants._width() is None else lacks_moments(constants)

    def terms(self, given: Constants, delta: Array, side: str) -> dict[str, Array]:
        log_term, rest = self._shares(delta, side)
        remainder = math.sqrt(2) * given._beta(2.0, before=True) + given._beta(2.0)
        return {
            "sampling": given._spread(2.0) * jnp.sqrt(2 * log_term / given.n),
            "range": not_none(given._width()) * log_term / (3 * given.n),
            "stability": remainder / jnp.sqrt(rest),
        }


class Moment(Bound):
    """Markov's inequality on the error's moment of a free real order `q ≥ 2`:

        radius = δ^(−1/q) · (β_q(n) + s_q·√((q−1)/n) + H·c_q²·β_q(n−1))

    with `c_q = 2^(1−2/q)` and `H = min(√((q−1)n), (q−1)·⌈log₂ n⌉)`. One side has the same radius as both.
    """

    q: float | None = None

    name = "moment"
    free = ("q",)
    lacks = staticmethod(lacks_moments)

    def terms(self, given: Constants, delta: Array, side: str) -> dict[str, Array]:
        q = not_none(self.q)
        markov = delta ** (-1 / q)
        chaining = chaining_factor(q, given.n)
        return {
            "shift": markov * given._beta(q),
            "sampling": markov * given._spread(q) * jnp.sqrt((q - 1) / given.n),
            "stability": markov * chaining * centring_norm(q) ** 2 * given._beta(q, before=True),
        }

    def faults(self, given: Constants, delta: Array, side: str) -> Flags:
        q = not_none(self.q)
        cause = "q is below 2, infinite, or above the highest order that the constants hold"
        return outside_domain(cause, (q >= 2) & (q <= given._top_order) & jnp.isfinite(q))

    def starts(self, given: Constants, delta: Array, side: str) -> Array:
        # Interpolated norms have a kink at each stored order, so the radius may have several minima.
        return np.array([[-6.0], [-2.5], [-1.2], [0.0], [3.0]])

    def place(self, z: Array, given: Constants, delta: Array, side: str) -> Self:
        top = min(given._top_order, _HIGHEST_ORDER)
        return evolve(self, q=jnp.clip(2 * (top / 2) ** jax.nn.sigmoid(z[0]), 2, top))


class BousquetElisseeff(Bound):
    """Bousquet and Elisseeff (2002), Theorem 12: `radius = β∞ + (4n·β∞ + M)·√(L/(2n))`.

    `L = log(2/δ)`, or `log(1/δ)` for one side. It needs uniform stability and a loss with a range.
    """

    name = "Bousquet–Elisseeff"

    def lacks(self, constants: Constants) -> str | None:
        if constants._width() is None:
            return _NEEDS_RANGE
        if constants.uniform is None and math.inf not in (constants.beta or {}):
            return "needs uniform stability: uniform=, or math.inf among the orders"
        return None

    def terms(self, given: Constants, delta: Array, side: str) -> dict[str, Array]:
        beta = given._beta(math.inf)
        root = jnp.sqrt(jnp.log(tail_count(side) / delta) / (2 * given.n))
        return {
            "shift": beta,
            "stability": 4 * given.n * beta * root,
            "range": not_none(given._width()) * root,
        }
