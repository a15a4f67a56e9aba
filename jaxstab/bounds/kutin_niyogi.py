"""Bounds on the true risk minus the training error, from almost-everywhere stability.

Kutin and Niyogi, "Almost-everywhere algorithmic stability and generalization error" (2002). A bound takes a
`Stable`, the result of `js.simulate` or `js.stability_curves`, or `js.Constants` with uniform stability.

>>> stable = Stable(10_000, "training", beta=1e-4, failure=1e-12, range=(0, 1), estimate=0.1)
>>> print(f"{CV()(stable, delta=0.05).upper:.4f}")
0.1233
"""

from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import mean_norm, safe_power
from jaxstab._core.pytree import Array, Numeric, evolve, field, not_none
from jaxstab.bounds._bound import Bound, best_start, outside_domain, tail_count
from jaxstab.bounds._classical import WithSplit, root_sum_of_squares
from jaxstab.bounds._constants import centring_norm, chaining_factor
from jaxstab.bounds._kn_constants import (
    IMPLIES,
    DifferenceBounded,
    Stable,
    StableCurve,
    constants,
    read_stable,
)

__all__ = [
    "CV",
    "Deviation",
    "DifferenceBounded",
    "Explicit",
    "McDiarmid",
    "Stable",
    "StableCurve",
    "Theorem29",
    "Theorem32",
    "Theorem44",
    "Theorem45",
    "Theorem46",
    "constants",
]

_USE_EXPLICIT = "The explicit forms, CV above all, hold for every m and η."
_PREMISES = (
    Kind("below-t-min", "The premise τ ≥ 2(λ/m + Mη) fails: the mean gap may exceed τ/2", _USE_EXPLICIT),
    Kind("above-t-max", "The premise τ ≤ √(ΓK/2) fails: η exceeds (δ/4)²", _USE_EXPLICIT),
    Kind("too-few-rows", "The premise Km ≥ 2·log(6mM/τ) fails: η is too large for this m", _USE_EXPLICIT),
)
_USE_DEVIATION = "Deviation holds for every m and η."
X_ABOVE_T_MAX = Kind("above-t-max", "The premise τ ≤ λ√(20K) fails: η exceeds (δ/4)²", _USE_DEVIATION)
X_TOO_FEW_ROWS = Kind(
    "too-few-rows", "The premise Km ≥ 2·log(mb/(1.5τ)) fails: η is too large for this m", _USE_DEVIATION
)
NOT_UNIFORM = Kind("not-uniform", "Uniform stability never fails, but failure is above 0", "Use Explicit.")

# For each premise of the explicit form: the range of a clipped martingale increment in units of β, and how
# many ηM the clipping leaves over.
_EXPLICIT = {"training": (6, 3), "weak_hypothesis": (4, 2), "erm": (4, 2)}


class Points(NamedTuple):
    """m rows, the range's length M, and a vector of points (β, η) that all hold."""

    m: Numeric
    width: Array
    beta: Array
    eta: Array


class OnGap(Bound):
    # A notion, or "erm" for exact ERM with CV stability.
    _needs: ClassVar[Any]

    def read(self, source: Any, delta: Array) -> Stable:
        name = type(self).__name__
        notion = "cv" if self._needs == "erm" else self._needs
        stable = read_stable(source, notion, delta)
        if notion not in IMPLIES[stable.notion]:
            has_cv = "cv" in IMPLIES[stable.notion]
            raise ValueError(
                f"{name} needs {notion} stability, which {stable.notion} stability does not imply. "
                + ("The bound CV applies." if has_cv else "On its own that bounds no generalisation error.")
            )
        if self._needs == "erm" and not stable.erm:
            raise ValueError(
                f"{name} needs a learner that minimises the training error in this loss exactly, with no "
                'penalty. If it does, pass Stable(..., erm=True) or constants(source, "cv", ..., erm=True).'
            )
        return stable

    def prepare(self, constants: Stable, delta: Array, side: str) -> Points:
        width = jnp.asarray(constants._width(), delta.dtype)
        beta, eta = jnp.broadcast_arrays(*jnp.atleast_1d(constants.beta, constants.failure))
        # No change exceeds the range. Unlike a minimum, `where` keeps the whole gradient at equality.
        return Points(constants.n, width, jnp.where(beta > width, width, beta), jnp.where(eta > 1, 1, eta))


class McDiarmid(OnGap):
    """Theorem 3.2 with McDiarmid's own constant: `radius = β + (2mβ + M)·√(L/(2m))`, for uniform stability β.

    `L = log(2/δ)`, or `log(1/δ)` for one side.
    """

    name = "McDiarmid"
    _needs = "uniform_hypothesis"
    _ranges: ClassVar[int] = 1

    def terms(self, given: Points, delta: Array, side: str) -> dict[str, Array]:
        beta = given.beta.min()
        root = jnp.sqrt(jnp.log(tail_count(side) / delta) / (2 * given.m))
        return {
            "mean": beta,
            "stability": 2 * given.m * beta * root,
            "range": self._ranges * given.width * root,
        }

    def faults(self, given: Points, delta: Array, side: str) -> Flags:
        return Flags().add(NOT_UNIFORM, jnp.any(given.eta > 0))


