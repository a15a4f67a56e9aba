"""The four methods of a certificate: from a table of losses in [0, 1] to limits on a risk."""

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.numerics import safe_divide
from jaxstab._core.pytree import Array, PyTree, take, tree_where
from jaxstab._runtime.compilation import cached_jit

METHODS = ("ladder", "holdout", "progressive", "bridge")
# The share of δ that the ladder leaves to a hold-out, which limits the harm of an unstable learner.
_HOLDOUT_SHARE = 0.2
# With fewer rows than this the hold-out is the narrower: for the 0-1 loss, and for others.
_FEWEST_FOR_ZERO_ONE, _FEWEST = 1000, 500
# The share of δ that the bridge spends on the features' second moments.
MOMENTS_SHARE = 0.1
# The largest share of the capital that one row can lose.
MOST_AT_RISK = 0.95
# Moving the stakes adds variance, so the ladder bets as if the losses had this many times their own.
_LADDER_VARIANCE = 1.5


class Limits(NamedTuple):
    estimate: Array
    lower: Array
    upper: Array


def holdout_end(n: int) -> int:
    return 8 * n // 10


class Plan(NamedTuple):
    """What is fixed before any fit. `zero_one` says that every loss is 0 or 1.

    Model k is fitted on the first `ends[k]` of `n` rows or groups. Its block runs from there to the next end.
    """

    method: str
    n: int
    ends: tuple[int, ...]
    side: str
    zero_one: bool

    @property
    def sizes(self) -> tuple[int, ...]:
        """The size of each fit."""
        return (*self.ends, self.n) if self.method == "bridge" else self.ends

    @property
    def covered(self) -> int:
        """The interval is about this many of the last fits."""
        return len(self.ends) if self.method == "progressive" else 1

    @property
    def cap(self) -> float:
        """The largest stake. The moves of a ladder that stops at the hold-out then need no clipping."""
        if self.method == "progressive":
            return MOST_AT_RISK
        return MOST_AT_RISK * (self.n - holdout_end(self.n)) / (self.n - self.ends[0])


