"""How stability moves with the size of the sample."""

import math
from typing import Any

import numpy as np

from jaxstab._core.keys import is_too_wide_to_trace
from jaxstab._core.numerics import namespace
from jaxstab._core.pytree import Array, field
from jaxstab._core.tracing import is_concrete
from jaxstab._results import text
from jaxstab._results.confidence import norm_limit
from jaxstab._results.curves import Curve
from jaxstab._results.record import Record
from jaxstab._workflows.simulation.result import Simulation

_NOTIONS = ("cv", "overlap", "training", "weak_hypothesis", "weak_error")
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
    (rate, exponential), (power, polynomial) = (_fit_law(x, counts, trials) for x in (sizes, np.log(sizes)))
    pooled, total = counts.mean() / trials, trials * len(sizes)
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
        lower, upper = (
            scale
            * [norm_limit(s._norms("beta", q), q, math.inf, _TREND_TAIL, side) for s in self.simulations]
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
        if notion not in _NOTIONS:
            raise ValueError(f"notion must be one of {_NOTIONS}; got {notion!r}.")
        if lam is not None and not lam >= 0:
            raise ValueError(f"lam must be at least 0; got {lam!r}.")
        curves = [getattr(simulation, notion) for simulation in self.simulations]
        lam = _default_lam(curves[0], failure) if lam is None else lam
        etas, trials = np.array([curve.failure(lam / curve.m) for curve in curves], float), curves[0].trials
        verdict, K, power = fit_decay(np.array(self.sizes, float), np.round(etas * trials), trials)
        flags = curves[-1]._flags
        for curve in curves[:-1]:
            flags |= curve._flags
        if any(finding.name == "noisy-weak-error" for finding in flags.findings()):
            verdict = "undecided"
        seen = np.array([curve.m * curve.beta(0) for curve in curves])
        return Decay(
            notion, self.sizes, lam, etas, verdict, K, power, seen, curves[0].lower_limit, _flags=flags
        )

    def _require_plain(self) -> None:
        if not is_concrete(self) or np.ndim(self.ok):
            raise TypeError("A verdict is read from one finished result: ask outside jit, vmap and grad.")
        self.check()

    def _columns(self, decays: list[Decay]) -> dict[str, Any]:
        sims, columns = self.simulations, dict[str, Any]()
        if sims[0].fresh:
            columns = {
                "risk": [s.risk for s in sims],
                "gen": [s.gen.mean() for s in sims],
                "β2": self.beta(2),
                "√n·β2": np.sqrt(self.sizes) * self.beta(2),
            }
        if sims[0].fresh and any(s.deleted for s in sims):
            columns["LOO error"] = [np.sqrt(np.mean(s.errors**2)) if s.deleted else math.nan for s in sims]
            columns["v_del"] = [s.v_del if s.deleted else math.nan for s in sims]
        return columns | {f"η {decay.notion.replace('hypothesis', 'hyp')}": decay.etas for decay in decays}

    def __repr__(self) -> str:
        head = f"Simulations at {len(self.sizes)} sizes, {self.simulations[0].repeats:,} repeats each"
        if not is_concrete(self) or np.ndim(self.ok):
            return head
        if not self.ok:
            return "\n  ".join([head, *map(str, self.findings)])
        fresh = self.simulations[0].fresh
        decays = [self.decay(notion) for notion in _NOTIONS if fresh or notion != "weak_error"]
        cells = [["n", *(f"{n:,}" for n in self.sizes)]]
        for name, values in self._columns(decays).items():
            cells.append([name, *("-" if math.isnan(value) else f"{value:.3g}" for value in values)])
        lines = [head, *(line[2:] for line in text.table(list(zip(*cells, strict=True)), range(len(cells))))]
        if fresh:
            lines.append(f"β2 (Assumption 1): {self.trend(2)}; √n·β2: {self.trend(2, power=0.5)}")
        described = "\n  ".join([*lines, *map(repr, decays), *map(str, self.findings)])
        return "\n".join([described, *text.key_lines(self.key)])