class Theorem32(McDiarmid):
    """Theorem 3.2 as printed: `radius = β + (mβ + M)·√(2L/m)`. `McDiarmid` is never wider."""

    name = "Kutin–Niyogi Theorem 3.2"
    _ranges = 2


class _Exponential(OnGap):
    # Γ = factor·(a·λ + b·M)², as (factor, a, b).
    _gamma: ClassVar[tuple[int, int, int]]

    def terms(self, given: Points, delta: Array, side: str) -> dict[str, Array]:
        factor, of_beta, of_width = self._gamma
        root = jnp.sqrt(factor * jnp.log(4 / delta) / given.m)
        return {"stability": of_beta * given.m * given.beta * root, "range": of_width * given.width * root}

    def _broken(self, given: Points, delta: Array) -> Array:
        """Which of `_PREMISES` fail, along the first axis. They use `η = e^(−Km)`, which may be 0."""
        m, width, beta, eta = given
        tau = sum(self.terms(given, delta, "both").values())
        root = jnp.sqrt(eta)
        return jnp.stack([2 * (beta + width * eta) > tau, root > delta / 4, 6 * m * width * root > tau])

    def prepare(self, constants: Stable, delta: Array, side: str) -> Points:
        """The least β that meets the premises, or else the point that comes nearest."""
        given = super().prepare(constants, delta, side)
        # β = M meets every premise and says nothing: it would hide which premise fails elsewhere.
        trivial = given.beta >= given.width
        usable = ~trivial & ~self._broken(given, delta).any(axis=0)
        nearest = jnp.where(trivial, 2, given.eta)
        k = jnp.argmin(jnp.where(usable.any(), jnp.where(usable, given.beta, jnp.inf), nearest))
        return given._replace(beta=given.beta[k], eta=given.eta[k])

    def faults(self, given: Points, delta: Array, side: str) -> Flags:
        return Flags(_PREMISES, tuple(self._broken(given, delta)[:, None]))


class Theorem44(_Exponential):
    """For training stability `(λ/m, e^(−Km))`: the radius is `τ = √(Γ·log(4/δ)/m)` with `Γ = 1440(λ + M)²`.

    It needs `2(λ/m + M·e^(−Km)) ≤ τ ≤ √(ΓK/2)` and `Km ≥ 2·log(6mM/τ)`. Otherwise the radius is +inf, and
    the findings name each premise that fails. One side has the same radius as both.
    """

    name = "Kutin–Niyogi Theorem 4.4"
    _needs = "training"
    _gamma = (1440, 1, 1)


class Theorem45(_Exponential):
    """`Theorem44` for weak hypothesis stability, with `Γ = 160(2λ + M)²`."""

    name = "Kutin–Niyogi Theorem 4.5"
    _needs = "weak_hypothesis"
    _gamma = (160, 2, 1)


class Theorem46(_Exponential):
    """`Theorem44` for exact ERM with CV stability, with `Γ = 160(2λ + 3M)²`."""

    name = "Kutin–Niyogi Theorem 4.6"
    _needs = "erm"
    _gamma = (160, 2, 3)


class Explicit(OnGap, WithSplit):
    """The argument of Theorems 4.4 to 4.6 for every m and η, with a free `split = δ₁/δ` of `δ₁ + δ₂ = δ`:

        radius = β + ηM + (M + k·m·β)·√(log(2/δ₁)/(2m)) + j·m·M·η/δ₂

    `(k, j)` is (6, 3) for the `premise` "training", and (4, 2) for "weak_hypothesis" or "erm" (exact ERM with
    CV stability). One side has `log(1/δ₁)`. It is useful only if η is far below `m^(−3/2)`.
    """

    premise: str = field(default="training", kw_only=True)

    name = "Kutin–Niyogi explicit form"

    def __post_init__(self) -> None:
        if self.premise not in _EXPLICIT:
            raise ValueError(f"premise must be one of {tuple(_EXPLICIT)}; got {self.premise!r}.")

    @property
    def _needs(self) -> str:
        return self.premise

    def terms(self, given: Points, delta: Array, side: str) -> dict[str, Array]:
        m, width, beta, eta = given
        k, j = _EXPLICIT[self.premise]
        log_term, rest = self._shares(delta, side)
        root = jnp.sqrt(log_term / (2 * m))
        terms = {
            "mean": beta + eta * width,
            "range": jnp.broadcast_to(width * root, beta.shape),
            "stability": k * m * beta * root,
            "failures": j * m * width * eta / rest,
        }
        best = jnp.argmin(sum(terms.values()))
        return {name: term[best] for name, term in terms.items()}

    def starts(self, given: Points, delta: Array, side: str) -> Array:
        # Each point of a curve has its own minimum, so start in the deepest.
        grid = jnp.linspace(-10, 14, 97, dtype=delta.dtype)[:, None]
        return best_start(self, grid, given, delta, side)[None]


