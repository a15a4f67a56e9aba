"""What independent draws from a known distribution measured, at one size of sample or several."""

import math
from typing import Any

import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.keys import is_too_wide_to_trace
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import Array, Numeric, evolve, field
from jaxstab._results import text
from jaxstab._results.curves import (
    NOTIONS,
    ORDER_MATTERS,
    Curve,
    Notions,
    curve_of,
    norm_limit,
    weighted_norm,
    with_side,
)
from jaxstab._results.interval import check_delta
from jaxstab._results.moments import order_position
from jaxstab._results.record import Record
from jaxstab._simulation.repeats import PROBES, anywhere
from jaxstab.bounds._constants import LIMITS_SHARE, Constants

_REMEDY = "Raise fresh=, or pass the exact risk as risk=."
NOISY_WEAK_ERROR = Kind(
    "noisy-weak-error",
    "Much of the change in risk that weak_error shows is Monte Carlo noise, not instability",
    _REMEDY,
    fails=False,
)
NOISY_RISK = Kind(
    "noisy-risk", "Much of gen or of the deleted estimate's error is the risk's noise", _REMEDY, fails=False
)


class Simulation(Notions):
    """A learner's stability at size `n`, from `repeats` independent samples. Any bound takes it.

    - `deleted`: how many of the repeats also computed the leave-one-out estimate and V_DEL
    - `exact_risk`: whether risks are exact. If not, they are means over `fresh` points, and `risk_noise` and
      `weak_error_noise` are the standard errors of one risk and of one change in risk
    - `averaged`: the learner is not declared symmetric, so the row removed or replaced is at a random
      position. `β_q^q` and η are then means over positions, and lower limits on the maxima
    - `key`: what drew the samples. Pass it as `key=` to repeat the call
    """

    n: int
    repeats: int
    deleted: int
    fresh: int
    exact_risk: bool
    averaged: bool
    orders: tuple[float, ...] = field(static=True)
    range: tuple[float, float] = field(static=True)
    # By name, with repeats along the last axis.
    _values: dict[str, Array] = field(static=False, repr=False)
    unit: str = "repeat"
    key: Any = field(static=is_too_wide_to_trace, default=None, kw_only=True)
    _label: str = field(default="simulated", kw_only=True, repr=False)
    # What `premises=` proved: `uniform` and `largest_loss`.
    _proved: Constants | None = field(default=None, kw_only=True, repr=False)

    def beta(self, q: float, *, before: bool = False, delta: Any = None, side: str = "upper") -> Any:
        """`β_q(n)`, or `β_q(n−1)` if `before`; with `delta`, a confidence limit (`side="both"`: two).

        Limits are rigorous for a bounded loss, and approximate otherwise. `β_∞` is the largest change seen.
        """
        width = self._width if self._proved is None else self._proved.uniform
        return self._norm("beta_before" if before else "beta", q, delta, side, width)

    def spread(self, q: float, *, delta: Any = None, side: str = "upper") -> Any:
        """`s_q`, the L_q norm of a held-out loss minus its model's risk, for q ≥ 2. Limits as for `beta`."""
        if q < 2:
            raise ValueError(f"spread takes orders of at least 2; got {q:g}.")
        width = self._width / 2 * math.sqrt(PROBES / (PROBES - 1)) if q == 2 else self._width
        # By Rio's inequality, the mean of the other probes inflates the norm by no more than this.
        inflation = 1 if q == 2 or self.exact_risk else 1 + min(1, math.sqrt((q - 1) / (PROBES - 1)))
        return self._norm("spread" if delta is None else "spread_ceiling", q, delta, side, width, inflation)

    def constants(self, delta: Any, *, limits: bool = True) -> Constants:
        """Upper limits on `β_q(n)`, `β_q(n−1)` and `s_q` that all hold with probability `1 − delta/10`.

        With `limits=False` they are "plug-in" estimates, and the largest change seen stands for `β_∞`.
        They have no centre: `.centred(js.stability(...))` gives them one sample's estimate.
        """
        limits = limits and self._label != "plug-in"
        orders = [q for q in self.orders if q < math.inf or not limits]
        spent = LIMITS_SHARE * check_delta(delta) if limits else 0.0
        share = spent / (3 * len(orders) - sum(q < 2 for q in orders)) if limits else None
        seen = self._of("beta")[..., -1, :].max(axis=-1)

        def typed(value: Numeric) -> Array:
            return namespace(value, seen).full_like(seen, value)[()]

        constants = evolve(
            self._proved or Constants(self.n, range=self.range),
            n=typed(self.n),
            guarantee=self.guarantee if limits else "plug-in",
            spent=typed(spent),
            beta={q: typed(self.beta(q, delta=share)) for q in orders},
            beta_before={q: typed(self.beta(q, before=True, delta=share)) for q in orders},
            spread={q: typed(self.spread(q, delta=share)) for q in orders if q >= 2},
            averaged=self.averaged,
            _flags=self._failures,
            _basis=self._basis,
        )
        return constants._floored(seen) if self._proved is None and math.inf not in orders else constants

    @property
    def guarantee(self) -> str:
        """What limits drawn from these repeats may claim."""
        return self._label if self._proved or math.isfinite(self._width) else "approximate"

    def _untied(self) -> "Simulation":
        return evolve(super()._untied(), _label="assumed")

    def _plug_in(self) -> "Simulation":
        return evolve(self, _label="plug-in")

    @property
    def m(self) -> int:
        """The size at which the curves hold, which is `n`."""
        return self.n

    @property
    def cv(self) -> Curve:
        """The curve of cross-validation stability."""
        return self._curve("cv")

    @property
    def overlap(self) -> Curve:
        """The curve of overlap stability."""
        return self._curve("overlap")

    @property
    def weak_hypothesis(self) -> Curve:
        """A lower limit: the maximum runs over S, u and the fresh points only."""
        return self._curve("weak_hypothesis", lower_limit=True)

    @property
    def weak_error(self) -> Curve:
        """Only "approximate" unless `exact_risk`."""
        flags = anywhere(self._flags.without((NOISY_RISK, ORDER_MATTERS)), "some repeats")
        guarantee = self._label if self.exact_risk or self._label == "plug-in" else "approximate"
        return self._curve("weak_error", guarantee=guarantee, flags=flags)

    @property
    def uniform_hypothesis(self) -> Curve:
        """A lower limit: `beta(0)` is the largest change seen."""
        largest = self._of("weak_hypothesis").max(axis=-1, keepdims=True)
        labels = {"m": self.n, "notion": "uniform_hypothesis", "range": self.range, "lower_limit": True}
        return curve_of(largest, independent=False, flags=self._failures, **labels)

    @property
    def risks(self) -> Array:
        """For each repeat, the true risk of its fit."""
        return self._of("risk")

    @property
    def risk(self) -> Array:
        """The mean of `risks`."""
        return self._mean("risk")

    @property
    def risk_noise(self) -> Array:
        """The standard error of one of `risks`."""
        return self._mean("risk_variance") ** 0.5

    @property
    def weak_error_noise(self) -> Array:
        """The standard error of one change in risk."""
        return self._mean("weak_error_variance") ** 0.5

    @property
    def training_errors(self) -> Array:
        """For each repeat, its fit's mean loss on its own sample."""
        return self._of("training_error")

    @property
    def gen(self) -> Array:
        """For each repeat, the risk minus the training error."""
        return self.risks - self.training_errors

    @property
    def estimates(self) -> Array:
        """The leave-one-out estimate of each of the first `deleted` repeats."""
        return self._of("estimate")

    @property
    def errors(self) -> Array:
        """`estimates` minus the risks."""
        return self.estimates - self.risks[..., : self.deleted]

    @property
    def v_dels(self) -> Array:
        """V_DEL of each of the first `deleted` repeats."""
        return self._of("v_del")

    @property
    def v_del(self) -> Array:
        """The mean of `v_dels`."""
        return self._mean("v_del")

    @property
    def _width(self) -> Any:
        return self.range[1] - self.range[0] if self._proved is None else self._proved._width()

    @property
    def _failures(self) -> Flags:
        return anywhere(self._flags.failures(), "some repeats")

    def _of(self, name: str) -> Array:
        if name in self._values:
            return self._values[name]
        if name in ("estimate", "v_del"):
            raise ValueError("No repeat computed the deleted estimate. Pass deleted=, a number of repeats.")
        raise ValueError("This needs fresh points, and the simulation ran with fresh=0.")

    def _mean(self, name: str) -> Array:
        return unless_failed(self.ok, self._of(name).mean(axis=-1), math.nan)

    def _norms(self, name: str, q: float) -> Array:
        return self._of(name)[..., order_position(self.orders, q), :]

    def _norm(self, name: str, q: float, delta: Any, side: str, width: Any, inflation: float = 1) -> Any:
        norms = self._norms(name, q)
        if delta is None:
            return unless_failed(self.ok, weighted_norm(norms, 1 / self.repeats, q), math.nan)

        def limit(delta: Array, side: str) -> Array:
            return norm_limit(norms, q, width, delta, side) / (inflation if side == "lower" else 1)

        return with_side(limit, self.ok, delta, side)

    def _curve(self, notion: str, **labels: Any) -> Curve:
        labels = {"lower_limit": self.averaged, "flags": self._failures, "guarantee": self._label, **labels}
        labels |= {"m": self.n, "notion": notion, "range": self.range, "_basis": self._basis}
        return curve_of(self._of(notion), independent=True, **labels)

    def __repr__(self) -> str:
        head = f"Simulation at n = {self.n:,}, {self.repeats:,} repeats ({self.guarantee})"
        if not text.is_printable(self, self.ok):
            return f"{head}, batch={self.training_errors.shape[:-1]}"
        lines = [head]
        if self.fresh:
            noise = "exact" if self.exact_risk else f"each ± {self.risk_noise:.2g} from {self.fresh:,} points"
            lines += [
                f"mean risk {self.risk:.5g} ({noise}), mean gen {self.gen.mean():.4g}",
                ", ".join(f"β{q:g} = {self.beta(q):.4g}" for q in self.orders).replace("βinf =", "β∞ ≥"),
            ]
            if self.deleted:
                error = f"rms error {np.sqrt(np.mean(self.errors**2)):.4g}"
                lines.append(f"deleted estimate: {error}, v_del {self.v_del:.4g} ({self.deleted} repeats)")
        return "\n".join(["\n  ".join(lines + self._curve_lines()), *text.key_lines(self.key)])


