"""Kutin and Niyogi's statements of stability, their sources, and the conversions between them."""

import math
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import numpy as np

from jaxstab._core.hyperparameters import SHARE
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import Array, Numeric, evolve, field, is_concrete, not_none
from jaxstab._results.curves import Curve, Notions
from jaxstab._results.interval import check_delta, weakest
from jaxstab._results.moments import Stability
from jaxstab._results.record import Record
from jaxstab.bounds._constants import LIMITS_SHARE, Constants, Inputs

NOTIONS = ("uniform_hypothesis", "weak_hypothesis", "training", "cv", "overlap", "weak_error")
# What each notion gives at the same (β, η), by Definition 3.14 and Observation 3.15.
IMPLIES = {
    "uniform_hypothesis": NOTIONS,
    "weak_hypothesis": NOTIONS[1:],
    "training": ("training", "cv", "overlap"),
    "cv": ("cv",),
    "overlap": ("overlap",),
    "weak_error": ("weak_error",),
}


def check_notion(notion: str) -> None:
    if notion not in NOTIONS:
        raise ValueError(f"notion must be one of {NOTIONS}; got {notion!r}.")


class DifferenceBounded(Inputs):
    """Definition 2.8: replacing one of `n` independent rows changes a variable X by at most `b`, and by
    more than `c` with probability at most `failure`.

    `estimate` is an observed X and `range` holds all its values; a bound then gives limits on its mean.
    `first + second` and `first - second` are Fact 2.10. Arrays in place of numbers make a batch.
    """

    _: KW_ONLY
    b: float | Array
    c: float | Array
    failure: float | Array

    def __post_init__(self) -> None:
        super().__post_init__()
        SHARE.require(self, "failure", self.failure)

    def __neg__(self) -> Self:
        estimate = None if self.estimate is None else -self.estimate
        return evolve(self, range=(-self.range[1], -self.range[0]), estimate=estimate)

    def __add__(self, other: Self) -> Self:
        if not isinstance(other, DifferenceBounded):
            return NotImplemented
        xp = namespace(self, other)
        n = self.n
        if not is_concrete((n, other.n)):
            n = xp.where(n == other.n, n, math.nan)  # which is flagged as a bad constant
        elif np.any(n != other.n):
            raise ValueError(f"Both variables must depend on the same rows, but n is {n} and {other.n}.")
        observed = self.estimate is not None and other.estimate is not None
        return evolve(
            self,
            n=n,
            b=self.b + other.b,
            c=self.c + other.c,
            failure=xp.minimum(self.failure + other.failure, 1),
            range=(self.range[0] + other.range[0], self.range[1] + other.range[1]),
            estimate=self.estimate + other.estimate if observed else None,  # type: ignore[operator]
            guarantee=weakest(self.guarantee, other.guarantee),
            spent=self.spent + other.spent,
            _flags=self._flags | other._flags,
            _basis=self._basis and self._basis.resting_on(other._basis.premises if other._basis else {}),
        )

    def __sub__(self, other: Self) -> Self:
        return self + -other