class CV(OnGap):
    """Markov's inequality on a moment of free order q, from CV stability alone and for any η:

        radius = δ^(−1/2) · (2ν₂ + √(M²/(4m) + ν₂²))                                at q = 2
        radius = δ^(−1/q) · ((1 + c_q + c_q²·H)·ν_q + (c_q·M/2)·√((q−1)/m))         above it

    with `c_q` and `H` as in `js.bounds.Moment`. `ν_q^q = (1 − η)·β^q + η·M^q` bounds the moment of the CV
    difference; on a curve, all the points bound it together. One side has the same radius as both.
    """

    q: float | Array | None = None

    name = "Kutin–Niyogi CV form"
    free = ("q",)
    _needs = "cv"

    def prepare(self, constants: Stable, delta: Array, side: str) -> Points:
        """The largest distribution that the points allow: its atoms as `beta`, and their masses as `eta`."""
        m, width, beta, eta = super().prepare(constants, delta, side)
        order = jnp.argsort(beta)
        above = jnp.concatenate([jnp.ones(1, eta.dtype), jax.lax.cummin(eta[order]), jnp.zeros(1, eta.dtype)])
        return Points(m, width, jnp.append(beta[order], width), above[:-1] - above[1:])

    def terms(self, given: Points, delta: Array, side: str) -> dict[str, Array]:
        m, width, atoms, masses = given
        q = not_none(self.q)
        nu = mean_norm(atoms * safe_power(masses * len(masses), 1 / q), q)
        centring = centring_norm(q)
        markov = delta ** (-1 / q)
        sampling = centring * width / 2 * jnp.sqrt((q - 1) / m)
        dependence = centring**2 * chaining_factor(q, m) * nu
        deviation = jnp.where(q == 2, root_sum_of_squares(sampling, nu), sampling + dependence)
        return {"deviation": markov * deviation, "shift": markov * (1 + centring) * nu}

    def faults(self, given: Points, delta: Array, side: str) -> Flags:
        q = not_none(self.q)
        return outside_domain("q is below 2, or infinite", (q >= 2) & jnp.isfinite(q))

    def starts(self, given: Points, delta: Array, side: str) -> Array:
        # The first start stays at q = 2, where the radius jumps down.
        return np.array([[-30.0], [-1.0], [0.0], [1.0], [2.0], [3.0]])

    def place(self, z: Array, given: Points, delta: Array, side: str) -> Self:
        return evolve(self, q=jnp.where(z[0] < -10, 2, 2 + jnp.exp(z[0])))


class _OnVariable(Bound):
    def read(self, source: Any, delta: Array) -> DifferenceBounded:
        if not isinstance(source, DifferenceBounded):
            raise TypeError(f"{type(self).__name__} takes a DifferenceBounded; got {type(source).__name__}.")
        return source


class Theorem29(_OnVariable):
    """For X weakly difference-bounded by `(b, λ/m, e^(−Km))`: `|X − EX| ≤ τ = λ·√(40·log(4/δ)/m)`.

    It needs `τ ≤ λ√(20K)` and `Km ≥ 2·log(mb/(1.5τ))`. Otherwise the radius is +inf, and the findings name
    each premise that fails. One side has the same radius as both.
    """

    name = "Kutin–Niyogi Theorem 2.9"

    def terms(self, given: DifferenceBounded, delta: Array, side: str) -> dict[str, Array]:
        return {"deviation": given.c * jnp.sqrt(40 * given.n * jnp.log(4 / delta))}

    def faults(self, given: DifferenceBounded, delta: Array, side: str) -> Flags:
        tau = self.terms(given, delta, side)["deviation"]
        root = jnp.sqrt(given.failure)
        flags = Flags().add(X_ABOVE_T_MAX, root > delta / 4)
        return flags.add(X_TOO_FEW_ROWS, given.n * given.b * root > 1.5 * tau)


class Deviation(_OnVariable, WithSplit):
    """Theorem 2.9 for every m and η: `|X − EX| ≤ c·√(2m·log(2/δ₁)) + m(b − c)·η/δ₂`, as in `Explicit`."""

    name = "weak bounded differences"

    def terms(self, given: DifferenceBounded, delta: Array, side: str) -> dict[str, Array]:
        log_term, rest = self._shares(delta, side)
        c = jnp.where(given.c > given.b, given.b, given.c)
        return {
            "deviation": c * jnp.sqrt(2 * given.n * log_term),
            "failures": given.n * (given.b - c) * given.failure / rest,
        }
