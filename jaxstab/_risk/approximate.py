"""The default interval: a normal approximation that counts the dependence between held-out losses."""

import math

import numpy as np

from jaxstab._core.flags import Flags, Kind
from jaxstab._core.numerics import (
    incomplete_beta,
    namespace,
    safe_divide,
    safe_sqrt,
    stop_gradient,
    student_quantile,
)
from jaxstab._core.pytree import Array, Numeric, evolve
from jaxstab._results.interval import Interval, make_interval, weakest
from jaxstab._results.moments import Stability, shift_of_folds
from jaxstab._runtime.compilation import numpy_or_jit

NO_SPREAD = Kind(
    "no-spread",
    "Every held-out loss is the same, so the sample shows no spread to build an interval on",
    "Give the loss a range, with clip= or js.Loss(fn, range=...).",
)
HEAVY_TAIL = Kind(
    "heavy-tail",
    "The losses have a heavy tail ({rows}), so larger ones may be missing and the upper limit too low",
    "Check those rows; consider the absolute or Huber loss, or clip=.",
    fails=False,
)
_MAY_DIFFER = "Another sample could give a very different one. See js.diagnose."
FEW_ROWS = Kind("few-rows", "The interval's width rests mostly on {rows}", _MAY_DIFFER, fails=False)
FEW_PAIRS = Kind(
    "few-pairs", "The interval's width rests mostly on a few pairs of rows", _MAY_DIFFER, fails=False
)
NEVER_DIFFER = Kind(
    "never-differ",
    "The two learners have the same loss in every refit, so the interval is [0, 0]",
    "Unless they are the same learner, they may still differ on rows that this sample lacks.",
    fails=False,
)
USELESS = Kind(
    "uninformative",
    "The interval spans so many orders of magnitude that it says nothing",
    "A few refits move the loss by far more than its mean. Regularise more, or cap the loss with clip=.",
    fails=False,
)
UNSTABLE = Kind(
    "unstable",
    "The learner is too unstable for the default interval: removing one row or group moves its risk by "
    "more than the usual standard error",
    "Regularise it more, or use js.certify, which assumes no stability.",
    fails=False,
)
FEW_EFFECTIVE = Kind(
    "few-effective-rows",
    "The weights are so uneven that the sample counts as fewer than three draws, chiefly {rows}",
    "Check the largest weights, or cap them.",
)

# A limit d away from the estimate is judged by the variance that would hold if the risk were there because
# of rows like the most extreme one seen: se² + share·d·extreme/n, as in Bernstein's inequality. The shares
# are calibrated by simulation. A difference needs less: its two tails partly cancel, and both limits widen.
_SIGNED_SHARE = 1 / 6
_ONE_TAILED_SHARE = 2 / 3
# The largest of n squared Gaussian errors is about 2·log n times their mean.
_HEAVY_TAIL_RATIO = 2.8
_ROOM_ABOVE = 10
_MOST = 0.7
# An upper limit of this many times the estimate says nothing.
_USELESS_RATIO = 1000
# Three, less rounding.
_FEWEST_EFFECTIVE = 2.999


def dependence(s: Stability) -> Array:
    """What the usual error bar leaves out: the covariance of two losses, and the shift from n−1 to n rows."""
    return namespace(s.cross).maximum(s.cross, 0) + s.cross_error + _shift(s)


def fold_terms(influence: Array) -> Array:
    """Numbers whose squares add up to half the variance of the folds' influences and half the squared shift.

    The folds run along the last axis. The two halves are calibrated by simulation.
    """
    xp = namespace(influence)
    folds = influence.shape[-1]
    spread = (influence - influence.mean(axis=-1, keepdims=True)) / math.sqrt(folds - 1)
    return xp.concatenate([spread, shift_of_folds(influence)[..., None]], axis=-1) / math.sqrt(2)


def _shift(s: Stability) -> Array:
    xp = namespace(s.cross)
    if s.pairs.folds is not None:
        return xp.sum(fold_terms(s.influence) ** 2)
    if s.pairs.is_all:
        return xp.sum(s.influence**2) / s._size
    # `v_del` is net of the noise that sampled pairs add to each row's influence.
    noise = xp.sum(s.deleted_changes**2) - s.v_del
    return xp.maximum(xp.sum(s.influence**2) - noise, 0) / s._size


def standard_error(s: Stability) -> Array:
    return safe_sqrt(s.variance / s._size + dependence(s))


def _reach(t: Array, se: Array, extreme: Array) -> Array:
    """The d with `d² = t²·(se² + d·extreme)`."""
    half = t**2 * extreme / 2
    return half + safe_sqrt(half**2 + (t * se) ** 2)


def _score_limits(estimate: Array, k: Array, extra: Numeric) -> tuple[Array, Array]:
    """The R with `(estimate − R)² = k·R(1−R) + extra`."""
    half = safe_sqrt(k * estimate * (1 - estimate) + k**2 / 4 + (1 + k) * extra)
    return (estimate + k / 2 - half) / (1 + k), (estimate + k / 2 + half) / (1 + k)