class Stable(Inputs):
    """Stability (β, η) at `n` rows: replacing a row changes what `notion` measures by more than `beta` with
    probability at most `failure`. Arrays in place of numbers make a batch.

    - `notion`: "uniform_hypothesis" (which takes no `failure`), "weak_hypothesis", "training", "cv",
      "overlap" or "weak_error"
    - `erm`: the learner minimises the training error in this very loss, exactly and with no penalty
    - `estimate`: the training error. `range`, `guarantee`, `spent`, `largest_loss`: as in `js.Constants`

    >>> print(f"{Stable(10_000, 'cv', beta=1e-4, failure=0.01, range=(0, 1)).mean_gap():.4f}")
    0.0101
    """

    notion: str
    _: KW_ONLY
    beta: float | Array
    failure: float | Array = field(default=None)
    erm: bool = False
    largest_loss: float | Array | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        check_notion(self.notion)
        uniform = self.notion == "uniform_hypothesis"
        if self.failure is None:
            if not uniform:
                raise ValueError(f"{self.notion} stability needs failure=, how often beta is exceeded.")
            vars(self).update(failure=0.0)
        SHARE.require(self, "failure", self.failure)
        if uniform and is_concrete(self.failure) and np.any(self.failure):
            raise ValueError('Uniform stability never fails. With failure > 0, it is "weak_hypothesis".')
        low, high = self.range
        if not (math.isfinite(low) and (math.isfinite(high) or self.largest_loss is not None)):
            raise ValueError(
                f"Kutin and Niyogi's bounds need a loss with a finite range, not {self.range}. "
                "Clip the loss, and state range=(0, M)."
            )
        centre = self.estimate
        if centre is not None and is_concrete(centre) and np.any((centre < low) | (centre > high)):
            raise ValueError(f"The training error {centre!r} lies outside the loss's range {self.range}.")

    def centred(self, on: Any) -> Self:
        """These constants around a training error: a number, or the result of `js.stability_curves`."""
        if isinstance(getattr(on, "stability", on), Stability):
            raise TypeError(
                "These bounds are centred on the training error, but this result's estimate is the "
                "leave-one-out error. Pass the training error, or the result of js.stability_curves."
            )
        if not hasattr(on, "training_error"):
            if isinstance(on, Record):
                raise TypeError(f"A {type(on).__name__} holds no one training error. Pass your sample's.")
            return self.replace(estimate=on)
        return self._around(on.training_error, on)

    def implied(self, notion: str, *, alpha: float | None = None) -> Self:
        """The weaker `notion` that this one implies, at the same (β, η): Observation 3.15.

        With `alpha > 0`, Theorem 3.16: CV stability gives weak error stability `(2β + 2Mα, 2η/α)`.
        """
        check_notion(notion)
        if alpha is None:
            if notion not in IMPLIES[self.notion]:
                through_cv = notion == "weak_error" and "cv" in IMPLIES[self.notion]
                raise ValueError(
                    f"{self.notion} stability does not imply {notion} stability"
                    + (" at the same (β, η). Pass alpha= for Theorem 3.16." if through_cv else ".")
                )
            return evolve(self, notion=notion)
        if notion != "weak_error" or (is_concrete(alpha) and not np.all(np.asarray(alpha) > 0)):
            raise ValueError(f'alpha must be positive, and is only for "weak_error"; got {alpha!r}.')
        cv = self.implied("cv")
        xp = namespace(self, alpha)
        beta = 2 * cv.beta + 2 * self._each_point(not_none(self._width()) * alpha)
        failure = xp.minimum(2 * cv.failure / self._each_point(alpha), 1)
        return evolve(cv, notion=notion, beta=beta, failure=failure)

    def mean_gap(self) -> Array:
        """Lemmas 4.1 and 4.2: the mean of true risk minus training error is at most `β + ηM` in size."""
        cv = self.implied("cv")
        gap = cv.beta + cv.failure * self._each_point(self._width())
        return unless_failed(self._each_point(self.ok), gap, math.inf)

    def mean_excess_risk(self) -> Array:
        """Corollary 5.1: for exact ERM, the mean risk exceeds the best in its class by at most `β + ηM`."""
        if not self.erm:
            raise ValueError("Corollary 5.1 needs exact ERM. If the learner is that, state erm=True.")
        return self.mean_gap()

    def risk_differences(self, *, alpha: float | None = None) -> DifferenceBounded:
        """Fact 3.9: the true risk is weakly difference-bounded by `(M, β, η)`. For `alpha`, see `implied`."""
        error = self.implied("weak_error", alpha=alpha)
        return error._differences(error.beta, None)

    def training_error_differences(self) -> DifferenceBounded:
        """Lemma 4.3: the training error is weakly difference-bounded by `(M, β + M/n, η)`."""
        overlap = self.implied("overlap")
        own_row = self._each_point(not_none(self._width()) / self.n)
        return overlap._differences(overlap.beta + own_row, self.estimate)

    def _differences(self, c: Numeric, estimate: Numeric | None) -> DifferenceBounded:
        return self._converted(
            DifferenceBounded, b=self._width(), c=c, failure=self.failure, estimate=estimate
        )

    def _each_point(self, value: Any) -> Array:
        """A value for each member of the batch, shaped to combine with `beta`."""
        return value[..., None] if np.ndim(value) and "beta" in self._axes else value


class StableCurve(Stable):
    """`Stable` at several points that all hold at once, along the last axis of `beta` and `failure`.

    A bound takes the best of them, which spends no confidence beyond `spent`.
    """

    _axes: ClassVar[dict[str, int]] = Inputs._axes | {"beta": 1, "failure": 1}

    def __post_init__(self) -> None:
        super().__post_init__()
        xp = namespace(self)
        vars(self).update(beta=xp.asarray(self.beta), failure=xp.asarray(self.failure))
        betas, failures = np.shape(self.beta), np.shape(self.failure)
        if betas[-1:] in ((), (0,)) or betas[-1:] != failures[-1:]:
            raise ValueError(f"beta and failure must list the same points; got shapes {betas}, {failures}.")

    def at(self, beta: float) -> Stable:
        """The one point at this β, with the least failure rate that the curve vouches for there."""
        xp = namespace(self, beta)
        failure = xp.min(xp.where(self.beta <= self._each_point(beta), self.failure, 1), axis=-1)
        fields = {name: getattr(self, name) for name in self._field_names}
        return Stable(**{**fields, "beta": beta, "failure": failure})

    def mean_gap(self) -> Array:
        return super().mean_gap().min(axis=-1)

    def _differences(self, c: Numeric, estimate: Numeric | None) -> DifferenceBounded:
        raise ValueError("A variable's differences need one point of the curve. Choose it with .at(beta).")


