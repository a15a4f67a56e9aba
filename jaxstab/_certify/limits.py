"""Limits on the mean of losses in [0, 1]: by betting along a ladder of models, or exact for a hold-out."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxstab._core.pytree import Array, PyTree

# The largest share of the capital that one row can lose.
MOST_AT_RISK = 0.95
# Moving the stakes adds variance, so the ladder bets as if the losses had this many times their own.
_LADDER_VARIANCE = 1.5


class Limits(NamedTuple):
    estimate: Array
    lower: Array
    upper: Array


class Rungs(NamedTuple):
    """Model k is fitted on the first `ends[k]` of `n` rows. Its block runs from there to the next end."""

    n: int
    ends: tuple[int, ...]

    @property
    def left(self) -> np.ndarray:
        """How many rows each model has not seen."""
        return self.n - np.asarray(self.ends, float)

    @property
    def blocks(self) -> list[slice]:
        """Where each block lies among the rows after the first end."""
        edges = [end - self.ends[0] for end in (*self.ends, self.n)]
        return [slice(*pair) for pair in itertools.pairwise(edges)]


def holdout_end(n: int) -> int:
    return 8 * n // 10


def tenths(n: int) -> Rungs:
    return Rungs(n, tuple(sorted({k * n // 10 for k in range(1, 9)} - {0})))


def tenths_then_halves(n: int) -> Rungs:
    """Beyond the tenths, each model takes half of the rows left."""
    more = {n - ((n - holdout_end(n)) >> j) for j in range(1, 9)} - {n}
    return Rungs(n, (*tenths(n).ends, *sorted(more)))


def forecasts(losses: Array) -> tuple[Array, Array]:
    """For each loss, a mean and a variance read from strictly earlier ones."""

    def running_mean(prior: float, values: Array) -> Array:
        # Shifted first: subtracting a row's own value afterwards would leave its rounding behind.
        shifted = jnp.pad(values[:-1], (1, 0), constant_values=prior)
        return jnp.cumsum(shifted) / jnp.arange(1, len(values) + 1, dtype=values.dtype)

    mean = running_mean(0.5, losses)
    return mean, running_mean(0.25, (losses - mean) ** 2)


class _Bets(NamedTuple):
    """For each row: its loss, the forecast of it, and the stake. `totals` sums the stakes of each block."""

    losses: Array
    means: Array
    stakes: Array
    totals: Array

    def limits(self, moves: Array, tail: Array) -> Limits:
        """Each limit fails with probability at most `tail`."""
        gains = self.stakes * (self.losses - self.means) + moves
        expected, price, total = jnp.sum(self.stakes * self.means), -jnp.log(tail), jnp.sum(self.totals)
        return Limits(
            (expected + jnp.sum(gains)) / total,
            (expected + jnp.sum(jnp.log1p(gains)) - price) / total,
            (expected - jnp.sum(jnp.log1p(-gains)) + price) / total,
        )


def _place_bets(table: Array, rungs: Rungs, tail: Array, variance_factor: float, cap: float) -> _Bets:
    losses = jnp.concatenate([table[k, block] for k, block in enumerate(rungs.blocks)])
    means, variances = forecasts(losses)
    stakes = jnp.minimum(cap, jnp.sqrt(-2 * jnp.log(tail) / (variance_factor * len(losses) * variances)))
    return _Bets(losses, means, stakes, jnp.stack([jnp.sum(stakes[block]) for block in rungs.blocks]))


def progressive(table: Array, rungs: Rungs, tail: Array) -> tuple[Limits, Array]:
    """Limits on a weighted mean of the models' risks, and its weights.

    `table[k]` holds model k's losses on the rows after the first end. Those on its own rows are never read.
    """
    bets = _place_bets(table, rungs, tail, 1.0, MOST_AT_RISK)
    return bets.limits(jnp.zeros_like(bets.losses), tail), bets.totals / jnp.sum(bets.totals)


def largest_stake(rungs: Rungs) -> float:
    """With stakes up to this, the moves of a ladder that stops at the hold-out's end need no clipping."""
    return MOST_AT_RISK * (rungs.n - holdout_end(rungs.n)) / (rungs.n - rungs.ends[0])