# Twice the log of the likelihood ratio that decides between two laws: odds of 55 to 1.
_DECISIVE = 8.0
_TREND_TAIL = 0.025
_FEWEST_FAILURES = 10
_VERDICTS = {
    "exponential": "η falls exponentially",
    "polynomial": "η falls only polynomially, so Theorem 4.4 does not apply",
    "flat": "η does not fall, so Theorem 4.4 does not apply at this λ",
    "never": "no failure was seen, so the data cannot give a rate",
    "undecided": "the data cannot tell how η falls",
}


class Decay(Record):
    """How one notion's failure rate at `β = lam/m` falls with m.

    - `etas`: the rate at each of `sizes`
    - `verdict`: "exponential", "polynomial", "flat", "never" (no failure seen) or "undecided"
    - `K`: the fitted exponential rate, lowered until every rate seen is at most `exp(−K·m)`
    - `power`: the p of the fit `η ∝ m^(−p)`
    - `lam_seen`: m times the largest change, at each size. If it stays level, a λ above it may never fail

    These are estimates, and say nothing beyond the sizes simulated.
    """

    notion: str
    sizes: tuple[int, ...]
    lam: float
    etas: Array
    verdict: str
    K: float
    power: float
    lam_seen: Array
    lower_limit: bool

    def __repr__(self) -> str:
        law = {"exponential": f" (K = {self.K:.3g})", "polynomial": f" (η ~ m^−{self.power:.2g})"}
        limit = "; a lower limit" if self.lower_limit else ""
        verdict = _VERDICTS[self.verdict] + law.get(self.verdict, "")
        return f"{self.notion} at λ = {self.lam:.3g}: {verdict}{limit}"


