"""What a bound is fed: constants that are measured, simulated, proved or typed by hand."""

import math
import numbers
from collections.abc import Mapping
from dataclasses import KW_ONLY, fields
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, safe_divide, safe_power, safe_sqrt, stop_gradient, unit_scale
from jaxstab._core.pytree import Array, Module, Numeric, _brief, evolve, field, is_concrete
from jaxstab._results.curves import weighted_norm
from jaxstab._results.interval import GUARANTEES, weakest
from jaxstab._results.moments import Stability
from jaxstab._results.record import Claim
from jaxstab._runtime.compilation import numpy_or_jit
from jaxstab._runtime.precision import evaluate

Norms = dict[float, Array]


def centring_norm(q: Numeric) -> Numeric:
    """`2^(1 − 2/q)`, which bounds the norm on L_q of subtracting a conditional mean, for q ≥ 2."""
    return 2 ** (1 - 2 / q)


def chaining_factor(q: Numeric, n: Numeric) -> Array:
    """`H_q(n) = min(√((q−1)n), (q−1)⌈log₂ n⌉)`."""
    # A rounded logarithm would fall short just above a power of 2.
    levels = jnp.frexp(jnp.ceil(jax.lax.stop_gradient(n)) - 1)[1].astype(jnp.result_type(n, 1.0))
    return jnp.minimum(jnp.sqrt((q - 1) * n), (q - 1) * levels)


def capped(norms: Norms, cap: Numeric | None) -> Norms:
    """The norms of a variable that is also known to be at most `cap` in size."""
    if cap is None:
        return norms
    return {q: namespace(norms, cap).minimum(value, cap) for q, value in {math.inf: cap, **norms}.items()}


def norm_at(norms: Norms, q: Numeric) -> Array:
    """The stored norm of order `q`, or else the least that monotonicity and Hölder's inequality allow.

    `q` may be traced, and of any shape. Above the highest stored order the answer is +inf.
    """
    if isinstance(q, int | float) and q in norms:
        return norms[q]
    values = jnp.stack([norms[order] for order in sorted(norms)])
    known = ~jnp.isposinf(values)
    values = jnp.where(known, values, 1)
    # Every two stored orders are tried, along a new last axis. One paired with itself is monotonicity.
    low, high = np.reshape(np.triu_indices(len(norms)), (2, *(1,) * np.ndim(q), -1))
    inverse = 1 / np.array(sorted(norms), values.dtype)
    wanted = 1 / jnp.asarray(q, values.dtype)[..., None]
    gap = np.where(low == high, np.inf, inverse[low] - inverse[high])
    weight = (wanted - inverse[high]) / gap
    usable = (inverse[high] <= wanted) & ((low == high) | (wanted <= inverse[low])) & known[low] & known[high]
    between = values[high] * safe_power(safe_divide(values[low], values[high]), jnp.where(usable, weight, 0))
    return jnp.min(jnp.where(usable, between, jnp.inf), axis=-1)


class Proxy(Module):
    """A variance proxy with mean at most `mean` that is sub-gamma with parameters `(v, c)`.

    For the removal proxy `Σ(Z − Z₋ᵢ)²`, `b` must bound every `|Z − Z₋ᵢ|`. The replacement proxies need none.
    """

    mean: float | Array
    v: float | Array
    c: float | Array
    b: float | Array = 0.0
    # The fields count in this unit of loss: v is a fourth power, and would leave float32's range.
    _unit: float | Array = field(default=1.0, kw_only=True, repr=False)


def measured_proxy(changes: Array) -> Proxy:
    """The plug-in proxy of a statistic that moves by `changes[..., i]` when row i is removed."""
    xp = namespace(changes)
    unit = unit_scale(changes, axis=-1)
    squares = (changes / unit[..., None]) ** 2
    b = xp.max(abs(changes), axis=-1) / unit
    v = changes.shape[-1] * xp.var(squares, axis=-1)
    return Proxy(xp.sum(squares, axis=-1), v, b**2 / 3, b, _unit=unit)


def in_unit(proxy: Proxy, unit: Array) -> Proxy:
    ratio = proxy._unit / unit
    square = ratio**2
    v = proxy.v * square * square  # a fourth power could overflow
    return Proxy(proxy.mean * square, v, proxy.c * square, proxy.b * ratio, _unit=unit)


