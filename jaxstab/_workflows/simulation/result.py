"""What independent draws from a known distribution measured."""

import math
from typing import Any

import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.keys import is_too_wide_to_trace
from jaxstab._core.numerics import namespace, unless_failed
from jaxstab._core.pytree import Array, Numeric, evolve, field
from jaxstab._core.tracing import is_concrete
from jaxstab._results import text
from jaxstab._results.confidence import as_dtype, norm_limit, weighted_norm
from jaxstab._results.curves import Curve, Notions, curve_of, uniform_curve, with_side
from jaxstab._results.interval import check_delta
from jaxstab._results.moments import order_position
from jaxstab._workflows.simulation.population import anywhere
from jaxstab._workflows.simulation.repeats import PROBES
from jaxstab.bounds import Constants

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
# The share of delta that the constants spend.
_SPENT = 0.1


class Simulation(Notions):
    """A learner's stability at size `n`, from `repeats` independent samples. Any bound takes it.

    - `beta(q)`, `spread(q)`: `β_q` and `s_q`, with confidence limits on request
    - `cv`, `overlap`, `training`, `weak_hypothesis`, `weak_error`, `uniform_hypothesis`: a `Curve` each
    - `risks`, `training_errors`, `gen`: for each repeat; `risk` is the mean of `risks`
    - `estimates`, `errors`, `v_dels`: the deleted estimate, that minus the risk, and V_DEL, for each of the
      first `deleted` repeats; `v_del` is their mean V_DEL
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

    def beta(self, q: float, *, before: bool = False, delta: Any = None, side: str = "upper") -> Any:
        """`β_q(n)`, or `β_q(n−1)` if `before`; with `delta`, a confidence limit (`side="both"`: two).

        Limits are rigorous for a bounded loss, and approximate otherwise. `β_∞` is the largest change seen.
        """
        norms = self._norms("beta_before" if before else "beta", q)
        return self._estimate(norms, q) if delta is None else self._limits(norms, q, delta, side, self._width)

    def spread(self, q: float, *, delta: Any = None, side: str = "upper") -> Any:
        """`s_q`, the L_q norm of a held-out loss minus its model's risk, for q ≥ 2. Limits as for `beta`."""
        if q < 2:
            raise ValueError(f"spread takes orders of at least 2; got {q:g}.")
        if delta is None:
            return self._estimate(self._norms("spread", q), q)
        width = self._width / 2 * math.sqrt(PROBES / (PROBES - 1)) if q == 2 else self._width
        # By Rio's inequality, the mean of the other probes inflates the norm by no more than this.
        inflation = 1 if q == 2 or self.exact_risk else 1 + min(1, math.sqrt((q - 1) / (PROBES - 1)))
        return self._limits(self._norms("spread_ceiling", q), q, delta, side, width, inflation)

    def constants(self, delta: Any) -> Constants:
        """Upper limits on `β_q(n)`, `β_q(n−1)` and `s_q` that all hold with probability `1 − delta/10`.

        They have no centre: `.centred(js.stability(...))` gives them one sample's estimate.
        """
        finite = [q for q in self.orders if math.isfinite(q)]
        spent, template = _SPENT * check_delta(delta), self._of("beta")[..., 0, 0]
        share = spent / (3 * len(finite) - sum(q < 2 for q in finite))

        def typed(value: Numeric) -> Array:
            xp = namespace(value, template)
            return as_dtype(xp, np.zeros(template.shape, np.float32) + xp.asarray(value), template.dtype)[()]

        constants = Constants(
            typed(self.n),
            range=self.range,
            guarantee=self.guarantee,
            spent=typed(spent),
            beta={q: typed(self.beta(q, delta=share)) for q in finite},
            beta_before={q: typed(self.beta(q, before=True, delta=share)) for q in finite},
            spread={q: typed(self.spread(q, delta=share)) for q in finite if q >= 2},
            averaged=self.averaged,
            _flags=self._failures,
        )
        return evolve(constants, _basis=self._basis)

    @property
    def guarantee(self) -> str:
        """What limits drawn from these repeats may claim."""
        return self._label if math.isfinite(self._width) else "approximate"

    def _untied(self) -> "Simulation":
        return evolve(super()._untied(), _label="assumed")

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
        noisy = self._flags.without(tuple(kind for kind in self._flags.kinds if kind != NOISY_WEAK_ERROR))
        guarantee = self._label if self.exact_risk else "approximate"
        return self._curve("weak_error", guarantee=guarantee, flags=self._failures | noisy)

    @property
    def uniform_hypothesis(self) -> Curve:
        """A lower limit: `beta(0)` is the largest change seen."""
        changes = self._of("weak_hypothesis")
        return uniform_curve(namespace(changes).max(changes, axis=-1), self.n, self.range, self._failures)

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
    def _width(self) -> float:
        return self.range[1] - self.range[0]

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

    def _estimate(self, norms: Array, q: float) -> Array:
        return unless_failed(self.ok, weighted_norm(norms, 1 / self.repeats, q), math.nan)

    def _limits(
        self, norms: Array, q: float, delta: Any, side: str, width: float, inflation: float = 1
    ) -> Any:
        def limit(delta: Array, side: str) -> Array:
            return norm_limit(norms, q, width, delta, side) / (inflation if side == "lower" else 1)

        return with_side(limit, self.ok, delta, side)

    def _curve(self, notion: str, **labels: Any) -> Curve:
        labels = {"lower_limit": self.averaged, "flags": self._failures, "guarantee": self._label, **labels}
        return curve_of(
            self._of(notion),
            independent=True,
            m=self.n,
            notion=notion,
            range=self.range,
            _basis=self._basis,
            **labels,
        )

    def __repr__(self) -> str:
        head = f"Simulation at n = {self.n:,}, {self.repeats:,} repeats ({self.guarantee})"
        if not is_concrete(self) or self.training_errors.ndim > 1:
            return f"{head}, batch={self.training_errors.shape[:-1]}"
        lines = [head]
        if self.fresh:
            noise = "exact" if self.exact_risk else f"each ± {self.risk_noise:.2g} from {self.fresh:,} points"
            lines += [
                f"mean risk {self.risk:.5g} ({noise}), mean gen {self.gen.mean():.4g}",
                ", ".join(f"β{q:g} = {self.beta(q):.4g}" for q in self.orders).replace("βinf =", "β∞ ≥"),
            ]
        if self.fresh and self.deleted:
            error = np.sqrt(np.mean(self.errors**2))
            lines.append(
                f"deleted estimate: rms error {error:.4g}, v_del {self.v_del:.4g} ({self.deleted} repeats)"
            )
        described = "\n  ".join([*lines, *self._curve_lines(*["weak_error"] * bool(self.fresh))])
        return "\n".join([described, *text.key_lines(self.key)])