def plan_for(method: str, n: int, side: str, zero_one: bool) -> Plan:
    if method == "ladder" and n < (_FEWEST_FOR_ZERO_ONE if zero_one else _FEWEST):
        method = "holdout"
    ends = {holdout_end(n)} if method == "holdout" else {k * n // 10 for k in range(1, 9)} - {0}
    if method == "bridge":  # each further model takes half of the rows left
        ends |= {n - ((n - holdout_end(n)) >> j) for j in range(1, 9)} - {n}
    return Plan(method, n, tuple(sorted(ends)), side, zero_one)


def forecasts(losses: Array) -> tuple[Array, Array]:
    """For each loss, a mean and a variance read from strictly earlier ones."""

    def running_mean(prior: float, values: Array) -> Array:
        # Shifted first: subtracting a row's own value afterwards would leave its rounding behind.
        shifted = jnp.pad(values[:-1], (1, 0), constant_values=prior)
        return jnp.cumsum(shifted) / jnp.arange(1, len(values) + 1, dtype=values.dtype)

    mean = running_mean(0.5, losses)
    return mean, running_mean(0.25, (losses - mean) ** 2)


class Distances(NamedTuple):
    """Between the losses of each two models: the largest gap on any row, and the gap's root mean square."""

    largest: Array
    typical: Array


def bet(table: Array, plan: Plan, tail: Array) -> tuple[Limits, Array, Array]:
    """Limits that each fail with probability at most `tail`; each block's stakes; and the ladder's rates.

    `table[k]` holds model k's losses on the rows after the first end. Those on its own rows are never read.
    The limits are on the mean of the models' risks, weighted by their blocks' stakes. The ladder moves those
    stakes to the last model, each at its rate, and clips the moves to what the stakes leave at risk.
    """
    edges = np.array([*plan.ends, plan.n]) - plan.ends[0]
    blocks = [slice(*pair) for pair in itertools.pairwise(edges)]
    losses = jnp.concatenate([table[k, block] for k, block in enumerate(blocks)])
    means, variances = forecasts(losses)
    log_term = -jnp.log(tail)
    is_ladder = plan.method != "progressive"
    inflation = _LADDER_VARIANCE if is_ladder else 1
    stakes = jnp.minimum(plan.cap, jnp.sqrt(2 * log_term / (inflation * len(losses) * variances)))
    totals = jnp.stack([jnp.sum(stakes[block]) for block in blocks])
    gains = stakes * (losses - means)
    # All that was staked before a block moves evenly over the rows left. Each model adds its share to that.
    moving = jnp.cumsum(totals)[:-1] / (len(losses) - edges[1:-1]).astype(table.dtype)
    rates = jnp.diff(moving, prepend=jnp.zeros(1, table.dtype))
    if is_ladder:
        moves = [rates[:k] @ (table[k, block][None] - table[:k, block]) for k, block in enumerate(blocks)]
        gains += jnp.clip(jnp.concatenate(moves), plan.cap - MOST_AT_RISK, MOST_AT_RISK - plan.cap)
    won = (jnp.sum(gains), jnp.sum(jnp.log1p(gains)) - log_term, log_term - jnp.sum(jnp.log1p(-gains)))
    return Limits(*((jnp.sum(stakes * means) + each) / jnp.sum(totals) for each in won)), totals, rates


def _bridge(table: Array, plan: Plan, tail: Array, distances: Distances) -> tuple[Limits, Array]:
    """Limits on the full fit's risk, and the pad that they include. `distances` ends with the full fit."""
    limits, totals, rates = bet(table, plan, tail)
    earlier = np.tri(len(totals), len(rates), -1, bool)
    largest, typical = (jnp.where(earlier, each[:-1, :-2], 0) @ rates for each in distances)
    # A move is clipped only beyond `room`, and loses most against its square at twice that.
    room = MOST_AT_RISK - plan.cap
    worst = jnp.clip(largest, room, 2 * room)
    clipped = np.diff(plan.sizes).astype(table.dtype) @ (typical**2 * safe_divide(worst - room, worst**2))
    pad = clipped / jnp.sum(totals) + distances.typical[-1, -2]
    return Limits(limits.estimate, limits.lower - pad, limits.upper + pad), pad


# The capital, out of 1, at which a bettor has won, and the size of its stakes. Any values are valid.
_GOAL, _BOLDNESS = 0.9, 1.2
# Each round of the search tries this many means at once. A round is a pass over the rows, so from
# `_MANY_ROWS` on there are half as many, which widens a limit by at most about 0.5%.
_MEANS_TRIED = 8
_ROUNDS = 8
_MANY_ROWS = 50_000
# The binomial terms further than this many √rows from the count are below exp(−128) of the largest.
_WINDOW = 8


def _largest_refuted(evidence: Callable[[Array], Array], losses: Array) -> Array:
    """The largest mean in (0, 1) whose evidence is at least 0, rounded down; or 0. Evidence must not rise."""
    rows = len(losses)
    dtype = losses.dtype
    sample = jax.lax.stop_gradient(losses)
    centre = jnp.mean(sample)
    unit = jnp.std(sample) / rows**0.5 + 1 / rows
    # Steps are even in asinh((mean − centre)/unit), so they are finest near the losses' own mean.
    first, last = jnp.arcsinh(-centre / unit), jnp.arcsinh((1 - centre) / unit)
    rounds = np.arange(1, 1 + (_ROUNDS if rows < _MANY_ROWS else _ROUNDS // 2))

    def narrow(refuted: PyTree, step: Array) -> tuple[PyTree, None]:
        places = refuted[0] + step * jnp.arange(1, _MEANS_TRIED + 1, dtype=dtype)
        means = centre + unit * jnp.sinh(places)
        holds = (jax.vmap(evidence)(means) >= 0) & (means > 0) & (means < 1)
        return jax.tree.map(lambda new, old: jnp.where(holds, new, old).max(), (places, means), refuted), None

    def search(_: object, zero: Array) -> Array:
        steps = (last - first) * ((_MEANS_TRIED + 1.0) ** -rounds).astype(dtype)
        return jax.lax.scan(narrow, (first, zero), steps)[0][1]

    def residual(mean: Array) -> Array:
        return jnp.where(mean > 0, evidence(jnp.where(mean > 0, mean, 0.5)), mean)

    zero = jnp.zeros((), dtype)
    return jax.lax.custom_root(residual, zero, search, lambda slope, y: y / slope(jnp.ones_like(y)))


def _binomial_lower(losses: Array, tail: Array) -> Array:
    """Clopper and Pearson's limit. Terms are relative to the count's own: `betainc` fails in float32."""
    rows = len(losses)
    count = jax.lax.stop_gradient(jnp.sum(losses > 0.5).astype(losses.dtype))
    steps = jnp.arange(1, min(rows, math.ceil(_WINDOW * rows**0.5)) + 1, dtype=losses.dtype)

    def log_coefficients(gaining: Array, losing: Array) -> Array:
        return jnp.cumsum(jnp.log(jnp.maximum(losing - steps + 1, 0) / (gaining + steps)))

    above, below = log_coefficients(count, rows - count), log_coefficients(rows - count, count)

    def evidence(mean: Array) -> Array:
        tilt = steps * (jnp.log(mean) - jnp.log1p(-mean))
        at_least = jnp.pad(above + tilt, (1, 0))
        every = jnp.concatenate([below - tilt, at_least])
        return jnp.log(tail) + jax.nn.logsumexp(every) - jax.nn.logsumexp(at_least)

    return _largest_refuted(evidence, losses)


def peak_capital(losses: Array, tail: Array) -> Callable[[Array], Array]:
    """For a mean, the most that a bettor against it ever holds, as a share of the goal.

    Each stake is what reaching the goal in the rows left would take, were the losses Gaussian. It is concave
    in the capital, which makes the peak fall as the mean rises.
    """
    rows_left = jnp.arange(len(losses), 0, -1, dtype=losses.dtype)
    urgency = _BOLDNESS / jnp.sqrt(forecasts(losses)[1] * rows_left)
    # Below this the root's slope would overflow, and the bettor is ruined anyway.
    least = jnp.finfo(losses.dtype).tiny ** 0.5

    def peak(mean: Array) -> Array:
        leverage = MOST_AT_RISK / mean

        def play(state: tuple, row: tuple) -> tuple[tuple, None]:
            capital, most = state
            loss, urgency = row
            root = jnp.sqrt(jnp.maximum(capital * (1 - capital), least))
            stake = jnp.minimum(urgency * root * jnp.sqrt(root), capital * leverage)
            capital = jnp.clip(capital + stake * (loss - mean), 0, 1)
            return (capital, jnp.maximum(most, capital)), None

        start = _GOAL * tail + jnp.zeros_like(mean)
        return jax.lax.scan(play, (start, start), (losses, urgency))[0][1] / _GOAL

    return peak


def _betting_lower(losses: Array, tail: Array) -> Array:
    peak = peak_capital(losses, tail)
    return _largest_refuted(lambda mean: peak(mean) - 1, losses)


def holdout(losses: Array, tails: Array, zero_one: bool) -> Limits:
    """Limits for each of `tails`, the probability with which one limit may fail."""
    lower_limit = _binomial_lower if zero_one else _betting_lower
    for_each_tail = jax.vmap(lower_limit, (None, 0))
    lower, mirrored = jax.vmap(for_each_tail, (0, None))(jnp.stack([losses, 1 - losses]), tails)
    return Limits(jnp.broadcast_to(jnp.mean(losses), tails.shape), lower, 1 - mirrored)


class Conclusion(NamedTuple):
    """On the scale of losses in [0, 1]. `weights` are progressive validation's, and `pad` the bridge's."""

    limits: Limits
    holdout_width: Array
    weights: Array | None
    pad: Array | None


def width_of(limits: Any, side: str) -> Array:
    """The distance between the limits, or from the estimate to the one that was asked for."""
    upper = limits.estimate if side == "lower" else limits.upper
    lower = limits.estimate if side == "upper" else limits.lower
    return upper - lower


def _settled(limits: Limits, side: str) -> Limits:
    """With the estimate between the limits, and the end of the range for a limit that was not asked for."""
    lower = jnp.zeros_like(limits.lower) if side == "upper" else limits.lower
    upper = jnp.ones_like(limits.upper) if side == "lower" else limits.upper
    # Crossed limits have missed already, so they may as well be swapped.
    lower, upper = jnp.minimum(lower, upper), jnp.maximum(lower, upper)
    return Limits(jnp.clip(jnp.clip(limits.estimate, lower, upper), 0, 1), lower, upper)


def _intersected(first: Limits, second: Limits) -> Limits:
    """Their intersection, or `second` if it is empty."""
    lower, upper = jnp.maximum(first.lower, second.lower), jnp.minimum(first.upper, second.upper)
    return tree_where(lower <= upper, Limits(first.estimate, lower, upper), second)


@cached_jit
def as_table(rows: list[Array]) -> Array:
    """Apart from `conclude`, where XLA would stack the rows anew for each part that it reads."""
    return jnp.stack(rows)


@cached_jit.static("plan")
def conclude(tables: list, distances: list, delta: Array, plan: Plan) -> Conclusion:
    """From one learner's losses for each fit, or from two learners' for their difference."""
    method, n, ends, side, zero_one = plan
    first, *second = (each[: len(ends), ends[0] - n :] for each in tables)
    table = (1 + first - second[0]) / 2 if second else first
    tail = delta / 2 if side == "both" else delta
    tails = jnp.stack([tail, _HOLDOUT_SHARE * tail] if method == "ladder" else [tail])
    end = holdout_end(n)
    exact = _settled(holdout(table[ends.index(end), end - n :], tails, zero_one), side)
    limits = plain = take(exact, 0)
    weights = pad = None
    if method == "progressive":
        limits, totals, _ = bet(table, plan, tail)
        weights = totals / jnp.sum(totals)
    elif method == "ladder":
        limits = bet(table, plan, (1 - _HOLDOUT_SHARE) * tail)[0]
        limits = _intersected(_settled(limits, side), take(exact, 1))
    elif method == "bridge":
        apart = jax.tree.map(lambda *each: sum(each) / len(each), *distances)
        limits, pad = _bridge(table, plan, (1 - MOMENTS_SHARE) * tail, apart)
    return Conclusion(_settled(limits, side), width_of(plain, side), weights, pad)