def natural_size(proxy: Proxy, log_term: Array) -> Array:
    """About the best `1/a`, in the proxy's unit."""
    xp = namespace(proxy, log_term)
    square = xp.maximum(xp.maximum(proxy.mean / log_term, proxy.c), safe_sqrt(proxy.v / log_term))
    size = xp.maximum(safe_sqrt(square), proxy.b)
    return xp.where((size > 0) & xp.isfinite(size), size, 1)


def normalised(proxy: Proxy, log_term: Array) -> Proxy:
    """The same proxy in the unit that makes its `natural_size` 1. Derivatives hold that unit fixed."""
    return in_unit(proxy, proxy._unit * natural_size(*stop_gradient((proxy, log_term))))


def _as_range(stated: Any) -> tuple[Array, Array]:
    try:
        low, high = (namespace(end).asarray(end) * 1.0 for end in stated)
        valid = not is_concrete(stated) or bool(np.all(np.isfinite(high - low) & (low <= high)))
    except (TypeError, ValueError):
        valid = False
    if not valid:
        raise ValueError(f"x_range must be (low, high), both finite and low <= high; got {stated!r}.")
    return low, high


class Premises(Module):
    """Bounds on the data that hold for the whole population. Never read them off the sample.

    - `x_norm`: κ with `‖x‖ ≤ κ` for every row, or `k(x, x) ≤ κ²` for a learner with a kernel
    - `y_bound`: a limit on `|y|`, or on its Euclidean norm for several outputs
    - `y_norms`: `{p: (E|y|^p)^(1/p)}` of the uncentred y, for an unbounded one. Ridge needs an order p ≥ 4
    - `x_range`, for `certify`'s bridge: `(low, high)`, each one number or one for each column; or
      `{column: (low, high)}`
    - `lipschitz`, for the bridge with your own loss: the most that it changes for each unit of the prediction

    All but the moments, which cannot be checked, are checked on every row.
    """

    _: KW_ONLY
    x_norm: float | Array | None = None
    y_bound: float | Array | None = None
    y_norms: Any = None
    x_range: Any = None
    lipschitz: float | Array | None = None

    def __post_init__(self) -> None:
        vars(self).update(y_norms=as_norms("y_norms", self.y_norms))
        if isinstance(self.x_range, Mapping):
            vars(self).update(x_range={name: _as_range(ends) for name, ends in self.x_range.items()})
        elif self.x_range is not None:
            vars(self).update(x_range=_as_range(self.x_range))
        check_not_negative(**{name: getattr(self, name) for name in self._field_names if name != "x_range"})


BAD_CONSTANT = Kind(
    "bad-constant",
    "A constant is negative or not a number, n is below 2, or the estimate is outside the range",
    "Check the values that the bound was given.",
)
OUT_OF_RANGE = Kind(
    "out-of-range",
    "The loss is outside the constants' range in {rows}",
    "Use constants for the loss that the sample was scored with.",
)
_RANGE_FLOOR = Kind(
    "range-floor",
    "The simulated limits have a floor set by the loss's range: the changes seen are far smaller, but no "
    "number of repeats rules out a rare one that large",
    "Give simulate premises= for limits that fall with n, or take estimates with constants(limits=False), "
    "with math.inf among the orders.",
    fails=False,
)
# The share of delta that a simulation's confidence limits spend.
LIMITS_SHARE = 0.1
_OWN_ESTIMATE = {"the estimate given is that of this learner and loss, on n rows": None}


