"""Kutin and Niyogi's constants from simulations, one-sample curves and uniform removal stability."""

import math
from typing import Any

from jaxstab._core.numerics import unless_failed
from jaxstab._core.pytree import Array, evolve
from jaxstab._results.curves import Curve, Notions
from jaxstab._results.interval import check_delta, weakest
from jaxstab._results.moments import Stability
from jaxstab.bounds._constants import Constants
from jaxstab.bounds._kn_constants import Stable, StableCurve, check_notion

# The share of delta that a simulated curve's confidence limits spend.
_LIMITS_SHARE = 0.1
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


def _from_curve(curve: Curve, delta: Array) -> Stable:
    labels: dict[str, Any] = {
        "range": curve.range,
        "guarantee": weakest(curve.guarantee, "plug-in") if curve.lower_limit else curve.guarantee,
        "_flags": curve._flags.failures(),
    }
    if curve.notion == "uniform_hypothesis":
        return Stable(
            curve.m, curve.notion, beta=unless_failed(curve.ok, curve.beta(0.0), math.inf), **labels
        )
    spent = None if curve.trials is None else _LIMITS_SHARE * delta
    betas, etas = curve.points(spent)
    return StableCurve(
        curve.m, curve.notion, beta=betas, failure=etas, spent=0.0 if spent is None else spent, **labels
    )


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
    return evolve(_from_curve(curve, delta), estimate=estimate, _basis=source._basis)


def constants(source: Any, notion: str, *, delta: float, erm: bool = False) -> Stable:
    """The stability that a bound at this `delta` reads from `source`, to centre, convert or inspect.

    - From `js.simulate`: upper limits that hold at once, and spend `delta / 10`.
    - From `js.stability_curves`: "plug-in" estimates, centred on the training error.
    - From `js.Constants` or `js.proved_constants`: uniform removal stability β gives `(2β, 0)`.

    `erm=True` states that the learner minimises the training error in this loss exactly, with no penalty.
    """
    check_notion(notion)
    stable = read_stable(source, notion, check_delta(delta)).implied(notion)
    if not erm:
        return stable
    basis = stable._basis and stable._basis.resting_on({"the learner minimises this loss exactly": None})
    return evolve(stable, erm=True, guarantee=weakest(stable.guarantee, "assumed"), _basis=basis)