def ladder(table: Array, rungs: Rungs, tail: Array, cap: float) -> tuple[Limits, Array, Array]:
    """Limits on the last model's risk; the stake that a later row moves off each earlier model; all stakes.

    Moves are clipped to what stakes of `cap` leave at risk. The caller answers for any that are.
    """
    bets = _place_bets(table, rungs, tail, _LADDER_VARIANCE, cap)
    # All that was staked before a block moves evenly over the rows left. Each model adds its share to that.
    moving = jnp.cumsum(bets.totals)[:-1] / rungs.left[1:].astype(table.dtype)
    rates = jnp.diff(moving, prepend=jnp.zeros(1, table.dtype))
    moves = [rates[:k] @ (table[k, block][None] - table[:k, block]) for k, block in enumerate(rungs.blocks)]
    room = MOST_AT_RISK - cap
    return bets.limits(jnp.clip(jnp.concatenate(moves), -room, room), tail), rates, jnp.sum(bets.totals)


# The capital, out of 1, at which a bettor has won, and the size of its stakes. Any values are valid.
_GOAL, _BOLDNESS = 0.9, 1.2
# Each round of the search tries this many means at once. A round is a pass over the rows, so from
# `_MANY_ROWS` on there are half as many, which widens a limit by at most about 0.5%.
_MEANS_TRIED, _ROUNDS, _MANY_ROWS = 8, 8, 50_000
# The binomial terms further than this many √rows from the count are below exp(−128) of the largest.
_WINDOW = 8


def _largest_refuted(evidence: Callable[[Array], Array], losses: Array) -> Array:
    """The largest mean in (0, 1) whose evidence is at least 0, rounded down; or 0. Evidence must not rise."""
    rows, dtype, sample = len(losses), losses.dtype, jax.lax.stop_gradient(losses)
    centre, unit = jnp.mean(sample), jnp.std(sample) / rows**0.5 + 1 / rows
    # Steps are even in asinh((mean − centre)/unit), so they are finest near the losses' own mean.
    first, last = jnp.arcsinh(-centre / unit), jnp.arcsinh((1 - centre) / unit)
    rounds = np.arange(1, 1 + (_ROUNDS if rows < _MANY_ROWS else _ROUNDS // 2))

    def narrow(refuted: PyTree, step: Array) -> tuple[PyTree, None]:
        places = refuted[0] + step * jnp.arange(1, _MEANS_TRIED + 1, dtype=dtype)
        means = centre + unit * jnp.sinh(places)
        holds = (jax.vmap(evidence)(means) >= 0) & (means > 0) & (means < 1)
        return jax.tree.map(
            lambda new, old: jnp.max(jnp.where(holds, new, old)), (places, means), refuted
        ), None

    def search(_: object, zero: Array) -> Array:
        steps = (last - first) * ((_MEANS_TRIED + 1.0) ** -rounds).astype(dtype)
        return jax.lax.scan(narrow, (first, zero), steps)[0][1]

    def residual(mean: Array) -> Array:
        return jnp.where(mean > 0, evidence(jnp.where(mean > 0, mean, 0.5)), mean)

    return jax.lax.custom_root(
        residual, jnp.zeros((), dtype), search, lambda slope, y: y / slope(jnp.ones_like(y))
    )


def _binomial_lower(losses: Array, tail: Array) -> Array:
    """Clopper and Pearson's limit. Terms are relative to the count's own: `betainc` fails in float32."""
    rows, count = len(losses), jax.lax.stop_gradient(jnp.sum(losses > 0.5).astype(losses.dtype))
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

        def bet(state: tuple[Array, Array], row: tuple[Array, Array]) -> tuple[tuple[Array, Array], None]:
            (capital, most), (loss, urgency) = state, row
            root = jnp.sqrt(jnp.maximum(capital * (1 - capital), least))
            stake = jnp.minimum(urgency * root * jnp.sqrt(root), capital * leverage)
            capital = jnp.clip(capital + stake * (loss - mean), 0, 1)
            return (capital, jnp.maximum(most, capital)), None

        start = _GOAL * tail + jnp.zeros_like(mean)
        return jax.lax.scan(bet, (start, start), (losses, urgency))[0][1] / _GOAL

    return peak


def _betting_lower(losses: Array, tail: Array) -> Array:
    peak = peak_capital(losses, tail)
    return _largest_refuted(lambda mean: peak(mean) - 1, losses)


def holdout(losses: Array, tails: Array, zero_one: bool) -> Limits:
    """Limits for each of `tails`, the probability with which one limit may fail."""
    lower_limit = _binomial_lower if zero_one else _betting_lower
    lower, mirrored = jax.vmap(lambda each: jax.vmap(functools.partial(lower_limit, each))(tails))(
        jnp.stack([losses, 1 - losses])
    )
    return Limits(jnp.broadcast_to(jnp.mean(losses), tails.shape), lower, 1 - mirrored)
