"""The errors of several means together, from which each metric takes the stability of its linear form."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import namespace, safe_divide, safe_sqrt, student_quantile
from jaxstab._core.pytree import Array, Module, Numeric, evolve, take
from jaxstab._engine.moments import Sums
from jaxstab._results.moments import Pairs, Stability
from jaxstab._risk.stability import Description, summarize
from jaxstab._runtime.precision import to_host
from jaxstab.metrics._scoring import Decoder, FirstPass

# Some fields of `JointMoments`, by name.
Fields = dict[str, Any]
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


def quantile(delta: Array, trials: Numeric) -> Array:
    """Student's quantile, at one degree of freedom less than `trials`."""
    xp = namespace(delta, trials)
    return student_quantile(delta, xp.maximum(xp.asarray(trials, delta.dtype) - 1, 2)).astype(delta.dtype)


class CrossSums(NamedTuple):
    """Weighted sums over pairs of the changes in K statistics."""

    influence: jax.Array  # (n, K): Σ_j D_ij
    cross: jax.Array  # (K, K): Σ D_ij·D′_ji
    batches: jax.Array  # (batches, K, K): the same over the sampled pairs, unweighted
    squares: jax.Array  # (K, K): Σ D_ij·D′_ij over the sampled pairs, in both orders

    def pick(self, index: Array) -> "CrossSums":
        matrices = (each[..., index[:, None], index[None]] for each in self[1:])
        return CrossSums(self.influence[:, index], *matrices)


def by_statistic(firsts: list[FirstPass], sums: CrossSums) -> list[Fields]:
    """Each statistic's `values` and `sums`, from the families' first passes and the sums of them all."""
    xp = namespace(firsts, sums)
    count = len(sums.cross)
    # Statistics that no refit changes all get the sums of an added channel of zeros.
    matrices = (xp.pad(each, [(0, 0), (0, 1), (0, 1)][-each.ndim :]) for each in sums[1:])
    padded = CrossSums(xp.pad(sums.influence, [(0, 0), (0, 1)]), *matrices)
    found, start = [], 0
    for k, moving in enumerate(firsts[0].values):
        means = xp.concatenate([first.means[k] for first in firsts])
        stop = start + moving.shape[-1]
        index = np.full(means.shape[:2], count)
        index[:, : stop - start] = np.arange(count).reshape(len(means), -1)[:, start:stop]
        found.append({"values": means.reshape(index.size, -1), "sums": padded.pick(index.ravel())})
        start = stop
    return found


class JointMoments(Module):
    """The same statistics of one or more learners, laid end to end along the first axis.

    `decoder` is the first learner's; all count the same classes.
    """

    values: Array  # (statistics, units)
    sums: CrossSums
    decoder: Decoder
    plan: Pairs
    weights: Array | None
    unit: str
    rows: Numeric  # the `heavy_count` of the rows' shares
    # The rest have a first axis over the learners.
    flags: Flags
    failures: Array
    causes: Array
    defined: Array
    trials: Array | None = None  # the effective number of units on the rarer side
    baseline: Array | None = None  # what a constant scores, where that depends on the data
    concordance: Array | None = None  # each unit's wins and partners, of which the ROC curve is drawn

    @property
    def is_sound(self) -> Any:
        """For each learner, whether all its refits succeeded."""
        return self.flags.ok & ~self.failures.any(axis=1)

    def with_fields(self, fields: Fields) -> "JointMoments":
        """These moments with a metric's own fields, less any flags that follow from a failed refit."""
        flags = self.flags | fields.get("flags", Flags()).where(self.is_sound[:, None])
        return evolve(self, **(fields | {"flags": flags}))

    @property
    def size(self) -> Numeric:
        """The effective number of units."""
        return float(self.plan.n) if self.weights is None else effective_count(self.weights)

    def blend(self, even: Numeric, uneven: Numeric) -> Numeric:
        """A number of trials: `even` for equal weights, which gives way to `uneven` as they spread out."""
        if self.weights is None:
            return even
        lost = 1 - heavy_count(self.weights) / self.weights.sum()
        return even + namespace(lost).clip(lost / _FULLY_UNEVEN, 0, 1) * (uneven - even)

    def weighted(self, values: Array) -> Array:
        """Each unit's part in the mean of each line of `values`."""
        if self.weights is None:
            return values * (1 / self.plan.n)
        return values * (self.weights[None] / self.weights.sum())

    @property
    def means(self) -> Array:
        return self.values.mean(axis=1) if self.weights is None else self.weighted(self.values).sum(axis=1)

    def member(self, learner: Array | int) -> "JointMoments":
        """The moments of one learner, or of a vector of them."""
        count = len(self.values) // len(self.defined)
        learners = namespace(learner).atleast_1d(learner)
        own = {name: getattr(self, name) for name in ("flags", "failures", "causes", "defined")}
        index = (learners[:, None] * count + np.arange(count, dtype=np.int32)[None]).ravel()
        return evolve(self, values=self.values[index], sums=self.sums.pick(index), **take(own, learners))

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
        flags = jax.tree.map(lambda mask: mask[0] if len(mask) == 1 else mask.any(axis=0), self.flags)
        failures = self.failures.sum(axis=0)
        is_finite = xp.isfinite(influence)
        flags = flags.add(BAD_VALUE, ~xp.isfinite(values) & flags.ok)
        flags = flags.add(BAD_CHANGE, ~is_finite & (flags.ok & ~failures.any()))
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