def _fit_law(x: np.ndarray, counts: np.ndarray, trials: int) -> tuple[float, float]:
    """The slope and the deviance of the binomial fit `log η = a − slope·x`."""
    from scipy.optimize import minimize

    position = (x - x[0]) / (x[-1] - x[0])

    def deviance(ends: np.ndarray) -> float:
        log_rate = ends[0] + position * (ends[1] - ends[0])
        return float(-2 * np.sum(counts * log_rate + (trials - counts) * np.log(-np.expm1(log_rate))))

    start = np.log((counts[[0, -1]] + 0.5) / (trials + 1))
    best = minimize(deviance, start, method="Nelder-Mead", bounds=[(-700, -1e-12)] * 2)
    return float((best.x[0] - best.x[1]) / (x[-1] - x[0])), float(best.fun)


def fit_decay(sizes: np.ndarray, counts: np.ndarray, trials: int) -> tuple[str, float, float]:
    """The verdict, K and the power, from the number of failures at each size."""
    from scipy.special import xlogy

    if not counts.any():
        return "never", math.nan, math.nan
    rate, exponential = _fit_law(sizes, counts, trials)
    power, polynomial = _fit_law(np.log(sizes), counts, trials)
    pooled = counts.mean() / trials
    total = trials * len(sizes)
    level = -2 * total * (xlogy(pooled, pooled) + xlogy(1 - pooled, 1 - pooled))
    if rate <= 0 or level - min(exponential, polynomial) < _DECISIVE:
        verdict = "flat" if counts[-1] >= _FEWEST_FAILURES else "undecided"
    elif abs(exponential - polynomial) < _DECISIVE:
        verdict = "undecided"
    else:
        verdict = "exponential" if exponential < polynomial else "polynomial"
    seen = counts > 0
    return verdict, max(0.0, min(rate, *(-np.log(counts[seen] / trials) / sizes[seen]))), power