def wilson_limits(estimate: Array, trials: Numeric, added: Array, t: Array) -> tuple[Array, Array]:
    """The wider of two: with the dependence `added` as it is, and as if it too grew with the share."""
    xp = namespace(estimate, added)
    rate = (trials * estimate + t**2 / 2) / (trials + t**2)
    first = _score_limits(estimate, t**2 / trials, t**2 * added)
    second = _score_limits(estimate, t**2 * (1 / trials + added / (rate * (1 - rate))), 0)
    return xp.minimum(first[0], second[0]), xp.maximum(first[1], second[1])


def _trials(s: Stability) -> Numeric:
    """For the 0-1 loss: how many unweighted trials would give the estimate's variance. Equal weights give n.

    Where errors are too few to show their weights, the effective size takes over.
    """
    if s.weights is None:
        return s.n
    variance = s.variance * (s._size - 1) / s._size**2
    prior = 1 / s.effective_n
    return (s.estimate * (1 - s.estimate) + prior) / (variance + prior**2)


def _has_floor(s: Stability) -> bool:
    """Whether the losses have a stated least value, away from which they are skewed."""
    return math.isfinite(s.range[0]) and not s.difference


def _basic_limits(s: Stability, t: Array, added: Array) -> tuple[Array, Array]:
    xp = namespace(s.cross)
    if s.zero_one and not s.difference:
        lower, upper = _score_limits(s.estimate, t**2 / _trials(s), t**2 * added)
        return xp.where(s.estimate == 0, 0, lower), upper
    low, high = s.range
    spread = t * safe_sqrt(s.variance / s._size + added)
    if not _has_floor(s):
        return s.estimate - spread, s.estimate + spread
    skewed = s.estimate > low
    level = xp.where(skewed, s.estimate - low, 1)
    # Past this exponent the log scale says nothing that the range does not, and would overflow.
    exponent = xp.minimum(xp.where(skewed, spread, 0) / level, 30)
    lower = s.estimate + xp.where(skewed, level * xp.expm1(-exponent), -spread)
    upper = s.estimate + xp.where(skewed, level * xp.expm1(exponent), spread)
    if math.isfinite(high):
        # A sample can miss a rare extreme loss altogether.
        margin = (high - low) * t**2 / (s.effective_n + t**2)
        lower, upper = xp.minimum(lower, high - margin), xp.maximum(upper, low + margin)
    return lower, upper


def _extremes(s: Stability) -> tuple[Array, Array]:
    """`extreme` of `_reach`, below and above the estimate."""
    xp = namespace(s.cross)
    below = (s.estimate - xp.min(s._terms)) / s._size
    above = (xp.max(s._terms) - s.estimate) / s._size
    if s.difference:
        return _SIGNED_SHARE * below, _SIGNED_SHARE * above
    # Uneven weights lengthen the tail, and the sample may lack the largest. This too is set by simulation.
    uneven = (s._size / s.effective_n) ** 0.5
    if _has_floor(s):
        return _SIGNED_SHARE * below, _ONE_TAILED_SHARE * uneven * above
    # With no floor to say which tail is long, the sample does: by how far one outreaches the other.
    excess = uneven * (above - below)
    return _SIGNED_SHARE * below + xp.maximum(-excess, 0), _SIGNED_SHARE * above + xp.maximum(excess, 0)


def _is_null(s: Stability) -> Array | np.bool_:
    """Two learners that agree on every refit."""
    return (s._terms == 0).all() & (s.betas == 0).all() if s.difference else np.False_


def _limits(s: Stability, t: Array) -> tuple[Array, Array]:
    xp = namespace(s.cross)
    added = dependence(s)
    if s.zero_one and not s.difference:
        lower, upper = wilson_limits(s.estimate, _trials(s), added, t)
        return xp.where(s.estimate == 0, 0, lower), upper
    lower, upper = _basic_limits(s, t, added)
    se = standard_error(s)
    down, up = (_reach(t, se, extreme) for extreme in _extremes(s))
    if s.difference and math.isfinite(s.range[1]):
        # Rows on which two classifiers disagree can be missed altogether.
        unseen = (s.zero_one | (se == 0)) & ~_is_null(s)
        least = xp.where(unseen, s.range[1] * t**2 / (s.effective_n + t**2), 0)
        down, up = xp.maximum(down, least), xp.maximum(up, least)
    if not _has_floor(s):
        lower = xp.minimum(lower, s.estimate - down)
    return lower, xp.maximum(upper, s.estimate + up)