class Inputs(Claim):
    """What every kind of constants states. A family of bounds subclasses it to add its own.

    - `n`: the number of rows
    - `range`: `(low, high)` of the loss; a number M stands for `(0, M)`
    - `estimate`: the centre of the interval. Without one, the limits are on the risk minus its estimate
    - `guarantee`: the most that an interval on these constants may claim
    - `spent`: the probability that the constants are wrong, which a bound deducts from its `delta`
    """

    n: float | Array
    _: KW_ONLY
    range: Any = field(static=True, default=(-math.inf, math.inf))
    estimate: float | Array | None = None
    guarantee: str = "assumed"
    spent: float | Array = 0.0
    # Advice for an interval on these constants, should it be vacuous.
    _if_vacuous: Flags = field(default=Flags(), repr=False)

    # Fields that are not scalars, with their number of axes. Any axes before those are a batch.
    _axes: ClassVar[dict[str, int]] = {"_flags": 1, "_if_vacuous": 1, "_measured": 1}

    def __post_init__(self) -> None:
        stated = (-math.inf, math.inf) if self.range is None else self.range
        stated = stated if isinstance(stated, tuple) else (0.0, stated)
        if len(stated) != 2 or not stated[0] < stated[1]:
            raise ValueError(f"range must be (low, high) with low < high; got {self.range!r}.")
        vars(self).update(range=tuple(map(float, stated)))
        if self.guarantee not in GUARANTEES:
            raise ValueError(f"guarantee must be one of {tuple(GUARANTEES)}; got {self.guarantee!r}.")
        if is_concrete(self.n) and not np.all((np.asarray(self.n) >= 2) & np.isfinite(self.n)):
            raise ValueError(f"n must be at least 2; got {self.n!r}.")
        check_not_negative(**self._magnitudes())
        if self._basis is not None:  # `dataclasses.replace` has edited tied constants
            vars(self).update(vars(self._untied()))

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed. Unless only `estimate` is, "proved" and "simulated" are lost."""
        changed = super().replace(**changes)
        if changes.keys() - {"estimate"}:
            return changed
        basis = self._basis and self._basis.resting_on(_OWN_ESTIMATE if changes else {})
        return evolve(changed, guarantee=self.guarantee, _basis=basis)

    def centred(self, on: Any) -> Self:
        """These constants around an estimate: a number, or a `Stability` or assessment of one sample.

        A result also hands on its failures, and its guarantee if that is "none". Proved and simulated
        constants refuse one that was measured with another learner or loss, or by groups.
        """
        sample = getattr(on, "stability", on)
        if not isinstance(sample, Stability):
            return self.replace(estimate=on)
        if self._basis is not None and (sample.difference or sample.unit != "row"):
            raise ValueError("These constants are for one learner's rows, not for a difference or groups.")
        centred = self._around(sample.estimate, sample)
        return evolve(centred, _flags=centred._flags.add(OUT_OF_RANGE, self._outside(sample.losses)))

    def _around(self, estimate: Array, sample: Any) -> Self:
        if is_concrete(self.n) and np.any(self.n != np.asarray(sample.n, np.asarray(self.n).dtype)):
            raise ValueError(f"These constants are for n = {_brief(self.n)}, but the sample has {sample.n}.")
        flags = self._flags | sample._flags.failures()
        basis = self._basis
        if basis is not None and sample._basis is not None:
            flags |= basis.mismatch(sample._basis)
        elif basis is not None:
            basis = basis.resting_on(_OWN_ESTIMATE)
        guarantee = "none" if sample.guarantee == "none" else self.guarantee
        return evolve(self, estimate=estimate, guarantee=guarantee, _flags=flags, _basis=basis)

    def _converted(self, kind: Any, **stated: Any) -> Any:
        """Constants of another kind that follow from these, with the same size, range and guarantee."""
        shared = {name: getattr(self, name) for name in ("n", "range", "guarantee", "spent", "_flags")}
        return evolve(kind(**shared, **stated), _basis=self._basis)

    def _floored(self, largest_seen: Array) -> Self:
        """These simulated limits, for which only the range caps a change."""
        is_far = 2 * largest_seen < self.range[1] - self.range[0]
        return evolve(self, _if_vacuous=Flags().add(_RANGE_FLOOR, is_far[..., None]))

    def _outside(self, loss: Numeric) -> Array:
        """Whether `loss` leaves the range by more than rounding."""
        low, high = self.range
        return (loss < low - 1e-4 * abs(low)) | (loss > high + 1e-4 * abs(high))

    def _width(self) -> Array | None:
        """M, the length of an interval that holds every loss, or None if none is known."""
        low, high = self.range
        if (largest := getattr(self, "largest_loss", None)) is not None:
            return namespace(largest).minimum(largest, high) - low
        return high - low if math.isfinite(high - low) else None

    def _magnitudes(self) -> dict[str, Any]:
        """The public fields that hold numbers of at least 0."""
        others = (*vars(self)["_static_names"], "estimate")
        return {f.name: getattr(self, f.name) for f in fields(self) if f.repr and f.name not in others}

    def _faults(self) -> Flags:
        """What `__post_init__` could not check because it was traced."""
        xp = namespace(self.n)
        sound = self.n >= 2
        for leaf in jax.tree.leaves(self._magnitudes()):
            sound &= xp.all(leaf >= 0)
        if self.estimate is not None:
            sound &= xp.isfinite(self.estimate) & ~self._outside(self.estimate)
        return Flags().add(BAD_CONSTANT, ~sound)

    def __repr__(self) -> str:
        def text(value: Any) -> str:
            if isinstance(value, dict):
                return "{" + ", ".join(f"{q:g}: {text(item)}" for q, item in value.items()) + "}"
            if isinstance(value, tuple):
                return f"({', '.join(map(text, value))})"
            return f"{value:.10g}" if isinstance(value, float) and value % 1 == 0 else _brief(value)

        stated = ((f.name, getattr(self, f.name)) for f in fields(self) if f.repr)
        shown = (f"{name}={text(v)}" for name, v in stated if v is not None and v is not False)
        premises = (f"Premise: {premise}." for premise in (self.premises if is_concrete(self) else ()))
        return "\n  ".join([f"{type(self).__name__}({', '.join(shown)})", *premises])


def check_not_negative(**named: Any) -> None:
    for name, tree in named.items():
        for leaf in filter(is_concrete, jax.tree.leaves(tree)):
            if np.asarray(leaf).dtype.kind not in "iuf" or not np.all(leaf >= 0):
                raise ValueError(f"{name} must hold numbers of at least 0; got {leaf!r}.")


def _as_number(value: Any) -> Any:
    if hasattr(value, "dtype"):
        return value if value.dtype.kind == "f" else value.astype(float)
    return float(value) if isinstance(value, numbers.Real) else np.asarray(value, float)


def as_norms(name: str, stated: Any) -> Norms | None:
    if stated is None:
        return None
    if not isinstance(stated, Mapping) or not all(
        isinstance(q, numbers.Real) and float(q) >= 1 for q in stated
    ):
        raise ValueError(f"{name} must map orders of at least 1 to norms, as in {{2: 0.1}}; got {stated!r}.")
    return {float(q): _as_number(stated[q]) for q in sorted(stated)} or None


def _for_both_terms(name: str, stated: Any, lengths: tuple[int, ...], form: str) -> tuple[Any, Any]:
    """`stated` once for both terms of the Efron–Stein bound, or as a pair with one for each."""
    nested = isinstance(stated, tuple | list) and all(isinstance(p, tuple | list | Proxy) for p in stated)
    pair = tuple(stated) if nested else (stated, stated)
    sound = (isinstance(p, Proxy) or (isinstance(p, tuple | list) and len(p) in lengths) for p in pair)
    if len(pair) != 2 or not all(sound):
        raise ValueError(f"{name} must be {form}, or a pair of those for terms I and II; got {stated!r}.")
    first, second = (p if isinstance(p, Proxy) else tuple(map(_as_number, p)) for p in pair)
    return first, second


_NORMS = ("beta", "beta_before", "spread")


class Constants(Inputs):
    """Upper limits on the stability of a learner, for the bounds on the leave-one-out estimate.

    Give what you know, by keyword; each bound says what it lacks. Arrays in place of numbers make a batch.

    - `n`, `range`, `estimate`, `guarantee`, `spent`: see `Inputs`
    - `beta`: `{q: β_q(n)}`, the L_q norm of the change in loss on a fresh point when one of n rows is removed
    - `beta_before`: `{q: β_q(n−1)}`. If left out, `beta` is taken to hold at both sizes
    - `spread`: `{q: s_q}`, the L_q norm of a held-out loss minus its model's risk
    - `uniform`: `β_∞`, at both sizes
    - `largest_loss`: a limit on the loss that is tighter than `range`, and may be traced
    - `growth`: `(u, w)` of Assumptions 2 and 3; `proxy`: `(EV, v, c)` or `(EV, v, c, b)`, as in `Proxy`.
      Each is given once, or as a pair for terms I and II of `EfronStein`
    - `averaged`: `β_q^q` is only bounded on average over the removed row's position
    - `sampled_sup`: the entries of order `math.inf` are sample maxima. Bounds avoid them where they can,
      and are "plug-in" where they cannot

    >>> Constants(n=1000, range=(0, 1), estimate=0.2, beta={2: 0.01}).guarantee
    'assumed'
    """

    _: KW_ONLY
    beta: Any = None
    beta_before: Any = None
    spread: Any = None
    uniform: float | Array | None = None
    largest_loss: float | Array | None = None
    growth: Any = None
    proxy: Any = None
    averaged: bool = False
    sampled_sup: bool = False
    # A sample's `Proxy`, with terms I and II along the last axis.
    _measured: Any = field(default=None, repr=False)

    def __post_init__(self) -> None:
        for name in _NORMS:
            vars(self)[name] = as_norms(name, getattr(self, name))
        if self.growth is not None:
            vars(self).update(growth=_for_both_terms("growth", self.growth, (2,), "(u, w)"))
        if self.proxy is not None:
            pair = _for_both_terms("proxy", self.proxy, (3, 4), "(EV, v, c) or (EV, v, c, b)")
            vars(self).update(proxy=tuple(p if isinstance(p, Proxy) else Proxy(*p) for p in pair))
        super().__post_init__()
        if self.largest_loss is not None and not math.isfinite(self.range[0]):
            raise ValueError("largest_loss needs a range with a finite low end, such as (0, math.inf).")

    def _faults(self) -> Flags:
        # A sample's own spread cannot be negative, and checking it would compile it for every bound.
        return Inputs._faults(self if self._measured is None else evolve(self, spread=None))

    def _stated_betas(self, before: bool) -> Norms:
        return (self.beta_before if before and self.beta_before else self.beta) or {}

    def _beta(self, q: Numeric, *, before: bool = False) -> Array:
        """An upper limit on `β_q(n)`, or on `β_q(n−1)`."""
        return norm_at(capped(capped(self._stated_betas(before), self.uniform), self._width()), q)

    def _spread(self, q: Numeric) -> Array:
        """An upper limit on `s_q`, for q ≥ 2."""
        width = self._width()
        stated = norm_at(capped(self.spread or {}, width), q)
        return stated if width is None else jnp.minimum(stated, centring_norm(q) * width / 2)

    @property
    def _beta_order(self) -> float:
        """The highest order at which `β_q` is stated at both sizes. The range alone does not count."""
        if self.uniform is not None:
            return math.inf
        return min(max(self._stated_betas(before), default=0) for before in (False, True))

    @property
    def _top_order(self) -> float:
        """The highest order at which `β_q` and `s_q` both have a limit."""
        if self._width() is not None:
            return math.inf
        return min(self._beta_order, max(self.spread or {}, default=0))

    def _without_sampled_sup(self) -> Self:
        def finite(norms: Norms | None) -> Norms | None:
            return {q: value for q, value in (norms or {}).items() if q < math.inf} or None

        return evolve(self, sampled_sup=False, **{name: finite(getattr(self, name)) for name in _NORMS})


_ALL_EQUAL = Kind(
    "no-spread", "Every held-out loss is the same, and weights leave no range", "Use the default interval."
)


@numpy_or_jit
def _plug_in(sample: Stability) -> Constants:
    xp = namespace(sample.losses)
    deviations = xp.abs(sample._terms - sample.estimate[..., None])
    limits = sample.range
    flags = sample._flags.failures()
    if sample.weights is not None:
        # A weighted loss has no known limit, by which to allow for losses that the sample missed.
        limits = limits[0], math.inf
        flags = flags.add(_ALL_EQUAL, (sample.variance == 0)[..., None])

    norms = weighted_norm(deviations[..., None, :], 1 / sample.n, np.array(sample.orders))
    spread = {q: norms[..., k] for k, q in enumerate(sample.orders) if q > 2}
    proxy = measured_proxy(xp.stack([sample.deleted_changes, sample.influence], axis=-2))
    # Term I takes `v_del`, which leaves out what sampling the pairs adds.
    v_del = sample.v_del[..., None] / proxy._unit / proxy._unit
    proxy = evolve(proxy, mean=xp.where(np.array([True, False]), v_del, proxy.mean))

    # A failed sample's NaN travels with its flags, so the constructor must not refuse it.
    return evolve(
        Constants(sample.n, range=limits),
        n=xp.asarray(sample._size, sample.estimate.dtype),
        estimate=sample.estimate,
        guarantee=weakest(sample.guarantee, "plug-in"),
        spent=xp.zeros((), sample.estimate.dtype),
        beta={q: sample.betas[..., k] for k, q in enumerate(sample.orders)},
        spread={2.0: safe_sqrt(sample.variance), **spread},
        _measured=proxy,
        _flags=flags,
    )


def read_constants(source: Any, delta: Array) -> Constants:
    """The `Constants` that a `Stability`, an assessment or an object with `constants(delta)` stands for."""
    sample = getattr(source, "stability", source)
    if isinstance(sample, Stability) and not hasattr(source, "constants"):
        sample._require_rows("A bound")
        return evaluate(_plug_in, sample)
    constants = source.constants(delta) if callable(getattr(source, "constants", None)) else source
    if not isinstance(constants, Constants):
        raise TypeError(
            "This bound takes js.Constants, the result of js.stability or js.simulate, or an object whose "
            f"method constants(delta) returns js.Constants; got {type(source).__name__}."
        )
    return constants