def _default_lam(curve: Curve, failure: float) -> float:
    beta = curve.beta(failure)
    if curve.failure(beta) == 0:  # a discrete change, of which the largest value is common
        beta = np.max(curve.betas, where=curve.betas < beta, initial=0)
    return float(curve.m * beta)


class Scaling(Record):
    """One `Simulation` for each of `sizes`, in `simulations`, printed as a table. `key` repeats it."""

    simulations: tuple[Simulation, ...] = field(static=False)
    key: Any = field(static=is_too_wide_to_trace, default=None)

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(simulation.n for simulation in self.simulations)

    def beta(self, q: float) -> Array:
        """`β_q(n)` for each size, along the last axis."""
        return namespace(self).stack([simulation.beta(q) for simulation in self.simulations], axis=-1)

    def trend(self, q: float = 2, *, power: float = 0) -> str:
        """Whether `n^power·β_q(n)` "falls", "rises" somewhere, is "zero" throughout, or is "undecided".

        `trend(q)` checks Abou-Moustafa and Szepesvári's Assumption 1, and `trend(2, power=0.5)` the condition
        under which their bound shrinks. Sizes differ if their approximate 95% intervals do not meet.
        """
        self._require_plain()
        scale = np.array(self.sizes, float) ** power
        norms = [s._norms("beta", q) for s in self.simulations]
        lower, upper = (
            scale * [norm_limit(each, q, math.inf, _TREND_TAIL, side) for each in norms]
            for side in ("lower", "upper")
        )
        if not upper.any():
            return "zero"
        # A size at which no change was seen has no interval.
        upper = np.where(upper > 0, upper, np.where(lower.max() == lower[0], 0, math.inf))
        if np.any(lower[1:] > np.minimum.accumulate(upper)[:-1]):
            return "rises"
        return "falls" if upper[-1] < lower[0] else "undecided"

    def decay(self, notion: str = "training", *, lam: float | None = None, failure: float = 0.1) -> Decay:
        """Fit `β = λ/m` and `η = exp(−K·m)` for one notion, and compare that with a power of m.

        By default λ is the least that fails at most `failure` of the time at the smallest size; where that
        would leave no failure to follow, as with a 0-1 loss, it is the next lower one.
        """
        self._require_plain()
        if notion not in NOTIONS:
            raise ValueError(f"notion must be one of {NOTIONS}; got {notion!r}.")
        if lam is not None and not lam >= 0:
            raise ValueError(f"lam must be at least 0; got {lam!r}.")
        curves = [getattr(simulation, notion) for simulation in self.simulations]
        lam = _default_lam(curves[0], failure) if lam is None else lam
        etas = np.array([curve.failure(lam / curve.m) for curve in curves], float)
        trials = curves[0].trials
        verdict, K, power = fit_decay(np.array(self.sizes, float), np.round(etas * trials), trials)
        flags = Flags()
        for curve in curves:
            flags |= curve._flags
        if any(finding.name == "noisy-weak-error" for finding in flags.findings()):
            verdict = "undecided"
        seen = np.array([curve.m * curve.beta(0) for curve in curves])
        return Decay(notion, self.sizes, lam, etas, verdict, K, power, seen, curve.lower_limit, _flags=flags)

    def _require_plain(self) -> None:
        if not text.is_printable(self, self.ok):
            raise TypeError("A verdict is read from one finished result: ask outside jit, vmap and grad.")
        self.check()

    def _columns(self) -> dict[str, Any]:
        sims = self.simulations
        if not sims[0].fresh:
            return {}
        columns = {
            "risk": [s.risk for s in sims],
            "gen": [s.gen.mean() for s in sims],
            "β2": self.beta(2),
            "√n·β2": np.sqrt(self.sizes) * self.beta(2),
        }
        if any(s.deleted for s in sims):
            columns["LOO error"] = [np.sqrt(np.mean(s.errors**2)) if s.deleted else math.nan for s in sims]
            columns["v_del"] = [s.v_del if s.deleted else math.nan for s in sims]
        return columns

    def __repr__(self) -> str:
        head = f"Simulations at {len(self.sizes)} sizes, {self.simulations[0].repeats:,} repeats each"
        if not text.is_printable(self, self.ok):
            return head
        if not self.ok:
            return "\n  ".join([head, *map(str, self.findings)])
        decays = list(map(self.decay, self.simulations[0]._notions))
        cells = [["n", *(f"{n:,}" for n in self.sizes)]]
        rates = {f"η {decay.notion.replace('hypothesis', 'hyp')}": decay.etas for decay in decays}
        for name, values in (self._columns() | rates).items():
            cells.append([name, *("-" if math.isnan(value) else f"{value:.3g}" for value in values)])
        lines = [head, *(line[2:] for line in text.table(list(zip(*cells, strict=True)), range(len(cells))))]
        if self.simulations[0].fresh:
            lines.append(f"β2 (Assumption 1): {self.trend(2)}; √n·β2: {self.trend(2, power=0.5)}")
        described = "\n  ".join([*lines, *map(repr, decays), *map(str, self.findings)])
        return "\n".join([described, *text.key_lines(self.key)])