def _diagnostics(s: Stability) -> Flags:
    xp = namespace(s.cross)
    variance = standard_error(s) ** 2
    flags = Flags()
    if not math.isfinite(s.range[1] - s.range[0]):
        flags = flags.add(NO_SPREAD, (variance == 0) & ~_is_null(s))
    if s.pairs.folds is None:
        usual = xp.maximum(s.variance / s._size, 0.25 / s._size**2 if s.zero_one else 0)
        flags = flags.add(UNSTABLE, _shift(s) > usual)
    if s.weights is not None:
        is_heavy = 2 * s.weights > xp.max(s.weights)
        flags = flags.add(FEW_EFFECTIVE, is_heavy & (s.effective_n < _FEWEST_EFFECTIVE))
    if s.difference:
        flags = flags.add(NEVER_DIFFER, _is_null(s))
    if not (s.zero_one or s.difference):
        floor = s.range[0] if _has_floor(s) else xp.min(s._terms)
        sizes = s.losses - floor if s.weights is None else s.weights * (s.losses - floor)
        # A loss near the top of its range hides no larger one, and a cluster of equals is a rare class.
        largest = xp.max(sizes)
        is_tail = (s.range[1] - floor > _ROOM_ABOVE * largest) & (xp.sum(2 * sizes > largest) <= 3)
        far_out = sizes > _HEAVY_TAIL_RATIO * math.log(s.n) * (s.estimate - floor)
        flags = flags.add(HEAVY_TAIL, far_out & is_tail)
    if not s.zero_one:
        squares = (s._terms - s.estimate) ** 2
        flags = flags.add(FEW_ROWS, squares / (s._size * (s._size - 1.0)) > _MOST * variance)
    if math.inf in s.orders and s.pairs.folds is None:
        largest_share = xp.minimum(s.beta(math.inf) ** 2 / float(s.pairs.total), s.cross)
        flags = flags.add(FEW_PAIRS, largest_share > _MOST * variance)
    return flags.where(s.ok)


def _interval(name: str, s: Stability, delta: Array, limits: tuple[Array, Array], flags: Flags) -> Interval:
    return make_interval(
        name,
        estimate=s.estimate,
        terms={"half_width": (limits[1] - limits[0]) / 2},
        delta=delta,
        guarantee=weakest("approximate", s.guarantee),
        loss_range=s.range,
        flags=s._flags | flags,
        limits=limits,
    )


def degrees_of_freedom(s: Stability) -> Numeric:
    return s.n - 1.0 if s.weights is None else namespace(s.weights).maximum(s.effective_n - 1, 2)


def _quantile(s: Stability, delta: Array) -> Array:
    """Apart from the stages below, so that a concrete `delta` leaves nothing of it to compile."""
    dtype = s.losses.dtype
    with np.errstate(all="ignore"):
        dof = namespace(s.weights).asarray(degrees_of_freedom(s), dtype)
        return student_quantile(delta, dof).astype(dtype)


@numpy_or_jit
def _default_interval(s: Stability, delta: Array, t: Array) -> Interval:
    interval = _interval("default", s, delta, _limits(s, t), _diagnostics(s))
    if math.isfinite(s.range[1]) or not _has_floor(s):
        return interval
    level = s.estimate - s.range[0]
    useless = interval.ok & (level > 0) & (interval.upper - s.estimate > _USELESS_RATIO * level)
    return evolve(interval, vacuous=interval.vacuous | useless, _flags=interval._flags.add(USELESS, useless))


def default_interval(s: Stability, delta: Array) -> Interval:
    return _default_interval(s, delta, _quantile(s, delta))


@numpy_or_jit
def basic_interval(s: Stability, delta: Array) -> Interval:
    """The default interval with `se² = s²/n + max(cross, 0)` and none of its corrections."""
    limits = _basic_limits(s, _quantile(s, delta), namespace(s.cross).maximum(s.cross, 0))
    return _interval("basic", s, delta, limits, _diagnostics(s).failures())


def p_value_of_less(s: Stability) -> Array:
    """For a difference: the least one-sided level at which the default interval lies wholly below 0."""
    xp = namespace(s.cross)
    gap = xp.abs(s.estimate)
    se = standard_error(s)
    below, above = _extremes(s)
    square = safe_divide(gap**2, se**2 + gap * xp.where(s.estimate < 0, above, below))
    if math.isfinite(s.range[1]):
        by_range = s.effective_n * gap / xp.maximum(s.range[1] - gap, 1e-6 * s.range[1])
        square = xp.where(se == 0, by_range, xp.minimum(square, by_range) if s.zero_one else square)
    return student_p_value(s.estimate, square, degrees_of_freedom(s))


def student_p_value(estimate: Array, square: Array, dof: Numeric) -> Array:
    """Student's distribution function at the t that has this `square`, and the sign of `estimate`."""
    xp = namespace(square, dof)
    # betainc has no derivative in this.
    dof = stop_gradient(dof)
    # betainc is not differentiable at its ends, and loses the small argument's digits in float32.
    inside = xp.where(square > 0, square, 1)
    central = incomplete_beta(0.5, dof / 2, inside / (dof + inside))
    outer = incomplete_beta(dof / 2, 0.5, dof / (dof + inside))
    tail = xp.where(square > 0, xp.where(square < 4, 1 - central, outer) / 2, 0.5)
    return xp.where(estimate < 0, tail, 1 - tail)
