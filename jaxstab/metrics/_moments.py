"""The errors of several means together, and the limits on a share that follow from them."""

import math

import jax
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt, student_quantile
from jaxstab._core.pytree import Array, Module, Numeric, evolve
from jaxstab._engine.moments import Sums
from jaxstab._results.moments import Pairs, Stability
from jaxstab._risk.approximate import wilson_limits
from jaxstab._risk.stability import Description, summarize
from jaxstab._runtime.precision import to_host
from jaxstab.metrics._readings import Decoder
from jaxstab.metrics._readout import CrossSums

Limits = tuple[Array, Array]


def quantile(delta: Array, trials: Numeric) -> Array:
    """Student's, at one degree of freedom less than `trials`."""
    xp = namespace(delta, trials)
    return student_quantile(delta, xp.maximum(xp.asarray(trials, delta.dtype) - 1, 2)).astype(delta.dtype)


def _gamma_quantile(shape: Array, level: Array) -> Array:
    """Of Gamma(1), (2) or (3) below its median, by Newton's method on the logarithm of its series."""
    xp, orders = namespace(shape, level), np.arange(1, 16, dtype=level.dtype)
    target = xp.log(level * xp.where(shape > 2, 6, shape))
    log_x = target / shape
    for _ in range(3):
        series = 1 + xp.sum(xp.cumprod(xp.exp(log_x) / (shape + orders)))
        log_x = log_x - (shape * log_x - xp.exp(log_x) + xp.log(series) - target) * series / shape
    return xp.exp(log_x)


def proportion_limits(estimate: Array, trials: Numeric, added: Array, t: Array, delta: Array) -> Limits:
    """Wilson's, with the dependence `added` in two ways, and Poisson's for a count of 1, 2 or 3."""
    xp = namespace(estimate, added)

    def towards_zero(share: Array, limit: Array) -> Array:
        count = xp.round(share * trials)
        if xp is np and count > 3:
            return limit
        rare = xp.minimum(limit, _gamma_quantile(xp.clip(count, 1, 3), delta / 2) / trials)
        return xp.where(count == 0, 0, xp.where(count > 3, limit, rare))

    lower, upper = wilson_limits(estimate, trials, added, t)
    return towards_zero(estimate, lower), 1 - towards_zero(1 - estimate, 1 - upper)


WHOLE_LINE = (-math.inf, math.inf)
# Weights count as fully uneven once their `heavy_count` has lost this share of the units.
_FULLY_UNEVEN = 1 / 3
_REMEDY = "An infinite loss needs clip=, and a stated range= must hold every loss."
BAD_VALUE = Kind(
    "not-finite",
    "The fit without {rows} gave a term that is not finite, or outside its stated range",
    _REMEDY,
)
BAD_CHANGE = Kind(
    "not-finite",
    "A leave-two-out fit involving {rows} is undetermined, or gave a term that is not finite or in its range",
    f"Raise the penalty, or compute in float64. {_REMEDY}",
)


def effective_count(amounts: Array) -> Array:
    """`(Σa)²/Σa²` over the last axis: the number of ones, if all are 0 or 1 (Kish's effective size)."""
    return safe_divide(amounts.sum(axis=-1) ** 2, (amounts**2).sum(axis=-1))


def heavy_count(amounts: Array) -> Array:
    """Like `effective_count`, in units of the larger amounts: a sample may lack the heaviest errors."""
    return amounts.sum(axis=-1) * safe_sqrt(safe_divide((amounts**2).sum(axis=-1), (amounts**4).sum(axis=-1)))


