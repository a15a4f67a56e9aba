"""An interval on a risk, and what it may claim."""

import math
import numbers
from typing import Any

import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import Array, field, is_concrete
from jaxstab._results.record import Claim, Record

# Strongest first.
GUARANTEES = {
    "proved": "a finite-sample theorem with proved constants",
    "assumed": "a finite-sample theorem, if the stated constants hold",
    "simulated": "a finite-sample theorem with constants bounded by simulation",
    "plug-in": "a finite-sample formula fed estimates from this sample; no certificate",
    "approximate": "a normal approximation; its coverage is measured, not proved",
    "none": "no guarantee",
}
SIDES = ("both", "upper", "lower")

VACUOUS = Kind(
    "vacuous",
    "The interval is vacuous: no narrower than the loss's range",
    "It needs more rows, a more stable learner or a larger delta.",
    fails=False,
)
BAD_DELTA = Kind("bad-delta", "delta is outside (0, 1)", "Pass 0.05 for a 95% interval.")


def weakest(*guarantees: str) -> str:
    return max(guarantees, key=list(GUARANTEES).index)


def check_delta(delta: Any) -> Any:
    """`delta` as a float or tracer. A traced one is checked by `make_interval`."""
    if not is_concrete(delta):
        return delta
    if not (isinstance(delta, numbers.Real) or getattr(delta, "shape", None) == ()) or not 0 < delta < 1:
        raise ValueError(f"delta must be a number in (0, 1), such as 0.05 for a 95% interval; got {delta!r}.")
    return float(delta)


def check_side(side: str) -> None:
    if side not in SIDES:
        raise ValueError(f"side must be one of {SIDES}; got {side!r}.")


class Interval(Claim):
    """Limits at confidence `1 - delta` on the true risk of the fit to all rows, or of a certificate's model.

    `lower` and `upper` are cut to the loss's range, and are ±inf unless `ok`. `radius` is never cut;
    where the interval is not symmetric it is half the width. `terms` add up to `radius`.
    """

    estimate: Array
    lower: Array
    upper: Array
    radius: Array
    terms: dict[str, Array]
    vacuous: Array | np.bool_
    delta: Array
    name: str
    guarantee: str
    side: str = field(default="both")

    def __repr__(self) -> str:
        if not is_concrete(self) or np.ndim(self.lower):
            return super().__repr__()
        head = (
            f"{self.name}: [{self.lower:.5g}, {self.upper:.5g}] at {100 * (1 - self.delta):.6g}% "
            f"({self.guarantee}: {GUARANTEES[self.guarantee]})"
        )
        premises = (f"Premise: {premise}." for premise in self.premises)
        return "\n  ".join([head, *premises, *map(str, self.findings)])


class Headline(Record):
    """A result that answers with the fields of its one `interval`."""

    interval: Interval

    @property
    def estimate(self) -> Array:
        """The estimate of the risk, from held-out losses."""
        return self.interval.estimate

    @property
    def lower(self) -> Array:
        """The lower limit, or −inf unless `ok`."""
        return self.interval.lower

    @property
    def upper(self) -> Array:
        """The upper limit, or inf unless `ok`."""
        return self.interval.upper

    @property
    def guarantee(self) -> str:
        """What the interval may claim."""
        return self.interval.guarantee

    @property
    def vacuous(self) -> Array | np.bool_:
        """Whether the interval says no more than the range of the loss does."""
        return self.interval.vacuous

    @property
    def delta(self) -> Array:
        """The probability of a miss, all its limits together."""
        return self.interval.delta


def make_interval(
    name: str,
    *,
    estimate: Array,
    terms: dict[str, Array],
    delta: Array,
    guarantee: str,
    loss_range: tuple[float, float],
    flags: Flags,
    side: str = "both",
    limits: tuple[Array, Array] | None = None,
) -> Interval:
    """Assemble an interval of radius `sum(terms)`, applying the rules for failure, range and vacuity."""
    xp = namespace(estimate, terms, delta, limits, flags)
    low, high = loss_range
    radius = sum(terms.values())
    lower, upper = (estimate - radius, estimate + radius) if limits is None else limits
    flags = flags.add(BAD_DELTA, xp.logical_not((delta > 0) & (delta < 1)))
    ok = flags.ok
    # A one-sided interval says nothing once its single limit lies a whole range away.
    reach = 2 * radius if side == "both" else radius
    vacuous = ~ok | (reach >= high - low)
    lower = xp.full_like(lower, low) if side == "upper" else xp.clip(lower, low, high)
    upper = xp.full_like(upper, high) if side == "lower" else xp.clip(upper, low, high)
    return Interval(
        estimate=estimate,
        lower=unless_failed(ok, lower, -math.inf),
        upper=unless_failed(ok, upper, math.inf),
        radius=unless_failed(ok, xp.asarray(radius), math.inf),
        terms=terms,
        vacuous=vacuous,
        delta=delta,
        name=name,
        guarantee=guarantee,
        side=side,
        _flags=flags.add(VACUOUS, vacuous & ok),
    )