_NOT_FROM_MOMENTS = (
    "The norms β_q of removing a row bound none of Kutin and Niyogi's notions: 1-NN on random labels has "
    "β₂ ≤ 1/√n, training error 0 and risk ½. Pass js.stability_curves, js.simulate, a Stable, or constants "
    "with uniform=."
)


def _from_removal(source: Constants) -> Stable:
    """Two fits that differ in one row are each within β∞ of the fit without it."""
    stated = None if source.sampled_sup else (source.beta or {}).get(math.inf)
    uniform = stated if source.uniform is None else source.uniform
    if uniform is None:
        raise ValueError(_NOT_FROM_MOMENTS)
    # The estimate is left behind: it is the leave-one-out error.
    return source._converted(
        Stable, notion="uniform_hypothesis", beta=2 * uniform, largest_loss=source.largest_loss
    )


def _from_curve(curve: Curve, delta: Array, proved: Constants | None) -> Stable:
    labels: dict[str, Any] = {
        "range": curve.range,
        "guarantee": weakest(curve.guarantee, "plug-in") if curve.lower_limit else curve.guarantee,
        "largest_loss": proved and proved.largest_loss,
        "_flags": curve._flags.failures(),
    }
    if curve.notion == "uniform_hypothesis":
        beta = unless_failed(curve.ok, curve.beta(0.0), math.inf)
        return Stable(curve.m, curve.notion, beta=beta, **labels)
    has_limits = curve.trials is not None and curve.guarantee != "plug-in"
    spent = LIMITS_SHARE * delta if has_limits else 0.0
    betas, etas = curve.points(spent if has_limits else None)
    if proved is not None:  # one more point, which never fails
        xp = namespace(betas, proved)
        uniform = _from_removal(proved).beta[..., None]  # type: ignore[index]
        betas = xp.concatenate([betas, uniform], -1)
        etas = xp.concatenate([etas, 0 * uniform], -1)
    stable = StableCurve(curve.m, curve.notion, beta=betas, failure=etas, spent=spent, **labels)
    return stable._floored(curve.betas[..., -1]) if has_limits and proved is None else stable


def read_stable(source: Any, notion: str, delta: Array) -> Stable:
    """What `source` says about `notion`. A source that holds only another notion is returned as that."""
    if isinstance(source, Stable):
        return source
    if isinstance(source, Constants):
        return _from_removal(source)
    if isinstance(getattr(source, "stability", source), Stability):
        raise ValueError(_NOT_FROM_MOMENTS)
    if not isinstance(source, Curve | Notions):
        raise TypeError(
            "This bound takes a Stable, the result of js.simulate or js.stability_curves or one of their "
            f"curves, or js.Constants with uniform=; got {type(source).__name__}."
        )
    curve = source if isinstance(source, Curve) else getattr(source, notion)
    # A simulation has many samples, and so no one training error.
    estimate = getattr(source, "training_error", None)
    stable = _from_curve(curve, delta, getattr(source, "_proved", None))
    return evolve(stable, estimate=estimate, _basis=source._basis)


def constants(source: Any, notion: str, *, delta: float, erm: bool = False, limits: bool = True) -> Stable:
    """The stability that a bound at this `delta` reads from `source`, to centre, convert or inspect.

    - From `js.simulate`: upper limits that hold at once, and spend `delta / 10`; or with `limits=False`,
      "plug-in" estimates.
    - From `js.stability_curves`: "plug-in" estimates, centred on the training error.
    - From `js.Constants` or `js.proved_constants`: uniform removal stability β gives `(2β, 0)`.

    `erm=True` states that the learner minimises the training error in this loss exactly, with no penalty.
    """
    check_notion(notion)
    if not limits and isinstance(source, Curve | Notions):
        source = source._plug_in()
    stable = read_stable(source, notion, check_delta(delta)).implied(notion)
    if not erm:
        return stable
    basis = stable._basis and stable._basis.resting_on({"the learner minimises this loss exactly": None})
    return evolve(stable, erm=True, guarantee=weakest(stable.guarantee, "assumed"), _basis=basis)