class JointMoments(Module):
    """The same statistics of one or more learners, laid end to end along the first axis.

    `flags`, `failures`, `causes` and `defined` have a first axis over the learners. `decoder` is the first
    one's; all count the same classes.
    """

    values: Array  # (statistics, units)
    sums: CrossSums
    decoder: Decoder
    flags: Flags
    failures: Array
    causes: Array
    defined: Array
    plan: Pairs
    weights: Array | None
    unit: str
    rows: Numeric  # the `heavy_count` of the rows' shares
    # For a metric of scores: the effective number of units on its rarer side.
    trials: Array | None = None
    # For a metric of scores: what a constant scores, where that depends on the data.
    baseline: Array | None = None
    # For a ranking: each unit's wins and partners, of which the ROC curve is drawn.
    concordance: Array | None = None

    @property
    def size(self) -> Numeric:
        """The effective number of units."""
        return float(self.plan.n) if self.weights is None else effective_count(self.weights)

    def towards(self, even: Numeric, uneven: Numeric) -> Numeric:
        """A number of trials: `even` for equal weights, which gives way to `uneven` as they spread out."""
        if self.weights is None:
            return even
        xp = namespace(self.weights, even, uneven)
        lost = 1 - heavy_count(self.weights) / self.weights.sum()
        part = xp.clip(lost / _FULLY_UNEVEN, 0, 1)
        return even + part * (uneven - even)

    def degrees(self, trials: Numeric) -> Numeric:
        """The size for Student's quantile, in a share of `trials`. Equal trials have a known variance."""
        return self.towards(self.size, trials) if self.unit == "row" else trials

    def weighted(self, values: Array) -> Array:
        """Each unit's part in a mean, over the last axis."""
        parts = 1 / self.plan.n if self.weights is None else self.weights / self.weights.sum()
        return values * (parts if self.weights is None or values.ndim == 1 else parts[None])  # type: ignore[index]

    @property
    def means(self) -> Array:
        return self.values.mean(axis=1) if self.weights is None else self.weighted(self.values).sum(axis=1)

    def member(self, learner: Array | int) -> "JointMoments":
        """Those of one learner, or of a vector of them."""
        count = len(self.values) // len(self.defined)
        learners = namespace(learner).atleast_1d(learner)
        own = {
            name: jax.tree.map(lambda leaf: leaf[learners], getattr(self, name))
            for name in ("flags", "failures", "causes", "defined")
        }
        index = (learners[:, None] * count + np.arange(count, dtype=np.int32)[None]).ravel()
        return evolve(self, values=self.values[index], sums=self.sums.pick(index), **own)

    def along(
        self,
        direction: Array,
        centre: Array | None = None,
        range: tuple[float, float] = WHOLE_LINE,
        *,
        zero_one: bool = False,
        difference: bool = False,
    ) -> Stability:
        """The stability of the loss `direction · statistics`, shifted so that its estimate is `centre`."""
        xp = namespace(self.values, direction)
        values, influence = direction @ self.values, self.sums.influence @ direction
        cross, batches, squares = (each @ direction @ direction for each in self.sums[1:])
        if centre is not None:
            values = values + (centre - direction @ self.means)
        masks = tuple(mask[0] if len(mask) == 1 else mask.any(axis=0) for mask in self.flags.masks)
        flags = evolve(self.flags, masks=masks)
        failures, is_finite = self.failures.sum(axis=0), xp.isfinite(influence)
        bad_values = ~xp.isfinite(values) & (unexplained := flags.ok)
        flags = flags.add(BAD_VALUE, bad_values)
        flags = flags.add(BAD_CHANGE, ~is_finite & (unexplained & ~bad_values.any() & ~failures.any()))
        scatter = len(batches) * xp.var(batches, ddof=1) if len(batches) else batches.sum()
        sums = Sums(
            largest=xp.ones_like(squares),
            powers=xp.abs(squares).reshape(1, 1),
            cross=cross[None],
            influence=xp.where(is_finite, influence, 0),
            failures=failures.astype(np.int32),
            causes=self.causes.sum(axis=0),
            sampled_cross=xp.stack([xp.zeros_like(scatter), scatter]),
            sampled_square=squares,
        )
        description = Description((2.0,), range, zero_one, self.unit, False, difference, self.weights)
        s = to_host(summarize(values, flags, sums, self.plan, description))
        # No moment of the changes is measured here, but a difference asks whether there are any.
        return evolve(s, betas=xp.max(xp.abs(sums.influence))[None], orders=(2.0,))
